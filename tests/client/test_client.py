"""Transport, errors, retries and keys, over real sockets."""

import gzip
import json
import logging
import traceback
from email.utils import formatdate

import httpx
import pytest
import requests
from both_clients import client_kind, requests_only  # noqa: F401
from helpers import PROVIDER_OF, WAIT, closed_port_url, failure_of, rich_reply

from llmevents import Client, ConfigError
from llmevents.client.http import response
from llmevents.formats.registry import SENT_FORMATS
from llmevents.testing import FakeServer, Fault, Reply, check_grammar

KEY = "sk-very-secret-key"
AT_ONCE = {"retry-after": "0"}


EVERY_READER = pytest.mark.parametrize(
    ("client_kind", "_reader"),
    [("Client", "own-dechunking"), ("Client", "public-api"), ("AsyncClient", "aiohttp")],
    indirect=True,
)


@pytest.fixture
def _reader(request, monkeypatch):
    if request.param == "public-api":
        monkeypatch.setattr(response, "unread_chunked_socket", lambda raw: None)


@pytest.mark.parametrize("buffered", [False, True])
@pytest.mark.parametrize("format", SENT_FORMATS)
def test_a_whole_call(format, buffered, llm_server, bus, event_recorder):
    llm_server.add(rich_reply(delta_size=3))
    client = llm_server.client(PROVIDER_OF[format], bus=bus)
    message = client.chat("Hi") if buffered else client.stream("Hi").run()
    check_grammar(event_recorder.events)
    assert (message.thinking, message.text) == ("Two cities.", "Looking up both, café ☕.")
    assert [call.arguments["city"] for call in message.tool_calls] == ["Oslo", "Lima"]
    assert (message.provider, message.format) == (PROVIDER_OF[format], format)
    assert (message.usage.input_tokens, message.usage.total_tokens) == (10, 15)
    assert (sum(name.endswith("_delta") for name in event_recorder.types) == 4) == buffered


@EVERY_READER
@pytest.mark.usefixtures("_reader")
@pytest.mark.parametrize("gzip", [False, True])
@pytest.mark.parametrize("transfer", ["chunked", "close"])
def test_a_frame_is_delivered_before_the_next_is_sent(transfer, gzip, llm_server):
    llm_server.add(
        Reply("First \u2028second", fault=Fault.stall("F"), transfer=transfer, gzip=gzip)
    )
    stream = llm_server.client(idle_timeout=WAIT).stream("Hi")
    stream.on_text_delta(lambda event: llm_server.resume())
    assert stream.run().text == "First \u2028second"


@requests_only
def test_urllib3_still_has_what_our_own_dechunking_uses(llm_server):
    llm_server.add("Hi")
    with requests.post(f"{llm_server.url}/chat/completions", json={}, stream=True) as reply:
        assert response.unread_chunked_socket(reply.raw).read1(2).isalnum()


@EVERY_READER
@pytest.mark.usefixtures("_reader")
@pytest.mark.parametrize("format", SENT_FORMATS)
def test_connections_are_reused(format, llm_server):
    llm_server.add("a", Reply.http_error(500, headers=AT_ONCE), Reply("b", gzip=True), "c")
    client = llm_server.client(PROVIDER_OF[format])
    client.stream("Hi").run(), client.stream("Hi").run(), client.chat("Hi"), client.chat("Hi")
    assert [request.connection for request in llm_server.requests] == [1] * 5


@pytest.mark.parametrize("fault", [Fault.stall, Fault.keep_alive, Fault.reset])
def test_what_follows_the_end_marker_neither_holds_up_nor_fails_the_call(fault, llm_server):
    llm_server.add(Reply("Hi", fault=fault(at=10**6)))
    assert llm_server.client().stream("Hi").start().result(WAIT).complete


@EVERY_READER
@pytest.mark.usefixtures("_reader")
@pytest.mark.parametrize("format", SENT_FORMATS)
@pytest.mark.parametrize(
    ("fault", "transfer", "kind"),
    [
        (Fault.cut, "chunked", "truncated"),
        (Fault.drop, "close", "truncated"),
        (Fault.drop, "chunked", "connection"),
        (Fault.reset, "close", "connection"),
        (Fault.error, "chunked", "provider"),
    ],
)
def test_no_retry_after_the_first_block(
    format, fault, transfer, kind, llm_server, bus, event_recorder, request
):
    if transfer == "close" and request.getfixturevalue("client_kind") == "AsyncClient":
        kind = "truncated"  # aiohttp takes a reset for the end of such a body.
    llm_server.add(Reply("Half an answer", fault=fault(at="Half"), transfer=transfer))
    error = failure_of(llm_server.client(PROVIDER_OF[format], bus=bus).stream("Hi"))
    assert (error.error.kind, error.partial.text, len(llm_server.requests)) == (kind, "Half an ", 1)
    check_grammar(event_recorder.events)


