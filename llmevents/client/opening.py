"""Sends a request so that another thread can call it off, up to the response's headers.

`requests` offers no handle on a request in flight. So it is sent from a thread that can be left
behind, through connections that show their socket to whoever is opening them.
"""

import contextlib
import contextvars
import functools
import socket
import threading
from collections.abc import Callable
from typing import Any

import requests
from requests.adapters import HTTPAdapter

_current: contextvars.ContextVar["Opening | None"] = contextvars.ContextVar("opening", default=None)


class Opening:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._settled = threading.Event()
        self._socket: socket.socket | None = None
        self._abandoned = False
        self._outcome: requests.Response | BaseException | None = None

    def run(self, send: Callable[[], requests.Response]) -> requests.Response | None:
        """The response, or `None` if this was abandoned."""
        context = contextvars.copy_context()
        name = "llmevents-open"
        threading.Thread(
            target=context.run, args=(self._send, send), name=name, daemon=True
        ).start()
        try:
            self._settled.wait()
        except BaseException:
            self.abandon()
            raise
        with self._lock:
            outcome, self._outcome = self._outcome, None
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def abandon(self) -> None:
        with self._lock:
            self._abandoned = True
            if self._socket:
                with contextlib.suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)
        self._settled.set()

    def watch(self, sock: Any) -> None:
        """Keep a duplicate: TLS takes over the original, and a closed number is soon reused."""
        with self._lock:
            if self._abandoned:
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
            if not self._abandoned:
                self._outcome = outcome
            elif isinstance(outcome, requests.Response):
                outcome.close()
        self._settled.set()


class _Watched:
    """Mixed into urllib3's connection classes. Outside an `Opening` it changes nothing."""

    _watched_sock: Any = None

    @property
    def sock(self) -> Any:
        return self._watched_sock

    @sock.setter
    def sock(self, sock: Any) -> None:
        self._watched_sock = sock
        self._show_socket()

    def request(self, *args: Any, **kwargs: Any) -> Any:
        self._show_socket()
        return super().request(*args, **kwargs)  # type: ignore[misc]

    def getresponse(self) -> Any:
        try:
            return super().getresponse()  # type: ignore[misc]
        finally:
            if opening := _current.get():
                opening.unwatch()  # From here on the connection may go back to the pool.

    def _show_socket(self) -> None:
        if self._watched_sock is not None and (opening := _current.get()):
            opening.watch(self._watched_sock)


@functools.cache
def _watched(base: type) -> type:
    return type(base.__name__, (_Watched, base), {})


def watch_pool(
    session: requests.Session, request: requests.PreparedRequest, settings: dict[str, Any]
) -> None:
    """With another kind of adapter, an abandoned request ends only when its headers come."""
    adapter = session.get_adapter(request.url or "")
    if isinstance(adapter, HTTPAdapter):
        pool: Any = adapter.get_connection_with_tls_context(
            request, settings["verify"], settings["proxies"], settings["cert"]
        )
        if not issubclass(pool.ConnectionCls, _Watched):
            pool.ConnectionCls = _watched(pool.ConnectionCls)
