"""The response body, which starts a stream or a run, and cancels it if the browser goes away.

A feed (`feeds.py`) reads the events on a thread or in a task of its own, so the body can wait for
them with a timeout and send a keep-alive comment when none come. Each batch of events passes
through any transforms, and `encoder.py` turns it into one chunk of the response. For a `Run`, the
source of the events is a `RunLoop` (`loop.py`), which also calls the application's function.

`_claim` is a lock that is never released. Whichever comes first, iteration or `close`, acquires it.
If that is `close`, the source has not been started, and `close` itself has to end it.
"""

import contextvars
import logging
import threading
import typing
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable
from time import monotonic
from typing import Literal

from llmevents.bus.pipeline import TICK, Pipeline, Step
from llmevents.delivery import forget_finished_sync_thread
from llmevents.errors import ConfigError, ConfigTypeError, Failure, unknown_name
from llmevents.events import Event
from llmevents.grammar.content import Private
from llmevents.run.run import Run
from llmevents.stream.stream import Stream, driver_of
from llmevents.threads import CleanUp
from llmevents.web.ag_ui import AgUi
from llmevents.web.ai_sdk import AiSdk
from llmevents.web.encoder import Encoder
from llmevents.web.feeds import Batch, TaskFeed, ThreadFeed
from llmevents.web.loop import RunLoop
from llmevents.web.privacy import PrivacyFilter
from llmevents.web.protocol import OwnProtocol, Protocol

ProtocolName = Literal["llmevents", "ag-ui", "ai-sdk"]

_KEEP_ALIVE = b": keep-alive\n\n"
# There is no `connection` header, because WSGI and HTTP/2 forbid it.
_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache, no-transform",
    "x-accel-buffering": "no",
}


class _Events(typing.Protocol):
    def __iter__(self) -> typing.Iterator[Event]: ...
    def cancel(self) -> object: ...


class _AsyncEvents(typing.Protocol):
    def __aiter__(self) -> typing.AsyncIterator[Event]: ...
    def cancel(self) -> object: ...


