"""Puts back into an event what `dedup.py` took out.

An event may name any earlier piece of its file, and the file may be a pipe, which cannot be read
again. So the pieces are kept in a temporary SQLite database. That has a small cache in memory, and
puts the rest in a private file that has no name. The messages that were used last are also kept as
objects, since a conversation's next request needs the same ones. So is any that the caller still
holds, or else a run with many screenshots would have a copy of each for each of its calls.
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
_MAX_NESTING = 3  # A repeated message names the message, which names its images.
_MAX_STRETCHES = 64
_MAX_EVENT = 2**29  # One event's pieces may add up to this many bytes.
_LOOKUP_BYTES = 1000  # Each piece counts as this much larger, since looking it up takes time.


class Pieces:
    """The pieces of one file."""

    def __init__(self) -> None:
        self._database: Any = None
        self._messages: weakref.WeakValueDictionary[int, Message] = weakref.WeakValueDictionary()
        # For each of the messages, this has the number of the piece before it, and its size.
        self._facts: dict[int, tuple[Any, int]] = {}
        self._recent: OrderedDict[int, Message] = OrderedDict()
        # Nothing reads this. It keeps the weakly held messages alive for the next request.
        self._last_request: list[Message] = []
        self._recent_bytes = self._loaded_bytes = 0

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
        self._loaded_bytes = 0
        try:
            stretches = record.shared.get(MESSAGES)
            event = event_from_dict(self._filled(record, record.event, 0))
            if isinstance(stretches, list) and isinstance(event, MessageStart) and event.request:
                if len(stretches) > _MAX_STRETCHES:
                    raise ValueError(f"its history is in more than {_MAX_STRETCHES} stretches")
                messages = [each for part in stretches for each in self._stretch(part, record.n)]
                self._last_request = messages
                request = attrs.evolve(event.request, messages=tuple(messages))
                return attrs.evolve(event, request=request)
        except (LookupError, TypeError, OverflowError, RecursionError):
            raise ValueError("what it shares with earlier records does not fit it") from None
        return event

    def _filled(self, record: Record, body: Any, depth: int) -> Any:
        for place, n in record.shared.items():
            *path, last = place.split("/")
            holder = body
            for name in path:
                holder = holder[_key(holder, name)]
            value = self._piece(n, record.n, depth + 1)["value"] if isinstance(n, int) else []
            holder[_key(holder, last)] = value
        return body

    def _piece(self, n: int, referrer: int, depth: int) -> Any:
        """Load piece `n` for the record numbered `referrer`, which must be a later one."""
        if depth > _MAX_NESTING:
            raise ValueError(f"its pieces are nested more than {_MAX_NESTING} deep")
        query = "SELECT line FROM pieces WHERE n = ?"
        row = self._database and n < referrer and self._database.execute(query, (n,)).fetchone()
        if not (row and (record := records.parse(row[0]))):
            raise ValueError(f"it shares content with record {n}, which is missing")
        self._loaded_bytes += len(row[0]) + _LOOKUP_BYTES
        if self._loaded_bytes > _MAX_EVENT:
            raise ValueError(f"its pieces add up to more than {_MAX_EVENT >> 20} MiB")
        return self._filled(record, record.piece, depth)

    def _stretch(self, stretch: Stretch, referrer: int) -> list[Message]:
        (n, count), messages = stretch, []
        for _ in range(count):
            message = self._messages.get(n) if n < referrer else None
            messages.append(message or self._load_message(n, referrer))
            if n in self._recent:
                self._recent.move_to_end(n)
            n, referrer = self._facts[n][0], n
        return messages[::-1]

    def _load_message(self, n: int, referrer: int) -> Message:
        loaded_before = self._loaded_bytes
        piece = self._piece(n, referrer, 1)
        if len(self._facts) > 2 * len(self._messages) + 1000:
            self._facts = {each: self._facts[each] for each in list(self._messages)}
        message = self._messages[n] = self._recent[n] = _requested_message(piece["value"])
        self._facts[n] = piece.get("after"), self._loaded_bytes - loaded_before
        self._recent_bytes += self._facts[n][1]
        while self._recent_bytes > _CACHE_BYTES:
            self._recent_bytes -= self._facts[self._recent.popitem(last=False)[0]][1]
        return message


def _key(container: Any, name: str) -> Any:
    return int(name) if isinstance(container, list) else name


def _requested_message(data: Any) -> Message:
    """Load a message as part of a request, since requests are validated less strictly."""
    start = {"type": "message_start", "stream_id": "", "seq": 0, "time": 0}
    event = event_from_dict(start | {"request": {"model": "", "messages": [data]}})
    assert isinstance(event, MessageStart) and event.request
    return event.request.messages[0]
