import gc
import logging
import weakref

import blinker
import pytest
from helpers import failure_of

from llmevents import Bus, Stream, StreamError, Subscriber, TextDelta
from llmevents.testing import EventRecorder, Reply, check_grammar

DELTA = TextDelta("s", 2, 0.0, 0, "x")


def boom(event):
    raise RuntimeError("boom")


def test_handlers_are_held_strongly_and_called_in_order():
    bus, heard = Bus(), []
    for number in range(40):
        (bus.on_any if number % 3 else bus.on_text_delta)(lambda e, n=number: heard.append(n))
    gc.collect()
    bus.publish(DELTA)
    assert heard == list(range(40))


def test_the_decorator_returns_the_function_and_off_undoes_it():
    bus, heard = Bus(), []
    handler = heard.append
    assert bus.on_text_delta(handler) is handler
    bus.publish(DELTA)
    bus.off(heard.append)
    bus.publish(DELTA)
    assert heard == [DELTA]
    assert not bus.signal("text_delta").receivers


def test_an_objects_on_any_runs_as_well():
    heard = []

    class Both(Subscriber):
        def on_text_delta(self, event):
            heard.append("typed")

        def on_any(self, event):
            heard.append("any")

    bus = Bus()
    with bus.subscribe(Both()):
        bus.publish(DELTA)
    bus.publish(DELTA)
    assert heard == ["typed", "any"]


class Misspelt:
    def on_text_detla(self, event): ...
    def on_message_end(self, event): ...


@pytest.mark.parametrize(
    ("subscriber", "words"),
    [
        (object(), "has no handler"),
        (Subscriber(), "has no handler"),
        (Misspelt(), "on_text_detla would never be called. Did you mean on_text_delta"),
        (lambda event: (yield), "has a yield"),
        (EventRecorder, "an instance"),
        (lambda sender, event: None, "must take one argument"),
    ],
)
def test_subscribing_mistakes(subscriber, words):
    with pytest.raises(TypeError, match=words):
        Bus().subscribe(subscriber)


def test_another_librarys_callback_name_is_warned_of():
    class Handler(Subscriber):
        def on_error(self, error): ...
        def on_message_end(self, event): ...

    with pytest.warns(RuntimeWarning, match="never calls Handler.on_error. Use on_message_end"):
        Bus().subscribe(Handler())


def test_a_toolkits_own_on_methods_are_not_near_misses():
    class Widget(Misspelt):
        def on_mount(self): ...
        def on_key(self, event): ...
        def on_message(self, event): ...
        def on_text_area_changed(self, event): ...

    bus = Bus()
    bus.subscribe(Widget())
    assert len(bus.signal("message_end").receivers) == 1


def test_changes_from_inside_a_handler():
    bus, heard = Bus(), []

    @bus.on_text_delta
    def first(event):
        bus.off(first)
        bus.off(second)
        bus.on_text_delta(lambda event: heard.append("third"))

    @bus.on_text_delta
    def second(event):
        heard.append("second")

    bus.publish(DELTA)
    bus.publish(DELTA)
    assert heard == ["third"]


def test_it_is_real_blinker():
    bus, heard = Bus(), []
    signal = bus.signal("text_delta")
    assert isinstance(signal, blinker.Signal)
    bus.on_text_delta(lambda event: heard.append("ours"))

    def plain(sender, event):
        heard.append(sender)

    signal.connect(plain)
    bus.publish(DELTA)
    with signal.muted():
        bus.publish(DELTA)
    del plain
    signal.send("s", event=DELTA)
    bus.publish(DELTA)
    assert heard == ["ours", "s", "ours", "ours"]


def test_a_receiver_for_one_stream_hears_it_alone_and_is_let_go():
    bus, heard = Bus(), []
    signal = bus.signal("text_delta")
    one, two, other = (Reply(text).stream(bus=bus) for text in "123")

    def receiver(sender, event):
        heard.append(event.delta)

    signal.connect(receiver, sender=one.id, weak=False)
    signal.connect(receiver, sender=two.id, weak=False)
    for stream in (one, other, two):
        stream.run()
    assert heard == ["1", "2"]
    # These also guard our use of blinker's `_cleanup_bookkeeping`.
    assert not signal.receivers
    assert one.id not in signal._by_sender and two.id not in signal._by_sender


def test_a_streams_own_subscribers_are_let_go_at_its_end(bus, event_recorder):
    own = EventRecorder()
    stream, other = Reply("one").stream(bus=bus), Reply("two").stream(bus=bus)
    stream.subscribe(own)
    other.run(), stream.run()
    assert {event.stream_id for event in own.events} == {stream.id}
    assert event_recorder.events[-len(own.events) :] == own.events
    reference = weakref.ref(own)
    del own
    gc.collect()
    assert reference() is None


def test_a_raising_subscriber_harms_nobody():
    errors, after = [], EventRecorder()
    bus = Bus(on_error=lambda *args: errors.append(args))
    bus.on_text_delta(boom)
    bus.signal("text_end").connect(lambda sender, event: 1 / 0, weak=False)
    bus.subscribe(after)
    assert Reply("Hi").stream(bus=bus).run().complete
    check_grammar(after.events)
    assert [(type(error), event.type) for error, event, _ in errors] == [
        (RuntimeError, "text_delta"),
        (ZeroDivisionError, "text_end"),
    ]
    assert errors[0][2] is boom


