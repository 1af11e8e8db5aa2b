"""Drives one reply from its source, through an engine, onto a channel.

`Stream` is what users hold, and `Driver` does the work. The driver repeats two steps: it publishes
the events that the engine has, and when there are none it reads a chunk from the source. `_events`
is that loop on a thread, and `_aevents` is the same loop in a task. A driver's states are:

    new         Nothing has been sent. The first caller of `claim` gets to drive it.
    running     The thread or task that claimed it reads, publishes, and runs the inline handlers.
    published   `message_end` is out. The source may still be drained and closed.
    ended       `ended` is set, and the result can be read.

`cancel` may come from any thread. It sets two latches, which are flags that run callbacks when they
are set. `cancelled` is looked at before each event. The source's `interrupted` wakes a read that is
blocked: for an HTTP body its callback is `ResponseSource.interrupt`, which shuts the socket down,
there and then. The driver's own thread has the engine make the closing events, and publishes them.

An exception can come between any two instructions, since signal handlers raise them. Nothing here
tries to prevent that. Whatever leaves the loop leads to `_publish_ending`, which sends the
interrupted event to those who have not had it, and then publishes the closing events.

`_lock` is held while events are being published, and not while the driver reads, waits for a queue,
or is suspended in the body of a user's loop. At those times `Client.close` or the exit of the
process may take the lock and publish the ending themselves, with `end_if_idle`.
"""

import contextlib
import threading
import warnings
import weakref
from collections import deque
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
)
from time import monotonic
from typing import Any, Protocol, Self, TypeVar

from llmevents.bus.bus import Bus, open_channel
from llmevents.bus.channel import Channel
from llmevents.bus.pipeline import Step
from llmevents.bus.queues import Backlog, EventQueue
from llmevents.bus.subscriber import Registrar, find_handlers
from llmevents.bus.subscription import Subscription, unsubscribe
from llmevents.bus.where import Where
from llmevents.delivery import Delivery, running_loop
from llmevents.errors import ConfigTypeError, Failure, StreamError, check_type
from llmevents.events import Event, MessageEnd, Retry
from llmevents.message import Message
from llmevents.outcome import ErrorKind
from llmevents.parser.engine import Engine
from llmevents.policy import Policy
from llmevents.process import check_for_fork
from llmevents.request import Request
from llmevents.stream.foreign import as_source
from llmevents.stream.parents import (
    GivenParent,
    Parent,
    choosing_parent,
    inherited_metadata,
    parent_for,
)
from llmevents.stream.source import Source, SyncSource
from llmevents.stream.text import TextDeltas
from llmevents.threads import CleanUp, Latch, start_thread

_R = TypeVar("_R")
# Closing is tried again if a second Ctrl-C or a lack of memory interrupts it.
_CLOSING_ATTEMPTS = 3
# A cancelled stream that has not ended after this many seconds is in a read that cannot be woken,
# or in the body of a user's loop.
_CANCEL_TIMEOUT = 0.25

# `shutdown.py` ends the drivers that are running, and notes the threads that it did that to.
running: "weakref.WeakValueDictionary[int, Driver]" = weakref.WeakValueDictionary()
threads_cancelled_at_exit: set[threading.Thread | None] = set()


def running_drivers() -> list["Driver"]:
    """Copy `running`. Iterating over it directly fails if another thread starts a stream."""
    return [driver for held in running.valuerefs() if (driver := held())]


def running_streams(stream_id: str) -> list["Driver"]:
    """Return the drivers that are parsing the stream with this id. Followers are left out."""
    return [d for d in running_drivers() if d.channel.stream_id == stream_id and d.is_original]


class Driven:
    """The base of `Stream` and `RedisFollower`, which are public faces of a `Driver`."""

    _driver: "Driver"


def driver_of(stream: Driven) -> "Driver":
    """Return a stream's driver. It is a function, not a method, as drivers are not public."""
    return stream._driver  # noqa: SLF001


