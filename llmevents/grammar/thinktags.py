"""Finds the reasoning that some local models put at the start of their text, between tags."""

from llmevents.grammar.blocks import ProseKind

_MAX_LEADING_SPACE = 1024


class ThinkTagSplitter:
    """Holds back only what may yet turn out to be a tag."""

    def __init__(self, tags: bool | tuple[str, str]) -> None:
        self._open, self._close = tags if isinstance(tags, tuple) else ("<think>", "</think>")
        self._held = ""
        self._inside = False
        self.done = False

    def feed(self, delta: str) -> list[tuple[ProseKind, str]]:
        text, self._held = self._held + delta, ""
        if not self._inside:
            start = text.lstrip()
            if not start.startswith(self._open):
                if self._open.startswith(start) and len(text) < _MAX_LEADING_SPACE:
                    self._held = text
                    return []
                self.done = True
                return [("text", text)]
            self._inside, text = True, start.removeprefix(self._open)
        thinking, closed, answer = text.partition(self._close)
        if closed:
            self.done = True
            return [("thinking", thinking), ("text", answer)]
        sizes = range(len(self._close) - 1, 0, -1)
        keep = len(text) - next((n for n in sizes if text.endswith(self._close[:n])), 0)
        self._held = text[keep:]
        return [("thinking", text[:keep])]

    def flush(self) -> tuple[ProseKind, str]:
        """What was held back, now that no more of the tag can come."""
        held, self._held = self._held, ""
        return "thinking" if self._inside else "text", held