def test_retries(llm_server, bus, event_recorder, event_snapshot):
    role_frame = Reply("Hi").body().index(b"\n\n") + 2
    llm_server.add(
        Reply.http_error(429, "slow down", headers={"retry-after-ms": "7", "x-request-id": "r1"}),
        Reply("Hi", fault=Fault.error("worker lost", at=role_frame)),
        "Hi",
    )
    llm_server.client(bus=bus).stream("Hi", metadata={"purpose": "test"}).run()
    check_grammar(event_recorder.events)
    first, second = event_recorder.events[1:3]
    assert (first.delay, first.error.request_id, second.error.request_id) == (0.007, "r1", None)
    assert 0.75 <= second.delay <= 1
    assert event_recorder == event_snapshot


def openai_error(type, code=None, message="their words"):
    return {"error": {"message": message, "type": type, "code": code}}


def claude_error(type, **more):
    return {"type": "error", "error": {"type": type, "message": "their words", **more}}


BAD = "invalid_request_error"
SPENT = {"error_code": "enforced_spend_limit_reached"}
ERRORS = [
    (401, openai_error(BAD, "invalid_api_key"), {}, "auth", 1),
    (403, {"message": "their words"}, {}, "auth", 1),
    (400, openai_error(BAD), {}, "bad_request", 1),
    (404, {"error": "their words"}, {}, "bad_request", 1),
    (422, {"detail": [{"msg": "their words"}]}, {}, "bad_request", 1),
    (400, openai_error(BAD, "context_length_exceeded"), {}, "context_overflow", 1),
    (400, openai_error(BAD, message="Prompt is too long, their words"), {}, "context_overflow", 1),
    (402, {"error": {"code": 402, "message": "their words"}}, {}, "quota", 1),
    (429, openai_error("insufficient_quota"), {}, "quota", 1),
    (429, claude_error("rate_limit_error", details=SPENT), {}, "quota", 1),
    (429, claude_error("rate_limit_error"), {}, "rate_limit", 3),
    (429, {"message": "Too many input tokens, their words"}, {}, "rate_limit", 3),
    (429, openai_error(None), {"retry-after": "121"}, "rate_limit", 1),
    (429, openai_error(None), {"retry-after": formatdate(0, usegmt=True)}, "rate_limit", 3),
    (408, "their words", {}, "timeout", 3),
    (409, openai_error(BAD), {}, "provider", 3),
    (500, openai_error("server_error"), {}, "provider", 3),
    (500, openai_error("server_error"), {"x-should-retry": "false"}, "provider", 1),
    (400, openai_error(BAD), {"x-should-retry": "true"}, "bad_request", 3),
    (502, "<html><title>their words</title></html>", {}, "provider", 3),
    (529, claude_error("overloaded_error"), {}, "overloaded", 3),
]


@pytest.mark.parametrize(("status", "body", "headers", "kind", "attempts"), ERRORS)
def test_http_errors(status, body, headers, kind, attempts, llm_server, bus, event_recorder):
    body = body if isinstance(body, str) else json.dumps(body)
    llm_server.add(Reply.capture(body.encode(), status=status, headers=AT_ONCE | headers))
    error = failure_of(llm_server.client(bus=bus).stream("Hi")).error
    assert (error.kind, error.status) == (kind, status)
    assert "their words" in error.detail
    assert len(llm_server.requests) == event_recorder.events[-1].observation.attempts == attempts
    check_grammar(event_recorder.events)


@pytest.mark.parametrize("status", [500, 307])
def test_an_endless_error_body_is_not_read_to_its_end(status, llm_server):
    bomb, headers = gzip.compress(b"x" * 10**7), {"content-encoding": "gzip", "location": "/x"}
    llm_server.add(Reply.capture(bomb, status=status, headers=headers, fault=Fault.stall(10**9)))
    error = failure_of(llm_server.client(max_retries=0).stream("Hi")).error
    assert error.status == status and len(error.detail) <= 2000
    assert llm_server.requests[0].hung_up.wait(WAIT)


def test_a_server_that_is_down_is_named():
    url = closed_port_url()
    error = failure_of(Client("vllm", model="m", base_url=url, max_retries=0).stream("Hi")).error
    assert (error.kind, error.retryable) == ("connection", True)
    assert error.detail.startswith(f"cannot reach {url[7:]}: Connection refused")


@pytest.mark.parametrize("status", [301, 307])
def test_redirects_are_not_followed(status, llm_server):
    with FakeServer("Hi") as elsewhere:
        llm_server.add(Reply.http_error(status, headers={"location": elsewhere.url}))
        error = failure_of(llm_server.client("anthropic").stream("Hi")).error
    assert elsewhere.url in error.detail
    assert elsewhere.requests == []


