"""Turns the Redis entries of one log into events, with no repeat and no gap. It does no I/O.

An entry that comes twice is skipped, so after an outage its user can simply read the log again from
its beginning.
"""

import time

from llmevents import ErrorInfo, ErrorKind, Event, Message, RunStart, StreamError
from llmevents.relay.connection import logger
from llmevents.relay.entries import Entry, read_event_entry

PRODUCER_GONE = "its producer is gone, or Redis has lost the rest"


class EntryReader:
    """Reads one log.

    Attributes:
        is_run: Whether the log is a run's. It may be set until the first entry is read.
        has_gap: Whether events are known to be missing, as Redis lost them or never got them.
    """

    def __init__(self, stream_id: str, *, is_run: bool = False) -> None:
        self.stream_id = stream_id
        self.is_run = is_run
        self.has_gap = False
        self.has_events = False
        self._next_seq = 0
        self._problem: str | None = None  # This is why the latest bad entry was passed over.

    def read(self, entry: Entry) -> Event | None:
        """The entry's event, if it is the next. Raises `StreamError` if the log breaks off here."""
        try:
            found = read_event_entry(entry, self.stream_id, self.is_run)
        except ValueError as error:
            if self._problem is None:
                logger.warning(
                    "passed over entry %s of stream %r: %s (no more are logged for this stream)",
                    *(entry[0].decode(), self.stream_id, error),
                )
            self._problem = str(error)
            return None
        if found.seq < self._next_seq:
            return None
        if found.seq > self._next_seq or found.cut is not None:
            self.has_gap = True
            cut = found.cut if found.seq == self._next_seq else None
            raise self.unfinished(cut or f"Redis no longer has event {self._next_seq}")
        self._next_seq += 1
        self.has_events = True
        return found.event

    def unfinished(self, detail: str, kind: ErrorKind = ErrorKind.TRUNCATED) -> StreamError:
        more = f". An entry was passed over: {self._problem}" if self._problem else ""
        return StreamError(ErrorInfo(kind, detail + more), Message("assistant", ()))

    def missing_start(self) -> list[Event]:
        """A run that failed before any event was read must still be published as a run."""
        is_needed = self.is_run and not self.has_events
        return [RunStart(self.stream_id, 0, time.time())] if is_needed else []
