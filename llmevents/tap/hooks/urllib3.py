"""Watches the reads of a urllib3 response, for the hooks of requests and botocore.

The response's class is patched, and a response that is to be watched holds its recorder. Wrappers
on the response itself would make a reference cycle, and a dropped response would then stay
connected.
"""

import functools
from collections.abc import Iterator
from typing import Any

import urllib3

from llmevents.client.http.response import TAP_MARK, innermost_socket
from llmevents.tap.exchange import begin, is_of_interest
from llmevents.tap.patches import Method, patch, require
from llmevents.tap.recorder import Recorder, breaker_of_request


def install() -> None:
    cls = urllib3.HTTPResponse
    for name in ("read", "read1", "read_chunked"):
        require(getattr(cls, name), "amt", "decode_content")
    patch(cls, "read", functools.partial(_wrap_read, reads_all=True))
    patch(cls, "read1", functools.partial(_wrap_read, reads_all=False))
    patch(cls, "read_chunked", _wrap_read_chunked)
    patch(cls, "stream", _wrap_stream)
    patch(cls, "close", _wrap_close)
    patch(cls, "release_conn", _wrap_release)
    patch(urllib3.connection.HTTPConnection, "send", _wrap_send)
    patch(urllib3.Retry, "sleep", _wrap_sleep)


def _wrap_sleep(sleep: Method) -> Method:
    """urllib3 would take a Stop for a broken connection, and retry."""

    def tapped(*args: Any, **options: Any) -> Any:
        if breaker := breaker_of_request():
            breaker.check()
        return sleep(*args, **options)

    return tapped


def _wrap_send(send: Method) -> Method:
    """Give the call's breaker its socket, before any of the request is sent."""

    def tapped(connection: Any, *args: Any, **options: Any) -> Any:
        if breaker := breaker_of_request():
            if connection.sock is None and connection.auto_open:
                connection.connect()
            breaker.hold_socket(innermost_socket(connection.sock))
        return send(connection, *args, **options)

    return tapped


def _wrap_release(release: Method) -> Method:
    """The connection goes back to its pool, where a Stop must no longer reach it."""

    def tapped(raw: Any) -> Any:
        recorder = getattr(raw, TAP_MARK, None)
        if breaker := recorder.breaker if recorder else breaker_of_request():
            breaker.hold(None)
        return release(raw)

    return tapped


def begin_prepared(request: Any) -> Recorder | None:
    """As `begin`, for a prepared request of requests or botocore, which have the same fields."""
    if not is_of_interest(request.method, request.url):
        return None
    return begin(request.method, request.url, request.headers, request.body)


def watched(raw: Any, recorder: Recorder) -> Any:
    """Return what is to stand for a response's body, so that its reads are reported."""
    if not isinstance(raw, urllib3.HTTPResponse):
        raw = _OtherBody(raw, recorder)
    setattr(raw, TAP_MARK, recorder)
    return raw


class _OtherBody:
    """Stands for a body of another class, such as vcrpy's, or the file that an adapter gives."""

    def __init__(self, raw: Any, recorder: Recorder) -> None:
        self._raw, self._recorder = raw, recorder

    def __getattr__(self, name: str) -> Any:
        found = getattr(vars(self).get("_raw"), name)
        if name in ("read", "read1", "readline"):
            return functools.partial(self._read, found, name == "read")
        if name == "stream":
            return lambda *args, **options: _watched(found(*args, **options), self._recorder, True)
        return found

    def close(self) -> None:
        try:
            self._recorder.closed()
        finally:
            self._raw.close()

    def _read(self, read: Method, reads_all: bool, *args: Any, **options: Any) -> Any:
        with self._recorder.reading():
            data = read(*args, **options)
        self._recorder.data(data, inflated=True)
        size = args[0] if args else options.get("amt")
        if (size != 0 and not data) or (reads_all and size in (None, -1)):
            self._recorder.end()
        return data


def _wrap_read(read: Method, *, reads_all: bool) -> Method:
    def tapped(
        raw: Any,
        amt: int | None = None,
        decode_content: bool | None = None,
        *args: Any,
        **options: Any,
    ) -> Any:
        if not (recorder := getattr(raw, TAP_MARK, None)):
            return read(raw, amt, decode_content, *args, **options)
        with recorder.reading():
            data = read(raw, amt, decode_content, *args, **options)
        recorder.data(
            data, inflated=raw.decode_content if decode_content is None else decode_content
        )
        if (amt != 0 and not data) or (reads_all and (amt is None or amt < 0)):
            recorder.end()
        return data

    return tapped


def _wrap_read_chunked(read_chunked: Method) -> Method:
    def tapped(raw: Any, amt: int | None = None, decode_content: bool | None = None) -> Any:
        chunks = read_chunked(raw, amt, decode_content)
        recorder = getattr(raw, TAP_MARK, None)
        return _watched(chunks, recorder, bool(decode_content)) if recorder else chunks

    return tapped


def _watched(chunks: Iterator[bytes], recorder: Recorder, inflated: bool) -> Iterator[bytes]:
    while True:
        with recorder.reading():
            data = next(chunks, None)
        if data is None:
            break
        recorder.data(data, inflated=inflated)
        yield data
    recorder.end()


def _wrap_stream(stream: Method) -> Method:
    """Its bytes come through the methods above, but it may stop without an empty read."""

    def to_the_end(chunks: Iterator[bytes], recorder: Recorder) -> Iterator[bytes]:
        yield from chunks
        recorder.end()

    def tapped(raw: Any, *args: Any, **options: Any) -> Any:
        chunks, recorder = stream(raw, *args, **options), getattr(raw, TAP_MARK, None)
        return to_the_end(chunks, recorder) if recorder else chunks

    return tapped


def _wrap_close(close: Method) -> Method:
    def tapped(raw: Any) -> None:
        try:
            if recorder := getattr(raw, TAP_MARK, None):
                recorder.closed()
        finally:
            close(raw)

    return tapped
