"""When a widget paints: on its own thread, a frame at a time."""

from collections.abc import Callable

from llmevents.delivery import Delivery
from llmevents.events import Event
from llmevents.ui.transcript import Transcript

_FRAME_MS = 25
_CATCH_UP_MS = 2  # Not 0, so that the toolkit's idle work gets a turn.


class Painter:
    """While there is work, calls `paint` from the toolkit's timer: `call_later(ms, callback)`."""

    def __init__(
        self,
        transcript: Transcript,
        delivery: Delivery,
        call_later: Callable[[int, Callable[[], None]], object],
        paint: Callable[[], None],
    ) -> None:
        self._transcript = transcript
        self._delivery = delivery
        self._call_later = call_later
        self._paint = paint
        self._due = False

    def add(self, event: Event) -> None:
        if self._delivery.closed:
            return
        if not self._delivery._is_current():
            raise RuntimeError(
                "a StreamView was called from another thread: subscribe the view itself, "
                f"with via={type(self._delivery).__name__}(...) or with no via="
            )
        self._transcript.add(event)
        self.wake()

    def wake(self, delay_ms: int = _FRAME_MS) -> None:
        if self._transcript.behind and not self._due:
            self._due = True
            self._call_later(delay_ms, self._frame)

    def _frame(self) -> None:
        self._due = False
        if not self._delivery.closed:
            try:
                self._paint()
            finally:
                self.wake(_CATCH_UP_MS)
