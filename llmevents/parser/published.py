"""What has been published of a stream, so that it can be closed after any exception.

A signal handler's `sys.exit()`, Ctrl-C or a `MemoryError` can stop the assembler between any two
instructions: after it has opened a block, say, but before it has made the start event. Its state
then says nothing sure about which ends are owed. This record does.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from llmevents import events as ev
from llmevents.grammar.fold import Fold
from llmevents.outcome import ErrorInfo

_DELTAS = frozenset({ev.TextDelta, ev.ThinkingDelta, ev.ToolCallDelta})


class Published:
    """Of deltas it keeps only the length, since the assembler has their text already."""

    def __init__(self) -> None:
        self.last: ev.Event | None = None
        self._events: dict[int, ev.Event] = {}  # By `seq`, so that adding one twice does no harm.
        self._lengths: defaultdict[int, int] = defaultdict(int)

    def add(self, event: Any) -> None:
        if type(event) in _DELTAS:
            self._lengths[event.block] += len(event.delta)
        elif type(event) is not ev.RawFrame:
            self._events[event.seq] = event
        self.last = event

    def closing_events(
        self, text_of: Callable[[int], str], error: ErrorInfo | None, outcome: str
    ) -> list[ev.Event]:
        """The ends that are owed. `text_of(block)` must begin with what was published of it."""
        fold = Fold()
        for event in self._events.values():
            fold.add(event)
        for block, length in self._lengths.items():
            if fold.is_open(block):
                fold.write(block, text_of(block)[:length])
        fold.last = self.last
        return fold.close(error, outcome)
