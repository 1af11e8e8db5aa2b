"""The handle on a turn that is under way."""

import asyncio
import contextlib
from collections.abc import Generator
from concurrent.futures import Future
from typing import Any

from llmevents import Run, Turn
from llmevents.system.loop_thread import LoopThread

_INTERRUPT_TIMEOUT = 3.0


class PendingTurn:
    """What `Chat.send` returns. Call `result()`, await it, or ignore it.

    Attributes:
        run: The turn's run.
    """

    def __init__(self, run: Run, future: Future[Turn], loop: LoopThread) -> None:
        self.run, self._future, self._loop = run, future, loop

    def done(self) -> bool:
        """Whether the turn has ended."""
        return self._future.done()

    def result(self, timeout: float | None = None) -> Turn:
        """Wait for the turn, however it ends. Ctrl-C stops it.

        Raises:
            TimeoutError: It is still under way. It has not been stopped.
            Exception: A critical subscriber has failed, or the chat could not be saved.
        """
        if self._loop.is_current and not self.done():
            raise RuntimeError("this handler or tool holds up the turn, so it cannot wait for it")
        try:
            return self._future.result(timeout)
        except KeyboardInterrupt:
            self.run.cancel()
            with contextlib.suppress(Exception):
                self._future.result(_INTERRUPT_TIMEOUT)
            raise

    def __await__(self) -> Generator[Any, None, Turn]:
        try:
            return (yield from asyncio.shield(asyncio.wrap_future(self._future)).__await__())
        except asyncio.CancelledError:
            self.run.cancel()
            raise
