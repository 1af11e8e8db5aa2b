"""Records one model call of another client. Every library's hook reports to this.

A hook tells a `Recorder` what the application sees, just as the application sees it:

    begin       The request is about to be sent. `message_start` is published.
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
import logging
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

import attrs

from llmevents.bus.bus import Bus, open_channel
from llmevents.client.tap_guard import Publishing, is_published
from llmevents.engine.engine import CallInfo, Engine
from llmevents.runtime.blocks import BlockScope, block_in_context
from llmevents.runtime.current import choosing_parent, current_parent
from llmevents.runtime.http_errors import MAX_ERROR_BODY, http_error, request_id_of
from llmevents.runtime.pushed import PushedScope
from llmevents.runtime.source import Source
from llmevents.system.process import check_for_fork
from llmevents.system.threads import CleanUp
from llmevents.tap.breaker import Breaker, TappedScope
from llmevents.tap.inflate import Inflate, inflater
from llmevents.tap.patches import warning_if_unknown
from llmevents.tap.recognise import ModelCall, may_be_model_call, recognise
from llmevents.values.errors import Failure, StreamError, malformed
from llmevents.values.hosts import Hosts
from llmevents.values.masking import server_of
from llmevents.values.message import Message
from llmevents.values.outcome import ErrorInfo, ErrorKind
from llmevents.values.policy import Policy

_log = logging.getLogger("llmevents")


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


listeners: list[Listener] = []  # These are the taps that are installed.
# This has the URL to which a call has just been redirected, which need not look like a model's.
_redirect: contextvars.ContextVar[tuple[str, ModelCall] | None] = contextvars.ContextVar(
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
        self.policy, self.raise_on_cut = listener.policy, listener.raise_on_cut
        source = Source()
        self.info = source.call_info = CallInfo(
            request=call.request,
            masker=call.masker,
            server=call.server,
            tapped=True,
            was_sent=False,
        )
        self.engine = Engine(
            call.format,
            listener.policy,
            None,
            call=self.info,
            provider=call.provider,
            model=call.request.model or None,
            metadata=parent.metadata if parent else None,
            parent_id=parent.channel.stream_id if parent else None,
            parent_tool=parent.tool if parent else None,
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
                self._finish(
                    Engine.receive_end, malformed(f"the tap cannot read {library}'s reply")
                )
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
        if not 200 <= status < 300:
            self._error = status, reason or "", headers
        if 300 <= status < 400 and "location" in headers:
            with contextlib.suppress(ValueError):
                _redirect.set((_path_of(urljoin(self._url, headers["location"])), self._call))
        limit = max(stream.policy.max_message_bytes for stream in self._streams)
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
            if all(stream.scope.ended.is_set for stream in self._streams):
                return
            try:
                piece = next(pieces, None)
            except Exception as error:
                detail = f"the tap cannot inflate the body: {type(error).__name__}: {error}"
                self._finish(Engine.receive_end, malformed(detail))
                return
            if piece is None:
                return
            self._take(piece)

    def end(self) -> None:
        self._finish(Engine.receive_end, None)
        self.raise_fatal()
        for stream in self._streams:
            if stream.raise_on_cut:
                self._raise_if_cut(stream, is_last=True)

    def failed(self, error: BaseException) -> None:
        if isinstance(error, Exception):
            self._finish(Engine.receive_end, Source().explain(error))
            self.raise_if_stopped()
        else:  # The task was cancelled, the generator was closed, or it is Ctrl-C.
            self.closed()

    def closed(self) -> None:
        self.breaker.hold(None)
        if not self._is_over and self._reader != threading.get_ident():
            self._clean_up.run(lambda: self._finish(lambda engine, _: engine.receive_close(), None))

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

    def _finish(self, step: Callable[[Engine, Any], None], failure: Failure | None) -> None:
        self.breaker.finish()
        if self.breaker.tripped.is_set:  # However the read has ended, that is why.
            self.cancel()
        if self._is_over:
            return
        if self._error:  # The status tells more than how the reading of its body ended.
            step = Engine.receive_end
            failure = Failure(http_error(*self._error, self._error_body), "http_error")
        for stream in self._streams:
            stream.scope.push(partial(step, stream.engine, failure))
        self._is_over = True
        for stream in self._streams:
            stream.scope.raise_interrupt()


def is_of_interest(method: str, url: str) -> bool:
    """A quick check, which rules out most requests. `url` may be only a path."""
    return (method == "POST" and may_be_model_call(url)) or _redirect.get() is not None


def begin(method: str, url: object, headers: Mapping[str, object], body: object) -> Recorder | None:
    """Publish the start of a request, if it is a model call that some tap wants.

    `url` and `headers` are the library's own objects, since converting them is slow.

    Raises:
        StreamError: A critical subscriber has raised or would miss the call, so the request must
            not be sent.
        Stopped: The run has been cancelled.
    """
    if is_published():
        return None
    check_for_fork()
    wanted = [each for each in listeners if _is_within(each.within)]
    try:
        call = _call_for(method, str(url), headers, body)
        if call is None:
            return None
        # Two taps on one bus would publish everything twice.
        by_bus = {id(each.bus): each for each in reversed(wanted) if call.server in each.hosts}
        if not (wanted := list(by_bus.values())):
            return None
        if call.missing:
            _refuse_if_critical(wanted, call.missing)
        # A task may have outlived its cancelled run, and is then nobody's child.
        if (block := block_in_context()) and block.is_in_cancelled_run:
            raise block.stop_signal()
        with choosing_parent(current_parent()) as parent:
            # The run's own tap comes first, so that its copy of the call is the run's child.
            wanted.sort(key=lambda each: parent is None or each.bus is not parent.bus)
            breaker = Breaker(parent)
            streams = [
                TappedStream(call, each, parent, breaker, n == 0) for n, each in enumerate(wanted)
            ]
    except StreamError:
        raise
    except Exception as error:  # Its text is not shown, since it may quote a key.
        problem = f"the tap could not read a request: {type(error).__name__}"
        _refuse_if_critical(wanted, problem)
        _log.error("%s. It was sent, and is not published", problem)
        return None
    recorder = Recorder(streams, str(url), call, breaker)
    for stream in streams:
        stream.scope.push()
    recorder.raise_fatal()
    for stream in streams:
        stream.info.was_sent = True
    return recorder


def _is_within(run_id: str | None) -> bool:
    block = block_in_context() if run_id else None
    while block and block.channel.stream_id != run_id:
        block = block.above
    return run_id is None or block is not None


def _refuse_if_critical(wanted: list[Listener], problem: str) -> None:
    if any(r.critical for each in wanted for r in open_channel(each.bus, "").audience()):
        detail = f"{problem}. It was not sent, since a critical subscriber would have missed it"
        raise StreamError(
            ErrorInfo(ErrorKind.SUBSCRIBER, detail), Message("assistant", ())
        ) from None


def _call_for(
    method: str, url: str, headers: Mapping[str, object], body: object
) -> ModelCall | None:
    server, redirect = server_of(url), _redirect.get()
    if redirect:
        _redirect.set(None)
    if not any(server in each.hosts for each in listeners):
        return None
    call = recognise(url, headers, body) if method == "POST" else None
    if call is None and redirect and redirect[0] == _path_of(url):
        return attrs.evolve(redirect[1], server=server)
    return call


def _path_of(url: str) -> str:
    """Libraries differ in how they write a redirect's URL, but seldom in its path."""
    return unquote(urlsplit(url).path)
