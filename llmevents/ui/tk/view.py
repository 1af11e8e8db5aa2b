"""A delivery and a conversation view for Tkinter.

Streams publish events on their own threads, and those threads never call Tk. They only append
callbacks to the deque of a `TkDelivery`, which a Tk timer polls in the main loop. Appending and
popping are atomic, so no lock is needed. Destroying the widget closes the delivery and stops the
timer.

`StreamView` runs entirely on Tk's thread. It queues events in a `Layout`, and a timer draws the
pieces that changed into a read-only `Text` widget. It finds a piece by counting lines back from the
end, and replaces the piece with tagged text from `text.py`. Tk has no event for a change of
colour or font, so a second timer looks for one.

After a frame, the view scrolls to the end if the end was visible before the frame, or if the reader
has not scrolled since the view last did so. Otherwise it keeps the reader's position.
"""

import threading
import webbrowser
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from llmevents import Event
from llmevents.delivery import Delivery
from llmevents.helpers import ConfigTypeError, take_queued
from llmevents.ui.approvals import Decide
from llmevents.ui.layout import DrawStep, History, Layout
from llmevents.ui.painter import Painter
from llmevents.ui.pieces import Piece

try:
    import tkinter as tk
    from tkinter import ttk

    from llmevents.ui.tk.bars import Bars
    from llmevents.ui.tk.pictures import load_picture
    from llmevents.ui.tk.pointer import Pointer
    from llmevents.ui.tk.style import Line, Style
    from llmevents.ui.tk.text import Rendering, Target
except ImportError as error:  # tkinter is part of Python, so pip cannot install it.
    raise ImportError(
        "llmevents.ui.tk needs a Python with tkinter. On Debian, run: apt install python3-tk"
    ) from error

