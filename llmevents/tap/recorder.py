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

Only a subscriber's fatal error, or a Ctrl-C that came during a report, is ever raised into the
application. A fault of ours ends the stream as failed, or is logged.
"""

import contextlib
import logging
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatch
from typing import Any
from urllib.parse import urlsplit

import attrs

from llmevents.bus.bus import Bus, open_channel
from llmevents.client.publishing import Publishing, is_published
from llmevents.errors import Failure, malformed
from llmevents.masking import server_of
from llmevents.parser.engine import CallInfo, Engine
from llmevents.policy import Policy
from llmevents.process import check_for_fork
from llmevents.stream.http_errors import MAX_ERROR_BODY, http_error, request_id_of
from llmevents.stream.parents import Parent, current_parent
from llmevents.stream.source import Source
from llmevents.stream.stream import Driver, running
from llmevents.tap.inflating import inflater
from llmevents.tap.recognise import ModelCall, may_be_prompt, recognise
from llmevents.threads import CleanUp

_log = logging.getLogger("llmevents")


@attrs.frozen(eq=False)
class Listener:
    """What one `Tap` asks for, and the calls that are open for it."""

    bus: Bus
    hosts: tuple[str, ...] | None
    policy: Policy
    calls: "weakref.WeakValueDictionary[int, PushedDriver]" = attrs.Factory(
        weakref.WeakValueDictionary
    )

    def wants(self, server: str) -> bool:
        hostname = urlsplit(f"//{server}").hostname or ""
        names = server.lower(), hostname, f"[{hostname}]" if ":" in hostname else hostname
        return self.hosts is None or any(_matches(n, host) for host in self.hosts for n in names)


def _matches(name: str, pattern: str) -> bool:
    """`fnmatch` would read the brackets round an IPv6 address as a set of characters."""
    is_ipv6 = pattern.startswith("[") and ":" in pattern.partition("]")[0]
    return fnmatch(name, f"[[]{pattern[1:]}" if is_ipv6 else pattern)


listeners: list[Listener] = []  # These are the taps that are installed.


class PushedDriver(Driver):
    """A driver with no loop of its own: the application reads, and each chunk is pushed in.

    Args:
        is_child: The parent run adds up this call's usage, and the run's subscribers get it. If
            several taps read one call, this is true for only one of them.
    """

    def __init__(
        self, call: ModelCall, listener: Listener, parent: Parent | None, is_child: bool
    ) -> None:
        source = Source()
        source.call_info = CallInfo(
            request=call.request, masker=call.masker, server=call.server, tapped=True
        )
        self.engine = Engine(
            call.format,
            listener.policy,
            None,
            call=source.call_info,
            provider=call.provider,
            model=call.request.model or None,
            metadata=parent.metadata if parent else None,
            parent_id=parent.channel.stream_id if parent else None,
            parent_tool=parent.tool if parent else None,
        )
        channel = open_channel(listener.bus, self.engine.stream_id, call.masker)
        super().__init__(source, self.engine, channel)
        if parent and is_child:
            self.parent = parent
            channel.set_parent(parent.channel)
        running[id(self)] = listener.calls[id(self)] = self
        self._begin()

    def push(self, step: Callable[[Engine, Any], None] | None, value: Any = None) -> None:
        """Call `step(engine, value)`, and publish the events that follow."""
        if self.publishing_thread == threading.get_ident():  # A handler has closed the response.
            self.cancel()
        elif not self._end_published:
            try:
                with self._lock:
                    if step:
                        step(self.engine, value)
                    while self._publish(one_by_one=False):
                        self._full.clear()
            except BaseException as error:
                self._publish_ending(error)
            if self._end_published:
                self._mark_ended()
            elif self.cancelled.is_set:  # Another thread has cancelled it, and found the lock held.
                self.end_if_idle()

    def raise_fatal(self) -> None:
        if self._fatal:
            self.result()

    def cancel(self, fatal: BaseException | None = None) -> None:
        """No loop would notice the cancel, so this publishes the ending itself."""
        super().cancel(fatal)
        self.end_if_idle()


class Recorder:
    """One HTTP exchange, which each of `drivers` publishes for one tap."""

    def __init__(self, drivers: list[PushedDriver]) -> None:
        self._drivers = drivers
        self._is_over = False
        self._reader: int | None = None  # This thread is inside `reading`.
        self._inflate: Callable[[bytes], bytes] | None = None
        self._error: tuple[int, str, Mapping[str, str]] | None = None
        self._error_body = b""
        self._clean_up = CleanUp()

    def __del__(self) -> None:
        self.closed()

    @contextlib.contextmanager
    def sending(self) -> Iterator[None]:
        """The block in which the library sends the request, and waits for the headers."""
        try:
            with Publishing():
                yield
        except BaseException as error:
            self.failed(error)
            raise

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Wrap one read. `closed` is ignored inside it, since a library closes on an error too."""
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
        for driver in self._drivers:
            driver.source.call_info.request_id = request_id_of(headers)
        if not 200 <= status < 300:
            self._error = status, reason or "", headers
        self._inflate = inflater(headers.get("content-encoding", ""))

    def data(self, data: bytes, *, inflated: bool) -> None:
        """`inflated` says that the library has undone any compression."""
        if data and not self._is_over:
            try:
                data = self._inflate(data) if self._inflate and not inflated else data
            except Exception as error:
                detail = f"the tap cannot inflate the body: {type(error).__name__}: {error}"
                self._finish(Engine.receive_end, malformed(detail))
            else:
                if self._error:
                    self._error_body += data[: MAX_ERROR_BODY - len(self._error_body)]
                else:
                    for driver in self._drivers:
                        driver.push(Engine.receive, data if type(data) is bytes else bytes(data))
        for driver in self._drivers:
            if driver.cancelled.is_set:  # Every fatal error cancels, and this is cheaper to ask.
                self.raise_fatal()

    def end(self) -> None:
        self._finish(Engine.receive_end, None)
        self.raise_fatal()

    def failed(self, error: BaseException) -> None:
        if isinstance(error, Exception):
            self._finish(Engine.receive_end, Source().explain(error))
        else:  # The task was cancelled, the generator was closed, or it is Ctrl-C.
            self.closed()

    def closed(self) -> None:
        if not self._is_over and self._reader != threading.get_ident():
            self._clean_up.run(lambda: self._finish(lambda engine, _: engine.receive_close(), None))

    def raise_fatal(self) -> None:
        """Raise a subscriber's fatal error. That ends the read, so every tap's stream ends."""
        try:
            for driver in self._drivers:
                driver.raise_fatal()
        except BaseException:
            self.cancel()
            raise

    def cancel(self) -> None:
        self._is_over = True
        for driver in self._drivers:
            driver.cancel()

    def _finish(self, step: Callable[[Engine, Any], None], failure: Failure | None) -> None:
        if self._is_over:
            return
        if self._error:  # The status tells more than how the reading of its body ended.
            step = Engine.receive_end
            failure = Failure(http_error(*self._error, self._error_body), "http_error")
        for driver in self._drivers:
            driver.push(step, failure)
        self._is_over = True
        for driver in self._drivers:
            driver.raise_interrupt()


def begin(url: object, headers: Mapping[str, object], body: object) -> Recorder | None:
    """Publish the start of a POST, if it is a model call that some tap wants.

    `url` and `headers` are the library's own objects, since converting them is slow.

    Raises:
        StreamError: A critical subscriber has raised, so the request must not be sent.
    """
    if not may_be_prompt(body) or is_published():
        return None
    check_for_fork()
    try:
        server = server_of(str(url))
        # Two taps on one bus would publish everything twice.
        wanted = {id(each.bus): each for each in reversed(listeners) if each.wants(server)}
        call = recognise(str(url), headers.items(), body) if wanted else None
        if call is None:
            return None
        parent = current_parent()
        drivers = [
            PushedDriver(call, each, parent, n == 0) for n, each in enumerate(wanted.values())
        ]
    except Exception as error:  # Its text is not logged, since it may quote a key.
        _log.error("the tap could not read a request, and let it pass: %s", type(error).__name__)
        return None
    recorder = Recorder(drivers)
    for driver in drivers:
        driver.push(None)
    recorder.raise_fatal()
    return recorder
