"""The tap on each HTTP library, used directly. `test_sdks.py` has the SDKs on top of them."""

import asyncio
import contextlib
import gc
import json

import aiohttp
import botocore.awsrequest
import botocore.httpsession
import httpx
import httpx2
import pytest
import requests
from helpers import closed_port_url, run_python

from llmevents import Bus, ConfigError, Run, Stream, StreamError, ToolCall, from_wire, to_dict
from llmevents.tap import Tap
from llmevents.tap import patches as patching
from llmevents.tap.recognise import recognise
from llmevents.testing import EventRecorder, Fault, Reply, check_grammar

ASK = {"model": "m", "stream": True, "messages": [{"role": "user", "content": "Hi"}]}
TEXT = "One two three four"
KEY = "sk-0123456789abcdef"


def over_httpx(module):
    def read(url, body, headers):
        with module.Client() as client, client.stream("POST", url, json=body, headers=headers) as r:
            yield from r.iter_bytes()

    return read


def over_requests(url, body, headers):
    with requests.post(url, json=body, headers=headers, stream=True) as response:
        yield from response.iter_content(None)


def over_botocore(url, body, headers):
    request = botocore.awsrequest.AWSRequest(
        "POST", url, headers, json.dumps(body).encode(), stream_output=True
    )
    session = botocore.httpsession.URLLib3Session()
    with (
        contextlib.closing(session),
        contextlib.closing(session.send(request.prepare()).raw) as raw,
    ):
        yield from raw.stream(decode_content=True)


async def async_httpx(url, body, headers):
    async with httpx2.AsyncClient() as c, c.stream("POST", url, json=body, headers=headers) as r:
        async for data in r.aiter_bytes():
            yield data


async def async_aiohttp(url, body, headers):
    async with aiohttp.ClientSession() as s, s.post(url, json=body, headers=headers) as response:
        assert isinstance(response.content, aiohttp.StreamReader)
        async for line in response.content:
            yield line


def on_a_loop(chunks):
    def read(*args):
        with asyncio.Runner() as runner:
            generator = chunks(*args)

            async def step():
                return await anext(generator, None)

            try:
                yield from iter(lambda: runner.run(step()), None)
            finally:
                runner.get_loop().run_until_complete(generator.aclose())

    return read


LIBRARIES = {
    "httpx": over_httpx(httpx),
    "httpx2": over_httpx(httpx2),
    "async httpx2": on_a_loop(async_httpx),
    "requests": over_requests,
    "aiohttp": on_a_loop(async_aiohttp),
    "botocore": over_botocore,
}


@pytest.fixture(params=LIBRARIES)
def post(request, llm_server):
    def post(path="/v1/chat/completions", body=ASK, headers=None, url=llm_server.url):
        return LIBRARIES[request.param](url + path, body, headers or {})

    return post


@pytest.fixture
def events(bus, event_recorder):
    with Tap(bus):
        yield event_recorder.events
    if event_recorder.events:
        check_grammar(event_recorder.events)


def seen(chunks):
    """What the application gets: the bytes, or else the type of the exception."""
    try:
        return b"".join(chunks)
    except Exception as error:
        return type(error)


def verdict(events):
    message = events[-1].message
    return message.error.kind if message.error else message.stop_reason


@pytest.mark.parametrize(
    ("reply", "body", "expected"),
    [
        (Reply(TEXT), ASK, "stop"),
        (Reply(TEXT, gzip=True), ASK, "stop"),
        (Reply(TEXT, gzip=True), ASK | {"stream": False}, "stop"),
        (Reply(TEXT, fault=Fault.cut(at="two")), ASK, "truncated"),
        (Reply(TEXT, fault=Fault.drop(at="two")), ASK, "connection"),
        (Reply.http_error(429), ASK, "rate_limit"),
    ],
    ids=["whole", "gzip", "buffered", "cut", "drop", "429"],
)
def test_endings(post, reply, body, expected, llm_server, bus, event_recorder):
    llm_server.add(reply)
    without = seen(post(body=body))
    with Tap(bus):
        assert seen(post(body=body)) == without
        events = list(event_recorder.events)
    check_grammar(events)
    assert verdict(events) == expected and (expected != "stop" or events[-1].message.text == TEXT)
    assert (events[0].model, events[0].request.buffered) == ("m", not body["stream"])


@pytest.mark.parametrize(("stop_at", "expected"), [(b"One two", "cancelled"), (b'"stop"', "stop")])
def test_closing_early(post, stop_at, expected, llm_server, events):
    head = b"".join(Reply(TEXT).body().partition(stop_at)[:2])
    rest = Reply(TEXT).body()[len(head) :]
    llm_server.add(Reply(TEXT, fault=Fault.stall(at=len(head) + rest.index(b"\n\n") + 2)))
    with contextlib.closing(post()) as chunks:
        read = b""
        while stop_at not in read or not read.endswith(b"\n\n"):
            read += next(chunks)
    assert verdict(events) == expected


