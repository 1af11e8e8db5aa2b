"""`ChatView` for Tk."""

import tkinter as tk
from collections.abc import Callable
from functools import partial
from tkinter import ttk
from typing import TYPE_CHECKING

from llmevents.ui.chat_control import ChatControl, decider
from llmevents.ui.layout import DrawStep
from llmevents.ui.tk.view import StreamView

if TYPE_CHECKING:
    from llmevents import Chat


class ChatView(ttk.Frame):
    """A whole chat: the conversation, a composer, its buttons, and a line of status.

    Enter sends, and Shift+Enter begins a new line. Esc stops, Ctrl+R regenerates, Ctrl+E edits the
    last message, Ctrl+Y allows and Ctrl+N denies. Page Up and Page Down scroll.

    Args:
        chat: The chat to show. Close it yourself when the window has closed.
        master: The parent widget. By default, the root window.
        draw: A function that returns Markdown for a `ToolStep` or a `CustomStep`, or `None`.
        by: Who decides approvals here. By default, the system's user.

    Attributes:
        view: The `StreamView`.
        composer: The `Text` widget to type in.
    """

    def __init__(
        self,
        chat: "Chat",
        master: tk.Misc | None = None,
        *,
        draw: DrawStep | None = None,
        by: str | None = None,
    ) -> None:
        decide = decider(chat, by)
        super().__init__(master)
        self.view = StreamView(self, draw=draw, decide=decide)
        look = {name: self.view.text[name] for name in ("font", "background", "foreground")}
        self.composer = tk.Text(
            self,
            look,
            height=3,
            wrap="word",
            undo=True,
            padx=8,
            pady=6,
            borderwidth=0,
            insertbackground=look["foreground"],
        )
        self._control = control = ChatControl(
            chat, self.view, self._read, self._write, self._refresh
        )
        bar = ttk.Frame(self)
        bar.pack(side="bottom", fill="x", padx=10, pady=(0, 8))
        self.composer.pack(side="bottom", fill="x", padx=10, pady=8)
        self.view.pack(fill="both", expand=True)
        actions = {
            "Edit": control.edit,
            "Regenerate": control.regenerate,
            "Stop": control.stop,
            "Send": control.send,
        }
        self._buttons = {
            text: ttk.Button(bar, text=text, command=partial(self._act, action), width=-6)
            for text, action in actions.items()
        }
        for button in reversed(self._buttons.values()):
            button.pack(side="right", padx=(6, 0))
        self._status = status = ttk.Label(self, width=1)
        status.pack(side="bottom", fill="x", padx=10, pady=(0, 8), before=bar)
        status.bind("<Configure>", lambda event: status.configure(wraplength=event.width))
        self._bind_keys()
        self.composer.focus_set()
        control.connect()

    def destroy(self) -> None:
        self._control.disconnect()
        super().destroy()

    def _bind_keys(self) -> None:
        control, text, answer = self._control, self.view.text, self.view.approvals.answer
        keys: dict[str, Callable[[], object]] = {
            "<Escape>": control.stop,
            "<Control-r>": control.regenerate,
            "<Control-e>": control.edit,
            "<Control-y>": partial(answer, True),
            "<Control-n>": partial(answer, False),
            "<Prior>": partial(text.yview_scroll, -1, "pages"),
            "<Next>": partial(text.yview_scroll, 1, "pages"),
        }
        for widget in (self.composer, text, *self._buttons.values()):
            for key, action in keys.items():
                widget.bind(key, partial(self._act, action))
        for key in ("<Return>", "<KP_Enter>"):
            self.composer.bind(key, partial(self._act, control.send))
        # The widget's own binding follows this one, and begins a new line.
        self.composer.bind("<Shift-Return>", lambda event: None)
        self.composer.bind(
            "<Tab>",
            lambda event: (
                self.tk.call("focus", self.tk.call("tk_focusNext", self.composer)) or "break"
            ),
        )

    def _act(self, action: Callable[[], object], event: object = None) -> str:
        action()
        self.composer.focus_set()
        return "break"

    def _read(self) -> str:
        return self.composer.get("1.0", "end-1c")

    def _write(self, text: str) -> None:
        self.composer.replace("1.0", "end", text)

    def _refresh(self) -> None:
        control = self._control
        self._status.configure(text=control.status)
        enabled = {"Send": not control.can_stop, "Stop": control.can_stop}
        for text, button in self._buttons.items():
            button.state(["!disabled" if enabled.get(text, control.can_redo) else "disabled"])
