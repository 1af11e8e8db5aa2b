"""Undoes the compression of the tap's own copy of a body, a limited piece at a time.

A kilobyte can inflate to gigabytes, and the application may be a gateway that never inflates it.
"""

import importlib
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

Inflate = Callable[[bytes], Iterator[bytes]]

_PIECE = 1 << 20
# The `zstandard` package takes no limit. This many bytes of input give it at most about 2 MiB.
_ZSTD_INPUT = 64


def inflater(content_encoding: str, limit: int) -> Inflate | None:
    """Return a function that decompresses successive chunks, or `None` if they need none.

    The HTTP libraries ignore an encoding that they do not know, so this does too. The function
    raises `ValueError` once its output has come to more than `limit` bytes.
    """
    names = [name.strip() for name in content_encoding.lower().split(",")]
    layers = [layer for name in reversed(names) if name and (layer := _layer(name))]
    if not layers:
        return None
    sizes = [0] * len(layers)

    def inflate(data: bytes, number: int = 0) -> Iterator[bytes]:
        for piece in layers[number](data):
            sizes[number] += len(piece)
            if sizes[number] > limit:
                raise ValueError(f"it inflates to more than {limit:,} bytes")
            yield from inflate(piece, number + 1) if number + 1 < len(layers) else [piece]

    return inflate


def _layer(name: str) -> Inflate | None:
    from urllib3.response import HTTPResponse, MultiDecoder

    if name in HTTPResponse.CONTENT_DECODERS:
        return partial(_with_urllib3, MultiDecoder(name))
    # httpx asks for zstd if this package is installed, and urllib3 cannot use it.
    if name == "zstd" and importlib.util.find_spec("zstandard"):
        new = importlib.import_module("zstandard").ZstdDecompressor().decompressobj
        return partial(_with_zstandard, new(read_across_frames=True))
    return None


def _with_urllib3(decoder: Any, data: bytes) -> Iterator[bytes]:
    while piece := decoder.decompress(data, max_length=_PIECE):
        yield piece
        data = b""
        if len(piece) < _PIECE and not decoder.has_unconsumed_tail:
            return


def _with_zstandard(decoder: Any, data: bytes) -> Iterator[bytes]:
    for start in range(0, len(data), _ZSTD_INPUT):
        if piece := decoder.decompress(data[start : start + _ZSTD_INPUT]):
            yield piece
