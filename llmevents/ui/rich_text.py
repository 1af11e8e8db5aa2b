"""Renders a piece as lines of Rich segments, for the Rich and Textual views."""

import functools
from typing import ClassVar

from markdown_it import MarkdownIt
from markdown_it.token import Token
from pygments.lexers import get_all_lexers  # type: ignore[import-untyped, unused-ignore]
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.markdown import CodeBlock, Heading, Markdown, MarkdownElement, TableElement
from rich.padding import Padding
from rich.segment import Segment
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text
from rich.theme import Theme

from llmevents.subscribers.wording import printable
from llmevents.ui.pieces import Kind, Piece

Line = list[Segment]

_STYLES: dict[Kind, str] = {
    "prompt": "bold bright_blue",
    "thinking": "dim italic",
    "call": "bold cyan",
    "arguments": "cyan",
    "note": "dim",
    "warning": "bold yellow",
    "error": "bold red",
}

# Headings, quotes and links get no colour. Colour marks notices and tool calls, and a coloured
# heading could be mistaken for an error.
_THEME = Theme(
    {f"markdown.h{level}": "bold underline" if level < 3 else "bold" for level in range(1, 7)}
    | {"markdown.block_quote": "italic", "markdown.link": "none", "markdown.link_url": "underline"}
    | {"markdown.code": "bold cyan"},
    inherit=False,
)

# Rich's own parser would drop HTML, which is to be shown as written.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])
# With "reference" enabled, a link's definition would vanish if the link were in another piece.
_PARSER.disable(["image", "reference"])
_MAX_LEVEL = _PARSER.options["maxNesting"] - 1  # The parser drops anything that is nested deeper.
_MIN_COLUMN = 4  # The terminal cells needed for one table column, or one level of indentation.

_code_theme = functools.cache(Syntax.get_theme)


@functools.cache
def _languages() -> frozenset[str]:
    return frozenset(name for _, names, *_ in get_all_lexers(plugins=False) for name in names)


class _Heading(Heading):
    """A heading that is aligned left, with no border."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        self.text.justify = "left"
        yield self.text


class _Code(CodeBlock):
    """A code block with no padding above or below, so that the pieces of a long one join up."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        # Given a name that is not built in, Pygments would search every installed package.
        language = self.lexer_name if self.lexer_name.lower() in _languages() else "text"
        code = str(self.text).rstrip()
        # Rendering the `Syntax` itself would lay out each line separately, which is slower.
        theme = _code_theme(self.theme)
        text = Syntax(code, language, theme=theme, word_wrap=True).highlight(code.expandtabs(4))
        text.remove_suffix("\n")
        yield Padding(text, (0, 1), style=theme.get_background_style())


class _Table(TableElement):
    """A table that wraps a word that is wider than its column. Rich would truncate the word."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            if isinstance(table, Table):
                for column in table.columns:
                    column.overflow = "fold"
            yield table


class _Markdown(Markdown):
    """Rich's Markdown renderer, applied to tokens that `_PARSER` has already produced."""

    elements: ClassVar[dict[str, type[MarkdownElement]]] = Markdown.elements | {
        "heading_open": _Heading,
        "fence": _Code,
        "code_block": _Code,
        "table_open": _Table,
    }

    def __init__(self, tokens: list[Token]) -> None:
        # Without hyperlinks, Rich prints each link's address, so a label cannot disguise it.
        super().__init__("", hyperlinks=False)
        self.parsed = tokens
        for token in tokens:
            for child in token.children or ():
                if child.type == "softbreak":  # Keep the model's line breaks, as in a poem.
                    child.type = "hardbreak"


def lines_of(piece: Piece, console: Console, width: int) -> list[Line]:
    """Render `piece` at `width` cells, with a blank line first if the piece asks for a gap."""
    if not piece.text:
        return []
    options = console.options.update(width=width, height=None, highlight=False, markup=False)
    with console.use_theme(_THEME):
        lines = console.render_lines(_renderable(piece, width), options, pad=False)
    if piece.kind == "text":
        # Control characters are replaced a second time, because parsing has turned entities such as
        # `&#x202e;` into characters.
        lines = [[Segment(printable(part.text), part.style) for part in line] for line in lines]
        while lines and _is_margin(lines[0]):
            del lines[0]
        while lines and _is_margin(lines[-1]):
            del lines[-1]
    return [[], *lines] if piece.gap else lines


def _renderable(piece: Piece, width: int) -> RenderableType:
    if piece.kind == "text":
        tokens = _PARSER.parse(piece.text)
        return _Markdown(tokens) if _fits(tokens, width) else Text(piece.text)
    text = Text(piece.text, _STYLES[piece.kind])
    return Padding(text, (0, 0, 0, 2), expand=False) if piece.kind == "arguments" else text


def _fits(tokens: list[Token], width: int) -> bool:
    """Return whether Rich can render these tokens at `width` without losing text.

    Rich leaves out content that is nested too deeply, and table columns that it has no room for.
    """
    depth = max((token.level for token in tokens), default=0)
    columns = sum(token.type == "th_open" for token in tokens)
    return depth < _MAX_LEVEL and max(depth, columns + 1) * _MIN_COLUMN < width


def _is_margin(line: Line) -> bool:
    return not any(part.text.strip() or (part.style and part.style.bgcolor) for part in line)
