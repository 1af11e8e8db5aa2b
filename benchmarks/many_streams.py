"""Many live streams at once: CPU per delta, threads, memory, and how long the loop stalls.

usage: python benchmarks/many_streams.py [CLIENT:STREAMS[:PACE_MS[:no-gc|together]] ...]

The server is another process. Each client runs in a fresh process, and opening its calls is
counted. `no-gc` turns the cycle collector off, to show which stalls are its pauses. `together`
opens all the calls at once, and gives each 60 deltas.
"""

import asyncio
import gc
import json
import multiprocessing
import resource
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from multiprocessing.connection import Connection
from pathlib import Path

import aiohttp
from wire_server import chunks, content

ROUNDS = 3
MESSAGES = [{"role": "user", "content": "Hi"}]
WORKLOADS = [f"{name}:{n}" for n in (100, 1000) for name in ("bare", "ours", "openai")]
WORKLOADS += ["threaded:1000", "audited:1000", "ours:500:300", "bare:5000:300", "ours:5000:300"]
WORKLOADS += ["bare:1000:250", "audited:1000:250", "audited:1000:250:no-gc"]
WORKLOADS += ["bare:1000:40:together", "ours:1000:40:together"]
Ask = Callable[[], Awaitable[str]]


async def serve(pipe: Connection) -> None:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        head = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(head.lower().split(b"content-length: ")[1].split()[0]))
        pace, deltas = map(int, head.split(b"/")[1:3])
        due = time.monotonic()
        writer.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\nconnection: close\r\n")
        writer.write(b"content-type: text/event-stream\r\n\r\n")
        *body, done = chunks("openai-chat", "text", deltas)
        for chunk in body:
            writer.write(chunk)
            await asyncio.sleep((due := due + pace / 1000) - time.monotonic())
        writer.write(done + b"0\r\n\r\n")
        writer.close()

    server = await asyncio.start_server(answer, "127.0.0.1", backlog=8192)
    pipe.send(server.sockets[0].getsockname()[1])
    await server.serve_forever()


@asynccontextmanager
async def bare(url: str) -> AsyncIterator[Ask]:
    async def ask() -> str:
        pieces, body = [], {"model": "m", "messages": MESSAGES, "stream": True}
        async with session.post(f"{url}/chat/completions", json=body) as response:
            async for line in response.content:
                if line.startswith(b"data: {") and (choices := json.loads(line[6:])["choices"]):
                    pieces.append(choices[0]["delta"].get("content") or "")
        return "".join(pieces)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        yield ask


@asynccontextmanager
async def ours(url: str, *, log: object = None, on_threads: bool = False) -> AsyncIterator[Ask]:
    from llmevents import AsyncClient, Client

    async def ask() -> str:
        return (await client.stream(MESSAGES)).text

    client = (Client if on_threads else AsyncClient)(
        "openai-chat", model="m", base_url=url, api_key="k"
    )
    client.bus.on_text_delta(lambda event: None)
    if log:
        client.bus.subscribe(log, critical=True)
    yield ask


@asynccontextmanager
async def audited(url: str) -> AsyncIterator[Ask]:
    from llmevents.audit import AuditLog

    with tempfile.TemporaryDirectory() as folder, AuditLog(Path(folder, "log.jsonl")) as log:
        async with ours(url, log=log) as ask:
            yield ask


@asynccontextmanager
async def openai(url: str) -> AsyncIterator[Ask]:
    from openai import AsyncOpenAI

    async def ask() -> str:
        stream = await client.chat.completions.create(model="m", messages=MESSAGES, stream=True)
        return "".join([c.choices[0].delta.content or "" async for c in stream if c.choices])

    async with AsyncOpenAI(base_url=url, api_key="k", timeout=600) as client:
        yield ask


CLIENTS = {"bare": bare, "ours": ours, "openai": openai, "audited": audited}
CLIENTS["threaded"] = lambda url: ours(url, on_threads=True)


async def measure(workload: str, port: int, pipe: Connection) -> None:
    name, *settings = workload.split(":")
    streams, pace = map(int, [*settings, "40"][:2])
    deltas = 60 if "together" in settings else 100
    # Unless they open together, the calls begin over the first half of a reply's time.
    opening = 0 if "together" in settings else pace * deltas / 2000
    if "no-gc" in settings:
        gc.disable()

    async def watch() -> None:
        while True:
            before = time.monotonic()
            await asyncio.sleep(0.005)
            stalls.append(time.monotonic() - before - 0.005)
            threads.add(threading.active_count())

    async def call(number: int) -> str:
        await asyncio.sleep(number / streams * opening)
        return await ask()

    stalls, threads = list[float](), set[int]()
    async with CLIENTS[name](f"http://127.0.0.1:{port}/0/{deltas}") as ask:
        await ask()  # This loads what is imported on first use.
    async with CLIENTS[name](f"http://127.0.0.1:{port}/{pace}/{deltas}") as ask:
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        watcher, began = asyncio.create_task(watch()), time.process_time()
        texts = await asyncio.gather(*map(call, range(streams)))
        cpu = time.process_time() - began
        watcher.cancel()
    assert texts == [content(deltas)] * streams
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory
    pipe.send((cpu / streams / deltas * 1e6, max(threads), grown / streams, max(stalls) * 1000))


def run(function: Callable[..., Awaitable[None]], *args: object) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.run(function(*args))


def in_a_process(*args: object) -> tuple[multiprocessing.Process, object]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.Process(target=run, args=(*args, theirs), daemon=True)
    process.start()
    theirs.close()
    return process, ours.recv()


def main(workloads: list[str]) -> None:
    _, port = in_a_process(serve)
    results = {workload: [] for workload in workloads}
    for _ in range(ROUNDS):
        for workload in workloads:
            results[workload].append(in_a_process(measure, workload, port)[1])
    for workload, rounds in results.items():
        cpu, threads, memory, stall = map(min, zip(*rounds, strict=True))
        cpus = [result[0] for result in rounds]
        print(f"{workload:22} {cpu:5.0f} µs a delta ", end="")
        print(f"(median {statistics.median(cpus):.0f}, worst {max(cpus):.0f}), ", end="")
        print(f"{threads} threads, ", end="")
        print(f"{memory:.0f} KB a stream, longest stall {stall:.0f} ms")


if __name__ == "__main__":
    main(sys.argv[1:] or WORKLOADS)
