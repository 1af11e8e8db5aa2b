"""Reads a request for Ollama's /api/chat, or for /api/generate, whose prompt is one user's turn."""

from llmevents.formats import parts
from llmevents.formats.fields import Fields
from llmevents.formats.openai_chat.request import call_of, tool_of
from llmevents.formats.turns import Turns
from llmevents.values.jsonvalue import Json
from llmevents.values.message import Content, Image, ProviderPart, Text, Thinking


def read(body: Fields, turns: Turns) -> Json:
    body.expect("messages", "prompt", "model")  # A request with only a model loads that model.
    if system := body.get("system", str):
        turns.add("system", [Text(system)])
    for message in body.each("messages"):
        _read_message(message, turns)
    if prompt := _content(body, "prompt"):
        turns.add("user", prompt)
    options, think = body.within("options"), body.take("think", bool)
    return {
        "tools": tuple(map(tool_of, body.each("tools"))),
        "max_tokens": options.count("num_predict"),
        "temperature": options.number("temperature"),
        "thinking": body.take("think", str) if think is None else think,
        "output": body.take("format", dict) or None,
        "stop": options.strings("stop"),
        "buffered": body.take("stream", bool) is False,
    }


def _read_message(message: Fields, turns: Turns) -> None:
    role = message.need("role", str).lower()
    if role not in ("system", "user", "assistant", "tool"):
        # A model's template may have roles of its own, such as "control" and "document".
        turns.add("user", [ProviderPart("message", message.whole)])
        return
    content = _content(message, "content")
    if role == "assistant":
        thinking = [Thinking(text)] if (text := message.get("thinking", str)) else []
        calls = [call_of(call, turns) for call in message.each("tool_calls")]
        turns.add("assistant", [*thinking, *content, *calls], message.data())
    elif role == "tool":
        name = message.get("tool_name", str) or message.take("name", str)
        result = turns.result(message.get("tool_call_id", str), name, content)
        turns.add("tool", [result], message.data())
    else:
        turns.add("user" if role == "user" else "system", content, message.data())


def _content(holder: Fields, name: str) -> list[Content]:
    text = holder.get(name, str)
    content: list[Content] = [Text(text)] if text else []
    for position, image in enumerate(holder.get("images", list) or ()):
        if not isinstance(image, str):
            raise holder.fault("expected a string", f"images[{position}]")
        try:
            content.append(Image(data=parts.decode_base64(image)))
        except ValueError:
            content.append(ProviderPart("image", {"data": image}))
    return content
