"""One reply on its way from a source to a bus."""

import contextlib
import functools
import threading
import warnings
import weakref
from collections import deque
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Callable,
    Collection,
    Generator,
    Iterator,
    Mapping,
)
from time import monotonic
from typing import TYPE_CHECKING, Any, Self, TypeVar

from llmevents.bus.bus import Bus, is_same
from llmevents.bus.queues import Handler, running_handlers, wait_for_other_threads
from llmevents.bus.subscriber import Registrar, find_handlers
from llmevents.bus.subscription import Subscription
from llmevents.delivery import Delivery, ThreadDelivery, WorkerThread, running_loop
from llmevents.errors import Failure
from llmevents.events import Event
from llmevents.jsonvalue import plain_copy
from llmevents.message import Message
from llmevents.parser.engine import Reader
from llmevents.parser.parser import new_stream_id
from llmevents.policy import Policy
from llmevents.process import ExitStep, at_exit, check_for_fork, on_fork
from llmevents.stream.blocking import drive
from llmevents.stream.foreign import as_source
from llmevents.stream.pump import Pump
from llmevents.threads import CleanUp, Latch, start_thread

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_R = TypeVar("_R")
_EXIT_GRACE = 1.0
_POLL = 0.01
_running: "weakref.WeakValueDictionary[int, Stream]" = weakref.WeakValueDictionary()
_threads_in_stop: set[int] = set()  # Those that are waiting in `stop_streams`.
_stopped_at_exit: set[threading.Thread | None] = set()


