"""Writes pieces into a Qt document.

Text is inserted with formats, and never as HTML or Markdown. So nothing that a model writes can
make an image, or have Qt load a file.
"""

import html

from msgspec.structs import replace

from llmevents import Image
from llmevents.ui import palette
from llmevents.ui.pieces import IMAGE_BOX, MAX_IMAGE_PIXELS, Block, Piece, Span, Spans
from llmevents.ui.qt.binding import QtCore, QtGui
from llmevents.ui.qt.boxes import GAP, INSET, PAD, Place, place_of, space_between

# Qt reads U+2028 as a line break within a paragraph. It uses the others to mark objects and frames.
_CHARACTERS = dict.fromkeys([0x0A, 0x0D, 0x2029], 0x2028)
_CHARACTERS |= dict.fromkeys([0xFFFC, 0xFDD0, 0xFDD1], 0xFFFD)
_HEADING_SCALES = (1.6, 1.35, 1.17, 1.05, 1.0, 0.9)
BUTTON = "button:"  # A button is an anchor with this and its label. No link can begin so.
_CODE_SCALE = 0.95
_LEADING, _MARKER_SPACE = 3, 3  # These pixels are added between lines, and after a list's marker.
_MAX_CARDS, _MAX_NESTING = 6, 8  # Deeper text is not indented further, so that it keeps some room.
_ALIGNMENTS = {
    "center": QtCore.Qt.AlignmentFlag.AlignHCenter,
    "right": QtCore.Qt.AlignmentFlag.AlignRight,
}
_PIXEL_SIZE = QtGui.QTextFormat.Property.FontPixelSize.value
_SIZES = (_PIXEL_SIZE, QtGui.QTextFormat.Property.FontPointSize.value)
_Heights = QtGui.QTextBlockFormat.LineHeightTypes


def hide_paragraph(cursor: QtGui.QTextCursor) -> None:
    """Give no height to an empty paragraph that Qt insists on having."""
    flat = QtGui.QTextBlockFormat()
    flat.setLineHeight(0, _Heights.FixedHeight.value)
    cursor.setBlockFormat(flat)
    cursor.setBlockCharFormat(QtGui.QTextCharFormat())


