"""The adapter for Strands. It adds a middleware and two hooks to the agent itself."""

import asyncio
import base64
import contextlib
import copy
import inspect
import threading
import weakref
from collections.abc import AsyncGenerator
from typing import Any

from strands import Agent
from strands.hooks import AfterToolCallEvent, BeforeModelCallEvent
from strands.middleware import ExecuteToolContext, ExecuteToolStage, ToolResultEvent

from llmevents import ConfigError, Message, Stopped, ToolCall, current_run, to_wire
from llmevents.agents import tools
from llmevents.agents.tools import DeniedError, Job, Report, ToolRunner

KINDS = Agent
_runners: weakref.WeakKeyDictionary[Any, ToolRunner] = weakref.WeakKeyDictionary()
_turn_locks: weakref.WeakKeyDictionary[Any, asyncio.Lock] = weakref.WeakKeyDictionary()


def observe(agent: Agent, runner: ToolRunner) -> Agent:
    if agent not in _runners:
        agent.add_middleware(ExecuteToolStage, _run_tool)
        agent.hooks.add_callback(BeforeModelCallEvent, lambda event: tools.raise_if_stopped())
        agent.hooks.add_callback(AfterToolCallEvent, _note_refusal)
    _runners[agent] = runner | _runners.get(agent, runner)
    return agent


def check(agent: Agent, options: dict[str, Any]) -> None:
    if getattr(agent, "_session_manager", None):  # No public name shows a new, empty session.
        raise ConfigError(tools.HAS_A_HISTORY.format("session_manager"))
    if agent.messages:
        raise ConfigError(tools.HAS_A_HISTORY.format("messages of its own"))


def convert(history: list[Message]) -> Any:
    return _with_bytes(to_wire(history, "bedrock")["messages"])


async def take_turn(agent: Agent, messages: list[Any], options: dict[str, Any]) -> Any:
    """An agent holds the state of the turn that it is taking, so it takes one at a time."""
    stopped = threading.Event()  # No hook runs while the agent waits to retry a call.
    if run := current_run():
        run.on_cancel(stopped.set)
    options = {"cancel_signal": stopped} | options
    async with _turn_locks.setdefault(agent, asyncio.Lock()):
        tools.raise_if_stopped()
        before = agent.take_snapshot(
            include=["interrupt_state", "conversation_manager_state", "model_state"]
        )
        try:
            result = await agent.invoke_async(copy.deepcopy(messages), **options)
            return None if result.stop_reason == "interrupt" else list(agent.messages)
        finally:  # The next turn may be another chat's.
            agent.messages.clear()
            agent.load_snapshot(before)


def _with_bytes(items: list[Any]) -> list[Any]:
    """Strands takes Bedrock's messages, but with each file as bytes and not as base64."""
    for item in items:
        _with_bytes(item.get("toolResult", item).get("content", []))
        for kind in item.keys() & {"image", "document", "audio", "video"}:
            if "bytes" in (source := item[kind]["source"]):
                source["bytes"] = base64.b64decode(source["bytes"])
    return items


async def _run_tool(context: ExecuteToolContext, next_fn: Any) -> AsyncGenerator[Any, None]:
    """The tool run has a task of its own, since a generator's block would also be its reader's."""
    passing: asyncio.Queue[Any] = asyncio.Queue()

    async def execute() -> ToolResultEvent | None:
        result = None
        async for event in next_fn(context):
            if isinstance(event, ToolResultEvent):
                result = event
            else:
                passing.put_nowait(event)
        return result

    function = getattr(context.tool, "__wrapped__", execute)
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    job = Job(_call_of(context.tool_use), execute, _read, is_on_thread=not is_async)
    task = asyncio.ensure_future(_runners[context.agent].arun(job))
    task.add_done_callback(lambda _: passing.put_nowait(None))
    try:
        while (event := await passing.get()) is not None:
            yield event
        result = task.result()
    except (DeniedError, Stopped) as refusal:
        # The agent's history needs a result even after a Stop, which its next model call raises.
        text = tools.STOPPED if isinstance(refusal, Stopped) else str(refusal)
        result = ToolResultEvent(
            {"toolUseId": job.call.id, "status": "error", "content": [{"text": text}]}
        )
    finally:
        task.cancel()
    if result is not None:
        yield result


def _read(event: ToolResultEvent | None) -> Report:
    if event is None:  # The tool has interrupted the agent.
        return "paused", None
    blocks = [
        each.get("text", each.get("json", f"[{', '.join(each)}]"))
        for each in event.tool_result["content"]
    ]
    content = blocks[0] if len(blocks) == 1 else "\n".join(map(str, blocks))
    return "ok" if event.tool_result["status"] == "success" else "error", content


def _note_refusal(event: AfterToolCallEvent) -> None:
    if event.cancel_message:
        with contextlib.suppress(Stopped):
            tools.report_unrun(_call_of(event.tool_use), "denied", event.cancel_message)


def _call_of(use: Any) -> ToolCall:
    return tools.call_of(use["toolUseId"], use["name"], use.get("input"))
