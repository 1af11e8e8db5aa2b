"""Drives one reply from its source, through an engine, onto a channel.

The driver repeats two steps: it publishes the events that the engine has, and when there are none
it reads a chunk from the source. `_events` is that loop on a thread, and `_aevents` is the same
loop in a task. `stream_scope.py` says how it is cancelled and ended. Its states are:

    new         Nothing has been sent. The first caller of `claim` gets to drive it.
    running     The thread or task that claimed it reads, publishes, and runs the inline handlers.
    published   `message_end` is out. The source may still be drained and closed.
    ended       `ended` is set, and the result can be read.
"""

import contextlib
import threading
import warnings
import weakref
from collections import deque
from collections.abc import (
    AsyncGenerator,
    Callable,
    Generator,
    Iterator,
)
from time import monotonic
from typing import Any

from llmevents.bus.channel import Channel
from llmevents.runtime.scope import was_stopped_at_exit
from llmevents.runtime.source import Source, SyncSource
from llmevents.runtime.stream_scope import EventMaker, StreamScope
from llmevents.system.process import check_for_fork
from llmevents.system.threads import CleanUp, running_loop, start_thread
from llmevents.values.errors import Failure
from llmevents.values.events import Event, Retry
from llmevents.values.message import Message


class Driver(StreamScope):
    """Runs one stream, once.

    The methods that take an `owner` only hold it, for as long as the stream runs. A user who keeps
    a weak reference to a `Stream`, so as to cancel it, must find it there.

    Args:
        used_up: What to tell a user who drives it a second time.
    """

    def __init__(
        self,
        source: Source,
        engine: EventMaker,
        channel: Channel,
        *,
        used_up: str = "a Stream runs once. Its result() is still there to be read",
        raises_fatal: bool = False,
    ) -> None:
        super().__init__(source, engine, channel, raises_fatal=raises_fatal)
        self._used_up = used_up
        self._claimed = threading.Lock()
        self._chunks: Iterator[object] | None = None
        self._retry: Retry | None = None  # The source has been opened again for this event.
        self._iterator: Callable[[], Any] = lambda: None  # It weakly holds the user's iterator.
        self._loop: Any = None
        self._clean_up = CleanUp()

    def __del__(self) -> None:
        if self._loop and self._loop.is_closed() and not self.ended.is_set:
            # The loop was closed before it had closed our generator, so nothing else will.
            self._clean_up.run(self.end_if_idle)
        elif self.source.sends_request and self.is_unstarted:
            advice = "a Stream was never driven, so nothing was sent: call run() or start()"
            warnings.warn(advice, RuntimeWarning, stacklevel=2)

    @property
    def is_unstarted(self) -> bool:
        return not (self._claimed.locked() or self.cancelled.is_set)

    def _finish_from_outside(self) -> None:
        """A driver that has begun may be reading its source, and closes it once it goes on."""
        if self._claimed.locked():
            self.finish()
        else:  # Whoever claims it now finds it ended, and reads nothing.
            self._close_source()

    # The loop on a thread

    def _events(self, one_by_one: bool, owner: object = None) -> Generator[Any, None, None]:
        """However this generator is left, the stream gets its ending and the source is closed."""
        clean_up = CleanUp()
        try:
            self.thread = threading.current_thread()
            yield None  # `iterate` takes this, so that even an unused iterator ends the stream.
            self._begin()
            while not self._end_published:
                if event := self._publish(one_by_one):  # The inline handlers run in here.
                    if self._fatal:
                        self.raise_interrupt()
                    yield event
                    while self._full:
                        queue = self._full.pop()
                        queue.wait(queue.room_position(), self.time_left(), self.cancelled)
                elif not (self._end_published or self.cancelled.is_set):
                    self._read()
            self._drain()
            self._close_source()
        except GeneratorExit:  # The user's loop was left early.
            self.go_live()  # The cycle collector may have cleared weak references to it.
            clean_up.run(lambda: self.end_and_close(None))
            self.raise_interrupt()
            raise
        except BaseException as error:
            self.end_and_close(error)
        self.raise_interrupt()
        yield from self._unyielded
        if one_by_one:
            self.result()

    def _read(self) -> None:
        """Block until the source has a chunk, and give that to the engine.

        The source of a client's call is a `CallSource`, in `client/http/transport.py`. Its `open`
        sends the request, and returns `ResponseSource.open()`.
        """
        try:
            if self._begins_retry() or self._chunks is None:
                assert isinstance(self.source, SyncSource)
                self._close_chunks()
                self.source.call_info.was_sent = True
                self._chunks = self.source.open()
            chunk = next(self._chunks)
        except StopIteration:
            self._engine.receive_end()
        except Exception as error:
            self._receive_error(error)
        else:
            self._engine.receive(chunk)

    def _drain(self) -> None:
        if self._chunks and (seconds := self._drain_time()):
            deadline = monotonic() + seconds
            with contextlib.suppress(Exception):
                while monotonic() < deadline:
                    next(self._chunks)

    def _close_chunks(self) -> None:
        with contextlib.suppress(Exception):
            getattr(self._chunks, "close", lambda: None)()
        self._chunks = None

    def _close_source(self) -> None:
        self._close_chunks()
        with contextlib.suppress(Exception):
            self.source.close()
        self.finish()

    def end_and_close(self, error: BaseException | None) -> None:
        """End a stream whose loop has been left, or could not be started."""
        self._publish_ending(error)
        self._close_source()

    def run(self) -> Message:
        self._claim_or_raise(sync=True)
        deque(self._events(one_by_one=False), maxlen=0)
        return self.result()

    def iterate(self, owner: object) -> Generator[Event, None, None]:
        self._claim_or_raise(sync=True)
        events = self._events(one_by_one=True, owner=owner)
        next(events)
        self._iterator = weakref.ref(events)
        return events

    def start(self, owner: object) -> None:
        self._claim_or_raise(sync=True)
        self._start_thread(owner)

    def _start_thread(self, owner: object) -> None:
        def run() -> None:
            with contextlib.suppress(BaseException):  # `result` raises it again.
                deque(self._events(one_by_one=False, owner=owner), maxlen=0)

        try:
            self.thread = start_thread("llmevents", run)
        except Failure as failure:
            self.end_and_close(failure)
        except BaseException:
            self.cancel()  # The thread may be running, and must let go of the lock.
            self.end_and_close(None)
            raise

    def wait(self, timeout: float | None, owner: object) -> Message:
        if isinstance(self.source, SyncSource) and self.claim():
            self._start_thread(owner)
        if self.thread is threading.current_thread() and not self.ended.is_set:
            raise RuntimeError("result() would wait for ever on the thread that drives the stream")
        if not self.ended.wait(timeout):
            raise TimeoutError(f"the stream is still running after {timeout} s")
        return self.result()

    def close(self) -> None:
        """Cancel the stream, and see to it that it ends, in whichever way it is being driven."""
        self.cancel()
        if isinstance(self.source, SyncSource) and self.claim():
            deque(self._events(one_by_one=False), maxlen=0)
        elif self.thread is threading.current_thread():
            events = self._iterator()
            if isinstance(events, Generator) and not getattr(events, "gi_running", False):
                events.close()
        elif self._claimed.locked():
            if self.thread is None:  # An exception came after the claim, but before the loop began.
                self.end_if_idle()
            self.ended.wait()
        else:
            self.end_if_idle()

    # The loop in a task. `on_loop` is imported late, since it imports asyncio, which is slow.

    async def _aevents(self, one_by_one: bool, owner: object = None) -> AsyncGenerator[Event, None]:
        from llmevents.runtime.on_loop import AsyncReader

        reader = AsyncReader(self.source, self.cancelled)
        self._claim_or_raise(sync=False)
        try:
            try:
                self.thread, self._loop = threading.current_thread(), running_loop()
                self._begin()
                while not self._end_published:
                    if event := self._publish(one_by_one):
                        if self._fatal:
                            self.raise_interrupt()
                        yield event
                        while self._full:
                            await reader.wait_for_room(self._full.pop(), self.time_left())
                    elif not (self._end_published or self.cancelled.is_set):
                        try:
                            self.source.call_info.was_sent = True
                            chunk = await reader.read(self._begins_retry())
                        except StopAsyncIteration:
                            self._engine.receive_end()
                        except Exception as error:
                            self._receive_error(error)
                        else:
                            self._engine.receive(chunk)
                await reader.drain(self._drain_time)
            except BaseException as error:  # The task was cancelled, or its loop was left early.
                self._publish_ending(error)
                if not isinstance(error, Exception):
                    raise
            finally:
                await reader.close()
            for event in self._unyielded:
                yield event
            self.finish()
        except BaseException as error:
            self._publish_ending(error)
            self.finish()
            if not isinstance(error, GeneratorExit):  # If it is, `async with` does the waiting.
                await self._wait_for_handlers(briefly=True)
            raise
        await self._wait_for_handlers(briefly=False)
        self.raise_interrupt()
        if one_by_one:
            self.result()

    def aiterate(self, owner: object) -> AsyncGenerator[Event, None]:
        events = self._aevents(one_by_one=True, owner=owner)
        self._iterator = weakref.ref(events)
        return events

    async def arun(self, owner: object) -> Message:
        await self._arun_unless_claimed()
        try:
            await self._await_end(briefly=False)
        except BaseException:
            self.cancel()
            raise
        return self.result()

    async def aclose(self, *, briefly: bool) -> None:
        """As `close`. With `briefly`, async handlers get only a moment to catch up."""
        self.cancel()
        events = self._iterator()
        if isinstance(events, Generator):
            self.close()
        elif events and not events.ag_running:
            await events.aclose()
        await self._arun_unless_claimed()
        if self.thread is None:
            self.end_if_idle()
        await self._await_end(briefly=briefly)

    async def _arun_unless_claimed(self) -> None:
        if not self._claimed.locked():
            async for _ in self._aevents(one_by_one=False):
                pass

    async def _await_end(self, *, briefly: bool) -> None:
        from llmevents.system.aio import wait_for_latch

        await wait_for_latch(self.ended)
        await self._wait_for_handlers(briefly=briefly)

    async def _wait_for_handlers(self, *, briefly: bool) -> None:
        from llmevents.runtime.on_loop import wait_for_backlog

        if self._backlog:
            self.channel.report_late_errors_to(self.cancel)
            try:
                await wait_for_backlog(self._backlog, briefly=briefly)
            finally:
                self.channel.close()

    # What both loops share

    def claim(self) -> bool:
        """Take the right to drive the stream. False if another caller has taken it."""
        check_for_fork()
        if was_stopped_at_exit():
            self.cancel()
            raise SystemExit  # Otherwise a daemon thread's next call would be sent, and never end.
        if taken := self._claimed.acquire(blocking=False):
            self.go_live()
        return taken

    def _claim_or_raise(self, *, sync: bool) -> None:
        if sync and not isinstance(self.source, SyncSource):
            raise TypeError("this stream's source is async: use `await stream` or `async for`")
        if not self.claim():
            raise RuntimeError(self._used_up)

    def _begin(self) -> None:
        self.channel.report_late_errors_to(self.cancel)
        self.source.start()

    def _begins_retry(self) -> bool:
        """True once after each `retry` event, when the source must be opened again."""
        last = self._engine.last
        if not isinstance(last, Retry) or last is self._retry:
            return False
        self._retry, self._cause = last, None
        return True

    def _receive_error(self, error: Exception) -> None:
        if not self.cancelled.is_set:
            # An exception that our own cancel or deadline has provoked is not shown as the cause.
            if not (self.source.interrupted.is_set or self.time_left() == 0):
                self._note_cause(error)
            self._engine.receive_end(self.source.explain(error))

    def _drain_time(self) -> float:
        """After the end marker, reading a body to its end lets the connection be used again."""
        end = self.channel.end
        return self.source.begin_drain() if end and end.observation.saw_end_marker else 0.0

    def time_left(self) -> float | None:
        """The seconds until `total_timeout`, which a full queue must not hold up."""
        deadline = self.source.deadline
        return None if deadline is None else max(0.0, deadline - monotonic())
