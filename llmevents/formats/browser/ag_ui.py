"""Reads what an AG-UI client posts, a `RunAgentInput`.

The client has a message for each block of text or reasoning, so neighbours are joined into one
reply. Its `tools` are the functions that the page can run. Its `context` and `state` stay in
`extra_body`: whether a model sees them is for the application to decide.
"""

import attrs

from llmevents.formats import parts
from llmevents.formats.browser import untrusted
from llmevents.formats.encoding import given
from llmevents.formats.fields import Fields
from llmevents.formats.turns import Turns
from llmevents.values import media
from llmevents.values.jsonvalue import Json
from llmevents.values.message import Content, Image, Part, Role, Text, Thinking, ToolCall
from llmevents.values.outcome import StopReason

_ROLES = ("user", "assistant", "tool", "reasoning", "activity")
_MEDIA = ("image", "audio", "video", "document")


@attrs.define
class _Turn:
    """A message, and the results of its calls. `kept` has the unread fields of each source."""

    role: Role
    id: str | None
    parts: list[Part] = attrs.Factory(list)
    kept: list[Json] = attrs.Factory(list)
    results: list["_Turn"] = attrs.Factory(list)
    cut_off: StopReason | None = None


def read(body: Fields, turns: Turns) -> Json:
    body.expect("messages")
    found: list[_Turn] = []
    callers: dict[str, _Turn] = {}  # This is the reply that has each call, by the call's id.
    for message in body.each("messages"):
        role, id = untrusted.role_of(message, *_ROLES), message.take("id", str)
        if role == "tool":
            # A tool may end after a later reply has begun, but its result must follow its call.
            caller = callers.get(str(message.peek("toolCallId")))
            turn = _Turn("tool", id, [_result(message, turns)])
            (caller.results if caller else found).append(turn)
        elif role == "user":
            message.expect("content")
            found.append(turn := _Turn("user", id, [*message.content("content", _content)]))
        else:
            if not found or not _is_open_reply(found[-1]):
                found.append(_Turn("assistant", id))
            turn, said = found[-1], _reply_parts(message, role, turns)
            turn.parts += said
            callers |= {part.id: turn for part in said if isinstance(part, ToolCall)}
            if _metadata(message).get("complete") is False:
                turn.cut_off = StopReason.CANCELLED
        if rest := message.rest():
            turn.kept.append(rest)
    for turn in (each for first in found for each in (first, *first.results)):
        data = given(extra=given(messages=turn.kept))
        turns.add(turn.role, turn.parts, data, id=turn.id, cut_off=turn.cut_off)
    tools = body.each("tools")
    return {"tools": tuple(parts.function_tool(t, t, t.take("parameters", dict)) for t in tools)}


def _is_open_reply(turn: _Turn) -> bool:
    """Whether the next text or reasoning belongs to this reply. Calls are the last of a reply."""
    has_calls = bool(turn.parts) and isinstance(turn.parts[-1], ToolCall)
    return turn.role == "assistant" and not (has_calls and turn.results) and not turn.cut_off


def _metadata(message: Fields) -> Json:
    metadata = message.peek("metadata")
    return metadata if isinstance(metadata, dict) else {}


def _reply_parts(message: Fields, role: str, turns: Turns) -> list[Part]:
    if role == "activity":  # It is only for display.
        return []
    text = message.get("content", str)
    if role == "reasoning":
        return [Thinking(text or "")]
    said: list[Part] = [Text(text)] if text else []
    for call in message.each("toolCalls"):
        function = call.child("function")
        name, arguments = function.need("name", str), function.pop("arguments")
        call.take("type", str)
        id = turns.call_id(call.need("id", str), name)
        said.append(parts.function_call(id, name, arguments, call.data()))
    return said


def _result(message: Fields, turns: Turns) -> Part:
    id, content = message.need("toolCallId", str), message.content("content", _content)
    error = message.get("error", str)
    if error and Text(error) not in content:
        content = (
            [*content, Text(f"\n{error}")] if content not in ([], [Text("")]) else [Text(error)]
        )
    is_error = bool(error) or _metadata(message).get("outcome") in (
        "error",
        "denied",
        "cancelled",
        "unknown",
    )
    return turns.result(id, None, content, is_error=is_error)


def _content(part: Fields) -> Content:
    kind = part.one_of("type", {kind: kind for kind in ("text", *_MEDIA, "binary")})
    if kind == "text":
        return Text(part.need("text", str), provider_data=part.data())
    name = part.take("filename", str)
    if kind == "binary":  # This is how clients before 1.0 send any file.
        part.expect("url", "data")
        media_type, encoded = part.get("mimeType", str), part.get("data", str)
        url = None if encoded else part.get("url", str)
        return untrusted.attachment(part, media_type, name, url=url, encoded=encoded or None)
    source = part.child("source")
    if source.peek("type") == "file":
        raise source.fault("a browser may not name a file that was uploaded to a provider")
    how = source.one_of("type", {"url": "url", "data": "encoded"})
    media_type, value = source.get("mimeType", str), source.need("value", str)
    file = untrusted.attachment(part, media_type, name, **{how: value})
    if kind == "image" and file.url and media.kind_of(file.media_type) != "image":
        return Image(url=file.url, provider_data=file.provider_data | given(filename=name))
    return file