class Stream(Driven, Registrar):
    """Reads one response and publishes its events. It does nothing until driven, and runs once.

    Drive it with `run()`, `start()`, `for`, `async for` or `await`. The source is closed at
    the end.

    Args:
        source: Bytes, a `Path`, a binary file, a `requests.Response`, or a sync or async iterable
            of bytes or of the chunks that an official SDK has decoded. Also an SDK's whole reply,
            as its object or a dict, or the context manager that its `stream()` returns.
        format: The wire format, or `None` to tell it from the first frames.
        bus: Where to publish. By default, the parent's bus.
        policy: How strictly to read.
        stream_id: The id on every event. By default, a new random one.
        metadata: Your own JSON tags, repeated on `message_start` and `message_end`.
        provider: Reported on `message_start`, and marks whose signatures the reply holds.
        model: Reported on `message_start`.
        raw_frames: Publish a `raw_frame` event for each frame too.
        parent: A run, a tool run or `None`, in place of the block that the stream is made in.
        request: What you sent, reported on `message_start`. `from_wire` makes one from its JSON.
    """

    def __init__(
        self,
        source: object,
        format: str | None = None,
        *,
        bus: Bus | None = None,
        policy: Policy = Policy.DEFAULT,
        stream_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        provider: str | None = None,
        model: str | None = None,
        raw_frames: bool = False,
        parent: GivenParent = ...,
        request: Request | None = None,
    ) -> None:
        check_type("bus", bus, Bus | None, "a Bus, such as client.bus")
        if not isinstance(request, Request | None):
            raise ConfigTypeError("request= is a Request. For a body, pass from_wire(body, format)")
        opened = as_source(source)
        if request:
            opened.call_info.request = opened.call_info.masker.request(request)
            model = model or request.model or None
        with choosing_parent(parent_for(parent)) as above:
            self._engine = Engine(
                format,
                policy,
                stream_id,
                call=opened.call_info,
                provider=provider,
                model=model,
                metadata=inherited_metadata(above, metadata) if above else metadata,
                raw_frames=raw_frames,
                parent_id=above.channel.stream_id if above else None,
                parent_tool=above.tool if above else None,
            )
            bus = bus or (above.bus if above else Bus())
            self._channel = open_channel(bus, self.id, opened.call_info.masker)
            self._driver = Driver(opened, self._engine, self._channel)
            if above:
                self._channel.set_parent(above.channel)
                self._driver.parent = above
                above.adopt(self._driver)
        if above:
            above.note_bus(bus)

    def __repr__(self) -> str:
        # A notebook keeps a cell's value, so there `Driver.__del__` does not get to warn.
        hint = ", not started: call run() or start()" if self._driver.is_unstarted else ""
        return f"<Stream {self.id}{hint}>"

    @property
    def id(self) -> str:
        """The `stream_id` of its events."""
        return self._engine.stream_id

    @property
    def message(self) -> Message:
        """What has been published so far. Its `stop_reason` is `None` until the end."""
        end = self._channel.end
        return self._engine.with_keys(end.message) if end else self._engine.message()

    def subscribe(
        self,
        subscriber: object,
        *,
        via: Delivery | None = None,
        critical: bool | None = None,
        where: Where = None,
        through: Iterable[Step] = (),
    ) -> Subscription:
        """As `Bus.subscribe`, for this stream alone. The subscriber is let go at its end."""
        handlers = find_handlers(subscriber)
        return self._channel.subscribe(subscriber, handlers, via, critical, where, through)

    def off(self, subscriber: object) -> None:
        """Undo every `on_<type>` and `subscribe` of this function or object on this stream."""
        unsubscribe(self._channel.registrations, subscriber)

    def run(self) -> Message:
        """Drive the stream in this thread. A cancelled one returns its partial message.

        Raises:
            StreamError: It failed. `message_end` has been published.
        """
        return self._driver.run()

    def start(self) -> Self:
        """Drive the stream in a background thread. If the program exits first, it is cancelled."""
        self._driver.start(self)
        return self

    def result(self, timeout: float | None = None) -> Message:
        """Wait for the end, then return or raise as `run` does. Starts the stream if need be.

        Raises:
            TimeoutError: It is still running. It has not been cancelled.
        """
        return self._driver.wait(timeout, self)

    def cancel(self) -> None:
        """Stop the stream. Safe from any thread or handler, at any time; it never blocks."""
        self._driver.cancel()

    def text_deltas(self) -> TextDeltas:
        """The text alone, as an iterable and async iterable. Closing that cancels the stream."""
        return TextDeltas(self._driver, self)

    def __iter__(self) -> Iterator[Event]:
        return self._driver.iterate(self)

    def __aiter__(self) -> AsyncIterator[Event]:
        return self._driver.aiterate(self)

    def __await__(self) -> Generator[Any, None, Message]:
        return self._driver.arun(self).__await__()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        """Cancel the stream if it is unfinished, and wait for its `message_end`."""
        self._driver.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        await self._driver.aclose(briefly=kind is not None and not issubclass(kind, Exception))

    def _on(self, name: str, handler: Callable[[Any], _R]) -> Callable[[Any], _R]:
        """Every `on_<type>` method of `Registrar` comes here."""
        self._channel.subscribe(handler, [(name, handler)])
        return handler


