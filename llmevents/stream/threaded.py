"""Lets an event loop read a blocking source: one thread, and a bounded buffer."""

import asyncio
import contextlib
import threading
from collections import deque
from typing import Self

from llmevents.stream.source import Source
from llmevents.threads import start_thread

_MAX_BUFFERED = 16


class ThreadedRead:
    """One attempt. The thread does nothing but read, so every handler still runs on the loop."""

    def __init__(self, source: Source, delay: float) -> None:
        self._source = source
        self._loop = asyncio.get_running_loop()
        self._items: deque[object] = deque()
        self._room = threading.Condition()
        self._arrived = asyncio.Event()
        self._exited = asyncio.Event()
        self._error: BaseException | None = None
        self._finished = False
        self._discarding = False
        self._abandoned = False
        self._closes_source = False
        start_thread("llmevents-read", lambda: self._read(delay))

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
        with self._room:
            self._discarding = True
            self._room.notify()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._exited.wait()

    def abandon(self, *, close_source: bool) -> None:
        """A source cannot be closed while it is being read, so that may fall to the thread."""
        with self._room:
            self._abandoned = True
            self._closes_source = close_source and not self._finished
            finished = self._finished
            self._room.notify()
        if not finished:
            self._source.abandon()
        elif close_source:
            self._source.close()

    def _read(self, delay: float) -> None:
        chunks = None
        try:
            chunks = self._source.read(delay)
            for chunk in chunks:
                with self._room:
                    self._room.wait_for(self._may_go_on)
                    if self._abandoned:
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
        if self._closes_source:
            with contextlib.suppress(Exception):
                self._source.close()
        self._notify(self._arrived)
        self._notify(self._exited)

    def _may_go_on(self) -> bool:
        return len(self._items) < _MAX_BUFFERED or self._abandoned or self._discarding

    def _notify(self, event: asyncio.Event) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(event.set)
