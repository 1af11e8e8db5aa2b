"""A key that a call was made with reaches no event, log or error, by any route."""

import json
import logging
import re
import string

import pytest
import requests
from audit_helpers import events_of
from helpers import CLAUDE_START, DONE, block, chunk, claude_end, failure_of, stride
from hypothesis import given
from hypothesis import strategies as st

from llmevents import (
    Bus,
    File,
    Message,
    OutputError,
    Run,
    Stream,
    Thinking,
    Tool,
    ToolCall,
    to_dict,
)
from llmevents.tap import Tap
from llmevents.testing import Fault, Reply, check_grammar
from llmevents.values import keys
from llmevents.values.secret_set import SecretSet

KEY = "sk-madeUp/QZXW0123456789QZXW"
TOKEN = "QZXW0123456789abcdefQZXW"


@pytest.fixture
def client(llm_server, bus):
    return llm_server.client("anthropic", bus=bus, api_key=KEY, max_retries=0)


def assert_no_key(events):
    check_grammar(events)
    pieces = "".join(getattr(event, "delta", "") for event in events)
    assert "QZ" not in pieces + json.dumps(list(map(to_dict, events)))


@pytest.mark.parametrize("size", [1, 2, 3, 7, 100])
@pytest.mark.parametrize("format", ["anthropic", "openai", "openai-chat"])
def test_a_reply_that_repeats_it_is_masked_in_events_alone(
    llm_server, event_recorder, bus, size, format
):
    call = ToolCall("c", "curl", {"header": KEY})
    llm_server.add(Reply(Thinking(f"Use {KEY}"), f"It is {KEY}, I think", call, delta_size=size))
    stream = llm_server.client(format, bus=bus, api_key=KEY).stream("Hi", raw_frames=True)
    reply = stream.run()
    assert (reply.text, reply.tool_calls[0].arguments) == (f"It is {KEY}, I think", call.arguments)
    assert stream.message == reply
    assert_no_key(event_recorder.events)
    assert event_recorder.events[-1].message.text.endswith("***, I think")


def test_a_reply_that_is_cut_or_cancelled_in_mid_key(client, llm_server, event_recorder):
    llm_server.add(Reply(f"It is {KEY}", delta_size=2, fault=Fault.cut(at="0123")))
    assert "QZ" not in failure_of(client.stream("Hi")).partial.text
    assert_no_key(event_recorder.events)
    for seq in range(0, 12, stride(3)):
        stream = Reply(f"It is {KEY} or so", delta_size=2).stream()
        stream.on_any(lambda event, seq=seq, stream=stream: event.seq == seq and stream.cancel())
        assert_no_key(events_of(stream))


@pytest.mark.parametrize("size", [1, 2, 5, 200])
@pytest.mark.parametrize(
    "spelt",
    [
        KEY.replace("-", "\\u002d"),
        KEY.replace("-", "%2D").replace("/", "%2F"),
        "".join(f"\\u{ord(letter):04x}" for letter in KEY),
    ],
)
def test_a_reply_that_spells_it_with_escapes(client, spelt, size):
    events = events_of(Reply(f"50% of {spelt} & more", delta_size=size).stream())
    check_grammar(events)
    assert re.fullmatch(r"50% of .{0,23}\*\*\* & more", events[-1].message.text)


@pytest.mark.parametrize(
    "header",
    [{"X-Auth": TOKEN}, {"Authentication": f"Bearer {TOKEN}"}, {"Cookie": f"a=1; s={TOKEN}"}],
)
def test_other_headers_that_hold_a_credential(client, llm_server, event_recorder, header):
    llm_server.add(f"It is {TOKEN}")
    client.chat("Hi", headers=header)
    assert_no_key(event_recorder.events)


def test_the_words_of_an_ordinary_url_are_no_key(client, llm_server, event_recorder):
    llm_server.add(slug := "getting-started-with-v2-api")
    client.chat("Hi", extra_body={"docs": f"https://docs.example.com/{slug}"})
    assert event_recorder.events[-1].message.text == slug


def test_a_key_that_spans_text_blocks(client):
    body = CLAUDE_START
    for index, text in enumerate([f"It is {KEY[:6]}", KEY[6:14], KEY[14:]]):
        body += block(index, {"type": "text", "text": ""}, {"type": "text_delta", "text": text})
    assert_no_key(events_of(Stream(body + claude_end("end_turn"))))


def test_text_that_only_begins_as_a_key_does_is_kept(client):
    body = b"".join(chunk(content=text) for text in ("A sk-m", "ade", "ira, sk-mad")) + DONE
    assert events_of(Stream(body))[-1].message.text == "A sk-madeira, sk-mad"


