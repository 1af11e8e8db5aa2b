"""Makes the attempts of a `Client`'s call, with requests.

Each `open` makes one attempt. It sends the request (see `opening.py`), waits for the headers, and
returns the body's reader from `response.py`. The bytes go from there straight to the driver,
and only an exception comes back here.

Every wait ends when `interrupted` is set, which a cancel does, or at the call's deadline.
"""

import inspect
import os
import re
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from http.cookiejar import DefaultCookiePolicy
from typing import Any, BinaryIO
from urllib.parse import urlsplit

import attrs
import requests
import urllib3
from requests.adapters import HTTPAdapter

from llmevents.client.call import Call, Prepared
from llmevents.client.http.connections import Adapter, drop_connections
from llmevents.client.http.failures import Cause, Phase, Progress
from llmevents.client.http.opening import Opening
from llmevents.client.http.proxies import may_have_proxy
from llmevents.client.http.response import ResponseSource
from llmevents.client.tap_guard import Publishing
from llmevents.runtime.source import SyncSource
from llmevents.runtime.stream import Stream, driver_of
from llmevents.system.process import on_fork
from llmevents.values.errors import Failure, safe_str
from llmevents.values.masking import header_secrets
from llmevents.values.outcome import ErrorInfo, ErrorKind

_NETWORK_ERRORS = (OSError, urllib3.exceptions.HTTPError)
_PROXY_WORDS = re.compile("Tunnel connection failed|^SOCKS")  # These come with no ProxyError.


class _OwnSession(requests.Session):
    def merge_environment_settings(
        self, url: Any, proxies: Any, stream: Any, verify: Any, cert: Any
    ) -> Any:
        names_bundle = "REQUESTS_CA_BUNDLE" in os.environ or "CURL_CA_BUNDLE" in os.environ
        if may_have_proxy() or (names_bundle and url.startswith("https")):
            return super().merge_environment_settings(url, proxies, stream, verify, cert)
        return {"proxies": self.proxies, "stream": stream, "verify": self.verify, "cert": self.cert}


def new_session(pool_size: int) -> requests.Session:
    session = _OwnSession()
    session.cookies.set_policy(DefaultCookiePolicy(allowed_domains=[]))  # Threads share the jar.
    for scheme in ("http://", "https://"):
        session.mount(scheme, Adapter(pool_maxsize=pool_size))
    return session


# Each twin lives as long as the user's adapter, so clients that share a session share connections.
_twins: "weakref.WeakKeyDictionary[HTTPAdapter, Adapter]" = weakref.WeakKeyDictionary()


def _twin_of(adapter: HTTPAdapter) -> Adapter:
    """Our adapter, with the settings of a user's."""
    if (twin := _twins.get(adapter)) is None:
        twin = Adapter()
        twin.__setstate__(adapter.__getstate__())
        weakref.finalize(adapter, twin.close)
        twin = _twins.setdefault(adapter, twin)
    twin.max_retries = adapter.max_retries
    return twin


@attrs.define(repr=False, eq=False)
class Transport:
    """What the calls of one client share. `is_plain` says that it runs none of the user's code."""

    session: requests.Session
    auth: Any
    is_plain: bool

    def __attrs_post_init__(self) -> None:
        on_fork(self, Transport._after_fork)

    def session_for_call(self) -> requests.Session:
        """The session, or a copy that shares its settings and has our adapter for each plain one.

        A subclass may keep state of its own, so it is used as it is. Its request then cannot be
        broken off before the headers have come, and the call just stops waiting for it.
        """
        if self.is_plain or type(self.session) is not requests.Session:
            return self.session
        session = requests.Session()
        vars(session).update(vars(self.session))
        session.adapters = OrderedDict(self.session.adapters)
        for prefix, adapter in self.session.adapters.items():
            if type(adapter) is HTTPAdapter and "send" not in vars(adapter):
                session.adapters[prefix] = _twin_of(adapter)
        return session

    def _after_fork(self) -> None:
        drop_connections([*self.session.adapters.values(), *_twins.values()])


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
        self._opening: Opening | None = None
        self._response: ResponseSource | None = None

    def open(self) -> Iterator[bytes]:
        self._response = response = None
        if not self.interrupted.wait(self._delay):
            opening = Opening(self._new_progress(), self.call_info.masker, self.deadline)
            self._opening = opening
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
        opening, self._opening = self._opening, None
        if response:
            response.close()
        elif opening and (opening.is_inline or opening.is_over):
            # Ctrl-C came just after the headers. A helper thread that is still sending cleans up.
            for each in opening.responses:
                each.close()

    def _abandon_attempt(self) -> None:
        if self._response:  # A thread may still be reading it.
            self._response.interrupt()

    def _cause_of(self, error: Exception, progress: Progress) -> Cause:
        causes = progress.causes_of(error)
        if isinstance(error, requests.ConnectTimeout):
            progress.phase = Phase.CONNECTING  # The application's own session has not said so.
        elif isinstance(error, requests.ReadTimeout) and progress.phase is Phase.PREPARING:
            progress.phase = Phase.WAITING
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
        session, body = self._transport.session_for_call(), self._body.data if self._body else b""
        options: dict[str, Any] = {"allow_redirects": False, "stream": True}
        if auth := self._auth():
            options["auth"] = auth
        # A subclass whose `request` does not name a timeout may pass one of its own.
        if self._transport.is_plain or "timeout" in inspect.signature(session.request).parameters:
            options["timeout"] = opening.timeouts()
        # A request's hooks replace the session's, so those are passed too.
        hooks = session.hooks.get("response") or []
        options["hooks"] = {
            "response": [opening.note_response, *([hooks] if callable(hooks) else hooks)]
        }
        self.call_info.masker.add(header_secrets(session.headers.items()))
        try:
            with Publishing():
                return session.request(
                    "POST", self._url, data=body, headers=dict(self._headers), **options
                )
        except Exception as error:
            if sent := getattr(getattr(error, "request", None), "headers", None):
                self.call_info.masker.add(header_secrets(sent.items()))
            # A hook such as `raise_for_status` knows less about the error than the response does.
            last = opening.responses[-1] if opening.responses else getattr(error, "response", None)
            if last is not None and not last.ok and getattr(last.request, "body", None) is body:
                return last
            for response in opening.responses:
                opening.enter(Phase.WAITING)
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
