"""Reads a request for Gemini's generateContent API.

The URL says whether the call streams, so `buffered` is not set. The API takes every name in
camelCase or snake_case, and one object in place of a list. Its replies get the parts that the
decoder makes, so that each signature goes back on the part that it came on.
"""

import re
from typing import Any, Self

from llmevents.formats import parts
from llmevents.formats.encoding import given
from llmevents.formats.fields import Fields
from llmevents.formats.turns import Turns
from llmevents.values.jsonvalue import Json, dumps
from llmevents.values.message import Content, Part, ProviderPart, Role, Text, Thinking, ToolResult
from llmevents.values.request import Tool

_ROLES: dict[str, Role] = {"": "user", "user": "user", "function": "user", "tool": "user"}
_ROLES |= {"model": "assistant", "assistant": "assistant", "system": "system"}
_MODES = {"AUTO": "auto", "NONE": "none", "ANY": "required"}
# These fields describe a part, and are not its content.
_FLAGS = ("thought", "thoughtSignature", "partMetadata", "videoMetadata", "mediaResolution")
_SNAKE = re.compile(r"_([a-z])")


def _in_camel_case(value: Json) -> Json:
    """A copy with the API's own spelling of each name, unless the object has both spellings."""
    renamed = {}
    for name, member in value.items():
        camel = _SNAKE.sub(lambda found: found[1].upper(), name) if "_" in name else name
        renamed[name if camel in value or camel in renamed else camel] = member
    return renamed


class Body(Fields):
    """The fields of an object, in either of the spellings that Gemini takes."""

    __slots__ = ()

    def __init__(self, value: object, place: str) -> None:
        super().__init__(_in_camel_case(value) if isinstance(value, dict) else value, place)

    def each(self, name: str) -> list[Self]:
        if isinstance(self.peek(name), dict):
            return [type(self)(self.pop(name), self.place_of(name))]
        return super().each(name)


def read(body: Fields, turns: Turns) -> Json:
    # A batch, or a count of tokens, has requests inside it and no history of its own.
    body.expect("contents", "batch", "generateContentRequest", "cachedContent")
    if isinstance(body.peek("systemInstruction"), str):
        turns.add("system", [Text(body.pop("systemInstruction"))])
    for system in body.each("systemInstruction"):
        system.take("role", str)
        turns.add("system", list(map(_content, system.each("parts"))), system.data())
    for content in body.each("contents"):
        role = _ROLES.get((content.get("role", str) or "").lower())
        if role is None:
            raise content.fault("expected user or model", "role")
        said = [_part(part, role, turns) for part in content.each("parts")]
        turns.add(role, said, content.data(), join=True)
    config = body.within("generationConfig")
    return {
        "tools": tuple(tool for entry in body.each("tools") for tool in _tools(entry)),
        "tool_choice": _tool_choice(body.within("toolConfig").within("functionCallingConfig")),
        "max_tokens": config.count("maxOutputTokens"),
        "temperature": config.number("temperature"),
        "thinking": _thinking(config.within("thinkingConfig")),
        "output": _output(config),
        "stop": config.strings("stopSequences"),
    }


def _part(part: Fields, role: Role, turns: Turns) -> Part:
    if part.peek("functionResponse") is not None:
        return _result(part, turns)
    if part.peek("functionCall") is not None:
        call = part.child("functionCall")
        id, name, arguments = call.get("id", str), call.need("name", str), call.pop("args")
        data = part.data(id=id, signature=part.get("thoughtSignature", str))
        return parts.function_call(turns.call_id(id, name), name, arguments, data)
    if role != "assistant":
        return _content(part)
    if kind := _kind(part):
        return ProviderPart(kind, part.rest())
    text, signature = part.get("text", str) or "", part.get("thoughtSignature", str)
    is_thought = part.take("thought", bool)
    if signature and not text:
        signed = given(thought=is_thought or None, thoughtSignature=signature)
        return Thinking("", provider_data=part.data(part={"text": "", **signed}))
    signatures = [{"start": 0, "end": len(text), "signature": signature}] if signature else None
    data = part.data(signatures=signatures)
    return Thinking(text, provider_data=data) if is_thought else Text(text, provider_data=data)


