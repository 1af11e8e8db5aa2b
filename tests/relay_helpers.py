"""A real Redis of the test's own, a proxy that loses replies, and processes to kill.

Set RELAY_TEST_SERVER to the path of another server, such as Valkey, to test against that.
"""

import contextlib
import os
import re
import select
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest
import redis
from audit_helpers import events_of
from helpers import ROOT, WAIT, closed_port_url, need_program

from llmevents import Bus, Run, StreamError, ToolCall
from llmevents.relay import RedisConsumer, RedisFollower, RedisPublisher
from llmevents.relay.connection import COMMANDS
from llmevents.testing import EventRecorder, Reply, check_grammar

BEAT = 0.05
SOON = 0.3  # A timeout that a test means to run out.
CALL = ToolCall("call_a", "research", {})
STALLED_TURN = f"""
import os
from llmevents import Bus, Run, ToolCall
from llmevents.relay import RedisPublisher
from llmevents.testing import Fault, Reply
bus = Bus()
bus.subscribe(RedisPublisher(os.environ["REDIS_URL"], heartbeat={BEAT}))
with Run(bus=bus, run_id="r") as run, run.tool(ToolCall("c", "f", dict())), Run(run_id="sub"):
    Reply("Half and half", fault=Fault.stall("Half"), delta_size=4).stream(stream_id="inner").run()
"""


def until(condition):
    """For state in Redis, in a file or in a log, which has no event to wait on."""
    deadline = time.monotonic() + WAIT
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)
    return result


def words(stream_id="s", count=20):
    """Deltas have the seqs from 2 to `count` + 1."""
    text = "".join(f"{number:04} " for number in range(count))
    return events_of(Reply(text, delta_size=5).stream(stream_id=stream_id))


def turn(run_id="r"):
    """A run with the calls "first" and "last", and between them a tool with "sub" and "inner"."""
    heard = Heard()
    with Run("answer", bus=heard.bus, run_id=run_id, metadata={"user": 7}) as run:
        Reply("Looking.", CALL).stream(stream_id="first").run()
        run.emit("approved", {"by": "Ann ☕"})
        with run.tool(CALL) as tool:
            tool.progress("Asking")
            with Run("researcher", run_id="sub"):
                tool.result(Reply("Found it.").stream(stream_id="inner").run().text)
        Reply("Done.").stream(stream_id="last").run()
    return heard.events


def under(events, id):
    """The events of a run or a stream, and of all under it."""
    ids = {id}
    for event in events:
        if getattr(event, "parent_id", None) in ids:
            ids.add(event.stream_id)
    return [event for event in events if event.stream_id in ids]


def renamed(events, stream_id):
    return [attrs.evolve(event, stream_id=stream_id) for event in events]


def send(publisher, events):
    for event in events:
        publisher.on_any(event)


def failed_after(events, told):
    """The error of a stream that holds `told`, and then nothing but its closing events."""
    check_grammar(events)
    assert events[: len(told)] == told
    assert all(event.type.endswith("_end") for event in events[max(1, len(told)) :])
    assert not events[-1].message.complete
    return events[-1].message.error


class Heard(EventRecorder):
    """A bus with a recorder on it, and what drives it."""

    def __init__(self):
        super().__init__()
        self.bus = Bus(on_error="raise")
        self.bus.subscribe(self)

    def of(self, stream_id):
        return [event for event in self.events if event.stream_id == stream_id]

    def ended(self, count=1):
        self.wait_for("message_end", count=count, timeout=WAIT)
        return self.events

    def reach(self, count):
        until(lambda: len(self.events) >= count)


