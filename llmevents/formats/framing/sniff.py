"""Chooses the framer from a body's first bytes, because `Content-Type` is often wrong."""

from codecs import BOM_UTF8
from collections.abc import Callable

from llmevents.formats.framing.eventstream import EventStreamFramer
from llmevents.formats.framing.frames import Frame, Framer, Notice
from llmevents.formats.framing.json_values import JsonFramer
from llmevents.formats.framing.sse import SseFramer

_WEB_PAGE = b"the server sent a web page, not a model's reply. Check the URL and any proxy"


class SniffingFramer:
    """Passes a body to the framer that its first bytes call for.

    Until it has chosen, it holds back at most a byte-order mark or a `[`. After that, `feed` is the
    chosen framer's own method, so this class adds no cost.
    """

    def __init__(self, max_frame_bytes: int) -> None:
        self._limit = max_frame_bytes
        self._head = b""
        self._at_start = True
        self._framer: Framer | None = None
        self.feed: Callable[[bytes], list[Frame]] = self._sniff

    @property
    def is_json(self) -> bool:
        return isinstance(self._framer, JsonFramer)

    def _sniff(self, data: bytes) -> list[Frame]:
        head = self._head + data
        if self._at_start:
            if len(head) < len(BOM_UTF8) and BOM_UTF8.startswith(head):
                self._head = head
                return []
            head, self._at_start = head.removeprefix(BOM_UTF8), False
        head = head.lstrip()
        if head.rstrip() in (b"", b"["):
            self._head = head[:1]
            return []
        if head[:1] == b"<":
            return [(Notice.CORRUPT, _WEB_PAGE)]
        if head[0] < 8:  # This is not text, but the high byte of an AWS frame's length.
            self._framer = EventStreamFramer(self._limit)
        elif head[:1] == b"[" and head[1:].lstrip()[:1] in (b"{", b"]"):
            self._framer, head = JsonFramer(self._limit, in_array=True), head[1:]
        elif head[:1] == b"{":
            self._framer = JsonFramer(self._limit, in_array=False)
        else:
            self._framer = SseFramer(self._limit)
            if head[:1] == b"[":
                head = b"[" + head[1:].lstrip()
        self.feed = self._framer.feed
        return self.feed(head)

    def close(self) -> list[Frame]:
        if self._framer is not None:
            return self._framer.close()
        return [(Notice.PARTIAL, b"")] if self._head else []
