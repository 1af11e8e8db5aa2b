"""Writes an event in the smallest form that the current part of the log allows."""

from typing import Any

import attrs

from llmevents.audit import records
from llmevents.audit.chain_end import ChainEnd
from llmevents.audit.dedup import Sharer
from llmevents.audit.open_calls import OpenCalls
from llmevents.audit.parts import DAY, erasures_after
from llmevents.audit.records import ANCHOR_REACH, END_TYPES, START_TYPES, TICKS

_OWN = dict.fromkeys(("seq", "time", "delta"))  # A short line has these, and its anchor the rest.


@attrs.define
class Entry:
    """An event to append. It is written once, however often it is given to `append`.

    Attributes:
        blank: What erasure is to leave of the members that hold content.
        sync: Wait until it is on the disk.
        level: It is `"metadata"` if the event was logged without its content.
        tags: The event's tags, if they were redacted. They are never written.
        number: The number of its record, from just before that is written.
    """

    event: dict[str, Any]
    blank: dict[str, Any]
    sync: bool = False
    level: str | None = None
    tags: dict[str, Any] | None = None
    is_erased: bool = False
    is_done: bool = False
    was_interrupted: bool = False
    number: int | None = None


@attrs.define
class _Anchor:
    number: int
    salt: bytes
    time: float
    rest: dict[str, Any]


class EventLines:
    """One writer's memory of what its later records can refer to. The caller holds the lock."""

    def __init__(self, end: ChainEnd) -> None:
        self.open_calls = OpenCalls()
        self._end = end
        self._part = -1  # This is the number of the first record of the part that it knows.
        self._sharer: Sharer | None = None  # The sharer is made when the part first needs it.
        self._anchors: dict[str, dict[object, _Anchor]] = {}  # These are by stream and block.

    def forget(self) -> None:
        """Refer to nothing that has been written so far."""
        self._sharer, self._anchors = None, {}

    def follow_part(self) -> None:
        """Obey any erasure since the last write. The chain's end must have caught up."""
        if self._end.part[0] != self._part:
            for erasure in erasures_after(self._end.path, self._part) if self.open_calls else ():
                self.open_calls.erase(erasure)
            self._enter_part()

    def write(self, entry: Entry) -> None:
        event, end = entry.event, self._end
        call = self.open_calls.call_of(event, entry.tags)
        entry.is_erased = entry.is_erased or call.erasure is not None
        is_delta = "delta" in event and not entry.is_erased
        if is_delta and (sealed := self._short_line(event)):
            entry.number = end.length
            end.write(sealed)
            return
        end.note_day(call.day, is_start=event["type"] in START_TYPES)
        if end.part[0] != self._part:
            self._enter_part()
        salt = end.sealer.new_salt()
        sealed = self._full_line(entry, salt)
        entry.number = end.length
        end.write(sealed)
        if is_delta and isinstance(event.get("time"), float):
            anchor = _Anchor(entry.number, salt, event["time"], event | _OWN)
            self._anchors.setdefault(event["stream_id"], {})[_block_of(event)] = anchor
        elif event["type"] in START_TYPES or event["type"] in END_TYPES:
            self._anchors.pop(event["stream_id"], None)

    def _enter_part(self) -> None:
        self.forget()
        self._part = self._end.part[0]

    def _short_line(self, event: dict[str, Any]) -> tuple[bytes, str] | None:
        end, blocks = self._end, self._anchors.get(event["stream_id"])
        anchor = blocks and blocks.get(_block_of(event))
        if not anchor or end.length - anchor.number > ANCHOR_REACH or event | _OWN != anchor.rest:
            return None
        seq, time, text = event.get("seq"), event.get("time"), event["delta"]
        if not (type(seq) is int and isinstance(time, float) and isinstance(text, str)):
            return None
        # A short line is erased with its anchor, and a prune's limit is usually a midnight.
        is_same_day = time >= anchor.time and time // DAY == anchor.time // DAY
        ticks = round((time - anchor.time) * TICKS) if is_same_day else 0
        if anchor.time + ticks / TICKS != time:
            return None
        assert end.head
        front = b"%s%d,%d,%d," % (records.SHORT, anchor.number, seq, ticks)
        return end.sealer.seal_short(end.head, anchor.salt, front, text)

    def _full_line(self, entry: Entry, salt: bytes) -> tuple[bytes, str]:
        """Write the pieces that the event needs and the part lacks, and return its sealed line."""
        event, end = entry.event, self._end
        if entry.is_erased:
            members = {"event": event | entry.blank, "erased": True}
            return end.sealer.seal(end.start(entry.level), members)
        shared: records.Shared = {}
        if event["type"] in Sharer.TYPES:
            self._sharer = self._sharer or Sharer(end.path, self._part, self._write_piece)
            event, shared = self._sharer.share(event)
        start = end.start(entry.level)
        return end.sealer.seal_erasable(start, salt, b"event", event, entry.blank, shared)

    def _write_piece(
        self, piece: dict[str, Any], blank: dict[str, Any], shared: records.Shared
    ) -> int:
        end, sealer = self._end, self._end.sealer
        end.write(
            sealer.seal_erasable(end.start(), sealer.new_salt(), b"piece", piece, blank, shared)
        )
        return end.length - 1


def _block_of(event: dict[str, Any]) -> object:
    return event.get("block", event.get("index"))
