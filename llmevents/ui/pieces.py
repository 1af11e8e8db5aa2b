"""What a view draws. The rest of the shared code produces these, and uses no toolkit.

A view owns a `Layout` and a `Painter`. It gives events to `painter.add`, and its paint function
calls `layout.paint(draw)`. A conversation is a flat list of small pieces, and
`draw(piece, distance)` replaces one of them on screen (see `Draw`). After `layout.load`,
`layout.invalidate` or `piece.toggle()`, call `painter.wake()`. Both `layout.clear` and
`layout.load` forget every piece, so empty the widget too.

To draw a piece, call `piece.blocks()` once and draw each `Block` on lines of its own. With no
blocks, draw nothing at all. All text is safe to show but is not escaped, so never let a toolkit
read it as markup. A newline in it is a line break, and spaces are kept.

Piece:
    Indent it by `depth` steps, with a bar at each step if the toolkit can. A tool card is a "call"
    piece and the deeper pieces after it, and a sub-agent's cards are deeper again. Colour it with
    `palette.colour(piece)`, and embolden the kinds in `palette.BOLD`. "thinking" is italic, and
    the kinds in `palette.MONOSPACE` have a fixed width. A "fold" piece is a button whose click
    calls `piece.toggle()`. A "waiting" piece is redrawn by the painter, which makes it move.

Block:
    Leave a blank line above it if `gap` is set. Indent it once for each entry of `nesting`: a
    "quote" has a bar, and a list item shows its `markers` entry, or blank space if that is empty.
    Limit the indentation, because nesting can be deep.

    - "paragraph" is its `spans`, wrapped. With `image`, draw that in their place if the toolkit
      can, scaled down to fit `IMAGE_BOX`.
    - "heading" is its `spans`, sized by `level`, from 1 to 6.
    - "rule" is a horizontal line.
    - "code" is its `spans`, padded, in a fixed width on a shaded background. A long one is split
      over pieces, so put top padding, `language` and a Copy button only where `continued` is false,
      and bottom padding only where `continues` is false. `source()` returns all of the code so far.
    - "table" is its `rows` of cells, the first being the header, with `align` for each column. Wrap
      the cells. A long one is split over pieces, and each `continued` part repeats the header.

Span:
    Apply each of its `styles`. `link` is an http, https or mailto address. Let the reader see it
    before following it, because the text may differ. `token` names a Pygments token, such
    as "Literal.String.Doc", and `palette.token_colour` gives its colour. A span with an `action` is
    a button, whose click calls that.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import attrs

from llmevents import Image

# The approximate size limits of a piece, which keep the cost of a redraw small.
MAX_CHARACTERS = 2000
MAX_LINES = 40
IMAGE_BOX = 480, 320  # These are pixels.
MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS = 5 * 2**20, 16_000_000
_STEP = 500  # This many characters are written before a frame may end.

Kind = Literal[
    "prompt",
    "thinking",
    "text",
    "call",
    "arguments",
    "output",
    "result",
    "fold",
    "buttons",
    "waiting",
    "note",
    "warning",
    "error",
]
# "code" is code within a line, and "dim" has the colour of a "note".
SpanStyle = Literal["strong", "emphasis", "strike", "code", "dim"]


@attrs.frozen
class Span:
    """Text in one style."""

    text: str
    styles: frozenset[SpanStyle] = frozenset()
    link: str | None = None
    token: str = ""
    action: Callable[[], object] | None = attrs.field(default=None, eq=False)


Spans = tuple[Span, ...]


@attrs.define
class Block:
    """A paragraph, a heading, a rule, or all or part of some code or a table."""

    kind: Literal["paragraph", "heading", "rule", "code", "table"]
    spans: Spans = ()
    gap: bool = False
    nesting: tuple[Literal["quote", "item"], ...] = ()
    markers: tuple[str, ...] = ()  # Each entry of `nesting` has one, such as "•", "2." or "".
    level: int = 0
    language: str = ""
    rows: tuple[tuple[Spans, ...], ...] = ()
    align: tuple[str, ...] = ()  # Each is "left", "center" or "right".
    continued: bool = False
    continues: bool = False
    image: Image | None = attrs.field(default=None, repr=False)
    source: Callable[[], str] = attrs.field(default=str, eq=False, repr=False)

    @property
    def text(self) -> str:
        """The text without styles or markers. A table's cells are separated by " | "."""
        rows = self.rows or ((self.spans,),)
        return "\n".join(" | ".join("".join(s.text for s in cell) for cell in row) for row in rows)


