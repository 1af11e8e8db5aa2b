"""Renders a piece as lines of Rich segments, for the Rich and Textual views."""

import functools
import itertools
from collections.abc import Iterator

import attrs
from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment
from rich.style import Style
from rich.text import Text

from llmevents.ui import palette
from llmevents.ui.pieces import Block, Piece, Span, Spans

Line = list[Segment]

_STYLES = {"strong": "bold", "emphasis": "italic", "strike": "strike"}
_HEADINGS = {1: "bold reverse", 2: "bold underline", 3: "bold"}
_CODE_FOREGROUND = ("#1f2328", "#e3e6eb")
_MIN_TEXT = 12  # Indentation leaves at least this many cells for text.
_MIN_COLUMN = 4
_COLUMN_GAP = "  "


def lines_of(piece: Piece, console: Console, width: int, *, dark: bool | None) -> list[Line]:
    """Render `piece` at `width` cells.

    If `dark` is `None`, the background is not known. Text then has the terminal's own colours, and
    code has a dark background of its own.
    """
    return list(_Renderer(console, dark).lines(piece, width))


@functools.lru_cache(1000)
def _style(*words: str | None) -> Style:
    return Style.parse(" ".join(filter(None, words)) or "none")


@attrs.frozen
class _Renderer:
    console: Console
    dark: bool | None

    def lines(self, piece: Piece, width: int) -> Iterator[Line]:
        base = " ".join(
            [
                self._colour(palette.colour(piece, dark=self.dark is not False)),
                "bold" * (piece.kind in palette.BOLD),
                "italic" * (piece.kind == "thinking"),
            ]
        ).strip()
        bar = Segment("│ ", self._line_style)
        for block in piece.blocks():
            first, later = [bar] * piece.depth, [bar] * piece.depth
            if block.gap:
                yield list(later)
            for kind, marker in zip(block.nesting, block.markers, strict=True):
                quote = Segment("▌ ", self._line_style) if kind == "quote" else None
                first.append(quote or Segment(f"{marker:>2} "))
                later.append(quote or Segment(" " * cell_len(first[-1].text)))
            while first and width - Segment.get_line_length(first) < _MIN_TEXT:
                del first[0], later[0]
            room = max(width - Segment.get_line_length(first), 3)
            for line in self._block(block, base, room):
                yield [*first, *line]
                first = later

    @property
    def _line_style(self) -> Style:
        return _style("dim" if self.dark is None else palette.LINE[self.dark])

    def _colour(self, colour: str | None) -> str:
        return (colour and (palette.TERMINAL[colour] if self.dark is None else colour)) or ""

    def _block(self, block: Block, base: str, width: int) -> Iterator[Line]:
        if block.kind == "rule":
            yield [Segment("─" * width, self._line_style)]
        elif block.kind == "code":
            yield from self._code(block, width)
        elif block.kind == "table":
            yield from self._table(block, width)
        else:
            if block.kind == "heading":
                base = _HEADINGS.get(block.level, "bold italic")
            yield from self._wrap(self._segments(block.spans, base), width)

    def _segments(self, spans: Spans, base: str) -> Line:
        line: Line = []
        for link, run in itertools.groupby(spans, lambda span: span.link):
            parts = [Segment(span.text, self._span_style(span, base)) for span in run]
            line += parts
            # The address is printed, so that a label cannot disguise it.
            if link and "".join(part.text for part in parts) != link.removeprefix("mailto:"):
                line.append(
                    Segment(f" ({link})", self._span_style(Span("", frozenset(["dim"])), ""))
                )
        return line

    def _span_style(self, span: Span, base: str) -> Style:
        dark, words = self.dark is not False, [_STYLES.get(name) for name in sorted(span.styles)]
        if "dim" in span.styles:
            return _style(self._colour(palette.DIM[dark]))
        if span.action:
            words.append("reverse")
        if span.token:
            words.append(self._colour(palette.token_colour(span.token, dark=dark)))
        if "code" in span.styles:
            words.append(self._colour(palette.CODE[dark]))
        if span.link:
            words += ["underline", self._colour(palette.LINK[dark])]
        return _style(base, *words)

    def _code(self, block: Block, width: int) -> Iterator[Line]:
        dark = self.dark is not False
        shade = f"{_CODE_FOREGROUND[dark]} on {palette.SHADE[dark]}"
        code = [
            Segment(span.text, _style(shade, palette.token_colour(span.token, dark=dark)))
            for span in block.spans
        ]
        for line in self._wrap(list(Segment.simplify(code)), width - 2):
            padding = " " * (width - 1 - Segment.get_line_length(line))
            yield [Segment(" ", _style(shade)), *line, Segment(padding, _style(shade))]

    def _table(self, block: Block, width: int) -> Iterator[Line]:
        rows = [
            [self._segments(cell, "bold" * (number == 0)) for cell in row]
            for number, row in enumerate(block.rows)
        ]
        room = width - len(_COLUMN_GAP) * (len(block.align) - 1)
        if room < _MIN_COLUMN * len(block.align):
            yield from self._wrap([Segment(block.text)], width)
            return
        widths = [max(1, *map(Segment.get_line_length, cells)) for cells in zip(*rows, strict=True)]
        limit = next(n for n in range(room, 0, -1) if sum(min(w, n) for w in widths) <= room)
        widths = [min(w, limit) for w in widths]
        for number, row in enumerate(rows):
            cells = [list(self._wrap(cell, w)) for cell, w in zip(row, widths, strict=True)]
            for parts in itertools.zip_longest(*cells):
                line: Line = []
                for part, w, align in zip(parts, widths, block.align, strict=True):
                    spare = w - Segment.get_line_length(part or [])
                    left = {"right": spare, "center": spare // 2}.get(align, 0)
                    line += [Segment(" " * left), *(part or [])]
                    line.append(Segment(" " * (spare - left) + _COLUMN_GAP))
                yield line[:-1]
            if number == 0:
                yield [Segment(_COLUMN_GAP.join("─" * w for w in widths), self._line_style)]

    def _wrap(self, segments: Line, width: int) -> Iterator[Line]:
        for line in Segment.split_lines([*segments, Segment("\n")]):
            # Rich's wrapping is slow, and most lines of code and output do not need it.
            if Segment.get_line_length(line) <= width and not any("\t" in s.text for s in line):
                yield line
                continue
            text = Text.assemble(*((part.text, part.style or "") for part in line))
            for part in text.wrap(self.console, width, overflow="fold", tab_size=4):
                yield list(part.render(self.console))
