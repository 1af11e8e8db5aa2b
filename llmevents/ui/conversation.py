"""One level of a layout: the main conversation, or that of a sub-agent inside a tool card."""

from collections.abc import Iterator
from time import monotonic

from llmevents import File, Image, Message, Text, ToolCall
from llmevents.helpers import dumps
from llmevents.ui.cards import Card
from llmevents.ui.pieces import Block, Kind, Page, Piece, in_steps, paragraph
from llmevents.ui.plain import PlainText
from llmevents.ui.shapes import image_block

_DOTS = ("●··", "·●·", "··●", "·●·")


class Conversation:
    """Adds pieces at the end of one conversation.

    Args:
        page: Where the pieces go.
        folds: Whether long text is folded.
        card: The card that this conversation is inside.
    """

    def __init__(self, page: Page, *, folds: bool, card: Card | None = None) -> None:
        self._page, self._folds, self._card = page, folds, card
        self._blank = True

    @property
    def nested(self) -> bool:
        return self._card is not None

    def add(self, kind: Kind) -> tuple[Piece, bool]:
        """Append an empty piece. Return it, and whether it needs a blank line above it."""
        # A card's own text always precedes a sub-agent's.
        gap, self._blank = not self._blank or self.nested, False
        return self._append(kind), gap

    def _append(self, kind: Kind) -> Piece:
        # In a log, a call may outlive its card.
        if self._card and not self._card.settled:
            piece = Piece(kind, depth=self._card.heading.depth + 1)
            return self._page.add(piece, before=self._card.place_for_agent())
        return self._page.add(Piece(kind))

    def add_text(self, kind: Kind, *, folds: bool = False, gap: bool = True) -> PlainText:
        piece, follows = self.add(kind)
        return PlainText(self._page, piece, folds=folds and self._folds, gap=gap and follows)

    def add_line(self, kind: Kind, line: str, *, gap: bool = True) -> PlainText:
        text = self.add_text(kind, gap=gap)
        text.write(line)
        text.close()
        return text

    def add_waiting(self) -> Piece:
        """Append the piece that moves until a reply's first token. The caller removes it."""
        piece, gap = self._append("waiting"), not self._blank
        piece.blocks = lambda: paragraph(_DOTS[int(monotonic() * 4) % len(_DOTS)], gap=gap)
        self._page.moving[piece] = None
        self._page.changed(piece)
        return piece

    def add_card(self, name: str) -> Card:
        heading, gap = self.add("call")
        return Card(self._page, heading, name, folds=self._folds, gap=gap)

    def show_prompt(
        self, message: Message, *, is_users: bool, added: list[PlainText]
    ) -> Iterator[None]:
        """Show a request's message. Unless it `is_users`, an agent or the application wrote it."""
        if shown := [part for part in message.parts if isinstance(part, Text | Image | File)]:
            images = [part for part in shown if isinstance(part, Image)]
            words = (_words_for(part) for part in shown if not isinstance(part, Image))
            text = self.add_text("prompt") if is_users else self.add_text("note", folds=True)
            yield from in_steps(
                text.write, ("You: " if is_users else "Prompt: ") + "\n".join(words)
            )
            text.close()
            added += [] if is_users else [text]
            for image in images:
                self.add_blocks([image_block(image)])

    def add_blocks(self, blocks: list[Block]) -> None:
        piece, blocks[0].gap = self.add("text")
        piece.blocks, piece.final = lambda: blocks, True
        self._page.changed(piece)


def _words_for(part: Text | File) -> str:
    return part.text if isinstance(part, Text) else f"[{part.name or part.type}]"


def argument_text(call: ToolCall) -> str:
    """Return the text to show for a call whose deltas were not seen."""
    return dumps(call.arguments) if call.arguments else call.raw_arguments
