"""Writes a scripted reply in OpenAI's Chat Completions format."""

from collections.abc import Iterator

from llmevents import Text, Thinking, ToolCall
from llmevents.helpers import Json, given
from llmevents.testing.writers.script import Script, Written, content_of, sse

CONTENT_TYPE = "text/event-stream"
KEEP_ALIVE = b": keep-alive\n\n"


def stream(script: Script) -> Iterator[Written]:
    def chunk(delta: Json, finish: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
        return sse(_envelope(script, "chat.completion.chunk") | {"choices": [choice]})

    yield chunk({"role": "assistant", "content": ""}), ""
    index = 0
    for part in script.parts:
        if isinstance(part, ToolCall):
            yield chunk({"tool_calls": [{"index": index, **_call(part, "")}]}), ""
            for delta in script.deltas(part):
                fragment = {"index": index, "function": {"arguments": delta}}
                yield chunk({"tool_calls": [fragment]}), delta
            index += 1
        else:
            for delta in script.deltas(part):
                yield chunk({_field(part): delta}), delta
    yield chunk({}, _finish(script)), ""
    usage = {"choices": [], "usage": _usage(script)}
    yield sse(_envelope(script, "chat.completion.chunk") | usage), ""
    yield b"data: [DONE]\n\n", ""


def whole(script: Script) -> Json:
    message: Json = {"role": "assistant", "content": None}
    for part in script.parts:
        if isinstance(part, ToolCall):
            message.setdefault("tool_calls", []).append(_call(part, content_of(part)))
        else:
            message[_field(part)] = (message.get(_field(part)) or "") + part.text
    choice = {"index": 0, "message": message, "finish_reason": _finish(script)}
    return _envelope(script, "chat.completion") | {"choices": [choice], "usage": _usage(script)}


def error_body(message: str, status: int) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


def error_frame(message: str) -> bytes:
    return sse(error_body(message, 500))


def _envelope(script: Script, kind: str) -> Json:
    return {"id": "chatcmpl-fake", "object": kind, "created": 1, "model": script.model}


def _field(part: Text | Thinking) -> str:
    if isinstance(part, Thinking):
        return "reasoning_content"
    return "refusal" if part.refusal else "content"


def _call(call: ToolCall, arguments: str) -> Json:
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _finish(script: Script) -> str:
    return script.wire_stop_reason("stop", "tool_calls", "length", "content_filter")


def _usage(script: Script) -> Json:
    return given(
        prompt_tokens=script.input_tokens,
        completion_tokens=script.output_tokens,
        total_tokens=script.input_tokens + script.output_tokens,
        prompt_tokens_details=given(
            cached_tokens=script.cache_read_tokens, cache_write_tokens=script.cache_write_tokens
        ),
        completion_tokens_details=given(reasoning_tokens=script.reasoning_tokens),
    )
