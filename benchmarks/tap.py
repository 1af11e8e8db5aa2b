"""What the tap costs: for each chunk, for other requests, for large requests, and in memory."""

import contextlib
import gc
import io
import json
import multiprocessing
import sys
import time
import timeit
from collections.abc import Callable
from typing import Any
from unittest import mock

import aiohttp
import httpx2
import msgspec
import requests
import urllib3
from botocore.awsrequest import AWSRequest
from botocore.httpsession import URLLib3Session
from contenders import ASK, openai_create
from speed import verdict
from wire_server import chunks as wire_chunks
from wire_server import content, serve

from llmevents import Bus, Message, Parser
from llmevents.tap import Tap
from llmevents.testing import Reply

CALLS = 20_000
NOWHERE = "http://127.0.0.1:9"  # Nothing is sent there, since stand-ins answer.
Work = Callable[[], object]


def best_microseconds(work: Work, bus: Bus, rounds: int, repeats: int = 1) -> tuple[float, float]:
    """This process's CPU for one `work`, without the tap and with it. They take turns."""

    def once(tapped: bool) -> float:
        with Tap(bus) if tapped else contextlib.nullcontext():
            began = time.process_time()
            for _ in range(repeats):
                work()
            return (time.process_time() - began) / repeats * 1e6

    without, under = zip(*[(once(False), once(True)) for _ in range(rounds)], strict=True)
    return min(without), min(under)


def report(line: str, holds: bool) -> None:
    print(f"{line}: {verdict(holds)}")


def chunks(url: str, deltas: int, pace: int, rounds: int) -> None:
    bus, heard = Bus(), list[str]()
    bus.on_text_delta(lambda event: heard.append(event.delta))
    work = openai_create(f"{url}/openai-chat/text/{deltas}/{pace}", "openai-chat", "text")
    without, under = (each / deltas for each in best_microseconds(work, bus, rounds))
    assert "".join(heard) == content(deltas) * rounds
    name, added = f"The openai SDK, {pace} ms apart", under / without - 1
    report(f"{name}: {without:.0f} µs a chunk, {under:.0f} tapped, {added:+.0%}", added <= 0.25)


def other_requests(path: str) -> None:
    """A real request varies by more than the tap adds, so each library's sending is a stand-in."""
    url, body = NOWHERE + path, json.dumps({"to": "a", "text": "word " * 40}).encode()
    for_httpx = httpx2.Request("POST", url, content=body)
    for_requests = requests.Request("POST", url, data=body).prepare()
    for_botocore = AWSRequest("POST", url, data=body).prepare()
    client, adapter, session = httpx2.Client(), requests.adapters.HTTPAdapter(), URLLib3Session()

    def send(client: object, request: object) -> urllib3.HTTPResponse:
        return urllib3.HTTPResponse(io.BytesIO(body), preload_content=False)

    def read(response: Any) -> None:
        assert b"".join(response.stream()) == body
        response.close()

    async def send_async(session: object, method: str, str_or_url: str, middlewares: Any) -> None:
        for middleware in middlewares:
            await middleware(for_aiohttp, answer)

    async def answer(request: object) -> None:
        pass

    def over_aiohttp() -> None:
        with contextlib.suppress(StopIteration):
            aiohttp.ClientSession._request(aiohttp_session, "POST", url, middlewares=()).send(None)

    aiohttp_session = mock.Mock(auto_decompress=True)
    for_aiohttp = mock.Mock(method="POST", url=url, body=aiohttp.BytesPayload(body), headers={})
    works: dict[str, Work] = {
        "httpx2": lambda: client._send_single_request(for_httpx),
        "requests": lambda: read(adapter.send(for_requests)),
        "aiohttp": over_aiohttp,
        "botocore": lambda: read(session.send(for_botocore)),
    }
    with (
        mock.patch.object(httpx2.Client, "_send_single_request", lambda client, request: None),
        mock.patch.object(requests.adapters.HTTPAdapter, "send", send),
        mock.patch.object(aiohttp.ClientSession, "_request", send_async),
        mock.patch.object(URLLib3Session, "send", send),
    ):
        times = {name: best_microseconds(work, Bus(), 50, 200) for name, work in works.items()}
    added = {name: under - without for name, (without, under) in times.items()}
    figures = ", ".join(f"{name} {each:+.1f} µs" for name, each in added.items())
    report(f"Another API's POST to {path}: {figures}", max(added.values()) <= 10)


