import io
import threading
import weakref

import pytest
import requests
from helpers import DONE, WAIT, chunk, failure_of, rich_reply, run_python

from llmevents import Run, Stream, StreamError, ToolCall
from llmevents.testing import EventRecorder, Fault, Reply, check_grammar

BODY = rich_reply().body()


class Chunks:
    """An iterable that notes what is done to it."""

    def __init__(self, *items):
        self.items, self.read, self.closed = items, 0, False

    def __iter__(self):
        for item in self.items:
            self.read += 1
            if isinstance(item, BaseException):
                raise item
            yield item

    def close(self):
        self.closed = True


def test_every_kind_of_source_gives_the_same_events(tmp_path, llm_server):
    (tmp_path / "body").write_bytes(BODY)
    llm_server.add(rich_reply())
    url, file = f"{llm_server.url}/chat/completions", io.BytesIO(BODY)
    sources = [tmp_path / "body", file, [BODY[:50], bytearray(BODY[50:])]]
    sources += [requests.post(url, json={"stream": True}, stream=s) for s in (True, False)]
    for source in sources:
        assert list(Stream(source, stream_id="s")) == list(Stream(BODY, stream_id="s"))
    assert file.closed


def test_a_responses_status_is_checked_and_its_key_masked(llm_server):
    llm_server.add(Reply.http_error(401, "bad key sk-their-own-key"))
    headers = {"Authorization": "Bearer sk-their-own-key"}
    response = requests.post(f"{llm_server.url}/chat/completions", headers=headers, stream=True)
    error = failure_of(Stream(response)).error
    assert (error.kind, error.status, error.detail) == ("auth", 401, "bad key ***")


def test_nothing_happens_until_it_is_driven_and_then_once(bus, event_recorder):
    source = Chunks(BODY)
    stream = Stream(source, bus=bus)
    assert (source.read, event_recorder.events) == (0, [])
    assert list(stream) == event_recorder.events
    assert source.closed
    with pytest.raises(RuntimeError, match="runs once"):
        stream.run()
    assert stream.result() == event_recorder.events[-1].message


def test_a_stream_that_is_ended_without_being_driven_closes_its_source():
    in_run, as_text = Chunks(BODY), Chunks(BODY)
    with Run():
        stream = Stream(in_run)
    deltas = Stream(as_text).text_deltas()
    deltas.close()
    assert in_run.closed and as_text.closed
    assert stream.run().stop_reason == "cancelled" and list(deltas) == []
    assert in_run.read == as_text.read == 0


def test_a_sources_exception_closes_the_grammar_and_is_the_cause(bus, event_recorder):
    cause = OSError("disk gone")
    source = Chunks(chunk(content="Hi"), cause)
    error = failure_of(Stream(source, bus=bus))
    assert (error.__cause__, error.partial.text, source.closed) == (cause, "Hi", True)
    check_grammar(event_recorder.events)


def test_a_source_of_text_is_named_as_the_fault():
    error = failure_of(Stream(["data: {}\n\n"])).error
    assert "gives bytes" in error.detail and not error.retryable


def test_a_loop_gets_message_end_before_the_error():
    types = []
    with pytest.raises(StreamError):
        types.extend(event.type for event in Stream(chunk(content="Hi")))
    assert types[-1] == "message_end"


@pytest.mark.parametrize("at", range(len(list(Stream(BODY)))))
def test_cancel_from_a_handler_at_every_event(at, bus, event_recorder):
    stream = Stream(BODY, bus=bus)
    stream.on_any(lambda event: event.seq == at and stream.cancel())
    message = stream.run()
    check_grammar(event_recorder.events)
    too_late = event_recorder.events[at].type == "message_end"
    assert message.stop_reason == ("tool_calls" if too_late else "cancelled")
    assert event_recorder.events[-1].message == message
    later = [event for event in event_recorder.events[at + 1 :] if event.type.endswith("delta")]
    assert len(later) <= 1  # The rest of that frame.


def test_cancel_before_and_after(event_snapshot):
    source = Chunks(BODY)
    stream = Stream(source)
    stream.cancel()
    assert list(stream) == event_snapshot
    assert (source.read, source.closed) == (0, True)
    finished = Stream(BODY)
    finished.run()
    finished.cancel()
    assert finished.result().complete


