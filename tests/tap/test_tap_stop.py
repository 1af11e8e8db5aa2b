"""Stop reaches a tapped call through every HTTP library, and `raise_on_cut` fails a cut one."""

import asyncio
import contextvars
import threading

import aiohttp
import anthropic
import boto3
import httpx
import openai
import pytest
import requests
import urllib3
from helpers import WAIT

from llmevents import Bus, Policy, Run, RunCancelled, Stopped, StreamError, ToolCall
from llmevents.tap import Tap
from llmevents.testing import Fault, Reply, check_grammar

HI = [{"role": "user", "content": "Hi"}]
ASK = {"model": "m", "messages": HI, "stream": True}
PATH = "/v1/chat/completions"


def with_requests(url):
    return b"".join(requests.post(url + PATH, json=ASK, stream=True).iter_content(None))


def with_httpx(url):
    return httpx.post(url + PATH, json=ASK).content


def with_openai(url):
    with openai.OpenAI(base_url=url + "/v1", api_key="made-up") as client:
        return list(client.chat.completions.create(**ASK))


def with_anthropic(url):
    with anthropic.Anthropic(base_url=url, api_key="made-up") as client:
        return list(client.messages.create(**ASK, max_tokens=9))


def with_boto3(url):
    keys = {"aws_access_key_id": "made-up", "aws_secret_access_key": "made-up"}
    client = boto3.client("bedrock-runtime", "us-east-1", endpoint_url=url, **keys)
    messages = [{"role": "user", "content": [{"text": "Hi"}]}]
    return list(client.converse_stream(modelId="m", messages=messages)["stream"])


async def with_async_anthropic(url):
    async with anthropic.AsyncAnthropic(base_url=url, api_key="made-up") as client:
        return [each async for each in await client.messages.create(**ASK, max_tokens=9)]


async def with_async_httpx(url):
    async with httpx.AsyncClient() as client:
        return (await client.post(url + PATH, json=ASK)).content


async def with_aiohttp(url):
    async with aiohttp.ClientSession() as session, session.post(url + PATH, json=ASK) as response:
        return await response.read()


each_library = pytest.mark.parametrize(
    "library", [f for n, f in dict(globals()).items() if n.startswith("with_")]
)


def call(library, url):
    result = library(url)
    return asyncio.run(result) if asyncio.iscoroutine(result) else result


def when_stalled(server, act):
    threading.Thread(target=lambda: server.wait_for_request().stalled.wait(WAIT) and act()).start()


@each_library
@pytest.mark.parametrize(
    "fault", [Fault.stall_before_headers(), Fault.stall("Half")], ids=["headers", "body"]
)
def test_stop_breaks_a_blocked_call_off(library, fault, llm_server, bus, event_recorder):
    llm_server.add(Reply("Half and half", fault=fault), "A retry.")
    with Tap(bus), Run(bus=bus) as run:
        when_stalled(llm_server, run.cancel)
        call(library, llm_server.url)
        pytest.fail("the call returned")
    check_grammar(event_recorder.events)
    *_, end, run_end = event_recorder.events
    assert (end.message.stop_reason, run_end.outcome) == ("cancelled", "cancelled")
    (request,) = llm_server.requests
    assert request.hung_up.wait(WAIT)


@each_library
def test_a_later_call_is_not_sent_even_by_a_task_that_outlives_the_run(library, llm_server, bus):
    with Tap(bus):
        with Run(bus=bus) as run:
            inside = contextvars.copy_context()
            run.cancel()
            call(library, llm_server.url)
        with pytest.raises(Stopped):
            inside.run(call, library, llm_server.url)
    assert llm_server.requests == []


def test_the_outermost_cancelled_run_swallows_what_a_library_makes_of_it(
    llm_server, bus, event_recorder
):
    with Tap(bus), Run(bus=bus) as run, run.tool(ToolCall("c", "f"), catch=Exception):
        with Run():
            run.cancel()
            with pytest.raises(Stopped):
                with_httpx(llm_server.url)
            raise AttributeError("a library's own")
        pytest.fail("the tool went on with no result")
    assert [event.outcome for event in event_recorder.events[-3:]] == ["cancelled"] * 3


def test_leaving_a_run_ends_its_open_call(llm_server, bus, event_recorder):
    llm_server.add(Reply("Half and half", fault=Fault.stall("Half")))
    with Tap(bus):
        with Run(bus=bus):
            response = requests.post(llm_server.url + PATH, json=ASK, stream=True)
        assert llm_server.requests[0].hung_up.wait(WAIT)
        with pytest.raises(RunCancelled, match="was left"):
            list(response.iter_content(None))
    check_grammar(event_recorder.events)


def test_a_call_outside_a_run_is_cancelled_by_its_id(llm_server, bus, event_recorder):
    llm_server.add(Reply("Half and half", fault=Fault.stall("Half")))
    with Tap(bus), pytest.raises(Stopped):
        when_stalled(llm_server, lambda: bus.cancel(event_recorder.events[0].stream_id))
        with_openai(llm_server.url)
    assert event_recorder.events[-1].message.stop_reason == "cancelled"


@pytest.mark.parametrize("make", [requests.Session, httpx.Client])
def test_stop_leaves_a_pooled_connection_alone(make, llm_server, bus):
    llm_server.add("One.", "Two.")
    with Tap(bus), make() as session:
        with Run(bus=bus) as run:
            session.post(llm_server.url + PATH, json=ASK)
            run.cancel()
        session.post(llm_server.url + PATH, json=ASK)
    assert [request.connection for request in llm_server.requests] == [1, 1]


@each_library
def test_raise_on_cut(library, llm_server, bus):
    cut = Reply("Half and half", fault=Fault.cut("Half"))
    llm_server.add(cut, cut, Reply("Half", stop_reason="length"))
    with Tap(bus):
        assert call(library, llm_server.url)
    with Tap(bus, raise_on_cut=True):
        with pytest.raises(StreamError, match="truncated") as raised:
            call(library, llm_server.url)
        assert raised.value.partial.text.startswith("Half")
        assert call(library, llm_server.url)  # The SDK itself reports a token limit.


def test_stop_with_two_taps_a_reply_past_their_limit_and_an_adapter_that_retries(
    llm_server, bus, event_recorder
):
    llm_server.add(Reply(fault=Fault.stall_before_headers()), Reply("x" * 200, fault=Fault.stall()))
    retry = urllib3.Retry(3, backoff_factor=1000, backoff_max=1000, allowed_methods=None)
    with requests.Session() as session, Tap(bus, policy=Policy(max_message_bytes=50)), Tap(Bus()):
        session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))
        with Run(bus=bus):
            when_stalled(llm_server, lambda: bus.cancel(event_recorder.events[-1].stream_id))
            session.post(llm_server.url + PATH, json=ASK)
        with Run(bus=bus) as run:
            chunks = session.post(llm_server.url + PATH, json=ASK, stream=True).iter_content(None)
            while event_recorder.events[-1].type != "message_end":
                next(chunks)
            run.cancel()
            list(chunks)
    assert [request.hung_up.wait(WAIT) for request in llm_server.requests] == [True, True]
