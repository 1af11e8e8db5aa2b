"""`Transcript`, which users hold. `fold.py` makes its turns, and it keeps the events of each."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import attrs

from llmevents.engine.fold import Fold
from llmevents.formats.dicts import read_messages
from llmevents.system.process import new_lock
from llmevents.transcript import storage
from llmevents.transcript.fold import TurnFold
from llmevents.transcript.history import events_of, messages_of
from llmevents.transcript.repair import UNFINISHED, Repairer
from llmevents.transcript.runs import closing_events
from llmevents.transcript.steps import NEVER_ENDED, ModelStep, Turn, Update
from llmevents.values import events as ev
from llmevents.values.errors import ConfigError, ConfigTypeError, TranscriptError, check_count
from llmevents.values.message import Message, Text, Thinking, ToolCall


@attrs.define
class _Record:
    """A turn, its events without the deltas of replies, and its number in the file."""

    turn: Turn
    events: list[ev.Event] = attrs.Factory(list)
    number: int | None = None


class Transcript:
    """A conversation as turns. Subscribe it, and it follows the events of any thread.

    Args:
        messages: A history to begin with, as `Message` objects or dicts.
        keep: An observer that must not grow passes `False`, and uses what `add` returns. Then
            `turns` stays empty, steps have no request, output or text so far, and a long run
            forgets its older steps. A prompt is forgotten after the event that ends its turn.
        max_open: Beyond this many open streams and runs, the longest idle one is ended as
            unfinished.

    Attributes:
        system: The system messages that `messages` began with.
    """

    def __init__(
        self,
        messages: Iterable[Message | Mapping[str, Any]] = (),
        *,
        keep: bool = True,
        max_open: int = 10_000,
    ) -> None:
        check_count("max_open", max_open)
        self._keep, self._lock = keep, new_lock()
        self._fold = TurnFold(keep=keep, max_open=max_open, lock=self._lock, abandon=self._abandon)
        self._records: dict[int, _Record] = {}  # They are by the `id()` of their turns.
        self._requests = storage.RecentRequests()
        self._file: storage.TranscriptFile | None = None  # It was last read or written.
        self._is_kept_in_file = False
        if isinstance(messages, str | os.PathLike):
            raise ConfigTypeError("messages is a list. To open a file, call Transcript.load(path)")
        history = read_messages(messages)
        self.system = list(itertools.takewhile(lambda message: message.role == "system", history))
        for event in events_of(history[len(self.system) :]):
            self.add(event)

    def __repr__(self) -> str:
        return f"<Transcript of {len(self.turns)} turns>"

    @property
    def turns(self) -> list[Turn]:
        """The turns, oldest first. The list is a copy, but an open turn goes on changing."""
        with self._lock:
            return [record.turn for record in self._records.values()]

    def on_any(self, event: ev.Event) -> None:
        self.add(event)

    def add(self, event: ev.Event) -> Update:
        """Take the next event, and say what it changed. It may begin in mid-stream or mid-run."""
        if not isinstance(event, ev.Event):
            raise TypeError(f"add() takes an event, not {type(event).__name__}")
        with self._lock:
            if self._keep and isinstance(event, ev.MessageStart) and event.request:
                # A tapped call has its own copy of the history, and all of those would be kept.
                self._requests.add(event.request)
                event = attrs.evolve(event, request=self._requests.latest)
            is_new = isinstance(event, ev.Start) or event.stream_id not in self._fold.open
            update = self._fold.add(event)
            if self._keep:
                self._record(update, is_new=is_new)
            return update

    def history(self) -> list[Message]:
        """The messages to send for the next turn, which any provider accepts.

        A turn that got no answer at all is left out, and so are the calls of sub-agents. A tool
        call that has no result gets one that says so.
        """
        with self._lock:
            return [*self.system, *messages_of(self.turns)]

    def rewind(self, count: int = 1) -> list[Turn]:
        """Drop the last turns, and return them. The rest of a turn that is open is ignored."""
        check_count("count", count, 0)
        with self._lock:
            turns = self.turns
            if count > len(turns):
                raise ConfigError(f"cannot rewind {count} turns: there are {len(turns)}")
            self._check_unchanged()
            for turn in (dropped := turns[len(turns) - count :]):
                self._drop(turn)
            self._save_change()
            return dropped

    def forget(self, turn: Turn) -> None:
        """Drop one turn. No later call continues it."""
        with self._lock:
            self._check_unchanged()
            self._drop(turn)
            self._save_change()

    def is_settled(self, turn: Turn) -> bool:
        """Whether all in a turn has ended, and no later call could continue it."""
        with self._lock:
            return not (self.is_open(turn) or self._fold.could_continue(turn))

    def is_open(self, turn: Turn) -> bool:
        """Whether anything in a turn has yet to end. In a log, a call can outlive its run."""
        with self._lock:
            return any(state.top is turn for state in self._fold.open.values())

    def events(self) -> list[ev.Event]:
        """Events that give these turns again, turn by turn, for a subscriber that joins late.

        Each block has one delta, with its text so far. The last event of a stream or run that is
        open has the `seq` that it has reached, so you can tell which later events you have had.
        """
        with self._lock:
            kept = [event for record in self._records.values() for event in self._events(record)]
            return _with_deltas(kept, {id: state.last for id, state in self._fold.open.items()})

    def close(self) -> None:
        """End all that is open as unfinished, since no more events will come."""
        with self._lock:
            while self._fold.open:
                self._abandon(next(iter(self._fold.open)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file, atomically and with mode 0600.

        Raises:
            TranscriptError: The file exists and is damaged, or is no transcript. It is left alone.
        """
        target = Path(path).resolve()
        with self._lock:
            is_known = self._file and self._file.path == target
            file = self._file if self._file and is_known else storage.TranscriptFile(target)
            if file.has_changed():
                try:
                    file.read()
                except TranscriptError as error:
                    file.identity = None
                    raise TranscriptError(f"{error}. It was not overwritten") from None
            self._write(file)
            self._file = self._file if self._is_kept_in_file else file

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote. A turn that was open then is ended as unfinished.

        Raises:
            TranscriptError: The file is damaged, is no transcript, or is of a later version.
            OSError: It cannot be read.
        """
        transcript = cls()
        transcript._file = file = storage.TranscriptFile(Path(path).resolve())
        transcript.system, turns = file.read()
        for events in turns:
            for place, event in enumerate(events):
                transcript._fold.may_continue = place > 0
                transcript.add(event)
            transcript.close()
        if len(transcript._records) == len(turns):
            for number, record in enumerate(transcript._records.values()):
                record.number = number
        transcript._fold.may_continue = True
        return transcript

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """Load a file or begin it, and from then on save each change by appending to it.

        `add` and `rewind` raise if they cannot save, as when something else has changed the file.
        """
        if not (os.path.exists(path) and os.path.getsize(path)):
            cls().save(path)
        transcript = cls.load(path)
        transcript._is_kept_in_file = True  # noqa: SLF001
        return transcript

    def _drop(self, turn: Turn) -> None:
        self._records.pop(id(turn), None)
        self._fold.forget(turn)

    def _save_change(self) -> None:
        if self._file and self._is_kept_in_file:
            self._check_unchanged()
            self._write(self._file)

    def _write(self, file: storage.TranscriptFile) -> None:
        for number, record in enumerate(self._records.values()):
            record.number = number
        file.write(self.system, list(map(self._events, self._records.values())))

    def _append(self, record: _Record, event: ev.Event) -> None:
        file = self._file
        assert file is not None
        if not (file.is_appendable and file.path.exists()):
            self._save_change()
            return
        self._check_unchanged()
        record.number = file.turns if record.number is None else record.number
        file.append(record.number, event, sync=record.turn.outcome is not None)

    def _check_unchanged(self) -> None:
        if self._is_kept_in_file and (file := self._file) and file.has_changed():
            raise TranscriptError(
                f"something else has changed {file.path}, so it was not overwritten"
            )

    def _record(self, update: Update, *, is_new: bool) -> None:
        event, turn = update.event, update.turn
        if is_new and turn.id == event.stream_id and turn.parent is None:
            self._records.setdefault(id(turn), _Record(turn))
        if (record := self._records.get(id(turn))) is None:  # It has been rewound.
            return
        # A stream that is joined at a delta needs one event, to hold its place.
        if is_new or not isinstance(event, ev.Delta | ev.RawFrame):
            record.events.append(event)
            if self._is_kept_in_file:
                self._append(record, event)
        if isinstance(event, ev.MessageEnd) and not (turn.is_run or turn.steps):
            self.forget(turn)  # Its only call was never sent.

    def _events(self, record: _Record) -> list[ev.Event]:
        live = [s for s in self._fold.open.values() if s.top is record.turn]
        calls = [state for state in live if isinstance(state.step, ModelStep)]
        ids = {state.step.id for state in calls}
        kept = [e for e in record.events if not (isinstance(e, ev.Delta) and e.stream_id in ids)]
        return kept + [delta for state in calls for delta in _text_so_far(state.fold)]

    def _abandon(self, id: str) -> list[Update]:
        """Add the events that end a stream or a run, after those of all that is open under it."""
        state, updates = self._fold.open[id], []
        for inner in reversed(list(state.under)):
            updates += self._abandon(inner) if inner in self._fold.open else []
        last = state.last
        if isinstance(state.step, ModelStep):
            state.fold.last = last
            closing = state.fold.copy().close(UNFINISHED, "unfinished")
        else:
            closing = closing_events(
                last,
                {index: tool.call for index, tool in state.tools.items()},
                asking={index for index, tool in state.tools.items() if tool.state == "asking"},
                outcome="error",
                detail=NEVER_ENDED,
                usage=state.step.usage,
                metadata=state.step.metadata,
            )
        return updates + list(map(self.add, closing))


def _with_deltas(kept: list[ev.Event], last: dict[str, ev.Event]) -> list[ev.Event]:
    events: list[ev.Event] = []
    streams: dict[str, Repairer] = {}
    for event in kept:
        if isinstance(event, ev.RunEvent | ev.RequestEvent):
            events.append(event)
            continue
        if isinstance(event, ev.MessageStart) or event.stream_id not in streams:
            streams[event.stream_id] = Repairer(event, events.append)
        streams[event.stream_id].add(event)
    places = {event.stream_id: place for place, event in enumerate(events)}
    for id in last.keys() & places.keys():
        events[places[id]] = attrs.evolve(events[places[id]], seq=last[id].seq)
    return events


def _text_so_far(fold: Fold) -> Iterator[ev.Event]:
    assert fold.last is not None
    at = fold.last.stream_id, fold.last.seq, fold.last.time
    for block in fold.open_blocks:
        match fold.part(block):
            case Text(text=text) if text:
                yield ev.TextDelta(*at, block, text)
            case Thinking(text=text) if text:
                yield ev.ThinkingDelta(*at, block, text)
            case ToolCall(id=id, raw_arguments=text) if text:
                yield ev.ToolCallDelta(*at, block, id, text)
