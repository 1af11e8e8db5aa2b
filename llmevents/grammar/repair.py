"""Rebuilds a valid sequence of events from what an audit log holds of one stream.

A log may lack events: the `blocks` level leaves out deltas, a full disk loses some, and a crash
cuts off the rest. Events are passed on for as long as they fit the grammar. A block that has no
deltas gets its whole text as one. After an event that does not fit, or a known gap, nothing is
passed on until `message_end`, whose message holds everything that was missed.
"""

from collections.abc import Callable
from typing import Any

import attrs

from llmevents import events as ev
from llmevents.grammar.fold import Fold
from llmevents.message import Message, Part, Text, Thinking, ToolCall
from llmevents.outcome import ErrorInfo, ErrorKind, StopReason

UNFINISHED = ErrorInfo(ErrorKind.TRUNCATED, "the log ends before the reply does")
_INCONSISTENT = ErrorInfo(ErrorKind.TRUNCATED, "the log lacks part of the reply")


class Repairer:
    """Gives `publish` the repaired events, numbered afresh. Set `has_gap` when some are lost."""

    def __init__(self, first: ev.Event, publish: Callable[[ev.Event], None]) -> None:
        self.has_gap = not isinstance(first, ev.MessageStart)
        self._publish = publish
        self._fold = Fold()
        self._stream_id = first.stream_id
        self._time = first.time
        # A text block may not be empty, so its start waits here until its text is known to follow.
        self._waiting: list[ev.Event] = []

    def add(self, event: ev.Event) -> None:
        if isinstance(event, ev.MessageEnd):
            self._finish(event)
        elif self.has_gap:
            return
        elif self._waiting and isinstance(event, ev.CitationAdded | ev.RawFrame):
            self._waiting.append(event)
        else:
            waiting, self._waiting = self._waiting, []
            for earlier in waiting:
                self._pass_on(earlier)
            if isinstance(event, ev.TextStart):
                self._waiting.append(event)
            else:
                self._pass_on(event)

    def close(self, error: ErrorInfo | None, outcome: str) -> None:
        """End the stream, unless it has ended. If `publish` raises, the rest is still sent."""
        failure, start = None, ev.MessageStart(self._stream_id, 0, self._time)
        for event in self._fold.close(error, outcome, start):
            try:
                self._publish(event)
            except Exception as raised:
                failure = failure or raised
        if failure:
            raise failure

    def fail(self, error: ErrorInfo = UNFINISHED) -> None:
        self.close(error, "unfinished")

    def _pass_on(self, event: ev.Event) -> None:
        self.has_gap = self.has_gap or not self._fits(event)
        if self.has_gap:
            return
        self._time = max(self._time, event.time)
        if isinstance(event, ev.TextEnd | ev.ThinkingEnd | ev.ToolCallEnd):
            self._fill(event.block, _ended_text(event))
        self._send(event)

    def _fits(self, event: ev.Event) -> bool:
        fold = self._fold
        match event:
            case ev.TextDelta() | ev.ThinkingDelta() | ev.ToolCallDelta():
                return fold.is_open(event.block)
            case ev.TextStart() | ev.ThinkingStart() | ev.ToolCallStart() | ev.PartAdded():
                newest = event.block - 1
                in_prose = fold.is_open(newest) and not isinstance(fold.part(newest), ToolCall)
                return event.block == fold.blocks and not in_prose
            case ev.TextEnd() | ev.ThinkingEnd() | ev.ToolCallEnd():
                return fold.is_open(event.block) and _ended_text(event).startswith(
                    _text(fold.part(event.block))
                )
            case ev.CitationAdded():
                return event.block is None or event.block < fold.blocks
        return True

    def _finish(self, end: ev.MessageEnd) -> None:
        message, fold = end.message, self._fold
        if fold.last is None:
            self._emit(ev.MessageStart, message.provider, message.model, None, end.metadata)
        self._time = max(self._time, end.time)
        if not self._leads_to(message):
            self.fail(_INCONSISTENT)
            return
        broken = message.stop_reason in (StopReason.ERROR, StopReason.CANCELLED)
        for block, part in enumerate(message.parts):
            self._catch_up(block, part, cut=broken and block == len(message.parts) - 1)
        for citation in message.sources[len(fold.message().sources) :]:
            self._emit(ev.CitationAdded, None, citation)
        self._send(end)

    def _leads_to(self, message: Message) -> bool:
        """Whether what has been passed on is a beginning of the final message."""
        fold = self._fold
        for block, final in enumerate(message.parts[: fold.blocks]):
            sent = fold.part(block)
            agrees = str.startswith if fold.is_open(block) else str.__eq__
            if type(final) is not type(sent) or not agrees(_text(final), _text(sent)):
                return False
        return len(message.parts) >= fold.blocks

    def _catch_up(self, block: int, part: Part, *, cut: bool) -> None:
        """Send whichever events of a part of the final message have not been sent."""
        if block == self._fold.blocks:
            match part:
                case Text():
                    self._emit(ev.TextStart, block, part.refusal)
                case Thinking():
                    self._emit(ev.ThinkingStart, block)
                case ToolCall():
                    self._emit(ev.ToolCallStart, block, part.id, part.name)
                case _:
                    self._emit(ev.PartAdded, block, part)
        if self._fold.is_open(block):
            self._fill(block, _text(part))
            if isinstance(part, ToolCall):
                self._emit(ev.ToolCallEnd, block, part, part.complete)
            elif isinstance(part, Text | Thinking):
                end = ev.TextEnd if isinstance(part, Text) else ev.ThinkingEnd
                self._emit(end, block, part.text, not (cut or part.provider_data.get("withdrawn")))
        if isinstance(part, Text) and isinstance(sent := self._fold.part(block), Text):
            for citation in part.citations[len(sent.citations) :]:
                self._emit(ev.CitationAdded, block, citation)

    def _fill(self, block: int, text: str) -> None:
        """Send what an open block lacks of `text`, as one delta."""
        sent = self._fold.part(block)
        if not (rest := text[len(_text(sent)) :]):
            return
        if isinstance(sent, ToolCall):
            self._emit(ev.ToolCallDelta, block, sent.id, rest)
        else:
            self._emit(ev.TextDelta if isinstance(sent, Text) else ev.ThinkingDelta, block, rest)

    def _emit(self, cls: type[ev.Event], *fields: Any) -> None:
        self._send(cls(self._stream_id, 0, self._time, *fields))

    def _send(self, event: ev.Event) -> None:
        seq = self._fold.last.seq + 1 if self._fold.last else 0
        if (event.seq, event.time) != (seq, self._time):
            event = attrs.evolve(event, seq=seq, time=self._time)
        self._fold.add(event)
        self._publish(event)


def _text(part: Part) -> str:
    if isinstance(part, ToolCall):
        return part.raw_arguments
    return part.text if isinstance(part, Text | Thinking) else ""


def _ended_text(end: ev.TextEnd | ev.ThinkingEnd | ev.ToolCallEnd) -> str:
    return end.call.raw_arguments if isinstance(end, ev.ToolCallEnd) else end.text
