"""Finds the reasoning that some local models put at the start of their text, between tags.

A chat template may put the opening tag in the prompt. The reply then has only the closing tag: at
its very start if the model did not think, and otherwise after the thinking. The second case cannot
be told from an answer while it streams, so the policy declares it with an empty opening tag.

Some servers send the thinking in a field of its own, and leave it in the text as well. The copy
between the tags is then dropped.
"""

from llmevents.engine.blocks import ProseKind

_MAX_LEADING_SPACE = 1024


class ThinkTagSplitter:
    """Holds back only what may yet turn out to be a tag, or a copy of earlier thinking."""

    def __init__(self, tags: bool | tuple[str, str]) -> None:
        opening, self._close = tags if isinstance(tags, tuple) else ("<think>", "</think>")
        self._starts_inside = not opening
        # A model may write the opening tag even though its prompt had it.
        implied = self._close.replace("/", "", 1) if "/" in self._close else "<think>"
        self._open = opening or implied
        self._held = ""
        self._inside = False
        self._copies = _CopyFilter()
        self.done = False

    def note_thinking(self, delta: str) -> None:
        """Thinking has come in a field of its own, so text without an opening tag is the answer."""
        self._starts_inside = False
        self._copies.expect(delta)

    def feed(self, delta: str) -> list[tuple[ProseKind, str]]:
        text, self._held = self._held + delta, ""
        if not self._inside:
            start = text.lstrip()
            may_be_tag = self._open.startswith(start) or self._close.startswith(start)
            if start.startswith(self._open):
                text = start.removeprefix(self._open)
            elif start.startswith(self._close):
                text = start
            elif may_be_tag and len(text) < _MAX_LEADING_SPACE:
                self._held = text
                return []
            elif not self._starts_inside:
                self.done = True
                return [("text", text)]
            self._inside = True
        thinking, closed, answer = text.partition(self._close)
        if closed:
            self.done = True
            return [("thinking", self._copies.filter(thinking)), ("text", answer)]
        sizes = range(len(self._close) - 1, 0, -1)
        keep = len(text) - next((n for n in sizes if text.endswith(self._close[:n])), 0)
        self._held = text[keep:]
        return [("thinking", self._copies.filter(text[:keep]))]

    def flush(self) -> tuple[ProseKind, str]:
        """What was held back, now that no more of the tag can come."""
        held, self._held = self._held, ""
        if self._inside:
            return "thinking", self._copies.filter(held)
        return "thinking" if self._starts_inside else "text", held


class _CopyFilter:
    """Drops tagged thinking for as long as it repeats what another field has delivered.

    Servers trim one copy and not the other, so whitespace is not compared. The text is kept in
    byte arrays, which grow and shrink in linear time.
    """

    def __init__(self) -> None:
        self._expected = bytearray()
        self._dropped = bytearray()
        # This bounds `_dropped`, which endless whitespace could otherwise fill.
        self._room = 0
        self._differs = False

    def expect(self, thinking: str) -> None:
        if not self._differs:
            self._expected += _without_spaces(thinking)
            self._room = (self._room or _MAX_LEADING_SPACE) + 2 * len(thinking)

    def filter(self, thinking: str) -> str:
        """Return what to show. If the two turn out to differ, that includes what was dropped."""
        if self._differs:
            return thinking
        visible = _without_spaces(thinking)
        if len(thinking) <= self._room and self._expected.startswith(visible):
            del self._expected[: len(visible)]
            self._dropped += thinking.encode(errors="surrogatepass")
            self._room -= len(thinking)
            return ""
        self._differs = bool(visible or self._dropped)
        return self._dropped.decode(errors="surrogatepass") + thinking


def _without_spaces(text: str) -> bytes:
    return text.encode(errors="surrogatepass").translate(None, b" \t\r\n")
