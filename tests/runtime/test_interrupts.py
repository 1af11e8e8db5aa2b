"""Ctrl-C, a signal handler's `sys.exit()` or a `MemoryError` may come at any moment."""

import asyncio
import contextlib
import functools
import itertools
import random
import signal
import subprocess
import sys
import threading
import time

import pytest
import requests
from helpers import DROPPED_IN_FINALIZERS, WAIT, raising_at, stride

from llmevents import Bus, Client, Parser, Stream, StreamError, Thinking, ToolCall
from llmevents.audit import AuditLog, read, verify
from llmevents.delivery import ThreadDelivery
from llmevents.testing import EventRecorder, Fault, Reply, check_grammar

pytestmark = DROPPED_IN_FINALIZERS

REPLY = Reply("Hello", ToolCall("c", "f", {"a": 1}))
BODY = REPLY.body()
SHORT = Reply("Hello", delta_size=3).body()


def everywhere(error, prepare, drive=Stream.run, *, lines=False, body=BODY, format="openai-chat"):
    """Interrupts a new stream at each place in turn. `prepare(stream)` gives its events later."""
    drive(Stream(body))  # Imports the decoder.

    def ending_after_interrupt_at(number):
        stream = Stream(body, format)
        with (
            prepare(stream) as heard,
            contextlib.suppress(error, StreamError),
            stream,
            raising_at(number, error, lines=lines) as raised,
        ):
            drive(stream)
        if not raised:
            return None
        check_grammar(heard, coalesced=True)
        assert heard[-1].message == stream.message
        return heard[-1]

    step = stride(31)
    ends = list(itertools.takewhile(bool, map(ending_after_interrupt_at, itertools.count(0, step))))
    beyond = len(ends) * step
    assert beyond > 300
    # Only the last places leave the reply whole, so a sample takes all those of its last step.
    ends += filter(None, map(ending_after_interrupt_at, range(beyond - step + 1, beyond)))
    return {end.message.stop_reason for end in ends}


@contextlib.contextmanager
def every_inline_kind(stream):
    """A built-in cannot be interrupted. One of the others may miss the event that it was in."""
    built_in, function, recorder = [], [], EventRecorder()
    stream.subscribe(built_in.append)
    stream.subscribe(lambda event: function.append(event))
    stream.subscribe(recorder)
    yield built_in
    assert len(function) + len(recorder.events) >= 2 * len(built_in) - 1
    for heard in (function, recorder.events):
        assert heard == [event for event in built_in if event in heard]
    assert [event.seq for event in built_in] == list(range(len(built_in)))


def in_a_loop(stream):
    for _ in stream:
        pass


def awaited(stream):
    async def main():
        async with stream:
            await stream

    asyncio.run(main())


@pytest.mark.parametrize(
    ("error", "drive", "lines"),
    [(KeyboardInterrupt, Stream.run, True), (SystemExit, in_a_loop, False)],
)
def test_the_grammar_holds_wherever_it_lands(error, drive, lines):
    assert everywhere(error, every_inline_kind, drive, lines=lines) == {"cancelled", "tool_calls"}


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_also_on_an_event_loop():
    assert everywhere(SystemExit, every_inline_kind, awaited, body=SHORT) == {"cancelled", "stop"}


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("connection", ["kept", "new"])
def test_ctrl_c_in_a_call_on_the_main_thread_spares_the_next_call(connection, llm_server):
    llm_server.add(lambda request: Reply(request.json["messages"][0]["content"]))
    url = llm_server.url.replace("127.0.0.1", "localhost")  # So that a name is looked up.
    connect = functools.partial(Client, "vllm", model="m", base_url=url, total_timeout=WAIT)
    client = connect()
    for number in itertools.count(0, stride(37)):
        if connection == "new":
            client.close()
            client = connect()
        stream = client.stream("Interrupted")
        stream.subscribe((heard := []).append)
        interrupting = raising_at(number, KeyboardInterrupt)
        with contextlib.suppress(KeyboardInterrupt), stream, interrupting as raised:
            stream.run()
        check_grammar(heard)
        assert client.stream(f"After {number}").run().text == f"After {number}"
        if not raised:
            break
    assert number > 300


@pytest.mark.parametrize("handles_signals", [False, True])
def test_the_main_thread_sends_by_itself_unless_signals_are_handled(
    handles_signals, llm_server, monkeypatch
):
    senders, request = [], requests.Session.request

    def noting(*args, **options):
        senders.append(threading.current_thread())
        return request(*args, **options)

    monkeypatch.setattr(requests.Session, "request", noting)
    if handles_signals:
        signal.signal(signal.SIGINT, lambda *_: None)
    llm_server.add("Hi")
    llm_server.client().stream("Hi").run()
    assert (senders == [threading.main_thread()]) != handles_signals


@pytest.mark.parametrize("options", [{}, {"auth": ("made", "up")}], ids=["inline", "on a thread"])
def test_ctrl_c_before_the_first_read_closes_the_connection(options, llm_server, monkeypatch):
    monkeypatch.setattr("llmevents.client.http.transport.ResponseSource", ctrl_c)
    llm_server.add(Reply("Hi", fault=Fault.stall()))
    with pytest.raises(KeyboardInterrupt) as held:  # It keeps the response from being collected.
        llm_server.client(**options).stream("Hi").run()
    assert llm_server.requests[0].hung_up.wait(WAIT) and held


