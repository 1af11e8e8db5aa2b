"""Servers that misbehave below the level of `FakeServer`, and a proxy. All are on loopback."""

import contextlib
import json
import select
import socket
import ssl
import threading

import pytest
import trustme
from helpers import DONE, chunk

from llmevents import Client

HEAD = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"


def piece(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def answer_to(question):
    body = chunk(content=f"answer to {question}") + chunk("stop") + DONE
    return HEAD + piece(body) + piece(b"")


def read_head(file):
    """The headers of the next request, or `None` if the client has gone."""
    if not file.readline():
        return None
    lines = iter(lambda: file.readline().strip(), b"")
    return dict(line.decode().lower().split(": ", 1) for line in lines)


def client_for(url, **options):
    options = {"model": "m", "base_url": url, "max_retries": 0} | options
    return Client("openai-compatible", **options)


class Servers:
    def __init__(self, stack):
        self._stack = stack

    def listen(self, handle, tls=None):
        """Calls `handle(sock)` on a thread for each connection. Returns the URL."""
        listener = self._stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        self._stack.callback(listener.shutdown, socket.SHUT_RDWR)

        def serve(sock):
            with contextlib.suppress(OSError):
                sock = tls.wrap_socket(sock, server_side=True) if tls else sock
                with sock:
                    handle(sock)

        def accept():
            with contextlib.suppress(OSError):
                while True:
                    threading.Thread(target=serve, args=listener.accept()[:1], daemon=True).start()

        threading.Thread(target=accept, daemon=True).start()
        return f"{'https' if tls else 'http'}://127.0.0.1:{listener.getsockname()[1]}"

    def model(self, reply):
        """Calls `reply(sock, question)` for each request, and keeps connections open."""

        def handle(sock):
            with sock.makefile("rb") as file:
                while head := read_head(file):
                    body = json.loads(file.read(int(head["content-length"])))
                    reply(sock, body["messages"][-1]["content"])

        return self.listen(handle)

    def proxy(self, target_url, tls=None):
        """Tunnels every CONNECT to `target_url`."""

        def handle(sock):
            sock.recv(65536)
            port = int(target_url.rpartition(":")[2])
            with socket.create_connection(("127.0.0.1", port)) as server:
                sock.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                while True:
                    source = select.select([sock, server], [], [])[0][0]
                    if not (data := source.recv(65536)):
                        return
                    (server if source is sock else sock).sendall(data)

        return self.listen(handle, tls)


def ignore_everything(sock):
    while sock.recv(65536):
        pass


@pytest.fixture(name="servers")
def servers_fixture():
    with contextlib.ExitStack() as stack:
        yield Servers(stack)


@pytest.fixture(name="tls")
def tls_fixture(tmp_path, monkeypatch):
    """A server's context, whose certificate `requests` trusts."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    return context
