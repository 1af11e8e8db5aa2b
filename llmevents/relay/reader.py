"""Turns the Redis entries of one stream into events: with no repeat, no gap, and an end.

This is to the relay what the engine is to a provider's bytes, and it is used in the same way. It
does no I/O. An entry that comes twice is skipped, so after an outage its user can simply read the
stream again from its beginning. A missing entry ends the stream as `truncated`.
"""

import time
from collections import deque
from collections.abc import Iterable

import attrs

from llmevents.errors import Failure, subscriber_error
from llmevents.events import CitationAdded, Delta, Event, MessageEnd, MessageStart
from llmevents.grammar.fold import Fold
from llmevents.masking import Masker
from llmevents.outcome import ErrorInfo, ErrorKind
from llmevents.relay.connection import log
from llmevents.relay.entries import Entry, read_event_entry

PRODUCER_GONE = "its producer is gone, or Redis has lost the rest"


def unfinished(detail: str, kind: ErrorKind = ErrorKind.TRUNCATED) -> Failure:
    return Failure(ErrorInfo(kind, detail), "unfinished")


class EntryReader:
    """Events up to the seq `after` count towards the message, but are not handed out."""

    def __init__(self, stream_id: str, after: int = -1) -> None:
        self.stream_id = stream_id
        self.last: Event | None = None  # This is the event that `next_event` gave last.
        self._after = after
        self._fold = Fold()
        self._unread: deque[Entry] = deque()
        self._ready: deque[Event] = deque()
        self._next_seq = 0
        self._problem: str | None = None  # It says why the latest bad entry was passed over.
        self._adding: Event | None = None  # If Ctrl-C interrupts `_add`, `_close` finishes it.

    @property
    def end(self) -> MessageEnd | None:
        return self._fold.end

    def receive(self, entries: Iterable[Entry]) -> None:
        self._unread += entries

    def receive_end(self, failure: Failure | None = None) -> None:
        """No more entries will come."""
        self.fail(failure or unfinished(PRODUCER_GONE))

    def next_event(self) -> Event | None:
        # An event stays in `_ready` until the next call, so that no interrupt can lose it.
        if self._ready and self._ready[0] is self.last:
            self._ready.popleft()
        while self._unread and not (self._ready or self.end):
            self._read(self._unread.popleft())
        if not self._ready:
            return None
        self.last = self._ready[0]
        return self.last

    def cancel(self, error: Exception | None = None) -> None:
        cause = Masker().error(subscriber_error(error)) if error else None
        self._close(cause, "subscriber_error" if error else "cancelled")

    def fail(self, error: Exception) -> None:
        if not isinstance(error, Failure):
            error = unfinished(f"reading it raised {type(error).__name__}")
        more = f". An entry was passed over: {self._problem}" if self._problem else ""
        self._close(attrs.evolve(error.error, detail=error.error.detail + more), error.outcome)

    def _read(self, entry: Entry) -> None:
        try:
            found = read_event_entry(entry, self.stream_id)
        except ValueError as error:
            if self._problem is None:
                log.warning(
                    "passed over entry %s of stream %r: %s (no more are logged for this stream)",
                    *(entry[0].decode(), self.stream_id, error),
                )
            self._problem = str(error)
            return
        if found.seq < self._next_seq:
            return
        if found.seq > self._next_seq:
            self.fail(unfinished(f"Redis no longer has event {self._next_seq}"))
        elif found.cut is not None:
            self.fail(unfinished(found.cut))
        elif found.event:
            self._add(found.event)
        self._next_seq += 1

    def _add(self, event: Event) -> None:
        """This may be repeated for one event. Only deltas and citations would count twice."""
        self._adding = event
        if self._fold.last is not event or not isinstance(event, Delta | CitationAdded):
            self._fold.add(event)
        if event.seq > self._after and not (self._ready and self._ready[-1] is event):
            self._ready.append(event)
        self._adding = None

    def _close(self, error: ErrorInfo | None, outcome: str) -> None:
        if self._adding:
            self._add(self._adding)
        start = MessageStart(self.stream_id, 0, time.time())
        for event in self._fold.close(error, outcome, start):
            if isinstance(event, MessageEnd):
                # A browser that has had more events than Redis now holds must still get the end.
                event = attrs.evolve(event, seq=max(event.seq, self._after + 1))
            if event.seq > self._after:
                self._ready.append(event)
