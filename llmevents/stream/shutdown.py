"""Ends running streams from outside: for `Client.close`, at exit, and in a forked child."""

import contextlib
import threading
from collections.abc import Collection, Iterable
from time import monotonic

from llmevents.bus.queues import EventQueue, backlog_of, flush, on_other_threads, running_handlers
from llmevents.delivery import WorkerThread
from llmevents.process import ExitStep, at_exit, on_fork
from llmevents.stream.stream import Driver, running, running_drivers, threads_cancelled_at_exit

_EXIT_TIMEOUT = 1.0
_POLL_INTERVAL = 0.01
_waiting_threads: set[int] = set()  # These are inside `cancel_and_wait`.


def cancel_and_wait(
    drivers: Collection[Driver], timeout: float, more_queues: Iterable[EventQueue] = ()
) -> int:
    """Cancel streams, and wait until their subscribers have had the endings.

    It also waits for `more_queues`. From inside a handler it waits for no queue. It returns the
    number of streams that had not ended by the timeout.
    """
    deadline = monotonic() + timeout
    unfinished = [driver for driver in drivers if id(driver) in running]
    registrations = [r for driver in unfinished for r in driver.channel.audience()]
    for driver in drivers:
        driver.cancel()
    me = threading.get_ident()
    in_inline_handler = any(driver.publishing_thread == me for driver in running_drivers())
    _waiting_threads.add(me)
    try:
        late = _wait_for_ends(unfinished, timeout, may_publish=not in_inline_handler)
    finally:
        _waiting_threads.discard(me)
    if not (in_inline_handler or running_handlers()):
        queues = {*more_queues, *(queue for r in registrations for queue in r.queues())}
        flush(on_other_threads(queues), deadline - monotonic())
    return late


async def cancel_and_await(
    drivers: Collection[Driver], timeout: float, more_queues: Iterable[EventQueue]
) -> int:
    """As `cancel_and_wait`, in a task. A driver on this thread has its ending published at once."""
    import asyncio

    from llmevents.stream.on_loop import wait_for_backlog, wait_for_latch

    unfinished = [driver for driver in drivers if id(driver) in running]
    registrations = [r for driver in unfinished for r in driver.channel.audience()]
    for driver in drivers:
        driver.cancel()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            for driver in unfinished:
                if driver.thread is threading.current_thread():
                    driver.end_if_idle()
                await wait_for_latch(driver.ended)
            queues = {*more_queues, *(queue for r in registrations for queue in r.queues())}
            await wait_for_backlog(backlog_of(queues), briefly=False)
    return sum(not driver.ended.is_set for driver in unfinished)


def _wait_for_ends(drivers: list[Driver], timeout: float, *, may_publish: bool) -> int:
    """Some drivers cannot reach their stream's end while we wait, so we publish it for them.

    A driver on this thread is suspended in a loop's body, or is a task of the event loop that we
    are blocking. Its ending is published at once. A driver on another thread may be stuck in a
    loop's body, and gets half the timeout. A driver whose thread is in this function too is not
    waited for, since the two threads could wait for each other.
    """
    began, me = monotonic(), threading.current_thread()
    while True:
        waited = monotonic() - began
        for driver in drivers:
            if may_publish and (driver.thread is me or waited >= timeout / 2):
                driver.end_if_idle()
        drivers = [driver for driver in drivers if not driver.ended.is_set]
        awaited = [
            driver
            for driver in drivers
            if (may_publish and driver.thread is me) or _thread_of(driver) not in _waiting_threads
        ]
        if not awaited or waited >= timeout:
            return len(awaited)
        awaited[-1].ended.wait(min(_POLL_INTERVAL, timeout - waited))


def _thread_of(driver: Driver) -> int | None:
    """An iterator may be advanced on another thread than the one that made it."""
    return driver.publishing_thread or (driver.thread.ident if driver.thread else None)


def _cancel_at_exit() -> None:
    """Cancel all streams but those of handlers on worker threads, which exit waits for."""
    drivers = [d for d in running_drivers() if not isinstance(d.thread, WorkerThread)]
    threads_cancelled_at_exit.update({d.thread for d in drivers} - {threading.main_thread()})
    cancel_and_wait(drivers, _EXIT_TIMEOUT)


def _after_fork(_: object) -> None:
    _waiting_threads.clear()
    for driver in running_drivers():
        driver.leave_to_parent_process()


on_fork(Driver, _after_fork)
at_exit(ExitStep.END_STREAMS, _cancel_at_exit)
