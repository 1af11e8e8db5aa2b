"""Passes each request and its reply on, byte for byte, and tells a `Recorder` what went by.

An ending is passed on as it came: if the server drops the connection, so does the proxy. If the
client hangs up, its handler is cancelled, which closes the connection to the server.
"""

import asyncio
import contextlib
import ipaddress
import socket
import urllib.request
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from urllib.parse import urlsplit

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from llmevents.client.tap_guard import Publishing
from llmevents.tap.exchange import begin
from llmevents.tap.recorder import Listener, Recorder
from llmevents.tap.sockets import SocketRecorder
from llmevents.values.errors import Stopped, StreamError

MAX_BODY = 128 * 2**20
# These describe one connection, and not the message that it carries.
_PER_CONNECTION = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"}
_PER_CONNECTION |= {"host", "expect", "proxy-authorization", "proxy-connection"}
_NOT_ADDED = ("Accept", "Accept-Encoding", "Content-Type", "User-Agent")
_BROKEN = (aiohttp.ClientError, OSError)
_DATA = aiohttp.WSMsgType.TEXT, aiohttp.WSMsgType.BINARY
_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


class Forwarder:
    """`names` are those, besides addresses and `localhost`, that a `Host` header may have."""

    def __init__(self, upstream: str, listener: Listener, names: list[str]) -> None:
        self._upstream, self._listener = upstream, listener
        self._names = {"localhost", *map(str.lower, names)}
        parts = urlsplit(upstream)
        is_direct = _is_loopback(parts.hostname) or urllib.request.proxy_bypass(parts.netloc)
        # `trust_env` would also add the keys of `.netrc`.
        self._via = None if is_direct else urllib.request.getproxies().get(parts.scheme)
        self._session: aiohttp.ClientSession

    async def serve(self, sock: socket.socket, closing: "Future[None]") -> None:
        server = web.Server(
            self._handle, handler_cancellation=True, auto_decompress=False, access_log=None
        )
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=30),
            skip_auto_headers=_NOT_ADDED,
            auto_decompress=False,
        ) as self._session:
            listening = await asyncio.get_running_loop().create_server(
                server, sock=sock, backlog=1024
            )
            await asyncio.wrap_future(closing)
            listening.close()
            for connection in server.connections:
                if connection.transport:
                    connection.transport.abort()
            await server.shutdown(1)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.method == "CONNECT" or not request.raw_path.startswith("/"):
            return _refusal(400, "it forwards only paths, and only to its own upstream")
        if not self._is_own_host(request.headers.get("host", "")):
            return _refusal(421, "the Host header is not one of its names")
        url = self._upstream + request.raw_path
        if request.headers.get("upgrade", "").lower() == "websocket":
            return await self._forward_socket(request, url)
        if (body := await _body_of(request)) is None:
            return _refusal(413, f"a request may have {MAX_BODY >> 20} MiB")
        try:
            recorder = begin(request.method, url, request.headers, body, self._listener)
        except StreamError:
            return _refusal(503, "the call could not be recorded, so it was not sent")
        try:
            with _ending_on_stop(recorder):
                return await self._forward(request, url, body, recorder)
        except (*_BROKEN, StreamError, Stopped):
            return _drop(request)
        finally:
            if recorder:
                recorder.closed()

    def _is_own_host(self, header: str) -> bool:
        """A web page can point a name of its own at this address, but it cannot send an address."""
        with contextlib.suppress(ValueError):
            name = urlsplit(f"//{header}").hostname
            return name in self._names or bool(ipaddress.ip_address(name or ""))
        return False

    async def _forward(
        self, request: web.BaseRequest, url: str, body: bytes, recorder: Recorder | None
    ) -> web.StreamResponse:
        sending = self._session.request(
            request.method,
            URL(url, encoded=True),
            headers=_passed_on(request.headers),
            data=body or None,
            allow_redirects=False,
            proxy=self._via,
        )
        try:
            with recorder.sending() if recorder else Publishing():
                reply = await sending
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            return _refusal(502, "its upstream cannot be reached")
        async with reply:
            headers = _passed_on(reply.headers)
            if headers.get("location", "").startswith(f"{self._upstream}/"):
                # The client would otherwise go round the proxy, and leave its key behind.
                path = headers["location"].removeprefix(self._upstream)
                headers["location"] = f"http://{request.host}{path}"
            response = web.StreamResponse(status=reply.status, reason=reply.reason, headers=headers)
            if recorder:
                recorder.response(reply.status, reply.reason, reply.headers)
            await response.prepare(request)
            while data := await _read(reply, recorder):
                await response.write(data)
            await response.write_eof()
        return response

    async def _forward_socket(self, request: web.BaseRequest, url: str) -> web.StreamResponse:
        headers = _passed_on(request.headers)
        own = {k: v for k, v in headers.items() if not k.lower().startswith("sec-websocket-")}
        protocols = request.headers.get("sec-websocket-protocol", "").replace(",", " ").split()
        try:
            with Publishing():
                server = await self._session.ws_connect(
                    URL(url, encoded=True),
                    headers=own,
                    protocols=protocols,
                    max_msg_size=MAX_BODY,
                    proxy=self._via,
                )
        except _BROKEN as error:
            return _refusal(
                max(getattr(error, "status", 502), 400), "its upstream refused the socket"
            )
        chosen = [server.protocol] if server.protocol else []
        client = web.WebSocketResponse(protocols=chosen, max_msg_size=MAX_BODY, compress=False)
        recorder = SocketRecorder(url, request.headers, self._listener)
        async with server:
            await client.prepare(request)
            up = asyncio.create_task(_pump(client, server, recorder.sending))
            down = asyncio.create_task(_pump(server, client, recorder.received))
            try:
                await asyncio.wait([up, down], return_when=asyncio.FIRST_COMPLETED)
                code = down.result() if down.done() else up.result()
                if down.done():
                    recorder.ended(None if code else ConnectionResetError("the socket broke"))
                await client.close(code=code) if code else _drop(request)
            except (*_BROKEN, StreamError, Stopped):
                _drop(request)
            finally:
                up.cancel(), down.cancel()
                recorder.closed()
        return client


