"""People keep the client they have: the official SDKs, httpx and aiohttp, for real."""

import asyncio
import contextlib
import pathlib

import aiohttp
import anthropic
import botocore.session
import httpx
import ollama
import openai
import pydantic
import pytest
from google import genai
from helpers import PROVIDER_OF, WAIT, failure_of, outcome_of, rich_reply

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


HELPERS = [call for call in CALLS if "helper" in call]


def sdk_for(format, url, mode=""):
    module, name = (anthropic, "Anthropic") if format == "anthropic" else (openai, "OpenAI")
    return getattr(module, f"{mode}{name}")(base_url=url, api_key="k", max_retries=0)


def over_sdk(call, mode, url, **options):
    format, make = CALLS[call]
    sdk = sdk_for(format, url, mode)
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


@pytest.mark.parametrize("mode", ["", "Async"])
@pytest.mark.parametrize("call", HELPERS)
def test_an_sdks_context_manager(call, mode, llm_server, bus, event_recorder):
    format, make = CALLS[call]
    llm_server.add(rich_reply(), Reply("Half", fault=Fault.cut()), Reply.http_error(429))
    llm_server.add(Reply.capture(b"Not for you", status=401), Reply.capture(b"", status=503))
    sdk = sdk_for(format, llm_server.url, mode)

    async def main():
        async with sdk:
            streams = [Stream(make(sdk), bus=bus) for _ in range(5)]
            for stream in streams:
                with contextlib.suppress(StreamError):
                    await stream
            return [stream.message for stream in streams]

    if mode:
        whole, *failed = asyncio.run(main())
    else:
        with sdk:
            whole, *failed = [outcome_of(Stream(make(sdk), bus=bus)) for _ in range(5)]
    assert whole == rich_reply().stream(format).run()
    assert [(message.error.kind, message.error.status) for message in failed] == [
        ("truncated", None),
        ("rate_limit", 429),
        ("auth", 401),
        ("overloaded", 503),
    ]
    check_grammar(event_recorder.events)


@pytest.mark.parametrize("ending", ["cancel", "break", "ctrl-c"])
@pytest.mark.parametrize("call", HELPERS)
def test_a_manager_is_exited_when_the_stream_is_left(call, ending, llm_server):
    format, make = CALLS[call]
    llm_server.add(Reply("Half", fault=Fault.stall()))
    with sdk_for(format, llm_server.url) as sdk:
        stream = Stream(manager := make(sdk))
        assert llm_server.requests == []

        @stream.on_text_delta
        def stop(event):
            if ending == "ctrl-c":
                raise KeyboardInterrupt
            if ending == "cancel":
                stream.cancel()

        with contextlib.suppress(KeyboardInterrupt):
            for event in stream:
                if event.type == "text_delta" and ending == "break":
                    break
        assert stream.message.stop_reason == "cancelled"
        assert llm_server.requests[0].hung_up.wait(WAIT)
        del manager  # It was held so that garbage collection could not close the connection.


@pytest.mark.parametrize("ending", ["cancel", "break", "cancel the task", "before the headers"])
@pytest.mark.parametrize("call", HELPERS)
def test_an_async_manager_is_exited_when_the_stream_is_left(call, ending, llm_server):
    format, make = CALLS[call]
    early = ending == "before the headers"
    llm_server.add(Reply("Half", fault=Fault.stall_before_headers() if early else Fault.stall()))

    async def read(stream):
        async with stream:
            async for event in stream:
                if event.type == "text_delta" and ending == "break":
                    break

    async def main():
        async with sdk_for(format, llm_server.url, "Async") as sdk:
            stream, text = Stream(make(sdk)), asyncio.Event()
            stream.on_text_delta(lambda event: text.set())
            task = asyncio.create_task(read(stream))
            request = await asyncio.to_thread(llm_server.wait_for_request)
            if not early:
                await text.wait()
            if ending != "break":
                (task if ending == "cancel the task" else stream).cancel()
            await asyncio.wait([task])
            assert stream.message.stop_reason == "cancelled"
            assert await asyncio.to_thread(request.hung_up.wait, WAIT)

    asyncio.run(main())


def test_a_manager_that_is_cancelled_first_sends_nothing(llm_server):
    with sdk_for("anthropic", llm_server.url) as sdk:
        (stream := Stream(sdk.messages.stream(**CLAUDE_ASK))).cancel()
        assert (stream.run().stop_reason, llm_server.requests) == ("cancelled", [])


def test_other_context_managers_are_refused(llm_server):
    with sdk_for("anthropic", llm_server.url) as sdk, pytest.raises(TypeError, match="Anthropic"):
        Stream(sdk)
    error = failure_of(Stream(contextlib.nullcontext(1))).error
    assert (error.kind, error.retryable) == ("malformed", False)


