"""Lets an event loop read a blocking iterator, through one thread and a bounded buffer."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Self

from llmevents.system.threads import start_thread

_MAX_BUFFERED = 16


class ThreadedRead:
    """An async iterator over what `open()` gives.

    The thread does nothing but read, so every handler still runs on the loop. `_room` guards the
    buffer and the flags, and the thread waits on it while the buffer is full.
    """

    def __init__(self, open: Callable[[], Iterator[object]]) -> None:
        self._loop = asyncio.get_running_loop()
        self._items: deque[object] = deque()
        self._room = threading.Condition()
        self._arrived = asyncio.Event()
        self._exited = asyncio.Event()
        self._error: BaseException | None = None
        self._finished = False
        self._discarding = False
        self._closed = False
        self._then: Callable[[], object] = lambda: None
        start_thread("llmevents-read", lambda: self._read(open))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> object:
        while True:
            self._arrived.clear()
            with self._room:
                if self._items:
                    self._room.notify()
                    return self._items.popleft()
                if self._finished:
                    raise self._error or StopAsyncIteration
            await self._arrived.wait()

    async def drain(self, seconds: float) -> None:
        """Have the thread read on and discard, and wait this long for it to reach the end."""
        with self._room:
            self._discarding = True
            self._room.notify()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._exited.wait()

    def close(self, then: Callable[[], object] = lambda: None) -> None:
        """Stop after the current read. `then` is called after it, perhaps on the thread."""
        with self._room:
            self._closed, self._then, finished = True, then, self._finished
            self._room.notify()
        if finished:
            then()

    def _read(self, open: Callable[[], Iterator[object]]) -> None:
        chunks = None
        try:
            chunks = open()
            for chunk in chunks:
                with self._room:
                    self._room.wait_for(self._may_go_on)
                    if self._closed:
                        break
                    if self._discarding:
                        continue
                    self._items.append(chunk)
                    was_empty = len(self._items) == 1
                if was_empty:
                    self._notify(self._arrived)
        except BaseException as error:
            self._error = error
        with contextlib.suppress(Exception):
            getattr(chunks, "close", lambda: None)()
        with self._room:
            self._finished = True
            then = self._then
        with contextlib.suppress(Exception):
            then()
        self._notify(self._arrived)
        self._notify(self._exited)

    def _may_go_on(self) -> bool:
        return len(self._items) < _MAX_BUFFERED or self._closed or self._discarding

    def _notify(self, event: asyncio.Event) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(event.set)