def _kind(part: Fields) -> str | None:
    """The name of the field that holds a part's content, or `None` for text."""
    text = part.peek("text")
    if text or not isinstance(text, str | None):
        return None
    return next((name for name in part.rest() if name != "text" and name not in _FLAGS), None)


def _content(part: Fields) -> Content:
    kind = _kind(part)
    if kind is None:
        return Text(part.get("text", str) or "", provider_data=part.data())
    whole = part.rest()
    if kind not in ("inlineData", "fileData"):
        return ProviderPart(kind, whole)
    inner = part.child(kind)
    media_type, name = inner.get("mimeType", str), inner.get("displayName", str)
    source = inner.need("data" if kind == "inlineData" else "fileUri", str)
    try:
        if kind == "fileData":
            return parts.attachment(media_type, part.data(), url=source, name=name)
        data = parts.decode_base64(source)
        return parts.attachment(media_type, part.data(), data=data, name=name)
    except ValueError:
        return ProviderPart(kind, whole)


def _result(part: Fields, turns: Turns) -> ToolResult:
    result = part.child("functionResponse")
    id, name, value = result.get("id", str), result.get("name", str), result.pop("response")
    is_error = isinstance(value, dict) and value.keys() == {"error"}
    if isinstance(value, dict) and (is_error or value.keys() == {"output"}):
        [value] = value.values()
    text = [] if value is None else [Text(value if isinstance(value, str) else dumps(value))]
    content = [*text, *map(_content, result.each("parts"))]
    return turns.result(id, name, content, is_error=is_error, data=given(result=part.rest()))


def _tools(entry: Fields) -> list[Tool | Json]:
    tools: list[Tool | Json] = [
        parts.function_tool(function, function, _schema(function, "parameters"))
        for function in entry.each("functionDeclarations")
    ]
    own = parts.own_tool(entry)
    return [*tools, own] if own else tools


def _tool_choice(config: Fields) -> str | None:
    choice = _MODES.get(str(config.peek("mode")).upper())
    if choice is None:
        return None
    config.pop("mode")
    match choice, config.peek("allowedFunctionNames"):
        case "required", [str(name)] if name not in ("", *parts.CHOICES):
            config.pop("allowedFunctionNames")
            return name
    return choice


def _thinking(config: Fields) -> bool | int | str | None:
    if level := config.take("thinkingLevel", str):
        return level.lower()
    budget = config.take("thinkingBudget", int)
    if budget is None:
        return True if config.peek("includeThoughts") is True else None
    return budget if budget > 0 else budget < 0  # A budget of -1 leaves the amount to the model.


def _output(config: Fields) -> Json | None:
    if config.peek("responseMimeType") != "application/json":
        return None
    if schema := _schema(config, "response"):
        config.pop("responseMimeType")
    return schema


def _schema(holder: Fields, name: str) -> Json | None:
    """The JSON Schema in either of the two fields that `name` has."""
    if schema := holder.take(f"{name}JsonSchema", dict):
        return schema
    schema = holder.take("responseSchema" if name == "response" else name, dict)
    return _json_schema(schema) if schema else None


def _json_schema(schema: Any) -> Any:
    """Convert Gemini's own kind of schema, whose types are in capitals, to JSON Schema."""
    if isinstance(schema, list):
        return list(map(_json_schema, schema))
    if not isinstance(schema, dict):
        return schema
    node = _in_camel_case(schema)
    for name in node.keys() & {"items", "anyOf", "additionalProperties"}:
        node[name] = _json_schema(node[name])
    for name in node.keys() & {"properties", "defs"}:
        if isinstance(node[name], dict):
            node[name] = {key: _json_schema(member) for key, member in node[name].items()}
    if "defs" in node and "$defs" not in node:
        node["$defs"] = node.pop("defs")
    if isinstance(node.get("ref"), str) and "$ref" not in node:
        node["$ref"] = node.pop("ref").replace("#/defs/", "#/$defs/")
    if isinstance(node.get("type"), str):
        node["type"] = node["type"].lower()
        if node.get("nullable") is True:
            node["type"] = [node["type"], "null"]
            del node["nullable"]
    return node
