"""Runs a body's source on a thread or in a task of its own, with its events going to a reader.

So the body can wait for events with a timeout. The reader is an ordinary subscriber: a slow browser
slows the source as any slow subscriber does, and cannot delay a cancel. Once the reader is closed,
the source is still run to its end, so that its other subscribers get their end events.
"""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterable, Awaitable, Callable, Coroutine, Iterable, Iterator
from typing import Any

from llmevents import Bus, Event, EventReader, Run, Stream
from llmevents.helpers import ConfigTypeError, Failure
from llmevents.system.threads import start_thread

MAX_BUFFERED = 256  # With more events than this waiting, a slow browser slows the source.
_NO_GENERATOR = "loop= must not yield: the body subscribes to the run's events itself"
_tasks: set["asyncio.Task[None]"] = set()  # An event loop holds its tasks weakly.


class Pump:
    """Reads any iterable or async iterable of events that has `cancel()`.

    Attributes:
        raised: What the source raised. It is final once the reader is exhausted.
    """

    def __init__(self, source: Any) -> None:
        self.source = source
        self.reader = EventReader(max_pending=MAX_BUFFERED)
        self.raised: BaseException | None = None
        self._bus = Bus()
        # A stream or a run takes subscribers itself. Any other source's events go through a bus.
        self._publisher = source if isinstance(source, Stream | Run) else self._bus

    @property
    def is_async_only(self) -> bool:
        return not isinstance(self.source, Iterable)

    def start_thread(self) -> None:
        """Start under WSGI."""
        self._publisher.subscribe(self.reader)
        self._on_thread(self._work)

    def start_task(self) -> None:
        """Start under ASGI. The task is not the body's, so it can clean up if that is cancelled."""
        self._publisher.subscribe(self.reader)
        if isinstance(self.source, AsyncIterable):
            self._in_task(self._awork())
        else:
            self._on_thread(self._work)

    def end_unstarted(self) -> None:
        """End a source that has been cancelled, and will never be started."""

    def _work(self) -> None:
        for event in self.source:
            self._bus.publish(_require_event(event))

    async def _awork(self) -> None:
        async for event in self.source:
            await self._bus.apublish(_require_event(event))

    def _fail_unstarted(self, failure: Failure) -> None:
        raise failure

    @contextlib.contextmanager
    def _finishing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.raised = error
        finally:
            self.reader.finish()

    def _on_thread(self, work: Callable[[], object]) -> None:
        def finishing() -> None:
            # By the time that a `SystemExit` or the like gets here, it has cancelled the source.
            with contextlib.suppress(BaseException), self._finishing():
                work()

        try:
            start_thread("llmevents-web", finishing)
        except Failure as failure:
            with self._finishing():
                self._fail_unstarted(failure)

    def _in_task(self, work: Coroutine[object, object, None]) -> None:
        async def finishing() -> None:
            with self._finishing():
                await work

        task = asyncio.create_task(finishing(), name="llmevents-web")
        _tasks.add(task)
        task.add_done_callback(_tasks.discard)


class StreamPump(Pump):
    """Drives a `Stream`."""

    source: Stream

    def end_unstarted(self) -> None:
        with self.source:  # This closes the stream's source, and sends no request.
            pass

    def _work(self) -> None:
        self.source.run()

    async def _awork(self) -> None:
        async for _ in self.source:
            pass

    def _fail_unstarted(self, failure: Failure) -> None:
        self.source.start().result()  # A stream that gets no thread either ends with that error.


class RunPump(Pump):
    """Enters a `Run`, and calls the application's loop in it."""

    source: Run

    def __init__(self, run: Run, function: Callable[[Run], object] | None) -> None:
        if not callable(function):
            given = type(function).__name__
            raise ConfigTypeError(f"a Run needs loop=, a function that takes the run, not {given}")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigTypeError(_NO_GENERATOR)
        if run.has_begun:
            raise RuntimeError("the body enters the Run: pass one that has not been entered")
        super().__init__(run)
        self._function: Callable[[Run], object] = function
        self._is_async = inspect.iscoroutinefunction(function)
        self._server_loop: asyncio.AbstractEventLoop | None = None

    @property
    def is_async_only(self) -> bool:
        return False

    def start_task(self) -> None:
        self._publisher.subscribe(self.reader)
        self._server_loop = asyncio.get_running_loop()
        if self._is_async:
            self._in_task(self._awork())
        else:
            self._on_thread(self._work)

    def end_unstarted(self) -> None:
        if not self.source.has_begun:
            with self.source:
                self.source.cancel()

    def _work(self) -> None:
        if self._is_async:
            asyncio.run(self._awork())
            return
        with self.source:
            # A lambda may return a coroutine, which cannot be known until it has been called.
            if inspect.isawaitable(result := self._call()):
                if self._server_loop:
                    asyncio.run_coroutine_threadsafe(_awaited(result), self._server_loop).result()
                else:
                    asyncio.run(_awaited(result))

    async def _awork(self) -> None:
        async with self.source:
            if inspect.isawaitable(result := self._call()):
                await result

    def _fail_unstarted(self, failure: Failure) -> None:
        with self.source:
            raise failure

    def _call(self) -> object:
        result = None if self.source.cancelled else self._function(self.source)
        if inspect.isgenerator(result) or inspect.isasyncgen(result):
            raise TypeError(_NO_GENERATOR)
        return result


def _require_event(event: object) -> Event:
    if not isinstance(event, Event):
        raise TypeError(f"an SSEBody takes events, and was given {type(event).__name__}")
    return event


async def _awaited(result: Awaitable[object]) -> None:
    await result
