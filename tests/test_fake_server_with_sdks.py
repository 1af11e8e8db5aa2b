"""The official SDKs accept what `FakeServer` sends."""

import json

import anthropic
import openai
import pytest
from helpers import rich_reply

from llmevents.testing import Fault, Reply

TEXT = "Looking up both, café ☕."
ARGUMENTS = [{"city": "Oslo"}, {"city": "Lima", "days": [1, 2]}]
ASK = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
STRICT = {"api_key": "k", "max_retries": 0, "_strict_response_validation": True}


@pytest.fixture
def gpt(llm_server):
    llm_server.add(rich_reply(), rich_reply(), Reply("Hi", fault=Fault.error("lost")))
    llm_server.add(Reply.http_error(429))
    with openai.OpenAI(base_url=f"{llm_server.url}/v1", **STRICT) as client:
        yield client


def test_openai_chat(gpt):
    with gpt.chat.completions.stream(**ASK) as stream:
        streamed = stream.get_final_completion()
    for reply in (streamed, gpt.chat.completions.create(**ASK)):
        (choice,) = reply.choices
        assert (choice.message.content, choice.finish_reason) == (TEXT, "tool_calls")
        assert [json.loads(c.function.arguments) for c in choice.message.tool_calls] == ARGUMENTS
        assert reply.usage.total_tokens == 15
    with pytest.raises(openai.APIError, match="lost"):
        list(gpt.chat.completions.create(**ASK, stream=True))
    with pytest.raises(openai.RateLimitError):
        gpt.chat.completions.create(**ASK)


@pytest.mark.usefixtures("gpt")
def test_anthropic(llm_server):
    with anthropic.Anthropic(base_url=llm_server.url, **STRICT) as client:
        with client.messages.stream(**ASK, max_tokens=9) as stream:
            streamed = stream.get_final_message()
        for reply in (streamed, client.messages.create(**ASK, max_tokens=9)):
            thinking, text, *calls = reply.content
            assert (thinking.thinking, text.text) == ("Two cities.", TEXT)
            assert thinking.signature and [call.input for call in calls] == ARGUMENTS
            assert (reply.stop_reason, reply.usage.output_tokens) == ("tool_use", 5)
        with pytest.raises(anthropic.APIStatusError, match="lost"):
            list(client.messages.create(**ASK, max_tokens=9, stream=True))
        with pytest.raises(anthropic.RateLimitError):
            client.messages.create(**ASK, max_tokens=9)
