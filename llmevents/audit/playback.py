"""Publishes a log's streams and runs again."""

import contextlib
import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

from llmevents import Bus, ConfigError
from llmevents import events as ev
from llmevents.audit.lines import Progress
from llmevents.audit.logged import Logged, logged_events, only
from llmevents.audit.reader import refuse_pipe
from llmevents.audit.records import AuditError, StrPath
from llmevents.helpers import Filter, TreeRepairer, Where, subscriber_error

_LONGEST_CALL = 86400  # A gap of more seconds than this is a clock's fault, and is not waited for.


def replay(
    path: StrPath,
    bus: Bus,
    stream_id: str | None = None,
    speed: float | None = None,
    *,
    where: Where = None,
    progress: Progress | None = None,
) -> None:
    """Publish a log's streams and runs again, each as a whole grammar, with their ids and times.

    One that never finished is closed with a `truncated` error, after all under it. If the replay is
    interrupted, whatever is open is closed first. The chain is not checked: `verify` does that.
    What was erased is left out.

    A run that never finished ends as `error`, and its open tools as `unknown`. After a gap or a
    missing start, the rest of a reply is taken from its `message_end`, and a run's missing starts
    are made up. `seq` is numbered afresh.

    Args:
        path: The log.
        bus: Where to publish, from this thread.
        stream_id: This stream alone, or this run and all under it.
        speed: 1 is the pace of the recording and 2 twice that, without the pauses in which no
            call or run was open. By default there is no waiting.
        where: Only the streams and runs whose starts have this metadata, as on `Bus.subscribe`.
        progress: As for `verify`, during the check of the log that comes before any publishing.

    Raises:
        AuditError: The log is damaged, lacks the stream, or has it at the `metadata` level.
            Nothing has been published.
    """
    check_speed(speed)
    refuse_pipe(path)

    def events(progress: Progress | None) -> Iterator[Logged]:
        found = False
        for logged in logged_events(path, stream_id, progress):
            found = True
            yield logged
        if stream_id is not None and not found:
            raise AuditError(f"{path} has no stream {stream_id!r}")

    def wanted(progress: Progress | None = None) -> Iterator[Logged]:
        return events(progress) if where is None else only(Filter(where).admits, events(progress))

    play(wanted(progress), wanted(), bus, speed)


def check_speed(speed: float | None) -> None:
    if speed is not None and not (isinstance(speed, int | float) and speed > 0):
        raise ConfigError(f"speed must be above 0, not {speed!r}")


def play(first: Iterable[Logged], second: Iterable[Logged], bus: Bus, speed: float | None) -> None:
    """Publish events, given two iterables of the same ones.

    `first` is read through to find what never ends, and to raise any error before publishing
    begins. `second` is then published.
    """
    survey = _survey(first)
    repairer = TreeRepairer(bus.publish, survey.without_start)
    began = origin = 0.0
    try:
        # Stop where the survey stopped, since the log may be growing, even from this replay.
        for place, logged in enumerate(itertools.islice(second, survey.events)):
            if logged.follows_gap:
                repairer.note_gap()
            if logged.content == "erased":
                continue
            event = logged.event
            if repairer.is_idle or abs(event.time - origin) > _LONGEST_CALL:
                began, origin = time.monotonic(), event.time
            if speed:
                time.sleep(max(0.0, began + (event.time - origin) / speed - time.monotonic()))
            repairer.add(event)
            for id in survey.cut_offs.get(place, ()):
                repairer.fail(id)
        repairer.fail_all()  # Something is open only if the file has changed meanwhile.
    except BaseException as error:
        failure = subscriber_error(error) if isinstance(error, Exception) else None
        with contextlib.suppress(Exception):
            repairer.close(failure, "subscriber_error" if failure else "cancelled")
        raise


@attrs.define
class _Survey:
    """What a replay must know before it begins.

    Attributes:
        events: The number of events to replay.
        cut_offs: The ids of the streams and runs that have no end, by the place of the last event
            that is theirs or is under them.
        without_start: The metadata of the runs that have no `run_start`, by id.
    """

    events: int = 0
    cut_offs: dict[int, list[str]] = attrs.Factory(dict)
    without_start: dict[str, dict[str, Any]] = attrs.Factory(dict)


def _survey(events: Iterable[Logged]) -> _Survey:
    survey = _Survey()
    latest: dict[str, int] = {}
    ancestors: dict[str, tuple[str, ...]] = {}
    for place, logged in enumerate(events):
        survey.events += 1
        if logged.content == "erased":
            continue
        event, id = logged.event, logged.event.stream_id
        if logged.content == "not logged":
            raise AuditError(
                f"stream {id} was logged at the metadata level, so there is no content to replay"
            )
        if isinstance(event, ev.Start):
            if id in latest:
                survey.cut_offs.setdefault(latest[id], []).append(id)
            parent = event.parent_id
            ancestors[id] = (parent, *ancestors.get(parent, ())) if parent else ()
        elif id not in latest and isinstance(event, ev.RunEvent):
            survey.without_start[id] = {}
        latest[id] = place
        for ancestor in ancestors.get(id, ()):
            if ancestor in latest:
                latest[ancestor] = place
        if isinstance(event, ev.End):
            del latest[id]
            ancestors.pop(id, None)
            if id in survey.without_start:
                survey.without_start[id] = event.metadata
    for id, place in latest.items():
        survey.cut_offs.setdefault(place, []).append(id)
    return survey
