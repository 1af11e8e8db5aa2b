"""Turns the updates of one prompt into replies, tool runs, approvals and plans.

Text has no start or end in the protocol. A reply here runs up to the next tool call, and the last
one gets the prompt's stop reason. A tool is only ever `ok` if the agent has said `completed`.
"""

import asyncio
import contextlib
import math
from decimal import Decimal
from functools import partial
from typing import Any

from llmevents import Message, Request, Run, RunCancelled, StreamError
from llmevents.agents.acp.process import Permission
from llmevents.agents.acp.reply import ReplyWriter
from llmevents.agents.acp.tool import AcpTool
from llmevents.helpers import Json

_FINISH_REASONS = {"end_turn": "stop", "max_tokens": "length", "refusal": "refusal"}


class AcpTurn:
    """Reads its `inbox` until that gives `None`, which means that the prompt has been answered.

    Attributes:
        session_cost: The dollars that the agent has reported for its session so far.
        stop_reason: The prompt's, if it had one.
    """

    def __init__(self, run: Run, model: str, session: str, session_cost: Decimal) -> None:
        self.inbox: asyncio.Queue[Json | Permission | None] = asyncio.Queue()
        self.session_cost = self._cost_before = session_cost
        self.stop_reason: str | None = None
        self._run, self._model, self._session = run, model, session
        self._reply: ReplyWriter | None = None
        self._tools: dict[str, AcpTool] = {}
        self._asking: set[asyncio.Task[None]] = set()
        self._usage: Json = {}

    async def begin(self, history: list[Message]) -> bool:
        """Publish the prompt, and return whether it may be sent."""
        self._reply = ReplyWriter(
            self._run, self._model, Request(model=self._model, messages=tuple(history))
        )
        return await self._reply.has_begun()

    async def follow(self, idle_timeout: float) -> None:
        while True:
            is_at_work = self._asking or any(tool.run for tool in self._tools.values())
            async with asyncio.timeout(None if is_at_work else idle_timeout):
                item = await self.inbox.get()
            if item is None:
                return
            if isinstance(item, Permission):
                await self._ask(item)
            elif isinstance(result := item.get("result"), dict):
                self._add_tokens(result.get("usage"), replaces=True)
            else:
                match item.get("params"):
                    case {"sessionId": self._session, "update": dict(update)}:
                        await self._update(update)

    async def end(self, failure: Exception | None) -> None:
        for task in self._asking:
            task.cancel()
        await asyncio.gather(*self._asking, return_exceptions=True)
        if self.stop_reason == "cancelled":
            self._run.cancel()
        if not (failure or self._run.cancelled):
            await self._announce_all()
        for tool in self._tools.values():
            if running := tool.run:
                was_stopped = self.stop_reason == "cancelled"
                text = (
                    "The tool was stopped."
                    if was_stopped
                    else "The agent did not say how this ended."
                )
                tool.end(partial(running.give_up, text, may_go_on=not was_stopped))
        if self._run.cancelled:
            if self._reply:
                await self._reply.cancel()
        elif failure:
            if self._reply:
                await self._reply.fail(str(failure))
        else:
            reason = self.stop_reason or ""
            await self._writer().end(_FINISH_REASONS.get(reason, reason), self._usage)

    def _writer(self) -> ReplyWriter:
        self._reply = self._reply or ReplyWriter(self._run, self._model, None)
        return self._reply

    async def _update(self, update: Json) -> None:
        match update:
            case {
                "sessionUpdate": "agent_message_chunk" | "agent_thought_chunk" as kind,
                "content": dict(block),
            } if not self._run.cancelled:
                if isinstance(meta := update.get("_meta"), dict):  # Qwen Code has its counts here.
                    self._add_tokens(meta.get("usage"), replaces=False)
                await self._announce_all()
                field = "content" if kind == "agent_message_chunk" else "reasoning_content"
                text = block.get("text")
                self._writer().write(
                    **{
                        field: text
                        if isinstance(text, str)
                        else f"[{block.get('uri') or block.get('type')}]"
                    }
                )
            case {"sessionUpdate": "tool_call" | "tool_call_update", "toolCallId": str()}:
                await self._update_tool(update)
            case {"sessionUpdate": "plan", "entries": list(entries)}:
                self._run.emit("plan", entries)
            case {
                "sessionUpdate": "usage_update",
                "cost": {"currency": "USD", "amount": int() | float() as amount},
            } if math.isfinite(amount):
                self.session_cost = Decimal(str(amount))
                self._usage["cost"] = float(max(Decimal(0), self.session_cost - self._cost_before))
            case {"sessionUpdate": "token_usage"}:
                self._add_tokens(update.get("usage"), replaces=False)

    def _add_tokens(self, usage: Any, *, replaces: bool) -> None:
        for ours, theirs in (
            ("prompt_tokens", "inputTokens"),
            ("completion_tokens", "outputTokens"),
            ("total_tokens", "totalTokens"),
        ):
            if isinstance(usage, dict) and type(count := usage.get(theirs)) is int:
                self._usage[ours] = count + (0 if replaces else self._usage.get(ours, 0))

    async def _update_tool(self, fields: Json, *, is_asking: bool = False) -> AcpTool:
        id = fields["toolCallId"]
        tool = self._tools.get(id)
        if tool is None or (tool.is_over and fields.get("sessionUpdate") == "tool_call"):
            tool = self._tools[id] = AcpTool(id)
        tool.update(fields)
        # Neither of these has a place in a tool run, but the record must have them.
        if tool.is_over and not tool.was_completed and fields.get("status") == "completed":
            self._run.emit("tool_call_completed_anyway", tool.fields)
        elif tool.run and fields.get("rawInput") and tool.run.call != tool.call:
            self._run.emit("tool_call_changed", tool.fields)
        has_begun = is_asking or tool.fields.get("status", "pending") != "pending"
        # A call often comes without its arguments, so it is held back until they follow.
        if has_begun or tool.fields.get("rawInput"):
            await self._announce(tool)
        try:
            if has_begun:
                tool.begin(self._run)
        except RunCancelled:  # No tool run can begin after a Stop, but the record must have it.
            if not is_asking:
                self._run.emit("tool_call_after_stop", tool.fields)
        tool.report()
        return tool

    async def _announce_all(self) -> None:
        for tool in list(self._tools.values()):
            await self._announce(tool)

    async def _announce(self, tool: AcpTool) -> None:
        if not (tool.is_announced or self._run.cancelled):
            writer, self._reply, tool.is_announced = self._writer(), None, True
            reply = await writer.end_with(tool.call)
            if reply.error:
                raise StreamError(reply.error, reply)

    async def _ask(self, asked: Permission) -> None:
        async def decide() -> None:
            chosen = None
            try:
                with contextlib.suppress(Exception):  # The run has been stopped, and knows why.
                    chosen = await tool.ask(self._run, asked)
            finally:
                if not asked.answer.done():
                    asked.answer.set_result(chosen)

        tool = await self._update_tool(asked.tool_call, is_asking=True)
        self._asking.add(task := asyncio.ensure_future(decide()))
        task.add_done_callback(self._asking.discard)
