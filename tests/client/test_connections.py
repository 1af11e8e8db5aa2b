"""Interim replies, proxies, uploads, and waking a read where `shutdown` does not."""

import asyncio
import signal
import socket
import threading

import pytest
import requests
from both_clients import client_kind, requests_only  # noqa: F401
from helpers import WAIT, closed_port_url, failure_of
from urllib3.contrib import pyopenssl
from wire_helpers import answer_to, client_for, ignore_everything, piece, read_head

from llmevents import Stream, StreamError
from llmevents.client.http.response import WakeableSocket
from llmevents.system.threads import WAKE_INTERVAL, Latch
from llmevents.testing import FakeServer, Fault, Reply, check_grammar

from wire_helpers import servers_fixture, tls_fixture  # noqa: F401  # isort: skip

EARLY_HINTS = b"HTTP/1.1 103 Early Hints\r\nlink: </a>; rel=preload\r\ncontent-length: 0\r\n\r\n"
PROCESSING = b"HTTP/1.1 102 Processing\r\n\r\n"
CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"


@pytest.mark.parametrize(
    ("client_kind", "own_session"),
    [("Client", False), ("Client", True), ("AsyncClient", False)],
    indirect=["client_kind"],
)
@pytest.mark.parametrize(
    "interim",
    [CONTINUE, PROCESSING, EARLY_HINTS, b"HTTP/1.1 199 Odd\r\n\r\n", (PROCESSING + CONTINUE) * 3],
    ids=["100", "102", "103", "199", "several"],
)
def test_interim_replies_are_passed_over(interim, own_session, servers):
    connections = set()

    def reply(sock, question):
        connections.add(sock)
        sock.sendall(interim * (question != "warm") + answer_to(question))

    url, session = servers.model(reply), requests.Session() if own_session else None
    if session:  # It then has a connection that we did not open.
        session.post(url, json={"messages": [{"content": "warm"}]})
    client = client_for(url, session=session)
    assert [client.stream(q).run().text for q in "abc"] == [f"answer to {q}" for q in "abc"]
    assert len(connections) == 1 + own_session


def answer_late(first_reply):
    """The rest of the first question's response comes only when the next question does."""
    owed = {}

    def reply(sock, question):
        if question == "a":
            owed[sock] = answer_to("a")
        sock.sendall(first_reply if question == "a" else owed.pop(sock, answer_to(question)))

    return reply


def test_a_connection_that_has_switched_protocols_is_not_used_again(servers):
    client = client_for(servers.model(answer_late(b"HTTP/1.1 101 Switching Protocols\r\n\r\n")))
    assert failure_of(client.stream("a")).error.status == 101
    assert client.stream("b").run().text == "answer to b"


@requests_only  # aiohttp does not tell of such bytes.
def test_nor_is_one_with_bytes_after_its_body(servers):
    client = client_for(servers.model(answer_late(answer_to("a") + b"HTTP/1.1 200")))
    assert [client.stream(q).run().text for q in "ab"] == ["answer to a", "answer to b"]


@requests_only
def test_nor_is_one_whose_interim_reply_another_client_took_for_the_response(servers):
    url, session = servers.model(answer_late(EARLY_HINTS)), requests.Session()

    def ask(question):
        return Stream(session.post(url, json={"messages": [{"content": question}]}, stream=True))

    assert "interim reply" in failure_of(ask("a")).error.detail
    assert ask("b").run().text == "answer to b"


@pytest.mark.parametrize("again", [CONTINUE, PROCESSING], ids=["100", "102"])
def test_interim_replies_do_not_hold_a_call_for_ever(again, servers, monkeypatch):
    monkeypatch.setattr("llmevents.client.call.KEEP_ALIVE_FACTOR", 0.1 / WAIT)
    hung_up = threading.Event()

    def reply(sock, question):
        try:
            while not hung_up.wait(0.01):
                sock.sendall(again)
        finally:
            hung_up.set()

    error = failure_of(client_for(servers.model(reply), idle_timeout=WAIT).stream("a")).error
    assert error.kind == "timeout" and "no final reply" in error.detail
    assert hung_up.wait(WAIT)


# Waking


@pytest.fixture(params=["direct", "pyopenssl", "http-proxy", "https-proxy"])
def secure_server(request, servers, tls, monkeypatch):
    with FakeServer(tls=tls) as server:
        if request.param == "pyopenssl":
            pyopenssl.inject_into_urllib3()
            request.addfinalizer(pyopenssl.extract_from_urllib3)
        elif request.param != "direct":
            proxy = servers.proxy(server.url, tls if request.param == "https-proxy" else None)
            monkeypatch.setenv("HTTPS_PROXY", proxy)
        yield server


@pytest.mark.parametrize("shutdown_wakes", [True, False])
@pytest.mark.parametrize(
    "reply", [{}, {"transfer": "close", "gzip": True}], ids=["chunked", "gzip"]
)
def test_cancel_wakes_a_read_on_any_socket(
    reply, shutdown_wakes, secure_server, bus, event_recorder, monkeypatch
):
    if not shutdown_wakes:  # As on Windows.
        monkeypatch.setattr(socket.socket, "shutdown", lambda sock, how: None)
    secure_server.add(Reply("Hi", fault=Fault.stall(), **reply))
    stream = client_for(secure_server.url, bus=bus, idle_timeout=None).stream("Hi").start()
    event_recorder.wait_for("text_delta")
    assert secure_server.requests[0].stalled.wait(WAIT)
    stream.cancel()
    assert stream.result(WAIT).stop_reason == "cancelled"
    assert secure_server.requests[0].hung_up.wait(WAIT)
    check_grammar(event_recorder.events)


