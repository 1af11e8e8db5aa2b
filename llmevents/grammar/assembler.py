"""The grammar. Every rule on when a block opens or closes lives in this file.

1. Blocks are numbered as they open, and deltas come only between a start and its end.
2. At most one text or thinking block is open. It ends when another block begins or the wire
   closes it. Tool calls may overlap each other and text.
3. No delta and no text block is empty, and every string encodes as UTF-8.
4. A call starts, in wire order, once it has a name and its arguments begin, a later call
   appears, or it ends. Its id and name are then fixed.
5. A call never ends early. One with no arguments stays open until it is known that the token
   limit did not cut it.
6. When a stream breaks, open blocks end with `complete=False`, in order of opening.

Decoders say what a frame held, naming blocks by any key they like. Events collect in `out`.
"""

import hashlib
from collections import deque
from collections.abc import Hashable
from time import time
from typing import Any, Literal

import attrs

from llmevents import events as ev
from llmevents.errors import Failure, malformed, over_limit
from llmevents.grammar.blocks import BATCH, Block, Call, Prose, ProseKind
from llmevents.grammar.deltas import join_runs, new_delta
from llmevents.grammar.ending import NORMAL, Attempt, error_for_word
from llmevents.grammar.thinktags import ThinkTagSplitter
from llmevents.grammar.toolcalls import CallTable, judge_arguments
from llmevents.jsonvalue import character_width, clean, fix_surrogates
from llmevents.message import Citation, Part, ProviderPart, Text, Thinking, ToolCall
from llmevents.outcome import ErrorInfo, StopReason
from llmevents.policy import Policy

_DELTAS: dict[ProseKind, type[ev.TextDelta | ev.ThinkingDelta]] = {
    "text": ev.TextDelta,
    "refusal": ev.TextDelta,
    "thinking": ev.ThinkingDelta,
}


def generated_id(stream_id: str, block: int) -> str:
    digest = hashlib.sha256(f"{stream_id}:{block}".encode(errors="replace")).hexdigest()
    return f"call_{digest[:24]}"


