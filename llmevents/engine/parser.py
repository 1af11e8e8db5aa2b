"""The engine as users see it: each call returns a list of events."""

from collections.abc import Callable

from llmevents.engine.engine import Engine
from llmevents.values.errors import Failure
from llmevents.values.events import Event
from llmevents.values.outcome import ErrorInfo
from llmevents.values.policy import Policy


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
        self._engine = Engine(format, policy, stream_id)
        self._ready: list[Event] = []  # They have been taken from the engine, and not returned.
        self._returned = 0
        self._interrupted = False

    def feed(self, data: bytes) -> list[Event]:
        """Read more of the body. It may be split anywhere."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(f"feed() takes bytes, not {type(data).__name__}")
        return self._step(lambda: self._engine.receive(bytes(data)))

    def close(self) -> list[Event]:
        """The body ended cleanly."""
        return self._step(self._engine.receive_end)

    def fail(self, error: ErrorInfo) -> list[Event]:
        """The transport failed, for this reason."""
        if not isinstance(error, ErrorInfo):
            raise TypeError(
                'fail() takes an ErrorInfo, such as ErrorInfo("connection", str(error))'
            )
        return self._step(lambda: self._engine.receive_end(Failure(error, "read_error")))

    def cancel(self) -> list[Event]:
        """The application stops the stream."""
        return self._step(self._engine.cancel)

    def _step(self, action: Callable[[], None]) -> list[Event]:
        """Call `action`, unless the stream has ended, and return the events that follow."""
        if self._interrupted:  # After Ctrl-C, say, input may be lost, so the reply cannot be whole.
            self._engine.cancel()
        self._interrupted = True
        try:
            self._take_events()
            if not self._engine.end:
                action()
                self._take_events()
        except Exception as error:
            self._engine.fail(error)
            self._take_events()
        events, returned = self._ready, self._returned + len(self._ready)
        self._ready, self._returned, self._interrupted = [], returned, False
        return events

    def _take_events(self) -> None:
        last = self._engine.last
        if last and last.seq == self._returned + len(self._ready):  # An exception has dropped it.
            self._ready.append(last)
        while event := self._engine.next_event():
            self._ready.append(event)
