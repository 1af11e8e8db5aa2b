"""`Chat`, which holds the transcript and starts each turn on an event loop of its own."""

import asyncio
import contextlib
import inspect
import logging
import os
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from llmevents import (
    AsyncClient,
    Bus,
    Client,
    ConfigError,
    Event,
    File,
    Image,
    LLMEventsError,
    Message,
    Run,
    RunEnd,
    Subscription,
    Text,
    Transcript,
    Turn,
)
from llmevents.agents import AcpAgent, Approve
from llmevents.chat.loops import TakeTurn, run_function, run_loop
from llmevents.chat.pending import PendingTurn
from llmevents.chat.toolbox import Toolbox
from llmevents.helpers import ConfigTypeError, check_count, check_type, plain_copy, unknown_name
from llmevents.system.loop_thread import LoopThread
from llmevents.system.process import new_lock

_log = logging.getLogger("llmevents")
_CLOSE_TIMEOUT = 10.0
_NOT_OPTIONS = {"self", "messages", "tools", "metadata", "stream_id", "parent"}
_OPTIONS = [
    name for name in inspect.signature(Client.stream).parameters if name not in _NOT_OPTIONS
]


class Chat:
    """A conversation whose turns run in the background. Any thread or event loop may call it.

    Args:
        client: A `Client`, an `AsyncClient`, an `AcpAgent`, or a function `(run, history)` that
            takes the turn in any other way.
        tools: Typed functions, `McpServer`s, and the dicts of a provider's own tools.
        approve: The names of the tools that need approval, or a function of the `ToolCall`.
        path: The file to reopen, and to save each turn in as it goes.
        max_steps: The most calls to the model in one turn.
        bus: Where to publish. By default, the client's bus.
        metadata: Tags for every turn. The tag `chat` is the chat's `id`, unless you give one.
        options: For each call, as in `Client.stream`, such as `system=` or `thinking=`.

    Attributes:
        id: It tells this chat's turns from others on the same bus.
        bus: Where its events are published.
        transcript: Its turns.
        options: You may change them between turns.

    Raises:
        TranscriptError: The file is damaged. It is left alone.
    """

    def __init__(
        self,
        client: Client | AsyncClient | TakeTurn,
        *,
        tools: Iterable[Any] = (),
        approve: Approve = (),
        path: str | os.PathLike[str] | None = None,
        max_steps: int = 25,
        bus: Bus | None = None,
        metadata: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        check_count("max_steps", max_steps)
        check_type("bus", bus, Bus | None, "a Bus")
        for name in options.keys() - set(_OPTIONS):
            raise unknown_name(
                "argument of Chat", name, [*_OPTIONS, *inspect.signature(Chat).parameters]
            )
        self.options, self._max_steps = options, max_steps
        self._toolbox = Toolbox(tools, approve)
        self._agents: list[AcpAgent] = []
        self.client = client
        self.bus: Bus = bus or (client.bus if isinstance(client, Client | AsyncClient) else Bus())
        self.transcript = Transcript() if path is None else Transcript.open(path)
        tags = [turn.metadata.get("chat") for turn in self.transcript.turns[-1:]]
        self._tags = {"chat": next(filter(None, tags), uuid.uuid4().hex)} | plain_copy(
            "metadata", metadata
        )
        self.id = self._tags["chat"]
        self._loop, self._lock = LoopThread("llmevents-chat"), new_lock()
        self._latest: PendingTurn | None = None
        self._running: Run | None = None  # It is the latest turn's, until its end is published.
        self._on_rewind: list[Callable[[], object]] = []
        self._is_closed = False
        for server in self._toolbox.servers:
            server.hold(self)

    def __repr__(self) -> str:
        return f"<Chat of {len(self.transcript.turns)} turns>"

    @property
    def client(self) -> Client | AsyncClient | TakeTurn:
        """What takes the turns. Set it to change that, from the next turn on."""
        return self._client

    @client.setter
    def client(self, client: Client | AsyncClient | TakeTurn) -> None:
        if not isinstance(client, Client | AsyncClient):
            if not callable(client):
                raise ConfigTypeError(
                    "a chat needs a Client, an AcpAgent or a function (run, history), "
                    f"not {client!r:.80}"
                )
            if self.options or not self._toolbox.is_empty:
                raise ConfigError(
                    "an agent or a function has its own tools and settings: give Chat none"
                )
        if isinstance(client, AcpAgent):
            self._agents.append(client)
        self._client = client

    @property
    def is_busy(self) -> bool:
        """Whether a turn is under way, and has not been stopped."""
        return (run := self._running) is not None and not run.cancelled

    def subscribe(self, subscriber: object, **options: Any) -> Subscription:
        """As `Bus.subscribe`, for this chat alone, even if others share its bus."""
        return self.bus.subscribe(subscriber, where={"chat": self.id}, **options)

    def send(self, *content: str | Image | File | Message) -> PendingTurn:
        """Begin a turn with this text and these images and files, and return at once.

        Raises:
            ConfigError: The message is empty, a turn is under way, or the chat is closed.
        """
        parts: tuple[Any, ...] = content
        prompt = (
            parts[0] if len(parts) == 1 and isinstance(parts[0], Message) else Message.user(*parts)
        )
        if prompt.role != "user":
            raise ConfigError(
                f"a chat sends the user's messages, and this one's role is {prompt.role}"
            )
        if all(isinstance(part, Text) and not part.text.strip() for part in prompt.parts):
            raise ConfigError("the message is empty")
        with self._lock:
            self._check_idle()
            run = Run("chat", bus=self.bus, metadata=self._tags, prompt=prompt)
            future = self._loop.submit(self._take_turn(run, self._client, prompt, self._latest))
            self._running, self._latest = run, PendingTurn(run, future, self._loop)
            return self._latest

    def stop(self) -> None:
        """Stop the turn, if one is under way. It never blocks, and you can `send` again at once."""
        if run := self._running:
            run.cancel()

    def regenerate(self) -> PendingTurn:
        """Drop the last turn, and send its prompt again."""
        with self._lock:
            self._check_idle()
            if not any(turn.prompt for turn in self.transcript.turns[-1:]):
                raise ConfigError("there is no turn to regenerate")
            (turn,) = self.rewind()
            return self.send(Message("user", [part for m in turn.prompt for part in m.parts]))

    def rewind(self, count: int = 1) -> list[Turn]:
        """Drop the last turns, and return them. To edit a question, rewind to it and `send`."""
        with self._lock:
            self._check_idle()
            if self._running and not any(
                t.id == self._running.id for t in self.transcript.turns[-1:]
            ):
                raise ConfigError("the last turn is still being stopped: wait for its result")
            dropped = self.transcript.rewind(count)
        for callback in list(self._on_rewind):
            callback()
        return dropped

    def on_rewind(self, callback: Callable[[], object]) -> Callable[[], None]:
        """Call `callback()` after turns are dropped, as a view must know. It returns an undo."""
        self._on_rewind.append(callback)
        return lambda: self._on_rewind.remove(callback)

    def close(self) -> None:
        """Stop any turn, wait for its end, and end the processes of MCP servers and agents."""
        with self._lock:
            self._is_closed = True
        self.stop()
        if self._latest:
            with contextlib.suppress(Exception):
                self._latest.result(_CLOSE_TIMEOUT)
        for server in self._toolbox.servers:
            server.close(self)
        for agent in self._agents:
            agent.close()
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await asyncio.to_thread(self.close)

    def _check_idle(self) -> None:
        if self._is_closed:
            raise ConfigError("the chat is closed")
        if self.is_busy:
            raise ConfigError("a turn is under way: wait for its result, or call stop()")

    async def _take_turn(
        self, run: Run, client: Any, prompt: Message, earlier: PendingTurn | None
    ) -> Turn:
        if earlier and not earlier.done():  # It has been stopped, or is publishing its end.
            with contextlib.suppress(Exception):
                await earlier
        history, failure = [*self.transcript.history(), prompt], None
        turns: list[Turn] = []

        def record(event: Event) -> None:
            try:
                update = self.transcript.add(event)
                turns[:] = [update.turn]
            finally:
                if isinstance(event, RunEnd) and event.stream_id == run.id and self._running is run:
                    self._running = None

        run.subscribe(record, critical=True)
        try:
            async with run:
                try:
                    if isinstance(client, Client | AsyncClient):
                        await run_loop(
                            client, run, history, self._toolbox, self._max_steps, self.options
                        )
                    else:
                        await run_function(client, run, history)
                except Exception as error:
                    failure = error
                    raise
        except Exception as error:
            # A critical subscriber's failure cancels the run. It must not go unnoticed.
            if error is not failure or run.cancelled or not isinstance(error, LLMEventsError):
                _log.error("a chat's turn has failed", exc_info=error)
            if error is not failure or not turns:
                raise
        finally:
            if self._running is run:
                self._running = None
        return turns[0]
