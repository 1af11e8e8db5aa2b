"""Reads a Chat Completions message, for a caller's dicts and for the body of a request.

What such a message holds beyond our own fields goes into provider data. See `formats/hints.py`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from llmevents.formats.encoding import given
from llmevents.formats.fields import MAX_DEPTH
from llmevents.formats.hints import with_mark
from llmevents.formats.parts import function_call, read_file, read_image
from llmevents.values import media
from llmevents.values.jsonvalue import Json, dumps, plain_copy
from llmevents.values.message import Content, File, Part, Role, Text, Thinking, ToolCall, ToolResult

THINKING_FIELDS = ("reasoning_content", "reasoning")


def read_turn(
    message: Mapping[str, Any], content: Sequence[Any], calls: Sequence[ToolCall]
) -> tuple[Role, tuple[Part, ...], Json]:
    """A message's role, parts and provider data. Its content and calls have been read."""
    role = message["role"]
    parts: tuple[Part, ...] = tuple(content)
    data: Json = {}
    if role == "assistant":
        field = next((f for f in THINKING_FIELDS if message.get(f)), None)
        parts = (*([Thinking(message[field])] if field else []), *parts, *calls)
        data = hints_of(message, "name", "reasoning_details", "thinking_blocks")
        data |= given(thinking_field=field)
    elif role == "tool":
        parts = (ToolResult(message["tool_call_id"], message.get("name", ""), tuple(content)),)
    elif role in ("system", "developer", "user"):
        role, data = "user" if role == "user" else "system", hints_of(message, "name")
    else:
        raise ValueError(f"unknown role {role!r}: use system, user, assistant or tool")
    if mark := hints_of(message).get("cache_control"):
        parts = with_mark(parts, mark)
    return role, parts, data


def hints_of(source: Mapping[str, Any], *names: str) -> Json:
    """The named fields that are set, or else the `cache_control`, as JSON values."""
    hints = {name: source[name] for name in names or ["cache_control"] if name in source}
    if not (hints and (hints := given(**hints))):
        return {}
    if hints.get("cache_control") and not isinstance(hints["cache_control"], Mapping):
        hints["cache_control"] = {"type": "ephemeral"}
    return plain_copy(" or ".join(hints), hints)


def read_part(part: Mapping[str, Any]) -> Content:
    kind, data = part["type"], hints_of(part)
    if kind == "text":
        return Text(part["text"], provider_data=data)
    if kind == "image_url":
        image = {"url": part[kind]} if isinstance(part[kind], str) else part[kind]
        return read_image(image["url"], data | hints_of(image, "detail"))
    if kind == "input_audio":
        audio = part[kind]
        media_type = media.type_of_name(f"audio.{audio['format']}")
        if media.kind_of(media_type) != "audio":
            media_type = f"audio/{audio['format']}"
        return read_file(audio["data"], media_type=media_type, provider_data=data)
    if kind == "file":
        file = part[kind]
        fields = {"name": file.get("filename"), "provider_data": data}
        if file.get("file_id"):
            return File(id=file["file_id"], **fields)
        return read_file(file["file_data"], **fields)
    raise ValueError(
        f"a part of type {kind!r} is not supported: use text, image_url, file or input_audio"
    )


def read_call(call: Mapping[str, Any], max_depth: int = MAX_DEPTH) -> ToolCall:
    """A call whose arguments are not a JSON object is not `complete`."""
    if custom := call.get("custom"):
        text, data = custom["input"], {"custom": True} | hints_of(call)
        return ToolCall(
            call["id"], custom["name"], kind="custom", raw_arguments=text, provider_data=data
        )
    arguments = call["function"].get("arguments") or "{}"
    raw = arguments if isinstance(arguments, str) else dumps(arguments)
    data = {key: call[key] for key in ("extra_content",) if key in call} | hints_of(call)
    return function_call(call["id"], call["function"]["name"], raw, data, max_depth)
