"""A chat window in Qt. Usage: python examples/chat_qt.py PROVIDER MODEL [BASE_URL]"""

import sys
from contextlib import suppress
from queue import Queue
from threading import Event, Thread

from PySide6.QtWidgets import QApplication, QGridLayout, QLineEdit, QPushButton, QWidget

from llmevents import Client, Message, Run, StreamError, Tool
from llmevents.audit import AuditLog
from llmevents.ui.qt import StreamView

TOOLS = [Tool("count", "Count up", {"type": "object", "properties": {"to": {"type": "integer"}}})]


class Chat(QWidget):
    def __init__(self, provider: str, model: str, base_url: str | None = None) -> None:
        super().__init__()
        self.llm, self.history = Client(provider, model=model, base_url=base_url), list[Message]()
        self.view, self.run, self.turn, self.answers = StreamView(), Run(), Thread(), Queue[bool]()
        self.allow, self.deny, self.stop = map(QPushButton, ["Allow", "Deny", "Stop"])
        self.entry, grid = QLineEdit(), QGridLayout(self)
        self.stop.clicked.connect(lambda: self.run.cancel())
        grid.addWidget(self.entry, 1, 0)
        for column, button in enumerate([self.allow, self.deny, self.stop], 1):
            button.clicked.connect(lambda *_, yes=button is self.allow: self.answers.put(yes))
            grid.addWidget(button, 1, column)
        grid.addWidget(self.view, 0, 0, 1, 4)
        self.entry.returnPressed.connect(self.ask)
        self.llm.bus.subscribe(self.view)
        self.llm.bus.subscribe(AuditLog("chat-audit.jsonl"))
        self.llm.bus.on_message_end(lambda event: self.history.append(event.message))

    def ask(self) -> None:
        if self.entry.text().strip() and not self.turn.is_alive():
            self.history.append(Message.user(self.entry.text()))
            self.entry.clear()
            self.run, self.turn = Run(bus=self.llm.bus), Thread(target=self.answer, daemon=True)
            self.turn.start()

    def answer(self) -> None:
        with suppress(StreamError), self.run as run:  # The view shows a failure.
            while calls := self.llm.stream(self.history, tools=TOOLS).run().tool_calls:
                for call in calls:
                    self.answers = Queue()  # An earlier click does not answer for this call.
                    allowed = not run.cancelled and self.answers.get()
                    with run.tool(call, catch=Exception) as tool:
                        for number in range(call.arguments["to"] if allowed else 0):
                            if not (tool.cancelled or Event().wait(0.2)):  # This stands for work.
                                tool.progress(f"{number + 1}\n")
                        if not tool.cancelled:
                            tool.result("Counted.") if allowed else tool.deny("The user said no.")
                    self.history.append(tool.message)


if __name__ == "__main__":
    app = QApplication(sys.argv) if len(sys.argv) in (3, 4) else sys.exit(__doc__)
    (chat := Chat(*sys.argv[1:])).show()
    app.exec()
