"""What the mouse does in a Tk view: it opens folds, copies code, and shows and follows links."""

import tkinter as tk
from collections.abc import Callable

from llmevents.ui.tk.style import Style
from llmevents.ui.tk.text import Target

# A press and a release that are more pixels apart than this are not a click.
_CLICK_TOLERANCE = 4


class Pointer:
    """Handles the mouse in `text`. `find` returns the target at an index, and `act` uses one."""

    def __init__(
        self,
        text: tk.Text,
        style: Style,
        find: Callable[[str], Target | None],
        act: Callable[[Target], None],
    ) -> None:
        self._text, self._style, self._find, self._act = text, style, find, act
        self._cursor = text["cursor"]
        self._hint = tk.Label(text, padx=6, pady=3, justify="left")
        self._pressed: tuple[Target, int, int] | None = None
        text.bind("<Motion>", self._hover)
        text.bind("<Leave>", lambda event: self._hint.place_forget())
        text.bind("<Button-1>", self._press)
        text.bind("<ButtonRelease-1>", self._release)

    def _target(self, event: "tk.Event[tk.Text]") -> Target | None:
        # Tk gives the nearest character, which may be far from the pointer.
        index = self._text.index(f"@{event.x},{event.y}")
        x, y, width, height = self._text.bbox(index) or (0, 0, -1, -1)
        inside = (
            x <= event.x <= x + width
            and y - _CLICK_TOLERANCE <= event.y <= y + height + _CLICK_TOLERANCE
        )
        return self._find(index) if inside else None

    def _hover(self, event: "tk.Event[tk.Text]") -> Target | None:
        target = self._target(event)
        cursor = "hand2" if target else self._cursor
        if str(self._text["cursor"]) != str(cursor):
            self._text.configure(cursor=cursor)
        if target and target.link:
            self._show_hint(target.link, event)
        else:
            self._hint.place_forget()
        return target

    def _press(self, event: "tk.Event[tk.Text]") -> str | None:
        # The target is noted now, because new text may move it before the release.
        target = self._hover(event)
        self._pressed = (target, event.x, event.y) if target else None
        return "break" if target and not target.link else None

    def _release(self, event: "tk.Event[tk.Text]") -> None:
        if self._pressed:
            (target, x, y), self._pressed = self._pressed, None
            if max(abs(event.x - x), abs(event.y - y)) <= _CLICK_TOLERANCE:
                if target.source:
                    self._show_hint("Copied", event)
                self._act(target)

    def _show_hint(self, words: str, event: "tk.Event[tk.Text]") -> None:
        """Show `words` near the pointer, but never under it."""
        text, hint = self._text, self._hint
        hint.configure(text=words[:300], wraplength=text.winfo_width() - 20)
        hint.configure(background=self._style.mixed(0.5), foreground=text["foreground"])
        x = max(min(event.x, text.winfo_width() - hint.winfo_reqwidth()), 0)
        below = event.y < text.winfo_height() // 2
        y, anchor = (event.y + 18, "nw") if below else (event.y - 14, "sw")
        hint.place_configure({"anchor": anchor}, x=x, y=y, bordermode="ignore")
        hint.lift()
