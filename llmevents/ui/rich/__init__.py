"""Prints replies as Markdown in a terminal, with Rich.

A piece of the layout that is final is printed once, on the thread that delivered the event. The
remaining pieces, called the tail, are shown below in a Rich `Live` display if the console is
interactive. An event starts a one-shot timer unless one is already pending, and the timer's thread
redraws the tail. The `Live` display starts at the first such redraw, and stops when a message, a
tool or a run ends and no pieces remain.

One lock guards the layout, the timer and the `Live` display. Both `on_any` and the timer's
thread hold it while they print.
"""

import contextlib
import threading
from collections.abc import Iterator

from llmevents import Event, ToolRunEnd
from llmevents import events as ev
from llmevents.helpers import encodable, needs, take_queued
from llmevents.system.process import new_lock, on_fork
from llmevents.ui.layout import DrawStep, History, Layout
from llmevents.ui.pieces import Piece

with needs("rich", "llmevents.ui.rich"):
    from rich.console import Console
    from rich.errors import LiveError
    from rich.live import Live
    from rich.segment import Segment, SegmentLines

    from llmevents.ui.rich.text import Line, lines_of

__all__ = ["RichRenderer"]

# The seconds between an event and the redraw of the unfinished text.
_FRAME_SECONDS = 0.05
_TICK_SECONDS = 0.25  # The waiting mark and a running tool's time are redrawn this often.


class RichRenderer:
    """Prints replies as they stream, with Markdown. Any thread may call it.

    What is finished goes to the terminal's own scrollback, and only the rest is redrawn. A file or
    a pipe gets each paragraph once it is finished.

    Args:
        console: Where to print. By default, standard output.
        prompts: Show the user's message, or the tool results, that each request added.
        fold: Print only the first and last lines of long thinking, arguments, output and results.
        draw: A function that returns Markdown for a `ToolStep` or a `CustomStep`, or `None`.
    """

    def __init__(
        self,
        console: Console | None = None,
        *,
        prompts: bool = False,
        fold: bool = True,
        draw: DrawStep | None = None,
    ) -> None:
        self._console = console or Console()
        self._layout = Layout(prompts=prompts, folds=fold, printed=True, draw=draw)
        self._pauses = 0
        self._lock = new_lock()
        self._live: Live | None = None
        self._timer: threading.Timer | None = None
        on_fork(self, RichRenderer._after_fork)

    def _after_fork(self) -> None:
        """Forget the unfinished text in a forked child, because the parent will print it."""
        self._layout.clear(take_queued(self))
        self._timer = self._live = None

    def on_any(self, event: Event) -> None:
        with self._lock:
            self._layout.add(event)
            self._print_finished()
            if isinstance(event, ev.End | ToolRunEnd) and not self._layout.pieces:
                self._stop_live()
            else:
                self._redraw_in(_FRAME_SECONDS)

    def load(self, history: History) -> None:
        """Print a saved conversation. The next call does not repeat it."""
        with self._lock:
            self._layout.load(history, take_queued(self))
            self._stop_live()
            self._print_finished()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Hide what is unfinished during a `with` block, so that you can ask the user something."""
        with self._lock:
            self._pauses += 1
            self._stop_live()
        try:
            yield
        finally:
            with self._lock:
                self._pauses -= 1
                if self._layout.pieces:
                    self._redraw_in(_FRAME_SECONDS)

    def _redraw_in(self, seconds: float) -> None:
        if self._pauses or not self._console.is_interactive:
            return
        if self._timer:
            if self._timer.interval <= seconds:
                return
            self._timer.cancel()
        self._timer = threading.Timer(seconds, self._redraw)
        self._timer.daemon = True
        try:
            self._timer.start()
        except RuntimeError:
            # No thread can start while Python exits. Finished text is still printed by `on_any`.
            self._timer = None

    def _print_finished(self) -> None:
        finished = self._layout.take_finished()
        if lines := [line for piece in finished for line in self._lines(piece)]:
            if self._live:
                self._live.update(self._tail(), refresh=True)
            self._console.print(SegmentLines(map(_trimmed, lines), new_lines=True), end="")

    def _redraw(self) -> None:
        with self._lock:
            # A timer may have been cancelled or replaced while it waited for the lock.
            if self._timer is not threading.current_thread():
                return
            self._timer = None
            if not self._live:
                live = Live(console=self._console, auto_refresh=False, transient=True)
                try:
                    live.start()
                except LiveError:
                    # Before Rich 14, a console allows only one live display, and another, such as a
                    # status spinner, may be active.
                    return
                self._live = live
            self._live.update(self._tail(), refresh=True)
            if self._layout.moving:
                self._redraw_in(_TICK_SECONDS)

    def _stop_live(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._live:
            self._live.stop()
        self._timer = self._live = None

    def _tail(self) -> SegmentLines:
        """Return as many of the last unfinished lines as fit on the screen.

        Lines that scroll off the top of a terminal cannot be redrawn.
        """
        room = max(1, self._console.height - 2)
        lines: list[Line] = []
        for piece in reversed(self._layout.pieces):
            lines[:0] = self._lines(piece)
            if len(lines) >= room:
                break
        # The empty last line is for the cursor. On a full line, the terminal's echo of ^C would
        # wrap, and shift the display.
        return SegmentLines([*lines[-room:], []], new_lines=True)

    def _lines(self, piece: Piece) -> list[Line]:
        """Render `piece`, replacing the characters that the console's encoding lacks.

        One such character would make the whole write fail, and lose the text around it.
        """
        encoding = self._console.encoding
        return [
            [Segment(encodable(text, encoding), style, control) for text, style, control in line]
            for line in lines_of(piece, self._console, self._console.width, dark=None)
        ]


def _trimmed(line: Line) -> Line:
    """Remove trailing spaces from `line`, except those with a background colour.

    The padding would be copied with the text, and would wrap if the window were made narrower.
    """
    while line and not (line[-1].style and line[-1].style.bgcolor):
        last = line.pop()
        if text := last.text.rstrip():
            return [*line, Segment(text, last.style)]
    return line
