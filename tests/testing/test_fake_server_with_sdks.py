"""The official SDKs accept what `FakeServer` sends."""

import json

import anthropic
import botocore.exceptions
import botocore.session
import ollama
import openai
import pytest
from google import genai
from helpers import rich_reply

from llmevents import Stream, Usage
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


def test_openai_responses(gpt):
    with gpt.responses.stream(model="m", input="Hi") as stream:
        streamed = stream.get_final_response()
    for reply in (streamed, gpt.responses.create(model="m", input="Hi")):
        assert (reply.output_text, reply.output[0].summary[0].text) == (TEXT, "Two cities.")
        assert [json.loads(call.arguments) for call in reply.output[2:]] == ARGUMENTS


def read_again(chunks):
    """These SDKs' chunks are sources too."""
    message = Stream(chunks).run()
    assert (message.text, [call.arguments for call in message.tool_calls]) == (TEXT, ARGUMENTS)
    return message


def test_gemini(llm_server):
    llm_server.add(rich_reply())
    with genai.Client(api_key="k", http_options={"base_url": llm_server.url}) as client:
        chunks = list(client.models.generate_content_stream(model="m", contents="Hi"))
        reply = client.models.generate_content(model="m", contents="Hi")
    assert [call.args for call in reply.function_calls] == ARGUMENTS
    assert read_again(chunks).parts == rich_reply().stream("gemini").run().parts


def test_ollama(llm_server):
    llm_server.add(rich_reply())
    client = ollama.Client(llm_server.url)
    assert client.chat(**ASK).message.content == TEXT
    assert read_again(client.chat(**ASK, stream=True)).thinking == "Two cities."


@pytest.fixture
def bedrock(llm_server):
    pytest.importorskip("botocore", minversion="1.45", reason="its schema lacks newer fields")
    keys = {"aws_access_key_id": "a", "aws_secret_access_key": "s"}
    session = botocore.session.get_session()
    return session.create_client(
        "bedrock-runtime", "us-east-1", endpoint_url=llm_server.url, **keys
    )


def test_bedrock(bedrock, llm_server):
    llm_server.add(rich_reply(), rich_reply(), Reply("Hi", fault=Fault.error("lost")))
    assert bedrock.converse(modelId="m")["output"]["message"]["content"][1] == {"text": TEXT}
    assert read_again(bedrock.converse_stream(modelId="m")["stream"]).usage.total_tokens == 15
    with pytest.raises(botocore.exceptions.EventStreamError, match="lost"):
        list(bedrock.converse_stream(modelId="m")["stream"])


def test_one_hour_cache_writes(bedrock, llm_server):
    usage = Usage(input_tokens=100, cache_write_tokens=30, cache_write_1h_tokens=10)
    llm_server.add(Reply("Hi", usage=usage))
    details = bedrock.converse(modelId="m")["usage"]["cacheDetails"]
    assert details == [{"ttl": "1h", "inputTokens": 10}, {"ttl": "5m", "inputTokens": 20}]
    with anthropic.Anthropic(base_url=llm_server.url, **STRICT) as client:
        with client.messages.stream(**ASK, max_tokens=9) as stream:
            streamed = stream.get_final_message()
        for reply in (streamed, client.messages.create(**ASK, max_tokens=9)):
            written = reply.usage.cache_creation
            assert written.ephemeral_1h_input_tokens == 10
            assert written.ephemeral_5m_input_tokens == 20


def test_a_fault_at_content_needs_a_streamed_request(llm_server):
    llm_server.add(Reply("Air scatters blue light.", fault=Fault.cut(at="scatters")))
    sdk = openai.OpenAI(base_url=f"{llm_server.url}/v1", api_key="made-up")
    with sdk, pytest.raises(openai.BadRequestError, match="the request is not streamed"):
        sdk.responses.create(model="m", input="Hi")
