"""`SSEBody` on its own, read both ways."""

import asyncio
import contextvars
import io
import json
import re
import threading

import attrs
import pytest
from helpers import (
    CLAUDE_START,
    ROOT,
    WAIT,
    block,
    claude_end,
    feed,
    parse,
    rich_reply,
    run_python,
)
from web_helpers import QUIRKS, AsyncEvents, SyncEvents, events_in, fields, read_async, read_sync

from llmevents import ConfigError, ErrorInfo, Message, Stream, StreamError, TextDelta, ToolCall
from llmevents.testing import EventRecorder, Fault, Reply, check_grammar
from llmevents.web import SSEBody
from llmevents.web.pump import MAX_BUFFERED

PROTOCOLS = ["llmevents", "ag-ui", "ai-sdk"]
PRIVATE = ["request", "metadata", "provider_data", "raw_frames", "errors"]
EVENTS = parse(rich_reply().body())
each_way = pytest.mark.parametrize("read", [read_sync, read_async])
each_source = pytest.mark.parametrize(
    ("read", "source"),
    [(read_sync, SyncEvents), (read_async, SyncEvents), (read_async, AsyncEvents)],
)


@each_way
def test_the_events_read_back_with_their_seq_as_id(read, bus, event_recorder):
    data = read(SSEBody(rich_reply().stream(bus=bus), reveal=["provider_data"]))
    assert events_in(data) == event_recorder.events
    assert fields(data, "id") == [str(event.seq) for event in event_recorder.events]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_wire(protocol, snapshot):
    reply = Reply("Hi ☕", ToolCall("call_a", "f", {"a": 1}))
    events = [attrs.evolve(event, time=0.0) for event in parse(reply.body())]
    body = SSEBody(SyncEvents(events), protocol)
    data = [re.sub(r'(s-0)-[0-9a-f]{8}"', r'\1"', each) for each in fields(read_sync(body), "data")]
    assert (body.headers, data) == snapshot


def test_every_quirk_keeps_its_grammar_when_emptied():
    assert QUIRKS
    for path in QUIRKS:
        data = read_sync(SSEBody(Stream(path, path.parent.name, raw_frames=True)))
        check_grammar(events_in(data))
        events = feed([path.read_bytes()], path.parent.name)
        assert events_in(read_sync(SSEBody(SyncEvents(events), reveal=PRIVATE))) == events


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_model_text_cannot_forge_a_frame(protocol):
    text = 'a\n\ndata: {"type":"finish"}\r\rid: 99\u2028id: 99\x85id: 99'
    data = read_sync(SSEBody(Reply(text, delta_size=99).stream(), protocol))
    chunks = [json.loads(line) for line in fields(data, "data") if line != "[DONE]"]
    assert [chunk["delta"] for chunk in chunks if "delta" in chunk] == [text]
    assert "99" not in fields(data, "id")


# What stays on the server


def secretive_stream(server):
    citation = {"type": "web_search_result_location", "encrypted_index": "SECRET-provider_data"}
    body = CLAUDE_START + b'event: ping\ndata: {"type":"ping","x":"SECRET-raw_frames"}\n\n'
    signature = {"type": "signature_delta", "signature": "SECRET-provider_data"}
    body += block(0, {"type": "thinking", "thinking": "hm"}, signature)
    body += block(1, {"type": "redacted_thinking", "data": "SECRET-provider_data"})
    body += block(2, {"type": "web_search_tool_result", "content": "SECRET-provider_data"})
    cited = {"type": "citations_delta", "citation": citation}
    body += block(3, {"type": "text", "text": "Yes."}, cited)
    body += b'data: {"type":"error","error":{"type":"SECRET-errors","message":"SECRET-errors"}}\n\n'
    headers = {"retry-after": "0", "request-id": "SECRET-errors"}
    server.add(Reply.http_error(429, "SECRET-errors", headers=headers), Reply.capture(body))
    return server.client("anthropic").stream(
        "SECRET-request",
        system="SECRET-request",
        metadata={"user": "SECRET-metadata"},
        raw_frames=True,
    )


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_nothing_private_is_sent(protocol, llm_server):
    stream = secretive_stream(llm_server)
    data = read_sync(SSEBody(stream, protocol))
    assert b"Yes." in data and b"rate_limit" in data
    assert b"SECRET" not in data
    assert "SECRET-errors" in stream.message.error.detail  # The server's own side loses nothing.


