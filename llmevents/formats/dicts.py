"""Reads a caller's messages and tools, which may be OpenAI-style dicts, as `Message` and `Tool`.

`formats/openai_chat/messages.py` reads each dict. Here, one that could not be sent is refused.
"""

import binascii
import re
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from llmevents.formats.encoding import name_of_tool, plain_text
from llmevents.formats.openai_chat.messages import hints_of, read_call, read_part, read_turn
from llmevents.values.converters import as_text
from llmevents.values.errors import ConfigError, check_type
from llmevents.values.jsonvalue import MAX_DEPTH, check_depth, plain_copy, too_deep
from llmevents.values.mcp_forms import as_function
from llmevents.values.message import Content, Message, Text, ToolCall
from llmevents.values.outcome import StopReason
from llmevents.values.request import Tool
from llmevents.values.serialize import message_from_dict

Messages = str | Message | Iterable[Message | Mapping[str, Any]]
Tools = Iterable[Tool | Mapping[str, Any] | object]
# Under a name like these, a function's schema would be dropped, and the model told of no arguments.
_SCHEMA_NAME = re.compile(
    r"^(?!output|response|return).*schema|^(param(s|eter)|arg(s|uments)|inputs?|properties)$", re.I
)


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
            if plain_text(read[-1]) is None or read[-1].sources:
                _check_depths(read[-1])
        except RecursionError:
            raise too_deep(f"messages[{position}]") from None
        except KeyError as error:
            raise ConfigError(f"messages[{position}] lacks {error}") from None
        except (TypeError, ValueError, AttributeError, binascii.Error) as error:
            raise ConfigError(f"messages[{position}]: {error}") from None
    return tuple(read)


def _check_depths(record: Any) -> None:
    """Check each JSON value of a message or a part, and of the parts and citations inside it."""
    for name in ("provider_data", "arguments", "data"):
        if isinstance(value := getattr(record, name, None), dict):
            check_depth(name, value)
    for name in ("parts", "content", "citations", "sources"):
        for inner in getattr(record, name, ()):
            _check_depths(inner)


def _read_message(message: object) -> Message:
    # This is what the rest makes of the usual message, without its searching.
    if type(message) is dict and len(message) == 2 and type(text := message.get("content")) is str:
        if (role := message.get("role")) == "user":
            return Message(role, (Text(text),))
        if role == "assistant" and text:
            return Message(role, (Text(text),), stop_reason=StopReason.STOP)
    if not isinstance(message, Mapping):
        hint = ". Wrap text in Message.user(...)" if isinstance(message, str) else ""
        raise TypeError(f"expected a Message or a dict, not {type(message).__name__}{hint}")
    if "parts" in message and "content" not in message:
        return message_from_dict(message)
    if message["role"] != "assistant":
        role, parts, data = read_turn(message, _read_content(message["content"]), ())
        return Message(role, parts, provider_data=data)
    content = _read_content(message.get("content") or message.get("refusal") or [])
    calls = [_read_call(call) for call in message.get("tool_calls") or ()]
    _, parts, data = read_turn(message, content, calls)
    return attrs.evolve(Message.assistant(*parts), provider_data=data)


def _read_content(content: object) -> list[Content]:
    if isinstance(content, str):
        return [Text(content)]
    if not isinstance(content, list | tuple):
        raise TypeError(f"content is a string or a list of parts, not {type(content).__name__}")
    return [_read_part(part) for part in content]


def _read_part(part: Any) -> Content:
    if isinstance(part, Content):
        return part
    return Text(part) if isinstance(part, str) else read_part(part)


def _read_call(call: Mapping[str, Any]) -> ToolCall:
    read = read_call(call, max_depth=MAX_DEPTH)
    if not read.complete:
        raise ValueError(
            f"the arguments of call {call['id']!r} are not a JSON object, "
            f"or are nested more than {MAX_DEPTH} levels deep"
        )
    return read


def read_tools(tools: Tools | None) -> tuple[Tool | dict[str, Any], ...]:
    if isinstance(tools, Tool | Mapping | str):
        raise ConfigError("tools is a list: write tools=[...]")
    check_type("tools", tools or (), Iterable, "a list")
    return tuple(map(_read_tool, tools or ()))


def _read_tool(tool: object) -> Tool | dict[str, Any]:
    """Convert a function tool to a `Tool`, and copy any other dict to be sent unchanged.

    A function tool's dict has `"type": "function"`, with its fields at the top or under `function`.
    A dict with a `name`, and no `type` or `input_schema`, is one too, and so is an MCP tool.
    """
    if isinstance(tool, Tool):
        if not tool.name:
            raise ConfigError("a function tool needs a name")
        check_depth("a tool's provider_data", tool.provider_data)
        parameters = plain_copy("a tool's parameters", tool.parameters)
        return Tool(
            tool.name,
            tool.description,
            parameters,
            strict=tool.strict,
            provider_data=tool.provider_data,
        )
    tool = as_function(tool) or tool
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
    if other := next((name for name in function if _SCHEMA_NAME.search(name)), None):
        raise ConfigError(f"the tool {function['name']!r:.80} has {other!r}: name it 'parameters'")
    schema = {"parameters": function["parameters"]} if function.get("parameters") else {}
    description = as_text(function.get("description") or None)
    data = hints_of(function) | hints_of(plain)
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
