"""Growing text that is not Markdown: a prompt, thinking, or a tool's arguments, output or result.

The text is stored in chunks, each small enough for one piece. Long text is folded, and then only
three pieces are drawn however long it gets: its first lines, a button, and its last lines. When the
reader opens it, each chunk gets a piece between the button and the last lines.
"""

import re
from functools import partial

import attrs

from llmevents.subscribers.wording import printable
from llmevents.ui.pieces import MAX_CHARACTERS, MAX_LINES, Block, Page, Piece, paragraph
from llmevents.ui.terminal import styled_spans

# Text folds once it has more lines or more characters than this.
_FOLD_LINES, _FOLD_CHARACTERS = 12, 1000
# Folded text shows this much of its start and of its end.
_HEAD_LINES, _HEAD_CHARACTERS = 3, 240
_TAIL_LINES, _TAIL_CHARACTERS = 5, 400
# Text that folds keeps this many chunks, or about 10,000 lines. Beyond that, its middle is dropped.
_MAX_CHUNKS = 250

_FULL = re.compile(rf"(?:.*\n){{{MAX_LINES}}}(?=[\s\S])")


class PlainText:
    """Text that grows at its end.

    Args:
        page: Where its pieces are.
        first: Its first piece, which is already on the page. The others copy its kind and depth.
        folds: Whether to fold it when it is long.
        gap: Whether it has a blank line above it.
    """

    def __init__(self, page: Page, first: Piece, *, folds: bool, gap: bool = False) -> None:
        self._page, self._folds, self.gap = page, folds, gap
        self._head = first
        self._button = page.add_after(Piece("fold", depth=first.depth), first)
        self._tail = page.add_after(attrs.evolve(first), self._button)
        self._head.blocks, self._tail.blocks = self._head_blocks, self._tail_blocks
        self._button.blocks, self._button.toggle = self._button_blocks, self._toggle
        self._head.final = self._button.final = not folds
        self._open = not folds
        self._body: list[Piece] = []  # While the text is open, each chunk has a piece here.
        self._omission: Piece | None = None
        self._chunks: list[str] = []
        self._rest = self._provisional = ""
        self._newlines = self._characters = self._dropped_lines = 0

    def write(self, text: str, *, provisional: str = "") -> None:
        """Append `text`. `provisional` is shown after it, but only until the next write."""
        self.write_styled(printable(text), provisional=printable(provisional))

    def write_styled(self, text: str, *, provisional: str = "") -> None:
        """As `write`, for text that is already printable, apart from the marks of `terminal.py`."""
        self._provisional = provisional
        if not self._characters:
            text = text.lstrip("\n")
        was_short = not self._long
        self._newlines += text.count("\n")
        self._characters += len(text)
        self._rest += text
        while end := _chunk_end(self._rest):
            chunk, self._rest = self._rest[:end], self._rest[end:]
            self._store(chunk)
        if self._long:
            if was_short or not self._chunks:
                self._page.changed(self._head)
            self._page.changed(self._button)
        self._page.changed(self._tail)

    @property
    def can_erase(self) -> bool:
        return self._folds or not self._body

    def erase(self) -> None:
        """Discard the text, except for pieces that are already final."""
        if self._folds:
            self._remove_body()
        self._chunks, self._rest, self._provisional = [], "", ""
        self._newlines = self._characters = self._dropped_lines = 0
        self._redraw()

    def unfold(self) -> None:
        if not self._open:
            self._toggle()

    def close(self) -> None:
        for piece in (self._head, self._button, *self._body, self._tail):
            piece.final = True

    def mark(self, state: str) -> None:
        """Give the pieces the state of their card."""
        for piece in (self._head, *self._body, self._tail):
            piece.state = state

    @property
    def _long(self) -> bool:
        return self._folds and (self._newlines > _FOLD_LINES or self._characters > _FOLD_CHARACTERS)

    def _store(self, chunk: str) -> None:
        if self._open:
            self._show_chunk(chunk)
        if not self._folds:
            return
        self._chunks.append(chunk)
        if len(self._chunks) == 1:
            self._page.changed(self._head)
        if len(self._chunks) > _MAX_CHUNKS:
            self._dropped_lines += self._chunks.pop(_MAX_CHUNKS // 2).count("\n")
            self._dropped_lines = self._dropped_lines or 1
            if self._open:
                self._page.remove(self._body.pop(_MAX_CHUNKS // 2))
                self._show_omission()

    def _show_chunk(self, chunk: str) -> None:
        gap = self.gap and not (self._folds or self._body)
        piece = attrs.evolve(self._tail, blocks=partial(_chunk_blocks, chunk, gap), size=0)
        piece.final = piece.final or not self._folds
        self._body.append(self._page.add(piece, before=self._tail))
        self._page.changed(piece)

    def _show_omission(self) -> None:
        if not self._omission:
            piece = Piece("note", depth=self._head.depth, final=True)
            piece.blocks = lambda: paragraph(f"… {_lines(self._dropped_lines)} not kept")
            self._omission = self._page.add(piece, before=self._body[_MAX_CHUNKS // 2])
        self._page.changed(self._omission)

    def _toggle(self) -> None:
        # A view may still hold the button of a conversation that it has cleared.
        if not self._long or self._button not in self._page.pieces:
            return
        self._open = not self._open
        self._redraw()
        self._remove_body()
        if self._open:
            for chunk in self._chunks:
                self._show_chunk(chunk)
            if self._dropped_lines:
                self._show_omission()

    def _remove_body(self) -> None:
        for piece in filter(None, (*self._body, self._omission)):
            self._page.remove(piece)
        self._body, self._omission = [], None

    def _redraw(self) -> None:
        for piece in (self._head, self._button, self._tail):
            self._page.changed(piece)

    def _ends(self) -> tuple[str, str]:
        """Return the start and the end that folded text shows."""
        start = "".join(self._chunks[:2]) + (self._rest if len(self._chunks) < 2 else "")
        head = "\n".join(start.split("\n", _HEAD_LINES)[:_HEAD_LINES])
        if len(head) > _HEAD_CHARACTERS:
            head = (head[:_HEAD_CHARACTERS].rpartition(" ")[0] or head[:_HEAD_CHARACTERS]) + "…"
        end = ("".join(self._chunks[-2:]) + self._rest + self._provisional).rstrip("\n")
        tail = "\n".join(end.rsplit("\n", _TAIL_LINES)[-_TAIL_LINES:])
        if len(tail) > _TAIL_CHARACTERS:
            tail = tail[-_TAIL_CHARACTERS:]
            tail = "…" + (tail.partition(" ")[2] or tail)
        return head, tail

    def _head_blocks(self) -> list[Block]:
        if self._long and not self._open:
            return _styled(self._ends()[0].rstrip("\n"), gap=self.gap)
        return []

    def _button_blocks(self) -> list[Block]:
        if not self._long:
            return []
        if self._open:
            return paragraph("▾ Show less", gap=self.gap)
        head, tail = self._ends()
        lines = self._newlines + 1 - self._rest.endswith("\n")
        hidden = lines - head.count("\n") - tail.count("\n") - 2
        if hidden > 1:
            return paragraph(f"▸ {hidden:,} more lines")
        return paragraph(f"▸ {max(self._characters - len(head) - len(tail), 1):,} more characters")

    def _tail_blocks(self) -> list[Block]:
        if self._long and not self._open:
            return _styled(self._ends()[1].lstrip("\n"))
        gap = self.gap and not (self._long or self._body)
        return _styled((self._rest + self._provisional).strip("\n"), gap=gap)


def _chunk_end(text: str) -> int:
    """Return the length of the chunk that `text` starts with, or 0 if it may still grow."""
    if text.count("\n") >= MAX_LINES and (full := _FULL.match(text, 0, MAX_CHARACTERS + 1)):
        return full.end()
    if len(text) <= MAX_CHARACTERS:
        return 0
    space = text.rfind(" ", MAX_CHARACTERS - 100, MAX_CHARACTERS)
    return text.rfind("\n", 0, MAX_CHARACTERS) + 1 or space + 1 or MAX_CHARACTERS


def _chunk_blocks(chunk: str, gap: bool) -> list[Block]:
    return [Block("paragraph", styled_spans(chunk.removesuffix("\n")), gap=gap)]


def _styled(text: str, *, gap: bool = False) -> list[Block]:
    return [Block("paragraph", styled_spans(text), gap=gap)] if text else []


def _lines(count: int) -> str:
    return "some text" if count == 1 else f"{count:,} lines"
