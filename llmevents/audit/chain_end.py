"""The end of a log's chain, as one of its writers knows it. The caller holds the write lock.

Before each write, `catch_up` looks at the file. If it has only grown, a glance at the new bytes
gives the head. If it was rotated, rewritten or left torn, it is opened again and its last record is
checked. If it is gone, a new file carries on the chain, so `verify` misses the old one. If other
records have taken its place, nothing is written.
"""

import contextlib
import hashlib
import io
import logging
import os
import re
import time
from pathlib import Path
from typing import Any

import attrs

from llmevents.audit import records
from llmevents.audit.files import open_private, rotated_files, rotated_name
from llmevents.audit.fsync import sync_directory, sync_file
from llmevents.audit.parts import first_record, lines_backwards, mapped
from llmevents.audit.records import MAX_LINE, AuditError, Record, Sealer, ShortRecord

_GLANCE = 2**16  # If others have added more bytes than this, the file is read from its end.
_START = re.compile(rb'\{"v":3,"n":(\d+),"prev":"\w+","part":\[([-\d,]+)\]')


@attrs.define
class Tail:
    """What the last file that has records says.

    Attributes:
        last: The last full record.
        length: The number of records so far.
        first: The file's first record.
    """

    last: Record
    length: int
    head: str
    first: Record
    log_id: str | None


def read_tail(log: Path, sealer: Sealer | None) -> tuple[Tail | None, list[bytes]]:
    """Also return the torn lines that follow. With a `sealer`, the last full record is checked."""
    torn: list[bytes] = []
    tail = _tail_of(log, sealer, torn) if log.exists() else None
    for rotated in [] if tail else rotated_files(log)[-1:]:
        tail = _tail_of(rotated, sealer, torn)
    return tail, torn[::-1]


def id_of(log: Path) -> str | None:
    with contextlib.suppress(AuditError):
        if not log.is_fifo() and (tail := read_tail(log, None)[0]):
            return tail.log_id
    return None


def _tail_of(path: Path, sealer: Sealer | None, torn: list[bytes]) -> Tail | None:
    head, short = None, 0
    with path.open("rb") as file, mapped(file) as data:
        for place, line in enumerate(lines_backwards(data, len(data))):
            if not line.strip():
                continue
            if not (record := records.parse(line)):
                if head or not (records.may_be_torn(line) and (torn or place == 0)):
                    raise AuditError(f"{path} does not end as an audit log does: use another file")
                torn.append(line + b"\n")
                continue
            head = head or record.hash
            if isinstance(record, ShortRecord):
                short += 1
                continue
            first = opening = first_record(data) or record
            if sealer and not sealer.is_sealed(line, record):
                cause = _why_unsealed(record.shows_a_key or first.shows_a_key, sealer.has_key)
                raise records.BadSealError(f"cannot continue {path}: {cause}")
            if first.v < 3 <= record.v:  # The log was given its id part of the way through.
                start = data.rfind(b"\n", 0, data.rfind(b',"open":{"log":"')) + 1
                opening = first_record(data, start) or first
            return Tail(record, record.n + short + 1, head, first, (opening.open or {}).get("log"))
    return None


def _why_unsealed(log_has_key: bool, was_given_key: bool) -> str:
    if log_has_key and not was_given_key:
        return "it has a key, and none was given"
    if was_given_key and not log_has_key:
        return "a key was given, and it was written without one"
    other_key = "it was written with another key, or " if log_has_key else ""
    return f"{other_key}its last record was changed"


