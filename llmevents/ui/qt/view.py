"""A delivery and a conversation view for Qt, through PySide6 or PyQt6.

Streams publish events on their own threads, but widgets may be used only on the application's
thread. `QtDelivery` passes each callback to a `_Dispatcher`, which emits it as a queued signal, and
Qt then runs it in the event loop. The dispatcher has the only lock in this module. The lock guards
its open flag, so that no thread emits the signal once Python has begun to exit.

`StreamView` runs entirely on the application's thread. It queues events in a `Layout`, and a
timer has the pieces that changed written to the document by `text.py`. `boxes.py` paints the
boxes behind that text, and says which button is under the mouse. The buttons are not links, so
`anchorClicked` reports only real addresses. While the scroll bar is at the bottom, the view keeps
it there as the document grows.
"""

import atexit
import functools
import weakref
from collections.abc import Callable

from llmevents import Event
from llmevents.delivery import Delivery
from llmevents.helpers import ConfigTypeError, take_queued
from llmevents.system.process import new_lock
from llmevents.ui.approvals import Decide
from llmevents.ui.layout import DrawStep, History, Layout
from llmevents.ui.painter import Painter
from llmevents.ui.pieces import Piece
from llmevents.ui.qt.binding import QtCore, QtGui, QtWidgets, Signal, Slot
from llmevents.ui.qt.boxes import Boxes, Row
from llmevents.ui.qt.text import BUTTON, Writer, hide_paragraph

_COPIED_MS = 1500  # A Copy button reads "Copied" for this long.


class _Dispatcher(QtCore.QObject):
    """Runs callbacks that any thread posts on the application's thread, by a queued signal."""

    posted = Signal(object)

    def __init__(self) -> None:
        super().__init__()
        self._lock = new_lock()
        self._open = True
        self.posted.connect(self._run, QtCore.Qt.ConnectionType.QueuedConnection)
        # The binding deletes every object at exit. Exit handlers run in reverse order of
        # registration, so this one stops `post` before that happens.
        atexit.register(self._close)

    def post(self, callback: Callable[[], None]) -> None:
        with self._lock:
            if not self._open:
                raise RuntimeError("Qt has shut down")
            self.posted.emit(callback)

    @Slot(object)
    def _run(self, callback: Callable[[], None]) -> None:
        callback()

    def _close(self) -> None:
        with self._lock:
            self._open = False


@functools.lru_cache(maxsize=1)
def _shared_dispatcher(application: QtCore.QCoreApplication) -> _Dispatcher:
    """Return the dispatcher that all deliveries share.

    If each delivery had its own, one thread could delete it while another emits its signal.
    """
    return _Dispatcher()


class QtDelivery(Delivery):
    """Runs handlers in the application's event loop. Create it on that thread.

    Args:
        owner: The delivery closes when this object is destroyed.
        coalesce: As for `Delivery`.
        max_pending: As for `Delivery`.
    """

    def __init__(
        self, owner: QtCore.QObject | None = None, *, coalesce: bool = True, max_pending: int = 1000
    ) -> None:
        if not isinstance(owner, QtCore.QObject | None):
            binding = QtCore.__name__.partition(".")[0]
            raise ConfigTypeError(
                f"QtDelivery takes a {binding} QObject, not {type(owner).__name__}"
            )
        application = QtCore.QCoreApplication.instance()
        if application is None or QtCore.QThread.currentThread() != application.thread():
            raise RuntimeError("create a QtDelivery after the QApplication, and on its thread")
        super().__init__(coalesce=coalesce, max_pending=max_pending)
        self._dispatcher = _shared_dispatcher(application)
        if owner is not None:
            close = weakref.WeakMethod(self.close)
            owner.destroyed.connect(lambda: (method := close()) and method())

    def schedule(self, callback: Callable[[], None]) -> None:
        self._dispatcher.post(callback)


