"""Stop and approval from another process."""

import sys
import threading

import pytest
from helpers import WAIT, closed_port_url
from relay_helpers import CALL, STALLED_TURN, Heard, until, user_with, words

from llmevents import Bus, ConfigError, Run
from llmevents.relay import RedisFollower, RelayError, cancel, decide
from llmevents.testing import Fault, Reply, check_grammar

from relay_helpers import relay_fixture, unstarted_fixture  # noqa: F401  # isort: skip

# Its heartbeat is too slow to be what brings the cancel.
SUBPROCESS_TOOL = """
import os, subprocess, sys
from llmevents import Run, ToolCall
from llmevents.relay import RedisPublisher
run = Run(run_id="r")
run.subscribe(RedisPublisher(os.environ["REDIS_URL"], heartbeat=1000))
with run, run.tool(ToolCall("c", "shell", {})) as tool:
    process = subprocess.Popen([sys.executable, "-c", "input()"])
    tool.on_cancel(process.kill)
    tool.progress("Started")
    print(process.wait())
"""


def stalled(relay, id="s", publisher=None):
    stream = Reply("Hi", fault=Fault.stall()).stream(stream_id=id)
    stream.subscribe(publisher or relay.publisher())
    relay.at_end(stream.cancel)
    return stream.start()


def outlives_a_later_cancel(relay, publisher, stream):
    """Once a later cancel has been seen, so has any that was meant for `stream`."""
    marker = stalled(relay, "marker", publisher)
    relay.events_key("marker")
    cancel(relay.url, "marker")
    marker.result(WAIT)
    return not stream._driver.cancelled.is_set


def test_it_kills_a_tools_subprocess_in_another_process(relay):
    worker, heard = relay.spawn("-c", SUBPROCESS_TOOL), relay.follow("r")
    heard.wait_for("tool_run_progress", timeout=WAIT)
    cancel(relay.url, "r")
    assert heard.future.result(WAIT).stop_reason == "cancelled"
    assert [event.outcome for event in heard.events[-2:]] == ["cancelled"] * 2
    assert int(worker.stdout.read()) != 0 and worker.wait(WAIT) == 0


@pytest.mark.slow
@pytest.mark.parametrize("early", [False, True], ids=["running", "before the start"])
@pytest.mark.parametrize(
    ("id", "outcomes"),
    [("r", ["cancelled"] * 2), ("sub", ["cancelled", "ok"]), ("inner", ["incomplete", "ok"])],
)
def test_it_stops_what_is_named_and_all_under_that(relay, id, outcomes, early):
    if early:
        cancel(relay.url, id, timeout=10 * WAIT)
    worker, heard = relay.spawn("-c", STALLED_TURN), relay.follow("r")
    if not early:
        heard.wait_for("text_delta", timeout=WAIT)
        cancel(relay.url, id)
    heard.future.result(WAIT)
    check_grammar(heard.events)
    ends = [event.outcome for event in heard.events if event.type == "run_end"]
    assert ends == outcomes[-len(ends) :]  # An early cancel may come before the sub-run begins.
    assert worker.wait(WAIT) == 0


def test_a_follower_in_the_publishing_process_gets_the_real_ending(relay, llm_server):
    llm_server.add(Reply("Half and half", fault=Fault.stall("Half and")))
    client, here, heard = llm_server.client(), Heard(), relay.follow()
    client.bus.subscribe(relay.publisher())
    client.bus.subscribe(here)
    stream = client.stream("Hi", stream_id="s").start()
    heard.wait_for("text_delta")
    cancel(relay.url, "s")
    assert stream.result(WAIT).stop_reason == "cancelled"
    assert heard.ended() == here.events


@pytest.mark.parametrize("when", ["before", "during", "after"])
def test_it_never_stops_a_later_use_of_the_id(relay, when):
    publisher = relay.publisher()
    if when == "before":
        cancel(relay.url, "s")
    first = stalled(relay, "s", publisher)
    key = relay.events_key()
    if when == "after":
        first.cancel()
        first.result(WAIT)
    if when != "before":
        cancel(relay.url, "s")
    assert first.result(WAIT).stop_reason == "cancelled"
    second = stalled(relay, "s", publisher)
    until(lambda: relay.events_key() != key)
    assert outlives_a_later_cancel(relay, publisher, second)
    cancel(relay.url, "s")
    assert second.result(WAIT).stop_reason == "cancelled"


