"""People keep the client they have: the official SDKs, httpx and aiohttp, for real."""

import asyncio
import contextlib

import aiohttp
import anthropic
import httpx
import openai
import pytest
from helpers import WAIT, outcome_of, rich_reply

from llmevents import Policy, Stream, StreamError
from llmevents.testing import Fault, Reply, check_grammar

ASK = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
CLAUDE_ASK = ASK | {"max_tokens": 9}
CALLS = {
    "chat": ("openai-chat", lambda sdk: sdk.chat.completions.create(**ASK, stream=True)),
    "chat helper": ("openai-chat", lambda sdk: sdk.chat.completions.stream(**ASK)),
    "responses": (
        "openai-responses",
        lambda sdk: sdk.responses.create(model="m", input="Hi", stream=True),
    ),
    "responses helper": (
        "openai-responses",
        lambda sdk: sdk.responses.stream(model="m", input="Hi"),
    ),
    "messages": ("anthropic", lambda sdk: sdk.messages.create(**CLAUDE_ASK, stream=True)),
    "messages helper": ("anthropic", lambda sdk: sdk.messages.stream(**CLAUDE_ASK)),
}


def over_sdk(call, mode, url, **options):
    format, make = CALLS[call]
    module, name = (anthropic, "Anthropic") if format == "anthropic" else (openai, "OpenAI")
    sdk = getattr(module, f"{mode}{name}")(base_url=url, api_key="k", max_retries=0)
    if not mode:
        with sdk, make(sdk) as chunks:
            return outcome_of(Stream(chunks, **options))

    async def main():
        async with sdk, make(sdk) if "helper" in call else await make(sdk) as chunks:
            stream = Stream(chunks, **options)
            with contextlib.suppress(StreamError):
                await stream
            return stream.message

    return asyncio.run(main())


@pytest.mark.parametrize("mode", ["", "Async"])
@pytest.mark.parametrize("call", CALLS)
def test_an_sdks_stream(call, mode, llm_server, bus, event_recorder):
    llm_server.add(
        rich_reply(), *(Reply("Half", fault=f()) for f in (Fault.cut, Fault.drop, Fault.error))
    )
    whole = over_sdk(call, mode, llm_server.url, bus=bus, policy=Policy.STRICT)
    assert whole == rich_reply().stream(CALLS[call][0]).run()
    broken = [over_sdk(call, mode, llm_server.url, bus=bus) for _ in range(3)]
    assert [(message.text, message.error.kind) for message in broken] == [
        ("Half", "truncated"),
        ("Half", "connection"),
        ("Half", "provider"),
    ]
    check_grammar(event_recorder.events)


def test_httpx(llm_server):
    llm_server.add(rich_reply(), Reply("Half", fault=Fault.drop()))
    for expected in ("tool_calls", "error"):
        with httpx.stream("POST", f"{llm_server.url}/api/chat", json={}) as response:
            with pytest.raises(TypeError, match="iter_bytes"):
                Stream(response)
            assert outcome_of(Stream(response.iter_bytes())).stop_reason == expected


@contextlib.asynccontextmanager
async def httpx_body(url):
    async with httpx.AsyncClient() as client, client.stream("POST", url, json={}) as response:
        yield response.aiter_bytes()


@contextlib.asynccontextmanager
async def aiohttp_body(url):
    async with aiohttp.ClientSession() as session, session.post(url, json={}) as response:
        yield response.content


@pytest.mark.parametrize("body", [httpx_body, aiohttp_body])
def test_an_async_body(body, llm_server):
    long_line = "x" * 600_000
    llm_server.add(Reply(long_line, delta_size=10**6), Reply("Hi", fault=Fault.stall()))
    url = f"{llm_server.url}/api/chat"

    async def main():
        async with body(url) as chunks:
            assert (await Stream(chunks)).text == long_line
        async with body(url) as chunks:
            stream = Stream(chunks)
            stream.on_text_delta(lambda event: asyncio.get_running_loop().call_soon(stream.cancel))
            assert (await stream).stop_reason == "cancelled"

    asyncio.run(asyncio.wait_for(main(), WAIT))
    assert llm_server.requests[1].hung_up.wait(WAIT)