_POLL_MS = 15
_STYLE_MS = 200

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
            raise ConfigTypeError(f"TkDelivery takes a Tk widget, not {type(widget).__name__}")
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
    """A scrolling conversation. Subscribe it to a bus, a run or a stream.

    Args:
        master: The parent widget.
        prompts: Show the user's message that each request added.
        draw: A function that returns Markdown for a `ToolStep` or a `CustomStep`, or `None`.
        decide: A function such as `bus.decide`. With it, a card that asks has Allow and Deny.
        options: Options for the `Text` widget, such as `height` or `background`.

    Attributes:
        text: The `Text` widget. Restyle it through its tags: `prompt`, `thinking`, `text`, `call`,
            `arguments`, `output`, `result`, `fold`, `waiting`, `note`, `warning` and `error`.
        approvals: Its `answer(allowed)` decides the first card that is asking, as for a key.
        default_via: The delivery that is used if the view is subscribed with no `via=`.
    """

    def __init__(
        self,
        master: tk.Misc | None = None,
        *,
        prompts: bool = True,
        draw: DrawStep | None = None,
        decide: Decide | None = None,
        **options: Any,
    ) -> None:
        super().__init__(master)
        look = {"wrap": "word", "font": "TkTextFont", "padx": 16, "pady": 10}
        spacing = {"spacing1": 1, "spacing2": 2, "spacing3": 1}
        flat = {"borderwidth": 0, "highlightthickness": 0, "state": "disabled"}
        self.text = tk.Text(self, look | spacing | flat | options)
        self._scrollbar = ttk.Scrollbar(self, command=self.text.yview)
        self.text.configure(yscrollcommand=self._scrolled)
        self._scrollbar.pack(side="right", fill="y")
        self.text.pack(fill="both", expand=True)
        self.text.bind("<Configure>", self._resized)
        self._style = Style(self.text, themed=not {"background", "bg"} & options.keys())
        self._style.colour_scrollbar(self._scrollbar)
        self._bars = Bars(self.text)
        Pointer(self.text, self._style, self._target_at, self._use)
        self.default_via = TkDelivery(self)
        self._layout = Layout(prompts=prompts, draw=draw, decide=decide)
        self.approvals = self._layout.approvals
        self._painter = Painter(self._layout, self.default_via, self._call_later, self._paint)
        self._timers: set[str] = set()
        self._targets: dict[Piece, dict[str, Target]] = {}
        self._pictures: dict[Piece, list[tk.PhotoImage]] = {}
        self._fitted: dict[Piece, set[Line]] = {}
        self._width = self._room()
        # The index at the top of the window when the view last scrolled to the end, or `None` once
        # the reader has scrolled away.
        self._followed_to: str | None = "1.0"
        self._top_line = 1  # During a frame, this is the line that the reader has at the top.
        self._unfolding = False
        self._call_later(_STYLE_MS, self._watch_style)

    def on_any(self, event: Event) -> None:
        self._painter.add(event)

    def load(self, history: History) -> None:
        """Show a saved conversation instead. A request that continues it does not repeat it."""
        self._layout.load(history, take_queued(self))
        self._erase()
        self._painter.wake()

    def clear(self) -> None:
        """Empty the view."""
        self._layout.clear(take_queued(self))
        self._erase()

    def open_link(self, url: str) -> None:
        """Open a link that the reader has clicked, in the browser. Override it to do otherwise."""
        # With some browsers, `open` returns only when they exit.
        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()

    def destroy(self) -> None:
        while self._timers:
            self.after_cancel(self._timers.pop())
        super().destroy()

    def _erase(self) -> None:
        self.text.configure(state="normal")
        self.text.delete("1.0", "end")
        self.text.configure(state="disabled")
        for line in set().union(*self._fitted.values()):
            self._style.release(line)
        self._targets, self._fitted, self._pictures = {}, {}, {}
        self._followed_to, self._unfolding = "1.0", False
        self._place_bars()

    def _call_later(self, delay_ms: int, callback: Callable[[], None]) -> None:
        def call() -> None:
            self._timers.discard(timer)
            callback()

        self._timers.add(timer := self.after(delay_ms, call))

    def _watch_style(self) -> None:
        self._call_later(_STYLE_MS, self._watch_style)
        em = self._style.em
        if self._style.refresh():
            self._style.colour_scrollbar(self._scrollbar)
            self._place_bars()
        # Fitting waits for this timer, so that dragging the window's edge stays smooth.
        width, self._width = self._width, self._room()
        if em != self._style.em or (width != self._width and self._fitted):
            self._layout.invalidate()
            self._painter.wake()

    def _paint(self) -> None:
        text = self.text
        top = text.index("@0,0")
        following = top == self._followed_to or text.dlineinfo("end-1c") is not None
        self._top_line = _line_of(top)
        if not self._fitted:
            self._width = self._room()
        text.configure(state="normal")
        self._layout.paint(self._draw)
        text.configure(state="disabled")
        if following and not self._unfolding:
            self._follow()
        else:
            self._followed_to = None
            if text.index("@0,0") != (top := f"{self._top_line}.{top.partition('.')[2]}"):
                text.yview(top)
        self._unfolding &= self._layout.behind
        self._place_bars()

    def _draw(self, piece: Piece, lines_after: int) -> int:
        """Replace the piece's lines in the `Text` widget, and return how many it now has."""
        drawn = Rendering(piece, self._style, self._width, partial(load_picture, self))
        size = sum(text.count("\n") for text, _ in drawn.runs)
        end = _line_of(self.text.index("end-1c")) - lines_after
        texts_and_tags: list[Any] = [item for run in drawn.runs or [("", ())] for item in run]
        self.text.replace(f"{end - piece.size}.0", f"{end}.0", *texts_and_tags)
        self._pictures.pop(piece, None)
        for number, picture in drawn.pictures:  # Tk drops an image that Python no longer holds.
            self._pictures.setdefault(piece, []).append(picture)
            self.text.image_create(f"{end - piece.size + number}.1", image=picture, pady=4)
        if end <= self._top_line > 1:
            self._top_line += size - piece.size
        for line in self._fitted.pop(piece, set()) - drawn.fitted:
            self._style.release(line)
        self._targets.pop(piece, None)
        if drawn.fitted:
            self._fitted[piece] = drawn.fitted
        if drawn.targets:
            self._targets[piece] = drawn.targets
        return size

    def _target_at(self, index: str) -> Target | None:
        lines = _line_of(self.text.index("end-1c")) - _line_of(index)
        for piece in reversed(self._layout.pieces):
            if (lines := lines - piece.size) <= 0:
                targets = self._targets.get(piece, {})
                return next((targets[t] for t in self.text.tag_names(index) if t in targets), None)
        return None

    def _use(self, target: Target) -> None:
        if target.link:
            self.open_link(target.link)
        elif target.action:
            target.action()
        elif target.source:
            self.clipboard_clear()
            self.clipboard_append(target.source())
        elif target.toggle:
            # The view must not scroll to the end, away from what the reader has opened.
            target.toggle()
            self._unfolding = self._layout.behind
            self._painter.wake()

    def _inset(self) -> int:
        options = ("padx", "borderwidth", "highlightthickness")
        return sum(self.winfo_pixels(self.text[option]) for option in options)

    def _room(self) -> int:
        """Return the width for text. Until the widget is laid out, Tk gives its width as 1."""
        width = self.text.winfo_width()
        return (width if width > 1 else self.text.winfo_reqwidth()) - 2 * self._inset()

    def _place_bars(self) -> None:
        self._bars.place(self._style.mixed(0.7), self._inset())

    def _scrolled(self, first: float, last: float) -> None:
        self._scrollbar.set(first, last)
        self._place_bars()

    def _resized(self, event: object) -> None:
        # Stay at the end unless the reader has scrolled. Only lines are compared, because wrapping
        # to a new width changes which character is at the top of the window.
        if self._followed_to and self.text.compare(
            "@0,0 linestart", "==", f"{self._followed_to} linestart"
        ):
            self._follow()
        self._place_bars()

    def _follow(self) -> None:
        self.text.yview("end")
        self._followed_to = self.text.index("@0,0")


def _line_of(index: str) -> int:
    return int(index.partition(".")[0])
