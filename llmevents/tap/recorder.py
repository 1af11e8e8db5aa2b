"""Records one model call of another client. Every library's hook reports to this.

A hook tells a `Recorder` what the application sees, just as the application sees it:

    start       The request is about to be sent. `message_start` is published.
    response    The status and the headers have come.
    data        A read has given these bytes.
    end         A read has found the end of the body.
    failed      Sending or reading has raised.
    closed      The application has stopped reading, or has dropped the response.

The first of the last three ends the call, and later reports are ignored. Events are published on
the application's thread, inside its own call, and nothing here waits for a queue.

Only these are raised into the application: a Stop, a subscriber's fatal error, a Ctrl-C that came
during a report, and with `raise_on_cut` a reply that failed. A fault of ours ends the stream as
failed, or is logged.
"""

import contextlib
import contextvars
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

import attrs

from llmevents.bus.bus import Bus, open_channel
from llmevents.client.tap_guard import Publishing
from llmevents.engine.engine import CallInfo, Engine, new_stream_id
from llmevents.runtime.blocks import BlockScope, block_in_context
from llmevents.runtime.http_errors import MAX_ERROR_BODY, http_error, request_id_of
from llmevents.runtime.pushed import PushedScope
from llmevents.runtime.source import Source
from llmevents.system.threads import CleanUp
from llmevents.tap.breaker import Breaker, TappedScope
from llmevents.tap.inflate import Inflate, inflater
from llmevents.tap.patches import warning_if_unknown
from llmevents.tap.recognise import ModelCall
from llmevents.tap.request_engine import RequestEngine
from llmevents.tap.stored_replies import StoredReplies
from llmevents.values.errors import Failure, StreamError, malformed
from llmevents.values.events import RequestStart
from llmevents.values.hosts import Hosts
from llmevents.values.outcome import ErrorKind
from llmevents.values.policy import Policy

_MAX_FETCH = Policy.DEFAULT.max_message_bytes


@attrs.frozen(eq=False)
class Listener:
    """What one `Tap` asks for, and the calls that are open for it."""

    bus: Bus
    hosts: Hosts
    policy: Policy
    raise_on_cut: bool
    within: str | None
    calls: "weakref.WeakValueDictionary[int, PushedScope]" = attrs.Factory(
        weakref.WeakValueDictionary
    )
    stored: StoredReplies = attrs.Factory(StoredReplies)


# This has the URL to which a call has just been redirected, which need not look like a model's.
redirect: contextvars.ContextVar[tuple[str, ModelCall] | None] = contextvars.ContextVar(
    "redirect", default=None
)
_sending: contextvars.ContextVar[Breaker | None] = contextvars.ContextVar("sending", default=None)


def breaker_of_request() -> Breaker | None:
    """The breaker of the call that this thread is sending, for the hooks that see its socket."""
    return _sending.get()


class TappedStream:
    """The events of one call, for one tap.

    Args:
        is_child: The parent cancels this call and adds up its usage, and its subscribers get it. If
            several taps read one call, this is true for only one of them.
    """

    def __init__(
        self,
        call: ModelCall,
        listener: Listener,
        parent: BlockScope | None,
        breaker: Breaker,
        is_child: bool,
    ) -> None:
        self.policy, self.stored = listener.policy, listener.stored
        self.raise_on_cut = listener.raise_on_cut and not call.operation
        # Work that a run has left behind on a thread is nobody's child, but is still for its user.
        block = parent or block_in_context()
        self.tags = call.tags | (block.metadata if block else {})
        source = Source()
        self.info = source.call_info = CallInfo(
            request=call.request,
            masker=call.masker,
            server=call.server,
            tapped=True,
            was_sent=False,
        )
        model = call.request.model or None
        place: dict[str, Any] = {
            "metadata": self.tags,
            "parent_id": parent.channel.stream_id if parent else None,
            "parent_tool": parent.tool if parent else None,
        }
        self.engine: Engine | RequestEngine
        if call.operation:
            facts = call.operation, call.provider, model, call.server
            start = RequestStart(new_stream_id(), 0, time.time(), *facts, **place)
            self.engine = RequestEngine(start, self.info)
        else:
            self.engine = Engine(
                call.format,
                self.policy,
                None,
                call=self.info,
                provider=call.provider,
                model=model,
                **place,
            )
        channel = open_channel(listener.bus, self.engine.stream_id, call.masker)
        self.scope = listener.calls[id(channel)] = TappedScope(
            source, self.engine, channel, breaker
        )
        if parent and is_child:
            self.scope.parent = parent
            parent.adopt(self.scope)


