"""The adapter for the OpenAI Agents SDK. It changes the agent in place, so hand-offs still name it.

The SDK's hooks can neither hold a tool back nor see it fail. So the agent is given a subclass whose
`get_all_tools` wraps each tool, which also covers those that come from MCP servers.
"""

import copy
import dataclasses
import inspect
import itertools
import json
import weakref
from collections.abc import Callable
from typing import Any

import attrs
from agents import (
    Agent,
    AgentHooks,
    ApplyPatchTool,
    ComputerTool,
    CustomTool,
    FunctionTool,
    Handoff,
    LocalShellTool,
    Runner,
    ShellTool,
)
from agents.lifecycle import AgentHooksBase
from agents.tool import (
    get_function_tool_origin,
    invoke_function_tool,
    maybe_invoke_function_tool_failure_error_function,
    set_function_tool_failure_error_function,
)

from llmevents import ConfigError, Message, ToolCall, ToolRun, current_run, current_tool, to_wire
from llmevents.agents import tools
from llmevents.agents.tools import DeniedError, Job, Report, ToolRunner

KINDS = Agent
# The SDK has turned a failure of each of these into an ordinary result.
_failed: weakref.WeakKeyDictionary[ToolRun, str | None] = weakref.WeakKeyDictionary()


def observe(agent: Any, runner: ToolRunner) -> Any:
    """The runner is kept on the agent's class, so that its clones have it too."""
    base, earlier = getattr(agent, "llmevents_observed", (type(agent), None))
    if earlier and set(runner.rules) <= set(earlier.rules):
        return agent
    runner |= earlier or runner

    async def get_all_tools(self: Any, run_context: Any) -> Any:
        if current_run() is None:
            return await base.get_all_tools(self, run_context)
        tools.raise_if_stopped()
        _watch(self)
        return [_wrapped(tool, runner) for tool in await base.get_all_tools(self, run_context)]

    members = {"llmevents_observed": (base, runner), "get_all_tools": get_all_tools}
    agent.__class__ = type(base.__name__, (base,), members)
    _watch(agent)
    # A paused run may resume after its hand-off, so that hook alone would come too late. A
    # `Handoff` names its agent only privately, and without that name the hook still observes it.
    for each in agent.handoffs:
        target = each if isinstance(each, Agent) else _target_of(each)
        if target:
            observe(target, runner)
    return agent


def check(agent: Any, options: dict[str, Any]) -> None:
    for name in options.keys() & {"session", "conversation_id", "previous_response_id"}:
        raise ConfigError(tools.HAS_A_HISTORY.format(f"{name}="))


def convert(history: list[Message]) -> Any:
    return to_wire(history, "openai")["input"]


async def take_turn(agent: Any, messages: list[Any], options: dict[str, Any]) -> Any:
    result = Runner.run_streamed(agent, messages, **options)
    async for _ in result.stream_events():
        pass
    return None if result.interruptions else result.to_input_list()


def _target_of(handoff: Any) -> Any:
    reference = getattr(handoff, "_agent_ref", None)
    return reference and reference()


def _watch(agent: Any) -> None:
    """This is done again in each run, since the application may have changed the agent."""
    if not isinstance(agent.hooks, _Hooks):
        agent.hooks = _Hooks(agent.hooks or AgentHooks())
    for server in agent.mcp_servers:
        if not isinstance(extractor := server.custom_data_extractor, _McpErrors):
            server.custom_data_extractor = _McpErrors(extractor)


def _wrapped(tool: Any, runner: ToolRunner) -> Any:
    if isinstance(tool, FunctionTool):
        return _wrapped_function(tool, runner)
    if isinstance(tool, CustomTool):

        def custom_call(context: Any, text: str) -> ToolCall:
            return ToolCall(context.tool_call_id, tool.name, kind="custom", raw_arguments=text)

        return dataclasses.replace(
            tool, on_invoke_tool=_as_job(tool.on_invoke_tool, runner, custom_call)
        )
    if isinstance(tool, ShellTool | LocalShellTool) and tool.executor:

        def shell_call(request: Any) -> ToolCall:
            return tools.call_of(request.data.call_id, tool.name, vars(request.data.action))

        return dataclasses.replace(tool, executor=_as_job(tool.executor, runner, shell_call))
    if isinstance(tool, ApplyPatchTool | ComputerTool) and runner.needs_approval(
        ToolCall("", tool.name)
    ):
        raise ConfigError(
            f"approve= cannot hold back {tool.name}: use the SDK's own approval for it"
        )
    return tool


def _as_job(
    function: Any,
    runner: ToolRunner,
    call_for: Callable[..., ToolCall],
    *,
    read: Callable[[Any], Report] | None = None,
    is_on_thread: bool = False,
) -> Any:
    """Wrap the function that the SDK calls for a tool. `call_for` takes the same arguments."""

    async def run(*args: Any) -> Any:
        async def execute() -> Any:
            result = function(*args)
            return await result if inspect.isawaitable(result) else result

        try:
            return await runner.arun(
                Job(call_for(*args), execute, read or _read, is_on_thread=is_on_thread)
            )
        except DeniedError as denial:
            return str(denial)

    return run


