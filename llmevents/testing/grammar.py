"""Checks that events obey the grammar.

This module shares no code with the assembler that produces the events, so that one bug cannot
affect both.
"""

import json
from collections.abc import Iterable
from typing import ClassVar, get_args

import attrs

from llmevents import (
    Citation,
    LLMEventsError,
    Message,
    Part,
    StopReason,
    Text,
    Thinking,
    ToolCall,
    to_dict,
)
from llmevents import events as ev

_Start = ev.TextStart | ev.ThinkingStart | ev.ToolCallStart
_End = ev.TextEnd | ev.ThinkingEnd | ev.ToolCallEnd


class GrammarError(LLMEventsError, AssertionError):
    """Raised by `check_grammar`. Its message names the broken rule and the event that broke it."""


def check_grammar(events: Iterable[ev.Event], *, coalesced: bool = False) -> None:
    """Raise `GrammarError` unless each stream and run among `events` is whole and well-formed.

    Where a parent is among them, its children must begin and end inside it.

    Args:
        events: The events of any number of streams and runs, in the order of their publishing.
        coalesced: Allow the gaps in `seq` that merged deltas leave.
    """
    __tracebackhide__ = True
    checkers: dict[str, _Checker] = {}
    orphans: set[str] = set()  # These ids were named as a parent before they were seen.
    for event in events:
        if (checker := checkers.get(event.stream_id)) is None:
            kind: type[_Checker]
            kind = _RunChecker if isinstance(event, ev.RunEvent) else _StreamChecker
            kind = _RequestChecker if isinstance(event, ev.RequestEvent) else kind
            checker = checkers[event.stream_id] = kind(coalesced)
        checker.check(event)
        if isinstance(event, ev.Start):
            checker.require(event.stream_id not in orphans, "a parent begins before its children")
            checker.require(event.parent_id or event.parent_tool is None, "a tool is in a run")
            if event.parent_id in checkers:
                checker.join(checkers[event.parent_id], event)
            elif event.parent_id:
                orphans.add(event.parent_id)
    if not checkers:
        raise GrammarError("a stream begins with message_start, but there are no events")
    for checker in checkers.values():
        checker.require(checker.has_ended, f"a {checker.noun} ends with {checker.prefix}_end")


@attrs.define
class _Checker:
    """Checks the events of one stream or run, one at a time.

    Attributes:
        coalesced: Whether gaps in `seq` are allowed.
        last: The latest event, which an error message quotes.
    """

    noun: ClassVar[str]
    prefix: ClassVar[str]
    coalesced: bool
    last: ev.Event | None = None

    @property
    def has_ended(self) -> bool:
        return isinstance(self.last, ev.End)

    def require(self, holds: object, rule: str) -> None:
        __tracebackhide__ = True
        if not holds:
            raise GrammarError(f"broken rule: {rule}\nat event: {self.last!r:.500}")

    def join(self, parent: "_Checker", start: ev.Start) -> None:
        self.require(isinstance(parent, _RunChecker) and parent is not self, "a parent is a run")
        assert isinstance(parent, _RunChecker)
        self.require(not parent.has_ended, "a child begins before its parent ends")
        tool = start.parent_tool
        self.require(tool is None or tool in parent.open, "a child begins inside its tool run")
        parent.children.setdefault(tool, []).append(self)

    def check(self, event: ev.Event) -> None:
        before, self.last = self.last, event
        is_own = isinstance(event, ev.RunEvent) == isinstance(self, _RunChecker)
        is_own &= isinstance(event, ev.RequestEvent) == isinstance(self, _RequestChecker)
        self.require(is_own, "an id is that of a stream or of a run, never of both")
        first = isinstance(event, ev.Start)
        self.require(first == (before is None), f"{self.prefix}_start comes first, and once")
        self.require(not isinstance(before, ev.End), f"nothing follows {self.prefix}_end")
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


class _RequestChecker(_Checker):
    noun = prefix = "request"


