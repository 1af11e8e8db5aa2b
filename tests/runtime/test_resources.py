"""A stream ends properly when there is no thread or no memory, and when it is garbage."""

import asyncio
import gc
import sys
import threading
import weakref

import pytest
from helpers import DONE, WAIT, chunk, failure_of, fragment, reply_of, rich_reply, run_python
from web_helpers import events_in, read_sync

from llmevents import AsyncClient, Bus, Client, Parser, Policy, Stream, StreamError
from llmevents.engine.blocks import Block
from llmevents.testing import EventRecorder, Fault, Reply, check_grammar
from llmevents.web import SSEBody

DRIVERS = {
    "run": lambda stream: stream.run(),
    "start": lambda stream: stream.start().result(WAIT),
    "result": lambda stream: stream.result(WAIT),
    "await": lambda stream: asyncio.run(asyncio.wait_for(stream, WAIT)),
}


@pytest.fixture
def no_threads(monkeypatch):
    """After it is called, none of our threads can start."""

    def begin():
        start = threading.Thread.start

        def refuse(thread):
            if thread.name.startswith("llmevents"):
                raise RuntimeError("can't start new thread")
            start(thread)

        monkeypatch.setattr(threading.Thread, "start", refuse)

    return begin


@pytest.mark.parametrize("driver", DRIVERS)
def test_without_a_thread_it_ends_with_an_error_that_says_so(
    driver, no_threads, llm_server, bus, event_recorder
):
    url = llm_server.url.replace("127.0.0.1", "localhost")  # Even `run` needs one for a lookup.
    stream = Client("vllm", model="m", base_url=url, bus=bus).stream("Hi", total_timeout=WAIT)
    no_threads()
    with pytest.raises(StreamError, match="limit: no thread could be started"):
        DRIVERS[driver](stream)
    check_grammar(event_recorder.events)
    assert "retry" not in event_recorder.types and not llm_server.requests


def test_so_does_a_web_body(no_threads, bus, event_recorder):
    no_threads()
    sent = events_in(read_sync(SSEBody(Reply("Hi").stream(bus=bus), reveal=["errors"])))
    for events in (sent, event_recorder.events):
        check_grammar(events)
        assert "no thread could be started" in events[-1].message.error.detail


# Memory


@pytest.mark.parametrize(("wide", "width"), [("é", 1), ("中", 2), ("😀", 4)])
@pytest.mark.parametrize("wide_first", [False, True])
@pytest.mark.parametrize("kind", ["text", "arguments"])
def test_the_limit_counts_what_text_takes_once_joined(kind, wide_first, wide, width):
    pieces = [wide, "a" * 1000][:: 1 if wide_first else -1]
    if kind == "text":
        body = b"".join(chunk(content=piece) for piece in pieces)
    else:
        body = fragment('{"a":"', "f", "c") + b"".join(map(fragment, [*pieces, '"}']))
    assert reply_of(body + DONE, policy=Policy(max_message_bytes=1020 * width)).complete
    error = reply_of(body + DONE, policy=Policy(max_message_bytes=1000 * width)).error
    assert "max_message_bytes" in error.detail


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_memory_that_really_runs_out():
    program = """
import itertools, json, resource
from llmevents import Policy, Stream, StreamError
resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29))
frame = json.dumps({"choices": [{"delta": {"content": "a" * 60_000}}]}).encode()
stream = Stream(itertools.repeat(b"data: %b\\n\\n" % frame), policy=Policy(max_message_bytes=2**40))
stream.subscribe(lambda event: event.type == "text_delta" or print(event.type))
try:
    stream.run()
except StreamError as error:
    print(error.error.kind, type(error.__cause__).__name__)
"""
    done = run_python("-c", program)
    brackets = ["message_start", "text_start", "text_end", "message_end"]
    assert done.stdout.split() == [*brackets, "limit", "MemoryError"], done.stderr


def test_a_parser_closes_when_joining_fails(monkeypatch):
    def no_room(block):
        raise MemoryError

    parser = Parser()
    events = parser.feed(chunk(content="Hi"))
    monkeypatch.setattr(Block, "text", no_room)
    events += parser.feed(DONE)
    assert [event.type for event in events[-2:]] == ["text_end", "message_end"]
    assert "ran out of memory" in events[-1].message.error.detail


def test_a_source_that_runs_out_of_memory_is_not_called_a_connection():
    def source():
        yield chunk(content="Hi")
        raise MemoryError

    assert failure_of(Stream(source())).error.kind == "limit"


# The cycle collector


class Job:
    """An object in a reference cycle, which stops reading early."""

    def __init__(self, stream):
        self.events, self.cycle = iter(stream), self
        while next(self.events).type != "text_delta":
            pass


@pytest.fixture
def _collector_only_when_asked():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("_collector_only_when_asked")
def test_a_collected_stream_does_not_deadlock_on_a_lock_that_the_thread_holds(llm_server):
    llm_server.add(Reply("Hi", fault=Fault.stall()))
    bus, heard, lock = Bus(), EventRecorder(), threading.Lock()

    @bus.on_any
    def guarded(event):
        assert lock.acquire(timeout=WAIT / 4)
        heard.on_any(event)
        lock.release()

    Job(llm_server.client(bus=bus).stream("Hi"))
    with lock:
        gc.collect()
    assert heard.wait_for("message_end").message.stop_reason == "cancelled"
    check_grammar(heard.events)
    assert llm_server.requests[0].hung_up.wait(WAIT)


@pytest.mark.usefixtures("_collector_only_when_asked")
@pytest.mark.parametrize("format", ["openai-chat", "anthropic", "gemini"])
@pytest.mark.parametrize("kind", [Client, AsyncClient])
def test_a_finished_call_is_freed_without_the_collector(llm_server, kind, format):
    llm_server.add(Reply("Hi there", pace=0.001))
    client = kind(format, model="m", base_url=llm_server.url, api_key="k")
    requests = []
    client.bus.on_message_start(lambda event: requests.append(weakref.ref(event.request)))

    async def ask():
        return (await client.stream("Hi")).text

    assert (client.stream("Hi").run().text if kind is Client else asyncio.run(ask())) == "Hi there"
    assert [request() for request in requests] == [None]


def test_a_dropped_loop_that_is_in_no_cycle_closes_on_its_own_thread(bus):
    threads = set()
    bus.on_any(lambda event: threads.add(threading.current_thread()))
    job = Job(rich_reply().stream(bus=bus))
    del job.events
    assert threads == {threading.current_thread()}
