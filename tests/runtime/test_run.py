"""A run's events, outcomes and children."""

import asyncio
import dataclasses
import datetime
import gc
import itertools
import json
import logging
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pydantic
import pytest
from helpers import WAIT, outcome_of

from llmevents import (
    Bus,
    ConfigError,
    Message,
    Run,
    RunCancelled,
    Stream,
    StreamError,
    ToolCall,
    Usage,
    event_from_dict,
    to_dict,
)
from llmevents.audit import AuditLog
from llmevents.delivery import ThreadDelivery
from llmevents.subscribers import Aggregator, CallRecorder, EventLogger
from llmevents.testing import EventRecorder, Fault, Reply, check_grammar

CALL = ToolCall("c1", "shell", {"command": "ls"})


@pytest.fixture
def events(event_recorder):
    yield event_recorder.events
    check_grammar(event_recorder.events)


def of_type(events, type):
    return [event for event in events if event.type == type]


def whole_turn(bus):
    with Run("answer", bus=bus, metadata={"conversation": "a"}) as run:
        (call,) = Reply("Looking.", CALL).stream().run().tool_calls
        with run.tool(call) as tool:
            run.emit("approved", {"by": "operator"})
            tool.progress("a.txt\n")
            tool.progress("")
            with Run("helper", metadata={"depth": 1}):
                Reply("One file.").stream().run()
            tool.result({"files": 1})
        Reply("There is one.").stream().run()
    return run


def test_a_whole_turn(bus, events, event_snapshot):
    whole_turn(bus)
    assert events == event_snapshot
    assert events[-1].usage == Usage(input_tokens=30, output_tokens=15, total_tokens=45)
    assert [event_from_dict(json.loads(json.dumps(to_dict(e)))) for e in events] == events


def test_a_call_outside_a_run_has_no_parent(llm_server, bus, events):
    llm_server.add("Hi")
    llm_server.client(bus=bus).chat("Hi")
    start = to_dict(events[0])
    assert (start["parent_id"], start["server"]) == (None, llm_server.url.removeprefix("http://"))


def nothing(tool):
    pass


def raises(tool):
    raise OSError("no such file")


@pytest.mark.parametrize(
    ("body", "outcome", "text"),
    [
        (nothing, "ok", ""),
        (lambda tool: tool.result("42"), "ok", "42"),
        (lambda tool: tool.fail("Exit 1"), "error", "Exit 1"),
        (lambda tool: tool.deny("Not here"), "denied", "Not here"),
        (raises, "error", "OSError: no such file"),
        (lambda tool: tool.result(b"raw"), "error", "TypeError: a tool's result cannot be bytes"),
        (lambda tool: [tool.deny("No"), tool.result("Ran")], "error", "RuntimeError: the tool run"),
    ],
)
def test_a_tools_outcome(body, outcome, text, bus, events):
    with Run(bus=bus) as run, run.tool(CALL, catch=Exception) as tool:
        body(tool)
    end = events[-2]
    assert (end.outcome, end.result.text[: len(text) or None]) == (outcome, text)
    assert tool.message == Message("tool", [end.result]) and events[-1].outcome == "ok"


@pytest.mark.parametrize(
    ("error", "outcome"), [(OSError("gone"), "error"), (KeyboardInterrupt(), "cancelled")]
)
def test_an_exception_that_is_not_caught_ends_both_and_propagates(error, outcome, bus, events):
    catch = (KeyError, KeyboardInterrupt)
    with pytest.raises(type(error)), Run(bus=bus) as run, run.tool(CALL, catch=catch) as tool:
        raise error
    assert [event.outcome for event in events[-2:]] == [outcome] * 2
    assert tool.message.parts[0].is_error
    assert events[-1].detail == ("OSError: gone" if outcome == "error" else "")


def test_a_result_may_be_a_dataclass_a_model_or_a_date():
    class Place(pydantic.BaseModel):
        since: datetime.date

    @dataclasses.dataclass
    class Forecast:
        place: Place
        day: datetime.date

    day = datetime.date(2026, 1, 2)
    (result,) = Message.tool_result(CALL, [Forecast(Place(since=day), day)]).parts
    assert json.loads(result.text) == [{"place": {"since": "2026-01-02"}, "day": "2026-01-02"}]


