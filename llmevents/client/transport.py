"""Makes the attempts of a `Client`'s call, with requests.

Each `open` makes one attempt. It sends the request (see `opening.py`), waits for the headers, and
returns the body's reader from `stream/response.py`. The bytes go from there straight to the driver,
and only an exception comes back here.

Every wait ends when `interrupted` is set, which a cancel does, or at the call's deadline.
"""

import re
from collections.abc import Iterator
from http.cookiejar import DefaultCookiePolicy
from typing import Any, BinaryIO
from urllib.parse import urlsplit

import attrs
import requests
import urllib3
from requests.adapters import HTTPAdapter

from llmevents.client.call import Call, Prepared
from llmevents.client.connections import prepare_adapters
from llmevents.client.failures import Cause, Phase, Progress
from llmevents.client.opening import Opening
from llmevents.client.publishing import Publishing
from llmevents.errors import Failure, safe_str
from llmevents.masking import header_secrets
from llmevents.outcome import ErrorInfo, ErrorKind
from llmevents.stream.response import ResponseSource
from llmevents.stream.source import SyncSource
from llmevents.stream.stream import Stream, driver_of

_NETWORK_ERRORS = (OSError, urllib3.exceptions.HTTPError)
_PROXY_WORDS = re.compile("Tunnel connection failed|^SOCKS")  # These come with no ProxyError.


def new_session(pool_size: int) -> requests.Session:
    session = requests.Session()
    session.cookies.set_policy(DefaultCookiePolicy(allowed_domains=[]))  # Threads share the jar.
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(pool_maxsize=pool_size))
    return session


@attrs.frozen(repr=False)
class Transport:
    """What the calls of one client share. `is_plain` says that it runs none of the user's code."""

    session: requests.Session
    auth: Any
    is_plain: bool


def _no_netrc(request: requests.PreparedRequest) -> requests.PreparedRequest:
    """Without some `auth`, `requests` lets ~/.netrc replace our Authorization header."""
    return request


def overrides_request(session: requests.Session | None) -> bool:
    """Sessions such as google-auth's add their credentials in their own `request` method."""
    return isinstance(session, requests.Session) and (
        type(session).request is not requests.Session.request
    )


class CallSource(Call, SyncSource):
    """The source of a `Client`'s call. If `record` is set, the last attempt's body goes to it."""

    def __init__(self, transport: Transport, prepared: Prepared) -> None:
        super().__init__(prepared)
        self.record: BinaryIO | None = None
        self._transport = transport
        self._response: ResponseSource | None = None

    def open(self) -> Iterator[bytes]:
        self._response = response = None
        if not self.interrupted.wait(self._delay):
            opening = Opening(self._new_progress(), self.call_info.masker, self.deadline)
            with self.interrupted.calling(opening.interrupt):
                response = opening.run(lambda: self._send(opening), self._transport.is_plain)
        if response is None:
            raise ConnectionAbortedError("the call was stopped")
        opening.enter(Phase.READING)
        self._response = ResponseSource(response, within=self)
        chunks = self._response.open()
        return _recorded(chunks, self.record) if self.record else chunks

    def begin_drain(self) -> float:
        return self._response.begin_drain() if self._response else 0.0

    def close(self) -> None:
        super().close()
        response, self._response = self._response, None
        if response:
            response.close()

    def _abandon_attempt(self) -> None:
        if self._response:  # A thread may still be reading it.
            self._response.interrupt()

    def _cause_of(self, error: Exception, progress: Progress) -> Cause:
        causes = progress.causes_of(error)
        if isinstance(error, requests.ConnectTimeout):
            progress.phase = Phase.CONNECTING  # An adapter of another kind has not said so.
        if any(_is_network_timeout(cause, is_wrapped=cause is not error) for cause in causes):
            return Cause.TIMEOUT
        is_network = isinstance(error, _NETWORK_ERRORS) and not isinstance(causes[-1], TimeoutError)
        if progress.phase is Phase.READING and is_network:
            return Cause.BROKEN
        names_proxy = _PROXY_WORDS.search(safe_str(error))
        if isinstance(error, requests.exceptions.ProxyError) or names_proxy:
            return Cause.PROXY
        if isinstance(error, requests.exceptions.SSLError):
            return Cause.TLS
        return Cause.UNREACHABLE if isinstance(error, requests.ConnectionError) else Cause.OTHER

    def _send(self, opening: Opening) -> requests.Response:
        """Send the request with `Session.request`, in which some sessions add their credentials."""
        session, body = self._transport.session, self._body.data if self._body else b""
        options: dict[str, Any] = {"allow_redirects": False, "stream": True}
        if auth := self._auth():
            options["auth"] = auth
        if not overrides_request(session):  # One that does may pass a timeout of its own.
            options["timeout"] = opening.timeouts()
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
        """Return the `auth` to pass, if any. Some sessions add credentials only without one."""
        transport, session = self._transport, self._transport.session
        if transport.auth or session.auth:
            return transport.auth
        if urlsplit(self._url).username:
            return requests.utils.get_auth_from_url(self._url)
        has_key = header_secrets(self._headers.items())
        return None if overrides_request(session) and not has_key else _no_netrc


def _is_network_timeout(error: BaseException, *, is_wrapped: bool) -> bool:
    """A signal handler may raise `TimeoutError` too, and that must not be tried again."""
    if isinstance(error, TimeoutError):
        return "timed out" in safe_str(error) or (is_wrapped and not error.args)
    return isinstance(error, requests.Timeout)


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
