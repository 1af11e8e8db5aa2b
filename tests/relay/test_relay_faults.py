"""Redis, producers and consumers that die, and entries that go missing or are not ours."""

import asyncio
import itertools
import logging
import traceback

import pytest
from audit_helpers import replayed, rich_events
from helpers import WAIT
from relay_helpers import BEAT, SOON, drained, failed_after, renamed, send, until, words

from llmevents import Bus, ConfigError, StreamError
from llmevents.audit import read, verify
from llmevents.relay import RedisConsumer, RedisFollower, RedisPublisher, RelayError
from llmevents.relay.outbox import Outbox
from llmevents.testing import Reply, check_grammar

from relay_helpers import relay_fixture, unstarted_fixture  # noqa: F401  # isort: skip

PRODUCER = f"""
import os
from llmevents import Bus, ToolCall
from llmevents.relay import RedisPublisher
from llmevents.testing import Fault, Reply
bus = Bus()
bus.subscribe(RedisPublisher(os.environ["REDIS_URL"], heartbeat={BEAT}))
call = ToolCall("call_a", "pay", dict(amount=1000000))
Reply("Paying.", call, fault=Fault.stall("amount")).stream(bus=bus, stream_id="s").run()
"""

# It says when a critical subscriber has had the event to be killed at, and then holds on to it.
CONSUMER = f"""
import os, sys
from llmevents import Bus
from llmevents.audit import AuditLog
from llmevents.relay import RedisConsumer
path, *fatal = sys.argv[1:]
def hold(event):
    if [event.stream_id, event.type] == fatal:
        print("now", flush=True)
        input()
bus = Bus()
bus.subscribe(AuditLog(path), critical=True)
bus.subscribe(hold)
RedisConsumer(os.environ["REDIS_URL"], "g", bus=bus, timeout={SOON}).run()
"""


@pytest.mark.slow
def test_a_silent_producer_is_waited_for_and_a_dead_one_is_not(relay):
    producer = relay.spawn("-c", PRODUCER)
    relay.events_key()
    readers = [relay.follow(timeout=0.5), relay.consume(timeout=0.5)]
    for heard in readers:
        heard.wait_for("tool_call_delta")
    assert drained(RedisFollower(relay.url, "a clock", timeout=1.2))
    told = list(readers[0].events)
    assert [heard.types[-1] for heard in readers] == ["tool_call_delta"] * 2
    producer.kill()
    for heard in readers:
        assert "producer is gone" in failed_after(heard.ended(), told).detail
        message = heard.events[-1].message
        assert (message.text, message.tool_calls) == ("Paying.", ())
    resumed = drained(RedisFollower(relay.url, "s", after=told[-2].seq, timeout=0.05))
    assert resumed == readers[0].events[len(told) - 1 :]
    until(lambda: relay.pending() == 0)


def test_a_producer_that_was_given_up_and_comes_back_still_reaches_the_consumer(relay):
    events, proxy = words(), relay.proxy()
    publisher, heard = relay.publisher(proxy.url), relay.consume(timeout=SOON)
    send(publisher, events[:5])
    heard.reach(5)
    proxy.is_down = True
    first = list(heard.ended())
    assert failed_after(first, events[:5]).kind == "truncated"
    proxy.is_down = False
    send(publisher, events[5:])
    assert heard.ended(2) == first + events


def test_lost_replies_cause_no_duplicate(relay):
    events, proxy, turns = words(count=60), relay.proxy(), itertools.cycle([True, False])
    proxy.lose = lambda request, reply: b"text_delta" in request and next(turns)
    publisher = relay.publisher(proxy.url)
    for start in range(0, len(events), 20):
        send(publisher, events[start : start + 20])
        key = relay.wait_for_entries(min(start + 20, len(events)))
    publisher.close()
    assert proxy.lost >= 2
    assert (relay.admin.xlen(key), relay.admin.xlen("llmevents:index")) == (len(events), 1)
    assert list(RedisFollower(relay.url, "s")) == events


