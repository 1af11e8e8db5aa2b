"""One call over HTTP, as a source: its attempts, when to retry, and its total timeout.

Each `open` makes one attempt. It sends the request from a thread of its own (see `opening.py`),
waits for the headers, and returns the body's reader from `stream/response.py`. The bytes go from
there straight to the driver, and only an exception comes back here, to `explain`.

Whether and when to retry is decided in `_prepare_retry`. The engine calls it when an attempt fails
before any content, and marks the error as not retryable if the reply has already been billed. After
the `retry` event, the driver calls `open` again.

Every wait ends when `interrupted` is set, which a cancel does, and so does the deadline's thread.
"""

import random
from collections.abc import Iterator
from http.cookiejar import DefaultCookiePolicy
from time import monotonic
from typing import Any, BinaryIO
from urllib.parse import urlsplit

import attrs
import requests
from requests.adapters import HTTPAdapter

from llmevents.client.connections import prepare_adapters
from llmevents.client.failures import describe_failure
from llmevents.client.opening import Opening
from llmevents.client.publishing import Publishing
from llmevents.client.wire import Body
from llmevents.errors import Failure
from llmevents.masking import Masker, header_secrets
from llmevents.outcome import ErrorInfo, ErrorKind
from llmevents.parser.engine import CallInfo
from llmevents.request import Request
from llmevents.stream.response import ResponseSource
from llmevents.stream.source import SyncSource
from llmevents.stream.stream import Stream, driver_of
from llmevents.threads import Latch, start_thread

MAX_RETRY_AFTER = 120.0  # A longer wait is the application's to decide on.
KEEP_ALIVE_FACTOR = 10  # Keep-alives alone may hold a call for this many times `idle_timeout`.


def new_session(pool_size: int) -> requests.Session:
    session = requests.Session()
    session.cookies.set_policy(DefaultCookiePolicy(allowed_domains=[]))  # Threads share the jar.
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(pool_maxsize=pool_size))
    return session


@attrs.frozen(kw_only=True, repr=False)
class Transport:
    """What the calls of one client share."""

    session: requests.Session
    auth: Any
    max_retries: int
    connect_timeout: float | None
    idle_timeout: float | None


def _no_netrc(request: requests.PreparedRequest) -> requests.PreparedRequest:
    """Without some `auth`, `requests` lets ~/.netrc replace our Authorization header."""
    return request


def overrides_request(session: requests.Session | None) -> bool:
    """Sessions such as google-auth's add their credentials in their own `request` method."""
    return isinstance(session, requests.Session) and (
        type(session).request is not requests.Session.request
    )


