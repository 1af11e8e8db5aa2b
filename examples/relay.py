"""A worker process makes a call, and this one shows it. It needs Redis, but no key.

usage: REDIS_URL=redis://host:6379 python examples/relay.py
"""

import multiprocessing
import os
import sys
import uuid

from llmevents import Bus, Client
from llmevents.relay import RedisFollower, RedisPublisher
from llmevents.subscribers import ConsoleRenderer
from llmevents.testing import FakeServer, Reply


def ask(client: Client, url: str, stream_id: str) -> None:
    with RedisPublisher(url) as publisher, client.bus.subscribe(publisher):
        client.stream("Why is the sky blue?", stream_id=stream_id).run()


def show(url: str, stream_id: str) -> None:
    bus = Bus()
    bus.subscribe(ConsoleRenderer())
    RedisFollower(url, stream_id, bus=bus).run()


def worker(url: str, stream_id: str) -> None:
    with FakeServer(Reply("Air scatters blue light more than red.", pace=0.05)) as server:
        ask(server.client(), url, stream_id)


if __name__ == "__main__":
    if "REDIS_URL" not in os.environ:
        sys.exit(__doc__)
    call = os.environ["REDIS_URL"], uuid.uuid4().hex
    multiprocessing.Process(target=worker, args=call).start()
    show(*call)
