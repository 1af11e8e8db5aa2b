"""Renders a piece as a fragment of Qt rich text."""

import re
from collections.abc import Iterator

from PySide6.QtGui import (
    QColor,
    QFont,
    QFontDatabase,
    QPalette,
    QTextBlock,
    QTextBlockFormat,
    QTextCharFormat,
    QTextCursor,
    QTextDocument,
    QTextDocumentFragment,
    QTextFormat,
    QTextFrameFormat,
    QTextTable,
)

from llmevents.subscribers.wording import printable
from llmevents.ui import palette
from llmevents.ui.pieces import Piece
from llmevents.ui.tk_text import closes_fence, opens_fence

_GAP = 10
_REFERENCE = re.compile(r"^([ >]*)(?=\[[^\]]+\]:)")
_BREAK = "\u2028"  # Qt reads this as a line break within a paragraph.
_OBJECT = "\ufffc"  # This character stands for an image in a document's text.
# Qt uses these characters to mark objects and frames, so they are replaced in a piece's text.
_RESERVED = dict.fromkeys([0xFFFC, 0xFDD0, 0xFDD1], 0xFFFD)
_FEATURES = (
    QTextDocument.MarkdownFeature.MarkdownDialectGitHub
    | QTextDocument.MarkdownFeature.MarkdownNoHTML
)


def fragment_of(piece: Piece, font: QFont, colours: QPalette) -> QTextDocumentFragment:
    """Render `piece` as a fragment to insert into the view's document.

    The fragment starts with a paragraph break, so inserting it does not change the paragraph
    before.
    """
    scratch, text = QTextDocument(), piece.text.translate(_RESERVED)
    scratch.setDefaultFont(font)
    if piece.kind == "text":
        # Qt merges a fragment's first paragraph into the one at the insertion point. So the text
        # starts with a dummy paragraph, "x", whose letter the selection below leaves out.
        scratch.setMarkdown("\n".join(["x", "", *_keeping_lines(text)]), _FEATURES)
        _trim_breaks(scratch)
        _sanitize(scratch)
        _style_markdown(scratch, piece, font, colours)
    else:
        _write_plain(scratch, piece, text, font, dark=colours.base().color().lightness() < 128)
    cursor = QTextCursor(scratch)
    cursor.setPosition(1)
    cursor.movePosition(QTextCursor.MoveOperation.End, QTextCursor.MoveMode.KeepAnchor)
    return cursor.selection()


def _keeping_lines(markdown: str) -> Iterator[str]:
    """Yield the lines of `markdown`, changed so that Qt keeps line breaks and link references.

    Qt joins the lines of a paragraph, which would spoil a poem, so explicit breaks are added. It
    also hides the definition of a link reference, whose link may be in another piece, so the
    definition is escaped. Code blocks are left as they are.
    """
    fence, lines = "", markdown.split("\n")
    for line, following in zip(lines, [*lines[1:], ""], strict=True):
        if fence:
            fence = "" if closes_fence(line, fence) else fence
        elif opening := opens_fence(line):
            fence = opening[1]
        else:
            line = _REFERENCE.sub(r"\1\\", line)
            if following.strip() and "|" not in line and any(map(str.isalnum, line)):
                line = f"{line.rstrip()} {_BREAK}"
        yield line


def _trim_breaks(document: QTextDocument) -> None:
    """Remove the spaces around each added line break, and any break that ends a paragraph."""
    found = document.find(f" {_BREAK}")
    while not found.isNull():
        found.insertText("" if found.atBlockEnd() else _BREAK)
        if document.characterAt(found.position()) == " ":
            found.deleteChar()
        found = document.find(f" {_BREAK}", found)


def _write_plain(
    document: QTextDocument, piece: Piece, text: str, font: QFont, *, dark: bool
) -> None:
    block, characters = QTextBlockFormat(), QTextCharFormat()
    block.setTopMargin(_GAP * piece.gap)
    characters.setForeground(QColor(palette.colours(dark=dark)[piece.kind]))
    characters.setFontItalic(piece.kind == "thinking")
    if piece.kind in palette.BOLD:
        characters.setFontWeight(QFont.Weight.Bold)
    if piece.kind == "arguments":
        block.setLeftMargin(18)
        characters.merge(_fixed_width(font))
    cursor = QTextCursor(document)
    cursor.insertText("x")
    cursor.insertBlock(block, characters)
    cursor.insertText(text.replace("\n", _BREAK), characters)


def _sanitize(document: QTextDocument) -> None:
    """Replace each image with its name, and each control character with a visible one.

    The view must not load images. Control characters were replaced before parsing, but an entity
    such as `&#x202e;` produces a new one.
    """
    image = document.find(_OBJECT)
    while not image.isNull():
        name = image.charFormat().toImageFormat().name().replace(_OBJECT, "")
        image.insertText(f"[image: {name}]", QTextCharFormat())
        image = document.find(_OBJECT, image)
    for character in set(document.toRawText()):
        if (visible := printable(character)) != character:
            while not (found := document.find(character)).isNull():
                found.insertText(visible)


def _style_markdown(document: QTextDocument, piece: Piece, font: QFont, colours: QPalette) -> None:
    shade = QColor(128, 128, 128, 32)
    was_code = False
    for number, block in enumerate(_blocks(document)):
        cursor, style = QTextCursor(block), block.blockFormat()
        is_code = style.hasProperty(QTextFormat.Property.BlockCodeLanguage)
        if is_code:
            style.setBackground(shade)
            style.setNonBreakableLines(False)
            cursor.movePosition(
                QTextCursor.MoveOperation.EndOfBlock, QTextCursor.MoveMode.KeepAnchor
            )
            cursor.mergeCharFormat(_fixed_width(font))
        joined = (is_code and was_code) or block.textList() or not block.length() > 1
        style.setTopMargin(_GAP * (piece.gap if number == 0 else not joined))
        if cursor.currentTable():
            style.setTopMargin(0)
        style.setBottomMargin(0)
        cursor.setBlockFormat(style)
        was_code = is_code
    for table in document.rootFrame().childFrames():
        if isinstance(table, QTextTable):
            grid = table.format()
            grid.setBorderCollapse(True)
            grid.setBorder(1)
            grid.setBorderStyle(QTextFrameFormat.BorderStyle.BorderStyle_Solid)
            grid.setBorderBrush(colours.mid())
            grid.setCellPadding(4)
            grid.setTopMargin(_GAP)
            table.setFormat(grid)


def _fixed_width(font: QFont) -> QTextCharFormat:
    style = QTextCharFormat()
    fixed = QFontDatabase.systemFont(QFontDatabase.SystemFont.FixedFont)
    style.setFontFamilies([fixed.family(), "monospace"])
    if font.pointSizeF() > 0:
        style.setFontPointSize(font.pointSizeF())
    return style


def _blocks(document: QTextDocument) -> Iterator[QTextBlock]:
    """Yield every paragraph except the first, which is the dummy that `fragment_of` adds."""
    block = document.begin()
    while (block := block.next()).isValid():
        yield block
