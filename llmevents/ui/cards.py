"""A tool call as one card: a heading, its arguments, its output, any sub-agent, and its result."""

import hashlib
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic

import attrs

from llmevents import Image, ToolResult
from llmevents.subscribers import wording
from llmevents.ui.arguments import ArgumentLines
from llmevents.ui.pieces import Block, Page, Piece, Span, in_steps
from llmevents.ui.plain import PlainText
from llmevents.ui.shapes import image_block, laid_out
from llmevents.ui.terminal import Terminal

_MAX_IMAGES = 8


class Card:
    """The pieces of one tool call. `heading` is the first of them, and is already on the page.

    Attributes:
        arguments: Takes the call's argument text.
    """

    def __init__(self, page: Page, heading: Piece, name: str, *, folds: bool, gap: bool) -> None:
        self.heading = heading
        self._page, self._name, self._gap = page, wording.one_line(name[:200]), gap
        depth = heading.depth + 1
        # The application's own drawing, any images and any buttons come last.
        self._own = page.add_after(Piece("text", depth=depth), heading)
        self._result_start = page.add_after(Piece("result", depth=depth), heading)
        output = page.add_after(Piece("output", depth=depth), heading)
        arguments = page.add_after(Piece("arguments", depth=depth), heading)
        self._texts = [
            PlainText(page, first, folds=folds) for first in (arguments, output, self._result_start)
        ]
        self.arguments = ArgumentLines(self._texts[0])
        self._output, self._result = self._texts[1:]
        # The hash tells whether the result only repeats the output.
        self._output_hash = hashlib.sha256()
        self._terminal = Terminal()
        self._buttons: Piece | None = None
        self._started: float | None = None  # This is the `time` of `tool_run_start`.
        self._seen_running = 0.0  # The time shown while the tool runs counts from here.
        self._seconds: float | None = None
        heading.blocks = self._heading_blocks
        self.mark("waiting")

    @property
    def settled(self) -> bool:
        return self.heading.final

    def start(self, time: float) -> None:
        self._started, self._seen_running = time, monotonic()
        self._page.moving[self.heading] = None
        self.mark("running")

    def pause(self) -> None:
        """The tool waits for approval, which is no part of its running time."""
        self._started = None
        self._page.moving.pop(self.heading, None)
        self.mark("asking")

    def place_for_agent(self) -> Piece:
        """Return the piece before which a sub-agent's pieces go, and set the result apart."""
        self._result.gap = True
        return self._result_start

    def write_output(self, text: str) -> Iterator[None]:
        self._output_hash.update(text.encode(errors="replace"))
        return in_steps(partial(_write, self._output, self._terminal), text)

    def show_own(self, blocks: list[Block]) -> None:
        """Show what the application has drawn. At the end it replaces the arguments and result."""
        self._own.blocks = lambda: blocks
        self._page.changed(self._own)

    def show_buttons(self, spans: Callable[[], tuple[Span, ...]]) -> Piece:
        """Add the row that asks. The arguments are unfolded, since they are what is approved."""
        self._texts[0].unfold()
        piece = Piece("buttons", lambda: [Block("paragraph", spans(), gap=True)], self._own.depth)
        self._buttons = self._page.add_after(piece, self._own)
        self._page.changed(piece)
        return piece

    def remove_buttons(self) -> None:
        if self._buttons:
            self._page.remove(self._buttons)
        self._buttons = None

    def finish(
        self, state: str, result: ToolResult | None, time: float | None = None
    ) -> Iterator[None]:
        """Show the outcome, and the result unless it only repeats the output."""
        if self._started is not None and time is not None and state != "denied":
            self._seconds = time - self._started
        self.mark(state)
        if self._own.blocks():
            self._texts[0].erase()
        elif result:
            images = [part for part in result.content if isinstance(part, Image)]
            rest = [part for part in result.content if not isinstance(part, Image)]
            text = wording.result_text(attrs.evolve(result, content=rest))
            text = "" if text == "null" else text  # The tool has returned `None`.
            if hashlib.sha256(text.encode(errors="replace")).digest() != self._output_hash.digest():
                terminal = Terminal()
                yield from in_steps(partial(_write, self._result, terminal), laid_out(text))
                self._result.write_styled(terminal.flush())
            if images:
                self.show_own(list(map(image_block, images[:_MAX_IMAGES])))
        self.close(state)

    def close(self, state: str) -> None:
        """Make the card final, in `state`."""
        self.mark(state)
        self._page.moving.pop(self.heading, None)
        self.remove_buttons()
        if rest := self._terminal.flush():
            self._output.write_styled(rest)
        self.heading.final = self._own.final = True
        for text in self._texts:
            text.close()

    def mark(self, state: str) -> None:
        self.heading.state = state
        self._result.mark(state)
        self._page.changed(self.heading)

    def _heading_blocks(self) -> list[Block]:
        state = self.heading.state
        mark, word = wording.TOOL_STATES.get(state, ("?", wording.one_line(state)))
        if self._seconds is not None:
            word += f" · {self._seconds:.1f} s"
        elif state == "running" and (seconds := int(monotonic() - self._seen_running)):
            word += f" · {seconds} s"
        title = Span(f"{mark} {self._name}", frozenset(["strong"]))
        return [Block("paragraph", (title, Span(f" {word}", frozenset(["dim"]))), gap=self._gap)]


def _write(section: PlainText, terminal: Terminal, text: str) -> None:
    section.write_styled(terminal.feed(text), provisional=terminal.line)