def in_memory_call(request: dict[str, Any]) -> Callable[..., None]:
    """The function takes how many lines of the reply to read, by default all."""
    frames = Reply("One two three four").body().splitlines(keepends=True)
    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, content=iter(frames)))
    client, body = httpx2.Client(transport=transport), json.dumps(request).encode()
    headers = {"authorization": "Bearer sk-made-up-0123456789"}

    def call(lines: int | None = None) -> None:
        url = f"{NOWHERE}/chat/completions"
        with client.stream("POST", url, content=body, headers=headers) as response:
            for number, _ in enumerate(response.iter_raw()):
                if number == lines:
                    break

    return call


def large_requests() -> None:
    shapes = {
        "One long message": lambda kb: [{"role": "user", "content": "word " * 200 * kb}],
        "Messages of 1 KB": lambda kb: [{"role": "user", "content": "word " * 200}] * kb,
    }
    for name, messages in shapes.items():
        calls = [in_memory_call(ASK | {"messages": messages(kb)}) for kb in (100, 1000, 10_000)]
        times = [best_microseconds(call, Bus(), 10) for call in calls]
        added = [(under - without) / 1000 for without, under in times]
        line = f"{name}, 0.1, 1 and 10 MB: {', '.join(f'{each:+.1f} ms' for each in added)}"
        report(line, added[2] <= 15 * added[1])
    without, under = best_microseconds(in_memory_call(ASK), Bus(), 50, 20)
    print(f"A small call with three deltas: {under - without:+.0f} µs")


def floors() -> None:
    """The parts of the tap's work that it cannot leave out."""

    def best(work: Work) -> float:
        return min(timeit.repeat(work, timer=time.process_time, number=1, repeat=15))

    frames = [chunk.split(b"\r\n")[1] for chunk in wire_chunks("openai-chat", "text", 1000)]
    parsing = best(lambda: list(map(Parser("openai-chat").feed, frames))) / 1000
    body = json.dumps([{"role": "user", "content": "word " * 200}] * 10_000).encode()
    reading = best(lambda: [Message.user(each["content"]) for each in msgspec.json.decode(body)])
    print(f"Parsing a chunk: {parsing * 1e6:.1f} µs. 10 MB as messages: {reading * 1e3:.0f} ms")


def memory() -> None:
    """Every other call is broken off."""
    call, bus, ends = in_memory_call(ASK), Bus(), [0]

    @bus.on_message_end
    def count(event: object) -> None:
        ends[0] += 1

    def blocks_after(calls: int) -> int:
        for number in range(calls):
            call(3 if number % 2 else None)
        gc.collect()
        return sys.getallocatedblocks()

    with Tap(bus):
        early, late = blocks_after(2000), blocks_after(CALLS)
    assert ends == [2000 + CALLS]
    line = f"Blocks of memory after {CALLS:,} more calls: {late - early:+}, of {early:,}"
    report(line, late - early < CALLS / 20)


def main() -> None:
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=serve, args=(theirs,), daemon=True).start()
    gc.freeze()  # A full collection of what the SDKs have imported would land in a random round.
    url = ours.recv()
    chunks(url, deltas=1000, pace=0, rounds=60)
    chunks(url, deltas=200, pace=4, rounds=15)
    other_requests("/orders")
    other_requests("/v1/orders")
    other_requests("/v1/messages")
    large_requests()
    floors()
    memory()


if __name__ == "__main__":
    main()
