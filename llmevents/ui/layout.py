"""Decides what a view shows for a series of events, independently of any toolkit.

A `Layout` turns events into a list of pieces, which a view then draws as `pieces.py` describes.
The work is done in three stages, so that a burst of events cannot freeze a window:

- `add` only puts the event in `_backlog`, as a generator that has not started yet.
- Advancing that generator asks a `Transcript` where the event belongs, and writes the event's text
  to pieces, a limited amount at each step. Every piece that changes is marked on the page.
- The view's `draw` function is called for each marked piece, and replaces that piece on screen.

A widget calls `paint` from a timer. It runs the last two stages until its time budget is spent, and
`behind` then says whether another frame is needed. `RichRenderer` has no event loop to keep
responsive, so it calls `take_finished` instead, and prints what that returns.

Several streams and tools may be shown at once, so the piece that changes is not always the last.

A layout has no lock. A widget uses its own only on the toolkit's thread, and any other view
guards it with a lock.
"""

import itertools
import logging
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from time import monotonic
from typing import Any

from llmevents import CustomStep, Message, ModelStep, Step, Text, ToolStep, Transcript, Turn, Update
from llmevents import events as ev
from llmevents.subscribers import wording
from llmevents.ui.approvals import Approvals, Decide
from llmevents.ui.cards import Card
from llmevents.ui.conversation import Conversation, argument_text
from llmevents.ui.failures import plain_failure, plain_retry
from llmevents.ui.pieces import Block, Draw, Page, Piece, in_steps
from llmevents.ui.plain import PlainText
from llmevents.ui.reply import Reply
from llmevents.ui.shapes import checklist, markdown_blocks

History = Transcript | Iterable[Message | Mapping[str, Any]]
DrawStep = Callable[[ToolStep | CustomStep], str | None]
_log = logging.getLogger("llmevents")
_FRAME_SECONDS = 0.012  # The seconds after which one call of `paint` starts no more work.
_MAX_DIRTY = 50  # `paint` stops applying events while this many pieces are waiting to be drawn.
_MAX_OPEN = 1000  # This bounds the open streams and runs, and the cards that await a result.


