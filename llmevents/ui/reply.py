"""Shows the events of one model call."""

from collections.abc import Callable, Iterator

from llmevents import Citation, Message, StopReason, ToolCall
from llmevents import events as ev
from llmevents.subscribers import wording
from llmevents.ui.answer import Answer
from llmevents.ui.cards import Card
from llmevents.ui.conversation import Conversation, argument_text
from llmevents.ui.failures import plain_retry
from llmevents.ui.pieces import Kind, Page, Piece, in_steps
from llmevents.ui.plain import PlainText


class Reply:
    """The display state of one stream that has not ended.

    Attributes:
        prompts: What its request added, other than the user's words.
        cards: The cards of its tool calls, by block.
    """

    def __init__(
        self, page: Page, conversation: Conversation, defer: Callable[[Iterator[None]], None]
    ) -> None:
        self.conversation = conversation
        self.prompts: list[PlainText] = []
        self.cards: dict[int, Card] = {}
        self._page, self._defer = page, defer
        self._waiting: Piece | None = None
        self._prose: PlainText | Answer | None = None  # This is the open thinking or answer.
        self._open_calls: dict[int, Card] = {}
        self._sources: dict[str, int] = {}  # This numbers each cited source by its label.
        self._open_text: int | None = None
        self._last_text: int | None = None
        self._in_commentary = False
        self._cited: dict[int, None] = {}  # These numbers are shown when the open text ends.

    def wait(self) -> None:
        """Show that the first token is awaited."""
        self._waiting = self.conversation.add_waiting()

    def apply(self, event: ev.Event) -> Iterator[None]:
        """Show an event from between the start and the end, yielding after each small step."""
        match event:
            case ev.ThinkingDelta():
                yield from self._write_thinking(event.delta)
            case ev.ThinkingEnd() if self._prose:
                self._end_prose()
            case ev.TextStart():
                if event.commentary or self._in_commentary:
                    self._end_prose()
                self._open_text, self._in_commentary = event.block, event.commentary
            case ev.TextDelta():
                yield from self._write_answer(event.delta)
            case ev.TextEnd():
                self._open_text, self._last_text = None, event.block
                self._mark_cited()
            case ev.CitationAdded():
                self._cite(event.citation, event.block)
            case ev.ToolCallStart():
                self._open_calls[event.block] = self._add_card(event.block, event.name)
            case ev.ToolCallDelta() if event.block in self._open_calls:
                yield from in_steps(self._open_calls[event.block].arguments.write, event.delta)
            case ev.ToolCallEnd() if event.block in self._open_calls:
                lines = self._open_calls.pop(event.block).arguments
                yield from in_steps(lines.write, lines.restart(event) or "")
                lines.close(complete=event.complete, arguments=event.call.arguments)
            case ev.ToolCallEnd():
                yield from self._show_call(event.block, event.call)
            case ev.PartAdded():
                self._end_prose()
                self.conversation.add_line("note", wording.part_label(event.part))
            case ev.Retry():
                self._end_prose()
                self.conversation.add_line("warning", plain_retry(event))
                self.wait()

    def end(self, message: Message, line: str | None) -> PlainText | None:
        """Show the sources, then `line`, which says how the reply ended. Return that line."""
        self._end_prose()
        if message.stop_reason and not message.complete:
            # The calls of a reply that is not whole are never run.
            for card in self.cards.values():
                card.close("cancelled" if message.stop_reason == StopReason.CANCELLED else "error")
        for label, number in self._sources.items():
            self.conversation.add_line("note", f"[{number}] {label}", gap=number == 1)
        kind: Kind = "error" if message.error else "note" if message.complete else "warning"
        return self.conversation.add_line(kind, line) if line else None

    def _write_thinking(self, text: str) -> Iterator[None]:
        if not isinstance(self._prose, PlainText):
            self._end_prose()
            self._prose = self.conversation.add_text("thinking", folds=True)
            self._prose.write("Thinking: ")
        return in_steps(self._prose.write, text)

    def _write_answer(self, text: str) -> Iterator[None]:
        # Citations can split one sentence over several text blocks, so those share an answer.
        if not isinstance(self._prose, Answer):
            self._end_prose()
            piece, gap = self.conversation.add("text")
            self._prose = Answer(self._page, piece, self._defer, gap=gap)
        yield from self._prose.prepare(text)
        yield from in_steps(self._prose.write, text)

    def _add_card(self, block: int, name: str) -> Card:
        self._end_prose()
        self.cards[block] = self.conversation.add_card(name)
        return self.cards[block]

    def _show_call(self, block: int, call: ToolCall) -> Iterator[None]:
        lines = self._add_card(block, call.name).arguments
        yield from in_steps(lines.write, argument_text(call))
        lines.close(complete=call.complete, arguments=call.arguments)

    def _cite(self, citation: Citation, block: int | None) -> None:
        """Number the cited source, and mark it in the text if it is for the latest text block."""
        label = wording.citation_label(citation)
        number = self._sources.setdefault(label, len(self._sources) + 1)
        latest = self._last_text if self._open_text is None else self._open_text
        if block is not None and block == latest:
            self._cited[number] = None
            if self._open_text is None:
                self._mark_cited()

    def _mark_cited(self) -> None:
        if self._cited and isinstance(self._prose, Answer):
            self._prose.mark(f"[{', '.join(map(str, self._cited))}]")
        self._cited.clear()

    def _end_prose(self) -> None:
        if self._waiting:
            self._page.remove(self._waiting)
        if self._prose:
            self._prose.close()
        self._prose = self._waiting = None
