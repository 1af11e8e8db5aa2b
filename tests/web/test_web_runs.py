"""`SSEBody` with a whole run: its own loop, or a source of its events."""

import asyncio
import contextvars
import gc
import threading
import weakref

import attrs
import pytest
from helpers import WAIT
from web_helpers import AsyncEvents, SyncEvents, events_in, fields, read_async, read_sync

from llmevents import Run, ToolCall
from llmevents.bus.queues import EventQueue
from llmevents.testing import EventRecorder, Reply, check_grammar
from llmevents.web import SSEBody
from llmevents.web.pump import MAX_BUFFERED

PROTOCOLS = ["llmevents", "ag-ui", "ai-sdk"]
CALL = ToolCall("call_a", "weather", {"city": "Oslo"})
each_way = pytest.mark.parametrize("read", [read_sync, read_async])
each_source = pytest.mark.parametrize(
    ("read", "source"),
    [(read_sync, SyncEvents), (read_async, SyncEvents), (read_async, AsyncEvents)],
)


def plain(run):
    with run.tool(Reply("Looking.", CALL).stream().run().tool_calls[0]) as tool:
        tool.progress("half")
        with Run("helper"):
            tool.result(Reply("Three.").stream().run().text)
    Reply("Cold.").stream().run()


async def awaiting(run):
    async with run.tool((await Reply("Looking.", CALL).stream()).tool_calls[0]) as tool:
        tool.progress("half")
        async with Run("helper"):
            tool.result((await Reply("Three.").stream()).text)
    await Reply("Cold.").stream()


def recorded():
    (run := Run()).subscribe(heard := EventRecorder())
    with run:
        plain(run)
    return heard.events


EVENTS = recorded()


def numbers(*limits):
    return [str(number) for number in range(*limits)]


@each_way
@pytest.mark.parametrize("loop", [plain, awaiting, lambda run: awaiting(run)])
def test_any_loop_is_served_either_way(read, loop, bus, event_recorder):
    data = read(SSEBody(Run(bus=bus), loop=loop))
    assert events_in(data) == event_recorder.events
    check_grammar(events_in(data))
    assert [event.type for event in events_in(data)] == [event.type for event in EVENTS]
    assert [e.parent_id is None for e in events_in(data) if hasattr(e, "parent_id")].count(
        True
    ) == 1
    assert fields(data, "id") == numbers(len(EVENTS))


@pytest.mark.parametrize("wrap", [lambda loop: loop, lambda loop: lambda run: loop(run)])
def test_an_async_loop_is_on_the_servers_event_loop_in_the_views_context(wrap):
    user, seen = contextvars.ContextVar("user"), []

    async def loop(run):
        seen.append((user.get(), asyncio.get_running_loop()))

    async def main():
        user.set("ada")
        body = SSEBody(Run(), loop=wrap(loop))
        user.set("bob")
        assert [chunk async for chunk in body]
        assert seen == [("ada", asyncio.get_running_loop())]

    asyncio.run(main())


def test_the_body_outlasts_async_handlers():
    run, saved = Run(), []

    async def save(event):
        saved.append(await asyncio.to_thread(lambda: event.outcome))

    async def main():
        run.on_run_end(save)
        assert [chunk async for chunk in SSEBody(run, loop=awaiting)]

    asyncio.run(main())
    assert saved == ["ok", "ok"]


