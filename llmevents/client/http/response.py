"""Reads the body of a `requests.Response`: promptly, cheaply, and so that a cancel ends the wait.

Bytes pass through the three classes below, from the last to the first:

    WakeableSocket   reads the socket, and can be woken from another thread
    Dechunker        removes HTTP's chunked encoding
    ResponseSource   gives the bytes to the driver, and returns the connection to its pool

The first two go round urllib3, and need private members of it to do so. Where those are not found,
as with a compressed body or a mocking library, urllib3's public methods are used instead.

One thread reads. Any thread may set the source's `interrupted` latch, which calls `interrupt`.
The lock keeps that from touching a connection that is back in the pool, and may be another call's.
"""

import contextlib
import functools
import math
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self, TypeVar

import urllib3

from llmevents.runtime.http_errors import (
    ERROR_BODY_SECONDS,
    MAX_ERROR_BODY,
    error_without_body,
    http_error,
    request_id_of,
)
from llmevents.runtime.source import DRAIN_SECONDS, READ_SIZE, SyncSource
from llmevents.system.threads import WAKE_INTERVAL, CleanUp
from llmevents.values.errors import Failure
from llmevents.values.masking import header_secrets, url_secrets
from llmevents.values.outcome import ErrorInfo

if TYPE_CHECKING:
    import requests

_T = TypeVar("_T")

# The tap sets this attribute on a urllib3 response that it watches. Such a response must be read
# through urllib3's public methods, which are where the tap listens.
TAP_MARK = "llmevents_tap"


_SIZE_LINE = re.compile(rb"\r?\n([0-9a-fA-F]{1,16})[ \t]*(?:;[^\n]*)?\r?\n")
_TRAILER_END = re.compile(rb"(?:^|\n)\r?\n")
_MAX_LINE = 8192
_MAX_SIZES = 256
_LF = ord("\n")

# A TimeoutError with any other message is a dead connection, or comes from a signal handler.
_READ_TIMEOUTS = (("timed out",), ("The read operation timed out",))


