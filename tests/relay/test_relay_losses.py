"""A critical publisher sends nothing that Redis lacks, and a consumer counts what it missed."""

import contextlib

import pytest
from helpers import WAIT, failure_of
from relay_helpers import CALL, Heard, until, words

from llmevents import Bus, Run
from llmevents.audit import AuditLog, verify
from llmevents.relay import RedisPublisher, RelayError

from relay_helpers import relay_fixture, unstarted_fixture  # noqa: F401  # isort: skip


@pytest.fixture
def bus(unstarted, monkeypatch):
    monkeypatch.setattr("llmevents.relay.sender._CONFIRM_TIMEOUT", 1)
    (bus := Bus()).subscribe(publisher := RedisPublisher(unstarted.url), critical=True)
    yield bus
    with contextlib.suppress(RelayError):
        publisher.close(0)


def test_a_call_waits_for_redis(unstarted, bus, llm_server, monkeypatch):
    llm_server.add("Hi")
    client = llm_server.client(bus=bus)
    assert "Redis has not taken" in failure_of(client.stream("Hi", stream_id="early")).error.detail
    assert not llm_server.requests
    unstarted.start()
    unstarted.wait_for_entries(2, "early")
    monkeypatch.setattr("llmevents.relay.sender._CONFIRM_TIMEOUT", WAIT)
    stream, stored = client.stream("Hi", stream_id="s"), []
    stream.on_message_start(
        lambda event: stored.append(unstarted.admin.exists("llmevents:stream:s"))
    )
    assert stream.run().complete and stored == [1]
    assert unstarted.admin.xlen(unstarted.events_key()) == 5


def test_a_tool_does_not_run_while_redis_is_away(relay, bus):
    with pytest.raises(RelayError), Run(bus=bus) as run:
        relay.kill()
        with run.tool(CALL):
            pytest.fail("the tool ran")


@pytest.mark.parametrize(("how", "lost"), [("expired", 2), ("trimmed", 2), ("gap", 1), ("none", 0)])
def test_a_consumer_tells_its_log_what_it_came_too_late_for(relay, tmp_path, how, lost):
    relay.admin.xgroup_create("llmevents:index", "g", "0", mkstream=True)
    for id in "abc":
        relay.publish(words(id), heartbeat=0.01)
    if how == "expired":
        relay.admin.delete(relay.events_key("a"), relay.events_key("b"))
    elif how == "trimmed":
        relay.admin.xtrim("llmevents:index", 1, approximate=False)
    elif how == "gap":
        relay.admin.xtrim(relay.events_key("a"), 5, approximate=False)
    with AuditLog(path := tmp_path / "log") as log:
        (heard := Heard()).bus.subscribe(log)
        relay.consume(heard=heard, timeout=0.1).ended(1 if how == "trimmed" else 3)
        until(lambda: relay.pending() == 0)
    assert heard.consumer.lost == verify(path).lost == lost
    assert verify(path).ok == (not lost)