@pytest.mark.parametrize(
    ("replies", "outcome", "detail"),
    [
        ([Reply("Hi", stop_reason="length")], "incomplete", "length"),
        ([Reply("Hi", fault=Fault.error())], "incomplete", "provider"),
        ([Reply("Hi", fault=Fault.error()), Reply("From the fallback")], "ok", ""),
    ],
)
def test_the_runs_own_last_reply_decides(replies, outcome, detail, bus, events):
    with Run(bus=bus) as run:
        for reply in replies:
            outcome_of(reply.stream())
        with run.tool(CALL):
            Reply("A tool's call is not the run's own.", stop_reason="length").stream().run()
    assert events[-1].outcome == outcome and events[-1].detail.startswith(detail)


def test_mistakes(bus):
    run = Run(bus=bus)
    for early in (lambda: run.tool(CALL), lambda: run.emit("a"), lambda: Run(parent=run)):
        with pytest.raises(RuntimeError, match="`with` block"):
            early()
    with run:
        with pytest.raises(ConfigError, match="not complete"):
            run.tool(ToolCall("c", "f", complete=False))
        with pytest.raises(ConfigError, match="data must hold JSON"):
            run.emit("a", object())
        with pytest.raises(TypeError, match="catch="):
            run.tool(CALL, catch=True)
    with pytest.raises(RunCancelled, match="has ended"):
        run.tool(CALL)
    with pytest.raises(RuntimeError, match="entered once"), run:
        pass
    with pytest.raises(TypeError, match="bus="):
        Run(bus)


# Parents


def test_a_plain_thread_names_its_parent(bus, events):
    def work(parent):
        return Reply("Hi").stream(bus=bus, metadata={"b": 2}, **parent).run()

    with Run(bus=bus, metadata={"a": 1, "b": 1}) as run, ThreadPoolExecutor() as pool:
        with run.tool(CALL) as tool:
            for parent in ({}, {"parent": tool}, {"parent": run}):
                pool.submit(work, parent).result()
        work({"parent": None})
    both, own = {"a": 1, "b": 2}, {"b": 2}
    assert [(e.parent_id, e.parent_tool, e.metadata) for e in of_type(events, "message_start")] == [
        (None, None, own),
        (run.id, 0, both),
        (run.id, None, both),
        (None, None, own),
    ]


def test_a_block_that_has_ended_is_nobodys_parent(bus, events):
    with Run(bus=bus) as run:
        with run.tool(CALL):
            context = copy_context()
        context.run(lambda: Reply("Hi").stream().run())
    assert context.run(lambda: Reply("Hi").stream(bus=bus).run()).complete
    assert Reply("Hi").stream(bus=bus, parent=run).run().complete
    starts = of_type(events, "message_start")
    assert [(e.parent_id, e.parent_tool) for e in starts] == [(run.id, None), *[(None, None)] * 2]


def test_a_generator_may_leave_its_blocks_in_another_context(bus, events):
    def turn():
        with Run(bus=bus) as run, run.tool(CALL):
            yield from Reply("A long answer").stream()

    generator = turn()
    copy_context().run(next, generator)
    generator.close()
    assert [e.outcome for e in events[-2:]] == ["cancelled"] * 2


def test_a_queued_handlers_call_is_not_the_runs(bus, events):
    async def title(event):
        await Reply("A title").stream(bus=bus)

    async def main():
        async with Run(bus=bus) as run:
            run.on_custom(title)
            run.emit("begun")
            await asyncio.to_thread(recorder.wait_for, "message_end")

    bus.subscribe(recorder := EventRecorder())
    asyncio.run(main())
    assert of_type(events, "message_start")[0].parent_id is None


def test_leaving_ends_every_kind_of_unfinished_child_first(llm_server, bus, events, event_recorder):
    def tool_on_a_thread():
        with run.tool(CALL) as tool:
            tool.on_cancel((stop := threading.Event()).set)
            assert stop.wait(WAIT)

    def suspended():
        with Run("inner"):
            yield

    llm_server.add(Reply("Hello there", fault=Fault.stall()))
    client = llm_server.client(bus=bus)
    with Run(bus=bus) as run:
        undriven = client.stream("Never sent")
        client.stream("In the background").start()
        event_recorder.wait_for("text_delta")
        next(iterator := iter(Reply("Half read").stream()))
        (thread := threading.Thread(target=tool_on_a_thread)).start()
        event_recorder.wait_for("tool_run_start")
        next(generator := suspended())
    count = len(events)
    thread.join()
    generator.close()
    assert undriven.run().stop_reason == list(iterator)[-1].message.stop_reason == "cancelled"
    assert (len(events), events[-1].stream_id, len(llm_server.requests)) == (count, run.id, 1)


