"""Producers that publish events which were made elsewhere, as the relay's do."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterable, Iterator
from typing import Any

from llmevents.bus.bus import Bus, open_tree_channel
from llmevents.runtime.driver import Driver
from llmevents.runtime.pushed import PushedScope
from llmevents.runtime.repeater import Repeater
from llmevents.runtime.source import AsyncSource, Source, SyncSource
from llmevents.system.threads import Latch
from llmevents.values.errors import Failure, StreamError, check_type
from llmevents.values.events import Event
from llmevents.values.message import Message
from llmevents.values.outcome import ErrorInfo

Read = Callable[[Latch], Iterator[Iterable[Event]]]
AsyncRead = Callable[[], AsyncGenerator[Iterable[Event], None]]


class Feed:
    """Reads the events of one stream or run from elsewhere, and publishes them. It runs once.

    Drive it as you would a `Stream`: with `run()`, `for`, `async for` or `await`. If it is
    cancelled or the events stop early, all that is open gets its end. It raises `StreamError` after
    a failure.

    Args:
        id: The stream or the run. A run's events include those of all that is under it.
        read: A generator function that yields lists of events, from the start on. Its argument has
            `is_set` and `wait(seconds)`, and is set when reading is to stop. To end the events with
            an error of your own, raise `StreamError`.
        aread: The same as an async generator function, with no argument.
        bus: Where to publish.
        after: Publish only the events after this place. In a stream that is a `seq`. In a run, the
            events of all ids are counted from 0.
    """

    def __init__(
        self,
        id: str,
        read: Read,
        aread: AsyncRead,
        *,
        bus: Bus | None = None,
        after: int | None = None,
    ) -> None:
        check_type("bus", bus, Bus | None, "a Bus, such as client.bus")
        self._id, self._after = id, after
        self._driver = Driver(
            _FeedSource(read, aread),
            Repeater(id, -1 if after is None else after),
            open_tree_channel(bus or Bus(), id),
            used_up=f"a {type(self).__name__} runs once: make another, with after= to resume",
            raises_fatal=True,
        )

    @property
    def id(self) -> str:
        """The id of the stream or run that it follows."""
        return self._id

    @property
    def after(self) -> int | None:
        """The place after which it begins. `SSEBody` numbers a resumed run's events from there."""
        return self._after

    def run(self) -> Message:
        """Follow in this thread. Returns the whole message, even with `after`.

        For a run, that is its own last reply. It is `complete` only if the run ended as `ok`.
        """
        return self._driver.run()

    def cancel(self) -> None:
        """End this copy as `cancelled`, from any thread. The call or run itself goes on."""
        self._driver.cancel()

    def __iter__(self) -> Generator[Event, None, None]:
        yield from self._driver.iterate(self)

    def __aiter__(self) -> AsyncGenerator[Event, None]:
        return self._driver.aiterate(self)

    def __await__(self) -> Generator[Any, None, Message]:
        return self._arun().__await__()

    async def _arun(self) -> Message:
        async for _ in self:  # Unlike a `Stream`, it cannot be awaited a second time.
            pass
        return self._driver.result()


class _FeedSource(SyncSource, AsyncSource):
    def __init__(self, read: Read, aread: AsyncRead) -> None:
        super().__init__()
        self._read, self._aread = read, aread
        self._reading: AsyncGenerator[Iterable[Event], None] | None = None

    def open(self) -> Iterator[object]:
        return self._read(self.interrupted)

    def aopen(self) -> AsyncIterator[object]:
        self._reading = self._aread()
        return self._reading

    async def aclose(self) -> None:
        if self._reading:
            await self._reading.aclose()

    def explain(self, error: Exception) -> Failure:
        return (
            Failure(error.error, "unfinished")
            if isinstance(error, StreamError)
            else super().explain(error)
        )


class PushFeed:
    """As `Feed`, for code that reads the events of many streams at once, and pushes each in.

    Its methods raise the exception of a critical subscriber, after the closing events.
    """

    def __init__(self, id: str, bus: Bus) -> None:
        self._repeater = Repeater(id)
        channel = open_tree_channel(bus, id)
        self._scope = PushedScope(Source(), self._repeater, channel, raises_fatal=True)

    @property
    def has_begun(self) -> bool:
        """Whether any event has been published."""
        return self._repeater.last is not None

    @property
    def has_ended(self) -> bool:
        """Whether the last event has been published."""
        return self._scope.ended.is_set

    def push(
        self,
        event: Event,
        stop: Latch | None = None,
        on_progress: Callable[[], object] = lambda: None,
    ) -> None:
        """Publish an event, and wait for subscribers that have fallen behind until `stop` is set.

        `on_progress` is called now and then, for as long as those are handling events.
        """
        full = self._scope.push(lambda: self._repeater.receive([event]))
        self._scope.raise_fatal()
        for queue in full:
            queue.wait(queue.room_position(), None, stop, on_progress)

    def fail(self, error: ErrorInfo) -> None:
        """End all that is open with this error."""
        self._scope.push(lambda: self._repeater.fail(Failure(error, "unfinished")))
        self._scope.raise_fatal()
