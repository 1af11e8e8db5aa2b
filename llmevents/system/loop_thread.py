"""An event loop on a thread of its own. It imports asyncio, so import it late."""

import asyncio
import contextlib
import contextvars
import os
import threading
import weakref
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from llmevents.system.aio import threadsafe
from llmevents.system.process import ExitStep, at_exit, new_lock
from llmevents.system.threads import start_thread

_T = TypeVar("_T")
_CLOSE_TIMEOUT = 10.0
_running: set["_Running"] = set()


class LoopThread:
    """It starts with its first coroutine, and again after `close` or a fork.

    Closing it, dropping it or exit cancels its tasks, so that they can clean up.
    """

    def __init__(self, name: str) -> None:
        self._name, self._lock = name, new_lock()
        self._running: _Running | None = None

    @property
    def is_current(self) -> bool:
        return self._running is not None and self._running.thread is threading.current_thread()

    def submit(self, work: Coroutine[Any, Any, _T]) -> Future[_T]:
        """Run `work` as a task, with the caller's context variables."""
        with self._lock:
            if self._running is None or not self._running.thread.is_alive():
                self._running = _Running(self._name)
                weakref.finalize(self, self._running.stop).atexit = False
            return asyncio.run_coroutine_threadsafe(work, self._running.loop)

    async def run(self, work: Coroutine[Any, Any, _T]) -> _T:
        """As `submit`, from another loop. Cancelling this cancels the work."""
        future = asyncio.wrap_future(self.submit(work))
        try:  # A tool run would take a direct wait for one on a thread that cannot be stopped.
            return await asyncio.shield(future)
        finally:
            future.cancel()

    def close(self) -> None:
        with self._lock:
            running, self._running = self._running, None
        if running:
            running.close()


class _Running:
    def __init__(self, name: str) -> None:
        self.loop, done, self._pid = asyncio.new_event_loop(), asyncio.Event(), os.getpid()
        self._wake = threadsafe(self.loop, done.set)

        def work() -> None:
            try:
                with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
                    # One task's `SystemExit` leaves the loop, and must not end the others.
                    while not done.is_set():
                        with contextlib.suppress(SystemExit, KeyboardInterrupt):
                            runner.run(done.wait())
            finally:
                _running.discard(self)

        _running.add(self)
        self.thread = contextvars.Context().run(start_thread, name, work)

    def stop(self) -> None:
        if os.getpid() == self._pid:
            self._wake()

    def close(self) -> None:
        self.stop()
        if self.thread is not threading.current_thread():
            self.thread.join(_CLOSE_TIMEOUT)


def _close_all() -> None:
    for each in (loops := list(_running)):
        each.stop()
    for each in loops:
        each.close()


at_exit(ExitStep.CLOSE_LOOPS, _close_all)
