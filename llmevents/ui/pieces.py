"""Splits growing text into small pieces, so that a view redraws only a little at a time.

Rendering a whole reply again for every delta would get slower as the reply grows. So each run of
text (a prompt, an answer, one call's arguments) is written to a `Section`, which stores it as a
series of `Piece` objects. Only a section's last piece is open to change. When that piece reaches
about `MAX_LINES` lines or `MAX_CHARACTERS` characters, it is marked `final` and a new one begins.

A view renders each piece separately, so a piece of Markdown has to make sense without its
neighbours. `MarkdownSection` therefore prefers to split between Markdown blocks. When it must split
a code block or a table, it repeats the opening fence or the header in the next piece.

Nothing here takes a lock. A section is used only through the `Transcript` that created it.
"""

import re
from collections.abc import Callable
from typing import Literal

import attrs

from llmevents.subscribers.wording import printable

# What a piece holds, which decides its style. Only "text" is rendered as Markdown.
Kind = Literal["prompt", "thinking", "text", "call", "arguments", "note", "warning", "error"]

# The approximate size limits of a piece. A line longer than `MAX_CHARACTERS` is also broken.
MAX_CHARACTERS = 2000
MAX_LINES = 40

_FENCE = re.compile(r"[ \t]*(?:(?:[-*+]|\d+[.)]) +)?(`{3,}(?!.*`)|~{3,})")
_LIST_ITEM = re.compile(r"(?:[-*+]|\d+[.)])\s")
_TABLE_RULE = re.compile(r"(?=.*\|)(?=.*-)[-|: \t]+")
_CELL_BORDER = re.compile(r"(?<!\\)\|")


def opens_fence(line: str) -> re.Match[str] | None:
    """Match a line that opens a fenced code block. Group 1 is its backticks or tildes."""
    return _FENCE.match(line)


def closes_fence(line: str, fence: str) -> bool:
    """Return whether `line` closes the code block opened by `fence`. False if `fence` is ""."""
    bare = line.strip()
    return bool(fence) and bare.startswith(fence) and not bare.strip(fence)


def is_table_rule(line: str) -> bool:
    """Return whether `line` is the row under a table's header, such as `|---|---|`."""
    return bool(_TABLE_RULE.fullmatch(line))


def cells_of(row: str) -> list[str]:
    return _CELL_BORDER.split(row.strip().removeprefix("|").removesuffix("|"))


def _within_columns(row: str, columns: int) -> str:
    """Merge a table row's surplus cells into its last column.

    A Markdown renderer drops cells beyond the header's count. An unescaped `|` in a cell, as in a
    code span, creates such cells, and their text would be lost.
    """
    cells = cells_of(row)
    if len(cells) <= columns:
        return row
    cells[columns - 1 :] = ["\\|".join(cells[columns - 1 :])]
    return f"{row.removesuffix(row.lstrip())}|{'|'.join(cells)}|"


@attrs.define(eq=False)
class Piece:
    """A few whole lines of one kind, which a view draws as a unit.

    Once a piece is `final`, its text does not change.
    """

    kind: Kind
    text: str = ""
    gap: bool = False  # Whether the view leaves a blank line above the piece.
    final: bool = False
    size: int = 0  # Its length as last drawn, in the view's own unit (lines or characters).


