"""`via=`, with the deliveries that need no toolkit."""

import asyncio
import gc
import os
import queue
import threading

import pytest
from helpers import DONE, ROOT, WAIT, chunk, fragment, rich_reply, run_python

from llmevents import Bus, Stream
from llmevents.delivery import AsyncioDelivery, Delivery, ThreadDelivery
from llmevents.testing import EventRecorder, Reply, check_grammar


class Gated(EventRecorder):
    """Stuck in its first event until `gate` is set."""

    def __init__(self):
        super().__init__()
        self.gate = threading.Event()

    def on_any(self, event):
        super().on_any(event)
        assert self.gate.wait(WAIT)


class Manual(Delivery):
    """A toolkit of the user's own."""

    def __init__(self, **options):
        super().__init__(**options)
        self.callbacks = queue.SimpleQueue()

    def schedule(self, callback):
        self.callbacks.put(callback)

    def run(self):
        while not self.callbacks.empty():
            self.callbacks.get()()


def long_reply(deltas=200):
    return Reply("x" * deltas, delta_size=1)


def deltas_of(recorder):
    return [event.delta for event in recorder.events if event.type.endswith("_delta")]


def test_a_worker_gets_every_event_in_order_on_one_thread(bus, event_recorder):
    heard, threads, via = EventRecorder(), set(), ThreadDelivery()
    with (
        bus.subscribe(heard, via=via),
        bus.subscribe(lambda event: threads.add(threading.current_thread().name), via=via),
    ):
        rich_reply().stream(bus=bus).run()
    assert heard.events == event_recorder.events
    assert threads == {"llmevents-delivery"}


def test_a_stuck_subscriber_that_coalesces_slows_nobody_and_loses_nothing(bus, event_recorder):
    slow = Gated()
    subscription = bus.subscribe(slow, via=ThreadDelivery(coalesce=True, max_pending=1))
    long_reply(3000).stream(bus=bus).run()
    assert len(deltas_of(event_recorder)) == 3000
    assert not subscription.flush(0.01)
    slow.gate.set()
    assert subscription.flush(WAIT)
    assert deltas_of(slow) == ["x" * 3000]
    assert [event.seq for event in slow.events] == [0, 1, 2, 3002, 3003]


def test_overlapping_calls_merge_apart_and_so_do_streams_that_share_an_id():
    bus, heard, via = Bus(), EventRecorder(), Manual()
    bus.subscribe(heard, via=via)
    body = fragment('{"a"', "f", "1") + fragment('{"b"', "g", "2", 1)
    body += fragment(":1}") + fragment(":2}", index=1) + chunk("tool_calls") + DONE
    for _ in range(2):
        Stream(body, bus=bus, stream_id="same").run()
    via.run()
    assert deltas_of(heard) == ['{"a":1}', '{"b":2}'] * 2


def test_each_handler_of_a_subscriber_gets_all_the_content():
    class Both(EventRecorder):
        text = ""

        def on_text_delta(self, event):
            self.text += event.delta

    stream = long_reply().stream()
    with stream.subscribe(both := Both(), via=Manual()):
        stream.run()
    assert [both.text] == deltas_of(both) == ["x" * 200]


@pytest.mark.parametrize("coalesce", [True, False])
def test_many_streams_on_many_threads(coalesce):
    bus, heard = Bus(on_error="raise"), EventRecorder()
    with bus.subscribe(heard, via=ThreadDelivery(coalesce=coalesce, max_pending=3)):
        streams = [rich_reply(delta_size=1).stream(bus=bus).start() for _ in range(20)]
        messages = [stream.result(WAIT) for stream in streams]
    for stream, message in zip(streams, messages, strict=True):
        events = [event for event in heard.events if event.stream_id == stream.id]
        assert [event.seq for event in events] == sorted({event.seq for event in events})
        assert "".join(e.delta for e in events if e.type == "text_delta") == message.text
        assert events[-1].message == message


@pytest.mark.parametrize("drive", ["start", "await"])
def test_a_full_queue_pushes_back_and_cancel_still_works(bus, event_recorder, drive):
    slow, stream = Gated(), long_reply().stream(bus=bus)
    subscription = bus.subscribe(slow, via=ThreadDelivery(max_pending=10))
    if drive == "start":
        stream.start()
    else:
        threading.Thread(target=asyncio.run, args=[stream._driver.arun(stream)]).start()
    event_recorder.wait_for("text_delta", count=8)
    with pytest.raises(TimeoutError):
        stream.result(0.05)
    assert len(event_recorder.events) <= 11
    stream.cancel()
    assert stream.result(WAIT).stop_reason == "cancelled"
    slow.gate.set()
    subscription.close()
    check_grammar(slow.events)


def test_a_full_queue_on_the_driving_thread_is_worked_off_there():
    heard, stream = EventRecorder(), long_reply().stream()
    with stream.subscribe(heard, via=Manual(coalesce=False, max_pending=4)):
        stream.run()
        assert len(heard.events) >= 200
    check_grammar(heard.events)


def test_flush_on_the_deliverys_own_thread_keeps_its_timeout():
    heard, stream, via = EventRecorder(), long_reply().stream(), Manual(coalesce=False)
    subscription = stream.subscribe(heard, via=via)
    stream.run()
    assert not subscription.flush(0)
    assert len(heard.events) < 200
    via.run()
    check_grammar(heard.events)


