"""A question about some days reads only those days, and its report shows only them."""

import csv
import io
import json
from datetime import UTC, datetime

import attrs
import pytest
from audit_helpers import call_events, write

from llmevents import Bus, Message, Run, ToolCall
from llmevents.audit import AuditLog, turns
from llmevents.cli import main
from llmevents.testing import Reply

MARCH, DAY = datetime(2026, 3, 1, tzinfo=UTC).timestamp(), 86400
FIFTH = "--since 2026-03-05 --until 2026-03-05"


@pytest.fixture
def audit(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(words, status=0):
        assert main(["audit", *words.split()]) == status
        return capsys.readouterr().out

    return run


def nine_days():
    """One conversation, with a question each day whose answer ends after midnight."""
    history = []
    for day in range(1, 10):
        history.append(Message.user(f"Question {day}"))
        *rest, end = call_events(f"s{day}", history, f"Answer {day}", at=MARCH + day * DAY - 1)
        yield from [*rest, attrs.evolve(end, time=end.time + 2)]
        history.append(end.message)


@pytest.mark.parametrize("max_bytes", [None, 3000])
def test_other_days_are_not_read(audit, tmp_path, max_bytes):
    late = call_events("late", [], at=MARCH + 4.5 * DAY)
    write("log", [*nine_days(), *late], max_bytes=max_bytes)
    assert [t.id for t in turns("log", since="2026-03-05", until="2026-03-05")] == ["s5", "late"]
    shown = audit(f"show log {FIFTH}")
    assert "Question 5" in shown and "Question 4" not in shown and "8 earlier messages" in shown
    assert "Question 4" in audit("show log s5")
    file = min(tmp_path.glob("log.0*"), default=tmp_path / "log")
    file.write_bytes(file.read_bytes().replace(b'"Question 1"', b"not JSON now", 1))
    assert audit(f"show log {FIFTH}") == shown
    audit("show log", 1)


def test_tampering_with_the_day_itself_is_found(audit, tmp_path):
    write("log", nine_days(), max_bytes=3000)
    assert "Question 4" not in audit(f"export log {FIFTH}")
    file = next(f for f in sorted(tmp_path.glob("log*")) if b"Answer 5" in f.read_bytes())
    file.write_bytes(file.read_bytes().replace(b"Answer 5", b"Answer X"))
    audit(f"export log {FIFTH}", 1)
    file.unlink()
    audit(f"export log {FIFTH}", 1)
    for older in (each for each in tmp_path.glob("log.0*") if each < file):
        older.unlink()
    audit(f"export log {FIFTH}", 1)


def test_a_conversation_has_a_row_for_each_day(audit):
    write("log", nine_days())
    assert audit("export log").count('class="conversation"') == 9


def test_exports_have_tools_approvals_and_flags(audit):
    bus, call = Bus(), ToolCall("c", "refund", {"order": 1})
    bus.on_approval_start(lambda e: bus.decide(e.stream_id, e.index, False, by="staff-3"))
    with AuditLog("log.jsonl") as log, bus.subscribe(log):
        with Run(bus=bus, metadata={"user": "u-1"}) as run:
            Reply(call).stream().run()
            with run.tool(call) as tool:
                tool.ask().wait()
            Reply("Cut", stop_reason="length").stream().run()
        with Run(bus=bus, metadata={"user": "u-2"}) as run, run.tool(call) as tool:
            tool.result("Done")
        log.erase(where={"user": "u-2"}, by="dpo", reason="ticket 9")
    first, cut, alone = csv.DictReader(io.StringIO(audit("export . --format csv")))
    assert (first["tool_runs"], cut["outcome"]) == ("refund: denied", "incomplete")
    assert first["approvals"].startswith("refund: denied by staff-3")
    assert (alone["stream_id"], alone["tool_runs"]) == ("", "refund: ok")
    page = audit("export .")
    assert all(words in page for words in ("1 denied tool", "1 cut answer", "ticket 9", "Users"))
    for _ in range(2):  # The export is not taken for a log, though it lies beside one.
        audit("export . --output turns.jsonl")
    with open("turns.jsonl") as file:
        turn, erased = map(json.loads, file)
    assert [step["type"] for step in turn["steps"]] == ["call", "tool", "call"]
    assert (turn["steps"][1]["approval"]["by"], erased["content"]) == ("staff-3", "erased")
