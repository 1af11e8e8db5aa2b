"""Sends a request so that another thread can interrupt it, up to the response's headers.

`requests` offers no handle on a request in flight, and a DNS lookup cannot be interrupted at all.
So the request is sent from a thread of its own, which the caller can stop waiting for. The classes
in `connections.py` find the `Opening` through a context variable, and tell it their socket and
phase. `interrupt` shuts that socket down, so the thread ends too, and the server sees us go.

The lock guards the socket and the outcome, which the sending thread and `interrupt` both touch.
"""

import contextlib
import contextvars
import enum
import math
import os
import socket
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any

import requests

from llmevents.masking import Masker, header_secrets
from llmevents.threads import WAKE_INTERVAL, Latch, start_thread

_current: contextvars.ContextVar["Opening | None"] = contextvars.ContextVar("opening", default=None)


def current_opening() -> "Opening | None":
    return _current.get()


class Phase(enum.Enum):
    """How far a request has come, which says what a failure is to be called."""

    PREPARING = enum.auto()  # An adapter that is not urllib3's reports no other.
    CONNECTING = enum.auto()
    SENDING = enum.auto()
    WAITING = enum.auto()


class NoFinalReplyError(Exception):
    """The server kept sending bytes, such as `100 Continue`, but no response."""


class Opening:
    """One attempt, until its response has headers.

    Args:
        masker: Learns the credentials that the session adds.
        connect_timeout: Seconds to connect.
        idle_timeout: Seconds for which the server may take nothing, or send nothing.
        header_timeout: Seconds from the end of the request to the end of the response's headers.
    """

    def __init__(
        self,
        masker: Masker,
        connect_timeout: float | None,
        idle_timeout: float | None,
        header_timeout: float | None,
    ) -> None:
        self.responses: list[requests.Response] = []  # They are noted before a hook can raise.
        self.connect_timeout = connect_timeout
        self.idle_timeout = idle_timeout
        self.phase = Phase.PREPARING
        self.proxy: str | None = None  # Its host and port, once a connection is made through one.
        self.header_timeout = header_timeout or math.inf
        self._masker = masker
        self._deadline = math.inf
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._settled = Latch()
        self._socket: socket.socket | None = None
        self._interrupted = False
        self._outcome: requests.Response | BaseException | None = None

    def run(self, send: Callable[[], requests.Response]) -> requests.Response | None:
        """The response, or `None` if this was interrupted."""
        try:
            start_thread("llmevents-open", lambda: self._send(send))
            while not self._settled.wait(WAKE_INTERVAL):
                if monotonic() > self._deadline:
                    raise NoFinalReplyError
        except BaseException:
            self.interrupt()
            raise
        with self._lock:
            outcome, self._outcome = self._outcome, None
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def exchange(
        self,
        send: Callable[..., requests.Response],
        request: requests.PreparedRequest,
        settings: dict[str, Any],
    ) -> requests.Response:
        """Send through an adapter. The session may first make other requests, as for a token."""
        self._masker.add(header_secrets(request.headers.items()))
        if "timeout" in settings:
            settings["timeout"] = self.connect_timeout, self.idle_timeout
        response = send(**settings)
        # Even when told not to follow one, `requests` reads a redirect's body with no limit.
        if response.is_redirect and settings.get("stream"):
            response.headers["x-refused-location"] = response.headers.pop("location")
        self.responses.append(response)
        return response

    def enter(self, phase: Phase) -> None:
        self.phase = phase
        self._deadline = monotonic() + self.header_timeout if phase is Phase.WAITING else math.inf

    def interrupt(self) -> None:
        if os.getpid() == self._pid:  # A forked child must not end its parent's connection.
            with self._lock:
                self._interrupted = True
                if self._socket:
                    with contextlib.suppress(OSError):
                        self._socket.shutdown(socket.SHUT_RDWR)
        self._settled.set()

    def watch(self, sock: Any) -> None:
        """Remember the socket for `interrupt`.

        This keeps a duplicate, because TLS takes over the original object, and because a
        descriptor that another thread has closed may soon be some other connection's.
        """
        with self._lock:
            if self._interrupted:
                sock.close()
                raise ConnectionAbortedError("the request was called off")
            self.unwatch()
            self._socket = socket.socket(fileno=socket.dup(sock.fileno()))

    def unwatch(self) -> None:
        with self._lock:
            if self._socket:
                self._socket.close()
                self._socket = None

    def _send(self, send: Callable[[], requests.Response]) -> None:
        _current.set(self)
        try:
            outcome: requests.Response | BaseException = send()
        except BaseException as error:
            outcome = error
        with self._lock:
            self.unwatch()
            if not self._interrupted:
                self._outcome = outcome
            elif isinstance(outcome, requests.Response):
                outcome.close()
        self._settled.set()
