"""What a run costs: the time to stop a tool's process, memory over many runs, and CPU per delta."""

import contextlib
import resource
import statistics
import subprocess
import sys
import threading
import time

from llmevents import Bus, Run, Stream, ToolCall
from llmevents.testing import Reply

CALL = ToolCall("c", "shell")
SLEEPER = [sys.executable, "-c", "import time; print(flush=True); time.sleep(60)"]
DELTAS = 20_000


def stop_milliseconds() -> float:
    times = list[float]()

    def stop() -> None:
        times.append(time.perf_counter())
        run.cancel()

    run = Run()
    run.on_run_end(lambda event: times.append(time.perf_counter()))
    with run, run.tool(CALL) as tool, subprocess.Popen(SLEEPER, stdout=subprocess.PIPE) as process:
        tool.on_cancel(process.kill)
        for _ in process.stdout or ():
            threading.Timer(0.02, stop).start()
    assert process.returncode < 0
    return (times[1] - times[0]) * 1000


def peak_mib_after(runs: int, bus: Bus) -> float:
    for _ in range(runs):
        with Run(bus=bus, metadata={"user": "a"}) as run:
            run.on_run_end(lambda event: None)
            with run.tool(CALL) as tool:
                tool.progress("Output")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def delta_microseconds(body: bytes, bus: Bus, *, in_run: bool) -> float:
    with Run(bus=bus) if in_run else contextlib.nullcontext():
        began = time.process_time()
        Stream(body, bus=bus).run()
        return (time.process_time() - began) / DELTAS * 1e6


def main() -> None:
    times = [stop_milliseconds() for _ in range(30)]
    print(f"Stop to run_end: median {statistics.median(times):.1f} ms, worst {max(times):.1f} ms")

    bus = Bus()
    bus.subscribe(id, where={"user": "a"})
    early, began = peak_mib_after(100_000, bus), time.process_time()
    late = peak_mib_after(900_000, bus)
    each = (time.process_time() - began) / 0.9
    print(f"Peak memory: {early:.1f} MiB after 100,000 runs, {late:.1f} MiB after a million")
    print(f"A run with one tool run: {each:.0f} µs")

    bus, body = Bus(), Reply("word" * DELTAS, delta_size=4).body()
    bus.on_text_delta(id)
    rounds = [[delta_microseconds(body, bus, in_run=x) for x in (False, True)] for _ in range(30)]
    outside, inside = map(min, zip(*rounds, strict=True))
    print(f"A delta: {outside:.2f} µs outside a run, {inside:.2f} µs inside one")


if __name__ == "__main__":
    main()