@each_way
def test_tools_on_many_threads_keep_the_grammar(read):
    def work(run):
        with run.tool(CALL) as tool:
            for _ in range(MAX_BUFFERED):
                tool.progress("x")
            Reply("Hi").stream().run()

    def loop(run):
        threads = [threading.Thread(target=work, args=(run,)) for _ in range(6)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    events = events_in(read(SSEBody(Run(), loop=loop)))
    check_grammar(events)
    assert [event.type for event in events].count("tool_run_progress") == 6 * MAX_BUFFERED


@each_way
@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("reveal", [[], ["errors"]])
def test_exceptions_are_logged_and_sent_only_if_revealed(read, protocol, reveal, caplog):
    def loop(run):
        with run.tool(CALL, catch=OSError), Run("inner") as inner, inner.tool(CALL):
            raise OSError("SECRET-tool")
        raise ValueError("SECRET-loop")

    data = read(SSEBody(Run(metadata={"user": "PRIVATE"}), protocol, loop=loop, reveal=reveal))
    assert [b"SECRET-tool" in data, b"SECRET-loop" in data] == [bool(reveal)] * 2
    assert b"PRIVATE" not in data
    assert "the loop of an SSEBody failed" in caplog.text and "SECRET-loop" in caplog.text


@each_way
def test_sys_exit_in_a_plain_loop_cancels_the_run(read):
    def loop(run):
        raise SystemExit

    assert events_in(read(SSEBody(Run(), loop=loop)))[-1].outcome == "cancelled"


@each_way
@pytest.mark.parametrize("allowed", [0, 1])
def test_a_lack_of_threads_is_an_ending(read, allowed, bus, event_recorder, monkeypatch):
    real, left = threading.Thread.start, iter(range(allowed))

    def start(thread):
        if next(left, None) is None:
            raise RuntimeError("can't start new thread")
        real(thread)

    monkeypatch.setattr(threading.Thread, "start", start)
    events = events_in(read(SSEBody(Run(bus=bus), loop=lambda run: None)))
    check_grammar(events)
    check_grammar(event_recorder.events)
    assert events[-1].outcome == ("ok" if allowed else "error")


@each_way
def test_nothing_is_kept_after_the_end(read):
    run = Run()
    held = weakref.ref(run)
    read(SSEBody(run, loop=plain))
    del run
    for thread in threading.enumerate():
        if thread.name in ("llmevents-run", "llmevents-web"):
            thread.join(WAIT)
    gc.collect()
    assert held() is None


def test_a_closed_body_ends_its_run_and_never_calls_the_loop(bus, event_recorder):
    called = []
    SSEBody(Run(bus=bus), loop=called.append).close()
    check_grammar(event_recorder.events)
    assert (called, event_recorder.events[-1].outcome) == ([], "cancelled")


@pytest.mark.parametrize("loop_is_async", [False, True])
@pytest.mark.parametrize("server_is_async", [False, True])
def test_a_slow_browser_holds_the_run_back_but_not_a_cancel(
    server_is_async, loop_is_async, monkeypatch
):
    held, room_position = threading.Event(), EventQueue.room_position  # Only a waiter asks for it.
    monkeypatch.setattr(EventQueue, "room_position", lambda q: held.set() or room_position(q))
    reply, run = Reply("x" * MAX_BUFFERED * 40, delta_size=1), Run()
    run.subscribe(heard := EventRecorder())

    async def loop(run):
        await reply.stream()

    def stop_and_wait():
        assert held.wait(WAIT)
        run.cancel()
        heard.wait_for("run_end")

    async def main():
        await anext(chunks := aiter(body))
        await asyncio.to_thread(stop_and_wait)
        return [chunk async for chunk in chunks]

    body = SSEBody(run, loop=loop if loop_is_async else lambda run: reply.stream().run())
    if server_is_async:
        rest = asyncio.run(main())
    else:
        next(rest := iter(body))
        stop_and_wait()
    sent = events_in(b"".join(rest))
    check_grammar(sent)
    assert sent[-1].outcome == "cancelled" and len(sent) < MAX_BUFFERED * 20


def test_misuse(caplog):
    def generator(run):
        yield

    with pytest.raises(TypeError, match="a Run needs loop="):
        SSEBody(Run())
    with pytest.raises(TypeError, match="loop= goes with a Run"):
        SSEBody(SyncEvents(EVENTS), loop=plain)
    with pytest.raises(TypeError, match="must not yield"):
        SSEBody(Run(), loop=generator)
    with Run() as run, pytest.raises(RuntimeError, match="has not been entered"):
        SSEBody(run, loop=plain)
    events = events_in(read_sync(SSEBody(Run(), loop=lambda run: generator(run))))
    assert events[-1].outcome == "error" and "must not yield" in caplog.text


# Other sources


def resumed(source, after, until=None):
    events = source(EVENTS[after + 1 : until])
    events.id, events.after = EVENTS[0].stream_id, after
    return events


@each_source
def test_resuming_after_any_id_loses_and_repeats_nothing(read, source):
    for after in range(len(EVENTS)):
        data = read(SSEBody(resumed(source, after)))
        assert EVENTS[: after + 1] + events_in(data) == EVENTS
        assert fields(data, "id") == numbers(after + 1, len(EVENTS))


@each_source
def test_events_that_stop_early_are_closed_without_ids(read, source):
    for count in range(1, len(EVENTS)):
        data = read(SSEBody(events := source(EVENTS[:count])))
        check_grammar(events_in(data))
        assert events_in(data)[-1].outcome == "error" and events.cancelled.is_set()
        assert fields(data, "id") == numbers(count)


def test_resumed_events_that_stop_early_end_with_the_runs_own_end():
    for after in range(len(EVENTS) - 2):
        last = events_in(read_sync(SSEBody(resumed(SyncEvents, after, after + 2))))[-1]
        assert (last.stream_id, last.outcome) == (EVENTS[0].stream_id, "error")


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_what_cannot_be_resumed_fails_at_once(protocol, caplog):
    if protocol == "llmevents":
        source = SyncEvents(EVENTS[[event.type for event in EVENTS].index("tool_run_start") :])
    else:
        source = resumed(SyncEvents, 2)
    data = read_sync(SSEBody(source, protocol, reveal=["errors"]))
    assert b"begin in mid-run" in data and "begin in mid-run" in caplog.text
    assert b"Cold" not in data and not fields(data, "id") and source.cancelled.is_set()


def test_a_child_that_outlives_the_run_is_closed_first():
    cut = [event.type for event in EVENTS].index("text_end")
    events = events_in(
        read_sync(SSEBody(SyncEvents([*EVENTS[:cut], attrs.evolve(EVENTS[-1], seq=1)])))
    )
    check_grammar(events)


def test_one_stream_of_a_run_is_served_as_any_stream():
    own = [event for event in EVENTS if event.stream_id == EVENTS[1].stream_id]
    rest = SyncEvents(own[3:])
    rest.id, rest.after = own[0].stream_id, 2
    assert events_in(read_sync(SSEBody(SyncEvents(own)))) == own
    assert fields(read_sync(SSEBody(rest)), "id") == numbers(3, len(own))
