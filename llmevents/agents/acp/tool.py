"""One of an agent's tool calls, which the protocol reports as a series of partial updates."""

import contextlib
import contextvars
import difflib
from functools import partial
from typing import Any

from llmevents import Message, Run, Text, ToolCall, ToolRun
from llmevents.agents.acp.process import Permission
from llmevents.agents.tools import call_of
from llmevents.helpers import Json

_ONLY_ALWAYS = "The agent offers no way to allow only this call, so it was denied."


class AcpTool:
    """Keeps the call's fields as they stand, and its tool run.

    Attributes:
        is_announced: A reply has published the call.
        is_over: Its tool run has ended, so later updates are ignored.
        was_completed: It ended because the agent said that it had completed.
    """

    def __init__(self, id: str) -> None:
        self.fields: Json = {"toolCallId": id}
        self.is_announced = self.is_over = self.was_completed = False
        self.run: ToolRun | None = None
        self._has_asked = False
        self._shown = ""

    @property
    def call(self) -> ToolCall:
        # A title may quote a command or a path, and names are logged even where content is not.
        fields = self.fields
        arguments = fields.get("rawInput") or {"title": fields.get("title", "")}
        arguments = arguments if isinstance(arguments, dict) else {"input": arguments}
        return call_of(
            fields["toolCallId"], str(fields.get("name") or fields.get("kind") or "tool"), arguments
        )

    def update(self, fields: Json) -> None:
        self.fields |= {name: value for name, value in fields.items() if value is not None}

    def begin(self, run: Run) -> None:
        if not (self.run or self.is_over):
            # Tool runs overlap in one task, so each is entered in a context of its own.
            self.run = contextvars.copy_context().run(run.tool(self.call).__enter__)

    def report(self) -> None:
        """Publish new output, and the outcome if the agent has given one."""
        if (tool := self.run) is None:
            return
        content, status = _content(self.fields), self.fields.get("status")
        if status in ("completed", "failed"):
            self.was_completed = status == "completed"
            result: Any = [Text(p) if isinstance(p, str) else p for p in content]
            result = result or self.fields.get("rawOutput", "")
            self.end(lambda: (tool.result if status == "completed" else tool.fail)(result))
        elif (text := "".join(part for part in content if isinstance(part, str))) != self._shown:
            # Each update holds all of the content, and usually the earlier content comes first.
            tool.progress(text[len(self._shown) :] if text.startswith(self._shown) else f"\n{text}")
            self._shown = text

    def end(self, settle: Any = None) -> None:
        tool, self.run, self.is_over = self.run, None, True
        if tool:
            try:
                if settle:
                    # It cannot be settled if its approval is open, or has settled it.
                    with contextlib.suppress(RuntimeError):
                        settle()
            finally:
                tool.__exit__(None, None, None)

    async def ask(self, run: Run, asked: Permission) -> str | None:
        """Return the option to answer with. It is never `allow_always`, which hides later calls."""
        options = {option["kind"]: option["optionId"] for option in asked.options}
        reason = self.fields.get("title")
        if "allow_once" not in options:
            self.end(self.run and partial(self.run.deny, _ONLY_ALWAYS))
            return options.get("reject_once") or options.get("reject_always")
        if self.run and not self._has_asked and self.run.call == self.call:
            self._has_asked = True
            if not (is_allowed := await self.run.ask(reason)):
                self.end()
        else:  # A tool run asks once, and only about the call that it began with.
            with run.tool(self.call) as tool:
                if is_allowed := await tool.ask(reason):
                    tool.result("The agent was given permission.")
        if run.cancelled:
            return None
        return (
            options.get("allow_once")
            if is_allowed
            else options.get("reject_once") or options.get("reject_always")
        )


def _content(fields: Json) -> list[Any]:
    """The call's text, diffs and images."""
    parts: list[Any] = []
    items = fields.get("content")
    for item in (
        (each for each in items if isinstance(each, dict)) if isinstance(items, list) else ()
    ):
        if item.get("type") == "diff":
            old, new = (str(item.get(name) or "").splitlines() for name in ("oldText", "newText"))
            path = str(item.get("path"))
            parts.append(
                "".join(
                    f"{line}\n" for line in difflib.unified_diff(old, new, path, path, lineterm="")
                )
            )
        elif isinstance(block := item.get("content"), dict):
            if isinstance(text := block.get("text"), str):
                parts.append(text)
            else:  # The protocol's content blocks are MCP's.
                parts += Message.tool_result(ToolCall("", ""), [block]).parts[0].content  # type: ignore[union-attr]
    return parts
