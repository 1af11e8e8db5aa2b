"""Reads a request for Amazon Bedrock's Converse API.

The URL says whether the call streams, so `buffered` is not set. A `cachePoint` becomes the cache
mark of the part or tool before it. A tool that Bedrock itself has run has the same blocks as any
other, and is read as a call and its result.
"""

import attrs

from llmevents.formats import parts
from llmevents.formats.anthropic.request import thinking_of
from llmevents.formats.decoder import string, to_citation
from llmevents.formats.encoding import cache_mark, given
from llmevents.formats.fields import Fields
from llmevents.formats.hints import with_mark
from llmevents.formats.turns import Turns
from llmevents.values import media
from llmevents.values.jsonvalue import Json, dumps
from llmevents.values.message import Content, Part, ProviderPart, Role, Text, Thinking
from llmevents.values.request import Tool

_ROLES: dict[str, Role] = {"user": "user", "assistant": "assistant", "system": "system"}
_MEDIA = ("image", "document", "video", "audio")


def read(body: Fields, turns: Turns) -> Json:
    body.expect("messages", "promptVariables")  # A managed prompt holds its own messages.
    if system := _blocks(body, "system", turns):
        turns.add("system", system)
    for message in body.each("messages"):
        role = message.one_of("role", _ROLES)
        turns.add(role, _blocks(message, "content", turns, role), message.data(), join=True)
    inference, tools = body.within("inferenceConfig"), body.within("toolConfig")
    return {
        "tools": _tools(tools),
        "tool_choice": _tool_choice(tools.within("toolChoice")),
        "max_tokens": inference.count("maxTokens"),
        "temperature": inference.number("temperature"),
        "thinking": _thinking(body.within("additionalModelRequestFields")),
        "output": _output(body.within("outputConfig").within("textFormat")),
        "stop": inference.strings("stopSequences"),
    }


def _blocks(holder: Fields, name: str, turns: Turns, role: Role = "system") -> list[Part]:
    read: list[Part] = []
    for block in holder.each(name):
        if read and not cache_mark(read[-1]) and (mark := _mark(block)):
            [marked] = with_mark((read[-1],), mark)
            if cache_mark(marked):
                read[-1] = marked
                continue
        read.append(_block(block, turns, role))
    return read


def _mark(block: Fields) -> Json | None:
    """The cache mark that a `cachePoint` stands for, if the block holds nothing else."""
    point = block.peek("cachePoint")
    if len(block.whole) > 1 or not isinstance(point, dict) or point.keys() - {"type", "ttl"}:
        return None
    is_default = point.get("type") == "default"
    return given(type="ephemeral", ttl=point.get("ttl")) if is_default else None


def _block(block: Fields, turns: Turns, role: Role) -> Part:
    if block.peek("toolUse") is not None:
        use = block.child("toolUse")
        name, arguments = use.need("name", str), use.pop("input")
        id = turns.call_id(use.need("toolUseId", str), name)
        return parts.function_call(id, name, arguments, block.data())
    if block.peek("toolResult") is not None:
        result = block.child("toolResult")
        id, content = result.need("toolUseId", str), list(map(_content, result.each("content")))
        is_error = result.peek("status") in ("success", "error") and result.pop("status") == "error"
        return turns.result(id, None, content, is_error=is_error, data=given(result=block.rest()))
    if block.peek("reasoningContent") is not None:
        reasoning = block.child("reasoningContent")
        signed, redacted = reasoning.within("reasoningText"), reasoning.get("redactedContent", str)
        text, signature = signed.get("text", str) or "", signed.get("signature", str)
        return Thinking(text, provider_data=block.data(signature=signature, redacted=redacted))
    if block.peek("citationsContent") is not None:
        # The encoder sends only the text, so the block is kept whole beside it.
        cited = Fields(block.peek("citationsContent"), f"{block.place}.citationsContent")
        text = "".join(string(piece.peek("text")) for piece in cited.each("content"))
        citations = tuple(to_citation(citation.whole) for citation in cited.each("citations"))
        return Text(text, citations=citations, provider_data=block.data())
    return _content(block, in_reply=role == "assistant")


def _content(block: Fields, *, in_reply: bool = False) -> Content:
    if block.peek("text") is not None:
        return Text(block.need("text", str), provider_data=block.data())
    if "json" in block.whole:
        return Text(dumps(block.pop("json")), provider_data=block.data())
    kind = next(iter(block.rest()), None)
    if kind is None:
        return Text("")
    if kind in _MEDIA and not in_reply and (read := _media(Fields(block.whole, block.place), kind)):
        return read
    return ProviderPart(kind, block.need(kind, dict), provider_data=block.data())


def _media(block: Fields, kind: str) -> Content | None:
    inner = block.child(kind)
    source, format = inner.child("source"), inner.take("format", str) or ""
    media_type = media.type_of_name(f"file.{format}")
    if kind != "document" and media.kind_of(media_type) != kind:
        media_type = f"{kind}/{format}"
    elif media_type is None and format:
        return None
    name, text = inner.take("name", str), source.peek("text")
    encoded, url = source.get("bytes", str), source.within("s3Location").get("uri", str)
    try:
        # Text stays in the provider data too, because the JSON form has bytes as base64.
        data = text.encode() if isinstance(text, str) else None
        data = data if encoded is None else parts.decode_base64(encoded)
        return parts.attachment(media_type, block.data(), data=data, url=url, name=name)
    except ValueError:
        return None


def _tools(config: Fields) -> tuple[Tool | Json, ...]:
    tools: list[Tool | Json] = []
    for entry in config.each("tools"):
        last = tools[-1] if tools else None
        if isinstance(last, Tool) and not cache_mark(last) and (mark := _mark(entry)):
            data = last.provider_data | {"cache_control": mark}
            tools[-1] = attrs.evolve(last, provider_data=data)
        elif entry.peek("toolSpec") is None:
            tools.append(parts.own_tool(entry))
        else:
            spec = entry.child("toolSpec")
            schema = spec.within("inputSchema").take("json", dict)
            tools.append(parts.function_tool(entry, spec, schema))
    return tuple(tools)


def _tool_choice(choice: Fields) -> str | None:
    for name, word in (("auto", "auto"), ("any", "required")):
        if choice.peek(name) == {}:
            choice.pop(name)
            return word
    return parts.chosen_name(choice.within("tool"))


def _thinking(own: Fields) -> bool | int | str | None:
    """Read the thinking setting from any maker's fields."""
    if (claude := thinking_of(own)) is not None:
        return claude
    nova, typed = own.within("reasoningConfig"), own.within("reasoning_config")
    for fields in (nova, typed):
        if fields.peek("type") in ("enabled", "disabled"):
            return fields.pop("type") == "enabled" and (
                fields.take("maxReasoningEffort", str) or fields.count("budget_tokens") or True
            )
    word = own.take("reasoning_effort", str) or own.take("reasoning_config", str)
    return parts.effort(word or own.within("reasoning").take("effort", str))


def _output(format: Fields) -> Json | None:
    definition = format.within("structure").within("jsonSchema")
    text = definition.peek("schema")
    schema = parts.parse_object(text) if isinstance(text, str) else None
    if not schema or format.peek("type") != "json_schema":
        return None
    format.pop("type")
    definition.pop("schema")
    return schema