class ChainEnd:
    """Appends lines to the current file.

    Attributes:
        file: It is `None` after `drop`.
        length: The number of records so far, which is the number of the next.
        head: The hash of the last.
        part: What the next full record is to say of its part.
        size: The size of the file.
        begun: When the file was begun.
        has_vanished: Another writer has carried on the chain without some of this one's records.
    """

    def __init__(self, path: Path, sealer: Sealer) -> None:
        self.path, self.sealer = path, sealer
        self.file: io.FileIO | None = None
        self.length = self.size = 0
        self.head: str | None = None
        self.log_id = os.urandom(16).hex()
        self.part: tuple[int, ...] = ()
        self.begun = time.time()
        self.has_vanished = False
        self._name = str(path)
        self._identity = (0, 0)  # These are the device and the inode of `file`.
        self._first_hash: str | None = None
        self._torn: list[bytes] = []

    def catch_up(self) -> bool:
        """Follow what others have done. Returns false if an `open` record must come next."""
        if self.file:
            with contextlib.suppress(FileNotFoundError):
                found = os.stat(self._name)
                if (found.st_dev, found.st_ino) == self._identity and (
                    found.st_size == self.size or self._glance(self.file, found.st_size)
                ):
                    return True
        self.drop()
        try:
            return self._reopen()
        except BaseException:
            self.drop()
            raise

    def drop(self) -> None:
        file, self.file = self.file, None
        if file:
            file.close()

    def begin_part(self) -> None:
        self.part = (self.length,)

    def note_day(self, day: int, *, is_start: bool) -> None:
        """The next record is of a call that began on this day."""
        first, *days = self.part
        if days and is_start and day > days[1]:
            first, days = self.length, []
        self.part = (first, min(day, days[0]), max(day, days[1])) if days else (first, day, day)

    def start(self, level: str | None = None) -> bytes:
        """The beginning of the next full record."""
        return b'{"v":3,"n":%d,"prev":%s,"part":[%s]%s' % (
            self.length,
            b'"%s"' % self.head.encode() if self.head else b"null",
            b",".join([b"%d" % number for number in self.part]),
            b',"level":"%s"' % level.encode() if level else b"",
        )

    def write(self, sealed: tuple[bytes, str], lead: bytes = b"") -> None:
        assert self.file
        line, digest = sealed
        if len(line) > MAX_LINE:
            raise AuditError(f"cannot log an event of more than {MAX_LINE >> 20} MiB")
        data, written = lead + line, 0
        try:
            while written < len(data):
                written += os.write(self.file.fileno(), data[written:])
        except OSError:
            # Truncate the partly written line. If that fails too, the line counts as torn.
            with contextlib.suppress(OSError):
                self.file.truncate(self.file.seek(0, os.SEEK_END) - written)
            raise
        self.length, self.head, self.size = self.length + 1, digest, self.size + written

    def write_opening(self, members: dict[str, Any]) -> None:
        """Append an `open` record, which accounts for whatever a write that was cut short left."""
        if not (self.size and self.part):
            self.begin_part()
        torn = hashlib.sha256(b"".join(self._torn)).hexdigest() if self._torn else None
        opening = {"log": self.log_id, "time": time.time(), **members, "torn": torn}
        is_first = not self.size
        self.write(self.sealer.seal(self.start(), {"open": opening}), self._missing_ending())
        self._torn = []
        self._first_hash = self.head if is_first else self._first_hash

    def rotate(self) -> bool:
        """Returns whether it could. Windows refuses while another process has the file open."""
        assert self.file
        sync_file(self.file.fileno())
        self.drop()
        try:
            rotated = self.path.rename(rotated_name(self.path, self.length - 1))
        except PermissionError:
            self._open_file(None)
            return False
        self._open_file(rotated)
        return True

    def _missing_ending(self) -> bytes:
        assert self.file
        self.file.seek(max(0, self.size - 1))
        return b"" if self.file.read(1) in b"\n" else b"\n"

    def _glance(self, file: io.FileIO, size: int) -> bool:
        if not 0 < size - self.size <= _GLANCE:
            return False
        file.seek(self.size)
        added = file.read(size - self.size)
        if not (head := records.hash_ending(added)):
            return False
        length, part, start = self.length, self.part, added.rfind(b'\n{"v":') + 1
        if start or not added.startswith(records.SHORT):
            if not (found := _START.match(added, start)):
                return False
            length, part = int(found[1]), tuple(map(int, found[2].split(b",")))
        length += added.count(b"\n", start)
        self.length, self.head, self.part, self.size = length, head, part, size
        return True

    def _open_file(self, owner: Path | None) -> None:
        self.file = open_private(self.path, owner=owner)
        found = os.fstat(self.file.fileno())
        self._identity, self.size = (found.st_dev, found.st_ino), found.st_size
        if not self.size:
            self.begun = time.time()
            with contextlib.suppress(PermissionError):  # The file may be another user's.
                self.path.chmod(0o600)
            sync_directory(self.path.parent)

    def _reopen(self) -> bool:
        self._open_file(None if self.path.exists() else [None, *rotated_files(self.path)][-1])
        tail, self._torn = read_tail(self.path, self.sealer)
        if tail and self._follows(tail):
            self.length, self.head, self.part = tail.length, tail.head, tail.last.part
            self.log_id = tail.log_id or self.log_id
            self._first_hash = tail.first.hash
            begun = (tail.first.open or {}).get("time")
            self.begun = begun if self.size and isinstance(begun, int | float) else time.time()
        elif self.head and self.size and tail:
            raise AuditError(
                f"the audit log {self.path} was replaced or changed while it was open: put it "
                "back, or move that file away"
            )
        elif self.head:
            logging.getLogger("llmevents").error(
                "the audit log %s was removed or emptied. It goes on in a new file", self.path
            )
        return bool(self.size and self.part and not self._torn and not self._missing_ending())

    def _follows(self, tail: Tail) -> bool:
        """Whether the log can have come to this from what this writer knew."""
        if self.head is None or tail.head == self.head:
            return True
        if tail.log_id not in (None, self.log_id):
            return False
        if tail.length > self.length:
            return True
        # The file was removed, and a writer that had seen less of it has begun the new one.
        is_new = self.size > 0 and tail.first.hash != self._first_hash
        self.has_vanished = is_new and (tail.first.open or {}).get("reason") == "recovery"
        return self.has_vanished
