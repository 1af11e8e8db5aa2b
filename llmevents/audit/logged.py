"""A log's events, each with what the records around it say of it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Literal

import attrs

from llmevents import Event
from llmevents.audit.reader import BadLine, OnDamage, Progress, refuse_damage, scan_under
from llmevents.audit.records import StrPath

Content = Literal["kept", "not logged", "erased"]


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


def logged_events(
    path: StrPath,
    stream_id: str | None = None,
    progress: Progress | None = None,
    on_damage: OnDamage = refuse_damage,
) -> Iterator[Logged]:
    """Every event, or those of one stream, or of one run and all that is under it."""
    content: Content = "kept"
    has_gap = has_begun = False

    def note_damage(error: BadLine) -> None:
        nonlocal has_gap
        has_gap = True
        on_damage(error)

    for line in scan_under(path, stream_id, progress, note_damage):
        if line.record and (opening := line.record.open):
            content = "not logged" if opening.get("level") == "metadata" else "kept"
            has_gap = has_gap or opening.get("reason") != "rotation"
        try:
            event = line.event()
        except BadLine as error:
            note_damage(error)
            continue
        if event:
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
