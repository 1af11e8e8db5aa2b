"""Runs through the relay: followers, consumers, faults and resuming."""

import asyncio
import contextlib
import itertools
import threading

import pytest
from helpers import DROPPED_IN_FINALIZERS, WAIT, raising_at, stride
from relay_helpers import (
    CALL,
    SOON,
    STALLED_TURN,
    Heard,
    drained,
    send,
    turn,
    under,
    until,
    words,
)

from llmevents import Bus, Run, StreamError
from llmevents.relay import RedisFollower, RelayError
from llmevents.relay.outbox import Outbox
from llmevents.testing import Fault, Reply, check_grammar

from relay_helpers import relay_fixture, unstarted_fixture  # noqa: F401  # isort: skip


def closed_after(events, told):
    """The last `run_end` of events that hold `told`, and then nothing but closing events."""
    check_grammar(events)
    assert events[: len(told)] == told
    closing = events[max(1, len(told)) :]
    assert all(event.type.endswith("_end") or event.delta == "\ufffd" for event in closing)
    assert not any(event.message.complete for event in closing if event.type == "message_end")
    assert (events[-1].type, events[-1].stream_id) == ("run_end", "r")
    return events[-1]


def test_each_id_of_a_turn_can_be_followed_and_a_consumer_has_each_event_once(relay):
    early, consumer = relay.follow("r"), relay.consume()
    relay.publish((events := turn()) + words("alone"))
    assert early.future.result(WAIT).text == "Done."
    assert early.events == events
    for id in {event.stream_id for event in events}:
        assert list(RedisFollower(relay.url, id)) == under(events, id)
    until(lambda: len(consumer.events) >= len(events) + len(words()) and relay.is_settled())
    assert [event for event in consumer.events if event.stream_id != "alone"] == events


def test_parallel_tools_and_deep_runs_arrive_in_one_order(relay):
    here = Heard()
    here.bus.subscribe(relay.publisher())

    def agent(parent, depth):
        with Run(parent=parent) as run, run.tool(CALL) as tool:
            Reply("Some words " * 5).stream().run()
            tool.progress("Working")
            if depth:
                agent(tool, depth - 1)

    def work(run):
        with run.tool(CALL) as tool:
            agent(tool, 5)

    readers = relay.follow("r"), relay.consume()
    with Run(bus=here.bus, run_id="r") as run:
        threads = [threading.Thread(target=work, args=(run,)) for _ in range(4)]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
    for heard in readers:
        heard.wait_for("run_end", count=25, timeout=WAIT)
        check_grammar(heard.events)
    assert readers[0].events == readers[1].events
    for id in {event.stream_id for event in here.events}:
        assert readers[0].of(id) == here.of(id)


def test_every_place_in_a_run_can_be_resumed_from(relay):
    relay.publish(events := turn())
    for id in ("r", "sub"):
        tree = under(events, id)
        for place in range(len(tree) + 1):
            follower = RedisFollower(relay.url, id, after=str(place))
            assert (follower.id, follower.after, list(follower)) == (id, place, tree[place + 1 :])
    assert RedisFollower(relay.url, "r", after=len(events) - 2).run().text == "Done."


def test_a_reader_that_has_had_more_than_redis_holds_still_gets_the_end(relay):
    relay.publish(turn()[:5])
    [end] = drained(RedisFollower(relay.url, "r", after=30))
    assert (end.type, end.outcome) == ("run_end", "error")


@pytest.mark.parametrize(
    ("last", "then", "reason", "error"),
    [
        (Reply("Whole"), lambda run: None, "stop", None),
        (None, lambda run: None, "stop", None),
        (Reply("Whole"), Run.cancel, "cancelled", None),
        (Reply("Whole"), lambda run: 1 / 0, "error", "ZeroDivisionError"),
        (Reply("Half", stop_reason="length"), lambda run: None, "length", None),
        (Reply("Half", fault=Fault.error("melted")), lambda run: None, "error", "melted"),
    ],
)
def test_the_result_is_whole_only_if_the_run_was(relay, last, then, reason, error):
    here = Heard()
    with contextlib.suppress(ZeroDivisionError), Run(bus=here.bus, run_id="r") as run:
        with contextlib.suppress(StreamError):
            last and last.stream().run()
        with run.tool(CALL):
            Reply("A tool's own call").stream().run()
        then(run)
    relay.publish(here.events)

    async def follow():
        return await RedisFollower(relay.url, "r")

    if error:
        with pytest.raises(StreamError, match=error) as caught:
            asyncio.run(follow())
    message = caught.value.partial if error else asyncio.run(follow())
    assert message.stop_reason == reason and message.text in ("Whole", "Half", "")


