"""A log's events, each with what the records around it say of it."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Literal

import attrs

from llmevents import Event
from llmevents import events as ev
from llmevents.audit.hidden_tags import KnownTags
from llmevents.audit.lines import IsWantedPart, Progress
from llmevents.audit.reader import BadLine, OnDamage, follow, lines_under, refuse_damage, scan
from llmevents.audit.records import Record, StrPath

Content = Literal["kept", "not logged", "erased"]
_NO_TAGS = KnownTags()


@attrs.define
class Logged:
    """An event that was read from a log.

    Attributes:
        content: Whether the log has the event's content, and if not, why.
        follows_gap: Events may have been lost between the previous one and this one.
    """

    event: Event
    content: Content = "kept"
    follows_gap: bool = False


class Levels:
    """Tells whether an event was logged at the `metadata` level. Give it every record."""

    def __init__(self) -> None:
        self._level: object = None

    def of(self, record: Record) -> str | None:
        """Before version 3 a log had one writer, whose `open` record gives the level."""
        self._level = record.open.get("level") if record.open else self._level
        return "metadata" if (self._level if record.v < 3 else record.level) == "metadata" else None


def logged_events(
    path: StrPath,
    stream_id: str | None = None,
    progress: Progress | None = None,
    on_damage: OnDamage = refuse_damage,
    *,
    wanted: IsWantedPart | None = None,
    known: KnownTags = _NO_TAGS,
    on_idle: Callable[[], object] | None = None,
) -> Iterator[Logged]:
    """Every event, or those of one stream, or of one run and all that is under it.

    With `on_idle` it follows the log for ever, and calls that whenever there is nothing more.
    """
    levels, has_gap, has_begun, starts = Levels(), False, False, 0
    # For each open stream, this has its last `seq`, and how many writers had started by then.
    seen: dict[str, tuple[int, int]] = {}

    def note_damage(error: BadLine) -> None:
        nonlocal has_gap
        has_gap = True
        on_damage(error)

    if on_idle:
        lines = follow(Path(path), on_idle, note_damage, wanted)
    else:
        lines = scan(path, progress, note_damage, wanted)
    for line in lines_under(stream_id, lines):
        if not (record := line.record):
            continue
        content: Content = "not logged" if levels.of(record) else "kept"
        if record.open:
            # From version 3 on, a writer that starts may be one more, and not the same one again.
            is_another = record.v >= 3 and record.open.get("reason") == "start"
            starts += is_another
            has_gap |= not is_another and record.open.get("reason") != "rotation"
        elif record.event:
            known.restore(record.event)
        try:
            event = line.event()
        except BadLine as error:
            note_damage(error)
            continue
        if event:
            seq, starts_then = seen.pop(event.stream_id, (0, starts))
            has_gap |= starts_then != starts and event.seq != seq + 1
            if not isinstance(event, ev.End):
                seen[event.stream_id] = event.seq, starts
            yield Logged(event, "erased" if line.is_erased else content, has_gap and has_begun)
            has_gap, has_begun = False, True


def only(wanted: Callable[[Event], bool], events: Iterable[Logged]) -> Iterator[Logged]:
    """The events that are wanted. A gap before one that is left out is a gap before the next."""
    has_gap = False
    for logged in events:
        has_gap = has_gap or logged.follows_gap
        if wanted(logged.event):
            yield attrs.evolve(logged, follows_gap=True) if has_gap else logged
            has_gap = False
