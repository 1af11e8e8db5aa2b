"""`FrameworkAgent`, which takes a chat's turns with a framework's agent.

An adapter has three functions for this. `check` refuses an agent that has a memory of its own.
`convert` writes our messages in the framework's form. `take_turn` runs the agent on such messages,
and returns them with what it has added, or `None` if the agent has paused.

A chat's history is made of what the tap saw, and loses detail in conversion. So the framework's own
messages are kept, and only the turns that it did not finish are converted.
"""

import asyncio
import weakref
from typing import Any

import attrs

from llmevents import Message, MessageStart, Run
from llmevents.agents.frameworks import adapter_for, observe
from llmevents.agents.program import AgentError
from llmevents.agents.tools import Approve
from llmevents.system.loop_thread import LoopThread
from llmevents.tap import Tap

_PAUSED = "the agent paused for its framework's own approval. In a chat, use approve= for that"
# Frameworks share an HTTP client between their agents, and its connections belong to one loop.
_loop = LoopThread("llmevents-agents")


@attrs.define
class _Turn:
    """A turn that the agent was given.

    Attributes:
        asked_before: How many of the user's messages came before its prompt. If fewer do now, a
            turn has been dropped, which `own` still holds.
        own: The framework's whole history after it, if it finished and is one of the latest.
    """

    asked_before: int
    own: list[Any] | None = None


class FrameworkAgent:
    """A framework's agent, as the first argument of a `Chat`. It is observed, and it streams.

    Args:
        agent: As for `observe`. A LangGraph graph must take `messages`.
        approve: As for `observe`.
        options: For the framework's own method that runs the agent, such as `deps=` or `context=`.

    Raises:
        ConfigError: The agent has a history of its own, as with a checkpointer or a session.
    """

    def __init__(self, agent: Any, *, approve: Approve = (), **options: Any) -> None:
        self._adapter = adapter_for(agent)
        self._adapter.check(agent, options)
        self._agent, self._options = observe(agent, approve=approve), options
        self._turns: dict[int, _Turn] = {}  # They are by the `id()` of each living prompt.
        self._tasks: set[asyncio.Task[None]] = set()

    async def __call__(self, run: Run, history: list[Message]) -> None:
        """Take the turn whose prompt is the last of `history`."""
        await _loop.run(self._until_done(run, history))

    async def _until_done(self, run: Run, history: list[Message]) -> None:
        """A Stop reaches the agent through its hooks. A cancel on top can leave one stuck."""
        self._tasks.add(task := asyncio.create_task(self._take_turn(run, history)))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.shield(task)

    async def _take_turn(self, run: Run, history: list[Message]) -> None:
        asked_before = sum(message.role == "user" for message in history[:-1])
        turn = self._turns[id(history[-1])] = _Turn(asked_before)
        weakref.finalize(history[-1], self._turns.pop, id(history[-1]), None)
        calls: list[MessageStart] = []
        run.on_message_start(calls.append)
        messages = self._input(history)
        try:
            with Tap(run.bus, within=run):  # This task may outlive even the chat.
                own = await self._adapter.take_turn(self._agent, messages, self._options)
        except SystemExit as error:  # It is a tool's, and must not end the program.
            raise RuntimeError(repr(error)) from error
        run.raise_if_cancelled()
        if not calls:
            raise AgentError("the agent made no call that the tap can read, so it has no answer")
        if own is None:
            run.give_up(_PAUSED)
        turn.own = own

    def _input(self, history: list[Message]) -> list[Any]:
        """The framework's own messages as far as they go, and then ours, converted."""
        said = [place for place, message in enumerate(history) if message.role == "user"]
        turns = [self._turns.get(id(history[place])) for place in said]
        # A user's message that began none of our turns may be part of the one before it.
        usable = [
            n
            for n, turn in enumerate(turns[:-1])
            if turn and turn.own and turn.asked_before == n and turns[n + 1]
        ]
        if not usable:
            return list(self._adapter.convert(history))
        *older, latest = (turns[n] for n in usable)
        for each in filter(None, older[:-1]):  # One more is kept for a rewind.
            each.own = None
        assert latest and latest.own
        return [*latest.own, *self._adapter.convert(history[said[usable[-1] + 1] :])]
