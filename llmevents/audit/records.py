"""One line of a log. See docs/reference/audit-format.md.

A line's hash is of its own bytes. From version 2 on, a line that can be erased is the exception:
its hash is that of the line that erasing it will leave, which holds a digest of the whole line. So
erasure changes no hash. The line itself says what is left, with `keep` and `blank`, so verifying
and erasing need neither a canonical form of JSON nor the content table of the release that wrote.

Most deltas are *short lines*. One holds only what differs from an earlier delta of its block, its
*anchor*, whose salt it shares. Its number and `prev` are implied by its place.
"""

import binascii
import hashlib
import hmac
import os
import re
from collections import OrderedDict
from collections.abc import Callable
from typing import Annotated, Any

import msgspec

from llmevents import ConfigError, LLMEventsError
from llmevents.helpers import MAX_DEPTH, encode, is_whole

VERSION = 3  # This is the version that is written. All earlier ones are read too.
MAX_LINE = 256 * 2**20
ANCHOR_REACH = 10_000  # An anchor serves for this many records, so that readers can forget it.
TICKS = 10**7  # A short line has its time in these parts of a second, which lose nothing of it.
SHORT = b'{"d":['
Key = str | bytes | None
StrPath = str | os.PathLike[str]
# A stretch is consecutive messages: the number of the last one's piece, and how many there are.
Stretch = tuple[int, int]
Shared = dict[str, int | list[Stretch]]
START_TYPES = ("message_start", "run_start", "request_start")
END_TYPES = ("message_end", "run_end", "request_end")

