"""Drives a pump from an event loop, without ever blocking it."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from time import monotonic

from llmevents.bus.queues import RECHECK, Mailbox, Stop, running_handlers
from llmevents.events import Event
from llmevents.stream.pump import Pump
from llmevents.stream.threaded import ThreadedRead

_TIME_SLICE = 0.005  # Of a burst, before other tasks get a turn.
_GRACE = 1.0


class AsyncDriver:
    def __init__(self, pump: Pump) -> None:
        self._pump = pump
        self._loop = asyncio.get_running_loop()
        self._thread: ThreadedRead | None = None
        self._waiting: asyncio.Timeout | None = None
        pump.stop.wake = threadsafe(self._loop, self._end_wait)

    async def events(self) -> AsyncGenerator[Event, None]:
        """However this generator is left, the grammar is closed and so is the source."""
        pump = self._pump
        try:
            turn_ends = monotonic() + _TIME_SLICE
            async with contextlib.aclosing(self._steps()) as steps:
                async for step in steps:
                    while event := pump.advance(step):
                        pump.raise_interrupt()
                        yield event
                        while pump.full:
                            await self._unless_stopped(self._wait_for_room(pump.full.pop()))
                    if monotonic() > turn_ends:
                        await asyncio.sleep(0)
                        turn_ends = monotonic() + _TIME_SLICE
        except BaseException as error:  # Task cancellation, or a loop that was left early.
            pump.abort(error)
            if not isinstance(error, Exception):
                raise
        finally:
            pump.stop.wake = None
            with contextlib.suppress(Exception):
                if self._thread:
                    self._thread.abandon(close_source=True)
                else:
                    await pump.source.aclose()
        for event in pump.unyielded:
            yield event

    async def _wait_for_room(self, mailbox: Mailbox) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._pump.time_left()):
                await reach(mailbox, mailbox.mark(for_room=True))

    async def _steps(self) -> AsyncGenerator[Iterator[Event], None]:
        pump = self._pump
        yield pump.begin()
        while (delay := pump.next_attempt()) is not None:
            chunks = None
            while pump.wants_input:
                try:
                    chunks = self._open(delay) if chunks is None else chunks
                    chunk = await self._unless_stopped(anext(chunks))
                except StopAsyncIteration:
                    yield pump.reach_eof()
                except Exception as error:
                    yield pump.break_off(error)
                else:
                    yield pump.absorb(chunk)
        yield pump.finish()
        if self._thread and pump.end and pump.end.observation.saw_end_marker:
            await self._thread.drain(pump.source.linger())

    def _open(self, delay: float) -> AsyncIterator[object]:
        source = self._pump.source
        if source.is_async:
            return source.aread()
        if not source.blocks:
            return _as_async(source.read(delay))
        if self._thread:
            self._thread.abandon(close_source=False)
            self._thread = None  # Should the next one fail to start.
        self._thread = ThreadedRead(source, delay)
        return self._thread

    async def _unless_stopped(self, waiting: Awaitable[object]) -> object:
        """The result, or no bytes if the stream is stopped first."""
        scope = asyncio.timeout(None)
        try:
            async with scope:
                self._waiting = scope
                if self._pump.stop.requested:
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


async def _as_async(chunks: Iterator[object]) -> AsyncIterator[object]:
    for chunk in chunks:
        yield chunk


def threadsafe(
    loop: asyncio.AbstractEventLoop, callback: Callable[[], object]
) -> Callable[[], None]:
    def call() -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(callback)

    return call


async def handlers_done(pump: Pump, *, hurried: bool) -> None:
    if pump.async_backlog:
        pump.attach()  # So that `on_error="raise"` covers them.
        try:
            await work_off(pump.async_backlog, hurried=hurried)
        finally:
            pump.release()


async def work_off(backlog: dict[Mailbox, int], *, hurried: bool) -> None:
    """Wait for the `async def` handlers to have the ending, lest the loop close before they do.

    A task that is being cancelled waits only briefly.
    """
    if running_handlers():  # Such as one of this very stream's, which awaits it.
        return
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_GRACE if hurried else None):
                while backlog:
                    mailbox, mark = next(iter(backlog.items()))
                    await reach(mailbox, mark)
                    backlog.pop(mailbox, None)
                    while mailbox.inherited:
                        other, mark = mailbox.inherited.popitem()
                        backlog[other] = max(mark, backlog.get(other, 0))
    finally:
        backlog.clear()


async def reach(mailbox: Mailbox, mark: int, stop: Stop | None = None) -> None:
    woken = asyncio.Event()
    mailbox.call_at(mark, threadsafe(asyncio.get_running_loop(), woken.set))
    while not (mailbox.reached(mark) or (stop and stop.requested)):
        await wait_for(woken, RECHECK)


async def wait_for(event: asyncio.Event, timeout: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await event.wait()
