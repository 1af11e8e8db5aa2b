"""Reads a caller's messages and tools, which may be OpenAI-style dicts, as `Message` and `Tool`.

What such a dict holds beyond our own fields goes into provider data. See `formats/hints.py`.
"""

import base64
import binascii
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from llmevents import media
from llmevents.converters import as_text
from llmevents.errors import ConfigError
from llmevents.formats.encoding import given, name_of_tool
from llmevents.formats.hints import with_mark
from llmevents.jsonvalue import dumps, loads, plain_copy
from llmevents.message import Content, File, Image, Message, Text, Thinking, ToolCall, ToolResult
from llmevents.request import Tool
from llmevents.serialize import message_from_dict

Messages = str | Message | Iterable[Message | Mapping[str, Any]]
Tools = Iterable[Tool | Mapping[str, Any]]


def read_messages(messages: Messages) -> tuple[Message, ...]:
    """Convert the `messages` argument to `Message` objects, or raise `ConfigError`.

    A string is one user message. A dict is a Chat Completions message, or the output of `to_dict`.
    """
    if isinstance(messages, str):
        return (Message.user(messages),)
    if isinstance(messages, Message | Mapping):
        messages = [messages]
    if not isinstance(messages, Iterable):
        raise ConfigError(f"messages is a string or a list, not {type(messages).__name__}")
    read = []
    for position, message in enumerate(messages):
        try:
            read.append(message if isinstance(message, Message) else _read_message(message))
        except KeyError as error:
            raise ConfigError(f"messages[{position}] lacks {error}") from None
        except (TypeError, ValueError, AttributeError, RecursionError, binascii.Error) as error:
            raise ConfigError(f"messages[{position}]: {error}") from None
    return tuple(read)


def _read_message(message: object) -> Message:
    if not isinstance(message, Mapping):
        hint = ". Wrap text in Message.user(...)" if isinstance(message, str) else ""
        raise TypeError(f"expected a Message or a dict, not {type(message).__name__}{hint}")
    if "parts" in message and "content" not in message:
        return message_from_dict(message)
    read = _read_turn(message)
    if mark := _hints(message).get("cache_control"):
        return attrs.evolve(read, parts=with_mark(read.parts, mark))
    return read


def _read_turn(message: Mapping[str, Any]) -> Message:
    role = message["role"]
    if role == "assistant":
        field = next((f for f in ("reasoning_content", "reasoning") if message.get(f)), None)
        reply = Message.assistant(
            *([Thinking(message[field])] if field else []),
            *_read_content(message.get("content") or message.get("refusal") or []),
            *map(_read_call, message.get("tool_calls") or ()),
        )
        data = _hints(message, "name", "reasoning_details", "thinking_blocks")
        return attrs.evolve(reply, provider_data=data | given(thinking_field=field))
    content = _read_content(message["content"])
    if role == "tool":
        result = ToolResult(message["tool_call_id"], message.get("name", ""), tuple(content))
        return Message("tool", [result])
    if role not in ("system", "developer", "user"):
        raise ValueError(f"unknown role {role!r}: use system, user, assistant or tool")
    data = _hints(message, "name")
    return Message("user" if role == "user" else "system", content, provider_data=data)


def _hints(source: Mapping[str, Any], *names: str) -> dict[str, Any]:
    """The named fields that are set, or else the `cache_control`, as JSON values."""
    hints = given(**{name: source.get(name) for name in names or ["cache_control"]})
    if hints.get("cache_control") and not isinstance(hints["cache_control"], Mapping):
        hints["cache_control"] = {"type": "ephemeral"}
    return plain_copy(" or ".join(hints), hints)


def _read_content(content: object) -> list[Content]:
    if isinstance(content, str):
        return [Text(content)]
    if not isinstance(content, list | tuple):
        raise TypeError(f"content is a string or a list of parts, not {type(content).__name__}")
    return [_read_part(part) for part in content]


