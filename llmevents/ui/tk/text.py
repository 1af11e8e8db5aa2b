"""Renders a piece as runs of tagged text for Tk's `Text` widget."""

import functools
import itertools
import tkinter as tk
from collections.abc import Callable, Iterable

import attrs

from llmevents import Image
from llmevents.ui import palette
from llmevents.ui.pieces import Block, Piece, Span
from llmevents.ui.tk.bars import bar_tag
from llmevents.ui.tk.style import Colours, Ink, Line, Style
from llmevents.ui.tk.table import column_widths, wrapped

_MAX_DEPTH, _MAX_NESTING = 4, 6  # Anything deeper is not indented further.
_SHADE = 0.17
_DIM = Ink(palette.DIM)


@attrs.frozen
class Target:
    """What a click does: it follows a link, copies code, toggles a fold, or presses a button."""

    link: str | None = None
    source: Callable[[], str] | None = None
    toggle: Callable[[], None] | None = None
    action: Callable[[], object] | None = None


class Rendering:
    """One piece, laid out for a widget that has `width` pixels for text.

    Attributes:
        runs: Each is some text and the names of its tags. The last ends with a newline.
        targets: What can be clicked, by tag. All pieces use the same few tag names.
        fitted: The layouts that depend on the width, or on the width of a table's text.
        pictures: Each goes on the line of that number, counted from 0.
    """

    def __init__(
        self, piece: Piece, style: Style, width: int, load: Callable[[Image], tk.PhotoImage | None]
    ) -> None:
        self.runs: list[tuple[str, tuple[str, ...]]] = []
        self.targets: dict[str, Target] = {}
        self.fitted: set[Line] = set()
        self.pictures: list[tuple[int, tk.PhotoImage]] = []
        self._load = load
        self._piece, self._style, self._width, self._em = piece, style, width, style.em
        self._ink = Ink(
            (palette.colour(piece, dark=False), palette.colour(piece, dark=True)),
            bold=piece.kind in palette.BOLD,
            italic=piece.kind == "thinking",
            fixed=piece.kind in palette.MONOSPACE,
        )
        self._bars: tuple[str, ...] = ()
        for block in piece.blocks():
            self._block(block)

    def _block(self, block: Block) -> None:
        em, depth = self._em, min(self._piece.depth, _MAX_DEPTH)
        bars = [bar_tag(em * 3 // 2 * step + em // 3) for step in range(depth)]
        left, markers = em * 3 // 2 * depth, []
        for index, (kind, marker) in enumerate(zip(block.nesting, block.markers, strict=True)):
            if marker:
                markers.append((left + (em // 3 if len(marker) < 3 else 0), marker))
            if index < _MAX_NESTING:
                bars += [bar_tag(left)] * (kind == "quote")
                left += em if kind == "quote" else 2 * em
        if block.gap or (block.kind in ("code", "table") and block.nesting and not block.continued):
            # A quote's bar crosses the gap only if the block above has that bar too.
            self._bars = tuple(bar for n, bar in enumerate(bars) if n < depth or bar in self._bars)
            large = block.kind == "heading" or self._piece.kind == "prompt"
            self._blank(Line(), em if large else em * 2 // 3)
        self._bars = tuple(bars)
        if markers:
            stops = (*sorted({x for x, _ in markers[1:]}), left)
            text = "\t".join(marker for _, marker in markers)
            ending = "\t" if block.kind in ("paragraph", "heading") else "\n"
            self._add(text + ending, Line(markers[0][0], stops), _DIM)
        if block.kind == "rule":
            self._rule(left)
        elif block.kind == "code":
            self._code(block, left)
        elif block.kind == "table":
            self._table(block, left)
        else:
            self._paragraph(block, left)

    def _paragraph(self, block: Block, left: int) -> None:
        ink, toggle = self._ink, self._piece.toggle
        if block.level:
            ink = attrs.evolve(ink, bold=True, level=block.level)
        elif "quote" in block.nesting:
            ink = _DIM
        line = Line(left)
        if self._piece.kind == "prompt" and not self._piece.depth:
            line = Line(self._em, fill=_SHADE, padded=True)
            self._blank(line, self._em // 2)
        if self._piece.kind == "buttons":  # A line's first character would colour its margin too.
            self._add(" ", line, ink)
        if block.image and (picture := self._load(block.image)):
            self.pictures.append((sum(text.count("\n") for text, _ in self.runs), picture))
            self._add(" ", line, ink)  # A line's margin is that of its first character.
        elif toggle:
            self._add(block.text, line, ink, Target(toggle=toggle))
        else:
            self._spans(block.spans, line, ink)
        self._add("\n", line, ink)
        if line.padded:
            self._blank(line, self._em // 2)

    def _code(self, block: Block, left: int) -> None:
        line, ink = Line(left + self._em, fill=_SHADE, padded=True), Ink(fixed=True)
        if not block.continued:
            right = self._width - self._em - 2
            top = attrs.evolve(line, tabs=(max(right, line.left + 1), "right"))
            self.fitted.add(top)
            self._blank(line, self._em // 3)
            self._add(f"{block.language}\t", top, _DIM)
            self._add("Copy", top, Ink(palette.LINK), Target(source=block.source))
            self._add("\n", top, _DIM)
            self._blank(line, self._em // 3)
        for colours, spans in itertools.groupby(block.spans, lambda s: _token_colours(s.token)):
            self._add("".join(span.text for span in spans), line, Ink(colours, fixed=True))
        self._add("\n", line, ink)
        if not block.continues:
            self._blank(line, self._em * 2 // 3)

    def _table(self, block: Block, left: int) -> None:
        em, ink = self._em, self._ink
        header = tuple(
            tuple(attrs.evolve(span, styles=span.styles | {"strong"}) for span in cell)
            for cell in block.rows[0]
        )
        rows = (header, *block.rows[1:])

        @functools.cache
        def measure(span: Span) -> int:
            return self._style.measure(span.text, _ink_of(ink, span))

        widths = column_widths(rows, self._width - left - 2 * em * len(header), 4 * em, measure)
        if widths is None:
            self._records(rows, left)
            return
        tabs: list[int | str] = []
        x = left + em
        for width, align in zip(widths, block.align, strict=True):
            tabs += x + {"right": width, "center": width // 2}.get(align, 0), align
            x += width + 2 * em
        for row in rows:
            line = Line(left, tuple(tabs), fill=_SHADE if row is header else 0)
            self.fitted.add(line)
            cells = [wrapped(cell, width, measure) for cell, width in zip(row, widths, strict=True)]
            self._blank(Line(left, fill=line.fill), em // 5)
            for parts in itertools.zip_longest(*cells, fillvalue=()):
                for spans in parts:
                    self._add("\t", line, ink)
                    self._spans(spans, line, ink)
                self._add("\n", line, ink)
            self._blank(Line(left, fill=line.fill), em // 5)
            self._rule(left)

    def _records(self, rows: tuple[tuple[tuple[Span, ...], ...], ...], left: int) -> None:
        """Show a table that has too many columns for the width, with a line for each cell."""
        self.fitted.add(line := Line(left))
        for row in rows[1:] or [((),) * len(rows[0])]:
            for name, cell in zip(rows[0], row, strict=True):
                self._spans((*name, Span(": "), *cell, Span("\n")), line, self._ink)
            self._rule(left)

    def _rule(self, left: int) -> None:
        self._blank(Line(left, fill=0.45), 1)

    def _blank(self, line: Line, height: int) -> None:
        self._add("\n", attrs.evolve(line, tight=True), Ink(height=max(height, 1)))

    def _spans(self, spans: Iterable[Span], line: Line, ink: Ink) -> None:
        for span in spans:
            target = Target(span.link, action=span.action) if span.link or span.action else None
            self._add(span.text, line, _ink_of(ink, span), target)

    def _add(self, text: str, line: Line, ink: Ink, target: Target | None = None) -> None:
        tags = (self._piece.kind, self._style.tag(line), self._style.tag(ink), *self._bars)
        if target:
            self.targets[tag := f"target{len(self.targets)}"] = target
            tags += (tag,)
        self.runs.append((text, tags))


@functools.cache
def _token_colours(token: str) -> Colours:
    return palette.token_colour(token, dark=False), palette.token_colour(token, dark=True)


def _ink_of(base: Ink, span: Span) -> Ink:
    styles = span.styles
    if not (styles or span.link or span.token):
        return base
    colours = _token_colours(span.token) if span.token else base.colours
    return Ink(
        palette.LINK if span.link else palette.DIM if "dim" in styles else colours,
        bold=base.bold or "strong" in styles,
        italic=base.italic or "emphasis" in styles,
        fixed=base.fixed or "code" in styles,
        strike="strike" in styles,
        underline=bool(span.link),
        shaded="code" in styles,
        raised=span.action is not None,
        level=base.level,
    )