@pytest.mark.parametrize("on_error", [None, lambda *args: 1 / 0])
def test_errors_are_logged_with_a_traceback_and_without_flooding(caplog, on_error):
    bus = Bus(on_error=on_error)
    bus.on_text_delta(boom)
    Reply("x" * 500, delta_size=1).stream(bus=bus).run()
    assert [record.levelno for record in caplog.records] == [logging.ERROR] * 3
    assert "RuntimeError: boom" in caplog.text


def test_on_error_raise_closes_the_grammar_first(bus, event_recorder):
    bus.on_text_delta(boom)
    with pytest.raises(RuntimeError, match="boom"):
        Reply("a long answer").stream(bus=bus).run()
    check_grammar(event_recorder.events)
    assert event_recorder.events[-1].message.error.kind == "subscriber"


def test_a_critical_subscriber_runs_first_and_when_muted():
    bus, heard = Bus(), []
    bus.on_text_delta(lambda event: heard.append("plain"))
    stream = Reply("Hi").stream(bus=bus)
    stream.subscribe(lambda e: e.type == "text_delta" and heard.append("own"), critical=True)
    stream.run()
    bus.subscribe(lambda event: heard.append("critical"), critical=True)
    with bus.signal("text_delta").muted():
        bus.publish(DELTA)
    assert heard == ["own", "plain", "critical"]


@pytest.mark.parametrize("at", ["message_start", "text_delta", "text_end", "message_end"])
def test_critical_failure(at, llm_server, event_recorder, event_snapshot):
    llm_server.add("A long answer")
    client = llm_server.client()
    client.bus.subscribe(event_recorder)
    client.bus.subscribe(lambda event: event.type == at and boom(event), critical=True)
    error = failure_of(client.stream("Hi"))
    assert (error.error.kind, str(error.__cause__)) == ("subscriber", "boom")
    assert event_recorder.events[-1].message == error.partial
    assert len(llm_server.requests) == (at != "message_start")
    check_grammar(event_recorder.events)
    assert event_recorder == event_snapshot


def test_publish_raises_a_critical_failure_after_all_have_heard(event_recorder):
    bus = Bus()
    bus.subscribe(event_recorder)
    bus.subscribe(boom, critical=True)
    with pytest.raises(RuntimeError, match="boom"):
        bus.publish(DELTA)
    assert event_recorder.events == [DELTA]


def test_a_critical_failure_is_logged_even_when_the_stream_has_failed_already(caplog):
    def audit(event):
        if event.type == "message_end":
            raise OSError("disk full")

    bus = Bus()
    bus.subscribe(audit, critical=True)
    with pytest.raises(StreamError, match="truncated"):
        Stream(b"", bus=bus).run()
    assert "disk full" in caplog.text


def with_method(name, method=lambda self, event: None):
    return type("Window", (), {name: method, "on_any": lambda self, event: None})()


@pytest.mark.parametrize(
    "name",
    [
        "on_text_detla",
        "on_text_felta",
        "on_toolcall_detla",
        "on_mesage_end",
        "on_text_deltas",
        "on_textdelta",
        "on_tool_cal_strat",
    ],
)
def test_a_typo_is_refused(name):
    with pytest.raises(TypeError, match="would never be called"):
        Bus().subscribe(with_method(name))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "word", ["sent", "edit", "send", "read", "added", "state", "stats", "delta", "started_at"]
)
def test_a_name_of_ones_own_is_not(word):
    assert Bus().subscribe(with_method(f"on_message_{word}")).flush()
    assert Bus().subscribe(with_method("on_test_start")).flush()
    assert Bus().subscribe(with_method("on_message_ends", lambda self, user, id: None)).flush()


@pytest.mark.parametrize("name", ["on_message_ended", "on_think_delta"])
def test_a_doubtful_name_gets_a_warning(name):
    with pytest.warns(RuntimeWarning, match="would never be called"):
        Bus().subscribe(with_method(name))


def test_only_receivers_that_asked_for_a_stream_are_disconnected_at_its_end(bus):
    signal, gone, heard = bus.signal("text_delta"), [], []
    signal.receiver_disconnected.connect(
        lambda _, receiver, sender: gone.append(receiver), weak=False
    )
    for_all, for_one = (lambda _, event, n=n: heard.append(n) for n in ("all", "one"))
    signal.connect(for_all)
    signal.connect(for_one, sender="s")
    for _ in range(2):
        Reply("Hi").stream(bus=bus, stream_id="s").run()
    assert (gone, heard) == ([for_one], ["all", "one", "all"])


def test_a_receivers_other_connections_outlast_the_stream(bus):
    signal, other, gone = bus.signal("text_delta"), Bus(), []
    both, rejoined = (lambda _, event: None for _ in range(2))
    signal.connect(both, sender="s"), signal.connect(both, sender=other)
    signal.connect(rejoined, sender="s"), signal.disconnect(rejoined), signal.connect(rejoined)
    signal.receiver_disconnected.connect(lambda _, **how: gone.append(how), weak=False)
    Reply("Hi").stream(bus=bus, stream_id="s").run()
    assert gone == [{"receiver": both, "sender": "s"}]
    assert {both, rejoined} <= set(signal.receivers_for(other))
