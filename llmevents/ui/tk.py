"""A delivery and a conversation view for Tkinter.

Streams publish events on their own threads, and those threads never call Tk. They only append
callbacks to the deque of a `TkDelivery`, which a Tk timer polls in the main loop. Appending and
popping are atomic, so no lock is needed. Destroying the widget closes the delivery and stops the
timer.

`StreamView` runs entirely on Tk's thread. It queues events in a `Transcript`, and a timer draws the
pieces that changed into a read-only `Text` widget. It finds a piece by counting lines back from the
end, and replaces the piece with tagged text from `tk_text.py`.

After a frame, the view scrolls to the end if the end was visible before the frame, or if the reader
has not scrolled since the view last did so. Otherwise it keeps the reader's position.
"""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from llmevents.delivery import Delivery
from llmevents.events import Event
from llmevents.ui import palette
from llmevents.ui.painter import Painter
from llmevents.ui.pieces import Piece
from llmevents.ui.tk_text import runs_of
from llmevents.ui.transcript import Transcript

try:
    import tkinter as tk
    from tkinter import ttk
except ImportError as error:  # tkinter is part of Python, so pip cannot install it.
    raise ImportError(
        "llmevents.ui.tk needs a Python with tkinter. On Debian, run: apt install python3-tk"
    ) from error

__all__ = ["StreamView", "TkDelivery"]

_POLL_MS = 15

# Tcl aborts the process if an interpreter is freed by a thread other than its own. That could
# happen if a stream's thread dropped the last reference to a widget. So this thread-local keeps a
# reference to each interpreter until the interpreter's own thread ends.
_interpreters = threading.local()


class TkDelivery(Delivery):
    """Runs handlers in Tk's main loop, until `widget` is destroyed. Create it on Tk's thread.

    Other threads only add to a queue that Tk polls: they never call Tk.

    Args:
        widget: Any widget, such as the root.
        coalesce: As for `Delivery`.
        max_pending: As for `Delivery`.
    """

    def __init__(self, widget: tk.Misc, *, coalesce: bool = True, max_pending: int = 1000) -> None:
        if not isinstance(widget, tk.Misc):
            raise TypeError(f"TkDelivery takes a Tk widget, not {type(widget).__name__}")
        super().__init__(coalesce=coalesce, max_pending=max_pending)
        vars(_interpreters)[str(id(widget.tk))] = widget.tk
        self._widget = widget
        self._callbacks: deque[Callable[[], None]] = deque()
        self._timer = widget.after(_POLL_MS, self._poll)
        # `<Destroy>` is bound to a unique tag, so that the application's own bindings cannot
        # replace the binding, and destroying a child widget does not trigger it.
        tag = f"llmevents{id(self)}"
        widget.bindtags((tag, *widget.bindtags()))
        widget.tk.call("bind", tag, "<Destroy>", widget.register(self._destroyed))

    def schedule(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)

    def _poll(self) -> None:
        if self.closed:
            return
        # The next poll is scheduled before any handler runs, because a handler may block in a
        # dialog's event loop, or destroy the window.
        self._timer = self._widget.after(1 if self._callbacks else _POLL_MS, self._poll)
        for _ in range(len(self._callbacks)):
            if self._callbacks:
                self._callbacks.popleft()()

    def _destroyed(self) -> None:
        self.close()
        self._widget.after_cancel(self._timer)


