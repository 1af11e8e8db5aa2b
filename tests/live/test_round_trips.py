"""A tool round trip on every endpoint of both servers, and from each to the others."""

import dataclasses
from typing import Literal

import pytest
from helpers import failure_of
from test_llama_cpp import WEATHER

from llmevents import Client, Message, OutputError
from llmevents.testing import check_grammar

pytestmark = pytest.mark.live

ENDPOINTS = [("ollama", f) for f in ("ollama", "openai-chat", "anthropic", "openai-responses")]
ENDPOINTS += [("llama-cpp", "openai-responses")]


@pytest.fixture
def ask(ollama_url, llama_url, bus, event_recorder):
    def ask(endpoint, history, **options):
        provider, format = endpoint
        url = ollama_url if provider == "ollama" else f"{llama_url}/v1"
        # Ollama's Anthropic endpoint knows only the older, budgeted form of thinking.
        thinking = 1024 if format == "anthropic" else True
        with Client(provider, format=format, model="smol", base_url=url, bus=bus) as client:
            options = {"max_tokens": 64, "thinking": thinking, **WEATHER} | options
            return client.stream(history, **options).run()

    yield ask
    check_grammar(event_recorder.events)


@pytest.mark.parametrize("buffered", [False, True])
@pytest.mark.parametrize("endpoint", ENDPOINTS, ids="/".join)
def test_tool_round_trip(endpoint, buffered, ask):
    history = [Message.user("Weather in Paris?")]
    first = ask(endpoint, history, buffered=buffered)
    assert first.thinking and first.stop_reason == "tool_calls"
    assert (first.tool_calls[0].name, list(first.tool_calls[0].arguments)) == (
        "get_weather",
        ["city"],
    )
    history += [first, *(Message.tool_result(call, "Sunny, 21 C") for call in first.tool_calls)]
    # The streamed reply goes back to its own endpoint, and the buffered one to a neighbour.
    target = ENDPOINTS[ENDPOINTS.index(endpoint) - buffered]
    second = ask(target, history)
    assert second.parts
    assert buffered or second.usage.input_tokens > first.usage.input_tokens


def test_an_unknown_model_is_named(ollama_url):
    error = failure_of(Client("ollama", model="absent", base_url=ollama_url).stream("Hi")).error
    assert (error.kind, error.status) == ("bad_request", 404) and "absent" in error.detail


@pytest.mark.parametrize("endpoint", ENDPOINTS, ids="/".join)
def test_the_token_limit_is_never_passed_off_as_a_whole_answer(endpoint, ask):
    message = ask(endpoint, "Tell me a long story.", max_tokens=4, tools=None, thinking=None)
    assert message.stop_reason == "length"


@dataclasses.dataclass
class Sky:
    colour: Literal["blue", "grey"]
    raining: bool


# These are the endpoints that enforce a schema. The others accept the field and ignore it.
ENFORCING = [("llama-cpp", "openai-chat"), *(e for e in ENDPOINTS[:4] if e[1] != "anthropic")]
PLAIN = {"tools": None, "thinking": False, "temperature": 0}


@pytest.mark.parametrize("endpoint", ENFORCING, ids="/".join)
def test_structured_output(endpoint, ask):
    message = ask(endpoint, "Describe the sky in JSON.", output=Sky, max_tokens=200, **PLAIN)
    assert message.parse(Sky).colour in ("blue", "grey")
    with pytest.raises(OutputError, match="not whole"):
        ask(endpoint, "Describe the sky in JSON.", output=Sky, max_tokens=3, **PLAIN).parse(Sky)


@pytest.mark.parametrize("endpoint", [ENFORCING[0], *ENDPOINTS[:3]], ids="/".join)
def test_a_stop_sequence(endpoint, ask):
    assert "e" in ask(endpoint, "Tell me a long story.", **PLAIN).text
    stopped = ask(endpoint, "Tell me a long story.", stop="e", **PLAIN)
    assert stopped.complete and "e" not in stopped.text
