"""A delivery and a conversation view for Textual.

Streams publish events on their own threads. `TextualDelivery` posts each callback to the message
queue of a node (an app or a widget), which runs it on the app's event loop. While the node has not
started, a timer thread retries the post. Once the node exits or is removed, the delivery is closed.

`StreamView` runs entirely on the app's event loop, so it needs no lock. It queues events in a
`Layout`, and a timer renders the pieces that changed into one flat list of wrapped lines.
Textual asks for the visible lines through `render_line`. A change of width or theme renders every
piece again.

The view has two flags. `_following` means that it is scrolled to the bottom, and stays there as
text arrives. `_scrolling_fast` means that it is following and also has more to draw, so the text is
moving fast. The view then skips the work that makes text selectable.
"""

import asyncio
import threading
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from llmevents import Event
from llmevents.delivery import Delivery
from llmevents.helpers import ConfigTypeError, needs, take_queued
from llmevents.ui.approvals import Decide
from llmevents.ui.layout import DrawStep, History, Layout
from llmevents.ui.painter import Painter
from llmevents.ui.pieces import Piece

with needs("textual", "llmevents.ui.textual"):
    from rich.cells import cell_len
    from rich.segment import Segment
    from rich.style import Style
    from textual.binding import Binding, BindingType
    from textual.events import Click
    from textual.geometry import Size
    from textual.message_pump import MessagePump
    from textual.scroll_view import ScrollView
    from textual.selection import Selection
    from textual.strip import Strip

    from llmevents.ui.rich.text import Line, lines_of

# The seconds between attempts to post to a node that has not started.
_MOUNT_POLL = 0.05

# A rendered line, as pairs of text and an index into `_line_styles`. The garbage collector stops
# tracking tuples that hold only strings and numbers. With a `Strip` stored for each line, its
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
            raise ConfigTypeError(
                f"TextualDelivery takes an app or a widget, not {type(node).__name__}"
            )
        super().__init__(coalesce=coalesce, max_pending=max_pending)
        self._node = node

    def schedule(self, callback: Callable[[], None]) -> None:
        if self.closed:
            return
        if self._node.is_running:
            self._node.call_later(self._run, callback)
        else:  # A node that has not started has no event loop to post to, so try again later.
            timer = threading.Timer(_MOUNT_POLL, self.schedule, [callback])
            timer.daemon = True
            timer.start()

    @property
    def closed(self) -> bool:
        # `_closing` and `_closed` are private members of Textual's `MessagePump`. They are needed
        # because the public `is_running` is false both before a node starts and after it ends.
        return super().closed or self._node._closing or self._node._closed  # noqa: SLF001

    async def _run(self, callback: Callable[[], None]) -> None:
        self._thread = threading.current_thread()
        callback()
        # Yield to the event loop. A node whose queue never empties would starve the other tasks.
        await asyncio.sleep(0)


