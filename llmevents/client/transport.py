"""One call over HTTP: its attempts, its timeouts, and waking it."""

import random
import threading
from collections.abc import Callable, Iterator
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
from llmevents.errors import Failure
from llmevents.masking import Masker, header_secrets
from llmevents.outcome import ErrorInfo, ErrorKind
from llmevents.stream.response import ResponseSource
from llmevents.stream.source import Source
from llmevents.threads import CleanUp, Latch, start_thread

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


def overrides_request(session: requests.Session | None) -> bool:
    """Sessions such as google-auth's add their credentials in their own `request` method."""
    return isinstance(session, requests.Session) and (
        type(session).request is not requests.Session.request
    )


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
        self._closed = Latch()
        self._lock = threading.RLock()
        self._interrupted = Latch()
        self._expired = False
        self._wake: Callable[[], None] | None = None
        self._response: ResponseSource | None = None
        self.masker = masker
        idle = transport.idle_timeout
        self.patience = idle and idle * KEEP_ALIVE_PATIENCE

    def read(self, delay: float) -> Iterator[bytes]:
        response, clean_up = None, CleanUp()
        timeouts = self._transport.connect_timeout, self._transport.idle_timeout, self.patience
        opening = Opening(self.masker, *timeouts)
        try:
            if not self._interrupted.wait(delay) and (response := self._open(opening)):
                for data in response.read(0):
                    if self._interrupted.is_set:
                        break
                    if self.record:
                        _save(data, self.record)
                    yield data
        except Failure as failure:
            if not self._interrupted.is_set:
                raise self._with_hint(failure) from None
        except MemoryError:
            raise
        except Exception as error:
            if not self._interrupted.is_set:
                server = urlsplit(self._url).netloc.rpartition("@")[2]
                failed = describe_failure(error, server, opening, reading=response is not None)
                raise Failure(failed, "read_error") from error
        finally:
            if response:
                clean_up.run(response.close)
        if self._expired:
            detail = f"the call took longer than total_timeout ({self._total_timeout:g} s)"
            raise Failure(ErrorInfo(ErrorKind.TIMEOUT, detail), "read_error")
        if self._interrupted.is_set:  # A woken read looks like the body's end, which it is not.
            raise Failure(ErrorInfo(ErrorKind.CONNECTION, "the call was stopped"), "read_error")

    def retry_delay(self, error: ErrorInfo, attempt: int) -> float | None:
        if attempt > self._transport.max_retries or self._interrupted.is_set:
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
        self._closed.set()
        self._wake = self._response = None
        self._body = b""

    def start_clock(self) -> None:
        if self._total_timeout:
            self.deadline = monotonic() + self._total_timeout
            start_thread("llmevents-deadline", self._expire_in_time)

    def _expire_in_time(self) -> None:
        if not self._closed.wait(self._total_timeout):
            self._expired = True
            self.interrupt()

    def _waking_by(self, wake: Callable[[], None]) -> None:
        with self._lock:
            self._wake = wake
            if self._interrupted.is_set:
                wake()

    def _open(self, opening: Opening) -> ResponseSource | None:
        self.request_id = None
        self._waking_by(opening.abandon)
        response = opening.run(lambda: self._send(opening))
        if response is None:
            return None
        source = self._response = ResponseSource(response)
        self.request_id = source.request_id
        self.masker.add(source.masker.secrets)
        self._waking_by(source.interrupt)
        if self.record and self.record.seekable() and self.record.tell():
            self.record.truncate(self.record.seek(0))
        return source

    def _send(self, opening: Opening) -> requests.Response:
        """Through `Session.request`, which is where some sessions add their credentials."""
        session, body = self._transport.session, self._body
        options: dict[str, Any] = {"allow_redirects": False, "stream": True}
        if auth := self._auth():
            options["auth"] = auth
        if not overrides_request(session):  # One that does may pass a timeout of its own.
            options["timeout"] = opening.connect_timeout, opening.idle_timeout
        prepare_adapters(*session.adapters.values(), session.get_adapter(self._url))
        self.masker.add(header_secrets(session.headers.items()))
        try:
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


def _save(data: bytes, file: BinaryIO) -> None:
    try:
        file.write(data)
    except OSError as error:
        failed = ErrorInfo(ErrorKind.SUBSCRIBER, f"cannot write the recording: {error.strerror}")
        raise Failure(failed, "subscriber_error") from None
