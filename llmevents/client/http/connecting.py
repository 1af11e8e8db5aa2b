"""Opens a TCP connection on the calling thread, in a way that an `Opening` can interrupt."""

import contextlib
import ipaddress
import math
import os
import selectors
import socket
from collections.abc import Iterable
from time import monotonic
from typing import Any

import attrs
from urllib3.util.connection import allowed_gai_family

from llmevents.client.http.opening import Opening
from llmevents.system.process import on_fork
from llmevents.system.threads import WAKE_INTERVAL, Latch, start_thread


@attrs.define
class _Lookup:
    """A name lookup cannot be interrupted, so it has a thread, which its callers share."""

    done: Latch = attrs.Factory(Latch)
    outcome: list[Any] | Exception = attrs.Factory(list)


_lookups: dict[tuple[str, int], _Lookup] = {}  # These are under way.
on_fork(_Lookup, lambda _: _lookups.clear())


def connect(opening: Opening, host: str, port: int, options: Iterable[Any]) -> socket.socket:
    """Try each address of the host in turn, as `socket.create_connection` does."""
    failure: OSError = ConnectionAbortedError("the call was stopped")
    for family, kind, protocol, _, address in _addresses(opening, host.strip("[]"), port):
        try:
            with contextlib.ExitStack() as unless_connected:
                sock = unless_connected.enter_context(socket.socket(family, kind, protocol))
                for option in options:
                    sock.setsockopt(*option)
                _connect(opening, sock, address)
                unless_connected.pop_all()
                return sock
        except OSError as error:
            failure = error
    raise failure


def _connect(opening: Opening, sock: socket.socket, address: Any) -> None:
    deadline = monotonic() + (opening.timeouts()[0] or math.inf)
    opening.watch(sock)
    sock.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        sock.connect(address)
    # Shutting the socket down wakes this at once on Linux. Elsewhere it takes until the next look.
    with selectors.DefaultSelector() as selector:
        selector.register(sock, selectors.EVENT_WRITE)
        while not (
            opening.interrupted.is_set
            or selector.select(min(WAKE_INTERVAL, deadline - monotonic()))
        ):
            if monotonic() >= deadline:
                raise TimeoutError("timed out")
    opening.watch(sock)  # It raises after an interrupt.
    if code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        raise OSError(code, os.strerror(code))
    sock.settimeout(opening.timeouts()[0])


def _addresses(opening: Opening, host: str, port: int) -> list[Any]:
    def look_up() -> list[Any]:
        return socket.getaddrinfo(host, port, allowed_gai_family(), socket.SOCK_STREAM)

    def work() -> None:
        try:
            own.outcome = look_up()
        except Exception as error:
            own.outcome = error
        finish()

    def finish() -> None:
        if _lookups.get((host, port)) is own:
            _lookups.pop((host, port), None)
        own.done.set()

    with contextlib.suppress(ValueError):
        ipaddress.ip_address(host)
        return look_up()
    own = _Lookup()
    try:
        if (lookup := _lookups.setdefault((host, port), own)) is own:
            start_thread("llmevents-lookup", work)
    except BaseException:  # Even after Ctrl-C, other calls must not wait for it for ever.
        own.outcome = ConnectionAbortedError("the name lookup could not be started")
        finish()
        raise
    opening.wait(lookup.done)
    if isinstance(lookup.outcome, Exception):
        raise lookup.outcome
    return lookup.outcome
