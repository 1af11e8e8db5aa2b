"""The official SDKs under the tap. `frameworks.py` has the frameworks that are built on them."""

import functools
import ssl

import anthropic
import boto3
import botocore.config
import ollama
import openai
from google import genai
from sdk_matrix import HI, KEY, Matrix, Sdk, both, close_later

# Loading the certificates for each client would take most of these tests' time.
NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
# boto3 never asks for gzip, and cannot read it. It gives up on a stream at the first bytes.
NOT_INFLATED = {"gzip": "cancelled", "non-streaming-gzip": "stop"}


def stainless_client(module, name, url, retries, stack, is_async):
    prefix = "Async" * is_async
    http_client = getattr(module, f"Default{prefix}HttpxClient")(verify=NO_CERTIFICATES)
    client = getattr(module, prefix + name)(
        base_url=url, api_key=KEY, max_retries=retries, http_client=http_client
    )
    close_later(stack, client.close)
    return client


def openai_chat(*args, is_async):
    client = stainless_client(openai, "OpenAI", *args, is_async)
    return functools.partial(client.chat.completions.create, model="m", messages=HI)


def openai_responses(*args, is_async):
    client = stainless_client(openai, "OpenAI", *args, is_async)
    return functools.partial(client.responses.create, model="m", input="Hi")


def anthropic_messages(*args, is_async):
    client = stainless_client(anthropic, "Anthropic", *args, is_async)
    return functools.partial(client.messages.create, model="m", messages=HI, max_tokens=100)


def google_genai(url, retries, stack, is_async):
    """Its async calls go through aiohttp, since that is installed."""
    options = {
        "base_url": url,
        "retry_options": {"attempts": retries + 1, "initial_delay": 0.001, "max_delay": 0.001},
        "client_args": {"verify": NO_CERTIFICATES},
        "async_client_args": {"verify": NO_CERTIFICATES, "ssl": NO_CERTIFICATES},
    }
    client = genai.Client(vertexai=False, api_key=KEY, http_options=options)
    close_later(stack, client.aio.aclose if is_async else client.close)

    def call(stream):
        models = client.aio.models if is_async else client.models
        generate = models.generate_content_stream if stream else models.generate_content
        return generate(model="m", contents="Hi")

    return call


def ollama_chat(url, retries, stack, is_async):
    client = (ollama.AsyncClient if is_async else ollama.Client)(url, verify=NO_CERTIFICATES)
    close_later(stack, client.close)
    return functools.partial(client.chat, model="m", messages=HI)


@functools.cache
def aws_session():
    return boto3.Session("made-up", KEY, region_name="us-east-1")


def boto3_converse(url, retries, stack):
    config = botocore.config.Config(retries={"total_max_attempts": retries + 1})
    client = aws_session().client("bedrock-runtime", endpoint_url=url, config=config)
    close_later(stack, client.close)
    ask = {"modelId": "m", "messages": [{"role": "user", "content": [{"text": "Hi"}]}]}
    return lambda stream: (
        client.converse_stream(**ask)["stream"] if stream else client.converse(**ask)
    )


class TestSdks(Matrix):
    sdks = (
        both("openai-chat", openai_chat, "openai-chat")
        | both("openai-responses", openai_responses, "openai-responses")
        | both("anthropic", anthropic_messages, "anthropic")
        | both("google-genai", google_genai, "gemini")
        | both("ollama", ollama_chat, "ollama", retries=False)
        | {"boto3": Sdk(boto3_converse, "bedrock", is_async=False, differs=NOT_INFLATED)}
    )
