"""Rebuilds a valid sequence of events from what an audit log holds.

A log may lack events: the `blocks` level leaves out deltas, a full disk loses some, and a crash
cuts off the rest. Events are passed on for as long as they fit the grammar. A block that has no
deltas gets its whole text as one. After an event that does not fit, or a known gap, nothing is
passed on until `message_end`, whose message holds everything that was missed.

`Repairer` does that for one stream. `TreeRepairer` has one for each open stream, and repairs runs
and their nesting. A run's end repeats nothing, so all of its events are passed on, even after a
gap. A start that is missing is made up, and an end waits for the ends of its children.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import attrs

from llmevents.engine.fold import Fold
from llmevents.transcript.runs import OpenTree, RunFold
from llmevents.values import events as ev
from llmevents.values.message import Message, Part, Text, Thinking, ToolCall
from llmevents.values.outcome import ErrorInfo, ErrorKind, StopReason

UNFINISHED = ErrorInfo(ErrorKind.TRUNCATED, "the log ends before the reply does")
_INCONSISTENT = ErrorInfo(ErrorKind.TRUNCATED, "the log lacks part of the reply")
_UNFINISHED_RUN = ErrorInfo(ErrorKind.TRUNCATED, "the log ends before the run does")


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
        elif isinstance(event, ev.RequestEvent):
            if isinstance(event, ev.RequestEnd) and self._fold.last is None:
                facts = event.operation, None, event.model, event.server, event.metadata
                self._emit(ev.RequestStart, *facts)
            self._time = max(self._time, event.time)
            self._send(event)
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

    def fail(self, error: ErrorInfo = UNFINISHED) -> None:
        """End the stream, unless it has ended."""
        start = ev.MessageStart(self._stream_id, 0, self._time)
        _publish_all(self._fold.close(error, "unfinished", start), self._publish)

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
                    start = partial(ev.TextStart, commentary=part.commentary)
                    self._emit(start, block, part.refusal)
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

    def _emit(self, cls: Callable[..., ev.Event], *fields: Any) -> None:
        self._send(cls(self._stream_id, 0, self._time, *fields))

    def _send(self, event: ev.Event) -> None:
        seq = self._fold.last.seq + 1 if self._fold.last else 0
        if (event.seq, event.time) != (seq, self._time):
            event = attrs.evolve(event, seq=seq, time=self._time)
        self._fold.add(event)
        self._publish(event)


_InTool = ev.ToolRunProgress | ev.ApprovalStart | ev.ApprovalEnd


@attrs.define
class _Run:
    """What `TreeRepairer` keeps of an open run, besides its fold.

    Attributes:
        id: The run's id.
        time: The time of the latest end under it.
        indexes: The new index of each open tool run, by its index in the log.
        children: The new index of the tool run that each open child is in, by the child's id.
        early_output: The events of tool runs that have no start. Only their ends name the call.
        waiting_ends: The ends that have come before those of their children.
    """

    id: str
    time: float
    indexes: dict[int, int] = attrs.Factory(dict)
    children: dict[str, int | None] = attrs.Factory(dict)
    early_output: dict[int, list[_InTool]] = attrs.Factory(dict)
    waiting_ends: list[ev.ToolRunEnd | ev.RunEnd] = attrs.Factory(list)


class TreeRepairer:
    """Gives `publish` the repaired events of any number of streams and runs.

    Args:
        publish: It is called with each event.
        without_start: The metadata of the runs that have no `run_start`, by id. They must be known
            beforehand, since a child's events may come before any of the run's own.
    """

    def __init__(
        self, publish: Callable[[ev.Event], None], without_start: dict[str, dict[str, Any]]
    ) -> None:
        self._publish = publish
        self._without_start = dict(without_start)
        self._published = OpenTree()
        self._streams: dict[str, Repairer] = {}
        self._runs: dict[str, _Run] = {}
        self._parents: dict[str, _Run] = {}

    @property
    def is_idle(self) -> bool:
        return not (self._streams or self._runs)

    def add(self, event: ev.Event) -> None:
        id = event.stream_id
        if isinstance(event, ev.Start):
            self.fail(id)
            event = self._join_parent(event)
        if isinstance(event, ev.RunEvent):
            if id not in self._streams:
                self._add_to_run(event)
        elif id not in self._runs:
            if id not in self._streams:
                self._streams[id] = Repairer(event, self._send)
            self._streams[id].add(event)
            if isinstance(event, ev.End):
                self._remove(id)

    def note_gap(self) -> None:
        """Events may have been lost here."""
        for stream in self._streams.values():
            stream.has_gap = True

    def fail(self, id: str) -> None:
        """End a stream or a run as unfinished, after all under it. It need not be open."""
        if run := self._runs.get(id):
            for child in reversed(list(run.children)):
                self.fail(child)
        if id in self._streams:
            self._streams[id].fail()
        elif id in self._runs:
            for event in self._closing_events(self._runs[id]):
                self._send_in_run(event)
        self._remove(id)

    def fail_all(self) -> None:
        for id in [*self._streams, *self._runs]:
            self.fail(id)

    def close(self, error: ErrorInfo | None, outcome: str) -> None:
        """End all that has been published and is open, wherever `add` or `fail` was interrupted."""
        _publish_all(self._published.close(error, outcome), self._publish)

    def _join_parent(self, start: ev.Start) -> ev.Start:
        if (id := start.parent_id) is None:
            return start
        if id in self._without_start and id != start.stream_id and id not in self._streams:
            self._run_for(id, start.time)
        if (run := self._runs.get(id)) is None:
            return start
        tool = None if start.parent_tool is None else run.indexes.get(start.parent_tool)
        run.children[start.stream_id], self._parents[start.stream_id] = tool, run
        return start if tool == start.parent_tool else attrs.evolve(start, parent_tool=tool)

    def _run_for(self, id: str, time: float) -> _Run:
        if id not in self._runs:
            self._runs[id] = _Run(id, time)
            self._send(ev.RunStart(id, 0, time, metadata=self._without_start.pop(id, {})))
        return self._runs[id]

    def _add_to_run(self, event: ev.RunEvent) -> None:
        if isinstance(event, ev.RunStart):
            self._runs[event.stream_id] = _Run(event.stream_id, event.time)
            self._send(attrs.evolve(event, seq=0))
            return
        run = self._run_for(event.stream_id, event.time)
        match event:
            case ev.ToolRunStart():
                run.indexes[event.index] = self._fold_of(run.id).tools
                self._send_in_run(attrs.evolve(event, index=run.indexes[event.index]))
            case ev.ToolRunProgress() | ev.ApprovalStart() | ev.ApprovalEnd() if (
                event.index in run.indexes
            ):
                self._add_to_tool(attrs.evolve(event, index=run.indexes[event.index]))
            case ev.ToolRunProgress() | ev.ApprovalStart() | ev.ApprovalEnd():
                run.early_output.setdefault(event.index, []).append(event)
            case ev.ToolRunEnd():
                if event.index not in run.indexes:
                    self._begin_tool_late(run, event)
                index = run.indexes.pop(event.index)
                if self._fold_of(run.id).approvals.get(index):
                    self._send_in_run(ev.ApprovalEnd(run.id, 0, event.time, index, "cancelled"))
                run.waiting_ends.append(attrs.evolve(event, index=index))
            case ev.RunEnd():
                run.waiting_ends.append(event)
            case _:
                self._send_in_run(event)
        self._send_waiting_ends(run)

    def _add_to_tool(self, event: _InTool) -> None:
        fold = self._fold_of(event.stream_id)
        if isinstance(event, ev.ApprovalEnd) and event.index not in fold.approvals:
            self._send_in_run(ev.ApprovalStart(event.stream_id, 0, event.time, event.index))
        if fold.fits(event):
            self._send_in_run(event)

    def _begin_tool_late(self, run: _Run, end: ev.ToolRunEnd) -> None:
        output = run.early_output.pop(end.index, [])
        call, time = ToolCall(end.result.call_id, end.result.name), [*output, end][0].time
        self._add_to_run(ev.ToolRunStart(run.id, 0, time, end.index, call))
        for event in output:
            self._add_to_run(event)

    def _send_waiting_ends(self, run: _Run) -> None:
        ends, run.waiting_ends = run.waiting_ends, []
        for end in ends:
            if isinstance(end, ev.ToolRunEnd) and end.index not in run.children.values():
                self._send_in_run(end)
            elif isinstance(end, ev.RunEnd) and not run.children:
                *lost_tool_ends, _ = self._closing_events(run)
                for event in (*lost_tool_ends, end):
                    self._send_in_run(event)
                self._remove(run.id)
                return
            else:
                run.waiting_ends.append(end)

    def _closing_events(self, run: _Run) -> list[ev.Event]:
        """Make a run's closing events on a copy of its fold, since they are not published yet."""
        fold = copy.copy(self._fold_of(run.id))
        fold.open, fold.approvals = dict(fold.open), dict(fold.approvals)
        return [attrs.evolve(event, time=run.time) for event in fold.close(_UNFINISHED_RUN)]

    def _remove(self, id: str) -> None:
        self._streams.pop(id, None)
        self._runs.pop(id, None)
        if parent := self._parents.pop(id, None):
            del parent.children[id]
            self._send_waiting_ends(parent)

    def _fold_of(self, id: str) -> RunFold:
        fold = self._published.open[id]
        assert isinstance(fold, RunFold)
        return fold

    def _send_in_run(self, event: ev.Event) -> None:
        last = self._fold_of(event.stream_id).last
        assert last is not None
        self._send(attrs.evolve(event, seq=last.seq + 1, time=max(last.time, event.time)))

    def _send(self, event: ev.Event) -> None:
        if isinstance(event, ev.End) and (parent := self._parents.get(event.stream_id)):
            parent.time = max(parent.time, event.time)
        self._published.add(event)
        self._publish(event)


def _publish_all(events: list[ev.Event], publish: Callable[[ev.Event], None]) -> None:
    """Publish every event, even if `publish` raises. The first exception is raised at the end."""
    failure = None
    for event in events:
        try:
            publish(event)
        except Exception as raised:
            failure = failure or raised
    if failure:
        raise failure


def _text(part: Part) -> str:
    if isinstance(part, ToolCall):
        return part.raw_arguments
    return part.text if isinstance(part, Text | Thinking) else ""


def _ended_text(end: ev.TextEnd | ev.ThinkingEnd | ev.ToolCallEnd) -> str:
    return end.call.raw_arguments if isinstance(end, ev.ToolCallEnd) else end.text