class Layout:
    """Queues events, and turns them into pieces a little at a time.

    Args:
        prompts: Show what each request added to the conversation.
        folds: Fold long thinking, arguments, output and results.
        printed: The caller prints each piece once, with `take_finished`. Outside a run, a card is
            then final when its reply ends. Every reply also gets a last line, with its stop
            reason, token counts and duration. Otherwise only an incomplete reply gets one.
        draw: The application's hook, which returns Markdown for a step or `None`.
        decide: It is called by the Allow and Deny buttons. Without it, there are none.
    """

    def __init__(
        self,
        *,
        prompts: bool,
        folds: bool = True,
        printed: bool = False,
        draw: DrawStep | None = None,
        decide: Decide | None = None,
    ) -> None:
        self._prompts, self._folds, self._printed = prompts, folds, printed
        self._page, self._draw = Page(), draw
        self.approvals, self._has_buttons = Approvals(self._page, decide), decide is not None
        self._backlog: deque[Iterator[None]] = deque()
        self._open: set[str] = set()
        self._ignored: set[str] = set()  # These belong to the conversation before the last `load`.
        # For each id that `load` has shown, this has the time of its start and its last `seq`.
        self._loaded: dict[str, tuple[float, float]] = {}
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
        if isinstance(event, ev.RequestEvent) or (self._loaded and self._has_loaded(event)):
            return
        if isinstance(event, ev.Start):
            (self._ignored.add if parent in self._ignored else self._ignored.discard)(id)
        if id not in self._ignored:
            self._backlog.append(self._apply(event, prompts=self._prompts))
        self._open.add(id)
        if isinstance(event, ev.End):
            self._open.remove(id)
            self._ignored.discard(id)

    def load(self, history: History, queued: Iterable[ev.Event] = ()) -> None:
        """Clear the layout, and queue a transcript or a list of messages.

        What is open in a transcript goes on as its events come. All else that is under way belongs
        to the earlier conversation, and is not shown. Nor are the events in `queued`, which had yet
        to reach the view.
        """
        transcript = history if isinstance(history, Transcript) else Transcript(history)
        self.clear(queued)
        events = [e for e in transcript.events() if not isinstance(e, ev.RequestEvent)]
        for event in events:
            began = self._loaded.get(event.stream_id, (event.time,))[0]
            self._loaded[event.stream_id] = (
                began,
                math.inf if isinstance(event, ev.End) else event.seq,
            )
        self._open -= self._loaded.keys()
        self._ignored = set(self._open)
        self._open |= {id for id, (_, seq) in self._loaded.items() if seq < math.inf}
        self._backlog += (self._apply(event, prompts=True) for event in events)

    def clear(self, queued: Iterable[ev.Event] = ()) -> None:
        """Forget every piece, every stream and run in progress, and the events in `queued`."""
        for event in queued:
            self.add(event)
        self._page.clear()
        self.approvals.clear()
        self._plan: tuple[Turn, PlainText] | None = None  # A later plan of that turn replaces it.
        self._backlog.clear()
        self._loaded.clear()
        self._transcript = Transcript(keep=False, max_open=_MAX_OPEN)
        self._main = Conversation(self._page, folds=self._folds)
        self._replies: dict[str, Reply] = {}
        # These are by the `id()` of a tool step, which each holds, until the card is final.
        self._cards: dict[int, tuple[ToolStep, Card]] = {}
        self._inside: dict[int, Conversation] = {}
        self._failure: tuple[str, PlainText] | None = None  # A retry takes this line back.

    def _has_loaded(self, event: ev.Event) -> bool:
        began, seq = self._loaded.get(event.stream_id, (event.time, -1))
        if isinstance(event, ev.Start) and event.time != began:  # The id is being used again.
            del self._loaded[event.stream_id]
            return False
        return event.seq <= seq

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

    def catch_up(self) -> list[Piece]:
        """Apply all queued events, and return the pieces that have changed.

        This replaces `paint` for a caller that reads `pieces`.
        """
        while self._backlog:
            self._step()
        changed = list(self._page.dirty)
        self._page.dirty.clear()
        return changed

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

    def _apply(self, event: ev.Event, *, prompts: bool) -> Iterator[None]:
        """Update the pieces for one event, yielding after each small step so `paint` can pause.

        A view may be subscribed or cleared mid-stream, so any event may be the first that is seen
        of its stream or run.
        """
        if isinstance(event, ev.Delta) and (reply := self._replies.get(event.stream_id)):
            yield from reply.apply(event)
            return
        last = self._transcript.add(event)
        for update in (*last.abandoned, last):
            match update.step:
                case ModelStep() as step:
                    yield from self._show_call(update, step, prompts=prompts)
                case CustomStep() as custom:
                    self._show_custom(update.turn, custom)
                case ToolStep() as tool:
                    yield from self._show_tool_run(update, tool)
                case Turn() as turn if isinstance(update.event, ev.RunStart):
                    for message in turn.prompt if prompts else ():
                        yield from self._place(turn).show_prompt(
                            message, is_users=bool(update.prompt), added=[]
                        )
                case Turn() as turn if isinstance(update.event, ev.RunEnd):
                    yield from self._show_tools(update, prompts=prompts)
                    self._end_run(turn, update.event)

    def _drawn(self, step: ToolStep | CustomStep) -> list[Block]:
        try:
            return markdown_blocks(self._draw(step) or "") if self._draw else []
        except Exception:  # The usual card is shown instead.
            _log.exception("a view's draw= function raised")
            return []

    def _show_custom(self, turn: Turn, step: CustomStep) -> None:
        if blocks := self._drawn(step):
            self._place(step).add_blocks(blocks)
        elif step.name == "plan" and (tasks := checklist(step.data)):
            if not (self._plan and self._plan[0] is turn and self._folds) or self._printed:
                self._plan = turn, self._place(step).add_text("note", folds=True)
            self._plan[1].erase()
            self._plan[1].write_styled(tasks)
            self._plan[1].unfold()
            if self._printed:
                self._plan[1].close()

    def _place(self, step: Step) -> Conversation:
        """Return the conversation inside the nearest card above a step, or else the main one."""
        above = step.parent
        while above is not None and id(above) not in self._inside:
            above = above.parent
        return self._main if above is None else self._inside[id(above)]

    def _show_call(self, update: Update, step: ModelStep, *, prompts: bool) -> Iterator[None]:
        event, reply = update.event, self._replies.get(step.id)
        if reply is None:
            reply = self._replies[step.id] = Reply(
                self._page, self._place(step), self._backlog.append
            )
        if isinstance(event, ev.MessageStart):
            yield from self._show_tools(update, prompts=prompts)
            if step.failed_calls:
                self._take_back_failure(reply.conversation, step)
            for message in _unshown_prompt(update, step) if prompts else ():
                yield from reply.conversation.show_prompt(
                    message, is_users=bool(update.prompt), added=reply.prompts
                )
            reply.wait()
            return
        if not isinstance(event, ev.MessageEnd):
            yield from reply.apply(event)
        for tool in update.tools:
            if tool.by_provider and tool.state == "error":
                reply.conversation.add_line("error", wording.tool_state(tool.call.name, "error"))
        for block, tool in step.tools.items() if update.tools else ():
            if (card := reply.cards.get(block)) and tool.state == "requested":
                self._hold(tool, card)
        if isinstance(event, ev.MessageEnd):
            self._end_reply(self._replies.pop(step.id), step, event.message)
            yield from self._show_tools(update, prompts=prompts)

    def _end_reply(self, reply: Reply, step: ModelStep, message: Message) -> None:
        is_lone = isinstance(step.parent, Turn) and not step.parent.is_run
        line = None if wording.is_silent(step) else wording.ending_mark(message)
        # A closing line in the middle of a turn would only interrupt it. A message that was loaded
        # with no events has no time.
        is_last = not (reply.conversation.nested or (message.tool_calls and not is_lone))
        if self._printed and is_last and step.ended and not wording.is_silent(step):
            line = wording.printed_ending(step, message)
        is_blank = message.complete and not any(
            not isinstance(p, Text) or p.text.strip() for p in message.parts
        )
        if message.error and line and not (self._printed and wording.may_be_retried(step)):
            line = plain_failure(message.error)
        elif is_blank and (step.provider != "acp" or (step.parent and len(step.parent.steps) == 1)):
            reply.conversation.add_line("note", "The reply is empty.")
        for prompt in reply.prompts if wording.is_silent(step) else ():
            prompt.erase()
        shown = reply.end(message, line)
        if shown and not (self._printed or message.parts):
            self._failure = step.id, shown
        for card in reply.cards.values() if self._printed and is_lone else ():
            if not card.settled:
                card.close("waiting")

    def _take_back_failure(self, conversation: Conversation, step: ModelStep) -> None:
        if self._failure and self._failure[0] == step.failed_calls[-1].id and step.retries:
            self._failure[1].erase()
            conversation.add_line("warning", plain_retry(step.retries[-1]))

    def _hold(self, tool: ToolStep, card: Card) -> None:
        self._cards[id(tool)] = tool, card
        if len(self._cards) > _MAX_OPEN:
            self._release(next(iter(self._cards.values()))[0])

    def _release(self, tool: ToolStep) -> None:
        card = self._cards.pop(id(tool))[1]
        self._inside.pop(id(tool), None)
        if not card.settled:
            card.close("unknown")

    def _card_for(self, tool: ToolStep) -> Generator[None, None, Card]:
        """Return the card that waits for a tool, or else a new one."""
        if (held := self._cards.get(id(tool))) and not held[1].settled:
            return held[1]
        card = self._place(tool).add_card(tool.call.name)
        self._hold(tool, card)
        if held is None:  # A printed card has shown the arguments.
            yield from in_steps(card.arguments.write, argument_text(tool.call))
        card.arguments.close(complete=True, arguments=tool.call.arguments if held is None else None)
        return card

    def _show_tools(self, update: Update, *, prompts: bool) -> Iterator[None]:
        """Show what has become of tools that had no tool run. Only `prompts` shows results."""
        for tool in update.tools:
            held = self._cards.get(id(tool))
            card = held[1] if held and not held[1].settled else None
            if tool.state == "unknown" and card and (self._printed or tool.index is not None):
                card.close("unknown")
            elif tool.state == "unknown" and card:
                card.mark("unknown")  # A later request may yet hold its result.
            elif tool.result and not tool.by_provider and (card or prompts):
                card = yield from self._card_for(tool)
                self._show_own(card, tool)
                yield from card.finish(tool.state, tool.result if prompts else None)
                self._release(tool)

    def _show_tool_run(self, update: Update, tool: ToolStep) -> Iterator[None]:
        match event := update.event:
            case ev.ToolRunStart():
                card = yield from self._card_for(tool)
                card.start(event.time)
                self._show_own(card, tool)
                self._inside[id(tool)] = Conversation(self._page, folds=self._folds, card=card)
            case ev.ApprovalStart() if held := self._cards.get(id(tool)):
                held[1].pause()
                if self._has_buttons or event.reason:
                    self.approvals.add(event, held[1])
            case ev.ApprovalEnd() if held := self._cards.get(id(tool)):
                held[1].remove_buttons()
                self.approvals.remove(event.stream_id, event.index)
                if event.decision == "allowed":
                    held[1].start(event.time)
            case ev.ToolRunProgress() if held := self._cards.get(id(tool)):
                yield from held[1].write_output(event.delta)
            case ev.ToolRunEnd():
                yield from self._show_tools(update, prompts=False)
                card = yield from self._card_for(tool)
                self._show_own(card, tool)
                yield from card.finish(tool.state, event.result, event.time)
                self._release(tool)

    def _show_own(self, card: Card, tool: ToolStep) -> None:
        if self._draw:
            card.show_own(self._drawn(tool))

    def _end_run(self, turn: Turn, end: ev.RunEnd) -> None:
        if not wording.has_said_why(turn) and (mark := wording.run_mark(end)):
            self._place(turn).add_line("error" if end.outcome == "error" else "warning", mark)


def _unshown_prompt(update: Update, step: ModelStep) -> list[Message]:
    """What a request added, other than a prompt that its turn or an earlier attempt has shown."""
    is_known = step.parent is update.turn and not update.prompt
    texts = {message.text for message in update.turn.prompt} if is_known else set()
    return [] if step.failed_calls else [m for m in step.prompt if m.text not in texts]
