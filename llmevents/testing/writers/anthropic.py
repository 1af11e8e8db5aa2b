"""Writes a scripted reply in Anthropic's Messages format."""

from collections.abc import Iterator
from typing import Any

from llmevents import Text, Thinking
from llmevents.helpers import Json, given
from llmevents.testing.writers.script import SIGNATURE, Script, Scripted, Written, rest, sse

CONTENT_TYPE = "text/event-stream"
KEEP_ALIVE = sse({"type": "ping"}, named=True)

# For each type of block: the type of its deltas, and the field that holds a delta's text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}
_ERRORS = {401: "authentication", 404: "not_found", 429: "rate_limit", 529: "overloaded"}


def _event(kind: str, **fields: Any) -> bytes:
    return sse({"type": kind, **fields}, named=True)


def stream(script: Script) -> Iterator[Written]:
    usage = _input_usage(script) | {"output_tokens": 1}
    opening: Json = whole(script) | {"content": [], "stop_reason": None, "usage": usage}
    yield _event("message_start", message=opening), ""
    for index, part in enumerate(script.parts):
        block = _block(part)
        blank = {"text": "", "thinking": "", "signature": "", "input": {}}
        start = {key: blank.get(key, value) for key, value in block.items()}
        yield _event("content_block_start", index=index, content_block=start), ""
        kind, field = _DELTAS[block["type"]]
        for text in script.deltas(part):
            yield (
                _event("content_block_delta", index=index, delta={"type": kind, field: text}),
                text,
            )
        if isinstance(part, Thinking):
            signature = {"type": "signature_delta", "signature": SIGNATURE}
            yield _event("content_block_delta", index=index, delta=signature), ""
        yield _event("content_block_stop", index=index), ""
    delta = {"stop_reason": _finish(script), "stop_sequence": None}
    yield _event("message_delta", delta=delta, usage=_output_usage(script)), ""
    yield _event("message_stop"), ""


def whole(script: Script) -> Json:
    return {
        "id": "msg_fake",
        "type": "message",
        "role": "assistant",
        "model": script.model,
        "content": [_block(part) for part in script.parts],
        "stop_reason": _finish(script),
        "stop_sequence": None,
        "usage": _input_usage(script) | _output_usage(script),
    }


def error_body(message: str, status: int) -> Json:
    kind = _ERRORS.get(status, "api" if status >= 500 else "invalid_request")
    return {"type": "error", "error": {"type": f"{kind}_error", "message": message}}


def error_frame(message: str) -> bytes:
    return sse(error_body(message, 500), named=True)


def _block(part: Scripted) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if isinstance(part, Thinking):
        return {"type": "thinking", "thinking": part.text, "signature": SIGNATURE}
    return {"type": "tool_use", "id": part.id, "name": part.name, "input": part.arguments}


def _finish(script: Script) -> str:
    return script.wire_stop_reason("end_turn", "tool_use", "max_tokens", "refusal")


def _input_usage(script: Script) -> Json:
    usage = given(
        input_tokens=script.uncached_tokens,
        cache_read_input_tokens=script.cache_read_tokens,
        cache_creation_input_tokens=script.cache_write_tokens,
    )
    if (hour := script.cache_write_1h_tokens) is not None:
        usage["cache_creation"] = {
            "ephemeral_5m_input_tokens": rest(script.cache_write_tokens, hour),
            "ephemeral_1h_input_tokens": hour,
        }
    return usage


def _output_usage(script: Script) -> Json:
    details = given(thinking_tokens=script.reasoning_tokens)
    return given(output_tokens=script.output_tokens, output_tokens_details=details)