class Writer:
    """Draws pieces in `document`, in one font and for one background.

    Every piece starts with a paragraph break or a table, so writing it leaves the text before it
    unchanged.
    """

    def __init__(self, document: QtGui.QTextDocument, font: QtGui.QFont, *, dark: bool) -> None:
        self.font, self.dark = font, dark
        self._document = document
        self._metrics = QtGui.QFontMetrics(font)
        fixed = QtGui.QFontDatabase.systemFont(QtGui.QFontDatabase.SystemFont.FixedFont)
        self._fixed_families = [fixed.family(), "monospace"]

    def draw(self, piece: Piece, characters_after: int) -> int:
        """Replace the piece in the document, and return its new length in characters."""
        blocks = piece.blocks()
        if not blocks and not piece.size:
            return 0
        start = self._document.characterCount() - 1 - characters_after - piece.size
        cursor = QtGui.QTextCursor(self._document)
        cursor.beginEditBlock()
        try:
            cursor.setPosition(start)
            _remove(cursor, piece.size)
            for index, block in enumerate(blocks):
                self._write_block(cursor, piece, block, index)
            self._respace_next(cursor)
        finally:
            cursor.endEditBlock()
        return self._document.characterCount() - 1 - characters_after - start

    def _write_block(
        self, cursor: QtGui.QTextCursor, piece: Piece, block: Block, index: int
    ) -> None:
        place, base = self._place(piece, block), self._base_format(piece, block)
        marker = "".join(f"{marker} " for marker in block.markers if marker)
        if block.kind in ("paragraph", "heading"):
            self._start_paragraph(cursor, place, base, marker)
            if block.image and not (picture := _picture(block.image)).isNull():
                cursor.insertImage(picture)
            else:
                self._write_spans(cursor, block.spans, base)
            return
        if marker:
            self._start_paragraph(cursor, place, QtGui.QTextCharFormat(), marker)
        place = replace(place, kind=block.kind)
        if block.kind == "table":
            self._write_table(cursor, block, place, base)
            return
        if block.kind == "code":
            place = replace(place, left=place.left + INSET, index=index)
            place = replace(place, continued=block.continued, language=block.language)
        self._start_paragraph(cursor, place, base)
        self._write_spans(cursor, block.spans, base)

    def _place(self, piece: Piece, block: Block) -> Place:
        cards = min(piece.depth + (piece.kind == "call"), _MAX_CARDS)
        left, quotes = INSET * (cards + (piece.kind == "prompt")), []
        for container in block.nesting[:_MAX_NESTING]:
            if container == "quote":
                quotes.append(left)
            left += INSET + 3 if container == "quote" else self._metrics.horizontalAdvance("00. ")
        gap = GAP * block.gap or 2 * any(block.markers)
        if block.kind == "heading" and block.gap:
            gap += GAP // 2
        return Place(piece.kind, cards, left, tuple(quotes), gap)

    def _start_paragraph(
        self, cursor: QtGui.QTextCursor, place: Place, base: QtGui.QTextCharFormat, marker: str = ""
    ) -> None:
        style = QtGui.QTextBlockFormat()
        place.store(style)
        style.setLeftMargin(place.left)
        style.setRightMargin(INSET * (place.cards + (place.kind in ("code", "prompt"))))
        style.setTopMargin(space_between(_place_up_to(cursor.block()), place, self.font))
        style.setLineHeight(_LEADING, _Heights.LineDistanceHeight.value)
        hanging = self._metrics.horizontalAdvance(marker) + _MARKER_SPACE * marker.count(" ")
        style.setTextIndent(-min(hanging, place.left))
        cursor.insertBlock(style, base)
        if marker:
            spaced = QtGui.QTextCharFormat(base)
            spaced.setFontWordSpacing(_MARKER_SPACE)
            cursor.insertText(marker, spaced)

    def _respace_next(self, cursor: QtGui.QTextCursor) -> None:
        """Correct the margin of the paragraph after the cursor, which has a new neighbour."""
        following = cursor.block().next()
        if following.isValid() and (place := place_of(following)) and place.kind != "table":
            style = following.blockFormat()
            space = space_between(_place_up_to(cursor.block()), place, self.font)
            if space != style.topMargin():
                style.setTopMargin(space)
                QtGui.QTextCursor(following).setBlockFormat(style)

    def _write_table(
        self, cursor: QtGui.QTextCursor, block: Block, place: Place, base: QtGui.QTextCharFormat
    ) -> None:
        line = QtGui.QColor(palette.LINE[self.dark])
        grid = QtGui.QTextTableFormat()
        grid.setBorderCollapse(True)
        grid.setBorder(1)
        grid.setBorderStyle(QtGui.QTextFrameFormat.BorderStyle.BorderStyle_Solid)
        grid.setBorderBrush(line)
        grid.setCellSpacing(0)
        grid.setCellPadding(PAD - 1)
        grid.setLeftMargin(place.left)
        grid.setRightMargin(INSET * place.cards)
        grid.setTopMargin(GAP + PAD)  # This leaves room for the end of any box above.
        table = cursor.insertTable(len(block.rows), len(block.rows[0]), grid)
        bold, shaded = QtGui.QTextCharFormat(base), QtGui.QTextTableCellFormat()
        bold.setFontWeight(QtGui.QFont.Weight.Bold)
        shaded.setBackground(QtGui.QColor(palette.SHADE[self.dark]))
        for column, align in enumerate(block.align):
            style = QtGui.QTextBlockFormat()
            place.store(style)
            style.setAlignment(_ALIGNMENTS.get(align, QtCore.Qt.AlignmentFlag.AlignLeft))
            table.cellAt(0, column).setFormat(shaded)
            for number, row in enumerate(block.rows):
                inside = table.cellAt(number, column).firstCursorPosition()
                inside.setBlockFormat(style)
                self._write_spans(inside, row[column], base if number else bold)
        cursor.setPosition(table.lastPosition() + 1)
        hide_paragraph(cursor)

    def _write_spans(
        self, cursor: QtGui.QTextCursor, spans: Spans, base: QtGui.QTextCharFormat
    ) -> None:
        for span in spans:
            plain = not (span.styles or span.link or span.token)
            style = base if plain else self._span_format(span, base)
            cursor.insertText(span.text.translate(_CHARACTERS), style)

    def _base_format(self, piece: Piece, block: Block) -> QtGui.QTextCharFormat:
        style = QtGui.QTextCharFormat()
        quoted = "quote" in block.nesting and block.kind != "code"
        if colour := palette.DIM[self.dark] if quoted else palette.colour(piece, dark=self.dark):
            style.setForeground(QtGui.QColor(colour))
        if piece.kind in palette.BOLD or block.kind == "heading":
            style.setFontWeight(QtGui.QFont.Weight.Bold)
        if piece.kind == "thinking":
            style.setFontItalic(True)
        if block.kind == "heading":
            self._scale(style, _HEADING_SCALES[block.level - 1])
        if piece.kind in palette.MONOSPACE or block.kind == "code":
            style.setFontFamilies(self._fixed_families)
            self._scale(style, _CODE_SCALE)
        return style

    def _span_format(self, span: Span, base: QtGui.QTextCharFormat) -> QtGui.QTextCharFormat:
        style = QtGui.QTextCharFormat(base)
        colour = palette.token_colour(span.token, dark=self.dark)
        if "strong" in span.styles:
            style.setFontWeight(QtGui.QFont.Weight.Bold)
        if "emphasis" in span.styles:
            style.setFontItalic(True)
        if "strike" in span.styles:
            style.setFontStrikeOut(True)
        if "code" in span.styles:
            style.setFontFamilies(self._fixed_families)
            style.setBackground(QtGui.QColor(palette.SHADE[self.dark]))
            if not any(map(base.hasProperty, _SIZES)):  # In a heading, it keeps that size.
                self._scale(style, _CODE_SCALE)
        if "dim" in span.styles:
            colour = palette.DIM[self.dark]
        if span.action:
            style.setAnchor(True)
            style.setAnchorHref(BUTTON + span.text)
            style.setBackground(
                QtGui.QColor(palette.LINE[self.dark]).lighter(100 if self.dark else 125)
            )
        if span.link:
            colour = palette.LINK[self.dark]
            style.setAnchor(True)
            style.setAnchorHref(span.link)
            style.setFontUnderline(True)
            style.setToolTip(f"<nobr>{html.escape(span.link)}</nobr>")  # Qt reads this as HTML.
        if colour:
            style.setForeground(QtGui.QColor(colour))
        return style

    def _scale(self, style: QtGui.QTextCharFormat, scale: float) -> None:
        if self.font.pointSizeF() > 0:
            style.setFontPointSize(self.font.pointSizeF() * scale)
        else:
            style.setProperty(_PIXEL_SIZE, round(self.font.pixelSize() * scale))


