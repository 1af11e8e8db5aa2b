"""Lets an interrupt reach a notebook cell that is in an `await`.

ipykernel 7.4 handles the signal by queueing a callback on its event loop, but does not wake the
loop. While a model is silent nothing else wakes it, so Stop would wait for the model's next word.
"""

import asyncio
from contextlib import suppress


class CellLoop:
    """The event loop, if there is one, of the thread that creates this."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._pending = False
        with suppress(RuntimeError):
            self._loop = asyncio.get_running_loop()

    def wake(self) -> None:
        """Make the loop run its callbacks. Calls do not pile up while a cell blocks the loop."""
        if self._loop and not self._pending:
            self._pending = True
            with suppress(RuntimeError):  # The loop may have been closed.
                self._loop.call_soon_threadsafe(self._woken)

    def _woken(self) -> None:
        self._pending = False
