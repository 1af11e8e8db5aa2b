"""Ctrl-C may come at any moment, and not only in a read or a handler."""

import itertools
import signal
import sys
import threading

import pytest

from llmevents import Bus, Stream, ToolCall
from llmevents.testing import EventRecorder, Reply, check_grammar

BODY = Reply("Hello", ToolCall("c", "f", {"a": 1})).body()


@pytest.fixture(autouse=True)
def _pythons_own_handler(monkeypatch):
    """A shell that runs the tests in the background has told them to ignore SIGINT."""
    monkeypatch.setattr("llmevents.driving.interrupts._driving", set())
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def interrupt_at_line(number, stream):
    """Runs the SIGINT handler, as Python would, before the `number`th line of ours to run."""
    lines = itertools.count()

    def trace(frame, kind, arg):
        ours = frame.f_globals.get("__name__", "").startswith("llmevents")
        if ours and kind == "line" and next(lines) == number:
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        stream.run()
    finally:
        sys.settrace(before)


def test_the_grammar_holds_wherever_it_lands():
    Stream(BODY, "openai-chat").run()  # Imports the decoder.
    endings = set()
    for number in itertools.count():
        stream, recorder = Stream(BODY, "openai-chat"), EventRecorder()
        stream.subscribe(recorder)
        try:
            interrupt_at_line(number, stream)
        except KeyboardInterrupt:
            if recorder.events:
                check_grammar(recorder.events)
                endings.add(recorder.events[-1].message.stop_reason)
        else:
            break
    assert number > 1000 and endings == {"cancelled", "tool_calls"}


def test_a_users_handler_is_interrupted_at_once():
    stream, reached = Stream(BODY), []

    @stream.on_text_delta
    def slow(event):
        signal.raise_signal(signal.SIGINT)
        reached.append(event)

    with pytest.raises(KeyboardInterrupt):
        stream.run()
    assert (reached, stream.message.stop_reason) == ([], "cancelled")


def test_pythons_handler_is_put_back_after_the_last_of_overlapping_streams():
    first, second = iter(Stream(BODY)), iter(Stream(BODY))
    next(first), next(second), list(first)
    assert signal.getsignal(signal.SIGINT) is not signal.default_int_handler
    list(second)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_an_applications_own_handler_is_left_alone():
    heard = threading.Event()
    signal.signal(signal.SIGINT, lambda *_: heard.set())
    stream = Stream(BODY)
    stream.on_text_start(lambda event: signal.raise_signal(signal.SIGINT))
    assert stream.run().complete and heard.is_set()


def ctrl_c(*args, **options):
    signal.raise_signal(signal.SIGINT)


def test_a_loop_that_leaves_at_message_end_does_not_swallow_it():
    stream = Stream(BODY)
    stream.on_text_delta(ctrl_c)
    with pytest.raises(KeyboardInterrupt), stream:
        next(event for event in stream if event.type == "message_end")
    assert stream.message.stop_reason == "cancelled"


def test_in_on_error_it_costs_the_others_no_event():
    bus, recorder = Bus(on_error=ctrl_c), EventRecorder()
    bus.on_text_start(lambda event: 1 / 0)
    bus.subscribe(recorder)
    with pytest.raises(KeyboardInterrupt):
        Stream(BODY, bus=bus).run()
    check_grammar(recorder.events)


def test_in_a_plain_receiver_it_costs_the_later_ones_no_event():
    bus, heard = Bus(), []
    bus.signal("message_end").connect(ctrl_c)
    for n in range(8):
        bus.signal("message_end").connect(lambda _, event, n=n: heard.append(n), weak=False)
    with pytest.raises(KeyboardInterrupt):
        Stream(BODY, bus=bus).run()
    assert heard == list(range(8))
