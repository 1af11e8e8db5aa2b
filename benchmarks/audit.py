"""How fast the audit log takes events, and how its size, reading and erasure scale.

usage: python benchmarks/audit.py [DIRECTORY]    (by default, the temporary directory)
"""

import asyncio
import multiprocessing
import os
import sys
import tempfile
import threading
import time
import tracemalloc
from pathlib import Path
from unittest import mock

import attrs

from llmevents import Bus, Image, Message, Request
from llmevents.audit import AuditLog, read, replay, verify
from llmevents.audit.erasure import erase
from llmevents.testing import Reply

EVENTS = list(Reply("word " * 500, delta_size=5).stream())
CALLS = 20
TURN = list(Reply("An answer. " * 100, delta_size=1100).stream())


def events_a_second(path, calls, **options):
    """Through a bus, in CPU time, with the sync at the end of each call."""
    bus, seconds = Bus(), 0.0
    with AuditLog(path, **options) as log:
        bus.subscribe(log, critical=True)
        for call in range(calls):
            events = [attrs.evolve(event, stream_id=f"{call:032}") for event in EVENTS]
            start = time.process_time()
            for event in events:
                bus.publish(event)
            seconds += time.process_time() - start
    return calls * len(EVENTS) / seconds


def cpu_seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def peak_bytes(function):
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def write_turns(path, conversations, turns, pictures=0, **options):
    """Interleaved conversations, in which each request has the whole history. Returns the size."""
    histories = [[] for _ in range(conversations)]
    with AuditLog(path, **options) as log, mock.patch("os.fsync", lambda descriptor: None):
        for turn in range(turns):
            for user, history in enumerate(histories):
                attached = [Image(data=b"GIF89a" + os.urandom(100_000))] * (turn < pictures)
                history.append(Message.user(f"Question {turn} of {user}. " * 50, *attached))
                request = Request(model="m", messages=tuple(history), system="Be brief. " * 200)
                start = attrs.evolve(TURN[0], request=request, metadata={"user": user})
                for event in (start, *TURN[1:]):
                    log.on_any(attrs.evolve(event, stream_id=f"{user}-{turn}"))
                history.append(Message.assistant(f"Answer {turn} to {user}. " * 60))
    return sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))


def writing(directory):
    options = {
        "plain": {},
        "keyed": {"key": "key"},
        "redacted": {"redact": [r"sk-\w+"]},
    }
    # The best of several short runs is the one that other programs disturbed least.
    rates = {
        name: max(events_a_second(directory / f"{name}-{n}", 10, **chosen) for n in range(7))
        for name, chosen in options.items()
    }
    for name, rate in rates.items():
        target = 50_000 if name == "plain" else 20_000
        print(f"write, {name}: {rate:,.0f} events a second (target: at least {target:,})")
        yield rate >= target


def write_for_a_second(path, barrier, counts):
    bus, count = Bus(), 0
    with AuditLog(path) as log, bus.subscribe(log):
        events = [attrs.evolve(event, stream_id=f"{os.getpid():032}") for event in EVENTS]
        barrier.wait()
        end = time.monotonic() + 1
        while time.monotonic() < end:
            bus.publish(events[count % len(events)])
            count += 1
    counts.put(count)


def together(directory):
    """Events a second by the clock, from processes that all write one log."""

    def rate(writers, path):
        arguments = path, multiprocessing.Barrier(writers), (counts := multiprocessing.Queue())
        for _ in range(writers):
            multiprocessing.Process(target=write_for_a_second, args=arguments).start()
        total = sum(counts.get() for _ in range(writers))
        assert verify(path).records == total + writers
        return total

    one, eight = (max(rate(n, directory / f"{n}-writers-{i}") for i in range(3)) for n in (1, 8))
    print(f"one writer: {one:,} events a second; eight: {eight:,} (target: at least half)")
    yield eight >= one / 2


