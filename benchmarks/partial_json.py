"""The cost of a fragment to PartialJson and to LiveJson, at two sizes.

Run: python benchmarks/partial_json.py
"""

import json
import sys
from collections.abc import Callable
from time import process_time

from llmevents import PartialJson, TextDelta
from llmevents.subscribers import LiveJson
from llmevents.testing import Reply

TARGET = 1.5
LINE = 'print("a line of a file, with a tab\t and a caf\u00e9")\n'
SHAPES: dict[str, Callable[[int], object]] = {
    "one long string": lambda size: {"path": "a.py", "text": LINE * (size // 58)},
    "many records": lambda size: {"rows": [{"id": 123456, "name": "Oslo"}] * (size // 32)},
    "one long array": lambda size: [123456] * (size // 8),
    "many keys": lambda size: {f"key{number:07}": True for number in range(size // 20)},
}


def time_partial_json(value: object) -> float:
    """Return the seconds that a fragment takes."""
    text = json.dumps(value)
    fragments = [text[start : start + 4] for start in range(0, len(text), 4)]
    parser, started = PartialJson(), process_time()
    for fragment in fragments:
        parser.feed(fragment)
        so_far = parser.value  # As a view would.
    seconds = process_time() - started
    assert so_far == value
    return seconds / len(fragments)


def time_live_json(value: object) -> float:
    """As `time_partial_json`, for an answer with a code fence. The work at its end is included."""
    text = f"Here it is:\n```json\n{json.dumps(value)}\n```\nAnything else?"
    start, text_start, *_, end = Reply(text, delta_size=len(text)).stream(stream_id="s")
    deltas = [TextDelta("s", 0, 0, 0, text[at : at + 4]) for at in range(0, len(text), 4)]
    results = []

    def view(update):
        so_far = update.value
        if update.complete:
            results.append(so_far)

    live, started = LiveJson(view), process_time()
    live.on_message_start(start)
    live.on_text_start(text_start)
    for delta in deltas:
        live.on_text_delta(delta)
    live.on_message_end(end)
    seconds = process_time() - started
    assert results == [value]
    return seconds / len(deltas)


def main() -> int:
    worst = 0.0
    for reader, measure in {"PartialJson": time_partial_json, "LiveJson": time_live_json}.items():
        for name, make in SHAPES.items():
            # The sizes take turns, so that a change in the machine's speed affects both.
            rounds = [(measure(make(100_000)), measure(make(1_000_000))) for _ in range(3)]
            small, large = (min(times) * 1e6 for times in zip(*rounds, strict=True))
            worst = max(worst, large / small)
            print(
                f"{reader:<12} {name:<16} 100 KB: {small:.2f} us  1 MB: {large:.2f} us  "
                f"ratio {large / small:.2f} (target: at most {TARGET})"
            )
    return worst > TARGET


if __name__ == "__main__":
    sys.exit(main())
