"""What the proxy adds to a delta's delay, and its CPU and memory under 500 streams.

usage: python benchmarks/proxy.py    (on Linux)
"""

import asyncio
import multiprocessing
import os
import re
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import aiohttp
from aiohttp import web

PACE, DELTAS = 0.04, 100
ASK = {"model": "m", "stream": True, "messages": [{"role": "user", "content": "Hi"}]}
FRAME = b'data: {"choices":[{"index":0,"delta":{"content":"<%.6f>"},"finish_reason":%s}]}\n\n'


def serve(sock):
    async def answer(request):
        await request.read()
        await (response := web.StreamResponse()).prepare(request)
        for _ in range(DELTAS):
            await asyncio.sleep(PACE)
            await response.write(FRAME % (time.monotonic(), b"null"))
        await response.write(FRAME % (time.monotonic(), b'"stop"') + b"data: [DONE]\n\n")
        return response

    (app := web.Application()).router.add_post("/v1/chat/completions", answer)
    web.run_app(app, sock=sock, print=None, backlog=1024)


async def median_delay(url, streams):
    async def ask(session, number):
        await asyncio.sleep(number / streams)
        async with session.post(f"{url}/v1/chat/completions", json=ASK) as response:
            async for data in response.content.iter_any():
                now = time.monotonic()
                delays.extend(now - float(sent) for sent in re.findall(rb"<([\d.]+)>", data))

    delays = []
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(ask(session, number) for number in range(streams)))
    assert len(delays) == streams * (DELTAS + 1)
    return statistics.median(delays) * 1000


def use_of(pid):
    """A process's CPU seconds, and its megabytes."""
    fields = Path(f"/proc/{pid}/stat").read_text().split()
    seconds = (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")
    return seconds, int(fields[23]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def main():
    sock = socket.create_server(("127.0.0.1", 0), backlog=1024)
    upstream = f"http://127.0.0.1:{sock.getsockname()[1]}"
    multiprocessing.Process(target=serve, args=[sock], daemon=True).start()
    words = ["-m", "llmevents", "proxy", "--upstream", upstream, "--port", "0", "--quiet"]
    with subprocess.Popen([sys.executable, *words], stderr=subprocess.PIPE, text=True) as proxy:
        try:
            url = proxy.stderr.readline().split()[1]
            direct, through = (asyncio.run(median_delay(each, 1)) for each in (upstream, url))
            print(f"added to a delta: {through - direct:.2f} ms (target: under 1)")
            shares, sizes = [], []
            for _ in range(3):
                before, began = use_of(proxy.pid)[0], time.monotonic()
                delay = asyncio.run(median_delay(url, 500))
                seconds, size = use_of(proxy.pid)
                shares.append((seconds - before) / (time.monotonic() - began))
                sizes.append(size)
                print(f"500 streams: {shares[-1]:.0%} of a core, {size:.0f} MB, {delay:.1f} ms")
        finally:
            proxy.terminate()
    return through - direct < 1 and max(shares) < 1 and sizes[2] < 1.1 * sizes[1]


if __name__ == "__main__":
    sys.exit(0 if main() else "a target was missed")
