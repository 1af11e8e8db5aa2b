"""The proxy passes bytes and endings on unchanged, and publishes each call as it really ended."""

import gzip
import http.client
import json
import queue
import signal
import subprocess
import sys
import threading
from urllib.parse import urlsplit

import pytest
import requests
from helpers import WAIT, posix_only

from llmevents import Bus, ConfigError, StreamError
from llmevents.audit import read, verify
from llmevents.formats.registry import SENT_FORMATS
from llmevents.proxy import Proxy
from llmevents.testing import Fault, Reply

ASK = {
    "model": "m",
    "stream": True,
    "user": "u-17",
    "messages": [{"role": "user", "content": "Hi"}],
}
PATH = "/v1/chat/completions"


@pytest.fixture
def ends():
    return queue.Queue()


@pytest.fixture
def proxy(llm_server, bus, ends):
    bus.on_message_end(ends.put)
    with Proxy(llm_server.url, bus) as proxy:
        yield proxy


def received(url):
    """All that a client can tell: the status, the body, and whether that broke off."""
    chunks = []
    with requests.post(url + PATH, json=ASK, stream=True, timeout=WAIT) as response:
        try:
            chunks += response.iter_content(None)
        except requests.RequestException as error:
            return response.status_code, b"".join(chunks), type(error)
    return response.status_code, b"".join(chunks), None


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (Reply("Whole"), None),
        (Reply("Half of it", fault=Fault.cut("Half")), "truncated"),
        (Reply("Half of it", fault=Fault.drop("Half")), "connection"),
        (Reply.http_error(429), "rate_limit"),
    ],
)
def test_bytes_and_endings(proxy, llm_server, ends, reply, kind):
    llm_server.add(reply)
    assert received(proxy.url) == received(llm_server.url)
    end = ends.get(timeout=WAIT)
    assert (end.message.error and end.message.error.kind, end.metadata) == (kind, {"user": "u-17"})
    through, direct = llm_server.requests
    assert through.headers == {k: v for k, v in direct.headers.items() if k != "connection"}


@pytest.mark.parametrize("format", SENT_FORMATS)
def test_every_format(proxy, llm_server, ends, format):
    llm_server.add("Hello")
    client = llm_server.client("openai-compatible", format=format, base_url=proxy.url)
    assert client.chat("Hi").text == ends.get(timeout=WAIT).message.text == "Hello"


def test_a_client_that_hangs_up_closes_the_call_and_a_slow_one_holds_up_no_other(
    proxy, llm_server, ends
):
    llm_server.add(Reply("Half of it", fault=Fault.stall("Half")), "Whole")
    with requests.post(proxy.url + PATH, json=ASK, stream=True) as response:
        chunks = response.iter_content(None)
        assert any(b"Half" in chunk for chunk in chunks)
        assert received(proxy.url)[0] == 200 and ends.get(timeout=WAIT).message.complete
    assert llm_server.requests[0].hung_up.wait(WAIT)
    assert ends.get(timeout=WAIT).message.stop_reason == "cancelled"


def test_what_it_refuses(proxy, llm_server):
    own = urlsplit(proxy.url).netloc
    for method, target, headers, status in [
        ("CONNECT", own, {}, 400),
        ("POST", llm_server.url + PATH, {}, 400),
        ("POST", PATH, {"Host": "rebound.example"}, 421),
        ("POST", PATH, {"Content-Length": str(2**30)}, 413),
    ]:
        connection = http.client.HTTPConnection(own, timeout=WAIT)
        connection.request(method, target, headers=headers)
        assert connection.getresponse().status == status
        connection.close()
    assert not llm_server.requests
    with pytest.raises(ConfigError, match="holds no keys"):
        Proxy("http://me:secret@127.0.0.1:1", Bus())


@pytest.mark.parametrize("type", ["message_start", "text_delta"])
def test_it_fails_closed(llm_server, type):
    def fail(event):
        if event.type == type:
            raise OSError("full")

    llm_server.add("Hello")
    (bus := Bus(on_error=lambda *_: None)).subscribe(fail, critical=True)
    with Proxy(llm_server.url, bus) as proxy, pytest.raises(StreamError) as raised:
        llm_server.client(base_url=proxy.url, max_retries=0).chat("Hi")
    assert not raised.value.partial.text and len(llm_server.requests) == (type == "text_delta")


def test_a_compressed_request_is_read_and_passed_on_as_it_is(proxy, llm_server, bus):
    starts = []
    bus.on_message_start(starts.append)
    llm_server.add("Hello")
    body = gzip.compress(json.dumps(ASK).encode())
    requests.post(proxy.url + PATH, data=body, headers={"Content-Encoding": "gzip"})
    assert starts[0].request.messages[0].text == "Hi"
    assert llm_server.requests[0].headers["content-length"] == str(len(body))


@posix_only
def test_the_command(llm_server, tmp_path):
    llm_server.add("Hello")
    words = ["proxy", "--upstream", llm_server.url, "--port", "0", "--audit", tmp_path / "log"]
    with subprocess.Popen(
        [sys.executable, "-m", "llmevents", *words], stderr=-1, text=True
    ) as process:
        try:
            assert received(process.stderr.readline().split()[1])[0] == 200
        finally:
            process.send_signal(signal.SIGTERM)
        assert "1 call" in process.stderr.read() and process.wait(WAIT) == 0
    assert verify(tmp_path / "log") and list(read(tmp_path / "log"))[-1].message.text == "Hello"


def test_stop_ends_the_call_for_both_sides(proxy, llm_server, bus, ends):
    llm_server.add(Reply("Half of it", fault=Fault.stall("Half")))
    bus.on_text_delta(
        lambda event: threading.Thread(target=bus.cancel, args=[event.stream_id]).start()
    )
    assert received(proxy.url)[2] and llm_server.requests[0].hung_up.wait(WAIT)
    assert ends.get(timeout=WAIT).message.stop_reason == "cancelled"