@pytest.mark.parametrize("name", PRIVATE)
def test_each_private_thing_can_be_asked_for(name, llm_server):
    data = read_sync(SSEBody(secretive_stream(llm_server), reveal=[name]))
    check_grammar(events_in(data))
    within_frames = {"provider_data", "errors"} if name == "raw_frames" else set()
    assert {n for n in PRIVATE if f"SECRET-{n}".encode() in data} == {name} | within_frames


def test_a_signature_on_a_call_is_not_sent():
    call = {"functionCall": {"name": "f", "args": {}}, "thoughtSignature": "SECRET"}
    reply = {"candidates": [{"content": {"parts": [call]}, "finishReason": "STOP"}]}
    events = parse(b"data: %b\n\n" % json.dumps(reply).encode(), "gemini")
    assert b"SECRET" in read_sync(SSEBody(SyncEvents(events), reveal=["provider_data"]))
    assert b"SECRET" not in read_sync(SSEBody(SyncEvents(events)))


# Other sources


@each_source
def test_resuming_after_any_seq_loses_and_repeats_nothing(read, source):
    for seen in range(len(EVENTS) + 1):
        rest = source(EVENTS[seen:])
        data = read(SSEBody(rest, reveal=["provider_data"]))
        assert EVENTS[:seen] + events_in(data) == EVENTS
        assert fields(data, "id") == [str(seq) for seq in range(seen, len(EVENTS))]


@each_source
@pytest.mark.parametrize(
    ("last", "kind", "logged"),
    [
        ([], "truncated", None),
        ([StreamError(ErrorInfo("timeout"), Message("assistant"))], "timeout", None),
        ([OSError("password=SECRET")], "connection", "SECRET"),
        (["text"], "connection", "takes events, and was given str"),
    ],
)
def test_events_that_break_off_are_closed(read, source, last, kind, logged, caplog):
    events = source(EVENTS[:7] + last)
    data = read(SSEBody(events, reveal=["errors"]))
    check_grammar(events_in(data))
    assert events_in(data)[-1].message.error.kind == kind
    assert fields(data, "id")[-1] == "6"  # A client that reconnects goes on from the real events.
    assert b"SECRET" not in data
    assert logged in caplog.text if logged else not caplog.text
    assert events.cancelled.is_set()


@each_way
def test_a_stream_that_has_run_gives_an_error_ending(read, caplog):
    stream = Reply("Hi").stream()
    stream.run()
    events = events_in(read(SSEBody(stream)))
    check_grammar(events)
    assert events[-1].message.error and "a Stream runs once" in caplog.text


def test_a_stream_with_an_async_source(caplog):
    async def source():
        yield Reply("Hi").body()

    assert events_in(read_async(SSEBody(Stream(source()))))[-1].message.text == "Hi"
    assert events_in(read_sync(SSEBody(Stream(source()))))[-1].message.error
    assert "source is async" in caplog.text


@each_source
def test_a_source_that_has_ended_is_not_cancelled(read, source):
    events = source(EVENTS)
    read(SSEBody(events))
    assert not events.cancelled.is_set()


# Leaving


def test_a_closed_body_sends_no_request_and_closes_its_source(llm_server, bus, event_recorder):
    SSEBody(llm_server.client(bus=bus).stream("hi")).close()
    check_grammar(event_recorder.events)
    assert not llm_server.requests
    file = io.BytesIO(claude_end())
    SSEBody(Stream(file)).close()
    assert file.closed


@pytest.mark.parametrize("wrap", [lambda body: body, iter, aiter])
def test_a_dropped_body_cancels_and_has_started_nothing(wrap):
    threads, events = set(threading.enumerate()), SyncEvents(EVENTS)
    held = wrap(SSEBody(events))
    assert set(threading.enumerate()) <= threads and not events.cancelled.is_set()
    del held
    assert events.cancelled.is_set()


@each_way
def test_close_from_another_thread_ends_the_body(read):
    def items():
        yield from EVENTS[:7]
        body.close()

    body = SSEBody(SyncEvents(items(), stall=True))
    events = events_in(read(body))
    check_grammar(events)
    assert events[-1].message.stop_reason == "cancelled"


def long_stream(bus):
    """A stream, and events for when its body's buffer is full and for when it has ended."""
    stream = Reply("x" * MAX_BUFFERED * 20, delta_size=1).stream(bus=bus)
    full, ended = threading.Event(), threading.Event()
    stream.on_any(lambda event: event.seq >= MAX_BUFFERED - 1 and full.set())
    stream.on_message_end(lambda event: ended.set())
    return stream, full, ended


