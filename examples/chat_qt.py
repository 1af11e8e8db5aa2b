"""A chat window in Qt. Usage: python examples/chat_qt.py PROVIDER MODEL [BASE_URL]"""

import sys

from PySide6.QtWidgets import QApplication, QGridLayout, QLineEdit, QPushButton, QWidget

from llmevents import Client, Message, Stream, Tool
from llmevents.audit import AuditLog
from llmevents.ui.qt import StreamView

TEXT = {"type": "object", "properties": {"text": {"type": "string"}}}
TOOLS = [Tool("draft_note", "Show the user a draft of a note", TEXT)]


class Chat(QWidget):
    def __init__(self, provider: str, model: str, base_url: str | None = None) -> None:
        super().__init__()
        self.llm = Client(provider, model=model, base_url=base_url)
        self.history: list[Message] = []
        self.stream: Stream | None = None
        self.entry, self.stop, self.view = QLineEdit(), QPushButton("Stop"), StreamView()
        (grid := QGridLayout(self)).addWidget(self.entry, 1, 0)
        grid.addWidget(self.stop, 1, 1)
        grid.addWidget(self.view, 0, 0, 1, 2)
        self.entry.returnPressed.connect(self.ask)
        self.stop.clicked.connect(lambda: self.stream and self.stream.cancel())
        self.llm.bus.subscribe(self.view)
        self.llm.bus.subscribe(AuditLog("chat-audit.jsonl"), critical=True)
        self.llm.bus.on_message_end(lambda event: self.history.append(event.message))
        self.show()

    def ask(self) -> None:
        answering = self.history and self.history[-1].role == "user"
        if self.entry.text().strip() and not answering:
            self.history.append(Message.user(self.entry.text()))
            self.entry.clear()
            self.stream = self.llm.stream(self.history, tools=TOOLS, thinking=True).start()


if __name__ == "__main__":
    app = QApplication()
    chat = Chat(*sys.argv[1:]) if len(sys.argv) in (3, 4) else sys.exit(__doc__)
    app.exec()
