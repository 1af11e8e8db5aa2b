"""Shows the events of one model call."""

from collections.abc import Callable, Iterator

from llmevents import events as ev
from llmevents.message import Citation, Message, ProviderPart, Text, Thinking, ToolCall
from llmevents.outcome import StopReason
from llmevents.subscribers import wording
from llmevents.ui.answer import Answer
from llmevents.ui.cards import Card
from llmevents.ui.conversation import Conversation, argument_text
from llmevents.ui.pieces import Kind, Page, Piece, in_steps
from llmevents.ui.plain import PlainText


class Reply:
    """The display state of one stream that has not ended.

    Attributes:
        started: The time of its `message_start`, if that event was seen.
        cards: The cards of its tool calls, by the call's id.
    """

    def __init__(
        self, page: Page, conversation: Conversation, defer: Callable[[Iterator[None]], None]
    ) -> None:
        self.conversation = conversation
        self.run_id: str | None = None
        self.started: float | None = None
        self.cards: dict[str, Card] = {}
        self._page, self._defer = page, defer
        self._waiting: Piece | None = None
        self._prose: PlainText | Answer | None = None  # This is the open thinking or answer.
        self._open_calls: dict[int, Card] = {}
        self._sources: dict[str, int] = {}  # This numbers each cited source by its label.
        self._open_text: int | None = None
        self._last_text: int | None = None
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
                self._open_text = event.block
            case ev.TextDelta():
                yield from self._write_answer(event.delta)
            case ev.TextEnd():
                self._open_text, self._last_text = None, event.block
                self._mark_cited()
            case ev.CitationAdded():
                self._cite(event.citation, event.block)
            case ev.ToolCallStart():
                self._open_calls[event.block] = self._add_card(event.id, event.name)
            case ev.ToolCallDelta() if event.block in self._open_calls:
                yield from in_steps(self._open_calls[event.block].arguments.write, event.delta)
            case ev.ToolCallEnd() if event.block in self._open_calls:
                lines = self._open_calls.pop(event.block).arguments
                yield from in_steps(lines.write, lines.restart(event) or "")
                lines.close(complete=event.complete)
            case ev.ToolCallEnd():
                yield from self._show_call(event.call)
            case ev.PartAdded():
                self._end_prose()
                self.conversation.add_line("note", wording.part_label(event.part))
            case ev.Retry():
                self._end_prose()
                self.conversation.add_line("warning", wording.retry_notice(event))
                self.wait()

    def show_parts(self, message: Message) -> Iterator[None]:
        """Show a saved reply as its events would have."""
        for block, part in enumerate(message.parts):
            if isinstance(part, Text):
                yield from self._write_answer(part.text)
                self._open_text = block
                for citation in part.citations:
                    self._cite(citation, block)
                self._mark_cited()
            elif isinstance(part, Thinking) and part.text:
                self._end_prose()
                yield from self._write_thinking(part.text)
            elif isinstance(part, ToolCall):
                yield from self._show_call(part)
            elif isinstance(part, ProviderPart):
                self._end_prose()
                self.conversation.add_line("note", wording.part_label(part))
        for citation in message.sources:
            self._cite(citation, None)

    def end(self, message: Message, line: str | None) -> None:
        """Show the sources, then `line`, which says how the reply ended."""
        self._end_prose()
        if message.complete:
            self.conversation.note_answer()
        elif message.stop_reason:
            # The calls of a reply that is not whole are never run.
            for card in self.cards.values():
                card.close("cancelled" if message.stop_reason == StopReason.CANCELLED else "error")
        for label, number in self._sources.items():
            self.conversation.add_line("note", f"[{number}] {label}", gap=number == 1)
        if line:
            kind: Kind = "error" if message.error else "note" if message.complete else "warning"
            self.conversation.add_line(kind, line)

    def abandon(self) -> None:
        """Make the pieces final, because the stream's end will not be seen."""
        self._end_prose()
        for card in self.cards.values():
            card.close("cancelled")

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

    def _add_card(self, id: str, name: str) -> Card:
        self._end_prose()
        if repeated := self.cards.get(id):
            # Only one of two calls with the same id can be matched with a result.
            self.cards[f"{id} {len(self.cards)}"] = repeated
        self.cards[id] = self.conversation.add_card(id, name)
        return self.cards[id]

    def _show_call(self, call: ToolCall) -> Iterator[None]:
        lines = self._add_card(call.id, call.name).arguments
        yield from in_steps(lines.write, argument_text(call))
        lines.close(complete=call.complete)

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
