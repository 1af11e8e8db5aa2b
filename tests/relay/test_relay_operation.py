"""The relay under slow subscribers, a memory limit, an ACL, a fork and signals."""

import contextlib
import itertools
import threading
import time
import uuid

import pytest
from helpers import DROPPED_IN_FINALIZERS, WAIT, closed_port_url, raising_at, stride
from relay_helpers import Heard, drained, renamed, send, until, user_with, words

from llmevents import Bus
from llmevents.delivery import ThreadDelivery
from llmevents.relay import RedisConsumer, RedisFollower, RedisPublisher, RelayError
from llmevents.testing import check_grammar

from relay_helpers import relay_fixture, unstarted_fixture  # noqa: F401  # isort: skip


def publish_copies(relay, count, events, **options):
    with RedisPublisher(relay.url, **options) as publisher:
        for number in range(count):
            send(publisher, renamed(events, f"s{number}"))


@pytest.mark.slow
@pytest.mark.parametrize("max_pending", [None, 400, 10_000], ids=["inline", "full", "queued"])
def test_a_slow_subscriber_does_not_make_its_consumer_look_dead(max_pending, relay):
    publish_copies(relay, 10, words(count=46))
    slow, via = Heard(), max_pending and ThreadDelivery(max_pending=max_pending)
    slow.bus.subscribe(lambda event: time.sleep(0.005), via=via)  # In all, well over the timeout.
    relay.consume(heard=slow, timeout=1)
    slow.reach(1)
    other = relay.consume(timeout=1)
    check_grammar(slow.ended(10))
    until(lambda: relay.pending() == 0)
    assert other.events == []


def test_stop_takes_effect_within_a_round(relay):
    publish_copies(relay, 10, words())
    heard, stopping = Heard(), threading.Event()
    heard.bus.on_text_delta(lambda event: stopping.wait(WAIT) and heard.consumer.stop(0))
    relay.consume(heard=heard)
    stopping.set()
    heard.future.result(WAIT)
    assert heard.types == ["message_start", "text_start", "text_delta", "text_end", "message_end"]
    assert len(relay.consume().ended(10)) == 10 * len(words())


def limit_memory(relay, room):
    # Redis would spend that room on a histogram for each command that it has not seen before.
    relay.admin.config_set("latency-tracking", "no")
    relay.admin.config_set("maxmemory-policy", "volatile-ttl")
    relay.admin.config_set("maxmemory", relay.admin.info("memory")["used_memory"] + room)


@pytest.mark.parametrize("first_retention", [3600, 86400])
def test_under_maxmemory_the_index_goes_with_the_evicted_streams(first_retention, relay, caplog):
    relay.publish(words("first"), retention=first_retention)
    behind = relay.consume()
    behind.ended()
    behind.consumer.stop()
    behind.future.result(WAIT)
    relay.url = user_with(relay)
    limit_memory(relay, 1_000_000)
    for _ in range(30):
        publish_copies(relay, 100, words(count=1))
    assert relay.admin.xlen("llmevents:index") < len(relay.admin.keys("llmevents:events:*")) + 600
    relay.publish(words("last"), retention=7200)  # Redis evicts by a sample, so make it stand out.
    assert drained(RedisFollower(relay.url, "last")) == words("last")
    relay.consume()
    until(lambda: "trimmed away unread" in caplog.text)
    assert relay.admin.acl_log() == []


def test_an_index_that_has_filled_redis_is_trimmed(relay):
    with relay.admin.pipeline(transaction=False) as old:
        for number in range(20_000):
            token = uuid.uuid4().hex  # Redis 8 would store a number in a few bytes.
            fields = {"v": 1, "run": token, "stream_id": token, "keep": 1, "prev": "0-0"}
            old.xadd("llmevents:index", fields, id=f"1-{number}")
        old.execute()
    limit_memory(relay, -100_000)
    with (
        pytest.raises(RelayError, match="ACL must allow"),
        RedisPublisher(user_with(relay, "-xtrim")) as publisher,
    ):
        send(publisher, words())
    relay.publish(words())
    assert drained(RedisFollower(relay.url, "s")) == words()


