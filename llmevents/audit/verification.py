"""Verifies the hash chain of an audit log.

Each record ends with a hash of its own bytes, and has an HMAC too if the log has a key. Its `prev`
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

On a live log, a file may be erased or pruned after the reading has begun. The record that accounts
for that is then later than all that were read, so `verify` looks there before it reports a fault.

A log whose last records were removed is still a valid chain. Only a checkpoint or `expect_head`
can detect that.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

import attrs
import msgspec

from llmevents import ConfigError
from llmevents import events as ev
from llmevents.audit import records
from llmevents.audit.checkpoints import Checkpoint, Texts, read_checkpoints
from llmevents.audit.lines import IsWantedPart, Progress
from llmevents.audit.lock import unrecorded_losses
from llmevents.audit.reader import BadLine, Line, ignore_damage, scan_after, scan_records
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

_RUN_TYPES = frozenset(cls.type for cls in get_args(ev.RunEvent))
NO_KEY = "the log was written with a key, and none was given"
_NO_ERASURE = "its content was removed, and no erasure accounts for that"
_NOT_FOLLOWING = "it does not follow the record before: one was removed, added or moved"


@attrs.frozen(kw_only=True)
class PastErasure:
    """An erasure that a log records: when, who asked, why, and how many calls and runs it chose."""

    time: float
    by: str | None
    reason: str | None
    calls: int


def past_erasure(erasure: Erasure) -> PastErasure:
    return PastErasure(
        time=erasure.time, by=erasure.by, reason=erasure.reason, calls=len(erasure.calls)
    )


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
        erasures: The erasures that were finished.
        pruned: The number of records that were pruned.
        pruned_before: The time limit of the latest prune.
        pruned_checkpoints: The number of checkpoints that vouch only for pruned records.
        unvouched: The number of records at the end that no checkpoint or `expect_head` covers.
        unvouched_removals: The number of erasures and prunes among those. Anybody who can write
            the log can add one, unless it has a key and that was given.
        log_id: The log's id, as checkpoints give it.
        length: The number of records that were ever written, pruned ones included.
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
    erasures: tuple[PastErasure, ...] = ()
    pruned: int = 0
    pruned_before: float | None = None
    pruned_checkpoints: int = 0
    unvouched: int = 0
    unvouched_removals: int = 0
    log_id: str | None = None
    length: int = 0

    def __bool__(self) -> bool:
        return self.ok


def verify(
    path: StrPath,
    key: Key = None,
    *,
    expect_head: str | None = None,
    after: str | None = None,
    checkpoints: Texts = (),
    public_keys: Texts = (),
    progress: Progress | None = None,
) -> Report:
    """Check that no record of a log or its rotated files was lost, changed, added or moved.

    Args:
        path: The log.
        key: The key that it was written with, if any.
        expect_head: A record's hash that you stored elsewhere, such as an earlier `log.head`. The
            log must contain that record, and may continue after it. Only this or a checkpoint
            detects the removal of the last records, or a rewrite of a log that has no key.
        after: The hash of the last record in the older files, if they were archived or deleted.
        checkpoints: Signed checkpoints that the log must agree with, as texts or as paths of
            files. With them, a log that has a key can be checked without it.
        public_keys: One of these must have signed each checkpoint. They are texts or paths too.
        progress: Called now and then with the number of bytes read, and the total number.

    Raises:
        OSError: The log cannot be read.
    """
    try:
        notes = read_checkpoints(checkpoints, public_keys)
    except AuditError as error:
        return Report(ok=False, intact=False, records=0, head=None, problem=str(error))
    return verify_against(path, key, notes, expect_head, after, progress)


def verify_against(
    path: StrPath,
    key: Key,
    notes: list[Checkpoint],
    expect_head: str | None = None,
    after: str | None = None,
    progress: Progress | None = None,
) -> Report:
    expect_head = _as_hash(expect_head)
    chain = _Chain(records.key_bytes(key), _as_hash(after), is_outsider=bool(notes))
    heads = {note.head for note in notes} | {expect_head or ""}
    reached = {chain.head: 0}  # This has the length of the log at each of those heads.
    problem = bad = None
    try:
        for line in scan_records(path, progress):
            chain.add(line)
            if (record := line.record) and record.prev in heads:
                reached[record.prev] = record.n
        reached[chain.head] = chain.length
        if chain.first_missing() and not Path(path).is_fifo():
            chain.look_ahead(scan_after(path, chain.length - 1, ignore_damage))
        chain.finish()
    except BadLine as error:
        problem, bad = error.problem, error.line
    if not (problem or chain.records):
        problem = "the file holds no records"
    if not problem and expect_head and expect_head not in reached:
        problem = "the expected head is not in the log: its tail was removed, or it was rewritten"
        problem += ", or that head has been pruned" if chain.pruned else ""
    for note in notes:
        problem = problem or _disagreement(note, chain, reached.get(note.head))
    vouched = max(reached.get(head, 0) for head in heads)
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
        erased=sum(erasure.calls for erasure in chain.erasures),
        erasure_unfinished=chain.is_erasing,
        erasures=tuple(chain.erasures),
        pruned=chain.pruned,
        pruned_before=chain.pruned_before,
        pruned_checkpoints=sum(note.length <= chain.pruned for note in notes),
        unvouched=min(chain.records, chain.length - vouched),
        unvouched_removals=sum(n >= vouched for n in chain.removals),
        log_id=chain.log_id,
        length=chain.length,
    )


def _disagreement(note: Checkpoint, chain: "_Chain", length: int | None) -> str | None:
    """`length` is that of the log when it had the checkpoint's head, if it ever did."""
    what = f"the checkpoint of {note.time}"
    if note.log_id != chain.log_id:
        return f"{what} is of another log, or the log was replaced"
    if note.length > chain.length:
        return f"the log is shorter than {what}: it has {chain.length:,} of {note.length:,} records"
    if length == note.length or note.length < chain.begins_at:
        return None
    return f"the log differs from {what}: it was rewritten"


