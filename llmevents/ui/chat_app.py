"""The Textual app behind `llmevents tui`."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from llmevents import Client, ConfigError, Message, Stream, Tool
from llmevents import events as ev
from llmevents.errors import needs
from llmevents.subscribers import wording

with needs("textual", "tui"):
    from textual.actions import SkipAction
    from textual.app import App, ComposeResult
    from textual.binding import Binding, BindingType
    from textual.widgets import Footer, Input, Static

    from llmevents.ui.textual import StreamView, TextualDelivery


class ChatApp(App[None]):
    """A terminal chat that keeps the conversation's history from turn to turn.

    Args:
        client: Sends the requests. The app subscribes to its bus.
        label: The start of the status line, such as the model's name.
        hint: The placeholder text of the input field.
        system: The system prompt of every request.
        opening: A user message to send as soon as the app starts.
        tools: The tools offered in every request.
        run_tools: Called with each reply. The tool results that it returns, if any, are sent as
            the next request.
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
        self.stream: Stream | None = None  # The stream in progress, if there is one.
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
        self._client.bus.subscribe(self._on_stream_event, via=TextualDelivery(self))
        if self._opening:
            self._send([Message.user(self._opening)])

    def on_input_submitted(self, event: Input.Submitted) -> None:
        if self.stream:
            self.notify("The model is still answering. Press Esc to stop it.")
        elif event.value.strip() and self._send([Message.user(event.value)]):
            event.input.clear()
            self._view.scroll_end(animate=False, immediate=True)

    def action_stop(self) -> None:
        if self.stream:
            self.stream.cancel()

    def action_copy(self) -> None:
        if not (selected := self.screen.get_selected_text()):
            raise SkipAction
        self.copy_to_clipboard(selected)

    def action_page(self, direction: int) -> None:
        self._view.scroll_relative(y=direction * (self._view.size.height - 1), animate=False)

    def _send(self, messages: list[Message]) -> bool:
        """Start a request that adds `messages`. If it is invalid, notify and return `False`."""
        try:
            stream = self._client.stream(
                self.history + messages, system=self._system, tools=self._tools
            )
        except ConfigError as error:
            self.notify(wording.one_line(str(error)), severity="error", markup=False)
            return False
        self.history += messages
        self.stream = stream.start()
        return True

    def _on_stream_event(self, event: ev.Event) -> None:
        """Update the status line. When a reply ends, store it and send any tool results."""
        if isinstance(event, ev.MessageStart):
            self._started, self._first_token = event.time, None
            self._report("waiting…")
        elif isinstance(event, ev.Delta) and self._first_token is None:
            self._first_token = event.time - self._started
            self._report("answering…")
        elif isinstance(event, ev.MessageEnd):
            self.history.append(event.message)
            self.stream = None
            self._report(wording.token_counts(event.message.usage))
            if results := self._run_tools(event.message):
                self._send(results)

    def _report(self, state: str | None) -> None:
        first = None if self._first_token is None else f"first token: {self._first_token:.2f} s"
        self._status.update(" · ".join(filter(None, (self._label, state, first))))
