"""Runs the application's loop inside a `Run`, and gives the events of the run's tree.

The loop has a thread or a task of its own, and its events may come from any number of threads. They
wait in an ordinary subscriber's queue, whose handlers run only when the reader asks for more. So a
slow browser slows the run just as any slow subscriber does, and cannot delay a cancel.
"""

import asyncio
import contextlib
import inspect
import queue
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator

from llmevents.delivery import Delivery
from llmevents.errors import ConfigTypeError, Failure
from llmevents.events import Event
from llmevents.run.run import Run
from llmevents.stream.on_loop import threadsafe
from llmevents.stream.parents import has_begun
from llmevents.threads import start_thread
from llmevents.web.feeds import MAX_BUFFERED, start_task

_NO_GENERATOR = "loop= must not yield: the body subscribes to the run's events itself"


class _Reader(Delivery):
    """Keeps the queue's callbacks until `events` is called. `wake` is called for each one."""

    def __init__(self, wake: Callable[[], object]) -> None:
        super().__init__(coalesce=False, max_pending=MAX_BUFFERED)
        self._wake = wake
        self._callbacks: deque[Callable[[], None]] = deque()
        self._events: deque[Event] = deque()

    def schedule(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)
        self._wake()

    def add(self, event: Event) -> None:
        self._events.append(event)

    def events(self) -> Iterator[Event]:
        while self._events or self._callbacks:
            if self._events:
                yield self._events.popleft()
            else:
                self._callbacks.popleft()()


class RunLoop:
    """A source for `SSEBody`. What the loop raises is raised after the last event."""

    def __init__(self, run: Run, function: Callable[[Run], object] | None) -> None:
        if not callable(function):
            given = type(function).__name__
            raise ConfigTypeError(f"a Run needs loop=, a function that takes the run, not {given}")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigTypeError(_NO_GENERATOR)
        if has_begun(run):
            raise RuntimeError("the body enters the Run: pass one that has not been entered")
        self._run = run
        self._function: Callable[[Run], object] = function
        self._is_async = inspect.iscoroutinefunction(function)
        self._finished = False
        self._error: Exception | None = None

    def cancel(self) -> None:
        self._run.cancel()

    def end_unstarted(self) -> None:
        """Publish the start and the end of a run whose loop will never be called."""
        if not has_begun(self._run):
            with self._run:
                self.cancel()

    def __iter__(self) -> Generator[Event, None, None]:
        woken: queue.SimpleQueue[None] = queue.SimpleQueue()
        with self._reading(lambda: woken.put(None)) as reader:
            self._start_thread(None, lambda: woken.put(None))
            finished = False
            while not finished:
                woken.get()
                finished = self._finished
                yield from reader.events()

    async def __aiter__(self) -> AsyncGenerator[Event, None]:
        woken, server_loop = asyncio.Event(), asyncio.get_running_loop()
        wake = threadsafe(server_loop, woken.set)
        with self._reading(wake) as reader:
            if self._is_async:
                start_task(self._in_task(wake))
            else:
                self._start_thread(server_loop, wake)
            finished = False
            while not finished:
                await woken.wait()
                woken.clear()
                finished = self._finished
                for event in reader.events():
                    yield event

    @contextlib.contextmanager
    def _reading(self, wake: Callable[[], object]) -> Iterator[_Reader]:
        with contextlib.closing(_Reader(wake)) as reader:
            self._run.subscribe(reader.add, via=reader)
            yield reader
        error, self._error = self._error, None
        if error:
            raise error

    @contextlib.contextmanager
    def _finishing(self, wake: Callable[[], object]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._error = error
        finally:
            self._finished = True
            wake()

    def _start_thread(
        self, server_loop: asyncio.AbstractEventLoop | None, wake: Callable[[], object]
    ) -> None:
        def work() -> None:
            # By the time that a `SystemExit` or the like gets here, it has cancelled the run.
            with contextlib.suppress(BaseException), self._finishing(wake):
                if self._is_async:
                    asyncio.run(self._run_async())
                else:
                    self._run_plain(server_loop)

        try:
            start_thread("llmevents-run", work)
        except Failure:
            with self._finishing(wake), self._run:
                raise

    def _run_plain(self, server_loop: asyncio.AbstractEventLoop | None) -> None:
        with self._run:
            # A lambda may return a coroutine, which cannot be known until it has been called.
            if inspect.isawaitable(result := self._call()):
                if server_loop:
                    asyncio.run_coroutine_threadsafe(_awaited(result), server_loop).result()
                else:
                    asyncio.run(_awaited(result))

    async def _in_task(self, wake: Callable[[], object]) -> None:
        with self._finishing(wake):
            await self._run_async()

    async def _run_async(self) -> None:
        async with self._run:
            if inspect.isawaitable(result := self._call()):
                await result

    def _call(self) -> object:
        result = None if self._run.cancelled else self._function(self._run)
        if inspect.isgenerator(result) or inspect.isasyncgen(result):
            raise TypeError(_NO_GENERATOR)
        return result


async def _awaited(result: Awaitable[object]) -> None:
    await result