class Stream(Registrar):
    """Reads one response and publishes its events. It does nothing until driven, and runs once.

    Drive it with `run()`, `start()`, `for`, `async for` or `await`. The source is closed at
    the end.

    Args:
        source: Bytes, a `Path`, a binary file, a `requests.Response`, or a sync or async iterable
            of bytes or of the chunks that an official SDK has decoded.
        format: The wire format, or `None` to tell it from the first frames.
        bus: Where to publish.
        policy: How strictly to read.
        stream_id: The id on every event. By default, a new random one.
        metadata: Your own JSON tags, repeated on `message_start` and `message_end`.
        provider: Reported on `message_start`, and marks whose signatures the reply holds.
        model: Reported on `message_start`.
        raw_frames: Publish a `raw_frame` event for each frame too.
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
    ) -> None:
        self._id = new_stream_id(stream_id)
        reader = Reader(format, policy, self._id)
        reader.provider, reader.model, reader.raw_frames = provider, model, raw_frames
        reader.metadata = plain_copy("metadata", metadata)
        opened = as_source(source)
        reader.masker, reader.ask_retry = opened.masker, opened.retry_delay
        reader.request = opened.request
        self._pump = Pump(opened, reader, bus or Bus())
        self._claim = threading.Lock()
        self._ended = Latch()
        self._on_end: list[Callable[[], None]] = []
        self._driver: threading.Thread | None = None
        self._clean_up = CleanUp()
        self._users_iterator: Callable[[], Any] = lambda: None  # A weak reference.
        self._event_loop: AbstractEventLoop | None = None

    def __del__(self) -> None:
        if not hasattr(self, "_event_loop"):  # `__init__` has raised.
            return
        if self._event_loop and self._event_loop.is_closed() and not self._ended.is_set:
            # The loop was closed before it had closed our generator, so nothing else will.
            self._clean_up.run(self._end_if_idle)
        elif not self._claim.locked():
            forgotten = self._pump.source.request and not self._pump.stop.requested
            if forgotten:
                advice = "a Stream was never driven, so nothing was sent: call run() or start()"
                warnings.warn(advice, RuntimeWarning, stacklevel=2)

    def __repr__(self) -> str:
        return f"<Stream {self._id}>"

    @property
    def id(self) -> str:
        """The `stream_id` of its events."""
        return self._id

    @property
    def message(self) -> Message:
        """What has been published so far. Its `stop_reason` is `None` until the end."""
        return self._pump.message()

    def subscribe(
        self, subscriber: object, *, via: Delivery | None = None, critical: bool = False
    ) -> Subscription:
        """As `Bus.subscribe`, for this stream alone. The subscriber is let go at its end."""
        return self._add(subscriber, find_handlers(subscriber), via, critical)

    def off(self, subscriber: object) -> None:
        """Undo every `on_<type>` and `subscribe` of this function or object on this stream."""
        for subscription in self._pump.subscriptions:
            if is_same(subscription._subscriber, subscriber):
                subscription.close()

    def run(self) -> Message:
        """Drive the stream in this thread. A cancelled one returns its partial message.

        Raises:
            StreamError: It failed. `message_end` has been published.
        """
        self._begin(sync=True)
        self._run()
        return self._pump.result()

    def start(self) -> Self:
        """Drive the stream in a background thread. If the program exits first, it is cancelled."""
        self._begin(sync=True)
        self._spawn()
        return self

    def result(self, timeout: float | None = None) -> Message:
        """Wait for the end, then return or raise as `run` does. Starts the stream if need be.

        Raises:
            TimeoutError: It is still running. It has not been cancelled.
        """
        if not self._pump.source.is_async and self._take():
            self._spawn()
        if self._driver is threading.current_thread() and not self._ended.is_set:
            raise RuntimeError("result() would wait for ever on the thread that drives the stream")
        if not self._ended.wait(timeout):
            raise TimeoutError(f"the stream is still running after {timeout} s")
        return self._pump.result()

    def cancel(self) -> None:
        """Stop the stream. Safe from any thread or handler, at any time; it never blocks."""
        self._pump.request_stop()

    def __iter__(self) -> Iterator[Event]:
        self._begin(sync=True)
        events = self._iterate()
        next(events)
        self._users_iterator = weakref.ref(events)
        return events  # type: ignore[return-value]

    def __aiter__(self) -> AsyncIterator[Event]:
        events = self._aiterate()
        self._users_iterator = weakref.ref(events)
        return events

    def __await__(self) -> Generator[Any, None, Message]:
        return self._arun().__await__()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        """Cancel the stream if it is unfinished, and wait for its `message_end`."""
        self.cancel()
        if not self._pump.source.is_async and self._take():
            self._run()
        elif self._driver is threading.current_thread():
            events = self._users_iterator()
            if isinstance(events, Generator) and not getattr(events, "gi_running", False):
                events.close()
        elif self._claim.locked():
            self._end_if_driverless()
            self._ended.wait()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        self.cancel()
        events = self._users_iterator()
        if isinstance(events, Generator):
            self.__exit__()
        elif events and not events.ag_running:
            await events.aclose()
        if not self._claim.locked():
            await self._adrive()
        self._end_if_driverless()
        await self._await_end(hurried=kind is not None and not issubclass(kind, Exception))

    def _on(self, name: str, handler: Callable[[Any], _R]) -> Callable[[Any], _R]:
        self._add(handler, [(name, handler)], None, False)
        return handler

    def _add(
        self,
        owner: object,
        handlers: list[tuple[str, Handler]],
        via: Delivery | None,
        critical: bool,
    ) -> Subscription:
        pump = self._pump
        added = Subscription(owner, handlers, via, critical, pump.bus._report_late, pump.remove)
        pump.add(added)
        return added

    def _begin(self, *, sync: bool) -> None:
        if sync and self._pump.source.is_async:
            raise TypeError("this stream's source is async: use `await stream` or `async for`")
        if not self._take():
            raise RuntimeError("a Stream runs once. Its result() is still there to be read")

    def _take(self) -> bool:
        """Claim the stream's one run. False if it has been claimed."""
        check_for_fork()
        if _stopped_at_exit and threading.current_thread() in _stopped_at_exit:
            self.cancel()
            raise SystemExit  # A daemon thread's next call would be sent, and never end.
        if taken := self._claim.acquire(blocking=False):
            _running[id(self)] = self
        return taken

    def _run(self) -> None:
        self._pump.events_wanted = False
        deque(self._iterate(raising=False), maxlen=0)

    def _spawn(self) -> None:
        def run() -> None:
            with contextlib.suppress(BaseException):  # The pump keeps it for `result`.
                self._run()

        try:
            self._driver = start_thread("llmevents", run)
        except Failure as failure:
            self._abort(failure)
        except BaseException:
            self.cancel()  # The thread may be running, and must end before `_abort` can go on.
            self._abort(None)
            raise

    def _iterate(self, *, raising: bool = True) -> Generator[Event | None, None, None]:
        """However this generator is left, the grammar is closed and so is the source."""
        pump, steps, clean_up = self._pump, drive(self._pump), CleanUp()
        try:
            self._driver = threading.current_thread()
            yield None  # `__iter__` takes this, so even an unused iterator closes the stream.
            while event := pump.advance(steps):
                yield event
            self._close()
        except GeneratorExit:  # The loop was left early.
            _running[id(self)] = self  # The cycle collector has cleared weak references to it.
            clean_up.run(lambda: self._abort(None, steps))
            pump.raise_interrupt()
            raise
        except BaseException as error:
            self._abort(error, steps)
            pump.raise_interrupt()
        yield from pump.unyielded
        if raising:
            pump.result()

    async def _aiterate(self, *, raising: bool = True) -> AsyncGenerator[Event, None]:
        from llmevents.stream.on_loop import AsyncDriver, handlers_done

        self._begin(sync=False)
        try:
            self._driver, self._event_loop = threading.current_thread(), running_loop()
            async with contextlib.aclosing(AsyncDriver(self._pump).events()) as events:
                async for event in events:
                    yield event
            self._mark_ended()
        except BaseException as error:
            self._pump.abort(error)
            self._mark_ended()
            if not isinstance(error, GeneratorExit):  # If it is, `async with` does the waiting.
                await handlers_done(self._pump, hurried=True)
            raise
        await handlers_done(self._pump, hurried=False)
        if raising:
            self._pump.result()

    def _abort(
        self, error: BaseException | None, steps: Generator[Event, None, None] | None = None
    ) -> None:
        self._pump.abort(error)
        if steps:
            steps.close()
        self._close()

    def _close(self) -> None:
        with contextlib.suppress(Exception):
            self._pump.source.close()
        self._mark_ended()

    def _end_if_idle(self) -> None:
        """Publish the ending for a driver that is away. It closes the source when it is back."""
        if not self._ended.is_set and self._pump.abort_if_idle():
            self._mark_ended()

    def _end_if_driverless(self) -> None:
        """An exception may have come after the stream was claimed, but before its driver began."""
        if self._driver is None:
            self._end_if_idle()

    def _mark_ended(self) -> None:
        self._pump.release()
        _running.pop(id(self), None)
        self._ended.set()
        for wake in self._on_end:
            wake()

    async def _adrive(self) -> None:
        self._pump.events_wanted = False
        async for _ in self._aiterate(raising=False):
            pass

    async def _arun(self) -> Message:
        if not self._claim.locked():
            await self._adrive()
        try:
            await self._await_end()  # It may have been started elsewhere.
        except BaseException:
            self.cancel()
            raise
        return self._pump.result()

    async def _await_end(self, *, hurried: bool = False) -> None:
        import asyncio

        from llmevents.stream.on_loop import handlers_done, threadsafe

        ended, loop = asyncio.Event(), running_loop()
        assert loop is not None
        self._on_end.append(threadsafe(loop, ended.set))
        if not self._ended.is_set:
            await ended.wait()
        await handlers_done(self._pump, hurried=hurried)


