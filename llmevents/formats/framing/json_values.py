"""Bodies made of bare JSON objects: one a line (NDJSON), an array of them, or just one."""

import re

from llmevents.formats.framing.frames import DONE, Frame, Notice
from llmevents.values.jsonvalue import is_whole

_OUTSIDE_STRING = re.compile(rb'[{}"\n]')
_INSIDE_STRING = re.compile(rb'["\\\n]')
_VALUE_START = re.compile(rb"\S")
_ELEMENT_START = re.compile(rb"[^\s,]")


class JsonFramer:
    """Ends a frame at its closing brace. The scan resumes where it stopped, so it is linear."""

    def __init__(self, max_frame_bytes: int, *, in_array: bool) -> None:
        self._limit = max_frame_bytes
        self._in_array = in_array
        self._value = bytearray()
        # While `_value` holds text that is no object, the depth is 0, and its line end ends it.
        self._depth = 0
        self._in_string = False
        self._escaped = False
        self._one_a_line = False  # The last value was on one line, so the next is likely to be.

    def feed(self, data: bytes) -> list[Frame]:
        frames: list[Frame] = []
        position = 0
        while position < len(data):
            if not self._value:
                position = self._begin(data, position, frames)
                continue
            end = self._scan(data, position) if self._depth else data.find(b"\n", position)
            self._value += data[position:] if end < 0 else data[position:end]
            if len(self._value) > self._limit:
                return [*frames, (Notice.OVERSIZE, b"")]
            if end < 0:
                break
            frames.append(("", bytes(self._value)))
            self._one_a_line = not self._in_array and b"\n" not in self._value
            self._value.clear()
            self._depth, self._in_string, position = 0, False, end
        return frames

    def close(self) -> list[Frame]:
        if self._value.strip() in (DONE, b"null"):
            return [("", bytes(self._value))]
        return [(Notice.PARTIAL, b"")] if self._value or self._in_array else []

    def _begin(self, data: bytes, position: int, frames: list[Frame]) -> int:
        """Take whole lines at once where possible, else the first byte of the next value."""
        while self._one_a_line and (end := data.find(b"\n", position)) >= 0:
            line = data[position:end].strip()
            if line:
                if line[:1] != b"{" or len(line) > self._limit or not is_whole(line):
                    break
                frames.append(("", line))
            position = end + 1
        found = (_ELEMENT_START if self._in_array else _VALUE_START).search(data, position)
        if not found:
            return len(data)
        if self._in_array and found[0] == b"]":
            self._in_array = False
        else:
            self._value += found[0]
            self._depth = int(found[0] == b"{")
        return found.end()

    def _scan(self, data: bytes, position: int) -> int:
        """Where the value ends, or -1. A line that is broken ends at its newline."""
        start = position
        while position < len(data):
            if self._escaped:
                self._escaped = False
                position += 1
                continue
            found = (_INSIDE_STRING if self._in_string else _OUTSIDE_STRING).search(data, position)
            if not found:
                break
            mark, position = found[0], found.end()
            if mark == b"\\":
                self._escaped = True
            elif mark == b'"':
                self._in_string = not self._in_string
            elif mark != b"\n":
                self._depth += 1 if mark == b"{" else -1
                if not self._depth:
                    return position
            elif self._in_string:
                return position - 1
            elif self._one_a_line:
                if (self._value + data[start:position]).strip() != b"{":
                    return position - 1
                self._one_a_line = False  # An indented value, such as an error, follows.
        return -1