def _wrapped_function(tool: FunctionTool, runner: ToolRunner) -> FunctionTool:
    async def on_failure(context: Any, error: Exception) -> Any:
        _note_failure(f"{type(error).__name__}: {error}")
        return await maybe_invoke_function_tool_failure_error_function(
            function_tool=tool, context=context, error=error
        )

    def call_for(context: Any, arguments: str) -> ToolCall:
        return tools.call_of(context.tool_call_id, tool.name, arguments)

    inner = set_function_tool_failure_error_function(copy.copy(tool), on_failure)
    function = getattr(tool, "__wrapped__", on_failure)
    wrapped = copy.copy(tool)
    is_on_thread = not inspect.iscoroutinefunction(function)
    invoke = inner.on_invoke_tool
    if tool.timeout_seconds is not None:  # The wait for approval must not use up that time.
        wrapped.timeout_seconds, invoke = None, _with_timeout(inner)
    origin = get_function_tool_origin(tool)
    read = _read_agent if origin and origin.type == "agent_as_tool" else _read
    wrapped.on_invoke_tool = _as_job(invoke, runner, call_for, read=read, is_on_thread=is_on_thread)
    if callable(policy := tool.needs_approval):

        def needs_approval(context: Any, arguments: Any, call_id: str) -> Any:
            # The SDK does not trust a policy with arguments that validation will change. It cannot
            # check that through our wrapper, so this does.
            prepare = getattr(tool.on_invoke_tool, "prepare_arguments", None)
            prepared = prepare and prepare(json.dumps(arguments), tool.name)
            return (
                True if prepared and not prepared.unchanged else policy(context, arguments, call_id)
            )

        wrapped.needs_approval = needs_approval
    return wrapped


def _with_timeout(tool: FunctionTool) -> Any:
    own = tool.timeout_error_function

    def on_timeout(context: Any, error: Any) -> Any:
        _note_failure(str(error))
        return own(context, error) if own else str(error)

    tool.timeout_error_function = on_timeout
    return lambda context, text: invoke_function_tool(
        function_tool=tool, context=context, arguments=text
    )


def _read_agent(result: Any) -> Report:
    """An agent that waits for the SDK's own approval has no output."""
    return ("paused", None) if result is None else _read(result)


def _note_failure(detail: str | None) -> None:
    if tool := current_tool():
        _failed[tool] = detail


def _read(result: Any) -> Report:
    if (tool := current_tool()) and tool in _failed:
        return "error", _failed.pop(tool) or result
    return "ok", result


@attrs.frozen
class _McpErrors:
    """An MCP server's `custom_data_extractor`, the only hook that sees a result's error flag."""

    own: Any

    def __call__(self, context: Any) -> Any:
        if context.is_error:
            _note_failure(None)
        return self.own and self.own(context)


class _Hooks(AgentHooksBase[Any, Any]):
    """Passes everything on to the agent's own hooks."""

    def __init__(self, own: Any) -> None:
        self._own = own
        self._replies: weakref.WeakKeyDictionary[Any, list[ToolCall]] = weakref.WeakKeyDictionary()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_own"), name)

    async def on_llm_start(self, context: Any, agent: Any, system: Any, items: Any) -> None:
        """Report the calls that the application has rejected through the SDK."""
        tools.raise_if_stopped()
        latest = itertools.takewhile(
            lambda item: item.get("type") == "function_call_output", reversed(items)
        )
        outputs = {item["call_id"]: item["output"] for item in latest}
        calls = (i for i in items if i.get("type") == "function_call" and i["call_id"] in outputs)
        for call in (tools.call_of(i["call_id"], i["name"], i["arguments"]) for i in calls):
            if context.is_tool_approved(call.name, call.id) is False:
                tools.report_unrun(call, "denied", outputs[call.id])
        await self._own.on_llm_start(context, agent, system, items)

    async def on_llm_end(self, context: Any, agent: Any, response: Any) -> None:
        calls = (item for item in response.output if item.type == "function_call")
        self._replies[context] = [tools.call_of(c.call_id, c.name, c.arguments) for c in calls]
        await self._own.on_llm_end(context, agent, response)

    async def on_tool_start(self, context: Any, agent: Any, tool: Any) -> None:
        tools.raise_if_stopped()
        await self._own.on_tool_start(context, agent, tool)

    async def on_tool_end(self, context: Any, agent: Any, tool: Any, result: Any) -> None:
        await self._own.on_tool_end(context, agent, tool, result)

    async def on_start(self, context: Any, agent: Any) -> None:
        await self._own.on_start(context, agent)

    async def on_end(self, context: Any, agent: Any, output: Any) -> None:
        await self._own.on_end(context, agent, output)

    async def on_handoff(self, context: Any, agent: Any, source: Any) -> None:
        observe(agent, source.llmevents_observed[1])
        names = [
            h.tool_name if isinstance(h, Handoff) else Handoff.default_tool_name(h)
            for h in source.handoffs
        ]
        if call := next((c for c in self._replies.pop(context, ()) if c.name in names), None):
            tools.report_unrun(call, "ok", f"Handed off to {agent.name}.")
        await self._own.on_handoff(context, agent=agent, source=source)
