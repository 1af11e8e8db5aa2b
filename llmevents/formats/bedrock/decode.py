"""Decodes Amazon Bedrock's ConverseStream events and non-streamed Converse replies.

A stream begins with `messageStart`. Each content block is a series of `contentBlockDelta` events
and a `contentBlockStop`, which share a `contentBlockIndex`; some blocks, such as tool calls, also
have a `contentBlockStart`. `messageStop` has the stop reason. `metadata` has the usage, and serves
as the end marker when it follows the stop reason. An event's name is the name of its frame or, from
boto3, the only key of an object that wraps it.

The block's index is its key in the assembler, and the key inside `start` or `delta` gives its kind.
`text` goes to `Assembler.text`, `reasoningContent` to `prose` and `annotate`, `toolUse` to `call`,
and `citation` to `cite_text`. Other kinds, and tool calls that the server runs, collect in
`PendingParts` and are emitted whole when they stop.
"""

from typing import Any

import attrs
import msgspec

from llmevents.engine.assembler import Assembler
from llmevents.formats.decoder import (
    Decoder,
    SplitInputUsage,
    Wire,
    count,
    is_blank,
    string,
    tier_of,
    to_citation,
    total,
)
from llmevents.formats.pending import PendingParts
from llmevents.values.jsonvalue import Json, dumps


class _Event(Wire, rename="camel"):
    content_block_index: int | None = None
    start: Json | None = None
    delta: Json | None = None
    stop_reason: str | None = None
    usage: Json | None = None
    service_tier: Json | None = None
    performance_config: Json | None = None
    # boto3 wraps each event as `{name: event}`. `_EVENTS` is built from the fields typed `Any`, so
    # no other field may have that type.
    message_start: Any = None
    content_block_start: Any = None
    content_block_delta: Any = None
    content_block_stop: Any = None
    message_stop: Any = None
    metadata: Any = None


class _ToolUse(Wire, rename="camel"):
    tool_use_id: str | None = None
    name: str | None = None
    type: str | None = None
    input: Any = None


class _Reasoning(Wire, rename="camel"):
    text: str | None = None
    signature: str | None = None
    redacted_content: str | None = None
    reasoning_text: "_Reasoning | None" = None


class _Cited(Wire):
    content: list[Json] | None = None
    citations: list[Json] | None = None


# This maps each event name to its field of `_Event`, such as "messageStop" to "message_stop".
_EVENTS = {
    field.encode_name: field.name for field in msgspec.structs.fields(_Event) if field.type is Any
}
# These are the kinds of provider part that `Policy.strict_blocks` accepts.
_PROVIDER_BLOCKS = ("toolUse", "toolResult", "image", "audio", "video", "document", "searchResult")


