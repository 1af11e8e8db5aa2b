"""Decides what a view shows for a series of events, independently of any toolkit.

A `Transcript` turns events into a list of pieces, which a view then draws as `pieces.py` describes.
The work is done in three stages, so that a burst of events cannot freeze a window:

- `add` only puts the event in `_backlog`, as a generator that has not started yet.
- Advancing that generator writes the event's text to pieces, a limited amount at each step. Every
  piece that changes is marked on the page.
- The view's `draw` function is called for each marked piece, and replaces that piece on screen.

A widget calls `paint` from a timer. It runs the last two stages until its time budget is spent, and
`behind` then says whether another frame is needed. `RichRenderer` has no event loop to keep
responsive, so it calls `take_finished` instead, and prints what that returns.

Several streams and tools may be shown at once, so the piece that changes is not always the last.

A transcript has no lock. A widget uses its own only on the toolkit's thread, and any other view
guards it with a lock.
"""

import itertools
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from time import monotonic

import attrs

from llmevents import events as ev
from llmevents.errors import ConfigTypeError
from llmevents.message import Message, ToolCall
from llmevents.subscribers import wording
from llmevents.subscribers.live import LiveStreams
from llmevents.ui.cards import Card
from llmevents.ui.conversation import Conversation, argument_text
from llmevents.ui.pieces import Draw, Page, Piece, in_steps
from llmevents.ui.reply import Reply

_FRAME_SECONDS = 0.012  # The seconds after which one call of `paint` starts no more work.
_MAX_DIRTY = 50  # `paint` stops applying events while this many pieces are waiting to be drawn.
_MAX_OPEN = 1000  # Beyond this many open streams or runs, the longest idle one is abandoned.


@attrs.define
class _Run:
    """The display state of one run that has not ended.

    Attributes:
        waiting: The cards of the calls that its replies made and that have not begun, by id.
        tools: The card of each open tool run, and the conversation inside it, by index.
    """

    conversation: Conversation
    waiting: dict[str, Card] = attrs.Factory(dict)
    tools: dict[int, tuple[Card, Conversation]] = attrs.Factory(dict)

    def abandon(self) -> None:
        for card in (*self.waiting.values(), *(card for card, _ in self.tools.values())):
            if not card.settled:
                card.close("cancelled")


