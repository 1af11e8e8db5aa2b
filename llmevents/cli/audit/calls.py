"""A log as a run of calls, for the actions that list, show and count them."""

from collections.abc import Iterator
from pathlib import Path

import attrs

from llmevents import events as ev
from llmevents.audit import AuditError
from llmevents.audit.reading import Progress, refuse_pipe, scan
from llmevents.errors import ConfigError
from llmevents.grammar.fold import Fold
from llmevents.grammar.repair import UNFINISHED
from llmevents.subscribers.calls import CallRecord, Stopwatch


@attrs.define
class Call:
    time: float  # This is the time of its first event in the log.
    has_content: bool
    stopwatch: Stopwatch
    fold: Fold = attrs.Factory(Fold)
    finished: bool = True

    def record(self) -> CallRecord:
        assert self.fold.end is not None
        return self.stopwatch.record(self.fold.end)

    def as_unfinished(self) -> "Call":
        self.finished = False
        self.fold.close(UNFINISHED, "unfinished")
        return self


def calls_in(path: Path, progress: Progress, stream_id: str | None = None) -> Iterator[Call]:
    """A log's calls in the order in which they ended, and then those that never did."""
    live: dict[str, Call] = {}
    has_content = True
    for line in scan(path, progress):
        if line.record and line.record.open:
            has_content = line.record.open.get("level") != "metadata"
        event = line.event()
        if event is None or stream_id not in (None, event.stream_id):
            continue
        if isinstance(event, ev.MessageStart) and event.stream_id in live:
            yield live.pop(event.stream_id).as_unfinished()
        if event.stream_id not in live:
            live[event.stream_id] = Call(event.time, has_content, Stopwatch(event))
        call = live[event.stream_id]
        call.stopwatch.note(event)
        call.fold.add(event)
        if isinstance(event, ev.MessageEnd):
            yield live.pop(event.stream_id)
    yield from (call.as_unfinished() for call in live.values())


def find_stream(path: Path, beginning: str | None, progress: Progress) -> str | None:
    """The id that is, or alone begins with, what the user typed."""
    if beginning is None:
        return None
    refuse_pipe(path)
    found: dict[str, None] = {}
    for line in scan(path, progress):
        if line.record and line.record.event:
            stream_id = str(line.record.event.get("stream_id"))
            if stream_id == beginning:
                return stream_id
            if stream_id.startswith(beginning) and len(found) < 3:
                found[stream_id] = None
    if not found:
        raise AuditError(f"{path} has no stream {beginning!r}: see `llmevents audit list`")
    if len(found) > 1:
        raise ConfigError(f"several streams begin with {beginning!r}, such as {', '.join(found)}")
    return next(iter(found))
