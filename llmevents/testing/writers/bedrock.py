"""Writes a scripted reply in Bedrock's Converse format, which streams binary frames."""

import struct
from collections.abc import Iterator
from zlib import crc32

from llmevents import Text, Thinking, ToolCall
from llmevents.helpers import Json, dumps, given
from llmevents.testing.writers.script import SIGNATURE, Script, Scripted, Written, rest

CONTENT_TYPE = "application/vnd.amazon.eventstream"


def frame(name: str, payload: Json, kind: str = "event") -> bytes:
    """Encode one AWS event stream message: lengths, their CRC, headers, payload and a CRC."""
    fields = {f":{kind}-type": name, ":content-type": "application/json", ":message-type": kind}
    headers = b"".join(
        struct.pack(f">B{len(key)}sBH", len(key), key.encode(), 7, len(value)) + value.encode()
        for key, value in fields.items()
    )
    body = dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    message = prelude + struct.pack(">I", crc32(prelude)) + headers + body
    return message + struct.pack(">I", crc32(message))


KEEP_ALIVE = frame("keepAlive", {})


def stream(script: Script) -> Iterator[Written]:
    reply = whole(script)
    yield frame("messageStart", {"role": "assistant"}), ""
    for index, part in enumerate(script.parts):
        place = {"contentBlockIndex": index}
        if isinstance(part, ToolCall):
            start = {"toolUse": {"toolUseId": part.id, "name": part.name}}
            yield frame("contentBlockStart", {**place, "start": start}), ""
        for text in script.deltas(part):
            yield frame("contentBlockDelta", {**place, "delta": _delta(part, text)}), text
        if isinstance(part, Thinking):
            signature = {"reasoningContent": {"signature": SIGNATURE}}
            yield frame("contentBlockDelta", {**place, "delta": signature}), ""
        yield frame("contentBlockStop", place), ""
    yield frame("messageStop", {"stopReason": reply["stopReason"]}), ""
    yield frame("metadata", {"usage": reply["usage"], "metrics": reply["metrics"]}), ""


def whole(script: Script) -> Json:
    return {
        "output": {"message": {"role": "assistant", "content": list(map(_block, script.parts))}},
        "stopReason": script.wire_stop_reason(
            "end_turn", "tool_use", "max_tokens", "content_filtered"
        ),
        "usage": _usage(script),
        "metrics": {"latencyMs": 1},
    }


def error_body(message: str, status: int) -> Json:
    return {"message": message}


def error_frame(message: str) -> bytes:
    return frame("internalServerException", {"message": message}, "exception")


def _delta(part: Scripted, text: str) -> Json:
    if isinstance(part, Text):
        return {"text": text}
    if isinstance(part, Thinking):
        return {"reasoningContent": {"text": text}}
    return {"toolUse": {"input": text}}


def _block(part: Scripted) -> Json:
    if isinstance(part, Text):
        return {"text": part.text}
    if isinstance(part, Thinking):
        return {"reasoningContent": {"reasoningText": {"text": part.text, "signature": SIGNATURE}}}
    return {"toolUse": {"toolUseId": part.id, "name": part.name, "input": part.arguments}}


def _usage(script: Script) -> Json:
    usage = given(
        inputTokens=script.uncached_tokens,
        outputTokens=script.output_tokens,
        totalTokens=script.input_tokens + script.output_tokens,
        cacheReadInputTokens=script.cache_read_tokens,
        cacheWriteInputTokens=script.cache_write_tokens,
    )
    if (hour := script.cache_write_1h_tokens) is not None:
        usage["cacheDetails"] = [
            {"ttl": "1h", "inputTokens": hour},
            {"ttl": "5m", "inputTokens": rest(script.cache_write_tokens, hour)},
        ]
    return usage
