"""One call over HTTP: its attempts, its timeouts, and waking it."""

import random
import re
import threading
from collections.abc import Callable, Iterator
from http.cookiejar import DefaultCookiePolicy
from time import monotonic
from typing import Any, BinaryIO
from urllib.parse import urlsplit

import attrs
import requests
from requests.adapters import HTTPAdapter

from llmevents.client.opening import Opening, watch_pool
from llmevents.errors import Failure
from llmevents.masking import Masker, header_secrets
from llmevents.outcome import ErrorInfo, ErrorKind
from llmevents.sources.base import Source
from llmevents.sources.response import ResponseSource

MAX_RETRY_AFTER = 120.0  # A longer wait is the application's to decide on.
KEEP_ALIVE_PATIENCE = 10  # Times `idle_timeout`.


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


def _refuse_redirect(response: requests.Response, **_: Any) -> None:
    """Even when told not to follow one, `requests` reads a redirect's body with no limit."""
    if response.is_redirect:
        response.headers["x-refused-location"] = response.headers.pop("location")


class CallSource(Source):
    def __init__(
        self,
        transport: Transport,
        url: str,
        headers: dict[str, str],
        body: bytes,
        total_timeout: float | None,
        masker: Masker,
    ) -> None:
        self._transport = transport
        self._url = url
        self._headers = headers
        self._body = body
        self._total_timeout = total_timeout
        self._timer: threading.Timer | None = None
        self._lock = threading.RLock()
        self._interrupted = threading.Event()
        self._expired = False
        self._wake: Callable[[], None] | None = None
        self._response: ResponseSource | None = None
        self.masker = masker
        idle = transport.idle_timeout
        self.patience = idle and idle * KEEP_ALIVE_PATIENCE

    def read(self, delay: float) -> Iterator[bytes]:
        response = None
        try:
            if not self._interrupted.wait(delay) and (response := self._open()):
                for data in response.read(0):
                    if self._interrupted.is_set():
                        break
                    if self.record:
                        _save(data, self.record)
                    yield data
        except Exception as error:
            if not self._interrupted.is_set():
                raise self._failure(error, reading=response is not None) from (
                    None if isinstance(error, Failure) else error
                )
        finally:
            if response:
                response.close()
        if self._expired:
            detail = f"the call took longer than total_timeout ({self._total_timeout:g} s)"
            raise Failure(ErrorInfo(ErrorKind.TIMEOUT, detail), "read_error")
        if self._interrupted.is_set():  # A woken read looks like the body's end, which it is not.
            raise Failure(ErrorInfo(ErrorKind.CONNECTION, "the call was stopped"), "read_error")

    def retry_delay(self, error: ErrorInfo, attempt: int) -> float | None:
        if attempt > self._transport.max_retries or self._interrupted.is_set():
            return None
        delay = error.retry_after
        if delay is None:
            delay = round(min(0.5 * 2 ** min(attempt - 1, 4), 8) * random.uniform(0.75, 1), 3)
        if delay > MAX_RETRY_AFTER or (self.deadline and monotonic() + delay > self.deadline):
            return None
        return delay

    def interrupt(self) -> None:
        self._interrupted.set()
        self.abandon()

    def abandon(self) -> None:
        with self._lock:
            if self._wake:
                self._wake()

    def linger(self) -> float:
        return self._response.linger() if self._response else 0.0

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._wake = self._response = None
        self._body = b""

    def start_clock(self) -> None:
        if self._total_timeout:
            self.deadline = monotonic() + self._total_timeout
            self._timer = threading.Timer(self._total_timeout, self._expire)
            self._timer.name, self._timer.daemon = "llmevents-deadline", True
            self._timer.start()

    def _expire(self) -> None:
        self._expired = True
        self.interrupt()

    def _waking_by(self, wake: Callable[[], None]) -> None:
        with self._lock:
            self._wake = wake
            if self._interrupted.is_set():
                wake()

    def _open(self) -> ResponseSource | None:
        opening = Opening()
        self.request_id = None
        self._waking_by(opening.abandon)
        response = opening.run(self._send)
        if response is None:
            return None
        source = self._response = ResponseSource(response)
        self.request_id = source.request_id
        self._waking_by(source.interrupt)
        if self.record and self.record.seekable() and self.record.tell():
            self.record.truncate(self.record.seek(0))
        return source

    def _send(self) -> requests.Response:
        transport, session = self._transport, self._transport.session
        in_url = urlsplit(self._url).username and requests.utils.get_auth_from_url(self._url)
        request = requests.Request(
            "POST",
            self._url,
            self._headers,
            data=self._body,
            auth=transport.auth or session.auth or in_url or _no_netrc,
            hooks={"response": [*session.hooks["response"], _refuse_redirect]},
        )
        prepared = session.prepare_request(request)
        self.masker.add(header_secrets(prepared.headers.items()))  # `auth` may have made one.
        settings: Any = session.merge_environment_settings(self._url, {}, True, None, None)
        watch_pool(session, prepared, settings)
        timeout: Any = transport.connect_timeout, transport.idle_timeout
        return session.send(prepared, timeout=timeout, allow_redirects=False, **settings)

    def _failure(self, error: Exception, *, reading: bool) -> Failure:
        if isinstance(error, Failure):
            return self._with_hint(error)
        transport, server = self._transport, urlsplit(self._url).netloc.rpartition("@")[2]
        causes = list(_causes(error))
        reason = re.sub(r"^\[.*?\] ", "", str(causes[-1])) or type(causes[-1]).__name__
        kind, retryable = ErrorKind.CONNECTION, True
        if isinstance(error, requests.ConnectTimeout):
            kind = ErrorKind.TIMEOUT
            detail = (
                f"no connection to {server} within connect_timeout ({transport.connect_timeout} s)"
            )
        elif any(isinstance(cause, TimeoutError) for cause in causes):
            kind = ErrorKind.TIMEOUT
            detail = f"{server} was silent for idle_timeout ({transport.idle_timeout} s)"
        elif reading:
            detail = f"the connection to {server} broke: {reason}"
        elif isinstance(error, requests.exceptions.SSLError):
            retryable = any(isinstance(cause, ConnectionError) for cause in causes)
            retryable = retryable or "EOF" in reason
            detail = f"TLS with {server} failed: {reason}. Check base_url and REQUESTS_CA_BUNDLE"
        elif isinstance(error, requests.ConnectionError):
            detail = f"cannot reach {server}: {reason}. Is the server up, and base_url right?"
        else:
            retryable, detail = False, f"the request was not sent: {type(error).__name__}: {error}"
        return Failure(ErrorInfo(kind, detail, retryable=retryable), "read_error")

    def _with_hint(self, failure: Failure) -> Failure:
        error = failure.error
        hint = {
            401: "check the key",
            404: f"check the model and base_url; this was POST {urlsplit(self._url).path}",
        }.get(error.status or 0)
        if hint:
            failure.error = attrs.evolve(error, detail=f"{error.detail} ({hint})")
        return failure


def _save(data: bytes, file: BinaryIO) -> None:
    try:
        file.write(data)
    except OSError as error:
        failed = ErrorInfo(ErrorKind.SUBSCRIBER, f"cannot write the recording: {error.strerror}")
        raise Failure(failed, "subscriber_error") from None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(10):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__