@pytest.mark.parametrize("command", [b"XREADGROUP", b"XREAD\r", b"XACK"])
def test_a_consumer_that_loses_a_reply_has_each_event_once(relay, command):
    relay.publish(events := words())
    proxy = relay.proxy()
    proxy.lose = lambda request, reply: command in request and not proxy.lost
    heard = relay.consume(url=proxy.url, timeout=SOON)
    heard.ended()
    until(lambda: proxy.lost and relay.pending() == 0)
    relay.publish(more := words("more"))
    assert heard.ended(2) == events + more


@pytest.mark.parametrize("kept", ["everything", "a snapshot", "nothing"])
def test_redis_restarts_with_no_gap_or_duplicate(unstarted, kept, caplog):
    relay, options = unstarted, ["--appendonly", "yes" if kept == "everything" else "no"]
    relay.start(*options)
    events, done, between = words(), words("done"), words("between")
    publisher = relay.publisher(heartbeat=1)
    follower, consumer = relay.follow(), relay.consume()
    send(publisher, events[:4])
    consumer.reach(4)
    if kept == "a snapshot":
        relay.admin.save()
    send(publisher, done + events[4:8])
    follower.reach(8)
    consumer.reach(8 + len(done))

    async def restart_under_an_async_follower():
        seen = []
        async for event in RedisFollower(relay.url, "s"):
            seen.append(event)
            if event.seq == 7:
                relay.kill()
                send(publisher, events[8:12] + between)
                until(lambda: caplog.text.count("trying again") >= 2)
                relay.start(*options)
            if event.seq == 11:
                send(publisher, events[12:])
        return seen

    assert asyncio.run(restart_under_an_async_follower()) == follower.ended() == events
    assert list(RedisFollower(relay.url, "done")) == done  # It was lost, and is sent again.
    send(publisher, last := words("last"))
    consumer.ended(4)
    assert list(map(consumer.of, ["s", "done", "between", "last"])) == [events, done, between, last]
    assert ("had not read are lost" in caplog.text) == (kept != "everything")
    until(lambda: relay.pending() == 0)


def test_what_redis_forgot_and_nobody_holds_is_an_error(relay):
    producer = relay.spawn("-c", PRODUCER)
    relay.events_key()
    readers = [relay.follow(timeout=1), relay.consume(timeout=SOON)]
    for heard in readers:
        heard.wait_for("tool_call_delta", count=1)
    relay.kill()
    producer.kill()
    relay.start()
    for heard in readers:
        check_grammar(heard.ended())
        assert heard.events[-1].message.error and heard.events[-1].message.text == "Paying."


def test_with_no_redis_the_call_goes_on_and_a_follower_gives_up(unstarted, llm_server):
    llm_server.add("Still here")
    client, publisher = llm_server.client(), RedisPublisher(unstarted.url)
    client.bus.subscribe(publisher)
    assert client.chat("Hi").text == "Still here"
    events = drained(RedisFollower(unstarted.url, "s", timeout=0.1))
    assert failed_after(events, []).kind == "connection"
    with pytest.raises(RelayError, match=f"1 stream.* not wholly relayed.*{unstarted.port}"):
        publisher.close(0.05)


def test_a_full_buffer_stalls_no_call_and_followers_are_told(unstarted):
    relay, errors = unstarted, []
    bus = Bus(on_error=lambda error, *_: errors.append(error))
    bus.subscribe(relay.publisher(max_buffer=5000))
    for name in ("s", "next"):
        events = list(Reply("word " * 200).stream(bus=bus, stream_id=name))
        assert events[-1].message.complete
    assert [type(error) for error in errors] == [RelayError] * 2
    relay.start()
    cut, consumer = relay.follow().ended(), relay.consume()
    assert len(cut) > 10
    assert "buffer is full" in failed_after(cut, renamed(events[: len(cut) - 2], "s")).detail
    assert "buffer is full" in failed_after(relay.follow("next").ended(), []).detail
    consumer.ended(2)
    assert consumer.of("s") == cut


