"""Erases streams and runs from all the files of a log.

An erasure has four steps, and all the log's writers go on logging through them.

1. The log is read, to find the calls.
2. An `erasure` record names them, and begins a new part. Each writer that sees it keeps those that
   are under way, and all earlier pieces, out of its later records. So the records up to that point
   are all that need looking at.
3. They are read again, to find the pieces that no other call needs. A second `erasure` record that
   names calls and pieces is put on the disk.
4. Each file that holds any of it is copied without it, and the copy is renamed over the file. An
   `erasure_end` record follows.

A kill therefore leaves each file either as it was or wholly erased, and the log verifies. The tags
that chose a call may be gone by then, so an erasure also takes on the calls of any unfinished one.

A crash or a full disk can leave content that belongs to no call: a torn line, or the pieces of a
request that was never written. Nobody can tell whose it is, so every erasure removes it.
"""

import contextlib
import getpass
import itertools
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import msgspec

from llmevents import ConfigError
from llmevents.audit import records
from llmevents.audit.hidden_tags import KnownTags
from llmevents.audit.lines import Progress
from llmevents.audit.reader import Line, scan_after, scan_file, scan_records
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
from llmevents.helpers import Where, check_type, matcher_of, tag_text

_MAX_NAMES = 20
_CONVERT = "which cannot be erased. Convert the log with `llmevents audit convert`, and try again"


def erase(
    path: StrPath,
    key: Key = None,
    *,
    where: "Where | Selector",
    by: str | None = None,
    reason: str | None = None,
    progress: Progress | None = None,
) -> tuple[str, ...]:
    """Do what `AuditLog.erase` does, without an `AuditLog`.

    Raises:
        AuditError: As for `AuditLog.erase`, or the log has another key.
        OSError: The log cannot be read.
    """
    selector = where if isinstance(where, Selector) else Selector(where)
    path = Path(path).resolve()
    if path.is_file() and path.stat().st_size and last_version(path) == 1:
        raise AuditError(f"{path} is written in version 1, {_CONVERT}")
    with open_for_maintenance(path, records.key_bytes(key)) as writer:
        return erase_with(writer, selector, by, reason, progress)


class Selector:
    """Chooses the calls to erase, and can say what it saw if it chose none.

    Args:
        pairs: If `where` is a function, the names and the texts of the tags that it looks for.
    """

    def __init__(self, where: Where, pairs: Iterable[tuple[str, str]] = ()) -> None:
        if where is None or (isinstance(where, Mapping) and not where):
            raise ConfigError('where= is empty, which would erase every call: try {"user": "u-17"}')
        self._matches = matcher_of(where)
        self._names: set[str] = set()
        given = where.items() if isinstance(where, Mapping) else pairs
        self.pairs = [(name, tag_text(value)) for name, value in given]

    def __call__(self, tags: dict[str, Any]) -> bool:
        self._names.update(tags)
        return bool(self._matches(tags))

    def explain_no_match(self) -> str:
        """The tags' values are left out of the text, since they may be personal data."""
        names = ", ".join(map(repr, sorted(self._names)[:_MAX_NAMES]))
        found = f"The tags in use include: {names}" if names else "No call has any tags"
        return f"nothing was erased, because no call matches. {found}"


def erase_with(
    writer: Writer,
    selector: Selector,
    by: str | None,
    reason: str | None,
    progress: Progress | None = None,
) -> tuple[str, ...]:
    check_type("by", by, str | None, "a string")
    check_type("reason", reason, str | None, "a string")
    with contextlib.suppress(KeyError, OSError):
        by = by or getpass.getuser()
    names = sorted({name for name, _ in selector.pairs}) or None
    erasure = Erasure(time.time(), [], [], [], tags=names, by=by, reason=reason)
    with writer.maintenance():
        finder = _Finder(writer, selector, -math.inf)
        return _carry_out(writer, finder, erasure, progress)


def expire(writer: Writer, before: float, progress: Progress | None) -> None:
    """Erase the events that are older than a time. The writer must be under maintenance."""
    erasure = Erasure(time.time(), [], [], [], before=before)
    _carry_out(writer, _Finder(writer, None, before), erasure, progress)


def _carry_out(
    writer: Writer, finder: "_Finder", erasure: Erasure, progress: Progress | None
) -> tuple[str, ...]:
    finder.read(scan_records(writer.path, progress))
    erasure.under_way = finder.stop_choosing()
    erasure.calls = finder.calls()
    barrier = writer.append_record("erasure", erasure, begins_part=True)
    last = barrier.length - 1
    finder.read(until(last, scan_after(writer.path, finder.last)))
    plan = _Plan(finder.calls())
    lines = until(last, scan_records(writer.path, progress))
    for file, its_lines in itertools.groupby(lines, lambda line: line.file):
        plan.find_in_file(file, its_lines)
    found = {"calls": plan.calls, "pieces": sorted(plan.pieces), "torn": sorted(plan.torn)}
    writer.append_record("erasure", msgspec.structs.replace(erasure, under_way=[], **found))
    for file in plan.files:
        writer.rewrite(file, plan.erased(until(last, scan_file(file))), barrier.size)
    writer.append_record("erasure_end", {"time": time.time()})
    if finder.in_version_1:
        raise AuditError(
            f"{writer.path}: {len(plan.calls):,} calls and runs were erased, but "
            f"{finder.in_version_1:,} have records of version 1, {_CONVERT}"
        )
    return tuple(id for id, _, _ in plan.calls)


