"""Reads a request for the Anthropic Messages API.

Its replies get the parts that the decoder makes, so the encoder sends them back as they came.
"""

from llmevents.formats import parts
from llmevents.formats.decoder import to_citation
from llmevents.formats.encoding import given
from llmevents.formats.fields import Fields
from llmevents.formats.hints import with_mark
from llmevents.formats.turns import Turns
from llmevents.values.jsonvalue import Json
from llmevents.values.message import Content, File, Image, Part, ProviderPart, Role, Text, Thinking
from llmevents.values.request import Tool

_ROLES: dict[str, Role] = {"user": "user", "assistant": "assistant", "system": "system"}
_CHOICES = {"auto": "auto", "none": "none", "any": "required"}


def read(body: Fields, turns: Turns) -> Json:
    body.expect("messages", "requests")  # A batch has requests, and no history of its own.
    if body.peek("system"):
        turns.add("system", body.content("system", _content))
    for message in body.each("messages"):
        role = message.one_of("role", _ROLES)
        blocks = message.content("content", lambda block: _block(block, turns))
        turns.add(role, blocks, message.data(), join=True)
    return {
        "tools": tuple(map(_tool, body.each("tools"))),
        "tool_choice": _tool_choice(body.within("tool_choice")),
        "max_tokens": body.count("max_tokens"),
        "temperature": body.number("temperature"),
        "thinking": thinking_of(body),
        "output": parts.output_schema(body.within("output_config").within("format"))
        or parts.output_schema(body.within("output_format")),
        "stop": body.strings("stop_sequences"),
        "buffered": not body.take("stream", bool),
    }


def _block(block: Fields, turns: Turns) -> Part:
    kind = block.peek("type")
    if kind not in ("thinking", "redacted_thinking", "tool_use", "tool_result"):
        return _content(block)
    block.pop("type")
    if kind == "redacted_thinking":
        return Thinking("", provider_data=block.data(redacted=block.need("data", str)))
    if kind == "thinking":
        text, signature = block.get("thinking", str) or "", block.get("signature", str)
        # Other hosts of this format sign with an empty string, and want that back.
        signed = {} if signature is None else {"signature": signature}
        return Thinking(text, provider_data=signed | block.data())
    mark = block.take("cache_control", dict)
    if kind == "tool_use":
        name, arguments = block.need("name", str), block.pop("input")
        id = turns.call_id(block.need("id", str), name)
        data = given(cache_control=mark, block=block.rest())
        return parts.function_call(id, name, arguments, data)
    id, content = block.need("tool_use_id", str), block.content("content", _content)
    is_error = bool(block.take("is_error", bool))
    result = turns.result(id, None, content, is_error=is_error, data=given(result=block.rest()))
    return with_mark((result,), mark)[0] if mark else result


def _content(block: Fields) -> Content:
    kind, mark = block.need("type", str), block.take("cache_control", dict)
    if kind == "text":
        text = block.need("text", str)
        citations = tuple(to_citation(citation.whole) for citation in block.each("citations"))
        return Text(text, citations=citations, provider_data=block.data(cache_control=mark))
    media = _media(block, kind, mark) if kind in ("image", "document") else None
    return media or ProviderPart(kind, block.whole)


def _media(block: Fields, kind: str, mark: Json | None) -> Content | None:
    source = block.child("source")
    how, media_type = source.need("type", str), source.take("media_type", str)
    name = block.take("title", str) if kind == "document" else None
    data = url = id = None
    if how == "base64":
        encoded = source.need("data", str)
    elif how == "text" and isinstance(source.peek("data"), str):
        # The text stays in the provider data too, because the JSON form has bytes as base64.
        data, media_type = source.peek("data").encode(), media_type or "text/plain"
    elif how == "url":
        url = source.need("url", str)
    elif how == "file":
        # The encoder needs to know only that an upload is an image, and not of which type.
        id, media_type = source.need("file_id", str), "image/*" if kind == "image" else media_type
    else:
        return None
    kept = block.data(cache_control=mark)
    try:
        data = parts.decode_base64(encoded) if how == "base64" else data
        if kind == "image" and id is None:
            return Image(data=data, url=url, media_type=media_type, provider_data=kept)
        media_type = media_type or ("application/pdf" if url else None)
        return File(data=data, url=url, id=id, media_type=media_type, name=name, provider_data=kept)
    except ValueError:
        return None


def _tool(entry: Fields) -> Tool | Json:
    if entry.peek("type") not in (None, "custom"):
        return parts.own_tool(entry)
    entry.pop("type")
    schema, mark = entry.take("input_schema", dict), entry.take("cache_control", dict)
    return parts.function_tool(entry, entry, schema, cache_control=mark)


def _tool_choice(choice: Fields) -> str | None:
    kind = choice.peek("type")
    chosen = parts.chosen_name(choice) if kind == "tool" else _CHOICES.get(str(kind))
    if chosen:
        choice.pop("type")
    return chosen


def thinking_of(body: Fields) -> bool | int | str | None:
    """Read Claude's thinking fields. Bedrock has them too."""
    thinking = body.within("thinking")
    kind = thinking.peek("type")
    if kind not in ("enabled", "adaptive", "disabled"):
        return None
    thinking.pop("type")
    if kind == "adaptive":
        return body.within("output_config").take("effort", str) or True
    return kind == "enabled" and (thinking.count("budget_tokens") or True)
