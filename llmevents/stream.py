"""One reply on its way from a source to a bus."""

import atexit
import contextlib
import contextvars
import threading
import warnings
import weakref
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator, Mapping
from time import monotonic
from typing import Any, Self, TypeVar

from llmevents.bus import Bus, is_same
from llmevents.delivery import Delivery, running_loop
from llmevents.dispatch.mailbox import Handler
from llmevents.dispatch.subscriber import Registrar, find_handlers
from llmevents.dispatch.subscription import Subscription
from llmevents.driving.blocking import drive
from llmevents.driving.pump import Pump
from llmevents.events import Event
from llmevents.jsonvalue import plain_copy
from llmevents.message import Message
from llmevents.parser import new_stream_id
from llmevents.policy import Policy
from llmevents.reader import Reader
from llmevents.sources.foreign import as_source

_R = TypeVar("_R")
_EXIT_GRACE = 1.0
_in_background: set["Stream"] = set()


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
        self._pump = Pump(opened, reader, bus or Bus())
        self._claim = threading.Lock()
        self._ended = threading.Event()
        self._on_end: list[Callable[[], None]] = []
        self._driver_thread: int | None = None
        self._loop_in_hand: Callable[[], Any] = lambda: None

    def __del__(self) -> None:
        if hasattr(self, "_claim") and not self._claim.locked():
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
        if not self._pump.source.is_async and self._claim.acquire(blocking=False):
            self._spawn()
        if self._driver_thread == threading.get_ident() and not self._ended.is_set():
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
        self._loop_in_hand = weakref.ref(events)
        return events  # type: ignore[return-value]

    def __aiter__(self) -> AsyncIterator[Event]:
        events = self._aiterate()
        self._loop_in_hand = weakref.ref(events)
        return events

    def __await__(self) -> Generator[Any, None, Message]:
        return self._arun().__await__()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        """Cancel the stream if it is unfinished, and wait for its `message_end`."""
        self.cancel()
        if not self._pump.source.is_async and self._claim.acquire(blocking=False):
            self._run()
        elif self._driver_thread == threading.get_ident():
            events = self._loop_in_hand()
            if isinstance(events, Generator) and not getattr(events, "gi_running", False):
                events.close()
        elif self._claim.locked():
            self._ended.wait()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        self.cancel()
        events = self._loop_in_hand()
        if isinstance(events, Generator):
            self.__exit__()
        elif events and not events.ag_running:
            await events.aclose()
        if not self._claim.locked():
            await self._adrive()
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
        if not self._claim.acquire(blocking=False):
            raise RuntimeError("a Stream runs once. Its result() is still there to be read")

    @contextlib.contextmanager
    def _driving(self) -> Iterator[None]:
        self._driver_thread = threading.get_ident()
        try:
            yield
        finally:
            self._pump.release()
            _in_background.discard(self)
            self._ended.set()
            while self._on_end:
                self._on_end.pop()()

    def _run(self) -> None:
        self._pump.events_wanted = False
        with self._driving():
            deque(drive(self._pump), maxlen=0)

    def _spawn(self) -> None:
        def run() -> None:
            with contextlib.suppress(BaseException):  # The pump keeps it for `result`.
                self._run()

        _in_background.add(self)
        context = contextvars.copy_context()
        threading.Thread(target=context.run, args=(run,), name="llmevents", daemon=True).start()

    def _iterate(self) -> Generator[Event | None, None, None]:
        with self._driving():
            try:
                yield None  # `__iter__` takes this, so even an unused iterator closes the stream.
            except GeneratorExit:
                self.cancel()
                deque(drive(self._pump), maxlen=0)
                raise
            yield from drive(self._pump)
        self._pump.result()

    async def _aiterate(self, *, raising: bool = True) -> AsyncGenerator[Event, None]:
        from llmevents.driving.on_loop import AsyncDriver, handlers_done

        self._begin(sync=False)
        try:
            with self._driving():
                async with contextlib.aclosing(AsyncDriver(self._pump).events()) as events:
                    async for event in events:
                        yield event
        except GeneratorExit:  # The loop was left. `async with` does the waiting.
            raise
        except BaseException:
            await handlers_done(self._pump, hurried=True)
            raise
        await handlers_done(self._pump, hurried=False)
        if raising:
            self._pump.result()

    async def _adrive(self) -> None:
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

        from llmevents.driving.on_loop import handlers_done, threadsafe

        ended, loop = asyncio.Event(), running_loop()
        assert loop is not None
        self._on_end.append(threadsafe(loop, ended.set))
        if not self._ended.is_set():
            await ended.wait()
        await handlers_done(self._pump, hurried=hurried)


@atexit.register
def _close_background_streams() -> None:
    """A daemon thread dies at exit, which would leave its subscribers without a `message_end`."""
    streams = list(_in_background)
    for stream in streams:
        stream.cancel()
    deadline = monotonic() + _EXIT_GRACE
    for stream in streams:
        stream._ended.wait(max(0.0, deadline - monotonic()))
