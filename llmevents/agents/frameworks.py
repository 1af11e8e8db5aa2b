"""`observe`, which finds the adapter for an agent. Each adapter imports its framework."""

import importlib
from types import ModuleType
from typing import TypeVar, cast

from llmevents import ConfigError
from llmevents.agents.tools import Approve, ToolRunner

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
    return cast(_A, adapter_for(agent).observe(agent, runner))


def adapter_for(agent: object) -> ModuleType:
    for package in dict.fromkeys(cls.__module__.partition(".")[0] for cls in type(agent).__mro__):
        if name := _ADAPTERS.get(package):
            adapter = importlib.import_module(f"llmevents.agents.{name}")
            if isinstance(agent, adapter.KINDS):
                return adapter
    raise ConfigError(f"observe takes {_KNOWN}, not {type(agent).__name__}")
