"""The vertical bars beside cards and quotes, in a Tk `Text` widget.

A tag cannot draw a bar beside wrapped lines, and a bar made of characters would be copied with the
text. So thin frames are placed over the widget, only for the lines that are in sight.
"""

import tkinter as tk
from collections.abc import Iterator

_PREFIX = "bar"


def bar_tag(x: int) -> str:
    """Return the tag for lines that have a bar `x` pixels from the left of the text."""
    return f"{_PREFIX}{x}"


class Bars:
    """Places the bars of `text`. Call `place` whenever its lines have moved."""

    def __init__(self, text: tk.Text) -> None:
        self._text = text
        self._frames: list[tk.Frame] = []

    def place(self, colour: str, left: int) -> None:
        """Show the bars that are in sight. `left` is the x at which the text starts."""
        bars = list(self._in_sight())
        while len(self._frames) < len(bars):
            self._frames.append(frame := tk.Frame(self._text))
            for sequence in ("<MouseWheel>", "<Button-4>", "<Button-5>"):
                frame.bind(sequence, self._pass_on_wheel)
        for frame, (x, top, bottom) in zip(self._frames, bars, strict=False):
            frame.configure(background=colour)
            frame.place(x=left + x, y=top, width=2, height=bottom - top, bordermode="ignore")
        for frame in self._frames[len(bars) :]:
            frame.place_forget()

    def _pass_on_wheel(self, event: "tk.Event[tk.Frame]") -> None:
        if event.num in (4, 5):
            self._text.event_generate(f"<Button-{event.num}>")
        else:
            self._text.event_generate("<MouseWheel>", delta=event.delta)

    def _in_sight(self) -> Iterator[tuple[int, int, int]]:
        """Yield the x, the top and the bottom of each bar."""
        text, height = self._text, self._text.winfo_height()
        margin = text.winfo_pixels(text["pady"])
        first, last = text.index("@0,0"), text.index(f"@0,{height} lineend +1c")
        for tag in (tag for tag in text.tag_names() if tag.removeprefix(_PREFIX).isdigit()):
            found = text.tag_prevrange(tag, f"{first}+1c")
            if not found or text.compare(found[1], "<=", first):
                found = text.tag_nextrange(tag, first, last)
            while found:
                start = first if text.compare(found[0], "<", first) else found[0]
                top, end = text.dlineinfo(start), text.dlineinfo(f"{found[1]}-1c")
                if top:
                    bottom = min(end[1] + end[3] if end else height, height - margin)
                    yield int(tag.removeprefix(_PREFIX)), max(top[1], margin), bottom
                found = text.tag_nextrange(tag, found[1], last)
