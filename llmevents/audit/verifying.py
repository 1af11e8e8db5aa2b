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

A log whose last records were removed is still a valid chain. Only `expect_head` can detect that.
"""

import re
from pathlib import Path

import attrs

from llmevents.audit import records
from llmevents.audit.reading import END_TYPES, START_TYPES, BadLine, Line, Progress, scan
from llmevents.audit.records import Key, Record, StrPath
from llmevents.errors import ConfigError


@attrs.frozen(kw_only=True)
class Report:
    """The result of `verify`. It is truthy if `ok`. All counts stop at the first bad line.

    Attributes:
        ok: Whether the hash chain is intact. A write that was cut short by a crash or a full disk
            does not break it.
        records: The number of good records.
        head: The hash of the last good record.
        problem: A description of why the log is not `ok`.
        bad_file: The file that holds the first bad line.
        bad_line: That line's number, from 1. `None` if no one line is to blame.
        torn: The file and line number of each write that a crash cut short.
        unfinished: The ids of the streams and runs that have no end, before any bad line.
        lost: The number of events that the log says it could not write.
    """

    ok: bool
    records: int
    head: str | None
    problem: str | None = None
    bad_file: Path | None = None
    bad_line: int | None = None
    torn: tuple[tuple[Path, int], ...] = ()
    unfinished: tuple[str, ...] = ()
    lost: int = 0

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
    """Check that no record of a log, or of its rotated files, was changed, added, removed or moved.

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
        for line in scan(path, progress):
            chain.add(line)
            reached = reached or chain.head == expect_head
    except BadLine as error:
        problem, bad = error.problem, error.line
    if not (problem or chain.records):
        problem = "the file holds no records"
    if not (problem or reached):
        problem = "the expected head is not in the log: its tail was removed, or it was rewritten"
    return Report(
        ok=problem is None,
        records=chain.records,
        head=chain.head if chain.records else None,
        problem=problem,
        bad_file=bad.file if bad else None,
        bad_line=bad.number if bad else None,
        torn=tuple(chain.torn),
        unfinished=(*chain.superseded, *chain.live),
        lost=chain.lost,
    )


def _as_hash(text: str | None) -> str | None:
    if text is None:
        return None
    if not (isinstance(text, str) and re.fullmatch(r"\s*[0-9a-fA-F]{64}\s*", text)):
        raise ConfigError(f"a head is 64 hexadecimal digits, not {text!r:.80}")
    return text.strip().lower()


@attrs.define
class _Chain:
    """The state of a verification, which `add` updates for each line.

    Attributes:
        key: The HMAC key, if one was given.
        head: The hash that the next record's `prev` must equal.
        records: The number of good records so far.
        lost: The number of events that the log says it could not write.
        torn: The file and line number of each write that was cut short.
        live: An ordered set of the ids of the streams and runs that have not ended.
        superseded: The ids of those that had not ended when a new one reused the id.
        follows_torn: Whether the previous line was torn.
    """

    key: bytes | None
    head: str | None
    records: int = 0
    lost: int = 0
    torn: list[tuple[Path, int]] = attrs.Factory(list)
    live: dict[str, None] = attrs.Factory(dict)
    superseded: list[str] = attrs.Factory(list)
    follows_torn: bool = False

    def add(self, line: Line) -> None:
        record = line.record
        if record is None:
            self.torn.append((line.file, line.number))
            self.follows_torn = True
            return
        if problem := self._problem(line.data, record):
            raise BadLine(line, problem)
        self.head, self.follows_torn = record.hash, False
        self.records += 1
        if record.open and isinstance(lost := record.open.get("lost"), int):
            self.lost += lost
        if record.event:
            self._track(str(record.event.get("stream_id")), record.event.get("type"))

    def _problem(self, data: bytes, record: Record) -> str | None:
        opening = record.open or {}
        if not records.is_sealed(data, self.key):
            if self.records:
                return "the record was changed"
            if not self.key and opening.get("chain") == records.chain_name(b"key"):
                return "the log was written with a key, and none was given"
            if self.key and records.is_sealed(data, None):
                return "a key was given, but the log was written, or rewritten, without one"
            return f"{'the key is wrong, or ' if self.key else ''}the record was changed"
        if record.prev != self.head:
            if self.records or self.head or not opening:
                return "it does not follow the record before: one was removed, added or moved"
            return (
                f"the {record.n:,} records before it are missing. If you archived them, verify "
                f"after their head, which should be {record.prev}"
            )
        if opening.get("torn") and not self.follows_torn:
            return "the torn line before it was removed"
        return None

    def _track(self, stream_id: str, type: object) -> None:
        if type in START_TYPES and stream_id in self.live:
            self.superseded.append(stream_id)
        self.live[stream_id] = None
        if type in END_TYPES:
            del self.live[stream_id]
