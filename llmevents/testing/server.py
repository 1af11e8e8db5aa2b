"""A real HTTP server on loopback that plays scripted replies."""

import contextlib
import socket
import socketserver
import ssl
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Self

from llmevents import Client
from llmevents.helpers import check_count, provider_named
from llmevents.system.process import on_fork
from llmevents.testing.playback import Playback, RecordedRequest
from llmevents.testing.reply import Reply

_Scripted = Reply | str | Callable[[RecordedRequest], Reply]


class _Listener(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024


class _LoopbackClient(Client):
    def bypass_proxies(self, *, keep_environment: bool) -> None:
        """Connect directly. With TLS, keep the environment for its `REQUESTS_CA_BUNDLE`."""
        self._transport.session.proxies = {"no_proxy": "127.0.0.1"}
        self._transport.session.trust_env = keep_environment


class FakeServer:
    """Answers each request in the format that its path asks for, streamed or not.

    It listens as soon as it is made. Close it, or use `with`.

    Args:
        replies: Played in order, and the last one again after that. A string is a `Reply` of
            that text, and a function is called with the request.
        tls: A server-side context, to speak HTTPS.

    Attributes:
        url: The address, with no path.
        requests: Every request so far.
    """

    def __init__(self, *replies: _Scripted, tls: ssl.SSLContext | None = None) -> None:
        self.requests: list[RecordedRequest] = []
        self._replies = deque(replies)
        self._last: _Scripted = Reply.http_error(400, "FakeServer has no reply: call add()")
        self._tls = tls
        self._changed = threading.Condition()
        self._sockets: set[socket.socket] = set()
        self._resumed = threading.Event()  # The requests since the last `resume` wait for this.
        self._connections = 0
        self._closed = False
        self._clients: list[Client] = []
        self._listener = _Listener(("127.0.0.1", 0), self._serve)  # type: ignore[arg-type]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._listener.server_address[1]}"
        self._thread = threading.Thread(target=self._accept, name="fake-server", daemon=True)
        self._thread.start()
        on_fork(self, FakeServer._after_fork)

    def _after_fork(self) -> None:
        self._closed = True  # The parent goes on serving, so a child's `close` must do nothing.

    def add(self, *replies: _Scripted) -> None:
        """Queue more replies."""
        self._replies += replies

    def client(self, provider: str = "openai-chat", **options: Any) -> Client:
        """Return a `Client` for this server, with a fake key and model. `close` closes it too."""
        format = options.get("format") or provider_named(provider).format
        base_url = self.url + "/v1" * format.startswith("openai")
        options = {"model": "fake-model", "api_key": "fake-api-key", "base_url": base_url} | options
        client = _LoopbackClient(provider, **options)
        if "session" not in options:
            client.bypass_proxies(keep_environment=bool(self._tls))
        self._clients.append(client)
        return client

    def wait_for_request(self, number: int = 1, timeout: float = 10) -> RecordedRequest:
        """Block until the `number`th request has come, counting from 1, and return it.

        Raises `TimeoutError` if that takes more than `timeout` seconds.
        """
        check_count("number", number)
        with self._changed:
            if not self._changed.wait_for(lambda: len(self.requests) >= number, timeout):
                raise TimeoutError(f"request {number} did not come within {timeout} s")
            return self.requests[number - 1]

    def resume(self) -> None:
        """End the stall of every request that has arrived, even one that has yet to stall."""
        with self._changed:
            self._resumed.set()
            self._resumed = threading.Event()

    def close(self) -> None:
        """Close its clients, stop listening and drop every connection."""
        if self._closed:
            return
        for client in self._clients:
            client.close()
        self._closed = True
        socket.create_connection(self._listener.socket.getsockname()).close()  # Wakes `accept`.
        self._thread.join()
        self._listener.server_close()
        with self._changed:
            for sock in self._sockets:
                with contextlib.suppress(OSError):
                    socket.socket.shutdown(sock, socket.SHUT_RDWR)
            self._changed.wait_for(lambda: not self._sockets, 5)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _accept(self) -> None:
        while not self._closed:
            self._listener.handle_request()

    def _serve(self, sock: socket.socket, address: Any, listener: _Listener) -> None:
        if self._tls:
            sock = self._tls.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
        with self._changed:
            if self._closed:
                sock.close()
                return
            self._sockets.add(sock)
            self._connections += 1
            number = self._connections
        try:
            with contextlib.suppress(OSError):
                Playback(sock, number, self._answer, listener)
        finally:
            with self._changed:
                sock.close()
                self._sockets.discard(sock)
                self._changed.notify_all()

    def _answer(self, request: RecordedRequest) -> tuple[Reply, threading.Event]:
        with self._changed:
            if self._replies:
                self._last = self._replies.popleft()
            reply, resumed = self._last, self._resumed
            self.requests.append(request)
            self._changed.notify_all()
        if isinstance(reply, str):
            reply = Reply(reply)
        return reply(request) if callable(reply) else reply, resumed
