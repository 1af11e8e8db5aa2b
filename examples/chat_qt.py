"""A chat window in Qt. Usage: python examples/chat_qt.py PROVIDER MODEL [BASE_URL]"""

import sys
import time

from PySide6.QtWidgets import QApplication

from llmevents import Chat, Client, current_tool
from llmevents.audit import AuditLog
from llmevents.ui.qt import ChatView


def count(to: int) -> str:
    """Count up to a number, slowly."""
    tool = current_tool()
    for number in range(1, to + 1):
        if tool is None or tool.cancelled:
            break
        tool.progress(f"{number}\n")
        time.sleep(0.2)
    return "Counted."


def main(provider: str, model: str, base_url: str | None = None) -> None:
    client = Client(provider, model=model, base_url=base_url)
    client.bus.subscribe(AuditLog("chat-audit.jsonl"))
    with Chat(client, tools=[count], approve={"count"}, path="chat.jsonl") as chat:
        app = QApplication([])
        window = ChatView(chat)
        window.show()
        app.exec()


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])
