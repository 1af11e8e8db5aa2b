"""A progress bar for a large file."""

import sys
from time import monotonic
from typing import Self

from llmevents.subscribers.wording import one_line

LARGE = 5_000_000  # A file of fewer bytes is read too quickly to need a bar.
_WIDTH = 30


class ProgressBar:
    """Draws on standard error, if that is a terminal. Clear it before you print."""

    def __init__(self) -> None:
        self._enabled = sys.stderr.isatty()
        self._next_draw = 0.0
        self._drawn = 0

    def __call__(self, done: int, total: int) -> None:
        if not self._enabled or total < LARGE or monotonic() < self._next_draw:
            return
        self._next_draw = monotonic() + 0.1
        bar = "#" * (_WIDTH * done // total)
        text = f"[{bar:-<{_WIDTH}}] {done / total:4.0%} of {total / 1e6:,.0f} MB"
        print(f"\r{text}", end="", file=sys.stderr, flush=True)
        self._drawn = len(text)

    def warn(self, text: str) -> None:
        self.clear()
        print(f"llmevents: warning: {one_line(text)}", file=sys.stderr)

    def clear(self) -> None:
        if self._drawn:
            print("\r" + " " * self._drawn, end="\r", file=sys.stderr, flush=True)
            self._drawn = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.clear()
