"""The interface of a framer, which cuts a body into frames and knows nothing of their meaning."""

import enum
from typing import Protocol

DONE = b"[DONE]"


class Notice(enum.Enum):
    """A fact about the body other than a frame. It is listed among the frames, to keep order."""

    COMMENT = enum.auto()
    OVERSIZE = enum.auto()  # A frame is over `Policy.max_frame_bytes`.
    CORRUPT = enum.auto()  # The payload says what is wrong.
    PARTIAL = enum.auto()  # The body ended inside a frame.
    UNTERMINATED = enum.auto()  # The last frame, which follows, is whole but lacks its blank line.


# A frame's name, which may be empty, and its payload. There is one for every token, and a plain
# tuple is the cheapest thing to make.
Frame = tuple[str | Notice, bytes]


class Framer(Protocol):
    """Gives the same frames however the bytes are split, in time linear in their number."""

    def feed(self, data: bytes) -> list[Frame]:
        """The frames that these bytes complete."""

    def close(self) -> list[Frame]:
        """Return the frames and notices for the bytes that are left when the body ends."""