def count_if_intact(
    path: Path, key: Key, wanted: IsWantedPart, erasures: list[Erasure], progress: Progress | None
) -> int | None:
    """Check only some parts. Returns how many records they have, or `None` if any is in doubt."""
    sealer, count, last = Sealer(records.key_bytes(key)), 0, None
    erased = {id for erasure in erasures for id, _, _ in erasure.calls}
    try:
        for line in scan_records(path, progress, wanted=wanted):
            if not (record := line.record):
                continue
            if last and record.n == last.n + 1:
                is_linked = record.prev == last.hash
            else:
                is_linked = not count or record.part[:1] == (record.n,)
            id = (
                record.event
                and isinstance(record.erased, str)
                and str(record.event.get("stream_id"))
            )
            is_missing = (id and id not in erased) or (record.open or {}).get("lost")
            if is_missing or not (is_linked and sealer.is_sealed(line.data, record)):
                return None
            count, last = count + 1, record
    except BadLine:
        return None
    return count


def verify_intact(path: Path, key: Key, *, after: str | None, progress: Progress | None) -> Report:
    """As `verify`, but a broken chain raises `AuditError`."""
    report = verify(path, key, after=after, progress=progress)
    if not report.intact:
        place = f"{report.bad_file}, line {report.bad_line}" if report.bad_line else path
        raise AuditError(f"the log does not verify: {place}: {report.problem}")
    return report


def _as_hash(text: str | None) -> str | None:
    if text is None:
        return None
    if not (
        isinstance(text, str) and re.fullmatch(r"\s*[0-9a-fA-F]{42}(?:[0-9a-fA-F]{22})?\s*", text)
    ):
        raise ConfigError(f"a head is 42 or 64 hexadecimal digits, not {text!r:.80}")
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
    prev: str | None


