"""The publisher, the follower and the consumer, while Redis is well."""

import asyncio
import os
import threading

import attrs
import pytest
from audit_helpers import cited_events, events_of, rich_events
from helpers import ROOT, WAIT, closed_port_url, run_python
from relay_helpers import SOON, Heard, drained, failed_after, renamed, send, until, words

from llmevents import Bus, ConfigError, Message, Request, RequestEnd, RequestStart, StreamError
from llmevents.audit import AuditLog, read, verify
from llmevents.delivery import ThreadDelivery
from llmevents.relay import RedisConsumer, RedisFollower, RedisPublisher, RelayError
from llmevents.testing import Fault, Reply, check_grammar

from relay_helpers import relay_fixture, unstarted_fixture  # noqa: F401  # isort: skip

NOWHERE = closed_port_url().replace("http", "redis")


def test_a_call_is_seen_live_and_whole(relay, llm_server):
    llm_server.add(Reply("Half and half", fault=Fault.stall("Half and")))
    client, here = llm_server.client("anthropic"), Heard()
    client.bus.subscribe(relay.publisher())
    client.bus.subscribe(here)
    follower, consumer = relay.follow("s"), relay.consume()
    stream = client.stream("Hi", stream_id="s", metadata={"user": 7}, raw_frames=True).start()
    for heard in (follower, consumer):
        assert heard.wait_for("text_delta").delta == "Half and"
    llm_server.resume()
    assert follower.future.result(WAIT) == stream.result(WAIT)
    assert follower.events == consumer.ended() == here.events
    assert [event.time for event in follower.events] == [event.time for event in here.events]


def test_every_place_can_be_resumed_from(relay):
    events = cited_events()
    relay.publish(events)
    for seq in range(len(events) + 1):
        follower = RedisFollower(relay.url, "cited", after=str(seq))
        assert list(follower) == events[seq + 1 :]
    assert RedisFollower(relay.url, "cited", after=5).run() == events[-1].message
    assert list(RedisFollower(relay.url, "cited", after="")) == events


def test_a_long_stream_with_a_large_request_and_an_odd_id(relay):
    events = renamed(words(count=1200), "a b:{é}\r\n")
    request = Request(model="m", messages=(Message.user("x" * 3_000_000 + "\ud83d"),))
    relay.publish([attrs.evolve(events[0], request=request), *events[1:]])
    start, *rest = RedisFollower(relay.url, "a b:{é}\r\n")
    assert rest == events[1:]
    assert start.request.messages[0].text == "x" * 3_000_000 + "\ufffd"


def test_a_failure_at_the_provider_is_raised_after_its_end(relay):
    events = events_of(Reply("Half", fault=Fault.error("melted")).stream(stream_id="s"))
    relay.publish(events)
    heard = relay.follow()
    with pytest.raises(StreamError, match="melted") as caught:
        heard.future.result(WAIT)
    assert (heard.events, caught.value.partial.text) == (events, "Half")


def test_a_follower_runs_on_an_event_loop_with_no_thread(relay):
    events, publisher = words(), relay.publisher()
    send(publisher, events[:5])

    async def main():
        seen, threads = [], threading.active_count()
        async for event in RedisFollower(relay.url, "s", after=2):
            seen.append(event)
            assert threading.active_count() <= threads + 1  # The loop's own, for getaddrinfo.
            if event.seq == 4:
                asyncio.get_running_loop().call_soon(send, publisher, events[5:])
        return seen, await RedisFollower(relay.url, "s")

    assert asyncio.run(main()) == (events[3:], events[-1].message)


def test_awaiting_followers_waits_for_their_async_handlers(relay):
    relay.publish(events := words(count=1100))
    bus, seen = Bus(), []

    @bus.on_any
    async def note(event):
        await asyncio.sleep(0)
        seen.append(event)

    async def main():
        await asyncio.gather(*(RedisFollower(relay.url, "s", bus=bus) for _ in range(3)))
        return len(seen)

    assert asyncio.run(main()) == 3 * len(events)


def leave_by_cancel(follower, heard):
    threading.Thread(target=lambda: (heard.reach(5), follower.cancel())).start()
    assert follower.run().stop_reason == "cancelled"


