"""What only `AsyncClient` has, and what each client's calls take in threads and descriptors."""

import asyncio
import contextlib
import os
import socket
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest
from helpers import WAIT, run_python

from llmevents import AsyncClient, Client, Run, StreamError
from llmevents.client.http import async_transport
from llmevents.tap import Tap
from llmevents.testing import Fault, Reply, check_grammar
from llmevents.web import SSEBody

STALLS = {"headers": Fault.stall_before_headers(), "body": Fault.stall()}


def client_for(server, kind=AsyncClient, **options):
    return kind("openai-compatible", model="m", base_url=server.url, **options)


def ours():
    names = [f"llmevents{job}" for job in ("", "-open", "-read", "-lookup")]
    return {thread for thread in threading.enumerate() if thread.name in names}


def connections_to(server):
    count = 0
    for name in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError, IndexError):
            if stat.S_ISSOCK(os.fstat(int(name)).st_mode):
                with socket.socket(fileno=os.dup(int(name))) as sock:
                    count += str(sock.getpeername()[1]) == server.url.rpartition(":")[2]
    return count


def test_many_calls_at_once_take_no_thread_and_closing_ends_them(llm_server, bus, event_recorder):
    async def main():
        started = asyncio.Barrier(151)

        async def call():
            stream = client.stream("Hi", total_timeout=60)
            events = aiter(stream)
            while (await anext(events)).type != "text_delta":
                pass
            await started.wait()
            return [event async for event in events][-1].message.stop_reason

        async with client_for(llm_server, bus=bus) as client:
            calls = asyncio.gather(*(call() for _ in range(150)))
            await started.wait()
            assert not ours() - before
        check_grammar(event_recorder.events)
        assert await calls == ["cancelled"] * 150

    before = ours()
    llm_server.add(Reply("Hi", fault=Fault.stall()))
    asyncio.run(asyncio.wait_for(main(), WAIT * 3))
    assert all(request.hung_up.wait(WAIT) for request in llm_server.requests)


@pytest.mark.parametrize("awaited", [False, True])
@pytest.mark.parametrize("where", STALLS)
def test_a_clients_call_takes_one_thread_and_one_descriptor(where, awaited, llm_server):
    def measure():
        assert llm_server.wait_for_request().stalled.wait(WAIT)
        taken = len(ours() - before), connections_to(llm_server)
        stream.cancel()
        return taken

    async def main():
        return (await asyncio.gather(stream, asyncio.to_thread(measure)))[1]

    before = ours()
    llm_server.add(Reply("Hi", fault=STALLS[where]))
    stream = client_for(llm_server, Client).stream("Hi", total_timeout=60)
    assert (asyncio.run(main()) if awaited else stream.start() and measure()) == (1, 1)
    assert stream.result(WAIT).stop_reason == "cancelled"


@pytest.mark.parametrize("how", ["cancel", "total_timeout"])
def test_a_name_lookup_that_hangs_holds_no_call(how, monkeypatch):
    asked, released = threading.Event(), threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *a: [asked.set(), released.wait(WAIT), []][2])
    client = Client("vllm", model="m", base_url="http://localhost:9")
    stream = client.stream("Hi", total_timeout=0.5 if how == "total_timeout" else None).start()
    if how == "cancel":  # On a busy machine, the timeout may come before the lookup has begun.
        assert asked.wait(WAIT)
        stream.cancel()
    with contextlib.suppress(StreamError):
        stream.result(WAIT / 2)
    released.set()
    assert how in str(stream.message.error or stream.message.stop_reason)


def test_cancelling_the_task_disconnects(llm_server, bus, event_recorder):
    async def main():
        async with client_for(llm_server, bus=bus) as client, Run(bus=bus):
            bus.on_text_delta(lambda event: asyncio.current_task().cancel())
            await client.stream("Hi")

    llm_server.add(Reply("Hi", fault=Fault.stall()))
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    check_grammar(event_recorder.events)
    assert llm_server.requests[0].hung_up.wait(WAIT)


