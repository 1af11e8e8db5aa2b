"""Reads the tools that a provider runs itself, from the parts of a reply that record them."""

from typing import Any

import attrs

from llmevents.transcript.steps import ToolState
from llmevents.values.jsonvalue import Json, dumps, loads
from llmevents.values.message import ProviderPart, ToolCall

_CALLS = ("server_tool_use", "mcp_tool_use", "toolUse", "toolCall", "executableCode")
_RESULTS = ("toolResult", "toolResponse", "codeExecutionResult")
_FAILED = ("failed", "error", "OUTCOME_FAILED", "OUTCOME_DEADLINE_EXCEEDED")
_UNDER_WAY = ("in_progress", "incomplete", "searching", "interpreting", "calling", "generating")
# These items of the Responses API are the application's to run, although their kinds look alike.
_NOT_HOSTED = ("computer_call", "local_shell_call", "shell_call", "apply_patch_call")


@attrs.frozen
class Hosted:
    """A part's news of a tool. It has no `call` if it is only the result of an earlier part."""

    id: str
    call: ToolCall | None
    state: ToolState
    text: str | None = None


def read_hosted(part: ProviderPart) -> Hosted | None:
    kind, inner = part.kind, part.data.get(part.kind)
    data = inner if isinstance(inner, dict) else part.data
    id = str(_first(data, "tool_use_id", "toolUseId", "id") or "")
    if kind in _CALLS:
        return Hosted(id, _call(id, kind, data), "running")
    if kind in _RESULTS or kind.endswith("_tool_result"):
        return Hosted(id, None, _state(data), _text(data))
    if kind == "executed_tool" or (kind.endswith("_call") and kind not in _NOT_HOSTED):
        if data.get("execution") == "client":
            return None
        if data.get("status") in _UNDER_WAY:
            return Hosted(id, _call(id, kind, data), "running")
        return Hosted(id, _call(id, kind, data), _state(data), _text(data))
    return None


def _call(id: str, kind: str, data: Json) -> ToolCall:
    unnamed = {"executableCode": "code_execution", "executed_tool": data.get("type")}.get(kind)
    name = _first(data, "name", "toolType") or unnamed or kind.removesuffix("_call")
    arguments = _first(data, "input", "arguments", "args", "action")
    if isinstance(arguments, str):
        try:
            arguments = loads(arguments)
        except (ValueError, RecursionError):
            arguments = {"input": arguments}
    if not isinstance(arguments, dict):
        arguments = {key: data[key] for key in ("code", "queries") if key in data}
    return ToolCall(id, str(name), arguments)


def _state(data: Json) -> ToolState:
    content = data.get("content")
    flagged = isinstance(content, dict) and (
        content.get("error_code") or content.get("return_code")
    )
    has_failed = _first(data, "status", "outcome") in _FAILED
    return "error" if has_failed or flagged or _first(data, "is_error", "error") else "ok"


def _text(data: Json) -> str:
    value = _first(data, "error", "output", "outputs", "content", "results", "response")
    return "" if value is None else value if isinstance(value, str) else dumps(value)


def _first(data: Json, *names: str) -> Any:
    return next((data[name] for name in names if data.get(name)), None)