def test_whole_replies_errors_and_timeouts_on_any_socket(secure_server):
    stall = Reply("Hi", fault=Fault.stall())
    secure_server.add("One", Reply.http_error(400, "their words"), "Two", stall)
    client = client_for(secure_server.url, idle_timeout=None)
    assert client.stream("Hi").run().text == "One"
    assert failure_of(client.stream("Hi")).error.detail == "their words"
    assert client.stream("Hi").run().text == "Two"
    assert [request.connection for request in secure_server.requests] == [1, 1, 1]
    with pytest.raises(StreamError, match="total_timeout"):
        client.stream("Hi", total_timeout=0.1).result(WAIT)


@pytest.mark.parametrize("transfer", ["chunked", "close"])
@requests_only
def test_a_read_goes_on_after_many_wake_intervals(transfer, secure_server, monkeypatch):
    monkeypatch.setattr("llmevents.client.http.response.WAKE_INTERVAL", 0.001)
    secure_server.add(Reply("Some slow words", pace=0.02, transfer=transfer, gzip=True))
    assert client_for(secure_server.url).stream("Hi").run().text == "Some slow words"


@requests_only
def test_only_the_thread_that_reads_a_socket_sets_its_timeout(servers, monkeypatch):
    """That thread may close the socket at any moment, and a whole answer would then raise."""
    unended_body = answer_to("a").removesuffix(piece(b""))
    client = client_for(servers.model(lambda sock, question: sock.sendall(unended_body)))
    threads, settimeout = set(), socket.socket.settimeout

    def note_thread(sock, seconds):
        threads.add(threading.current_thread())
        settimeout(sock, seconds)

    async def ask():
        return await client.stream("a")

    monkeypatch.setattr(socket.socket, "settimeout", note_thread)
    assert asyncio.run(ask()).text == "answer to a"
    assert threads
    assert threading.current_thread() not in threads


@requests_only
def test_urllib3_still_has_what_waking_uses(llm_server):
    llm_server.add("Hi")
    with requests.post(f"{llm_server.url}/chat/completions", json={}, stream=True) as reply:
        assert WakeableSocket.under(reply.raw) is not None


@requests_only
def test_no_wait_blocks_for_longer_than_the_wake_interval():
    """On Windows, Ctrl-C is noticed only when a wait returns."""
    latch, waits = Latch(), []

    class Gate:
        def acquire(self, timeout):
            waits.append(timeout)
            latch.is_set = len(waits) == 3

    latch._gate = Gate()
    assert latch.wait() and waits == [WAKE_INTERVAL] * 3


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
@pytest.mark.parametrize("kind", [TimeoutError, LookupError])
@requests_only
def test_a_signal_handlers_exception_is_not_taken_for_the_sockets(kind, llm_server, request):
    def give_up(number, frame):
        if frame.f_code.co_filename.endswith("response.py"):
            raise kind("the job took too long")

    def keep_signalling():
        while not ended.wait(0.01):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    before, ended = signal.signal(signal.SIGUSR1, give_up), threading.Event()
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, before))
    llm_server.add(Reply("Hi", fault=Fault.stall()))
    stream, signaller = llm_server.client().stream("Hi"), threading.Thread(target=keep_signalling)
    stream.on_text_delta(lambda event: signaller.start())
    stream.on_text_end(lambda event: (ended.set(), signaller.join()))
    error = failure_of(stream).error
    assert "Error: the job took too long" in error.detail and not error.retryable


# Timeouts, and what they are called


def test_connect_timeout_does_not_cut_a_steady_upload(servers):
    pause = threading.Event().wait

    def read_slowly(sock):
        with sock.makefile("rb") as file:
            left = int(read_head(file)["content-length"])
            while left:
                left -= len(file.read(min(left, 2**20)))
                pause(0.1)
        sock.sendall(answer_to("it all"))

    client = client_for(servers.listen(read_slowly), connect_timeout=0.5)
    assert client.stream("x" * 16 * 2**20).run().text == "answer to it all"


def test_an_upload_that_stalls_is_named(servers):
    released = threading.Event()
    client = client_for(servers.listen(lambda sock: released.wait(WAIT)), idle_timeout=0.1)
    error = failure_of(client.stream("x" * 32 * 2**20)).error
    released.set()
    assert error.kind == "timeout" and "no more of the request for idle_timeout" in error.detail


@pytest.mark.parametrize("proxied", [False, True])
def test_a_stalled_handshake_or_tunnel_is_connect_timeout(proxied, servers, monkeypatch):
    mute = servers.listen(ignore_everything)
    if proxied:
        monkeypatch.setenv("HTTPS_PROXY", mute)
    client = client_for(mute.replace("http", "https"), connect_timeout=0.1)
    error = failure_of(client.stream("Hi")).error
    assert error.kind == "timeout" and "within connect_timeout" in error.detail
    assert ("through the proxy 127.0.0.1" in error.detail) == proxied


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_dead_proxy_is_named_without_its_password(scheme, monkeypatch):
    proxy = closed_port_url().removeprefix("http://")
    monkeypatch.setenv(f"{scheme.upper()}_PROXY", f"http://me:SECRET@{proxy}")
    error = failure_of(client_for(closed_port_url().replace("http", scheme)).stream("Hi")).error
    assert error.kind == "connection" and error.detail.startswith(f"the proxy {proxy} gave no")
    assert "SECRET" not in error.detail


def test_so_is_one_that_refuses(servers, monkeypatch):
    refusal = b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n"
    monkeypatch.setenv("HTTPS_PROXY", servers.listen(lambda s: s.recv(9999) and s.sendall(refusal)))
    error = failure_of(client_for(closed_port_url().replace("http", "https")).stream("Hi")).error
    assert error.detail.startswith("the proxy 127.0.0.1") and "407" in error.detail