def test_a_killed_publishers_runs_are_closed_children_first(relay):
    producer = relay.spawn("-c", STALLED_TURN)
    relay.events_key("inner")
    readers = relay.follow("r", timeout=1), relay.consume(timeout=1)
    for heard in readers:
        heard.wait_for("text_delta")
    told = list(readers[0].events)
    producer.kill()
    with pytest.raises(StreamError, match=r"^truncated.*producer is gone"):
        readers[0].future.result(WAIT)
    for heard in readers:
        heard.wait_for("run_end", count=2, timeout=WAIT)
        assert "producer is gone" in closed_after(heard.events, told).detail
        assert [(event.stream_id, event.type) for event in heard.events[len(told) :]] == [
            ("inner", "text_end"),
            ("inner", "message_end"),
            ("sub", "run_end"),
            ("r", "tool_run_end"),
            ("r", "run_end"),
        ]
    until(relay.is_settled)


def test_whichever_entry_is_lost_the_grammar_holds(relay):
    events = turn()
    for lost in range(len(events)):
        relay.admin.flushall()
        relay.publish(events, heartbeat=0.01)
        key = relay.events_key("r")
        relay.admin.xdel(key, relay.admin.xrange(key)[lost][0])
        heard = drained(RedisFollower(relay.url, "r", timeout=0.05))
        assert closed_after(heard, events[:lost]).outcome == "error"


@pytest.mark.parametrize("kept", [0, 10])
def test_a_run_that_was_trimmed_is_still_a_run(relay, kept):
    relay.publish(turn(), heartbeat=0.01)
    relay.admin.xtrim(relay.events_key("r"), kept, approximate=False)
    for heard in (relay.follow("r", timeout=0.1), relay.consume(timeout=0.1)):
        heard.wait_for("run_end")
        assert heard.types == ["run_start", "run_end"]
        assert closed_after(heard.events, []).outcome == "error"


@pytest.mark.parametrize("how", ["cancel", "break", "critical"])
def test_wherever_a_follower_is_stopped_the_grammar_holds(relay, how):
    relay.publish(events := turn())
    for place, at in enumerate(events[:-1]):
        heard, given = Heard(), []
        follower = RedisFollower(relay.url, "r", bus=heard.bus)
        if how == "critical":
            heard.bus.subscribe(lambda event, at=at: 1 / (event != at), critical=True)
        with pytest.raises(ZeroDivisionError) if how == "critical" else contextlib.nullcontext():
            for event in follower:
                given.append(event)
                if event == at and how == "break":
                    break
                if event == at and how == "cancel":
                    follower.cancel()
        told = events[: place + (how != "critical" or at.type not in ("message_end", "run_end"))]
        end = closed_after(heard.events, told)
        assert end.outcome == ("error" if how == "critical" else "cancelled")
        assert given == (told if how == "break" else heard.events)


@DROPPED_IN_FINALIZERS
def test_a_follower_of_a_run_keeps_the_grammar_wherever_an_exit_lands(relay):
    here = Heard()
    with Run(bus=here.bus, run_id="r") as run, run.tool(CALL):
        Reply("Hi").stream().run()
    relay.publish(here.events)
    drained(RedisFollower(relay.url, "r"))
    for number in itertools.count(0, stride(13)):
        bus, heard = Bus(), []
        bus.subscribe(heard.append)
        follower = RedisFollower(relay.url, "r", bus=bus)
        with contextlib.suppress(SystemExit), raising_at(number, SystemExit) as raised:
            follower.run()
        if heard:
            check_grammar(heard)
        if not raised:
            break
    assert number > 300


def test_a_publisher_that_misses_a_childs_event_cuts_the_run(relay):
    events, publisher = turn(), relay.publisher()
    missed = next(n for n, event in enumerate(events) if event.type == "text_delta")
    send(publisher, events[:missed])
    with pytest.raises(RelayError, match="run 'r' is not relayed further"):
        publisher.on_any(events[missed + 1])
    send(publisher, events[missed + 2 :])
    heard = drained(RedisFollower(relay.url, "r"))
    assert "not given event" in closed_after(heard, events[:missed]).detail
    consumer = relay.consume()
    consumer.ended(3)
    assert consumer.of("last") == under(events, "last")  # It began after the cut.


@pytest.mark.parametrize("late", ["inner", "sub"])
def test_a_child_that_outlives_its_parent_is_closed_before_it(relay, late):
    events = turn()
    rest = under(events, late)[3:]
    relay.publish([event for event in events if event not in rest] + rest)
    heard = list(RedisFollower(relay.url, "r"))
    check_grammar(heard)
    assert "ended before it did" in repr(under(heard, late)[-1])
    assert list(RedisFollower(relay.url, "r", after=len(heard) - 4)) == heard[-3:]
    assert list(RedisFollower(relay.url, late)) == under(events, late)


