"""200 concurrent streams on one bus and one client, with faults, cancels and unruly subscribers.

usage: soak.py [STREAMS]
"""

import asyncio
import contextlib
import gc
import multiprocessing
import os
import random
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from llmevents import Bus, Client, MessageEnd, Stream, StreamError, Thinking, ToolCall
from llmevents.delivery import ThreadDelivery
from llmevents.testing import FakeServer, Fault, Reply, check_grammar

CONCURRENCY = 200
ROUNDS = 10


def text_of(number):
    return f"<{number}>" * 6


def reply_for(request):
    number = int(request.json["model"])
    rng = random.Random(number)
    at = rng.randrange(2500)
    faults = [Fault.cut(at), Fault.drop(at), Fault.reset(at), Fault.error(), *[None] * 6]
    fault = Fault.stall(at=text_of(number)) if number % 10 == 0 else rng.choice(faults)
    if number % 50 == 1:
        return Reply.http_error(503, headers={"retry-after": "0"})
    call = ToolCall("c", "f", {"number": number})
    options = {"transfer": rng.choice(["chunked"] * 3 + ["close"]), "gzip": rng.random() < 0.2}
    return Reply(Thinking("Hm"), text_of(number), call, fault=fault, **options)


def serve(pipe):
    with FakeServer(reply_for) as server:
        pipe.send(server.url)
        while pipe.recv():
            server.requests.clear()


class Checker:
    def __init__(self):
        self.live, self.endings, self.faults = {}, [], []

    def on_any(self, event):
        self.live.setdefault(event.stream_id, []).append(event)
        if event.type == "message_end":
            check_grammar(self.live.pop(event.stream_id))
            number, message = event.metadata["number"], event.message
            assert text_of(number).startswith(message.text), "text crossed streams"
            if message.complete:
                assert message.text == text_of(number)
                assert message.tool_calls[0].arguments == {"number": number}
            self.endings.append(message.error.kind if message.error else message.stop_reason)

    def note(self, error, event, subscriber):
        if not isinstance(error, ZeroDivisionError):
            self.faults.append(error)


def one_stream(client, number, delivery):
    rng = random.Random(-number)
    stream = client.stream("Hi", model=str(number), metadata={"number": number})
    own = []
    stream.on_any(own.append)
    stream.on_text_delta(lambda event: 1 / 0)
    client.bus.signal("text_end").connect(lambda sender, event: None, stream.id, weak=False)
    if number % 10 == 0:  # It will stall.
        stream.on_text_delta(lambda event: threading.Thread(target=stream.cancel).start())
    elif rng.random() < 0.2:
        at = rng.randrange(12)
        stream.on_any(lambda event: event.seq == at and stream.cancel())
    with contextlib.ExitStack() as stack, contextlib.suppress(StreamError):
        if rng.random() < 0.05:
            via = rng.choice([None, delivery])
            stack.enter_context(client.bus.subscribe(lambda event: 1 / 0, via=via))
        if number % 7 == 0:
            asyncio.run(asyncio.wait_for(stream, 300))
        else:
            stream.start().result(300) if number % 3 else stream.run()
    stream.cancel()
    check_grammar(own)
    assert {event.stream_id for event in own} == {stream.id}


def resources(client):
    """With the pool emptied, since how many connections it holds is a matter of chance."""
    client._transport.session.close()
    for thread in threading.enumerate():
        if thread.name.startswith("llmevents") and "delivery" not in thread.name:
            thread.join(30)
    gc.collect()
    with open("/proc/self/statm") as statm:
        resident = int(statm.read().split()[1]) * os.sysconf("SC_PAGESIZE") // 2**20
    files = len(os.listdir("/proc/self/fd"))
    return sys.getallocatedblocks(), resident, threading.active_count(), files


def main(total):
    pipe, theirs = multiprocessing.Pipe()
    server = multiprocessing.Process(target=serve, args=(theirs,), daemon=True)
    server.start()
    checker, endings, samples = Checker(), Counter(), []
    bus, delivery = Bus(on_error=checker.note), ThreadDelivery(coalesce=True)
    bus.subscribe(checker)
    delivery.schedule(lambda: None)
    client = Client("vllm", base_url=pipe.recv(), bus=bus, max_retries=1)
    size, started = max(total // ROUNDS, CONCURRENCY), time.monotonic()
    for first in range(0, total, size):
        with ThreadPoolExecutor(CONCURRENCY) as pool:
            list(pool.map(lambda n: one_stream(client, n, delivery), range(first, first + size)))
        pipe.send(True)
        assert not checker.faults, checker.faults[:3]
        assert not checker.live and len(checker.endings) == size
        endings.update(map(str, checker.endings))
        checker.endings.clear()
        samples.append(resources(client))
        line = "{:>6} streams: {} allocations, {} MiB resident, {} threads, {} files"
        print(line.format(first + size, *samples[-1]), flush=True)
    pipe.send(False)
    server.join()
    print(f"{dict(endings)} in {time.monotonic() - started:.0f} s")
    assert samples[-1][2:] == samples[0][2:], "threads or files have leaked"
    assert not any(isinstance(thing, Stream | MessageEnd) for thing in gc.get_objects())
    # The interpreter's own caches vary by a few thousand. A leak of one a stream is far more.
    assert samples[-1][0] - samples[1][0] < 5000, "memory has leaked"


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20_000)
