"""Encodes requests for the Anthropic Messages API.

System messages go in the top-level `system` field, but for later ones if the model takes those in
place. The other messages alternate between "user" and
"assistant", so tool results are blocks of a user message, and neighbouring messages of one role are
merged. `max_tokens` is required. Thinking is sent back only if it has its signature or is redacted,
and text that is only whitespace is left out.
"""

import re
from collections.abc import Sequence
from urllib.parse import quote

from llmevents.formats import files, schemas
from llmevents.formats.anthropic.thinking import thinking_fields
from llmevents.formats.encoding import (
    arguments_of,
    cache_mark,
    given,
    merge_turns,
    plain_text,
    system_texts,
)
from llmevents.formats.models import model_of
from llmevents.formats.target import Target
from llmevents.formats.thinking import temperature_for
from llmevents.values import media
from llmevents.values.errors import ConfigError
from llmevents.values.jsonvalue import Json
from llmevents.values.message import (
    File,
    Image,
    Message,
    Part,
    ProviderPart,
    Text,
    Thinking,
    ToolCall,
)
from llmevents.values.outcome import StopReason
from llmevents.values.request import Request, Tool

CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
_THINKING = ("thinking", "redacted_thinking")
_USER_BLOCKS = ("text", "search_result", "container_upload", "tool_reference", "browser_state")
_VERTEX_VERSION = "vertex-2023-10-16"


def path(request: Request, target: Target) -> str:
    if not target.dialect.model_in_path:
        return "/v1/messages"
    method = "rawPredict" if request.buffered else "streamRawPredict"
    return f"/publishers/anthropic/models/{quote(request.model, safe='@')}:{method}"


def hints(target: Target) -> set[str]:
    return {"cache", "cache_control", "tool_cache_control"}


def takes(part: ProviderPart) -> bool:
    # Bedrock also has blocks of these two kinds, but their sources have no type.
    source = part.data.get("source") if part.kind in ("document", "image") else None
    return part.kind in _USER_BLOCKS or (isinstance(source, dict) and "type" in source)


def needs_user_first(target: Target) -> bool:
    return target.dialect.turns == "template"


def history(messages: Sequence[Message], target: Target) -> Json:
    turns: list[tuple[str, list[Json]]] = []
    instructions: list[Message] = []
    later: list[Message] = []
    in_place = model_of(target).system_turns
    for message in (*messages, Message.assistant()):
        if message.role == "system":
            (later if turns and in_place else instructions).append(message)
        elif message.role != "assistant":
            turns.append(("user", _blocks(message, target)))
        else:
            # A system turn stands between a user's turn and the reply to it.
            if later and turns[-1][0] == "user" and turns[-1][1]:
                turns += [("system", _blocks(each, target)) for each in later]
                later = []
            if blocks := _reply(message, target):
                turns.append(("assistant", blocks))
    instructions += later
    wire = merge_turns(turns)
    _name_toolsets(wire)
    if wire and wire[-1]["role"] == "assistant" and wire[-1]["content"][-1]["type"] == "text":
        last = wire[-1]["content"][-1]
        # The model continues a final assistant message, which must not end in whitespace.
        last["text"] = last["text"].rstrip()
    fields = given(system=_system(instructions, target), container=_container(messages))
    return fields | {"messages": wire}


def _name_toolsets(wire: list[Json]) -> None:
    """The result of a toolset's call must name the toolset too."""
    toolsets: dict[object, Json] = {}
    for block in (block for turn in wire for block in turn["content"]):
        if block["type"] == "tool_use":
            toolsets[block.get("id")] = given(toolset_name=block.get("toolset_name"))
        elif block["type"] == "tool_result":
            block |= toolsets.get(block.get("tool_use_id"), {})


def options(request: Request, target: Target) -> Json:
    if any(not sequence.strip() for sequence in request.stop):
        raise ConfigError(f"{target.provider} takes no stop sequence that is only whitespace")
    for tool in request.tools if model_of(target).only_toolsets else ():
        if isinstance(tool, dict) and re.fullmatch(r"computer_\d+", str(tool.get("type"))):
            raise ConfigError(
                f"{target.model} has no tool {tool['type']}: use computer_toolset_20260801"
            )
    fields = thinking_fields(request, target)
    if request.output is not None:
        format = {"type": "json_schema", "schema": schemas.for_output(request.output, target)}
        fields["output_config"] = fields.get("output_config", {}) | {"format": format}
    in_path = target.dialect.model_in_path
    return given(
        **({"anthropic_version": _VERTEX_VERSION} if in_path else {"model": request.model}),
        max_tokens=fields.pop("max_tokens"),
        stream=not request.buffered,
        tools=[_tool(tool) for tool in request.tools],
        tool_choice=_tool_choice(request.tool_choice),
        temperature=temperature_for(request, target),
        stop_sequences=list(request.stop),
        **fields,
    )