class Assembler:
    def __init__(self, stream_id: str, policy: Policy) -> None:
        self.stream_id = stream_id
        self.policy = policy
        self.out: deque[ev.Event] = deque()
        self.seq = 0
        self.token_limit: int | None = None  # As requested, if known.
        self._now = 0.0
        self.begin_attempt()

    def begin_attempt(self) -> None:
        """Forget the attempt so far. Subscribers have been told nothing of it."""
        self.attempt = Attempt()
        self.blocks: list[Prose | Call | ProviderPart] = []
        self.sources: list[Citation] = []
        self.stopping = False  # The frame being read is the last.
        self.failure: Failure | None = None
        self.call_fault: str | None = None
        self._room = self.policy.max_message_bytes
        self._progress_at_finish: tuple[int, int] | None = None
        self._prose_deltas = 0
        self._prose: Prose | None = None
        self._latest: dict[tuple[bool, Hashable], Prose] = {}  # By (is thinking, key).
        self._early_citations: dict[Hashable, list[Citation]] = {}
        self._table = CallTable()
        self._started_calls = 0
        self._call_ids: set[str] = set()
        self._undecided: list[Call] = []  # Closed by the wire, with no arguments.
        tags = self.policy.think_tags
        self._tags = ThinkTagSplitter(tags) if tags else None
        self._tags_key: Hashable = None

    def emit(self, event: type[ev.Event], *fields: Any) -> None:
        now = time()
        if now > self._now:
            self._now = now
        self.out.append(event(self.stream_id, self.seq, self._now, *fields))
        self.seq += 1

    def _emit_delta(self, cls: type[ev.Delta], block: int, id: str, delta: str) -> None:
        now = time()
        if now > self._now:
            self._now = now
        self.out.append(new_delta(cls, self.stream_id, self.seq, self._now, block, id, delta))
        self.seq += 1

    def merge_deltas(self) -> None:
        """Join the runs of deltas in `out`, for a reply that came all at once."""
        merged = join_runs(self.out)
        self.seq -= len(self.out) - len(merged)
        self.out.clear()
        self.out += merged

    def retain(self, size: int) -> None:
        """Count memory that the reply now holds, here or in a decoder."""
        self._room -= size
        if self._room < 0:
            raise over_limit("the reply", "max_message_bytes", self.policy.max_message_bytes)

    def expect_block(self, waiting: int) -> None:
        """Fail if there is no room for one more block, besides `waiting` that have yet to open."""
        if len(self.blocks) + waiting >= self.policy.max_blocks:
            raise over_limit("the number of blocks", "max_blocks", self.policy.max_blocks)

    def keep(self, value: Any) -> Any:
        """A wire value, made safe for users and counted."""
        cleaned, size = clean(value, self.policy.max_json_depth)
        self.retain(size)
        return cleaned

    def append(self, block: Block, delta: str) -> str:
        """Add text to a block, and count it. Returns it as whole characters."""
        size, half = len(delta) * block.width, block.half
        if half or not delta.isascii():
            delta = block.whole_characters(delta)
            size = block.widen_for(delta)
        self._room -= size
        if self._room < 0:
            block.half = half
            self.retain(0)
        pieces = block.pieces
        pieces.append(delta)
        if len(pieces) > BATCH:
            block.compact()
        return delta

    # Text and thinking

    def text(self, delta: str, key: Hashable = None) -> None:
        if self._tags is None:
            self.prose("text", delta, key)
            return
        self._tags_key = key
        pieces = self._tags.feed(delta)
        if self._tags.done:
            self._tags = None
        for kind, piece in pieces:
            self.prose(kind, piece, key)

    def prose(self, kind: ProseKind, delta: str, key: Hashable = None) -> None:
        if not delta:
            return
        block = self._prose
        if block is None or block.kind != kind or block.key != key:
            # Checked before the block opens, so that the limit cannot leave it empty.
            if (size := Block(key).widen_for(fix_surrogates(delta))) > self._room:
                self.retain(size)
            block = self._open_prose(kind, key)
        self._prose_deltas += 1
        if delta := self.append(block, delta):
            self._emit_delta(_DELTAS[kind], block.index, "", delta)

    def annotate(self, kind: ProseKind, key: Hashable, **data: Any) -> dict[str, Any] | None:
        """Add provider data to a block, even an ended one. Thinking opens for it if need be."""
        data = self.keep(data)
        block = self._latest.get((kind == "thinking", key))
        if block is None:
            if kind != "thinking":
                return None
            block = self._open_prose(kind, key)
        block.provider_data.update(data)
        return block.provider_data

    def cite_text(self, citation: Citation, key: Hashable = None) -> None:
        """A citation for the text block `key`. If that has not begun, it waits."""
        citation = Citation(**self.keep(attrs.asdict(citation, recurse=False)))
        if block := self._latest.get((False, key)):
            self._cite(block, citation)
        else:
            self._early_citations.setdefault(key, []).append(citation)

    def cite_reply(self, citation: Citation) -> None:
        """A citation for the reply as a whole."""
        self._cite(None, Citation(**self.keep(attrs.asdict(citation, recurse=False))))

    def part(self, kind: str, data: dict[str, Any], *, known: bool = True) -> None:
        if not known and self.policy.strict_blocks:
            raise malformed(f"a block of the unknown kind {kind!r:.80}")
        part = ProviderPart(self.keep(kind), self.keep(data))
        self._flush_tags()
        self.emit(ev.PartAdded, self._open(part), part)

    def renew(self, key: Hashable) -> None:
        """The wire begins a block, perhaps with a key that an earlier one had."""
        self.close(key)
        self._latest.pop((False, key), None)
        self._latest.pop((True, key), None)
        self._table.by_key.pop(key, None)

    def close(self, key: Hashable, *, withdrawn: bool = False) -> None:
        """The wire closes a block. A withdrawn one is not to be run or sent back."""
        if key == self._tags_key:
            self._flush_tags()
        if withdrawn:
            for thinking in (False, True):
                if block := self._latest.get((thinking, key)):
                    block.provider_data["withdrawn"] = True
        if self._prose and self._prose.key == key:
            self._end_prose(complete=not withdrawn)
        for citation in self._early_citations.pop(key, ()):
            self._cite(None, citation)
        call = self._table.by_key.get(key)
        if call and not call.wire_closed:
            self._apply_snapshot(call)
            call.wire_closed, call.withdrawn = True, withdrawn
            self._start_ready_calls()
            self._settle(call)

    # Tool calls

    def call(
        self,
        key: Hashable,
        id: str = "",
        name: str = "",
        arguments: str = "",
        kind: Literal["function", "custom"] = "function",
    ) -> None:
        """A fragment of a call. Any field may be empty, repeated or late."""
        self.attempt.tool_fragments += 1
        call = self._table.by_key.get(key)
        if id or name or call is None or call.named_again or call.wire_closed:
            call = self._route(key, fix_surrogates(id), fix_surrogates(name), arguments, kind)
            if call is None:
                return
        if arguments:
            self._add_arguments(call, arguments)
        if call.index < 0:
            self._start_ready_calls()

    def abandon_call(self, key: Hashable) -> None:
        """The wire promised more of this call, and will not send it."""
        if call := self._table.by_key.get(key):
            call.abandoned = True

    def annotate_call(self, key: Hashable, *, snapshot: str = "", **data: Any) -> None:
        """Provider data for a call. `snapshot` is its arguments, should no fragment bring any."""
        if call := self._table.by_key.get(key):
            call.provider_data.update(self.keep(data))
            if snapshot and not call.size:
                call.snapshot = self.keep(snapshot)

    # The ending

    def finish(self, word: str, reason: StopReason | None = None, why: str | None = None) -> None:
        """A finish reason. It is not the end, unless it reports a failure."""
        self.attempt.record_finish(fix_surrogates(word[:200]), reason)
        self._progress_at_finish = self._progress_at_finish or self._progress()
        if self.attempt.finish is StopReason.ERROR:
            self.fail(error_for_word(word[:200], why))

    def content_closed(self) -> None:
        """The finish reason has come, and in this format no content can follow it."""
        self._settle_undecided(self.attempt.finish in (*NORMAL, StopReason.PAUSE))

    def usage(self, *, final: bool = False, **counts: int | None) -> None:
        self.attempt.record_usage(counts, final)

    def end_marker(self) -> None:
        self.attempt.saw_end_marker = self.stopping = True

    def fail(self, error: ErrorInfo) -> None:
        """The provider reports a failure. The rest of this frame still counts."""
        self.failure = Failure(error, "provider_error")
        self.stopping = True

    @property
    def calls(self) -> list[Call]:
        return self._table.calls

    @property
    def has_content(self) -> bool:
        return bool(self.blocks or self.sources or self.calls)

    @property
    def has_text(self) -> bool:
        return any(not thinking for thinking, _ in self._latest)

    @property
    def fragment_after_finish(self) -> bool:
        return self._progress_at_finish not in (None, self._progress())

    def end_blocks(self, *, broken: bool) -> None:
        """End every block. On a whole stream this may raise `Failure`: call it again, broken."""
        if broken:
            self._room = 2**62  # What is held is already counted, and closing must not fail.
        self._flush_tags()
        attempt = self.attempt
        uncut = attempt.finish in NORMAL or (attempt.finish is None and attempt.saw_end_marker)
        if not broken:
            for call in self.calls:
                self._apply_snapshot(call)
        self._undecided.clear()
        for block in self.blocks:
            if isinstance(block, Call) and not block.ended:
                self._end_call(block, broken=broken, uncut=uncut)
            elif block is self._prose:
                self._end_prose(complete=not broken)
        for call in self.calls:
            if call.index >= 0 or (broken and len(self.blocks) >= self.policy.max_blocks):
                continue
            if call.name:
                self._start_call(call)
                self._end_call(call, broken=broken or call.withdrawn, uncut=uncut)
            elif call.size and not call.withdrawn:
                self.call_fault = self.call_fault or "a tool call has arguments but no name"
        for citations in self._early_citations.values():
            for citation in citations:
                self._cite(None, citation)
        self._early_citations.clear()

    def stop_reason(self) -> StopReason:
        """Of a stream that has ended well. What a normal end is called depends on its content."""
        if self.attempt.finish and self.attempt.finish not in NORMAL:
            return self.attempt.finish
        if any(isinstance(block, Prose) and block.kind == "refusal" for block in self.blocks):
            return StopReason.REFUSAL
        runnable = any(call.arguments is not None for call in self.calls)
        return StopReason.TOOL_CALLS if runnable else StopReason.STOP

    def parts(self) -> list[Part]:
        return [b if isinstance(b, ProviderPart) else b.to_part() for b in self.blocks]

    def text_of(self, index: int) -> str:
        """A block's text. Text is added before its delta is made, so this is never behind."""
        block = self.blocks[index]
        return block.text() if isinstance(block, Block) else ""

    def with_provider_data(self, index: int, part: Part) -> Part:
        """`part`, which was put together from events, with the signatures that events leave out."""
        if isinstance(part, Text | Thinking | ToolCall):
            return attrs.evolve(part, provider_data=dict(self.blocks[index].provider_data))
        return part

    # Inner workings

    def _progress(self) -> tuple[int, int]:
        return self.attempt.tool_fragments, self._prose_deltas

    def _open(self, block: Prose | Call | ProviderPart) -> int:
        self.expect_block(0)
        self._settle_undecided(uncut=True)
        if self._prose:
            self._end_prose(complete=True)
        self.blocks.append(block)
        return len(self.blocks) - 1

    def _open_prose(self, kind: ProseKind, key: Hashable) -> Prose:
        block = Prose(key, kind=kind)
        block.index = self._open(block)
        self._prose = self._latest[kind == "thinking", key] = block
        if kind == "thinking":
            self.emit(ev.ThinkingStart, block.index)
        else:
            self.emit(ev.TextStart, block.index, kind == "refusal")
            for citation in self._early_citations.pop(key, ()):
                self._cite(block, citation)
        return block

    def _end_prose(self, *, complete: bool) -> None:
        block, self._prose = self._prose, None
        assert block is not None
        if block.half:
            block.half = ""
            block.pieces.append("\ufffd")
            self.emit(_DELTAS[block.kind], block.index, "\ufffd")
        block.ended = True
        end = ev.ThinkingEnd if block.kind == "thinking" else ev.TextEnd
        self.emit(end, block.index, block.text(), complete)

    def _flush_tags(self) -> None:
        if self._tags is not None:
            kind, held = self._tags.flush()
            if self._prose or len(self.blocks) < self.policy.max_blocks:
                self.prose(kind, held, self._tags_key)

    def _cite(self, block: Prose | None, citation: Citation) -> None:
        (block.citations if block else self.sources).append(citation)
        self.emit(ev.CitationAdded, block.index if block else None, citation)

    def _route(
        self, key: Hashable, id: str, name: str, arguments: str, kind: Literal["function", "custom"]
    ) -> Call | None:
        earlier = self._table.by_key.get(key)
        call = self._table.find(key, id, name, arguments)
        if call is None:
            if not (id or name or arguments):
                return None
            self.expect_block(len(self.calls) - len(self._call_ids))
            self._flush_tags()
            if self.calls:
                self.calls[-1].followed = True
            call = Call(key, kind=kind)
            if earlier and not name and not earlier.wire_closed:
                name = earlier.name  # It was announced in the fragment before.
            self._table.add(call)
        if call.index < 0:
            self.retain(len(id) + len(name))
        self._table.identify(call, id, name)
        return call

    def _add_arguments(self, call: Call, arguments: str) -> None:
        if not (arguments := self.append(call, arguments)):
            return
        self.attempt.tool_argument_bytes += len(arguments.encode())
        if call.size and "{" in arguments and arguments.lstrip()[0] == "{":
            call.restarts.append(call.size)
            self._room -= 40
        call.size += len(arguments)
        call.last_fragment = arguments
        if call.index >= 0:
            self._emit_delta(ev.ToolCallDelta, call.index, call.id, arguments)

    def _apply_snapshot(self, call: Call) -> None:
        snapshot, call.snapshot = call.snapshot, ""
        if snapshot and not call.size:
            self._room += len(snapshot) * character_width(snapshot)
            self._add_arguments(call, snapshot)

    def _start_ready_calls(self) -> None:
        calls = self.calls
        while self._started_calls < len(calls):
            call = calls[self._started_calls]
            if not (call.size or call.followed or call.wire_closed):
                return
            if call.name:
                self._start_call(call)
                self._settle(call)
            elif not call.wire_closed:
                return
            self._started_calls += 1

    def _start_call(self, call: Call) -> None:
        call.index = self._open(call)
        call.id = call.wire_id
        salt = self.stream_id
        while not call.id or call.id in self._call_ids:
            call.id, salt = generated_id(salt, call.index), salt + "+"
        self._call_ids.add(call.id)
        self.emit(ev.ToolCallStart, call.index, call.id, call.name)
        if call.size:
            self.emit(ev.ToolCallDelta, call.index, call.id, call.text())

    def _settle(self, call: Call) -> None:
        """End a started call that the wire has closed, if its fate is known."""
        if call.index < 0 or call.ended or not call.wire_closed or call in self._undecided:
            return
        if call.size or call.withdrawn or call.followed or call.index < len(self.blocks) - 1:
            self._end_call(call, broken=call.withdrawn, uncut=True)
        else:
            self._undecided.append(call)

    def _settle_undecided(self, uncut: bool) -> None:
        while self._undecided:
            self._end_call(self._undecided.pop(0), broken=False, uncut=uncut)

    def _end_call(self, call: Call, *, broken: bool, uncut: bool) -> None:
        if call.half:
            call.half = ""
            call.pieces.append("\ufffd")
            self.emit(ev.ToolCallDelta, call.index, call.id, "\ufffd")
        if not broken:
            call.arguments, fault = judge_arguments(
                call, self.policy, self.attempt.finish, uncut=uncut or call.followed
            )
            self.call_fault = self.call_fault or fault
        call.ended = True
        self.emit(ev.ToolCallEnd, call.index, call.to_part(), call.arguments is not None)