def test_what_came_before_a_broken_connection_is_not_lost(llm_server):
    async def main():
        async with client_for(llm_server) as client:
            stream = client.stream("Hi")
            async for event in stream:
                if event.type == "text_start":
                    content = stream._driver.source._content
                    while not content.exception():
                        await asyncio.sleep(0)
            return stream.message

    llm_server.add(Reply("One two three", pace=0.01, fault=Fault.drop(at=10**6)))
    assert asyncio.run(main()).complete


def test_a_session_of_ones_own_the_tap_and_an_sse_body(llm_server, bus, event_recorder):
    async def main():
        headers = {"x-team": "red"}
        async with aiohttp.ClientSession(headers=headers, raise_for_status=True) as session:
            async with client_for(llm_server, session=session) as client:
                sent = b"".join([data async for data in SSEBody(client.stream("Hi"))])
            assert not session.closed
            return sent

    llm_server.add(Reply.http_error(429, headers={"retry-after": "0"}), "Hello")
    with Tap(bus):
        assert b'"delta":"Hello"' in asyncio.run(main())
    assert llm_server.requests[1].headers["x-team"] == "red" and not event_recorder.events


def test_sigv4(llm_server, monkeypatch):
    for name, value in {
        "ACCESS_KEY_ID": "made-up",
        "SECRET_ACCESS_KEY": "made-up",
        "REGION": "eu-north-1",
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    llm_server.add("Hi")
    options = {"model": "arn:a/b:0", "base_url": llm_server.url}
    for _ in range(5):  # The two signatures are the same if they are made in the same second.
        Client("bedrock", **options).chat("Hi")
        asyncio.run(AsyncClient("bedrock", **options).chat("Hi"))
        first, second = llm_server.requests[-2:]
        if first.headers["x-amz-date"] == second.headers["x-amz-date"]:
            break
    assert (first.path, first.headers["authorization"]) == (
        second.path,
        second.headers["authorization"],
    )


def test_several_loops_and_a_fork_share_no_connection_and_leave_no_warning(llm_server):
    code = """
import asyncio, os, sys
from llmevents import AsyncClient

client = AsyncClient("vllm", model="m", base_url=sys.argv[1])
asyncio.run(client.chat("First loop"))
with asyncio.Runner() as runner:
    runner.run(client.chat("Before"))
    if not os.fork():
        asyncio.run(client.chat("Child"))
        os._exit(0)
    os.wait()
    runner.run(client.chat("After"))
"""
    llm_server.add("Hi")
    assert run_python("-W", "error::ResourceWarning", "-c", code, llm_server.url).stderr == ""
    assert [request.connection for request in llm_server.requests] == [1, 2, 3, 2]


def test_mistakes_say_what_to_do(llm_server):
    client = client_for(llm_server)
    stream = client.stream("Hi")
    with pytest.raises(TypeError, match="await stream"):
        stream.run()
    stream.cancel()
    with pytest.raises(TypeError, match="async with"), client:
        pass
    code = "import sys, llmevents; sys.modules['aiohttp'] = None; llmevents.AsyncClient('vllm')"
    assert "pip install aiohttp" in run_python("-c", code).stderr


def test_loops_on_several_threads_close_no_session_of_anothers(llm_server, monkeypatch):
    """Each loop is in the middle of making its session when the other makes its own."""

    async def meeting(tls):
        together.wait(WAIT)
        async with contextlib.aclosing(lifetime(tls)) as sessions:
            yield await anext(sessions)

    async def ask():
        await client.chat("Hi")
        together.wait(WAIT)
        return await client.chat("Hi")

    lifetime, together = async_transport._session_lifetime, threading.Barrier(2)
    monkeypatch.setattr(async_transport, "_session_lifetime", meeting)
    llm_server.add("Hi")
    client = AsyncClient("vllm", model="m", base_url=llm_server.url)
    with ThreadPoolExecutor(2) as pool:
        assert all(reply.complete for reply in pool.map(asyncio.run, [ask(), ask()]))
    assert len({request.connection for request in llm_server.requests}) == 2
