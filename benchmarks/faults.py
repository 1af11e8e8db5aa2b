"""How soon `cancel()` ends a blocked stream, and whether parsing is linear below the limits."""

import contextlib
import json
import os
import socket
import ssl
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator

import trustme

from llmevents import Client, Stream
from llmevents.testing import FakeServer, Fault, Reply

RUNS = 30
SETTLE = 0.02  # For the stream's thread to reach the call that blocks.


def cancel_latency(client: Client) -> str:
    times = []
    for _ in range(RUNS):
        stream, ended = client.stream("Hi"), list[float]()
        stream.on_message_end(lambda event, ended=ended: ended.append(time.perf_counter()))
        stream.start()
        time.sleep(SETTLE)
        asked = time.perf_counter()
        stream.cancel()
        assert stream.result(10).stop_reason == "cancelled"
        times.append((ended[0] - asked) * 1000)
    return f"median {statistics.median(times):.2f} ms, worst {max(times):.2f} ms"


def blocked_clients(tls: ssl.SSLContext | None) -> Iterator[tuple[str, Client]]:
    scheme = "https" if tls else "http"
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listener:
        host, port = listener.getsockname()
        with socket.create_connection((host, port)):
            yield "connect", Client("vllm", model="m", base_url=f"{scheme}://{host}:{port}")
    for where, reply in (
        ("headers", Reply(fault=Fault.stall_before_headers())),
        ("body", Reply("Hi", fault=Fault.stall())),
        ("backoff", Reply.http_error(429, headers={"retry-after": "60"})),
    ):
        with FakeServer(reply, tls=tls) as server:
            yield where, server.client()


def frame(**delta: object) -> bytes:
    return b"data: %b\n\n" % json.dumps({"choices": [{"delta": delta}]}).encode()


def call(arguments: str, index: int = 0) -> bytes:
    return frame(tool_calls=[{"index": index, "function": {"name": "f", "arguments": arguments}}])


SHAPES: dict[str, Callable[[int], bytes]] = {
    "one frame of 2 or 20 MiB": lambda n: frame(content="a" * n * 2 * 2**20),
    "50,000 or 500,000 data: lines in a frame": lambda n: (
        b'data: {"choices": [{"delta": {}}]\n' + b"data:  \n" * n * 50_000 + b"data: }\n\n"
    ),
    "20,000 or 200,000 text deltas": lambda n: frame(content="word") * n * 20_000,
    "20,000 or 200,000 argument fragments": lambda n: (
        call('{"a": "') + call("word") * n * 20_000 + call('"}')
    ),
    "1,000 or 10,000 text blocks": lambda n: (frame(content="a") + frame(reasoning="b")) * n * 500,
    "1,000 or 10,000 calls": lambda n: b"".join(call("{}", i) for i in range(n * 1000)),
}


def cost(body: bytes) -> tuple[float, int]:
    """CPU seconds, best of three, and peak bytes, with the body fed in 1 KiB reads."""

    def run() -> float:
        started = time.process_time()
        assert Stream(body[at : at + 1024] for at in range(0, len(body), 1024)).run().complete
        return time.process_time() - started

    seconds = min(run() for _ in range(3))
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


def main() -> None:
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    print(f"From cancel() to message_end, {RUNS} runs (target: 50 ms)")
    with contextlib.ExitStack() as stack:
        os.environ["REQUESTS_CA_BUNDLE"] = stack.enter_context(authority.cert_pem.tempfile())
        for tls in (None, context):
            for where, client in blocked_clients(tls):
                print(f"  {'TLS ' if tls else 'HTTP'} {where:<8} {cancel_latency(client)}")
    print("Ten times the input (linear is 10)")
    for name, shape in SHAPES.items():
        small, large = (cost(shape(n) + b"data: [DONE]\n\n") for n in (1, 10))
        print(f"  {name:<42} time x{large[0] / small[0]:.1f}, memory x{large[1] / small[1]:.1f}")


if __name__ == "__main__":
    main()
