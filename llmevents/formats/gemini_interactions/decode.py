"""Decodes Gemini's Interactions API, streamed or not.

A reply is a list of steps. In a stream each is a `step.start`, any number of `step.delta` events
and a `step.stop`, which share an `index`. `interaction.completed` has the final status and the
usage, and is the end marker. A non-streamed reply is the same interaction, with its `steps`.

The step's index is its key in the assembler. Steps that the server runs itself, and output other
than text, become provider parts.
"""

from typing import Any

import msgspec

from llmevents.engine.assembler import Assembler
from llmevents.formats.decoder import Decoder, Wire, count, string, tier_of, to_citation, total
from llmevents.formats.gemini_interactions import MEDIA
from llmevents.formats.pending import PendingParts
from llmevents.values.jsonvalue import Json, dumps
from llmevents.values.outcome import StopReason

_STATUSES = {
    "requires_action": StopReason.TOOL_CALLS,
    "incomplete": StopReason.LENGTH,
    "budget_exceeded": StopReason.LENGTH,
    "requires_continuation": StopReason.PAUSE,
}


class _Event(Wire):
    event_type: str = ""
    index: int | None = None
    step: Json | None = None
    delta: Json | None = None
    interaction: Json | None = None
    error: Any = None


class InteractionsDecoder(Decoder[_Event]):
    wire = _Event
    may_omit_finish = False
    content_fields = ("delta", "step.content", "steps.content", "outputs", "output_text")

    def __init__(self, assembler: Assembler) -> None:
        super().__init__(assembler)
        self._pending = PendingParts(assembler)
        self._has_steps = False

    @staticmethod
    def recognises(name: str, frame: Json) -> bool:
        is_whole = frame.get("object") == "interaction" or {"steps", "status"} <= frame.keys()
        return is_whole or InteractionsDecoder.owns(string(frame.get("event_type")) or name)

    @staticmethod
    def owns(name: str) -> bool:
        return name.startswith(("interaction.", "step."))

    def read_reply(self, body: Json) -> bool:
        if "event_type" in body or "status" not in body:
            return False
        self._end(body)
        return True

    def read(self, name: str, frame: _Event) -> None:
        kind = frame.event_type or name
        self.attempt.saw_reply |= self.owns(kind)
        if kind == "step.delta":
            self._add(frame.index, frame.delta or {})
        elif kind == "step.start":
            self._start(frame.index, frame.step or {})
        elif kind == "step.stop":
            self._stop(frame.index)
        elif kind == "interaction.completed":
            self._end(frame.interaction or {})
            self.assembler.end_marker()
        elif kind == "error" or frame.error:
            self.fail({"error": frame.error or "the interaction failed"})
        elif frame.interaction:
            self.identify(frame.interaction.get("id"), frame.interaction.get("model"))

    def _start(self, key: int | None, step: Json) -> None:
        kind, assembler = string(step.get("type")), self.assembler
        self._has_steps = True
        assembler.renew(key)
        if kind == "model_output":
            for content in _objects(step.get("content")):
                self._add(key, content)
            if step.get("error"):
                self.fail({"error": step["error"]})
        elif kind == "thought":
            for content in _objects(step.get("summary")):
                assembler.prose("thinking", string(content.get("text")), key)
            self._sign(key, step)
        elif kind == "function_call":
            assembler.call(key, string(step.get("id")), string(step.get("name")))
            signed = {"signature": step["signature"]} if step.get("signature") else {}
            assembler.annotate_call(key, snapshot=dumps(step.get("arguments") or {}), **signed)
        elif kind not in ("user_input", "function_result"):
            self._pending.open(key, kind, step, known=kind.endswith(("_call", "_result")))

    def _add(self, key: int | None, delta: Json) -> None:
        kind, assembler = string(delta.get("type")), self.assembler
        if key in self._pending:
            self._pending.merge(key, {name: v for name, v in delta.items() if name != "type"})
        elif kind == "text":
            assembler.text(string(delta.get("text")), key)
        elif kind == "thought_summary":
            content = msgspec.convert(delta.get("content") or {}, Json)
            assembler.prose("thinking", string(content.get("text")), key)
        elif kind == "thought_signature":
            self._sign(key, delta)
        elif kind == "arguments_delta":
            assembler.call(key, arguments=string(delta.get("arguments")))
        elif not kind.startswith("text_annotation"):
            assembler.part(kind, delta, known=kind in MEDIA)
        if kind.startswith("text"):
            for annotation in _objects(delta.get("annotations")):
                assembler.cite_text(to_citation(annotation), key)

    def _sign(self, key: int | None, holder: Json) -> None:
        if signature := string(holder.get("signature")):
            self.assembler.annotate("thinking", key, signature=signature)

    def _stop(self, key: int | None) -> None:
        self._pending.close(key)
        self.assembler.close_block(key)

    def _end(self, interaction: Json) -> None:
        self.identify(interaction.get("id"), interaction.get("model"))
        steps = [] if self._has_steps else _objects(interaction.get("steps"))
        # A stored interaction begins with its input, and with any turns before that.
        inputs = [n for n, step in enumerate(steps) if step.get("type") == "user_input"]
        for key in range(max(inputs, default=-1) + 1, len(steps)):
            self._start(key, steps[key])
            self._stop(key)
        if usage := interaction.get("usage"):
            thoughts = count(usage, "total_thought_tokens")
            prompt = count(usage, "total_input_tokens"), count(usage, "total_tool_use_tokens")
            self.assembler.usage(
                final=True,
                input_tokens=total(*prompt),
                output_tokens=total(count(usage, "total_output_tokens"), thoughts),
                reasoning_tokens=thoughts,
                cache_read_tokens=count(usage, "total_cached_tokens"),
                tier=tier_of(interaction.get("service_tier")),
            )
        if status := string(interaction.get("status")):
            errors = (string(error.get("message")) for error in _objects(interaction.get("errors")))
            self.assembler.finish_reason(status, _STATUSES.get(status), next(errors, None))

    def on_accepted_end(self) -> None:
        self._pending.close_all()


def _objects(value: object) -> list[Json]:
    return msgspec.convert(value or [], list[Json])
