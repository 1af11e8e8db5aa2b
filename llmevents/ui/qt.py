"""Qt, through PySide6: a delivery and a view."""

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


class _Relay(QObject):
    """Carries callbacks to the application's thread."""

    posted = Signal(object)

    def __init__(self) -> None:
        super().__init__()
        self._lock = new_lock()
        self._open = True
        self.posted.connect(self._run, Qt.ConnectionType.QueuedConnection)
        atexit.register(self._close)  # Ahead of PySide, which deletes every object at exit.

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
def _relay(application: QCoreApplication) -> _Relay:
    """One for all deliveries, so that no thread can emit on an object while another deletes it."""
    return _Relay()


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
        default_via: Where it runs if it is subscribed with no `via=`.
    """

    def __init__(self, parent: QWidget | None = None, *, prompts: bool = True) -> None:
        super().__init__(parent)
        self.setOpenLinks(False)
        self.setUndoRedoEnabled(False)
        self.document().setDocumentMargin(12)
        self.document().setIndentWidth(24)
        # A scroll bar that came and went would have the whole document laid out again.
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
        # Every piece opens a paragraph of its own, so the first one stays empty.
        flat = QTextBlockFormat()
        flat.setLineHeight(0, QTextBlockFormat.LineHeightTypes.FixedHeight.value)
        QTextCursor(self.document()).setBlockFormat(flat)
        self._following = True

    def sizeHint(self) -> QSize:  # noqa: N802
        """Room for a conversation, as in a text editor."""
        font = self.fontMetrics()
        return QSize(80 * font.averageCharWidth(), 26 * font.lineSpacing())

    def _call_later(self, delay_ms: int, callback: Callable[[], None]) -> None:
        QTimer.singleShot(delay_ms, self, callback)

    def _paint(self) -> None:
        self._transcript.paint(self._draw)

    def _draw(self, piece: Piece, characters_after: int) -> int:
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
    """If the paragraph before is empty, Qt gives it the format of what goes. So put that back."""
    was_empty = cursor.block().length() == 1
    style, character_style = cursor.blockFormat(), cursor.blockCharFormat()
    cursor.setPosition(cursor.position() + characters, QTextCursor.MoveMode.KeepAnchor)
    cursor.removeSelectedText()
    if was_empty and characters:
        if gained := cursor.currentList():
            gained.remove(cursor.block())
        cursor.setBlockFormat(style)
        cursor.setBlockCharFormat(character_style)
