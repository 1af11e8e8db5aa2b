"""Where a subscriber runs, if not inline: pass one of these as `via=`."""

import contextlib
import queue
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from llmevents.system.process import new_lock, on_fork
from llmevents.system.threads import running_loop
from llmevents.values.errors import check_count

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

__all__ = ["AsyncioDelivery", "Delivery", "ThreadDelivery"]


class Delivery(ABC):
    """Runs handlers on one thread, in order. For another toolkit, override `schedule`.

    Create a delivery on the thread that it runs handlers on. It closes when that thread ends.

    Args:
        coalesce: Merge the deltas of a block that have piled up, leaving gaps in `seq`. The
            subscriber then never slows a stream, and loses no content.
        max_pending: Without `coalesce`, a stream waits while this many events are queued.
    """

    def __init__(self, *, coalesce: bool = True, max_pending: int = 1000) -> None:
        check_count("max_pending", max_pending)
        self.coalesce = coalesce
        self.max_pending = max_pending
        self._thread = threading.current_thread()
        self._closed = False

    @abstractmethod
    def schedule(self, callback: Callable[[], None]) -> None:
        """Have `callback()` run soon on the delivery's thread. Called from any thread.

        It must neither block nor call `callback` itself. Raise `RuntimeError` if the toolkit has
        gone, which closes the delivery.
        """

    @property
    def closed(self) -> bool:
        """Whether handlers can no longer run."""
        return self._closed or not self._thread.is_alive()

    def close(self) -> None:
        """The toolkit has gone: drop what is queued, and end the subscriptions that use this."""
        self._closed = True

    def _is_current(self) -> bool:
        """Whether the caller is running where the handlers run."""
        return self._thread is threading.current_thread()

    def _waits_for_caller(self) -> bool:
        """Whether handlers can run only once this thread has gone back to its event loop."""
        return False


class WorkerThread(threading.Thread):
    """The thread of a `ThreadDelivery`. Unlike other daemon threads, it is waited for at exit."""


class ThreadDelivery(Delivery):
    """Runs handlers on a worker thread of its own. What is queued at exit is still delivered."""

    def __init__(self, *, coalesce: bool = False, max_pending: int = 1000) -> None:
        super().__init__(coalesce=coalesce, max_pending=max_pending)
        self._starting = new_lock()
        self._start()
        on_fork(self, ThreadDelivery._after_fork)

    def _after_fork(self) -> None:
        """Most forked children never publish, so a child starts its worker at its first event."""
        self._thread = threading.Thread()

    def _start(self) -> None:
        self._callbacks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        # It is a daemon because Python joins other threads before our exit steps can run.
        self._thread = WorkerThread(
            target=_work, args=(self._callbacks,), name="llmevents-delivery", daemon=True
        )
        self._thread.start()
        self._retire = weakref.finalize(self, self._callbacks.put, None)
        self._retire.atexit = False

    def schedule(self, callback: Callable[[], None]) -> None:
        with self._starting:
            if not (self._closed or self._thread.is_alive()):  # The process has forked.
                self._start()
        self._callbacks.put(callback)

    @property
    def closed(self) -> bool:
        return self._closed

    def close(self) -> None:
        """Drop what is queued, end the subscriptions that use this, and let the thread go."""
        super().close()
        self._retire()


def _work(callbacks: "queue.SimpleQueue[Callable[[], None] | None]") -> None:
    while callback := callbacks.get():
        with contextlib.suppress(BaseException):  # A handler's sys.exit() must not end the others.
            callback()
        del callback  # It holds the delivery, which could then never be collected.


class AsyncioDelivery(Delivery):
    """Runs handlers, plain or `async def`, on an event loop: by default, the running one."""

    def __init__(
        self,
        loop: "AbstractEventLoop | None" = None,
        *,
        coalesce: bool = False,
        max_pending: int = 1000,
    ) -> None:
        super().__init__(coalesce=coalesce, max_pending=max_pending)
        loop = loop or running_loop()
        if loop is None:
            raise RuntimeError("no event loop is running: pass one, as AsyncioDelivery(loop)")
        self._loop = loop
        self._loop_thread = self._thread if self._is_current() else None
        on_fork(self, AsyncioDelivery._after_fork)

    def _after_fork(self) -> None:
        if self._loop.is_running():  # It is the parent's, and would never run a handler here.
            self.close()

    def schedule(self, callback: Callable[[], None]) -> None:
        self._loop.call_soon_threadsafe(self._run, callback)

    def _run(self, callback: Callable[[], None]) -> None:
        self._loop_thread = threading.current_thread()
        callback()

    @property
    def closed(self) -> bool:
        return self._closed or self._loop.is_closed()

    def _is_current(self) -> bool:
        return running_loop() is self._loop

    def _waits_for_caller(self) -> bool:
        return self._loop_thread is threading.current_thread() and not self._loop.is_running()


# The bus and the views need to ask these two questions, but they are not for users. They are
# functions, so that `Delivery` gains no public method that a user's subclass could collide with.


def runs_on_this_thread(delivery: Delivery) -> bool:
    return delivery._is_current()  # noqa: SLF001


def is_blocked_by_this_thread(delivery: Delivery) -> bool:
    return delivery._waits_for_caller()  # noqa: SLF001


def current_task() -> Any:
    return sys.modules["asyncio"].current_task() if running_loop() else None
