"""Reads a Chat Completions request, with the fields that other hosts of the format have added.

`messages.py` makes the parts and messages. This file checks the types of what it passes there, and
keeps the fields and kinds of part that a caller's dicts may not have.
"""

from typing import Any, TypeVar

from llmevents.formats import parts
from llmevents.formats.fields import Fields
from llmevents.formats.openai_chat.messages import THINKING_FIELDS, read_call, read_part, read_turn
from llmevents.formats.turns import Turns
from llmevents.values import media
from llmevents.values.jsonvalue import Json
from llmevents.values.message import Content, File, Part, ProviderPart, Text, Thinking, ToolCall
from llmevents.values.request import Tool

_P = TypeVar("_P", bound=Content | ToolCall)
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES["function"] = "tool"
# These are the fields of the object that each of OpenAI's own media parts holds.
_MEDIA_FIELDS = {
    "image_url": ("url", "detail"),
    "input_audio": ("data", "format"),
    "file": ("file_data", "file_id", "filename"),
}
# These are other hosts' parts, each with the kind of file that the encoder writes it for.
_HOSTS_FILES = {
    "document_url": "document",
    "video_url": "video",
    "audio_url": "audio",
    "input_audio": "audio",
}


def read(body: Fields, turns: Turns) -> Json:
    prompt = body.peek("prompt")  # The older completions endpoint has this, and no messages.
    if prompt and not body.peek("messages") and (texts := body.strings("prompt")):
        turns.add("user", map(Text, texts))
    else:
        body.expect("messages", "prompt")
    for message in body.each("messages"):
        _read_message(message, turns)
    return {
        "tools": tuple(map(tool_of, body.each("tools") + body.each("functions"))),
        "tool_choice": _tool_choice(body, "tool_choice") or _tool_choice(body, "function_call"),
        "max_tokens": body.count("max_completion_tokens") or body.count("max_tokens"),
        "temperature": body.number("temperature"),
        "thinking": _thinking(body),
        "output": parts.output_schema(body.within("response_format")),
        "stop": body.strings("stop"),
        "buffered": not body.take("stream", bool),
    }


def _read_message(message: Fields, turns: Turns) -> None:
    role = message.one_of("role", _ROLES)
    text = message.peek("content")
    if role in ("user", "assistant") and text and type(text) is str and len(message.whole) == 2:
        # This is what the rest makes of the usual message, without its searching.
        turns.add_text("user" if role == "user" else "assistant", text)
        return
    content = message.content("content", _part)
    known: Json = {"role": role, "name": message.take("name", str)}
    known["cache_control"] = message.take("cache_control", dict)
    calls = []
    if role == "assistant":
        if refusal := message.take("refusal", str):
            content.append(Text(refusal, refusal=True))
        calls = [call_of(call, turns) for call in message.each("tool_calls")]
        if message.peek("function_call"):
            calls.append(_function_call(message.child("function_call"), None, turns))
        for name in THINKING_FIELDS:
            if thinking := message.take(name, str):
                known[name] = thinking
                break
        for name in ("reasoning_details", "thinking_blocks"):
            known[name] = message.take(name, list)
    elif role == "tool":
        answered = turns.result(message.get("tool_call_id", str), known["name"], ())
        known |= {"tool_call_id": answered.call_id, "name": answered.name}
    speaker, said, data = read_turn(known, content, calls)
    turns.add(speaker, said, data | message.data())


def _part(part: Fields) -> Part:
    kind = part.need("type", str)
    if kind in ("text", "refusal"):
        text = part.need(kind, str)
        data = part.data(cache_control=part.take("cache_control", dict))
        return Text(text, kind == "refusal", provider_data=data)
    if kind == "thinking":
        return _thinking_chunk(part)
    try:
        read = _media(part, kind)
    except (KeyError, ValueError):
        read = None  # Its data is not base64, or its fields are some host's own.
    return read or ProviderPart(kind, part.whole)


def _thinking_chunk(part: Fields) -> Part:
    """Mistral has thinking in the content. It may also hold references, which are not text."""
    pieces = part.content("thinking", lambda piece: piece.whole)
    texts = [piece.text if isinstance(piece, Text) else piece.get("text") for piece in pieces]
    data = part.data(signature=part.take("signature", str))
    if any(
        isinstance(p, dict) and p != {"type": "text", "text": str(p.get("text"))} for p in pieces
    ):
        data["chunks"] = part.whole["thinking"]
    return Thinking("".join(text for text in texts if isinstance(text, str)), provider_data=data)