@functools.singledispatch
def is_stopping(events: object) -> bool:
    """Whether a source of events is known to be ending, so that nothing should hold it back."""
    return False


@is_stopping.register
def _(stream: Stream) -> bool:
    return stream._pump.is_stopping


def fail_unstarted(stream: Stream, failure: Failure) -> None:
    """End a stream for whose driver no thread could be started."""
    if stream._take():
        stream._abort(failure)


def stop_streams(streams: Collection[Stream], timeout: float, bus: Bus | None = None) -> int:
    """Cancel streams, and wait until their subscribers have the endings. Returns how many have not.

    With `bus`, it also waits for what that bus's worker threads still have of earlier streams.
    """
    deadline = monotonic() + timeout
    running = [stream for stream in streams if stream._claim.locked() and not stream._ended.is_set]
    subscriptions = {s for stream in running for s in stream._pump.all_subscriptions()}
    for stream in streams:
        stream.cancel()
    me = threading.get_ident()
    in_inline_handler = any(stream._pump.advancing_on == me for stream in _running_streams())
    _threads_in_stop.add(me)
    try:
        late = _wait_for_ends(running, timeout, may_publish=not in_inline_handler)
    finally:
        _threads_in_stop.discard(me)
    if not (in_inline_handler or running_handlers()):
        queues = {mailbox for s in subscriptions for mailbox in s._mailboxes()}
        if bus:
            earlier = [mailbox for s in bus._subscriptions for mailbox in s._mailboxes()]
            queues |= {m for m in earlier if isinstance(m.delivery, ThreadDelivery)}
        wait_for_other_threads(queues, deadline)
    return late


def _wait_for_ends(streams: list[Stream], timeout: float, *, may_publish: bool) -> int:
    """Some drivers cannot reach their stream's end while we wait, so we publish it for them.

    One on this thread is in a loop's body, or in a task of the event loop that we block: that is
    done at once. One on another thread may be stuck in a loop's body: that is done at half time.
    A stream whose own thread is in here too is not waited for, or two could wait for each other.
    """
    began, me = monotonic(), threading.current_thread()
    while True:
        waited = monotonic() - began
        for stream in streams:
            if may_publish and (stream._driver is me or waited >= timeout / 2):
                stream._end_if_idle()
        streams = [stream for stream in streams if not stream._ended.is_set]
        awaited = [
            stream
            for stream in streams
            if (may_publish and stream._driver is me) or _thread_of(stream) not in _threads_in_stop
        ]
        if not awaited or waited >= timeout:
            return len(awaited)
        awaited[-1]._ended.wait(min(_POLL, timeout - waited))


def _thread_of(stream: Stream) -> int | None:
    """An iterator may be advanced on another thread than the one that made it."""
    return stream._pump.advancing_on or (stream._driver.ident if stream._driver else None)


def _stop_streams_at_exit() -> None:
    """A handler's own call on a worker thread is left to finish, as the rest of its queue is."""
    streams = [s for s in _running_streams() if not isinstance(s._driver, WorkerThread)]
    _stopped_at_exit.update({s._driver for s in streams} - {threading.main_thread()})
    stop_streams(streams, _EXIT_GRACE)


def _running_streams() -> list[Stream]:
    return [stream for held in _running.valuerefs() if (stream := held())]


def _leave_streams_to_the_parent(_: object) -> None:
    _threads_in_stop.clear()
    for stream in _running_streams():
        stream._pump.disown()
        stream._on_end = []
        stream._mark_ended()


on_fork(Stream, _leave_streams_to_the_parent)
at_exit(ExitStep.END_STREAMS, _stop_streams_at_exit)