class Transcript:
    """Queues events, and turns them into pieces a little at a time.

    Args:
        prompts: Show what each request added to the conversation.
        folds: Fold long thinking, arguments, output and results.
        printed: The caller prints each piece once, with `take_finished`. Outside a run, a card is
            then final when its reply ends. Every reply also gets a last line, with its stop
            reason, token counts and duration. Otherwise only an incomplete reply gets one.
    """

    def __init__(self, *, prompts: bool, folds: bool = True, printed: bool = False) -> None:
        self._prompts, self._folds, self._printed = prompts, folds, printed
        self._page = Page()
        self._backlog: deque[Iterator[None]] = deque()
        self._open: set[str] = set()
        self._ignored: set[str] = set()  # These belong to the conversation before the last `load`.
        self.clear()

    @property
    def pieces(self) -> list[Piece]:
        return self._page.pieces

    @property
    def behind(self) -> bool:
        """Whether any events are waiting to be applied, or any pieces to be drawn."""
        return bool(self._backlog or self._page.dirty)

    @property
    def moving(self) -> bool:
        """Whether any piece changes with time alone, so that `tick` is needed."""
        return bool(self._page.moving)

    def add(self, event: ev.Event) -> None:
        """Queue `event`. It takes effect in a later `paint` or `take_finished`."""
        id, parent = event.stream_id, getattr(event, "parent_id", None)
        if isinstance(event, ev.Start):
            (self._ignored.add if parent in self._ignored else self._ignored.discard)(id)
        if id not in self._ignored:
            self._backlog.append(self._apply(event))
        self._open.add(id)
        if isinstance(event, ev.End):
            self._open.remove(id)
            self._ignored.discard(id)

    def load(self, history: Iterable[Message], queued: Iterable[ev.Event] = ()) -> None:
        """Clear the transcript, and queue a saved conversation.

        What is under way belongs to the earlier conversation, and is not shown. Nor are the events
        in `queued`, which had yet to reach the view.
        """
        messages = list(history)
        for message in messages:
            if not isinstance(message, Message):
                raise ConfigTypeError(
                    f"a history holds Message objects, not {type(message).__name__}"
                )
        self.clear(queued)
        self._ignored = set(self._open)
        self._backlog.append(self._show_history(messages))

    def clear(self, queued: Iterable[ev.Event] = ()) -> None:
        """Forget every piece, every stream and run in progress, and the events in `queued`."""
        for event in queued:
            self.add(event)
        self._page.clear()
        self._backlog.clear()
        self._main = Conversation(self._page, folds=self._folds)
        self._replies = LiveStreams(self._new_reply, _MAX_OPEN, Reply.abandon)
        self._runs = LiveStreams(lambda event: _Run(self._place(event)), _MAX_OPEN, _Run.abandon)

    def invalidate(self) -> None:
        """Mark every piece for redrawing, the newest first, as after a change of width."""
        self._page.dirty = dict.fromkeys(reversed(self.pieces))

    def tick(self) -> None:
        """Mark the pieces that change with time alone for redrawing."""
        self._page.dirty |= self._page.moving

    def paint(self, draw: Draw) -> None:
        """Apply queued events and draw changed pieces, until one frame's time is spent.

        If any piece has changed, at least one is drawn, even when the time is already up.
        """
        deadline, page = monotonic() + _FRAME_SECONDS, self._page
        while self._backlog and len(page.dirty) < _MAX_DIRTY and monotonic() < deadline:
            self._step()
        while page.dirty:
            page.draw_next(draw)
            if monotonic() > deadline:
                return

    def catch_up(self) -> None:
        """Apply all queued events. This replaces `paint` for a caller that reads `pieces`."""
        while self._backlog:
            self._step()
        self._page.dirty.clear()

    def take_finished(self) -> list[Piece]:
        """Apply all queued events, then remove and return the leading pieces that are final."""
        self.catch_up()
        finished = list(itertools.takewhile(lambda piece: piece.final, self.pieces))
        del self.pieces[: len(finished)]
        return finished

    def _step(self) -> None:
        try:
            next(self._backlog[0])
        except StopIteration:
            self._backlog.popleft()

    def _new_reply(self, event: ev.Event) -> Reply:
        return Reply(self._page, self._place(event), self._backlog.append)

    def _place(self, event: ev.Event) -> Conversation:
        """Return the conversation that a stream or a run belongs to, given its first event."""
        if not isinstance(event, ev.Start):
            return self._main
        if not (run := self._runs.states.get(event.parent_id or "")):
            return self._main
        tool = None if event.parent_tool is None else run.tools.get(event.parent_tool)
        return tool[1] if tool else run.conversation

    def _apply(self, event: ev.Event) -> Iterator[None]:
        """Update the pieces for one event, yielding after each small step so `paint` can pause.

        A view may be subscribed or cleared mid-stream, so any event may be the first that is seen
        of its stream or run.
        """
        if isinstance(event, ev.RunEvent):
            yield from self._apply_to_run(self._runs.state_for(event), event)
            return
        reply = self._replies.state_for(event)
        if isinstance(event, ev.MessageStart):
            reply.started, reply.run_id = event.time, event.parent_id
            for message in reply.conversation.unseen(
                event.request.messages if event.request else ()
            ):
                yield from reply.conversation.show_input(message, prompts=self._prompts)
            reply.wait()
        elif isinstance(event, ev.MessageEnd):
            self._end_reply(reply, event)
        else:
            yield from reply.apply(event)

    def _end_reply(self, reply: Reply, event: ev.MessageEnd) -> None:
        run = self._runs.states.get(reply.run_id or "")
        line = wording.ending_mark(event.message)
        # A closing line in the middle of a turn would only interrupt it.
        if self._printed and not (reply.conversation.nested or (run and event.message.tool_calls)):
            seconds = None if reply.started is None else event.time - reply.started
            line = wording.closing_line(event.message, seconds)
        reply.end(event.message, line)
        waiting = {id: card for id, card in reply.cards.items() if not card.settled}
        if run:
            self._leave_waiting(card for id, card in run.waiting.items() if id in waiting)
            run.waiting = {id: c for id, c in run.waiting.items() if not c.settled} | waiting
        else:
            self._leave_waiting(waiting.values())

    def _leave_waiting(self, cards: Iterable[Card]) -> None:
        """Give up on a tool run for `cards`. A widget can still fill them from a later request."""
        for card in cards:
            if self._printed and not card.settled:
                card.close("waiting")

    def _apply_to_run(self, run: _Run, event: ev.RunEvent) -> Iterator[None]:
        match event:
            case ev.ToolRunStart():
                card = yield from self._card_for(run, event.call)
                card.start(event.time)
                inside = Conversation(self._page, folds=self._folds, card=card)
                run.tools[event.index] = card, inside
            case ev.ToolRunProgress() if event.index in run.tools:
                yield from run.tools[event.index][0].write_output(event.delta)
            case ev.ToolRunEnd():
                result = event.result
                if event.index in run.tools:
                    card = run.tools.pop(event.index)[0]
                else:
                    card = yield from self._card_for(run, ToolCall(result.call_id, result.name))
                run.conversation.note_result(result.call_id)
                yield from card.finish(event.outcome, result, event.time)
            case ev.RunEnd():
                if event.outcome == "ok":
                    self._leave_waiting(run.waiting.values())
                    run.waiting.clear()
                run.abandon()
                # An incomplete run's last reply has already said why.
                if event.outcome != "incomplete" and (mark := wording.run_mark(event)):
                    run.conversation.add_line(
                        "error" if event.outcome == "error" else "warning", mark
                    )

    def _card_for(self, run: _Run, call: ToolCall) -> Generator[None, None, Card]:
        """Return the card that waits for `call`, or else a new one."""
        card = run.waiting.pop(call.id, None) or run.conversation.waiting_card(call.id)
        if not card or card.settled:
            card = run.conversation.add_card(call.id, call.name)
            yield from in_steps(card.arguments.write, argument_text(call))
            card.arguments.close(complete=True)
        return card

    def _show_history(self, messages: list[Message]) -> Iterator[None]:
        cards: list[Card] = []
        for message in messages:
            if message.role == "assistant":
                reply = Reply(self._page, self._main, self._backlog.append)
                yield from reply.show_parts(message)
                reply.end(message, wording.ending_mark(message))
                cards += reply.cards.values()
            else:
                yield from self._main.show_input(message, prompts=True)
            yield
        self._leave_waiting(cards)
        self._main.unseen(messages)
