"""Puts back into an event what `dedup.py` took out.

An event may name any earlier piece of its file, and the file may be a pipe, which cannot be read
again. So the pieces are kept in a temporary SQLite database. That has a small cache in memory, and
puts the rest in a private file that has no name. The messages that were used last are also kept as
objects, since a conversation's next request needs the same ones.
"""

import weakref
from collections import OrderedDict
from typing import Any

import attrs

from llmevents import Event, Message, MessageStart, event_from_dict
from llmevents.audit import records
from llmevents.audit.dedup import MESSAGES
from llmevents.audit.records import AuditError, Record, Stretch

_CACHE_BYTES = 8 * 2**20  # The cached messages are measured by the size of their JSON.


class Pieces:
    """The pieces of one file."""

    def __init__(self) -> None:
        self._database: Any = None
        # Each entry is a message, the number of the piece before it, and its size.
        self._messages: OrderedDict[int, tuple[Message, Any, int]] = OrderedDict()
        self._cached_bytes = self._loaded_bytes = 0

    def add(self, n: int, line: bytes) -> None:
        import sqlite3  # Most programs that import this module only write.

        try:
            if self._database is None:
                self._database = sqlite3.connect("", check_same_thread=False)
                weakref.finalize(self, self._database.close)
                self._database.execute("CREATE TABLE pieces (n INTEGER PRIMARY KEY, line BLOB)")
            self._database.execute("INSERT OR IGNORE INTO pieces VALUES (?, ?)", (n, line))
        except OverflowError:
            pass  # No real record has such a number, and whatever names it is reported.
        except sqlite3.Error as error:
            raise AuditError(f"cannot use the temporary directory: {error}") from error

    def whole_event(self, record: Record) -> Event:
        """Return the record's event with its pieces put back.

        Raises `ValueError` if the record, or a piece that it names, is damaged.
        """
        try:
            stretches = record.shared.get(MESSAGES)
            event = event_from_dict(self._filled(record, record.event))
            if isinstance(stretches, list) and isinstance(event, MessageStart) and event.request:
                messages = [each for part in stretches for each in self._stretch(part, record.n)]
                request = attrs.evolve(event.request, messages=tuple(messages))
                return attrs.evolve(event, request=request)
        except (LookupError, TypeError, OverflowError, RecursionError):
            raise ValueError("what it shares with earlier records does not fit it") from None
        return event

    def _filled(self, record: Record, body: Any) -> Any:
        for place, n in record.shared.items():
            value = self._piece(n, record.n)["value"] if isinstance(n, int) else []
            body = _with(body, place.split("/"), value)
        return body

    def _piece(self, n: int, referrer: int) -> Any:
        """Load piece `n` for the record numbered `referrer`, which must be a later one."""
        query = "SELECT line FROM pieces WHERE n = ?"
        row = self._database and n < referrer and self._database.execute(query, (n,)).fetchone()
        if not (row and (record := records.parse(row[0]))):
            raise ValueError(f"it shares content with record {n}, which is missing")
        self._loaded_bytes += len(row[0])
        return self._filled(record, record.piece)

    def _stretch(self, stretch: Stretch, referrer: int) -> list[Message]:
        (n, count), messages, cache = stretch, [], self._messages
        for _ in range(count):
            if n < referrer and n in cache:
                cache.move_to_end(n)
                message, before, _ = cache[n]
            else:
                message, before = self._load_message(n, referrer)
            messages.append(message)
            n, referrer = before, n
        return messages[::-1]

    def _load_message(self, n: int, referrer: int) -> tuple[Message, Any]:
        loaded_before = self._loaded_bytes
        piece = self._piece(n, referrer)
        size = self._loaded_bytes - loaded_before
        message = _requested_message(piece["value"])
        self._messages[n] = message, piece.get("after"), size
        self._cached_bytes += size
        while self._cached_bytes > _CACHE_BYTES:
            self._cached_bytes -= self._messages.popitem(last=False)[1][2]
        return message, piece.get("after")


def _with(container: Any, place: list[str], value: Any) -> Any:
    """A copy that has `value` at a place inside it."""
    if not place:
        return value
    copy: Any = list(container) if isinstance(container, list) else dict(container)
    key = int(place[0]) if isinstance(copy, list) else place[0]
    copy[key] = _with(copy[key], place[1:], value)
    return copy


def _requested_message(data: Any) -> Message:
    """Load a message as part of a request, since requests are validated less strictly."""
    start = {"type": "message_start", "stream_id": "", "seq": 0, "time": 0}
    event = event_from_dict(start | {"request": {"model": "", "messages": [data]}})
    assert isinstance(event, MessageStart) and event.request
    return event.request.messages[0]
