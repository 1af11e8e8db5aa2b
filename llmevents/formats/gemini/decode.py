"""Decodes Gemini's generateContent API, streamed or not.

A stream is a series of chunks of one shape, and a non-streamed reply is a single such chunk. A
chunk has `candidates`, of which only index 0 is read, and running totals in `usageMetadata`. A
candidate has a list of parts and, at the end, a `finishReason`. There is no end marker. A blocked
prompt is reported in `promptFeedback.blockReason`.

Parts have no index, and nothing marks where a block starts or stops. The decoder therefore treats
consecutive text parts, or consecutive thinking parts, as a run, and gives each run a new assembler
key. Text goes to `Assembler.text`, text flagged `thought` to `prose`, `functionCall` to `call`, and
any other part to `part`. A call usually comes whole, but Vertex AI can spread one over several
parts: see `partial_args.py`. Grounding and citation metadata become citations.
"""

from typing import Any

import attrs
import msgspec

from llmevents.engine.assembler import Assembler
from llmevents.engine.blocks import ProseKind
from llmevents.formats.decoder import (
    Decoder,
    Wire,
    count,
    is_blank,
    string,
    tier_of,
    to_citation,
    total,
)
from llmevents.formats.encoding import given
from llmevents.formats.gemini.partial_args import ArgumentWriter
from llmevents.formats.later_choices import LaterChoices
from llmevents.values.jsonvalue import Json, dumps
from llmevents.values.outcome import StopReason


class _Wire(Wire, rename="camel"):
    pass


class _Call(_Wire):
    id: str | None = None
    name: str | None = None
    args: Any = None
    partial_args: list[Json] | None = None
    will_continue: bool | None = None


class _Support(_Wire):
    segment: Json | None = None
    grounding_chunk_indices: list[int] | None = None


class _Grounding(_Wire):
    grounding_chunks: list[Json] | None = None
    grounding_supports: list[_Support] | None = None
    search_entry_point: Json | None = None


class _Content(_Wire):
    parts: list[Json] | None = None


class _Candidate(_Wire):
    index: int | None = None
    content: _Content | None = None
    finish_reason: str | None = None
    finish_message: str | None = None
    continuation_token: str | None = None
    grounding_metadata: _Grounding | None = None
    citation_metadata: dict[str, Any] | None = None


class _Usage(_Wire):
    prompt_token_count: Any = None
    tool_use_prompt_token_count: Any = None
    candidates_token_count: Any = None
    thoughts_token_count: Any = None
    cached_content_token_count: Any = None
    total_token_count: Any = None
    traffic_type: Any = None
    service_tier: Any = None


class _Chunk(_Wire):
    candidates: list[_Candidate] | None = None
    usage_metadata: _Usage | None = None
    prompt_feedback: Json | None = None
    model_version: Any = None
    response_id: Any = None
    error: Any = None


# A part has no type field, so its kind is the name of the field that holds its content. These are
# the known kinds, besides text and `functionCall`.
_PART_KINDS = (
    *("inlineData", "fileData", "executableCode", "codeExecutionResult"),
    *("toolCall", "toolResponse", "functionResponse"),
)
# These fields describe a part, and are not its content.
_PART_FLAGS = ("thought", "thoughtSignature", "partMetadata")
_SIGNATURE = "thoughtSignature"
_TEXT_FIELDS = {"text", *_PART_FLAGS}
# These provider parts are made from a candidate's metadata.
_METADATA_KINDS = ("continuation", "searchEntryPoint")


