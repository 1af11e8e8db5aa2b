"""`ChatView` for Qt."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from llmevents.ui.chat_control import ChatControl, decider
from llmevents.ui.layout import DrawStep
from llmevents.ui.qt.binding import QtCore, QtGui, QtWidgets
from llmevents.ui.qt.view import StreamView

if TYPE_CHECKING:
    from llmevents import Chat

_Key, _Modifier = QtCore.Qt.Key, QtCore.Qt.KeyboardModifier
_Step = QtWidgets.QAbstractSlider.SliderAction


class ChatView(QtWidgets.QWidget):
    """A whole chat: the conversation, a composer, its buttons, and a line of status.

    Enter sends, and Shift+Enter begins a new line. Esc stops, Ctrl+R regenerates, Ctrl+E edits the
    last message, Ctrl+Y allows and Ctrl+N denies. Page Up and Page Down scroll.

    Args:
        chat: The chat to show. Close it yourself when the window has closed.
        parent: The parent widget.
        draw: A function that returns Markdown for a `ToolStep` or a `CustomStep`, or `None`.
        by: Who decides approvals here. By default, the system's user.

    Attributes:
        view: The `StreamView`.
        composer: The `QPlainTextEdit` to type in.
    """

    def __init__(
        self,
        chat: "Chat",
        parent: QtWidgets.QWidget | None = None,
        *,
        draw: DrawStep | None = None,
        by: str | None = None,
    ) -> None:
        decide = decider(chat, by)
        super().__init__(parent)
        self.view = StreamView(draw=draw, decide=decide)
        self.composer = QtWidgets.QPlainTextEdit()
        self.composer.setPlaceholderText("Message")
        self.composer.setTabChangesFocus(True)
        self.composer.setFixedHeight(4 * self.composer.fontMetrics().lineSpacing())
        self._status = QtWidgets.QLabel()
        self._status.setTextFormat(QtCore.Qt.TextFormat.PlainText)
        self._status.setWordWrap(True)
        self._status.setSizePolicy(
            QtWidgets.QSizePolicy.Policy.Ignored, QtWidgets.QSizePolicy.Policy.Preferred
        )
        self._control = control = ChatControl(
            chat, self.view, self.composer.toPlainText, self._write, self._refresh
        )
        bar = QtWidgets.QHBoxLayout()
        bar.addStretch()
        self._buttons: dict[str, QtWidgets.QPushButton] = {}
        actions = {
            "Edit": control.edit,
            "Regenerate": control.regenerate,
            "Stop": control.stop,
            "Send": control.send,
        }
        for text, action in actions.items():
            self._buttons[text] = button = QtWidgets.QPushButton(text)
            button.clicked.connect(lambda *_, action=action: self._act(action))
            bar.addWidget(button)
        column = QtWidgets.QVBoxLayout(self)
        column.addWidget(self.view, 1)
        column.addWidget(self.composer)
        column.addLayout(bar)
        column.addWidget(self._status)
        for widget in (self.composer, self.view, *self._buttons.values()):
            widget.installEventFilter(self)
        self.setFocusProxy(self.composer)
        self.composer.setFocus()
        self.destroyed.connect(lambda: control.disconnect())
        control.connect()

    def eventFilter(self, watched: QtCore.QObject, event: QtCore.QEvent) -> bool:  # noqa: N802
        is_press = event.type() == QtCore.QEvent.Type.KeyPress
        if (
            is_press
            and isinstance(event, QtGui.QKeyEvent)
            and (action := self._action_for(watched, event))
        ):
            self._act(action)
            return True
        return False

    def _action_for(
        self, watched: QtCore.QObject, event: QtGui.QKeyEvent
    ) -> Callable[[], object] | None:
        control, answer = self._control, self.view.approvals.answer
        scroll = self.view.verticalScrollBar().triggerAction
        keys: dict[int, Callable[[], object]] = {}
        modifiers = event.modifiers() & ~_Modifier.KeypadModifier
        if modifiers == _Modifier.ControlModifier:
            keys = {
                _Key.Key_R: control.regenerate,
                _Key.Key_E: control.edit,
                _Key.Key_Y: partial(answer, True),
                _Key.Key_N: partial(answer, False),
            }
        elif modifiers == _Modifier.NoModifier:
            keys = {
                _Key.Key_Escape: control.stop,
                _Key.Key_PageUp: partial(scroll, _Step.SliderPageStepSub),
                _Key.Key_PageDown: partial(scroll, _Step.SliderPageStepAdd),
            }
            if watched is self.composer:
                keys[_Key.Key_Return] = keys[_Key.Key_Enter] = control.send
        return keys.get(event.key())

    def _act(self, action: Callable[[], object]) -> None:
        action()
        self.composer.setFocus()

    def _write(self, text: str) -> None:
        self.composer.setPlainText(text)
        self.composer.moveCursor(QtGui.QTextCursor.MoveOperation.End)

    def _refresh(self) -> None:
        control = self._control
        self._status.setText(control.status)
        enabled = {"Send": not control.can_stop, "Stop": control.can_stop}
        for text, button in self._buttons.items():
            button.setEnabled(enabled.get(text, control.can_redo))
