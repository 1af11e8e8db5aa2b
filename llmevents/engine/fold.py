"""Rebuilds the message so far from a stream's events, and ends a stream that never got its ending.

It is the only fold of one reply. `transcript/` builds turns out of it.
"""

import copy
import io
from typing import Any

import attrs

from llmevents.values import events as ev
from llmevents.values.jsonvalue import loads
from llmevents.values.message import Citation, Message, Part, Text, Thinking, ToolCall
from llmevents.values.outcome import ErrorInfo, Observation, StopReason
from llmevents.values.request_events import as_message_end, as_message_start, as_request_end


class Fold:
    """Adds up one stream's events. It may begin mid-stream. Not thread-safe.

    Attributes:
        start: The stream's `message_start`, if it was seen.
        end: Its `message_end`, once that has come.
        last: The latest event.
    """

    def __init__(self) -> None:
        self.start: ev.MessageStart | None = None
        self.end: ev.MessageEnd | None = None
        self.last: ev.Event | None = None
        self._parts: dict[int, Part] = {}
        self._open: dict[int, io.StringIO] = {}
        self._citations: dict[int | None, list[Citation]] = {}
        self._attempts = 1
        self._request: ev.RequestStart | None = None

    def add(self, event: ev.Event) -> None:
        self.last = event
        match event:
            case ev.TextDelta() | ev.ThinkingDelta() | ev.ToolCallDelta():
                if event.block not in self._open:
                    self._begin(event)
                self._open[event.block].write(event.delta)
            case ev.TextStart() | ev.ThinkingStart() | ev.ToolCallStart():
                self._begin(event)
            case ev.TextEnd():
                begun = self._parts.get(event.block)
                flagged = begun if isinstance(begun, Text) else Text("")
                self._end_block(event.block, attrs.evolve(flagged, text=event.text))
            case ev.ThinkingEnd():
                self._end_block(event.block, Thinking(event.text))
            case ev.ToolCallEnd():
                self._end_block(event.block, event.call)
            case ev.PartAdded():
                self._end_block(event.block, event.part)
            case ev.CitationAdded():
                self._citations.setdefault(event.block, []).append(event.citation)
            case ev.Retry():
                self._attempts = event.attempt + 1
            case ev.MessageStart():
                self.start = event
            case ev.MessageEnd():
                self.end = event
            case ev.RequestStart():
                self.start, self._request = as_message_start(event), event
            case ev.RequestEnd():
                self.end = as_message_end(event)

    @property
    def blocks(self) -> int:
        """How many blocks have been seen."""
        return len(self._parts)

    @property
    def open_blocks(self) -> list[int]:
        return sorted(self._open)

    def copy(self) -> "Fold":
        """A fold in the same state, which can be closed without changing this one."""
        other = copy.copy(self)
        other._parts = dict(self._parts)  # noqa: SLF001
        other._open = dict(self._open)  # noqa: SLF001
        return other

    def is_open(self, block: int) -> bool:
        return block in self._open

    def write(self, block: int, text: str) -> None:
        """Add text to an open block, for a caller that has the text but not the deltas."""
        self._open[block].write(text)

    def part(self, block: int) -> Part:
        """A block that has been seen, as far as it has come."""
        part = self._parts[block]
        if block in self._open:
            text = self._open[block].getvalue()
            if isinstance(part, ToolCall):
                part = attrs.evolve(part, raw_arguments=text)
            elif isinstance(part, Text | Thinking):
                part = attrs.evolve(part, text=text)
        if isinstance(part, Text):
            part = attrs.evolve(part, citations=self._citations.get(block, ()))
        return part

    def message(self) -> Message:
        """The reply so far. Until `message_end` it has no stop reason, so it is not `complete`."""
        if self.end:
            return self.end.message
        return Message(
            "assistant",
            map(self.part, sorted(self._parts)),
            model=self.start.model if self.start else None,
            provider=self.start.provider if self.start else None,
            sources=tuple(self._citations.get(None, ())),
        )

    def close(
        self, error: ErrorInfo | None, outcome: str, start: ev.MessageStart | None = None
    ) -> list[ev.Event]:
        """Add and return the events that end the stream. There are none if it has ended.

        Args:
            error: Why it failed. Without one, it ends as cancelled.
            outcome: For the `Observation`.
            start: The event to begin with, if no event at all has been seen.
        """
        closing: list[ev.Event] = []
        if start and self.last is None:
            self.add(start)
            closing.append(start)
        if self.end or self.last is None:
            return []

        def emit(cls: type[ev.Event], *fields: Any) -> None:
            assert self.last is not None
            closing.append(cls(self.last.stream_id, self.last.seq + 1, self.last.time, *fields))
            self.add(closing[-1])

        for block in sorted(self._open):
            match self.part(block):
                case Text(text=""):  # Its first delta was lost, and no text block may be empty.
                    emit(ev.TextDelta, block, "\ufffd")
                    emit(ev.TextEnd, block, "\ufffd", False)
                case Text(text=text):
                    emit(ev.TextEnd, block, text, False)
                case Thinking(text=text):
                    emit(ev.ThinkingEnd, block, text, False)
                case call:
                    emit(ev.ToolCallEnd, block, call, False)
        reason = StopReason.ERROR if error else StopReason.CANCELLED
        message = attrs.evolve(self.message(), stop_reason=reason, error=error)
        valid = all(_arguments_parse(part) for part in message.parts if isinstance(part, ToolCall))
        emit(
            ev.MessageEnd,
            message,
            Observation(outcome=outcome, tool_arguments_valid=valid, attempts=self._attempts),
            self.start.metadata if self.start else {},
        )
        if self._request and self.end:
            self.last = closing[-1] = as_request_end(self.end, self._request)
        return closing

    def _begin(self, event: ev.TextStart | ev.ThinkingStart | ev.ToolCallStart | ev.Delta) -> None:
        part: Part
        if isinstance(event, ev.ToolCallStart | ev.ToolCallDelta):
            part = ToolCall(event.id, getattr(event, "name", ""), complete=False)
        elif isinstance(event, ev.TextStart):
            part = Text("", event.refusal, commentary=event.commentary)
        elif isinstance(event, ev.TextDelta):
            part = Text("")
        else:
            part = Thinking("")
        self._parts[event.block] = part
        self._open[event.block] = io.StringIO(newline="")

    def _end_block(self, block: int, part: Part) -> None:
        self._parts[block] = part
        self._open.pop(block, None)


def _arguments_parse(call: ToolCall) -> bool:
    """As in a live stream, no arguments and `null` count as an empty object."""
    if call.complete or call.kind == "custom" or not call.raw_arguments.strip():
        return True
    try:
        return isinstance(loads(call.raw_arguments), dict | None)
    except (ValueError, RecursionError):
        return False
