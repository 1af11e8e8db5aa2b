"""Cuts a growing Markdown answer into pieces, without changing what it means.

Only the last piece grows. It is cut where the parser says that a new block has begun, or inside a
block that has become too long. The next piece's source then starts with lines that put the parser
back where it was: one for each open quote and list item, then a code fence, a table's header or the
start of a paragraph. Those lines are not shown, except for the header.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from functools import partial

import attrs

from llmevents.subscribers.wording import printable
from llmevents.ui.highlight import Listing, Stretch, prepare_lexers, spans_from
from llmevents.ui.markdown import EARLIER, Container, Leaf, block_of, leaves_of, spans_of
from llmevents.ui.pieces import MAX_CHARACTERS, MAX_LINES, Block, Page, Piece

# A last line like this may yet become a marker, a rule, a fence or part of a table's header.
_AMBIGUOUS_LINE = re.compile(r"[-+*_=#>|:~`\s]*|[>\s]*\d{1,9}[.)]?\s*|[>\s]*(?:```|~~~)[\w+#-]*")
# A paragraph is not cut inside emphasis, code or a link, until it is this many times too long.
_MAX_FULLNESS = 2


@attrs.frozen
class _Start:
    """How a piece follows the one before it.

    Attributes:
        containers: The quotes and items that its first lines open again.
        continued: Its first block is the rest of one that was cut.
        gap: Whether it has a blank line above it. With `None`, the Markdown decides.
    """

    containers: tuple[Container, ...] = ()
    continued: bool = False
    gap: bool | None = None


class Answer:
    """Markdown that grows at its end.

    Args:
        page: Where its pieces are.
        first: Its first piece, which is already on the page.
        defer: Takes work that is to be done later, a step at a time.
        gap: Whether it has a blank line above it.
    """

    def __init__(
        self, page: Page, first: Piece, defer: Callable[[Iterator[None]], None], *, gap: bool
    ) -> None:
        self._page, self._piece, self._defer = page, first, defer
        self._start = _Start(gap=gap)
        self._lines: list[str] = []
        self._line = ""  # This is the last line, whose newline has not arrived yet.
        self._listing: Listing | None = None  # This is the code that the last piece continues.
        # This is true once the piece is full, and more blank lines would change nothing.
        self._skips_blank_lines = False
        first.blocks = self._growing_blocks

    def prepare(self, text: str) -> Iterator[None]:
        """Yield until `text` can be written with no long pause."""
        return prepare_lexers(self._line + text)

    def write(self, text: str) -> None:
        *whole, rest = printable(text).split("\n")
        for line in whole:
            self._extend_line(line)
            self._end_line()
        self._extend_line(rest)
        self._page.changed(self._piece)

    def mark(self, label: str) -> None:
        """Append a citation's label, unless the line is blank, or is code or part of a table."""
        leaves = self._leaves([*self._lines, self._line]) if self._line.strip() else []
        if leaves and leaves[-1].block.kind in ("paragraph", "heading"):
            self.write(label if self._line.endswith(" ") else f" {label}")

    def close(self) -> None:
        lines = [*self._lines, self._line] if self._line else self._lines
        self._finish(lines, self._leaves(lines))

    def _leaves(self, lines: list[str]) -> list[Leaf]:
        return leaves_of(lines, self._start.containers)

    def _extend_line(self, text: str) -> None:
        self._line += text
        while len(self._line) > MAX_CHARACTERS * _MAX_FULLNESS:
            self._break_line()

    def _end_line(self) -> None:
        line, self._line = self._line, ""
        if self._skips_blank_lines and not line.strip():
            return
        self._skips_blank_lines = False
        may_start_block = line[:1].strip() and self._lines and not self._lines[-1].strip()
        self._lines.append(line)
        if not (may_start_block or self._fullness() >= 1):
            return
        leaves = self._leaves(self._lines)
        if len(leaves) > 1:
            self._cut_after(leaves[:-1])
            leaves = self._leaves(self._lines)
        if self._fullness() < 1:
            return
        if not leaves or leaves[-1].end < len(self._lines):
            # Blank lines follow the last block, and one of them means as much as many.
            if not any(line.strip("> \t") for line in self._lines[-2:]):
                self._lines.pop()
                self._skips_blank_lines = not line.strip()
        elif self._can_cut(leaves[-1]):
            self._cut_inside(leaves[-1], self._lines[:-1])
            self._lines.append(line)

    def _fullness(self) -> float:
        """Return the size of the last piece as a fraction of the size limit."""
        own = self._lines[len(self._start.containers) :]
        return max(len(own) / (MAX_LINES + 1), sum(map(len, own)) / MAX_CHARACTERS)

    def _can_cut(self, leaf: Leaf) -> bool:
        """Return whether the last line of `leaf` can start a piece."""
        kind, length = leaf.block.kind, leaf.end - leaf.start
        if kind == "paragraph" and length > 1 + self._start.continued:
            return self._fullness() > _MAX_FULLNESS or _is_closed(leaf.content.rpartition("\n")[0])
        if kind == "code":
            # The last line may be the closing fence, which must not be alone in a piece.
            return leaf.content.count("\n") + 1 + leaf.fenced == length > 1 + leaf.fenced
        return kind == "table" and length > 3

    def _break_line(self) -> None:
        """Move the start of an overlong line into a piece of its own."""
        line = self._line
        leaves = self._leaves([*self._lines, line[:MAX_CHARACTERS]])
        if len(leaves) > 1:
            self._cut_after(leaves[:-1])
        code = bool(leaves) and leaves[-1].block.kind == "code"
        end = _line_end(line, code=code)
        head = [*self._lines, line[:end]]
        leaves = self._leaves(head)
        if not leaves or leaves[-1].end < len(head):
            self._line = line[end:]
            return
        leaf = leaves[-1]
        self._cut_inside(leaf, head, in_line=True)
        if leaf.block.kind == "paragraph":
            self._line = f"{self._lines.pop()} {line[end:]}"
        else:
            self._line = re.sub(r"[^>\s]", " ", leaf.margin) + EARLIER + line[end:]

    def _cut_after(self, leaves: list[Leaf]) -> None:
        last = leaves[-1]
        rest = self._lines[last.end :]
        self._finish(self._lines[: last.end], leaves)
        self._begin(_Start(last.containers), rest)

    def _cut_inside(self, leaf: Leaf, head: list[str], *, in_line: bool = False) -> None:
        """End the piece with `head`, and prepare the next for the rest of `leaf`."""
        kind = leaf.block.kind
        if kind == "code":
            self._listing = self._listing or Listing(leaf.block.language)
            text = _code(self._leaves(head)[-1])
            stretch = self._listing.add(self._piece, text[:-1] if in_line else text)
            self._freeze(head, self._listing, stretch, continues=True)
        else:
            self._freeze(head, None, None, continues=True)
            self._piece.final = True
        opening = head[leaf.start : leaf.start + (2 if kind == "table" else leaf.fenced)]
        if kind == "paragraph":
            opening = [leaf.margin + EARLIER]
        # A marker on the block's first line would start another item.
        margin = re.sub(r"[^>\s]", " ", leaf.margin)
        opening[:1] = [margin + line[len(margin) :] for line in opening[:1]]
        self._begin(_Start(leaf.containers, continued=True), opening)

    def _begin(self, start: _Start, lines: list[str]) -> None:
        self._start, self._skips_blank_lines = start, False
        self._lines = [*(container.opening for container in start.containers), *lines]
        piece = Piece("text", self._growing_blocks, self._piece.depth)
        self._piece = self._page.add_after(piece, self._piece)
        self._page.changed(piece)

    def _finish(self, lines: list[str], leaves: list[Leaf]) -> None:
        """End the piece with `lines`, and with it any code that it continues."""
        listing, self._listing = self._listing, None
        if listing:
            stretch = listing.add(self._piece, _code(leaves[0]) if leaves else "")
            self._freeze(lines, listing, stretch)
            self._defer(listing.settle(self._page))
        else:
            self._freeze(lines, None, None)
            self._piece.final = True

    def _freeze(
        self,
        lines: list[str],
        listing: Listing | None,
        stretch: Stretch | None,
        *,
        continues: bool = False,
    ) -> None:
        self._piece.blocks = partial(
            _blocks, tuple(lines), self._start, listing, stretch, continues=continues
        )
        self._page.changed(self._piece)

    def _growing_blocks(self) -> list[Block]:
        lines = self._lines if _AMBIGUOUS_LINE.fullmatch(self._line) else [*self._lines, self._line]
        return _blocks(tuple(lines), self._start, self._listing, None, growing=True)


