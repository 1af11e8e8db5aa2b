"""Textual: a delivery and a view."""

import asyncio
import threading
from collections.abc import Callable
from typing import Any

from llmevents.delivery import Delivery
from llmevents.errors import needs
from llmevents.events import Event
from llmevents.ui.painter import Painter
from llmevents.ui.pieces import Piece
from llmevents.ui.transcript import Transcript

with needs("textual", "llmevents.ui.textual"):
    from rich.cells import cell_len
    from rich.segment import Segment
    from rich.style import Style
    from textual.geometry import Size
    from textual.message_pump import MessagePump
    from textual.scroll_view import ScrollView
    from textual.selection import Selection
    from textual.strip import Strip

    from llmevents.ui.rich_text import Line, lines_of

__all__ = ["StreamView", "TextualDelivery"]

_MOUNT_POLL = 0.05

# Text and style numbers. The garbage collector skips such tuples; with a `Strip` for each line, its
# pauses would grow with the conversation.
_PackedLine = tuple[tuple[str, int], ...]


class TextualDelivery(Delivery):
    """Runs handlers, plain or `async def`, in an app or a widget, until it exits or is removed.

    Args:
        node: The app or the widget.
        coalesce: As for `Delivery`.
        max_pending: As for `Delivery`.
    """

    def __init__(
        self, node: MessagePump, *, coalesce: bool = True, max_pending: int = 1000
    ) -> None:
        if not isinstance(node, MessagePump):
            raise TypeError(f"TextualDelivery takes an app or a widget, not {type(node).__name__}")
        super().__init__(coalesce=coalesce, max_pending=max_pending)
        self._node = node

    def schedule(self, callback: Callable[[], None]) -> None:
        if self.closed:
            return
        if self._node.is_running:
            self._node.call_later(self._run, callback)
        else:  # Until it runs, a node has no loop that another thread could post to.
            timer = threading.Timer(_MOUNT_POLL, self.schedule, [callback])
            timer.daemon = True
            timer.start()

    @property
    def closed(self) -> bool:
        # `is_running` cannot tell a node that has ended from one that has yet to start.
        return super().closed or self._node._closing or self._node._closed

    async def _run(self, callback: Callable[[], None]) -> None:
        self._thread = threading.current_thread()
        callback()
        await asyncio.sleep(0)  # A node whose queue is never empty would keep the loop to itself.


class StreamView(ScrollView, can_focus=True):
    """A scrolling conversation, with Markdown. Subscribe it to a bus or a stream.

    Args:
        prompts: Show the user's message, or the tool results, that each request added.
        options: Those of any widget, such as `id` and `classes`.

    Attributes:
        default_via: Where it runs if it is subscribed with no `via=`.
    """

    DEFAULT_CSS = """
    StreamView { height: 1fr; padding: 0 1; overflow-x: hidden; scrollbar-gutter: stable; }
    """

    def __init__(self, *, prompts: bool = True, **options: Any) -> None:
        super().__init__(**options)
        self.default_via = TextualDelivery(self)
        self._transcript = Transcript(prompts=prompts)
        self._painter = Painter(self._transcript, self.default_via, self._paint_later, self._paint)
        self._lines: list[_PackedLine] = []
        self._line_styles: list[Style | None] = []
        self._style_numbers: dict[Style | None, int] = {}
        self._wrap_width = 80
        self._following = True
        self._racing = False

    def on_any(self, event: Event) -> None:
        self._painter.add(event)

    def clear(self) -> None:
        """Empty the view."""
        self._transcript.clear()
        self._lines.clear()
        self._following, self._racing = True, False
        self._show()

    def render_line(self, y: int) -> Strip:
        row, width = self.scroll_offset.y + y, self.size.width
        line = self._lines[row] if row < len(self._lines) else ()
        strip = Strip([Segment(text, self._line_styles[number]) for text, number in line])
        if self.text_selection and (span := self.text_selection.get_span(row)):
            strip = self._highlight(strip, _slice(*span))
        strip = strip.apply_style(self.rich_style).crop_extend(0, width, self.rich_style)
        # Offsets make text selectable, but are slow, and nobody can aim at text that races by.
        return strip if self._racing else strip.apply_offsets(0, row)

    @property
    def allow_select(self) -> bool:
        return self.ALLOW_SELECT  # Textual would refuse, because it scrolls.

    def get_selection(self, selection: Selection) -> tuple[str, str]:
        lines = ("".join(text for text, _ in line).rstrip() for line in self._lines)
        spans = ((line, selection.get_span(row)) for row, line in enumerate(lines))
        return "\n".join(line[_slice(*span)] for line, span in spans if span), "\n"

    def on_resize(self) -> None:
        width = self.scrollable_content_region.width
        if width > 0 and width != self._wrap_width:
            self._wrap_width = width
            self._transcript.invalidate()
            self._painter.wake()
        self._show()

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        if new_value >= self.max_scroll_y or new_value < old_value:
            self._following = new_value >= self.max_scroll_y

    def _highlight(self, strip: Strip, span: slice) -> Strip:
        left, right = cell_len(strip.text[: span.start]), cell_len(strip.text[: span.stop])
        shade = Style(bgcolor=self.screen.get_component_rich_style("screen--selection").bgcolor)
        selected = Strip(Segment.apply_style(strip.crop(left, right), post_style=shade))
        return Strip.join([strip.crop(0, left), selected, strip.crop(right)])

    def _paint_later(self, delay_ms: int, callback: Callable[[], None]) -> None:
        self.set_timer(delay_ms / 1000, callback)

    def _paint(self) -> None:
        self._transcript.paint(self._draw)
        self._racing = self._following and self._transcript.behind
        self._show()

    def _draw(self, piece: Piece, lines_after: int) -> int:
        lines = lines_of(piece, self.app.console, self._wrap_width)
        end = len(self._lines) - lines_after
        self._lines[end - piece.size : end] = map(self._pack, lines)
        return len(lines)

    def _pack(self, line: Line) -> _PackedLine:
        for part in line:
            if part.style not in self._style_numbers:
                self._style_numbers[part.style] = len(self._line_styles)
                self._line_styles.append(part.style)
        return tuple((part.text, self._style_numbers[part.style]) for part in line)

    def _show(self) -> None:
        self.virtual_size = Size(self._wrap_width, len(self._lines))
        if self._following:
            # Not `scroll_end`, which in some versions scrolls again later, under the reader.
            self.scroll_to(y=self.max_scroll_y, animate=False, immediate=True, force=True)
        self.refresh()


def _slice(start: int, end: int) -> slice:
    """A selection's span of characters. It ends at -1 if it goes on to the next line."""
    return slice(start, None if end < 0 else end)