def test_a_tool_that_ignores_the_cancel_is_not_waited_for_without_end(
    bus, events, event_recorder, monkeypatch, caplog
):
    def stubborn():
        with run.tool(CALL) as tool:
            assert release.wait(WAIT)
            tool.progress("Too late")
            tool.result("Too late")
        return tool.message

    monkeypatch.setattr("llmevents.runtime.blocks.CHILD_TIMEOUT", 0.05)
    release = threading.Event()
    with ThreadPoolExecutor() as pool:
        with Run(bus=bus) as run:
            future = pool.submit(stubborn)
            event_recorder.wait_for("tool_run_start")
        release.set()
    assert future.result().parts == (events[-2].result,) and events[-2].outcome == "unknown"
    assert "still running" in caplog.text


def test_nothing_is_kept_after_a_run(bus):
    bus.subscribe(lambda event: None, where={"conversation": "a"})
    with Run(bus=Bus()) as outer:
        subscriber = EventRecorder()
        with Run() as run:
            run.subscribe(subscriber)
            with run.tool(CALL):
                Reply("Hi").stream().run()
        held = [weakref.ref(each) for each in (run._scope, subscriber)]
        del run, subscriber
        gc.collect()
        assert [each() for each in held] == [None] * 2 and not outer._scope.children


# Subscribers


def test_a_runs_subscriber_hears_all_under_it_on_any_bus(bus, events):
    with Run(bus=bus) as run:
        early = Reply("Made before the subscription").stream(bus=Bus())
        run.subscribe(heard := EventRecorder())
        ends = []
        run.on_message_end(ends.append)
        early.run()
        with Run(bus=Bus()):
            Reply("Below").stream().run()
        Reply("Beside").stream(bus=bus, parent=None).run()
        run.off(ends.append)
        Reply("After off").stream().run()
    texts = ["Made before the subscription", "Below", "After off"]
    assert [e.message.text for e in of_type(heard.events, "message_end")] == texts
    assert len(ends) == 2 and heard.events[-1] == events[-1]


@pytest.mark.parametrize("where", [{"conversation": "a"}, lambda tags: "conversation" in tags])
def test_where_hears_whole_streams_and_runs(where, bus, events):
    other, deltas = Bus(), []

    class Deltas:
        def on_text_delta(self, event):
            deltas.append(event.delta)

    bus.subscribe(heard := EventRecorder(), where=where)
    other.subscribe(Deltas(), where=where)
    whole_turn(bus)
    turn = list(events)
    Reply("Not this").stream(bus=bus, metadata={"user": "a"}).run()
    with other.signal("message_start").muted():
        for event in events:
            other.publish(event)
    assert heard.events == turn and "".join(deltas) == "Looking.One file.There is one."


def test_a_handler_may_emit(bus, events):
    with Run(bus=bus) as run:
        run.on_tool_run_start(lambda event: run.emit("approved", event.call.id))
        run.subscribe(later := EventRecorder())
        with run.tool(CALL):
            assert later.types == ["tool_run_start", "custom"]


@pytest.mark.parametrize(
    ("type", "ran"),
    [
        ("run_start", []),
        ("tool_run_start", ["run"]),
        ("custom", ["run", "tool"]),
        ("tool_run_progress", ["run", "tool", "approved"]),
        ("tool_run_end", ["run", "tool", "approved"]),
        ("run_end", ["run", "tool", "approved", "after"]),
    ],
)
def test_a_critical_subscriber_stops_the_run(type, ran, event_recorder, events):
    def audit(event):
        if event.type == type:
            raise OSError("disk full")

    bus, steps = Bus(on_error=lambda *error: None), []
    bus.subscribe(event_recorder)
    bus.subscribe(audit, critical=True)
    with pytest.raises(OSError, match="disk full"), Run(bus=bus) as run:
        steps.append("run")
        with run.tool(CALL, catch=Exception) as tool:
            steps.append("tool")
            run.emit("approved")
            steps.append("approved")
            tool.progress("output")
        steps.append("after")
    assert (steps, events[-1].outcome) == (ran, "error") and "disk full" in events[-1].detail


def test_a_streams_failure_is_the_runs(bus, events):
    with pytest.raises(StreamError), Run(bus=bus):
        Stream(b"data: {").run()
    assert events[-1].outcome == "error"


def test_progress_coalesces(bus):
    gate, heard = threading.Event(), []
    slow = bus.subscribe(
        lambda event: [gate.wait(WAIT), heard.append(event)], via=ThreadDelivery(coalesce=True)
    )
    with Run(bus=bus) as run, run.tool(CALL) as one, run.tool(CALL) as two:
        for n in range(100):
            one.progress(f"{n},")
            two.progress("x")
    gate.set()
    slow.close()
    check_grammar(heard, coalesced=True)
    expected = ["".join(f"{n}," for n in range(100)), "x" * 100]
    assert [event.delta for event in of_type(heard, "tool_run_progress")] == expected


