"""One line of a log, and the names of a log's files. See docs/reference/audit-format.md.

A line's hash is of its own bytes. In version 2, a line that can be erased is the exception: its
hash is that of the line that erasing it will leave, which holds a digest of the whole line. So
erasure changes no hash. The line itself says what is left, with `keep` and `blank`, so verifying
and erasing need neither a canonical form of JSON nor the content table of the release that wrote.
"""

import hashlib
import hmac
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from llmevents import ConfigError, LLMEventsError
from llmevents.helpers import MAX_DEPTH, encode, is_whole

VERSION = 2  # This is the version that is written. All earlier ones are read too.
Key = str | bytes | None
StrPath = str | os.PathLike[str]
# A stretch is consecutive messages: the number of the last one's piece, and how many there are.
Stretch = tuple[int, int]
Shared = dict[str, int | list[Stretch]]
START_TYPES = ("message_start", "run_start")
END_TYPES = ("message_end", "run_end")

_BEGINNING = b'{"v":'
_SEAL_SIZE = len(b',"hash":""}') + 64


class AuditError(LLMEventsError):
    """An audit log cannot be written, read or replayed. The message says why."""


class BadSealError(AuditError):
    """A log's last record does not match its hash, which usually means that the key is wrong."""


class Erasure(msgspec.Struct):
    """What is about to be erased.

    Attributes:
        calls: The id of each stream and run, and the numbers of its first and last records.
        pieces: The numbers of the pieces.
        torn: The numbers of the `open` records whose torn lines are removed.
    """

    time: float
    calls: list[tuple[str, int, int]]
    pieces: list[int]
    torn: list[int]


class Prune(msgspec.Struct):
    """The files up to the record `through`, whose hash is `head`, are about to be deleted."""

    time: float
    before: float
    through: int
    head: str


class Record(msgspec.Struct):
    """One line: its version, its number, the hash before it, its own, and one body.

    Attributes:
        shared: The pieces that belong in the body, by their place in it.
        salt: Only a line that can still be erased has one, and `keep` and `blank` with it.
        erased: The digest of the line as it was, or `True` if it was written without its content.
    """

    v: int
    n: int
    prev: str | None
    hash: str
    event: dict[str, Any] | None = None
    open: dict[str, Any] | None = None
    piece: dict[str, Any] | None = None
    erasure: Erasure | None = None
    erasure_end: dict[str, Any] | None = None
    prune: Prune | None = None
    shared: Shared = {}
    salt: str | None = None
    keep: int = 0
    blank: msgspec.Raw = msgspec.Raw(b"{}")
    erased: str | bool = False


class _Versioned(msgspec.Struct):
    v: int
    hash: str


_decode = msgspec.json.Decoder(Record).decode
_NOT_A_RECORD = (msgspec.DecodeError, UnicodeError, RecursionError)


def key_bytes(key: Key) -> bytes | None:
    if key is None:
        return None
    if not isinstance(key, str | bytes) or not key:
        raise ConfigError("the audit key must be a string or bytes, and not empty")
    return key.encode(errors="surrogateescape") if isinstance(key, str) else key


def chain_name(key: bytes | None) -> str:
    return "hmac-sha256" if key else "sha256"


class Sealer:
    """Makes and checks lines, with a key or without one.

    To seal a record is to encode it and append its hash. The `seal` methods return the line and
    the hash.
    """

    def __init__(self, key: bytes | None) -> None:
        # Copying a hash that has its key is much faster than making one.
        self._new_hash: Callable[[], Any] = (
            hmac.new(key, digestmod="sha256").copy if key else hashlib.sha256
        )
        self._salts: list[bytes] = []

    def seal(self, record: dict[str, Any]) -> tuple[bytes, str]:
        body = encode(record)[:-1]  # The hash goes in front of the closing brace.
        return self._finish(body, body)

    def seal_erasable(
        self,
        n: int,
        prev: str,
        kind: bytes,
        body: dict[str, Any],
        blank: dict[str, Any],
        shared: Shared,
    ) -> tuple[bytes, str]:
        """`blank` is what erasure puts in place of some of the members of `body`."""
        structure, content = body.copy(), {}
        for name in blank:
            if name in structure:
                content[name] = structure.pop(name)
        start = b'{"v":2,"n":%d,"prev":"%s"' % (n, prev.encode())
        kept = b',"%s":%s' % (kind, encode(structure)[:-1])
        self._salts = self._salts or _new_salts()
        salted = b'%s,"salt":"%s"%s' % (start, self._salts.pop(), kept)
        blank_json = encode(blank)
        whole = b'%s%s%s,"keep":%d,"blank":%s' % (
            salted,
            _last_members(encode(content)),
            b',"shared":' + encode(shared) if shared else b"",
            len(salted),
            blank_json,
        )
        return self._finish(whole, _erased_body(start + kept, blank_json, whole))

    def is_sealed(self, line: bytes, record: Record) -> bool:
        """Whether a line, without its line ending, is as it was written, or was erased since."""
        if record.salt is not None:
            line = erase_line(line, record)
        body = line[:-_SEAL_SIZE]
        return hmac.compare_digest(line + b"\n", self._finish(body, body)[0])

    def _finish(self, written: bytes, hashed: bytes) -> tuple[bytes, str]:
        state = self._new_hash()
        state.update(hashed)
        digest = state.hexdigest()
        return b'%s,"hash":"%s"}\n' % (written, digest.encode()), digest


