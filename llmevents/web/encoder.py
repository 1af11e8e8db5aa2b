"""One stream's events to the bytes of a body, which is closed however the events end."""

import logging
from collections.abc import Iterable
from time import time

from llmevents import events as ev
from llmevents.errors import Failure, StreamError
from llmevents.grammar.fold import Fold
from llmevents.outcome import ErrorInfo, ErrorKind
from llmevents.parser.engine import new_stream_id
from llmevents.web.privacy import PrivacyFilter
from llmevents.web.protocol import Protocol

_log = logging.getLogger("llmevents.web")


class Encoder:
    """It does no I/O, and has no thread of its own."""

    def __init__(self, protocol: Protocol, privacy: PrivacyFilter) -> None:
        self._protocol = protocol
        self._privacy = privacy
        self._fold = Fold()

    @property
    def ended(self) -> bool:
        return self._fold.end is not None

    def encode(self, events: Iterable[ev.Event]) -> bytes:
        frames = []
        for event in events:
            if self.ended:
                break
            self._fold.add(event)
            if self._protocol.resumes:
                frames.append(f"id: {event.seq}\n")
            frames.append(self._frames(event))
        return "".join(frames).encode()

    def close(self, raised: BaseException | None, *, cancelled: bool) -> bytes:
        """Closing events, if none came. They get no SSE ids, since the stream never made them."""
        if isinstance(raised, Exception) and not isinstance(raised, StreamError | Failure):
            _log.error("reading the events of an SSEBody failed", exc_info=raised)
        if self._fold.last is None and self._protocol.resumes and not (raised or cancelled):
            return b""  # The browser has resumed after the last event.
        error = None if cancelled else _error_of(raised)
        outcome = "cancelled" if cancelled else "read_error" if raised else "clean_eof"
        closing = self._fold.close(error, outcome, ev.MessageStart(new_stream_id(), 0, time()))
        return "".join(map(self._frames, closing)).encode()

    def _frames(self, event: ev.Event) -> str:
        return self._protocol.encode(self._privacy.event(event))


def _error_of(raised: BaseException | None) -> ErrorInfo:
    if isinstance(raised, StreamError | Failure):
        return raised.error
    if raised:  # Its text has not been masked, so only the log gets that.
        return ErrorInfo(ErrorKind.CONNECTION, f"reading the events raised {type(raised).__name__}")
    return ErrorInfo(ErrorKind.TRUNCATED, "the events ended before message_end")
