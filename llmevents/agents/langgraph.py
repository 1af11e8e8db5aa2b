"""The adapter for LangGraph.

A compiled graph takes no hook round its tools, but each `ToolNode` shows them in `tools_by_name`.
There they are replaced with observed copies. A node of your own can use such a copy too.
"""

import uuid
from collections.abc import Iterator
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, ToolMessage, convert_to_messages
from langchain_core.runnables import RunnableSequence, RunnableWithFallbacks
from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.tools import BaseTool
from langgraph.errors import GraphInterrupt, ParentCommand
from langgraph.prebuilt import ToolNode, ToolRuntime
from langgraph.pregel import Pregel
from langgraph.types import Command

from llmevents import ConfigError, Message, Stopped, ToolCall, to_wire
from llmevents.agents import tools
from llmevents.agents.tools import DeniedError, Job, Report, ToolRunner

KINDS = Pregel, BaseTool


def observe(agent: Any, runner: ToolRunner) -> Any:
    if isinstance(agent, BaseTool):
        return _observed(agent, runner)
    if not (nodes := list(_tool_nodes(agent))) and runner.rules:
        raise ConfigError(
            "this graph has no ToolNode, so approve= would have no effect. If its own nodes call "
            "tools, pass each of those to observe before you build the graph"
        )
    for _, node in nodes:
        for name, tool in node.tools_by_name.items():
            node.tools_by_name[name] = _observed(tool, runner)
    names = {name for _, node in nodes for name in node.tools_by_name}
    return agent.with_config(callbacks=[_Callbacks(names, {step for step, _ in nodes})])


def check(agent: Any, options: dict[str, Any]) -> None:
    if getattr(agent, "checkpointer", None):
        raise ConfigError(tools.HAS_A_HISTORY.format("checkpointer"))


def convert(history: list[Message]) -> Any:
    return convert_to_messages(to_wire(history, "openai-chat")["messages"])


async def take_turn(agent: Any, messages: list[Any], options: dict[str, Any]) -> Any:
    state: dict[str, Any] = {}
    options = options | {"stream_mode": ["messages", "values"]}
    async for mode, value in agent.astream({"messages": messages}, **options):
        state = value if mode == "values" else state
    if "__interrupt__" in state:
        return None
    # A later reply with the same id would replace one of these, and some servers repeat theirs.
    return [each.model_copy(update={"id": None}) for each in convert_to_messages(state["messages"])]


def _tool_nodes(graph: Any) -> Iterator[tuple[str, ToolNode]]:
    """Yield each `ToolNode` with the name of its step, even inside a fallback or a sequence."""
    for each in (graph, *(inner for _, inner in graph.get_subgraphs(recurse=True))):
        for step, node in getattr(each, "nodes", {}).items():
            stack = [node.bound]
            while stack:
                if isinstance(part := stack.pop(), ToolNode):
                    yield step, part
                elif isinstance(part, RunnableWithFallbacks):
                    stack += part.runnables
                elif isinstance(part, RunnableBindingBase):
                    stack.append(part.bound)
                elif isinstance(part, RunnableSequence):
                    stack += part.steps


class _ObservedTool:
    """It marks the copies, whose `original` method gives their tool and their runner."""


def _observed(given: Any, runner: ToolRunner) -> BaseTool:
    tool, earlier = given.original() if isinstance(given, _ObservedTool) else (given, runner)  # type: ignore[attr-defined]
    runner |= earlier

    class Observed(_ObservedTool, type(tool)):  # type: ignore[misc]
        def original(self) -> Any:
            return tool, runner

        def invoke(self, input: Any, config: Any = None, **options: Any) -> Any:
            job = _job(tool, input, lambda: tool.invoke(input, config, **options))
            try:
                return runner.run(job)
            except (DeniedError, Stopped) as refusal:
                return _refused(job.call, input, refusal)

        async def ainvoke(self, input: Any, config: Any = None, **options: Any) -> Any:
            job = _job(tool, input, lambda: tool.ainvoke(input, config, **options))
            try:
                return await runner.arun(job)
            except (DeniedError, Stopped) as refusal:
                return _refused(job.call, input, refusal)

    copy: BaseTool = tool.model_copy()
    object.__setattr__(copy, "__class__", Observed)
    return copy


def _is_call(input: object) -> bool:
    return isinstance(input, dict) and input.get("type") == "tool_call"


def _job(tool: Any, input: Any, execute: Any) -> Job:
    id, arguments = (input.get("id"), input["args"]) if _is_call(input) else (None, input)
    if isinstance(arguments, dict):  # The graph adds its state and the like to what the model gave.
        injected = getattr(tool.args_schema, "model_fields", {}).keys() - tool.args.keys()
        arguments = {
            k: v
            for k, v in arguments.items()
            if k not in injected and not isinstance(v, ToolRuntime)
        }
    call = tools.call_of(id or f"call_{uuid.uuid4().hex}", tool.name, arguments)
    is_async = getattr(tool, "coroutine", None) is not None
    return Job(
        call,
        execute,
        _read,
        pauses=(GraphInterrupt,),
        returns=(ParentCommand,),
        is_on_thread=not is_async,
    )


def _read(result: Any) -> Report:
    if isinstance(result, Command) and isinstance(result.update, dict):
        messages = result.update.get("messages")
        found = (
            [m for m in messages if isinstance(m, ToolMessage)]
            if isinstance(messages, list)
            else []
        )
        result = found[-1] if found else result
    if isinstance(result, ToolMessage):
        return "error" if result.status == "error" else "ok", result.text or result.content
    return "ok", result


def _refused(call: ToolCall, input: Any, refusal: BaseException) -> Any:
    """A saved history needs a result even after a Stop, which the graph's next step raises."""
    is_stop = isinstance(refusal, Stopped)
    if _is_call(input):
        text = tools.STOPPED if is_stop else str(refusal)
        return ToolMessage(text, name=call.name, tool_call_id=call.id, status="error")
    if is_stop:
        raise refusal
    return str(refusal)


class _Callbacks(BaseCallbackHandler):
    """Stops the graph between its steps, and reports the calls that its middleware refused."""

    run_inline = raise_error = True

    def __init__(self, names: set[str], tool_steps: set[str]) -> None:
        self._names, self._tool_steps = names, tool_steps

    def on_chain_start(self, *args: Any, metadata: Any = None, **details: Any) -> None:
        # A step of tools goes on, since it gives each call the result that the history needs.
        if (metadata or {}).get("langgraph_node") not in self._tool_steps:
            tools.raise_if_stopped()

    def on_chain_end(self, *args: Any, parent_run_id: Any = None, **details: Any) -> None:
        if parent_run_id is None:
            tools.raise_if_stopped()

    def on_chat_model_start(self, serialized: Any, messages: Any, **details: Any) -> None:
        tools.raise_if_stopped()
        refused: dict[str, str] = {}
        for message in reversed(messages[0]):
            if not isinstance(message, ToolMessage):
                for call in message.tool_calls if isinstance(message, AIMessage) else ():
                    if (id := call["id"]) and id in refused and call["name"] in self._names:
                        tools.report_unrun(
                            tools.call_of(id, call["name"], call["args"]), "denied", refused[id]
                        )
                return
            if message.status == "error":
                refused[message.tool_call_id] = message.text