def _new_salts() -> list[bytes]:
    """Return many salts of 128 bits at once, to save a system call for each record."""
    return os.urandom(16 * 64).hex(" ", 16).encode().split()


def erase_line(line: bytes, record: Record) -> bytes:
    """Return the erased form of a line that has a salt. Both forms lack the line ending."""
    kept = line[: record.keep].replace(b',"salt":' + encode(record.salt), b"", 1)
    return _erased_body(kept, bytes(record.blank), line[:-_SEAL_SIZE]) + line[-_SEAL_SIZE:]


def _erased_body(kept: bytes, blank: bytes, whole: bytes) -> bytes:
    digest = hashlib.sha256(whole).hexdigest().encode()
    return b'%s%s,"erased":"%s"' % (kept, _last_members(blank), digest)


def _last_members(members: bytes) -> bytes:
    """A JSON object's members, as the end of another object that has some already."""
    return b"}" if members == b"{}" else b"," + members[1:]


def _without_deep_values(line: bytes) -> bytes:
    """Put `null` in place of what is too deep to parse, which an earlier release could write.

    Otherwise the line would count as damaged, and then no call in the log could be erased.
    """
    pieces, done, depth = [], 0, 0
    for token in re.finditer(rb'"(?:[^"\\]++|\\.)*+"?|([\[{])|([\]}])', line):
        depth += bool(token[1]) - bool(token[2])
        if token[1] and depth == MAX_DEPTH + 1:
            pieces.append(line[done : token.start()] + b"null")
            done = len(line)
        elif token[2] and depth == MAX_DEPTH:
            done = token.end()
    return b"".join(pieces) + line[done:]


def parse(line: bytes) -> Record | None:
    """The record on a line, if it holds one. Raises `AuditError` for an unknown version."""
    record = None
    try:
        try:
            record = _decode(line)
        except RecursionError:
            record = _decode(_without_deep_values(line))
        version = record.v
    except _NOT_A_RECORD:
        try:
            version = msgspec.json.decode(line, type=_Versioned).v
        except _NOT_A_RECORD:
            return None
    if not 1 <= version <= VERSION:
        raise AuditError(f"the format is version {version}, and this llmevents reads 1 and 2")
    return record


def may_hold_content(torn: bytes) -> bool:
    """Whether any of some torn lines got as far as its salt, which comes before its content."""
    return any(b',"salt":"' in line[:128] for line in torn.split(b"\n"))


def may_be_torn(line: bytes) -> bool:
    """Whether a write that was cut short could have left this. A power cut can leave zeros."""
    if b"\r" in line or is_whole(line):
        return False
    return _BEGINNING.startswith(line[: len(_BEGINNING)].rstrip(b"\0"))


def rotated_name(path: Path, last_record: int) -> Path:
    return path.with_name(f"{path.name}.{last_record:012}")


def scratch_name(path: Path) -> Path:
    """Where an erasure writes the new copy of any of the log's files."""
    return path.with_name(f"{path.name}.erasing")


def rotated_files(path: Path) -> list[Path]:
    """The earlier files of the log at `path`, oldest first."""
    pattern = re.compile(re.escape(path.name) + r"\.[0-9]{12}")
    try:
        return sorted(path.with_name(n) for n in os.listdir(path.parent) if pattern.fullmatch(n))
    except FileNotFoundError:
        return []
