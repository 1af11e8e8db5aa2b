"""Decodes the Anthropic Messages API, streamed or not.

A stream is a series of server-sent events. `message_start` has the id, the model and the first
usage counts. Each content block is then a `content_block_start`, any number of
`content_block_delta` events and a `content_block_stop`, which share an `index`. `message_delta` has
the stop reason and more usage, and `message_stop` is the end marker. An `error` event may come at
any point.

The block's index is its key in the assembler. Text goes to `Assembler.text`, thinking to `prose`,
signatures and redacted thinking to `annotate`, and `tool_use` blocks to `call`. Any other block,
such as a tool call that the server runs, collects in `PendingParts` and is emitted whole when it
stops. A non-streamed reply has the shape of the message in `message_start`, and is read by the same
code.
"""

from typing import Any

import msgspec

from llmevents.engine.assembler import Assembler
from llmevents.formats.decoder import (
    Decoder,
    SplitInputUsage,
    Wire,
    count,
    first,
    is_blank,
    stated_cost,
    string,
    tier_of,
    to_citation,
    total,
)
from llmevents.formats.pending import PendingParts
from llmevents.values.errors import malformed
from llmevents.values.jsonvalue import Json, dumps, fix_surrogates
from llmevents.values.outcome import AdvisorUsage


class _Delta(Wire):
    type: str = ""
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    signature: str | None = None
    citation: Json | None = None
    stop_reason: str | None = None
    container: Any = None


class _Block(Wire):
    type: str
    text: str | None = None
    citations: list[Json] | None = None
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None


class _Message(Wire):
    id: Any = None
    model: Any = None
    content: list[Json] | None = None
    stop_reason: str | None = None
    usage: Json | None = None
    container: Any = None
    error: Any = None


class _Event(Wire):
    type: str = ""
    index: int | None = None
    delta: Any = None
    content_block: Any = None
    message: Any = None
    usage: Any = None
    incomplete: Any = None
    error: Any = None
    request_id: Any = None


_EVENTS = {
    *("message_start", "message_delta", "message_stop"),
    *("content_block_start", "content_block_delta", "content_block_stop"),
}
# These block types become text, thinking or tool calls. All others become provider parts.
_OWN_BLOCKS = {"text", "thinking", "redacted_thinking", "tool_use"}
# `Policy.strict_blocks` accepts these provider parts, and any whose type ends in `_tool_result`.
_PROVIDER_BLOCKS = {
    *("server_tool_use", "mcp_tool_use", "mcp_tool_listing"),
    *("container_upload", "compaction", "fallback"),
}
# Any other field of a `tool_use` block is kept in the call's provider data, to be sent back.
_CALL_FIELDS = ("type", "id", "name", "input")
# Every later count is added to these steps, so a bound keeps the work linear.
_TIERS = ("service_tier", "speed", "inference_geo")
_MAX_COMPACTIONS = 100
_SECOND_MESSAGE = "a second message begins inside the first"