_BEGINNING = b'{"v":'
_SEAL_SIZE = len(b',"hash":""}') + 64
_MAC_SIZE = len(b',"mac":""') + 64
_Ticks = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
_SHORT_HASH, _SHORT_MAC = 21, 6  # These are bytes, which are written in base64.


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
        under_way: The ids of those that have not ended, which their writers must keep out.
        tags: The names of the tags that chose them, or `None` if a function did.
        by: Who asked.
        reason: Why.
        before: If a prune is removing events that are too old, its limit.
    """

    time: float
    calls: list[tuple[str, int, int]]
    pieces: list[int]
    torn: list[int]
    under_way: list[str] = []
    tags: list[str] | None = None
    by: str | None = None
    reason: str | None = None
    before: float | None = None


class Prune(msgspec.Struct):
    """The records up to `through`, whose hash is `head`, are about to be deleted."""

    time: float
    before: float
    through: int
    head: str


class Record(msgspec.Struct):
    """One line: its version, its number, the hash before it, its own, and one body.

    Attributes:
        part: The number of the first record of its part, and the part's range of days so far.
        shared: The pieces that belong in the body, by their place in it.
        salt: Only a line that can still be erased has one, and `keep` and `blank` with it.
        erased: The digest of the line as it was, or `True` if it was written without its content.
    """

    v: int
    n: int
    prev: str | None
    hash: str
    part: tuple[int, ...] = ()
    level: str | None = None
    mac: str | None = None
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

    @property
    def place(self) -> int:
        """The number by which an erasure names it."""
        return self.n

    @property
    def shows_a_key(self) -> bool:
        """Whether it says that its log has a key. Before version 3, only `open` records do."""
        return self.mac is not None or (self.open or {}).get("chain") == chain_name(b"key")


class ShortRecord(Record):
    """A short line. Until `Expander` has filled it in, only its `d` and its hash are known.

    Attributes:
        d: Its anchor's number, its `seq`, the ticks since its anchor, and its text or digest.
    """

    d: tuple[int, int, _Ticks, str | tuple[str]] = (0, 0, 0, "")

    @property
    def place(self) -> int:
        return self.d[0]


class _ShortLine(msgspec.Struct):
    d: tuple[int, int, _Ticks, str | tuple[str], str]


class _Versioned(msgspec.Struct):
    v: int
    hash: str


_decode = msgspec.json.Decoder(Record).decode
_decode_short = msgspec.json.Decoder(_ShortLine).decode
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

    To seal a record is to encode it and append its hash, after a MAC if there is a key. The hash
    needs no key, so an outsider can check it. The `seal` methods return the line and the hash.

    Args:
        ignores_macs: Accept the MACs of a key that is not known.
    """

    def __init__(self, key: bytes | None, *, ignores_macs: bool = False) -> None:
        # Copying an HMAC that has its key is much faster than making one.
        self._new_hmac: Callable[[], Any] | None = (
            hmac.new(key, digestmod="sha256").copy if key else None
        )
        self.has_key = bool(key)
        self._ignores_macs = ignores_macs and not key
        self._salts: list[bytes] = []

    def new_salt(self) -> bytes:
        """Salts of 128 bits are drawn many at a time, to save a system call for each record."""
        self._salts = self._salts or os.urandom(16 * 64).hex(" ", 16).encode().split()
        return self._salts.pop()

    def seal(self, start: bytes, members: dict[str, Any]) -> tuple[bytes, str]:
        body = start + _last_members(encode(members))[:-1]
        return self._finish(body, body)

    def seal_erasable(
        self,
        start: bytes,
        salt: bytes,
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
        kept = b',"%s":%s' % (kind, encode(structure)[:-1])
        salted = b'%s,"salt":"%s"%s' % (start, salt, kept)
        blank_json = encode(blank)
        whole = b'%s%s%s,"keep":%d,"blank":%s' % (
            salted,
            _last_members(encode(content)),
            b',"shared":' + encode(shared) if shared else b"",
            len(salted),
            blank_json,
        )
        return self._finish(whole, _erased_body(start + kept, blank_json, whole))

    def seal_short(self, prev: str, salt: bytes, front: bytes, text: str) -> tuple[bytes, str]:
        """`front` is the line up to its text."""
        whole = front + encode(text)
        hashed = prev.encode() + _erased_short(front, salt, whole)
        seal, digest = self._short_seal(hashed, self._short_mac(hashed))
        return b'%s,"%s"]}\n' % (whole, seal), digest

    def is_sealed(self, line: bytes, record: Record) -> bool:
        """Whether a line, without its line ending, is as it was written, or was erased since."""
        if record.salt is not None:
            line = erase_line(line, record)
        if isinstance(record, ShortRecord):
            body, _, seal = line.removesuffix(b'"]}').rpartition(b',"')
            hashed = str(record.prev).encode() + body
            mac = seal[: -_SHORT_HASH * 4 // 3] if self._ignores_macs else self._short_mac(hashed)
            return hmac.compare_digest(seal, self._short_seal(hashed, mac)[0])
        body = line[:-_SEAL_SIZE]
        if record.v < 3:  # With a key, the hash itself is an HMAC.
            digest = self._hmac(body) or hashlib.sha256(body).digest()
            return hmac.compare_digest(line, b'%s,"hash":"%s"}' % (body, digest.hex().encode()))
        if self._ignores_macs:
            return line == b'%s,"hash":"%s"}' % (body, hashlib.sha256(body).hexdigest().encode())
        body = body[:-_MAC_SIZE] if record.mac is not None else body
        return hmac.compare_digest(line + b"\n", self._finish(body, body)[0])

    def _hmac(self, data: bytes) -> bytes:
        if not self._new_hmac:
            return b""
        state = self._new_hmac()
        state.update(data)
        return bytes(state.digest())

    def _finish(self, written: bytes, hashed: bytes) -> tuple[bytes, str]:
        mac = b',"mac":"%s"' % self._hmac(hashed).hex().encode() if self._new_hmac else b""
        digest = hashlib.sha256(hashed + mac).hexdigest()
        return b'%s%s,"hash":"%s"}\n' % (written, mac, digest.encode()), digest

    def _short_mac(self, hashed: bytes) -> bytes:
        return _base64(self._hmac(hashed)[:_SHORT_MAC]) if self._new_hmac else b""

    def _short_seal(self, hashed: bytes, mac: bytes) -> tuple[bytes, str]:
        digest = hashlib.sha256(hashed + mac).digest()[:_SHORT_HASH]
        return mac + _base64(digest), digest.hex()


def _base64(data: bytes) -> bytes:
    return binascii.b2a_base64(data, newline=False)


def hash_ending(data: bytes) -> str | None:
    """The hash of the record that `data` ends with, if it ends as a whole line does."""
    if data.endswith(b'"]}\n'):
        return binascii.a2b_base64(data[-4 - _SHORT_HASH * 4 // 3 : -4]).hex()
    return data[-67:-3].decode("latin-1") if data.endswith(b'"}\n') else None


def erase_line(line: bytes, record: Record) -> bytes:
    """Return the erased form of a line that has a salt. Both forms lack the line ending."""
    if isinstance(record, ShortRecord):
        whole = line[: line.rfind(b',"')]
        front = whole[: whole.find(b'"', len(SHORT))]
        return _erased_short(front, str(record.salt).encode(), whole) + line[len(whole) :]
    size = _SEAL_SIZE + _MAC_SIZE * (record.mac is not None)
    kept = line[: record.keep].replace(b',"salt":' + encode(record.salt), b"", 1)
    return _erased_body(kept, bytes(record.blank), line[:-size]) + line[-size:]


def _erased_short(front: bytes, salt: bytes, whole: bytes) -> bytes:
    return b'%s["%s"]' % (front, hashlib.sha256(salt + whole).hexdigest().encode())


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


def readable(event: dict[str, Any]) -> dict[str, Any]:
    """The event without its deep values. From Python 3.12, C parses deeper than Python can walk."""
    shallow: dict[str, Any] = msgspec.json.decode(_without_deep_values(msgspec.json.encode(event)))
    return shallow


def parse(line: bytes) -> Record | None:
    """The record on a line, if it holds one. Raises `AuditError` for an unknown version."""
    if line.startswith(SHORT):
        return _parse_short(line)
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
        raise AuditError(f"the format is version {version}, and this llmevents reads 1 to 3")
    return record


def _parse_short(line: bytes) -> ShortRecord | None:
    try:
        d = _decode_short(line).d
        digest = binascii.a2b_base64(d[4][-_SHORT_HASH * 4 // 3 :]).hex()
    except (*_NOT_A_RECORD, ValueError):
        return None
    return ShortRecord(3, 0, None, digest, d=d[:4])


class Expander:
    """Makes whole records of the short lines of one file. Give it every record, in order."""

    def __init__(self) -> None:
        self._last: Record | None = None
        self._anchors: OrderedDict[int, tuple[str, dict[str, Any]]] = OrderedDict()

    def add(self, record: Record) -> bool:
        """Return false for a short line that has no anchor."""
        last, self._last = self._last, record
        if not isinstance(record, ShortRecord):
            if record.v >= 3 and record.event and "delta" in record.event:
                self._remember(record.n, record.salt or "", record.event)
            return True
        if last:
            record.n, record.prev = last.n + 1, last.hash
        number, seq, ticks, text = record.d
        salt, event = self._anchors.get(number, ("", {}))
        if not isinstance(time := event.get("time"), float):
            return False
        if isinstance(text, str):
            record.salt = salt
        else:
            record.erased, text = text[0], ""
        record.event = event | {"seq": seq, "time": time + ticks / TICKS, "delta": text}
        return True

    def _remember(self, n: int, salt: str, event: dict[str, Any]) -> None:
        self._anchors[n] = salt, event
        while next(iter(self._anchors)) < n - ANCHOR_REACH:
            self._anchors.popitem(last=False)


def may_hold_content(torn: bytes) -> bool:
    """Whether any of some torn lines is short, or got as far as the salt that precedes content."""
    return any(line.startswith(SHORT) or b',"salt":"' in line[:200] for line in torn.split(b"\n"))


def may_be_torn(line: bytes) -> bool:
    """Whether a write that was cut short could have left this. A power cut can leave zeros."""
    if b"\r" in line or is_whole(line):
        return False
    beginning = line[: len(_BEGINNING)].rstrip(b"\0")
    return _BEGINNING.startswith(beginning) or SHORT.startswith(beginning)
