"""What every framer gives and promises."""

from typing import Protocol

# A name ("" for none) and a payload. A plain tuple, because there is one for every token.
Frame = tuple[str, bytes]

# Notices travel among the frames, to keep their place. No wire name can hold a newline.
COMMENT = "\ncomment"
OVERSIZE = "\noversize"
CORRUPT = "\ncorrupt"  # The payload says what is wrong.
PARTIAL = "\npartial"  # From `close`: the body ended inside a frame.
UNTERMINATED = "\nunterminated"  # From `close`: the next frame lacks its blank line.

DONE = b"[DONE]"


class Framer(Protocol):
    """Gives the same frames however the bytes are split, in time linear in their number."""

    def feed(self, data: bytes) -> list[Frame]: ...

    def close(self) -> list[Frame]: ...
