"""Approval as a bracket inside a tool run."""

import asyncio
import io
import json
import threading

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from llmevents import (
    Bus,
    ConfigError,
    Run,
    ToolCall,
    Transcript,
    audit,
    current_run,
    current_tool,
)
from llmevents.agents import observe
from llmevents.helpers import OpenTree
from llmevents.subscribers import ConsoleRenderer
from llmevents.subscribers.otel import OpenTelemetry
from llmevents.testing import EventRecorder, GrammarError, check_grammar
from llmevents.web import SSEBody

CALL = ToolCall("c", "delete", {"path": "a"})


def answering(bus, allowed, **details):
    return bus.on_approval_start(lambda e: bus.decide(e.stream_id, e.index, allowed, **details))


def delete(run, **options):
    with run.tool(CALL) as tool:
        if tool.ask("It deletes.", **options).wait():
            tool.result("Deleted.")
    return tool


def turn(bus, is_async=False, **options):
    """Return the tool's step, once the grammar has been checked."""

    async def in_a_task():
        async with run, run.tool(CALL) as tool:
            if await tool.ask("It deletes.", **options):
                tool.result("Deleted.")

    (run := Run(bus=bus, metadata={"user": "u"})).subscribe(heard := EventRecorder())
    run.subscribe(transcript := Transcript())
    if is_async:
        asyncio.run(in_a_task())
    else:
        with run:
            delete(run, **options)
    check_grammar(heard.events)
    return transcript.turns[0].steps[0]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("on_a_thread", [False, True])
@pytest.mark.parametrize(
    ("act", "decision", "state", "told"),
    [
        (lambda bus, e: bus.decide(e.stream_id, e.index, True), "allowed", "ok", "Deleted."),
        (
            lambda bus, e: bus.decide(e.stream_id, e.index, False, reason="No."),
            "denied",
            "denied",
            "No.",
        ),
        (lambda bus, e: bus.cancel(e.stream_id), "cancelled", "cancelled", "before it began"),
    ],
)
def test_each_decision(act, decision, state, told, on_a_thread, is_async, bus):
    def start(event):
        thread = threading.Thread(target=act, args=(bus, event))
        thread.start() if on_a_thread else thread.run()

    bus.on_approval_start(start)
    step = turn(bus, is_async)
    assert (step.approval.decision, step.state) == (decision, state)
    assert told in step.result.content[0].text
    assert step.started == (step.approval.ended if decision == "allowed" else None)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_timeout_denies(is_async, bus):
    step = turn(bus, is_async, timeout=0.01)
    assert (step.approval.decision, step.state) == ("denied", "denied")


def test_the_first_decision_wins(bus):
    answers = []
    bus.on_tool_run_start(lambda e: answers.append(bus.decide(e.stream_id, e.index, True)))
    for allowed in (False, True):
        bus.on_approval_start(
            lambda e, a=allowed: answers.append(bus.decide(e.stream_id, e.index, a))
        )
    assert (turn(bus).state, answers) == ("denied", [False, True, False])
    assert not bus.decide("nobody", 0, True)


def test_a_stop_just_after_the_decision_still_stops(bus):
    answering(bus, True)
    bus.on_approval_start(lambda event: bus.cancel(event.stream_id))
    step = turn(bus)
    assert (step.approval.decision, step.state) == ("allowed", "cancelled")


def test_mistakes_approve_nothing(bus, event_recorder):
    with Run(bus=bus) as run, run.tool(CALL) as tool:
        asked = tool.ask()
        with pytest.raises(TypeError, match="await"):
            bool(asked)
        with pytest.raises(RuntimeError, match="wait for that"):
            tool.result("Deleted.")
        with pytest.raises(ConfigError, match="True or False"):
            bus.decide(run.id, 0, "false")
    check_grammar(event_recorder.events)
    assert (event_recorder.events[-3].decision, event_recorder.events[-2].outcome) == (
        "cancelled",
    ) * 2


