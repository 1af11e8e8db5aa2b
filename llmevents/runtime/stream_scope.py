"""The scope of one reply: it takes events from an engine, and publishes them on a channel.

`Driver` adds a loop that reads a source, and `PushedScope` lets others push the input in.

`cancel` may come from any thread. It sets two latches, which are flags that run callbacks when they
are set. `cancelled` is looked at before each event. The source's `interrupted` wakes a read that is
blocked: for an HTTP body its callback shuts the socket down, there and then. The engine then makes
the closing events, and they are published as any others are.

An exception can come between any two instructions, since signal handlers raise them. Nothing here
tries to prevent that. Every other way to end leads to `_publish_ending`, which sends the
interrupted event to those who have not had it, and then publishes the closing events.

`_lock` is held while events are being published, and not during a read, a wait for a queue, or the
body of a user's loop. At those times anyone may take it and publish the ending, with `end_if_idle`.
"""

import threading
from typing import Any, Protocol

from llmevents.bus.channel import Channel
from llmevents.bus.queues import Backlog, EventQueue
from llmevents.runtime.blocks import BlockScope
from llmevents.runtime.scope import Scope
from llmevents.runtime.source import Source, SyncSource
from llmevents.system.threads import Latch
from llmevents.values.errors import Failure, StreamError
from llmevents.values.events import Event, MessageEnd
from llmevents.values.message import Message
from llmevents.values.outcome import ErrorKind

# Closing is tried again if a second Ctrl-C or a lack of memory interrupts it.
_CLOSING_ATTEMPTS = 3
# A cancelled stream that has not ended after this many seconds is in a read that cannot be woken,
# or in the body of a user's loop.
_CANCEL_TIMEOUT = 0.25


class EventMaker(Protocol):
    """The part of `Engine` that a scope uses. See there for what each member does.

    A feed's `Repeater` and the tap's `RequestEngine` implement it too. A driver looks at `end` only
    when `next_event` has returned `None`, and takes it to mean that no more input is wanted.
    """

    last: Event | None

    @property
    def end(self) -> MessageEnd | None: ...
    def receive(self, data: Any, /) -> None: ...
    def receive_end(self, failure: Failure | None = None) -> None: ...
    def next_event(self) -> Event | None: ...
    def cancel(self, error: Exception | None = None) -> None: ...
    def fail(self, error: Exception) -> None: ...
    def with_keys(self, published: Message) -> Message: ...