class GeminiDecoder(Decoder[_Chunk]):
    wire = _Chunk
    content_fields = ("candidates.content", "candidates.output", "candidates.text")
    has_end_marker = False
    finish_closes_content = False
    has_call_ids = False

    def __init__(self, assembler: Assembler) -> None:
        super().__init__(assembler)
        self._later = LaterChoices(assembler)
        # These are the current run's assembler key, its kind (`None` unless it is text or
        # thinking), and its length so far in characters.
        self._key = 0
        self._kind: ProseKind | None = None
        self._length = 0
        self._diverted_before = 0  # This is `Assembler.diverted` as the run began.
        self._text_keys: list[int] = []
        # This is the key and argument writer of a call that a later part will continue.
        self._call: tuple[int, ArgumentWriter] | None = None
        # These are the latest grounding sources, which `groundingSupports` refers to by index.
        self._grounding_sources: list[Json] = []
        self._seen: set[str] = set()
        self._usage: _Usage | None = None

    @staticmethod
    def recognises(name: str, frame: Json) -> bool:
        return not frame.keys().isdisjoint(("candidates", "promptFeedback", "usageMetadata"))

    def read(self, name: str, frame: _Chunk) -> None:
        if frame.model_version != self.attempt.model or not self.attempt.id:
            self.identify(frame.response_id, frame.model_version)
        usage = frame.usage_metadata
        if usage is not None and (usage.prompt_token_count or usage.candidates_token_count):
            # Every chunk has running totals, so only the latest is kept, for `on_any_end` to read.
            self._usage = usage
        for candidate in frame.candidates or ():
            if candidate.index:
                self._read_later_choice(candidate.index, candidate)
            else:
                self._read_candidate(candidate)
        if frame.prompt_feedback and (blocked := string(frame.prompt_feedback.get("blockReason"))):
            self.attempt.saw_reply = True
            self.assembler.finish_reason(blocked, StopReason.CONTENT_FILTER)
        if self.attempt.finish is not None:
            self.on_any_end()
        if frame.error and not (frame.candidates and is_blank(frame.error)):
            self.fail({"error": frame.error})

    def on_accepted_end(self) -> None:
        self._abandon_call()
        self._later.emit()

    def _read_later_choice(self, index: int, candidate: _Candidate) -> None:
        for part in (candidate.content and candidate.content.parts) or ():
            if "text" in part:
                field = "thinking" if part.get("thought") else "text"
                self._later.add(index, None, **{field: part["text"]})
            else:
                self._later.add(index, other_parts=f"{dumps(part)}\n")
        self._later.add(index, finish_reason=candidate.finish_reason)

    def _abandon_call(self) -> None:
        """Mark a call as cut off if it promised a continuation that has not come."""
        if self._call is not None:
            self.assembler.abandon_call(self._call[0])
            self._call = None

    def on_any_end(self) -> None:
        usage, self._usage = self._usage, None
        if usage is None:
            return
        thoughts = count(usage.thoughts_token_count)
        prompts = count(usage.prompt_token_count), count(usage.tool_use_prompt_token_count)
        self.assembler.usage(
            input_tokens=total(*prompts),
            output_tokens=total(count(usage.candidates_token_count), thoughts),
            total_tokens=count(usage.total_token_count),
            cache_read_tokens=count(usage.cached_content_token_count),
            reasoning_tokens=thoughts,
            tier=tier_of(usage.service_tier) or tier_of(usage.traffic_type),
        )

    def _read_candidate(self, candidate: _Candidate) -> None:
        self.attempt.saw_reply = True
        for part in (candidate.content.parts or ()) if candidate.content else ():
            text = part.get("text")
            if type(text) is str and (len(part) == 1 or part.keys() <= _TEXT_FIELDS):
                self._read_text(text, part)
            else:
                self._read_part(msgspec.convert(text or "", str), part)
        if candidate.grounding_metadata:
            self._read_grounding(candidate.grounding_metadata)
        if recited := candidate.citation_metadata:
            found = recited.get("citations") or recited.get("citationSources") or []
            for source in msgspec.convert(found, list[Json]):
                self._cite(source, source, "")
        if candidate.continuation_token:
            self._add_part("continuation", {"continuationToken": candidate.continuation_token})
        if candidate.finish_reason:
            self.assembler.finish_reason(candidate.finish_reason, why=candidate.finish_message)

    def _read_part(self, text: str, part: Json) -> None:
        """Read a part that is not plain text. It may have text too, and blank unused members."""
        call = part.get("functionCall")
        # A blank call is how Vertex AI closes one that it has spread over several parts.
        is_call = call is not None and (not is_blank(call) or bool(self._call and not text))
        names = [name for name in part if name not in _TEXT_FIELDS and not is_blank(part[name])]
        # An unknown field beside text is taken to describe that text.
        kinds = [name for name in names if name in _PART_KINDS] or ([] if text else names)
        if not (is_call or kinds):
            self._read_text(text, part)
            return
        if text:
            self._read_text(text, {"thought": part.get("thought")})
            part = {name: value for name, value in part.items() if name != "text"}
        if is_call:
            self._read_call(msgspec.convert(call, _Call), part.get(_SIGNATURE))
        else:
            self._add_part(kinds[0], part)

    def _begin_run(self, kind: ProseKind | None) -> int:
        self._key, self._kind, self._length = self._key + 1, kind, 0
        self._diverted_before = self.assembler.diverted
        if kind == "text":
            self._text_keys.append(self._key)
        return self._key

    def _read_text(self, text: str, part: Json) -> None:
        kind: ProseKind = "thinking" if part.get("thought") else "text"
        if text and kind != self._kind:
            self._begin_run(kind)
        if kind == "text":
            self.assembler.text(text, self._key)
        else:
            self.assembler.prose(kind, text, self._key)
        self._length += len(text)
        if signature := part.get(_SIGNATURE):
            self._record_signature(signature, kind, len(text))

    def _record_signature(self, signature: object, kind: ProseKind, size: int) -> None:
        """Record the thought signature of a part whose text was `size` characters long.

        A signature must be sent back on the same part that it came on. Parts are joined into
        blocks, so the part's offsets in its block are stored for the encoder. An empty signed part
        that belongs to no block is stored whole, in an empty thinking block of its own.
        """
        data = self.assembler.annotate(kind, self._key) if kind == self._kind else None
        if data is None:
            flags = {"thought": True} if kind == "thinking" else {}
            key = self._begin_run(None)
            self.assembler.annotate(
                "thinking", key, part={"text": "", **flags, _SIGNATURE: signature}
            )
            self.assembler.close_block(key)
        else:
            # What `Policy.think_tags` has taken from the start of the run is not in the block.
            end = self._length - (self.assembler.diverted - self._diverted_before)
            entry = {"start": max(0, end - size), "end": end, "signature": signature}
            data.setdefault("signatures", []).append(self.assembler.keep(entry))

    def _add_part(self, kind: str, data: Json) -> None:
        self._begin_run(None)
        is_metadata = kind in _METADATA_KINDS
        known = is_metadata or kind in _PART_KINDS
        self.assembler.part(kind, data, known=known, is_metadata=is_metadata)

    def _read_call(self, call: _Call, signature: object) -> None:
        assembler = self.assembler
        if call.name or self._call is None:
            self._abandon_call()
            self._call = self._begin_run(None), ArgumentWriter(assembler.policy.max_json_depth)
            assembler.call(self._key, call.id or "", call.name or "")
        key, writer = self._call
        assembler.annotate_call(key, **given(id=call.id, signature=signature))
        if call.args is not None and not (call.args == {} and call.will_continue):
            assembler.call(
                key, "", "", call.args if isinstance(call.args, str) else dumps(call.args)
            )
        for entry in call.partial_args or ():
            assembler.keep(entry)
            assembler.call(key, "", "", writer.add(entry))
        if not call.will_continue:
            self._call = None
            if rest := writer.close():
                assembler.call(key, "", "", rest)
            assembler.close_block(key)

    def _read_grounding(self, grounding: _Grounding) -> None:
        """Cite a source once for each text segment it supports, or for the whole reply if none."""
        self._grounding_sources = grounding.grounding_chunks or self._grounding_sources
        uncited = dict(enumerate(grounding.grounding_chunks or ()))
        for support in grounding.grounding_supports or ():
            for index in support.grounding_chunk_indices or ():
                if 0 <= index < len(self._grounding_sources):
                    uncited.pop(index, None)
                    chunk, segment = self._grounding_sources[index], support.segment or {}
                    self._cite({**chunk, "segment": segment}, chunk, string(segment.get("text")))
        for chunk in uncited.values():
            if self._is_new(chunk):
                self.assembler.cite_reply(to_citation(chunk, *chunk.values()))
        if grounding.search_entry_point and self._is_new(grounding.search_entry_point):
            self._add_part("searchEntryPoint", {"searchEntryPoint": grounding.search_entry_point})

    def _cite(self, data: Json, source: Json, text: str) -> None:
        if not self._is_new(data):
            return
        citation = attrs.evolve(to_citation(source, *source.values()), text=text or None, data=data)
        if len(self._text_keys) == 1:
            self.assembler.cite_text(citation, self._text_keys[0])
        else:
            # The citation's offsets do not say which text block is meant.
            self.assembler.cite_reply(citation)

    def _is_new(self, record: Json) -> bool:
        """Whether `record` is seen for the first time. Later chunks repeat earlier metadata."""
        identity = dumps(record)
        if identity in self._seen:
            return False
        self._seen.add(identity)
        return True