class BedrockDecoder(Decoder[_Event]):
    wire = _Event
    may_omit_finish = False
    content_fields = ("delta", "contentBlockDelta.delta", "output")

    def __init__(self, assembler: Assembler) -> None:
        super().__init__(assembler)
        self._usage = SplitInputUsage(assembler)
        self._pending = PendingParts(assembler)

    @staticmethod
    def recognises(name: str, frame: Json) -> bool:
        wrapped = len(frame) == 1 and next(iter(frame)) in _EVENTS.keys() - {"metadata"}
        return name in _EVENTS or wrapped or {"output", "stopReason"} <= frame.keys()

    @staticmethod
    def owns(name: str) -> bool:
        return name in _EVENTS

    def read_reply(self, body: Json) -> bool:
        output = body.get("output")
        if not isinstance(output, dict) or not isinstance(output.get("message"), dict):
            return False
        blocks = msgspec.convert(output["message"].get("content") or [], list[Json])
        for index, block in enumerate(blocks):
            self._read_whole_block(index, block)
            self._stop(index)
        ending = msgspec.convert(
            {
                key: body.get(key)
                for key in ("stopReason", "usage", "serviceTier", "performanceConfig")
            },
            _Event,
        )
        self.read("messageStop", ending)
        self.read("metadata", ending)
        return True

    def read(self, name: str, frame: _Event) -> None:
        if name not in _EVENTS:
            for inner, field in _EVENTS.items():
                if getattr(frame, field) is not None:
                    self.read(inner, msgspec.convert(getattr(frame, field), _Event))
            return
        self.attempt.saw_reply = True
        index = frame.content_block_index
        if name == "contentBlockDelta":
            delta = frame.delta or {}
            for kind, value in (delta if len(delta) == 1 else _in_use(delta)).items():
                self._read_delta(index, kind, value)
        elif name == "contentBlockStart":
            self._pending.close(index)
            self.assembler.renew(index)
            for kind, value in _in_use(frame.start or {}).items():
                self._start(index, kind, value)
        elif name == "contentBlockStop":
            self._stop(index)
        elif name == "messageStop" and frame.stop_reason:
            self._pending.close_all()
            self.assembler.finish_reason(frame.stop_reason)
            self.assembler.content_closed()
        elif name == "metadata":
            self._read_usage(frame.usage)
            tier, speed = frame.service_tier or {}, frame.performance_config or {}
            self.assembler.usage(tier=tier_of(tier.get("type"), speed.get("latency")))
            if self.attempt.finish is not None:
                self.assembler.end_marker()

    def on_accepted_end(self) -> None:
        self._pending.close_all()

    def _start(self, index: int | None, kind: str, value: object) -> None:
        if kind == "toolUse":
            use = msgspec.convert(value, _ToolUse)
            if use.type != "server_tool_use":
                self.assembler.call(index, use.tool_use_id or "", use.name or "")
                self.assembler.annotate_call(
                    index, snapshot="" if use.input is None else dumps(use.input)
                )
                return
        if value is not None:
            data = value if isinstance(value, dict) else {"value": value}
            self._pending.open(index, kind, data, known=kind in _PROVIDER_BLOCKS)

    def _stop(self, index: int | None) -> None:
        self._pending.close(index)
        self.assembler.close_block(index)

    def _read_delta(self, index: int | None, kind: str, value: Any) -> None:
        assembler = self.assembler
        if kind == "text":
            assembler.text(
                value if type(value) is str else msgspec.convert(value or "", str), index
            )
        elif value is None:
            return
        elif kind == "toolUse":
            text = value.get("input") if type(value) is dict else None
            if type(text) is not str:
                text = msgspec.convert(msgspec.convert(value, Json).get("input") or "", str)
            if index in self._pending:
                self._pending.add_input(index, text)
            else:
                assembler.call(index, "", "", text)
        elif kind == "reasoningContent":
            self._read_reasoning(index, msgspec.convert(value, _Reasoning))
        elif kind == "citation":
            self._cite(index, msgspec.convert(value, Json))
        elif index in self._pending:
            self._pending.merge(index, value if isinstance(value, dict) else {"content": value})
        else:
            self._start(index, kind, value)

    def _read_reasoning(self, index: int | None, reasoning: _Reasoning) -> None:
        if reasoning.reasoning_text and not is_blank(reasoning.reasoning_text):
            reasoning = reasoning.reasoning_text
        self.assembler.prose("thinking", reasoning.text or "", index)
        if reasoning.signature:
            self.assembler.annotate("thinking", index, signature=reasoning.signature)
        if reasoning.redacted_content:
            self.assembler.annotate("thinking", index, redacted=reasoning.redacted_content)

    def _cite(self, index: int | None, data: Json) -> None:
        location, quoted = data.get("location"), data.get("sourceContent")
        citation = to_citation(data, location.get("web") if isinstance(location, dict) else None)
        text = "".join(string(q.get("text")) for q in msgspec.convert(quoted or [], list[Json]))
        self.assembler.cite_text(attrs.evolve(citation, text=text or None), index)

    def _read_whole_block(self, index: int, block: Json) -> None:
        """Read one content block of a non-streamed reply."""
        for kind, value in _in_use(block).items():
            if kind == "citationsContent":
                cited = msgspec.convert(value, _Cited)
                self.assembler.text(
                    "".join(string(c.get("text")) for c in cited.content or ()), index
                )
                for citation in cited.citations or ():
                    self._cite(index, citation)
            elif kind == "toolUse":
                self._start(index, kind, value)
            else:
                self._read_delta(index, kind, value)

    def _read_usage(self, usage: Json | None) -> None:
        self._usage.report(
            count(usage, "inputTokens"),
            count(usage, "cacheReadInputTokens"),
            count(usage, "cacheWriteInputTokens"),
            output_tokens=count(usage, "outputTokens"),
            cache_write_1h_tokens=_written_for_an_hour((usage or {}).get("cacheDetails")),
        )


def _in_use(union: Json) -> Json:
    """A block, a start or a delta has one member. Return it without any blank ones beside it."""
    if len(union) == 1:
        return union
    return {kind: value for kind, value in union.items() if not is_blank(value)}


def _written_for_an_hour(details: object) -> int | None:
    """`cacheDetails` has an entry for each lifetime that was written, so a missing one is zero."""
    if not isinstance(details, list) or not details:
        return None
    hourly = [entry for entry in details if isinstance(entry, dict) and entry.get("ttl") == "1h"]
    return total(*(count(entry, "inputTokens") for entry in hourly)) if hourly else 0
