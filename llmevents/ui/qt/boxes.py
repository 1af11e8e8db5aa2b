"""Paints what Qt's rich text cannot: cards, padded code with its Copy button, bars and rules.

Qt's own frames have padding, but one cannot span several pieces that are replaced separately. So
the document stays a flat list of paragraphs. Each carries a `Place` in its format and leaves room
in its margins, and the boxes are painted behind whichever paragraphs are on screen.
"""

import functools
from collections.abc import Callable, Iterator

import msgspec

from llmevents.ui import palette
from llmevents.ui.qt.binding import QtCore, QtGui, QtWidgets

GAP = 10  # This is the space between two paragraphs, in pixels.
PAD = 7  # This is the space above and below the text in a box.
INSET = 12  # This is the space to the left and right of the text in a box.

_PLACE = 0x100000  # This is `QTextFormat.UserProperty`, the first key that Qt leaves to us.
_RADIUS = 6
_Align = QtCore.Qt.AlignmentFlag


class Place(msgspec.Struct, frozen=True, array_like=True):
    """What surrounds a paragraph.

    Attributes:
        kind: "code", "rule" or "table", or else the kind of its piece.
        cards: How many cards it is in. A card's heading is in that card.
        left: Where it starts, in pixels from the document's margin.
        quotes: Where the bar of each quote around it is, in the same unit.
        gap: The least space above it.
        continued: It is code that goes on from the paragraph before.
        index: For code, which of its piece's blocks it is.
    """

    kind: str
    cards: int = 0
    left: int = 0
    quotes: tuple[int, ...] = ()
    gap: int = 0
    continued: bool = False
    language: str = ""
    index: int = 0

    @property
    def starts_code(self) -> bool:
        return self.kind == "code" and not self.continued

    def store(self, style: QtGui.QTextBlockFormat) -> None:
        style.setProperty(_PLACE, msgspec.json.encode(self).decode())


@functools.lru_cache(maxsize=256)
def _decode(text: str) -> Place | None:
    return msgspec.json.decode(text, type=Place) if text else None


def place_of(block: QtGui.QTextBlock) -> Place | None:
    """Return `None` for the empty paragraphs that start the document and follow each table."""
    return _decode(block.blockFormat().stringProperty(_PLACE))


def space_between(above: Place | None, place: Place, font: QtGui.QFont) -> int:
    """Return the top margin of a paragraph, with room for the boxes that end and begin there."""
    if place.continued:
        return 0
    space = place.gap if above else 0
    if above:
        closed = max(above.cards - place.cards + (place.kind == "call"), 0)
        edges = closed + (above.kind in ("call", "code"))
        edges -= bool(closed and above.kind == "call")  # A bare heading is the whole of its card.
        edges += (above.kind == "prompt") != (place.kind == "prompt")
        if edges or place.kind in ("call", "code") or (place.cards and above.kind != place.kind):
            space = max(space, 2 if "fold" in (above.kind, place.kind) and not edges else PAD)
        space += PAD * edges
    if place.kind == "code":
        return space + _header_height(font) + PAD
    return space + PAD * (place.kind == "call")


def _header_height(font: QtGui.QFont) -> int:
    return QtGui.QFontMetrics(font).height() + PAD


class Row(msgspec.Struct):
    """A paragraph, and the rectangle of the viewport that is level with its text."""

    block: QtGui.QTextBlock
    place: Place
    area: QtCore.QRectF


