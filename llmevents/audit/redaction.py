"""Holds a block's deltas back until it ends, so that a secret is whole when it is looked for."""

from collections import deque
from collections.abc import Iterator
from typing import Self

import attrs

from llmevents import events as ev
from llmevents.audit.matching import Matcher, Redact, matcher_for
from llmevents.audit.scrubbing import Scrubber
from llmevents.process import on_fork


class Redactor:
    """Streams may run on many threads, each stream on one at a time."""

    def __init__(self, matcher: Matcher) -> None:
        self._matcher = matcher
        self._streams: dict[str, _Queue] = {}
        on_fork(self, lambda redactor: redactor._streams.clear())  # The parent writes those.

    @classmethod
    def of(cls, redact: Redact | None) -> Self | None:
        matcher = matcher_for(redact)
        return cls(matcher) if matcher else None

    def feed(self, event: ev.Event) -> Iterator[ev.Event]:
        """The events that can now be written, redacted and in their stream's order.

        If this is interrupted, feeding the same event again carries on from the one last given.
        """
        queue = self._streams.get(event.stream_id)
        if queue is None or isinstance(event, ev.MessageStart):
            queue = self._streams[event.stream_id] = _Queue(Scrubber(self._matcher))
        ends = isinstance(event, ev.MessageEnd)
        try:
            queue.add(event)
        except Exception:
            if ends:
                self._streams.pop(event.stream_id, None)
            raise
        return (
            self._release_all(event.stream_id, queue) if ends else queue.release(everything=False)
        )

    def _release_all(self, stream_id: str, queue: "_Queue") -> Iterator[ev.Event]:
        yield from queue.release(everything=True)
        self._streams.pop(stream_id, None)

    def drain(self) -> list[ev.Event]:
        """What is held, less the deltas of open blocks, which may stop in mid-secret."""
        queues, self._streams = list(self._streams.values()), {}
        return [event for queue in queues for event in queue.release(everything=True)]


@attrs.define
class _Slot:
    event: ev.Event
    ready: bool
    redacted: ev.Event | None = None  # None for a delta that redaction has left with no text.


class _Queue:
    def __init__(self, scrubber: Scrubber) -> None:
        self._scrubber = scrubber
        self._slots: deque[_Slot] = deque()
        self._deltas: dict[int, dict[int, _Slot]] = {}  # By block, then by `seq`.

    def add(self, event: ev.Event) -> None:
        if isinstance(event, ev.Delta):
            slot = self._deltas.setdefault(event.block, {})[event.seq] = _Slot(event, ready=False)
            self._slots.append(slot)
            return
        if self._slots and self._slots[-1].event is event:
            return
        redacted = self._scrubber.scrub(event)
        if isinstance(redacted, ev.TextEnd | ev.ThinkingEnd):
            self._share_out(redacted.block, redacted.text)
        elif isinstance(redacted, ev.ToolCallEnd):
            self._share_out(redacted.block, redacted.call.raw_arguments)
        self._slots.append(_Slot(event, True, redacted))

    def release(self, *, everything: bool) -> Iterator[ev.Event]:
        """An event leaves the queue only once the next is asked for, so after it was written."""
        while self._slots and (everything or self._slots[0].ready):
            slot = self._slots[0]
            if slot.redacted:
                yield slot.redacted
            self._slots.popleft()

    def _share_out(self, block: int, text: str) -> None:
        """Cut the redacted text to the deltas' lengths, so that it replays at the same pace."""
        slots, start = list(self._deltas.get(block, {}).values()), 0
        for slot in slots:
            assert isinstance(slot.event, ev.Delta)
            end = len(text) if slot is slots[-1] else start + len(slot.event.delta)
            piece, start = text[start:end], end
            slot.redacted = attrs.evolve(slot.event, delta=piece) if piece else None
            slot.ready = True
        self._deltas.pop(block, None)
