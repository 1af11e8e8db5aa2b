"""Rich: a reply as Markdown in a terminal."""

import threading

from llmevents.errors import needs
from llmevents.events import Event, MessageEnd
from llmevents.process import new_lock, on_fork
from llmevents.subscribers.wording import encodable
from llmevents.ui.pieces import Piece
from llmevents.ui.transcript import Transcript

with needs("rich", "llmevents.ui.rich"):
    from rich.console import Console
    from rich.errors import LiveError
    from rich.live import Live
    from rich.segment import Segment, SegmentLines

    from llmevents.ui.rich_text import Line, lines_of

__all__ = ["RichRenderer"]

_FRAME = 0.05


class RichRenderer:
    """Prints replies as they stream, with Markdown. Any thread may call it.

    What is finished goes to the terminal's own scrollback, and only the rest is redrawn. A file or
    a pipe gets each paragraph once it is finished.

    Args:
        console: Where to print. By default, standard output.
        prompts: Show the user's message, or the tool results, that each request added.
    """

    def __init__(self, console: Console | None = None, *, prompts: bool = False) -> None:
        self._console = console or Console()
        self._transcript = Transcript(prompts=prompts, closing_line=True)
        self._lock = new_lock()
        self._live: Live | None = None
        self._timer: threading.Timer | None = None
        on_fork(self, RichRenderer._after_fork)

    def _after_fork(self) -> None:
        """What is unfinished is the parent's to print."""
        self._transcript.clear()
        self._timer = self._live = None

    def on_any(self, event: Event) -> None:
        with self._lock:
            self._transcript.add(event)
            self._print_finished()
            if isinstance(event, MessageEnd) and not self._transcript.pieces:
                self._stop_live()
            elif self._console.is_interactive and not self._timer:
                self._start_timer()

    def _start_timer(self) -> None:
        self._timer = threading.Timer(_FRAME, self._redraw)
        self._timer.daemon = True
        try:
            self._timer.start()
        except RuntimeError:  # Python is exiting. The ending will still be printed.
            self._timer = None

    def _print_finished(self) -> None:
        finished = self._transcript.take_finished()
        if lines := [line for piece in finished for line in self._lines(piece)]:
            if self._live:
                self._live.update(self._tail(), refresh=True)
            self._console.print(SegmentLines(map(_trimmed, lines), new_lines=True), end="")

    def _redraw(self) -> None:
        with self._lock:
            if self._timer is not threading.current_thread():
                return
            self._timer = None
            if not self._live:
                live = Live(console=self._console, auto_refresh=False, transient=True)
                try:
                    live.start()
                except LiveError:  # Before Rich 14, there is room for only one, such as a status.
                    return
                self._live = live
            self._live.update(self._tail(), refresh=True)

    def _stop_live(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._live:
            self._live.stop()
        self._timer = self._live = None

    def _tail(self) -> SegmentLines:
        """As much of the unfinished text as fits: what has scrolled off cannot be redrawn."""
        room = max(1, self._console.height - 2)
        lines: list[Line] = []
        for piece in reversed(self._transcript.pieces):
            lines[:0] = self._lines(piece)
            if len(lines) >= room:
                break
        # The cursor rests on an empty line: an echoed ^C would wrap a full one, and shift the rest.
        return SegmentLines([*lines[-room:], []], new_lines=True)

    def _lines(self, piece: Piece) -> list[Line]:
        """A character that the console's encoding lacks would cost all that is printed with it."""
        encoding = self._console.encoding
        return [
            [Segment(encodable(text, encoding), style, control) for text, style, control in line]
            for line in lines_of(piece, self._console, self._console.width)
        ]


def _trimmed(line: Line) -> Line:
    """Without its padding, which would be copied, and would wrap in a narrowed window."""
    while line and not (line[-1].style and line[-1].style.bgcolor):
        last = line.pop()
        if text := last.text.rstrip():
            return [*line, Segment(text, last.style)]
    return line