class AnthropicDecoder(Decoder[_Event]):
    wire = _Event
    # Some proxies add a `message_stop` of their own to a stream that has broken off.
    may_omit_finish = False
    content_fields = ("delta", "content_block", "content", "message.content", "completion")

    def __init__(self, assembler: Assembler) -> None:
        super().__init__(assembler)
        self._usage = SplitInputUsage(assembler)
        self._pending = PendingParts(assembler)
        # This is the stop reason in `message_start` or in a non-streamed reply. It is used at the
        # end, if no `message_delta` gave one.
        self._stop_at_start: str | None = None
        # These are the index of the latest block, and whether `message_start` has come again since.
        self._last_index = -1
        self._start_repeated = False
        # These are the compaction steps among `usage.iterations`.
        self._compactions: list[Json] = []

    @staticmethod
    def recognises(name: str, frame: Json) -> bool:
        return (string(frame.get("type")) or name) in _EVENTS or (
            frame.get("type") == "message" and "content" in frame
        )

    @staticmethod
    def owns(name: str) -> bool:
        return name in _EVENTS

    def read_reply(self, body: Json) -> bool:
        if body.get("type", "message") != "message" or not isinstance(body.get("content"), list):
            return False
        self._read_message(body)
        self._finish(self._stop_at_start)
        return True

    def read(self, name: str, frame: _Event) -> None:
        kind = frame.type or name
        if kind == "content_block_delta":
            self._read_delta(frame.index, frame.delta)
        elif kind == "content_block_start":
            self._start_block(frame.index, msgspec.convert(frame.content_block, Json))
        elif kind == "content_block_stop":
            self._stop_block(frame.index, withdrawn=frame.incomplete is True)
        elif kind == "message_start":
            self._read_message(frame.message)
        elif kind == "message_delta":
            delta = msgspec.convert(frame.delta or {}, _Delta)
            self._finish(delta.stop_reason)
            self._read_container(delta.container)
            self._read_usage(frame.usage)
        elif kind == "message_stop":
            self._end()
        elif kind == "error" or frame.error or (not kind and isinstance(frame.message, str)):
            self.fail(msgspec.structs.asdict(frame))
        if frame.error and kind in _EVENTS and not is_blank(frame.error):
            self.fail({"error": frame.error})

    def _end(self) -> None:
        if self.attempt.finish is None:
            self._finish(self._stop_at_start)
        self.assembler.end_marker()

    def on_accepted_end(self) -> None:
        self._pending.close_all()

    def _read_message(self, body: object) -> None:
        """Read a non-streamed reply, or the message in `message_start`, which may be whole too."""
        message = msgspec.convert(body, _Message)
        if self.assembler.has_content:
            if message.content or not message.id or message.id != self.attempt.id:
                raise malformed(_SECOND_MESSAGE)
            self._start_repeated = True  # Some gateways send the same `message_start` twice.
            return
        self.attempt.saw_reply = True
        self.identify(message.id, message.model)
        self._read_container(message.container)
        self._read_usage(message.usage)
        for index, block in enumerate(message.content or ()):
            self._start_block(index, block)
            self._stop_block(index)
        self._stop_at_start = message.stop_reason
        if not is_blank(message.error):
            self.fail({"error": message.error})

    def _read_container(self, container: object) -> None:
        if isinstance(container, dict) and (id := string(container.get("id"))):
            self.assembler.annotate_reply(container=id)

    def _start_block(self, index: int | None, data: Json) -> None:
        assembler, kind = self.assembler, msgspec.convert(data.get("type"), str)
        self.attempt.saw_reply = True
        if self._start_repeated and (index or 0) <= self._last_index:
            # The blocks begin again too, so the reply was restarted, and would be there twice.
            raise malformed(_SECOND_MESSAGE)
        self._last_index, self._start_repeated = index or 0, False
        self._pending.close(index)
        assembler.renew(index)
        if kind not in _OWN_BLOCKS:
            known = kind in _PROVIDER_BLOCKS or kind.endswith("_tool_result")
            self._pending.open(index, kind, data, known=known)
            # A `fallback` block means that another model has taken over the reply.
            if kind == "fallback" and isinstance(data.get("to"), dict):
                self.identify(None, data["to"].get("model"))
            return
        block = msgspec.convert(data, _Block)
        if kind == "text":
            assembler.text(block.text or "", index)
            for citation in block.citations or ():
                assembler.cite_text(to_citation(citation), index)
        elif kind == "thinking":
            assembler.annotate("thinking", index, **_signed(block.signature))
            assembler.prose("thinking", block.thinking or "", index)
        elif kind == "redacted_thinking":
            assembler.annotate("thinking", index, redacted=data.get("data"))
        else:
            assembler.call(index, block.id or "", block.name or "")
            extra = {key: value for key, value in data.items() if key not in _CALL_FIELDS}
            snapshot = "" if data.get("input") in (None, {}, "") else dumps(data["input"])
            assembler.annotate_call(index, snapshot=snapshot, **({"block": extra} if extra else {}))

    def _read_delta(self, index: int | None, data: object) -> None:
        assembler = self.assembler
        self.attempt.saw_reply = True
        # Text and argument deltas are the most common, so they skip conversion to a struct.
        if type(data) is dict and not self._pending:
            if type(text := data.get("text")) is str and text:
                assembler.text(text, index)
                return
            if type(text := data.get("partial_json")) is str and text:
                assembler.call(index, "", "", text)
                return
        delta = msgspec.convert(data, _Delta)
        if index in self._pending:
            if delta.partial_json:
                self._pending.add_input(index, delta.partial_json)
            elif isinstance(data, dict) and delta.type != "input_json_delta":
                self._pending.merge(index, {k: v for k, v in data.items() if k != "type"})
        elif delta.text:
            assembler.text(delta.text, index)
        elif delta.partial_json:
            assembler.call(index, "", "", delta.partial_json)
        elif delta.thinking or delta.signature:
            assembler.prose("thinking", delta.thinking or "", index)
            if delta.signature:  # Some gateways put it on a `thinking_delta`.
                assembler.annotate("thinking", index, signature=delta.signature)
        elif delta.type == "signature_delta":
            # An empty signature must not replace a real one.
            signed = assembler.annotate("thinking", index)
            assert signed is not None
            signed.setdefault("signature", "")
        elif delta.citation:
            assembler.cite_text(to_citation(delta.citation), index)

    def _stop_block(self, index: int | None, withdrawn: bool = False) -> None:
        self._pending.close(index, withdrawn=withdrawn)
        self.assembler.close_block(index, withdrawn=withdrawn)

    def _finish(self, word: str | None) -> None:
        if word:
            self.attempt.saw_reply = True
            self._pending.close_all()
            self.assembler.finish_reason(word)
            self.assembler.content_closed()

    def _read_usage(self, usage: object) -> None:
        """Report the top-level counts plus any compaction steps, which they leave out."""
        if not usage:
            return
        if listed := _iterations(usage, "compaction"):
            self._compactions = listed[:_MAX_COMPACTIONS]
        steps = _iterations(usage, "message") if listed else []

        def billed(*path: str) -> int | None:
            own = first(count(usage, *path), total(*(count(step, *path) for step in steps)))
            if not (own or listed):
                return own  # A later frame that omits or blanks a count leaves the sum as it is.
            return total(own, *(count(step, *path) for step in self._compactions))

        self._usage.report(
            billed("input_tokens"),
            billed("cache_read_input_tokens"),
            billed("cache_creation_input_tokens"),
            output_tokens=billed("output_tokens"),
            reasoning_tokens=billed("output_tokens_details", "thinking_tokens"),
            cache_write_1h_tokens=billed("cache_creation", "ephemeral_1h_input_tokens"),
            cost=stated_cost(usage),
            tier=tier_of(*map(usage.get, _TIERS)) if isinstance(usage, dict) else None,
            advisors=tuple(map(_advisor, _iterations(usage, "advisor_message")[:_MAX_COMPACTIONS])),
        )


def _advisor(step: Json) -> AdvisorUsage:
    read = count(step, "cache_read_input_tokens") or 0
    written = count(step, "cache_creation_input_tokens") or 0
    return AdvisorUsage(
        model=fix_surrogates(string(step.get("model"))[:200]) or None,
        input_tokens=(count(step, "input_tokens") or 0) + read + written,
        output_tokens=count(step, "output_tokens") or 0,
        cache_read_tokens=read,
        cache_write_tokens=written,
        cache_write_1h_tokens=count(step, "cache_creation", "ephemeral_1h_input_tokens") or 0,
    )


def _iterations(usage: object, kind: str) -> list[Json]:
    steps = usage.get("iterations") if isinstance(usage, dict) else None
    if not isinstance(steps, list):
        return []
    return [step for step in steps if isinstance(step, dict) and step.get("type") == kind]


def _signed(signature: str | None) -> dict[str, str]:
    return {"signature": signature} if signature else {}
