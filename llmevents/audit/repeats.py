"""Leaves out events that came before, as when a relay delivers a stream again.

An id alone does not make a repeat, since an application may use one again for another call. The
times must agree too. A copy that was cut short is continued by a later copy that has the rest.
"""

import sqlite3
from collections.abc import Iterable, Iterator

import attrs

from llmevents import events as ev
from llmevents.audit.logged import Logged, only
from llmevents.audit.scratch import scratch


def without_repeats(events: Iterable[Logged]) -> Iterator[Logged]:
    with scratch("ended (id, last, first, has_start, PRIMARY KEY (id, last, first))") as database:
        yield from only(_Repeats(database).is_new, events)


@attrs.define
class _Open:
    """What has come of a stream or a run that has not ended.

    Attributes:
        latest: The `seq` and time of a stream's latest event, and by its index those of each tool
            run's latest output. Redaction writes that output after events that came later.
        others: The `seq` and time of each of a run's other events.
    """

    first: float
    has_start: bool
    latest: dict[int | None, tuple[int, float]] = attrs.Factory(dict)
    others: set[tuple[int, float]] = attrs.Factory(set)

    def is_new(self, event: ev.Event) -> bool:
        place = event.seq, event.time
        if isinstance(event, ev.RunEvent) and not isinstance(event, ev.ToolRunProgress):
            is_new = place not in self.others
            self.others.add(place)
            return is_new
        index = event.index if isinstance(event, ev.ToolRunProgress) else None
        if (
            (latest := self.latest.get(index))
            and event.seq <= latest[0]
            and event.time <= latest[1]
        ):
            return False
        self.latest[index] = place
        return True


class _Repeats:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._open: dict[str, _Open] = {}

    def is_new(self, event: ev.Event) -> bool:
        id, is_start = event.stream_id, isinstance(event, ev.Start)
        state = self._open.get(id)
        if state is None or (is_start and (state.first, state.has_start) != (event.time, True)):
            if self._has_ended(event):
                return False
            state = self._open[id] = _Open(event.time, is_start)
        if not isinstance(event, ev.End):
            return state.is_new(event)
        del self._open[id]
        row = id, event.time, state.first, state.has_start
        self._database.execute("INSERT OR IGNORE INTO ended VALUES (?, ?, ?, ?)", row)
        return True

    def _has_ended(self, event: ev.Event) -> bool:
        query = (
            "SELECT first, has_start FROM ended WHERE id = ? AND last >= ? ORDER BY last LIMIT 1"
        )
        row = self._database.execute(query, (event.stream_id, event.time)).fetchone()
        if row is None:
            return False
        first, has_start = row
        is_within = first == event.time if isinstance(event, ev.Start) else first <= event.time
        return bool(is_within or not has_start)
