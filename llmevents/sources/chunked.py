"""HTTP's chunked encoding, undone a whole socket read at a time.

urllib3 does this one chunk at a time, which for one token a chunk costs more than all else.
"""

import re

_SIZE_LINE = re.compile(rb"(?:\r?\n)?([0-9a-fA-F]{1,16})[ \t]*(?:;[^\n]*)?\r?\n")
_TRAILER_END = re.compile(rb"(?:^|\n)\r?\n")
_MAX_LINE = 8192


class Dechunker:
    """Holds at most one size line, or the trailers. Chunk data is passed on as it arrives."""

    def __init__(self) -> None:
        self.done = False
        self.broken = False
        self._held = b""
        self._owed = 0
        self._in_trailers = False

    def feed(self, data: bytes) -> bytes:
        if self._held:
            data, self._held = self._held + data, b""
        size, position = len(data), self._owed
        pieces = [data[:position]] if position else []
        match_size = _SIZE_LINE.match
        while position < size and not self._in_trailers:
            line = match_size(data, position)
            if not line:
                self.broken = data.find(b"\n", position + 2) >= 0
                break
            start = line.end()
            position = start + int(line[1], 16)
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
