"""Runs in the log: each level, redaction, crashes, gaps and replay."""

import contextlib
import itertools
import os
import random
import re
import subprocess
import sys

import attrs
import pytest
from audit_helpers import (
    events_of,
    play_turn,
    replayed,
    rich_events,
    turn_events,
    without_seals,
    write,
)
from helpers import DROPPED_IN_FINALIZERS, ROOT, WAIT, raising_at, stride

from llmevents import Bus, Run, ToolCall
from llmevents.audit import AuditError, AuditLog, read, replay, verify
from llmevents.testing import Reply, check_grammar

SECRET, PATTERN = "sk-QZXWVJKY", r"sk-[A-Z]{8}"
CALL = ToolCall("c", "shell")
ENDS = ("message_end", "tool_run_end", "run_end")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "audit.jsonl"


@pytest.fixture
def paths(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # There are hundreds of logs.
    return (tmp_path / str(n) for n in itertools.count())


def of_type(events, *types):
    return [event for event in events if event.type in types]


def output_of(events):
    return "".join(event.delta for event in of_type(events, "tool_run_progress"))


def assert_no_trace(path):
    assert not re.search("[QZXWVJKY]{2}|sk-", without_seals(path.read_text("utf-8")))


def test_a_turn_replays_as_it_happened(path):
    write(path, events := turn_events())
    assert [(e, e.time) for e in replayed(path)] == [(e, e.time) for e in events]
    assert verify(path).unfinished == ()


def test_the_blocks_level_keeps_all_of_a_runs_own_events(path):
    write(path, events := turn_events(), level="blocks")
    own = [event for event in events if event.stream_id == "turn"]
    assert [event for event in replayed(path) if event.stream_id == "turn"] == own


def test_the_metadata_level_keeps_names_and_outcomes(path):
    with contextlib.suppress(OSError), AuditLog(path, level="metadata") as log:
        (bus := Bus()).subscribe(log, critical=True)
        with Run("outer", bus=bus):
            play_turn(bus, SECRET)
            raise OSError(SECRET)
    assert_no_trace(path)
    events = list(read(path))
    assert [(e.result.name, e.outcome) for e in of_type(events, "tool_run_end")] == [
        ("rm", "denied"),
        ("shell", "ok"),
        ("fetch", "error"),
    ]
    assert [e.name for e in of_type(events, "custom")] == ["approved"] and not output_of(events)
    assert [e.outcome for e in of_type(events, "run_end")] == ["incomplete", "ok", "error"]
    with pytest.raises(AuditError, match="metadata level"):
        replay(path, Bus())


@pytest.mark.parametrize("level", ["events", "blocks"])
@pytest.mark.parametrize("redact", [[PATTERN], lambda text: re.sub(PATTERN, "[REDACTED]", text)])
def test_redaction_covers_a_turn(path, level, redact):
    write(path, events := turn_events(SECRET), level=level, redact=redact)
    assert_no_trace(path)
    assert output_of(replayed(path)) == "found [REDACTED]\nand more\n"
    numbers = [event.seq for event in read(path) if event.stream_id == "turn"]
    assert numbers == sorted(set(numbers))
    with AuditLog(path, redact=redact) as log:
        for event in events:
            log.on_any(event)
        assert not (log._redactor._sources or log._redactor._next_seq)


def test_nothing_waits_behind_a_long_tools_output(path, bus):
    with AuditLog(path, redact=[PATTERN]) as log, bus.subscribe(log, critical=True):  # noqa: SIM117
        with Run(bus=bus) as run, run.tool(CALL) as long:
            assert [event.type for event in read(path)] == ["run_start", "tool_run_start"]
            long.progress(SECRET[:5])
            run.emit("approved")
            with run.tool(CALL) as short:
                short.progress("short ")
            Reply("Hi").stream().run()
            so_far = list(read(path))
            long.progress(SECRET[5:])
    assert output_of(so_far) == "short "
    assert [e.type for e in of_type(so_far, "custom", *ENDS)] == ["custom", *ENDS[1::-1]]
    assert output_of(replayed(path)) == "short [REDACTED]"


def test_a_tool_that_cannot_be_logged_does_not_run(path):
    (bus := Bus()).subscribe(log := AuditLog(path), critical=True)
    with pytest.raises(AuditError), Run(bus=bus) as run:
        log.close()
        with run.tool(CALL):
            pytest.fail("the tool ran")


def test_a_runs_end_is_synced(path, bus, monkeypatch):
    synced = []
    with AuditLog(path) as log, bus.subscribe(log, critical=True):
        monkeypatch.setattr(os, "fsync", lambda fd: synced.append(list(read(path))[-1].type))
        with Run(bus=bus) as run, run.tool(CALL):
            pass
        assert synced == ["run_end"]


VICTIM = """
import sys
from llmevents import Bus, Run, ToolCall
from llmevents.audit import AuditLog
from llmevents.testing import Reply

log = AuditLog(sys.argv[1], redact=sys.argv[2:])
(bus := Bus()).subscribe(log, critical=True)
with Run(bus=bus, run_id="turn") as run:
    Reply("Whole").stream(stream_id="first").run()
    with run.tool(ToolCall("c", "shell")) as tool, Run(run_id="helper"):
        tool.progress("output")
        run.emit("approved")
        stream = Reply("Half of it").stream(stream_id="inner")
        stream.on_text_end(lambda event: (print("logged", flush=True), sys.stdin.read()))
        stream.run()
"""


@pytest.mark.parametrize("redact", [[], [PATTERN]])
def test_a_killed_run_replays_closed(path, redact):
    command, env = [sys.executable, "-c", VICTIM, path, *redact], {"PYTHONPATH": str(ROOT)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | env, **pipes) as child:
        try:
            assert child.stdout.readline().strip() == b"logged"
        finally:
            child.kill()
            child.wait(WAIT)
    write(path, later := rich_events())
    assert verify(path).unfinished == ("turn", "helper", "inner")
    events = replayed(path, "turn")
    assert replayed(path) == events + later
    inner, helper, tool, turn = events[-4:]
    assert (inner.stream_id, helper.stream_id, tool.type) == ("inner", "helper", "tool_run_end")
    assert inner.message.error.kind == "truncated" and "not known" in tool.result.text
    assert (helper.outcome, tool.outcome, turn.outcome) == ("error", "unknown", "error")
    assert inner.time <= helper.time <= tool.time <= turn.time and turn.usage.input_tokens == 10
    assert of_type(events, "custom") and output_of(events) == "output"


def test_an_id_selects_all_under_it(path):
    events = turn_events()
    mixed = [e for pair in itertools.zip_longest(events, rich_events()) for e in pair if e]
    write(path, mixed)
    assert replayed(path, "turn") == events
    for id, under in (("helper", {"helper", "inner"}), ("inner", {"inner"})):
        assert replayed(path, id) == [event for event in events if event.stream_id in under]


@pytest.mark.parametrize("options", [{}, {"level": "blocks", "redact": [PATTERN]}], ids=str)
def test_any_stretch_of_a_turn_replays(paths, options):
    """The log is closed early, attached late, or loses a few events, at every point."""
    events = turn_events(SECRET)
    for cut in range(1, len(events), stride(3)):
        write(early := next(paths), events[:cut], **options)
        assert replayed(early)[-1].outcome == "error"
        if options:
            assert_no_trace(early)
        write(late := next(paths), events[cut:], **options)
        again = replayed(late)
        assert len(of_type(again, *ENDS)) == len(of_type(events[cut:], *ENDS))
        assert of_type(again, "run_start")[0].metadata == {"user": "u1"}
        for lost in (1, 4):
            write(gap := next(paths), events[:cut], **options)
            write(gap, events[cut + lost :] or events[-1:], **options)
            assert of_type(replayed(gap, "turn"), "run_end")[-1].outcome == "ok"


def test_any_loss_at_all_replays(paths):
    events = turn_events()
    for seed in range(0, 200, stride(5)):
        rng = random.Random(seed)
        kept = [event for event in events if rng.random() < 0.7]
        write(path := next(paths), kept)
        assert {e.stream_id for e in replayed(path)} == {e.stream_id for e in kept}, seed


def test_a_parents_end_waits_for_a_late_child(path):
    *events, end = turn_events()
    late = next(event for event in events if (event.stream_id, event.type) == ("inner", ENDS[0]))
    write(path, [*(event for event in events if event is not late), end, late])
    assert [(e.stream_id, getattr(e, "outcome", None)) for e in replayed(path)[-4:]] == [
        ("inner", None),
        ("helper", "incomplete"),
        ("turn", "ok"),
        ("turn", "ok"),
    ]


def test_an_id_that_is_used_again_after_a_crash(path):
    events = turn_events()
    write(path, events[:-5])
    write(path, events)
    (bus := Bus()).subscribe((again := []).append)
    replay(path, bus, "turn")
    check_grammar(again[: -len(events)])
    assert again[-len(events) :] == events and verify(path).unfinished == ("turn", "helper")


def test_a_parent_that_is_no_run_does_no_harm(path):
    start, *rest = events_of(Reply("Hi").stream(stream_id="s"))
    run = [attrs.evolve(event, stream_id="s") for event in turn_events() if event.type == "custom"]
    write(path, [attrs.evolve(start, parent_id="s"), *run, *rest])
    (bus := Bus()).subscribe((again := []).append)
    replay(path, bus)
    assert again[1:] == rest


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_a_replay_that_is_interrupted_anywhere_closes_its_runs(path, error):
    write(path, turn_events()[:-6])
    for at in range(len(replayed(path))):
        bus, heard = Bus(), []

        def interrupt(event, heard=heard, at=at):
            heard.append(event)
            if len(heard) == at + 1:
                raise error

        bus.subscribe(interrupt, critical=True)
        with contextlib.suppress(error):
            replay(path, bus)
        check_grammar(heard)


@DROPPED_IN_FINALIZERS
def test_ctrl_c_anywhere_loses_and_repeats_no_output(paths):
    for number in itertools.count(0, stride(13)):
        with AuditLog(path := next(paths), redact=[PATTERN]) as log, Run() as run:
            run.subscribe(log, critical=True)
            run.subscribe((heard := []).append)
            with contextlib.suppress(SystemExit), contextlib.ExitStack() as stack:  # noqa: SIM117
                with run.tool(CALL) as tool:
                    tool.progress("first ")
                    raised = stack.enter_context(raising_at(number, SystemExit))
                    tool.progress("second")
        assert output_of(read(path)) == output_of(heard), number
        assert len(of_type(read(path), "tool_run_end")) == 1 and verify(path).lost == 0
        if not raised:
            break
