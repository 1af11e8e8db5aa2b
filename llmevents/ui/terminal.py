"""A command's output as a terminal shows it: in colour, and with `\\r` rewriting a line.

Every other escape sequence is left out. A style is kept in the text as one control character, a
*mark*, which is repeated on each line so that the text can be cut anywhere. No input can hold a
mark, because `printable` has replaced its control characters.
"""

import re

from llmevents.subscribers.wording import printable
from llmevents.ui.pieces import Span, Spans

_COLOURS = ("", "Grey", "Red", "Green", "Yellow", "Blue", "Magenta", "Cyan")
_FIRST_MARK, _BOLD = 0x10, 8
PLAIN, GREY, RED, GREEN, _, BLUE = (chr(_FIRST_MARK + number) for number in range(6))
_MARK = re.compile("([\x10-\x1f])")
_TOKEN = re.compile(
    r"(\x1b\[[0-?]{0,64}[ -/]?[@-~]|\x1b\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)"
    r"|\x1b[()][0-~]|\x1b[78=>cM]|[\r\n])"
)
_UNFINISHED = re.compile(r"\x1b(?:\[[0-?]{0,64}|\][^\x07\x1b\n]{0,2000}\x1b?|[()])?\Z")
_MAX_LINE = 1000  # A longer line can no longer be rewritten.
_DIFF_MARKS = {"+": GREEN, "-": RED, "@": BLUE}


def styled_spans(text: str) -> Spans:
    first, *rest = _MARK.split(text)
    spans = [Span(first)]
    for mark, part in zip(rest[::2], rest[1::2], strict=True):
        is_bold, colour = divmod(ord(mark) - _FIRST_MARK, _BOLD)
        token = f"Terminal.{_COLOURS[colour]}" if colour else ""
        spans.append(Span(part, frozenset(["strong"]) if is_bold else frozenset(), token=token))
    return tuple(span for span in spans if span.text) or (Span(""),)


def _nearest_colour(values: list[int]) -> int:
    """Ours for a colour's number or its RGB, which might be unreadable on the view's background."""
    if len(values) == 1:
        if (number := values[0]) < 16:
            return (number % 8 + 1) % 8
        values = [(number - 16) // step % 6 if number < 232 else 0 for step in (36, 6, 1)]
    bits = sum(1 << place for place, value in enumerate(values) if 2 * value > max(values))
    return bits + 1 if 0 < bits < 7 else 0


class Terminal:
    """Takes output in pieces. The lines of a unified diff get colours too.

    Attributes:
        line: The last line so far, which may yet be rewritten.
    """

    def __init__(self) -> None:
        self.line = self._held = ""
        self._colour, self._is_bold = 0, False
        self._has_returned = self._is_in_diff = False
        self._mark = PLAIN  # This is the style at the end of `line`.

    def feed(self, text: str) -> str:
        """Return the text that has become final."""
        text, self._held = self._held + text, ""
        if "\x1b" in text and (unfinished := _UNFINISHED.search(text)):
            text, self._held = text[: unfinished.start()], unfinished[0]
        final = []
        for number, token in enumerate(_TOKEN.split(text)):
            if token == "\n":
                final.append(self._end_line() + "\n")
            elif token == "\r":
                self._has_returned = True
            elif number % 2 and token.endswith("m") and token[1] == "[":
                self._set_style(token[2:-1])
            elif token and not number % 2:
                self._write(printable(token))
                final += [self._end_line()] if len(self.line) > _MAX_LINE else []
        return "".join(final)

    def flush(self) -> str:
        self._write(printable(self._held))
        self._held = ""
        return self._end_line()

    def _write(self, text: str) -> None:
        if self._has_returned and text:
            self.line, self._mark, self._has_returned = "", PLAIN, False
        mark = chr(_FIRST_MARK + self._colour + _BOLD * self._is_bold)
        self.line += mark * (mark != self._mark and bool(text)) + text
        self._mark = mark if text else self._mark

    def _end_line(self) -> str:
        line, mark, self.line, self._mark, self._has_returned = (
            self.line,
            self._mark,
            "",
            PLAIN,
            False,
        )
        self._is_in_diff = line.startswith("@@ ") or (self._is_in_diff and line[:1] in " +-\\")
        if self._is_in_diff and line[:1] in _DIFF_MARKS:
            line, mark = _DIFF_MARKS[line[0]] + line, _DIFF_MARKS[line[0]]
        return line if mark == PLAIN else line + PLAIN

    def _set_style(self, parameters: str) -> None:
        codes = iter(
            int(code) if code.isdecimal() else -bool(code) for code in parameters.split(";")
        )
        for code in codes:
            if code in (38, 48):
                values = [next(codes, 0) for _ in range(1 if next(codes, 0) == 5 else 3)]
                self._colour = _nearest_colour(values) if code == 38 else self._colour
            elif code in (0, 1, 22):
                self._colour, self._is_bold = self._colour * bool(code), code == 1
            elif code in (37, 39, 97):
                self._colour = 0
            elif 30 <= code <= 36 or 90 <= code <= 96:
                self._colour = code % 10 + 1
