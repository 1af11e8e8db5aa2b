"""A call in an `except` block reports its own failure, and not the one that is being handled."""

import asyncio

import pytest
import requests
from helpers import closed_port_url, failure_of

from llmevents import AsyncClient, Client, StreamError
from llmevents.testing import Fault, Reply


@pytest.fixture(params=[ValueError, TimeoutError])
def handled(request):
    return request.param("Something else timed out")


@pytest.fixture(params=["dropped", "down"])
def options(request, llm_server):
    llm_server.add(Reply("Hello", fault=Fault.drop()))
    url = closed_port_url() if request.param == "down" else f"{llm_server.url}/v1"
    return {"model": "m", "base_url": url, "max_retries": 0}


@pytest.mark.parametrize("own_session", [False, True])
def test_a_call_that_is_run(handled, options, own_session):
    with (
        requests.Session() as session,
        Client("vllm", session=session if own_session else None, **options) as client,
    ):
        alone = failure_of(client.stream("Hi")).error
        try:
            raise handled
        except Exception:
            assert failure_of(client.stream("Hi")).error == alone


@pytest.mark.parametrize("kind", [Client, AsyncClient])
def test_a_call_that_is_awaited(handled, options, kind):
    async def error_of(client):
        with pytest.raises(StreamError) as caught:
            await client.stream("Hi")
        return caught.value.error

    async def main():
        client = kind("vllm", **options)
        alone = await error_of(client)
        try:
            raise handled
        except Exception:
            assert await error_of(client) == alone
        finally:
            if kind is AsyncClient:
                await client.aclose()
            else:
                client.close()

    asyncio.run(main())
