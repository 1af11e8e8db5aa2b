"""The tags that style a Tk `Text` widget, and how they follow its colours and font.

Tk cannot combine the fonts of two tags. So each distinct `Line` and `Ink` gets a tag of its own
when it is first used. They hold colours for both palettes, and a change of palette only has to
configure the tags again.
"""

import functools
import tkinter as tk
from tkinter import ttk
from typing import Any, get_args

import attrs

from llmevents.ui import palette
from llmevents.ui.pieces import Kind

# A colour for a light background and one for a dark background. `None` is the widget's own.
Colours = tuple[str | None, str | None]

_HEADING_SCALES = (1, 1.6, 1.35, 1.15, 1.05, 1, 0.9)
_READABLE = ("#1f2328", "#e6e8eb")


@attrs.frozen(cache_hash=True)
class Ink:
    """How some characters look. `level` is that of a heading, and `height` is for blank lines."""

    colours: Colours = (None, None)
    bold: bool = False
    italic: bool = False
    fixed: bool = False
    strike: bool = False
    underline: bool = False
    shaded: bool = False
    raised: bool = False
    level: int = 0
    height: int = 0


@attrs.frozen(cache_hash=True)
class Line:
    """How a line is laid out, in pixels.

    Attributes:
        left: Its left margin.
        tabs: The value of Tk's `tabs` option.
        fill: How much of the border colour is mixed into its background, from 0 to 1.
        padded: Whether the margins are filled too.
        tight: Whether to leave out the space between lines, as for a rule.
    """

    left: int = 0
    tabs: tuple[int | str, ...] = ()
    fill: float = 0
    padded: bool = False
    tight: bool = False


class Style:
    """Makes the tags of `text`. With `themed`, the widget takes a dark ttk theme's background."""

    def __init__(self, text: tk.Text, *, themed: bool) -> None:
        self._text, self._themed = text, themed
        self._tags: dict[Ink | Line, str] = {}
        self._made = 0
        self._seen: object = None
        self._before_theme: tuple[str, str] | None = None  # The old background, and the theme's.
        self.measure = functools.lru_cache(4096)(self._measure)
        # The tags named after kinds are left for the application. They outrank ours, except that
        # an answer's Markdown outranks "text".
        for kind in sorted(get_args(Kind), key=lambda kind: (kind != "text", kind != "prompt")):
            text.tag_configure(kind, foreground="")
        text.tag_raise("sel")
        self.refresh()

    def refresh(self) -> bool:
        """Follow the widget's colours, font and theme, and return whether any has changed."""
        text = self._text
        if self._themed:
            self._follow_theme()
        background, font = text.winfo_rgb(text["background"]), self._actual(text["font"])
        if (seen := (background, font, ttk.Style(text).theme_use())) == self._seen:
            return False
        self._seen, self._background, self._font = seen, background, font
        self._fixed_family = self._actual("TkFixedFont")[0]
        self.dark = self._is_dark(text["background"])
        if self._is_dark(text["foreground"]) == self.dark:
            text.configure(foreground=_READABLE[self.dark])
        self.measure.cache_clear()
        self.em = self.measure("m", Ink())
        for look, tag in self._tags.items():
            text.tag_configure(tag, self._options(look))
        return True

    def tag(self, look: Ink | Line) -> str:
        if look not in self._tags:
            self._made += 1
            self._tags[look] = tag = f"look{self._made}"
            self._text.tag_configure(tag, self._options(look))
            if isinstance(look, Line):
                self._text.tag_raise(tag, "text")
            else:
                self._text.tag_lower(tag, "prompt")
        return self._tags[look]

    def release(self, line: Line) -> None:
        """Delete the tag of `line` if it is unused. A growing table leaves many such tags."""
        if line in self._tags and not self._text.tag_nextrange(self._tags[line], "1.0"):
            self._text.tag_delete(self._tags.pop(line))

    def mixed(self, amount: float) -> str:
        """Return the background, with `amount` of the border colour mixed in."""
        pairs = zip(self._background, self._text.winfo_rgb(palette.LINE[self.dark]), strict=True)
        return "#" + "".join(f"{round(a + (b - a) * amount) >> 8:02x}" for a, b in pairs)

    def colour_scrollbar(self, scrollbar: ttk.Scrollbar) -> None:
        """Match `scrollbar` to the text. Themes that draw a native scrollbar ignore this."""
        trough, thumb, styles = self.mixed(0), self.mixed(0.5), ttk.Style(scrollbar)
        name = f"llmevents{trough[1:]}.Vertical.TScrollbar"
        styles.configure(name, background=thumb, troughcolor=trough, arrowcolor=self.mixed(1))
        styles.configure(name, bordercolor=trough, lightcolor=thumb, darkcolor=thumb)
        styles.configure(name, relief="flat", troughrelief="flat", borderwidth=0)
        styles.map(name, background=[("disabled", trough), ("active", self.mixed(1))])
        scrollbar.configure(style=name)

    def _follow_theme(self) -> None:
        text, theme = self._text, str(ttk.Style(self._text).lookup("TFrame", "background"))
        current = wanted = str(text["background"])
        if self._before_theme and current == self._before_theme[1]:
            wanted = self._before_theme[0]
        self._before_theme = None
        if theme and self._is_dark(theme) and not self._is_dark(wanted):
            self._before_theme, wanted = (wanted, theme), theme
        if wanted != current:
            text.configure(background=wanted)

    def _is_dark(self, colour: str) -> bool:
        return sum(self._text.winfo_rgb(colour)) < 3 * 0x8000

    def _actual(self, font: object) -> tuple[str, int]:
        call = self._text.tk.call
        family, size = (call("font", "actual", font, option) for option in ("-family", "-size"))
        return str(family), int(size)

    def _font_of(self, ink: Ink) -> tuple[str, int, str]:
        family, size = self._font
        scale = _HEADING_SCALES[ink.level] * (0.92 if ink.fixed else 1)
        return (
            self._fixed_family if ink.fixed else family,
            -ink.height or round(size * scale),
            "bold " * ink.bold + "italic" * ink.italic,
        )

    def _measure(self, text: str, ink: Ink) -> int:
        font = self._font_of(ink)
        return int(self._text.tk.call("font", "measure", font, "-displayof", self._text, text))

    def _options(self, look: Ink | Line) -> dict[str, Any]:
        options: dict[str, Any]
        if isinstance(look, Ink):
            options = {"foreground": look.colours[self.dark], "background": None}
            options |= {"overstrike": look.strike, "underline": look.underline}
            if look.bold or look.italic or look.fixed or look.level or look.height:
                options["font"] = self._font_of(look)
            if look.shaded:
                options["background"] = self.mixed(0.22)
            if look.raised:
                options |= {"background": self.mixed(0.35), "relief": "raised", "borderwidth": 1}
        else:
            options = {"lmargin1": look.left, "lmargin2": look.left, "tabs": look.tabs}
            if look.fill:
                options["background"] = fill = self.mixed(look.fill)
                margin = fill if look.padded else self.mixed(0)
                options |= {"lmargincolor": margin, "rmargincolor": margin}
            if look.padded:
                options["rmargin"] = self.em
            if look.tight:
                options |= {"spacing1": "0", "spacing2": "0", "spacing3": "0"}
        return {name: value for name, value in options.items() if value}
