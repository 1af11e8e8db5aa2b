"""Writes a scripted reply in Ollama's /api/chat format. Each tool call is sent in one frame."""

from collections.abc import Iterator, Sequence

from llmevents import Thinking, ToolCall
from llmevents.helpers import Json, dumps
from llmevents.testing.writers.script import Script, Scripted, Written, content_of, whole_arguments

CONTENT_TYPE = "application/x-ndjson"
KEEP_ALIVE = b"\n"


def stream(script: Script) -> Iterator[Written]:
    for part in script.parts:
        for text in [content_of(part)] if isinstance(part, ToolCall) else script.deltas(part):
            yield _line(_reply(script, [(part, text)]) | {"done": False}), text
    yield _line(_reply(script, []) | _ending(script)), ""


def whole(script: Script) -> Json:
    return _reply(script, [(part, content_of(part)) for part in script.parts]) | _ending(script)


def error_body(message: str, status: int) -> Json:
    return {"error": message}


def error_frame(message: str) -> bytes:
    return _line(error_body(message, 500))


def _line(data: Json) -> bytes:
    return f"{dumps(data)}\n".encode()


def _reply(script: Script, content: Sequence[tuple[Scripted, str]]) -> Json:
    message: Json = {"role": "assistant", "content": ""}
    for part, text in content:
        if isinstance(part, ToolCall):
            function = {"name": part.name, "arguments": whole_arguments(part)}
            message.setdefault("tool_calls", []).append({"id": part.id, "function": function})
        else:
            field = "thinking" if isinstance(part, Thinking) else "content"
            message[field] = message.get(field, "") + text
    return {"model": script.model, "created_at": "2026-01-01T00:00:00.000000Z", "message": message}


def _ending(script: Script) -> Json:
    return {
        "done": True,
        "done_reason": script.wire_stop_reason("stop", "stop", "length", "content_filter"),
        "prompt_eval_count": script.input_tokens,
        "eval_count": script.output_tokens,
    }
