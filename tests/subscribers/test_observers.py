"""Aggregator, EventLogger and CallRecorder, and the folding that they and replay rest on."""

import logging
from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest
from audit_helpers import cited_events, events_of, rich_events
from helpers import outcome_of, rich_reply

from llmevents import ErrorInfo, Message, Usage
from llmevents.engine.fold import Fold
from llmevents.subscribers import (
    Aggregator,
    CallRecorder,
    EventLogger,
    LiveArguments,
    LiveJson,
    Totals,
)
from llmevents.testing import Fault, Reply, check_grammar


def hear(subscriber, events):
    for event in events:
        subscriber.on_any(event)
    return subscriber


@pytest.mark.parametrize("error", [ErrorInfo("connection"), None])
def test_a_fold_closes_a_stream_wherever_it_stopped(error):
    for events in (cited_events(), rich_events()):
        for cut in range(1, len(events) + 1):
            fold = Fold()
            for event in events[:cut]:
                fold.add(event)
            closing = fold.close(error, "read_error")
            check_grammar(events[:cut] + closing)
            assert fold.message().complete == (cut == len(events)) == (not closing)


def test_the_aggregator_agrees_with_every_stream_at_every_event(bus):
    finished, streams = {}, {}
    bus.subscribe(aggregator := Aggregator(finished.__setitem__))

    @bus.on_any
    def compare(event):
        if event.type != "message_end":
            so_far = aggregator.message(event.stream_id)
            assert so_far.parts == streams[event.stream_id].message.parts
            assert not so_far.complete and not so_far.tool_calls

    for fault in [None, Fault.drop("Oslo")] * 8:
        stream = rich_reply(fault=fault).stream(bus=bus)
        streams[stream.id] = stream
    with ThreadPoolExecutor(8) as pool:
        messages = list(pool.map(outcome_of, streams.values()))
    assert finished == dict(zip(streams, messages, strict=True))
    assert aggregator.messages() == {}


def test_the_aggregator_is_bounded_and_joins_late():
    aggregator = Aggregator(max_streams=2)
    a, b, c = (events_of(Reply("one two", delta_size=4).stream(stream_id=id)) for id in "abc")
    hear(aggregator, [*a[:3], *b[:3], a[3], c[3]])
    assert {id: m.text for id, m in aggregator.messages().items()} == {"a": "one two", "c": "two"}
    assert aggregator.message("b") is None
    assert hear(aggregator, [c[4]]).message("c").text == "one two"


def test_attached_at_any_point(caplog):
    caplog.set_level(logging.DEBUG, "llmevents.events")
    events = cited_events()
    for cut in range(1, len(events)):
        finished, records = {}, []
        caplog.clear()
        for each in (Aggregator(finished.__setitem__), CallRecorder(records.append), EventLogger()):
            hear(each, events[cut:])
        assert finished == {"cited": events[-1].message}
        assert [(r.duration, r.usage.output_tokens) for r in records] == [(None, 3)]
        assert len(caplog.records) == len(events) - cut


@pytest.mark.parametrize("content", [False, True])
def test_the_logger(caplog, content):
    caplog.set_level(logging.DEBUG, "app")
    failed = Reply("tides\u2028\x1b[2J\x85", fault=Fault.error("tides\nERROR forged"))
    events = cited_events("tides") + events_of(
        failed.stream(stream_id="a\nb", metadata={"u": "\n"})
    )
    hear(EventLogger("app", content=content), events)
    assert [record.llm_event for record in caplog.records] == [event.type for event in events]
    assert all(record.getMessage().isprintable() for record in caplog.records)
    assert ("tid" in str([vars(record) for record in caplog.records])) == content
    good, _, bad = [record for record in caplog.records if record.levelno > logging.DEBUG][1:]
    assert (good.levelname, good.llm_stop_reason, good.llm_input_tokens) == (
        "INFO",
        "tool_calls",
        7,
    )
    assert (bad.levelname, bad.llm_error, bad.llm_metadata) == ("ERROR", "provider", {"u": "\n"})
    assert bad.getMessage().startswith('message_end stream_id="a\\nb" ')


def test_call_records_and_totals(llm_server, bus):
    records = []
    bus.subscribe(recorder := CallRecorder(records.append))
    busy = Reply.http_error(503, headers={"retry-after": "0"})
    llm_server.add(busy, "One", "Two", Reply.http_error(401))
    client = llm_server.client(bus=bus, model="small")
    client.stream("Hi", metadata={"purpose": "greet"}).run()
    client.chat([Message.user("Hi")])
    outcome_of(client.stream("Hi", model="large"))
    (cancelled := client.stream("Hi")).cancel()
    cancelled.run()
    streamed, buffered, refused, stopped = records
    assert (streamed.provider, streamed.model) == ("openai-chat", "small")
    assert (streamed.metadata, streamed.attempts) == ({"purpose": "greet"}, 2)
    assert buffered.tokens_per_second == 5 / buffered.duration
    assert (refused.error.kind, refused.time_to_first_token) == ("auth", None)
    assert (stopped.stop_reason, stopped.attempts, stopped.cost) == ("cancelled", 0, 0)
    usage = Usage(input_tokens=20, output_tokens=10, total_tokens=30)
    seconds = streamed.duration + buffered.duration + stopped.duration
    assert recorder.totals == {
        "small": Totals(
            calls=3, cancelled=1, usage=usage, duration=seconds, known_cost=0, unpriced=2
        ),
        "large": Totals(calls=1, failed=1, duration=refused.duration, unpriced=1),
    }


def test_times_come_from_the_events():
    events = events_of(Reply("Hi").stream())
    timed = [attrs.evolve(e, time=t) for e, t in zip(events, [10, 13, 13, 15, 15], strict=True)]
    hear(CallRecorder((records := []).append), timed)
    (r,) = records
    assert (r.started, r.duration, r.time_to_first_token, r.tokens_per_second) == (10, 5, 3, 2.5)


@pytest.mark.parametrize("cls", [Aggregator, CallRecorder, LiveArguments, LiveJson])
def test_a_callback_that_would_never_run_is_refused(cls):
    async def callback(*args): ...

    class AsyncCallable:
        async def __call__(self, *args): ...

    for wrong in (callback, AsyncCallable(), []):
        with pytest.raises(TypeError, match="plain function"):
            cls(wrong)
