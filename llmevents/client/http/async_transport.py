"""Makes the attempts of an `AsyncClient`'s call, with aiohttp, in the task that drives the stream.

A cancel interrupts that task's `await`, and then `aclose` closes the connection.

aiohttp's own read timeout sets a timer at every read, which costs as much as parsing a token does.
So it is used only until the headers have come. From then on, one timer looks now and then at how
long the current read has waited.
"""

import asyncio
import contextlib
import functools
import math
import os
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from time import monotonic
from typing import Any, Self
from urllib.parse import urlsplit

import requests

from llmevents.client.call import Call, Prepared
from llmevents.client.http.failures import Cause, NoFinalReplyError, Phase, Progress
from llmevents.client.http.proxies import may_have_proxy
from llmevents.client.tap_guard import Publishing
from llmevents.runtime.http_errors import (
    ERROR_BODY_SECONDS,
    MAX_ERROR_BODY,
    error_without_body,
    http_error,
    request_id_of,
)
from llmevents.runtime.source import DRAIN_SECONDS, AsyncSource
from llmevents.values.errors import ConfigError, ConfigTypeError, Failure, needs
from llmevents.values.masking import header_secrets
from llmevents.values.outcome import ErrorInfo

with needs("aiohttp", "AsyncClient"):
    import aiohttp
    import yarl

_MAX_HEADER = 65536  # This is the limit of `http.client`, which `Client` uses.
_UPLOAD_PIECE = 65536  # `idle_timeout` is for each piece of this size.


class AsyncTransport:
    """What the calls of one client share. A session of its own is made for each event loop."""

    def __init__(self, base_url: str, session: aiohttp.ClientSession | None, auth: Any) -> None:
        if not isinstance(session, aiohttp.ClientSession | None):
            raise ConfigTypeError(
                f"session= is an aiohttp.ClientSession, not {type(session).__name__}"
            )
        self.auth = auth
        self._given = session
        self._sessions: dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, Any]] = {}
        # aiohttp's `trust_env` would also read ~/.netrc, and use threads.
        self.proxy = None if session else _proxy_for(base_url)
        uses_tls = "https" in (urlsplit(base_url).scheme, self.proxy and self.proxy.scheme)
        self._tls = _tls_context() if uses_tls and not session else None

    async def session(self) -> aiohttp.ClientSession:
        if self._given:
            return self._given
        loop = asyncio.get_running_loop()
        if loop not in self._sessions:
            lifetime = _session_lifetime(self._tls)
            self._sessions[loop] = await anext(lifetime), lifetime
            # Other threads' loops change the dict too, so it is only ever changed key by key.
            for each in list(self._sessions):
                if each.is_closed():
                    self._sessions.pop(each, None)
        return self._sessions[loop][0]

    async def aclose(self) -> None:
        if held := self._sessions.pop(asyncio.get_running_loop(), None):
            await held[1].aclose()


class _Response(aiohttp.ClientResponse):
    async def start(self, connection: aiohttp.connector.Connection) -> aiohttp.ClientResponse:
        """After a 101, aiohttp would reuse the connection, and the next call get this reply."""
        protocol = connection.protocol
        await super().start(connection)
        if self.status < 200 and protocol is not None:
            protocol.close()
        return self


async def _session_lifetime(tls: ssl.SSLContext | None) -> AsyncGenerator[aiohttp.ClientSession]:
    """Yield a new session, and close it when this generator is closed.

    An event loop closes async generators when it ends and when they are dropped, so the session is
    closed even if the application never calls `aclose`.
    """
    connector = aiohttp.TCPConnector(limit=0, ssl=tls or True)
    jar = aiohttp.DummyCookieJar()
    async with aiohttp.ClientSession(
        connector=connector, cookie_jar=jar, response_class=_Response
    ) as session:
        yield session