class StreamView(QtWidgets.QTextBrowser):
    """A scrolling conversation, with Markdown and tool cards. Subscribe it to a bus or a stream.

    It loads no image and follows no link. To open links, connect to `anchorClicked`.

    Args:
        parent: The parent widget.
        prompts: Show the user's message, or the tool results, that each request added.
        draw: A function that returns Markdown for a `ToolStep` or a `CustomStep`, or `None`.
        decide: A function such as `bus.decide`. With it, a card that asks has Allow and Deny.

    Attributes:
        approvals: Its `answer(allowed)` decides the first card that is asking, as for a key.
        default_via: The delivery that is used if the view is subscribed with no `via=`.
    """

    def __init__(
        self,
        parent: QtWidgets.QWidget | None = None,
        *,
        prompts: bool = True,
        draw: DrawStep | None = None,
        decide: Decide | None = None,
    ) -> None:
        super().__init__(parent)
        self.setOpenLinks(False)
        self.setUndoRedoEnabled(False)
        self.document().setDocumentMargin(16)
        # The scroll bar is always shown, because each time it appeared or disappeared Qt would lay
        # out the whole document again.
        self.setVerticalScrollBarPolicy(QtCore.Qt.ScrollBarPolicy.ScrollBarAlwaysOn)
        self.default_via = QtDelivery(self)
        self._timers: dict[int, Callable[[], None]] = {}
        self._layout = Layout(prompts=prompts, draw=draw, decide=decide)
        self.approvals = self._layout.approvals
        self._painter = Painter(self._layout, self.default_via, self._call_later, self._paint)
        self._writer = self._new_writer()
        self._following = True
        self._unfolding = False  # While a fold opens, the view stays where the reader clicked.
        self._copied: int | None = None
        self.verticalScrollBar().valueChanged.connect(self._scrolled)
        self.verticalScrollBar().rangeChanged.connect(self._follow)
        self.clear()

    def on_any(self, event: Event) -> None:
        self._painter.add(event)

    def load(self, history: History) -> None:
        """Replace what is shown with a saved conversation. The next call does not repeat it."""
        self._layout.load(history, take_queued(self))
        self._empty()
        self._painter.wake()

    def clear(self) -> None:
        """Empty the view."""
        self._layout.clear(take_queued(self))
        self._empty()

    def sizeHint(self) -> QtCore.QSize:  # noqa: N802
        """Suggest room for about 80 columns and 26 lines in the current font."""
        font = self.fontMetrics()
        return QtCore.QSize(80 * font.averageCharWidth(), 26 * font.lineSpacing())

    def changeEvent(self, event: QtCore.QEvent) -> None:  # noqa: N802
        super().changeEvent(event)
        kinds = (QtCore.QEvent.Type.PaletteChange, QtCore.QEvent.Type.FontChange)
        # Qt may send these before `__init__` has finished.
        if event.type() in kinds and hasattr(self, "_writer"):
            old, self._writer = self._writer, self._new_writer()
            if (old.dark, old.font) != (self._writer.dark, self._writer.font):
                self._layout.invalidate()
                self._painter.wake()

    def paintEvent(self, event: QtGui.QPaintEvent) -> None:  # noqa: N802
        Boxes(self).paint(dark=self._writer.dark, copied=self._copied)
        super().paintEvent(event)

    def mouseMoveEvent(self, event: QtGui.QMouseEvent) -> None:  # noqa: N802
        super().mouseMoveEvent(event)
        if self.anchorAt(event.position().toPoint()) or Boxes(self).button_at(event.position()):
            self.viewport().setCursor(QtCore.Qt.CursorShape.PointingHandCursor)
        else:
            self.viewport().unsetCursor()

    def mouseReleaseEvent(self, event: QtGui.QMouseEvent) -> None:  # noqa: N802
        point = event.position().toPoint()
        if (anchor := self.anchorAt(point)).startswith(
            BUTTON
        ) and not self.textCursor().hasSelection():
            piece = self._piece_at(self.cursorForPosition(point).position())
            for span in (
                span for block in (piece.blocks() if piece else ()) for span in block.spans
            ):
                if (
                    span.action
                    and BUTTON + span.text == anchor
                    and event.button() == QtCore.Qt.MouseButton.LeftButton
                ):
                    span.action()
            return
        super().mouseReleaseEvent(event)
        # A drag that selects text may end on a button.
        if event.button() != QtCore.Qt.MouseButton.LeftButton or self.textCursor().hasSelection():
            return
        if row := Boxes(self).button_at(event.position()):
            self._press(row)

    def timerEvent(self, event: QtCore.QTimerEvent) -> None:  # noqa: N802
        if callback := self._timers.pop(event.timerId(), None):
            self.killTimer(event.timerId())
            callback()
        else:
            super().timerEvent(event)

    def _call_later(self, delay_ms: int, callback: Callable[[], None]) -> None:
        # The view's own timers end with it, and PyQt6 has no `singleShot` that does.
        self._timers[self.startTimer(delay_ms)] = callback

    def _new_writer(self) -> Writer:
        dark = self.palette().base().color().lightness() < 128
        return Writer(self.document(), self.font(), dark=dark)

    def _empty(self) -> None:
        super().clear()
        hide_paragraph(QtGui.QTextCursor(self.document()))
        self._following, self._unfolding, self._copied = True, False, None

    def _paint(self) -> None:
        self._layout.paint(self._writer.draw)
        # Qt repaints only the text that changed, but a box reaches beyond its text.
        self.viewport().update()
        if self._unfolding and not self._layout.behind:
            self._unfolding = False
            self._scrolled(self.verticalScrollBar().value())

    def _press(self, row: Row) -> None:
        piece = self._piece_at(row.block.position())
        if piece and piece.toggle:
            self._following, self._unfolding = False, True
            piece.toggle()
            self._painter.wake()
        elif piece:
            # The piece may have been cut since it was drawn, and so have lost the block.
            for block in piece.blocks()[row.place.index :][:1]:
                QtWidgets.QApplication.clipboard().setText(block.source())
                self._show_copied(row.block.position())
                self._call_later(_COPIED_MS, lambda: self._show_copied(None))

    def _piece_at(self, position: int) -> Piece | None:
        for piece in self._layout.pieces:
            if (position := position - piece.size) <= 0:
                return piece
        return None

    def _show_copied(self, position: int | None) -> None:
        self._copied = position
        self.viewport().update()

    def _scrolled(self, value: int) -> None:
        self._following = not self._unfolding and value >= self.verticalScrollBar().maximum()

    def _follow(self, minimum: int, maximum: int) -> None:
        if self._following:
            self.verticalScrollBar().setValue(maximum)
