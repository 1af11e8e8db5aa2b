"""The AWS event stream: length-prefixed binary frames, each with two checksums."""

import functools
import json
import struct
from zlib import crc32

from llmevents.formats.framing.frames import Frame, Notice

_PRELUDE = struct.Struct(">III")
_CHECKSUM = struct.Struct(">I")
_OVERHEAD = _PRELUDE.size + _CHECKSUM.size
_FIXED_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}
_BYTES, _STRING = 6, 7
_SHORT_HEADERS = 256


def _read_headers(block: bytes) -> dict[str, str]:
    """The string headers. Raises `ValueError` if the block is not a list of headers."""
    headers = {}
    position = 0
    try:
        while position < len(block):
            name_end = position + 1 + block[position]
            name, kind, position = block[position + 1 : name_end], block[name_end], name_end + 1
            if kind in (_BYTES, _STRING):
                start = position + 2
                position = start + int.from_bytes(block[position:start])
                headers[name.decode()] = block[start:position].decode("utf-8", "replace")
            else:
                position += _FIXED_SIZES[kind]
    except LookupError:
        raise ValueError from None
    if position != len(block):
        raise ValueError
    return headers


# A stream repeats the same few header blocks.
_read_short_headers = functools.lru_cache(maxsize=32)(_read_headers)


def _to_frame(block: bytes, payload: bytes) -> Frame:
    try:
        headers = (_read_short_headers if len(block) < _SHORT_HEADERS else _read_headers)(block)
    except ValueError:
        return Notice.CORRUPT, b"a frame's headers cannot be read"
    if headers.get(":message-type", "event") == "event":
        return headers.get(":event-type", "").strip(), payload
    code = headers.get(":exception-type") or headers.get(":error-code")
    message = headers.get(":error-message") or payload.decode("utf-8", "replace")
    return "error", json.dumps({"code": code, "message": message}).encode()


class EventStreamFramer:
    """Bytes wait in one buffer until their frame is whole, so each is copied a few times only."""

    def __init__(self, max_frame_bytes: int) -> None:
        self._limit = max_frame_bytes
        self._buffer = bytearray()
        self._needed = _PRELUDE.size

    def feed(self, data: bytes) -> list[Frame]:
        if self._buffer:
            self._buffer += data
            if len(self._buffer) < self._needed:
                return []
            data = bytes(self._buffer)
        frames: list[Frame] = []
        start, size, self._needed = 0, len(data), _PRELUDE.size
        while size - start >= 12:
            total, header_size, checksum = _PRELUDE.unpack_from(data, start)
            if crc32(data[start : start + 8]) != checksum or header_size > total - _OVERHEAD:
                return [*frames, (Notice.CORRUPT, b"a frame's length fails its checksum")]
            if total > self._limit:
                return [*frames, (Notice.OVERSIZE, b"")]
            if size - start < total:
                self._needed = total
                break
            payload_start, end = start + 12 + header_size, start + total - 4
            if crc32(data[start:end]) != _CHECKSUM.unpack_from(data, end)[0]:
                return [*frames, (Notice.CORRUPT, b"a frame's content fails its checksum")]
            frames.append(_to_frame(data[start + 12 : payload_start], data[payload_start:end]))
            start += total
        self._buffer = bytearray(data[start:])
        return frames

    def close(self) -> list[Frame]:
        return [(Notice.PARTIAL, b"")] if self._buffer else []
