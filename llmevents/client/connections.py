"""What a call needs of urllib3's connections, and `requests` does not give.

A call must be able to close its socket from another thread, to pass over interim replies, and to
upload for longer than `connect_timeout`. Its connections must also never be shared with a forked
child. So the adapter that a call uses is given pools, and those pools connections, of the classes
below. Outside a call they behave as urllib3's own, but for the interim replies.
"""

import contextlib
import functools
import http.client
import queue
import threading
import weakref
from typing import Any

from requests.adapters import BaseAdapter, HTTPAdapter

from llmevents.client.opening import Phase, current_opening
from llmevents.process import on_fork

_UPLOAD_PIECE = 65536  # `sendall` has one timeout for all that it is given.
_FIND_POOL = "get_connection_with_tls_context"


def prepare_adapter(adapter: BaseAdapter) -> None:
    """With another kind of adapter than `HTTPAdapter`, a cancelled request runs to its headers."""
    on_fork(adapter, _drop_connections)
    if isinstance(adapter, HTTPAdapter) and _FIND_POOL not in vars(adapter):
        vars(adapter)[_FIND_POOL] = functools.partial(_find_pool, weakref.ref(adapter))


def _drop_connections(adapter: BaseAdapter) -> None:
    """This closes the child's copies of the sockets, which the server does not notice."""
    if isinstance(adapter, HTTPAdapter):
        for manager in (adapter.poolmanager, *adapter.proxy_manager.values()):
            manager.pools.lock = threading.RLock()  # Another thread may have held it.
    with contextlib.suppress(NotImplementedError):
        adapter.close()


def _find_pool(held: "weakref.ref[HTTPAdapter]", *args: Any, **kwargs: Any) -> Any:
    adapter = held()
    pool = getattr(type(adapter), _FIND_POOL)(adapter, *args, **kwargs)
    if not isinstance(pool, _Pool):
        _close_idle_connections(pool)
        base: type = type(pool)
        pool.__class__ = _with_mixin(_Pool, base)
    return pool


def _close_idle_connections(pool: Any) -> None:
    """Those that the application opened are not of our class, and may be from before a fork."""
    idle = []
    with contextlib.suppress(queue.Empty):
        while pool.num_connections:
            idle.append(pool.pool.get(block=False))
    for connection in idle:
        if connection:
            connection.close()
        with contextlib.suppress(queue.Full):
            pool.pool.put(None, block=False)  # A free place in the pool.


@functools.cache
def _with_mixin(mixin: type, base: type) -> type:
    return type(base.__name__, (mixin, base), {})


class _Pool:
    @property
    def ConnectionCls(self) -> type:  # noqa: N802
        """Looked up each time, because vcrpy replaces it for as long as a cassette is in use."""
        base: type = vars(self).get("ConnectionCls") or super().ConnectionCls  # type: ignore[misc]
        is_stand_in = isinstance(getattr(base, "sock", None), property)
        return base if is_stand_in else _with_mixin(_Connection, base)

    @ConnectionCls.setter
    def ConnectionCls(self, base: type) -> None:  # noqa: N802
        vars(self)["ConnectionCls"] = base


class _FinalResponse(http.client.HTTPResponse):
    def begin(self) -> None:
        """`http.client` passes over 100 alone. It takes a 102 or a 103 for the response."""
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

    def connect(self) -> None:
        if opening := current_opening():
            opening.enter(Phase.CONNECTING)
            opening.proxy = self.proxy and self.proxy.netloc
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
        if opening is None or opening.phase is not Phase.SENDING or not isinstance(data, bytes):
            send(data)
            return
        if self.sock is None:
            self.connect()
        self.sock.settimeout(opening.idle_timeout)
        for start in range(0, len(data), _UPLOAD_PIECE):
            send(data[start : start + _UPLOAD_PIECE])

    def getresponse(self) -> Any:
        if opening := current_opening():
            opening.enter(Phase.WAITING)
        try:
            return super().getresponse()  # type: ignore[misc]
        finally:
            if opening:
                opening.unwatch()  # From here on the connection may go back to the pool.