def test_subscribers_that_share_a_worker_take_turns():
    bus, via, other = Bus(), ThreadDelivery(), threading.Event()
    waits = []
    with (
        bus.subscribe(lambda event: waits.append(other.wait(0.01)), via=via),
        bus.subscribe(lambda event: other.set(), via=via),
    ):
        long_reply().stream(bus=bus).run()
    assert waits[-1]


def test_errors_reach_on_error_and_later_events_still_come():
    errors = []
    bus = Bus(on_error=lambda *report: errors.append(report))

    def failing(event):
        if event.type == "message_start":
            raise SystemExit
        raise KeyError(event.type)

    with bus.subscribe(failing, via=ThreadDelivery()):
        assert Reply("Hi").stream(bus=bus).run().complete
    assert [error.args[0] for error, _, _ in errors] == [event.type for _, event, _ in errors]
    assert len(errors) == 4 and errors[0][2] is failing


def test_a_handler_may_close_its_own_subscription(bus):
    closed = threading.Event()
    subscription = bus.subscribe(
        lambda event: (subscription.close(), closed.set()), via=ThreadDelivery()
    )
    long_reply().stream(bus=bus).run()
    assert closed.wait(WAIT) and subscription.flush(WAIT)


def test_a_toolkit_that_has_gone_ends_the_subscription():
    class Gone(Delivery):
        def schedule(self, callback):
            raise RuntimeError("no window")

    bus, via = Bus(on_error="raise"), Gone(coalesce=False, max_pending=1)
    bus.subscribe(print, via=via)
    assert long_reply().stream(bus=bus).run().complete
    assert via.closed and not bus.signal("text_delta").receivers


def test_a_delivery_whose_thread_has_ended_holds_nothing_up():
    made = []
    thread = threading.Thread(target=lambda: made.append(Manual(coalesce=False, max_pending=1)))
    thread.start()
    thread.join()
    stream = long_reply().stream()
    stream.subscribe(print, via=made[0])
    assert stream.start().result(WAIT).complete


@pytest.mark.parametrize("how", ["closed", "dropped"])
def test_a_worker_ends_with_its_delivery(how):
    bus, via = Bus(), ThreadDelivery()
    worker = via._thread
    with bus.subscribe(lambda event: None, via=via):
        Reply("Hi").stream(bus=bus).run()
    if how == "closed":
        via.close()
    else:
        del via
    for _ in range(WAIT * 10):
        worker.join(0.1)
        if not worker.is_alive():
            return
        gc.collect()
    pytest.fail("the worker is still there")


def test_exit_cancels_a_stream_that_feeds_a_slow_worker_and_delivers_its_end():
    program = """
import time
from llmevents.delivery import ThreadDelivery
from llmevents.testing import Reply
stream = Reply("x" * 5000, delta_size=1).stream()
def slow(event):
    time.sleep(0.005)
    if event.type == "message_end":
        print(event.message.stop_reason)
stream.subscribe(slow, via=ThreadDelivery(max_pending=10))
stream.start()
"""
    done = run_python("-c", program, cwd=ROOT)
    assert (done.stdout, done.stderr) == ("cancelled\n", "")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_worker_comes_back_after_a_fork():
    program = """
import os
from llmevents.delivery import ThreadDelivery
from llmevents.testing import Reply
stream = Reply("Hi").stream()
stream.subscribe(lambda event: print(event.type), via=ThreadDelivery())
os.wait() if os.fork() else stream.run()
"""
    assert run_python("-c", program, cwd=ROOT).stdout.endswith("text_end\nmessage_end\n")


def test_plain_handlers_run_on_a_loop():
    async def main():
        loops, ended, stream = set(), asyncio.Event(), long_reply().stream()

        def handler(event):
            loops.add(asyncio.get_running_loop())
            if event.type == "message_end":
                ended.set()

        stream.subscribe(handler, via=AsyncioDelivery(max_pending=2))
        stream.start()
        await ended.wait()
        assert loops == {asyncio.get_running_loop()}

    asyncio.run(main())


def test_waiting_for_a_loop_that_only_this_thread_could_run_returns():
    async def delivery():
        return AsyncioDelivery(max_pending=2)

    with asyncio.Runner() as runner:
        heard, stream = EventRecorder(), Reply("Hi").stream()
        subscription = stream.subscribe(heard, via=runner.run(delivery()))
        stream.run()
        assert not subscription.flush()
        while not subscription.flush():
            runner.run(asyncio.sleep(0))
    check_grammar(heard.events)


def test_default_via_serves_an_object_and_its_methods_unless_via_is_given():
    bus, heard = Bus(), EventRecorder()
    heard.default_via, chosen = Manual(), Manual()
    bus.subscribe(heard)
    bus.on_message_end(heard.on_any)
    bus.subscribe(heard, via=chosen)
    Reply("Hi").stream(bus=bus).run()
    assert heard.events == []
    heard.default_via.run()
    assert len(heard.events) == 6
    chosen.run()
    assert len(heard.events) == 11


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="via= takes a Delivery"):
        Bus().subscribe(print, via=ThreadDelivery)
    with pytest.raises(ValueError, match="max_pending must be 1 or more"):
        ThreadDelivery(max_pending=0)
    with pytest.raises(RuntimeError, match="no event loop"):
        AsyncioDelivery()
