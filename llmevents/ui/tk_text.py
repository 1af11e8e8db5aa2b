"""Renders a piece as runs of tagged text for Tk's `Text` widget.

Tk has no Markdown support, so this module parses the most common syntax itself.
"""

import itertools
import re
from collections.abc import Iterator

from llmevents.ui.pieces import Piece

# Some text, and the names of the Tk tags that style it.
Run = tuple[str, tuple[str, ...]]

# Columns are padded to at most this width, so that one long cell does not widen every row.
_MAX_PADDED = 30

_HEADING = re.compile(r"#{1,6} +")
_BULLET = re.compile(r"^( *)[-*+] ")
_ITEM = re.compile(r" *(?:[-*+]|\d+[.)]) ")
_INLINE = re.compile(
    r"`(?P<code>[^`]+)`"
    r"|(?<![\w*])\*\*(?P<strong>[^*\s](?:[^*]*[^*\s])?)\*\*(?![\w*])"
    r"|(?<![\w*])\*(?P<emphasis>[^*\s](?:[^*]*[^*\s])?)\*(?![\w*])"
)
_FENCE = re.compile(r"[ \t]*(?:(?:[-*+]|\d+[.)]) +)?(`{3,}(?!.*`)|~{3,})")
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


def runs_of(piece: Piece) -> list[Run]:
    """Return the runs for `piece`. They end with a newline, unless there are none."""
    if not piece.text:
        return []
    gap: list[Run] = [("\n", ("gap",))] if piece.gap else []
    if piece.kind != "text":
        return [*gap, (f"{piece.text}\n", (piece.kind,))]
    return [*gap, *((text, ("text", *tags)) for text, tags in _markdown(piece.text))]


def _markdown(text: str) -> Iterator[Run]:
    fence, rows = "", []
    for line in text.split("\n"):
        if line.startswith("|") and not fence:
            rows.append(line)
            continue
        yield from _table(rows)
        rows.clear()
        if closes_fence(line, fence):
            fence = ""
        elif fence:
            yield f"{line}\n", ("code_block",)
        elif opening := opens_fence(line):
            fence = opening[1]
            if marker := line[: opening.start(1)].strip():
                yield f"{marker}\n", ()
        elif heading := _HEADING.match(line):
            yield from _inline(line[heading.end() :], ("heading",))
        elif _ITEM.match(line):
            yield from _inline(_BULLET.sub(r"\1• ", line), ("item",))
        else:
            yield from _inline(line, ())
    yield from _table(rows)


def _table(rows: list[str]) -> Iterator[Run]:
    """Yield `rows` in aligned columns, or as they were written if they have no header."""
    if len(rows) < 2 or not is_table_rule(rows[1]):
        yield from ((f"{row}\n", ("code",)) for row in rows)
        return
    table = [[_bare(cell) for cell in cells_of(row)] for row in (rows[0], *rows[2:])]
    columns = itertools.zip_longest(*table, fillvalue="")
    widths = [min(max(map(len, column)), _MAX_PADDED) for column in columns]
    table.insert(1, ["─" * width for width in widths])
    for cells in table:
        yield "  ".join(map(str.ljust, cells, widths)).rstrip() + "\n", ("code",)


def _bare(cell: str) -> str:
    """Return a table cell's text without its inline Markdown."""
    return "".join(text for text, _ in _inline(cell.replace("\\|", "|"), ())).strip()


def _inline(line: str, tags: tuple[str, ...]) -> Iterator[Run]:
    done = 0
    for found in _INLINE.finditer(line):
        assert found.lastgroup
        yield line[done : found.start()], tags
        yield found[found.lastgroup], (*tags, found.lastgroup)
        done = found.end()
    yield f"{line[done:]}\n", tags
