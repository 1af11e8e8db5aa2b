"""What a call needs of a session's adapters and connections, and `requests` does not give.

A call must be able to close its socket from another thread, to pass over interim replies, and to
upload for longer than `connect_timeout`. Its connections must also never be shared with a forked
child. So two methods of each adapter are wrapped, and its pools and their connections get the
classes below. They find the call through `current_opening`. When the application uses the session
itself there is none, and all that differs is that interim replies are passed over.
"""

import contextlib
import functools
import http.client
import inspect
import socket
import threading
import weakref
from collections.abc import Callable
from typing import Any

import requests
import urllib3
from requests.adapters import BaseAdapter, HTTPAdapter

from llmevents.client.connecting import connect
from llmevents.client.failures import Phase
from llmevents.client.opening import Opening, current_opening
from llmevents.process import on_fork

_UPLOAD_PIECE = 65536  # `sendall` has one timeout for all that it is given.


def prepare_adapters(*adapters: BaseAdapter) -> None:
    """Make adapters, and those that they delegate to, report to our calls and survive a fork."""
    for adapter in adapters:
        held = [value for value in vars(adapter).values() if isinstance(value, HTTPAdapter)]
        for each in (adapter, *held):
            if _wrap(each, "send", _send):
                on_fork(each, _drop_connections)
                if isinstance(each, HTTPAdapter):
                    _wrap(each, "get_connection_with_tls_context", _find_pool)


def _wrap(adapter: BaseAdapter, name: str, wrapper: Callable[..., Any]) -> bool:
    """Route one adapter's method through `wrapper(method, ...)`. False if that was done before."""
    own, held = vars(adapter).get(name), weakref.ref(adapter)  # A cycle would keep sockets open.
    if getattr(own, "func", None) is wrapper:
        return False

    def method(*args: Any, **kwargs: Any) -> Any:
        # Looked up each time, because mocking libraries replace it on the class.
        found = getattr(type(held()), name)
        bound = functools.partial(found, held()) if inspect.isfunction(found) else found
        return bound(*args, **kwargs)

    vars(adapter)[name] = functools.partial(wrapper, own or method)
    return True


def _drop_connections(adapter: BaseAdapter) -> None:
    """This closes the child's copies of the sockets, which the server does not notice."""
    if isinstance(adapter, HTTPAdapter):
        for manager in (adapter.poolmanager, *adapter.proxy_manager.values()):
            manager.pools.lock = threading.RLock()  # Another thread may have held it.
    with contextlib.suppress(NotImplementedError):
        adapter.close()


def _send(
    send: Callable[..., Any], request: requests.PreparedRequest, *args: Any, **kwargs: Any
) -> Any:
    """Wrap an adapter's `send`, which sees a request after all of a session's changes to it."""
    if opening := current_opening():
        return opening.exchange(functools.partial(send, request, *args), request, kwargs)
    return send(request, *args, **kwargs)


def _find_pool(find: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    pool = find(*args, **kwargs)
    base: Any = type(pool)  # Read once, since another thread may be here too.
    if _Pool not in base.__mro__:
        pool.__class__ = _with_mixin(_Pool, base)
    return pool


@functools.cache
def _with_mixin(mixin: type, base: type) -> type:
    return type(base.__name__, (mixin, base), {})


class _Pool:
    """A mixin for urllib3's pools, which makes them give out only `_Connection`s.

    `_new_conn` and `_get_conn` are private to urllib3. The tests of sessions and forks guard them.
    """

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

    def _new_conn(self, *args: Any, **kwargs: Any) -> Any:
        connection = super()._new_conn(*args, **kwargs)  # type: ignore[misc]
        connection.opened_for_llmevents = True
        return connection

    def _get_conn(self, *args: Any, **kwargs: Any) -> Any:
        """An older connection is not of our class, and may be from before a fork."""
        connection = super()._get_conn(*args, **kwargs)  # type: ignore[misc]
        if hasattr(connection, "opened_for_llmevents"):
            return connection
        connection.close()
        return self._new_conn()


def _is_urllib3s_own(new_conn: Any) -> bool:
    """A SOCKS proxy connects in its own way, and some applications patch how urllib3 does."""
    functions = new_conn.__func__, urllib3.util.connection.create_connection
    modules = [getattr(function, "__globals__", {}).get("__name__") for function in functions]
    return modules == ["urllib3.connection", "urllib3.util.connection"]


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
        if not _is_urllib3s_own(original):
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
