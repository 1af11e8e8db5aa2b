"""`AcpAgent` against a real agent's process, with faults."""

import sys
from decimal import Decimal
from pathlib import Path

import pytest
from helpers import WAIT
from relay_helpers import until

from llmevents import Chat, CustomStep, ToolStep, Transcript
from llmevents.agents import AcpAgent
from llmevents.testing import check_grammar

PROGRAM = [sys.executable, Path(__file__).with_name("acp_program.py")]


@pytest.fixture
def chat(bus, event_recorder, tmp_path):
    with Chat(AcpAgent(PROGRAM, cwd=tmp_path), bus=bus, path=tmp_path / "chat.json") as chat:
        yield chat
    check_grammar(event_recorder.events)
    assert Transcript.load(tmp_path / "chat.json").turns == chat.transcript.turns


def of_kind(kind, turn):
    return [step for step in turn.steps if isinstance(step, kind)]


@pytest.mark.parametrize("allowed", [True, False])
def test_a_whole_turn(allowed, chat):
    chat.bus.on_approval_start(lambda e: chat.bus.decide(e.stream_id, e.index, allowed))
    chat.send("work").result(WAIT)
    turn = chat.send("work").result(WAIT)
    command, edit = of_kind(ToolStep, turn)
    assert (turn.outcome, turn.usage.cost, turn.steps[0].message.thinking) == (
        "ok",
        Decimal("0.25"),
        "Hm.",
    )
    assert (command.call.arguments, command.output, command.state) == (
        {"command": "pytest"},
        "one\ntwo\n",
        "error",
    )
    assert (edit.state, edit.approval.question) == ("ok" if allowed else "denied", "Edit a.py")
    assert "-x = 1\n+x = 2" in edit.output
    assert turn.reply.text == ("allow_once" if allowed else "reject_once")
    assert of_kind(CustomStep, turn)[0].data[0]["content"] == "Fix it"


def test_a_session_goes_on_until_the_history_differs(chat):
    answers = [chat.send("echo").result(WAIT).reply.text for _ in range(2)]
    assert answers == ["s1: []"] * 2
    again = chat.regenerate().result(WAIT).reply.text
    assert again.startswith("s2:") and again.count("assistant: s1") == 1


def test_it_gets_no_files_of_ours(chat):
    assert chat.send("read").result(WAIT).reply.text == "refused False"


@pytest.mark.parametrize("reason", ["max_tokens", "refusal", "max_turn_requests"])
def test_only_end_turn_is_whole(reason, chat):
    turn = chat.send(reason).result(WAIT)
    assert (turn.outcome, turn.reply.text, turn.reply.complete) == ("incomplete", "Half", False)


def test_a_tool_with_no_ending_is_unknown(chat):
    assert of_kind(ToolStep, chat.send("forget").result(WAIT))[0].state == "unknown"


def test_an_agent_that_dies_is_started_again(chat):
    turn = chat.send("die").result(WAIT)
    assert (turn.outcome, turn.reply.text, turn.reply.complete) == ("error", "Half", False)
    assert "status 3" in turn.detail and "out of memory" in turn.detail
    assert of_kind(ToolStep, turn)[0].state == "unknown"
    assert "Half" in chat.send("echo").result(WAIT).reply.text


def is_gone(pid):
    stat = Path(f"/proc/{pid}/stat")
    return not stat.exists() or ") Z" in stat.read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("manner", "state"), [("obey", "cancelled"), ("lie", "unknown"), ("ignore", "unknown")]
)
def test_stop_ends_the_turn_whatever_the_agent_does(manner, state, chat):
    with chat.subscribe(lambda event: event.type == "tool_run_progress" and chat.stop()):
        turn = chat.send(manner).result(WAIT)
    assert (turn.outcome, of_kind(ToolStep, turn)[0].state) == ("cancelled", state)
    for plan in of_kind(CustomStep, turn):
        until(lambda plan=plan: is_gone(plan.data[0]["content"]))
    assert chat.send("echo").result(WAIT).outcome == "ok"


def test_stop_cancels_a_request_for_permission(chat):
    chat.bus.on_approval_start(lambda event: chat.stop())
    edit = of_kind(ToolStep, chat.send("work").result(WAIT))[1]
    assert (edit.approval.decision, edit.state) == ("cancelled", "cancelled")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("no-such-agent", "No such file"),
        ([sys.executable, "-c", "raise SystemExit('log in first')"], "log in first"),
    ],
)
def test_an_agent_that_cannot_start(command, words):
    with Chat(AcpAgent(command)) as chat:
        turn = chat.send("work").result(WAIT)
    assert (
        turn.outcome == "error" and "could not be started" in turn.detail and words in turn.detail
    )
