"""Verifies the hash chain of an audit log.

Each record ends with a hash of its own bytes, which is an HMAC if the log has a key. Its `prev`
field holds the hash of the record before it. So an edit breaks a record's own hash, and adding,
removing or moving a record breaks a `prev` link. The hash of the latest record is called the head.

`verify` reads the rotated files and the current file once, in order, on the caller's thread. It
passes each line to a `_Chain`, which checks the line against the head so far, and it stops at the
first bad line.

A torn line is the start of a record whose write was cut short, as by a crash. `scan` accepts one
only at the very end of the log, or when the next record holds its hash. `_Chain` checks the
reverse: a record that holds such a hash must follow a torn line.

Erasure changes no hash, so anybody could erase a line. `_Chain` therefore keeps a list of all
that is missing, and removes an item when it reaches the `erasure` or `prune` record that accounts
for it. Anything still on the list at the end of the log is a fault.

A log whose last records were removed is still a valid chain. Only `expect_head` can detect that.
"""

import re
from pathlib import Path
from typing import Any, get_args

import attrs

from llmevents import ConfigError
from llmevents import events as ev
from llmevents.audit import records
from llmevents.audit.lock import unrecorded_losses
from llmevents.audit.reader import BadLine, Line, Progress, scan_records
from llmevents.audit.records import END_TYPES, START_TYPES, Erasure, Key, Record, Sealer, StrPath

_RUN_TYPES = frozenset(cls.type for cls in get_args(ev.RunEvent))
_NO_ERASURE = "its content was removed, and no erasure accounts for that"


@attrs.frozen(kw_only=True)
class Report:
    """The result of `verify`. It is truthy if `ok`. All counts stop at the first bad line.

    Attributes:
        ok: Whether the log is `intact`, and no events were `lost`.
        intact: Whether the hash chain holds. A write that was cut short by a crash or a full disk
            does not break it.
        records: The number of good records.
        head: The hash of the last good record.
        problem: A description of why the log is not `ok`.
        bad_file: The file that holds the first bad line.
        bad_line: That line's number, from 1. `None` if no one line is to blame.
        torn: The file and line number of each write that a crash cut short.
        unfinished: The ids of the streams and runs that have no end, before any bad line.
        lost: The number of events that could not be written, or that a relay lost.
        unfinished_runs: Those of `unfinished` that are runs.
        erased: The number of streams and runs that were erased.
        erasure_unfinished: Whether an erasure was stopped part of the way. Run it again.
        pruned: The number of records in the files that were pruned.
    """

    ok: bool
    intact: bool
    records: int
    head: str | None
    problem: str | None = None
    bad_file: Path | None = None
    bad_line: int | None = None
    torn: tuple[tuple[Path, int], ...] = ()
    unfinished: tuple[str, ...] = ()
    lost: int = 0
    unfinished_runs: tuple[str, ...] = ()
    erased: int = 0
    erasure_unfinished: bool = False
    pruned: int = 0

    def __bool__(self) -> bool:
        return self.ok


def verify(
    path: StrPath,
    key: Key = None,
    *,
    expect_head: str | None = None,
    after: str | None = None,
    progress: Progress | None = None,
) -> Report:
    """Check that no record of a log or its rotated files was lost, changed, added or moved.

    Args:
        path: The log.
        key: The key that it was written with, if any.
        expect_head: A record's hash that you stored elsewhere, such as an earlier `log.head`. The
            log must contain that record, and may continue after it. Only this check detects the
            removal of the last records, or a rewrite of a log that has no key.
        after: The hash of the last record in the older files, if they were archived or deleted.
        progress: Called now and then with the number of bytes read, and the total number.

    Raises:
        OSError: The log cannot be read.
    """
    expect_head = _as_hash(expect_head)
    chain = _Chain(records.key_bytes(key), _as_hash(after))
    reached = expect_head in (None, chain.head)
    problem = bad = None
    try:
        for line in scan_records(path, progress):
            chain.add(line)
            if not reached and line.record:
                reached = expect_head in (line.record.prev, line.record.hash)
        chain.finish()
    except BadLine as error:
        problem, bad = error.problem, error.line
    if not (problem or chain.records):
        problem = "the file holds no records"
    if not (problem or reached):
        problem = "the expected head is not in the log: its tail was removed, or it was rewritten"
        problem += ", or that head has been pruned" if chain.pruned else ""
    intact, lost = problem is None, chain.lost + unrecorded_losses(Path(path).resolve())
    if intact and lost:
        problem = f"the chain is intact, but events were lost: at least {lost:,}"
    unfinished = [*chain.superseded, *chain.live.items()]
    return Report(
        ok=problem is None,
        intact=intact,
        records=chain.records,
        head=chain.head if chain.records else None,
        problem=problem,
        bad_file=bad.file if bad else None,
        bad_line=bad.number if bad else None,
        torn=tuple(chain.torn),
        unfinished=tuple(id for id, _ in unfinished),
        lost=lost,
        unfinished_runs=tuple(id for id, is_run in unfinished if is_run),
        erased=chain.erased,
        erasure_unfinished=chain.is_erasing,
        pruned=chain.pruned,
    )


def verify_intact(path: Path, key: Key, *, after: str | None, progress: Progress | None) -> Report:
    """As `verify`, but a broken chain raises `AuditError`."""
    report = verify(path, key, after=after, progress=progress)
    if not report.intact:
        place = f"{report.bad_file}, line {report.bad_line}" if report.bad_line else path
        raise records.AuditError(f"the log does not verify: {place}: {report.problem}")
    return report


