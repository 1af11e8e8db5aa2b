"""The adapter of a client's own session, which gives a call what `requests` does not.

A call must be able to close its socket from another thread, to pass over interim replies, and to
upload for longer than `connect_timeout`. So the adapter's pools make connections of the class
below, which find the call through `current_opening`. The application's own session and adapters are
never changed: see `Transport.session_for_call`.
"""

import contextlib
import functools
import http.client
import socket
import threading
from collections.abc import Callable, Iterable
from typing import Any

import urllib3
from requests.adapters import BaseAdapter, HTTPAdapter

from llmevents.client.http.connecting import connect
from llmevents.client.http.failures import Phase
from llmevents.client.http.opening import Opening, current_opening

_UPLOAD_PIECE = 65536  # `sendall` has one timeout for all that it is given.


class Adapter(HTTPAdapter):
    def init_poolmanager(self, *args: Any, **kwargs: Any) -> None:
        super().init_poolmanager(*args, **kwargs)
        _use_our_pools(self.poolmanager)

    def proxy_manager_for(self, proxy: str, **options: Any) -> Any:
        manager = super().proxy_manager_for(proxy, **options)
        _use_our_pools(manager)
        return manager


def _use_our_pools(manager: Any) -> None:
    manager.pool_classes_by_scheme = {
        scheme: base if _Pool in base.__mro__ else _with_mixin(_Pool, base)
        for scheme, base in manager.pool_classes_by_scheme.items()
    }


def drop_connections(adapters: Iterable[BaseAdapter]) -> None:
    """In a forked child, close its copies of the sockets. The server does not notice."""
    for outer in adapters:
        inner = [value for value in vars(outer).values() if isinstance(value, HTTPAdapter)]
        for adapter in (*inner, outer):
            if isinstance(adapter, HTTPAdapter):
                for manager in (adapter.poolmanager, *adapter.proxy_manager.values()):
                    manager.pools.lock = threading.RLock()  # Another thread may have held it.
            with contextlib.suppress(NotImplementedError):
                adapter.close()


@functools.cache
def _with_mixin(mixin: type, base: type) -> type:
    return type(base.__name__, (mixin, base), {})


class _Pool:
    """A mixin for urllib3's pools, which makes them give out `_Connection`s."""

    @property
    def ConnectionCls(self) -> type:  # noqa: N802
        """Looked up each time, because vcrpy replaces it for as long as a cassette is in use."""
        base: type = vars(self).get("ConnectionCls") or super().ConnectionCls  # type: ignore[misc]
        # vcrpy's class has a `sock` property of its own, which ours would hide.
        if isinstance(getattr(base, "sock", None), property):
            return base
        return _with_mixin(_Connection, base)

    @ConnectionCls.setter
    def ConnectionCls(self, base: type) -> None:  # noqa: N802
        vars(self)["ConnectionCls"] = base


def _connects_as_usual(connection: Any) -> bool:
    """A SOCKS proxy connects in its own way, and some applications replace how urllib3 does."""
    functions = connection, urllib3.util.connection.create_connection
    origins = [getattr(function, "__module__", None) for function in functions]
    is_wrapped = any(hasattr(function, "__wrapped__") for function in functions)
    return origins == ["urllib3.connection", "urllib3.util.connection"] and not is_wrapped


def _read_in_time(opening: Opening, sock: Any, buffer: Any) -> Any:
    sock.settimeout(opening.timeouts()[1])
    try:
        return sock.recv_into(buffer)
    except TimeoutError:
        opening.timeouts()  # If a deadline has cut the wait short, this says which.
        raise


class _FinalResponse(http.client.HTTPResponse):
    def __init__(self, sock: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(sock, *args, **kwargs)
        self._sock = sock

    def begin(self) -> None:
        """Read the headers, within the deadlines however slowly they come."""
        opening, reader = current_opening(), getattr(self.fp, "raw", None)
        sock, self._sock = self._sock, None
        if not (opening and isinstance(reader, socket.SocketIO)):
            self._read_final_headers()
            return
        vars(reader)["readinto"] = functools.partial(_read_in_time, opening, sock)
        try:
            self._read_final_headers()
        finally:
            del vars(reader)["readinto"]
        sock.settimeout(opening.progress.idle_timeout)

    def _read_final_headers(self) -> None:
        """Skip interim replies. `http.client` skips a 100, but takes a 102 or 103 as final."""
        super().begin()
        while http.client.SWITCHING_PROTOCOLS < self.status < http.client.OK:
            self.headers = None  # type: ignore[assignment]
            super().begin()
        if self.status == http.client.SWITCHING_PROTOCOLS:
            self.will_close = True  # What follows is not HTTP.


class _Connection:
    """Tells the current `Opening`, if there is one, of its socket and of how far it has come."""

    response_class = _FinalResponse
    proxy: Any
    _shown_sock: Any = None

    @property
    def sock(self) -> Any:
        return self._shown_sock

    @sock.setter
    def sock(self, sock: Any) -> None:
        self._shown_sock = sock
        if sock is not None and (opening := current_opening()):
            opening.watch(sock)

    def _new_conn(self: Any) -> socket.socket:
        """This method is private to urllib3. The tests of cancelling guard it."""
        original: Callable[[], socket.socket] = super()._new_conn  # type: ignore[misc]
        opening = current_opening()
        if not (opening and opening.is_inline):
            return original()
        if not _connects_as_usual(original):
            if sock := opening.on_a_thread(original):
                return sock
            raise ConnectionAbortedError("the call was stopped")
        try:
            return connect(opening, self._dns_host, self.port, self.socket_options or ())
        except TimeoutError as error:
            raise urllib3.exceptions.ConnectTimeoutError(self, "timed out") from error
        except OSError as error:
            raise urllib3.exceptions.NewConnectionError(self, str(error)) from error

    def connect(self) -> None:
        if opening := current_opening():
            opening.enter(Phase.CONNECTING)
            opening.progress.proxy = self.proxy and self.proxy.netloc
        super().connect()  # type: ignore[misc]
        if opening:
            opening.enter(Phase.SENDING)

    def request(self, *args: Any, **kwargs: Any) -> Any:
        if opening := current_opening():
            opening.enter(Phase.SENDING)
            if self.sock is not None:
                opening.watch(self.sock)
        return super().request(*args, **kwargs)  # type: ignore[misc]

    def send(self, data: Any) -> None:
        """urllib3 sends under `connect_timeout`, which would cut a large upload short."""
        send, opening = super().send, current_opening()  # type: ignore[misc]
        if (
            opening is None
            or opening.progress.phase is not Phase.SENDING
            or not isinstance(data, bytes)
        ):
            send(data)
            return
        if self.sock is None:
            self.connect()
        for start in range(0, len(data), _UPLOAD_PIECE):
            self.sock.settimeout(opening.timeouts()[1])
            send(data[start : start + _UPLOAD_PIECE])

    def getresponse(self) -> Any:
        if opening := current_opening():
            opening.enter(Phase.WAITING)
        try:
            return super().getresponse()  # type: ignore[misc]
        finally:
            if opening:
                opening.unwatch()  # From here on the connection may go back to the pool.
