"""Runs the redactor for a log, in such a way that Ctrl-C can neither lose nor repeat text.

An interrupt can leave a redactor half-way through an event. So each open reply, and each tool's
output, has a redactor of its own and keeps its events, from which that redactor can be made again.
"""

from collections.abc import Iterable

import attrs

from llmevents import events as ev
from llmevents.system.process import on_fork
from llmevents.transforms import Redact

_Key = tuple[str, int | None]  # A stream's id, or a run's id and the index of a tool run.


@attrs.define
class _Source:
    redactor: Redact
    events: list[ev.Event] = attrs.Factory(list)


class LogRedactor:
    """It needs no lock, since each stream or run sends one event at a time."""

    def __init__(self, original: Redact) -> None:
        self._original = original
        self._sources: dict[_Key, _Source] = {}
        self._next_seq: dict[str, int] = {}
        on_fork(self, LogRedactor._after_fork)

    def _after_fork(self) -> None:
        self._sources.clear()  # The parent writes what is held.

    def feed(self, event: ev.Event) -> list[ev.Event]:
        """The events that can now be written. It may be repeated, until `settle` is called."""
        if (key := _key_of(event)) is None:
            return self._numbered(self._new_redactor().push(event))
        source = self._sources.get(key)
        if source is None or isinstance(event, ev.MessageStart):
            source = self._sources[key] = _Source(self._new_redactor())
        if source.events and source.events[-1] is event:
            source.redactor = self._new_redactor(source.events[:-1])
        else:
            source.events.append(event)
        return self._numbered(source.redactor.push(event))

    def settle(self, event: ev.Event, last_seq: int | None) -> None:
        """Note that what `feed` gave for this event is in the writer's hands."""
        if last_seq is not None:
            self._next_seq[event.stream_id] = last_seq + 1
        if isinstance(event, ev.End):
            self._next_seq.pop(event.stream_id, None)
        if isinstance(event, ev.MessageEnd | ev.ToolRunEnd):
            self.forget(event)

    def forget(self, event: ev.Event) -> None:
        if key := _key_of(event):
            self._sources.pop(key, None)

    def cut_off(self) -> list[ev.Event]:
        """Return what is held, because the log is closing."""
        sources, self._sources = list(self._sources.values()), {}
        # A signal handler or another thread may close the log while a redactor is at work.
        redactors = [self._new_redactor(list(each.events)) for each in sources]
        return self._numbered([event for each in redactors for event in each.cut_off()])

    def _new_redactor(self, earlier: Iterable[ev.Event] = ()) -> Redact:
        redactor = self._original.for_subscriber()
        for event in earlier:
            redactor.push(event)
        return redactor

    def _numbered(self, events: list[ev.Event]) -> list[ev.Event]:
        """Readers take a repeated `seq` for a repeated event, so each must be above the last."""
        numbered = []
        following: dict[str, int] = {}
        for event in events:
            id = event.stream_id
            least = following.get(id, self._next_seq.get(id, 0))
            if event.seq < least and not isinstance(event, ev.Start):
                event = attrs.evolve(event, seq=least)
            following[id] = event.seq + 1
            numbered.append(event)
        return numbered


def _key_of(event: ev.Event) -> _Key | None:
    if isinstance(event, ev.ToolRunProgress | ev.ToolRunEnd):
        return event.stream_id, event.index
    return None if isinstance(event, ev.RunEvent | ev.RequestEvent) else (event.stream_id, None)
