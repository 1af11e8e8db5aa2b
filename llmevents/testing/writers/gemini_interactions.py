"""Writes a scripted reply in the format of Gemini's Interactions API."""

from collections.abc import Iterator
from typing import Any

from llmevents import Text, Thinking, ToolCall
from llmevents.helpers import Json, dumps, given
from llmevents.testing.writers import gemini
from llmevents.testing.writers.script import SIGNATURE, Script, Scripted, Written, rest

error_body = gemini.error_body
CONTENT_TYPE = "text/event-stream"
KEEP_ALIVE = b": keep-alive\n\n"


def _event(kind: str, **fields: Any) -> bytes:
    return f"event: {kind}\ndata: {dumps({**fields, 'event_type': kind})}\n\n".encode()


def stream(script: Script) -> Iterator[Written]:
    opening = {"id": "v1_fake", "status": "in_progress", "model": script.model}
    yield _event("interaction.created", interaction=opening), ""
    for index, part in enumerate(script.parts):
        step = _step(part)
        start = step | {"arguments": {}} if isinstance(part, ToolCall) else {"type": step["type"]}
        yield _event("step.start", index=index, step=start), ""
        for text in script.deltas(part):
            yield _event("step.delta", index=index, delta=_delta(part, text)), text
        if isinstance(part, Thinking):
            signature = {"type": "thought_signature", "signature": SIGNATURE}
            yield _event("step.delta", index=index, delta=signature), ""
        yield _event("step.stop", index=index), ""
    ending = {name: value for name, value in whole(script).items() if name != "steps"}
    yield _event("interaction.completed", interaction=ending), ""


def whole(script: Script) -> Json:
    usage = given(
        total_input_tokens=script.input_tokens,
        total_cached_tokens=script.cache_read_tokens,
        total_output_tokens=rest(script.output_tokens, script.reasoning_tokens),
        total_thought_tokens=script.reasoning_tokens,
    )
    status = script.wire_stop_reason("completed", "requires_action", "incomplete", "safety")
    steps = list(map(_step, script.parts))
    reply = {"id": "v1_fake", "object": "interaction", "model": script.model, "status": status}
    return reply | {"steps": steps, "usage": usage}


def error_frame(message: str) -> bytes:
    return _event("error", error={"code": "internal", "message": message})


def _step(part: Scripted) -> Json:
    if isinstance(part, Text):
        return {"type": "model_output", "content": [_delta(part, part.text)]}
    if isinstance(part, Thinking):
        summary = [{"type": "text", "text": part.text}]
        return {"type": "thought", "summary": summary, "signature": SIGNATURE}
    return {"type": "function_call", "id": part.id, "name": part.name, "arguments": part.arguments}


def _delta(part: Scripted, text: str) -> Json:
    if isinstance(part, ToolCall):
        return {"type": "arguments_delta", "arguments": text}
    content = {"type": "text", "text": text}
    return content if isinstance(part, Text) else {"type": "thought_summary", "content": content}