class EventMaker(Protocol):
    """The part of `Engine` that a driver uses. See there for what each member does.

    The relay's `EntryReader` is the other implementation. A driver looks at `end` only when
    `next_event` has returned `None`, and takes it to mean that no more input is wanted.
    """

    last: Event | None

    @property
    def end(self) -> MessageEnd | None: ...
    def receive(self, data: Any, /) -> None: ...
    def receive_end(self, failure: Failure | None = None) -> None: ...
    def next_event(self) -> Event | None: ...
    def cancel(self, error: Exception | None = None) -> None: ...
    def fail(self, error: Exception) -> None: ...


class Driver:
    """Runs one stream, once.

    The methods that take an `owner` only hold it, for as long as the stream runs. A user who keeps
    a weak reference to a `Stream`, so as to cancel it, must find it there.

    Args:
        used_up: What to tell a user who drives it a second time.
        raises_fatal: Raise a critical subscriber's own exception, and not a `StreamError`.

    Attributes:
        is_original: It parses a reply, and does not repeat the events of another driver.
        parent: The block that holds it until it ends.
        thread: The thread that drives it, once it has begun.
        publishing_thread: The id of the thread that holds `_lock`, and may be in a handler.
    """

    def __init__(
        self,
        source: Source,
        engine: EventMaker,
        channel: Channel,
        *,
        used_up: str = "a Stream runs once. Its result() is still there to be read",
        raises_fatal: bool = False,
    ) -> None:
        self.source, self.channel = source, channel
        self.cancelled, self.ended = Latch(), Latch()
        self.is_original = isinstance(engine, Engine)
        self.parent: Parent | None = None
        self.thread: threading.Thread | None = None
        self.publishing_thread: int | None = None
        self._engine = engine
        self._used_up = used_up
        self._raises_fatal = raises_fatal or channel.raises_errors
        self._claimed = threading.Lock()
        self._counted = threading.Lock()  # Two threads may both mark the stream as ended.
        self._lock = threading.RLock()
        self._end_published = False
        self._began_before_fork = False
        self._chunks: Iterator[object] | None = None
        self._retry: Retry | None = None  # The source has been opened again for this event.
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
        self._iterator: Callable[[], Any] = lambda: None  # It weakly holds the user's iterator.
        self._loop: Any = None
        self._clean_up = CleanUp()

    def __del__(self) -> None:
        if self._loop and self._loop.is_closed() and not self.ended.is_set:
            # The loop was closed before it had closed our generator, so nothing else will.
            self._clean_up.run(self.end_if_idle)
        elif self.source.sends_request and self.is_unstarted:
            advice = "a Stream was never driven, so nothing was sent: call run() or start()"
            warnings.warn(advice, RuntimeWarning, stacklevel=2)

    @property
    def is_unstarted(self) -> bool:
        return not (self._claimed.locked() or self.cancelled.is_set)

    # Publishing and cancelling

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
            self.publishing_thread = threading.get_ident()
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
            self.publishing_thread = None
        return event

    def _publish_ending(self, error: BaseException | None) -> None:
        """Publish the rest of the stream's ending, whatever `error` has interrupted.

        An `Exception` makes the stream fail. Anything else cancels it.
        """
        with self._lock:
            for _ in range(_CLOSING_ATTEMPTS):
                try:
                    self.publishing_thread = threading.get_ident()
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
            self.publishing_thread = None

    def can_end_itself(self, waited: float, awaiting: bool) -> bool:
        """See `Child`. A driver on the caller's own thread is not waited for, even in a task."""
        return self.thread not in (None, threading.current_thread()) and waited < _CANCEL_TIMEOUT

    def end_if_idle(self) -> None:
        """Publish the ending on this thread, unless the driver is publishing at this moment.

        A driver that has begun may be reading its source, so it closes that itself once it goes on.
        """
        if not self.ended.is_set and self._lock.acquire(blocking=False):
            try:
                if self.publishing_thread is None:
                    self._publish_ending(None)
                    if self._claimed.locked():
                        self._mark_ended()
                    else:  # Whoever claims it now finds it ended, and reads nothing.
                        self._close_source()
            finally:
                self._lock.release()

    # The loop on a thread

    def _events(self, one_by_one: bool, owner: object = None) -> Generator[Any, None, None]:
        """However this generator is left, the stream gets its ending and the source is closed."""
        clean_up = CleanUp()
        try:
            self.thread = threading.current_thread()
            yield None  # `iterate` takes this, so that even an unused iterator ends the stream.
            self._begin()
            while not self._end_published:
                if event := self._publish(one_by_one):  # The inline handlers run in here.
                    if self._fatal:
                        self.raise_interrupt()
                    yield event
                    while self._full:
                        queue = self._full.pop()
                        queue.wait(queue.room_position(), self.time_left(), self.cancelled)
                elif not (self._end_published or self.cancelled.is_set):
                    self._read()
            self._drain()
            self._close_source()
        except GeneratorExit:  # The user's loop was left early.
            running[id(self)] = self  # The cycle collector may have cleared weak references to it.
            clean_up.run(lambda: self.end_and_close(None))
            self.raise_interrupt()
            raise
        except BaseException as error:
            self.end_and_close(error)
        self.raise_interrupt()
        yield from self._unyielded
        if one_by_one:
            self.result()

    def _read(self) -> None:
        """Block until the source has a chunk, and give that to the engine.

        The source of a client's call is a `CallSource`, in `client/transport.py`. Its `open` sends
        the request, and returns `ResponseSource.open()`.
        """
        try:
            if self._begins_retry() or self._chunks is None:
                assert isinstance(self.source, SyncSource)
                self._close_chunks()
                self._chunks = self.source.open()
            chunk = next(self._chunks)
        except StopIteration:
            self._engine.receive_end()
        except Exception as error:
            self._receive_error(error)
        else:
            self._engine.receive(chunk)

    def _drain(self) -> None:
        if self._chunks and (seconds := self._drain_time()):
            deadline = monotonic() + seconds
            with contextlib.suppress(Exception):
                while monotonic() < deadline:
                    next(self._chunks)

    def _close_chunks(self) -> None:
        with contextlib.suppress(Exception):
            getattr(self._chunks, "close", lambda: None)()
        self._chunks = None

    def _close_source(self) -> None:
        self._close_chunks()
        with contextlib.suppress(Exception):
            self.source.close()
        self._mark_ended()

    def end_and_close(self, error: BaseException | None) -> None:
        """End a stream whose loop has been left, or could not be started."""
        self._publish_ending(error)
        self._close_source()

    def run(self) -> Message:
        self._claim_or_raise(sync=True)
        deque(self._events(one_by_one=False), maxlen=0)
        return self.result()

    def iterate(self, owner: object) -> Generator[Event, None, None]:
        self._claim_or_raise(sync=True)
        events = self._events(one_by_one=True, owner=owner)
        next(events)
        self._iterator = weakref.ref(events)
        return events

    def start(self, owner: object) -> None:
        self._claim_or_raise(sync=True)
        self._start_thread(owner)

    def _start_thread(self, owner: object) -> None:
        def run() -> None:
            with contextlib.suppress(BaseException):  # `result` raises it again.
                deque(self._events(one_by_one=False, owner=owner), maxlen=0)

        try:
            self.thread = start_thread("llmevents", run)
        except Failure as failure:
            self.end_and_close(failure)
        except BaseException:
            self.cancel()  # The thread may be running, and must let go of the lock.
            self.end_and_close(None)
            raise

    def wait(self, timeout: float | None, owner: object) -> Message:
        if isinstance(self.source, SyncSource) and self.claim():
            self._start_thread(owner)
        if self.thread is threading.current_thread() and not self.ended.is_set:
            raise RuntimeError("result() would wait for ever on the thread that drives the stream")
        if not self.ended.wait(timeout):
            raise TimeoutError(f"the stream is still running after {timeout} s")
        return self.result()

    def close(self) -> None:
        """Cancel the stream, and see to it that it ends, in whichever way it is being driven."""
        self.cancel()
        if isinstance(self.source, SyncSource) and self.claim():
            deque(self._events(one_by_one=False), maxlen=0)
        elif self.thread is threading.current_thread():
            events = self._iterator()
            if isinstance(events, Generator) and not getattr(events, "gi_running", False):
                events.close()
        elif self._claimed.locked():
            if self.thread is None:  # An exception came after the claim, but before the loop began.
                self.end_if_idle()
            self.ended.wait()
        else:
            self.end_if_idle()

    # The loop in a task. `on_loop` is imported late, since it imports asyncio, which is slow.

    async def _aevents(self, one_by_one: bool, owner: object = None) -> AsyncGenerator[Event, None]:
        from llmevents.stream.on_loop import AsyncReader

        reader = AsyncReader(self.source, self.cancelled)
        self._claim_or_raise(sync=False)
        try:
            try:
                self.thread, self._loop = threading.current_thread(), running_loop()
                self._begin()
                while not self._end_published:
                    if event := self._publish(one_by_one):
                        if self._fatal:
                            self.raise_interrupt()
                        yield event
                        while self._full:
                            await reader.wait_for_room(self._full.pop(), self.time_left())
                    elif not (self._end_published or self.cancelled.is_set):
                        try:
                            chunk = await reader.read(self._begins_retry())
                        except StopAsyncIteration:
                            self._engine.receive_end()
                        except Exception as error:
                            self._receive_error(error)
                        else:
                            self._engine.receive(chunk)
                await reader.drain(self._drain_time)
            except BaseException as error:  # The task was cancelled, or its loop was left early.
                self._publish_ending(error)
                if not isinstance(error, Exception):
                    raise
            finally:
                await reader.close()
            for event in self._unyielded:
                yield event
            self._mark_ended()
        except BaseException as error:
            self._publish_ending(error)
            self._mark_ended()
            if not isinstance(error, GeneratorExit):  # If it is, `async with` does the waiting.
                await self._wait_for_handlers(briefly=True)
            raise
        await self._wait_for_handlers(briefly=False)
        self.raise_interrupt()
        if one_by_one:
            self.result()

    def aiterate(self, owner: object) -> AsyncGenerator[Event, None]:
        events = self._aevents(one_by_one=True, owner=owner)
        self._iterator = weakref.ref(events)
        return events

    async def arun(self, owner: object) -> Message:
        await self._arun_unless_claimed()
        try:
            await self._await_end(briefly=False)
        except BaseException:
            self.cancel()
            raise
        return self.result()

    async def aclose(self, *, briefly: bool) -> None:
        """As `close`. With `briefly`, async handlers get only a moment to catch up."""
        self.cancel()
        events = self._iterator()
        if isinstance(events, Generator):
            self.close()
        elif events and not events.ag_running:
            await events.aclose()
        await self._arun_unless_claimed()
        if self.thread is None:
            self.end_if_idle()
        await self._await_end(briefly=briefly)

    async def _arun_unless_claimed(self) -> None:
        if not self._claimed.locked():
            async for _ in self._aevents(one_by_one=False):
                pass

    async def _await_end(self, *, briefly: bool) -> None:
        from llmevents.stream.on_loop import wait_for_latch

        await wait_for_latch(self.ended)
        await self._wait_for_handlers(briefly=briefly)

    async def _wait_for_handlers(self, *, briefly: bool) -> None:
        from llmevents.stream.on_loop import wait_for_backlog

        if self._backlog:
            self.channel.report_late_errors_to(self.cancel)
            try:
                await wait_for_backlog(self._backlog, briefly=briefly)
            finally:
                self.channel.close()

    # What both loops share

    def claim(self) -> bool:
        """Take the right to drive the stream. False if another caller has taken it."""
        check_for_fork()
        if threads_cancelled_at_exit and threading.current_thread() in threads_cancelled_at_exit:
            self.cancel()
            raise SystemExit  # Otherwise a daemon thread's next call would be sent, and never end.
        if taken := self._claimed.acquire(blocking=False):
            running[id(self)] = self
        return taken

    def _claim_or_raise(self, *, sync: bool) -> None:
        if sync and not isinstance(self.source, SyncSource):
            raise TypeError("this stream's source is async: use `await stream` or `async for`")
        if not self.claim():
            raise RuntimeError(self._used_up)

    def _begin(self) -> None:
        self.channel.report_late_errors_to(self.cancel)
        self.source.start()

    def _begins_retry(self) -> bool:
        """True once after each `retry` event, when the source must be opened again."""
        last = self._engine.last
        if not isinstance(last, Retry) or last is self._retry:
            return False
        self._retry, self._cause = last, None
        return True

    def _receive_error(self, error: Exception) -> None:
        if not self.cancelled.is_set:
            # An exception that our own cancel or deadline has provoked is not shown as the cause.
            if not (self.source.interrupted.is_set or self.time_left() == 0):
                self._note_cause(error)
            self._engine.receive_end(self.source.explain(error))

    def _note_cause(self, error: Exception) -> None:
        cause = error.__cause__ if isinstance(error, Failure) else error
        self._cause = None if self.source.call_info.masker.leaks(cause) else cause

    def _drain_time(self) -> float:
        """After the end marker, reading a body to its end lets the connection be used again."""
        end = self.channel.end
        return self.source.begin_drain() if end and end.observation.saw_end_marker else 0.0

    def time_left(self) -> float | None:
        """The seconds until `total_timeout`, which a full queue must not hold up."""
        deadline = self.source.deadline
        return None if deadline is None else max(0.0, deadline - monotonic())

    def _mark_ended(self) -> None:
        self.channel.close()
        running.pop(id(self), None)
        parent = self.parent
        if parent and self.channel.end and self._counted.acquire(blocking=False):
            parent.count(self.channel.end.message)
        if parent:
            parent.release(self)
        self.ended.set()

    def leave_to_parent_process(self) -> None:
        """End the stream in a forked child, without touching its source or its subscribers."""
        self._began_before_fork = self.channel.end is None
        self.channel.disconnect()
        self.source, self._lock = SyncSource(), threading.RLock()
        self._full, self._backlog = [], {}
        self.cancelled, self.ended = Latch(), Latch()  # The old ones would wake the parent's loop.
        self.cancel()
        self._mark_ended()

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
        return (
            self._engine.with_keys(end.message) if isinstance(self._engine, Engine) else end.message
        )