def _blocks(
    lines: tuple[str, ...],
    start: _Start,
    listing: Listing | None,
    stretch: Stretch | None,
    *,
    continues: bool = False,
    growing: bool = False,
) -> list[Block]:
    """Read a piece's lines. If there is a `listing`, the first block is part of it."""
    leaves = leaves_of(lines, start.containers)
    growing = growing and bool(leaves) and leaves[-1].end == len(lines)
    if growing and leaves[-1].block.kind == "paragraph":
        # A table's header is a paragraph until the line under it is whole.
        last = leaves[-1]
        if last.content.count("\n|") + last.content.startswith("|") == 1:
            last.content = re.sub(r"(?:\A|\n)\|.*\Z", "", last.content)
        if not (last.content or any(last.block.markers)):
            leaves, growing = leaves[:-1], False
    blocks = []
    for leaf in leaves:
        if leaf.block.kind != "code":
            blocks.append(block_of(leaf, growing=growing and leaf is leaves[-1]))
            continue
        own = listing if listing and not blocks else Listing(leaf.block.language)
        if stretch and own is listing:
            tokens = stretch.tokens
        else:
            own.rest = _code(leaf)
            tokens = own.tokens(own.rest)
        blocks.append(attrs.evolve(leaf.block, spans=spans_from(tokens), source=own.source))
    if blocks:
        gap = blocks[0].gap if start.gap is None else start.gap
        blocks[0].gap = gap and not start.continued
        blocks[0].continued, blocks[-1].continues = start.continued, continues
    return blocks


