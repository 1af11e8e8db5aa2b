"""Bytes in, events out."""

import uuid
from collections.abc import Callable

from llmevents.events import Event
from llmevents.formats.framing.frames import Frame
from llmevents.outcome import ErrorInfo
from llmevents.parser.engine import Reader
from llmevents.policy import Policy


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
        self._ready: list[Event] = []
        self._interrupted = False

    def feed(self, data: bytes) -> list[Event]:
        """Read more of the body. It may be split anywhere."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(f"feed() takes bytes, not {type(data).__name__}")
        return self._read(lambda: self._reader.framer.feed(bytes(data)))

    def close(self) -> list[Event]:
        """The body ended cleanly."""
        return self._read(self._reader.framer.close, then=self._reader.close)

    def fail(self, error: ErrorInfo) -> list[Event]:
        """The transport failed, for this reason."""
        if not isinstance(error, ErrorInfo):
            raise TypeError(
                'fail() takes an ErrorInfo, such as ErrorInfo("connection", str(error))'
            )
        return self._read(self._reader.frames_before_failure, then=lambda: self._reader.fail(error))

    def cancel(self) -> list[Event]:
        """The application stops the stream."""
        return self._read(list, then=self._reader.abort)

    def _read(
        self, frames: Callable[[], list[Frame]], then: Callable[[], None] = lambda: None
    ) -> list[Event]:
        """Read some frames, and call `then` if the stream is still open after them."""
        reader = self._reader
        if self._interrupted:  # By Ctrl-C, say. Frames may be lost, so the reply cannot be whole.
            reader.abort()
        self._interrupted = True
        try:
            if not reader.done:
                reader.start()
                for frame in frames():
                    self._collect()
                    reader.read(frame)
                    if reader.done:
                        break
                else:
                    self._collect()
                    then()
        except Exception as error:
            reader.abort(error)
        self._collect()
        events, self._ready, self._interrupted = self._ready, [], False
        return events

    def _collect(self) -> None:
        out = self._reader.out
        for event in out:
            self._reader.published.add(event)
        self._ready += out
        out.clear()
