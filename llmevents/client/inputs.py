"""Validates a caller's arguments, and converts OpenAI-style dicts to `Message` and `Tool`."""

import base64
import binascii
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from llmevents.converters import as_text
from llmevents.errors import ConfigError
from llmevents.jsonvalue import dumps, loads, plain_copy
from llmevents.message import Image, Message, Text, Thinking, ToolCall, ToolResult
from llmevents.request import Request, Tool
from llmevents.serialize import message_from_dict

Messages = str | Message | Iterable[Message | Mapping[str, Any]]
Tools = Iterable[Tool | Mapping[str, Any]]

_DATA_URL = re.compile(r"data:([^;,]+)[^,]*;base64,(.*)", re.DOTALL)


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
        except (TypeError, ValueError, AttributeError, binascii.Error) as error:
            raise ConfigError(f"messages[{position}]: {error}") from None
    return tuple(read)


def _read_message(message: object) -> Message:
    if not isinstance(message, Mapping):
        hint = ". Wrap text in Message.user(...)" if isinstance(message, str) else ""
        raise TypeError(f"expected a Message or a dict, not {type(message).__name__}{hint}")
    if "parts" in message and "content" not in message:
        return message_from_dict(message)
    role = message["role"]
    if role == "assistant":
        thinking = message.get("reasoning_content") or message.get("reasoning")
        return Message.assistant(
            *([Thinking(thinking)] if thinking else []),
            *_read_content(message.get("content") or message.get("refusal") or []),
            *map(_read_call, message.get("tool_calls") or ()),
        )
    content = _read_content(message["content"])
    if role == "tool":
        result = ToolResult(message["tool_call_id"], message.get("name", ""), tuple(content))
        return Message("tool", [result])
    if role not in ("system", "developer", "user"):
        raise ValueError(f"unknown role {role!r}: use system, user, assistant or tool")
    return Message("user" if role == "user" else "system", content)


def _read_content(content: object) -> list[Text | Image]:
    if isinstance(content, str):
        return [Text(content)]
    if not isinstance(content, list | tuple):
        raise TypeError(f"content is a string or a list of parts, not {type(content).__name__}")
    return [_read_part(part) for part in content]


def _read_part(part: Any) -> Text | Image:
    if isinstance(part, Text | Image):
        return part
    if isinstance(part, str) or part["type"] == "text":
        return Text(part if isinstance(part, str) else part["text"])
    if part["type"] != "image_url":
        raise ValueError(f"a part of type {part['type']!r} is not supported: use text or image_url")
    url = part["image_url"] if isinstance(part["image_url"], str) else part["image_url"]["url"]
    if inline := _DATA_URL.fullmatch(url):
        return Image(data=base64.b64decode(inline[2]), media_type=inline[1])
    return Image(url=url)


def _read_call(call: Mapping[str, Any]) -> ToolCall:
    if custom := call.get("custom"):
        text, data = custom["input"], {"custom": True}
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
    data = {key: call[key] for key in ("extra_content",) if key in call}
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
    return _read_tool(Tool(function["name"], description, strict=function.get("strict"), **schema))


def read_tool_choice(choice: str | Mapping[str, Any] | None) -> str | None:
    """Reduce an OpenAI-style `tool_choice` dict to the tool's name. Other values are unchanged."""
    if not isinstance(choice, Mapping):
        return choice
    function = choice.get("function", choice)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ConfigError('tool_choice is "auto", "none", "required" or the name of a tool')
    return str(function["name"])


def check(request: Request) -> None:
    """Raise `ConfigError` if the request has nothing to send, or an option is invalid."""
    names = [t.name if isinstance(t, Tool) else t.get("name") for t in request.tools]
    if request.tool_choice not in (None, "auto", "none", "required", *names):
        raise ConfigError(
            f'tool_choice is "auto", "none", "required" or the name of a tool, '
            f"not {request.tool_choice!r}"
        )
    if not any(m.role != "system" and _has_content(m) for m in request.messages):
        raise ConfigError("there is nothing to send: messages is empty")
    tokens, temperature = request.max_tokens, request.temperature
    if tokens is not None and (type(tokens) is not int or tokens < 1):
        raise ConfigError(f"max_tokens must be a positive integer, not {tokens!r}")
    if temperature is not None and not _is_number(temperature):
        raise ConfigError(f"temperature must be a number, not {temperature!r}")
    if not isinstance(request.system, str | None):
        raise ConfigError("system must be a string")
    if not isinstance(request.thinking, bool | int | str | None):
        raise ConfigError(
            'thinking is True, False, an effort such as "high", or a token budget. '
            "Put a provider's own settings in extra_body"
        )


def _has_content(message: Message) -> bool:
    return any(not isinstance(part, Text) or part.text.strip() for part in message.parts)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def check_timeout(name: str, seconds: float | None) -> float | None:
    if seconds is not None and not (_is_number(seconds) and seconds > 0):
        raise ConfigError(f"{name} must be a positive number of seconds, or None, not {seconds!r}")
    return seconds