class Section:
    """A run of text that grows at its end, and is split into pieces as it grows.

    The section calls `changed(piece, None)` when it updates a piece. When it starts a new piece, it
    calls `changed(piece, after)`, where `after` is the piece that the new one follows.
    """

    def __init__(self, first: Piece, changed: Callable[[Piece, Piece | None], None]) -> None:
        self._piece = first
        self._changed = changed
        self._lines: list[str] = []
        self._line = ""  # The last line, whose newline has not arrived yet.

    def write(self, text: str, *, provisional: str = "") -> None:
        """Append `text`. `provisional` is shown after it, but only until the next write."""
        *whole, rest = (self._line + printable(text)).split("\n")
        for line in whole:
            self._add(self._break_long_line(line))
        self._line = self._break_long_line(rest)
        self._show([*self._lines, self._line + printable(provisional)])

    def erase(self) -> None:
        """Discard the open piece's text, as of the next `write` or `close`. Final pieces stay."""
        self._lines, self._line = [], ""

    def close(self) -> None:
        if self._line:
            self._add(self._line)
        self._piece.final = True
        self._show(self._lines)

    def _break_long_line(self, line: str) -> str:
        """Break an overlong line, at a space if possible. Add all but its end, and return that."""
        start = 0
        while len(line) - start > MAX_CHARACTERS:
            limit = start + MAX_CHARACTERS
            end = line.rfind(" ", limit - 100, limit) + 1 or limit
            self._add(line[start:end])
            start = end
        return line[start:]

    def _add(self, line: str) -> None:
        if self._is_full():
            self._cut(gap=not (line and self._lines[-1]))
        self._lines.append(line)

    def _is_full(self, slack: int = 1) -> bool:
        """Return whether the open piece has reached its size limits multiplied by `slack`."""
        characters = sum(map(len, self._lines))
        return len(self._lines) >= MAX_LINES * slack or characters >= MAX_CHARACTERS * slack * 0.9

    def _cut(self, *, gap: bool = False) -> None:
        """Make the open piece final, and start a new one after it."""
        done = self._piece
        done.final = True
        self._show(self._lines)
        self._piece, self._lines = Piece(done.kind, gap=gap or (done.gap and not done.text)), []
        self._changed(self._piece, done)

    def _show(self, lines: list[str]) -> None:
        self._piece.text = "\n".join(lines).strip("\n")
        self._changed(self._piece, None)


class MarkdownSection(Section):
    """A section that splits between Markdown blocks, so that each piece renders by itself.

    A code block or table that is too long for one piece is split in the middle, and its opening
    fence or header is repeated at the top of the next piece.
    """

    def __init__(self, first: Piece, changed: Callable[[Piece, Piece | None], None]) -> None:
        super().__init__(first, changed)
        self._fence = ""  # The backticks or tildes that opened the current code block, if any.
        # The lines to repeat after a split: the current code block's fence or table's header.
        self._opening: list[str] = []
        self._in_list = False

    def mark(self, label: str) -> None:
        """Append a citation label to the unfinished line.

        The label is left out if that line is blank, or is part of a code block or a table, where it
        could break the Markdown.
        """
        if self._line.strip() and not (self._opening or opens_fence(self._line)):
            self.write(label if self._line.endswith(" ") else f" {label}")

    def _add(self, line: str) -> None:
        outermost = bool(line) and not line[0].isspace() and not self._fence
        after_blank = bool(self._lines) and not self._lines[-1].strip()
        item = bool(_LIST_ITEM.match(line))
        # An indented or blank line may be inside a list item, where a split would break the layout.
        # There the piece may grow to twice the usual size.
        slack = 1 if outermost or self._fence else 2
        if outermost and after_blank and not (item and self._in_list):
            self._cut(gap=True)
            self._in_list = False
        elif self._is_full(slack) and not closes_fence(line, self._fence):
            self._cut(gap=after_blank)
            self._lines += self._opening
        self._in_list |= item and outermost
        self._track_open_block(line)
        if self._opening and not self._fence:
            line = _within_columns(line, len(cells_of(self._opening[-1])))
        self._lines.append(line)

    def _track_open_block(self, line: str) -> None:
        """Update `_fence` and `_opening` if `line` opens or ends a code block or a table."""
        if self._fence:
            if closes_fence(line, self._fence):
                self._fence, self._opening = "", []
        elif fence := opens_fence(line):
            self._fence, self._opening = fence[1], [line[fence.start(1) :][:100]]
        elif "|" not in line:
            self._opening = []
        elif self._lines and not self._opening and is_table_rule(line):
            self._opening = [self._lines[-1], line]
