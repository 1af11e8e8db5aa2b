"""The hook for the websockets package. It wraps a client's `send`, `recv` and `close`."""

import contextlib
import importlib
import weakref
from collections.abc import Iterator
from typing import Any

from websockets.exceptions import ConnectionClosed, ConnectionClosedOK

from llmevents.tap.exchange import is_of_interest, listeners
from llmevents.tap.patches import Method, patch
from llmevents.tap.sockets import SocketRecorder

_recorders: "weakref.WeakKeyDictionary[Any, SocketRecorder | None]" = weakref.WeakKeyDictionary()


def install(library: str) -> None:
    connection = importlib.import_module(library).ClientConnection
    wraps = (_send, _recv, _close) if ".sync." in library else (_asend, _arecv, _close)
    for name, wrap in zip(("send", "recv", "close"), wraps, strict=True):
        patch(connection, name, wrap)


def _note_sending(connection: Any, message: object) -> None:
    if connection not in _recorders and listeners:
        request, recorder = connection.request, None
        if is_of_interest("POST", request.path):
            headers = {name.lower(): value for name, value in request.headers.raw_items()}
            recorder = SocketRecorder(f"https://{headers.get('host')}{request.path}", headers)
        _recorders[connection] = recorder
    if recorder := _recorders.get(connection):
        sock = getattr(connection, "socket", None) or connection.transport.get_extra_info("socket")
        for call in recorder.sending(message):
            call.breaker.hold_socket(sock)


@contextlib.contextmanager
def _noting_end(connection: Any) -> Iterator[None]:
    """A timeout or a cancel of one `recv` leaves the socket, and its calls, open."""
    try:
        yield
    except ConnectionClosed as error:
        if recorder := _recorders.get(connection):
            recorder.ended(
                None if isinstance(error, ConnectionClosedOK) else ConnectionError(error)
            )
        raise


def _note_received(connection: Any, message: object) -> None:
    if recorder := _recorders.get(connection):
        recorder.received(message)


def _send(send: Method) -> Method:
    def tapped(connection: Any, message: object, *args: Any, **options: Any) -> Any:
        _note_sending(connection, message)
        with _noting_end(connection):
            return send(connection, message, *args, **options)

    return tapped


def _asend(send: Method) -> Method:
    async def tapped(connection: Any, message: object, *args: Any, **options: Any) -> Any:
        _note_sending(connection, message)
        with _noting_end(connection):
            return await send(connection, message, *args, **options)

    return tapped


def _recv(recv: Method) -> Method:
    def tapped(connection: Any, *args: Any, **options: Any) -> Any:
        with _noting_end(connection):
            message = recv(connection, *args, **options)
        _note_received(connection, message)
        return message

    return tapped


def _arecv(recv: Method) -> Method:
    async def tapped(connection: Any, *args: Any, **options: Any) -> Any:
        with _noting_end(connection):
            message = await recv(connection, *args, **options)
        _note_received(connection, message)
        return message

    return tapped


def _close(close: Method) -> Method:
    def tapped(connection: Any, *args: Any, **options: Any) -> Any:
        if recorder := _recorders.pop(connection, None):
            recorder.closed()
        return close(connection, *args, **options)

    return tapped