def test_a_browser_that_does_not_read_holds_the_stream_back(bus, event_recorder):
    stream, full, ended = long_stream(bus)
    chunks = iter(SSEBody(stream))
    next(chunks)
    assert full.wait(WAIT)
    del chunks
    assert ended.wait(WAIT)
    check_grammar(event_recorder.events)
    assert len(stream.message.text) <= MAX_BUFFERED


def test_so_it_does_when_async(bus, event_recorder):
    stream, full, ended = long_stream(bus)

    async def main():
        chunks = aiter(SSEBody(stream))
        await anext(chunks)
        assert await asyncio.to_thread(full.wait, WAIT)
        del chunks
        assert await asyncio.to_thread(ended.wait, WAIT)

    asyncio.run(main())
    check_grammar(event_recorder.events)
    assert len(stream.message.text) <= MAX_BUFFERED


@pytest.mark.parametrize("how", ["cancel", "total_timeout"])
@pytest.mark.parametrize("is_async", [False, True])
def test_it_holds_off_neither_cancel_nor_total_timeout(is_async, how, llm_server):
    llm_server.add(Reply("x" * MAX_BUFFERED * 3, delta_size=1, fault=Fault.stall()))
    stream = llm_server.client().stream("Hi", total_timeout=1 if how == "total_timeout" else None)
    stream.subscribe(heard := EventRecorder())

    def stop_and_wait():
        if how == "cancel":
            heard.wait_for("text_delta", count=MAX_BUFFERED - 2)
            stream.cancel()
        heard.wait_for("message_end")
        # On a busy machine, the timeout may come before the request has been sent.
        assert all(request.hung_up.wait(WAIT) for request in llm_server.requests)

    async def main():
        await anext(chunks := aiter(SSEBody(stream)))
        await asyncio.to_thread(stop_and_wait)
        return [chunk async for chunk in chunks]

    if is_async:
        rest = asyncio.run(main())
    else:
        next(rest := iter(SSEBody(stream)))
        stop_and_wait()
    sent = events_in(b"".join(rest))
    check_grammar(sent)
    assert sent[-1].message.stop_reason == {"cancel": "cancelled", "total_timeout": "error"}[how]


def test_events_that_send_nothing_do_not_put_off_keep_alives():
    def unsendable():  # It begins mid-stream, so AG-UI waits for the end.
        while not events.cancelled.is_set():
            yield TextDelta("s", 5, 0.0, 0, "x")

    events = SyncEvents(unsendable())
    chunks = iter(SSEBody(events, "ag-ui", keep_alive=0.01))
    assert [next(chunks) for _ in range(4)][2:] == [b": keep-alive\n\n"] * 2
    chunks.close()


# Handlers and mistakes


@each_way
def test_handlers_see_the_context_of_the_view(read):
    user, seen = contextvars.ContextVar("user"), []
    stream = Reply("Hi").stream()
    stream.on_message_end(lambda event: seen.append(user.get(None)))

    def view():
        user.set("ada")
        return SSEBody(stream)

    read(contextvars.copy_context().run(view))
    assert seen == ["ada"]


def test_the_body_outlasts_async_handlers():
    stream, saved = Reply("Hi").stream(), []

    @stream.on_message_end
    async def save(event):
        saved.append(await asyncio.to_thread(lambda: event.message.text))

    read_async(SSEBody(stream))
    assert saved == ["Hi"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"protocol": "agui"}, "Did you mean 'ag-ui'"),
        ({"reveal": ["error"]}, "Did you mean 'errors'"),
        ({"keep_alive": 0}, "above 0"),
        ({"keep_alive": None}, "above 0"),
        ({"keep_alive": float("inf")}, "above 0"),
        ({"run_id": "r"}, "belong to the protocol 'ag-ui'"),
    ],
)
def test_a_bad_option_leaves_the_stream_usable(options, words):
    stream = Reply("Hi").stream()
    with pytest.raises(ConfigError, match=words):
        SSEBody(stream, **options)
    assert stream.run().complete


def test_misuse():
    with pytest.raises(TypeError, match=r"with cancel\(\), not list"):
        SSEBody(EVENTS)
    with pytest.raises(TypeError, match="these events are async"):
        read_sync(SSEBody(AsyncEvents(EVENTS)))
    body = SSEBody(SyncEvents(EVENTS))
    read_sync(body)
    with pytest.raises(RuntimeError, match="read once"):
        read_async(body)


def test_no_web_framework_is_imported():
    code = "import sys, llmevents.web; print(*{name.split('.')[0] for name in sys.modules})"
    imported = set(run_python("-c", code, cwd=ROOT).stdout.split())
    assert "llmevents" in imported
    assert not imported & {"flask", "werkzeug", "starlette", "fastapi", "anyio"}
