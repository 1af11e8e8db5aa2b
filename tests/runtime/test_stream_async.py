import asyncio
import threading

import pytest
from helpers import WAIT, chunk, rich_reply

from llmevents import Bus, Stream, StreamError
from llmevents.testing import Fault, Reply, check_grammar

BODY = rich_reply().body()


def run(main):
    return asyncio.run(asyncio.wait_for(main(), WAIT))


async def source(*chunks, hang=False, closed=None):
    try:
        for data in chunks:
            yield data
        if hang:
            await asyncio.Event().wait()
    finally:
        if closed is not None:
            closed.append(True)


def test_an_async_source_takes_no_thread():
    async def main():
        before, stream = set(threading.enumerate()), Stream(source(BODY), stream_id="s")
        new = set()
        stream.on_any(lambda event: new.update(set(threading.enumerate()) - before))
        assert [event async for event in stream] == list(Stream(BODY, stream_id="s"))
        assert not new

    run(main)


def test_an_async_source_refuses_a_sync_driver():
    with pytest.raises(TypeError, match="await stream"):
        Stream(source()).run()


def test_a_client_stream_leaves_the_loop_free_and_runs_handlers_on_it(llm_server, bus):
    llm_server.add(Reply("Hi there, you", fault=Fault.stall("Hi there")))

    async def main():
        threads, loop = set(), asyncio.get_running_loop()
        loop.run_in_executor = None  # The default executor is the application's.
        bus.on_any(lambda event: threads.add(threading.current_thread()))
        bus.on_text_delta(lambda event: loop.call_soon(llm_server.resume))
        client = llm_server.client(bus=bus)
        assert [(await client.stream("Hi")).text for _ in range(2)] == ["Hi there, you"] * 2
        assert threads == {threading.current_thread()}

    run(main)
    assert [request.connection for request in llm_server.requests] == [1, 1]


def test_retries_and_failures(llm_server, bus, event_recorder):
    again = Reply.http_error(500, headers={"retry-after": "0"})
    llm_server.add(again, Reply("Hi", fault=Fault.error(at=0)), Reply("Hi", fault=Fault.drop()))

    async def main():
        with pytest.raises(StreamError, match="connection"):
            await llm_server.client(bus=bus).stream("Hi")

    run(main)
    check_grammar(event_recorder.events)
    assert event_recorder.types.count("retry") == 2


def test_await_returns_after_async_handlers_have_run_in_order():
    bus, heard = Bus(on_error="raise"), []

    @bus.on_any
    async def slow(event):
        for _ in range(20 - event.seq % 20):
            await asyncio.sleep(0)
        heard.append(event)

    async def main():
        await Stream(BODY, bus=bus)
        check_grammar(heard)
        heard.clear()

    run(main)
    run(main)


def test_an_async_handler_runs_on_the_loop_where_it_subscribed():
    async def main():
        stream, ended = Stream(BODY), asyncio.get_running_loop().create_future()

        @stream.on_message_end
        async def note(event):
            ended.set_result(threading.current_thread())

        await stream.start()
        assert await ended is threading.current_thread()

    run(main)


def test_an_async_handler_with_no_loop_is_reported():
    errors = []
    bus = Bus(on_error=lambda error, *_: errors.append(str(error)))

    @bus.on_message_end
    async def handler(event): ...

    assert Stream(BODY, bus=bus).run().complete
    assert len(errors) == 1 and "needs an event loop" in errors[0]


def test_an_async_handlers_error_is_raised_when_asked_for(bus):
    @bus.on_message_end
    async def handler(event):
        raise KeyError("late")

    async def main():
        with pytest.raises(KeyError, match="late"):
            await Stream(BODY, bus=bus)

    run(main)


def test_an_async_handler_may_await_another_stream_on_its_bus(bus):
    texts = []

    @bus.on_message_end
    async def follow_up(event):
        if event.message.text == "one":
            texts.append((await Reply("two").stream(bus=bus)).text)

    async def main():
        await Reply("one").stream(bus=bus)

    run(main)
    assert texts == ["two"]