def answer_size(directory):
    for key in (None, "key"):
        with AuditLog(path := directory / f"answer-{key}", key=key) as log:
            for event in Reply("word" * 200, delta_size=4).stream():
                log.on_any(event)
        print(f"200 deltas, key {key}: {path.stat().st_size:,} bytes (target: at most 20,000)")
        yield path.stat().st_size <= 20_000


def verifying(directory):
    small, large = directory / "small", directory / "large"
    events_a_second(small, CALLS)
    events_a_second(large, CALLS * 10)
    times, peaks = [], []
    for path in (small, large):
        report = verify(path)
        assert report.ok
        times.append(min(cpu_seconds(lambda path=path: verify(path)) for _ in range(2)))
        peaks.append(peak_bytes(lambda path=path: verify(path)))
        print(
            f"{report.records:,} records, {path.stat().st_size / 1e6:.1f} MB: verify takes "
            f"{times[-1]:.2f} s and {peaks[-1] / 1e3:.0f} kB"
        )
    yield at_ten_times("verify's time", *times, 13)
    yield at_ten_times("verify's memory", *peaks, 1.5)


def sizes(directory):
    for conversations, turns in ((1, 30), (100, 4)):
        small, large = (
            write_turns(directory / f"turns-{conversations}-{n}.jsonl", conversations, n)
            for n in (turns, turns * 10)
        )
        print(f"{conversations} x {turns * 10} turns: {large / 1e6:.1f} MB")
        yield at_ten_times(f"the size of {conversations} x {turns} turns", small, large, 12)
    size = write_turns(directory / "pictures", 1, 50, pictures=5)
    print(f"50 turns with five pictures of 100 kB: {size / 1e6:.1f} MB")


def reading(directory):
    """Both logs have more messages than a reader keeps in memory."""
    paths = [directory / f"reading-{n}.jsonl" for n in (100, 1000)]
    for path, conversations in zip(paths, (100, 1000), strict=True):
        write_turns(path, conversations, 2, pictures=1)
    for name, function in (
        ("read", lambda p: all(read(p))),
        ("replay", lambda p: replay(p, Bus())),
    ):
        peaks = [peak_bytes(lambda path=path, function=function: function(path)) for path in paths]
        print(f"{name}, {paths[1].stat().st_size / 1e6:.0f} MB: {peaks[1] / 1e6:.1f} MB of memory")
        yield at_ten_times(f"{name}'s memory", *peaks, 1.5)


def erasing(directory):
    times = []
    for conversations in (100, 1000):
        path = directory / f"erasing-{conversations}.jsonl"
        size = write_turns(path, conversations, 4, max_bytes=2_000_000)
        times.append(cpu_seconds(lambda path=path: erase(path, where={"user": 17})))
    print(f"erase one user of 4,000 calls, {size / 1e6:.0f} MB: {times[1]:.2f} s")
    yield at_ten_times("erase's time", *times, 13)


def ending_together(directory):
    async def end_all():
        async def call():
            await Reply("Hi").stream(bus=bus)

        await asyncio.gather(*(call() for _ in range(1000)))

    def counted(descriptor, fsync=os.fsync):
        on_loop.append(threading.current_thread() is threading.main_thread())
        fsync(descriptor)

    bus, on_loop = Bus(), []
    with (
        AuditLog(directory / "together") as log,
        bus.subscribe(log, critical=True),
        mock.patch("os.fsync", counted),
    ):
        asyncio.run(end_all())
    print(f"1,000 streams end together: {len(on_loop)} syncs, {sum(on_loop)} on the event loop")
    yield sum(on_loop) <= 20


def at_ten_times(what, small, large, target):
    print(f"ten times the log: {large / small:.2f} times {what} (target: at most {target})")
    return large / small <= target


def main(directory):
    parts = (writing, together, answer_size, verifying, sizes, reading, erasing, ending_together)
    results = [is_met for part in parts for is_met in part(directory)]
    return all(results)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as name:
        met = main(Path(name))
    sys.exit(0 if met else "a target was missed")