def _system(messages: Sequence[Message], target: Target) -> str | list[Json]:
    """The system prompt is a string, unless a cache mark needs a block to be on."""
    blocks = [b for m in messages if m.role == "system" for b in _blocks(m, target)]
    marked = any("cache_control" in block for block in blocks)
    return blocks if marked else "\n\n".join(system_texts(messages))


def _container(messages: Sequence[Message]) -> str | None:
    """The container whose code waits for the last reply's calls. An older one may have expired."""
    last = next((m for m in reversed(messages) if m.role == "assistant"), None)
    if last is None or not (last.tool_calls or last.stop_reason is StopReason.PAUSE):
        return None
    return last.provider_data.get("container")


def _tool(tool: Tool | Json) -> Json:
    if not isinstance(tool, Tool):
        return tool
    return given(
        name=tool.name,
        description=tool.description,
        input_schema=tool.parameters,
        strict=tool.strict,
        cache_control=cache_mark(tool),
    )


def _tool_choice(choice: str | None) -> Json | None:
    if choice is None:
        return None
    kind = {"auto": "auto", "none": "none", "required": "any"}.get(choice)
    return {"type": kind} if kind else {"type": "tool", "name": choice}


def _reply(message: Message, target: Target) -> list[Json]:
    blocks = _blocks(message, target)
    if message.complete or message.stop_reason is StopReason.PAUSE:
        return blocks
    # An interrupted reply may hold a server-side tool call without its result, or end in thinking.
    # Both are removed.
    answered = [block.get("tool_use_id") for block in blocks]
    blocks = [b for b in blocks if not b["type"].endswith("_tool_use") or b.get("id") in answered]
    while blocks and blocks[-1]["type"] in _THINKING:
        blocks.pop()
    return blocks


def _blocks(message: Message, target: Target) -> list[Json]:
    if text := plain_text(message):
        return [{"type": "text", "text": text}]
    return [
        block | given(cache_control=cache_mark(part))
        for part in message.parts
        if (block := _block(part, target))
    ]


def _block(part: Part, target: Target) -> Json | None:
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
        return {"type": "image", "source": _source(files.common_image(part, target), target)}
    if isinstance(part, File):
        return _file(part, target)
    content = [block for item in part.content if (block := _block(item, target))]
    if part.is_error and not content:
        # An error result must not be empty.
        content = [{"type": "text", "text": "Error"}]
    result = {"type": "tool_result", "tool_use_id": part.call_id}
    return result | given(content=content, is_error=part.is_error or None)


def _source(part: Image | File, target: Target) -> Json:
    if part.url and not target.dialect.url_sources:
        raise ConfigError(f"Claude on {target.provider} takes no URLs: pass the bytes, as data=")
    if part.url:
        return {"type": "url", "url": part.url}
    return {"type": "base64", "media_type": part.media_type, "data": files.base64_of(part)}


def _file(file: File, target: Target) -> Json:
    kind = media.kind_of(file.media_type)
    if file.id and kind in ("image", "text", "document"):
        source = {"type": "file", "file_id": file.id}
    elif files.is_inline_text(file):
        source = {"type": "text", "media_type": "text/plain", "data": files.text_of(file)}
    elif file.media_type in (media.PDF, None):
        source = _source(file, target)
    else:
        raise files.cannot_take(
            file, target, "a PDF as bytes, by URL or by id, and text as bytes or by id"
        )
    if kind == "image":
        return {"type": "image", "source": source}
    return {"type": "document", "source": source, **given(title=file.name)}


def _thinking(part: Thinking) -> Json | None:
    if "redacted" in part.provider_data:
        return {"type": "redacted_thinking", "data": part.provider_data["redacted"]}
    if "signature" not in part.provider_data:
        # The block was cut off before its signature, and the API rejects unsigned thinking.
        return None
    return {"type": "thinking", "thinking": part.text, "signature": part.provider_data["signature"]}