@pytest.mark.parametrize(
    ("handler", "ending"),
    [("signal.default_int_handler", "cancelled"), ("time_out", "error")],
)
def test_a_real_signal_before_the_headers_is_not_retried(handler, ending, llm_server):
    llm_server.add(Reply("Hi", fault=Fault.stall_before_headers()))
    program = f"""
import signal, llmevents
def time_out(*_):
    raise ConnectionResetError
signal.signal(signal.SIGINT, {handler})
stream = llmevents.Client("vllm", model="m", base_url="{llm_server.url}").stream("Hi")
stream.on_any(lambda event: print(event.type))
try:
    stream.run()
finally:
    print(stream.message.stop_reason)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as process:
        assert llm_server.wait_for_request().stalled.wait(WAIT)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=WAIT)[0].split()[-2:] == ["message_end", ending]
    assert len(llm_server.requests) == 1


def test_also_if_it_is_a_memory_error():
    @contextlib.contextmanager
    def prepare(stream):
        stream.subscribe((heard := []).append)
        yield heard

    assert everywhere(MemoryError, prepare) >= {"error", "tool_calls"}


def test_what_is_closed_from_published_events_keeps_its_signatures():
    body = Reply(Thinking("Hm."), "Hello there").body("anthropic")
    signed = Stream(body).run().parts[0]
    assert signed.provider_data["signature"]

    @contextlib.contextmanager
    def prepare(stream):
        stream.subscribe((heard := []).append)
        yield heard
        assert len(stream.message.parts) < 2 or stream.message.parts[0] == signed

    assert everywhere(SystemExit, prepare, body=body, format="anthropic") == {"cancelled", "stop"}


@pytest.mark.parametrize("coalesce", [False, True])
def test_a_queued_subscriber_gets_each_event_once(coalesce):
    via = ThreadDelivery(coalesce=coalesce)

    @contextlib.contextmanager
    def prepare(stream):
        subscription = stream.subscribe((heard := []).append, via=via)
        yield heard
        assert subscription.flush(WAIT)

    assert everywhere(SystemExit, prepare, body=SHORT) == {"cancelled", "stop"}


@pytest.mark.parametrize("redact", [None, ["secret"]])
def test_so_does_an_audit_log(redact, tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)  # There are thousands of logs.
    path = tmp_path / "audit.jsonl"

    @contextlib.contextmanager
    def prepare(stream):
        path.unlink(missing_ok=True)
        with AuditLog(path, redact=redact) as log:
            stream.subscribe(log, critical=True)
            yield (heard := [])
        report = verify(path)
        assert (report.ok, report.lost, report.torn) == (True, 0, ())
        heard += read(path)

    assert everywhere(SystemExit, prepare, body=SHORT) == {"cancelled", "stop"}


def test_a_plain_blinker_receiver_misses_at_most_the_event_that_it_was_in():
    for number in itertools.count(0, stride(13)):
        bus, heard = Bus(), []
        for name in ("message_start", "text_start", "text_delta", "text_end", "message_end"):
            bus.signal(name).connect(lambda _, event, to=heard: to.append(event), weak=False)
        stream = Reply("Hi").stream(bus=bus)
        with contextlib.suppress(SystemExit), stream, raising_at(number, SystemExit) as raised:
            stream.run()
        seqs = [event.seq for event in heard]
        assert seqs == sorted(set(seqs)) and len(seqs) >= seqs[-1]
        if not raised:
            check_grammar(heard)
            break


def test_a_parser_that_was_interrupted_gives_its_closing_events_next():
    first, rest = BODY[:400], BODY[400:]
    for number in itertools.count(0, stride(13)):
        parser = Parser()
        events = parser.feed(first)
        with contextlib.suppress(SystemExit), raising_at(number, SystemExit) as raised:
            events += parser.feed(rest)
        check_grammar(events + parser.cancel())
        if not raised:
            break


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX timers")
def test_sys_exit_from_a_real_signal_handler(request):
    before = signal.signal(signal.SIGALRM, lambda *_: sys.exit())
    request.addfinalizer(lambda: signal.signal(signal.SIGALRM, before))
    began, moments, exits = time.perf_counter(), random.Random(0), 0
    Stream(BODY).run()
    longest = time.perf_counter() - began
    while exits < 1000 // stride(10):
        with every_inline_kind(stream := Stream(BODY)) as heard, stream:
            try:
                try:
                    signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-6, longest))
                    stream.run()
                finally:
                    signal.setitimer(signal.ITIMER_REAL, 0)
            except SystemExit:
                exits += 1
            else:
                longest *= 0.99
        check_grammar(heard)


def test_no_signal_handler_is_replaced():
    stream, handlers = Stream(BODY), set()
    stream.on_any(lambda event: handlers.add(signal.getsignal(signal.SIGINT)))
    handlers.update(signal.getsignal(signal.SIGINT) for _ in stream)
    assert handlers == {signal.default_int_handler}


def test_a_signal_handler_may_cancel_wherever_the_driver_is():
    for number in itertools.count(0, stride(13)):
        stream = Reply("Hi", fault=Fault.stall()).stream()
        stream.subscribe(recorder := EventRecorder())
        places, seen = itertools.count(), []

        def watch(frame, kind, argument, stream=stream, at=number, places=places, seen=seen):
            waits = frame.f_code.co_name == "wait" and kind == "c_call"
            if next(places) == at or waits:
                seen.append(waits)
                stream.cancel()

        sys.setprofile(watch)
        try:
            assert stream.run().stop_reason == "cancelled"
        finally:
            sys.setprofile(None)
        check_grammar(recorder.events)
        if seen[0]:
            break


def test_a_users_handler_is_interrupted_at_once():
    stream, reached = Stream(BODY), []

    @stream.on_text_delta
    def slow(event):
        signal.raise_signal(signal.SIGINT)
        reached.append(event)

    with pytest.raises(KeyboardInterrupt):
        stream.run()
    assert (reached, stream.message.stop_reason) == ([], "cancelled")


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
