"""A chat window in Qt. Usage: python examples/chat_qt.py PROVIDER MODEL [BASE_URL]"""

import sys

from PySide6.QtWidgets import QApplication, QLineEdit, QPushButton, QVBoxLayout, QWidget

from llmevents import Client, Message, Tool
from llmevents.ui.qt import QtDelivery, StreamView

TEXT = {"type": "object", "properties": {"text": {"type": "string"}}}
TOOLS = [Tool("draft_note", "Show the user a draft of a note", TEXT)]


class Chat(QWidget):
    def __init__(self, provider: str, model: str, base_url: str | None = None) -> None:
        super().__init__()
        self.llm = Client(provider, model=model, base_url=base_url)
        self.history: list[Message] = []
        self.view, self.entry, self.stop = StreamView(), QLineEdit(), QPushButton("Stop")
        layout = QVBoxLayout(self)
        for widget in (self.view, self.entry, self.stop):
            layout.addWidget(widget)
        self.entry.returnPressed.connect(self.ask)
        self.llm.bus.subscribe(self.view, via=QtDelivery(self))
        self.llm.bus.on_message_end(lambda event: self.history.append(event.message))
        self.resize(560, 440)
        self.entry.setFocus()
        self.show()

    def ask(self) -> None:
        answering = self.history and self.history[-1].role == "user"
        if self.entry.text().strip() and not answering:
            self.history.append(Message.user(self.entry.text()))
            self.entry.clear()
            self.stream = self.llm.stream(self.history, tools=TOOLS, thinking=True).start()
            self.stop.clicked.connect(self.stream.cancel)


if __name__ == "__main__":
    app = QApplication()
    chat = Chat(*sys.argv[1:]) if len(sys.argv) in (3, 4) else sys.exit(__doc__)
    app.exec()
