"""Many processes on one log, with kills, and with erasing, pruning and reading meanwhile."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections import Counter
from datetime import UTC, datetime

import pytest
from audit_helpers import after_each_kill, call_events, events_of, files_of, replayed, write
from helpers import ROOT, WAIT, posix_only, run_python

from llmevents import Bus, Message, Run
from llmevents.audit import AuditLog, read, turns, verify
from llmevents.audit.erasure import erase
from llmevents.audit.retention import prune
from llmevents.testing import Reply

CHILD = {"env": os.environ | {"PYTHONPATH": str(ROOT)}}
FORKS = """
import os, sys
from llmevents import Bus
from llmevents.audit import AuditLog
from llmevents.testing import Reply
bus = Bus(on_error="raise")
def work(user):
    for _ in range(20):
        Reply("word " * 30, delta_size=5).stream(bus=bus, metadata={"user": user}).run()
with AuditLog(sys.argv[1], max_bytes=50_000, key="k") as log, bus.subscribe(log):
    work("parent")
    for user in "abcd":
        if not os.fork():
            work(user)
            os._exit(0)
    work("parent")
    assert not any(os.wait()[1] for _ in "abcd")
"""
FOR_EVER = """
import itertools, sys, time
from llmevents import Bus
from llmevents.audit import AuditLog
from llmevents.testing import Reply
bus = Bus(on_error="raise")
bus.subscribe(AuditLog(sys.argv[1], max_bytes=int(sys.argv[2]) or None))
for n in itertools.count():
    Reply(f"Said by {n % 3}. " * 5).stream(bus=bus, metadata={"user": n % 3}).run()
    print(n, flush=True)
    time.sleep(0.02)  # This keeps the log small.
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "audit.jsonl"


@contextlib.contextmanager
def running(*command):
    with subprocess.Popen([sys.executable, *map(str, command)], stdout=-1, **CHILD) as child:
        try:
            yield child
        finally:
            child.kill()


@posix_only
def test_forked_writers_make_one_chain(path):
    done = run_python("-c", FORKS, path, **CHILD)
    assert (done.returncode, done.stderr) == (0, "")
    report = verify(path, "k")
    assert (report.ok, report.unfinished) == (True, ())
    users = Counter(turn.metadata["user"] for turn in turns(path))
    assert users == {"parent": 40, **dict.fromkeys("abcd", 20)}
    assert sum(event.type == "text_delta" for event in replayed(path)) == 120 * 30
    lines = b"".join(files_of(path).values()).splitlines()
    salts = [record["salt"] for record in map(json.loads, lines) if "salt" in record]
    assert len(set(salts)) == len(salts)


@pytest.mark.parametrize("max_bytes", [0, 10_000])
def test_erasing_pruning_and_kills_while_others_write(path, max_bytes):
    with contextlib.ExitStack() as stack:
        writers = [stack.enter_context(running("-c", FOR_EVER, path, max_bytes)) for _ in range(4)]
        assert all(writer.stdout.readline() for writer in writers)
        for victim in writers[1:]:
            began = datetime.now(UTC)
            assert victim.stdout.readline() and erase(path, where={"user": 0})
            victim.kill()
            assert verify(path), verify(path)
            early = [t for t in turns(path, until=began) if t.metadata == {"user": 0}]
            assert not early
            prune(path, before=began)
            assert verify(path), verify(path)
            assert all(t.content == "erased" for t in turns(path, until=began))
            while not any(t.metadata == {"user": 0} for t in turns(path, since=began)):
                assert writers[0].stdout.readline()
        assert writers[0].poll() is None


@pytest.mark.parametrize("action", ["erase", "prune"])
@pytest.mark.parametrize("max_bytes", [None, 5000])
def test_a_check_that_is_under_way_cries_no_tampering(path, action, max_bytes):
    write(path, [e for n in range(9) for e in call_events(str(n), [], user=n)], max_bytes=max_bytes)
    done = []

    def meanwhile(*progress):
        if not done and action == "erase":
            done.extend([erase(path, where={"user": 8}), erase(path, where={"user": 4})])
        elif not done:
            done.append(prune(path, before=datetime.now(UTC)))

    assert verify(path, progress=meanwhile) and done


