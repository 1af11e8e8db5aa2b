"""`cancel()` and the timeouts end a stream wherever it is blocked, and the server sees it."""

import asyncio
import contextlib
import socket
import ssl
import sys
import threading

import pytest
import requests
import trustme
from both_clients import client_kind, requests_only  # noqa: F401
from helpers import WAIT, failure_of

from llmevents import Client, Stream, StreamError
from llmevents.client.http import response
from llmevents.delivery import ThreadDelivery
from llmevents.testing import FakeServer, Fault, Reply, check_grammar

FOREVER = {"connect_timeout": None, "idle_timeout": None}
BLOCKED = {
    "headers": {"fault": Fault.stall_before_headers()},
    "body": {"fault": Fault.stall()},
    "mid-frame": {"fault": Fault.stall(at=30)},
    "close-delimited": {"fault": Fault.stall(), "transfer": "close"},
    "gzip": {"fault": Fault.stall(), "gzip": True},
    "keep-alives": {"fault": Fault.keep_alive()},
}


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture(params=["http", "https"])
def server(request, authority, tmp_path, monkeypatch):
    context = None
    if request.param == "https":
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1").configure_cert(context)
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    with FakeServer(tls=context) as server:
        yield server


def cancelled(stream):
    stream.cancel()
    return stream.result(WAIT).stop_reason == "cancelled"


@pytest.mark.parametrize("reused", [False, True])
@pytest.mark.parametrize("where", BLOCKED)
def test_cancel_wakes_it_and_the_server_sees(where, reused, server, bus, event_recorder):
    server.add(*["Warm"] * reused, Reply("Hi", **BLOCKED[where]), "Next")
    client = server.client(bus=bus, **FOREVER)
    if reused:
        client.chat("Hi")
    stream = client.stream("Hi").start()
    request = server.wait_for_request(1 + reused)
    assert request.stalled.wait(WAIT) and request.connection == 1
    if where not in ("headers", "mid-frame"):
        event_recorder.wait_for("text_delta", count=1 + reused)
    assert cancelled(stream)
    assert request.hung_up.wait(WAIT)
    assert client.stream("Hi").run().text == "Next"
    check_grammar(event_recorder.events)


def test_cancel_in_backoff(server, bus, event_recorder):
    server.add(Reply.http_error(429, headers={"retry-after": "100"}))
    stream = server.client(bus=bus).stream("Hi").start()
    event_recorder.wait_for("retry")
    assert cancelled(stream)
    assert len(server.requests) == 1


def test_cancel_in_a_tls_handshake():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"https://127.0.0.1:{listener.getsockname()[1]}"
        stream = Client("vllm", model="m", base_url=url, **FOREVER).stream("Hi").start()
        with listener.accept()[0] as peer:
            peer.settimeout(WAIT)
            assert peer.recv(1) == b"\x16"
            assert cancelled(stream)
            while peer.recv(4096):  # Times out unless the client hangs up.
                pass


@pytest.fixture
def full_listener():
    """A listener whose backlog is full, so that a further connect gets no answer."""
    if sys.platform != "linux":
        pytest.skip("other systems refuse the connection")
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listener:
        listener.settimeout(WAIT)
        with socket.create_connection(listener.getsockname()):
            yield listener


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_cancel_in_connect_and_the_request_is_never_sent(scheme, full_listener, monkeypatch):
    connecting, connect = threading.Event(), socket.socket.connect
    monkeypatch.setattr(socket.socket, "connect", lambda *a: (connecting.set(), connect(*a))[1])
    url = f"{scheme}://127.0.0.1:{full_listener.getsockname()[1]}"
    stream = Client("vllm", model="m", base_url=url, **FOREVER).stream("Hi").start()
    assert connecting.wait(WAIT)
    assert cancelled(stream)
    full_listener.accept()[0].close()
    address = full_listener.getsockname()
    with socket.create_connection(address) as ours, full_listener.accept()[0] as first:
        assert first.getpeername() == ours.getsockname()  # The cancelled one no longer waits.


def test_connect_timeout(full_listener):
    url = f"http://127.0.0.1:{full_listener.getsockname()[1]}"
    client = Client("vllm", model="m", base_url=url, connect_timeout=0.05, max_retries=0)
    error = failure_of(client.stream("Hi")).error
    assert error.kind == "timeout" and "connect_timeout" in error.detail


