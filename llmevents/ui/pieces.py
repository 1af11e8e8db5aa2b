"""Cuts growing text into small pieces, so that a view only ever redraws a little."""

import re
from collections.abc import Callable
from typing import Literal

import attrs

from llmevents.subscribers.wording import printable

# Only "text" is Markdown.
Kind = Literal["prompt", "thinking", "text", "call", "arguments", "note", "warning", "error"]

MAX_CHARACTERS = 2000
MAX_LINES = 40

_FENCE = re.compile(r"[ \t]*(?:(?:[-*+]|\d+[.)]) +)?(`{3,}(?!.*`)|~{3,})")
_LIST_ITEM = re.compile(r"(?:[-*+]|\d+[.)])\s")
_TABLE_RULE = re.compile(r"(?=.*\|)(?=.*-)[-|: \t]+")
_CELL_BORDER = re.compile(r"(?<!\\)\|")


def opens_fence(line: str) -> re.Match[str] | None:
    """Group 1 is the run of backticks or tildes."""
    return _FENCE.match(line)


def closes_fence(line: str, fence: str) -> bool:
    bare = line.strip()
    return bool(fence) and bare.startswith(fence) and not bare.strip(fence)


def is_table_rule(line: str) -> bool:
    return bool(_TABLE_RULE.fullmatch(line))


def cells_of(row: str) -> list[str]:
    return _CELL_BORDER.split(row.strip().removeprefix("|").removesuffix("|"))


def _within_columns(row: str, columns: int) -> str:
    """Markdown drops a row's surplus cells, as a `|` in code makes. They join the last one."""
    cells = cells_of(row)
    if len(cells) <= columns:
        return row
    cells[columns - 1 :] = ["\\|".join(cells[columns - 1 :])]
    return f"{row.removesuffix(row.lstrip())}|{'|'.join(cells)}|"


@attrs.define(eq=False)
class Piece:
    """Whole lines of one kind. Once it is `final`, it does not change."""

    kind: Kind
    text: str = ""
    gap: bool = False  # A blank line goes above it.
    final: bool = False
    size: int = 0  # What it takes up in the view, in the view's own unit.


class Section:
    """Text that grows at its end.

    `changed(piece, after)` is told of each change. For a new piece, `after` is the one before it.
    """

    def __init__(self, first: Piece, changed: Callable[[Piece, Piece | None], None]) -> None:
        self._piece = first
        self._changed = changed
        self._lines: list[str] = []
        self._line = ""  # The unfinished one.

    def write(self, text: str, *, provisional: str = "") -> None:
        """Add `text`. `provisional` is shown after it until the next write."""
        *whole, rest = (self._line + printable(text)).split("\n")
        for line in whole:
            self._add(self._shorten(line))
        self._line = self._shorten(rest)
        self._show([*self._lines, self._line + printable(provisional)])

    def erase(self) -> None:
        """Take back what is not yet final."""
        self._lines, self._line = [], ""

    def close(self) -> None:
        if self._line:
            self._add(self._line)
        self._piece.final = True
        self._show(self._lines)

    def _shorten(self, line: str) -> str:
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
        characters = sum(map(len, self._lines))
        return len(self._lines) >= MAX_LINES * slack or characters >= MAX_CHARACTERS * slack * 0.9

    def _cut(self, *, gap: bool = False) -> None:
        done = self._piece
        done.final = True
        self._show(self._lines)
        self._piece, self._lines = Piece(done.kind, gap=gap or (done.gap and not done.text)), []
        self._changed(self._piece, done)

    def _show(self, lines: list[str]) -> None:
        self._piece.text = "\n".join(lines).strip("\n")
        self._changed(self._piece, None)


class MarkdownSection(Section):
    """Cuts between blocks. A long code block or table is cut inside, and opened again."""

    def __init__(self, first: Piece, changed: Callable[[Piece, Piece | None], None]) -> None:
        super().__init__(first, changed)
        self._fence = ""  # The backticks of the open code block.
        self._opening: list[str] = []  # The lines that opened that block, or the open table.
        self._in_list = False

    def mark(self, label: str) -> None:
        """Put `label` after the last word, unless that would break the Markdown."""
        if self._line.strip() and not (self._opening or opens_fence(self._line)):
            self.write(label if self._line.endswith(" ") else f" {label}")

    def _add(self, line: str) -> None:
        outermost = bool(line) and not line[0].isspace() and not self._fence
        after_blank = bool(self._lines) and not self._lines[-1].strip()
        item = bool(_LIST_ITEM.match(line))
        slack = 1 if outermost or self._fence else 2  # A cut inside a list item is a last resort.
        if outermost and after_blank and not (item and self._in_list):
            self._cut(gap=True)
            self._in_list = False
        elif self._is_full(slack) and not closes_fence(line, self._fence):
            self._cut(gap=after_blank)
            self._lines += self._opening
        self._in_list |= item and outermost
        self._follow(line)
        if self._opening and not self._fence:
            line = _within_columns(line, len(cells_of(self._opening[-1])))
        self._lines.append(line)

    def _follow(self, line: str) -> None:
        if self._fence:
            if closes_fence(line, self._fence):
                self._fence, self._opening = "", []
        elif fence := opens_fence(line):
            self._fence, self._opening = fence[1], [line[fence.start(1) :][:100]]
        elif "|" not in line:
            self._opening = []
        elif self._lines and not self._opening and is_table_rule(line):
            self._opening = [self._lines[-1], line]
