"""Publishes a log's streams again."""

import contextlib
import itertools
import time
from collections.abc import Iterator

from llmevents import events as ev
from llmevents.audit.reading import Line, Progress, refuse_pipe, scan
from llmevents.audit.records import AuditError, StrPath
from llmevents.bus.bus import Bus
from llmevents.errors import ConfigError, subscriber_error
from llmevents.grammar.repair import Repairer

_LONGEST_CALL = 86400  # A gap of more seconds than this is a clock's fault, and is not waited for.


def replay(
    path: StrPath,
    bus: Bus,
    stream_id: str | None = None,
    speed: float | None = None,
    *,
    progress: Progress | None = None,
) -> None:
    """Publish a log's streams again, each as a whole grammar, with their ids and times.

    A stream that never finished is closed with a `truncated` error. If the replay is interrupted,
    its open streams are closed first. The chain is not checked: `verify` does that.

    Args:
        path: The log.
        bus: Where to publish, from this thread.
        stream_id: This stream alone.
        speed: 1 is the pace of the recording and 2 twice that, without the pauses between calls.
            By default there is no waiting.
        progress: As for `verify`, while the log is looked over before anything is published.

    Raises:
        AuditError: The log is damaged, lacks the stream, or has it at the `metadata` level.
            Nothing has been published.
    """
    if speed is not None and not (isinstance(speed, int | float) and speed > 0):
        raise ConfigError(f"speed must be above 0, not {speed!r}")
    refuse_pipe(path)
    count, cut_offs = _survey(path, stream_id, progress)
    live: dict[str, Repairer] = {}
    began = origin = 0.0
    try:
        # Stop where the survey stopped, since the log may be growing, even from this replay.
        for place, line in enumerate(itertools.islice(_lines(path, stream_id), count)):
            if line.record and line.record.open and line.record.open.get("reason") != "rotation":
                for repairer in live.values():
                    repairer.has_gap = True
            if (event := line.event()) is None:
                continue
            if not live or abs(event.time - origin) > _LONGEST_CALL:
                began, origin = time.monotonic(), event.time
            if speed:
                time.sleep(max(0.0, began + (event.time - origin) / speed - time.monotonic()))
            if event.stream_id not in live:
                live[event.stream_id] = Repairer(event, bus.publish)
            live[event.stream_id].add(event)
            if place in cut_offs:
                live[event.stream_id].fail()
            if place in cut_offs or isinstance(event, ev.MessageEnd):
                del live[event.stream_id]
        for repairer in live.values():  # There are some only if the file has changed meanwhile.
            repairer.fail()
    except BaseException as error:
        failure = subscriber_error(error) if isinstance(error, Exception) else None
        for repairer in live.values():
            with contextlib.suppress(Exception):
                repairer.close(failure, "subscriber_error" if failure else "cancelled")
        raise


def _lines(
    path: StrPath, stream_id: str | None, progress: Progress | None = None
) -> Iterator[Line]:
    for line in scan(path, progress):
        event = line.record.event if line.record else None
        if event is None or stream_id in (None, event.get("stream_id")):
            yield line


def _survey(
    path: StrPath, stream_id: str | None, progress: Progress | None
) -> tuple[int, set[int]]:
    """The number of lines to replay, and the places at which a stream stops with no end."""
    latest: dict[str, int] = {}
    cut_offs: set[int] = set()
    place, level, found = -1, None, False
    for place, line in enumerate(_lines(path, stream_id, progress)):
        if line.record and line.record.open:
            level = line.record.open.get("level")
        if (event := line.event()) is None:
            continue
        if level == "metadata":
            raise AuditError(
                f"stream {event.stream_id} was logged at the metadata level, "
                "so there is no content to replay"
            )
        if isinstance(event, ev.MessageStart) and event.stream_id in latest:
            cut_offs.add(latest[event.stream_id])
        latest[event.stream_id], found = place, True
        if isinstance(event, ev.MessageEnd):
            del latest[event.stream_id]
    if stream_id is not None and not found:
        raise AuditError(f"{path} has no stream {stream_id!r}")
    return place + 1, cut_offs | set(latest.values())
