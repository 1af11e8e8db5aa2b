"""Encodes requests for Amazon Bedrock's Converse API.

The URL names the model and says whether to stream. System messages go in the top-level `system`
field. The other messages alternate between "user" and "assistant", so tool results are blocks of a
user message. Images must be bytes, not URLs. Claude models take Anthropic's own thinking fields, in
`additionalModelRequestFields`; other models take only an effort level.
"""

import re
from urllib.parse import quote

from llmevents.errors import ConfigError
from llmevents.formats.anthropic.encode import thinking_fields
from llmevents.formats.encoding import (
    Dialect,
    Json,
    arguments_of,
    base64_of,
    effort_of,
    given,
    merge_turns,
    require_data,
    system_texts,
)
from llmevents.message import Image, Message, Part, ProviderPart, Text, Thinking, ToolCall
from llmevents.request import Request, Tool

# Bedrock itself also allows "." and ":", but the Claude models behind it do not.
CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")


def path(request: Request) -> str:
    method = "converse" if request.buffered else "converse-stream"
    return f"/model/{quote(request.model, safe='')}/{method}"


def history(messages: list[Message], dialect: Dialect) -> Json:
    turns = (
        ("assistant", _reply(message))
        if message.role == "assistant"
        else ("user", _blocks(message))
        for message in messages
        if message.role != "system"
    )
    system = [{"text": text} for text in system_texts(messages)]
    return given(system=system) | {"messages": merge_turns(turns)}


def options(request: Request, dialect: Dialect) -> Json:
    return given(
        inferenceConfig=given(maxTokens=request.max_tokens, temperature=request.temperature),
        toolConfig=_tool_config(request),
        **_thinking(request),
    )


def _thinking(request: Request) -> Json:
    if request.thinking is None:
        return {}
    if "claude" not in request.model.lower():
        return {"outputConfig": {"effort": effort_of(request.thinking, "this Bedrock model")}}
    fields = thinking_fields(request.thinking)
    return {
        "outputConfig": fields.pop("output_config", None),
        "additionalModelRequestFields": fields,
    }


def _tool_config(request: Request) -> Json:
    choice = request.tool_choice
    called = {
        p.name: Tool(p.name)
        for m in request.messages
        for p in m.parts
        if isinstance(p, ToolCall) and p.complete
    }
    if choice == "none" and called:
        raise ConfigError('Bedrock has no tool_choice="none" for a history that holds tool calls')
    # Bedrock rejects a history with tool calls unless tools are declared. If the caller gave none,
    # the tools that were called are declared by name. Bedrock has no "none" choice, so that is
    # expressed by declaring no tools.
    tools = [] if choice == "none" else request.tools or list(called.values())
    if not tools:
        return {}
    chosen: dict[str | None, Json | None] = {
        None: None,
        "auto": {"auto": {}},
        "required": {"any": {}},
    }
    return given(
        tools=list(map(_tool, tools)), toolChoice=chosen.get(choice, {"tool": {"name": choice}})
    )


def _tool(tool: Tool | Json) -> Json:
    if not isinstance(tool, Tool):
        return tool
    spec = given(name=tool.name, description=tool.description, strict=tool.strict)
    return {"toolSpec": spec | {"inputSchema": {"json": {"type": "object", **tool.parameters}}}}


def _reply(message: Message) -> list[Json]:
    """Encode an assistant message, without any thinking at its end."""
    blocks = _blocks(message)
    # An incomplete reply may hold a server-side tool call without its result. It is removed.
    if not message.complete:
        answered = [
            block["toolResult"].get("toolUseId") for block in blocks if "toolResult" in block
        ]
        blocks = [
            b
            for b in blocks
            if b.get("toolUse", {}).get("type") != "server_tool_use"
            or b["toolUse"].get("toolUseId") in answered
        ]
    while blocks and "reasoningContent" in blocks[-1]:
        blocks.pop()
    return blocks


def _blocks(message: Message) -> list[Json]:
    return [block for part in message.parts if (block := _block(part))]


def _block(part: Part) -> Json | None:
    if isinstance(part, Text):
        return {"text": part.text} if part.text.strip() else None
    if isinstance(part, Thinking):
        return given(reasoningContent=_reasoning(part))
    if isinstance(part, ToolCall):
        return {"toolUse": {"toolUseId": part.id, "name": part.name, "input": arguments_of(part)}}
    if isinstance(part, ProviderPart):
        return None if "partial_json" in part.data else {part.kind: part.data}
    if isinstance(part, Image):
        source = {"bytes": base64_of(require_data(part, "Bedrock"))}
        return {
            "image": {"format": (part.media_type or "").removeprefix("image/"), "source": source}
        }
    content = [block for item in part.content if (block := _block(item))] or [{"text": "(empty)"}]
    status = "error" if part.is_error else None
    return {"toolResult": given(toolUseId=part.call_id, content=content, status=status)}


def _reasoning(part: Thinking) -> Json | None:
    if "redacted" in part.provider_data:
        return {"redactedContent": part.provider_data["redacted"]}
    signature = part.provider_data.get("signature")
    return {"reasoningText": {"text": part.text, "signature": signature}} if signature else None