def test_what_redis_has_makes_room_and_if_it_then_forgets_followers_are_told(relay):
    events, publisher = words(count=60), relay.publisher(max_buffer=5000)
    for count, event in enumerate(events[:-1], 1):
        publisher.on_any(event)
        relay.wait_for_entries(count)
    live = relay.follow()
    live.reach(len(events) - 1)
    relay.admin.flushall()
    publisher.on_any(events[-1])
    assert live.ended() == events
    assert "no longer has event 0" in failed_after(relay.follow().ended(), []).detail


def test_the_buffer_is_bounded_however_many_streams_come_and_empties_again():
    outbox, events = Outbox(10_000), words(count=1)
    for number in range(5000):
        for event in renamed(events, str(number)):
            outbox.add(event, b"{" * 100)
    assert len(outbox.logs) < 2000 and not outbox._publishing
    while outbox.logs:
        outbox.make_all_due()
        for write in outbox.take():
            outbox.confirm(write.log, write.first + len(write.entries))
    assert (outbox._bytes, outbox.due, outbox._evictable) == (0, {}, set())


def test_a_redis_that_is_out_of_memory_is_waited_for(relay, caplog):
    events, publisher = words(), relay.publisher()
    relay.admin.config_set("maxmemory", 1)
    send(publisher, events)
    until(lambda: "maxmemory" in caplog.text)
    relay.admin.config_set("maxmemory", 0)
    assert list(RedisFollower(relay.url, "s")) == events


@pytest.mark.parametrize("first_lost", [0, 2, 9, 23])
def test_trimmed_events_give_closing_events_and_an_error(relay, first_lost):
    relay.publish(events := words(), heartbeat=BEAT)
    key = relay.events_key()
    relay.admin.xdel(key, relay.admin.xrange(key)[first_lost][0])
    for heard in (relay.follow(timeout=0.1), relay.consume(timeout=0.1)):
        check_grammar(heard.ended())
        assert heard.events[:first_lost] == events[:first_lost]
        assert len(heard.events) <= first_lost + 3
        assert heard.events[-1].message.error.kind == "truncated"
    assert drained(RedisFollower(relay.url, "s", after=22, timeout=0.1))[-1].message.error


@pytest.mark.parametrize("has_read", [False, True])
def test_a_consumer_that_was_away_too_long_is_told(relay, caplog, has_read):
    old = relay.consume()
    until(lambda: "is new to Redis" in caplog.text)
    if has_read:
        relay.publish(words("read"))
        old.ended()
    old.consumer.stop()
    old.future.result(WAIT)
    for name in ("trimmed", "expired"):
        relay.publish(words(name), retention=0.1, heartbeat=0.01)
    relay.admin.xtrim("llmevents:index", 1, approximate=False)
    until(lambda: not relay.admin.exists("llmevents:stream:expired"))
    events = relay.consume(timeout=3600).ended()
    assert events[0].stream_id == "expired" and "expired" in failed_after(events, []).detail
    assert relay.consume("new").ended()[0].stream_id == "expired"
    assert caplog.text.count("trimmed away unread") == 1


JUNK = [
    {"secret": "secret"},
    {"v": "one"},
    {"v": 3, "seq": 5, "event": "{}"},
    {"v": 1, "seq": "x"},
    {"v": 1, "seq": 5, "event": "{"},
    {"v": 1, "seq": 99, "event": b"\x80\x04secret\xff"},
    {"v": 1, "seq": 99, "event": "[" * 100_000},
    {"v": 1, "seq": 99, "event": '{"type":"text_delta","delta":["secret"]}'},
    {"v": 1, "seq": 99, "event": '{"type":"message_start","stream_id":"s","seq":99,"time":0}'},
    {
        "v": 1,
        "seq": 99,
        "event": '{"type":"text_start","stream_id":"t","seq":99,"time":0,"block":0}',
    },
]


