"""Writes a scripted reply in Gemini's format. Each tool call is sent whole, in one frame."""

from collections.abc import Iterator

from llmevents import Thinking, ToolCall
from llmevents.helpers import Json, dumps, given
from llmevents.testing.writers.script import (
    SIGNATURE,
    Script,
    Scripted,
    Written,
    content_of,
    rest,
    whole_arguments,
)

CONTENT_TYPE = "text/event-stream"
KEEP_ALIVE = b": keep-alive\r\n\r\n"

_STATUSES = {400: "INVALID_ARGUMENT", 401: "UNAUTHENTICATED", 429: "RESOURCE_EXHAUSTED"}


def stream(script: Script) -> Iterator[Written]:
    for part in script.parts:
        for text in [content_of(part)] if isinstance(part, ToolCall) else script.deltas(part):
            yield _frame(_reply(script, [_part(script, part, text)], {})), text
    yield _frame(_reply(script, [{"text": ""}], _ending(script))), ""


def whole(script: Script) -> Json:
    parts = [_part(script, part, content_of(part)) for part in script.parts]
    return _reply(script, parts, _ending(script))


def error_body(message: str, status: int) -> Json:
    return {
        "error": {"code": status, "message": message, "status": _STATUSES.get(status, "INTERNAL")}
    }


def error_frame(message: str) -> bytes:
    return _frame(error_body(message, 500))


def _frame(data: Json) -> bytes:
    return f"data: {dumps(data)}\r\n\r\n".encode()


def _part(script: Script, part: Scripted, text: str) -> Json:
    if not isinstance(part, ToolCall):
        return {"text": text, "thought": True} if isinstance(part, Thinking) else {"text": text}
    call = {"functionCall": {"id": part.id, "name": part.name, "args": whole_arguments(part)}}
    first = next(other for other in script.parts if isinstance(other, ToolCall))
    return {**call, "thoughtSignature": SIGNATURE} if part is first else call


def _ending(script: Script) -> Json:
    return {"finishReason": script.wire_stop_reason("STOP", "STOP", "MAX_TOKENS", "SAFETY")}


def _reply(script: Script, parts: list[Json], ending: Json) -> Json:
    written = script.output_tokens if ending else 1
    thoughts = script.reasoning_tokens if ending else None
    return {
        "candidates": [{"content": {"parts": parts, "role": "model"}, "index": 0, **ending}],
        "usageMetadata": given(
            promptTokenCount=script.input_tokens,
            candidatesTokenCount=rest(written, thoughts),
            totalTokenCount=script.input_tokens + written,
            cachedContentTokenCount=script.cache_read_tokens,
            thoughtsTokenCount=thoughts,
        ),
        "modelVersion": script.model,
        "responseId": "fake",
    }