def test_a_decision_that_cannot_be_logged_runs_nothing():
    class Log:
        def on_approval_end(self, event):
            raise OSError("the disk is full")

    answering(bus := Bus(on_error=lambda *details: None), True)
    bus.subscribe(Log(), critical=True)
    with pytest.raises(OSError), Run(bus=bus) as run, run.tool(CALL, catch=Exception) as tool:
        tool.ask().wait()
        pytest.fail("the tool ran")


def test_a_record_that_breaks_off_closes_its_approval(bus, event_recorder):
    answering(bus, True)
    turn(bus)
    tree, head = OpenTree(), event_recorder.events[:3]
    for event in head:
        tree.add(event)
    closing = tree.close(None, "cancelled")
    check_grammar(head + closing)
    transcript = Transcript()
    for event in head:
        transcript.add(event)
    transcript.close()
    check_grammar(transcript.events())
    with pytest.raises(GrammarError, match="an approval ends once"):
        check_grammar(
            [
                *head,
                closing[0],
                type(closing[0])(head[0].stream_id, 4, closing[0].time, 0, "allowed"),
            ]
        )


@pytest.mark.parametrize("level", ["events", "metadata"])
def test_the_audit_log_says_who_decided_until_it_is_erased(level, bus, tmp_path):
    path = tmp_path / "calls.jsonl"
    answering(bus, True, by="staff-3")
    with audit.AuditLog(path, level=level) as log, bus.subscribe(log):
        live = turn(bus).approval
    (logged,) = audit.turns(path)
    assert (logged.steps[0].approval.by, logged.steps[0].approval.ended) == ("staff-3", live.ended)
    with audit.AuditLog(path) as log:
        log.erase(where={"user": "u"})
    assert audit.verify(path).ok and "staff-3" not in path.read_text()


def test_the_console_a_span_and_a_saved_transcript(bus, tmp_path):
    exporter, traces = InMemorySpanExporter(), TracerProvider()
    traces.add_span_processor(SimpleSpanProcessor(exporter))
    bus.subscribe(OpenTelemetry(tracer_provider=traces))
    bus.subscribe(ConsoleRenderer(screen := io.StringIO()))
    bus.subscribe(transcript := Transcript())
    answering(bus, False, by="staff-3", reason="No.")
    turn(bus)
    assert screen.getvalue().splitlines()[1:4] == [
        "◆ delete needs approval: It deletes.",
        "  delete denied by staff-3: No.",
        "⊘ delete denied",
    ]
    assert dict(exporter.get_finished_spans()[0].events[1].attributes) == {
        "llmevents.approval.decision": "denied",
        "llmevents.approval.by": "staff-3",
    }
    transcript.save(tmp_path / "chat.json")
    assert Transcript.load(tmp_path / "chat.json").turns == transcript.turns


@pytest.mark.parametrize("protocol", ["llmevents", "ag-ui", "ai-sdk"])
def test_a_browser_gets_the_decision_but_not_who_made_it(protocol, bus):
    answering(bus, True, by="staff-3")
    body = SSEBody(Run(bus=bus), protocol, loop=delete, reveal=["metadata", "request", "errors"])
    text = b"".join(body).decode()
    assert json.dumps({"decision": "allowed"}, separators=(",", ":"))[1:-1] in text
    assert "It deletes." in text and "staff-3" not in text


def test_code_finds_its_run_and_its_tool():
    assert (current_run(), current_tool()) == (None, None)
    with Run() as run, run.tool(CALL) as tool, Run() as inner:
        assert (current_run(), current_tool(), tool.run) == (inner, tool, run)


def test_observe_names_what_it_takes():
    with pytest.raises(ConfigError, match=r"pydantic-ai.*OpenAI.*LangGraph.*Strands.*not object"):
        observe(object())
    with pytest.raises(ConfigError, match="a set of tools' names"):
        observe(object(), approve="delete")
