"""A chat's tools: which are offered to the model under which names, and how a call is answered."""

import asyncio
import contextlib
import inspect
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any

import attrs

from llmevents import ConfigError, FunctionTool, Message, Run, Tool, ToolCall
from llmevents.agents import Approve, Job, McpServer, ToolRunner
from llmevents.helpers import ConfigTypeError, unknown_name
from llmevents.system.worker import Worker

_MAX_NAME = 64


class Toolbox:
    """What was given as `tools=` and `approve=`."""

    def __init__(self, tools: Iterable[Any], approve: Approve) -> None:
        if isinstance(tools, str | Mapping) or not isinstance(tools, Iterable):
            raise ConfigTypeError("tools is a list: write tools=[...]")
        self.servers: list[McpServer] = []
        self._functions: dict[str, FunctionTool] = {}
        self._hosted: list[Mapping[str, Any]] = []
        self._rule = ToolRunner(approve)
        for given in tools:
            self._add(given)
        if not self.servers:
            self._check_rule(self._functions)

    @property
    def is_empty(self) -> bool:
        return not (self.servers or self._functions or self._hosted or self._rule.rules)

    def _add(self, given: Any) -> None:
        if isinstance(given, McpServer):
            self.servers += [given] * (given not in self.servers)
        elif isinstance(given, Mapping) and given.get("type") != "function":
            self._hosted.append(given)
        elif isinstance(given, Tool | Mapping) and not isinstance(given, FunctionTool):
            raise ConfigError(
                "a chat runs its tools, so pass the function itself, or Tool.from_function"
            )
        else:
            tool = given if isinstance(given, FunctionTool) else Tool.from_function(given)
            if self._functions.setdefault(tool.name, tool) is not tool:
                raise ConfigError(
                    f"two tools are named {tool.name}: pass name= to Tool.from_function"
                )

    def _check_rule(self, known: Collection[str]) -> None:
        """With a misspelt name, the tool would run unasked."""
        for rule in self._rule.rules:
            for name in () if callable(rule) else sorted(set(rule) - set(known)):
                if not known:
                    raise ConfigError(
                        f"approve= names {name!r:.80}, but the chat has no tools. "
                        "For a framework's tools, use FrameworkAgent(agent, approve=...)"
                    )
                raise unknown_name("tool in approve=", name, known)

    async def open(self) -> "Offer":
        """List the servers' tools. One whose name is taken gets its server's name before it."""
        listed = await asyncio.gather(*(server.list_tools() for server in self.servers))
        uses = Counter([*self._functions, *(_plain(t.name) for tools in listed for t in tools)])
        remote: dict[str, tuple[McpServer, Tool]] = {}
        for server, tools in zip(self.servers, listed, strict=True):
            for tool in tools:
                is_shared = uses[_plain(tool.name)] > 1
                name = wanted = _plain(
                    f"{server.name[:20]}_{tool.name}" if is_shared else tool.name
                )
                number = 1
                while name in remote or name in self._functions:
                    number += 1
                    name = f"{wanted[: _MAX_NAME - 4]}_{number}"
                remote[name] = server, tool
        self._check_rule([*self._functions, *remote, *(tool.name for _, tool in remote.values())])
        return Offer(self._functions, remote, self._hosted, self._rule)


@attrs.frozen
class Offer:
    """The tools of one turn."""

    _functions: dict[str, FunctionTool]
    _remote: dict[str, tuple[McpServer, Tool]]
    _hosted: list[Mapping[str, Any]]
    _rule: ToolRunner

    @property
    def tools(self) -> list[Any]:
        renamed = [attrs.evolve(tool, name=name) for name, (_, tool) in self._remote.items()]
        return [*self._functions.values(), *renamed, *self._hosted]

    async def answer(self, run: Run, call: ToolCall) -> Message:
        try:
            job = self._job(call)
        except ValueError as error:  # Nobody is asked to approve a call that cannot run.
            with run.tool(call) as tool:
                tool.fail(str(error))
            return tool.message
        return await ToolRunner(self._needs_approval).answer(run, job)

    def _needs_approval(self, call: ToolCall) -> bool:
        """A rule holds for a tool that has been renamed too."""
        own = self._remote[call.name][1].name if call.name in self._remote else call.name
        names = dict.fromkeys([call.name, own])
        return any(self._rule.needs_approval(attrs.evolve(call, name=name)) for name in names)

    def _job(self, call: ToolCall) -> Job:
        if call.name in self._remote:
            server, listed = self._remote[call.name]
            return Job(call, partial(server.call_tool, listed.name, call.arguments))
        if (tool := self._functions.get(call.name)) is None:
            names = ", ".join([*self._functions, *self._remote]) or "none"
            raise ValueError(f"There is no tool named {call.name!r:.80}. The tools are: {names}.")
        try:
            bound = partial(tool.function, **tool.check(call.arguments))
        except Exception as error:  # The application's own validators may raise anything.
            raise ValueError(f"The arguments do not fit {call.name}: {error}") from None
        is_plain = not inspect.iscoroutinefunction(bound)
        return Job(call, partial(_execute, bound, is_plain), is_on_thread=is_plain)


async def _execute(function: Callable[[], Any], is_plain: bool) -> Any:
    try:
        with contextlib.closing(Worker("llmevents-tool")) as worker:
            result = await worker.run(function) if is_plain else function()
        return await result if inspect.isawaitable(result) else result
    except (SystemExit, asyncio.CancelledError) as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        # It is the tool's own, and must not end the chat.
        raise RuntimeError(repr(error)) from error


def _plain(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:_MAX_NAME]