class StreamView(ScrollView, can_focus=True):
    """A scrolling conversation, with Markdown and tool cards. Subscribe it to a bus or a stream.

    A click on a fold opens or closes it, and Ctrl-O does so for the last one in sight.

    Args:
        prompts: Show the user's message, or the tool results, that each request added.
        draw: A function that returns Markdown for a `ToolStep` or a `CustomStep`, or `None`.
        decide: A function such as `bus.decide`. With it, a card that asks has Allow and Deny.
        options: The keyword arguments of any Textual widget, such as `id` and `classes`.

    Attributes:
        approvals: Its `answer(allowed)` decides the first card that is asking, as for a key.
        default_via: The delivery that is used if the view is subscribed with no `via=`.
    """

    DEFAULT_CSS = """
    StreamView { height: 1fr; padding: 0 1; overflow-x: hidden; scrollbar-gutter: stable; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+o", "toggle_fold", "Unfold")]

    def __init__(
        self,
        *,
        prompts: bool = True,
        draw: DrawStep | None = None,
        decide: Decide | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.default_via = TextualDelivery(self)
        self._layout = Layout(prompts=prompts, draw=draw, decide=decide)
        self.approvals = self._layout.approvals
        self._painter = Painter(self._layout, self.default_via, self._paint_later, self._paint)
        self._lines: list[_PackedLine] = []
        self._line_styles: list[Style | None] = []
        self._style_numbers: dict[Style | None, int] = {}
        self._wrap_width = 80
        self._following = True
        self._scrolling_fast = False

    def on_any(self, event: Event) -> None:
        self._painter.add(event)

    def clear(self) -> None:
        """Empty the view."""
        self._layout.clear(take_queued(self))
        self._erase()

    def load(self, history: History) -> None:
        """Show a saved conversation in place of what is there. The next call does not repeat it."""
        self._layout.load(history, take_queued(self))
        self._erase()
        if self.is_mounted:
            self._painter.wake()

    def _erase(self) -> None:
        self._lines.clear()
        self._following, self._scrolling_fast = True, False
        if self.is_mounted:
            self._show()

    def on_mount(self) -> None:
        self.watch(self.app, "theme", self._redraw_all, init=False)
        self._painter.wake()

    def on_click(self, event: Click) -> None:
        if offset := event.get_content_offset(self):
            row = self.scroll_offset.y + offset.y
            self._press(row, offset.x)
            self._toggle(self._folds_in(row, row + 1))

    def _press(self, row: int, column: int) -> None:
        """Use the button at this place. A row of them has a blank line above it."""
        end = len(self._lines)
        for piece in reversed(self._layout.pieces):
            if (end := end - piece.size) <= row:
                left = 2 * piece.depth
                for span in (
                    piece.blocks()[0].spans
                    if piece.kind == "buttons" and row == end + 1 and not piece.final
                    else ()
                ):
                    if span.action and left <= column < left + cell_len(span.text):
                        span.action()
                    left += cell_len(span.text)
                return

    def action_toggle_fold(self) -> None:
        top = self.scroll_offset.y
        self._toggle(self._folds_in(top, top + self.size.height))

    def _folds_in(self, top: int, bottom: int) -> Iterator[Callable[[], None]]:
        """Yield the toggle of each fold whose button is in these rows, from the last upwards."""
        end = len(self._lines)
        for piece in reversed(self._layout.pieces):
            if end <= top:
                return
            end -= piece.size
            if piece.toggle and piece.size and end < bottom:
                yield piece.toggle

    def _toggle(self, folds: Iterator[Callable[[], None]]) -> None:
        if toggle := next(folds, None):
            # Following the tail would scroll away from what the reader has opened.
            self._following = False
            toggle()
            self._painter.wake()

    def _redraw_all(self) -> None:
        self._layout.invalidate()
        self._painter.wake()

    def render_line(self, y: int) -> Strip:
        row, width = self.scroll_offset.y + y, self.size.width
        line = self._lines[row] if row < len(self._lines) else ()
        strip = Strip([Segment(text, self._line_styles[number]) for text, number in line])
        if self.text_selection and (span := self.text_selection.get_span(row)):
            strip = self._highlight(strip, _slice(*span))
        strip = strip.apply_style(self.rich_style).crop_extend(0, width, self.rich_style)
        # Offsets make text selectable, but are slow to apply. They are skipped while the text
        # scrolls too fast for anyone to select it.
        return strip if self._scrolling_fast else strip.apply_offsets(0, row)

    @property
    def allow_select(self) -> bool:
        # By default, Textual allows no selection in a widget that scrolls.
        return self.ALLOW_SELECT

    def get_selection(self, selection: Selection) -> tuple[str, str]:
        lines = ("".join(text for text, _ in line).rstrip() for line in self._lines)
        spans = ((line, selection.get_span(row)) for row, line in enumerate(lines))
        return "\n".join(line[_slice(*span)] for line, span in spans if span), "\n"

    def on_resize(self) -> None:
        width = self.scrollable_content_region.width
        if width > 0 and width != self._wrap_width:
            self._wrap_width = width
            self._redraw_all()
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
        self._layout.paint(self._draw)
        self._scrolling_fast = self._following and self._layout.behind
        self._show()

    def _draw(self, piece: Piece, lines_after: int) -> int:
        """Replace the piece's lines in `_lines`, and return how many it now has."""
        dark = self.app.current_theme.dark
        lines = lines_of(piece, self.app.console, self._wrap_width, dark=dark)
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
            # In some versions of Textual, `scroll_end` scrolls again later, which would move the
            # view after the reader has scrolled up.
            self.scroll_to(y=self.max_scroll_y, animate=False, immediate=True, force=True)
        elif not self._layout.behind:
            self._following = self.scroll_y >= self.max_scroll_y
        self.refresh()


def _slice(start: int, end: int) -> slice:
    """Convert a selection's span to a slice. An `end` of -1 means the rest of the line."""
    return slice(start, None if end < 0 else end)
