"""Decides what a view shows for a series of events, independently of any toolkit.

A `Transcript` turns events into a list of `Piece` objects (see `pieces.py`), which a view then
draws. The work is done in three stages, so that a burst of events cannot freeze a window:

- `add` only puts the event in `_backlog`, as a generator that has not started yet.
- Advancing that generator writes the event's text to pieces, a limited amount at each step. Every
  piece that changes is put in `_dirty`.
- The view's `draw` function is called for each dirty piece, and replaces that piece on screen.

The Tk, Qt and Textual views call `paint` from a timer. It runs the last two stages until its time
budget is spent, and `behind` then says whether another frame is needed. `RichRenderer` has no event
loop to keep responsive, so it calls `take_finished` instead, and prints what that returns.

Several streams may be shown at once. Each has a `_StreamState` with its open sections, so the piece
that changes is not always the last in the list.

A transcript has no lock. The three widgets use theirs only on the toolkit's thread, and
`RichRenderer` guards its transcript with its own lock.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from time import monotonic

import attrs

from llmevents import events as ev
from llmevents.message import File, Image, Message, Text, ToolResult
from llmevents.subscribers import wording
from llmevents.ui.arguments import ArgumentLines
from llmevents.ui.pieces import MAX_CHARACTERS, Kind, MarkdownSection, Piece, Section

_FRAME_SECONDS = 0.012  # The seconds after which one call of `paint` starts no more work.
_MAX_DIRTY = 50  # `paint` stops applying events while this many pieces are waiting to be drawn.
# A tool result is shortened to this many characters for display.
_RESULT_CHARACTERS = 200

# A view's `draw(piece, distance)` function. It replaces the piece's previous rendering, which is
# `piece.size` units long and ends `distance` units before the end of the view, and returns the new
# size. Each view chooses its own unit, such as lines or characters.
Draw = Callable[[Piece, int], int]


@attrs.define
class _StreamState:
    """The display state of one stream that has not ended.

    Attributes:
        started: The time of its `message_start`, if that event was seen.
        prose: The open section of thinking or of answer text.
        calls: The open tool calls, by block number.
        sources: The number given to each cited source, by the source's label.
        open_text: The number of the text block that is open.
        last_text: The number of the text block that ended most recently.
        cited: An ordered set of the source numbers to show when `open_text` ends.
    """

    started: float | None = None
    prose: Section | None = None
    calls: dict[int, ArgumentLines] = attrs.Factory(dict)
    sources: dict[str, int] = attrs.Factory(dict)
    open_text: int | None = None
    last_text: int | None = None
    cited: dict[int, None] = attrs.Factory(dict)


class Transcript:
    """Queues events, and turns them into pieces a little at a time.

    Args:
        prompts: Show what each request added to the conversation.
        closing_line: End every reply with its stop reason, token counts and duration. Otherwise
            only an incomplete reply gets a last line, which says why it ended.
    """

    def __init__(self, *, prompts: bool, closing_line: bool = False) -> None:
        self.pieces: list[Piece] = []
        self._blank = True
        self._prompts = prompts
        self._closing_line = closing_line
        self._backlog: deque[Iterator[None]] = deque()
        self._dirty: dict[Piece, None] = {}
        self._turns: dict[str, _StreamState] = {}

    @property
    def behind(self) -> bool:
        """Whether any events are waiting to be applied, or any pieces to be drawn."""
        return bool(self._backlog or self._dirty)

    def add(self, event: ev.Event) -> None:
        """Queue `event`. It takes effect in a later `paint` or `take_finished`."""
        self._backlog.append(self._apply(event))

    def clear(self) -> None:
        for held in (self.pieces, self._backlog, self._dirty, self._turns):
            held.clear()
        self._blank = True

    def invalidate(self) -> None:
        """Mark every piece for redrawing, the newest first, as after a change of width."""
        self._dirty = dict.fromkeys(reversed(self.pieces))

    def paint(self, draw: Draw) -> None:
        """Apply queued events and draw changed pieces, until one frame's time is spent.

        If any piece has changed, at least one is drawn, even when the time is already up.
        """
        deadline = monotonic() + _FRAME_SECONDS
        while self._backlog and len(self._dirty) < _MAX_DIRTY and monotonic() < deadline:
            self._step()
        while self._dirty:
            piece = next(iter(self._dirty))
            del self._dirty[piece]
            piece.size = draw(piece, sum(later.size for later in self._after(piece)))
            if monotonic() > deadline:
                return

    def take_finished(self) -> list[Piece]:
        """Apply all queued events, then remove and return the leading pieces that are final.

        This replaces `paint` for a caller that prints each finished piece once.
        """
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
        """Update the pieces for one event, yielding after each small step so `paint` can pause.

        A view may be subscribed or cleared mid-stream, so any event may be the first that is seen
        of its stream.
        """
        if isinstance(event, ev.RunEvent):
            return
        turn = self._turns.setdefault(event.stream_id, _StreamState())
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
                # Citations can split one sentence over several text blocks, so consecutive text
                # blocks share a section.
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
                self._add_line("note", wording.part_label(event.part))
            case ev.Retry():
                self._add_line("warning", wording.retry_notice(event))
            case ev.MessageEnd():
                self._close(self._turns.pop(event.stream_id), event)

    def _show_prompt(self, messages: tuple[Message, ...]) -> Iterator[None]:
        """Show the user messages and tool results that follow the last assistant message."""
        new = list(itertools.takewhile(lambda m: m.role != "assistant", reversed(messages)))
        for message in reversed(new):
            if message.role == "user":
                section = Section(self._append("prompt"), self._changed)
                yield from _in_steps(section.write, f"You: {_display_text(message.parts)}")
                section.close()
            for part in message.parts:
                if isinstance(part, ToolResult):
                    result = _display_text(part.content)
                    cut = "…" if len(result) > _RESULT_CHARACTERS else ""
                    line = f"← {part.name}: {result[:_RESULT_CHARACTERS]}{cut}"
                    self._add_line("note", wording.one_line(line), gap=message is new[-1])

    def _open_call(self, turn: _StreamState, block: int, name: str) -> None:
        self._end_prose(turn)
        self._add_line("call", f"→ {wording.one_line(name)}")
        section = Section(self._append("arguments", gap=False), self._changed)
        turn.calls[block] = ArgumentLines(section)

    def _cite(self, turn: _StreamState, event: ev.CitationAdded) -> None:
        """Number the cited source, and mark it in the text if it is for the latest text block."""
        label = wording.citation_label(event.citation)
        number = turn.sources.setdefault(label, len(turn.sources) + 1)
        latest = turn.last_text if turn.open_text is None else turn.open_text
        if event.block is not None and event.block == latest:
            turn.cited[number] = None
            if turn.open_text is None:
                self._mark_cited(turn)

    def _mark_cited(self, turn: _StreamState) -> None:
        if turn.cited and isinstance(turn.prose, MarkdownSection):
            turn.prose.mark(f"[{', '.join(map(str, turn.cited))}]")
        turn.cited.clear()

    def _close(self, turn: _StreamState, event: ev.MessageEnd) -> None:
        self._end_prose(turn)
        for label, number in turn.sources.items():
            self._add_line("note", f"[{number}] {label}", gap=number == 1)
        message = event.message
        line = wording.ending_mark(message)
        if self._closing_line:
            seconds = None if turn.started is None else event.time - turn.started
            line = wording.closing_line(message, seconds)
        if line:
            self._add_line(
                "error" if message.error else "note" if message.complete else "warning", line
            )

    def _end_prose(self, turn: _StreamState) -> None:
        if turn.prose:
            turn.prose.close()
        turn.prose = None

    def _add_line(self, kind: Kind, line: str, *, gap: bool = True) -> None:
        """Append a section that holds only `line`, and close it."""
        section = Section(self._append(kind, gap=gap), self._changed)
        section.write(line)
        section.close()

    def _append(self, kind: Kind, *, gap: bool = True) -> Piece:
        self.pieces.append(piece := Piece(kind, gap=gap and not self._blank))
        self._blank = False
        return piece

    def _changed(self, piece: Piece, after: Piece | None) -> None:
        """Mark `piece` for drawing. A new piece is first inserted after the piece `after`."""
        if after:
            self.pieces.insert(len(self.pieces) - len(self._after(after)), piece)
        self._dirty[piece] = None

    def _after(self, piece: Piece) -> list[Piece]:
        """Return the pieces after `piece`, last first. Most changes are near the list's end."""
        return list(itertools.takewhile(lambda other: other is not piece, reversed(self.pieces)))


def _in_steps(write: Callable[[str], None], text: str) -> Iterator[None]:
    """Write `text` in slices and yield after each, so that one huge delta can span frames."""
    for start in range(0, len(text), MAX_CHARACTERS):
        write(text[start : start + MAX_CHARACTERS])
        yield


def _display_text(parts: tuple[object, ...]) -> str:
    shown = [part for part in parts if isinstance(part, Text | Image | File)]
    return "\n".join(part.text if isinstance(part, Text) else f"[{part.type}]" for part in shown)