def test_a_refused_connection(post, events):
    assert isinstance(seen(post(url=closed_port_url())), type)
    assert verdict(events) == "connection"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/messages", {"to": "a", "messages": ["Hi"], "model": "sms"}),
        ("/api/chat", {"id": "chat", "messages": [{"role": "user", "parts": []}]}),
        ("/v1/responses", ["survey"]),
    ],
)
def test_other_requests_pass(post, path, body, llm_server, events):
    llm_server.add("Hi")
    seen(post(path, body))
    assert llm_server.requests[0].json == body and not events


def test_forms_and_our_own_calls_pass(llm_server, events):
    llm_server.add("Hi")
    requests.post(f"{llm_server.url}/v1/chat/completions", data={"messages": "Hi"})
    data = json.dumps(ASK).encode()
    length = {"content-length": str(len(data))}
    httpx.post(f"{llm_server.url}/v1/messages", content=iter([data]), headers=length)
    llm_server.client().chat("Hi")
    assert [request.json for request in llm_server.requests[:2]] == [None, ASK]
    assert not events


def test_credentials_reach_no_event(post, llm_server, events):
    secrets = [KEY, "query-secret-123456", "body-secret-1234567"]
    echo = json.dumps({"error": {"message": f"Wrong: {secrets}"}}).encode()
    llm_server.add(Reply.capture(echo, status=401))
    body = ASK | {"api_key": secrets[2], "messages": [{"role": "user", "content": f"Use {KEY}"}]}
    seen(post(f"/chat/completions?key={secrets[1]}", body, {"Authorization": f"Bearer {KEY}"}))
    text = f"{events} {list(map(to_dict, events))}"
    assert verdict(events) == "auth" and "Wrong" in text and not any(s in text for s in secrets)


@pytest.mark.parametrize("type", ["message_start", "text_delta", "message_end"])
def test_a_critical_subscriber_stops_the_call(post, type, llm_server, event_recorder):
    def audit(event):
        if event.type == type:
            raise OSError("disk full")

    llm_server.add(TEXT)
    bus = Bus(on_error=lambda *error: None)
    bus.subscribe(audit, critical=True)
    bus.subscribe(event_recorder)
    with Tap(bus):
        assert seen(post()) is StreamError
    check_grammar(event_recorder.events)
    assert verdict(event_recorder.events) == "subscriber"
    assert len(llm_server.requests) == (type != "message_start")


def test_any_other_subscriber_is_harmless(post, llm_server):
    llm_server.add(TEXT)
    errors = []
    bus = Bus(on_error=lambda *error: errors.append(error))
    bus.on_any(lambda event: 1 / 0)
    with Tap(bus):
        assert seen(post()) == Reply(TEXT).body()
    assert errors


def test_uninstalling_ends_an_open_call_on_the_bus_only(post, llm_server, bus, event_recorder):
    llm_server.add(Reply(TEXT, fault=Fault.stall(at="two")))
    with Tap(bus):
        chunks = post()
        first = next(chunks)
    check_grammar(event_recorder.events)
    count = len(event_recorder.events)
    llm_server.resume()
    assert first + seen(chunks) == Reply(TEXT).body()
    assert (verdict(event_recorder.events), len(event_recorder.events)) == ("cancelled", count)


@pytest.mark.parametrize("library", ["httpx", "requests"])
def test_a_dropped_response(library, llm_server, events, event_recorder):
    llm_server.add(Reply(TEXT, fault=Fault.stall()))
    url = f"{llm_server.url}/chat/completions"
    with httpx.Client() as client:
        if library == "httpx":
            client.send(client.build_request("POST", url, json=ASK), stream=True)
        else:
            requests.post(url, json=ASK, stream=True)
        gc.collect()
        assert event_recorder.wait_for("message_end").message.stop_reason == "cancelled"


def test_a_call_inside_a_run_is_its_child_and_is_not_waited_for(llm_server, bus, events):
    llm_server.add(TEXT, Reply(TEXT, fault=Fault.stall()))
    url = f"{llm_server.url}/chat/completions"
    with Run(bus=bus, metadata={"user": "a"}) as run:
        run.subscribe(heard := EventRecorder())
        with run.tool(ToolCall("c", "f")):
            requests.post(url, json=ASK)
        late = requests.post(url, json=ASK, stream=True)
    assert events[-1].usage.output_tokens == 5
    late.close()
    starts = [(e.parent_id, e.parent_tool, e.metadata) for e in events if e.type == "message_start"]
    assert starts == [(run.id, 0, {"user": "a"}), (run.id, None, {"user": "a"})]
    assert heard.events == events[1:]


def test_a_call_through_two_libraries_is_published_once(llm_server, events):
    def over_requests(request):
        return httpx.Response(200, content=requests.post(request.url, request.content).content)

    llm_server.add(TEXT)
    with httpx.Client(transport=httpx.MockTransport(over_requests)) as client:
        client.post(f"{llm_server.url}/chat/completions", json=ASK)
    assert len({event.stream_id for event in events}) == 1 and events[-1].message.text == TEXT


