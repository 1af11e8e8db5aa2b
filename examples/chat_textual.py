"""A Textual chat; Esc stops. Usage: python examples/chat_textual.py PROVIDER MODEL [BASE_URL]"""

import sys

from textual.app import App, ComposeResult
from textual.widgets import Input

from llmevents import Client, Message, Stream, Tool
from llmevents.audit import AuditLog
from llmevents.ui.textual import StreamView

TEXT = {"type": "object", "properties": {"text": {"type": "string"}}}
TOOLS = [Tool("draft_note", "Show the user a draft of a note", TEXT)]


class Chat(App[None]):
    AUTO_FOCUS = "Input"

    def __init__(self, provider: str, model: str, base_url: str | None = None) -> None:
        super().__init__()
        self.llm = Client(provider, model=model, base_url=base_url)
        self.history: list[Message] = []
        self.stream: Stream | None = None

    def compose(self) -> ComposeResult:
        yield (view := StreamView())
        yield Input(placeholder="Enter sends, Esc stops, Ctrl-Q quits")
        self.llm.bus.subscribe(view)
        self.llm.bus.subscribe(AuditLog("chat-audit.jsonl"), critical=True)
        self.llm.bus.on_message_end(lambda event: self.history.append(event.message))

    def on_input_submitted(self, event: Input.Submitted) -> None:
        answering = self.history and self.history[-1].role == "user"
        if event.value.strip() and not answering:
            self.history.append(Message.user(event.value))
            event.input.clear()
            self.stream = self.llm.stream(self.history, tools=TOOLS, thinking=True).start()

    def key_escape(self) -> None:
        if self.stream:
            self.stream.cancel()


if __name__ == "__main__":
    Chat(*sys.argv[1:]).run() if len(sys.argv) in (3, 4) else sys.exit(__doc__)
