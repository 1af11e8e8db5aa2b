"""The part of `watch` that runs in each Python process, and sends events to the collector."""

import contextlib
import functools
import json
import os
import socket
import subprocess
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from llmevents import Bus, Event, LLMEventsError, to_dict
from llmevents import events as ev
from llmevents.cli.watch.environment import VARIABLE, Following
from llmevents.client.base import BaseClient
from llmevents.helpers import encode
from llmevents.system.process import check_for_fork, on_fork
from llmevents.tap import Tap
from llmevents.tap.exchange import recorded_elsewhere
from llmevents.values.masking import server_of


class WatchError(LLMEventsError):
    """An event could not be handed to `llmevents watch`, or logged by it."""


class _Sender:
    """Each event waits for its answer, on a connection that nobody else is using.

    So threads, greenlets and signal handlers need no lock, and a stream's events stay in order.
    """

    def __init__(self, following: Following) -> None:
        self._following = following
        self._idle: list[socket.socket] = []
        on_fork(self, _Sender.close)

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

    def send(self, event: Event) -> None:
        check_for_fork()
        try:
            answer = self._exchange(encode(to_dict(event)) + b"\n")
        except OSError as error:
            answer = f"llmevents watch cannot be reached: {error}"
        if answer and self._following.is_critical:
            raise WatchError(answer)

    def _exchange(self, line: bytes) -> str:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = socket.create_connection(("127.0.0.1", self._following.port), None)
            line = f"{self._following.token}\n".encode() + line
        with contextlib.ExitStack() as undo:
            undo.callback(connection.close)
            connection.sendall(line)
            answer = b""
            while not answer.endswith(b"\n"):
                if not (data := connection.recv(4096)):
                    raise ConnectionResetError("it has ended")
                answer += data
            undo.pop_all()
        self._idle.append(connection)
        return answer.decode().strip()


class _OwnCalls:
    """Sends what our own clients publish. Calls that the program taps are sent already."""

    def __init__(self, sender: _Sender) -> None:
        self._sender, self._tapped = sender, set[str]()

    def on_any(self, event: Event) -> None:
        id = event.stream_id
        if isinstance(event, ev.RequestStart) or getattr(event, "tapped", False):
            self._tapped.add(id)
        if id not in self._tapped:
            self._sender.send(event)
        elif isinstance(event, ev.End):
            self._tapped.discard(id)


def follow() -> None:
    following = Following(**json.loads(os.environ[VARIABLE]))
    sender, bus, buses = _Sender(following), Bus(), weakref.WeakSet[Bus]()
    own_calls = _OwnCalls(sender)

    def after_client(client: BaseClient) -> None:
        if client.bus not in buses:
            buses.add(client.bus)
            client.bus.subscribe(own_calls, critical=following.is_critical)

    bus.subscribe(sender.send, critical=following.is_critical)
    Tap(bus).install()
    recorded_elsewhere.update(server_of(url) for _, url in following.urls.values() if url)
    _follow_clients(after_client)
    _follow_children(following)
    following.restore_urls()


def _follow_clients(after: Callable[[BaseClient], None]) -> None:
    initialise = BaseClient.__init__

    @functools.wraps(initialise)
    def followed(client: BaseClient, *args: Any, **options: Any) -> None:
        initialise(client, *args, **options)
        after(client)

    BaseClient.__init__ = followed  # type: ignore[method-assign,assignment]


def _follow_children(following: Following) -> None:
    """A child that is given an environment of its own would otherwise go unseen."""
    initialise, execve = subprocess.Popen.__init__, os.execve

    def applied(given: Mapping[Any, Any]) -> dict[str, str]:
        return following.applied_to({os.fsdecode(k): os.fsdecode(v) for k, v in given.items()})

    @functools.wraps(execve)
    def followed_exec(path: Any, argv: Any, env: Mapping[Any, Any]) -> NoReturn:
        execve(path, argv, applied(env))

    @functools.wraps(initialise)
    def followed(process: Any, *args: Any, **options: Any) -> None:
        given = options.get("env")
        options["env"] = applied(os.environ if given is None else given)
        initialise(process, *args, **options)

    os.execve = followed_exec
    subprocess.Popen.__init__ = followed  # type: ignore[method-assign,assignment]
