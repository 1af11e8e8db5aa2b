"""The Textual app behind `llmevents tui`."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import ClassVar

from llmevents import Client, ConfigError, Message, Run, Tool
from llmevents import events as ev
from llmevents.helpers import needs
from llmevents.subscribers import wording
from llmevents.ui.turn import take_turn

with needs("textual", "tui"):
    from textual.actions import SkipAction
    from textual.app import App, ComposeResult
    from textual.binding import Binding, BindingType
    from textual.widgets import Footer, Input, Static

    from llmevents.ui.textual import StreamView, TextualDelivery


class ChatApp(App[None]):
    """A terminal chat that keeps the conversation's history from turn to turn.

    Each turn is a run, on a thread of its own.

    Args:
        client: Sends the requests. The app subscribes to its bus.
        label: The start of the status line, such as the model's name.
        hint: The placeholder text of the input field.
        system: The system prompt of every request.
        opening: A user message to send as soon as the app starts.
        tools: The tools offered in every request.
        run_tools: Called with each reply, inside `turn` and on its thread. The tool results that it
            returns, if any, are sent as the next request.
    """

    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = "Input"
    CSS = """
    StreamView { padding: 1 1 0 2; scrollbar-size-vertical: 1; }
    #status { height: 1; margin-top: 1; padding: 0 2; color: $text-muted; }
    Input, Input:focus { border: round $primary; background: $background; padding: 0 1; }
    Input:focus { background-tint: transparent; }
    Footer { background: $background; padding: 0 1; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "stop", "Stop"),
        Binding("ctrl+o", "toggle_fold", "Unfold"),
        Binding("pageup", "page(-1)", "Scroll up", priority=True),
        Binding("pagedown", "page(1)", "Scroll down", priority=True),
        # This has priority because the input field could otherwise consume the key.
        Binding("ctrl+c", "copy", show=False, priority=True),
        Binding("ctrl+q", "quit", "Quit", priority=True),
    ]

    def __init__(
        self,
        client: Client,
        label: str,
        *,
        hint: str = "Type a message and press Enter",
        system: str | None = None,
        opening: str | None = None,
        tools: Sequence[Tool] = (),
        run_tools: Callable[[Message], list[Message]] = lambda reply: [],
    ) -> None:
        super().__init__()
        self.history: list[Message] = []
        self.turn = Run()  # This is the latest turn.
        self._turn_thread: threading.Thread | None = None
        self._busy = False
        self._client = client
        self._label = wording.one_line(label)
        self._hint = hint
        self._system = system
        self._opening = opening
        self._tools = tools
        self._run_tools = run_tools
        self._view = StreamView()
        # Typing must still go to the input field after a click on the view.
        self._view.can_focus = False
        self._status = Static(self._label, id="status", markup=False)
        self._started = 0.0
        self._first_token: float | None = None

    def compose(self) -> ComposeResult:
        yield self._view
        yield self._status
        yield Input(placeholder=self._hint)
        yield Footer()

    def on_mount(self) -> None:
        self._client.bus.subscribe(self._view)
        self._client.bus.subscribe(self._update_status, via=TextualDelivery(self))
        if self._opening:
            self._send(self._opening)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        if self._busy:
            self.notify("The model is still answering. Press Esc to stop it.")
        elif event.value.strip():
            self._send(event.value)
            event.input.clear()
            self._view.scroll_end(animate=False, immediate=True)

    def action_stop(self) -> None:
        self.turn.cancel()

    def action_toggle_fold(self) -> None:
        self._view.action_toggle_fold()

    def finish_turn(self) -> None:
        """Stop any turn in progress, and wait until its subscribers have received its end."""
        self.turn.cancel()
        if self._turn_thread:
            self._turn_thread.join()

    def action_copy(self) -> None:
        if not (selected := self.screen.get_selected_text()):
            raise SkipAction
        self.copy_to_clipboard(selected)

    def action_page(self, direction: int) -> None:
        self._view.scroll_relative(y=direction * (self._view.size.height - 1), animate=False)

    def _send(self, prompt: str) -> None:
        self.turn, self._busy = Run("turn", bus=self._client.bus), True
        self._turn_thread = threading.Thread(target=self._answer, args=[prompt], daemon=True)
        self._turn_thread.start()

    def _answer(self, prompt: str) -> None:
        # The view shows the failure of a request that is not valid.
        with contextlib.suppress(ConfigError), self.turn:
            self.history.append(Message.user(prompt))
            take_turn(
                self._client, self.history, self._run_tools, system=self._system, tools=self._tools
            )

    def _update_status(self, event: ev.Event) -> None:
        if isinstance(event, ev.MessageStart):
            self._started, self._first_token = event.time, None
            self._report("waiting…")
        elif isinstance(event, ev.Delta) and self._first_token is None:
            self._first_token = event.time - self._started
            self._report("answering…")
        elif isinstance(event, ev.ToolRunStart):
            self._report("running a tool…")
        elif isinstance(event, ev.RunEnd) and event.stream_id == self.turn.id:
            self._busy = False
            self._report(wording.token_counts(event.usage))

    def _report(self, state: str | None) -> None:
        first = None if self._first_token is None else f"first token: {self._first_token:.2f} s"
        self._status.update(" · ".join(filter(None, (self._label, state, first))))
