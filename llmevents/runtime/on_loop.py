"""The ways in which a driver waits when it runs in a task. None of them blocks the event loop."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from time import monotonic

from llmevents.bus.queues import (
    Backlog,
    EventQueue,
    await_position,
    running_handlers,
)
from llmevents.runtime.read_ahead import ThreadedRead
from llmevents.runtime.source import AsyncSource, Source, SyncSource
from llmevents.system.aio import threadsafe
from llmevents.system.threads import Latch

_TIME_SLICE = 0.005  # After this many seconds of a burst, other tasks get a turn.
_BRIEF_TIMEOUT = 1.0


class AsyncReader:
    """Reads any source from a task. Setting `cancelled`, from any thread, ends its waits."""

    def __init__(self, source: Source, cancelled: Latch) -> None:
        self._source = source
        self._cancelled = cancelled
        self._loop = asyncio.get_running_loop()
        self._chunks: AsyncIterator[object] | None = None
        self._waiting: asyncio.Task[object] | None = None  # This task is waiting for a chunk.
        self._has_cancelled_task = False
        self._earlier_cancels = 0
        self._busy = 0.0  # This counts the seconds since other tasks last had a turn.
        self._last_read = monotonic()
        self._watching = contextlib.ExitStack()
        self._watching.enter_context(cancelled.calling(threadsafe(self._loop, self._end_wait)))

    async def read(self, reopen: bool) -> object:
        """The next chunk, or no bytes if the stream is cancelled first. It runs once a token."""
        if (reopen or self._chunks is None) and not self._cancelled.is_set:
            if isinstance(self._chunks, ThreadedRead):
                self._chunks.close()
            self._chunks = None  # The next line may fail to start a thread.
            self._chunks = self._open()
        if self._cancelled.is_set or self._chunks is None:
            return b""
        began = monotonic()
        self._waiting = task = asyncio.current_task(self._loop)
        self._earlier_cancels = task.cancelling() if task else 0
        try:
            if self._busy > _TIME_SLICE:
                self._busy = 0.0
                await asyncio.sleep(0)
            chunk = await self._chunks.__anext__()
        except asyncio.CancelledError:
            if not self._stop_waiting():
                raise
            return b""
        finally:
            self._stop_waiting()
        # A read that took this long has waited, and so other tasks have had their turn.
        now = monotonic()
        self._busy = 0.0 if now - began > _TIME_SLICE else self._busy + now - self._last_read
        self._last_read = now
        return chunk

    async def wait_for_room(self, queue: EventQueue, timeout: float | None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await await_position(queue, queue.room_position(), self._cancelled)

    async def drain(self, seconds: Callable[[], float]) -> None:
        if isinstance(self._chunks, ThreadedRead):
            await self._chunks.drain(seconds())
        elif isinstance(self._source, AsyncSource) and seconds():
            await self._source.drain()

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

    def _end_wait(self) -> None:
        """Cancel the task that is waiting for a chunk, as `Interrupter` would.

        Making an `Interrupter` or an `asyncio.timeout` for each read would be too slow.
        """
        if self._waiting and not self._has_cancelled_task:
            self._has_cancelled_task = self._waiting.cancel()

    def _stop_waiting(self) -> bool:
        """Return whether we have cancelled the task, and nobody else has since."""
        task, self._waiting = self._waiting, None
        return bool(task and self._has_cancelled_task and task.uncancel() <= self._earlier_cancels)


class Interrupter:
    """Cancels the `await` that the current task is in, and afterwards lets the task go on.

    It works as `asyncio.timeout` does, but any thread may call `request`. That has no effect once
    `is_inside` is false.

    Attributes:
        left_a_thread: What it cancelled was a wait for a thread, which goes on with its work.
    """

    def __init__(self, is_inside: Callable[[], bool]) -> None:
        self._task = asyncio.current_task()
        self._is_inside = is_inside
        self._earlier_cancels = self._task.cancelling() if self._task else 0
        self._has_fired = self.left_a_thread = False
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
            # A task says only in its `repr` what it awaits. An executor's future has this callback.
            self.left_a_thread = "_chain_future" in repr(self._task)
            self._has_fired = self._task.cancel()


async def wait_for_backlog(backlog: Backlog, *, briefly: bool) -> None:
    """Wait until `async def` handlers have had the ending, since the loop may close next.

    A task that is being cancelled waits only `briefly`.
    """
    if running_handlers():  # One of this stream's own handlers may be awaiting it.
        return
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_BRIEF_TIMEOUT if briefly else None):
                while backlog:
                    queue, position = next(iter(backlog.items()))
                    await await_position(queue, position)
                    backlog.pop(queue, None)
                    while queue.nested_backlog:
                        other, position = queue.nested_backlog.popitem()
                        backlog[other] = max(position, backlog.get(other, 0))
    finally:
        backlog.clear()