def leave_by_break(follower, heard):
    for event in follower:
        if event.seq == 4:
            break


async def leave_async_by_cancel(follower, heard):
    threading.Thread(target=lambda: (heard.reach(5), follower.cancel())).start()
    assert (await follower).stop_reason == "cancelled"


async def leave_by_task_cancel(follower, heard):
    task = asyncio.ensure_future(follower)
    await asyncio.to_thread(heard.reach, 5)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


@pytest.mark.parametrize(
    "leave", [leave_by_cancel, leave_by_break, leave_async_by_cancel, leave_by_task_cancel]
)
def test_leaving_closes_the_grammar_and_the_connection_but_not_the_call(relay, leave):
    events, publisher, heard = words(), relay.publisher(), Heard()
    send(publisher, events[:5])
    follower = RedisFollower(relay.url, "s", bus=heard.bus)
    if waiting := leave(follower, heard):
        asyncio.run(waiting)
    assert failed_after(heard.events, events[:5]) is None
    until(lambda: not relay.followers())
    with pytest.raises(RuntimeError, match="runs once"):
        follower.run()
    send(publisher, events[5:])
    assert list(RedisFollower(relay.url, "s")) == events


def test_a_follower_that_is_cancelled_first_needs_no_redis():
    follower = RedisFollower(NOWHERE, "s")
    follower.cancel()
    assert failed_after(list(follower), []) is None


def test_a_critical_subscriber_stops_a_follower(relay):
    relay.publish(events := words())
    heard = Heard()
    heard.bus.subscribe(lambda event: 1 / (event.seq - 3), critical=True)
    with pytest.raises(ZeroDivisionError):
        RedisFollower(relay.url, "s", bus=heard.bus).run()
    assert failed_after(heard.events, events[:4]).kind == "subscriber"


def test_a_stream_that_never_appears_ends_in_an_error(relay):
    relay.publish(words(), prefix="other")
    start, end = drained(RedisFollower(relay.url, "s", timeout=SOON))
    check_grammar([start, end])
    assert end.message.error.kind == "timeout" and "no stream 's'" in end.message.error.detail
    [end] = drained(RedisFollower(relay.url, "s", after=7, timeout=0.05))
    assert (end.seq, end.message.error.kind) == (8, "timeout")
    assert RedisFollower(relay.url, "s", prefix="other").run().complete


def test_an_id_that_is_used_again_never_splices_two_answers(relay):
    first, second = words(count=30), rich_events()
    publisher = relay.publisher()
    send(publisher, first[:4])
    early = relay.follow()
    early.reach(4)
    relay.publish(second)
    consumer = relay.consume()
    assert list(RedisFollower(relay.url, "s")) == second
    consumer.reach(4)
    send(publisher, first[4:])
    assert early.ended() == first
    assert consumer.ended(2) == first + second


@pytest.mark.parametrize("missing", [0, 5])
def test_a_publisher_that_misses_an_event_says_so(relay, missing):
    events, publisher = words(), relay.publisher()
    send(publisher, events[:missing])
    with pytest.raises(RelayError, match=f"not given event {missing}"):
        publisher.on_any(events[missing + 1])
    send(publisher, events[missing + 2 :])
    assert "not given" in failed_after(relay.follow().ended(), events[:missing]).detail


def test_closing_a_publisher_ends_its_streams(relay):
    events, publisher = words(), relay.publisher()
    send(publisher, events[:5])
    publisher.close()
    assert "closed" in failed_after(relay.follow().ended(), events[:5]).detail
    with pytest.raises(RelayError, match="closed"):
        send(publisher, words("late"))


def test_retention_is_bounded(relay):
    relay.publish(words("old"), retention=0.1, heartbeat=0.01)
    until(lambda: relay.admin.keys() == [b"llmevents:index"])
    [(old, _)] = relay.admin.xrange("llmevents:index")
    until(lambda: relay.admin.time()[0] * 1000 > int(old.split(b"-")[0]) + 24 * 100)
    relay.publish(words("new"), retention=0.1, heartbeat=0.01)
    assert [e[1][b"stream_id"] for e in relay.admin.xrange("llmevents:index")] == [b"new"]


