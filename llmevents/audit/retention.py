"""Deletes a log's oldest files, after a record in the chain that says so.

The record is written before anything is deleted, and the oldest file is deleted first. So the log
still verifies if the process is killed part of the way.
"""

import datetime
import itertools
import time
from collections.abc import Iterator
from pathlib import Path

from llmevents import ConfigError
from llmevents.audit import records
from llmevents.audit.fsync import sync_directory
from llmevents.audit.reader import Line, Progress, scan_records
from llmevents.audit.records import Key, Prune, Record, StrPath
from llmevents.audit.verification import verify_intact
from llmevents.audit.writer import Writer, open_for_maintenance


def prune(
    path: StrPath, key: Key = None, *, before: datetime.date, progress: Progress | None = None
) -> tuple[Path, ...]:
    """Do what `AuditLog.prune` does, to a log that no process has open.

    Raises:
        AuditError: As for `AuditLog.prune`, or the log is in use or has another key.
        OSError: The log cannot be read.
    """
    moment = moment_of(before)
    with open_for_maintenance(Path(path).resolve(), records.key_bytes(key)) as writer:
        return prune_with(writer, moment, progress)


def moment_of(before: datetime.date) -> float:
    if not isinstance(before, datetime.date):
        raise ConfigError(f"before= is a date, such as date(2026, 1, 31), not {before!r:.80}")
    if not isinstance(before, datetime.datetime):
        before = datetime.datetime.combine(before, datetime.time())
    moment = before.replace(tzinfo=before.tzinfo or datetime.UTC)
    if moment.timestamp() > time.time():
        raise ConfigError(
            f"{moment:%Y-%m-%d %H:%M %Z} is in the future, so every record would be deleted. "
            f"It is now {datetime.datetime.now(datetime.UTC):%Y-%m-%d %H:%M %Z}"
        )
    return moment.timestamp()


def prune_with(writer: Writer, before: float, progress: Progress | None = None) -> tuple[Path, ...]:
    with writer.maintenance():
        old = dict(_old_files(writer.path, before))
        if writer.path in old:  # No event has come for so long that the current file is old too.
            writer.rotate()
            old = dict(_old_files(writer.path, before))  # An event may have come meanwhile.
            old.pop(writer.path, None)
        if not old:
            return ()
        # Pruning must not hide tampering, so the log is verified from its oldest remaining record.
        first = next(line.record for line in scan_records(writer.path) if line.record)
        verify_intact(writer.path, writer.key, after=first.prev, progress=progress)
        last = list(old.values())[-1]
        writer.append_record("prune", Prune(time.time(), before, last.n, last.hash))
        for file in old:
            file.unlink()
            # Otherwise a power cut could restore this file but not the next, and leave a gap.
            sync_directory(file.parent)
        return tuple(old)


def _old_files(path: Path, before: float) -> Iterator[tuple[Path, Record]]:
    """Yield each file and its last record, up to the first with an event from `before` on."""
    for file, lines in itertools.groupby(scan_records(path), lambda line: line.file):
        last, has_events = None, False
        for line in lines:
            if _is_recent(line, before):
                return
            last = line.record or last
            has_events = has_events or bool(line.record and line.record.event)
        if last and (has_events or file != path):
            yield file, last


def _is_recent(line: Line, before: float) -> bool:
    moment = line.record.event.get("time") if line.record and line.record.event else None
    return isinstance(moment, int | float) and moment >= before
