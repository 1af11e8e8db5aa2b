"""The rules on a run's events, and the endings for runs that never got them.

A run's events are `run_start`, then tool runs and `custom` events in any order, then `run_end`.
Each tool run is a start, any approval and progress, and an end. They may overlap. Streams and other
runs name a run as their parent, and end before it does.
"""

import itertools
from typing import Any

from llmevents.engine.fold import Fold
from llmevents.values import events as ev
from llmevents.values.errors import describe
from llmevents.values.message import Message, Text, ToolCall, ToolResult
from llmevents.values.outcome import ErrorInfo, Usage, add_usage

STOPPED = "The tool was stopped before it finished."
NOT_STARTED = "The tool was stopped before it began."
DENIED = "The call was denied."
UNKNOWN = "The tool's result is not known. It may have done its work."


def error_result(call: ToolCall, text: str) -> ToolResult:
    return ToolResult(call.id, call.name, (Text(text),), is_error=True)


class RunFold:
    """Keeps track of one run's events. It may begin in mid-run. Adding an event twice is harmless.

    Attributes:
        start: The run's `run_start`, if it was seen.
        end: Its `run_end`, once that has come.
        last: The latest event.
        open: The calls of the tool runs that have not ended, by index.
        approvals: For each of those that has asked, whether it is still waiting.
        tools: The index that the next tool run will have.
        usage: The sum over the calls that `count` was given, or `None` before the first.
    """

    def __init__(self) -> None:
        self.start: ev.RunStart | None = None
        self.end: ev.RunEnd | None = None
        self.last: ev.Event | None = None
        self.open: dict[int, ToolCall] = {}
        self.approvals: dict[int, bool] = {}
        self.tools = 0
        self.usage: Usage | None = None

    def fits(self, event: ev.Event) -> bool:
        """Whether the grammar allows `event` next."""
        if self.end or (self.start is None) != isinstance(event, ev.RunStart):
            return False
        if isinstance(event, ev.ToolRunStart):
            return event.index == self.tools
        if isinstance(event, ev.ApprovalStart):
            return event.index in self.open and event.index not in self.approvals
        if isinstance(event, ev.ApprovalEnd):
            return self.approvals.get(event.index, False)
        if isinstance(event, ev.ToolRunProgress | ev.ToolRunEnd):
            return event.index in self.open
        return not (self.open and isinstance(event, ev.RunEnd))

    def add(self, event: ev.Event) -> None:
        self.last = event
        match event:
            case ev.RunStart():
                self.start = event
            case ev.ToolRunStart():
                self.open[event.index], self.tools = event.call, event.index + 1
            case ev.ApprovalStart() | ev.ApprovalEnd() if event.index in self.open:
                self.approvals[event.index] = isinstance(event, ev.ApprovalStart)
            case ev.ToolRunEnd():
                self.open.pop(event.index, None)
                self.approvals.pop(event.index, None)
            case ev.RunEnd():
                self.end = event

    def count(self, reply: Message) -> None:
        """Add the usage of a call that has ended under this run."""
        self.usage = add_usage(self.usage, reply.usage)

    def close(self, error: ErrorInfo | None) -> list[ev.Event]:
        """Add and return the events that end the run. Without an `error` it ends as cancelled."""
        if self.end or self.last is None:
            return []
        closing = closing_events(
            self.last,
            self.open,
            asking={index for index, is_waiting in self.approvals.items() if is_waiting},
            outcome="error" if error else "cancelled",
            detail=describe(error) if error else "",
            usage=self.usage or Usage(),
            metadata=self.start.metadata if self.start else {},
        )
        for event in closing:
            self.add(event)
        return closing


def closing_events(
    last: ev.Event, calls: dict[int, ToolCall], *, asking: set[int], **end: Any
) -> list[ev.Event]:
    """The ends of a run's open approvals and tool runs, by index, and a `run_end` with `end`."""
    id, seqs = last.stream_id, itertools.count(last.seq + 1)
    events: list[ev.Event] = []
    for index, call in calls.items():
        if index in asking:
            events.append(ev.ApprovalEnd(id, next(seqs), last.time, index, "cancelled"))
        result = error_result(call, UNKNOWN)
        events.append(ev.ToolRunEnd(id, next(seqs), last.time, index, "unknown", result))
    return [*events, ev.RunEnd(id, next(seqs), last.time, **end)]


class OpenTree:
    """Keeps track of the streams and runs that are open, so that it can end them.

    It is for code that repeats events from elsewhere, whose source may stop before their ends.
    """

    def __init__(self) -> None:
        # Their folds, by id, in the order in which they began. So parents come first.
        self.open: dict[str, Fold | RunFold] = {}

    def add(self, event: ev.Event) -> None:
        """Note an event. It need not follow the start of its stream or run."""
        fold = self.open.get(event.stream_id)
        if fold is None:
            is_run = isinstance(event, ev.RunEvent)
            fold = self.open[event.stream_id] = RunFold() if is_run else Fold()
        fold.add(event)
        if fold.end:
            self._remove(event.stream_id)

    def last_of(self, id: str) -> ev.Event | None:
        """The latest event of a stream or run, if that is open."""
        fold = self.open.get(id)
        return fold.last if fold else None

    def close(
        self, error: ErrorInfo | None, outcome: str, *, under: str | None = None
    ) -> list[ev.Event]:
        """Add and return the events that end what is open, children first.

        Args:
            error: Why it failed. Without one, everything ends as cancelled.
            outcome: For each stream's `Observation`.
            under: End only this stream or run, and all under it.
        """
        closing: list[ev.Event] = []
        for id, fold in reversed(list(self.open.items())):
            if under in (None, id) or under in self._ancestors(id):
                closing += (
                    fold.close(error, outcome) if isinstance(fold, Fold) else fold.close(error)
                )
                self._remove(id)
        return closing

    def _ancestors(self, id: str) -> list[str]:
        """The ids of the open runs above an open run or stream, the nearest first."""
        found: list[str] = []
        while (start := self.open[id].start) and start.parent_id in self.open:
            if start.parent_id in found:  # Stored events may be damaged.
                break
            found.append(id := start.parent_id)
        return found

    def _remove(self, id: str) -> None:
        if isinstance(end := self.open[id].end, ev.MessageEnd):
            for run in map(self.open.get, self._ancestors(id)):
                if isinstance(run, RunFold):
                    run.count(end.message)
        del self.open[id]
