"""Decides when a widget paints: on its own thread, and at most once a frame."""

from collections.abc import Callable

from llmevents import Event
from llmevents.delivery import Delivery
from llmevents.helpers import runs_on_this_thread
from llmevents.ui.highlight import load_pygments
from llmevents.ui.layout import Layout

_FRAME_MS = 25
_CATCH_UP_MS = 2  # With 0, the toolkit's idle work would never get a turn.
_TICK_MS = 250  # The waiting mark and a running tool's time are redrawn this often.


class Painter:
    """While there is work, calls `paint` from the toolkit's timer: `call_later(ms, callback)`."""

    def __init__(
        self,
        layout: Layout,
        delivery: Delivery,
        call_later: Callable[[int, Callable[[], None]], object],
        paint: Callable[[], None],
    ) -> None:
        load_pygments()
        self._layout = layout
        self._delivery = delivery
        self._call_later = call_later
        self._paint = paint
        self._due = self._tick_due = False

    def add(self, event: Event) -> None:
        if self._delivery.closed:
            return
        if not runs_on_this_thread(self._delivery):
            raise RuntimeError(
                "a StreamView was called from another thread: subscribe the view itself, "
                f"with via={type(self._delivery).__name__}(...) or with no via="
            )
        self._layout.add(event)
        self.wake()

    def wake(self, delay_ms: int = _FRAME_MS) -> None:
        if self._layout.behind and not self._due:
            self._due = True
            self._call_later(delay_ms, self._frame)
        if self._layout.moving and not self._tick_due:
            self._tick_due = True
            self._call_later(_TICK_MS, self._tick)

    def _tick(self) -> None:
        self._tick_due = False
        if not self._delivery.closed:
            self._layout.tick()
            self.wake(_CATCH_UP_MS)

    def _frame(self) -> None:
        self._due = False
        if not self._delivery.closed:
            try:
                self._paint()
            finally:
                self.wake(_CATCH_UP_MS)
