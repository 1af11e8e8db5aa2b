"""Writes a log again in the current version, as a new log with a chain of its own."""

import contextlib
import errno
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from llmevents import to_dict
from llmevents.audit import records
from llmevents.audit.blanks import blank_of
from llmevents.audit.event_lines import Entry
from llmevents.audit.files import rotated_files
from llmevents.audit.fsync import sync_directory
from llmevents.audit.lines import Progress
from llmevents.audit.lock import maintenance_lock, unrecorded_losses
from llmevents.audit.logged import Levels
from llmevents.audit.reader import Line, refuse_pipe, scan
from llmevents.audit.records import AuditError, Key, Record, StrPath
from llmevents.audit.verification import Report, verify_intact
from llmevents.audit.writer import Writer

_ENVELOPE = ("type", "stream_id", "seq", "time")
_CARRIED_OVER = ("time", "reason", "level", "redacted", "lost")


def convert(
    path: StrPath,
    target: StrPath,
    key: Key = None,
    *,
    after: str | None = None,
    progress: Progress | None = None,
) -> str:
    """Verify a log, and write it to `target` in the current version. Returns the new log's head.

    The new log has the same events in as many files, the same key, and a last record that holds
    the old head. The old log is left as it is, with all its content, for you to delete.

    Args:
        path: The log, which no process may be writing to.
        target: The new log, which must not exist.
        key: The key that it was written with, if any.
        after: As for `verify`.
        progress: As for `verify`.

    Raises:
        AuditError: The log does not verify or has grown meanwhile, or the target exists.
        OSError: The log cannot be read, or the target cannot be written.
    """
    refuse_pipe(path)
    path, target = Path(path).resolve(), Path(target).resolve()
    if target.exists() or rotated_files(target):
        raise AuditError(f"{target} exists: convert into a new log")
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(target.parent))
    with contextlib.ExitStack() as stack:
        # An archive may be read-only, and then has no erasure to wait for.
        if os.access(path.parent, os.W_OK) and (path.exists() or rotated_files(path)):
            stack.enter_context(maintenance_lock(path))
        report = verify_intact(path, key, after=after, progress=progress)
        if report.erasure_unfinished:
            raise AuditError(f"{path} has an unfinished erasure: run that again first")
        # Half a log would verify, so it gets its name only when it is whole.
        with tempfile.TemporaryDirectory(prefix=".converting-", dir=target.parent) as folder:
            draft = Path(folder, target.name)
            lines, lost = scan(path, progress), unrecorded_losses(path)
            head = _write(lines, draft, records.key_bytes(key), report, lost)
            for file in [draft, *reversed(rotated_files(draft))]:
                file.rename(target.with_name(file.name))
    sync_directory(target.parent)
    return head


def _write(lines: Iterator[Line], path: Path, key: bytes | None, report: Report, lost: int) -> str:
    whole = ((line, line.record) for line in lines if line.record)  # Torn lines are left behind.
    first, opening = next(whole)
    file, last, levels = first.file, opening, Levels()
    levels.of(opening)
    with contextlib.closing(Writer(path, key, _settings(opening))) as writer:
        for line, record in whole:
            last, level = record, levels.of(record)
            if record.open:
                writer.append_opening("start", _settings(record), in_new_file=line.file != file)
                file = line.file
            elif record.event:
                event, blank = _event_and_blank(line, record, record.event)
                writer.append([Entry(event, blank, level=level, is_erased=line.is_erased)])
        if last.hash != report.head:
            raise AuditError(f"{file} is being written to: stop its writers, and convert it then")
        if lost:
            writer.append_opening("start", _settings(opening) | {"lost": lost})
        old = {"time": time.time(), "head": report.head, "records": report.records}
        return writer.append_record("convert", old).head


def _settings(opening: Record) -> dict[str, Any]:
    return {name: value for name, value in (opening.open or {}).items() if name in _CARRIED_OVER}


def _event_and_blank(
    line: Line, record: Record, data: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the event to write and its blank. What a later release added counts as content."""
    if line.is_erased:
        return data, {}
    event = line.event()
    fields = attrs.fields_dict(type(event)) if event else ()
    unknown = dict.fromkeys(name for name in data if name not in _ENVELOPE and name not in fields)
    if event is None:
        return data, unknown
    return data | to_dict(event) if record.shared else data, unknown | blank_of(event)
