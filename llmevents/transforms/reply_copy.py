"""Keeps the grammar in a copy of a reply whose text has been changed.

Each block's end and the final message are made from the copy's own deltas, so all three agree. A
text block may not be empty, so its start waits for its first delta. If none comes, the block is
left out and later blocks move down. Its citations go to the next block if that is text, and
otherwise become the reply's `sources`.
"""

from typing import Any

import attrs

from llmevents import Part, StopReason, Text, Thinking, ToolCall
from llmevents import events as ev
from llmevents.helpers import Fold

BlockStart = ev.TextStart | ev.ThinkingStart | ev.ToolCallStart | ev.PartAdded
ProseEnd = ev.TextEnd | ev.ThinkingEnd
_NOT_TEXT = BlockStart | ev.MessageEnd


def passage_of(item: object) -> tuple[bool, bool] | None:
    """For a text or its start, a value that neighbours share if the reader sees them as one text.

    Claude, for one, begins a new block at each citation, even in mid-sentence.
    """
    return (item.refusal, item.commentary) if isinstance(item, Text | ev.TextStart) else None


def is_cut_off(start: ev.Event | None, following: ev.Event) -> bool:
    """Whether a block that the wire has closed may stop in mid-sentence, as at the token limit."""
    if not isinstance(following, ev.MessageEnd):
        return False
    is_refusal = isinstance(start, ev.TextStart) and start.refusal
    meant = StopReason.REFUSAL if is_refusal else StopReason.PAUSE
    return not (following.message.complete or following.message.stop_reason is meant)


class ReplyCopy:
    """Takes a reply's events with their deltas changed. It leaves `seq` as it is."""

    def __init__(self) -> None:
        self._fold = Fold()
        self._numbers: dict[int, int] = {}  # This maps a block's number to its new number.
        self._waiting: ev.TextStart | None = None
        self._citations: list[ev.CitationAdded] = []  # These have no block yet.
        self._made: list[ev.Event] = []

    def add(self, event: ev.Event) -> None:
        block = getattr(event, "block", None)
        if isinstance(event, ev.TextStart):
            self._waiting = event
        elif isinstance(event, _NOT_TEXT):
            self._cite(None)
            self._emit(self._ending(event) if isinstance(event, ev.MessageEnd) else event)
        elif isinstance(event, ev.Delta):
            if event.delta and self._waiting and self._waiting.block == block:
                self._emit(self._waiting)
                self._waiting = None
                self._cite(block)
            if event.delta and block in self._numbers:
                self._emit(event)
        elif block is not None and block not in self._numbers:
            if isinstance(event, ev.CitationAdded):
                self._citations.append(event)
        elif isinstance(event, ProseEnd):
            part = self._fold.part(self._numbers[event.block])
            assert isinstance(part, Text | Thinking)
            self._emit(attrs.evolve(event, text=part.text))
        else:
            self._emit(event)

    def arguments_of(self, block: int) -> str:
        """The deltas of an open tool call, joined."""
        part = self._fold.part(self._numbers[block])
        return part.raw_arguments if isinstance(part, ToolCall) else ""

    def take(self) -> list[ev.Event]:
        made, self._made = self._made, []
        return made

    def _cite(self, block: int | None) -> None:
        citations, self._citations = self._citations, []
        for citation in citations:
            self._emit(attrs.evolve(citation, block=block))

    def _ending(self, end: ev.MessageEnd) -> ev.MessageEnd:
        told, parts = self._fold.message(), []
        for number, part in zip(self._numbers, told.parts, strict=True):
            parts.append(_with_details(part, end.message.parts[number]))
        message = attrs.evolve(end.message, parts=parts, sources=told.sources)
        return attrs.evolve(end, message=message)

    def _emit(self, event: Any) -> None:
        if isinstance(event, BlockStart):
            self._numbers[event.block] = len(self._numbers)
        block = getattr(event, "block", None)
        if block is not None and self._numbers[block] != block:
            event = attrs.evolve(event, block=self._numbers[block])
        self._fold.add(event)
        self._made.append(event)


def _with_details(part: Part, final: Part) -> Part:
    """The final part has what the events lack, such as a signature."""
    if isinstance(part, Text) and isinstance(final, Text):
        return attrs.evolve(final, text=part.text, citations=part.citations)
    if isinstance(part, Thinking) and isinstance(final, Thinking):
        return attrs.evolve(final, text=part.text)
    if isinstance(part, ToolCall) and isinstance(final, ToolCall):
        return attrs.evolve(final, raw_arguments=part.raw_arguments)
    return final
