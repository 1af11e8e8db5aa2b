"""The Textual app behind `llmevents tui`."""

from typing import ClassVar

from textual.actions import SkipAction
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Footer

from llmevents import Chat
from llmevents.ui.textual.chat_view import ChatView


class ChatApp(App[None]):
    """`opening` is a message to send as soon as the app starts."""

    ENABLE_COMMAND_PALETTE = False
    CSS = """
    ChatView > StreamView { padding: 1 1 0 2; }
    Footer { background: $background; padding: 0 1; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("ctrl+c", "copy", show=False, priority=True),
        Binding("ctrl+q", "quit", "Quit", priority=True),
    ]

    def __init__(self, chat: Chat, *, opening: str | None = None) -> None:
        super().__init__()
        self.chat, self._opening = chat, opening

    def compose(self) -> ComposeResult:
        yield ChatView(self.chat)
        yield Footer()

    def on_mount(self) -> None:
        if self._opening:
            self.chat.send(self._opening)

    def action_copy(self) -> None:
        if not (selected := self.screen.get_selected_text()):
            raise SkipAction
        self.copy_to_clipboard(selected)