def test_netrc_does_not_replace_the_key(llm_server, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login me password mine")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    llm_server.add("Hi")
    for key in (KEY, None):
        Client("openai-compatible", model="m", base_url=llm_server.url, api_key=key).chat("Hi")
    assert [r.headers.get("authorization") for r in llm_server.requests] == [f"Bearer {KEY}", None]


@pytest.mark.parametrize(
    ("provider", "variable", "header", "value"),
    [
        ("openai-chat", "OPENAI_API_KEY", "authorization", f"Bearer {KEY}"),
        ("anthropic", "ANTHROPIC_API_KEY", "x-api-key", KEY),
        ("anthropic", "ANTHROPIC_AUTH_TOKEN", "authorization", f"Bearer {KEY}"),
        ("azure", "AZURE_OPENAI_API_KEY", "api-key", KEY),
        ("openai-compatible", "OPENAI_API_KEY", None, None),
        ("vllm", "OPENAI_API_KEY", None, None),
    ],
)
def test_each_provider_gets_its_own_key_only(
    provider, variable, header, value, llm_server, monkeypatch
):
    monkeypatch.setenv(variable, f" {KEY}\n")
    llm_server.add("Hi")
    llm_server.client(provider, api_key=None).chat("Hi")
    sent = {name: text for name, text in llm_server.requests[0].headers.items() if KEY in text}
    assert sent == ({header: value} if header else {})


def sign(request):
    request.headers["Authorization"] = f"Bearer {KEY}"
    return request


@pytest.mark.parametrize(
    "credentials", [{"api_key": KEY}, {"headers": {"X-Gateway-Token": KEY}}, {"auth": sign}]
)
@pytest.mark.parametrize(
    "reply",
    [
        Reply.http_error(401, "x" * 1990 + KEY, headers={"x-request-id": KEY}),
        Reply("Hi", fault=Fault.error(f"bad key {KEY}")),
        Reply.capture(f"data: {KEY}\n\n".encode()),
        Reply.capture(f"{KEY}\n".encode(), headers={"content-encoding": "gzip"}),
        Reply("Hi", headers={"content-length": "5", "transfer-encoding": KEY}),
    ],
)
def test_a_key_appears_nowhere(credentials, reply, llm_server, bus, event_recorder, caplog):
    caplog.set_level(logging.DEBUG)
    llm_server.add(reply)
    client = llm_server.client(bus=bus, max_retries=0, **credentials)
    extra = {"mcp_servers": [{"authorization_token": KEY}]}
    stream = client.stream("Hi", raw_frames=True, extra_body=extra)
    error = failure_of(stream)
    shown = [client, vars(client), stream, error, event_recorder.events, caplog.text]
    assert KEY[:9] not in repr([*shown, traceback.format_exception(error)])
    assert llm_server.requests[0].json["mcp_servers"] == extra["mcp_servers"]


@pytest.mark.parametrize("key", [f"{KEY}\nX: y", f"{KEY}…"])
def test_an_unusable_key_is_refused_without_quoting_it(key):
    for options in ({"api_key": key}, {"headers": {"x-api-key": key}}):
        with pytest.raises(ConfigError, match="line break or a non-ASCII") as caught:
            Client("anthropic", base_url=closed_port_url(), **options)
        assert KEY not in repr(caught.value)


@pytest.mark.parametrize(
    ("provider", "options", "words"),
    [
        ("antropic", {}, "Did you mean 'anthropic'"),
        ("anthropic", {}, "set ANTHROPIC_API_KEY"),
        ("openai-compatible", {"base_url": None}, "pass base_url="),
        ("vllm", {"base_url": "localhost:8000"}, "starts with http://"),
        ("vllm", {"base_url": httpx.URL("http://127.0.0.1:9")}, "base_url must be a string"),
        ("vllm", {"session": object()}, "session= is an? .*Session, not object"),
        ("vllm", {"format": "chat"}, "unknown format"),
        ("vllm", {"idle_timeout": 0}, "idle_timeout must be a positive"),
    ],
)
def test_configuration_mistakes(provider, options, words):
    with pytest.raises(ConfigError, match=words):
        Client(provider, **{"base_url": closed_port_url()} | options)


@requests_only
def test_a_session_of_ones_own_is_used_and_left_open(llm_server):
    llm_server.add("Hi")
    with requests.Session() as session:
        session.headers["x-team"] = "red"
        for _ in range(2):
            with llm_server.client(session=session) as client:
                client.chat("Hi")
    assert [(r.headers["x-team"], r.connection) for r in llm_server.requests] == [("red", 1)] * 2


def test_closing_a_client_cancels_its_streams(llm_server):
    llm_server.add(Reply("Hi", fault=Fault.stall()))
    with llm_server.client() as client:
        stream = client.stream("Hi").start()
        llm_server.wait_for_request()
    assert stream.result(WAIT).stop_reason == "cancelled"
    with pytest.raises(ConfigError, match="closed"):
        client.stream("Hi")


def test_an_unknown_keyword_is_told_what_to_do(llm_server):
    with pytest.raises(TypeError, match="idle_timeout"):
        llm_server.client(timeout=3)
    with pytest.raises(TypeError, match="Did you mean max_tokens="):
        llm_server.client().chat("Hi", max_token=3)
    with pytest.raises(TypeError, match=r'extra_body=\{"top_p"'):
        llm_server.client().stream("Hi", top_p=0.3)


@requests_only
def test_a_stream_that_was_never_driven_warns(llm_server):
    with pytest.warns(RuntimeWarning, match=r"call run\(\)"):
        llm_server.client().stream("Hi")