def _proxy_for(url: str) -> yarl.URL | None:
    """The proxy that `requests` would use, so that the two clients read the same variables."""
    if not may_have_proxy():
        return None
    proxy = requests.utils.select_proxy(url, requests.utils.get_environ_proxies(url))
    if not proxy:
        return None
    try:
        parsed = yarl.URL(proxy if "://" in proxy else f"http://{proxy}")
    except ValueError:
        raise ConfigError("the proxy variable does not hold a URL") from None
    if parsed.scheme not in ("http", "https"):
        raise ConfigError("aiohttp has only HTTP proxies: pass a session= with a SOCKS connector")
    return parsed


def _tls_context() -> ssl.SSLContext:
    named = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
    path = named or requests.utils.DEFAULT_CA_BUNDLE_PATH
    try:
        return ssl.create_default_context(**{"capath" if os.path.isdir(path) else "cafile": path})  # type: ignore[arg-type]
    except OSError as error:
        raise ConfigError(f"the CA bundle {path} cannot be read: {error}") from None


class AsyncCallSource(Call, AsyncSource):
    """The source of an `AsyncClient`'s call. The first read of each attempt sends the request."""

    def __init__(self, transport: AsyncTransport, prepared: Prepared) -> None:
        super().__init__(prepared)
        self._transport = transport
        self._response: aiohttp.ClientResponse | None = None
        self._content: aiohttp.StreamReader | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._waiting_since: float | None = None

    def aopen(self) -> AsyncIterator[object]:
        self._abandon_attempt()
        return self

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        content = self._content or await self._open()
        self._waiting_since = monotonic()
        try:
            data = await content.readany()
        except aiohttp.ClientError:
            if not (data := _unread(content)):
                raise
        self._waiting_since = None
        if not data:
            raise StopAsyncIteration
        return data

    def begin_drain(self) -> float:
        return DRAIN_SECONDS if self._content and not self._content.is_eof() else 0.0

    async def drain(self) -> None:
        with contextlib.suppress(Exception):
            async with asyncio.timeout(DRAIN_SECONDS):
                while self._content and await self._content.readany():
                    pass

    def close(self) -> None:
        super().close()
        self._abandon_attempt()

    def _abandon_attempt(self) -> None:
        """Close the response. If its body was read to the end, its connection is still reused."""
        if self._timer:
            self._timer.cancel()
        if self._response:
            self._response.close()
        self._response = self._content = self._timer = self._waiting_since = None

    def _cause_of(self, error: Exception, progress: Progress) -> Cause:
        if isinstance(error, TimeoutError):
            return Cause.TIMEOUT
        if not isinstance(error, aiohttp.ClientError | OSError):
            return Cause.OTHER
        if progress.phase is Phase.READING:
            return Cause.BROKEN
        if isinstance(error, aiohttp.ClientProxyConnectionError | aiohttp.ClientHttpProxyError):
            return Cause.PROXY
        return Cause.TLS if isinstance(error, aiohttp.ClientSSLError) else Cause.UNREACHABLE

    async def _open(self) -> aiohttp.StreamReader:
        if self._delay:
            await asyncio.sleep(self._delay)
        progress = self._new_progress()
        async with asyncio.timeout(self.deadline and self.deadline - monotonic()):
            response = self._response = await self._send(progress)
            progress.phase = Phase.READING
            self.call_info.request_id = request_id_of(_joined(response))
            if not 200 <= response.status < 300:
                raise Failure(await _http_error(response), "http_error")
        if response.connection and response.connection.protocol is not None:
            response.connection.protocol.read_timeout = None
        self._content = response.content
        self._check_timeouts()
        return response.content

    async def _send(self, progress: Progress) -> aiohttp.ClientResponse:
        session, proxy = await self._transport.session(), self._transport.proxy
        body = self._body.data if self._body else b""
        url, headers = self._authorised(body)
        self.call_info.masker.add(header_secrets([*session.headers.items(), *headers.items()]))
        if proxy:
            progress.proxy = proxy.host_port_subcomponent
            self.call_info.masker.add([proxy.password or ""])
        timeout = aiohttp.ClientTimeout(
            # `connect` also covers DNS, and the wait for a place in a pool that has a limit.
            connect=None
            if session.connector and session.connector.limit + session.connector.limit_per_host
            else progress.connect_timeout,
            sock_connect=progress.connect_timeout,
            sock_read=progress.idle_timeout,
            ceil_threshold=math.inf,
        )
        progress.phase = Phase.CONNECTING
        try:
            async with asyncio.timeout(None) as scope:
                with Publishing():
                    return await session.post(
                        url,
                        data=_upload(body, progress, scope),
                        headers=headers | {"Content-Length": str(len(body))},
                        proxy=proxy,
                        timeout=timeout,
                        allow_redirects=False,
                        raise_for_status=False,
                        auto_decompress=True,
                        max_line_size=_MAX_HEADER,
                        max_field_size=_MAX_HEADER,
                    )
        except TimeoutError:
            if scope.expired() and progress.phase is Phase.WAITING:
                raise NoFinalReplyError from None
            raise

    def _authorised(self, body: bytes) -> tuple[yarl.URL, dict[str, Any]]:
        """The URL and headers as `Client` would send them, so that the same `auth` serves both."""
        url = _quoted(self._url)
        if not (self._transport.auth or url.raw_user):
            return url, self._headers
        request = requests.PreparedRequest()
        request.prepare_method("POST")
        request.url = str(url)
        request.prepare_headers(self._headers)
        request.body = body
        if isinstance(self._transport.auth, aiohttp.BasicAuth):
            request.prepare_auth(tuple(self._transport.auth)[:2])
        else:
            request.prepare_auth(self._transport.auth)
        return yarl.URL(request.url or "", encoded=True).with_user(None), dict(request.headers)

    def _check_timeouts(self) -> None:
        """Fail the reads if a timeout has passed, and else look again when one next could."""
        now, idle = monotonic(), (self._progress and self._progress.idle_timeout) or math.inf
        due = min((self._waiting_since or now) + idle, self.deadline or math.inf)
        if self._content and due <= now:
            self._content.set_exception(TimeoutError("timed out"))
        elif due < math.inf:
            self._timer = asyncio.get_running_loop().call_later(due - now, self._check_timeouts)


