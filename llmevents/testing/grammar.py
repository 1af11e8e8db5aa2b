"""Checks that events obey the grammar.

This module shares no code with the assembler that produces the events, so that one bug cannot
affect both.
"""

import json
from collections.abc import Iterable

import attrs

from llmevents import events as ev
from llmevents.errors import LLMEventsError
from llmevents.message import Citation, Message, Part, Text, Thinking, ToolCall
from llmevents.outcome import StopReason
from llmevents.serialize import to_dict

_Start = ev.TextStart | ev.ThinkingStart | ev.ToolCallStart
_End = ev.TextEnd | ev.ThinkingEnd | ev.ToolCallEnd


class GrammarError(LLMEventsError, AssertionError):
    """Raised by `check_grammar`. Its message names the broken rule and the event that broke it."""


def check_grammar(events: Iterable[ev.Event], *, coalesced: bool = False) -> None:
    """Raise `GrammarError` unless each stream among `events` is whole and well-formed.

    Args:
        events: The events of one or more streams, in the order in which they were published.
        coalesced: Allow the gaps in `seq` that merged deltas leave.
    """
    __tracebackhide__ = True
    checkers: dict[str, _Checker] = {}
    for event in events:
        checkers.setdefault(event.stream_id, _Checker(coalesced)).check(event)
    if not checkers:
        raise GrammarError("a stream begins with message_start, but there are no events")
    for checker in checkers.values():
        checker.require(isinstance(checker.last, ev.MessageEnd), "a stream ends with message_end")


