"""Reads a `requests.Response`: promptly, in bounded pieces, and so that it can be woken."""

import contextlib
import email.utils
import math
import re
import threading
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import attrs
import urllib3

from llmevents.errors import Failure
from llmevents.formats.failures import error_from_body
from llmevents.jsonvalue import loads_frame
from llmevents.masking import Masker, header_secrets, url_secrets
from llmevents.outcome import ErrorInfo, ErrorKind
from llmevents.stream.chunked import Dechunker
from llmevents.stream.sockets import WakeableSocket
from llmevents.stream.source import READ_SIZE, Source

if TYPE_CHECKING:
    import requests

LINGER = 0.1
_MAX_ERROR_BODY = 65536
_ERROR_BODY_SECONDS = 5.0
_REQUEST_ID_HEADERS = ("x-request-id", "request-id", "x-amzn-requestid", "x-generation-id")


class ResponseSource(Source):
    def __init__(self, response: "requests.Response") -> None:
        self._response = response
        self._raw: Any = response.raw
        self._lock = threading.RLock()
        self._released = False
        self._reusable = True
        headers = response.headers
        self.request_id = next(filter(None, map(headers.get, _REQUEST_ID_HEADERS)), None)
        if (request := response.request) is not None:
            in_url = url_secrets(request.url or "")
            self.masker = Masker([*header_secrets(request.headers.items()), *in_url])
        if response.status_code < 200:  # The final response is still to come on this connection.
            response.close()
        self._socket = WakeableSocket.under(self._raw)
        if hasattr(self._raw, "release_conn"):
            self._release = self._raw.release_conn
            self._raw.release_conn = self._release_under_lock

    def read(self, delay: float) -> Iterator[bytes]:
        if not 200 <= self._response.status_code < 300:
            raise Failure(self._http_error(), "http_error")
        return self._body()

    def interrupt(self) -> None:
        with self._lock, contextlib.suppress(Exception):
            if not self._released:
                self._reusable = False
                self._socket.hang_up() if self._socket else self._raw.shutdown()

    def linger(self) -> float:
        return LINGER if self._set_timeout(LINGER) else 0.0

    def close(self) -> None:
        with self._lock:
            if self._socket and not self._released:
                self._socket.hang_up()
            if self._raw is not None:
                self._response.close()
                vars(self._raw).pop("release_conn", None)  # It made a reference cycle.

    def _release_under_lock(self) -> None:
        """Once the connection is back in the pool, a late `interrupt` must not touch it."""
        with self._lock:
            self._released = True
            if not self._reusable and getattr(self._raw, "connection", None):
                self._raw.connection.close()
            self._release()

    def _set_timeout(self, seconds: float) -> bool:
        if self._socket is None or self._released or self._raw.closed:
            return False
        self._socket.shorten_timeout(seconds)
        return True

    def _body(self) -> Iterator[bytes]:
        raw = self._raw
        if not isinstance(raw, urllib3.BaseHTTPResponse) or raw.closed:
            # It is a stand-in such as vcrpy's, or was read already as `stream=True` was left out.
            return self._response.iter_content(READ_SIZE)
        if socket_file := unread_chunked_socket(raw):
            return self._dechunk(socket_file)
        # Unlike `iter_content`, `read1` does not wait for a full buffer.
        return iter(lambda: raw.read1(READ_SIZE, decode_content=True) or b"", b"")

    def _dechunk(self, socket_file: Any) -> Iterator[bytes]:
        dechunker, read = Dechunker(), socket_file.read1
        read_directly = self._socket.recv if self._socket else read
        while not dechunker.done:
            data = read(READ_SIZE)
            if not data:
                raise ConnectionError("it closed in mid-response")
            # A short read has emptied the file's buffer, and the socket itself is cheaper.
            if len(data) < READ_SIZE:
                read = read_directly
            data = dechunker.feed(data)
            if dechunker.done:
                self._reusable = self._reusable and not dechunker.has_extra_bytes
                self._raw._fp.close()
                self._raw.release_conn()
            if data:
                yield data
            if dechunker.broken:
                raise ConnectionError("its chunked encoding is corrupt")

    def _http_error(self) -> ErrorInfo:
        response = self._response
        status, headers = response.status_code, response.headers
        if status < 200:
            detail = "the server sent an interim reply where a final one was expected"
            return ErrorInfo(ErrorKind.MALFORMED, detail, status=status)
        if 300 <= status < 400:
            target = headers.get("x-refused-location") or headers.get("location", "elsewhere")
            detail = f"the server redirects to {target}. Keys do not follow redirects: set base_url"
            return ErrorInfo(ErrorKind.BAD_REQUEST, detail, status=status)
        code = headers.get("x-amzn-errortype", "").partition(":")[0]
        error = error_from_body(self._error_body(), status, code)
        override = {"true": True, "false": False}.get(headers.get("x-should-retry", ""))
        retry_after = _retry_after(headers)
        return attrs.evolve(
            error,
            retryable=error.retryable
            if override is None or error.kind is ErrorKind.QUOTA
            else override,
            retry_after=error.retry_after if retry_after is None else retry_after,
        )

    def _error_body(self) -> object:
        body = b""
        deadline = time.monotonic() + _ERROR_BODY_SECONDS
        with contextlib.suppress(Exception):  # The status alone is still worth reporting.
            self._set_timeout(_ERROR_BODY_SECONDS)
            for data in self._body():
                body += data
                if len(body) >= _MAX_ERROR_BODY or time.monotonic() > deadline:
                    break
        return read_error_text(body[:_MAX_ERROR_BODY], self._response.reason or "")


def read_error_text(body: bytes, reason: str) -> object:
    """An error body as JSON if it is that, else as words."""
    body = body.strip().removeprefix(b"data:")
    try:
        return loads_frame(body)
    except (ValueError, RecursionError):
        text = body.decode("utf-8", "replace").strip()
    if text.startswith("<"):
        title = re.search(r"<title>([^<]*)", text, re.IGNORECASE)
        return f"the server sent a web page: {title[1] if title else reason}"
    return text or reason


def unread_chunked_socket(raw: Any) -> Any:
    """The buffered socket under a plain chunked response, or `None` to use the public API.

    `_fp` is private to urllib3, so anything unexpected about it means `None`.
    """
    inner = getattr(raw, "_fp", None)
    plain = raw.headers.get("content-encoding", "identity") == "identity"
    untouched = getattr(raw, "chunk_left", 0) is None and getattr(inner, "chunk_left", 0) is None
    socket_file = getattr(inner, "fp", None)
    usable = plain and untouched and getattr(inner, "chunked", False)
    return socket_file if usable and hasattr(socket_file, "read1") else None


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 1000), ("x-amz-retry-after", 1000), ("retry-after", 1)):
        with contextlib.suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(headers[name]) / unit):
                return max(0.0, seconds)
    with contextlib.suppress(ValueError, OverflowError):
        if date := email.utils.parsedate_tz(headers.get("retry-after", "")):
            return max(0.0, email.utils.mktime_tz(date) - time.time())
    return None