def test_a_request_is_sent_as_it_is_and_published_masked(client, llm_server, event_recorder):
    llm_server.add("Hi")
    call = ToolCall("c", "cat", {"key": KEY})
    history = [
        Message.user(f"KEY={KEY}", File(data=KEY.encode(), name=".env")),
        Message.assistant(call),
        Message.tool_result(call, {"env": KEY.replace("/", "%2F")}),
    ]
    client.stream(history, system=KEY, tools=[Tool("f", KEY)], metadata={"tag": KEY}).run()
    assert KEY in json.dumps(llm_server.requests[0].json)
    assert_no_key(event_recorder.events)
    assert event_recorder.events[0].request.messages[0].parts[1].data == b"***"


@pytest.mark.parametrize(
    "url",
    [
        f"https://mcp.example.com/sse?api_key={TOKEN}",
        f"https://mcp.example.com/s/{TOKEN}/mcp",
        f"https://mcp.example.com/mcp?profile={TOKEN}",
        f"https://me:{TOKEN}@mcp.example.com/mcp",
        f"https://{TOKEN}@mcp.example.com/mcp",
    ],
)
def test_a_url_in_a_tools_definition(client, llm_server, event_recorder, url):
    llm_server.add(Reply.http_error(400, f"cannot reach {url}"))
    tools, extra = [{"type": "mcp", "server_url": url}], {"mcp_servers": [{"url": url}]}
    error = failure_of(client.stream("Hi", tools=tools, extra_body=extra))
    assert "mcp.example.com" in str(error) and "QZ" not in str(error)
    assert_no_key(event_recorder.events)


def test_the_events_of_a_run(client, bus, event_recorder):
    with pytest.raises(OSError), Run(bus=bus, metadata={"tag": KEY}) as run:
        run.emit("env", {KEY: [KEY]})
        with run.tool(ToolCall("a", "env", {"key": KEY})) as tool:
            for letter in f"KEY={KEY}\nsk-ma":
                tool.progress(letter)
            tool.result(f"KEY={KEY}")
        with run.tool(ToolCall("b", "get")) as failed:
            raise OSError(f"429 for ?key={KEY}")
    assert_no_key(event_recorder.events)
    output = "".join(e.delta for e in event_recorder.events if e.type == "tool_run_progress")
    assert output == "KEY=sk-***\nsk-ma"
    assert KEY in tool.message.parts[0].text and "QZ" not in failed.message.parts[0].text


def test_a_tapped_calls_key(llm_server, bus, event_recorder):
    llm_server.add(f"Yours is {TOKEN}")
    body = {"model": "m", "messages": [{"role": "user", "content": TOKEN}]}
    with Tap(bus):
        reply = requests.post(f"{llm_server.url}/v1/chat/completions?key={TOKEN}", json=body)
    assert TOKEN in reply.text
    assert_no_key(event_recorder.events)


def test_logs_and_errors(client, llm_server, caplog):
    def fail(event):
        raise ValueError(KEY)

    caplog.set_level(logging.DEBUG)
    llm_server.add(json.dumps({KEY: 1}))
    (bus := Bus()).on_message_end(fail)
    url = f"{llm_server.url}/v1?key={TOKEN}"
    reply = llm_server.client(bus=bus, base_url=url).chat("Hi")
    assert "ValueError: ***" in caplog.text and "POST /v1" in caplog.text
    assert "QZ" not in caplog.text
    with pytest.raises(OutputError) as raised:
        reply.parse(dict[int, int])
    assert "QZ" not in str(raised.value)


def test_placeholders_are_no_keys_and_the_oldest_key_is_forgotten(monkeypatch):
    monkeypatch.setattr(keys, "_MOST_KEYS", 2)
    keys.remember(["ollama", "not-needed", "first-key-1", "second-key-2"])
    keys.remember(["first-key-1", "third-key-3"])
    text = "ollama not-needed first-key-1 second-key-2 third-key-3"
    assert keys.without_keys(text) == "ollama not-needed *** second-key-2 ***"


@given(
    st.lists(st.text("abc", min_size=8, max_size=10), min_size=1, max_size=80),
    st.lists(st.integers(0, 79) | st.text(string.ascii_letters[:4], max_size=6), max_size=10),
)
def test_few_or_many_secrets_are_found_as_a_plain_search_finds_them(secrets, pieces):
    text = "".join(secrets[p % len(secrets)] if isinstance(p, int) else p for p in pieces)
    plainly = {
        n + k
        for s in secrets
        for n in range(len(text))
        if text.startswith(s, n)
        for k in range(len(s))
    }
    assert {n for start, end in SecretSet(secrets).find(text) for n in range(start, end)} == plainly


def test_a_history_that_was_searched_is_searched_again_when_it_or_the_keys_change(llm_server):
    llm_server.add("Hi")
    client, starts = llm_server.client(), []
    client.bus.on_message_start(lambda event: starts.append(repr(event.request)))
    history = [Message.user("It is later-key-0123456789"), Message.user("Hello")]
    client.chat(history)
    client.chat(history, headers={"x-api-key": "later-key-0123456789"})
    history[1].provider_data["note"] = "later-key-0123456789"
    client.chat(history)
    assert ["later-key" in start for start in starts] == [True, False, False]