@attrs.define
class _RunChecker(_Checker):
    """Checks a run.

    Attributes:
        tools: The number of tool runs so far.
        open: The call of each open tool run, by index.
        approvals: For each open tool run that has asked, its decision, or `None` while it waits.
        children: By the index of their tool run. `None` holds the run's own.
    """

    noun = prefix = "run"
    tools: int = 0
    open: dict[int, ToolCall] = attrs.Factory(dict)
    approvals: dict[int, str | None] = attrs.Factory(dict)
    children: dict[int | None, list[_Checker]] = attrs.Factory(dict)

    def check(self, event: ev.Event) -> None:
        super().check(event)
        if isinstance(event, ev.ToolRunStart):
            self.require(event.index == self.tools, "tool runs count from 0, in order of starting")
            self.require(event.call.complete, "only a complete call is run")
            self.open[event.index], self.tools = event.call, self.tools + 1
        elif isinstance(event, ev.ApprovalStart):
            self.require(event.index in self.open, "an approval is for an open tool run")
            self.require(event.index not in self.approvals, "a tool run asks once")
            self.approvals[event.index] = None
        elif isinstance(event, ev.ApprovalEnd):
            self.require(
                self.approvals.get(event.index, "") is None,
                "an approval ends once, after its start",
            )
            self.require(event.decision in get_args(ev.Decision), "the decision is a known one")
            self.approvals[event.index] = event.decision
        elif isinstance(event, ev.ToolRunProgress | ev.ToolRunEnd):
            self.require(event.index in self.open, "progress and ends are for an open tool run")
        if isinstance(event, ev.ToolRunProgress):
            self.require(event.delta, "no delta is empty")
        elif isinstance(event, ev.ToolRunEnd):
            self._check_children(event.index)
            decision = self.approvals.pop(event.index, "allowed")
            self.require(decision, "an approval ends before its tool run does")
            self.require(
                decision == "allowed" or event.outcome != "ok",
                "a tool that was not allowed is not ok",
            )
            call, result = self.open.pop(event.index), event.result
            self.require(event.outcome in get_args(ev.ToolOutcome), "the outcome is a known one")
            self.require(result.call_id == call.id, "a tool run's result answers its call")
            self.require(
                result.is_error == (event.outcome != "ok"), "only an ok result is no error"
            )
        elif isinstance(event, ev.RunEnd):
            self.require(not self.open, f"every start has an end (open: {list(self.open)})")
            self.require(event.outcome in get_args(ev.RunOutcome), "the outcome is a known one")
            self._check_children(None)

    def _check_children(self, tool: int | None) -> None:
        ended = all(child.has_ended for child in self.children.pop(tool, ()))
        self.require(ended, "a parent ends after its children")


@attrs.define
class _StreamChecker(_Checker):
    """Checks a stream.

    Attributes:
        parts: The part that each block's events describe, or `None` while the block is open.
        open: The start event and the deltas so far of each open block, by block number.
        citations: The citations so far, by block number. `None` holds those of no block.
        call_ids: The ids of the tool calls so far.
    """

    noun, prefix = "stream", "message"
    parts: list[Part | None] = attrs.Factory(list)
    open: dict[int, tuple[_Start, list[str]]] = attrs.Factory(dict)
    citations: dict[int | None, list[Citation]] = attrs.Factory(dict)
    call_ids: set[str] = attrs.Factory(set)

    def check(self, event: ev.Event) -> None:
        super().check(event)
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
            return Text(joined, start.refusal, commentary=start.commentary)
        return Thinking(joined)

    def _check_parts(self, message: Message) -> None:
        """Check that the final message matches the earlier events.

        `provider_data` is ignored, because it may arrive after its block has ended. So may the
        news that a text is commentary.
        """
        rule = "message_end holds all that subscribers were told"
        self.require(len(message.parts) == len(self.parts), f"{rule}: one part for each block")
        for block, (final, told) in enumerate(zip(message.parts, self.parts, strict=True)):
            if isinstance(told, Text):
                told = attrs.evolve(told, citations=self.citations.get(block, ()))
                if isinstance(final, Text) and final.commentary:
                    told = attrs.evolve(told, commentary=True)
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
