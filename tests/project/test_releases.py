"""What each release, taken from git, stores with its own code opens whole in today's."""

import json
import subprocess
import zipfile
from datetime import UTC, datetime

import pytest
from audit_helpers import replayed
from helpers import ROOT, need_program, run_python, unavailable

from llmevents import event_from_dict, to_dict
from llmevents.audit import AuditLog, read, verify
from llmevents.cli import main
from llmevents.relay import RedisFollower
from llmevents.testing import check_grammar

from relay_helpers import relay_fixture, unstarted_fixture  # noqa: F401  # isort: skip

RELEASES = ["4ff5c62", "831822b"]
# It prints the JSON form of each event. The first release has no runs.
PROGRAM = """
import contextlib, json, os, sys
import llmevents
from llmevents import Thinking, ToolCall, to_dict
from llmevents.audit import AuditLog
from llmevents.relay import RedisPublisher
from llmevents.testing import FakeServer, Reply

assert llmevents.__file__.startswith(os.getcwd()), llmevents.__file__
call = ToolCall("c", "weather", {"city": "Tromsø"})
with contextlib.ExitStack() as stack:
    server = stack.enter_context(FakeServer(Reply(Thinking("Hm"), "The code is 4711.", call)))
    client = server.client("anthropic")
    client.bus.subscribe(lambda event: print(json.dumps(to_dict(event))))
    client.bus.subscribe(stack.enter_context(eval(sys.argv[1])))
    client.stream("Hi", stream_id="alone", metadata={"user": "ann"}).run()
    if hasattr(llmevents, "Run"):
        with llmevents.Run(bus=client.bus, run_id="turn") as run:
            client.stream("Hi").run()
            with run.tool(call) as tool:
                tool.progress("Asking")
                tool.result("Rain")
"""


@pytest.fixture(params=RELEASES)
def store(request, tmp_path):
    """Runs the program with a release and the given subscriber. Returns the events, as read now."""
    archive = tmp_path / "release.zip"
    command = [need_program("git"), "archive", "-o", archive, request.param, "llmevents"]
    if subprocess.run(command, cwd=ROOT, capture_output=True).returncode:
        unavailable(f"the git history that has commit {request.param} is not here")
    with zipfile.ZipFile(archive) as files:
        files.extractall(tmp_path / "release")

    def run(subscriber):
        done = run_python("-c", PROGRAM, subscriber, cwd=tmp_path / "release")
        assert done.returncode == 0, done.stderr
        stored = list(map(json.loads, done.stdout.splitlines()))
        events = list(map(event_from_dict, stored))
        assert all(map(is_within, stored, map(to_dict, events)))
        check_grammar(events)
        return events

    return run


def is_within(old, new):
    """Whether `new` has all of `old`. It may have more fields."""
    if isinstance(old, dict):
        return all(is_within(value, new[name]) for name, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


def test_a_log_opens_and_can_be_continued_converted_erased_and_pruned(store, tmp_path, monkeypatch):
    path, new = tmp_path / "log", tmp_path / "new"
    events = store(f"AuditLog({str(path)!r}, key='k', max_bytes=2000)")
    assert verify(path, "k") and list(read(path)) == replayed(path) == events
    monkeypatch.setenv("LLMEVENTS_AUDIT_KEY", "k")
    assert main(["audit", "convert", str(path), str(new)]) == 0 and list(read(new)) == events
    with AuditLog(new, key="k") as log:
        assert log.erase(where={"user": "ann"}) == ("alone",)
    with AuditLog(path, key="k") as log:
        assert len(log.prune(before=datetime.now(UTC))) > 1
    assert verify(new, "k") and verify(path, "k") and not list(read(path))


def test_a_redacted_log_replays(store, tmp_path):
    store(f"AuditLog({str(tmp_path / 'log')!r}, redact=['4711'])")
    assert verify(tmp_path / "log")
    assert replayed(tmp_path / "log", "alone")[-1].message.text == "The code is [REDACTED]."


def test_relay_entries_are_followed_and_consumed(store, relay):
    events = store(f"RedisPublisher({relay.url!r})")
    consumer = relay.consume()
    consumer.reach(len(events))
    ids = ["alone", "turn"] if events[-1].type == "run_end" else ["alone"]
    assert [event for id in ids for event in RedisFollower(relay.url, id)] == events
    assert all(consumer.of(id) == [e for e in events if e.stream_id == id] for id in ids)
