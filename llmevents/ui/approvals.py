"""The Allow and Deny buttons of the cards that are asking."""

from collections.abc import Callable
from functools import partial

from llmevents import ApprovalStart
from llmevents.subscribers import wording
from llmevents.ui.cards import Card
from llmevents.ui.pieces import Page, Piece, Span

Decide = Callable[[str, int, bool], object]


class Approvals:
    """Without `decide`, a card shows only why it asks. `keys` are those of Allow and of Deny."""

    def __init__(self, page: Page, decide: Decide | None) -> None:
        self.keys: tuple[str, str] | None = None
        self._page, self._decide = page, decide
        self._rows: dict[tuple[str, int], Piece] = {}

    @property
    def waiting(self) -> list[tuple[str, int]]:
        """The run's id and the index of each, from the top of the page down."""
        rows = {piece: key for key, piece in self._rows.items()}
        return [rows[piece] for piece in self._page.pieces if piece in rows] if rows else []

    def add(self, event: ApprovalStart, card: Card) -> None:
        key = event.stream_id, event.index
        self._rows[key] = card.show_buttons(partial(self._spans, key, event.reason))
        self._redraw()

    def remove(self, run_id: str, index: int) -> None:
        if self._rows.pop((run_id, index), None):
            self._redraw()

    def clear(self) -> None:
        self._rows.clear()

    def answer(self, allowed: bool) -> None:
        """Decide the first one."""
        if self._decide and (waiting := self.waiting):
            self._decide(*waiting[0], allowed)

    def _redraw(self) -> None:
        for piece in self._rows.values():
            if not piece.final:
                self._page.changed(piece)

    def _spans(self, key: tuple[str, int], reason: str | None) -> tuple[Span, ...]:
        why, spans = Span(wording.one_line((reason or "")[:500])), []
        if self._decide is None:
            return (why,)
        keys = self.keys if self.keys and self.waiting[:1] == [key] else ("", "")
        for label, shortcut in zip(("Allow", "Deny"), keys, strict=True):
            action = partial(self._decide, *key, label == "Allow")
            spans.append(Span(f" {label} ", frozenset(["strong"]), action=action))
            spans.append(Span(f" {shortcut}  ", frozenset(["dim"])))
        return (*spans, why)
