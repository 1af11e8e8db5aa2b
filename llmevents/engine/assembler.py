"""Turns what a decoder finds in the frames into events, and decides when blocks open and close.

A decoder reports facts: "more text", "a fragment of tool call 2", "the finish reason is stop". It
names each block by a key of its own, usually the wire's index, and never makes an event. The
assembler keeps the blocks, numbers them, and appends events to `events` by these rules:

1. Blocks are numbered as they open, and deltas come only between a start and its end.
2. At most one text or thinking block is open. It ends when another block begins or the wire
   closes it. Tool calls may overlap each other and text.
3. No delta and no text block is empty, and every string encodes as UTF-8.
4. A call starts, in wire order, once it has a name and its arguments begin, a later call
   appears, or it ends. Its id and name are then fixed.
5. A call never ends early. One with no arguments stays open until it is known that the token
   limit did not cut it.
6. When a stream breaks, open blocks end with `complete=False`, in order of opening.

A text or thinking block (together: prose) is open or ended. A tool call has more states:

    waiting     Fragments have come, but rule 4 is not met yet. Its `index` is -1.
    open        `tool_call_start` has been made, and each fragment makes a delta.
    undecided   The wire has closed it without arguments, so rule 5 applies.
    ended       `tool_call_end` has been made.

The assembler also counts the memory that the reply holds, and raises `Failure` at a limit of the
policy. It has no lock. One thread at a time drives it, through the engine. Other threads may call
only `text_so_far` and `with_wire_details`, which change nothing.
"""

import hashlib
from collections import deque
from collections.abc import Callable, Hashable
from functools import partial
from itertools import groupby
from time import time
from typing import Any, Literal

import attrs

from llmevents.engine.blocks import Block, ProseBlock, ProseKind, ToolCallBlock
from llmevents.engine.ending import NORMAL, Attempt, error_for_word, meaning_of
from llmevents.engine.key_hider import KeyHider
from llmevents.engine.thinktags import ThinkTagSplitter
from llmevents.engine.toolcalls import CallTable, judge_arguments
from llmevents.values import events as ev
from llmevents.values.errors import Failure, malformed, over_limit
from llmevents.values.jsonvalue import character_width, clean, fix_surrogates
from llmevents.values.message import Citation, Part, ProviderPart, Text, Thinking, ToolCall
from llmevents.values.outcome import ErrorInfo, StopReason
from llmevents.values.policy import Policy
from llmevents.values.secret_set import MASK

_DELTAS: dict[ProseKind, type[ev.TextDelta | ev.ThinkingDelta]] = {
    "text": ev.TextDelta,
    "refusal": ev.TextDelta,
    "thinking": ev.ThinkingDelta,
}
_BYTES_PER_OFFSET = 40  # An integer takes 32 bytes, and its place in a list takes 8.


def _unfrozen(cls: type) -> Any:
    """A subclass with the same slots, whose attributes can be assigned. See `_emit_delta`."""
    plain = {name: getattr(object, name) for name in ("__init__", "__setattr__", "__delattr__")}
    return type(f"Unfrozen{cls.__name__}", (cls,), {"__slots__": (), **plain})


_UNFROZEN = {cls: _unfrozen(cls) for cls in (ev.TextDelta, ev.ThinkingDelta, ev.ToolCallDelta)}


def generated_id(stream_id: str, block: int) -> str:
    """An id for a tool call that came without one. The same stream always gives the same id."""
    digest = hashlib.sha256(f"{stream_id}:{block}".encode(errors="replace")).hexdigest()
    return f"call_{digest[:24]}"


