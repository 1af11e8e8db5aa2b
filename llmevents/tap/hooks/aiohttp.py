"""The hook for aiohttp 3.13 and later.

It wraps the private `ClientSession._request` only to add a middleware, which is aiohttp's own way
to see each request as it is sent. The response's `content` is replaced with a proxy that reports
reads.
"""

import asyncio
import weakref
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp

from llmevents.client.tap_guard import Publishing, is_published
from llmevents.system.aio import threadsafe
from llmevents.tap.exchange import begin
from llmevents.tap.patches import Method, UnknownVersionError, patch, require, warning_if_unknown
from llmevents.tap.recognise import may_be_model_call
from llmevents.tap.recorder import Recorder

_SEND = "_request"
_REREADABLE = (aiohttp.BytesPayload, aiohttp.BytesIOPayload)
_OWN_MIDDLEWARES = "_middlewares"


def install(library: str) -> None:
    require(getattr(aiohttp.ClientSession, _SEND), "method", "str_or_url", "middlewares")
    if _OWN_MIDDLEWARES not in aiohttp.ClientSession.ATTRS:
        raise UnknownVersionError(f"ClientSession has no {_OWN_MIDDLEWARES}")
    patch(aiohttp.ClientSession, _SEND, _wrap)


def _wrap(send: Method) -> Method:
    async def tapped(session: Any, method: str, str_or_url: Any, **options: Any) -> Any:
        # The URL may be relative to the session's base, and so lack its first slash.
        if not may_be_model_call(method.upper(), f"/{str_or_url}") or is_published():
            return await send(session, method, str_or_url, **options)
        inflates = options.get("auto_decompress")
        middleware = _Middleware(session.auto_decompress if inflates is None else inflates)
        own = options.get("middlewares")
        options["middlewares"] = (
            *(getattr(session, _OWN_MIDDLEWARES) if own is None else own),
            middleware,
        )
        try:
            return await send(session, method, str_or_url, **options)
        except BaseException as error:
            if middleware.interrupted:
                middleware.interrupted.failed(error)
            raise

    return tapped


class _Middleware:
    """It comes last, so that it sees the request as the application's own have left it.

    Attributes:
        interrupted: A call that `CancelledError` has stopped. aiohttp's timeouts work that way too,
            so only the exception that the application gets can tell which it was.
    """

    def __init__(self, inflates: bool) -> None:
        self._inflates = inflates
        self.interrupted: Recorder | None = None

    async def __call__(self, request: Any, send: Callable[[Any], Awaitable[Any]]) -> Any:
        body = request.body or None
        with warning_if_unknown("aiohttp"):
            if request.method == "POST" and isinstance(request.body, _REREADABLE):
                body = await request.body.as_bytes()
        if not (recorder := begin(request.method, request.url, request.headers, body)):
            return await send(request)
        try:
            with Publishing():
                response = await recorder.breaker.wait_for(send(request))
        except asyncio.CancelledError:
            self.interrupted = recorder
            raise
        except BaseException as error:
            recorder.failed(error)
            raise
        with recorder.watching("aiohttp"):
            recorder.response(response.status, response.reason, response.headers)
            response.content = _Content(response.content, recorder, self._inflates)
            # aiohttp returns a connection to its pool unasked, so only the response may close it.
            held = weakref.ref(response)
            recorder.breaker.hold(threadsafe(asyncio.get_running_loop(), lambda: _close(held())))
        return response


def _close(response: Any) -> None:
    if response is not None:
        response.close()


def _reported(name: str) -> Method:
    async def read(self: "_Content", *args: Any, **options: Any) -> Any:
        return await self.report(getattr(self.reader, name)(*args, **options))

    return read


class _Content:
    """Stands for a `StreamReader`, whose slots leave no room for a wrapper on the reader itself."""

    def __init__(self, reader: Any, recorder: Recorder, inflated: bool) -> None:
        self.reader = reader
        self._recorder = recorder
        self._inflated = inflated

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("reader"), name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.reader)

    read, readany, readchunk = map(_reported, ("read", "readany", "readchunk"))
    readline, readuntil, readexactly = map(_reported, ("readline", "readuntil", "readexactly"))
    # These only call the methods above.
    __aiter__, iter_any = aiohttp.StreamReader.__aiter__, aiohttp.StreamReader.iter_any
    iter_chunked, iter_chunks = aiohttp.StreamReader.iter_chunked, aiohttp.StreamReader.iter_chunks

    def read_nowait(self, n: int = -1) -> bytes:
        with self._recorder.reading():
            data: bytes = self.reader.read_nowait(n)
        self._note(data)
        return data

    def set_exception(self, *error: Any) -> None:
        """The response calls this when it is closed or released, to fail any later read."""
        try:
            self._recorder.closed()
        finally:
            self.reader.set_exception(*error)

    async def report(self, reading: Awaitable[Any]) -> Any:
        try:
            result = await reading
        except asyncio.IncompleteReadError as error:
            self._note(error.partial)
            raise
        except Exception as error:
            self._recorder.failed(error)
            raise
        self._note(result[0] if isinstance(result, tuple) else result)
        return result

    def _note(self, data: bytes) -> None:
        self._recorder.data(data, inflated=self._inflated)
        if self.reader.at_eof():
            self._recorder.end()
