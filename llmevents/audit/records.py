"""Version 1 of the format: one line, and the names of a log's files. See docs/audit.md."""

import hashlib
import hmac
import os
import re
from pathlib import Path
from typing import Any

import msgspec

from llmevents.errors import ConfigError, LLMEventsError
from llmevents.jsonvalue import encode, is_whole

VERSION = 1
Key = str | bytes | None
StrPath = str | os.PathLike[str]

_BEGINNING = b'{"v":'
_SEAL_SIZE = len(b',"hash":""}') + 64


class AuditError(LLMEventsError):
    """An audit log cannot be written, read or replayed. The message says why."""


class Record(msgspec.Struct):
    """One line: its version, its number, the hash before it, its own, and one of two bodies."""

    v: int
    n: int
    prev: str | None
    hash: str
    event: dict[str, Any] | None = None
    open: dict[str, Any] | None = None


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


def _digest(body: bytes, key: bytes | None) -> str:
    return hmac.digest(key, body, "sha256").hex() if key else hashlib.sha256(body).hexdigest()


def seal(
    n: int, prev: str | None, kind: str, value: dict[str, Any], key: bytes | None
) -> tuple[bytes, str]:
    """A record's line, and its hash."""
    record = {"v": VERSION, "n": n, "prev": prev, kind: value}
    body = encode(record)[:-1]  # The hash goes in front of the closing brace.
    digest = _digest(body, key)
    return b'%s,"hash":"%s"}\n' % (body, digest.encode()), digest


def is_sealed(line: bytes, key: bytes | None) -> bool:
    """Whether a line, without its line ending, is as it was written with this key."""
    expected = b',"hash":"%s"}' % _digest(line[:-_SEAL_SIZE], key).encode()
    return hmac.compare_digest(line[-_SEAL_SIZE:], expected)


def parse(line: bytes) -> Record | None:
    """The record on a line, if it holds one. Raises `AuditError` for another version's."""
    record = None
    try:
        record = _decode(line)
        version = record.v
    except _NOT_A_RECORD:
        try:
            version = msgspec.json.decode(line, type=_Versioned).v
        except _NOT_A_RECORD:
            return None
    if version != VERSION:
        raise AuditError(f"the format is version {version}, and this llmevents reads {VERSION}")
    return record


def may_be_torn(line: bytes) -> bool:
    """Whether a write that was cut short could have left this. A power cut can leave zeros."""
    if b"\r" in line or is_whole(line):
        return False
    return _BEGINNING.startswith(line[: len(_BEGINNING)].rstrip(b"\0"))


def rotated_name(path: Path, last_record: int) -> Path:
    return path.with_name(f"{path.name}.{last_record:012}")


def rotated_files(path: Path) -> list[Path]:
    """The earlier files of the log at `path`, oldest first."""
    pattern = re.compile(re.escape(path.name) + r"\.[0-9]{12}")
    try:
        return sorted(path.with_name(n) for n in os.listdir(path.parent) if pattern.fullmatch(n))
    except FileNotFoundError:
        return []
