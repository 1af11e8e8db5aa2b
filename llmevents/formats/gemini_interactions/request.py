"""Reads a request for Gemini's Interactions API, whose input is text, content, or steps."""

from llmevents.formats import parts
from llmevents.formats.fields import Fields
from llmevents.formats.gemini_interactions import MEDIA
from llmevents.formats.turns import Turns
from llmevents.values.jsonvalue import Json, dumps
from llmevents.values.message import Content, ProviderPart, Text, Thinking
from llmevents.values.request import Tool

_MODES = {"auto": "auto", "none": "none", "any": "required"}


def read(body: Fields, turns: Turns) -> Json:
    body.expect("input", "previous_interaction_id")
    if system := body.get("system_instruction", str):
        turns.add("system", [Text(system)])
    if text := body.take("input", str):
        turns.add("user", [Text(text)])
    is_one = isinstance(body.peek("input"), dict)
    for step in [body.child("input")] if is_one else body.each("input"):
        _read_step(step, turns)
    config = body.within("generation_config")
    shows_thinking = config.peek("thinking_summaries") == "auto" and config.pop(
        "thinking_summaries"
    )
    return {
        "tools": tuple(map(_tool, body.each("tools"))),
        "tool_choice": _tool_choice(config),
        "max_tokens": config.count("max_output_tokens"),
        "temperature": config.number("temperature"),
        "thinking": config.take("thinking_level", str) or bool(shows_thinking) or None,
        "output": _schema(body.within("response_format")),
        "stop": config.strings("stop_sequences"),
        "buffered": not body.take("stream", bool),
    }


def _read_step(step: Fields, turns: Turns) -> None:
    kind = step.peek("type") or step.peek("role")
    signed = {"signature": signature} if (signature := step.take("signature", str)) else {}
    if kind in ("user_input", "user", "model_output", "model"):
        content = step.content("content", _content)
        turns.add("user" if kind.startswith("user") else "assistant", content, join=True)
    elif kind == "thought":
        text = "".join(each.get("text", str) or "" for each in step.each("summary"))
        turns.add("assistant", [Thinking(text, provider_data=signed)], join=True)
    elif kind == "function_call":
        name = step.need("name", str)
        id = turns.call_id(step.get("id", str), name)
        call = parts.function_call(id, name, step.pop("arguments") or {}, signed)
        turns.add("assistant", [call], join=True)
    elif kind == "function_result":
        is_content = isinstance(value := step.peek("result"), list | str)
        content = step.content("result", _content) if is_content else [Text(dumps(value))]
        named = step.get("call_id", str), step.get("name", str)
        turns.add("tool", [turns.result(*named, content, is_error=bool(step.peek("is_error")))])
    elif kind in ("text", *MEDIA):
        turns.add("user", [_content(step)], join=True)
    else:
        turns.add("assistant", [ProviderPart(step.need("type", str), step.whole)], join=True)


def _content(content: Fields) -> Content:
    kind = content.need("type", str)
    if kind == "text":
        return Text(content.get("text", str) or "")
    media_type, data = content.take("mime_type", str), content.take("data", str)
    try:
        decoded = parts.decode_base64(data) if data else None
        media_type = media_type or ("image/*" if kind == "image" else None)
        return parts.attachment(media_type, {}, data=decoded, url=content.take("uri", str))
    except ValueError:
        return ProviderPart(kind, content.whole)


def _tool(entry: Fields) -> Tool | Json:
    if entry.peek("type") != "function":
        return parts.own_tool(entry)
    entry.pop("type")
    return parts.function_tool(entry, entry, entry.take("parameters", dict))


def _tool_choice(config: Fields) -> str | None:
    match config.peek("tool_choice"):
        case str(mode) if mode in _MODES:
            return _MODES[config.pop("tool_choice")]
        case {"allowed_tools": {"mode": "any", "tools": [str(name)]}} if (
            name not in _MODES.values()
        ):
            config.pop("tool_choice")
            return name
    return None


def _schema(format: Fields) -> Json | None:
    if (schema := format.take("schema", dict)) is not None:
        format.pop("type"), format.pop("mime_type")
    return schema
