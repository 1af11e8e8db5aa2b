"""One level of a transcript: the main conversation, or that of a sub-agent inside a tool card."""

import itertools
from collections.abc import Iterator, Sequence
from time import monotonic

from llmevents.jsonvalue import dumps
from llmevents.message import File, Image, Message, Text, ToolCall, ToolResult
from llmevents.ui.cards import Card
from llmevents.ui.pieces import Kind, Page, Piece, in_steps, paragraph
from llmevents.ui.plain import PlainText

_MAX_CALLS = 1000  # Only this many of the latest calls can still be matched with their results.
_DOTS = ("●··", "·●·", "··●", "·●·")


class Conversation:
    """Adds pieces at the end of one conversation, and remembers what it has already shown.

    Args:
        page: Where the pieces go.
        folds: Whether long text is folded.
        card: The card that this conversation is inside.
    """

    def __init__(self, page: Page, *, folds: bool, card: Card | None = None) -> None:
        self._page, self._folds, self._card = page, folds, card
        self._blank = True
        # This has the latest card for each call's id, or `None` once its result has been shown.
        self._calls: dict[str, Card | None] = {}
        # These are the messages that await a whole answer, after the reply that they follow.
        self._unanswered: list[Message] = []

    @property
    def nested(self) -> bool:
        return self._card is not None

    def add(self, kind: Kind) -> tuple[Piece, bool]:
        """Append an empty piece. Return it, and whether it needs a blank line above it."""
        # A card's own text always precedes a sub-agent's.
        gap, self._blank = not self._blank or self.nested, False
        return self._append(kind), gap

    def _append(self, kind: Kind) -> Piece:
        # A call that its run does not wait for may outlive its card.
        if self._card and not self._card.settled:
            piece = Piece(kind, depth=self._card.heading.depth + 1)
            return self._page.add(piece, before=self._card.place_for_agent())
        return self._page.add(Piece(kind))

    def add_text(self, kind: Kind, *, folds: bool = False, gap: bool = True) -> PlainText:
        piece, follows = self.add(kind)
        return PlainText(self._page, piece, folds=folds and self._folds, gap=gap and follows)

    def add_line(self, kind: Kind, line: str, *, gap: bool = True) -> None:
        text = self.add_text(kind, gap=gap)
        text.write(line)
        text.close()

    def add_waiting(self) -> Piece:
        """Append the piece that moves until a reply's first token. The caller removes it."""
        piece, gap = self._append("waiting"), not self._blank
        piece.blocks = lambda: paragraph(_DOTS[int(monotonic() * 4) % len(_DOTS)], gap=gap)
        self._page.moving[piece] = None
        self._page.changed(piece)
        return piece

    def add_card(self, id: str, name: str) -> Card:
        heading, gap = self.add("call")
        card = Card(self._page, heading, name, folds=self._folds, gap=gap)
        self._remember(id, card)
        return card

    def waiting_card(self, id: str) -> Card | None:
        card = self._calls.get(id)
        return card if card and not card.settled and card.heading.state == "waiting" else None

    def note_result(self, id: str) -> None:
        """Record that a call's result has been shown, so that a request does not repeat it."""
        self._remember(id, None)

    def _remember(self, id: str, card: Card | None) -> None:
        self._calls.pop(id, None)
        self._calls[id] = card
        if len(self._calls) > _MAX_CALLS:
            del self._calls[next(iter(self._calls))]

    def unseen(self, messages: Sequence[Message]) -> list[Message]:
        """Return what follows the last reply in `messages`, less what an earlier attempt showed."""
        latest: list[Message] = []
        for message in reversed(messages):
            if message.role != "system":
                latest.append(message)
            if message.role == "assistant":
                break
        latest.reverse()
        pairs = zip(latest, self._unanswered, strict=False)
        seen = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        self._unanswered = latest
        return [message for message in latest[seen:] if message.role != "assistant"]

    def note_answer(self) -> None:
        """Record a whole answer. The same prompt after that is a new question."""
        self._unanswered = []

    def show_input(self, message: Message, *, prompts: bool) -> Iterator[None]:
        """Show a user's message or tool results. Without `prompts`, only cards' states change."""
        for result in (part for part in message.parts if isinstance(part, ToolResult)):
            card = self.waiting_card(result.call_id)
            if not card and prompts and self._calls.get(result.call_id, True):
                card = self.add_card(result.call_id, result.name)
            if card:
                self.note_result(result.call_id)
                state = "error" if result.is_error else "ok"
                yield from card.finish(state, result if prompts else None)
        shown = [part for part in message.parts if isinstance(part, Text | Image | File)]
        if prompts and shown and message.role == "user":
            words = (p.text if isinstance(p, Text) else f"[{p.type}]" for p in shown)
            text = self.add_text("note", folds=True) if self.nested else self.add_text("prompt")
            label = "Prompt: " if self.nested else "You: "
            yield from in_steps(text.write, label + "\n".join(words))
            text.close()


def argument_text(call: ToolCall) -> str:
    """Return the text to show for a call whose deltas were not seen."""
    return dumps(call.arguments) if call.arguments else call.raw_arguments
