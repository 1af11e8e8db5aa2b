"""How fast the audit log takes events, and how `verify` scales.

usage: python benchmarks/audit.py [DIRECTORY]    (by default, the temporary directory)
"""

import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import attrs

from llmevents import Bus
from llmevents.audit import AuditLog, read, verify
from llmevents.testing import Reply

EVENTS = list(Reply("word " * 500, delta_size=5).stream())
CALLS = 40


def events_a_second(path, calls, **options):
    """Through a bus, by the wall clock, with the sync at the end of each call."""
    bus, seconds = Bus(), 0.0
    with AuditLog(path, **options) as log:
        bus.subscribe(log, critical=True)
        for call in range(calls):
            events = [attrs.evolve(event, stream_id=f"{call:032}") for event in EVENTS]
            start = time.perf_counter()
            for event in events:
                bus.publish(event)
            seconds += time.perf_counter() - start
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


def main(directory):
    small, large = directory / "small", directory / "large"
    rates = {
        "plain": events_a_second(large, CALLS * 10),
        "keyed": events_a_second(directory / "keyed", CALLS, key="key"),
        "redacted": events_a_second(directory / "redacted", CALLS, redact=[r"sk-\w+"]),
    }
    for name, rate in rates.items():
        print(f"write, {name}: {rate:,.0f} events a second (target: at least 20,000)")

    events_a_second(small, CALLS)
    times, peaks = [], []
    for path in (small, large):
        report = verify(path)
        assert report.ok
        times.append(min(cpu_seconds(lambda path=path: verify(path)) for _ in range(3)))
        peaks.append(peak_bytes(lambda path=path: verify(path)))
        reading = peak_bytes(lambda path=path: all(read(path)))
        print(
            f"{report.records:,} records, {path.stat().st_size / 1e6:.1f} MB: verify takes "
            f"{times[-1]:.2f} s and {peaks[-1] / 1e3:.0f} kB, read {reading / 1e3:.0f} kB"
        )
    slower, larger = times[1] / times[0], peaks[1] / peaks[0]
    print(f"verify, ten times the log: {slower:.1f} times the time (target: at most 13)")
    print(f"verify, ten times the log: {larger:.2f} times the memory (target: at most 1.5)")
    return min(rates.values()) >= 20_000 and slower <= 13 and larger <= 1.5


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as name:
        met = main(Path(name))
    sys.exit(0 if met else "a target was missed")