@attrs.define
class _Checker:
    """Checks the events of one stream, one at a time.

    Attributes:
        coalesced: Whether gaps in `seq` are allowed.
        last: The latest event, which an error message quotes.
        parts: The part that each block's events describe, or `None` while the block is open.
        open: The start event and the deltas so far of each open block, by block number.
        citations: The citations so far, by block number. `None` holds those of no block.
        call_ids: The ids of the tool calls so far.
    """

    coalesced: bool
    last: ev.Event | None = None
    parts: list[Part | None] = attrs.Factory(list)
    open: dict[int, tuple[_Start, list[str]]] = attrs.Factory(dict)
    citations: dict[int | None, list[Citation]] = attrs.Factory(dict)
    call_ids: set[str] = attrs.Factory(set)

    def require(self, holds: object, rule: str) -> None:
        __tracebackhide__ = True
        if not holds:
            raise GrammarError(f"broken rule: {rule}\nat event: {self.last!r:.500}")

    def check(self, event: ev.Event) -> None:
        before, self.last = self.last, event
        self._check_place(before, event)
        if isinstance(event, _Start | ev.PartAdded):
            self._check_start(event)
        elif isinstance(event, ev.Delta | _End):
            self._check_inside(event)
        elif isinstance(event, ev.CitationAdded):
            self.require(self._may_be_cited(event.block), "a citation is for a text block")
            self.citations.setdefault(event.block, []).append(event.citation)
        elif isinstance(event, ev.Retry):
            self.require(not self.parts, "retry comes only before the first block")
        elif isinstance(event, ev.MessageEnd):
            self.require(not self.open, f"every start has an end (open: {list(self.open)})")
            self._check_parts(event.message)
            self._check_ending(event.message)

    def _check_place(self, before: ev.Event | None, event: ev.Event) -> None:
        first = isinstance(event, ev.MessageStart)
        self.require(first == (before is None), "message_start comes first, and once")
        self.require(not isinstance(before, ev.MessageEnd), "nothing follows message_end")
        expected = before.seq + 1 if before else 0
        gap = self.coalesced and event.seq > expected
        self.require(event.seq == expected or gap, f"seq counts up from 0 (expected {expected})")
        self.require(not before or event.time >= before.time, "time never decreases")
        value = event.delta if isinstance(event, ev.Delta) else to_dict(event)
        try:
            if not first:  # `message_start` is exempt, because its request comes from the caller.
                json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
        except ValueError:
            self.require(False, "every string encodes as UTF-8, and every number as JSON")

    def _may_be_cited(self, block: int | None) -> bool:
        if block is None:
            return True
        if block in self.open:
            return isinstance(self.open[block][0], ev.TextStart)
        return 0 <= block < len(self.parts) and isinstance(self.parts[block], Text)

    def _check_start(self, event: _Start | ev.PartAdded) -> None:
        self.require(event.block == len(self.parts), "blocks count from 0, in order of opening")
        newest = self.open.get(event.block - 1, (None,))[0]
        prose = isinstance(newest, ev.TextStart | ev.ThinkingStart)
        self.require(not prose, "text and thinking end before another block begins")
        if isinstance(event, ev.PartAdded):
            self.parts.append(event.part)
            return
        self.parts.append(None)
        self.open[event.block] = event, []
        if isinstance(event, ev.ToolCallStart):
            fresh = event.id and event.id not in self.call_ids
            self.require(fresh and event.name, "a call has a name, and an id of its own")
            self.call_ids.add(event.id)

    def _check_inside(self, event: ev.Delta | _End) -> None:
        """Check a delta or an end event against the open block that it belongs to."""
        kind = event.type.rpartition("_")[0]
        inside = event.block in self.open and self.open[event.block][0].type == f"{kind}_start"
        self.require(inside, "deltas and ends come only after their block's start, before its end")
        start, deltas = self.open[event.block]
        if isinstance(event, ev.Delta):
            self.require(event.delta, "no delta is empty")
            same_id = getattr(event, "id", None) == getattr(start, "id", None)
            self.require(same_id, "a call's id never changes")
            deltas.append(event.delta)
            return
        del self.open[event.block]
        self.parts[event.block] = self._ended_part(start, "".join(deltas), event)

    def _ended_part(self, start: _Start, joined: str, end: _End) -> Part:
        """Check a block's end against its start and deltas, and return the part they describe."""
        if isinstance(end, ev.ToolCallEnd):
            assert isinstance(start, ev.ToolCallStart)
            call = end.call
            same = (call.id, call.name) == (start.id, start.name)
            self.require(same, "a call's id and name never change")
            self.require(call.raw_arguments == joined, "raw_arguments is the deltas joined")
            self.require(call.complete == end.complete, "a call and its end agree on complete")
            self.require(call.complete or not call.arguments, "an incomplete call has no arguments")
            return attrs.evolve(call, provider_data={})
        self.require(end.text == joined, "an end's text is the deltas joined")
        if isinstance(start, ev.TextStart):
            self.require(joined, "no text block is empty")
            return Text(joined, start.refusal)
        return Thinking(joined)

    def _check_parts(self, message: Message) -> None:
        """Check that the final message matches the earlier events.

        `provider_data` is ignored, because it may arrive after its block has ended.
        """
        rule = "message_end holds all that subscribers were told"
        self.require(len(message.parts) == len(self.parts), f"{rule}: one part for each block")
        for block, (final, told) in enumerate(zip(message.parts, self.parts, strict=True)):
            if isinstance(told, Text):
                told = attrs.evolve(told, citations=self.citations.get(block, ()))
            if isinstance(final, Text | Thinking | ToolCall):
                final = attrs.evolve(final, provider_data={})
            self.require(final == told, f"{rule}: block {block} differs")
        self.require(list(message.sources) == self.citations.get(None, []), f"{rule}: sources")

    def _check_ending(self, message: Message) -> None:
        reason = message.stop_reason
        self.require(reason is not None, "a finished message has a stop reason")
        failed = reason is StopReason.ERROR
        self.require(failed == bool(message.error), "error is set just when stop_reason is error")
        calls = reason is StopReason.TOOL_CALLS
        self.require(calls == bool(message.tool_calls), "stop_reason tool_calls means calls to run")
