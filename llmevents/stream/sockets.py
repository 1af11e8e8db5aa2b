"""Reads a response's socket so that another thread, or Ctrl-C, can end the wait on any system.

Shutting a socket down wakes a blocked read at once on POSIX. On Windows neither that nor Ctrl-C is
sure to. So a read never blocks for longer than `WAKE_INTERVAL`, and then looks whether to go on.
"""

import contextlib
import functools
import math
import os
import socket
from collections.abc import Callable
from typing import Any, Self, TypeVar

from llmevents.threads import WAKE_INTERVAL

_T = TypeVar("_T")
# A TimeoutError in other words is a dead connection, or comes from a signal handler.
_READ_TIMEOUTS = (("timed out",), ("The read operation timed out",))


class WakeableSocket:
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
        inner = outer
        while hasattr(inner, "socket"):  # pyOpenSSL and TLS through a TLS proxy wrap the socket.
            inner = inner.socket
        if not (isinstance(socket_io, socket.SocketIO) and isinstance(inner, socket.socket)):
            return None
        self = cls(outer, inner)
        # SocketIO's own method refuses to read again after a timeout.
        vars(socket_io)["readinto"] = functools.partial(self._read, outer.recv_into)
        return self

    def shorten_timeout(self, seconds: float) -> None:
        """Make later reads fail after this much silence, if not sooner. Any thread may call it."""
        self._timeout = min(self._timeout, seconds)

    def hang_up(self) -> None:
        """Wake the reader, and tell the server, even if a forked child holds the socket open."""
        self._woken = True
        if os.getpid() == self._pid:  # A child must not end its parent's connection.
            with contextlib.suppress(OSError):
                # Not the method of SSLSocket, which would have the reader take TLS for the body.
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