class ResponseSource(SyncSource):
    """The body of one response.

    A client's call makes one for each attempt, and passes itself as `within`. The two then have the
    same `interrupted` latch, so that cancelling the call wakes this read, and the same `call_info`.
    """

    def __init__(self, response: "requests.Response", within: SyncSource | None = None) -> None:
        super().__init__()
        if within:
            self.call_info, self.interrupted = within.call_info, within.interrupted
            self.deadline = within.deadline
        self._response = response
        self._raw: Any = response.raw
        self._lock = threading.RLock()
        self._released = False
        self._reusable = True
        self.call_info.request_id = request_id_of(response.headers)
        if (request := response.request) is not None:
            in_url = url_secrets(request.url or "")
            self.call_info.masker.add([*header_secrets(request.headers.items()), *in_url])
        if response.status_code < 200:  # The final response is still to come on this connection.
            response.close()
        self._socket = WakeableSocket.under(self._raw)
        if hasattr(self._raw, "release_conn"):
            self._release = self._raw.release_conn
            self._raw.release_conn = self._release_under_lock

    def open(self) -> Iterator[bytes]:
        interrupted, clean_up = self.interrupted, CleanUp()
        try:
            # Until this generator ends, a cancel from any thread calls `interrupt`.
            with interrupted.calling(self.interrupt):
                if not 200 <= self._response.status_code < 300:
                    raise Failure(self._http_error(), "http_error")
                chunks = self._body()
                for data in chunks if self.deadline is None else self._in_time(chunks):
                    if interrupted.is_set:
                        break
                    yield data
        finally:
            clean_up.run(self.close)
        # In a body that is not chunked, a read that was woken looks like the end, which it is not.
        if interrupted.is_set:
            raise ConnectionAbortedError("the call was stopped")

    def interrupt(self) -> None:
        """Wake the thread that is reading, and let the server see that we have gone."""
        with self._lock, contextlib.suppress(Exception):
            if not self._released:
                self._reusable = False
                self._socket.shut_down() if self._socket else self._raw.shutdown()

    def begin_drain(self) -> float:
        return DRAIN_SECONDS if self._set_timeout(DRAIN_SECONDS) else 0.0

    def close(self) -> None:
        with self._lock:
            if self._socket and not self._released:
                self._socket.shut_down()
            if self._raw is not None:
                self._response.close()
                vars(self._raw).pop("release_conn", None)  # Our wrapper made a reference cycle.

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

    def _in_time(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """Make each read end by the deadline."""
        while (left := (self.deadline or math.inf) - time.monotonic()) > 0:
            self._set_timeout(left)
            if (data := next(chunks, None)) is None:
                return
            yield data
        raise TimeoutError("timed out")

    def _body(self) -> Iterator[bytes]:
        raw = self._raw
        if not isinstance(raw, urllib3.BaseHTTPResponse) or raw.closed:
            # It is a stand-in such as vcrpy's, or has been read because `stream=True` was left out.
            return self._response.iter_content(READ_SIZE)
        if socket_file := unread_chunked_socket(raw):
            return self._dechunk(socket_file)
        # Unlike `iter_content`, `read1` does not wait for a full buffer.
        return iter(lambda: raw.read1(READ_SIZE, decode_content=True) or b"", b"")

    def _dechunk(self, socket_file: Any) -> Iterator[bytes]:
        dechunker, read = Dechunker(), socket_file.read1
        read_directly = self._socket.recv if self._socket else read
        while not dechunker.done:
            data = read(READ_SIZE)  # This blocks in `WakeableSocket._read`.
            if not data:  # The server has gone, or a cancel has shut the socket down.
                raise ConnectionError("it closed in mid-response")
            # A short read has emptied the file's buffer, and the socket itself is cheaper.
            if len(data) < READ_SIZE:
                read = read_directly
            data = dechunker.feed(data)
            if dechunker.done:
                self._reusable = self._reusable and not dechunker.has_extra_bytes
                # urllib3 has not seen the body's end. Closing its private `_fp` tells it.
                self._raw._fp.close()  # noqa: SLF001
                self._raw.release_conn()
            if data:
                yield data
            if dechunker.broken:
                raise ConnectionError("its chunked encoding is corrupt")

    def _http_error(self) -> ErrorInfo:
        response = self._response
        if response.status_code < 400:
            return error_without_body(response.status_code, response.headers)
        body = b""
        deadline = time.monotonic() + ERROR_BODY_SECONDS
        with contextlib.suppress(Exception):  # The status alone is still worth reporting.
            self._set_timeout(ERROR_BODY_SECONDS)
            for data in self._in_time(self._body()):
                body += data
                if len(body) >= MAX_ERROR_BODY or time.monotonic() > deadline:
                    break
        status, reason = response.status_code, response.reason or ""
        return http_error(status, reason, response.headers, body[:MAX_ERROR_BODY])


def unread_chunked_socket(raw: Any) -> Any:
    """The buffered socket under a plain chunked response, or `None` to use the public API.

    `_fp` is private to urllib3, so anything unexpected about it means `None`.
    """
    inner = getattr(raw, "_fp", None)
    plain = raw.headers.get("content-encoding", "identity") == "identity"
    untouched = getattr(raw, "chunk_left", 0) is None and getattr(inner, "chunk_left", 0) is None
    socket_file = getattr(inner, "fp", None)
    usable = plain and untouched and getattr(inner, "chunked", False) and not hasattr(raw, TAP_MARK)
    return socket_file if usable and hasattr(socket_file, "read1") else None


class Dechunker:
    """Removes chunked encoding from a whole socket read at a time.

    urllib3 does that one chunk at a time, and with one token in each chunk that costs more than
    everything else. Data is passed on as it arrives. Only a size line, or the trailers, are held.
    """

    def __init__(self) -> None:
        self.done = False
        self.broken = False
        self._held = b"\r\n"  # A size line includes the line end of the chunk before.
        self._chunk_left = 0  # This many bytes of the current chunk have yet to come.
        self._sizes: dict[bytes, int] = {}  # Size lines repeat, so each is parsed only once.
        self._in_trailers = False

    def feed(self, data: bytes) -> bytes:
        if self._held:
            data, self._held = self._held + data, b""
        size, position = len(data), self._chunk_left
        pieces = [data[:position]] if position else []
        sizes = self._sizes
        while position + 2 < size and not self._in_trailers:
            start = data.find(_LF, position + 2) + 1
            if not start:
                break
            line = data[position:start]
            length = sizes.get(line) or self._read_size(line)
            if length is None:
                self.broken = True
                break
            position = start + length
            if position == start:
                self._in_trailers = True
            else:
                pieces.append(data[start:position])
        if position >= size:
            self._chunk_left = position - size
        else:
            self._chunk_left, self._held = 0, data[position:]
            self.done = self._in_trailers and bool(_TRAILER_END.search(self._held))
            self.broken = self.broken or len(self._held) > _MAX_LINE
        return b"".join(pieces)

    @property
    def has_extra_bytes(self) -> bool:
        """Whether bytes followed the body's end, in which case the connection is not reusable."""
        end = _TRAILER_END.search(self._held)
        return end is not None and end.end() < len(self._held)

    def _read_size(self, line: bytes) -> int | None:
        match = _SIZE_LINE.fullmatch(line)
        if not match:
            return None
        length = int(match[1], 16)
        if len(self._sizes) < _MAX_SIZES and len(line) < 16:
            self._sizes[line] = length
        return length


def innermost_socket(sock: Any) -> Any:
    """pyOpenSSL, and TLS through a TLS proxy, wrap the socket."""
    while hasattr(sock, "socket"):
        sock = sock.socket
    return sock


class WakeableSocket:
    """Reads a socket so that another thread, or Ctrl-C, can end the wait on any system.

    On POSIX, shutting a socket down wakes a blocked read at once. On Windows neither that nor
    Ctrl-C is sure to. So a read blocks for at most `WAKE_INTERVAL`, looks whether it should go on,
    and tries again until the socket's real timeout is used up.
    """

    def __init__(self, outer: Any, inner: socket.socket) -> None:
        self.recv: Callable[[int], bytes] = functools.partial(self._read, outer.recv)
        self._inner = inner
        self._pid = os.getpid()
        self._woken = False
        self._timeout = inner.gettimeout() or math.inf
        self._applied_timeout: float | None = None
        self._tries = math.inf

    @classmethod
    def under(cls, raw: Any) -> Self | None:
        """Take over the reads of a urllib3 response. `None` if there is no socket to be found.

        `_fp` and `_sock` are private to urllib3 and to `socket`. A test guards them.
        """
        socket_io = getattr(getattr(getattr(raw, "_fp", None), "fp", None), "raw", None)
        outer: Any = getattr(socket_io, "_sock", None)
        inner = innermost_socket(outer)
        if not (isinstance(socket_io, socket.SocketIO) and isinstance(inner, socket.socket)):
            return None
        self = cls(outer, inner)
        # SocketIO's own method refuses to read again after a timeout.
        vars(socket_io)["readinto"] = functools.partial(self._read, outer.recv_into)
        return self

    def shorten_timeout(self, seconds: float) -> None:
        """Make later reads fail after this much silence, if not sooner. Any thread may call it."""
        self._timeout = min(self._timeout, seconds)

    def shut_down(self) -> None:
        """Wake the reader, and tell the server, even if a forked child holds the socket open."""
        self._woken = True
        if os.getpid() == self._pid:  # A child must not end its parent's connection.
            with contextlib.suppress(OSError):
                # SSLSocket's own method would make the reader take encrypted bytes for the body.
                socket.socket.shutdown(self._inner, socket.SHUT_RDWR)

    def _apply_timeout(self) -> None:
        """Only the reading thread may call this, since it can close the socket at any moment."""
        timeout = self._applied_timeout = self._timeout
        if timeout == math.inf:
            self._inner.settimeout(WAKE_INTERVAL)
        else:
            self._tries = math.ceil(timeout / WAKE_INTERVAL)
            self._inner.settimeout(timeout / self._tries)

    def _read(self, receive: Callable[[Any], _T], argument: Any) -> _T:
        if self._applied_timeout != self._timeout:
            self._apply_timeout()
        tries = 0
        while not self._woken:
            try:
                return receive(argument)
            except TimeoutError as error:
                tries += 1
                if tries >= self._tries or error.args not in _READ_TIMEOUTS:
                    raise
        raise ConnectionAbortedError("the call was stopped")