def _picture(image: Image) -> QtGui.QImage:
    """It is null if the bytes are not of a plain picture's format, or if it is too large."""
    source = QtCore.QBuffer()
    source.setData(image.data or b"")
    reader = QtGui.QImageReader(source)
    size, box = reader.size(), QtCore.QSize(*IMAGE_BOX)
    if (
        bytes(reader.format().data()) not in (b"png", b"jpeg", b"gif", b"webp")
        or size.width() * size.height() > MAX_IMAGE_PIXELS
    ):
        return QtGui.QImage()
    reader.setScaledSize(
        size.scaled(size.boundedTo(box), QtCore.Qt.AspectRatioMode.KeepAspectRatio)
    )
    return reader.read()


def _place_up_to(block: QtGui.QTextBlock) -> Place | None:
    """Return the place of `block`, or of the paragraph before it if `block` is a hidden one."""
    return place_of(block) or (place_of(block.previous()) if block.position() else None)


def _remove(cursor: QtGui.QTextCursor, characters: int) -> None:
    """Delete `characters` characters after the cursor, keeping its paragraph's format.

    If the cursor's paragraph is empty, Qt gives it the format of the deleted text. This function
    undoes that.
    """
    was_empty = cursor.block().length() == 1
    style, character_style = cursor.blockFormat(), cursor.blockCharFormat()
    cursor.setPosition(cursor.position() + characters, QtGui.QTextCursor.MoveMode.KeepAnchor)
    cursor.removeSelectedText()
    if was_empty and characters:
        cursor.setBlockFormat(style)
        cursor.setBlockCharFormat(character_style)
