"""Read events in a thread or a task of their own, so that a body can wait with a timeout.

When the body closes, it cancels the stream and calls the feed's `release`. The feed then reads the
remaining events and discards them, so that the stream's subscribers still get their end events.

A feed whose buffer is full stops reading, which slows the stream. Once the stream is cancelled or
runs out of time, the feed ignores that limit: all that is left is what the stream has already read.
"""

import asyncio
import contextvars
import threading
from collections.abc import AsyncGenerator, AsyncIterable, Coroutine, Iterable

import attrs

from llmevents.bus.queues import POLL_INTERVAL
from llmevents.events import Event
from llmevents.stream.on_loop import threadsafe, wait_for
from llmevents.stream.read_ahead import ThreadedRead
from llmevents.stream.stream import Driven, driver_of
from llmevents.threads import WAKE_INTERVAL, start_thread

MAX_BUFFERED = 256  # With more events than this waiting, a slow browser slows the stream.
_tasks: set["asyncio.Task[None]"] = set()  # An event loop holds its tasks weakly.


@attrs.define
class Batch:
    """The events since the last `take`. The `last` batch may have the exception that ended them."""

    events: list[Event] = attrs.Factory(list)
    last: bool = False
    raised: BaseException | None = None


class ThreadFeed:
    """Reads on a thread, for WSGI. `_changed` guards the batch, which `take` empties."""

    def __init__(self, source: Iterable[object], context: contextvars.Context) -> None:
        self._batch = Batch()
        self._released = False
        self._changed = threading.Condition()
        context.run(start_thread, "llmevents-web", lambda: self._read(source))

    def take(self, timeout: float) -> Batch:
        with self._changed:
            timeout = min(timeout, WAKE_INTERVAL)
            self._changed.wait_for(lambda: self._batch.events or self._batch.last, timeout)
            batch, self._batch = self._batch, Batch()
            self._changed.notify_all()
        return batch

    def release(self) -> None:
        with self._changed:
            self._released = self._batch.last = True
            self._changed.notify_all()

    def _read(self, source: Iterable[object]) -> None:
        raised = None
        try:
            for event in source:
                with self._changed:
                    while _must_wait(self._batch, source) and not self._released:
                        self._changed.wait(POLL_INTERVAL)
                    if not self._released:
                        self._batch.events.append(_require_event(event))
                        self._changed.notify_all()
        except BaseException as error:
            raised = error
        with self._changed:
            self._batch.last, self._batch.raised = True, raised
            self._changed.notify_all()


class TaskFeed:
    """Reads in a task, for ASGI, so the stream can clean up if the body's task is cancelled."""

    def __init__(
        self, source: AsyncIterable[object] | Iterable[object], context: contextvars.Context
    ) -> None:
        self._batch = Batch()
        self._released = False
        self._ready = asyncio.Event()
        self._room = asyncio.Event()
        loop = asyncio.get_running_loop()
        self.release = threadsafe(loop, self._release)
        events = source if isinstance(source, AsyncIterable) else _in_thread(source)
        start_task(self._read(events, source), context)

    async def take(self, timeout: float) -> Batch:
        await wait_for(self._ready, timeout)
        batch, self._batch = self._batch, Batch()
        self._ready.clear()
        self._room.set()
        return batch

    def _release(self) -> None:
        self._released = self._batch.last = True
        self._ready.set()
        self._room.set()

    async def _read(self, events: AsyncIterable[object], source: object) -> None:
        try:
            async for event in events:
                if self._released:
                    continue
                self._batch.events.append(_require_event(event))
                self._ready.set()
                while _must_wait(self._batch, source) and not self._released:
                    self._room.clear()
                    await wait_for(self._room, POLL_INTERVAL)
        except Exception as error:
            self._batch.raised = error
        finally:
            self._batch.last = True
            self._ready.set()


def start_task(
    work: Coroutine[object, object, None], context: contextvars.Context | None = None
) -> None:
    task = asyncio.create_task(work, name="llmevents-web", context=context)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)


def _must_wait(batch: Batch, source: object) -> bool:
    """Whether reading should wait for room. It must not, once the stream is about to end."""
    if len(batch.events) < MAX_BUFFERED:
        return False
    driver = driver_of(source) if isinstance(source, Driven) else None
    return not (driver and (driver.cancelled.is_set or driver.time_left() == 0))


def _require_event(event: object) -> Event:
    if not isinstance(event, Event):
        raise TypeError(f"an SSEBody takes events, and was given {type(event).__name__}")
    return event


async def _in_thread(source: Iterable[object]) -> AsyncGenerator[object, None]:
    events = ThreadedRead(lambda: iter(source))
    try:
        async for event in events:
            yield event
    finally:
        events.close()