def test_another_prefix_or_an_expired_request_stops_nothing(relay):
    cancel(relay.url, "s", timeout=0.01)
    until(lambda: not relay.admin.keys())
    cancel(relay.url, "s", prefix="other")
    publisher = relay.publisher()
    assert outlives_a_later_cancel(relay, publisher, stalled(relay, "s", publisher))
    assert stalled(relay, "s", relay.publisher(prefix="other")).result(WAIT).stop_reason


def test_many_runs_take_one_thread_and_one_connection(relay):
    bus, threads = Bus(), threading.active_count()
    bus.subscribe(relay.publisher())
    runs = [Run(bus=bus, parent=None, run_id=f"{n} é\r\n").__enter__() for n in range(200)]
    relay.events_key(runs[-1].id)
    assert threading.active_count() <= threads + 1 and len(relay.admin.client_list()) == 2
    for run in runs[::2]:
        cancel(relay.url, run.id)
    until(lambda: [run.cancelled for run in runs] == [True, False] * 100)
    for run in reversed(runs):
        run.__exit__(None, None, None)


def test_it_reaches_a_publisher_that_was_cut_off(relay, caplog):
    proxy = relay.proxy()
    stream = stalled(relay, "s", relay.publisher(proxy.url))
    relay.events_key()
    proxy.is_down = True
    until(lambda: "trying again" in caplog.text)
    cancel(relay.url, "s")
    proxy.is_down = False
    assert stream.result(WAIT).stop_reason == "cancelled"


def test_an_on_cancel_function_that_exits_does_not_end_the_relay(relay, caplog):
    run = Run(run_id="r")
    run.subscribe(relay.publisher())
    with run, run.tool(CALL) as tool:
        tool.on_cancel(sys.exit)
        cancel(relay.url, "r")
        until(lambda: "cancelling 'r' raised" in caplog.text)
    assert RedisFollower(relay.url, "r").run().stop_reason == "cancelled"


def test_the_documented_acl_is_enough(relay):
    url = user_with(relay)
    cancel(url, "s")
    assert stalled(relay, "s", relay.publisher(url)).result(WAIT).stop_reason == "cancelled"
    assert relay.admin.acl_log() == []


def test_a_publisher_that_may_not_look_for_cancels_says_so_once_and_still_relays(relay, caplog):
    events, publisher = words(), relay.publisher(user_with(relay, "-mget"))
    publisher.on_any(events[0])
    until(lambda: [entry for entry in relay.admin.acl_log() if entry["count"] > 1])
    for event in events[1:]:
        publisher.on_any(event)
    assert list(RedisFollower(relay.url, "s")) == events
    assert caplog.text.count("cancel() has no effect") == 1


def test_mistakes_and_failures_are_named():
    nowhere = closed_port_url().replace("http://", "redis://:hunter2@")
    with pytest.raises(RelayError, match=r"Redis at 127\.0\.0\.1") as caught:
        cancel(nowhere, "s")
    assert "hunter2" not in str(caught.value)
    for name, value in {"url": "nonsense", "id": "", "prefix": "", "timeout": -1}.items():
        with pytest.raises(ConfigError, match=name):
            cancel(**{"url": nowhere, "id": "s", name: value})


def test_an_approval_is_decided_through_redis_once_and_never_in_advance(relay):
    def ask():
        with run, run.tool(CALL) as tool:
            begun.set()
            may_ask.wait(WAIT)
            tool.ask().wait()

    begun, may_ask, run = threading.Event(), threading.Event(), Run(run_id="r")
    run.subscribe(relay.publisher(), critical=True)
    run.subscribe(heard := Heard())
    relay.at_end(run.cancel)
    threading.Thread(target=ask).start()
    url = user_with(relay)
    assert begun.wait(WAIT) and not decide(url, "r", 0, True)
    may_ask.set()
    until(lambda: decide(url, "r", 0, False, by="staff-3", reason="No."))
    assert not decide(url, "r", 0, True)
    until(lambda: "run_end" in heard.types)
    end = heard.events[3]
    assert (end.decision, end.by, end.reason) == ("denied", "staff-3", "No.")
