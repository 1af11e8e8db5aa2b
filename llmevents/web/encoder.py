"""Encodes a stream's or a run's events as the bytes of a body that always ends properly.

If the source stops before its last event, an `OpenTree` supplies the missing ends, so that the
browser gets an end for every start.
"""

import logging
import uuid
from collections.abc import Iterable
from time import time

from llmevents import ErrorInfo, ErrorKind, StreamError
from llmevents import events as ev
from llmevents.helpers import Failure, OpenTree
from llmevents.web.protocol import Protocol

_log = logging.getLogger("llmevents.web")


class Encoder:
    """Encodes one body, with no I/O. The first event shows whether it is for a run or a stream.

    A stream's SSE ids are its `seq`. A run's count all the events of its tree from 0.

    Args:
        resumed: The id that the source follows, and the SSE id after which its events begin.
        run_id: The run's id, if the events are known to be those of a run.

    Attributes:
        refused: The events could not be served, so the body has ended without them.
    """

    def __init__(
        self, protocol: Protocol, resumed: tuple[str, int] | None = None, run_id: str | None = None
    ) -> None:
        self.ended = self.refused = False
        self._protocol, self._has_loop = protocol, run_id is not None
        self._id = resumed[0] if resumed else run_id
        self._after = resumed[1] if resumed else None
        self._is_run = run_id is not None
        self._has_begun = False
        self._tree = OpenTree()
        self._next_id = 0

    def encode(self, events: Iterable[ev.Event]) -> bytes:
        return "".join([self._add(event) for event in events if not self.ended]).encode()

    def close(self, raised: BaseException | None, *, cancelled: bool) -> bytes:
        """Return any missing end events. They get no SSE ids, since the source never made them."""
        if isinstance(raised, Exception) and not isinstance(raised, StreamError | Failure):
            what = "the loop" if self._has_loop else "reading the events"
            _log.error("%s of an SSEBody failed", what, exc_info=raised)
        if not self._has_begun and self._protocol.resumes and not (raised or cancelled):
            return b""  # The browser has resumed after the last event.
        error = None if cancelled else self._error_of(raised)
        outcome = "cancelled" if cancelled else "read_error" if raised else "clean_eof"
        return self._close(error, outcome).encode()

    def _add(self, event: ev.Event) -> str:
        if not self._has_begun and not self._begin(event):
            return self._refuse()
        self._tree.add(event)
        child_ends = ""
        if isinstance(event, ev.End) and (event.stream_id == self._id or not self._is_run):
            # A child can outlive its run, if the run was left from inside one of its handlers.
            self.ended = True
            child_ends = "".join(map(self._protocol.encode, self._tree.close(None, "cancelled")))
        id = self._next_id if self._is_run else event.seq
        self._next_id += 1
        return child_ends + f"id: {id}\n" * self._protocol.resumes + self._protocol.encode(event)

    def _begin(self, first: ev.Event) -> bool:
        """Return whether the events can be served from this one on."""
        is_a_child = self._id not in (None, first.stream_id)
        self._is_run = self._is_run or is_a_child or isinstance(first, ev.RunEvent)
        self._has_begun, self._id = True, self._id or first.stream_id
        if self._is_run and self._after is not None and self._protocol.resumes:
            self._next_id = self._after + 1
            self._tree.add(ev.RunStart(self._id, 0, time()))  # The browser has had the real one.
            return True
        return not self._is_run or (isinstance(first, ev.RunStart) and not is_a_child)

    def _close(self, error: ErrorInfo | None, outcome: str) -> str:
        if self.ended:
            return ""
        self.ended = True
        opening: list[ev.Event] = []
        if not self._tree.open:
            start = ev.RunStart if self._is_run else ev.MessageStart
            opening.append(start((self._is_run and self._id) or uuid.uuid4().hex, 0, time()))
            self._tree.add(opening[0])
        return "".join(map(self._protocol.encode, opening + self._tree.close(error, outcome)))

    def _refuse(self) -> str:
        self.refused = True
        detail = (
            "the events begin in mid-run: only the protocol 'llmevents' can resume a run, "
            "from a source that has `id` and `after`"
        )
        _log.error("an SSEBody cannot be served, because %s", detail)
        return self._close(ErrorInfo(ErrorKind.TRUNCATED, detail), "read_error")

    def _error_of(self, raised: BaseException | None) -> ErrorInfo:
        if isinstance(raised, StreamError | Failure):
            return raised.error
        if raised:  # The exception's text may hold a credential, so only the log gets it.
            detail = f"reading the events raised {type(raised).__name__}"
            return ErrorInfo(ErrorKind.CONNECTION, detail)
        last = "run_end" if self._is_run else "message_end"
        return ErrorInfo(ErrorKind.TRUNCATED, f"the events ended before {last}")
