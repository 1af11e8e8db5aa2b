"""Makes a whole grammar of one run's entries: no repeat, no hole, and an end. No I/O."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator

import attrs

from llmevents.bus.bus import Bus
from llmevents.bus.queues import Mailbox
from llmevents.bus.subscription import Receiver
from llmevents.events import CitationAdded, Delta, Event, MessageStart
from llmevents.grammar.fold import Fold
from llmevents.outcome import ErrorInfo, ErrorKind
from llmevents.relay.entries import Entry, read_step
from llmevents.relay.link import log

BEGINNING = b"0-0"


def truncated(detail: str) -> ErrorInfo:
    return ErrorInfo(ErrorKind.TRUNCATED, detail)


class Patience:
    """Measures how long something has gone on without a break."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._since: float | None = None

    def reset(self) -> None:
        self._since = None

    def is_spent(self) -> bool:
        """Says that it still goes on. The first call starts the clock."""
        if self._since is None:
            self._since = time.monotonic()
        return time.monotonic() - self._since >= self.seconds


class Track:
    """Events up to the seq `after` are added up, but not published."""

    def __init__(self, stream_id: str, bus: Bus, after: int = -1) -> None:
        self.stream_id = stream_id
        self.fold = Fold()
        self.cursor = BEGINNING  # It may be moved back: what comes twice is skipped.
        self.ready: deque[Event] = deque()
        self._bus = bus
        self._after = after
        self._next = 0
        self._problem: str | None = None
        # What is under way, so that `abandon` can finish it if Ctrl-C or its kin interrupt it.
        self._adding: Event | None = None
        self._sending: tuple[Event, Iterator[Receiver]] | None = None

    def add(self, entry: Entry) -> None:
        self.cursor = entry[0]
        if self.fold.end:
            return
        try:
            step = read_step(entry, self.stream_id)
        except ValueError as error:
            if self._problem is None:
                log.warning(
                    "passed over entry %s of stream %r: %s (no more are logged for this stream)",
                    *(entry[0].decode(), self.stream_id, error),
                )
            self._problem = str(error)
            return
        if step.seq < self._next:
            return
        if step.seq > self._next:
            self.fail(truncated(f"Redis no longer has event {self._next}"))
        elif step.cut is not None:
            self.fail(truncated(step.cut))
        elif step.event:
            self._accept(step.event)
        self._next += 1

    def _accept(self, event: Event) -> None:
        """It may be repeated. Only deltas and citations would count twice in the fold."""
        self._adding = event
        if self.fold.last is not event or not isinstance(event, Delta | CitationAdded):
            self.fold.add(event)
        if event.seq > self._after and not (self.ready and self.ready[-1] is event):
            self.ready.append(event)
        self._adding = None

    def publish_next(self) -> tuple[Event, list[Mailbox]]:
        """The event, and the mailboxes that it has filled. If this raises, it can be resumed."""
        event = self.ready[0]
        if self._sending is None or self._sending[0] is not event:
            self._sending = event, iter(self._bus._plan(event))
        full = self._bus._publish(*self._sending)
        self.ready.popleft()
        return event, full

    def disown(self) -> None:
        """In a forked child, where the subscribers must not hear of the parent's stream."""
        self._bus, self._sending = Bus(), None

    def fail(self, error: ErrorInfo) -> None:
        if self._problem:
            detail = f"{error.detail}. An entry was passed over: {self._problem}"
            error = attrs.evolve(error, detail=detail)
        self.close(error, "unfinished")

    def close(self, error: ErrorInfo | None, outcome: str) -> None:
        if self.fold.end:
            return
        closing: list[Event] = []
        if self.fold.last is None:
            closing.append(MessageStart(self.stream_id, 0, time.time()))
            self.fold.add(closing[0])
        *closing, end = closing + self.fold.close(error, outcome)
        self.ready += [event for event in closing if event.seq > self._after]
        # A reader who has had more than Redis now holds must still be told.
        self.ready.append(attrs.evolve(end, seq=max(end.seq, self._after + 1)))

    def abandon(self, error: ErrorInfo | None, outcome: str) -> None:
        """Close, and publish all of the ending, whoever raises."""
        if self._adding:
            self._accept(self._adding)
        self.close(error, outcome)
        while self.ready:
            with contextlib.suppress(Exception):
                self.publish_next()