class StreamView(ttk.Frame):
    """A scrolling conversation. Subscribe it to a bus or a stream.

    Of Markdown it reads headings, lists, emphasis, code and tables. The rest is shown as written.

    Args:
        master: The parent widget.
        prompts: Show the user's message, or the tool results, that each request added.
        options: Options for the `Text` widget, such as `height` or `background`.

    Attributes:
        text: The `Text` widget. Restyle it through its tags: `prompt`, `thinking`, `text`, `call`,
            `arguments`, `note`, `warning` and `error`.
        default_via: The delivery that is used if the view is subscribed with no `via=`.
    """

    def __init__(
        self, master: tk.Misc | None = None, *, prompts: bool = True, **options: Any
    ) -> None:
        super().__init__(master)
        look = {"wrap": "word", "font": "TkTextFont", "padx": 12, "pady": 10, "spacing1": 2}
        flat = {"borderwidth": 0, "highlightthickness": 0, "state": "disabled"}
        self.text = tk.Text(self, look | flat | options)
        scrollbar = ttk.Scrollbar(self, command=self.text.yview)
        self.text.configure(yscrollcommand=scrollbar.set)
        scrollbar.pack(side="right", fill="y")
        self.text.pack(fill="both", expand=True)
        self.text.bind("<Configure>", self._resized)
        self._style_tags()
        self.default_via = TkDelivery(self)
        self._transcript = Transcript(prompts=prompts)
        self._painter = Painter(self._transcript, self.default_via, self._call_later, self._paint)
        self._timer: str | None = None
        # The index at the top of the window when the view last scrolled to the end, or `None` once
        # the reader has scrolled away.
        self._followed_to: str | None = "1.0"

    def on_any(self, event: Event) -> None:
        self._painter.add(event)

    def clear(self) -> None:
        """Empty the view."""
        self._transcript.clear()
        self.text.configure(state="normal")
        self.text.delete("1.0", "end")
        self.text.configure(state="disabled")

    def destroy(self) -> None:
        if self._timer:
            self.after_cancel(self._timer)
            self._timer = None
        super().destroy()

    def _style_tags(self) -> None:
        text = self.text
        dark = sum(self.winfo_rgb(text["background"])) < 3 * 0x8000
        family, size = (
            self.tk.call("font", "actual", text["font"], f"-{name}") for name in ("family", "size")
        )
        for kind, colour in palette.colours(dark=dark).items():
            text.tag_configure(kind, foreground=colour)
        for tag in (*palette.BOLD, "strong"):
            text.tag_configure(tag, font=(family, size, "bold"))
        for tag in ("thinking", "emphasis"):
            text.tag_configure(tag, font=(family, size, "italic"))
        shade = "#3a3a3a" if dark else "#f0f0f0"
        text.tag_configure("code", font="TkFixedFont")
        text.tag_configure("code_block", font="TkFixedFont", background=shade)
        text.tag_configure("item", lmargin1=6, lmargin2=20)
        text.tag_configure("heading", font=(family, round(int(size) * 1.25), "bold"))
        text.tag_configure("gap", font=(family, int(size) // 2))
        text.tag_raise("sel")
        text.tag_configure("arguments", font="TkFixedFont", lmargin1=18, lmargin2=18)

    def _call_later(self, delay_ms: int, callback: Callable[[], None]) -> None:
        self._timer = self.after(delay_ms, callback)

    def _paint(self) -> None:
        text = self.text
        top = text.index("@0,0")
        following = top == self._followed_to or text.dlineinfo("end-1c") is not None
        text.configure(state="normal")
        self._transcript.paint(self._draw)
        text.configure(state="disabled")
        if following:
            self._follow()
        else:
            self._followed_to = None
            if text.index("@0,0") != top:
                text.yview(top)

    def _draw(self, piece: Piece, lines_after: int) -> int:
        """Replace the piece's lines in the `Text` widget, and return how many it now has."""
        runs = runs_of(piece)
        start, end = (f"end-1c-{lines}l" for lines in (lines_after + piece.size, lines_after))
        texts_and_tags: list[Any] = [item for run in runs or [("", ())] for item in run]
        self.text.replace(start, end, *texts_and_tags)
        return sum(text.count("\n") for text, _ in runs)

    def _resized(self, event: object) -> None:
        # Stay at the end unless the reader has scrolled. Only lines are compared, because wrapping
        # to a new width changes which character is at the top of the window.
        if self._followed_to and self.text.compare(
            "@0,0 linestart", "==", f"{self._followed_to} linestart"
        ):
            self._follow()

    def _follow(self) -> None:
        self.text.yview("end")
        self._followed_to = self.text.index("@0,0")
