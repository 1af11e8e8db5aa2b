"""Encodes a stream's or a run's events as the bytes of a body that always ends properly.

Each event is recorded in a fold, which tracks what is open. It then passes through the privacy
filter, and the protocol turns it into frames. If the source stops before its last event, the fold
supplies the missing end events, so that the browser gets an end for every start.
"""

import logging
from collections.abc import Iterable
from time import time

from llmevents import events as ev
from llmevents.errors import Failure, StreamError
from llmevents.grammar.fold import Fold
from llmevents.grammar.runs import TreeFold
from llmevents.outcome import ErrorInfo, ErrorKind
from llmevents.parser.engine import new_stream_id
from llmevents.web.privacy import WITHHELD, PrivacyFilter
from llmevents.web.protocol import OwnProtocol, Protocol

_log = logging.getLogger("llmevents.web")


class Encoder:
    """Encodes one body, with no I/O. The first event shows whether it is for a run or a stream.

    Args:
        resumed: The id that the source follows, and the SSE id after which its events begin.
        run_id: The run's id, if the events are known to be those of a run.
    """

    def __init__(
        self,
        protocol: Protocol,
        privacy: PrivacyFilter,
        resumed: tuple[str, int] | None = None,
        run_id: str | None = None,
    ) -> None:
        self._protocol = protocol
        self._privacy = privacy
        self._resumed = resumed
        self._run_id = run_id
        self._inner: _StreamEncoder | _RunEncoder | None = None

    @property
    def ended(self) -> bool:
        return self._inner is not None and self._inner.ended

    @property
    def refused(self) -> bool:
        """Whether the events could not be served, so that the body has ended without them."""
        return isinstance(self._inner, _RunEncoder) and self._inner.refused

    def encode(self, events: Iterable[ev.Event]) -> bytes:
        frames = []
        for event in events:
            self._inner = self._inner or self._inner_for(event)
            if self._inner.ended:
                break
            frames.append(self._inner.add(event))
        return "".join(frames).encode()

    def close(self, raised: BaseException | None, *, cancelled: bool) -> bytes:
        """Return any missing end events. They get no SSE ids, since the source never made them."""
        if isinstance(raised, Exception) and not isinstance(raised, StreamError | Failure):
            what = "the loop" if self._run_id else "reading the events"
            _log.error("%s of an SSEBody failed", what, exc_info=raised)
        if self._inner is None and self._protocol.resumes and not (raised or cancelled):
            return b""  # The browser has resumed after the last event.
        inner = self._inner = self._inner or self._inner_for(None)
        error = None if cancelled else _error_of(raised, inner.last_event)
        outcome = "cancelled" if cancelled else "read_error" if raised else "clean_eof"
        return inner.close(error, outcome).encode()

    def _inner_for(self, first: ev.Event | None) -> "_StreamEncoder | _RunEncoder":
        id, after = self._resumed or (self._run_id, None)
        if first and (isinstance(first, ev.RunEvent) or id not in (None, first.stream_id)):
            return _RunEncoder(self._protocol, self._privacy, id or first.stream_id, after)
        if self._run_id:
            return _RunEncoder(self._protocol, self._privacy, self._run_id, None)
        return _StreamEncoder(self._protocol, self._privacy)


class _StreamEncoder:
    """Encodes the events of one stream, whose SSE ids are its `seq`."""

    last_event = "message_end"

    def __init__(self, protocol: Protocol, privacy: PrivacyFilter) -> None:
        self._protocol = protocol
        self._privacy = privacy
        self._fold = Fold()

    @property
    def ended(self) -> bool:
        return self._fold.end is not None

    def add(self, event: ev.Event) -> str:
        self._fold.add(event)
        return f"id: {event.seq}\n" * self._protocol.resumes + self._frames(event)

    def close(self, error: ErrorInfo | None, outcome: str) -> str:
        closing = self._fold.close(error, outcome, ev.MessageStart(new_stream_id(), 0, time()))
        return "".join(map(self._frames, closing))

    def _frames(self, event: ev.Event) -> str:
        return _encode(event, self._protocol, self._privacy)


class _RunEncoder:
    """Encodes a run's tree, whose SSE ids count all its events from 0."""

    last_event = "run_end"

    def __init__(
        self, protocol: Protocol, privacy: PrivacyFilter, run_id: str, after: int | None
    ) -> None:
        self.ended = self.refused = False
        self._protocol = protocol.for_run()
        self._privacy = privacy
        self._run_id = run_id
        self._tree = TreeFold()
        self._next_id = 0
        if after is not None and protocol.resumes:
            self._next_id = after + 1
            self._tree.add(ev.RunStart(run_id, 0, time()))  # The browser has had the real one.

    def add(self, event: ev.Event) -> str:
        is_own = event.stream_id == self._run_id
        if not (self._tree.open or (is_own and isinstance(event, ev.RunStart))):
            return self._refuse()
        self._tree.add(event)
        child_ends = ""
        if is_own and isinstance(event, ev.RunEnd):
            # A child can outlive its run, if the run was left from inside one of its handlers.
            self.ended, child_ends = (
                True,
                "".join(map(self._frames, self._tree.close(None, "cancelled"))),
            )
        id, self._next_id = self._next_id, self._next_id + 1
        return child_ends + f"id: {id}\n" * self._protocol.resumes + self._frames(event)

    def close(self, error: ErrorInfo | None, outcome: str) -> str:
        if self.ended:
            return ""
        self.ended = True
        opening: list[ev.Event] = []
        if not self._tree.open:
            opening.append(ev.RunStart(self._run_id, 0, time()))
            self._tree.add(opening[0])
        return "".join(map(self._frames, opening + self._tree.close(error, outcome)))

    def _refuse(self) -> str:
        self.refused = True
        detail = (
            "the events begin in mid-run: only the protocol 'llmevents' can resume a run, "
            "from a source that has `id` and `after`"
        )
        _log.error("an SSEBody cannot be served, because %s", detail)
        return self.close(ErrorInfo(ErrorKind.TRUNCATED, detail), "read_error")

    def _frames(self, event: ev.Event) -> str:
        return _encode(event, self._protocol, self._privacy)


def _encode(event: ev.Event, protocol: Protocol, privacy: PrivacyFilter) -> str:
    if isinstance(event, ev.MessageStart) and event.request:
        protocol.note_request(event.request)
    shown = privacy.event(event)
    # Only a protocol that numbers its events needs something in the place of one that is withheld.
    is_withheld = isinstance(shown, ev.Custom) and shown is not event and shown.name == WITHHELD
    return "" if is_withheld and not isinstance(protocol, OwnProtocol) else protocol.encode(shown)


def _error_of(raised: BaseException | None, last_event: str) -> ErrorInfo:
    if isinstance(raised, StreamError | Failure):
        return raised.error
    if raised:  # The exception's text may hold a credential, so only the log gets it.
        return ErrorInfo(ErrorKind.CONNECTION, f"reading the events raised {type(raised).__name__}")
    return ErrorInfo(ErrorKind.TRUNCATED, f"the events ended before {last_event}")
