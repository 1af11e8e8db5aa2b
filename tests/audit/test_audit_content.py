"""What a log keeps at each level and with redaction, and what it replays."""

import itertools
import json
import operator
import re
import time

import attrs
import pytest
from audit_helpers import cited_events, events_of, replayed, rich_events, without_seals, write
from helpers import DONE, ROOT, chunk, fragment, stride

from llmevents import Bus, Citation, ConfigError, Image, Message, Stream, Tool, ToolCall
from llmevents.audit import AuditError, read, replay, verify
from llmevents.testing import EventRecorder, Fault, Reply, check_grammar

SECRET = "sk-QZXWVJKY"
PATTERN = r"sk-[A-Z]{8}"
OPTIONS = [
    {"level": level, "redact": redact}
    for level in ("events", "blocks")
    for redact in (None, [PATTERN, "Oslo"])
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "audit.jsonl"


def assert_no_trace(path):
    assert not re.search("[QZXWVJKY]{2}|sk-", without_seals(path.read_text("utf-8")))


@pytest.fixture
def secret_everywhere(llm_server):
    """The events of calls that have the secret in every place that holds content."""
    llm_server.add(
        Reply.http_error(500, f"bad {SECRET}", headers={"retry-after": "0"}),
        Reply(SECRET, fault=Fault.error(f"worse {SECRET}"), delta_size=3),
    )
    call = ToolCall("call_1", "f", {"key": SECRET})
    history = [
        Message.user(SECRET, Image(url=f"https://example.org/{SECRET}")),
        attrs.evolve(Message.assistant(call), sources=(Citation(title=SECRET),)),
        Message.tool_result(call, {"found": SECRET}),
    ]
    stream = llm_server.client().stream(
        history,
        system=SECRET,
        tools=[Tool("f", SECRET, {"type": "object", "description": SECRET})],
        extra_body={"user": SECRET},
        metadata={"user": "u1"},
        raw_frames=True,
    )
    pieces = [{"type": "reasoning.text", "text": SECRET[i : i + 4], "index": i} for i in (0, 4, 8)]
    details = b"".join(chunk(reasoning_details=[piece]) for piece in pieces) + chunk("stop")
    error = b"data: %s\n\n" % json.dumps({"error": {"code": f"no {SECRET}"}}).encode()
    others = [events_of(Stream(body, "openai-chat")) for body in (details, error)]
    return [*events_of(stream), *cited_events(SECRET), *itertools.chain(*others)]


@pytest.mark.parametrize("level", ["events", "blocks"])
@pytest.mark.parametrize(
    "redact", [[PATTERN], [re.compile(PATTERN)], PATTERN, lambda text: re.sub(PATTERN, "", text)]
)
def test_redaction_covers_all_content(path, secret_everywhere, level, redact):
    write(path, secret_everywhere, level=level, redact=redact)
    assert_no_trace(path)
    assert re.match(r"About (\[REDACTED\])?\.", replayed(path, "cited")[-1].message.text)
    assert verify(path) and len({event.stream_id for event in replayed(path)}) == 4


def test_the_metadata_level(path, secret_everywhere):
    write(path, secret_everywhere, level="metadata")
    assert_no_trace(path)
    start, retry, end, *_ = read(path)
    assert (start.model, start.metadata, retry.error.status) == ("fake-model", {"user": "u1"}, 500)
    assert (end.message.error.kind, end.observation.attempts) == ("provider", 2)
    assert list(read(path))[4].message.usage.input_tokens == 7
    (bus := Bus()).subscribe(recorder := EventRecorder())
    with pytest.raises(AuditError, match="metadata level"):
        replay(path, bus)
    assert not recorder.events
    write(path, events := rich_events())
    assert replayed(path, "s") == events


@pytest.mark.parametrize("size", [1, 2, 5, 100])
def test_a_split_secret(path, size):
    reply = Reply(f"Use {SECRET} now", ToolCall("c", "f", {"k": SECRET}), delta_size=size)
    events = events_of(reply.stream(metadata={"note": SECRET}))
    write(path, events, redact=["sk-Q", PATTERN])
    assert_no_trace(path)
    again = replayed(path)
    assert again[-1].message.text == "Use [REDACTED] now"
    assert again[-1].message.tool_calls[0].arguments == {"k": "[REDACTED]"}
    assert {event.time for event in again} <= {event.time for event in events}


@pytest.mark.parametrize(
    ("raw", "pattern", "arguments"),
    [
        ('{"k": "sk-QZ\\u0058WVJKY"}', r"sk-\w+", {"k": "[REDACTED]"}),
        ('{"k": "QZ\\nXW", "n": 1}', "QZ\nXW", {"k": "[REDACTED]", "n": 1}),
        ('{"k": "{\\"j\\": \\"\\\\u0051ZXW\\"}"}', "QZXW", {"k": '{"j": "[REDACTED]"}'}),
        ('{"card": 4000123412341234}', r"\d{16}", {"card": "[REDACTED]"}),
        ('{"pin": "QZXW"}', r'(?<="pin": ")\w+', {"pin": "[REDACTED]"}),
        ('{"pin": "QZXW"}', r'"pin": "\w+"', {"[REDACTED]": "[REDACTED]"}),
        ('{"k": "sk-QZ\\u0058WVJKY and', PATTERN, {}),
    ],
)
def test_secrets_in_json(path, raw, pattern, arguments):
    body = fragment(name="f", id="c") + b"".join(map(fragment, raw)) + chunk("tool_calls") + DONE
    write(path, events_of(Stream(body, "openai-chat")), redact=[pattern])
    assert_no_trace(path)
    assert "4000123412341234" not in path.read_text()
    assert replayed(path)[-1].message.parts[0].arguments == arguments


def test_a_function_that_never_answers_alike_or_raises(path):
    counter = itertools.count()
    write(path, cited_events(SECRET), redact=lambda text: text.replace(SECRET, f"#{next(counter)}"))
    assert replayed(path)[-1].message.complete
    with pytest.raises(TypeError, match="must return a string"):
        write(path, cited_events(SECRET), redact=lambda text: None)
    assert_no_trace(path)
    assert verify(path).lost == 1


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_any_stretch_of_a_stream_replays(tmp_path, options):
    """The log is attached late, closed early, or closed and reopened, at every point."""
    paths = (tmp_path / str(n) for n in itertools.count())
    cited = [event for event in cited_events(SECRET) if event.type != "raw_frame"]
    for events in (cited, rich_events(delta_size=20, fault=Fault.drop())):
        write(path := next(paths), events, **options)
        whole = replayed(path)[-1].message
        for cut in range(1, len(events), stride(3)):
            early, late, gap = next(paths), next(paths), next(paths)
            write(early, events[:cut], **options)
            assert replayed(early)[-1].message.error.kind == "truncated"
            write(late, events[cut:], **options)
            assert replayed(late)[-1].message == whole
            write(gap, events[:cut], **options)
            write(gap, events[cut + 1 :] or events[-1:], **options)
            assert replayed(gap)[-1].message == whole
            if options["redact"]:
                for path in (early, late, gap):
                    assert_no_trace(path)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_every_quirk_replays(path, options):
    files = sorted((ROOT / "tests/quirks").glob("*/*.sse"))
    streams = [events_of(Stream(file, file.parent.name, raw_frames=True)) for file in files]
    mixed = [event for row in itertools.zip_longest(*streams) for event in row if event]
    write(path, mixed, **options)
    again = replayed(path)
    if options == OPTIONS[0]:
        by_stream = operator.attrgetter("stream_id")
        assert sorted(again, key=by_stream) == sorted(mixed, key=by_stream)
    ends = [(e.stream_id, e.message.stop_reason) for e in again if e.type == "message_end"]
    assert ends == [(e.stream_id, e.message.stop_reason) for e in mixed if e.type == "message_end"]


def test_the_blocks_level_has_no_deltas(path):
    write(path, events := cited_events(), level="blocks")
    assert list(read(path)) == [e for e in events if not re.search("delta|raw_frame", e.type)]


def test_speed_keeps_the_pace_but_not_the_pauses_between_calls(path, monkeypatch):
    for stream_id, start in (("a", 1000), ("b", 9000)):
        events = events_of(Reply("Hi").stream(stream_id=stream_id))
        write(path, [attrs.evolve(event, time=start + event.seq) for event in events])
    waits = []
    monkeypatch.setattr(time, "monotonic", lambda: sum(waits))
    monkeypatch.setattr(time, "sleep", waits.append)
    replayed(path, speed=2)
    assert waits == [0, 0.5, 0.5, 0.5, 0.5] * 2
    with pytest.raises(ConfigError, match="speed"):
        replayed(path, speed=0)
    with pytest.raises(AuditError, match="no stream 'c'"):
        replayed(path, "c")


@pytest.mark.parametrize(
    ("error", "reason"), [(KeyboardInterrupt, "cancelled"), (OSError, "error")]
)
def test_an_interrupted_replay_closes_its_streams(path, error, reason):
    def interrupt(event):
        if event.type == "tool_call_delta":
            raise error

    write(path, rich_events())
    (bus := Bus()).subscribe(recorder := EventRecorder())
    bus.subscribe(interrupt, critical=True)
    with pytest.raises(error):
        replay(path, bus)
    check_grammar(recorder.events)
    assert recorder.events[-1].message.stop_reason == reason


def test_a_replayed_call_that_was_cut_is_judged_as_a_live_one(tmp_path):
    verdicts = set()
    for number, raw in enumerate(["", '{"a": 1', '{"a": 1}', "null", "[1]"]):
        events = events_of(Stream(fragment(raw, "f", "c") + fragment("", "g", "d", index=1)))
        write(tmp_path / str(number), [event for event in events if "_end" not in event.type])
        valid = replayed(tmp_path / str(number))[-1].observation.tool_arguments_valid
        assert valid == events[-1].observation.tool_arguments_valid
        verdicts.add(valid)
    assert verdicts == {True, False}