def _ending_on_stop(recorder: Recorder | None) -> contextlib.AbstractContextManager[None]:
    """Within the block, `bus.cancel` of the call cancels its handler, from any thread."""
    task, loop = asyncio.current_task(), asyncio.get_running_loop()
    if not (recorder and task):
        return contextlib.nullcontext()

    def cancel() -> None:
        loop.call_soon_threadsafe(task.cancel)

    return recorder.breaker.tripped.calling(cancel)


async def _pump(source: _Socket, target: _Socket, note: Callable[[object], object]) -> int | None:
    """Return the code with which `source` was closed, or `None` if it broke."""
    while (message := await source.receive()).type in _DATA:
        note(message.data)
        await (target.send_str if isinstance(message.data, str) else target.send_bytes)(
            message.data
        )
    return (message.data or 1000) if message.type is aiohttp.WSMsgType.CLOSE else None


async def _read(reply: aiohttp.ClientResponse, recorder: Recorder | None) -> bytes:
    """Bytes are recorded before the client has them, so a call that cannot be logged is cut."""
    if recorder is None:
        return await reply.content.readany()
    with recorder.reading():
        data = await reply.content.readany()
    recorder.data(data, inflated=False)
    if not data or reply.content.at_eof():  # The client may hang up as soon as it has it all.
        recorder.end()
    return data


async def _body_of(request: web.BaseRequest) -> bytes | None:
    if (request.content_length or 0) > MAX_BODY:
        return None
    if request.headers.get("expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    body = bytearray()
    async for data in request.content.iter_any():
        body += data
        if len(body) > MAX_BODY:
            return None
    return bytes(body)


def _passed_on(headers: Mapping[str, str]) -> CIMultiDict[str]:
    return CIMultiDict(pair for pair in headers.items() if pair[0].lower() not in _PER_CONNECTION)


def _refusal(status: int, why: str) -> web.Response:
    error = {"type": "proxy_error", "message": f"llmevents proxy: {why}"}
    response = web.json_response({"error": error}, status=status)
    response.force_close()
    return response


def _drop(request: web.BaseRequest) -> web.Response:
    """Close the connection once what has been written is sent. The response is never written."""
    if request.transport:
        request.transport.close()
    return web.Response(status=502)


def _is_loopback(host: str | None) -> bool:
    with contextlib.suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    return False