class Relay:
    """A server, and everything that a test starts around it."""

    def __init__(self, directory, stack):
        self._program = os.environ.get("RELAY_TEST_SERVER") or need_program(
            "redis-server", "valkey-server"
        )
        self.port = int(closed_port_url().rpartition(":")[2])
        self.url = f"redis://127.0.0.1:{self.port}"
        self.admin = redis.Redis.from_url(self.url, protocol=2)
        self._directory = directory
        self._stack = stack
        self._server = None
        self._pool = ThreadPoolExecutor(20)
        stack.callback(self.kill)
        stack.callback(self.admin.close)
        stack.enter_context(self._pool)

    def start(self, *options):
        place = ["--bind", "127.0.0.1", "--port", str(self.port), "--dir", self._directory]
        self._server = subprocess.Popen(
            [self._program, *place, "--save", "", *options], stdout=subprocess.PIPE, text=True
        )
        assert any("Ready to accept" in line for line in self._server.stdout)

    def kill(self):
        if self._server:
            self._server.kill()
            self._server.communicate()
            self._server = None
            self.admin.connection_pool.disconnect()

    def events_key(self, stream_id="s"):
        notices = until(lambda: self.admin.xrange(f"llmevents:stream:{stream_id}"))
        return b"llmevents:events:" + notices[-1][1][b"run"]

    def wait_for_entries(self, count, stream_id="s"):
        key = self.events_key(stream_id)
        until(lambda: self.admin.xlen(key) >= count)
        return key

    def pending(self, group="g"):
        return self.admin.xpending("llmevents:index", group)["pending"]

    def is_settled(self):
        """Whether the one group has taken and acknowledged every stream and run."""
        (group,) = self.admin.xinfo_groups("llmevents:index")
        return group["pending"] == group["lag"] == 0

    def at_end(self, function):
        self._stack.callback(function)

    def followers(self):
        return [client for client in self.admin.client_list() if client["cmd"] in ("xread", "get")]

    def publisher(self, url=None, **options):
        publisher = RedisPublisher(url or self.url, **{"heartbeat": BEAT} | options)
        self._stack.callback(publisher.close)
        return publisher

    def publish(self, events, **options):
        with RedisPublisher(self.url, **options) as publisher:
            send(publisher, events)

    def follow(self, stream_id="s", url=None, **options):
        heard = Heard()
        heard.follower = RedisFollower(url or self.url, stream_id, bus=heard.bus, **options)
        heard.future = self._pool.submit(heard.follower.run)
        self._stack.callback(heard.follower.cancel)
        return heard

    def consume(self, group="g", heard=None, url=None, **options):
        heard = heard or Heard()
        heard.consumer = RedisConsumer(url or self.url, group, bus=heard.bus, **options)
        heard.future = self._pool.submit(heard.consumer.run)
        self._stack.callback(self._stop, heard)
        return heard

    def spawn(self, *args, **options):
        env = os.environ | {"REDIS_URL": self.url, "PYTHONPATH": str(ROOT)}
        options |= dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        process = subprocess.Popen([sys.executable, *map(str, args)], env=env, text=True, **options)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def proxy(self, port=None):
        return self._stack.enter_context(contextlib.closing(Proxy(port or self.port)))

    def _stop(self, heard):
        if not heard.future.done():
            heard.consumer.stop(0)
            heard.future.result(WAIT)


@pytest.fixture(name="unstarted")
def unstarted_fixture(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Relay(tmp_path, stack)


@pytest.fixture(name="relay")
def relay_fixture(unstarted):
    unstarted.start()
    return unstarted


def user_with(relay, *rules):
    page = (ROOT / "docs/scaling.md").read_text("utf-8")
    documented = re.search(r"^ACL SETUSER (.*?)```", page, re.MULTILINE | re.DOTALL)[1].split()
    assert [rule[1:] for rule in documented if rule[0] == "+"] == COMMANDS.split()
    if tuple(map(int, relay.admin.info()["redis_version"].split(".")[:2])) >= (7, 2):
        documented.append("+client|setinfo")
    relay.admin.execute_command("ACL", "SETUSER", *documented, *rules)
    return relay.url.replace("//", f"//{documented[0]}:PASSWORD@")


def drained(follower):
    events = []
    with contextlib.suppress(StreamError):
        for event in follower:
            events.append(event)
    return events


class Proxy:
    """While `lose(request, reply)` is true, the server does the work, but no reply comes."""

    def __init__(self, port):
        self.lose = lambda request, reply: False
        self.lost = 0
        self.is_down = False
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(
                    target=self._serve, args=self._listener.accept()[:1], daemon=True
                ).start()

    def _serve(self, client):
        address, request = ("127.0.0.1", self._port), b""
        with contextlib.suppress(OSError), client, socket.create_connection(address) as server:
            while True:
                source = select.select([client, server], [], [])[0][0]
                if self.is_down or not (data := source.recv(1 << 20)):
                    return
                if source is client:
                    request = data
                    server.sendall(data)
                elif self.lose(request, data):
                    self.lost += 1
                    return
                else:
                    client.sendall(data)
