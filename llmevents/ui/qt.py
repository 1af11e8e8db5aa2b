"""A delivery and a conversation view for Qt, through PySide6.

Streams publish events on their own threads, but widgets may be used only on the application's
thread. `QtDelivery` passes each callback to a `_Dispatcher`, which emits it as a queued signal, and
Qt then runs it in the event loop. The relay has the only lock in this module. It guards the relay's
open flag, so that no thread emits the signal once Python has begun to exit.

`StreamView` runs entirely on the application's thread. It queues events in a `Transcript`, and a
timer draws the pieces that changed. It finds a piece in the document by counting characters back
from the end, and replaces the piece with a fragment from `qt_text.py`. While the scroll bar is at
the bottom, the view keeps it there as the document grows.
"""

import atexit
import functools
import weakref
from collections.abc import Callable

from llmevents.delivery import Delivery
from llmevents.errors import needs
from llmevents.events import Event
from llmevents.process import new_lock
from llmevents.ui.painter import Painter
from llmevents.ui.pieces import Piece
from llmevents.ui.transcript import Transcript

with needs("PySide6-Essentials", "llmevents.ui.qt"):
    from PySide6.QtCore import QCoreApplication, QObject, QSize, Qt, QThread, QTimer, Signal, Slot
    from PySide6.QtGui import QTextBlockFormat, QTextCursor
    from PySide6.QtWidgets import QTextBrowser, QWidget

    from llmevents.ui.qt_text import fragment_of

__all__ = ["QtDelivery", "StreamView"]


class _Dispatcher(QObject):
    """Runs callbacks that any thread posts on the application's thread, by a queued signal."""

    posted = Signal(object)

    def __init__(self) -> None:
        super().__init__()
        self._lock = new_lock()
        self._open = True
        self.posted.connect(self._run, Qt.ConnectionType.QueuedConnection)
        # PySide deletes every object at exit. Exit handlers run in reverse order of registration,
        # so this one stops `post` before that happens.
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
def _relay(application: QCoreApplication) -> _Dispatcher:
    """Return the relay that all deliveries share.

    A relay for each delivery could be deleted on one thread while another thread emits its signal.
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
        self, owner: QObject | None = None, *, coalesce: bool = True, max_pending: int = 1000
    ) -> None:
        if not isinstance(owner, QObject | None):
            raise TypeError(f"QtDelivery takes a PySide6 QObject, not {type(owner).__name__}")
        application = QCoreApplication.instance()
        if application is None or QThread.currentThread() != application.thread():
            raise RuntimeError("create a QtDelivery after the QApplication, and on its thread")
        super().__init__(coalesce=coalesce, max_pending=max_pending)
        self._relay = _relay(application)
        if owner is not None:
            close = weakref.WeakMethod(self.close)
            owner.destroyed.connect(lambda: (method := close()) and method())

    def schedule(self, callback: Callable[[], None]) -> None:
        self._relay.post(callback)


class StreamView(QTextBrowser):
    """A scrolling conversation, with Markdown. Subscribe it to a bus or a stream.

    It loads no image and follows no link. To open links, connect to `anchorClicked`.

    Args:
        parent: The parent widget.
        prompts: Show the user's message, or the tool results, that each request added.

    Attributes:
        default_via: The delivery that is used if the view is subscribed with no `via=`.
    """

    def __init__(self, parent: QWidget | None = None, *, prompts: bool = True) -> None:
        super().__init__(parent)
        self.setOpenLinks(False)
        self.setUndoRedoEnabled(False)
        self.document().setDocumentMargin(12)
        self.document().setIndentWidth(24)
        # The scroll bar is always shown, because each time it appeared or disappeared Qt would lay
        # out the whole document again.
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOn)
        self.default_via = QtDelivery(self)
        self._transcript = Transcript(prompts=prompts)
        self._painter = Painter(self._transcript, self.default_via, self._call_later, self._paint)
        self._following = True
        self.verticalScrollBar().valueChanged.connect(self._scrolled)
        self.verticalScrollBar().rangeChanged.connect(self._follow)
        self.clear()

    def on_any(self, event: Event) -> None:
        self._painter.add(event)

    def clear(self) -> None:
        """Empty the view."""
        self._transcript.clear()
        super().clear()
        # Every piece starts a new paragraph, so the document's first paragraph stays empty. A
        # height of zero hides it.
        flat = QTextBlockFormat()
        flat.setLineHeight(0, QTextBlockFormat.LineHeightTypes.FixedHeight.value)
        QTextCursor(self.document()).setBlockFormat(flat)
        self._following = True

    def sizeHint(self) -> QSize:  # noqa: N802
        """Suggest room for about 80 columns and 26 lines in the current font."""
        font = self.fontMetrics()
        return QSize(80 * font.averageCharWidth(), 26 * font.lineSpacing())

    def _call_later(self, delay_ms: int, callback: Callable[[], None]) -> None:
        QTimer.singleShot(delay_ms, self, callback)

    def _paint(self) -> None:
        self._transcript.paint(self._draw)

    def _draw(self, piece: Piece, characters_after: int) -> int:
        """Replace the piece in the document, and return its new length in characters."""
        document = self.document()
        length = document.characterCount() - 1
        cursor = QTextCursor(document)
        cursor.beginEditBlock()
        cursor.setPosition(length - characters_after - piece.size)
        _remove(cursor, piece.size)
        if piece.text:
            cursor.insertFragment(fragment_of(piece, self.font(), self.palette()))
        cursor.endEditBlock()
        return piece.size + document.characterCount() - 1 - length

    def _scrolled(self, value: int) -> None:
        self._following = value >= self.verticalScrollBar().maximum()

    def _follow(self, minimum: int, maximum: int) -> None:
        if self._following:
            self.verticalScrollBar().setValue(maximum)


def _remove(cursor: QTextCursor, characters: int) -> None:
    """Delete `characters` characters after the cursor, keeping its paragraph's format.

    If the cursor's paragraph is empty, Qt gives it the format of the deleted text, including its
    membership of a list. This function undoes that.
    """
    was_empty = cursor.block().length() == 1
    style, character_style = cursor.blockFormat(), cursor.blockCharFormat()
    cursor.setPosition(cursor.position() + characters, QTextCursor.MoveMode.KeepAnchor)
    cursor.removeSelectedText()
    if was_empty and characters:
        if gained := cursor.currentList():
            gained.remove(cursor.block())
        cursor.setBlockFormat(style)
        cursor.setBlockCharFormat(character_style)