def _media(part: Fields, kind: str) -> Part | None:
    mark, is_text = part.take("cache_control", dict), isinstance(part.peek(kind), str)
    if kind == "file" and (id := part.take("file_id", str)):
        return File(id=id, provider_data=part.data(cache_control=mark))
    if kind in _HOSTS_FILES and (is_text or kind != "input_audio"):
        source = parts.require_base64(part.take(kind, str) or part.child(kind).need("url", str))
        name = part.take("document_name", str)
        file = parts.read_file(source, name=name, provider_data=part.data(cache_control=mark))
        return file if media.kind_of(file.media_type) == _HOSTS_FILES[kind] else None
    if kind not in _MEDIA_FIELDS:
        return None
    if kind == "image_url" and is_text:
        value = {"url": part.need(kind, str)}
    else:
        inner = part.child(kind)
        value = {name: text for name in _MEDIA_FIELDS[kind] if (text := inner.take(name, str))}
    for name in value.keys() & {"url", "data", "file_data"}:
        parts.require_base64(value[name])
    return _with_rest(read_part({"type": kind, kind: value, "cache_control": mark}), part)


def _with_rest(read: _P, fields: Fields) -> _P:
    # The part has only just been made, so nobody else holds its provider data.
    read.provider_data.update(fields.data())
    return read


def call_of(call: Fields, turns: Turns) -> ToolCall:
    """Read an entry of `tool_calls`. Ollama's have the same shape."""
    id = call.get("id", str)
    call.take("type", str)
    known = {"cache_control": call.take("cache_control", dict)}
    if signed := call.take("extra_content", dict):
        known["extra_content"] = signed
    if not call.peek("custom"):
        return _with_rest(_function_call(call.child("function"), id, turns, **known), call)
    custom = call.child("custom")
    name = custom.need("name", str)
    known["custom"] = {"name": name, "input": custom.get("input", str)}
    return _with_rest(read_call({"id": turns.call_id(id, name), **known}), call)


def _function_call(function: Fields, id: str | None, turns: Turns, **known: Any) -> ToolCall:
    name = function.need("name", str)
    known["function"] = {"name": name, "arguments": function.pop("arguments")}
    return read_call({"id": turns.call_id(id, name), **known})


def tool_of(entry: Fields) -> Tool | Json:
    """Read an entry of `tools` or of the legacy `functions`. Ollama and Responses have them too."""
    is_function = entry.peek("function") is not None or entry.peek("name") is not None
    if entry.peek("type") != "function" and (entry.peek("type") or not is_function):
        return parts.own_tool(entry)
    entry.pop("type")
    function = entry if entry.peek("function") is None else entry.child("function")
    mark = entry.take("cache_control", dict) or function.take("cache_control", dict)
    schema = function.take("parameters", dict)
    return parts.function_tool(entry, function, schema, cache_control=mark)


def _tool_choice(body: Fields, name: str) -> str | None:
    if body.peek(name) in (*parts.CHOICES, "any"):  # "any" is Mistral's word for "required".
        return body.need(name, str).replace("any", "required")
    choice = body.within(name)
    kind = choice.peek("type")
    chosen = parts.chosen_name(choice.within(kind) if kind in ("function", "custom") else choice)
    if chosen:
        choice.take("type", str)
    return chosen


def _thinking(body: Fields) -> bool | int | str | None:
    """The setting of whichever switch the host has. See `Dialect.thinking_switch`."""
    reasoning, typed = body.within("reasoning"), body.within("thinking")
    is_on = None
    if typed.peek("type") in ("enabled", "disabled"):
        is_on = typed.pop("type") == "enabled"
    for fields, name in (
        (body, "enable_thinking"),
        (reasoning, "enabled"),
        (body.within("chat_template_kwargs"), "enable_thinking"),
    ):
        is_on = fields.take(name, bool) if is_on is None else is_on
    if is_on is False:
        return False
    word = body.take("reasoning_effort", str) or reasoning.take("effort", str)
    if word:
        return parts.effort(word)
    budget = reasoning.count("max_tokens") or body.count("thinking_budget")
    return budget or typed.count("budget_tokens") or is_on