class Assembler:
    """Builds one reply.

    Attributes:
        events: The events that have been made, and that the engine has not taken yet.
        seq: The number of the next event.
        token_limit: The request's `max_tokens`, if that is known.
        hider: Masks keys in the events, once `hide_keys` has been called.
        sources: The citations that belong to the reply as a whole.
        at_last_frame: The frame being read is the last: it is the end marker, or an error.
        failure: The error that the provider has reported.
        call_fault: What is wrong with the first tool call that is broken.
        diverted: How many of the characters given to `text` are in no text block, because they
            were think tags or thinking, or are held back.
    """

    def __init__(self, stream_id: str, policy: Policy, token_limit: int | None) -> None:
        self.stream_id = stream_id
        self.policy = policy
        self.events: deque[ev.Event] = deque()
        self.seq = 0
        self.token_limit = token_limit
        self.hider: KeyHider | None = None
        self._now = 0.0
        self.begin_attempt()

    def hide_keys(self) -> None:
        """Call this before the first block."""
        self.hider = KeyHider()

    def begin_attempt(self) -> None:
        """Reset the state for a new attempt. A call is retried only before its first block."""
        self.attempt = Attempt()
        self.blocks: list[ProseBlock | ToolCallBlock | ProviderPart] = []
        self.sources: list[Citation] = []
        self.at_last_frame = False
        self.failure: Failure | None = None
        self.call_fault: str | None = None
        self.diverted = 0
        self._bytes_left = self.policy.max_message_bytes
        self._progress_at_finish: tuple[int, int] | None = None
        self._content_at_finish: tuple[int, ...] = ()  # This is for the latest finish reason.
        self._prose_deltas = 0
        self._other_content = 0
        self._prose: ProseBlock | None = None  # This is the open text or thinking block.
        # The latest prose block for each key, even if it has ended, by (is thinking, key).
        self._latest: dict[tuple[bool, Hashable], ProseBlock] = {}
        self._early_citations: dict[Hashable, list[Citation]] = {}
        self._commentary: set[Hashable] = set()
        self._table = CallTable()
        self._started_calls = 0
        self._call_ids: set[str] = set()
        self._undecided: list[ToolCallBlock] = []
        tags = self.policy.think_tags
        self._tags = ThinkTagSplitter(tags) if tags else None
        self._tags_key: Hashable = None

    def emit(self, event: Callable[..., ev.Event], *fields: Any) -> None:
        self._now = max(self._now, time())  # Event times never decrease, even if the clock does.
        made = event(self.stream_id, self.seq, self._now, *fields)
        self.events.append(self.hider.event(made) if self.hider else made)
        self.seq += 1

    def _emit_delta(self, cls: type[ev.Delta], block: int, id: str, delta: str) -> None:
        """As `emit`, for the events that come once a token. `id` is used only for a tool call.

        A frozen class's constructor sets each field through a call, which would add a sixth to the
        cost of a delta, and miss the speed targets. So this fills in an unfrozen subclass by plain
        assignment, and then gives the object its real class. No defaults are applied, so a new
        field must be set here too. A test compares the result with the constructor's.
        """
        if hider := self.hider:
            shown = hider.filters[block].feed(delta)
            is_changed = shown is not delta or block in hider.shown
            if is_changed and not (delta := self._show_instead(block, delta, shown)):
                return
        now = time()
        if now > self._now:
            self._now = now
        event = _UNFROZEN[cls]()
        event.stream_id = self.stream_id
        event.seq = self.seq
        event.time = self._now
        event.block = block
        event.delta = delta
        if cls is ev.ToolCallDelta:
            event.id = id
        event.__class__ = cls
        self.events.append(event)
        self.seq += 1

    def _show_instead(self, index: int, delta: str, shown: str) -> str:
        block = self.blocks[index]
        assert self.hider and isinstance(block, Block)
        self.hider.note(index, block, delta, shown)
        if shown != delta:  # The frame that is being read holds a piece of a key.
            for place, event in enumerate(self.events):
                if isinstance(event, ev.RawFrame):
                    self.events[place] = attrs.evolve(event, data=MASK)
        return shown

    def _emit_held(self, cls: type[ev.Delta], index: int, *id: str) -> None:
        """Publish the end of a block, if it was held back in case it began a key."""
        if self.hider and (held := self.hider.filters[index].flush()):
            self.emit(cls, index, *id, self._show_instead(index, "", held))

    def merge_deltas(self) -> None:
        """Join each block's neighbouring deltas in `events`, for a reply that came all at once."""
        events = list(self.events)
        self.events.clear()
        self.seq -= len(events)
        for _, run in groupby(events, lambda e: e.block if isinstance(e, ev.Delta) else object()):
            first, *rest = run
            if isinstance(first, ev.Delta):
                more = "".join(event.delta for event in rest if isinstance(event, ev.Delta))
                first = attrs.evolve(first, delta=first.delta + more)
            self.events.append(attrs.evolve(first, seq=self.seq))
            self.seq += 1

    def retain(self, size: int) -> None:
        """Count memory that the reply now holds, here or in a decoder."""
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise over_limit("the reply", "max_message_bytes", self.policy.max_message_bytes)

    def expect_block(self, waiting: int) -> None:
        """Fail if there is no room for one more block, besides `waiting` that have yet to open."""
        if len(self.blocks) + waiting >= self.policy.max_blocks:
            raise over_limit("the number of blocks", "max_blocks", self.policy.max_blocks)

    def keep(self, value: Any) -> Any:
        """Count a JSON value from the wire against the limit, and return a copy that is safe."""
        cleaned, size = clean(value, self.policy.max_json_depth)
        self.retain(size)
        return cleaned

    def append(self, block: Block, delta: str) -> str:
        """Add text to a block, and count it against the limit. Returns what was really added."""
        size, half = len(delta) * block.width, block.half
        if half or not delta.isascii():
            delta = block.whole_characters(delta)
            size = block.widen_for(delta)
        self._bytes_left -= size
        if self._bytes_left < 0:
            block.half = half
            self.retain(0)  # This raises.
        pieces = block.pieces
        pieces.append(delta)
        if len(pieces) > block.compact_at:
            block.compact()
        return delta

    # Text and thinking

    def text(self, delta: str, key: Hashable = None) -> None:
        """More of the answer. It may turn out to be thinking, if the policy has `think_tags`."""
        block = self._prose
        if self._tags is not None:
            self._tags_key = key
            self.diverted += len(delta)
            self._other_content += bool(delta)
            pieces = self._tags.feed(delta)
            if self._tags.done:
                self._tags = None
            for kind, piece in pieces:
                self._add_split_text(kind, piece)
        elif delta and block is not None and block.kind == "text" and block.key == key:
            self._prose_deltas += 1  # This is the usual case. It does what `prose` would do.
            if delta := self.append(block, delta):
                self._emit_delta(ev.TextDelta, block.index, "", delta)
        else:
            self.prose("text", delta, key)

    def prose(
        self, kind: ProseKind, delta: str, key: Hashable = None, from_tags: bool = False
    ) -> None:
        """More text, thinking or refusal. It opens a block, unless it continues the open one."""
        if not delta:
            return
        if self._tags is not None and kind == "thinking" and not from_tags:
            self._tags.note_thinking(delta)
        block = self._prose
        if block is None or block.kind != kind or block.key != key:
            # The limit is checked before the block opens, so that it cannot leave the block empty.
            if (size := Block(key).widen_for(fix_surrogates(delta))) > self._bytes_left:
                self.retain(size)
            block = self._open_prose(kind, key)
        self._prose_deltas += 1
        if delta := self.append(block, delta):
            self._emit_delta(_DELTAS[kind], block.index, "", delta)

    def annotate(self, kind: ProseKind, key: Hashable, **data: Any) -> dict[str, Any] | None:
        """Add provider data to a block, even an ended one, and return all that the block has.

        If there is no such block, a thinking block is opened. For text it returns `None`.
        """
        data = self.keep(data)
        block = self._latest.get((kind == "thinking", key))
        if block is None:
            if kind != "thinking":
                return None
            block = self._open_prose(kind, key)
        block.provider_data.update(data)
        return block.provider_data

    def mark_commentary(self, key: Hashable) -> None:
        """The text block `key`, which need not have begun, is not the answer."""
        self._commentary.add(key)
        if block := self._latest.get((False, key)):
            block.commentary = True

    def annotate_reply(self, **data: Any) -> dict[str, Any]:
        """Add provider data to the reply as a whole, and return all that it has."""
        self.attempt.provider_data.update(self.keep(data))
        return self.attempt.provider_data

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

    def part(
        self, kind: str, data: dict[str, Any], *, known: bool = True, is_metadata: bool = False
    ) -> None:
        """A whole block of another kind. `known` is false if the decoder has never heard of it.

        A part that `is_metadata` describes the reply, so it may follow the finish reason.
        """
        self._other_content += not is_metadata
        if not known and self.policy.strict_blocks:
            raise malformed(f"a block of the unknown kind {kind!r:.80}")
        part = ProviderPart(self.keep(kind), self.keep(data))
        self._flush_tags()
        self.emit(ev.PartAdded, self._open(part), part)

    def held_content(self) -> None:
        """Content has come that the decoder holds until it is whole."""
        self._other_content += 1

    def renew(self, key: Hashable) -> None:
        """The wire begins a block. Close and forget any earlier block that had the same key."""
        self._other_content += 1
        self.close_block(key)
        self._latest.pop((False, key), None)
        self._latest.pop((True, key), None)
        self._table.by_key.pop(key, None)

    def close_block(self, key: Hashable, *, withdrawn: bool = False) -> None:
        """The wire closes a block. `withdrawn` means that it must not be run or sent back."""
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
            self._end_if_closed(call)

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

    def finish_reason(
        self,
        word: str,
        reason: StopReason | None = None,
        why: str | None = None,
        *,
        stands_for: str | None = None,
    ) -> None:
        """The provider's finish reason. The stream goes on, unless the word reports a failure.

        `stands_for` is the model's own word, if a gateway has put `word` in its place.
        """
        meant = (stands_for or word)[:200]
        self.attempt.record_finish(fix_surrogates(word[:200]), reason or meaning_of(meant))
        self._progress_at_finish = self._progress_at_finish or self._progress()
        self._content_at_finish = self._content()
        if self.attempt.finish is StopReason.ERROR:
            self.provider_error(error_for_word(meant, why))

    def body_ended(self) -> None:
        """There are no more frames. Forget a finish reason that the reply went on after.

        Such a reason was not the reply's end, so only a later one or the end marker can show that
        nothing is missing.
        """
        attempt = self.attempt
        went_on = self._content() != self._content_at_finish
        if went_on and not (attempt.saw_end_marker or attempt.finish_is_firm):
            attempt.finish = attempt.raw_finish = None

    def content_closed(self) -> None:
        """The finish reason has come, and in this format no content can follow it."""
        self._end_undecided(self.attempt.finish in (*NORMAL, StopReason.PAUSE))

    def usage(self, *, final: bool = False, **counts: Any) -> None:
        """Fields of `Usage`. `final` says that they are totals, and not a running count."""
        self.attempt.record_usage(counts, final)

    def end_marker(self) -> None:
        """The frame that properly ends a stream of this format, such as `[DONE]`."""
        self.attempt.saw_end_marker = self.at_last_frame = True

    def provider_error(self, error: ErrorInfo) -> None:
        """The provider reports a failure. The rest of this frame still counts."""
        self.failure = Failure(error, "provider_error")
        self.at_last_frame = True

    @property
    def calls(self) -> list[ToolCallBlock]:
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
        """End every block, and start and end the tool calls that were still waiting.

        `broken` is for a stream that has failed or was cancelled. Without it this may raise
        `Failure`, after which it must be called again with `broken`.
        """
        if broken:
            self._bytes_left = 2**62  # What is held is already counted, and closing must not fail.
        self._flush_tags()
        attempt = self.attempt
        uncut = attempt.finish in NORMAL or (attempt.finish is None and attempt.saw_end_marker)
        if not broken:
            for call in self.calls:
                self._apply_snapshot(call)
        self._undecided.clear()
        for block in self.blocks:
            if isinstance(block, ToolCallBlock) and not block.ended:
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
        """The stop reason of a stream that did not fail. For a normal end, the content decides."""
        if self.attempt.finish and self.attempt.finish not in NORMAL:
            return self.attempt.finish
        if any(isinstance(block, ProseBlock) and block.kind == "refusal" for block in self.blocks):
            return StopReason.REFUSAL
        runnable = any(call.arguments is not None for call in self.calls)
        return StopReason.TOOL_CALLS if runnable else StopReason.STOP

    def parts(self) -> list[Part]:
        return [b if isinstance(b, ProviderPart) else b.to_part() for b in self.blocks]

    def text_so_far(self, index: int) -> str:
        """A block's text. Text is added before its delta is made, so this is never behind."""
        block = self.blocks[index]
        if self.hider and index in self.hider.shown:
            return "".join(self.hider.shown[index])
        return "".join(block.pieces) if isinstance(block, Block) else ""

    def with_wire_details(self, index: int, part: Part) -> Part:
        """Complete a part that was built from events with what they lack, such as signatures."""
        block = self.blocks[index]
        if isinstance(part, ToolCall) and isinstance(block, ToolCallBlock):
            part = attrs.evolve(part, kind=block.kind)
        if isinstance(part, Text | Thinking | ToolCall):
            part = attrs.evolve(part, provider_data=dict(block.provider_data))
        return part

    # Opening and ending blocks

    def _progress(self) -> tuple[int, int]:
        """Counts that grow with each delta or call fragment, for `fragment_after_finish`."""
        return self.attempt.tool_fragments, self._prose_deltas

    def _content(self) -> tuple[int, ...]:
        """Counts that grow with any content. Unlike `_progress`, they ignore empty fragments."""
        calls = len(self.calls), self.attempt.tool_argument_bytes
        return *calls, self._prose_deltas, self._other_content

    def _open(self, block: ProseBlock | ToolCallBlock | ProviderPart) -> int:
        self.expect_block(0)
        self._end_undecided(uncut=True)
        if self._prose:
            self._end_prose(complete=True)
        if self.hider and isinstance(block, Block):
            self.hider.open(len(self.blocks), block)
        self.blocks.append(block)
        return len(self.blocks) - 1

    def _open_prose(self, kind: ProseKind, key: Hashable) -> ProseBlock:
        block = ProseBlock(key, kind=kind, commentary=key in self._commentary)
        block.index = self._open(block)
        self._prose = self._latest[kind == "thinking", key] = block
        if kind == "thinking":
            self.emit(ev.ThinkingStart, block.index)
        else:
            start = partial(ev.TextStart, commentary=block.commentary)
            self.emit(start, block.index, kind == "refusal")
            for citation in self._early_citations.pop(key, ()):
                self._cite(block, citation)
        return block

    def _end_prose(self, *, complete: bool) -> None:
        block, self._prose = self._prose, None
        assert block is not None
        if block.half:
            block.half = ""
            block.pieces.append("\ufffd")
            self._emit_delta(_DELTAS[block.kind], block.index, "", "\ufffd")
        self._emit_held(_DELTAS[block.kind], block.index)
        block.ended = True
        end = ev.ThinkingEnd if block.kind == "thinking" else ev.TextEnd
        self.emit(end, block.index, block.text(), complete)

    def _flush_tags(self) -> None:
        if self._tags is not None:
            kind, held = self._tags.flush()
            if self._prose or len(self.blocks) < self.policy.max_blocks:
                self._add_split_text(kind, held)

    def _add_split_text(self, kind: ProseKind, piece: str) -> None:
        if kind == "text":
            self.diverted -= len(piece)
        self.prose(kind, piece, self._tags_key, from_tags=True)

    def _cite(self, block: ProseBlock | None, citation: Citation) -> None:
        (block.citations if block else self.sources).append(citation)
        self.emit(ev.CitationAdded, block.index if block else None, citation)

    def _route(
        self, key: Hashable, id: str, name: str, arguments: str, kind: Literal["function", "custom"]
    ) -> ToolCallBlock | None:
        """Find or make the call that a fragment belongs to. An empty fragment makes none."""
        earlier = self._table.by_key.get(key)
        call = self._table.find(key, id, name, arguments)
        if call is None:
            if not (id or name or arguments):
                return None
            self.expect_block(len(self.calls) - len(self._call_ids))
            self._flush_tags()
            if self.calls:
                self.calls[-1].followed = True
            call = ToolCallBlock(key, kind=kind)
            if earlier and not name and not earlier.wire_closed:
                name = earlier.name  # It was announced in the fragment before.
            self._table.add(call)
        if call.index < 0:
            self.retain(len(id) + len(name))
        self._table.identify(call, id, name)
        return call

    def _add_arguments(self, call: ToolCallBlock, arguments: str) -> None:
        if not (arguments := self.append(call, arguments)):
            return
        self.attempt.tool_argument_bytes += len(arguments.encode())
        if call.size and "{" in arguments and arguments.lstrip()[0] == "{":
            call.restarts.append(call.size)
            self._bytes_left -= _BYTES_PER_OFFSET
        call.size += len(arguments)
        call.last_fragment = arguments
        if call.index >= 0:
            self._emit_delta(ev.ToolCallDelta, call.index, call.id, arguments)

    def _apply_snapshot(self, call: ToolCallBlock) -> None:
        snapshot, call.snapshot = call.snapshot, ""
        if snapshot and not call.size:
            self._bytes_left += len(snapshot) * character_width(snapshot)
            self._add_arguments(call, snapshot)

    def _start_ready_calls(self) -> None:
        """Start waiting calls in wire order, up to the first one that does not meet rule 4."""
        calls = self.calls
        while self._started_calls < len(calls):
            call = calls[self._started_calls]
            if not (call.size or call.followed or call.wire_closed):
                return
            if call.name:
                self._start_call(call)
                self._end_if_closed(call)
            elif not call.wire_closed:
                return
            self._started_calls += 1

    def _start_call(self, call: ToolCallBlock) -> None:
        call.index = self._open(call)
        call.id = call.wire_id
        salt = self.stream_id
        while not call.id or call.id in self._call_ids:
            call.id, salt = generated_id(salt, call.index), salt + "+"
        self._call_ids.add(call.id)
        self.emit(ev.ToolCallStart, call.index, call.id, call.name)
        if call.size:
            self._emit_delta(ev.ToolCallDelta, call.index, call.id, call.text())

    def _end_if_closed(self, call: ToolCallBlock) -> None:
        """End an open call that the wire has closed, or else mark it as undecided."""
        if call.index < 0 or call.ended or not call.wire_closed or call in self._undecided:
            return
        if call.size or call.withdrawn or call.followed or call.index < len(self.blocks) - 1:
            self._end_call(call, broken=call.withdrawn, uncut=True)
        else:
            self._undecided.append(call)

    def _end_undecided(self, uncut: bool) -> None:
        while self._undecided:
            self._end_call(self._undecided.pop(0), broken=False, uncut=uncut)

    def _end_call(self, call: ToolCallBlock, *, broken: bool, uncut: bool) -> None:
        """`uncut` says that the token limit is known not to have cut the reply at this call."""
        if call.half:
            call.half = ""
            call.pieces.append("\ufffd")
            self._emit_delta(ev.ToolCallDelta, call.index, call.id, "\ufffd")
        self._emit_held(ev.ToolCallDelta, call.index, call.id)
        if not broken:
            call.arguments, fault = judge_arguments(
                call, self.policy, self.attempt.finish, uncut=uncut or call.followed
            )
            self.call_fault = self.call_fault or fault
        call.ended = True
        self.emit(ev.ToolCallEnd, call.index, call.to_part(), call.arguments is not None)