def _code(leaf: Leaf) -> str:
    return leaf.content.replace(EARLIER, "") + "\n"


def _line_end(line: str, *, code: bool) -> int:
    """Return where to break a long line: after a space, and outside any span if possible."""
    spaces = [space.end() for space in re.finditer(" ", line[:MAX_CHARACTERS])][::-1]
    ends = [end for end in spaces if end > MAX_CHARACTERS // 10] or [MAX_CHARACTERS]
    if code:
        return ends[0]
    # Parsing is slow, so it tries the last space, then a few where the punctuation is paired.
    paired = (end for end in ends[1:] if _looks_paired(line[:end]))
    tries = itertools.chain(ends[:1], itertools.islice(paired, 0, 12, 3))
    return next((end for end in tries if _is_closed(line[:end])), ends[0])


def _looks_paired(text: str) -> bool:
    odd = any(text.count(mark) % 2 for mark in ("**", "`", "~~"))
    return not odd and text.rfind("[") <= text.rfind("]")


def _is_closed(text: str) -> bool:
    """Return whether `text` ends outside any emphasis, code, link or mathematics."""
    if text.count("\\(") > text.count("\\)") or text.count("\\[") > text.count("\\]"):
        return False
    if text.count("$$") % 2:
        return False
    text += " "
    return not re.search(r"[*_~`\[]", text) or spans_of(text) == spans_of(text, growing=True)
