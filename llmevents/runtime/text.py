"""A stream's text alone, for hosts that take an iterable of strings."""

import contextlib
from collections.abc import AsyncGenerator, Generator
from typing import TYPE_CHECKING, Self

from llmevents.values.events import Event, TextDelta

if TYPE_CHECKING:
    from llmevents.runtime.driver import Driver


class TextDeltas:
    """An iterator and async iterator of a stream's text. Only reading it starts the stream.

    Closing or dropping it cancels the stream. A failure raises `StreamError` after the text so far.
    """

    def __init__(self, driver: "Driver", owner: object) -> None:
        self._driver, self._owner = driver, owner
        self._events: Generator[Event, None, None] | None = None
        self._async_events: AsyncGenerator[Event, None] | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        self._events = self._events or self._driver.iterate(self._owner)
        return next(event.delta for event in self._events if isinstance(event, TextDelta))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        self._async_events = self._async_events or self._driver.aiterate(self._owner)
        while not isinstance(event := await anext(self._async_events), TextDelta):
            pass
        return event.delta

    def close(self) -> None:
        """Cancel the stream, from any thread. Unless it is being read just now, it ends here."""
        self._driver.cancel()
        self._driver.end_if_idle()
        with contextlib.suppress(ValueError):  # Another thread is reading, and closes it itself.
            if self._events:
                self._events.close()

    async def aclose(self) -> None:
        """Cancel the stream, and wait for its end."""
        await self._driver.aclose(briefly=False)
