"""Runs a module's tests on `Client`, and again on `AsyncClient`.

For the second run, `Client` and `FakeServer.client` give an `AsyncClient` whose streams are driven
on an event loop in another thread, behind the methods that the tests call.
"""

import asyncio
import functools
import threading

import pytest
import wire_helpers
from helpers import WAIT

from llmevents import AsyncClient
from llmevents.client.providers import provider_named
from llmevents.testing import FakeServer

# A test with this mark is about requests itself, and is not run again.
requests_only = pytest.mark.parametrize("client_kind", ["Client"], indirect=True)


class ClientOnALoop(AsyncClient):
    def __init__(self, loop, *args, **options):
        super().__init__(*args, **options)
        self.submit = functools.partial(asyncio.run_coroutine_threadsafe, loop=loop)

    def stream(self, *args, **options):
        stream, futures = super().stream(*args, **options), []

        async def drive():
            return await stream

        def start():
            futures[:] = futures or [self.submit(drive())]
            return stream

        stream.start = start
        stream.run = stream.result = lambda timeout=WAIT * 3: start() and futures[0].result(timeout)
        return stream

    def chat(self, *args, **options):
        return self.stream(*args, buffered=True, **options).run()

    def close(self):
        self.submit(self.aclose()).result(WAIT)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()


@pytest.fixture(autouse=True, params=["Client", "AsyncClient"])
def client_kind(request, monkeypatch):
    if request.param == "Client":
        yield request.param
        return
    loop, clients = asyncio.new_event_loop(), []
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    def make(*args, **options):
        clients.append(ClientOnALoop(loop, *args, **options))
        return clients[-1]

    def for_server(server, provider="openai-chat", **options):
        format = options.get("format") or provider_named(provider).format
        url = server.url + "/v1" * format.startswith("openai")
        return make(
            provider,
            **{"model": "fake-model", "api_key": "fake-api-key", "base_url": url} | options,
        )

    monkeypatch.setattr(FakeServer, "client", for_server)
    for module in (request.module, wire_helpers):
        monkeypatch.setattr(module, "Client", make, raising=False)
    yield request.param
    for client in clients:
        client.close()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()
