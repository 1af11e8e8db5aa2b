"""The time from Stop to `run_end` in each framework, with the server stalled in mid-answer.

It needs the packages that `.ci/frameworks` installs.
"""

import statistics
import sys
import threading
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests/agents"))

from framework_drivers import DRIVERS

from llmevents import Bus, Run
from llmevents.agents import observe
from llmevents.tap import Tap
from llmevents.testing import FakeServer, Fault, Reply

ROUNDS, TARGET_MS = 21, 50


def once(driver, how: str) -> float:
    times = []

    def stop() -> None:
        server.wait_for_request().stalled.wait()
        time.sleep(0.05)  # The client is then blocked in its read.
        times.append(time.perf_counter())
        run.cancel()

    bus = Bus()
    bus.on_run_end(lambda event: times.append(time.perf_counter()))
    with FakeServer(Reply("Half an answer", fault=Fault.stall())) as server:
        agent = observe(driver.make(server.url, []))
        with Tap(bus), Run(bus=bus) as run:
            threading.Thread(target=stop).start()
            driver.run(agent, how)
    return (times[1] - times[0]) * 1000


if __name__ == "__main__":
    for driver in DRIVERS:
        for how in ("sync", "async", "streamed"):
            median = statistics.median(once(driver, how) for _ in range(ROUNDS))
            print(
                f"{driver!r:14}{how:10}{median:6.1f} ms", "ok" if median < TARGET_MS else "MISSED"
            )