@functools.lru_cache(maxsize=256)
def _quoted(url: str) -> yarl.URL:
    """Quote a URL as requests does. yarl would unquote a Bedrock model's name, which is signed."""
    request = requests.PreparedRequest()
    request.prepare_url(url, None)
    return yarl.URL(request.url or "", encoded=True)


async def _upload(body: bytes, progress: Progress, scope: asyncio.Timeout) -> AsyncIterator[bytes]:
    """Yield the body in pieces, and restart the timeout each time that aiohttp asks for one."""

    def enter(phase: Phase, timeout: float | None) -> None:
        if progress.phase is not Phase.READING:  # A server may answer before it has had everything.
            progress.phase = phase
            with contextlib.suppress(RuntimeError):  # The scope has been left.
                scope.reschedule(timeout and asyncio.get_running_loop().time() + timeout)

    for start in range(0, len(body), _UPLOAD_PIECE):
        enter(Phase.SENDING, progress.idle_timeout)
        yield body[start : start + _UPLOAD_PIECE]
    enter(Phase.WAITING, progress.header_timeout)


def _unread(content: aiohttp.StreamReader) -> bytes:
    """Return the bytes that came before the connection broke, which aiohttp would withhold."""
    error: Any = content.exception()
    content.set_exception(None)  # type: ignore[arg-type]
    data = content.read_nowait()
    content.set_exception(error)
    return data


def _joined(response: aiohttp.ClientResponse) -> Mapping[str, str]:
    """The headers as requests gives them: the values of a repeated one are joined."""
    headers = response.headers
    return requests.structures.CaseInsensitiveDict(
        {n: ", ".join(headers.getall(n)) for n in headers}
    )


async def _http_error(response: aiohttp.ClientResponse) -> ErrorInfo:
    if response.status < 400:
        return error_without_body(response.status, _joined(response))
    body = b""
    with contextlib.suppress(Exception):  # The status alone is still worth reporting.
        async with asyncio.timeout(ERROR_BODY_SECONDS):
            while len(body) < MAX_ERROR_BODY and (data := await response.content.readany()):
                body += data
    return http_error(
        response.status, response.reason or "", _joined(response), body[:MAX_ERROR_BODY]
    )