class CallSource(SyncSource):
    """`request` is for `message_start`. If `record` is set, the last attempt's body goes to it."""

    sends_request = True

    def __init__(
        self,
        transport: Transport,
        request: Request,
        url: str,
        headers: dict[str, str],
        body: Body,
        total_timeout: float | None,
        masker: Masker,
    ) -> None:
        super().__init__()
        idle = transport.idle_timeout
        keep_alive = idle and idle * KEEP_ALIVE_FACTOR
        self.call_info = CallInfo(request=request, masker=masker, keep_alive_timeout=keep_alive)
        self.call_info.reply_data = body.reply_data
        self.call_info.server = urlsplit(url).netloc.rpartition("@")[2]
        self.record: BinaryIO | None = None
        self._transport = transport
        self._url = url
        self._headers = headers
        self._body: Body | None = body
        self._retries_left = transport.max_retries
        self._total_timeout = total_timeout
        self._closed = Latch()
        self._timed_out = False
        self._delay = 0.0
        self._opening: Opening | None = None
        self._response: ResponseSource | None = None

    def start(self) -> None:
        self.call_info.prepare_retry = self._prepare_retry
        if self._total_timeout:
            self.deadline = monotonic() + self._total_timeout
            start_thread("llmevents-deadline", self._interrupt_at_deadline)

    def open(self) -> Iterator[bytes]:
        timeouts = self._transport.connect_timeout, self._transport.idle_timeout
        opening = self._opening = Opening(
            self.call_info.masker, *timeouts, self.call_info.keep_alive_timeout
        )
        self._response = response = None
        if not self.interrupted.wait(self._delay):
            self.call_info.request_id = None
            with self.interrupted.calling(opening.interrupt):
                response = opening.run(lambda: self._send(opening))
        if response is None:
            raise ConnectionAbortedError("the call was stopped")
        self._response = ResponseSource(response, within=self)
        chunks = self._response.open()
        return _recorded(chunks, self.record) if self.record else chunks

    def explain(self, error: Exception) -> Failure:
        if self._timed_out:
            detail = f"the call took longer than total_timeout ({self._total_timeout:g} s)"
            return Failure(ErrorInfo(ErrorKind.TIMEOUT, detail), "read_error")
        if isinstance(error, Failure | MemoryError) or self._opening is None:
            return self._with_hint(super().explain(error))
        server = self.call_info.server or ""
        reading = self._response is not None
        return Failure(
            describe_failure(error, server, self._opening, reading=reading), "read_error"
        )

    def begin_drain(self) -> float:
        return self._response.begin_drain() if self._response else 0.0

    def close(self) -> None:
        self._closed.set()
        response, self._response, self._opening, self._body = self._response, None, None, None
        self.call_info.prepare_retry = None  # It is a bound method, which makes a reference cycle.
        if response:
            response.close()

    def _prepare_retry(self, error: ErrorInfo, attempt: int) -> float | None:
        """Give up this attempt, and return the seconds until the next. `None` if there is none."""
        if self.interrupted.is_set:
            return None
        if self._body and self._body.amend_for(error):
            delay = 0.0  # It is another request, so it neither waits nor counts as a retry.
        elif error.retryable and self._retries_left:
            self._retries_left -= 1
            backoff = round(min(0.5 * 2 ** min(attempt - 1, 4), 8) * random.uniform(0.75, 1), 3)
            delay = backoff if error.retry_after is None else error.retry_after
        else:
            return None
        if delay > MAX_RETRY_AFTER or (self.deadline and monotonic() + delay > self.deadline):
            return None
        # The error may have come in mid-body, and a thread may still be reading.
        if self._response:
            self._response.interrupt()
        self._delay = delay
        return delay

    def _interrupt_at_deadline(self) -> None:
        if not self._closed.wait(self._total_timeout):
            self._timed_out = True
            self.interrupted.set()

    def _send(self, opening: Opening) -> requests.Response:
        """Through `Session.request`, which is where some sessions add their credentials."""
        session, body = self._transport.session, self._body.data if self._body else b""
        options: dict[str, Any] = {"allow_redirects": False, "stream": True}
        if auth := self._auth():
            options["auth"] = auth
        if not overrides_request(session):  # One that does may pass a timeout of its own.
            options["timeout"] = opening.connect_timeout, opening.idle_timeout
        prepare_adapters(*session.adapters.values(), session.get_adapter(self._url))
        self.call_info.masker.add(header_secrets(session.headers.items()))
        try:
            with Publishing():
                return session.request(
                    "POST", self._url, data=body, headers=dict(self._headers), **options
                )
        except Exception:
            # A hook such as `raise_for_status` knows less about the error than the response does.
            last = opening.responses[-1] if opening.responses else None
            if last is not None and not last.ok and getattr(last.request, "body", None) is body:
                return last
            for response in opening.responses:
                response.close()
            raise

    def _auth(self) -> Any:
        """`None` leaves it to the session. Some add credentials only if no `auth` is given."""
        transport, session = self._transport, self._transport.session
        if transport.auth or session.auth:
            return transport.auth
        if urlsplit(self._url).username:
            return requests.utils.get_auth_from_url(self._url)
        has_key = header_secrets(self._headers.items())
        return None if overrides_request(session) and not has_key else _no_netrc

    def _with_hint(self, failure: Failure) -> Failure:
        error = failure.error
        hint = {
            401: "check the key",
            404: f"check the model and base_url; this was POST {urlsplit(self._url).path}",
        }.get(error.status or 0)
        if hint:
            failure.error = attrs.evolve(error, detail=f"{error.detail} ({hint})")
        return failure


def _recorded(chunks: Iterator[bytes], file: BinaryIO) -> Iterator[bytes]:
    if file.seekable() and file.tell():  # It holds an earlier attempt.
        file.truncate(file.seek(0))
    for data in chunks:
        try:
            file.write(data)
        except OSError as error:
            detail = f"cannot write the recording: {error.strerror}"
            raise Failure(ErrorInfo(ErrorKind.SUBSCRIBER, detail), "subscriber_error") from None
        yield data


def record_body(stream: Stream, file: BinaryIO) -> None:
    """Copy the response body of a client's stream to `file`, for `llmevents chat --record`."""
    source = driver_of(stream).source
    assert isinstance(source, CallSource)
    source.record = file
