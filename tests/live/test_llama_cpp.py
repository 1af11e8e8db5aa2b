"""Against a real llama.cpp server. These assert structure, not wording."""

import pytest
from helpers import ROOT, failure_of, outcome_of, run_python

from llmevents import Client, Message, Tool
from llmevents.testing import check_grammar

pytestmark = pytest.mark.live

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"tools": [Tool("get_weather", "Get the weather in a city", CITY)], "temperature": 0}
NO_THINKING = {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
CAPITAL = "What is the capital of France?"


@pytest.fixture(params=["openai-chat", "anthropic"])
def client(request, llama_url, bus, event_recorder):
    url = f"{llama_url}/v1"
    with Client("llama-cpp", format=request.param, model="smol", base_url=url, bus=bus) as client:
        yield client
    check_grammar(event_recorder.events)


@pytest.mark.parametrize("buffered", [False, True])
def test_text(client, buffered):
    options = {"temperature": 0, "max_tokens": 48, "buffered": buffered, **NO_THINKING}
    message = client.stream(CAPITAL, **options).run()
    assert message.stop_reason == ("length" if message.usage.output_tokens == 48 else "stop")
    assert not message.thinking
    assert message.text and message.usage.input_tokens and message.usage.output_tokens


def test_thinking_then_text(client):
    endless = {"ignore_eos": True}  # Or the model could end its turn right after thinking.
    message = client.stream(CAPITAL, temperature=0, max_tokens=48, extra_body=endless).run()
    assert [part.type for part in message.parts] == ["thinking", "text"]


def test_two_calls(client):
    options = {"max_tokens": 100, **WEATHER, **NO_THINKING}
    message = client.stream("Weather in Paris and London?", **options).run()
    assert [(c.name, list(c.arguments)) for c in message.tool_calls] == [
        ("get_weather", ["city"])
    ] * 2


def test_tool_round_trip(client):
    history = [Message.user("Weather in Paris?")]
    first = client.stream(history, max_tokens=64, **WEATHER).run()
    assert first.thinking
    history += [first, Message.tool_result(first.tool_calls[0], "Sunny, 21 C")]
    second = client.stream(history, max_tokens=64, **WEATHER).run()
    assert second.parts
    assert second.usage.input_tokens > first.usage.input_tokens + first.usage.output_tokens // 2


def test_cut_arguments_are_never_runnable(client):
    stream = client.stream("Weather in Paris?", max_tokens=18, **WEATHER, **NO_THINKING)
    message = outcome_of(stream)
    assert message.error.kind == "invalid_tool_call"
    assert message.parts[-1].raw_arguments and not message.parts[-1].complete


def test_an_error_in_mid_stream(client):
    broken = {"chat_template_kwargs": {"broken": True}}
    error = failure_of(
        client.stream("Weather in Paris?", max_tokens=64, extra_body=broken, **WEATHER)
    )
    assert (error.error.kind, error.error.status) == ("provider", None)
    assert error.partial.parts and not error.partial.tool_calls


def test_cancel_frees_the_only_slot_and_the_reply_can_go_back(client):
    history = [Message.user("Tell me a very long story.")]
    endless = {"ignore_eos": True, **NO_THINKING["extra_body"]}
    stream = client.stream(history, max_tokens=1900, extra_body=endless)
    stream.on_text_delta(lambda event: event.seq > 4 and stream.cancel())
    stopped = stream.run()
    assert stopped.stop_reason == "cancelled" and stopped.text
    history += [stopped, Message.user(CAPITAL)]
    assert client.stream(history, max_tokens=4, **NO_THINKING).run().text


def test_the_tool_loop_example(llama_url):
    done = run_python(ROOT / "examples/tool_loop.py", "llama-cpp", "smol", f"{llama_url}/v1")
    assert done.returncode == 0 and "✓ get_weather done" in done.stdout, done.stdout + done.stderr