class Boxes:
    """The boxes that are now on screen in `view`."""

    def __init__(self, view: QtWidgets.QTextEdit) -> None:
        self._view = view
        self._font = view.font()
        self._rows = list(self._visible_rows())

    def button_at(self, point: QtCore.QPointF) -> Row | None:
        """Return the fold, or the code whose Copy button, is at `point`."""
        for row in self._rows:
            if row.place.kind == "fold" and row.area.contains(point):
                return row
            if row.place.starts_code and self._copy_button(row).contains(point):
                return row
        return None

    def paint(self, *, dark: bool, copied: int | None) -> None:
        """Paint the boxes. `copied` is the position of the code that was just copied."""
        line, shade = QtGui.QColor(palette.LINE[dark]), QtGui.QColor(palette.SHADE[dark])
        tint = QtGui.QColor(palette.LINK[dark])
        tint.setAlpha(24)
        with QtGui.QPainter(self._view.viewport()) as painter:
            painter.setRenderHint(QtGui.QPainter.RenderHint.Antialiasing)
            for rows in self._runs(lambda place: place.kind == "prompt"):
                place = rows[0].place
                painter.fillPath(_rounded(_around(rows, place.left - INSET, place.cards)), tint)
            for level in range(max((row.place.cards for row in self._rows), default=0)):
                self._paint_cards(painter, level, line, shade)
            for rows in self._runs(lambda p: p.kind == "code", lambda p: p.starts_code):
                self._paint_code(painter, rows, dark=dark, copied=copied)
            for left in {left for row in self._rows for left in row.place.quotes}:
                self._paint_quotes(painter, left, line)
            for row in self._rows:
                if row.place.kind == "rule":
                    rule = _around([row], row.place.left, row.place.cards)
                    painter.fillRect(_line_across(rule, rule.center().y()), line)

    def _paint_cards(
        self, painter: QtGui.QPainter, level: int, line: QtGui.QColor, shade: QtGui.QColor
    ) -> None:
        def is_heading(place: Place) -> bool:
            return place.kind == "call" and place.cards == level + 1

        for rows in self._runs(lambda place: place.cards > level, is_heading):
            box, last = _around(rows, level * INSET, level), rows[-1].place
            box.adjust(0, 0, 0, PAD * (last.cards - level - 1 + (last.kind == "code")))
            outline = _rounded(box)
            if is_heading(rows[0].place):
                painter.save()
                painter.setClipRect(_around(rows[:1], level * INSET, level))
                painter.fillPath(outline, shade)
                painter.restore()
            painter.strokePath(outline, QtGui.QPen(line))

    def _paint_quotes(self, painter: QtGui.QPainter, left: int, line: QtGui.QColor) -> None:
        for rows in self._runs(lambda place: left in place.quotes):
            bar = _around(rows, left).adjusted(0, PAD - 2, 0, 2 - PAD)
            bar.setWidth(3)
            painter.fillRect(bar, line)

    def _paint_code(
        self, painter: QtGui.QPainter, rows: list[Row], *, dark: bool, copied: int | None
    ) -> None:
        first = rows[0]
        box = _around(rows, first.place.left - INSET, first.place.cards)
        if first.place.starts_code:
            box.setTop(self._header(first).top())
        painter.fillPath(_rounded(box), QtGui.QColor(palette.SHADE[dark]))
        if not first.place.starts_code:
            return
        header, line = self._header(first), QtGui.QColor(palette.LINE[dark])
        line.setAlpha(128)
        painter.fillRect(_line_across(header, header.bottom() - 1), line)
        labels = header.adjusted(INSET, 0, -INSET, 0)
        painter.setFont(self._font)
        painter.setPen(QtGui.QColor(palette.DIM[dark]))
        painter.drawText(labels, _Align.AlignVCenter | _Align.AlignLeft, first.place.language)
        painter.setPen(QtGui.QColor(palette.LINK[dark]))
        label = "Copied" if first.block.position() == copied else "Copy"
        painter.drawText(labels, _Align.AlignVCenter | _Align.AlignRight, label)

    def _header(self, code: Row) -> QtCore.QRectF:
        box = _around([code], code.place.left - INSET, code.place.cards)
        height = _header_height(self._font)
        return QtCore.QRectF(box.left(), box.top() - height, box.width(), height)

    def _copy_button(self, code: Row) -> QtCore.QRectF:
        button = self._header(code)
        width = QtGui.QFontMetrics(self._font).horizontalAdvance("Copied") + 2 * INSET
        button.setLeft(button.right() - width)
        return button

    def _runs(
        self, inside: Callable[[Place], bool], starts: Callable[[Place], bool] = lambda _: False
    ) -> Iterator[list[Row]]:
        """Yield each series of consecutive rows that are `inside`, split where one `starts`."""
        run: list[Row] = []
        for row in self._rows:
            if run and (starts(row.place) or not inside(row.place)):
                yield run
                run = []
            if inside(row.place):
                run.append(row)
        if run:
            yield run

    def _visible_rows(self) -> Iterator[Row]:
        """Yield the rows on screen and one more at each end, so that no box seems to end there."""
        view, document = self._view, self._view.document()
        layout, margin = document.documentLayout(), document.documentMargin()
        left = margin - view.horizontalScrollBar().value()
        scrolled = view.verticalScrollBar().value()
        width, height = view.viewport().width() - 2 * margin, view.viewport().height()
        block = view.cursorForPosition(QtCore.QPoint(0, 0)).block()
        while block.previous().isValid():
            if place_of(block := block.previous()):
                break
        while block.isValid():
            if place := place_of(block):
                text = layout.blockBoundingRect(block)
                top = text.top() - scrolled
                yield Row(block, place, QtCore.QRectF(left, top, width, text.height()))
                if top > height:
                    return
            block = block.next()


def _around(rows: list[Row], left: int, cards: int = 0) -> QtCore.QRectF:
    """Return a padded box around `rows`, which starts at `left` and is inside `cards` cards."""
    box = QtCore.QRectF(rows[0].area)
    box.setBottom(max(row.area.bottom() for row in rows))
    return box.adjusted(left, -PAD, -cards * INSET, PAD)


def _rounded(box: QtCore.QRectF) -> QtGui.QPainterPath:
    # A line is sharp only if it runs through the middle of its pixels.
    path = QtGui.QPainterPath()
    path.addRoundedRect(box.toRect().toRectF().adjusted(0.5, 0.5, -0.5, -0.5), _RADIUS, _RADIUS)
    return path


def _line_across(box: QtCore.QRectF, y: float) -> QtCore.QRectF:
    return QtCore.QRectF(box.left(), round(y), box.width(), 1)
