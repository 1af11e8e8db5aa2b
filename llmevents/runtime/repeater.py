"""Passes on the events of one stream or run that were made elsewhere, and sees that they end.

This is to a feed what the engine is to a provider's bytes, and it is used in the same way. It does
no I/O. An event that does not fit the grammar of runs is left out. If the events stop early, all
that is open is ended, children first.

A child can outlive its run or tool run, as when a handler of its events leaves the block. A feed
ends with its run, so here the child is closed before its parent, and the rest of it is left out.
"""

import time
from collections import deque
from collections.abc import Iterable

import attrs

from llmevents.transcript.runs import OpenTree, RunFold
from llmevents.transcript.transcript import Transcript
from llmevents.values import events as ev
from llmevents.values.errors import Failure, StreamError, subscriber_error
from llmevents.values.events import Event
from llmevents.values.masking import Masker
from llmevents.values.message import Message
from llmevents.values.outcome import ErrorInfo, ErrorKind, Observation, StopReason
from llmevents.values.request_events import as_message_end

_ON_THE_RESULT = ev.Start | ev.End | ev.ToolRunStart | ev.ToolRunEnd
_OUTLIVED = ErrorInfo(ErrorKind.TRUNCATED, "its run or tool run ended before it did")
_STOPPED_EARLY = ErrorInfo(ErrorKind.TRUNCATED, "the events stopped before the end")


class Repeater:
    """`receive` events, and take each `next_event`.

    Events up to the place `after` count towards the result, but are not returned. In a stream, an
    event's place is its `seq`. In a run, it is the number of events before it.

    Attributes:
        end: A stream's `message_end`, once that has come. After a `run_end` it is one that is never
            published: it holds the run's own last reply, with the stop reason of the whole run.
    """

    def __init__(self, id: str, after: int = -1) -> None:
        self.last: Event | None = None  # This is the event that `next_event` gave last.
        self.end: ev.MessageEnd | None = None
        self._id, self._after = id, after
        self._is_run = False
        self._tree = OpenTree()
        self._transcript = Transcript(keep=False)
        self._error: ErrorInfo | None = None  # This is why the events were ended here.
        self._counted: tuple[Event | None, int] = None, -1  # The latest event, and its place.
        self._unread: deque[Event] = deque()
        self._ready: deque[Event] = deque()
        self._adding: Event | None = None  # If Ctrl-C interrupts `_add`, `_close` finishes it.

    def receive(self, events: Iterable[Event]) -> None:
        self._unread += events

    def receive_end(self, failure: Failure | None = None) -> None:
        """No more events will come."""
        self.fail(failure or Failure(_STOPPED_EARLY, "unfinished"))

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
        if isinstance(error, Failure | StreamError):
            self._close(error.error, "unfinished")
        else:  # The exception's text may hold a credential.
            detail = f"reading it raised {type(error).__name__}"
            self._close(ErrorInfo(ErrorKind.TRUNCATED, detail), "unfinished")

    def with_keys(self, published: Message) -> Message:
        return published

    def _read(self, event: Event) -> None:
        if self._fits(event):
            if isinstance(event, ev.RunEnd | ev.ToolRunEnd):
                self._close_children(event)
            self._add(event)

    def _fits(self, event: Event) -> bool:
        if self._counted[0] is None:
            self._is_run = isinstance(event, ev.RunEvent)
            return event.stream_id == self._id
        fold = self._tree.open.get(event.stream_id)
        if isinstance(fold, RunFold):
            return isinstance(event, ev.RunEvent) and fold.fits(event)
        if isinstance(event, ev.Start):
            parent, tool = self._tree.open.get(event.parent_id or ""), event.parent_tool
            return not fold and isinstance(parent, RunFold) and tool in (None, *parent.open)
        return fold is not None and not isinstance(event, ev.RunEvent)

    def _close_children(self, end: ev.RunEnd | ev.ToolRunEnd) -> None:
        """Close what is still open under the run or tool run that `end` belongs to."""
        for id, fold in reversed(list(self._tree.open.items())):
            if not (start := fold.start) or start.parent_id != end.stream_id or id == end.stream_id:
                continue
            if isinstance(end, ev.RunEnd) or start.parent_tool == end.index:
                for event in self._tree.close(_OUTLIVED, "unfinished", under=id):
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
            self._counted = event, self._counted[1] + 1 if self._is_run else event.seq
        is_wanted = always or self._counted[1] > self._after
        if is_wanted and not (self._ready and self._ready[-1] is event):
            self._ready.append(event)
        if isinstance(event, ev.MessageEnd) and event.stream_id == self._id:
            self.end = event
        elif isinstance(event, ev.RequestEnd) and event.stream_id == self._id:
            self.end = as_message_end(event)
        elif self._is_run and isinstance(event, _ON_THE_RESULT):
            turn = self._transcript.add(event).turn
            if isinstance(event, ev.RunEnd) and event.stream_id == self._id:
                message = self._result_of(event, turn.reply)
                self.end = ev.MessageEnd(
                    self._id, 0, event.time, message, Observation(outcome=event.outcome)
                )

    def _close(self, error: ErrorInfo | None, outcome: str) -> None:
        if self._adding:
            self._add(self._adding)
        if self._counted[0] is None:
            self._add(ev.MessageStart(self._id, 0, time.time()))
        if not self._tree.open:
            return
        *closing, end = self._tree.close(error, outcome)
        self._error = error
        for event in closing:
            self._emit(event)
        # A browser that has had more events than the source now holds must still get the end.
        seq = end.seq if self._is_run else max(end.seq, self._after + 1)
        self._emit(attrs.evolve(end, seq=seq), always=True)

    def _result_of(self, end: ev.RunEnd, reply: Message | None) -> Message:
        reply = reply or Message("assistant", (), stop_reason=StopReason.STOP)
        if end.outcome == "cancelled":
            return attrs.evolve(reply, stop_reason=StopReason.CANCELLED, error=None)
        if end.outcome == "error":
            error = self._error or attrs.evolve(
                reply.error or ErrorInfo(ErrorKind.RUN), detail=end.detail
            )
            return attrs.evolve(reply, stop_reason=StopReason.ERROR, error=error)
        if end.outcome != "ok" and reply.complete:  # The reply at fault was not among the events.
            return attrs.evolve(reply, stop_reason=StopReason.OTHER)
        return reply