class Recorder:
    """One HTTP exchange, which each of `streams` publishes for one tap."""

    def __init__(
        self, streams: list[TappedStream], url: str, call: ModelCall, breaker: Breaker
    ) -> None:
        self.breaker = breaker
        self._url, self._call = url, call
        self._streams = streams
        self._is_over = False
        self._reader: int | None = None  # This thread is inside `reading`.
        self._inflate: Inflate | None = None
        self._error: tuple[int, str, Mapping[str, str]] | None = None
        self._error_body = b""
        self._clean_up = CleanUp()

    def start(self) -> "Recorder":
        for stream in self._streams:
            stream.scope.push()
        self.raise_fatal()
        for stream in self._streams:
            stream.info.was_sent = True
        return self

    def __del__(self) -> None:
        self.closed()

    @contextlib.contextmanager
    def sending(self) -> Iterator[None]:
        """The block in which the library sends the request, and waits for the headers."""
        token = _sending.set(self.breaker)
        try:
            with Publishing():
                yield
        except BaseException as error:
            self.failed(error)
            raise
        finally:
            with contextlib.suppress(ValueError):  # A coroutine may be closed in another context.
                _sending.reset(token)

    @contextlib.contextmanager
    def watching(self, library: str) -> Iterator[None]:
        """The block in which a hook takes hold of the response. If it cannot, the call says so."""
        with warning_if_unknown(library):
            try:
                yield
            except Exception:
                self._finish(malformed(f"the tap cannot read {library}'s reply"))
                raise

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Wrap one read. `closed` is ignored inside it, since a library closes on an error too."""
        self.raise_if_stopped()
        try:
            self._reader = threading.get_ident()
            yield
        except BaseException as error:
            self._reader = None
            self.failed(error)
            raise
        self._reader = None

    def follow_generator(self) -> object:
        """Returns a token for the generator that reads the body, which alone may hold it.

        The cycle collector may close that generator while the application still has the response.
        """
        token = set[object]()  # Any object that can be weakly referenced will do.
        self._clean_up = CleanUp(token)
        return token

    def response(self, status: int, reason: str | None, headers: Mapping[str, str]) -> None:
        headers = {name.lower(): value for name, value in headers.items()}
        for stream in self._streams:
            stream.info.request_id = request_id_of(headers)
            if isinstance(stream.engine, RequestEngine):
                stream.engine.status = status
        if not 200 <= status < 300:
            self._error = status, reason or "", headers
        if 300 <= status < 400 and "location" in headers:
            with contextlib.suppress(ValueError):
                redirect.set((path_of(urljoin(self._url, headers["location"])), self._call))
        limit = max((s.policy.max_message_bytes for s in self._streams), default=_MAX_FETCH)
        self._inflate = inflater(headers.get("content-encoding", ""), limit)

    def data(self, data: bytes, *, inflated: bool) -> None:
        """`inflated` says that the library has undone any compression."""
        if data and not self._is_over:
            if self._inflate and not inflated:
                self._take_compressed(self._inflate, data)
            else:
                self._take(data)
        self.raise_if_stopped()
        for stream in self._streams:
            # Every fatal error cancels, and this is cheaper to ask.
            if stream.scope.cancelled.is_set:
                self.raise_fatal()
            if stream.raise_on_cut:
                self._raise_if_cut(stream, is_last=False)

    def _raise_if_cut(self, stream: TappedStream, *, is_last: bool) -> None:
        """Until the body ends, the SDK has its chance to raise its own error for a failure."""
        end = stream.scope.channel.end
        if end is None or (error := end.message.error) is None or self._error:
            return
        if error.kind is ErrorKind.TRUNCATED or (is_last and error.kind is not ErrorKind.LIMIT):
            raise StreamError(error, end.message)

    def _take(self, data: bytes) -> None:
        if self._error:
            self._error_body += data[: MAX_ERROR_BODY - len(self._error_body)]
        else:
            for stream in self._streams:
                stream.scope.push(partial(stream.engine.receive, bytes(data)))

    def _take_compressed(self, inflate: Inflate, data: bytes) -> None:
        pieces = inflate(data)
        while len(self._error_body) < MAX_ERROR_BODY:
            if self._streams and all(stream.scope.ended.is_set for stream in self._streams):
                return
            try:
                piece = next(pieces, None)
            except Exception as error:
                detail = f"the tap cannot inflate the body: {type(error).__name__}: {error}"
                self._finish(malformed(detail))
                return
            if piece is None:
                return
            self._take(piece)

    def end(self) -> None:
        self._finish(None)
        self.raise_fatal()
        for stream in self._streams:
            if stream.raise_on_cut:
                self._raise_if_cut(stream, is_last=True)

    def failed(self, error: BaseException) -> None:
        if isinstance(error, Exception):
            self._finish(Source().explain(error))
            self.raise_if_stopped()
        else:  # The task was cancelled, the generator was closed, or it is Ctrl-C.
            self.closed()

    def closed(self) -> None:
        self.breaker.hold(None)
        if not self._is_over and self._reader != threading.get_ident():
            self._clean_up.run(lambda: self._finish(None, is_closed=True))

    def raise_fatal(self) -> None:
        """Raise a subscriber's fatal error, or a Stop. Every tap's stream then ends."""
        try:
            for stream in self._streams:
                stream.scope.raise_fatal()
            self.breaker.check()
        except BaseException:
            self.cancel()
            raise

    def raise_if_stopped(self) -> None:
        if self.breaker.tripped.is_set:
            self.raise_fatal()

    def cancel(self) -> None:
        self.breaker.finish()
        self._is_over = True
        for stream in self._streams:
            stream.scope.cancel()
            stream.scope.end_if_idle()

    def _finish(self, failure: Failure | None, *, is_closed: bool = False) -> None:
        self.breaker.finish()
        if self.breaker.tripped.is_set:  # However the read has ended, that is why.
            self.cancel()
        if self._is_over:
            return
        if self._error:  # The status tells more than how the reading of its body ended.
            is_closed = False
            failure = Failure(http_error(*self._error, self._error_body), "http_error")
        for stream in self._streams:
            engine = stream.engine
            stream.scope.push(
                engine.receive_close if is_closed else partial(engine.receive_end, failure)
            )
            if end := stream.scope.channel.end:
                stream.stored.note(self._call, end.message, stream.tags)
        self._is_over = True
        for stream in self._streams:
            stream.scope.raise_interrupt()


def path_of(url: str) -> str:
    """Libraries differ in how they write a redirect's URL, but seldom in its path."""
    return unquote(urlsplit(url).path)
