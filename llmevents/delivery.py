"""Where a subscriber runs, if not inline: pass one of these as `via=`."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

__all__ = ["AsyncioDelivery", "Delivery", "ThreadDelivery"]


class Delivery(ABC):
    """Runs handlers on one thread, in order. For another toolkit, override `schedule`.

    Create a delivery on the thread that it runs handlers on.

    Args:
        coalesce: Merge the deltas of a block that have piled up, leaving gaps in `seq`. The
            subscriber then never slows a stream, and loses no content.
        max_pending: Without `coalesce`, a stream waits while this many events are queued.
    """

    _time_slice: float | None = 0.01  # Then the toolkit gets a turn, to paint and take input.

    def __init__(self, *, coalesce: bool = True, max_pending: int = 1000) -> None:
        if max_pending < 1:
            raise ValueError("max_pending must be at least 1")
        self.coalesce = coalesce
        self.max_pending = max_pending
        self._thread: int | None = threading.get_ident()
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
        return self._closed

    def close(self) -> None:
        """The toolkit has gone: drop what is queued, and end the subscriptions that use this."""
        self._closed = True

    def _is_current(self) -> bool:
        return self._thread == threading.get_ident()


class ThreadDelivery(Delivery):
    """Runs handlers on a worker thread of its own. What is queued at exit is still delivered."""

    _time_slice = None

    def __init__(self, *, coalesce: bool = False, max_pending: int = 1000) -> None:
        from concurrent.futures import ThreadPoolExecutor

        super().__init__(coalesce=coalesce, max_pending=max_pending)
        self._thread = None
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="llmevents-delivery")

    def schedule(self, callback: Callable[[], None]) -> None:
        try:
            self._executor.submit(self._run, callback)
        except RuntimeError:  # The interpreter is exiting, and streams are closing their grammar.
            self._run(callback)

    def _run(self, callback: Callable[[], None]) -> None:
        self._thread = threading.get_ident()
        callback()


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

    def schedule(self, callback: Callable[[], None]) -> None:
        self._loop.call_soon_threadsafe(callback)

    @property
    def closed(self) -> bool:
        return self._closed or self._loop.is_closed()

    def _is_current(self) -> bool:
        return running_loop() is self._loop


def running_loop() -> "AbstractEventLoop | None":
    import asyncio

    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