def test_a_group_shares_whole_streams_and_each_group_gets_all(relay):
    members, other = [relay.consume(), relay.consume()], relay.consume("other")
    gate, publisher = threading.Barrier(2, timeout=WAIT), relay.publisher()
    for member in members:  # Each is held at its first stream, so the next goes to the other.
        member.bus.on_message_start(lambda e, m=member: len(m.events) == 1 and gate.wait())
    streams = [renamed(rich_events(), f"s{number}") for number in range(250)]
    send(publisher, streams[0])
    until(lambda: gate.n_waiting)
    for events in zip(*streams[1:], strict=True):
        send(publisher, events)
    until(lambda: sum(len(m.events) for m in members) == len(other.events) == 250 * len(streams[0]))
    for events in streams:
        shares = sorted((member.of(events[0].stream_id) for member in members), key=len)
        assert shares == [[], events] and other.of(events[0].stream_id) == events
    until(lambda: relay.pending() == 0)


def test_a_stream_is_acknowledged_only_after_queued_subscribers_have_run(relay):
    heard, seen = Heard(), []

    def look(event):
        if event.type == "message_end":
            relay.admin.blpop("nothing", SOON)  # Time for an acknowledgement that did not wait.
            seen.append(relay.pending())

    heard.bus.subscribe(look, via=ThreadDelivery())
    relay.publish(words())
    relay.consume(heard=heard)
    assert until(lambda: seen) == [1]
    until(lambda: relay.pending() == 0)


def test_stopping_finishes_open_streams_and_leaves_the_rest(relay, tmp_path):
    first, second, publisher = words("first"), words("second"), relay.publisher()
    send(publisher, first[:5])
    for turn in range(2):
        with AuditLog(tmp_path / "log") as log:
            heard = Heard()
            heard.bus.subscribe(log, critical=True)
            heard.bus.on_text_delta(lambda event, heard=heard: heard.consumer.stop())
            relay.consume(heard=heard).reach(5)
            if turn == 0:
                send(publisher, second + first[5:])
            heard.future.result(WAIT)
    assert list(read(tmp_path / "log")) == first + second
    assert verify(tmp_path / "log").unfinished == () and relay.pending() == 0


def test_a_stream_that_outlasts_a_stop_is_closed_and_handed_on_at_once(relay):
    events, publisher = words(), relay.publisher()
    send(publisher, events[:5])
    old = relay.consume()
    old.reach(5)
    old.consumer.stop(0.05)
    old.future.result(WAIT)
    assert "consumer stopped" in failed_after(old.events, events[:5]).detail
    send(publisher, events[5:])
    assert relay.consume(timeout=3600).ended() == events


@pytest.mark.parametrize("at", ["text_delta", "message_end"])
def test_what_a_critical_subscriber_refuses_is_not_acknowledged(relay, at):
    relay.publish(events := words())
    heard = Heard()
    heard.bus.subscribe(lambda event: 1 / (event.type != at), critical=True)
    with pytest.raises(ZeroDivisionError):
        relay.consume(heard=heard).future.result(WAIT)
    check_grammar(heard.events)
    assert relay.consume().ended() == events


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: RedisPublisher("localhost:6379"), "url must be"),
        (lambda: RedisPublisher(NOWHERE + "?colour=red"), "url must be"),
        (lambda: RedisPublisher(None), "url is a string"),
        (lambda: RedisPublisher(NOWHERE, retention=1), "retention"),
        (lambda: RedisPublisher(NOWHERE, max_buffer=0), "max_buffer"),
        (lambda: RedisPublisher(NOWHERE, prefix=""), "prefix"),
        (lambda: RedisFollower(NOWHERE, ""), "stream_id"),
        (lambda: RedisFollower(NOWHERE, "s", after="seven"), "after"),
        (lambda: RedisFollower(NOWHERE, "s", after=-1), "after"),
        (lambda: RedisFollower(NOWHERE, "s", timeout=None), "timeout"),
        (lambda: RedisConsumer(NOWHERE, "", bus=Bus()), "group"),
        (lambda: RedisConsumer(NOWHERE, "g", bus=print), "bus"),
    ],
)
def test_mistakes_are_named(make, words):
    with pytest.raises(ConfigError, match=words):
        make()


