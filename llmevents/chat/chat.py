"""`Chat`, which holds the transcript and starts each turn on an event loop of its own."""

import asyncio
import contextlib
import inspect
import itertools
import logging
import os
import uuid
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import attrs
import filelock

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
    ModelStep,
    Run,
    RunEnd,
    Step,
    Subscription,
    Text,
    Transcript,
    TranscriptError,
    Turn,
)
from llmevents.agents import AcpAgent, Approve
from llmevents.chat.loops import FunctionRunner, TakeTurn, run_loop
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
        client: A `Client`, an `AsyncClient`, a `FrameworkAgent`, an `AcpAgent`, or a function
            `(run, history)` that takes the turn in any other way.
        tools: Typed functions, `McpServer`s, and the dicts of a provider's own tools.
        approve: The names of the tools that need approval, or a function of the `ToolCall`.
        path: The file to reopen, and to save each turn in as it goes.
        max_steps: The most calls that a client makes in one turn. An agent has its own limit.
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
        self.options = options
        self._max_steps = max_steps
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
        self._functions = FunctionRunner()
        self._failed_again: str | None = None  # This regenerated turn got no answer.
        self._latest: PendingTurn | None = None
        self._running: Run | None = None  # It is the latest turn's, until its end is published.
        self._on_rewind: list[Callable[[], object]] = []
        self._prompt = Message("user")  # It is that of the latest turn.
        # This keeps another chat from taking the file in mid-turn.
        self._file_lock = (
            None
            if path is None
            else filelock.FileLock(
                f"{Path(path).resolve()}.lock", blocking=False, thread_local=False
            )
        )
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
                    "a chat needs a Client, a FrameworkAgent, an AcpAgent or a function "
                    f"(run, history), not {client!r:.80}"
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
        # An agent tells turns apart by their prompts, so no two turns may share one object.
        return self._begin(attrs.evolve(prompt), replaces=False)

    def stop(self) -> None:
        """Stop the turn, if one is under way. It never blocks, and you can `send` again at once."""
        if run := self._running:
            run.cancel()

    def regenerate(self) -> PendingTurn:
        """Send the last prompt again, in place of its turn. If that gets no answer, both stay."""
        with self._lock:
            prompt = [m for turn in self.transcript.turns[-1:] for m in turn.prompt]
            parts = self._prompt.parts if self._running else [p for m in prompt for p in m.parts]
            if not parts:
                raise ConfigError("there is no turn to regenerate")
            return self._begin(Message("user", parts), replaces=True)

    def rewind(self, count: int = 1) -> list[Turn]:
        """Drop the last turns, and return them. To edit a question, rewind to it and `send`."""
        with self._lock:
            self._check_idle()
            if self._running and not any(
                t.id == self._running.id for t in self.transcript.turns[-1:]
            ):
                raise ConfigError("the last turn is still being stopped: wait for its result")
            dropped = self.transcript.rewind(count)
        self._announce_rewind()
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
        self._functions.close()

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

    def _announce_rewind(self) -> None:
        for callback in list(self._on_rewind):
            try:
                callback()
            except Exception:
                _log.exception("a function given to on_rewind raised")

    def _begin(self, prompt: Message, *, replaces: bool) -> PendingTurn:
        with self._lock:
            self._check_idle()
            run = Run("chat", bus=self.bus, metadata=self._tags, prompt=prompt)
            try:
                if self._file_lock:
                    self._file_lock.acquire()
            except filelock.Timeout:
                raise TranscriptError("another chat is taking a turn in this chat's file") from None
            self._running, self._prompt = run, prompt
            work = self._in_its_place(run, self._client, prompt, self._latest, replaces=replaces)
            self._latest = PendingTurn(run, self._loop.submit(work), self._loop)
            return self._latest

    async def _in_its_place(
        self, run: Run, client: Any, prompt: Message, earlier: PendingTurn | None, *, replaces: bool
    ) -> Turn:
        """Take a turn after the earlier one, which has been stopped or is publishing its end."""
        try:
            if earlier and not earlier.done():
                with contextlib.suppress(Exception):
                    await earlier
            if not replaces:
                return await self._take_turn(run, client, prompt)
            if self.transcript.turns[-1].id == self._failed_again and self.transcript.turns[1:]:
                self.transcript.rewind()  # The answer that is to be replaced is the one before it.
            old_events, (old,) = self._last_events(), self.transcript.rewind()
            self._announce_rewind()
            turn = await self._take_turn(run, client, prompt)
            with self._lock:
                has_nothing = turn.outcome == "error" and not any(
                    _has_content(step) for step in turn.steps
                )
                if has_nothing and old.outcome == "ok" and self.transcript.turns[-1:] == [turn]:
                    new_events, _ = self._last_events(), self.transcript.rewind()
                    for event in (*old_events, *new_events):
                        self.transcript.add(event)
                    self._failed_again = turn.id
                    self._announce_rewind()
            return turn
        finally:
            with self._lock:
                if self._running is run:
                    self._running = None
                if self._file_lock:
                    self._file_lock.release()

    def _last_events(self) -> list[Event]:
        events, id = self.transcript.events(), self.transcript.turns[-1].id
        return list(itertools.dropwhile(lambda event: event.stream_id != id, events))

    async def _take_turn(self, run: Run, client: Any, prompt: Message) -> Turn:
        history, failure = [*self.transcript.history(), prompt], None
        turns: list[Turn] = []
        unsaved: list[Exception] = []

        def record(event: Event) -> None:
            try:
                turns[:] = [self.transcript.add(event).turn]
            except Exception as error:
                unsaved.append(error)
                raise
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
                        await self._functions.take_turn(client, run, history)
                except Exception as error:
                    failure = error
                    raise
        except Exception as error:
            if error is not failure:  # It is a critical subscriber's, which the bus has logged.
                raise
            if not isinstance(error, LLMEventsError):
                _log.error("a chat's turn has failed", exc_info=error)
        if unsaved:
            raise unsaved[0]
        return turns[0]


def _has_content(step: Step) -> bool:
    return not isinstance(step, ModelStep) or bool(step.message.parts)