class _Chain:
    """The state of a verification, which `add` updates for each line.

    Attributes:
        head: The hash that the next record's `prev` must equal.
        records: The number of good records so far.
        torn: The file and line number of each write that was cut short.
        live: Whether each stream or run that has not ended is a run, by its id.
        superseded: Those that had not ended when a new one reused the id.
        removals: The number of the record of each prune, and of the end of each erasure.
        begins_at: The number of the first record from which none is missing.
        lost, erasures, pruned, pruned_before, log_id, length: As in `Report`.
    """

    def __init__(self, key: bytes | None, head: str | None, *, is_outsider: bool) -> None:
        self.head = head
        self.records = self.length = self.begins_at = self.lost = self.pruned = 0
        self.log_id: str | None = None
        self.pruned_before: float | None = None
        self.erasures: list[PastErasure] = []
        self.removals: list[int] = []
        self.torn: list[tuple[Path, int]] = []
        self.live: dict[str, bool] = {}
        self.superseded: list[tuple[str, bool]] = []
        self._key = key
        self._sealer = Sealer(key, ignores_macs=is_outsider)
        self._follows_torn = False
        self._file: Path | None = None
        self._in_file = 0
        self._begun: dict[float, Erasure] = {}  # These are the unfinished erasures, by time.
        self._gaps: list[_Missing] = []
        self._pieces: dict[int, _Missing] = {}
        self._torn_lines: dict[int, _Missing] = {}
        self._calls: dict[str, list[_Missing]] = {}  # An id may be used more than once.
        self._open_calls: dict[str, _Missing] = {}

    @property
    def is_erasing(self) -> bool:
        return bool(self._begun)

    def add(self, line: Line) -> None:
        record = line.record
        if record is None:
            self.torn.append((line.file, line.number))
            self._follows_torn = True
            return
        if problem := self._seal_problem(line.data, record):
            raise BadLine(line, problem)
        self._in_file = self._in_file + 1 if line.file is self._file else 1
        self._file = line.file
        if record.prev != self.head:
            self._add_gap(line, record)
        elif not self.records:
            self.begins_at = record.n
        if record.event:
            self._add_event(line, record, record.event)
        else:
            self._add_other(line, record)
        self.head, self.length, self._follows_torn = record.hash, record.n + 1, False
        self.records += 1

    def look_ahead(self, lines: Iterable[Line]) -> None:
        """Take only the erasures and prunes from records that were written meanwhile."""
        for line in lines:
            record = line.record
            if record and not record.event and self._sealer.is_sealed(line.data, record):
                self._account_for(record)

    def first_missing(self) -> _Missing | None:
        missing = [*self._gaps, *self._pieces.values(), *self._torn_lines.values()]
        missing += [each for uses in self._calls.values() for each in uses]
        return min(missing, key=lambda each: each.records_before, default=None)

    def finish(self) -> None:
        """Raise `BadLine` for the first thing that is missing with no record to account for it."""
        if first := self.first_missing():
            self.records, self.head = first.records_before, first.head_before
            raise BadLine(Line(first.file, first.number, b""), first.problem)

    def _add_gap(self, line: Line, record: Record) -> None:
        """A prune removes whole files, and what follows the first record of the next."""
        may_be_pruned = self._in_file == 2 or (self._in_file == 1 and record.open)
        if not may_be_pruned or record.n < self.length or (self.head and not self.records):
            raise BadLine(line, _NOT_FOLLOWING)
        problem = (
            f"the {record.n:,} records before it are missing. If you archived them, verify "
            f"after their head, which should be {record.prev}"
        )
        self._gaps.append(self._missing(line, record, _NOT_FOLLOWING if self.records else problem))
        self.begins_at, self.lost = record.n, 0
        self.live.clear()

    def _seal_problem(self, data: bytes, record: Record) -> str | None:
        if self._sealer.is_sealed(data, record):
            return None
        if self.records and isinstance(record, records.ShortRecord):
            return "the record was changed, or one before it was removed, added or moved"
        if self.records:
            return "the record was changed"
        if not self._key and record.shows_a_key:
            return NO_KEY
        if self._key and Sealer(None).is_sealed(data, record):
            return "a key was given, but the log was written, or rewritten, without one"
        return f"{'the key is wrong, or ' if self._key else ''}the record was changed"

    def _missing(self, line: Line, record: Record, problem: str) -> _Missing:
        place = line.file, line.number, self.records, self.head
        return _Missing(problem, *place, first=record.place, last=record.place, prev=record.prev)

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
            self._open_calls[id].last = max(self._open_calls[id].last, record.place)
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
            self.log_id = record.open.get("log", self.log_id)
        elif record.erasure_end:
            counted: set[tuple[str, int]] = set()
            for done in (each for each in self._begun.values() if each.before is None):
                own = [call for call in done.calls if call[:2] not in counted]
                self.erasures.append(past_erasure(msgspec.structs.replace(done, calls=own)))
                counted.update(call[:2] for call in own)
            self.removals.append(record.n)
            self._begun = {}
        else:
            # One that follows an unfinished erasure names that one's calls again.
            self._begun |= {record.erasure.time: record.erasure} if record.erasure else {}
            self.removals += [record.n] if record.prune else []
            self._account_for(record)

    def _account_for(self, record: Record) -> None:
        if record.erasure:
            self._account_for_erasure(record.erasure)
        elif record.prune:
            self._account_for_prune(record.prune)

    def _account_for_prune(self, prune: records.Prune) -> None:
        first_kept, self.pruned_before = prune.through + 1, prune.before
        self.pruned = max([self.pruned, *(g.first for g in self._gaps if g.first <= first_kept)])
        self._gaps = [
            gap
            for gap in self._gaps
            if gap.first > first_kept or (gap.first == first_kept and gap.prev != prune.head)
        ]
        # Files that are pruned while they are being read take their erasure records with them.
        self._pieces = {n: each for n, each in self._pieces.items() if n >= first_kept}
        self._torn_lines = {n: each for n, each in self._torn_lines.items() if n > first_kept}
        self._account_for_calls((id, 0, prune.through) for id in list(self._calls))

    def _account_for_erasure(self, erasure: Erasure) -> None:
        self._account_for_calls(erasure.calls)
        for n in erasure.pieces:
            self._pieces.pop(n, None)
        for n in erasure.torn:
            self._torn_lines.pop(n, None)

    def _account_for_calls(self, calls: Iterable[tuple[str, int, int]]) -> None:
        for id, first, last in calls:
            uses = self._calls.pop(id, [])
            if left := [each for each in uses if each.first < first or each.last > last]:
                self._calls[id] = left
            if self._open_calls.get(id) not in left:
                self._open_calls.pop(id, None)