@requests_only
def test_cancel_with_a_session_or_a_response_of_ones_own(server):
    server.add(Reply("Hi", fault=Fault.stall_before_headers()), Reply("Hi", fault=Fault.stall()))
    with requests.Session() as session:
        ours = server.client(session=session).stream("Hi").start()
        assert server.wait_for_request().stalled.wait(WAIT) and cancelled(ours)
        reply = session.post(f"{server.url}/chat/completions", json={"stream": True}, stream=True)
        theirs = Stream(reply).start()
        assert server.requests[1].stalled.wait(WAIT) and cancelled(theirs)
        assert all(request.hung_up.wait(WAIT) for request in server.requests)


@pytest.mark.parametrize("own_dechunking", [True, False])
@requests_only
def test_a_late_cancel_spares_the_connections_next_user(own_dechunking, server, monkeypatch):
    if not own_dechunking:
        monkeypatch.setattr(response, "unread_chunked_socket", lambda raw: None)
    # A Content-Length or a last chunk that comes with the content frees the connection at once.
    body = Reply("One").body().replace(b"data: [DONE]\n\n", b"")
    server.add(Reply.capture(body), Reply("Two and more", fault=Fault.stall("Two")))
    client = server.client(pool_size=1)
    first, second = client.stream("Hi"), client.stream("Hi")
    events = iter(first)
    while next(events).type != "text_end":  # Its body has been read, but it has not ended.
        pass
    second.on_text_delta(lambda event: (first.cancel(), server.resume()))
    assert second.run().text == "Two and more"
    assert [request.connection for request in server.requests] == [1, 1]
    assert list(events)[-1].message.stop_reason == "cancelled"


@pytest.mark.parametrize("where", ["headers", "body", "close-delimited", "gzip"])
def test_idle_timeout(where, server):
    server.add(Reply("Hi", **BLOCKED[where]))
    error = failure_of(server.client(idle_timeout=0.1, max_retries=0).stream("Hi")).error
    assert error.kind == "timeout" and "idle_timeout" in error.detail


@pytest.mark.parametrize("where", BLOCKED)
def test_total_timeout_always_ends_it(where, llm_server):
    llm_server.add(Reply("Hi", **BLOCKED[where]))
    error = failure_of(llm_server.client(**FOREVER).stream("Hi", total_timeout=0.1)).error
    assert error.kind == "timeout" and "total_timeout" in error.detail


def test_total_timeout_leaves_no_time_for_a_long_backoff(llm_server):
    llm_server.add(Reply.http_error(429, headers={"retry-after": "100"}))
    error = failure_of(llm_server.client(total_timeout=60).stream("Hi")).error
    assert (error.kind, error.retry_after) == ("rate_limit", 100)


@pytest.mark.parametrize("provider", ["openai-chat", "anthropic"])
def test_keep_alives_do_not_hold_a_stream_for_ever(provider, llm_server, monkeypatch):
    monkeypatch.setattr("llmevents.client.call.KEEP_ALIVE_FACTOR", 0.1 / WAIT)
    llm_server.add(Reply("Hi", fault=Fault.keep_alive()))
    error = failure_of(
        llm_server.client(provider, idle_timeout=WAIT).stream("Hi", raw_frames=True)
    ).error
    assert error.kind == "timeout" and "keep-alives" in error.detail


@pytest.mark.parametrize("awaited", [False, True])
@requests_only
def test_total_timeout_ends_a_stream_that_a_stuck_subscriber_holds_back(awaited, llm_server):
    llm_server.add(Reply("Hello there", fault=Fault.stall()))
    stream, released = llm_server.client().stream("Hi", total_timeout=0.1), threading.Event()
    stream.subscribe(lambda event: released.wait(2 * WAIT), via=ThreadDelivery(max_pending=1))
    with pytest.raises(StreamError, match="total_timeout"):
        asyncio.run(asyncio.wait_for(stream, WAIT)) if awaited else stream.result(WAIT)
    released.set()


def test_an_untrusted_certificate_is_not_retried(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with FakeServer("Hi", tls=context) as server, contextlib.closing(server.client()) as client:
        error = failure_of(client.stream("Hi")).error
    assert (error.kind, error.retryable, server.requests) == ("connection", False, [])
    assert "certificate verify failed" in error.detail


@requests_only
def test_cancel_does_not_wait_for_a_hook_that_reads_the_body(llm_server):
    llm_server.add(Reply("Hi", fault=Fault.stall()))
    is_reading = threading.Event()
    with requests.Session() as session:
        session.hooks["response"].append(lambda reply, **_: [is_reading.set(), reply.text][0])
        stream = llm_server.client(session=session).stream("Hi").start()
        assert is_reading.wait(WAIT) and cancelled(stream)
        llm_server.resume()