def _as_hash(text: str | None) -> str | None:
    if text is None:
        return None
    if not (isinstance(text, str) and re.fullmatch(r"\s*[0-9a-fA-F]{64}\s*", text)):
        raise ConfigError(f"a head is 64 hexadecimal digits, not {text!r:.80}")
    return text.strip().lower()


@attrs.define
class _Missing:
    """Something that a later record must account for, from the record `first` to `last`."""

    problem: str
    file: Path
    number: int
    records_before: int
    head_before: str | None
    first: int
    last: int


class _Chain:
    """The state of a verification, which `add` updates for each line.

    Attributes:
        head: The hash that the next record's `prev` must equal.
        records: The number of good records so far.
        torn: The file and line number of each write that was cut short.
        live: Whether each stream or run that has not ended is a run, by its id.
        superseded: Those that had not ended when a new one reused the id.
        lost, erased, is_erasing, pruned: As in `Report`.
    """

    def __init__(self, key: bytes | None, head: str | None) -> None:
        self.head = head
        self.records = self.lost = self.erased = self.pruned = 0
        self.is_erasing = False
        self.torn: list[tuple[Path, int]] = []
        self.live: dict[str, bool] = {}
        self.superseded: list[tuple[str, bool]] = []
        self._key = key
        self._sealer = Sealer(key)
        self._follows_torn = False
        self._being_erased = 0
        self._older_files: _Missing | None = None
        self._pieces: dict[int, _Missing] = {}
        self._torn_lines: dict[int, _Missing] = {}
        self._calls: dict[str, list[_Missing]] = {}  # An id may be used more than once.
        self._open_calls: dict[str, _Missing] = {}

    def add(self, line: Line) -> None:
        record = line.record
        if record is None:
            self.torn.append((line.file, line.number))
            self._follows_torn = True
            return
        if problem := self._seal_problem(line.data, record):
            raise BadLine(line, problem)
        if record.prev != self.head:
            if self.records or self.head or not record.open:
                problem = "it does not follow the record before: one was removed, added or moved"
                raise BadLine(line, problem)
            problem = (
                f"the {record.n:,} records before it are missing. If you archived them, verify "
                f"after their head, which should be {record.prev}"
            )
            self._older_files = self._missing(line, record, problem)
        if record.event:
            self._add_event(line, record, record.event)
        else:
            self._add_other(line, record)
        self.head, self._follows_torn = record.hash, False
        self.records += 1

    def finish(self) -> None:
        """Raise `BadLine` for the first thing that is missing with no record to account for it."""
        missing = [*self._pieces.values(), *self._torn_lines.values()]
        missing += [each for uses in self._calls.values() for each in uses]
        if first := self._older_files or min(missing, key=lambda each: each.first, default=None):
            self.records, self.head = first.records_before, first.head_before
            raise BadLine(Line(first.file, first.number, b""), first.problem)

    def _seal_problem(self, data: bytes, record: Record) -> str | None:
        if self._sealer.is_sealed(data, record):
            return None
        if self.records:
            return "the record was changed"
        if not self._key and (record.open or {}).get("chain") == records.chain_name(b"key"):
            return "the log was written with a key, and none was given"
        if self._key and Sealer(None).is_sealed(data, record):
            return "a key was given, but the log was written, or rewritten, without one"
        return f"{'the key is wrong, or ' if self._key else ''}the record was changed"

    def _missing(self, line: Line, record: Record, problem: str) -> _Missing:
        place = line.file, line.number, self.records, self.head
        return _Missing(problem, *place, first=record.n, last=record.n)

    def _add_event(self, line: Line, record: Record, event: dict[str, Any]) -> None:
        id, type = str(event.get("stream_id")), str(event.get("type"))
        if type in START_TYPES:
            self._open_calls.pop(id, None)
            if id in self.live:
                self.superseded.append((id, self.live[id]))
        self.live[id] = type in _RUN_TYPES
        if isinstance(record.erased, str):
            if id not in self._open_calls:
                self._open_calls[id] = self._missing(line, record, _NO_ERASURE)
                self._calls.setdefault(id, []).append(self._open_calls[id])
            self._open_calls[id].last = record.n
        if type in END_TYPES:
            del self.live[id]
            self._open_calls.pop(id, None)

    def _add_other(self, line: Line, record: Record) -> None:
        if isinstance(record.erased, str):
            self._pieces[record.n] = self._missing(line, record, _NO_ERASURE)
        elif record.open:
            if record.open.get("torn") and not self._follows_torn:
                problem = "the torn line before it was removed"
                self._torn_lines[record.n] = self._missing(line, record, problem)
            if isinstance(lost := record.open.get("lost"), int):
                self.lost += lost
        elif record.erasure:
            self._account_for(record.erasure)
            # One that follows an unfinished erasure names that one's calls again.
            self.is_erasing, self._being_erased = True, len(record.erasure.calls)
        elif record.erasure_end:
            self.erased += self._being_erased
            self.is_erasing, self._being_erased = False, 0
        elif record.prune:
            missing = self._older_files
            if missing and missing.first <= record.prune.through + 1:
                self.pruned, self._older_files = missing.first, None

    def _account_for(self, erasure: Erasure) -> None:
        for id, first, last in erasure.calls:
            uses = self._calls.pop(id, [])
            if left := [each for each in uses if each.first < first or each.last > last]:
                self._calls[id] = left
            if self._open_calls.get(id) not in left:
                self._open_calls.pop(id, None)
        for n in erasure.pieces:
            self._pieces.pop(n, None)
        for n in erasure.torn:
            self._torn_lines.pop(n, None)
