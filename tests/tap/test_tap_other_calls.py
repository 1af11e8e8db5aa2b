"""The calls that are not one POST and one chat: other operations, stored replies and sockets."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.pool import ThreadPool

import openai
import pytest
import requests
from audit_helpers import replayed, write
from helpers import WAIT
from websockets.sync.server import serve

from llmevents import Run, Transcript
from llmevents.audit import turns, verify
from llmevents.cli import main
from llmevents.proxy import Proxy
from llmevents.tap import Tap
from llmevents.testing import EventRecorder, Reply, check_grammar

CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
SAID = {
    "type": "message",
    "role": "assistant",
    "content": [{"type": "output_text", "text": "Done"}],
}


@pytest.fixture
def events(bus):
    bus.subscribe(recorder := EventRecorder())
    yield recorder.events
    check_grammar(recorder.events) if recorder.events else None


@contextlib.contextmanager
def answering(*bodies):
    """A server that gives these bodies in turn, whatever it is asked."""
    remaining = list(bodies)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(remaining.pop(0)).encode())

        do_GET = do_POST  # noqa: N815

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def replies(events):
    return [event.message for event in events if event.type == "message_end"]


@pytest.mark.parametrize(
    ("path", "body", "operation", "tokens"),
    [
        ("/v1/embeddings", {"model": "m"}, "embeddings", 7),
        ("/v1beta/models/m:embedContent", {}, "embeddings", 7),
        ("/model/m/invoke", {"inputText": "Hi"}, "invoke", 7),
        ("/v1/rerank", {"model": "m"}, "rerank", 7),
        ("/v1/messages/count_tokens", CHAT, "count_tokens", None),
        ("/v1/batches", {"orders": [{"model": "X200"}]}, None, None),
        ("/analytics/realtime", {}, None, None),
        ("/todos/completions", {"prompt": "Drink water"}, None, None),
    ],
)
def test_other_operations(bus, events, path, body, operation, tokens):
    with answering({"data": [0.5] * 9000, "usage": {"prompt_tokens": 7}}) as url, Tap(bus):
        requests.post(url + path, json=body | {"user": "u-17"})
    assert [event.type for event in events] == ["request_start", "request_end"] * bool(operation)
    for start, end in [events] if events else []:
        assert (start.operation, start.model, start.metadata) == (operation, "m", {"user": "u-17"})
        assert (end.outcome, end.status, end.usage.input_tokens) == ("ok", 200, tokens)


def test_a_request_in_a_run_is_counted_logged_and_erased_and_is_no_answer(
    bus, events, tmp_path, capsys
):
    with (
        answering({"usage": {"prompt_tokens": 7}}) as url,
        Tap(bus),
        Run(bus=bus, metadata={"user": "ann"}),
    ):
        Reply("The answer").stream().run()
        requests.post(f"{url}/v1/embeddings", json={"model": "m", "user": "other"})
    transcript = Transcript()
    for event in events:
        transcript.add(event)
    (turn,) = transcript.turns
    assert (turn.reply.text, turn.outcome, events[-1].usage.input_tokens) == (
        "The answer",
        "ok",
        17,
    )
    assert transcript.history()[-1].text == "The answer"
    write(path := tmp_path / "log", events, redact=["nothing"])
    assert replayed(path) == events
    assert main(["audit", "list", str(path)]) == 0 and "(embeddings)" in capsys.readouterr().out
    assert main(["audit", "erase", str(path), "--where", "user=ann"]) == 0
    assert verify(path).erased == 3 and '"ann"' not in path.read_text()
    write(cut := tmp_path / "cut", events[:-2])
    assert replayed(cut)[-2].type == "request_end" and next(turns(cut)).is_unfinished


def test_a_critical_subscriber_stops_a_request(bus):
    bus.subscribe(lambda event: 1 / 0, critical=True)
    with answering() as url, Tap(bus), pytest.raises(ZeroDivisionError):
        requests.post(f"{url}/v1/embeddings", json={"model": "m"})


def test_a_background_response_is_published_once_with_its_tags(bus, events):
    queued = {"id": "resp_1", "object": "response", "status": "queued", "output": []}
    done = queued | {"status": "completed", "output": [SAID]}
    with answering(queued, queued, done, done) as url, Tap(bus):
        requests.post(f"{url}/v1/responses", json={"model": "m", "input": "Go", "user": "u-17"})
        for _ in range(3):
            requests.get(f"{url}/v1/responses/resp_1")
    assert [(m.text, m.complete) for m in replies(events)] == [("", False), ("Done", True)]
    assert events[-1].metadata == {"user": "u-17"}


def test_the_older_completions_and_later_choices(bus, events, llm_server):
    choices = [{"index": n, "text": f"Answer {n}", "finish_reason": "stop"} for n in range(2)]
    with answering({"object": "text_completion", "choices": choices}) as url, Tap(bus):
        requests.post(f"{url}/v1/completions", json={"model": "m", "prompt": "Once"})
    (reply,) = replies(events)
    assert (events[0].request.messages[0].text, reply.text) == ("Once", "Answer 0")
    assert reply.parts[1].data == {"index": 1, "text": "Answer 1", "finish_reason": "stop"}
    llm_server.add("Hi")
    llm_server.client().chat([*events[0].request.messages, reply, *events[0].request.messages])
    assert "Answer 1" not in json.dumps(llm_server.requests[0].json)


@pytest.mark.parametrize("streamed", [True, False])
def test_googles_and_anthropics_sdks_on_the_two_newer_formats(bus, events, llm_server, streamed):
    from anthropic import AnthropicBedrock
    from google import genai

    llm_server.add("Hello")
    google = genai.Client(api_key="made-up", http_options={"base_url": llm_server.url})
    keys = {"aws_access_key": "made-up", "aws_secret_key": "made-up", "aws_region": "us-east-1"}
    with Tap(bus), AnthropicBedrock(base_url=llm_server.url, **keys) as claude:
        answers = (
            google.interactions.create(model="m", input="Hi", stream=streamed),
            claude.messages.create(**CHAT, max_tokens=9, stream=streamed),
        )
        assert all("Hello" in str(list(answer) if streamed else answer) for answer in answers)
    found = {(m.format, m.text, m.complete) for m in replies(events)}
    assert found == {
        (format, "Hello", True) for format in ("gemini-interactions", "bedrock-invoke")
    }
    assert [e.request.messages[0].text for e in events if e.type == "message_start"] == ["Hi"] * 2


@pytest.mark.parametrize("pool", [ThreadPoolExecutor, ThreadPool])
def test_a_pools_work_belongs_to_the_run_that_gave_it(bus, events, llm_server, pool):
    def ask(_):
        requests.post(f"{llm_server.url}/chat/completions", json=CHAT | {"user": "wire"})

    llm_server.add("Hi")
    with Tap(bus), pool(1) as workers:
        with Run(bus=bus, run_id="run", metadata={"user": "ann"}):
            list(workers.map(ask, [0]))
        list(workers.map(ask, [0]))
    starts = [(e.parent_id, e.metadata["user"]) for e in events if e.type == "message_start"]
    assert starts == [("run", "ann"), (None, "wire")]


@pytest.mark.parametrize("through", ["tap", "proxy"])
def test_responses_over_a_websocket(bus, events, through):
    frames = [
        line[6:]
        for line in Reply("Hello").body("openai-responses").decode().splitlines()
        if line.startswith("data: ")
    ]

    def answer(connection):
        for count in (len(frames), -1):
            connection.recv()
            for frame in frames[:count]:
                connection.send(frame)

    with serve(answer, "127.0.0.1", 0) as server, contextlib.ExitStack() as stack:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.socket.getsockname()[1]}"
        if through == "tap":
            stack.enter_context(Tap(bus))
        else:
            url = stack.enter_context(Proxy(url, bus)).url
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="made-up", timeout=WAIT)
        with client.responses.connect() as connection:
            connection.response.create(model="m", input="Hi")
            for event in connection:
                if event.type == "response.completed":
                    connection.response.create(model="m", input="More")
    endings = [(m.text, m.error and m.error.kind) for m in replies(events)]
    assert endings == [("Hello", None), ("Hello", "truncated")]
