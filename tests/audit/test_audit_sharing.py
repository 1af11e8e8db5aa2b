"""Version 2 stores what requests repeat once, and reads them back whole."""

import base64
import json
import os

import attrs
import pytest
from audit_helpers import call_events, files_of, write
from hypothesis import given, settings
from hypothesis import strategies as st

from llmevents import Image, Message, Run, Tool, ToolCall
from llmevents.audit import AuditError, AuditLog, pieces, read, verify
from llmevents.audit import dedup as sharing
from llmevents.audit.erasure import erase

PICTURE = Image(data=b"GIF89a" + bytes(range(256)))
START = call_events("s", [])[0]


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    return tmp_path / "audit.jsonl"


def start(messages, id="s", **tags):
    request = attrs.evolve(START.request, messages=tuple(messages))
    return attrs.evolve(START, stream_id=id, request=request, metadata=tags)


def conversation(turns, shape):
    history = []
    for turn in range(turns):
        history += [Message.user("Go on"), Message.assistant(f"Part {turn}")]
        yield start(shape(history))


@pytest.mark.parametrize(
    "shape",
    [
        lambda history: history,
        lambda history: history[-len(history) // 2 :],
        lambda history: [history[1], *history[-len(history) // 2 :]],
        lambda history: [Message.user(f"It is {len(history)} o'clock"), *history],
        lambda history: [*history[:-1], Message.user(f"Context {len(history)}"), history[-1]],
        lambda history: history[:2] * len(history[::2]),
    ],
    ids=["growing", "sliding", "pinned", "new first", "new in between", "repeating"],
)
def test_late_turns_take_no_more_room_than_early_ones(path, shape):
    sizes, events = [], list(conversation(50, shape))
    with AuditLog(path) as log:
        for event in events:
            log.on_any(event)
            sizes.append(path.stat().st_size)
    assert list(read(path)) == events
    assert sizes[49] - sizes[39] <= 1.05 * (sizes[19] - sizes[9])


def test_each_thing_is_stored_once_though_the_log_is_reopened(path, bus):
    call, history = ToolCall("c", "camera"), []
    with AuditLog(path) as log, bus.subscribe(log), Run(bus=bus) as run, run.tool(call) as tool:
        tool.result(PICTURE)
    events = list(read(path))
    assert events[2].result.content == (PICTURE,)
    for turn in range(3):
        history += [Message.user(f"Question {turn}", PICTURE), tool.message]
        more = call_events(f"s{turn}", history, system="Be kind", tools=[Tool("f", "Finds")])
        write(path, more)
        events += more
    assert list(read(path)) == events
    for once in (b"Question 0", b"Be kind", b"Finds", base64.b64encode(PICTURE.data)):
        assert path.read_bytes().count(once) == 1


def test_each_file_can_be_read_alone(path):
    write(path, events := list(conversation(20, list)), max_bytes=20_000)
    found = []
    for name, data in sorted(files_of(path).items(), key=lambda item: item[0] == path.name):
        (alone := path.with_name(f"alone-{name[-4:]}")).write_bytes(data)
        found += read(alone)
    assert found == events and len(list(path.parent.glob("*.0*"))) > 1


def test_a_full_index_or_cache_costs_only_space_or_time(path, monkeypatch):
    monkeypatch.setattr(sharing, "_MOST_KNOWN", 3)
    monkeypatch.setattr(pieces, "_CACHE_BYTES", 1000)
    write(path, events := list(conversation(8, list)))
    assert list(read(path)) == events


@pytest.mark.parametrize("shared", [[[1, 2]], [[99, 1]], [[0, 1]], [[2**70, 1]]])
def test_a_request_is_never_given_without_a_part(path, shared):
    write(path, [start([Message.user("Hi")])])
    path.write_text(path.read_text().replace("[[1,1]]", json.dumps(shared)))
    with pytest.raises(AuditError, match="line 3"):
        list(read(path))


@settings(max_examples=50)
@given(st.lists(st.tuples(st.sampled_from("ab"), st.text("uvwxyz", max_size=8)), max_size=8))
def test_any_histories_read_back_and_erase_exactly(tmp_path_factory, calls):
    path = tmp_path_factory.mktemp("log") / "audit.jsonl"
    events = [
        start([Message.user(f"<{letter}>") for letter in letters], str(n), user=user)
        for n, (user, letters) in enumerate(calls)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        write(path, events[:4])
        write(path, events[4:])
        assert list(read(path)) == events
        erase(path, where={"user": "a"})
    assert list(read(path, where={"user": "b"})) == [e for e in events if e.metadata["user"] == "b"]
    left = {letter for letter in "uvwxyz" if f"<{letter}>" in path.read_text()}
    assert verify(path) and left == {c for user, letters in calls if user == "b" for c in letters}
