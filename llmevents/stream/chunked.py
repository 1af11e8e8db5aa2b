"""HTTP's chunked encoding, undone a whole socket read at a time.

urllib3 does this one chunk at a time, which for one token a chunk costs more than all else.
"""

import re

_SIZE_LINE = re.compile(rb"\r?\n([0-9a-fA-F]{1,16})[ \t]*(?:;[^\n]*)?\r?\n")
_TRAILER_END = re.compile(rb"(?:^|\n)\r?\n")
_MAX_LINE = 8192
_MAX_SIZES = 256
_LF = ord("\n")


class Dechunker:
    """Holds at most one size line, or the trailers. Chunk data is passed on as it arrives."""

    def __init__(self) -> None:
        self.done = False
        self.broken = False
        self._held = b"\r\n"  # A size line includes the line end of the chunk before.
        self._owed = 0
        self._sizes: dict[bytes, int] = {}  # A reply's chunks come in few sizes.
        self._in_trailers = False

    def feed(self, data: bytes) -> bytes:
        if self._held:
            data, self._held = self._held + data, b""
        size, position = len(data), self._owed
        pieces = [data[:position]] if position else []
        sizes = self._sizes
        while position + 2 < size and not self._in_trailers:
            start = data.find(_LF, position + 2) + 1
            if not start:
                break
            line = data[position:start]
            length = sizes.get(line) or self._read_size(line)
            if length is None:
                self.broken = True
                break
            position = start + length
            if position == start:
                self._in_trailers = True
            else:
                pieces.append(data[start:position])
        if position >= size:
            self._owed = position - size
        else:
            self._owed, self._held = 0, data[position:]
            self.done = self._in_trailers and bool(_TRAILER_END.search(self._held))
            self.broken = self.broken or len(self._held) > _MAX_LINE
        return b"".join(pieces)

    @property
    def has_extra_bytes(self) -> bool:
        """Whether more followed the body's end. The next response would begin with its rest."""
        end = _TRAILER_END.search(self._held)
        return end is not None and end.end() < len(self._held)

    def _read_size(self, line: bytes) -> int | None:
        match = _SIZE_LINE.fullmatch(line)
        if not match:
            return None
        length = int(match[1], 16)
        if len(self._sizes) < _MAX_SIZES and len(line) < 16:
            self._sizes[line] = length
        return length
