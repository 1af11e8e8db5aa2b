"""The cost of a fragment to PartialJson, at two sizes. Run: python benchmarks/partial_json.py"""

import json
import sys
from collections.abc import Callable
from time import process_time

from llmevents import PartialJson

TARGET = 1.5
LINE = 'print("a line of a file, with a tab\t and a caf\u00e9")\n'
SHAPES: dict[str, Callable[[int], object]] = {
    "one long string": lambda size: {"path": "a.py", "text": LINE * (size // 58)},
    "many records": lambda size: {"rows": [{"id": 123456, "name": "Oslo"}] * (size // 32)},
}


def microseconds_per_fragment(value: object, repeats: int) -> float:
    text = json.dumps(value)
    fragments = [text[start : start + 4] for start in range(0, len(text), 4)]
    times = []
    for _ in range(repeats):
        parser, started = PartialJson(), process_time()
        for fragment in fragments:
            parser.feed(fragment)
            so_far = parser.value  # As a view would.
        times.append(process_time() - started)
        assert so_far == value
    return min(times) / len(fragments) * 1e6


def main() -> int:
    worst = 0.0
    for name, make in SHAPES.items():
        small = microseconds_per_fragment(make(100_000), 5)
        large = microseconds_per_fragment(make(1_000_000), 2)
        worst = max(worst, large / small)
        print(
            f"{name:<16} 100 KB: {small:.2f} us  1 MB: {large:.2f} us  "
            f"ratio {large / small:.2f} (target: at most {TARGET})"
        )
    return worst > TARGET


if __name__ == "__main__":
    sys.exit(main())
