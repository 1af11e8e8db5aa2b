"""What every view shows for a run of events. It knows no toolkit."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from time import monotonic

import attrs

from llmevents import events as ev
from llmevents.message import Image, Message, Text, ToolResult
from llmevents.subscribers import wording
from llmevents.ui.arguments import ArgumentLines
from llmevents.ui.pieces import MAX_CHARACTERS, Kind, MarkdownSection, Piece, Section

_BUDGET = 0.012  # Seconds of work in one paint.
_AHEAD = 50  # Pieces that may wait to be drawn, before more are made.
_RESULT_CHARACTERS = 200

# Replaces the `piece.size` units that end this many units before the view's end. Gives the size.
Draw = Callable[[Piece, int], int]


@attrs.define
class _Turn:
    started: float | None = None
    prose: Section | None = None
    calls: dict[int, ArgumentLines] = attrs.Factory(dict)
    sources: dict[str, int] = attrs.Factory(dict)
    open_text: int | None = None
    last_text: int | None = None
    cited: dict[int, None] = attrs.Factory(dict)  # Sources to mark when `open_text` ends.


class Transcript:
    """Events go in at no cost, and become pieces a little at a time.

    Args:
        prompts: Show what each request added to the conversation.
        closing_line: End every reply with its tokens and time, and not only a broken one's mark.
    """

    def __init__(self, *, prompts: bool, closing_line: bool = False) -> None:
        self.pieces: list[Piece] = []
        self._blank = True
        self._prompts = prompts
        self._closing_line = closing_line
        self._backlog: deque[Iterator[None]] = deque()
        self._dirty: dict[Piece, None] = {}
        self._turns: dict[str, _Turn] = {}

    @property
    def behind(self) -> bool:
        return bool(self._backlog or self._dirty)

    def add(self, event: ev.Event) -> None:
        self._backlog.append(self._apply(event))

    def clear(self) -> None:
        for held in (self.pieces, self._backlog, self._dirty, self._turns):
            held.clear()
        self._blank = True

    def invalidate(self) -> None:
        """Have every piece drawn again, the newest first."""
        self._dirty = dict.fromkeys(reversed(self.pieces))

    def paint(self, draw: Draw) -> None:
        """Do one frame's share of the work."""
        deadline = monotonic() + _BUDGET
        while self._backlog and len(self._dirty) < _AHEAD and monotonic() < deadline:
            self._step()
        while self._dirty:
            piece = next(iter(self._dirty))
            del self._dirty[piece]
            piece.size = draw(piece, sum(later.size for later in self._after(piece)))
            if monotonic() > deadline:
                return

    def take_finished(self) -> list[Piece]:
        """In place of `paint`: do all the work, and remove the leading pieces that are final."""
        while self._backlog:
            self._step()
        self._dirty.clear()
        finished = list(itertools.takewhile(lambda piece: piece.final, self.pieces))
        del self.pieces[: len(finished)]
        return finished

    def _step(self) -> None:
        try:
            next(self._backlog[0])
        except StopIteration:
            self._backlog.popleft()

    def _apply(self, event: ev.Event) -> Iterator[None]:
        """Yields between small steps. Any event may be the first that is seen of its stream."""
        turn = self._turns.setdefault(event.stream_id, _Turn())
        match event:
            case ev.MessageStart():
                turn.started = event.time
                if self._prompts and event.request:
                    yield from self._show_prompt(event.request.messages)
            case ev.ThinkingDelta():
                if not turn.prose or isinstance(turn.prose, MarkdownSection):
                    self._end_prose(turn)
                    turn.prose = Section(self._append("thinking"), self._changed)
                    turn.prose.write("Thinking: ")
                yield from _in_steps(turn.prose.write, event.delta)
            case ev.ThinkingEnd():
                self._end_prose(turn)
            case ev.TextStart():
                turn.open_text = event.block
            case ev.TextDelta():
                # Citations split a sentence into blocks, so neighbouring ones read as one.
                if not isinstance(turn.prose, MarkdownSection):
                    self._end_prose(turn)
                    turn.prose = MarkdownSection(self._append("text"), self._changed)
                yield from _in_steps(turn.prose.write, event.delta)
            case ev.TextEnd():
                turn.open_text, turn.last_text = None, event.block
                self._mark_cited(turn)
            case ev.CitationAdded():
                self._cite(turn, event)
            case ev.ToolCallStart():
                self._open_call(turn, event.block, event.name)
            case ev.ToolCallDelta() if event.block in turn.calls:
                yield from _in_steps(turn.calls[event.block].write, event.delta)
            case ev.ToolCallEnd():
                if event.block not in turn.calls:
                    self._open_call(turn, event.block, event.call.name)
                    yield from _in_steps(turn.calls[event.block].write, event.call.raw_arguments)
                lines = turn.calls.pop(event.block)
                yield from _in_steps(lines.write, lines.restart(event) or "")
                lines.close(complete=event.complete)
            case ev.PartAdded():
                self._end_prose(turn)
                self._say("note", wording.part_label(event.part))
            case ev.Retry():
                self._say("warning", wording.retry_notice(event))
            case ev.MessageEnd():
                self._close(self._turns.pop(event.stream_id), event)

    def _show_prompt(self, messages: tuple[Message, ...]) -> Iterator[None]:
        new = list(itertools.takewhile(lambda m: m.role != "assistant", reversed(messages)))
        for message in reversed(new):
            if message.role == "user":
                section = Section(self._append("prompt"), self._changed)
                yield from _in_steps(section.write, f"You: {_words(message.parts)}")
                section.close()
            for part in message.parts:
                if isinstance(part, ToolResult):
                    result = _words(part.content)
                    cut = "…" if len(result) > _RESULT_CHARACTERS else ""
                    line = f"← {part.name}: {result[:_RESULT_CHARACTERS]}{cut}"
                    self._say("note", wording.one_line(line), gap=message is new[-1])

    def _open_call(self, turn: _Turn, block: int, name: str) -> None:
        self._end_prose(turn)
        self._say("call", f"→ {wording.one_line(name)}")
        section = Section(self._append("arguments", gap=False), self._changed)
        turn.calls[block] = ArgumentLines(section)

    def _cite(self, turn: _Turn, event: ev.CitationAdded) -> None:
        label = wording.citation_label(event.citation)
        number = turn.sources.setdefault(label, len(turn.sources) + 1)
        latest = turn.last_text if turn.open_text is None else turn.open_text
        if event.block is not None and event.block == latest:
            turn.cited[number] = None
            if turn.open_text is None:
                self._mark_cited(turn)

    def _mark_cited(self, turn: _Turn) -> None:
        if turn.cited and isinstance(turn.prose, MarkdownSection):
            turn.prose.mark(f"[{', '.join(map(str, turn.cited))}]")
        turn.cited.clear()

    def _close(self, turn: _Turn, event: ev.MessageEnd) -> None:
        self._end_prose(turn)
        for label, number in turn.sources.items():
            self._say("note", f"[{number}] {label}", gap=number == 1)
        message = event.message
        line = wording.ending_mark(message)
        if self._closing_line:
            seconds = None if turn.started is None else event.time - turn.started
            line = wording.closing_line(message, seconds)
        if line:
            self._say("error" if message.error else "note" if message.complete else "warning", line)

    def _end_prose(self, turn: _Turn) -> None:
        if turn.prose:
            turn.prose.close()
        turn.prose = None

    def _say(self, kind: Kind, line: str, *, gap: bool = True) -> None:
        section = Section(self._append(kind, gap=gap), self._changed)
        section.write(line)
        section.close()

    def _append(self, kind: Kind, *, gap: bool = True) -> Piece:
        self.pieces.append(piece := Piece(kind, gap=gap and not self._blank))
        self._blank = False
        return piece

    def _changed(self, piece: Piece, after: Piece | None) -> None:
        if after:
            self.pieces.insert(len(self.pieces) - len(self._after(after)), piece)
        self._dirty[piece] = None

    def _after(self, piece: Piece) -> list[Piece]:
        """Searches from the end, which is where pieces change."""
        return list(itertools.takewhile(lambda other: other is not piece, reversed(self.pieces)))


def _in_steps(write: Callable[[str], None], text: str) -> Iterator[None]:
    for start in range(0, len(text), MAX_CHARACTERS):
        write(text[start : start + MAX_CHARACTERS])
        yield


def _words(parts: tuple[object, ...]) -> str:
    shown = [part for part in parts if isinstance(part, Text | Image)]
    return "\n".join(part.text if isinstance(part, Text) else "[image]" for part in shown)