class SSEBody:
    """A stream or a run as a Server-Sent Events body: an iterable and async iterable of bytes.

    Give it and its `headers` to your framework's streaming response. Nothing happens until it is
    iterated, which it can be once. If it is closed or dropped before its end, as when the browser
    goes away, the stream or run is cancelled. A failure is reported in the body, and never raised.

    Args:
        stream: A `Stream` that has not been started, a `Run` that has not been entered, or any
            iterable or async iterable that has a thread-safe `cancel()`, and gives the events of
            one stream or of one run's tree. A stream's may begin anywhere. A run's may begin after
            `run_start` only if the source has the run's `id`, and the last SSE id as `after`.
        protocol: `"llmevents"` (the events as JSON, with SSE ids), `"ag-ui"`, or `"ai-sdk"` (the
            Vercel AI SDK's UI message stream).
        loop: For a `Run`: your loop, plain or async. The body enters the run, and calls this
            with it.
        through: Transforms, as for `Bus.subscribe`. The body then has no SSE ids to resume from.
        reveal: What to send that is otherwise emptied: any of `"request"`, `"metadata"`,
            `"provider_data"`, `"raw_frames"` and `"errors"`.
        custom: The names of the `custom` events to send. The others stay on the server.
        keep_alive: Seconds of silence before a comment is sent. A WSGI server learns that the
            browser has gone only when a write fails, which takes up to two of these.
        thread_id: AG-UI's `threadId`. By default, the stream's or run's id.
        run_id: AG-UI's `runId`. By default, the stream's or run's id.

    Attributes:
        headers: The response headers, by lower-case name.
    """

    _needs_cancel = False  # `__del__` reads this even if `__init__` has raised.

    def __init__(
        self,
        stream: Run | _Events | _AsyncEvents,
        protocol: ProtocolName = "llmevents",
        *,
        loop: Callable[[Run], object] | None = None,
        through: Iterable[Step] = (),
        reveal: Iterable[Private] = (),
        custom: Iterable[str] = (),
        keep_alive: float = 2.0,
        thread_id: str | None = None,
        run_id: str | None = None,
    ) -> None:
        own_run_id = None
        if isinstance(stream, Run):
            own_run_id, stream = stream.id, RunLoop(stream, loop)
        elif loop is not None:
            raise ConfigTypeError(f"loop= goes with a Run, not with {type(stream).__name__}")
        iterable = isinstance(stream, Iterable | AsyncIterable)
        if not (iterable and callable(getattr(stream, "cancel", None))):
            kind = type(stream).__name__
            raise ConfigTypeError(
                f"expected a Stream, a Run, or an iterable of events with cancel(), not {kind}"
            )
        if not (isinstance(keep_alive, int | float) and 0 < keep_alive <= threading.TIMEOUT_MAX):
            raise ConfigError(f"keep_alive is a number of seconds above 0, not {keep_alive!r}")
        chosen = _protocol_named(protocol, thread_id, run_id)
        self._pipeline = Pipeline(through) if through else None
        if self._pipeline:
            if _resume_point(stream):
                raise ConfigError("a transform needs the whole text, so through= cannot resume")
            chosen.resumes = False
        # The source's last batch is remembered until the transforms hold no more text.
        self._last: Batch | None = None
        self.headers: dict[str, str] = {**_HEADERS, **chosen.headers}
        self._stream = stream
        self._encoder = Encoder(
            chosen, PrivacyFilter(reveal, custom), _resume_point(stream), own_run_id
        )
        self._keep_alive = keep_alive
        self._next_keep_alive = 0.0
        # Handlers run in the web view's context, so that they can see its request and its trace.
        self._context = contextvars.copy_context()
        self._claim = threading.Lock()
        self._feed: ThreadFeed | TaskFeed | None = None
        self._closed = False
        self._clean_up = CleanUp()
        self._needs_cancel = True

    def __iter__(self) -> Generator[bytes, None, None]:
        if not isinstance(self._stream, Iterable):
            raise TypeError("these events are async: use `async for`, under an ASGI server")
        self._begin()
        try:
            feed = self._feed = ThreadFeed(self._stream, self._context)
        except Failure as failure:
            if isinstance(self._stream, Stream) and (driver := driver_of(self._stream)).claim():
                driver.end_and_close(failure)
            elif isinstance(self._stream, RunLoop):
                self._stream.end_unstarted()
            yield self._chunk(Batch(last=True, raised=failure))
            self.close()
            return
        try:
            batch = Batch()
            yield self._chunk(batch)  # This keep-alive makes the server send the headers.
            while not batch.last:
                batch = self._transformed(feed.take(self._timeout()))
                if chunk := self._chunk(batch):
                    yield chunk
        finally:
            self.close()

    async def __aiter__(self) -> AsyncGenerator[bytes, None]:
        self._begin()
        self._context.run(forget_finished_sync_thread)
        feed = self._feed = TaskFeed(self._stream, self._context)
        try:
            batch = Batch()
            yield self._chunk(batch)
            while not batch.last:
                batch = self._transformed(await feed.take(self._timeout()))
                if chunk := self._chunk(batch):
                    yield chunk
        finally:
            self.close()

    def close(self) -> None:
        """Cancel the stream or run, unless it has ended. WSGI servers call this. Safe to repeat."""
        self._closed = True
        try:
            self._cancel()
        finally:
            if self._feed:
                self._feed.release()
        if not self._claim.acquire(blocking=False):
            return
        if isinstance(self._stream, Stream):
            with self._stream:  # This closes the stream's source, and sends no request.
                pass
        elif isinstance(self._stream, RunLoop):
            self._stream.end_unstarted()

    def __del__(self) -> None:
        # ASGI frameworks do not close a body whose browser left before the first chunk.
        if self._needs_cancel:
            self._clean_up.run(self._cancel if self._claim.locked() else self.close)

    def _begin(self) -> None:
        if not self._claim.acquire(blocking=False):
            raise RuntimeError("an SSEBody is read once, and this one has been read or closed")

    def _cancel(self) -> None:
        if self._needs_cancel:
            self._needs_cancel = False
            self._stream.cancel()

    def _timeout(self) -> float:
        left = self._next_keep_alive - monotonic()
        return min(left, TICK) if self._pipeline and self._pipeline.is_holding() else left

    def _transformed(self, batch: Batch) -> Batch:
        if not (pipeline := self._pipeline):
            return batch
        last = self._last = self._last or (batch if batch.last else None)
        events = [made for event in batch.events for made in pipeline.push(event, _log_error)]
        is_cut = self._closed or bool(last and pipeline.has_open_streams())
        events += pipeline.poll(_log_error, everything=is_cut)
        if last and not pipeline.is_holding():
            return Batch(events, last=True, raised=last.raised)
        return Batch(events)

    def _chunk(self, batch: Batch) -> bytes:
        """Return the bytes to send for `batch`, or a keep-alive if one is due.

        A keep-alive is timed from the last bytes that were sent, since some events produce none.
        """
        chunk = self._encoder.encode(batch.events)
        if self._encoder.refused:
            self._cancel()
        if batch.last:
            if self._encoder.ended:
                self._needs_cancel = False
            return chunk + self._encoder.close(batch.raised, cancelled=self._closed)
        now = monotonic()
        if chunk or now >= self._next_keep_alive:
            self._next_keep_alive = now + self._keep_alive
            return chunk or _KEEP_ALIVE
        return b""


def _log_error(error: Exception) -> None:
    logging.getLogger("llmevents.web").error("a transform of an SSEBody raised", exc_info=error)


def _resume_point(source: object) -> tuple[str, int] | None:
    """Return the source's `id` and `after`, if it resumes after an earlier SSE id.

    Events from the middle of a run's tree show neither their run nor their position in it.
    """
    id, after = getattr(source, "id", None), getattr(source, "after", None)
    return (id, after) if isinstance(id, str) and isinstance(after, int) and after >= 0 else None


def _protocol_named(name: str, thread_id: str | None, run_id: str | None) -> Protocol:
    if name not in typing.get_args(ProtocolName):
        raise unknown_name("protocol", name, typing.get_args(ProtocolName))
    if not (isinstance(thread_id, str | None) and isinstance(run_id, str | None)):
        raise ConfigTypeError("thread_id and run_id are strings")
    if name == "ag-ui":
        return AgUi(thread_id, run_id)
    if thread_id or run_id:
        raise ConfigError(f"thread_id and run_id belong to the protocol 'ag-ui', not {name!r}")
    return AiSdk() if name == "ai-sdk" else OwnProtocol()
