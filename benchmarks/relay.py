"""Four processes stream 1,000 calls through Redis to one audit log. It starts its own Redis.

usage: python benchmarks/relay.py [SERVER]    (by default, redis-server)
"""

import itertools
import multiprocessing
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import redis

from llmevents import Bus
from llmevents.audit import AuditLog, read, verify
from llmevents.relay import RedisConsumer, RedisPublisher
from llmevents.testing import Reply

PRODUCERS, STREAMS, DELTAS = 4, 1000, 200
TARGET = 10_000


def calls(number, bus=None):
    reply = Reply("".join(f"{place:04} " for place in range(DELTAS)), delta_size=5)
    names = (f"call-{call}" for call in range(number, STREAMS, PRODUCERS))
    return [reply.stream(bus=bus, stream_id=name) for name in names]


def produce(url, number, start):
    """Parses all of its calls at once, an event from each in turn, as fast as it can."""
    bus = Bus()
    streams = calls(number, bus)
    with RedisPublisher(url) as publisher, bus.subscribe(publisher, critical=True):
        start.wait()
        for _ in itertools.zip_longest(*streams):
            pass
        publisher.close(timeout=120)


def seconds_to_log(url, path):
    start = multiprocessing.Barrier(PRODUCERS + 1)
    producers = [
        multiprocessing.Process(target=produce, args=(url, number, start))
        for number in range(PRODUCERS)
    ]
    for producer in producers:
        producer.start()
    bus, ended = Bus(), itertools.count(1)
    consumer = RedisConsumer(url, "audit", bus=bus)
    bus.on_message_end(lambda _: next(ended) == STREAMS and consumer.stop())
    with AuditLog(path) as log, bus.subscribe(log, critical=True):
        start.wait(60)
        began = time.perf_counter()
        consumer.run()
        seconds = time.perf_counter() - began
    for producer in producers:
        producer.join()
    return seconds


def wrong_streams(path):
    """The number of calls whose events in the log are not exactly those that were published."""
    expected = {stream.id: iter(stream) for n in range(PRODUCERS) for stream in calls(n)}
    wrong = {e.stream_id for e in read(path) if e != next(expected[e.stream_id], None)}
    return len(wrong | {name for name, rest in expected.items() if next(rest, None)})


def main(url, path):
    seconds = seconds_to_log(url, path)
    report, wrong = verify(path), wrong_streams(path)
    events = report.records - 1
    with redis.Redis.from_url(url) as client:
        memory = client.info("memory")["used_memory"]
    print(f"{events:,} events of {STREAMS:,} streams from {PRODUCERS} processes in {seconds:.1f} s")
    print(f"{events / seconds:,.0f} events a second (target: at least {TARGET:,})")
    print(f"the log verifies: {report.ok}; streams with a lost or repeated event: {wrong}")
    print(f"hiredis is installed: {redis.utils.HIREDIS_AVAILABLE}")
    print(f"Redis holds {memory / events:.0f} bytes an event")
    return events / seconds >= TARGET and report.ok and not wrong


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    program = sys.argv[1] if sys.argv[1:] else "redis-server"
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with (
        tempfile.TemporaryDirectory() as name,
        subprocess.Popen(command, cwd=name, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            if not any("Ready to accept" in line for line in server.stdout):
                sys.exit(f"{program} did not start")
            met = main(f"redis://127.0.0.1:{port}", Path(name, "audit.jsonl"))
        finally:
            server.kill()
    sys.exit(0 if met else "a target was missed")
