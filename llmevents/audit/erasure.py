"""Erases streams and runs from all the files of a log.

An erasure has four steps, and other threads go on logging through all of them.

1. The writer is told to keep those calls, and all earlier pieces, out of its later records. So the
   records up to that point are all that need looking at.
2. They are read twice: to find the calls, and to find the pieces that no other call needs.
3. An `erasure` record that names both is put on the disk.
4. Each file that holds any of it is copied without it, and the copy is renamed over the file. An
   `erasure_end` record follows.

A kill therefore leaves each file either as it was or wholly erased, and the log verifies. The tags
that chose a call may be gone by then, so an erasure also takes on the calls of any unfinished one.

A crash or a full disk can leave content that belongs to no call: a torn line, or the pieces of a
request that was never written. Nobody can tell whose it is, so every erasure removes it.
"""

import contextlib
import itertools
import os
import shutil
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from llmevents import ConfigError
from llmevents.audit import records
from llmevents.audit.fsync import sync_directory, sync_file
from llmevents.audit.lock import open_private
from llmevents.audit.open_calls import IsWanted
from llmevents.audit.reader import Line, Progress, lines_in, scan_records
from llmevents.audit.records import (
    END_TYPES,
    START_TYPES,
    AuditError,
    Erasure,
    Key,
    Record,
    Sealer,
    StrPath,
)
from llmevents.audit.writer import Writer, last_version, open_for_maintenance
from llmevents.helpers import Where, matcher_of

_MAX_NAMES = 20
_CONVERT = "which cannot be erased. Convert the log with `llmevents audit convert`, and erase again"


def erase(
    path: StrPath, key: Key = None, *, where: Where, progress: Progress | None = None
) -> tuple[str, ...]:
    """Do what `AuditLog.erase` does, to a log that no process has open.

    Raises:
        AuditError: As for `AuditLog.erase`, or the log is in use or has another key.
        OSError: The log cannot be read.
    """
    is_wanted, path = Selector(where), Path(path).resolve()
    if last_version(path) == 1:
        raise AuditError(f"{path} is written in version 1, {_CONVERT}")
    with open_for_maintenance(path, records.key_bytes(key)) as writer:
        return erase_with(writer, is_wanted, progress)


class Selector:
    """Chooses the calls to erase, and can say what it saw if it chose none."""

    def __init__(self, where: Where) -> None:
        if where is None or (isinstance(where, Mapping) and not where):
            raise ConfigError('where= is empty, which would erase every call: try {"user": "u-17"}')
        self._matches = matcher_of(where)
        self._names: set[str] = set()

    def __call__(self, tags: dict[str, Any]) -> bool:
        self._names.update(tags)
        return bool(self._matches(tags))

    def explain_no_match(self) -> str:
        """The tags' values are left out of the text, since they may be personal data."""
        names = ", ".join(map(repr, sorted(self._names)[:_MAX_NAMES]))
        found = f"The tags in use include: {names}" if names else "No call has any tags"
        return f"nothing was erased, because no call matches. {found}"


def erase_with(
    writer: Writer, is_wanted: IsWanted, progress: Progress | None = None
) -> tuple[str, ...]:
    with writer.maintenance():
        last, size, under_way = writer.begin_erasure(is_wanted)
        plan = _Plan(last, under_way)
        plan.find_calls(_lines_until(last, writer.path, progress), is_wanted, Sealer(writer.key))
        for file, lines in itertools.groupby(
            _lines_until(last, writer.path, progress), lambda line: line.file
        ):
            plan.find_in_file(file, lines)
        calls = [(id, *span) for id, spans in plan.calls.items() for span in spans]
        erasure = Erasure(time.time(), calls, sorted(plan.pieces), sorted(plan.torn))
        writer.append_record("erasure", erasure)
        copy = records.scratch_name(writer.path)
        try:
            for file in plan.files:
                _write_copy(file, copy, plan)
                if file == writer.path:
                    writer.replace_file(copy, size)
                else:
                    copy.replace(file)
        finally:
            copy.unlink(missing_ok=True)
        sync_directory(writer.path.parent)
        writer.append_record("erasure_end", {"time": time.time()})
    if plan.in_version_1:
        raise AuditError(
            f"{writer.path}: {len(calls):,} calls and runs were erased, but {plan.in_version_1:,} "
            f"have records of version 1, {_CONVERT}"
        )
    return tuple(id for id, _, _ in calls)


def _lines_until(last: int, path: Path, progress: Progress | None) -> Iterator[Line]:
    for line in scan_records(path, progress):
        yield line
        if line.record and line.record.n == last and line.file == path:
            return


@attrs.define
class _Call:
    """A stream or a run, as far as it has been read."""

    first: int
    last: int
    is_wanted: bool = False
    has_content: bool = False
    has_version_1: bool = False


