"""Reads Markdown into the blocks and spans that views draw.

Reading has two steps. `leaves_of` finds the blocks and their lines, which is enough to decide where
an answer can be cut. `block_of` then reads the text inside one, when it is to be drawn.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import attrs
from markdown_it.token import Token

from llmevents.subscribers.wording import printable
from llmevents.ui.dialect import MAX_NESTING, PARSER
from llmevents.ui.pieces import Block, Span, Spans, SpanStyle

# This stands for text that an earlier piece shows. A model cannot write it, because control
# characters are replaced first.
EARLIER = "\x01"

_STYLES: dict[str, SpanStyle] = {"strong": "strong", "em": "emphasis", "s": "strike"}
_KINDS: dict[str, Literal["paragraph", "heading", "rule", "code", "table"]] = {
    "paragraph_open": "paragraph",
    "heading_open": "heading",
    "hr": "rule",
    "fence": "code",
    "code_block": "code",
    "table_open": "table",
}
_BARE_ADDRESS = re.compile(r"(https?://[!#-'*-;=?-Z_a-z~]*[\w/=#])", re.ASCII)
_CELL_BORDER = re.compile(r"(?<!\\)\|")


@attrs.define
class Container:
    """A quote or a list item.

    Attributes:
        opening: A line that opens it again, with an empty heading as its content.
        number: Its number, if it is an item of a numbered list.
        shown: Whether a leaf already has its marker.
    """

    kind: Literal["quote", "item"]
    opening: str
    number: int | None = None
    shown: bool = False


@attrs.define
class Leaf:
    """A block that holds no others. It covers the lines from `start` up to `end`.

    Attributes:
        block: The block, without its spans and rows.
        margin: What precedes it on its first line.
        content: Its text, or for a table, the text of each cell.
    """

    block: Block
    start: int
    end: int
    containers: tuple[Container, ...]
    margin: str = ""
    fenced: bool = False
    content: str = ""
    cells: list[list[str]] = attrs.Factory(list)


def leaves_of(lines: Sequence[str], reopened: Sequence[Container] = ()) -> list[Leaf]:
    """Return the leaves of `lines`, whose first lines are the openings of `reopened`."""
    tokens: list[Token] = []
    margins: dict[tuple[int, int], str] = {}
    PARSER.block.parse("\n".join(lines) + "\n", PARSER, {"margins": margins}, tokens)
    if any(token.level >= MAX_NESTING - 1 for token in tokens):
        text = "\n".join(lines[len(reopened) :])
        return [Leaf(Block("paragraph", gap=True), len(reopened), len(lines), (), content=text)]
    leaves: list[Leaf] = []
    inside: list[Container] = []

    def add(block: Block, start: int, end: int) -> Leaf:
        block.nesting = tuple(container.kind for container in inside)
        block.markers = tuple(map(_take_marker, inside))
        after_blank = start > 0 and not lines[start - 1].strip("> \t")
        block.gap = after_blank or "item" not in block.nesting
        leaves.append(leaf := Leaf(block, start, end, tuple(inside)))
        return leaf

    for index, token in enumerate(tokens):
        start, end = token.map or (0, 0)
        if token.type in ("list_item_open", "blockquote_open"):
            margin = margins.get((start, token.level + 1))
            container = Container("quote", lines[start] if margin is None else f"{margin}#")
            if token.tag == "li":
                container.kind, container.number = "item", int(token.info) if token.info else None
                if start < len(reopened) and len(inside) < len(reopened):
                    container.number, container.shown = reopened[len(inside)].number, True
            inside.append(container)
            if tokens[index + 1].nesting < 0:  # An empty item still shows its marker.
                add(Block("paragraph"), start, start + 1)
        elif token.type in ("list_item_close", "blockquote_close"):
            inside.pop()
        elif kind := _KINDS.get(token.type):
            leaf = add(Block(kind), start, end)
            leaf.margin, leaf.fenced = margins[start, token.level], token.type == "fence"
            leaf.content = token.content.removesuffix("\n")
            leaf.block.level = int(token.tag[1]) if kind == "heading" else 0
            leaf.block.language = "".join(token.info.split()[:1])[:40]
        elif token.type == "tr_open":
            leaves[-1].cells.append([])
        elif token.type == "th_open":
            leaves[-1].block.align += (str(token.attrs.get("style", "left")).rpartition(":")[2],)
        elif token.type == "inline" and leaves[-1].cells:
            _add_cell(leaves[-1], token.content, lines[start])
        elif token.type == "inline":
            leaves[-1].content = token.content
    return [leaf for leaf in leaves if leaf.start >= len(reopened)]


def _take_marker(container: Container) -> str:
    shown, container.shown = container.shown, True
    if shown or container.kind == "quote":
        return ""
    return "•" if container.number is None else f"{container.number}."


def _add_cell(table: Leaf, text: str, line: str) -> None:
    """Add a cell to the last row. The last column also gets the cells that the parser drops.

    An unescaped `|`, as in a code span, makes more cells than the header has.
    """
    row = table.cells[-1]
    if len(table.cells) > 1 and len(row) == len(table.block.align) - 1:
        cells = _CELL_BORDER.split(line.lstrip("> \t").rstrip().removeprefix("|").removesuffix("|"))
        if len(cells) > len(row) + 1:
            text = "|".join(cells[len(row) :]).strip().replace("\\|", "|")
    row.append(text)


def block_of(leaf: Leaf, *, growing: bool = False) -> Block:
    """Return the block of a leaf that is not code. `growing` means that more text may follow."""
    block = leaf.block
    if block.kind != "table":
        return attrs.evolve(block, spans=spans_of(leaf.content, growing=growing))
    last = leaf.cells[-1]
    rows = [tuple(spans_of(c, growing=growing and row is last) for c in row) for row in leaf.cells]
    return attrs.evolve(block, rows=tuple(rows))


def spans_of(text: str, *, growing: bool = False) -> Spans:
    """Read inline Markdown."""
    if text.startswith(EARLIER):
        text = text[1:].lstrip()
    text = text.replace(EARLIER, "")
    tokens: list[Token] = []
    env: dict[str, Any] = {"growing": growing}
    PARSER.inline.parse(text.rstrip("*~\\") if growing else text, PARSER, env, tokens)
    spans: list[Span] = []
    for span in _styled(tokens):
        if spans and (spans[-1].styles, spans[-1].link) == (span.styles, span.link):
            span = attrs.evolve(span, text=spans.pop().text + span.text)
        spans.append(span)
    return tuple(spans)


def _styled(tokens: list[Token]) -> Iterator[Span]:
    styles: list[SpanStyle] = []
    link = None
    for token in tokens:
        name, _, side = token.type.rpartition("_")
        # Control characters are replaced again, because an entity such as `&#x202e;` makes one.
        text = "\n" if token.type.endswith("break") else printable(token.content)
        if name == "link":
            link = str(token.attrs["href"]) if side == "open" else None
        elif name in _STYLES and side == "open":
            styles.append(_STYLES[name])
        elif name in _STYLES:
            styles.remove(_STYLES[name])
        elif token.type == "code_inline" and text:
            yield Span(text, frozenset([*styles, "code"]), link)
        else:
            for index, part in enumerate([text] if link else _BARE_ADDRESS.split(text)):
                if part:
                    yield Span(part, frozenset(styles), part if index % 2 else link)
