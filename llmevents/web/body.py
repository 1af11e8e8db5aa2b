"""The response body, which starts a stream or a run, and cancels it if the browser goes away.

A pump (`pump.py`) runs the source, so the body can wait for events with a timeout, and send a
keep-alive comment when none come. Each batch of events passes through any transforms, and
`encoder.py` turns it into one chunk of the response.

`_claim` is a lock that is never released. Whichever comes first, iteration or `close`, acquires it.
If that is `close`, the source has not been started, and `close` itself has to end it.
"""

import asyncio
import contextvars
import logging
import threading
import time
import typing
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable
from typing import Literal

import attrs

from llmevents import ConfigError, Event, Pipeline, Run, Stage, Stream
from llmevents.content import Private
from llmevents.helpers import ConfigTypeError, unknown_name
from llmevents.system.threads import CleanUp, forget_finished_sync_thread
from llmevents.web.ag_ui import AgUi
from llmevents.web.ai_sdk import AiSdk
from llmevents.web.encoder import Encoder
from llmevents.web.privacy import PrivacyFilter
from llmevents.web.protocol import OwnProtocol, Protocol
from llmevents.web.pump import Pump, RunPump, StreamPump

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


@attrs.define
class _Batch:
    """Some events. The `last` batch may have the exception that ended them."""

    events: list[Event] = attrs.Factory(list)
    last: bool = False
    raised: BaseException | None = None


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
        through: Iterable[Stage] = (),
        reveal: Iterable[Private] = (),
        custom: Iterable[str] = (),
        keep_alive: float = 2.0,
        thread_id: str | None = None,
        run_id: str | None = None,
    ) -> None:
        self._pump = _pump_for(stream, loop)
        if not (isinstance(keep_alive, int | float) and 0 < keep_alive <= threading.TIMEOUT_MAX):
            raise ConfigError(f"keep_alive is a number of seconds above 0, not {keep_alive!r}")
        privacy = PrivacyFilter(reveal, custom)
        is_repeatable = not isinstance(stream, Stream | Run)
        chosen = _protocol_named(protocol, privacy, thread_id, run_id, is_repeatable=is_repeatable)
        self._pipeline = Pipeline(through) if through else None
        if self._pipeline:
            if _resume_point(stream):
                raise ConfigError("a transform needs the whole text, so through= cannot resume")
            chosen.resumes = False
        # The source's last batch is remembered until the transforms hold no more text.
        self._last: _Batch | None = None
        self.headers: dict[str, str] = {**_HEADERS, **chosen.headers}
        self._encoder = Encoder(
            chosen, _resume_point(stream), stream.id if isinstance(stream, Run) else None
        )
        self._keep_alive = keep_alive
        self._next_keep_alive = 0.0
        # Handlers run in the web view's context, so that they can see its request and its trace.
        self._context = contextvars.copy_context()
        self._claim = threading.Lock()
        self._closed = False
        self._clean_up = CleanUp()
        self._needs_cancel = True

    def __iter__(self) -> Generator[bytes, None, None]:
        if self._pump.is_async_only:
            raise TypeError("these events are async: use `async for`, under an ASGI server")
        self._begin()
        try:
            self._context.run(self._pump.start_thread)
            batch = _Batch()
            yield self._chunk(batch)  # This keep-alive makes the server send the headers.
            while not batch.last:
                batch = self._transformed(self._pump.reader.take(self._timeout()))
                if chunk := self._chunk(batch):
                    yield chunk
                if self._last and not batch.last:  # Only the transforms have more.
                    time.sleep(Pipeline.TICK)
        finally:
            self.close()

    async def __aiter__(self) -> AsyncGenerator[bytes, None]:
        self._begin()
        try:
            self._context.run(forget_finished_sync_thread)
            self._context.run(self._pump.start_task)
            batch = _Batch()
            yield self._chunk(batch)
            while not batch.last:
                batch = self._transformed(await self._pump.reader.atake(self._timeout()))
                if chunk := self._chunk(batch):
                    yield chunk
                if self._last and not batch.last:
                    await asyncio.sleep(Pipeline.TICK)
        finally:
            self.close()

    def close(self) -> None:
        """Cancel the stream or run, unless it has ended. WSGI servers call this. Safe to repeat."""
        self._closed = True
        try:
            self._cancel()
        finally:
            self._pump.reader.close()
        if self._claim.acquire(blocking=False):
            self._pump.end_unstarted()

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
            self._pump.source.cancel()

    def _timeout(self) -> float:
        left = self._next_keep_alive - time.monotonic()
        return min(left, Pipeline.TICK) if self._pipeline and self._pipeline.is_holding() else left

    def _transformed(self, taken: list[Event]) -> _Batch:
        batch = _Batch(taken, self._pump.reader.is_exhausted, self._pump.raised)
        if not (pipeline := self._pipeline):
            return batch
        last = self._last = self._last or (batch if batch.last else None)
        events = [made for event in batch.events for made in pipeline.push(event, _log_error)]
        is_cut = self._closed or bool(last and pipeline.has_open_streams())
        events += pipeline.poll(_log_error, everything=is_cut)
        if last and not pipeline.is_holding():
            return _Batch(events, last=True, raised=last.raised)
        return _Batch(events)

    def _chunk(self, batch: _Batch) -> bytes:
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
        now = time.monotonic()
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


def _pump_for(source: object, loop: Callable[[Run], object] | None) -> Pump:
    kind = type(source).__name__
    if isinstance(source, Run):
        return RunPump(source, loop)
    if loop is not None:
        raise ConfigTypeError(f"loop= goes with a Run, not with {kind}")
    if isinstance(source, Stream):
        return StreamPump(source)
    if isinstance(source, Iterable | AsyncIterable) and callable(getattr(source, "cancel", None)):
        return Pump(source)
    raise ConfigTypeError(
        f"expected a Stream, a Run, or an iterable of events with cancel(), not {kind}"
    )


def _protocol_named(
    name: str,
    privacy: PrivacyFilter,
    thread_id: str | None,
    run_id: str | None,
    *,
    is_repeatable: bool,
) -> Protocol:
    if name not in typing.get_args(ProtocolName):
        raise unknown_name("protocol", name, typing.get_args(ProtocolName))
    if not (isinstance(thread_id, str | None) and isinstance(run_id, str | None)):
        raise ConfigTypeError("thread_id and run_id are strings")
    if name == "ag-ui":
        return AgUi(privacy, thread_id, run_id, is_repeatable=is_repeatable)
    if thread_id or run_id:
        raise ConfigError(f"thread_id and run_id belong to the protocol 'ag-ui', not {name!r}")
    return AiSdk(privacy) if name == "ai-sdk" else OwnProtocol(privacy)
