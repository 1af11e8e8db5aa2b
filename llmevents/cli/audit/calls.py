"""A log as calls and trees of runs, for the actions that list, show and count them.

An `Entry` is any node of a tree. A `Turn` is an entry that can be the root: a call or a run.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

from llmevents import events as ev
from llmevents.audit.logged import Content, Logged
from llmevents.grammar.fold import Fold
from llmevents.grammar.repair import UNFINISHED
from llmevents.message import ToolCall
from llmevents.outcome import StopReason, Usage, add_usage
from llmevents.request import Request
from llmevents.subscribers.calls import CallRecord, Stopwatch


@attrs.define
class Call:
    id: str
    time: float  # This is the time of its first event in the log.
    content: Content
    stopwatch: Stopwatch
    fold: Fold = attrs.Factory(Fold)
    finished: bool = True

    @property
    def tags(self) -> dict[str, Any]:
        tagged = self.fold.start or self.fold.end
        return tagged.metadata if tagged else {}

    @property
    def request(self) -> Request | None:
        return self.fold.start.request if self.fold.start and self.content == "kept" else None

    @property
    def server(self) -> str | None:
        return self.fold.start.server if self.fold.start else None

    def record(self) -> CallRecord:
        assert self.fold.end is not None
        return self.stopwatch.record(self.fold.end)

    def add(self, event: ev.Event) -> None:
        self.stopwatch.note(event)
        self.fold.add(event)

    def mark_unfinished(self) -> None:
        self.finished = False
        self.fold.close(UNFINISHED, "unfinished")


@attrs.define
class Emitted:
    """A `custom` event, and the indexes of the tool runs that were open when it came."""

    event: ev.Custom
    during: list[int]


@attrs.define
class LoggedTool:
    """A tool run. It has no `call` if the log lacks its start, and no `end` if it is unfinished."""

    index: int
    time: float
    call: ToolCall | None = None
    end: ev.ToolRunEnd | None = None
    output: list[str] = attrs.Factory(list)
    children: "list[Entry]" = attrs.Factory(list)

    @property
    def name(self) -> str:
        return self.call.name if self.call else self.end.result.name if self.end else "-"

    @property
    def duration(self) -> float | None:
        return self.end.time - self.time if self.call and self.end else None


@attrs.define
class LoggedRun:
    """A run. Its `children` are in the order in which they began."""

    id: str
    time: float
    content: Content
    start: ev.RunStart | None = None
    end: ev.RunEnd | None = None
    children: "list[Entry]" = attrs.Factory(list)
    open_tools: dict[int, LoggedTool] = attrs.Factory(dict)

    @property
    def name(self) -> str | None:
        return self.start.name if self.start else None

    @property
    def tags(self) -> dict[str, Any]:
        tagged = self.start or self.end
        return tagged.metadata if tagged else {}

    @property
    def duration(self) -> float | None:
        return self.end.time - self.time if self.start and self.end else None

    def usage(self) -> Usage:
        if self.end:
            return self.end.usage
        usages = (entry.record().usage for _, entry in walk(self) if isinstance(entry, Call))
        return functools.reduce(add_usage, usages, Usage())

    def add(self, event: ev.Event) -> None:
        match event:
            case ev.RunStart():
                self.start = event
            case ev.ToolRunStart():
                self._tool(event).call = event.call
            case ev.ToolRunProgress():
                self._tool(event).output.append(event.delta)
            case ev.ToolRunEnd():
                self._tool(event).end = event
                del self.open_tools[event.index]
            case ev.Custom():
                self.children.append(Emitted(event, list(self.open_tools)))
            case ev.RunEnd():
                self.end = event

    def adopt(self, child: "Entry", tool: int | None) -> None:
        (self if tool is None else self.open_tools.get(tool, self)).children.append(child)

    def _tool(self, event: ev.ToolRunStart | ev.ToolRunProgress | ev.ToolRunEnd) -> LoggedTool:
        if event.index not in self.open_tools:
            self.open_tools[event.index] = LoggedTool(event.index, event.time)
            self.children.append(self.open_tools[event.index])
        return self.open_tools[event.index]


Entry = Call | LoggedRun | LoggedTool | Emitted
Turn = Call | LoggedRun


def ending_of(entry: Turn | LoggedTool) -> str:
    if not isinstance(entry, Call):
        return entry.end.outcome if entry.end else "unfinished"
    message = entry.fold.message()
    if not entry.finished:
        return "unfinished"
    return str(message.error.kind if message.error else message.stop_reason)


def has_failed(entry: Entry) -> bool:
    """Whether it ended with an error, or never ended."""
    if isinstance(entry, Call):
        return entry.fold.message().stop_reason is StopReason.ERROR
    return not isinstance(entry, Emitted) and (entry.end is None or entry.end.outcome == "error")


def walk(root: Entry) -> Iterator[tuple[int, Entry]]:
    """An entry and all under it, parents first, each with its depth."""
    stack = [(0, root)]
    while stack:
        depth, entry = stack.pop()
        yield depth, entry
        if isinstance(entry, LoggedRun | LoggedTool):
            stack += [(depth + 1, child) for child in reversed(entry.children)]


@attrs.define
class _Tree:
    root: Turn
    open: int = 0  # A child can end after its parent, so the tree is whole only when this is 0.


def trees_in(events: Iterable[Logged], *, brief: bool = False) -> Iterator[Turn]:
    """The calls and runs that have no parent, in the order of their ends, unfinished ones last.

    A tree is held in memory until it ends. With `brief`, it lacks requests and tools' output.
    """
    live: dict[str, tuple[Turn, _Tree]] = {}

    def remove(id: str, *, finished: bool) -> list[Turn]:
        entry, tree = live.pop(id)
        if isinstance(entry, Call) and not finished:
            entry.mark_unfinished()
        tree.open -= 1
        return [] if tree.open else [tree.root]

    for logged in events:
        event = logged.event
        if brief and isinstance(event, ev.ToolRunProgress):
            continue
        if brief and isinstance(event, ev.MessageStart):
            event = attrs.evolve(event, request=None)
        id, is_run = event.stream_id, isinstance(event, ev.RunEvent)
        if id in live and (isinstance(event, ev.Start) or is_run == isinstance(live[id][0], Call)):
            yield from remove(id, finished=False)
        if id not in live:
            live[id] = _begin(event, logged.content, live)
        live[id][0].add(event)
        if isinstance(event, ev.End):
            yield from remove(id, finished=True)
    for id in list(live):
        yield from remove(id, finished=False)


def _begin(
    first: ev.Event, content: Content, live: dict[str, tuple[Turn, _Tree]]
) -> tuple[Turn, _Tree]:
    entry: Turn
    if isinstance(first, ev.RunEvent):
        entry = LoggedRun(first.stream_id, first.time, content)
    else:
        entry = Call(first.stream_id, first.time, content, Stopwatch(first))
    tree = _Tree(entry)
    if isinstance(first, ev.Start) and first.parent_id in live:
        parent, parents_tree = live[first.parent_id]
        if isinstance(parent, LoggedRun):
            parent.adopt(entry, first.parent_tool)
            tree = parents_tree
    tree.open += 1
    return entry, tree
