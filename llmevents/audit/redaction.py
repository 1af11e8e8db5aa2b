"""Redacts a stream's events before they are written.

A secret may be split over any number of deltas, so a block's deltas are held back until the block
ends. Its whole text is then redacted, and cut into deltas again. Later events wait behind them, so
that the log keeps the stream's order. `redaction/` does the redacting itself.

A tool's output is held back in the same way, until its tool run ends. But a tool may run for hours,
so the run's other events do not wait behind it. The output is written just before `tool_run_end`,
with the `seq` and the time that it had.
"""

from collections import deque
from collections.abc import Iterator
from typing import TypeVar

import attrs

from llmevents import events as ev
from llmevents.process import on_fork
from llmevents.redaction.matching import Matcher
from llmevents.redaction.values import ValueRedactor

_K = TypeVar("_K")
_HELD = ev.Delta | ev.ToolRunProgress
_LAST_IN_QUEUE = ev.MessageEnd | ev.ToolRunEnd


class Redactor:
    """Redacts the events of one log.

    It needs no lock, since each stream or run has its own queues and sends one event at a time.
    """

    def __init__(self, matcher: Matcher) -> None:
        self._matcher = matcher
        self._streams: dict[str, _Queue] = {}
        self._tools: dict[str, dict[int, _Queue]] = {}  # By the run's id, then by index.
        on_fork(self, Redactor._after_fork)

    def _after_fork(self) -> None:
        self._streams.clear()  # The parent writes what is held.
        self._tools.clear()

    def feed(self, event: ev.Event) -> Iterator[ev.Event]:
        """The events that can now be written, redacted and in their stream's order.

        After an interrupt, feed the same event again. The event that was being written at the time
        is then yielded again.
        """
        if not isinstance(event, ev.RunEvent):
            return self._enqueue(self._streams, event.stream_id, event)
        if isinstance(event, ev.ToolRunProgress | ev.ToolRunEnd):
            return self._enqueue(self._tools.setdefault(event.stream_id, {}), event.index, event)
        if isinstance(event, ev.RunStart | ev.RunEnd):
            self._tools.pop(event.stream_id, None)
        return iter([ValueRedactor(self._matcher).redact(event)])

    def _enqueue(self, queues: dict[_K, "_Queue"], key: _K, event: ev.Event) -> Iterator[ev.Event]:
        queue = queues.get(key)
        if queue is None or isinstance(event, ev.MessageStart):
            queue = queues[key] = _Queue(ValueRedactor(self._matcher))
        ends = isinstance(event, _LAST_IN_QUEUE)
        try:
            queue.add(event)
        except Exception:
            if ends:
                queues.pop(key, None)
            raise
        return self._release_queue(queues, key) if ends else queue.release(everything=False)

    def _release_queue(self, queues: dict[_K, "_Queue"], key: _K) -> Iterator[ev.Event]:
        if queue := queues.get(key):
            yield from queue.release(everything=True)
        queues.pop(key, None)

    def release_all(self) -> list[ev.Event]:
        """Return what is held, but for open blocks' and tools' text, which may end mid-secret."""
        self._tools = {}
        queues, self._streams = list(self._streams.values()), {}
        return [event for queue in queues for event in queue.release(everything=True)]


@attrs.define
class _Slot:
    """An event's place in the queue. A delta is not `ready` until its block has ended."""

    event: ev.Event
    ready: bool
    redacted: ev.Event | None = None  # It stays `None` for a delta that is left with no text.


class _Queue:
    def __init__(self, values: ValueRedactor) -> None:
        self._values = values
        self._slots: deque[_Slot] = deque()
        self._deltas: dict[int, dict[int, _Slot]] = {}  # By block or tool run, then by `seq`.

    def add(self, event: ev.Event) -> None:
        if isinstance(event, _HELD):
            number = event.index if isinstance(event, ev.ToolRunProgress) else event.block
            slot = self._deltas.setdefault(number, {})[event.seq] = _Slot(event, ready=False)
            self._slots.append(slot)
            return
        # After Ctrl-C, the same event is fed again.
        if self._slots and self._slots[-1].event is event:
            return
        redacted = self._values.redact(event)
        if isinstance(redacted, ev.TextEnd | ev.ThinkingEnd):
            self._cut_into_deltas(redacted.block, redacted.text)
        elif isinstance(redacted, ev.ToolCallEnd):
            self._cut_into_deltas(redacted.block, redacted.call.raw_arguments)
        elif isinstance(redacted, ev.ToolRunEnd):
            held = (slot.event for slot in self._deltas.get(redacted.index, {}).values())
            output = "".join(each.delta for each in held if isinstance(each, _HELD))
            self._cut_into_deltas(redacted.index, self._values.redact(output))
        self._slots.append(_Slot(event, True, redacted))

    def release(self, *, everything: bool) -> Iterator[ev.Event]:
        """An event leaves the queue only when the next is asked for, which is after its write."""
        while self._slots and (everything or self._slots[0].ready):
            slot = self._slots[0]
            if slot.redacted:
                yield slot.redacted
            self._slots.popleft()

    def _cut_into_deltas(self, block: int, text: str) -> None:
        """Cut the redacted text to the deltas' lengths, so that it replays at the same pace."""
        slots, start = list(self._deltas.get(block, {}).values()), 0
        for slot in slots:
            assert isinstance(slot.event, _HELD)
            end = len(text) if slot is slots[-1] else start + len(slot.event.delta)
            piece, start = text[start:end], end
            slot.redacted = attrs.evolve(slot.event, delta=piece) if piece else None
            slot.ready = True
        self._deltas.pop(block, None)
