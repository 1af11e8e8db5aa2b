"""A log as turns, in bounded memory."""

import math
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import attrs

from llmevents import ConfigError, ModelStep, Step, ToolStep, Transcript, Turn
from llmevents import events as ev
from llmevents.audit.hidden_tags import known_from
from llmevents.audit.logged import Logged, logged_events
from llmevents.audit.parts import choose_parts, parts_of_log
from llmevents.audit.records import StrPath
from llmevents.audit.repeats import without_repeats
from llmevents.helpers import Where, matcher_of

Time = datetime | date | str | float | None
Fits = Callable[[ModelStep | Turn], object]
ALL_TIME = -math.inf, math.inf
_MAX_QUEUED = 64  # This many turns wait behind one that may yet be continued, to keep their order.
_MAX_HELD = 512  # This many turns are held for a call that may continue them.


def turns(
    path: StrPath, *, where: Where = None, since: Time = None, until: Time = None
) -> Iterator[Turn]:
    """Yield a log's turns as they end, in bounded memory. The chain is not checked.

    A turn whose end the log lacks comes last, and `is_unfinished`. If a run is not chosen, each
    call and run under it that is chosen comes as a turn of its own.

    Args:
        path: The log.
        where: Only the calls and runs with this metadata, as on `Bus.subscribe`.
        since: Only those that began then or later: a `datetime`, a `date`, either as ISO text, or
            seconds since the epoch. A time that has no zone is in UTC.
        until: Only those that began before then. A date means the end of that day.

    Raises:
        AuditError: A line is damaged, or is of a later version of the format.
    """
    period = period_of(since, until)
    fits = choosing(where, period)
    is_whole = period == ALL_TIME or Path(path).is_fifo()
    wanted = None if is_whole else choose_parts(parts_of_log(Path(path).resolve()), *period)
    events = without_repeats(logged_events(path, wanted=wanted, known=known_from(where)))
    return (chosen for turn in turns_in(events) for chosen in narrowed(turn, fits))


def turns_in(events: Iterable[Logged]) -> Iterator[Turn]:
    collector = TurnCollector()
    for logged in events:
        yield from collector.add(logged)
    yield from collector.close()


class TurnCollector:
    """Folds events into turns, and forgets each turn as it returns it."""

    def __init__(self) -> None:
        self._transcript = Transcript()
        self._ended: dict[int, Turn] = {}  # These are by `id()`, in the order of their ends.

    def add(self, logged: Logged) -> list[Turn]:
        transcript, ended = self._transcript, self._ended
        last = transcript.add(logged.event)
        if isinstance(last.step, ModelStep | Turn) and logged.content != "kept":
            last.step.content = logged.content
            if last.turn.id == last.step.id:
                last.turn.content = logged.content
        for update in (*last.abandoned, last):
            if isinstance(update.event, ev.Start | ev.End):
                ended.pop(id(update.turn), None)
                if not transcript.is_open(update.turn):
                    ended[id(update.turn)] = update.turn
        if not isinstance(last.event, ev.End):
            return []
        return self._release(_ready(transcript, list(ended.values())))

    def release_ended(self, before: float) -> list[Turn]:
        """Stop keeping turns in order, and stop waiting for more of those that ended `before`."""
        is_settled = self._transcript.is_settled
        return self._release(
            [
                turn
                for turn in self._ended.values()
                if is_settled(turn) or (turn.ended or 0) < before
            ]
        )

    def close(self) -> list[Turn]:
        self._transcript.close()
        rest = [turn for turn in self._transcript.turns if id(turn) not in self._ended]
        return [turn for turn in (*self._ended.values(), *rest) if turn.is_run or turn.steps]

    def _release(self, turns: Iterable[Turn]) -> list[Turn]:
        released = []
        for turn in turns:
            self._transcript.forget(self._ended.pop(id(turn)))
            released += [turn] if turn.is_run or turn.steps else []
        return released


def _ready(transcript: Transcript, ended: list[Turn]) -> Iterator[Turn]:
    for place, turn in enumerate(ended):
        if transcript.is_settled(turn) or len(ended) - place > _MAX_HELD:
            yield turn
        elif len(ended) - place <= _MAX_QUEUED or len(ended) % _MAX_QUEUED:
            return  # Looking past those that are held is slow, so it is done in batches.


def choosing(where: Where, period: tuple[float, float]) -> Fits:
    is_wanted, (first, last) = matcher_of(where), period
    return lambda entry: first <= entry.time < last and is_wanted(entry.metadata)


def period_of(since: Time, until: Time, prefix: str = "") -> tuple[float, float]:
    first = -math.inf if since is None else seconds_of(f"{prefix}since", since)
    return first, math.inf if until is None else seconds_of(f"{prefix}until", until, is_end=True)


def seconds_of(name: str, time: Time, *, is_end: bool = False) -> float:
    """A time in seconds since the epoch. A date is its beginning, or with `is_end` its end."""
    if isinstance(time, int | float):
        return time
    text = time.isoformat() if isinstance(time, date) else str(time)
    seconds = parse_time(name, text).timestamp()
    try:
        date.fromisoformat(text)
    except ValueError:
        return seconds
    return seconds + timedelta(days=is_end).total_seconds()


def parse_time(name: str, text: str) -> datetime:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ConfigError(
            f"{name} takes an ISO date, such as 2026-03-14 or 2026-03-14T09:30+01:00, not {text!r}"
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC)


def narrowed(turn: Turn, fits: Fits) -> Iterator[Turn]:
    """The turn without the calls and runs that do not fit, or else the turns under it that do."""
    if not turn.is_run:
        turn.steps = _kept(turn.steps, fits)
        yield from [turn] if any(isinstance(step, ModelStep) for step in turn.steps) else []
        return
    for step in _kept([turn], fits):
        yield step if isinstance(step, Turn) else _as_turn(step)


def _kept(steps: list[Step], fits: Fits) -> list[Step]:
    kept: list[Step] = []
    for step in steps:
        if isinstance(step, Turn | ToolStep):
            step.steps = _kept(step.steps, fits)
        if isinstance(step, ToolStep) and step.index is None and step.asked_by:
            kept += [step] if fits(step.asked_by) else []
        elif not isinstance(step, ModelStep | Turn) or fits(step):
            kept.append(step)
        elif isinstance(step, Turn):
            kept += _calls_and_runs(step.steps)
    return kept


def _calls_and_runs(steps: list[Step]) -> Iterator[Step]:
    for step in steps:
        if isinstance(step, ToolStep):
            yield from _calls_and_runs(step.steps)
        elif isinstance(step, ModelStep | Turn):
            yield step


def _as_turn(call: Step) -> Turn:
    assert isinstance(call, ModelStep)
    names = "id", "metadata", "prompt", "outcome", "time", "started", "ended", "content"
    tools = [attrs.evolve(tool, index=None, steps=[]) for tool in call.tools.values()]
    fields = {name: getattr(call, name) for name in names}
    return Turn(**fields, is_run=False, steps=[call, *tools], usage=call.message.usage)
