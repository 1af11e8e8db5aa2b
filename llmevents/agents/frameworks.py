"""`observe` and `FrameworkAgent`, which find an agent's adapter. Each imports its framework."""

import importlib
from types import ModuleType
from typing import Any, TypeVar, cast

from llmevents import ConfigError, Message, Run
from llmevents.agents.tools import Approve, ToolRunner
from llmevents.system.loop_thread import LoopThread

_A = TypeVar("_A")
# This has the adapter for the agents of each top-level package.
_ADAPTERS = {
    "pydantic_ai": "pydantic_ai",
    "agents": "openai_agents",
    "langgraph": "langgraph",
    "langchain_core": "langgraph",
    "strands": "strands",
}
_KNOWN = (
    "a pydantic-ai Agent, an OpenAI Agents SDK Agent, a compiled LangGraph graph or one of its "
    "tools, or a Strands Agent"
)
# Frameworks share an HTTP client between their agents, and its connections belong to one loop.
_loop = LoopThread("llmevents-agents")


def observe(agent: _A, *, approve: Approve = ()) -> _A:
    """Return the agent to use, whose tools are tool runs of whichever `Run` it is called in.

    Outside a run the agent behaves as before, and nobody is asked for approval. Observing an agent
    again adds to its rules for approval, and never removes one.

    Args:
        agent: An agent of pydantic-ai, the OpenAI Agents SDK, LangGraph or Strands.
        approve: The names of the tools that need approval, or a function of the `ToolCall` that
            says whether it does.

    Raises:
        ConfigError: The agent is of no known kind.
    """
    runner = ToolRunner(approve)
    return cast(_A, _adapter_for(agent).observe(agent, runner))


class FrameworkAgent:
    """A framework's agent, as the first argument of a `Chat`. It is observed, and it streams.

    Each turn is given the chat's whole history, so the agent must keep none of its own, as it
    would with a checkpointer or a session. All such turns run on one event loop, which they must
    not block.

    Args:
        agent: As for `observe`. A LangGraph graph must take `messages`.
        approve: As for `observe`.
        options: For the framework's own method that runs the agent, such as `deps=` or `context=`.
    """

    def __init__(self, agent: Any, *, approve: Approve = (), **options: Any) -> None:
        self._take_turn = _adapter_for(agent).take_turn
        self._agent, self._options = observe(agent, approve=approve), options

    async def __call__(self, run: Run, history: list[Message]) -> None:
        """Take the turn whose prompt is the last of `history`."""
        await _loop.run(self._take_turn(self._agent, history, self._options))


def _adapter_for(agent: object) -> ModuleType:
    for package in dict.fromkeys(cls.__module__.partition(".")[0] for cls in type(agent).__mro__):
        if name := _ADAPTERS.get(package):
            adapter = importlib.import_module(f"llmevents.agents.{name}")
            if isinstance(agent, adapter.KINDS):
                return adapter
    raise ConfigError(f"observe takes {_KNOWN}, not {type(agent).__name__}")