def test_malformed_entries_are_reported_and_passed_over(relay, caplog):
    events, publisher = words(), relay.publisher()
    send(publisher, events[:5])
    for key in (relay.wait_for_entries(5), "llmevents:index", "llmevents:stream:s"):
        for fields in JUNK:
            relay.admin.xadd(key, fields)
    send(publisher, events[5:])
    assert relay.follow().ended() == relay.consume().ended() == events
    assert caplog.text.count("of stream 's': its v is missing, or no number (no more") == 2
    assert "of the index" in caplog.text and "secret" not in caplog.text
    until(lambda: relay.pending() == 1)  # A later version's entry waits for a later release.


@pytest.mark.slow
@pytest.mark.parametrize("fatal", [["b", "text_delta"], ["b", "message_end"]], ids=" ".join)
def test_a_consumer_is_killed_before_it_acknowledges(relay, tmp_path, fatal):
    path, publisher = tmp_path / "audit.jsonl", relay.publisher()
    streams = {name: rich_events(name) for name in "abcd"}
    doomed = relay.spawn("-c", CONSUMER, path, *fatal)
    send(publisher, streams["a"] + streams["c"][:6])
    until(lambda: path.exists() and len(list(read(path))) == len(streams["a"]) + 6)
    until(lambda: relay.pending() == 1)
    send(publisher, streams["b"])
    assert doomed.stdout.readline() == "now\n"
    doomed.kill()
    doomed.wait()
    before = list(read(path))
    send(publisher, streams["c"][6:] + streams["d"])
    relay.wait_for_entries(len(streams["d"]), "d")
    relay.spawn("-c", CONSUMER, path)
    until(lambda: len(list(read(path))) == len(before) + 3 * len(streams["b"]))
    until(lambda: relay.pending() == 0)

    assert verify(path).ok
    after = list(read(path))[len(before) :]
    for name, events in streams.items():
        cut = [event for event in before if event.stream_id == name]
        assert cut == events[: len(cut)]
        assert [event for event in after if event.stream_id == name] == events * (name != "a")
    assert replayed(path, "a") == streams["a"]


def test_a_live_consumers_stream_is_not_taken_over(relay):
    events, publisher = words(), relay.publisher()
    send(publisher, events[:5])
    owner = relay.consume(timeout=1.8)
    owner.reach(5)
    other = relay.consume(timeout=1)
    assert drained(RedisFollower(relay.url, "a clock", timeout=1.4))
    send(publisher, events[5:])
    assert (owner.ended(), other.events) == (events, [])


def test_a_password_works_and_is_never_shown(unstarted, caplog):
    caplog.set_level(logging.DEBUG)
    unstarted.start("--requirepass", "right/hunter2")
    address = f"127.0.0.1:{unstarted.port}"
    right, wrong = f"redis://:right%2Fhunter2@{address}", f"redis://default:hunter2@{address}"
    with RedisPublisher(right) as publisher:
        send(publisher, words())
    assert RedisFollower(right, "s").run().complete

    async def follow():
        await RedisFollower(wrong, "s")

    refused = RedisPublisher(wrong)
    send(refused, words())
    until(lambda: "invalid username-password" in caplog.text)
    follower, consumer = RedisFollower(wrong, "s"), RedisConsumer(wrong, "g", bus=Bus())
    shown = [repr(item) for item in (refused, follower, consumer)]
    mistyped = [f"redis://:hunter2{c}x@{address}" for c in "/?#["]
    mistyped += [f"redis://:12/hunter2@{address}", f"http://:hunter2@{address}"]
    for kind, words_in_it, fail in [
        (StreamError, "^auth", follower.run),
        (StreamError, "^auth", lambda: asyncio.run(follow())),
        (RelayError, "invalid username-password", consumer.run),
        (RelayError, "invalid username-password", lambda: refused.close(0)),
        *[(ConfigError, "Percent-encode", lambda u=url: RedisPublisher(u)) for url in mistyped],
    ]:
        with pytest.raises(kind, match=words_in_it) as caught:
            fail()
        shown += traceback.format_exception(caught.value)
    assert "hunter2" not in "".join(shown) + caplog.text
