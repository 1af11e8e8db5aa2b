"""Helpers that the request encoders share."""

import json
from collections.abc import Iterable
from typing import Any

from llmevents.formats.models import model_of
from llmevents.formats.target import Target
from llmevents.values.errors import ConfigError
from llmevents.values.jsonvalue import Json, dumps
from llmevents.values.message import Content, Message, Part, Text, ToolCall, ToolResult
from llmevents.values.request import Request, Tool

# Some hosts refuse a user message directly after a tool result. This reply is put between them.
AFTER_RESULTS = "Done."


_UNSET: tuple[object, ...] = (None, "", [], {})


def given(**fields: Any) -> Json:
    """Return the fields that are not `None` or empty, so that unset options are not sent.

    `False` and 0 are kept.
    """
    return {name: value for name, value in fields.items() if value not in _UNSET}


def plain_text(message: Message) -> str | None:
    """The text of a message that is one text and nothing more.

    Most of a long history is such messages, and no rule for histories or hints applies to them.
    """
    if (
        len(message.parts) != 1
        or message.provider_data
        or type(part := message.parts[0]) is not Text
    ):
        return None
    has_more = part.provider_data or part.citations or part.commentary or part.refusal
    return None if has_more or not part.text or part.text.isspace() else part.text


def arguments_of(call: ToolCall) -> Json:
    """Return a call's arguments as a JSON object.

    A custom tool's input is free text, so it is wrapped for formats that accept only JSON.
    """
    if call.kind == "custom":
        return {"input": call.raw_arguments}
    # The body's faster encoder would make something up for a value that is not JSON.
    arguments: Json = json.loads(dumps(call.arguments))
    return arguments


def result_text(result: ToolResult) -> str:
    """Return a result's text, prefixed if it is an error, for formats that have no error flag."""
    return f"Error: {result.text}" if result.is_error else result.text


def attachments(results: Iterable[ToolResult]) -> tuple[Content, ...]:
    """All that the results hold besides text, for formats that send it in a user's turn."""
    return tuple(
        item for result in results for item in result.content if not isinstance(item, Text)
    )


def cache_mark(part: Part | Tool) -> Json | None:
    """The `cache_control` of a part or a tool. A tool result has the last one in its content."""
    if isinstance(part, ToolResult):
        return next(filter(None, map(cache_mark, reversed(part.content))), None)
    mark: Json | None = part.provider_data.get("cache_control")
    return mark


def name_of_tool(tool: Tool | Json) -> Any:
    """The name by which `tool_choice` picks a tool. A tool without one goes by its type."""
    if isinstance(tool, Tool):
        return tool.name
    custom = tool.get("custom")
    return (custom if isinstance(custom, dict) else tool).get("name") or tool.get("type")


def forces_tool(request: Request) -> bool:
    return request.tool_choice not in (None, "auto", "none")


def chosen_own_tool(request: Request) -> Json:
    """The provider's own tool that `tool_choice` names, or `{}` if it names none."""
    own = (tool for tool in request.tools if not isinstance(tool, Tool))
    return next((tool for tool in own if name_of_tool(tool) == request.tool_choice), {})


def stop_sequences(request: Request, target: Target, most: int | None) -> list[str]:
    most = model_of(target).max_stops if target.provider == "bedrock" else most
    if most is not None and len(request.stop) > most:
        count = len(request.stop)
        raise ConfigError(f"{target.provider} takes at most {most} stop sequences, not {count}")
    return list(request.stop)


def system_texts(messages: Iterable[Message]) -> list[str]:
    return [message.text for message in messages if message.role == "system"]


def merge_turns(turns: Iterable[tuple[str, list[Json]]], field: str = "content") -> list[Json]:
    """Drops empty turns and joins neighbours of one role, for formats whose roles alternate."""
    merged: list[Json] = []
    for role, blocks in turns:
        if merged and merged[-1]["role"] == role:
            merged[-1][field] += blocks
        elif blocks:
            merged.append({"role": role, field: blocks})
    return merged


def effort_of(thinking: bool | int | str, provider: str) -> str:
    """Convert the `thinking` option to an effort level, for an API that takes no token budget."""
    if isinstance(thinking, bool):
        return "medium" if thinking else "none"
    if isinstance(thinking, int):
        raise ConfigError(f'{provider} takes no thinking budget: pass thinking="high" or the like')
    return thinking