@attrs.define
class _Plan:
    """What an erasure is to remove. A "call" in this module is a stream or a run.

    Attributes:
        last: The number of the last record that the erasure covers.
        under_way: The open calls that the writer has chosen. Their tags may have been pruned.
        calls: The numbers of the first and last records of each call, by its id.
        pieces: The numbers of the pieces.
        torn: The numbers of the `open` records that follow the torn lines.
        files: The files that hold any of that.
        in_version_1: The number of calls that were chosen, and have records of version 1.
    """

    last: int
    under_way: set[str]
    calls: dict[str, list[tuple[int, int]]] = attrs.Factory(dict)
    pieces: set[int] = attrs.Factory(set)
    torn: set[int] = attrs.Factory(set)
    files: list[Path] = attrs.Factory(list)
    in_version_1: int = 0

    def removes(self, record: Record) -> bool:
        if record.salt is None:
            return False
        if record.event is None:
            return record.n in self.pieces
        spans = self.calls.get(str(record.event.get("stream_id")), ())
        return any(first <= record.n <= last for first, last in spans)

    def find_calls(self, lines: Iterator[Line], is_wanted: IsWanted, sealer: Sealer) -> None:
        live: dict[str, _Call] = {}
        unfinished: list[tuple[str, int, int]] = []
        for line in lines:
            if (record := line.record) is None:
                continue
            if (event := record.event) is None:
                if record.erasure and sealer.is_sealed(line.data, record):
                    unfinished = record.erasure.calls
                elif record.erasure_end:
                    unfinished = []
                continue
            id, type = str(event.get("stream_id")), event.get("type")
            if type in START_TYPES and id in live:
                self._add_if_wanted(id, live.pop(id))
            call = live.get(id) or live.setdefault(id, _Call(record.n, record.n))
            call.last = record.n
            call.has_content |= record.salt is not None
            call.has_version_1 |= record.v == 1
            # An end has the tags too, for a call whose start was pruned or was never logged.
            if isinstance(tags := event.get("metadata"), dict) and not record.erased:
                call.is_wanted = call.is_wanted or bool(is_wanted(tags))
            if type in END_TYPES:
                self._add_if_wanted(id, live.pop(id))
        for id, call in live.items():
            call.is_wanted |= id in self.under_way
            self._add_if_wanted(id, call)
        for id, first, last in unfinished:
            self._add(id, first, last)

    def find_in_file(self, file: Path, lines: Iterator[Line]) -> None:
        """Find the pieces and torn lines of one file that are to go."""
        # For each piece, this holds its `after` and the other pieces that it refers to.
        pieces: dict[int, tuple[object, list[int]]] = {}
        # For each piece that must stay, this holds the length of the longest stretch ending there.
        needed: dict[int, int] = {}
        is_affected = follows_torn = False
        for line in lines:
            if (record := line.record) is None:
                follows_torn = records.may_hold_content(line.data)
                continue
            if follows_torn:
                self.torn.add(record.n)
                is_affected = True
            follows_torn = False
            if record.piece and record.salt is not None:
                named = [n for n in record.shared.values() if isinstance(n, int)]
                pieces[record.n] = record.piece.get("after"), named
            elif self.removes(record):
                is_affected = True
            else:
                for part in record.shared.values():
                    for n, count in [(part, 1)] if isinstance(part, int) else part:
                        needed[n] = max(needed.get(n, 0), count)
        for n, (after, named) in reversed(pieces.items()):  # A piece names only earlier ones.
            if n not in needed:
                self.pieces.add(n)
                is_affected = True
                continue
            for other in named:
                needed.setdefault(other, 1)
            if needed[n] > 1 and isinstance(after, int):
                needed[after] = max(needed.get(after, 0), needed[n] - 1)
        if is_affected:
            self.files.append(file)

    def _add_if_wanted(self, id: str, call: _Call) -> None:
        if call.is_wanted:
            self.in_version_1 += call.has_version_1
            if call.has_content:
                self._add(id, call.first, call.last)

    def _add(self, id: str, first: int, last: int) -> None:
        spans = self.calls.setdefault(id, [])
        if not any(low <= last <= high for low, high in spans):
            spans.append((first, last))


def _write_copy(file: Path, copy: Path, plan: _Plan) -> None:
    """Copy a file, up to the plan's last record, without what the plan removes."""
    open_private(copy).close()
    shutil.copymode(file, copy)
    if sys.platform != "win32":
        with contextlib.suppress(PermissionError):  # The log must stay its owner's if root erases.
            os.chown(copy, file.stat().st_uid, file.stat().st_gid)
    with file.open("rb") as old, copy.open("wb") as new:
        torn: list[bytes] = []
        for line in lines_in(old):
            data = line.removesuffix(b"\n")
            if (record := records.parse(data)) is None:
                torn.append(line)
                continue
            if record.n not in plan.torn:
                new.writelines(torn)
            torn.clear()
            new.write(records.erase_line(data, record) + b"\n" if plan.removes(record) else line)
            if record.n == plan.last:
                break
        new.writelines(torn)
        new.flush()
        sync_file(new.fileno())