def test_redis_restarts_empty_in_a_run_with_no_gap_or_duplicate(relay):
    events, publisher = turn(), relay.publisher()
    readers = relay.follow("r"), relay.consume()
    send(publisher, events[:18])
    for heard in readers:
        heard.reach(18)
    relay.kill()
    relay.start()
    send(publisher, events[18:])
    for heard in readers:
        heard.wait_for("run_end", count=2, timeout=WAIT)
        assert heard.events == events


def test_a_run_that_outlasts_a_consumer_is_closed_and_handed_on_whole(relay):
    events, publisher = turn(), relay.publisher()
    send(publisher, events[:18])
    old = relay.consume()
    old.reach(18)
    old.consumer.stop(0)
    old.future.result(WAIT)
    assert "consumer stopped" in closed_after(old.events, events[:18]).detail
    send(publisher, events[18:])
    new = relay.consume(timeout=3600)
    new.wait_for("run_end", count=2, timeout=WAIT)
    assert new.events == events


def test_a_run_that_was_given_up_and_comes_back_reaches_the_consumer_whole(relay):
    events, proxy = turn(), relay.proxy()
    publisher, heard = relay.publisher(proxy.url), relay.consume(timeout=SOON)
    send(publisher, events[:18])
    heard.reach(18)
    proxy.is_down = True
    until(lambda: heard.of("r")[-1].type == "run_end")
    first = list(heard.events)
    proxy.is_down = False
    send(publisher, events[18:])
    until(lambda: len(heard.events) >= len(first + events) and relay.is_settled())
    assert heard.events == first + events


def test_runs_whose_children_share_an_id_do_not_mingle_on_a_consumers_bus(relay):
    one, other, publisher = turn(), turn("r2"), relay.publisher()
    send(publisher, one[:4])
    heard = relay.consume()
    heard.reach(4)
    relay.publish(other)
    heard.wait_for("run_start", count=2)
    send(publisher, one[4:])
    heard.wait_for("run_end", count=4, timeout=WAIT)
    assert heard.of("first") == under(one, "first") + under(other, "first")
    until(relay.is_settled)


def test_runs_that_each_want_an_id_of_the_others_do_not_wait_for_ever(relay):
    heard, halves = relay.consume(), []
    for id, children in (("r", "ab"), ("r2", "ba")):
        here, publisher = Heard(), relay.publisher()
        with Run(bus=here.bus, run_id=id):
            streams = [Reply("Hi").stream(stream_id=child) for child in children]
            list(itertools.zip_longest(*streams))
        send(publisher, here.events[:2])
        halves.append((publisher, here.events[2:]))
    heard.reach(4)
    for half in halves:
        send(*half)
    heard.wait_for("run_end", count=2, timeout=WAIT)


def test_an_id_that_a_stream_and_a_run_have_had_means_the_later(relay):
    for events in (words("r"), turn(), words("r", 3)):
        relay.publish(events)
        began = relay.admin.time()
        until(lambda began=began: relay.admin.time() > (began[0], began[1] + 1000))
        assert list(RedisFollower(relay.url, "r")) == events


def test_a_later_releases_events_in_a_run_are_skipped_and_not_counted(relay):
    events = turn()
    custom = next(event for event in events if event.type == "custom")
    relay.publish(events)
    key = relay.events_key("r")
    entries = relay.admin.xrange(key)
    relay.admin.delete(key)
    for _, fields in entries:
        relay.admin.xadd(key, fields | {b"event": fields[b"event"].replace(b'"custom"', b'"new"')})
    events.remove(custom)
    assert list(RedisFollower(relay.url, "r")) == events
    assert list(RedisFollower(relay.url, "r", after=len(events) - 3)) == events[-2:]


def test_nothing_is_kept_of_a_run_that_has_ended(relay):
    outbox = Outbox(10_000)
    for _ in range(3):
        for event in turn():
            outbox.add(event, b"{" * 100)
    while outbox.logs:
        outbox.make_all_due()
        for write in outbox.take():
            outbox.confirm(write.log, write.first + len(write.entries))
    assert (outbox._bytes, outbox._publishing) == (0, {})
    relay.publish(turn())
    follower, consumer = relay.follow("r"), relay.consume()
    follower.future.result(WAIT)
    until(lambda: consumer.events and relay.is_settled())
    assert follower.bus._router.on_late_error == consumer.consumer._open == {}
