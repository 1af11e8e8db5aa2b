"""How far `Smooth` falls behind, and whether each transform's cost per delta is flat."""

import threading
import time

from llmevents import Bus, Event, MessageEnd, Stream, TextDelta
from llmevents.testing import Reply
from llmevents.transforms import Redact, Sentences, Smooth

EMAIL = r"[\w.+-]+@[\w-]+\.[\w.]*\w"
PROSE = "Dr. Lee wrote to ann@example.org about the 3.5 release. 我们明天见。It went well! "
SECONDS, BURSTS_A_SECOND = 3, 5


def worst_lag(characters_a_second: int) -> float:
    size = characters_a_second // BURSTS_A_SECOND
    came, shown, ended = list[float](), list[float](), threading.Event()

    def note(times: list[float], event: Event) -> None:
        if isinstance(event, TextDelta):
            times += [time.monotonic()] * len(event.delta)
        elif isinstance(event, MessageEnd) and times is shown:
            ended.set()

    text = "字" * characters_a_second * SECONDS
    stream = Reply(text, delta_size=size, pace=1 / BURSTS_A_SECOND).stream()
    stream.subscribe(lambda event: note(came, event))
    stream.subscribe(lambda event: note(shown, event), through=[Smooth()])
    stream.run()
    ended.wait()
    return max(b - a for a, b in zip(came, shown, strict=True))


def microseconds(step: Redact | Sentences | Smooth, size: int) -> float:
    body = Reply((PROSE * size)[:size], delta_size=4).body()
    bus = Bus(on_error="raise")
    began = time.process_time()
    with bus.subscribe(lambda event: None, through=[step]):
        Stream(body, bus=bus).run()
    return (time.process_time() - began) / (size / 4) * 1e6


def main() -> None:
    for rate in (10, 100, 1000, 5000):
        print(f"Smooth at {rate} characters a second: at most {worst_lag(rate):.2f} s behind")
    for step in (Redact(EMAIL), Sentences(), Smooth()):
        small, large = (min(microseconds(step, n) for _ in range(2)) for n in (10**5, 10**6))
        print(f"{type(step).__name__}: {small:.0f} µs a delta in 100 KB, {large:.0f} in 1 MB")


if __name__ == "__main__":
    main()