def test_the_documented_acl_is_enough(relay):
    url = user_with(relay)
    relay.publish(words("gone"))
    relay.admin.delete(relay.events_key("gone"), *relay.admin.keys("llmevents:pulse:*"))
    heard = relay.consume(url=url, timeout=0.1)
    heard.ended()  # It has given that stream up.
    with RedisPublisher(url) as publisher:
        send(publisher, words())
    assert drained(RedisFollower(url, "s")) == words() == heard.ended(2)[2:]
    until(lambda: relay.pending() == 0)
    assert relay.admin.acl_log() == []


@pytest.mark.parametrize("refused", ["time", "xadd", "evalsha", "script|load"])
def test_a_refused_command_is_named_and_not_waited_out(refused, relay, caplog):
    publisher = RedisPublisher(user_with(relay, f"-{refused}"))
    send(publisher, words())
    with pytest.raises(RelayError, match=r"ACL must allow .* time ") as caught:
        publisher.close(10 * WAIT)
    assert "PASSWORD" not in str(caught.value) + caplog.text
    assert [record.levelname for record in caplog.records] == ["ERROR"]


@pytest.mark.parametrize("has_slots", [True, False])
def test_so_is_a_cluster(has_slots, unstarted):
    unstarted.start("--cluster-enabled", "yes", "--cluster-port", closed_port_url().split(":")[2])
    if has_slots:
        unstarted.admin.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    publisher = RedisPublisher(unstarted.url)
    send(publisher, words())
    with pytest.raises(RelayError, match="Redis Cluster is not supported"):
        publisher.close(10 * WAIT)
    if not has_slots:
        with pytest.raises(RelayError, match="Redis Cluster is not supported"):
            RedisConsumer(unstarted.url, "g", bus=Bus()).run()


@DROPPED_IN_FINALIZERS
def test_a_follower_keeps_the_grammar_wherever_an_exit_lands(relay):
    relay.publish(words(count=1))
    drained(RedisFollower(relay.url, "s"))
    for number in itertools.count(0, stride(13)):
        bus, heard = Bus(), []
        bus.subscribe(heard.append)
        follower = RedisFollower(relay.url, "s", bus=bus)
        with contextlib.suppress(SystemExit), raising_at(number, SystemExit) as raised:
            follower.run()
        if heard:
            check_grammar(heard)
        if not raised:
            break
    assert number > 300


FORKING_CONSUMER = """
import os, sys
from llmevents import Bus
from llmevents.relay import RedisConsumer
bus = Bus()
consumer = RedisConsumer(os.environ["REDIS_URL"], "g", bus=bus)
bus.on_text_start(lambda event: os.wait() if os.fork() else sys.exit())
bus.on_message_end(lambda event: (print(event.message.stop_reason, flush=True), consumer.stop()))
consumer.run()
"""


def test_a_child_of_a_consumer_leaves_its_streams_alone(relay):
    relay.publish(words())
    assert relay.spawn("-c", FORKING_CONSUMER).stdout.read() == "stop\n"
    assert relay.pending() == 0


def test_at_exit_a_stream_is_cancelled_before_the_publisher_closes(relay):
    program = """
import os
from llmevents.relay import RedisPublisher
from llmevents.testing import *
stream = Reply("Hi", fault=Fault.stall()).stream(stream_id="s")
stream.subscribe(RedisPublisher(os.environ["REDIS_URL"]))
stream.subscribe(heard := EventRecorder())
stream.start(), heard.wait_for("text_delta")
"""
    relay.spawn("-c", program).wait(WAIT)
    assert RedisFollower(relay.url, "s").run().stop_reason == "cancelled"
