"""Each takes a base URL, and returns a function that streams one reply and returns its deltas."""

import json
from collections.abc import Callable

import anthropic
import botocore.session
import ollama
import openai
import requests
from google import genai

from llmevents import Client

Run = Callable[[], list[str]]
ASK = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}


def ours(url: str, format: str, kind: str, further_handlers: int = 0) -> Run:
    provider = "openai" if format == "openai-responses" else format
    client = Client(provider, model="m", base_url=url, api_key="key")
    subscribe = client.bus.on_text_delta if kind == "text" else client.bus.on_tool_call_delta
    deltas: list[str] = []
    subscribe(lambda event: deltas.append(event.delta))
    for _ in range(further_handlers):
        subscribe(lambda event: None)

    def run() -> list[str]:
        deltas.clear()
        assert client.stream("Hi").run().complete
        return deltas

    return run


def bare_loop(url: str, format: str, kind: str) -> Run:
    """What people write by hand, with the fastest prompt way to read that `requests` offers."""
    session = requests.Session()

    def run() -> list[str]:
        deltas = []
        with session.post(f"{url}/chat/completions", json=ASK, stream=True) as response:
            for line in response.iter_lines(chunk_size=None):
                if not line.startswith(b"data: ") or line == b"data: [DONE]":
                    continue
                for choice in json.loads(line[6:])["choices"]:
                    if text := choice["delta"].get("content"):
                        deltas.append(text)
                    for call in choice["delta"].get("tool_calls", ()):
                        deltas.append(call["function"]["arguments"])
        return deltas

    return run


def openai_create(url: str, format: str, kind: str) -> Run:
    client = openai.OpenAI(base_url=url, api_key="key")

    def run() -> list[str]:
        deltas = []
        for chunk in client.chat.completions.create(**ASK, stream=True):
            for choice in chunk.choices:
                if choice.delta.content:
                    deltas.append(choice.delta.content)
                for call in choice.delta.tool_calls or ():
                    deltas.append(call.function.arguments)
        return deltas

    return run


def openai_stream(url: str, format: str, kind: str) -> Run:
    client = openai.OpenAI(base_url=url, api_key="key")

    def run() -> list[str]:
        with client.chat.completions.stream(**ASK) as stream:
            if kind == "text":
                return [event.delta for event in stream if event.type == "content.delta"]
            wanted = "tool_calls.function.arguments.delta"
            return [event.arguments_delta for event in stream if event.type == wanted]

    return run


def anthropic_stream(url: str, format: str, kind: str) -> Run:
    client = anthropic.Anthropic(base_url=url, api_key="key")

    def run() -> list[str]:
        with client.messages.stream(**ASK, max_tokens=1000) as stream:
            if kind == "text":
                return list(stream.text_stream)
            return [event.partial_json for event in stream if event.type == "input_json"]

    return run


def openai_responses(url: str, format: str, kind: str) -> Run:
    client = openai.OpenAI(base_url=url, api_key="key")
    return lambda: [
        event.delta
        for event in client.responses.create(model="m", input="Hi", stream=True)
        if event.type == "response.output_text.delta"
    ]


def google_genai(url: str, format: str, kind: str) -> Run:
    client = genai.Client(api_key="key", http_options={"base_url": url})
    return lambda: [
        chunk.text or ""
        for chunk in client.models.generate_content_stream(model="m", contents="Hi")
    ]


def ollama_sdk(url: str, format: str, kind: str) -> Run:
    client = ollama.Client(url)
    return lambda: [line.message.content for line in client.chat(**ASK, stream=True)]


def botocore_sdk(url: str, format: str, kind: str) -> Run:
    keys = {"aws_access_key_id": "a", "aws_secret_access_key": "s", "region_name": "us-east-1"}
    client = botocore.session.get_session().create_client(
        "bedrock-runtime", endpoint_url=url, **keys
    )
    return lambda: [
        event["contentBlockDelta"]["delta"]["text"]
        for event in client.converse_stream(modelId="m")["stream"]
        if "contentBlockDelta" in event
    ]
