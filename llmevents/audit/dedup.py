"""Takes out of an event what other events may repeat, so that a file holds it once.

Each message of a request, system prompt, tool list, output schema, picture and file is written as a
record of its own, called a piece. The event has `null` in its place, and names the piece by its
record's number. A digest would do as a name too, but would let short content be guessed.

A message's piece names the message before it. So a history is named by its last piece and its
length, which together are a stretch, however long it grows and whatever is dropped from its
beginning. A known message that comes after a new predecessor gets a piece that only names the two.
If known messages follow it too, as after a summary, a second stretch is begun instead.

Nothing is shared with another part of the log, so that each can be read alone, and so that an
erasure can remove a piece while others write.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from llmevents import Message, ToolCall
from llmevents.audit import records
from llmevents.audit.parts import last_part, mapped
from llmevents.audit.records import AuditError, Record, Shared, Stretch
from llmevents.helpers import encode, to_plain

# The function is given a piece, its blank and what it shares, and returns its record's number.
WritePiece = Callable[[dict[str, Any], dict[str, Any], Shared], int]

MESSAGES = "request/messages"
_BLANK = {"after": None, "value": None}
_MOST_STRETCHES = 8
_MOST_KNOWN = 250_000  # Beyond this many messages all are forgotten, which bounds the memory.
_LOOK_BACK = 64 * 2**20  # This many bytes at the end of a reopened file are searched for pieces.


class Sharer:
    """Writes new pieces, and reuses those in the part of `path` that begins with record `first`."""

    TYPES = frozenset({"message_start", "message_end", "tool_run_end"})

    def __init__(self, path: Path, first: int, write: WritePiece) -> None:
        self._write = write
        self._values: dict[bytes, int] = {}  # The piece that holds a value, by the value's digest.
        # The piece of a message, by the piece before it and the piece that holds its value.
        self._links: dict[tuple[int | None, int], int] = {}
        # The piece that a message was last used in, by the piece that holds its value.
        self._latest: dict[int, int] = {}
        self._digests: dict[bytes | None, bytes] = {}  # These are by `_key_of` a message.
        self._load_pieces(path, first)

    def share(self, event: dict[str, Any]) -> tuple[dict[str, Any], Shared]:
        """The event without what it shares, and the pieces that hold that. New ones are written.

        Its request's messages may still be `Message` objects.
        """
        if len(self._links) + len(self._values) > 2 * _MOST_KNOWN:
            self._values, self._links, self._latest, self._digests = {}, {}, {}, {}
        shared: Shared = {}
        if not isinstance(request := event.get("request"), dict):
            return self._without_data(event, "", shared), shared
        request = dict(request)
        for name in ("system", "tools", "output"):
            if request.get(name):
                shared[f"request/{name}"] = self._piece_for(name, request[name])
                request[name] = None
        if request.get("messages") and isinstance(request["messages"], list):
            shared[MESSAGES] = self._stretches_for(request["messages"])
            request["messages"] = None
        return event | {"request": request}, shared

    def _piece_for(self, kind: str, value: Any) -> int:
        digest = _digest(kind, value, {})
        if digest not in self._values:
            self._values[digest] = self._write({"kind": kind, "value": value}, _BLANK, {})
        return self._values[digest]

    def _without_data(self, value: Any, place: str, shared: Shared) -> Any:
        """A copy without the bytes of its pictures and files, whose pieces are put in `shared`."""
        if not isinstance(value, dict):
            return value
        data = value.get("data")
        if data and isinstance(data, str) and value.get("type") in ("image", "file"):
            shared[f"{place}data"] = self._piece_for("data", data)
            return value | {"data": None}
        for name in ("message", "result", "parts", "content"):
            if isinstance(inner := value.get(name), list):
                each = enumerate(inner)
                inner = [
                    self._without_data(part, f"{place}{name}/{i}/", shared) for i, part in each
                ]
                value = value | {name: inner}
            elif isinstance(inner, dict):
                value = value | {name: self._without_data(inner, f"{place}{name}/", shared)}
        return value

    def _stored_form(self, message: Any) -> tuple[bytes, Any, Shared]:
        """Return a message's digest. Only a new one needs its JSON form, which is slow to make."""
        key = _key_of(message)
        if (digest := self._digests.get(key, b"")) in self._values:
            return digest, None, {}
        shared: Shared = {}
        plain = to_plain(message) if isinstance(message, Message) else message
        value = self._without_data(plain, "value/", shared)
        digest = _digest("message", value, shared)
        if key:
            self._digests[key] = digest
        return digest, value, shared

    def _stretches_for(self, messages: list[Any]) -> list[Stretch]:
        stored = list(map(self._stored_form, messages))
        stretches: list[Stretch] = []
        last, count = None, 0
        for index, (digest, value, shared) in enumerate(stored):
            holder = self._values.get(digest)
            if holder is None:
                piece = self._write(
                    {"kind": "message", "after": last, "value": value}, _BLANK, shared
                )
                holder = self._values[digest] = self._links[last, piece] = piece
            elif (last, holder) in self._links:
                piece = self._links[last, holder]
            elif last is None:
                piece = self._latest[holder]
            elif len(stretches) + 1 < _MOST_STRETCHES and self._is_followed_as_before(
                holder, stored, index
            ):
                stretches.append((last, count))
                piece, count = self._latest[holder], 0
            else:
                link = {"kind": "message", "after": last, "value": None}
                piece = self._links[last, holder] = self._write(link, _BLANK, {"value": holder})
            self._latest[holder] = last = piece
            count += 1
        assert last is not None
        return [*stretches, (last, count)]

    def _is_followed_as_before(
        self, holder: int, stored: list[tuple[bytes, Any, Shared]], index: int
    ) -> bool:
        """Whether the message after the one at `index` is known to follow it where it was last."""
        piece, following = self._latest[holder], stored[index + 1 : index + 2]
        return any((piece, self._values.get(digest)) in self._links for digest, _, _ in following)

    def _load_pieces(self, path: Path, first: int) -> None:
        """Index the file's pieces, so that reopening a log does not store each history again."""
        with path.open("rb") as file, mapped(file) as data:
            part = last_part(data)
            end = max(part.start, len(data) - _LOOK_BACK) if part.first == first else len(data)
            while (found := data.find(b',"piece":{"kind":', end)) >= 0:
                end = data.find(b"\n", found)
                if end < 0:
                    return
                try:
                    record = records.parse(data[data.rfind(b"\n", 0, found) + 1 : end])
                except AuditError:
                    continue
                if record and record.salt and record.n >= first:
                    self._index_piece(record)

    def _index_piece(self, record: Record) -> None:
        if not (piece := record.piece):
            return
        holder = record.shared.get("value")
        if not isinstance(holder, int):
            digest = _digest(piece["kind"], piece.get("value"), record.shared)
            holder = self._values[digest] = record.n
        if piece["kind"] == "message":
            self._latest[holder] = self._links[piece.get("after"), holder] = record.n


def _key_of(message: object) -> bytes | None:
    """A digest of all that a message holds now, so it cannot go stale."""
    parts = message.parts if isinstance(message, Message) else ()
    if any(isinstance(part, ToolCall) and not part.raw_arguments for part in parts):
        return None  # An application made it, perhaps with objects that msgspec would leave out.
    try:
        return hashlib.sha256(msgspec.json.encode(message)).digest()
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError):
        return None


def _digest(kind: str, value: Any, shared: Shared) -> bytes:
    """Return a key for a value. It is never written, since it would let content be guessed."""
    return hashlib.sha256(encode([kind, value, shared])).digest()