def until(last: int, lines: Iterable[Line]) -> Iterator[Line]:
    """The lines up to the record with this number."""
    for line in lines:
        yield line
        if line.record and line.record.n == last and line.record.v >= 3:
            return


@attrs.define
class _Call:
    """A stream or a run, as far as it has been read."""

    first: int
    last: int
    may_be_chosen: bool
    is_wanted: bool = False
    has_content: bool = False
    has_version_1: bool = False


class _Finder:
    """Finds the calls that a selector chooses, or else the events from before a time.

    A "call" in this module is a stream or a run.

    Attributes:
        last: The number of the last record that has been read.
        in_version_1: The number of calls that were chosen, and have records of version 1.
    """

    def __init__(self, writer: Writer, selector: Selector | None, before: float) -> None:
        self.last, self.in_version_1 = -1, 0
        self._writer, self._selector, self._before = writer, selector, before
        self._known = KnownTags(writer.key, selector.pairs if selector else ())
        self._live: dict[str, _Call] = {}
        self._ended: list[tuple[str, _Call]] = []
        self._unfinished: list[tuple[str, int, int]] = []
        self._is_choosing = True

    def read(self, lines: Iterable[Line]) -> None:
        sealer = Sealer(self._writer.key)
        for line in lines:
            if (record := line.record) is None:
                continue
            self.last = record.n
            if record.event is not None:
                self._add(record, record.event)
            elif self._is_choosing and record.erasure and sealer.is_sealed(line.data, record):
                erasure, open_ids = record.erasure, set(record.erasure.under_way)
                self._unfinished = [
                    (id, first, record.n if id in open_ids else last)
                    for id, first, last in erasure.calls
                ]
            elif record.erasure_end:
                self._unfinished = []

    def stop_choosing(self) -> list[str]:
        """Return the chosen calls that are under way. Of later ones, only theirs will be chosen."""
        self._is_choosing = False
        if not self._selector:
            return []
        # The writer knows its own calls' tags, even if their starts have been pruned.
        own = self._writer.calls_under_way(self._selector)
        for id, call in self._live.items():
            call.is_wanted |= id in own
        return [id for id, call in self._live.items() if call.is_wanted]

    def calls(self) -> list[tuple[str, int, int]]:
        """The id of each call that has content, and the numbers of its first and last records."""
        chosen = [pair for pair in (*self._ended, *self._live.items()) if pair[1].is_wanted]
        self.in_version_1 = sum(call.has_version_1 for _, call in chosen)
        lasts = {(id, call.first): call.last for id, call in chosen if call.has_content}
        for id, first, last in self._unfinished:
            lasts[id, first] = max(last, lasts.get((id, first), last))
        return [(id, first, last) for (id, first), last in lasts.items()]

    def _add(self, record: Record, event: dict[str, Any]) -> None:
        id, type = str(event.get("stream_id")), event.get("type")
        if type in START_TYPES and id in self._live:
            self._end(id)
        if not (call := self._live.get(id)):
            parent = self._live.get(str(event.get("parent_id")))
            may_be_chosen = self._is_choosing or bool(parent and parent.is_wanted)
            call = self._live[id] = _Call(record.n, record.n, may_be_chosen)
        is_old = is_before(event, self._before)
        if self._selector or is_old:
            call.last = record.n
            call.is_wanted |= is_old
            call.has_content |= record.salt is not None
            call.has_version_1 |= record.v == 1
        # An end has the tags too, for a call whose start was pruned or was never logged.
        has_tags = isinstance(event.get("metadata"), dict) and not record.erased
        if self._selector and has_tags and call.may_be_chosen and not call.is_wanted:
            self._known.restore(event)
            call.is_wanted = self._selector(event["metadata"])
        if type in END_TYPES:
            self._end(id)

    def _end(self, id: str) -> None:
        if (call := self._live.pop(id)).is_wanted:
            self._ended.append((id, call))


def is_before(event: dict[str, Any], moment: float) -> bool:
    return isinstance(time := event.get("time"), int | float) and time < moment


class _Plan:
    """What an erasure is to remove.

    Attributes:
        calls: As `_Finder.calls` gives them.
        pieces: The numbers of the pieces.
        torn: The numbers of the `open` records that follow the torn lines.
        files: The files that hold any of that.
    """

    def __init__(self, calls: list[tuple[str, int, int]]) -> None:
        self.calls = calls
        self.pieces: set[int] = set()
        self.torn: set[int] = set()
        self.files: list[Path] = []
        self._spans: dict[str, list[tuple[int, int]]] = {}
        for id, first, last in calls:
            self._spans.setdefault(id, []).append((first, last))

    def removes(self, record: Record) -> bool:
        if record.salt is None:
            return False
        if record.event is None:
            return record.n in self.pieces
        spans = self._spans.get(str(record.event.get("stream_id")), ())
        return any(first <= record.place <= last for first, last in spans)

    def erased(self, lines: Iterable[Line]) -> Iterator[bytes]:
        """A file's lines, without what the plan removes."""
        torn: list[bytes] = []
        for line in lines:
            if (record := line.record) is None:
                torn.append(line.data)
                continue
            yield from () if record.n in self.torn else torn
            torn = []
            yield records.erase_line(line.data, record) if self.removes(record) else line.data
        yield from torn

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
