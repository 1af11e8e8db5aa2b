"""The ways in which a driver waits when it runs in a task. None of them blocks the event loop."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from time import monotonic

from llmevents.bus.queues import POLL_INTERVAL, Backlog, EventQueue, Pending, running_handlers
from llmevents.stream.read_ahead import ThreadedRead
from llmevents.stream.source import AsyncSource, Source, SyncSource
from llmevents.threads import Latch

_TIME_SLICE = 0.005  # After this many seconds of a burst, other tasks get a turn.
_BRIEFLY = 1.0


class AsyncReader:
    """Reads any source from a task. Setting `cancelled`, from any thread, ends its waits."""

    def __init__(self, source: Source, cancelled: Latch) -> None:
        self._source = source
        self._cancelled = cancelled
        self._loop = asyncio.get_running_loop()
        self._chunks: AsyncIterator[object] | None = None
        self._waiting: asyncio.Timeout | None = None
        self._turn_ends = monotonic() + _TIME_SLICE
        self._watching = contextlib.ExitStack()
        self._watching.enter_context(cancelled.calling(threadsafe(self._loop, self._end_wait)))

    async def read(self, *, reopen: bool) -> object:
        """The next chunk, or no bytes if the stream is cancelled first."""
        if monotonic() > self._turn_ends:
            await asyncio.sleep(0)
            self._turn_ends = monotonic() + _TIME_SLICE
        if reopen and isinstance(self._chunks, ThreadedRead):
            self._chunks.close()
        if self._cancelled.is_set:
            return b""
        if reopen or self._chunks is None:
            self._chunks = None  # The next line may fail to start a thread.
            self._chunks = self._open()
        return await self._unless_cancelled(anext(self._chunks))

    async def wait_for_room(self, queue: EventQueue, timeout: float | None) -> None:
        await self._unless_cancelled(_wait_for_position(queue, queue.room_position()), timeout)

    async def drain(self, seconds: Callable[[], float]) -> None:
        if isinstance(self._chunks, ThreadedRead):
            await self._chunks.drain(seconds())

    async def close(self) -> None:
        self._watching.close()
        with contextlib.suppress(Exception):
            if isinstance(self._chunks, ThreadedRead):
                self._chunks.close(then=self._source.close)
                self._source.interrupted.set()
            elif isinstance(self._source, AsyncSource):
                await self._source.aclose()
            else:
                self._source.close()

    def _open(self) -> AsyncIterator[object]:
        if isinstance(self._source, AsyncSource):
            return self._source.aopen()
        assert isinstance(self._source, SyncSource)
        return ThreadedRead(self._source.open)

    async def _unless_cancelled(
        self, waiting: Awaitable[object], timeout: float | None = None
    ) -> object:
        """A timeout can be moved to "now" from outside, which ends the wait but spares the task."""
        scope = asyncio.timeout(timeout)
        try:
            async with scope:
                self._waiting = scope
                if self._cancelled.is_set:
                    self._end_wait()
                return await waiting
        except TimeoutError:
            if not scope.expired():
                raise
            return b""
        finally:
            self._waiting = None

    def _end_wait(self) -> None:
        if self._waiting and not self._waiting.expired():
            self._waiting.reschedule(self._loop.time())


def threadsafe(
    loop: asyncio.AbstractEventLoop, callback: Callable[[], object]
) -> Callable[[], None]:
    """A function that any thread may call to have `callback` run on `loop`."""

    def call() -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(callback)

    return call


class Interrupter:
    """Cancels the `await` that the current task is in, and afterwards lets the task go on.

    It works as `asyncio.timeout` does, but any thread may call `request`. That has no effect once
    `is_inside` is false.
    """

    def __init__(self, is_inside: Callable[[], bool]) -> None:
        self._task = asyncio.current_task()
        self._is_inside = is_inside
        self._earlier_cancels = self._task.cancelling() if self._task else 0
        self._has_fired = False
        self.request = threadsafe(asyncio.get_running_loop(), self._fire)

    def finish(self, error: BaseException | None) -> bool:
        """Return whether `error` is the cancellation that this caused, and nobody else's too."""
        task, self._task = self._task, None
        if not (task and self._has_fired):
            return False
        is_only_ours = task.uncancel() <= self._earlier_cancels
        return is_only_ours and isinstance(error, asyncio.CancelledError)

    def _fire(self) -> None:
        if self._task and self._is_inside():
            self._has_fired = self._task.cancel()


async def wait_for_latch(latch: Latch, timeout: float | None = None) -> None:
    if not latch.is_set:
        woken = asyncio.Event()
        with latch.calling(threadsafe(asyncio.get_running_loop(), woken.set)):
            await wait_for(woken, timeout)


async def wait_for_backlog(backlog: Backlog, *, briefly: bool) -> None:
    """Wait until `async def` handlers have had the ending, since the loop may close next.

    A task that is being cancelled waits only `briefly`.
    """
    if running_handlers():  # One of this stream's own handlers may be awaiting it.
        return
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_BRIEFLY if briefly else None):
                while backlog:
                    queue, position = next(iter(backlog.items()))
                    await _wait_for_position(queue, position)
                    backlog.pop(queue, None)
                    while queue.nested_backlog:
                        other, position = queue.nested_backlog.popitem()
                        backlog[other] = max(position, backlog.get(other, 0))
    finally:
        backlog.clear()


async def _wait_for_position(queue: Pending, position: int) -> None:
    woken = asyncio.Event()
    queue.call_at(position, threadsafe(asyncio.get_running_loop(), woken.set))
    while not queue.has_reached(position):
        await wait_for(woken, POLL_INTERVAL)


async def wait_for(event: asyncio.Event, timeout: float | None) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await event.wait()
