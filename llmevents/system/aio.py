"""Waiting in a task for what other threads do. It imports asyncio, so import it late."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

from llmevents.system.threads import Latch

_T = TypeVar("_T")


def threadsafe(
    loop: asyncio.AbstractEventLoop, callback: Callable[[], object]
) -> Callable[[], None]:
    """A function that any thread may call to have `callback` run on `loop`."""

    def call() -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(callback)

    return call


async def wait_for(event: asyncio.Event, timeout: float | None) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await event.wait()


async def wait_for_latch(latch: Latch, timeout: float | None = None) -> None:
    if not latch.is_set:
        woken = asyncio.Event()
        with latch.calling(threadsafe(asyncio.get_running_loop(), woken.set)):
            await wait_for(woken, timeout)


async def first_of(work: Awaitable[_T], interrupt: asyncio.Event) -> "asyncio.Future[_T] | None":
    """Return `work` as a future that is done, or cancel it and return `None` at the interrupt."""
    task, waiter = asyncio.ensure_future(work), asyncio.ensure_future(interrupt.wait())
    try:
        await asyncio.wait([task, waiter], return_when=asyncio.FIRST_COMPLETED)
        return task if task.done() else None
    finally:
        waiter.cancel()
        task.cancel()
