"""`ChatView` for Textual."""

from typing import TYPE_CHECKING, Any, ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.events import Key
from textual.widget import Widget
from textual.widgets import Static, TextArea

from llmevents.ui.chat_control import ChatControl, decider
from llmevents.ui.layout import DrawStep
from llmevents.ui.textual.view import StreamView

if TYPE_CHECKING:
    from llmevents import Chat


class _Composer(TextArea):
    async def on_key(self, event: Key) -> None:
        """A binding with priority would overtake the characters that were typed just before it."""
        if event.key == "enter":
            event.prevent_default()
            event.stop()
            await self.app.run_action("do('send')", self.parent)


class ChatView(Widget):
    """A whole chat: the conversation, a composer and a line of status.

    Enter sends, and Ctrl+J begins a new line. Esc stops, Ctrl+R regenerates, Ctrl+E edits the last
    message, Ctrl+Y allows and Ctrl+N denies. Page Up and Page Down scroll. A `Footer` shows the
    keys.

    Args:
        chat: The chat to show. Close it yourself when the window has closed.
        draw: A function that returns Markdown for a `ToolStep` or a `CustomStep`, or `None`.
        by: Who decides approvals here. By default, the system's user.

    Attributes:
        view: The `StreamView`.
        composer: The `TextArea` to type in.
    """

    DEFAULT_CSS = """
    ChatView { height: 1fr; }
    ChatView > StreamView { scrollbar-size-vertical: 1; }
    ChatView > Static { height: auto; padding: 0 2; color: $text-muted; }
    ChatView > TextArea, ChatView > TextArea:focus {
        height: auto; max-height: 10; margin-top: 1;
        border: round $primary; background: $background;
    }
    """
    # Most have priority, because the composer would otherwise take the keys.
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "do('send')", "Send"),
        Binding("ctrl+j,shift+enter", "new_line", "New line"),
        Binding("escape", "do('stop')", "Stop", priority=True),
        Binding("ctrl+r", "do('regenerate')", "Regenerate", priority=True),
        Binding("ctrl+e", "do('edit')", "Edit", priority=True),
        Binding("ctrl+o", "unfold", "Unfold", priority=True),
        Binding("ctrl+y", "answer(True)", show=False, priority=True),
        Binding("ctrl+n", "answer(False)", show=False, priority=True),
        Binding("pageup", "page(-1)", show=False, priority=True),
        Binding("pagedown", "page(1)", show=False, priority=True),
    ]

    def __init__(
        self, chat: "Chat", *, draw: DrawStep | None = None, by: str | None = None, **options: Any
    ) -> None:
        super().__init__(**options)
        self.view = StreamView(draw=draw, decide=decider(chat, by))
        self.view.can_focus = False  # Typing must still go to the composer after a click.
        self.composer = _Composer()
        self._status = Static(id="status", markup=False)
        self._control = ChatControl(
            chat, self.view, lambda: self.composer.text, self._write, self._show_status
        )

    def compose(self) -> ComposeResult:
        yield self.view
        yield self.composer
        yield self._status

    def on_mount(self) -> None:
        self.composer.focus()
        self._control.connect()

    def on_unmount(self) -> None:
        self._control.disconnect()

    def action_do(self, name: str) -> None:
        getattr(self._control, name)()
        if name == "send":
            self.view.scroll_end(animate=False, immediate=True)

    def action_new_line(self) -> None:
        self.composer.insert("\n")

    def action_unfold(self) -> None:
        self.view.action_toggle_fold()

    def action_answer(self, allowed: bool) -> None:
        self.view.approvals.answer(allowed)

    def action_page(self, direction: int) -> None:
        self.view.scroll_relative(y=direction * (self.view.size.height - 1), animate=False)

    def _write(self, text: str) -> None:
        self.composer.text = text
        self.composer.move_cursor(self.composer.document.end)

    def _show_status(self) -> None:
        self._status.update(self._control.status)