@pytest.mark.parametrize("how", ["cancel", "thread", "task"])
@pytest.mark.parametrize("kind", ["async", "client"])
def test_stopping_a_stalled_stream(how, kind, llm_server, bus, event_recorder):
    llm_server.add(Reply("Hi", fault=Fault.stall()))
    closed = []

    async def main():
        if kind != "async":
            stream = llm_server.client(bus=bus).stream("Hi")
        else:
            stream = Stream(source(chunk(content="Hi"), hang=True, closed=closed), bus=bus)
        task = asyncio.ensure_future(stream)
        stop = {"cancel": stream.cancel, "task": task.cancel}.get(how)
        stop = stop or threading.Thread(target=stream.cancel).start
        stream.on_text_delta(lambda event: asyncio.get_running_loop().call_soon(stop))
        await asyncio.wait([task])
        assert task.cancelled() == (how == "task")

    run(main)
    check_grammar(event_recorder.events)
    assert event_recorder.events[-1].message.stop_reason == "cancelled"
    assert closed if kind == "async" else llm_server.requests[0].hung_up.wait(WAIT)


@pytest.mark.parametrize("keep_iterator", [False, True])
def test_leaving_async_with_closes_the_grammar(keep_iterator, bus, event_recorder):
    async def main():
        async with Stream(source(BODY), bus=bus) as stream:
            async for event in (kept := aiter(stream)) if keep_iterator else stream:
                if event.type == "text_delta":
                    break
        assert not keep_iterator or kept.ag_frame is None
        check_grammar(event_recorder.events)
        assert stream.message.stop_reason == "cancelled"

    run(main)


def test_a_blocking_source_is_read_only_a_little_ahead():
    read, closed = [], threading.Event()

    def endless():
        try:
            while True:
                read.append(1)
                yield chunk(content="x")
        finally:
            closed.set()

    async def main():
        async with Stream(endless()) as stream:
            async for event in stream:
                assert len(read) < event.seq + 20
                if event.seq == 500:
                    break

    run(main)
    assert closed.wait(WAIT)


async def leave_by_break(stream):
    async with stream:
        async for event in stream:
            if event.type == "text_delta":
                break


async def leave_by_cancelling_the_task(stream):
    task = asyncio.ensure_future(stream)
    stream.on_text_delta(lambda event: task.cancel())
    await asyncio.wait([task])


async def leave_it_to_a_thread(stream):
    stream.on_text_delta(lambda event: stream.cancel())
    await stream.start()


@pytest.mark.parametrize(
    "leave", [leave_by_break, leave_by_cancelling_the_task, leave_it_to_a_thread]
)
def test_async_handlers_have_the_ending_however_the_stream_is_left(leave):
    async def main():
        stream, heard = Reply("Hi", fault=Fault.stall()).stream(), []

        @stream.on_any
        async def slow(event):
            for _ in range(100):
                await asyncio.sleep(0)
            heard.append(event)

        await leave(stream)
        check_grammar(heard)
        return heard[-1].message.stop_reason

    assert run(main) == "cancelled"


def test_a_stuck_handler_does_not_hold_up_a_cancelled_task(monkeypatch):
    monkeypatch.setattr("llmevents.runtime.on_loop._BRIEF_TIMEOUT", 0.01)

    async def stuck(event):
        await asyncio.Event().wait()

    async def main():
        stream = Reply("Hi", fault=Fault.stall()).stream()
        stream.on_message_start(stuck)
        await leave_by_cancelling_the_task(stream)
        return stream.message.stop_reason

    assert run(main) == "cancelled"


@pytest.mark.parametrize("on_a_thread", [False, True])
def test_handlers_may_make_follow_up_calls_and_are_heard_out(on_a_thread):
    long_reply = Reply("x" * 1100, delta_size=1).body()  # More than a mailbox holds.

    async def main():
        bus, ends = Bus(on_error="raise"), []
        for name in ("title", "moderation"):

            @bus.on_any
            async def follow_up(event, name=name):
                if event.type == "message_end":
                    ends.append((name, event.stream_id))
                    if event.stream_id == "first":
                        stream = Stream(long_reply, bus=bus, stream_id=name)
                        await (asyncio.to_thread(stream.run) if on_a_thread else stream)

        await Stream(BODY, bus=bus, stream_id="first")
        return len(set(ends))

    assert run(main) == 6
