"""Deletes a log's oldest records, after a record in the chain that says so.

The record is written before anything is deleted, and the oldest file is deleted first. So the log
still verifies if the process is killed part of the way.

The first file that stays loses its beginning, as far as no later record refers to it. It keeps one
`open` record, since that says which log it is. Old events that remain after that are erased.
"""

import datetime
import itertools
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import attrs

from llmevents import ConfigError
from llmevents.audit import records
from llmevents.audit.erasure import expire, is_before, until
from llmevents.audit.fsync import sync_directory
from llmevents.audit.lines import Progress
from llmevents.audit.parts import DAY
from llmevents.audit.reader import Line, scan_file, scan_records
from llmevents.audit.records import Key, Prune, Record, StrPath
from llmevents.audit.verification import verify_intact
from llmevents.audit.writer import Writer, open_for_maintenance


def prune(
    path: StrPath, key: Key = None, *, before: datetime.date, progress: Progress | None = None
) -> tuple[Path, ...]:
    """Do what `AuditLog.prune` does, without an `AuditLog`.

    Raises:
        AuditError: As for `AuditLog.prune`, or the log has another key.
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
    path = writer.path
    with writer.maintenance():
        if not any(_is_old(line, before) for line in scan_records(path, progress)):
            return ()
        # Pruning must not hide tampering, so the log is verified from its oldest remaining record.
        first = next(line.record for line in scan_records(path) if line.record)
        report = verify_intact(path, writer.key, after=first.prev, progress=progress)
        # No later record will refer to anything before this one.
        barrier = writer.append_record("prune_start", {"time": time.time()}, begins_part=True)
        last = barrier.length - 1
        old, cut = _find_cut(until(last, scan_records(path)), before)
        kept = next(r for line in scan_file(cut.file) if (r := line.record) and r.n >= cut.number)
        if kept.prev and (old or cut.removes_events):
            writer.append_record("prune", Prune(time.time(), before, kept.n - 1, kept.prev))
            for file in old:
                file.unlink()
                # Otherwise a power cut could restore this file but not the next, and leave a gap.
                sync_directory(file.parent)
        if cut.removes_events:
            writer.rewrite(cut.file, _from(kept.n, until(last, scan_file(cut.file))), barrier.size)
        lines = until(last, scan_records(path))
        has_content = any(_is_old(line, before) and not line.is_erased for line in lines)
        if has_content or report.erasure_unfinished:
            expire(writer, before, progress)
        return tuple(old)


@attrs.frozen
class _Cut:
    """The first file that stays, and the number of its first record that does."""

    file: Path
    number: int
    removes_events: bool


def _find_cut(lines: Iterable[Line], before: float) -> tuple[list[Path], _Cut]:
    """Also return the files before the cut."""
    old: list[Path] = []
    for file, its_lines in itertools.groupby(lines, lambda line: line.file):
        last_users: dict[int, int] = {}  # This has the last record that refers to each other one.
        recent = first_event = None
        last = 0
        for record in filter(None, (line.record for line in its_lines)):
            last_users |= dict.fromkeys(_referred_to(record), last := record.n)
            if record.event and first_event is None:
                first_event = record.n
            if recent is None and _is_recent(record, before):
                recent = record.n
        old.append(file)
        if recent is not None:
            break
    number = last if recent is None else recent
    for target in sorted(last_users, reverse=True):
        number = target if target < number <= last_users[target] else number
    removes_events = first_event is not None and first_event < number
    return old[:-1], _Cut(old[-1], number if removes_events else 0, removes_events)


def _is_recent(record: Record, before: float) -> bool:
    """Records of erasures and losses are kept as long as events are."""
    if (erasure := record.erasure) and erasure.before is None:
        # The writer of a call that is under way may not have seen its erasure yet.
        return erasure.time >= before - DAY * bool(erasure.under_way)
    body = record.open if record.open and record.open.get("lost") else record.event
    return body is not None and not is_before(body, before)


def _referred_to(record: Record) -> Iterator[int]:
    if record.place != record.n:
        yield record.place
    if record.piece and isinstance(after := record.piece.get("after"), int):
        yield after
    for part in record.shared.values():
        yield from [part] if isinstance(part, int) else (n for n, _ in part)


def _from(number: int, lines: Iterator[Line]) -> Iterator[bytes]:
    opening: list[bytes] = []
    for line in lines:
        if line.record and line.record.n >= number:
            yield from [*opening, line.data]
            break
        if line.record and line.record.open:
            opening = [line.data]
    yield from (line.data for line in lines)


def _is_old(line: Line, before: float) -> bool:
    """A torn line has no time, so its content may be old."""
    if line.record is None:
        return records.may_hold_content(line.data)
    return bool(line.record.event and is_before(line.record.event, before))