def test_a_response_that_our_own_stream_reads(llm_server, events):
    llm_server.add(TEXT)
    response = requests.post(f"{llm_server.url}/chat/completions", json=ASK, stream=True)
    stream = Stream(response, request=from_wire(ASK | {"api_key": KEY}, "openai-chat"))
    stream.subscribe(own := EventRecorder())
    assert stream.run() == events[-1].message
    assert (own.events[0].model, own.events[0].request.extra_body) == ("m", {"api_key": "***"})


def test_installing_twice_and_uninstalling_in_any_order(llm_server):
    def heard_by():
        before = [len(ends) for ends in heard]
        requests.post(f"{llm_server.url}/chat/completions", json=ASK)
        return [len(ends) - count for ends, count in zip(heard, before, strict=True)]

    llm_server.add(TEXT)
    original, buses, heard = requests.adapters.HTTPAdapter.send, [Bus(), Bus()], [[], []]
    for bus, ends in zip(buses, heard, strict=True):
        bus.on_message_end(ends.append)
    first, twin = Tap(buses[0]).install().install(), Tap(buses[0]).install()
    second = Tap(buses[1], hosts=["127.0.0.*"]).install()
    with Tap(buses[1], hosts="api.example.com"):
        assert heard_by() == [1, 1]
        first.uninstall()
        second.uninstall()
        assert heard_by() == [1, 0]
        twin.uninstall()
        twin.uninstall()
    assert heard_by() == [0, 0] and requests.adapters.HTTPAdapter.send is original
    with pytest.raises(ConfigError, match="not URLs"):
        Tap(Bus(), hosts=["https://api.example.com"])


@pytest.mark.parametrize(
    ("host", "is_heard"),
    [("[::1]:8080", True), ("[::1]:*", True), ("[::1]", True), ("::1", True), ("[::1]:80", False)],
)
def test_hosts_may_be_ipv6_addresses(host, is_heard, bus, event_recorder):
    transport = httpx.MockTransport(lambda request: httpx.Response(200, content=Reply("Hi").body()))
    with Tap(bus, hosts=host), httpx.Client(transport=transport) as client:
        client.post("http://[::1]:8080/v1/chat/completions", json=ASK)
    assert bool(event_recorder.events) == is_heard


def test_an_unknown_version_gives_one_warning(llm_server, bus, event_recorder, monkeypatch):
    monkeypatch.delattr(httpx.Client, "_send_single_request")
    monkeypatch.setattr(patching, "_warned", set())
    llm_server.add(TEXT)
    with pytest.warns(RuntimeWarning, match="version of httpx,") as caught, Tap(bus), Tap(bus):
        requests.post(f"{llm_server.url}/chat/completions", json=ASK)
    assert len(caught) == 1 and verdict(event_recorder.events) == "stop"


def test_the_installed_versions_are_known(monkeypatch):
    monkeypatch.setattr(patching, "_warned", set())
    with Tap(Bus()):
        assert not patching._warned


@pytest.mark.parametrize(
    ("url", "body", "expected"),
    [
        ("https://api.openai.com/v1/chat/completions", ASK, ("openai-chat", "m")),
        ("https://api.openai.com/v1/responses", {"model": "m", "input": "Hi"}, ("openai", "m")),
        ("https://api.anthropic.com/v1/messages?beta=true", ASK, ("anthropic", "m")),
        (
            "https://generativelanguage.googleapis.com/v1beta/models/gemini-x:generateContent",
            {"contents": []},
            ("gemini", "gemini-x"),
        ),
        (
            "https://bedrock-runtime.us-east-1.amazonaws.com/model/arn%3Aa%2Fb%3A0/converse-stream",
            {"messages": [{"role": "user", "content": []}]},
            ("bedrock", "arn:a/b:0"),
        ),
        (
            "https://mine.openai.azure.com/openai/deployments/d/chat/completions?api-version=1",
            {"messages": ASK["messages"]},
            ("azure", "d"),
        ),
        ("http://localhost:8000/v1/chat/completions", ASK, (None, "m")),
    ],
)
def test_the_provider_and_model_are_told_from_the_url(url, body, expected):
    call = recognise("POST", url, {}, json.dumps(body))
    assert (call.provider, call.request.model) == expected


def test_a_request_that_cannot_be_decoded_is_recorded_whole():
    body = ASK | {"messages": [{"role": "user", "content": "Hi"}, 5]}
    assert (
        recognise(
            "POST", "http://127.0.0.1/chat/completions", {}, json.dumps(body)
        ).request.extra_body
        == body
    )


def test_a_fork_and_the_exit(llm_server):
    llm_server.add(Reply(TEXT, fault=Fault.stall()), TEXT)
    code = f"""
import os, sys, requests
from llmevents import Bus
from llmevents.tap import Tap

bus, who = Bus(), "parent"
bus.on_message_end(lambda event: print(who, event.message.stop_reason, flush=True))
Tap(bus).install()
left_open = requests.post(sys.argv[1], json={ASK}, stream=True)
if not os.fork():
    who = "child"
    requests.post(sys.argv[1], json={ASK})
    sys.exit()
os.wait()
"""
    done = run_python("-c", code, f"{llm_server.url}/chat/completions")
    assert (done.stdout, done.stderr) == ("child stop\nparent cancelled\n", "")
