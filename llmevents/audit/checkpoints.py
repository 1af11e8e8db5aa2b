"""Signed statements of a log's length and head, as C2SP signed notes with Ed25519 keys.

A key is one line of text, in the form that the format's reference implementation uses. It holds the
key's name, an id made from the name and the public key, and the key itself.
"""

import base64
import hashlib
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs

from llmevents import ConfigError
from llmevents.audit.records import AuditError, StrPath
from llmevents.helpers import encoding_of, needs

Texts = StrPath | Iterable[StrPath]
_ED25519 = b"\x01"
_PRIVATE = "PRIVATE+KEY+"
_KEY = re.compile(r"(PRIVATE\+KEY\+)?([^\s+]+)\+[0-9a-f]{8}\+([A-Za-z0-9+/]{44})")
_NOTE = re.compile(
    r"\s*(llmevents audit log ([0-9a-f]{32})\n([0-9]{1,20})\n([0-9a-f]{42,64})\n(\S+)\n)\n"
    r"((?:— [^\s+]+ \S+\n){1,100})"
)
_MAX_FILE = 64 * 2**20


@attrs.frozen
class Checkpoint:
    """A note whose signature has been checked."""

    log_id: str
    length: int
    head: str
    time: str
    signer: str


def _ed25519() -> Any:
    with needs("cryptography", "signing or checking a checkpoint"):
        from cryptography.hazmat.primitives.asymmetric import ed25519
    return ed25519


def _key_id(name: str, public: bytes) -> bytes:
    return hashlib.sha256(name.encode() + b"\n" + _ED25519 + public).digest()[:4]


def _text_of(source: StrPath, what: str) -> str:
    """A key or a note is given as its text, or as the path of its file."""
    if isinstance(source, str) and ("\n" in source or _KEY.search(source) or _PRIVATE in source):
        return source.replace("\r\n", "\n")
    with open(source, "rb") as file:
        data = file.read(_MAX_FILE + 1)
    if len(data) > _MAX_FILE:
        raise ConfigError(f"{source} is too large to be {what}")
    return data.decode(encoding_of(data[:4]), "replace").replace("\r\n", "\n")


def _read_key(source: StrPath, *, private: bool) -> tuple[str, bytes]:
    """No message quotes the source, which may be the key itself."""
    what = "a signing key, such as NAME.key" if private else "a public key, such as NAME.pub"
    found = _KEY.fullmatch(_text_of(source, what).strip())
    data = base64.b64decode(found[3]) if found else b""
    if not (found and bool(found[1]) == private and data.startswith(_ED25519)):
        raise ConfigError(f"that is not {what}, from `llmevents audit keygen NAME`")
    return found[2], data[1:]


def write_key_pair(stem: Path) -> tuple[Path, Path]:
    """Write a new signing key and its public key. Neither file may exist."""
    name = stem.name
    if not re.fullmatch(r"[^\s+]+", name) or not name.isprintable():
        raise ConfigError(f"a key's name has no spaces and no plus sign, unlike {name!r}")
    paths = stem.with_name(f"{name}.key"), stem.with_name(f"{name}.pub")
    if taken := [path for path in paths if path.exists()]:
        raise ConfigError(f"{taken[0]} exists: give a new key a new name")
    key = _ed25519().Ed25519PrivateKey.generate()
    public = key.public_key().public_bytes_raw()
    label = f"{name}+{_key_id(name, public).hex()}+"
    contents = (_PRIVATE, key.private_bytes_raw(), 0o600), ("", public, 0o644)
    for path, (prefix, data, mode) in zip(paths, contents, strict=True):
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write((prefix + label).encode() + base64.b64encode(_ED25519 + data) + b"\n")
    return paths


class Signer:
    def __init__(self, signing_key: StrPath) -> None:
        self._name, seed = _read_key(signing_key, private=True)
        self._key = _ed25519().Ed25519PrivateKey.from_private_bytes(seed)
        self._id = _key_id(self._name, self._key.public_key().public_bytes_raw())

    def note(self, log_id: str, length: int, head: str) -> str:
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time()))
        text = f"llmevents audit log {log_id}\n{length}\n{head}\n{now}\n"
        signature = base64.b64encode(self._id + self._key.sign(text.encode())).decode()
        return f"{text}\n— {self._name} {signature}\n"


def read_checkpoints(checkpoints: Texts, public_keys: Texts) -> list[Checkpoint]:
    """Raises `AuditError` unless one of the keys has signed each note."""
    sources, keys = _each(checkpoints), [_read_key(k, private=False) for k in _each(public_keys)]
    if bool(sources) != bool(keys):
        raise ConfigError("a checkpoint is checked with a public key: give both")
    found = []
    for source in sources:
        text, position = _text_of(source, "checkpoints").rstrip() + "\n", 0
        while position < len(text):
            if not (note := _NOTE.match(text, position)):
                line = text.count("\n", 0, position) + 1
                raise AuditError(f"there is no whole checkpoint at line {line} of the checkpoints")
            if not (signer := _signer_of(note[1], note[6], keys)):
                raise AuditError(
                    f"the checkpoint of {note[5]} is not signed by a key that was given"
                )
            found.append(Checkpoint(note[2], int(note[3]), note[4], note[5], signer))
            position = note.end()
    return found


def _each(texts: Texts) -> list[StrPath]:
    return [texts] if isinstance(texts, str | os.PathLike) else list(texts)


def _signer_of(text: str, signatures: str, keys: list[tuple[str, bytes]]) -> str | None:
    """Signatures by other keys, such as a witness's, are passed over."""
    ed25519 = _ed25519()
    from cryptography.exceptions import InvalidSignature

    signer = None
    for _, name, encoded in map(str.split, signatures.splitlines()):
        try:
            data = base64.b64decode(encoded, validate=True)
            for known, public in keys:
                if (known, _key_id(known, public)) == (name, data[:4]):
                    ed25519.Ed25519PublicKey.from_public_bytes(public).verify(
                        data[4:], text.encode()
                    )
                    signer = name
        except (InvalidSignature, ValueError):
            return None
    return signer