@pytest.mark.parametrize("max_bytes", [None, 1500])
def test_an_erasure_reaches_another_writers_turn_that_is_under_way(path, max_bytes):
    bus = Bus(on_error="raise")
    with AuditLog(path) as log, bus.subscribe(log), Run(bus=bus, metadata={"user": "ann"}):
        stream, erased = Reply("Secret " * 9, delta_size=7).stream(), []

        def erase_once(event):
            if event.seq == 4:
                erased.extend(erase(path, where={"user": "ann"}))
                write(path, call_events("other", []), max_bytes=max_bytes)

        stream.on_text_delta(erase_once)
        stream.run()
        Reply("Secret").stream().run()
        Reply("For Bob").stream(metadata={"user": "bob"}).run()
    everything = b"".join(files_of(path).values())
    assert len(erased) == 2 and b"Secret" not in everything and b"For Bob" in everything
    assert verify(path)


def test_a_writer_goes_on_after_another_was_killed_at_any_moment(path):
    events = call_events("a", [Message.user("Hi")], "word " * 9)
    write(path, [])
    for state in after_each_kill(path, lambda: write(path, events, max_bytes=1500)):
        write(path, later := call_events("b", []))
        assert verify(path) and replayed(path, "b") == later, list(state)


def test_a_line_that_another_writer_left_torn(path):
    first, *rest = events = events_of(Reply("word " * 9, delta_size=5).stream())
    with AuditLog(path) as log:
        log.on_any(first)
        for event, left in zip(rest, [b'{"v":3,"n', b'{"d":[1,2', b"{", b""] * 9, strict=False):
            with path.open("ab") as file:
                file.write(left)
            log.on_any(event)
    assert verify(path).torn and verify(path) and list(read(path)) == events


def test_each_writer_has_its_own_level_and_breaks_no_others_replay(path):
    events = events_of(Reply("word " * 9, delta_size=5).stream(stream_id="whole"))
    with AuditLog(path) as log:
        for event in events:
            log.on_any(event)
            write(path, call_events(f"bare {event.seq}", []), level="metadata")
    assert replayed(path, "whole") == events
    assert Counter(t.content for t in turns(path)) == {"kept": 1, "not logged": len(events)}


def test_a_deleted_file_is_noticed_though_an_idle_writer_begins_the_next(path):
    with AuditLog(path) as idle, AuditLog(path) as busy:
        for event in call_events("a", []):
            busy.on_any(event)
        path.unlink()
        idle.on_any(call_events("b", [])[0])
        busy.on_any(call_events("c", [])[0])
    assert [event.stream_id for event in read(path)] == ["b", "c"]
    assert not verify(path) and verify(path).lost


@posix_only
def test_a_deleted_lock_file_is_made_again(path):
    with AuditLog(path) as log:
        os.remove(f"{path}.lock")
        log.on_any(call_events("a", [])[0])
        assert os.path.exists(f"{path}.lock")


@posix_only
def test_an_export_follows_rotations_and_erasures(path):
    command = "-m", "llmevents", "audit", "export", path, "--follow"
    with AuditLog(path, max_bytes=6000) as log, running(*command) as follower:
        for n in range(8):
            for event in call_events(str(n), [Message.user("Hi")], f"Reply {n}", user=n):
                log.on_any(event)
            turn = json.loads(follower.stdout.readline())
            assert turn["steps"][0]["reply"]["parts"][0]["text"] == f"Reply {n}"
            assert turn["prompt"][0]["parts"][0]["text"] == "Hi"
            if n % 3 == 0:
                log.erase(where={"user": n})
        follower.send_signal(signal.SIGINT)
        assert (follower.wait(WAIT), follower.stdout.read()) == (130, b"")


@posix_only
def test_a_follower_does_not_ship_a_turn_that_was_erased_under_way(path):
    marker = call_events("marker", [])
    bus, command = Bus(), ("-m", "llmevents", "audit", "export", path, "--follow")
    with (
        AuditLog(path, redact=[r"\S+@\S+"]) as log,
        bus.subscribe(log),
        running(*command) as follower,
    ):
        with Run(bus=bus, metadata={"user": "ann@example.org"}):
            Reply("Secret").stream().run()
            write(path, marker)
            assert b"marker" in follower.stdout.readline()
            log.erase(where={"user": "ann@example.org"})
            Reply("For Bob").stream(metadata={"user": "bob@example.org"}).run()
        assert b"Secret" not in follower.stdout.readline()
    assert [t.reply.text for t in turns(path, where={"user": "bob@example.org"})] == ["For Bob"]