class StreamScope(Scope):
    """Publishes one stream, once.

    Args:
        raises_fatal: Raise a critical subscriber's own exception, and not a `StreamError`.

    Attributes:
        parent: The block that it was made in, which adds up its usage.
    """

    def __init__(
        self, source: Source, engine: EventMaker, channel: Channel, *, raises_fatal: bool = False
    ) -> None:
        super().__init__(channel)
        self.source = source
        self.parent: BlockScope | None = None
        self._engine = engine
        self._raises_fatal = raises_fatal or channel.raises_errors
        self._counted = threading.Lock()  # Two threads may both finish the stream.
        self._lock = threading.RLock()
        self._publishing_thread: int | None = None  # This thread holds `_lock`.
        self._end_published = False
        self._began_before_fork = False
        self._full: list[EventQueue] = []  # The loop must wait for room in these.
        # `_publish_ending` has published these, and the user's loop has yet to get them.
        self._unyielded: list[Event] = []
        self._backlog: Backlog = {}  # It is what `async def` handlers have yet to handle.
        # This cancelled the stream: a handler's error, or Ctrl-C or the like.
        self._fatal: BaseException | None = None
        # This came out of our own code, as a `MemoryError` may, and made the stream fail.
        self._unexpected: Exception | None = None
        # This is `_unexpected` or the source's exception, and becomes a `StreamError`'s cause.
        self._cause: BaseException | None = None
        channel.set_producer(self)

    @property
    def publishing_thread(self) -> int | None:
        return self._publishing_thread

    def cancel(self, fatal: BaseException | None = None) -> None:
        """Ask for the stream to end, from any thread.

        `fatal` is the exception that requires it, if any. If that is a subscriber's error, the
        stream's stop reason is `error`, and not `cancelled`.
        """
        if fatal and not (self._fatal and isinstance(fatal, Exception)):  # Ctrl-C wins.
            self._fatal = fatal
        self.cancelled.set()
        if self.channel.end is None:  # After the end, the connection is worth keeping.
            self.source.interrupted.set()  # Its callback wakes a blocked read, on this thread.

    def _publish(self, one_by_one: bool) -> Event | None:
        """Publish events until the engine has no more, and then return `None`.

        With `one_by_one`, or if a queue is full, it returns early with the event just sent.
        """
        engine, channel = self._engine, self.channel
        with self._lock:
            self._publishing_thread = threading.get_ident()
            while True:
                if self.cancelled.is_set:
                    engine.cancel(self._fatal if isinstance(self._fatal, Exception) else None)
                event = engine.next_event()
                if event is None:
                    if engine.end and not self._end_published:
                        self._backlog, self._end_published = channel.async_backlog(), True
                    break
                if result := channel.send(event):
                    self._full += result.full
                    if result.fatal:
                        self.cancel(result.fatal)
                if one_by_one or self._full:
                    event = channel.ending or event  # A critical subscriber may change that.
                    break
            self._publishing_thread = None
        return event

    def _publish_ending(self, error: BaseException | None) -> None:
        """Publish the rest of the stream's ending, whatever `error` has interrupted.

        An `Exception` makes the stream fail. Anything else cancels it.
        """
        with self._lock:
            for _ in range(_CLOSING_ATTEMPTS):
                try:
                    self._publishing_thread = threading.get_ident()
                    if isinstance(error, Exception):
                        self._unexpected = self._unexpected or error
                        self._note_cause(error)
                        self.source.interrupted.set()
                    else:
                        self.cancel(None if isinstance(error, GeneratorExit) else error)
                    # `send` passes over the subscribers that have had this event.
                    last = None if self._end_published else self._engine.last
                    if last and (result := self.channel.send(last)) and result.fatal:
                        self.cancel(result.fatal)
                    if self._unexpected:
                        self._engine.fail(self._unexpected)
                    while event := self._publish(one_by_one=True):
                        self._unyielded.append(event)
                    break
                except BaseException as another:
                    error = another
            self._publishing_thread = None

    def can_end_itself(self, waited: float, awaiting: bool) -> bool:
        """One on the caller's own thread is not waited for, even in a task."""
        return self.thread not in (None, threading.current_thread()) and waited < _CANCEL_TIMEOUT

    def end_if_idle(self) -> None:
        if not self.ended.is_set and self._lock.acquire(blocking=False):
            try:
                if self._publishing_thread is None:
                    self._publish_ending(None)
                    self._finish_from_outside()
            finally:
                self._lock.release()

    def _finish_from_outside(self) -> None:
        self.finish()

    def finish(self) -> None:
        self.channel.close()
        if self.parent and self.channel.end and self._counted.acquire(blocking=False):
            is_chat = isinstance(self.channel.ending, MessageEnd)
            self.parent.count(self.channel.end.message, is_chat=is_chat)
        super().finish()

    def _note_cause(self, error: Exception) -> None:
        cause = error.__cause__ if isinstance(error, Failure) else error
        self._cause = None if self.source.call_info.masker.leaks(cause) else cause

    def leave_to_parent_process(self) -> None:
        """End the stream in a forked child, without touching its source or its subscribers."""
        self._began_before_fork = self.channel.end is None
        self.channel.disconnect()
        self.source, self._lock = SyncSource(), threading.RLock()
        self._full, self._backlog = [], {}
        self.cancelled, self.ended = Latch(), Latch()  # The old ones would wake the parent's loop.
        self.cancel()
        self.finish()

    def raise_interrupt(self) -> None:
        """Raise a `KeyboardInterrupt`, `SystemExit` or the like that was put off until now."""
        if self._fatal and not isinstance(self._fatal, Exception):
            raise self._fatal

    def result(self) -> Message:
        """Return the message of a stream that has ended, or raise what made it fail."""
        self.raise_interrupt()
        end, fatal = self.channel.end or self._engine.end, self._fatal
        if self._began_before_fork:
            raise RuntimeError("this stream began before a fork, and only the parent can finish it")
        if end is None or (self._unexpected and not end.message.error):
            raise self._unexpected or RuntimeError("the stream could not be closed")
        if fatal and self._raises_fatal:
            raise fatal
        if error := end.message.error:
            cause = fatal if error.kind is ErrorKind.SUBSCRIBER else self._cause
            raise StreamError(error, end.message) from cause
        return self._engine.with_keys(end.message)
