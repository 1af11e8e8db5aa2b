"""Turns the Redis entries of one log into events: with no repeat, no gap, and an end.

This is to the relay what the engine is to a provider's bytes, and it is used in the same way. It
does no I/O. An entry that comes twice is skipped, so after an outage its user can simply read the
log again from its beginning. A missing entry ends all that is open as `truncated`, children first.

A child can outlive its run or tool run, as when a handler of its events leaves the block. The run's
log ends with the run, so there the child is closed before its parent, and the rest of it left out.
"""

import time
from collections import deque
from collections.abc import Iterable

import attrs

from llmevents import events as ev
from llmevents.errors import Failure, subscriber_error
from llmevents.events import Event
from llmevents.grammar.fold import Fold
from llmevents.grammar.runs import RunFold, TreeFold
from llmevents.masking import Masker
from llmevents.outcome import ErrorInfo, ErrorKind
from llmevents.relay.connection import logger
from llmevents.relay.entries import Entry, read_event_entry
from llmevents.relay.result import Result

PRODUCER_GONE = "its producer is gone, or Redis has lost the rest"
_OUTLIVED = ErrorInfo(ErrorKind.TRUNCATED, "its run or tool run ended before it did")


def unfinished(detail: str, kind: ErrorKind = ErrorKind.TRUNCATED) -> Failure:
    return Failure(ErrorInfo(kind, detail), "unfinished")


class EntryReader:
    """Reads one log: `receive` entries, and take each `next_event`.

    Events up to the place `after` count towards the result, but are not returned. In a stream, an
    event's place is its `seq`. In a run, it is the number of events before it.

    Attributes:
        is_run: Whether the log is a run's. It may be set until the first entry is received.
        has_gap: Whether events are known to be missing, as Redis lost them or never got them.
    """

    def __init__(self, stream_id: str, after: int = -1, *, is_run: bool = False) -> None:
        self.stream_id = stream_id
        self.is_run = is_run
        self.has_gap = False
        self.last: Event | None = None  # This is the event that `next_event` gave last.
        self._after = after
        self._tree = TreeFold()
        self._result = Result(stream_id)
        self._counted: tuple[Event | None, int] = None, -1  # The latest event, and its place.
        self._unread: deque[Entry] = deque()
        self._ready: deque[Event] = deque()
        self._next_seq = 0
        self._problem: str | None = None  # This is why the latest bad entry was passed over.
        self._adding: Event | None = None  # If Ctrl-C interrupts `_add`, `_close` finishes it.

    @property
    def end(self) -> ev.MessageEnd | None:
        """See `Result.end`."""
        return self._result.end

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
            found = read_event_entry(entry, self.stream_id, self.is_run)
        except ValueError as error:
            if self._problem is None:
                logger.warning(
                    "passed over entry %s of stream %r: %s (no more are logged for this stream)",
                    *(entry[0].decode(), self.stream_id, error),
                )
            self._problem = str(error)
            return
        if found.seq < self._next_seq:
            return
        self.has_gap |= found.seq > self._next_seq or found.cut is not None
        if found.seq > self._next_seq:
            self.fail(unfinished(f"Redis no longer has event {self._next_seq}"))
        elif found.cut is not None:
            self.fail(unfinished(found.cut))
        elif (event := found.event) and self._fits(event):
            if isinstance(event, ev.RunEnd | ev.ToolRunEnd):
                self._close_children(event)
            self._add(event)
        self._next_seq += 1

    def _fits(self, event: Event) -> bool:
        if self._next_seq == 0:
            return True
        fold = self._tree.open.get(event.stream_id)
        if isinstance(fold, RunFold):
            return isinstance(event, ev.RunEvent) and fold.fits(event)
        if isinstance(event, ev.Start):
            parent, tool = self._tree.open.get(event.parent_id or ""), event.parent_tool
            return not fold and isinstance(parent, RunFold) and tool in (None, *parent.open)
        return fold is not None and not isinstance(event, ev.RunEvent)

    def _close_children(self, end: ev.RunEnd | ev.ToolRunEnd) -> None:
        """Close what is still open under the run or tool run that `end` belongs to."""
        under: dict[str | None, Fold | RunFold] = {}
        for id, fold in self._tree.open.items():
            if start := fold.start:
                inside = isinstance(end, ev.RunEnd) or start.parent_tool == end.index
                is_child = inside and start.parent_id == end.stream_id != id
                if is_child or start.parent_id in under:
                    under[id] = fold
        for fold in reversed(under.values()):
            closing = (
                fold.close(_OUTLIVED, "unfinished")
                if isinstance(fold, Fold)
                else fold.close(_OUTLIVED)
            )
            self._tree.add(closing[-1])
            for event in closing:
                self._emit(event)

    def _add(self, event: Event) -> None:
        """This may be repeated for one event. Only deltas and citations would count twice."""
        self._adding = event
        fold = self._tree.open.get(event.stream_id)
        if not (fold and fold.last is event and isinstance(event, ev.Delta | ev.CitationAdded)):
            self._tree.add(event)
        self._emit(event)
        self._adding = None

    def _emit(self, event: Event, *, always: bool = False) -> None:
        if self._counted[0] is not event:
            self._counted = event, self._counted[1] + 1 if self.is_run else event.seq
        is_wanted = always or self._counted[1] > self._after
        if is_wanted and not (self._ready and self._ready[-1] is event):
            self._ready.append(event)
        self._result.add(event)

    def _close(self, error: ErrorInfo | None, outcome: str) -> None:
        if self._adding:
            self._add(self._adding)
        if self._counted[0] is None:
            start = ev.RunStart if self.is_run else ev.MessageStart
            self._add(start(self.stream_id, 0, time.time()))
        if not self._tree.open:
            return
        *closing, end = self._tree.close(error, outcome)
        self._result.error = error
        for event in closing:
            self._emit(event)
        # A browser that has had more events than Redis now holds must still get the end.
        seq = end.seq if self.is_run else max(end.seq, self._after + 1)
        self._emit(attrs.evolve(end, seq=seq), always=True)