def bedrock_at(url):
    keys = {"aws_access_key_id": "a", "aws_secret_access_key": "s"}
    session = botocore.session.get_session()
    return session.create_client("bedrock-runtime", "us-east-1", endpoint_url=url, **keys)


def whole_reply(format, url):
    if format == "bedrock":
        pytest.importorskip("botocore", minversion="1.45", reason="its schema lacks newer fields")
        return bedrock_at(url).converse(modelId="m")
    if format == "ollama":
        return ollama.Client(url).chat(**ASK)
    if format.startswith("gemini"):
        with genai.Client(api_key="k", http_options={"base_url": url}) as sdk:
            if format == "gemini-interactions":
                return sdk.interactions.create(model="m", input="Hi")
            return sdk.models.generate_content(model="m", contents="Hi")
    with sdk_for(format, url) as sdk:
        if format == "anthropic":
            return sdk.messages.create(**CLAUDE_ASK)
        if format == "openai-chat":
            return sdk.chat.completions.create(**ASK)
        return sdk.responses.create(model="m", input="Hi")


@pytest.mark.parametrize("stop_reason", [None, "length"])
@pytest.mark.parametrize("format", PROVIDER_OF)
def test_an_sdks_whole_reply(format, stop_reason, llm_server, bus, event_recorder):
    llm_server.add(rich_reply(stop_reason=stop_reason))
    provider, reply = PROVIDER_OF[format], whole_reply(format, llm_server.url)
    ours = llm_server.client(provider).chat("Hi")
    options = {"bus": bus, "provider": provider, "model": "fake-model"}

    async def main():
        return await Stream(reply, **options)

    for message in (Stream(reply, **options).run(), asyncio.run(main())):
        assert message.complete == (stop_reason is None)
        if format == "ollama":  # Its SDK drops the ids of calls.
            assert (message.text, len(message.parts)) == (ours.text, len(ours.parts))
        else:
            assert message == ours
    check_grammar(event_recorder.events)


def test_a_reply_with_a_parsed_value_that_is_not_json(llm_server):
    class Answer(pydantic.BaseModel):
        path: pathlib.Path

    llm_server.add('{"path": "a"}')
    with sdk_for("openai-chat", llm_server.url) as sdk:
        reply = sdk.chat.completions.parse(**ASK, response_format=Answer)
    assert Stream(reply).run().text == '{"path": "a"}'


def test_a_plain_dict(llm_server):
    llm_server.add("Hi")
    body = httpx.post(f"{llm_server.url}/chat/completions", json=ASK).json()
    assert Stream(body).run().text == "Hi"
    assert failure_of(Stream({"error": {"message": "No."}})).error.detail == "No."
    assert failure_of(Stream({"answer": "Hi"})).error.kind == "malformed"


@pytest.mark.parametrize(
    ("call", "snapshot"),
    [
        ("chat helper", "current_completion_snapshot"),
        ("messages helper", "current_message_snapshot"),
    ],
)
def test_an_sdks_snapshot_does_not_pass_for_a_whole_reply(call, snapshot, llm_server):
    format, make = CALLS[call]
    llm_server.add(Reply("Half", fault=Fault.cut()))
    with sdk_for(format, llm_server.url) as sdk, make(sdk) as chunks:
        list(chunks)
        with pytest.raises(ValueError, match="unfinished snapshot"):
            Stream(getattr(chunks, snapshot))


def test_one_chunk_does_not_pass_for_a_whole_reply(llm_server):
    llm_server.add("Hi")
    with sdk_for("openai-chat", llm_server.url) as sdk:
        *_, last = (c for c in sdk.chat.completions.create(**ASK, stream=True) if c.choices)
    with pytest.raises(ValueError, match="a chunk"):
        Stream(last)


def test_a_completion_with_no_finish_reason_is_read_as_our_client_reads_it(llm_server):
    body = b'{"choices": [{"index": 0, "message": {"content": "Hi"}, "finish_reason": null}]}'
    llm_server.add(Reply.capture(body, headers={"Content-Type": "application/json"}))
    reply = whole_reply("openai-chat", llm_server.url)
    message = outcome_of(Stream(reply, provider="openai-chat", model="fake-model"))
    assert message == llm_server.client("openai-chat").chat("Hi")


def test_a_response_that_is_in_progress_is_not_complete(llm_server):
    llm_server.add("Hi")
    response = whole_reply("openai-responses", llm_server.url)
    assert not outcome_of(Stream(response.model_copy(update={"status": "in_progress"}))).complete


def test_all_that_converse_stream_returns(llm_server):
    llm_server.add("Hi")
    response = bedrock_at(llm_server.url).converse_stream(modelId="m", messages=[])
    assert Stream(response).run().text == "Hi"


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
