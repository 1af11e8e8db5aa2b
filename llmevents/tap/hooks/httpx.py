"""The hook for httpx and httpx2, which are built alike.

It wraps the clients' private `_send_single_request`, which every request passes, whatever its
transport. The body's bytes are still compressed there. To stop a call before its headers, it
also takes the socket from httpcore's connection.
"""

import contextlib
import functools
import importlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any

from llmevents.tap.breaker import Breaker
from llmevents.tap.exchange import begin, is_of_interest
from llmevents.tap.patches import Method, patch, require
from llmevents.tap.recorder import Recorder, breaker_of_request

_SEND = "_send_single_request"


def install(library: str) -> None:
    httpx = importlib.import_module(library)
    for client, wrap in ((httpx.Client, _wrap_sync), (httpx.AsyncClient, _wrap_async)):
        require(getattr(client, _SEND), "request")
        patch(client, _SEND, functools.partial(wrap, httpx))
    connection = importlib.import_module(library.replace("httpx", "httpcore")).HTTP11Connection
    # A pool may offer a connection to several requests. By this method, it is one request's own.
    patch(connection, "_send_request_headers", _wrap_connection)


def _wrap_connection(handle: Method) -> Method:
    def tapped(connection: Any, *args: Any, **options: Any) -> Any:
        if breaker := breaker_of_request():
            _hold(breaker, getattr(connection, "_network_stream", None))
        return handle(connection, *args, **options)

    return tapped


def _hold(breaker: Breaker, network_stream: Any) -> None:
    if network_stream and (sock := network_stream.get_extra_info("socket")):
        breaker.hold_socket(sock)


def _wrap_sync(httpx: Any, send: Method) -> Method:
    body_class = type("TappedStream", (_SyncBody, httpx.SyncByteStream), {})

    def tapped(client: Any, request: Any, *args: Any, **options: Any) -> Any:
        if not (recorder := _begin(httpx, request)):
            return send(client, request, *args, **options)
        with recorder.sending():
            response = send(client, request, *args, **options)
        _watch(httpx, response, recorder, body_class)
        return response

    return tapped


def _wrap_async(httpx: Any, send: Method) -> Method:
    body_class = type("TappedStream", (_AsyncBody, httpx.AsyncByteStream), {})

    async def tapped(client: Any, request: Any, *args: Any, **options: Any) -> Any:
        if not (recorder := _begin(httpx, request)):
            return await send(client, request, *args, **options)
        with recorder.sending():
            response = await recorder.breaker.wait_for(send(client, request, *args, **options))
        _watch(httpx, response, recorder, body_class)
        return response

    return tapped


def _begin(httpx: Any, request: Any) -> Recorder | None:
    if not is_of_interest(request.method, request.url.path):
        return None
    try:
        body = request.content
    except httpx.RequestNotRead:  # After a redirect, the bytes are only in the request's stream.
        stream = request.stream
        body = b"".join(stream) if isinstance(stream, httpx.ByteStream) else stream
    return begin(request.method, request.url, request.headers, body)


def _watch(httpx: Any, response: Any, recorder: Recorder, body_class: type) -> None:
    with recorder.watching(httpx.__name__):
        recorder.response(response.status_code, response.reason_phrase, response.headers)
        recorder.breaker.hold(None)
        if not response.is_closed:
            if response.http_version.startswith("HTTP/1"):  # Later versions share a connection.
                _hold(recorder.breaker, response.extensions.get("network_stream"))
            response.stream = body_class(response.stream, recorder)
            return
    # A mock's or a cache's response has been read already.
    with contextlib.suppress(httpx.ResponseNotRead):
        recorder.data(response.content, inflated=True)
        recorder.end()


class _Body:
    def __init__(self, stream: Any, recorder: Recorder) -> None:
        self._stream = stream
        self._recorder = recorder

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_stream"), name)


class _SyncBody(_Body):
    def __iter__(self) -> Iterator[bytes]:
        _token = self._recorder.follow_generator()
        try:
            try:
                for data in self._stream:
                    self._recorder.data(data, inflated=False)
                    yield data
            except BaseException as error:
                self._recorder.failed(error)
                raise
            self._recorder.end()
        finally:
            if self._recorder.breaker.tripped.is_set:  # The pool would keep the dead connection.
                self._stream.close()

    def close(self) -> None:
        try:
            self._recorder.closed()
        finally:
            self._stream.close()


class _AsyncBody(_Body):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = aiter(self._stream)
        breaker = self._recorder.breaker
        try:
            while (data := await breaker.wait_for(anext(chunks, None))) is not None:
                self._recorder.data(data, inflated=False)
                yield data
        except BaseException as error:
            self._recorder.failed(error)
            raise
        finally:
            if isinstance(chunks, AsyncGenerator):
                await chunks.aclose()
            if breaker.tripped.is_set:
                await self._stream.aclose()
        self._recorder.end()

    async def aclose(self) -> None:
        try:
            self._recorder.closed()
        finally:
            await self._stream.aclose()
