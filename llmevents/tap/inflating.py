"""Undoes the compression of the tap's own copy of a body."""

import importlib
import importlib.util
from collections.abc import Callable

from urllib3.response import HTTPResponse, MultiDecoder


def inflater(content_encoding: str) -> Callable[[bytes], bytes] | None:
    """Return a function that decompresses successive chunks, or `None` if they need none.

    The HTTP libraries ignore an encoding that they do not know, so this does too.
    """
    names = [name.strip() for name in content_encoding.lower().split(",")]
    if known := [name for name in names if name in HTTPResponse.CONTENT_DECODERS]:
        return MultiDecoder(",".join(known)).decompress
    # httpx asks for zstd if this package is installed, and urllib3 cannot use it.
    if "zstd" in names and importlib.util.find_spec("zstandard"):
        decoder = importlib.import_module("zstandard").ZstdDecompressor().decompressobj
        return decoder(read_across_frames=True).decompress  # type: ignore[no-any-return]
    return None