def test_async_handlers_have_had_the_end_when_the_block_is_left():
    async def handle(event):
        await asyncio.sleep(0)
        heard.append(event)

    async def main():
        run = Run()
        run.subscribe(handle)
        async with run, run.tool(CALL):
            pass
        check_grammar(heard)

    heard = []
    asyncio.run(main())


async def _async_handler(self, event): ...


@pytest.mark.parametrize(
    "methods",
    [
        {"on_custom": lambda self, name, data: None},
        {"on_tool_run_start": _async_handler},
        {"on_run_strat": lambda self, event: None},
    ],
)
def test_a_handler_that_would_never_be_called_is_refused(bus, methods):
    guard = type("Guard", (), {"on_message_end": lambda self, event: None, **methods})()
    with pytest.raises(ConfigError):
        bus.subscribe(guard, critical=True)


def test_the_observers_take_runs(bus, caplog):
    calls = []
    for subscriber in (aggregator := Aggregator(), CallRecorder(calls.append), EventLogger()):
        bus.subscribe(subscriber)
    with caplog.at_level(logging.DEBUG, "llmevents.events"):
        run = whole_turn(bus)
    assert (aggregator.messages(), len(calls)) == ({}, 3)
    assert f'parent_id="{run.id}" parent_tool=0' in caplog.text and 'name="shell"' in caplog.text
    assert not any(content in caplog.text for content in ("operator", "a.txt", "files", "command"))


def test_a_generators_run_is_its_readers_too_unless_it_names_a_parent(bus, events):
    def turn(name):
        with Run(name, bus=bus, parent=None) as run:
            yield
            Reply(name).stream(parent=run).run()

    def wrapped():
        with Run("wrapped", bus=bus):
            yield

    list(itertools.zip_longest(turn("a"), turn("b")))
    for _ in wrapped():
        Reply("wrapped").stream().run()
    Reply("outside").stream(bus=bus).run()
    names = {e.stream_id: e.name for e in of_type(events, "run_start") if not e.parent_id}
    parents = [names.get(e.parent_id, "outside") for e in of_type(events, "message_start")]
    assert parents == [e.message.text for e in of_type(events, "message_end")]
    assert parents == ["a", "b", "wrapped", "outside"]


def test_handlers_that_emit_on_each_others_runs_do_not_deadlock(bus, events):
    def on_custom(event):
        if event.name == "ping":
            both_inside.wait(WAIT)
            (b if event.stream_id == a.id else a).emit("pong")

    both_inside = threading.Barrier(2)
    bus.on_custom(on_custom)
    with Run(bus=bus) as a, Run(parent=None, bus=bus) as b, ThreadPoolExecutor() as pool:
        list(pool.map(lambda run: run.emit("ping"), [a, b], timeout=WAIT))
        assert [e.name for e in of_type(events, "custom")] == ["ping", "ping", "pong", "pong"]


def test_a_queued_handler_may_emit_while_a_stream_waits_for_it(bus, events):
    def echo(event):
        if event.type == "text_delta":
            run.emit("echo")

    with Run(bus=bus) as run:
        slow = run.subscribe(echo, via=ThreadDelivery(max_pending=2))
        run.on_tool_run_end(lambda event: Reply("x" * 20, delta_size=1).stream().run())
        with run.tool(CALL):
            pass
        slow.flush()
    assert len(of_type(events, "custom")) == 20


def use_a_tool(run, bus=None):
    with run:
        with Run(bus=bus):
            Reply("Hi").stream().run()
        with run.tool(ToolCall("a", "refund")) as tool:
            return tool


def test_a_forgotten_bus_is_refused_if_an_open_log_would_miss_the_tool(tmp_path):
    with AuditLog(tmp_path / "log", level="metadata") as log:
        (bus := Bus()).subscribe(log, critical=False)
        with pytest.raises(ConfigError, match="AuditLog would miss its tools: pass Run"):
            use_a_tool(Run())
        (watched := Run()).subscribe(log)
        assert all(map(use_a_tool, (Run(bus=bus), Run(bus=Bus()), watched)))
    assert use_a_tool(Run())


def test_a_forgotten_bus_is_refused_if_its_calls_have_a_critical_subscriber(bus):
    with pytest.warns(RuntimeWarning, match="miss its tools: pass Run") as caught:
        use_a_tool(Run(), bus)
    assert caught[0].filename == __file__
    bus.subscribe(lambda event: None, critical=True)
    with pytest.raises(ConfigError, match="would miss its tools"):
        use_a_tool(Run(), bus)
