"""Writes a scripted reply in OpenAI's Responses format."""

from collections.abc import Iterator
from typing import Any

from llmevents import Text, Thinking
from llmevents.helpers import Json
from llmevents.testing.writers import openai_chat
from llmevents.testing.writers.script import SIGNATURE, Script, Scripted, Written, content_of, sse

CONTENT_TYPE = "text/event-stream"
KEEP_ALIVE = openai_chat.KEEP_ALIVE
error_body = openai_chat.error_body

# For each type of content: the prefix of its events' names, and the field that holds its full text.
_STEMS = {
    "output_text": ("output_text", "text"),
    "refusal": ("refusal", "refusal"),
    "summary_text": ("reasoning_summary_text", "text"),
}


def stream(script: Script) -> Iterator[Written]:
    for number, (kind, fields) in enumerate(_events(script)):
        event = {"type": f"response.{kind}", "sequence_number": number, **fields}
        yield sse(event, named=True), fields.get("delta", "")


def whole(script: Script) -> Json:
    reason = script.wire_stop_reason(
        "completed", "completed", "max_output_tokens", "content_filter"
    )
    usage = {
        "input_tokens": script.input_tokens,
        "input_tokens_details": {
            "cached_tokens": script.cache_read_tokens or 0,
            "cache_write_tokens": script.cache_write_tokens or 0,
        },
        "output_tokens": script.output_tokens,
        "output_tokens_details": {"reasoning_tokens": script.reasoning_tokens or 0},
        "total_tokens": script.input_tokens + script.output_tokens,
    }
    return {
        "id": "resp_fake",
        "object": "response",
        "created_at": 1,
        "model": script.model,
        "status": "completed" if reason == "completed" else "incomplete",
        "incomplete_details": None if reason == "completed" else {"reason": reason},
        "output": [_item(index, part) for index, part in enumerate(script.parts)],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": usage,
    }


def error_frame(message: str) -> bytes:
    error = {"type": "error", "code": "server_error", "message": message, "param": None}
    return sse(error | {"sequence_number": 0}, named=True)


def _events(script: Script) -> Iterator[tuple[str, Json]]:
    response = whole(script)
    opening: Json = {
        "status": "in_progress",
        "incomplete_details": None,
        "output": [],
        "usage": None,
    }
    yield "created", {"response": response | opening}
    for index, (part, item) in enumerate(zip(script.parts, response["output"], strict=True)):
        blank: Json = {"content": [], "summary": [], "arguments": "", "status": "in_progress"}
        added = {key: blank.get(key, value) for key, value in item.items()}
        yield "output_item.added", {"output_index": index, "item": added}
        place = {"item_id": item["id"], "output_index": index}
        yield from _content_events(item, place, script.deltas(part))
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}


def _content_events(item: Json, place: Json, deltas: list[str]) -> Iterator[tuple[str, Json]]:
    if item["type"] == "function_call":
        yield from (("function_call_arguments.delta", place | {"delta": d}) for d in deltas)
        done = {"name": item["name"], "arguments": item["arguments"]}
        yield "function_call_arguments.done", place | done
        return
    reasoning = item["type"] == "reasoning"
    (part,) = item["summary" if reasoning else "content"]
    stem, field = _STEMS[part["type"]]
    bracket = "reasoning_summary_part" if reasoning else "content_part"
    place = place | {"summary_index" if reasoning else "content_index": 0}
    extra: dict[str, Any] = {"logprobs": []} if stem == "output_text" else {}
    yield f"{bracket}.added", place | {"part": part | {field: ""}}
    yield from ((f"{stem}.delta", place | extra | {"delta": delta}) for delta in deltas)
    yield f"{stem}.done", place | extra | {field: part[field]}
    yield f"{bracket}.done", place | {"part": part}


def _item(index: int, part: Scripted) -> Json:
    if isinstance(part, Thinking):
        summary = [{"type": "summary_text", "text": part.text}]
        return {
            "type": "reasoning",
            "id": f"rs_{index}",
            "summary": summary,
            "encrypted_content": SIGNATURE,
        }
    if isinstance(part, Text):
        text: Json = {"type": "output_text", "text": part.text, "annotations": []}
        content = {"type": "refusal", "refusal": part.text} if part.refusal else text
        fields: Json = {
            "type": "message",
            "id": f"msg_{index}",
            "role": "assistant",
            "content": [content],
            **({"phase": "commentary"} if part.commentary else {}),
        }
    else:
        call = {"call_id": part.id, "name": part.name, "arguments": content_of(part)}
        fields = {"type": "function_call", "id": f"fc_{index}", **call}
    return fields | {"status": "completed"}