@pytest.mark.parametrize("where", ["source", "handler"])
def test_ctrl_c_closes_the_grammar_then_propagates(where, bus):
    def interrupt(event):
        raise KeyboardInterrupt

    if where == "handler":
        bus.on_text_delta(interrupt)
    bus.subscribe(later := EventRecorder())
    with pytest.raises(KeyboardInterrupt):
        Stream(Chunks(chunk(content="Hi"), KeyboardInterrupt(), DONE), bus=bus).run()
    check_grammar(later.events)
    assert later.events[-1].message.stop_reason == "cancelled"


@pytest.mark.parametrize("steps", [0, 1, 5])
def test_leaving_a_with_block_closes_the_grammar(steps, bus, event_recorder):
    with Stream(BODY, bus=bus) as stream:
        events = iter(stream)
        for _ in range(steps):
            next(events)
    check_grammar(event_recorder.events)
    assert stream.message.stop_reason == "cancelled"


def test_breaking_out_of_a_bare_loop_closes_the_grammar(bus, event_recorder):
    for event in Stream(BODY, bus=bus):
        if event.type == "text_delta":
            break
    check_grammar(event_recorder.events)


def test_in_the_background(bus, event_recorder):
    threads = set()
    bus.on_any(lambda event: threads.add(threading.current_thread()))
    with Reply("Hi there", fault=Fault.stall()).stream(bus=bus).start() as stream:
        event_recorder.wait_for("text_delta")
        with pytest.raises(TimeoutError):
            stream.result(0)
        assert (stream.message.text, stream.message.stop_reason) == ("Hi there", None)
    assert event_recorder.types[-1] == "message_end"
    assert stream.result(WAIT).stop_reason == "cancelled"
    assert len(threads) == 1 and threading.current_thread() not in threads


def test_exit_closes_a_background_stream():
    program = """
from llmevents.testing import *
stream, recorder = Reply("Hi", fault=Fault.stall()).stream(), EventRecorder()
stream.on_message_end(lambda event: print(event.message.stop_reason))
stream.subscribe(recorder)
stream.start()
recorder.wait_for("text_delta")
"""
    done = run_python("-c", program)
    assert (done.stdout, done.stderr) == ("cancelled\n", "")


def test_the_snapshot_holds_just_what_has_been_published():
    call = {"id": "c", "function": {"name": "f", "arguments": "{}"}}
    body = chunk(reasoning="a", content="b", tool_calls=[call], annotations=[{"url": "u"}]) + DONE
    stream, seen = Stream(body), []
    for _ in stream:
        parts = stream.message.parts
        seen.append([p.complete if isinstance(p, ToolCall) else p.text for p in parts])
    ab = ["a", "b"]
    assert seen == [
        [],
        [""],
        ["a"],
        ["a"],
        ["a", ""],
        ab,
        ab,
        *[[*ab, False]] * 3,
        *[[*ab, True]] * 2,
    ]


def test_leaving_early_closes_the_iterator_of_an_iterable():
    chunks = (data for data in [chunk(content="a"), DONE])
    holder = type("Holder", (), {"__iter__": lambda self: chunks})()
    with Stream(holder) as stream:
        next(event for event in stream if event.type == "text_delta")
    assert list(chunks) == []


@pytest.mark.parametrize("drive", [lambda stream: stream.start().id, iter, aiter])
def test_a_weak_reference_lasts_while_it_runs(drive):
    stream = Reply("Hi", fault=Fault.stall()).stream()
    held, driving = weakref.ref(stream), drive(stream)
    del stream
    assert held() is not None
    held().cancel()
    del driving


def test_an_sdks_chunk_is_written_as_compact_json():
    chunks = [{"choices": [{"delta": {"content": "é"}, "finish_reason": "stop"}]}]
    frame = next(e for e in Stream(chunks, raw_frames=True) if e.type == "raw_frame")
    assert frame.data == '{"choices":[{"delta":{"content":"é"},"finish_reason":"stop"}]}'


def test_the_repr_says_if_it_has_not_been_started():
    stream = Reply("Hi").stream(stream_id="s")
    assert repr(stream) == "<Stream s, not started: call run() or start()>"
    stream.run()
    assert repr(stream) == "<Stream s>"