@attrs.define(eq=False)
class Piece:
    """A few lines of one kind, which a view draws as a unit.

    Attributes:
        blocks: Returns what to draw. Nothing is kept between calls, because a long conversation's
            spans would slow the garbage collector.
        depth: The number of tool cards that it is inside.
        state: For a card's own pieces, a key of `wording.TOOL_STATES`.
        toggle: For a "fold", opens or closes the folded text.
        final: It will not change again, unless the reader opens a fold.
        size: Its length as last drawn, in the view's own unit.
    """

    kind: Kind
    blocks: Callable[[], Sequence[Block]] = tuple
    depth: int = 0
    state: str = ""
    toggle: Callable[[], None] | None = None
    final: bool = False
    size: int = 0

    @property
    def text(self) -> str:
        return "\n".join(block.text for block in self.blocks())


# A view's `draw(piece, distance)` function. It replaces the piece's previous rendering, which is
# `piece.size` units long and ends `distance` units before the end of the view, and returns the new
# size. Each view chooses its own unit, such as lines or characters.
Draw = Callable[[Piece, int], int]


def paragraph(text: str, *, gap: bool = False) -> list[Block]:
    """Return the blocks for plain `text`, which are none if it is empty."""
    return [Block("paragraph", (Span(text),), gap=gap)] if text else []


def in_steps(write: Callable[[str], None], text: str) -> Iterator[None]:
    """Write `text` in slices and yield after each, so that one huge delta can span frames."""
    for start in range(0, len(text), _STEP):
        write(text[start : start + _STEP])
        yield


class Page:
    """The pieces in order, and which of them need drawing. Only a `Layout` uses it."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self.dirty: dict[Piece, None] = {}
        self.moving: dict[Piece, None] = {}  # These change with time alone.
        self._leaving: set[Piece] = set()

    def add(self, piece: Piece, *, before: Piece | None = None) -> Piece:
        """Insert `piece`, by default at the end. It is drawn once it has `changed`."""
        index = len(self.pieces) - len(self._after(before)) - 1 if before else len(self.pieces)
        self.pieces.insert(max(index, 0), piece)
        return piece

    def add_after(self, piece: Piece, earlier: Piece) -> Piece:
        self.pieces.insert(len(self.pieces) - len(self._after(earlier)), piece)
        return piece

    def changed(self, piece: Piece) -> None:
        self.dirty[piece] = None

    def remove(self, piece: Piece) -> None:
        """Remove `piece`. One that is on screen stays in the list until a view has erased it."""
        piece.blocks, piece.final = tuple, True
        self.moving.pop(piece, None)
        if piece.size:
            self._leaving.add(piece)
            self.changed(piece)
        else:
            self.dirty.pop(piece, None)
            self._delete(piece)

    def draw_next(self, draw: Draw) -> None:
        piece = next(iter(self.dirty))
        del self.dirty[piece]
        piece.size = draw(piece, sum(later.size for later in self._after(piece)))
        if piece in self._leaving:
            self._leaving.remove(piece)
            self._delete(piece)

    def clear(self) -> None:
        for held in (self.pieces, self.dirty, self.moving, self._leaving):
            held.clear()

    def _delete(self, piece: Piece) -> None:
        if (index := len(self.pieces) - len(self._after(piece)) - 1) >= 0:
            del self.pieces[index]

    def _after(self, piece: Piece) -> list[Piece]:
        """Return the pieces after `piece`, last first. Most changes are near the list's end."""
        return list(itertools.takewhile(lambda other: other is not piece, reversed(self.pieces)))
