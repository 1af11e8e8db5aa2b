"""Calls that are redirected, recorded by another tool, or hard to read."""

import asyncio
import contextlib
import gzip
import io
import json

import aiohttp
import httpx
import pytest
import requests
import vcr
from helpers import run_python

from llmevents import StreamError
from llmevents.tap import Tap
from llmevents.testing import Reply, check_grammar

ASK = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
BODY = json.dumps(ASK).encode()


@pytest.fixture
def events(bus, event_recorder):
    with Tap(bus):
        yield event_recorder.events
    check_grammar(event_recorder.events)


def with_aiohttp(url, **options):
    async def post():
        async with aiohttp.ClientSession() as session, session.post(url, **options) as response:
            await response.read()

    asyncio.run(post())


def with_httpx(url, **options):
    httpx.post(url, follow_redirects=True, **options)


@pytest.mark.parametrize("post", [requests.post, with_httpx, with_aiohttp])
@pytest.mark.parametrize("path", ["/new/chat/completions", "/anywhere"])
@pytest.mark.parametrize("status", [307, 308])
def test_a_redirect(llm_server, events, post, path, status):
    moved = Reply.http_error(status, "moved", headers={"location": path})
    llm_server.add(moved, Reply.capture(Reply("Hello").body("openai-chat")))
    post(f"{llm_server.url}/v1/chat/completions", json=ASK)
    starts = [event for event in events if event.type == "message_start"]
    assert [start.request.messages[0].text for start in starts] == ["Hi", "Hi"]
    assert (events[-1].message.text, events[-1].message.complete) == ("Hello", True)


@pytest.mark.parametrize("post", [requests.post, httpx.post])
@pytest.mark.parametrize("stream", [False, True])
def test_under_vcrpy(llm_server, bus, event_recorder, tmp_path, post, stream):
    llm_server.add("Hello")
    for _ in ("record", "replay"):
        with vcr.use_cassette(str(tmp_path / "cassette.yaml")), Tap(bus):
            post(f"{llm_server.url}/v1/chat/completions", json=ASK | {"stream": stream})
    ends = [event.message for event in event_recorder.events if event.type == "message_end"]
    assert [(end.text, end.complete) for end in ends] == [("Hello", True)] * 2


def test_a_file_is_read_and_a_streamed_upload_passes_no_critical_subscriber(
    llm_server, bus, events
):
    llm_server.add("Hello")
    bus.subscribe(lambda event: None, critical=True)
    url = f"{llm_server.url}/v1/chat/completions"
    requests.post(url, data=io.BytesIO(BODY))
    assert llm_server.requests[0].json == ASK and events[0].request.messages[0].text == "Hi"
    with pytest.raises(StreamError, match="streamed"):
        requests.post(url, data=iter([BODY]))
    assert len(llm_server.requests) == 1


def test_a_request_that_aiohttp_is_about_to_compress_is_read(llm_server, events):
    with contextlib.suppress(aiohttp.ClientError):  # The fake server cannot read it.
        with_aiohttp(f"{llm_server.url}/v1/chat/completions", json=ASK, compress=True)
    assert events[0].request.messages[0].text == "Hi"


def test_a_compressed_request_is_read(llm_server, events):
    headers = {"content-encoding": "gzip"}
    requests.post(f"{llm_server.url}/v1/messages", data=gzip.compress(BODY), headers=headers)
    assert events[0].request.messages[0].text == "Hi"


@pytest.mark.parametrize(
    ("make", "kept"),
    [
        (lambda: iter([BODY]), False),
        (lambda: BODY[:-1], True),
        (lambda: BODY[:-1] + b',"a":' + b"[" * 600 + b"]" * 600 + b"}", True),
        (lambda: BODY[:-1] + b',"a":' + b"[" * 50_000 + b"]" * 50_000 + b"}", True),
    ],
)
def test_a_request_that_cannot_be_read_is_published_as_far_as_it_is_known(
    llm_server, events, make, kept
):
    llm_server.add("Hello")
    with contextlib.suppress(requests.ConnectionError):  # The fake server cannot read them all.
        requests.post(f"{llm_server.url}/v1/chat/completions", data=make())
    extra = events[0].request.extra_body
    assert "could not read the body" in extra["unread"] and ("Hi" in extra.get("body", "")) == kept


@pytest.mark.parametrize("critical", [False, True])
def test_a_fault_of_the_taps_own_passes_no_critical_subscriber(
    llm_server, bus, monkeypatch, critical
):
    monkeypatch.setattr("llmevents.tap.exchange.recognise", lambda *args, **options: 1 / 0)
    llm_server.add("Hello")
    bus.subscribe(lambda event: None, critical=critical)
    with Tap(bus), pytest.raises(StreamError) if critical else contextlib.nullcontext():
        requests.post(f"{llm_server.url}/v1/chat/completions", json=ASK)
    assert len(llm_server.requests) == (not critical)


LATE_IMPORTS = """
import json, sys
print(sorted({"urllib3", "requests", "httpx", "aiohttp", "botocore"} & set(sys.modules)))
from gevent import monkey
monkey.patch_all()
import httpx, requests
for library in (httpx, requests):
    library.post(sys.argv[1], json=json.loads(sys.argv[2]))
    print(type(library.__loader__).__name__)
"""


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--audit", "log"]])
def test_the_program_is_the_first_to_import_each_library(llm_server, tmp_path, options):
    llm_server.add("Hello")
    (tmp_path / "app.py").write_text(LATE_IMPORTS)
    command = [
        "watch",
        "--quiet",
        *options,
        "app.py",
        f"{llm_server.url}/v1/chat/completions",
        BODY.decode(),
    ]
    done = run_python("-m", "llmevents", *command, cwd=tmp_path)
    assert done.stdout.split() == ["[]", "SourceFileLoader", "SourceFileLoader"], done.stderr
    assert done.stderr.startswith("llmevents: 2 calls |")
