"""Encodes requests for the Anthropic Messages API.

System messages go in the top-level `system` field. The other messages alternate between "user" and
"assistant", so tool results are blocks of a user message, and neighbouring messages of one role are
merged. `max_tokens` is required. Thinking is sent back only if it has its signature or is redacted,
and text that is only whitespace is left out.
"""

import re

from llmevents.formats.encoding import (
    Dialect,
    Json,
    arguments_of,
    base64_of,
    given,
    merge_turns,
    system_texts,
)
from llmevents.message import Image, Message, Part, ProviderPart, Text, Thinking, ToolCall
from llmevents.outcome import StopReason
from llmevents.request import Request, Tool

CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
# The API requires `max_tokens`. If the caller gives none, this plus any thinking budget is sent.
DEFAULT_MAX_TOKENS = 8192
_THINKING = ("thinking", "redacted_thinking")


def path(request: Request) -> str:
    return "/v1/messages"


def history(messages: list[Message], dialect: Dialect) -> Json:
    turns = (
        ("assistant", _reply(message))
        if message.role == "assistant"
        else ("user", _blocks(message))
        for message in messages
        if message.role != "system"
    )
    wire = merge_turns(turns)
    if wire and wire[-1]["role"] == "assistant" and wire[-1]["content"][-1]["type"] == "text":
        last = wire[-1]["content"][-1]
        # The model continues a final assistant message, which must not end in whitespace.
        last["text"] = last["text"].rstrip()
    return given(system="\n\n".join(system_texts(messages))) | {"messages": wire}


def options(request: Request, dialect: Dialect) -> Json:
    budget = request.thinking if type(request.thinking) is int else 0
    return given(
        model=request.model,
        max_tokens=request.max_tokens or DEFAULT_MAX_TOKENS + budget,
        stream=not request.buffered,
        tools=[_tool(tool) for tool in request.tools],
        tool_choice=_tool_choice(request.tool_choice),
        temperature=request.temperature,
        **thinking_fields(request.thinking),
    )


def thinking_fields(thinking: bool | int | str | None) -> Json:
    """Return the body fields for the `thinking` option. Bedrock uses them for Claude too."""
    if thinking is None:
        return {}
    if thinking in (False, "none"):
        return {"thinking": {"type": "disabled"}}
    if type(thinking) is int:
        return {"thinking": {"type": "enabled", "budget_tokens": thinking}}
    # The newest models send no thinking text unless it is asked for.
    fields = {"thinking": {"type": "adaptive", "display": "summarized"}}
    return fields if thinking is True else {**fields, "output_config": {"effort": thinking}}


def _tool(tool: Tool | Json) -> Json:
    if not isinstance(tool, Tool):
        return tool
    schema = {"type": "object", **tool.parameters}
    return given(
        name=tool.name, description=tool.description, input_schema=schema, strict=tool.strict
    )


def _tool_choice(choice: str | None) -> Json | None:
    if choice is None:
        return None
    kind = {"auto": "auto", "none": "none", "required": "any"}.get(choice)
    return {"type": kind} if kind else {"type": "tool", "name": choice}


def _reply(message: Message) -> list[Json]:
    blocks = _blocks(message)
    if message.complete or message.stop_reason is StopReason.PAUSE:
        return blocks
    # An interrupted reply may hold a server-side tool call without its result, or end in thinking.
    # Both are removed.
    answered = [block.get("tool_use_id") for block in blocks]
    blocks = [b for b in blocks if not b["type"].endswith("_tool_use") or b.get("id") in answered]
    while blocks and blocks[-1]["type"] in _THINKING:
        blocks.pop()
    return blocks


def _blocks(message: Message) -> list[Json]:
    return [block for part in message.parts if (block := _block(part))]


def _block(part: Part) -> Json | None:
    if isinstance(part, Text):
        citations = given(citations=[citation.data for citation in part.citations])
        return {"type": "text", "text": part.text, **citations} if part.text.strip() else None
    if isinstance(part, Thinking):
        return _thinking(part)
    if isinstance(part, ToolCall):
        call = {"type": "tool_use", "id": part.id, "name": part.name, "input": arguments_of(part)}
        return {**part.provider_data.get("block", {}), **call}
    if isinstance(part, ProviderPart):
        return None if "partial_json" in part.data else {"type": part.kind, **part.data}
    if isinstance(part, Image):
        inline = {"type": "base64", "media_type": part.media_type, "data": base64_of(part)}
        return {"type": "image", "source": {"type": "url", "url": part.url} if part.url else inline}
    content = [block for item in part.content if (block := _block(item))]
    if part.is_error and not content:
        # An error result must not be empty.
        content = [{"type": "text", "text": "Error"}]
    result = {"type": "tool_result", "tool_use_id": part.call_id}
    return result | given(content=content, is_error=part.is_error or None)


def _thinking(part: Thinking) -> Json | None:
    if "redacted" in part.provider_data:
        return {"type": "redacted_thinking", "data": part.provider_data["redacted"]}
    if "signature" not in part.provider_data:
        # The block was cut off before its signature, and the API rejects unsigned thinking.
        return None
    return {"type": "thinking", "thinking": part.text, "signature": part.provider_data["signature"]}
