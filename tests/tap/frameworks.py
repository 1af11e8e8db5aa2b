"""Frameworks under the tap. `.ci/frameworks` runs this file, which `make test` does not collect."""

import contextlib
import functools
import os

from helpers import OFFLINE

# These keep the packages from calling home or looking up cloud credentials, even on import.
os.environ |= OFFLINE | {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "LITELLM_TELEMETRY": "False",
    "LITELLM_MODE": "PRODUCTION",  # It would otherwise load a developer's .env file.
}

import httpx
import litellm
import zstandard
from langchain_openai import ChatOpenAI
from openai import AsyncOpenAI, DefaultAsyncHttpxClient, DefaultHttpxClient
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from sdk_matrix import HI, KEY, TEXT, Matrix, Sdk, both, close_later

from llmevents.tap import Tap
from llmevents.testing import Reply


def langchain(url, retries, stack, is_async):
    # LangChain's own HTTP clients are shared by the process, and would outlive the event loop.
    clients = {"http_client": DefaultHttpxClient(), "http_async_client": DefaultAsyncHttpxClient()}
    close_later(
        stack, clients["http_async_client"].aclose if is_async else clients["http_client"].close
    )
    model = ChatOpenAI(model="m", base_url=url, api_key=KEY, max_retries=retries, **clients)
    whole, streamed = (model.ainvoke, model.astream) if is_async else (model.invoke, model.stream)
    return lambda stream: (streamed if stream else whole)("Hi")


def pydantic_ai(url, retries, stack):
    client = AsyncOpenAI(base_url=url, api_key=KEY, max_retries=retries)
    close_later(stack, client.close)
    agent = Agent(OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client)))

    @contextlib.asynccontextmanager
    async def deltas():
        async with agent.run_stream("Hi") as result:
            yield result.stream_text(delta=True, debounce_by=None)

    return lambda stream: deltas() if stream else agent.run("Hi")


def lite_llm(route, url, retries, stack, is_async):
    """Its async calls pass through both httpx and aiohttp."""
    if is_async:
        close_later(stack, litellm.close_litellm_async_clients)
    complete = litellm.acompletion if is_async else litellm.completion
    options = {"api_base": url, "api_key": KEY, "max_tokens": 100, "max_retries": retries}
    return functools.partial(complete, f"{route}/m", HI, **options)


class TestFrameworks(Matrix):
    sdks = (
        both("langchain", langchain, "openai-chat")
        | {"pydantic-ai": Sdk(pydantic_ai, "openai-chat", is_async=True)}
        | both("litellm-openai", functools.partial(lite_llm, "openai"), "openai-chat")
        | both(
            "litellm-anthropic",
            functools.partial(lite_llm, "anthropic"),
            "anthropic",
            retries=False,
        )
    )


def test_zstd(llm_server, bus, event_recorder):
    """LangChain installs `zstandard`, and from then on httpx asks for zstd."""
    body = zstandard.compress(Reply(TEXT).body("anthropic"))
    llm_server.add(Reply.capture(body, headers={"content-encoding": "zstd"}))
    with Tap(bus):
        httpx.post(f"{llm_server.url}/v1/messages", json={"model": "m", "messages": HI})
    assert "zstd" in llm_server.requests[0].headers["accept-encoding"]
    assert event_recorder.events[-1].message.text == TEXT