def _read_part(part: Any) -> Content:
    if isinstance(part, Content | str):
        return Text(part) if isinstance(part, str) else part
    kind, data = part["type"], _hints(part)
    if kind == "text":
        return Text(part["text"], provider_data=data)
    if kind == "image_url":
        image = {"url": part[kind]} if isinstance(part[kind], str) else part[kind]
        data |= _hints(image, "detail")
        if inline := media.read_data_url(image["url"]):
            return Image(data=inline[0], media_type=inline[1], provider_data=data)
        return Image(url=image["url"], provider_data=data)
    if kind == "input_audio":
        audio = part[kind]
        media_type = media.type_of_name(f"audio.{audio['format']}")
        if media.kind_of(media_type) != "audio":
            media_type = f"audio/{audio['format']}"
        return _read_file(audio["data"], media_type=media_type, provider_data=data)
    if kind == "file":
        file = part[kind]
        fields = {"name": file.get("filename"), "provider_data": data}
        if file.get("file_id"):
            return File(id=file["file_id"], **fields)
        return _read_file(file["file_data"], **fields)
    raise ValueError(
        f"a part of type {kind!r} is not supported: use text, image_url, file or input_audio"
    )


def _read_file(source: str, **fields: Any) -> File:
    """`source` is a `data:` URL, another URL, or bare base64."""
    if inline := media.read_data_url(source):
        return File(data=inline[0], **fields | {"media_type": inline[1]})
    if "://" in source:
        return File(url=source, **fields)
    return File(data=base64.b64decode(source), **fields)


def _read_call(call: Mapping[str, Any]) -> ToolCall:
    if custom := call.get("custom"):
        text, data = custom["input"], {"custom": True} | _hints(call)
        return ToolCall(
            call["id"], custom["name"], kind="custom", raw_arguments=text, provider_data=data
        )
    given = call["function"].get("arguments") or "{}"
    raw = given if isinstance(given, str) else dumps(given)
    try:
        arguments = loads(raw)
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        raise ValueError(f"the arguments of call {call['id']!r} are not a JSON object")
    data = {key: call[key] for key in ("extra_content",) if key in call} | _hints(call)
    return ToolCall(
        call["id"], call["function"]["name"], arguments, raw_arguments=raw, provider_data=data
    )


def read_tools(tools: Tools | None) -> tuple[Tool | dict[str, Any], ...]:
    if isinstance(tools, Tool | Mapping | str):
        raise ConfigError("tools is a list: write tools=[...]")
    return tuple(map(_read_tool, tools or ()))


def _read_tool(tool: object) -> Tool | dict[str, Any]:
    """Convert a function tool to a `Tool`, and copy any other dict to be sent unchanged.

    A function tool's dict has `"type": "function"`, with its fields at the top or under `function`.
    A dict with a `name`, and no `type` or `input_schema`, is one too.
    """
    if isinstance(tool, Tool):
        if not tool.name:
            raise ConfigError("a function tool needs a name")
        return attrs.evolve(tool, parameters=plain_copy("a tool's parameters", tool.parameters))
    if not isinstance(tool, Mapping):
        raise ConfigError(
            f"a tool is a Tool(name, description, parameters) or a dict, not {tool!r}"
        )
    plain = plain_copy("a tool", tool)
    function = plain.get("function", plain)
    bare = "type" not in plain and "name" in plain and "input_schema" not in plain
    if plain.get("type") != "function" and not bare:
        # This tool is in the provider's own format, as its built-in tools are.
        return plain
    if not isinstance(function, dict) or not function.get("name"):
        raise ConfigError("a function tool needs a name")
    schema = {"parameters": function["parameters"]} if function.get("parameters") else {}
    description = as_text(function.get("description") or None)
    data = _hints(function) | _hints(plain)
    return _read_tool(
        Tool(
            function["name"],
            description,
            strict=function.get("strict"),
            provider_data=data,
            **schema,
        )
    )


def read_tool_choice(choice: str | Mapping[str, Any] | None) -> str | None:
    """Reduce an OpenAI-style `tool_choice` dict to the tool's name. Other values are unchanged."""
    if not isinstance(choice, Mapping):
        return choice
    function = choice.get("function", choice)
    name = name_of_tool(dict(function)) if isinstance(function, Mapping) else None
    if not isinstance(name, str) or name == "function":
        raise ConfigError('tool_choice is "auto", "none", "required" or the name of a tool')
    return name
