"""Bytes in, events out."""

import uuid

from llmevents.events import Event
from llmevents.framing.frames import Frame
from llmevents.outcome import ErrorInfo
from llmevents.policy import Policy
from llmevents.reader import Reader


def new_stream_id(given: str | None) -> str:
    if given is None:
        return uuid.uuid4().hex
    if not isinstance(given, str) or not given:
        raise TypeError(f"stream_id must be a non-empty string, not {given!r}")
    return given


class Parser:
    """Turns one response body into events, with no I/O and no threads.

    Each method returns the events that its input completes. `message_start` comes with the first
    call, and after `message_end` all return `[]`. Bad input gives closing events, never an
    exception.

    Args:
        format: The wire format, or `None` to tell it from the first frames.
        policy: How strictly to read.
        stream_id: The id on every event. By default, a new random one.
    """

    def __init__(
        self,
        format: str | None = None,
        *,
        policy: Policy = Policy.DEFAULT,
        stream_id: str | None = None,
    ) -> None:
        self._reader = Reader(format, policy, new_stream_id(stream_id))

    def feed(self, data: bytes) -> list[Event]:
        """Read more of the body. It may be split anywhere."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(f"feed() takes bytes, not {type(data).__name__}")
        if not self._reader.done:
            self._read(self._reader.framer.feed(bytes(data)))
        return self._take()

    def close(self) -> list[Event]:
        """The body ended cleanly."""
        if not self._reader.done and self._read(self._reader.framer.close()):
            self._reader.close()
        return self._take()

    def fail(self, error: ErrorInfo) -> list[Event]:
        """The transport failed, for this reason."""
        if not isinstance(error, ErrorInfo):
            raise TypeError(
                'fail() takes an ErrorInfo, such as ErrorInfo("connection", str(error))'
            )
        if not self._reader.done and self._read(self._reader.frames_before_failure()):
            self._reader.fail(error)
        return self._take()

    def cancel(self) -> list[Event]:
        """The application stops the stream."""
        if not self._reader.done and self._read([]):
            self._reader.cancel()
        return self._take()

    def _read(self, frames: list[Frame]) -> bool:
        """Whether the stream is still open after these frames."""
        self._reader.start()
        for frame in frames:
            self._reader.read(frame)
            if self._reader.done:
                return False
        return True

    def _take(self) -> list[Event]:
        events = list(self._reader.out)
        self._reader.out.clear()
        return events
