"""Server-sent events, with the departures from the standard that model servers make.

A record is a few lines such as `event: name` and `data: payload`, and a blank line ends it. Nearly
every record is a single `data:` line, perhaps under an `event:` line that has been seen before.
`feed` makes a frame of such a record directly. All others, and records that are split between
reads, go line by line through `_read_text`.

That path also accepts what real servers send: no blank lines between records, JSON with no `data:`
in front, an `error:` field, and a last record that lacks its blank line.
"""

import re

from llmevents.formats.framing.frames import DONE, Frame, Notice
from llmevents.values.jsonvalue import is_whole

_FIELDS = (b"data", b"event", b"error", b"id", b"retry")
_CR, _LF = b"\r\n"  # These are integers, which `in` finds several times faster than bytes.
_HEAD = re.compile(rb"(?:event: ([\w.]{1,100})\n)?")
_MAX_HEADS = 100


def _stands_alone(data: bytes | bytearray) -> bool:
    """Whether a payload is plainly complete, so that no blank line is needed to end it."""
    text = data.strip()
    return text in (DONE, b"null") or (text[:1] == b"{" and is_whole(text))


class SseFramer:
    """Each byte is scanned a fixed number of times: an unfinished line is never searched again."""

    def __init__(self, max_frame_bytes: int) -> None:
        self._limit = max_frame_bytes
        self._line = bytearray()  # This is the unfinished line at the end of the last read.
        self._in_record = False  # The last read ended inside a record.
        self._names: dict[bytes, str] = {}  # The frame's name, by the bytes before `data: `.
        self._after_cr = False
        self._name = ""
        self._next_name = ""  # An `event:` line after the data may be for the next record.
        self._data: bytes | bytearray | None = None  # It is a bytearray from its second line on.
        self._bare = False  # The data is JSON that came without `data:`.
        self._saw_field = False
        self._stray = b""  # This is the first line that was no SSE at all, for the error message.

    def feed(self, data: bytes) -> list[Frame]:
        if self._after_cr or _CR in data:
            data = self._normalise_line_ends(data)
        frames: list[Frame] = []
        records = data.split(b"\n\n")
        rest = records.pop()
        for record in records:
            head, _, payload = record.partition(b"data: ")
            name = None if self._in_record else self._names.get(head)
            if name is not None and payload and _LF not in payload and len(record) <= self._limit:
                frames.append((name, payload))
            else:
                self._read_text(record + b"\n\n", frames)
                self._in_record = False
                self._learn(head)
        if rest:
            self._read_text(rest, frames)
            self._in_record = True
        return frames

    def close(self) -> list[Frame]:
        frames: list[Frame] = []
        line = bytes(self._line)
        cut_in_name = bool(line) and any(field.startswith(line) for field in _FIELDS)
        if line and not cut_in_name:
            self._read_line(line, frames)
        if self._data is not None:
            if _stands_alone(self._data) or (self._name == "error" and not line):
                cut_in_name = cut_in_name or bool(self._next_name)
                frames += [(Notice.UNTERMINATED, b""), (self._name, bytes(self._data))]
            else:
                cut_in_name = True
        elif self._name:
            cut_in_name = True
        if cut_in_name:
            frames.append((Notice.PARTIAL, b""))
        elif self._stray and not self._saw_field:
            frames.append((Notice.CORRUPT, b"the body is not a stream of events: " + self._stray))
        return frames

    def _normalise_line_ends(self, data: bytes) -> bytes:
        if not data:
            return data
        if self._after_cr:
            data = data.removeprefix(b"\n")
        self._after_cr = data.endswith(b"\r")
        return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

    def _learn(self, head: bytes) -> None:
        """Remember the bytes before a record's `data: `, so that `feed` can take its fast path."""
        if self._saw_field and len(self._names) < _MAX_HEADS and (plain := _HEAD.fullmatch(head)):
            self._names[head] = (plain[1] or b"").decode()

    def _read_text(self, text: bytes, frames: list[Frame]) -> None:
        lines = text.split(b"\n")
        rest = lines.pop()
        if lines and self._line:
            self._line += lines[0]
            lines[0] = bytes(self._line)
            self._line.clear()
        for line in lines:
            if line:
                self._read_line(line, frames)
                continue
            if self._data is not None:
                frames.append((self._next_name or self._name, bytes(self._data)))
                self._data = None
                self._bare = False
            self._name = self._next_name = ""
        if rest:
            self._hold(rest, frames)

    def _hold(self, rest: bytes, frames: list[Frame]) -> None:
        known = len(self._line)
        self._line += rest
        if known < 5 and self._line.startswith(b"data:"):
            self._end_unseparated_frame(frames)
        if self._overflows(self._line):
            frames.append((Notice.OVERSIZE, b""))

    def _overflows(self, line: bytes | bytearray) -> bool:
        return len(line) + len(self._data or b"") > self._limit

    def _read_line(self, line: bytes, frames: list[Frame]) -> None:
        if line.startswith(b"data:"):
            self._end_unseparated_frame(frames)
        if self._overflows(line):
            frames.append((Notice.OVERSIZE, b""))
            return
        if self._bare or (line[:1] == b"{" and self._data is None):
            self._read_bare_json(line, frames)
            return
        field, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if not field:
            frames.append((Notice.COMMENT, b""))
        elif field == b"data":
            self._add_data(value)
        elif field == b"event" and self._data is None:
            self._name = value.decode("utf-8", "replace")
        elif field == b"event":
            self._next_name = value.decode("utf-8", "replace")
        elif field == b"error":  # Older llama.cpp reports a failure in a field of its own.
            self._end_unseparated_frame(frames)
            self._name = "error"
            self._add_data(value)
        elif field not in _FIELDS:
            self._stray = self._stray or line[:200]
            return
        self._saw_field = True

    def _add_data(self, value: bytes) -> None:
        if self._data is None:
            self._data = value
        else:
            if isinstance(self._data, bytes):
                self._data = bytearray(self._data)
            self._data += b"\n" + value

    def _end_unseparated_frame(self, frames: list[Frame]) -> None:
        """A new field begins. Some servers send no blank lines, so that may end the last frame."""
        if isinstance(self._data, bytes) and _stands_alone(self._data):
            self._dispatch(frames)

    def _read_bare_json(self, line: bytes, frames: list[Frame]) -> None:
        """Gemini reports a failure as JSON with no `data:`, which the standard would drop."""
        first = not self._bare
        self._bare = self._saw_field = True
        self._add_data(line)
        if line == b"}" or (first and is_whole(line)):
            self._dispatch(frames)

    def _dispatch(self, frames: list[Frame]) -> None:
        frames.append((self._name, bytes(self._data or b"")))
        self._name, self._next_name = self._next_name, ""
        self._data = None
        self._bare = False