def test_a_missing_extra_says_what_to_install():
    code = "import sys; sys.modules['redis'] = None; import llmevents.relay"
    assert "pip install redis" in run_python("-c", code, cwd=ROOT).stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
def test_a_publisher_works_across_a_fork_and_flushes_at_exit(relay):
    code = """if True:
        import os, sys
        from llmevents import Bus
        from llmevents.relay import RedisPublisher
        from llmevents.testing import Reply
        bus = Bus(on_error="raise")
        bus.subscribe(RedisPublisher(os.environ["REDIS_URL"]))
        Reply("before").stream(bus=bus).run()
        child = os.fork()
        Reply("parent" if child else "child").stream(bus=bus).run()
        sys.exit(child and os.wait()[1])
    """
    assert relay.spawn("-c", code).wait(WAIT) == 0
    ends = [event for event in relay.consume().ended(3) if event.type == "message_end"]
    assert sorted(end.message.text for end in ends) == ["before", "child", "parent"]
    assert relay.admin.xlen("llmevents:index") == 3


def test_a_tasks_cancel_is_not_lost_on_any_turn_of_the_loop(relay):
    """Python 3.11's `asyncio.wait_for`, which redis-py sends with, can swallow a cancel."""
    send(relay.publisher(), words()[:5])

    async def cancel_after(turns):
        task = asyncio.ensure_future(RedisFollower(relay.url, "s"))
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task], timeout=WAIT)
        assert task.cancelled(), turns

    for turns in range(1, 80):
        asyncio.run(cancel_after(turns))


def test_the_examples(relay, tmp_path):
    path = tmp_path / "audit.jsonl"
    writer = relay.spawn(ROOT / "examples/relay_audit.py", path)
    shown, _ = relay.spawn(ROOT / "examples/relay.py").communicate(timeout=WAIT)
    assert "Air scatters blue light more than red." in shown
    until(lambda: path.exists() and "message_end" in path.read_text("utf-8"))
    writer.terminate()
    assert writer.wait(WAIT) == 0
    check_grammar(read(path))
    assert verify(path).ok and relay.pending("audit") == 0


@pytest.mark.parametrize("awaited", [False, True])
def test_a_full_queue_blocks_neither_a_followers_loop_nor_its_cancel(awaited, relay):
    relay.publish(renamed(words(count=50), "s"))
    bus, stuck, released = Bus(), threading.Event(), threading.Event()
    via = ThreadDelivery(max_pending=2)
    bus.subscribe(lambda event: (stuck.set(), released.wait(2 * WAIT)), via=via)
    follower = RedisFollower(relay.url, "s", bus=bus)

    async def main():
        task = asyncio.ensure_future(follower if awaited else asyncio.to_thread(follower.run))
        await asyncio.to_thread(stuck.wait, WAIT)
        follower.cancel()
        return await asyncio.wait_for(task, WAIT)

    assert asyncio.run(main()).stop_reason == "cancelled"
    released.set()


def test_an_async_handler_may_await_another_follower(relay):
    for name in ("first", "second"):
        relay.publish(renamed(words(count=3), name))

    async def main():
        bus, ended = Bus(), []

        @bus.on_message_end
        async def follow_on(event):
            ended.append(event.stream_id)
            if event.stream_id == "first":
                await RedisFollower(relay.url, "second", bus=bus)

        await asyncio.wait_for(RedisFollower(relay.url, "first", bus=bus), WAIT)
        return ended

    assert asyncio.run(main()) == ["first", "second"]


def test_a_follower_cannot_be_awaited_twice(relay):
    relay.publish(words())
    follower = RedisFollower(relay.url, "s")

    async def main():
        assert (await follower).complete
        with pytest.raises(RuntimeError, match="runs once"):
            await follower

    asyncio.run(main())


def test_a_request_that_is_no_chat(relay):
    events = [RequestStart("r", 0, 1.0, "embeddings"), RequestEnd("r", 1, 2.0, "embeddings", "ok")]
    consumer = relay.consume()
    relay.publish(events)
    consumer.reach(2)
    assert list(RedisFollower(relay.url, "r")) == events == consumer.events
