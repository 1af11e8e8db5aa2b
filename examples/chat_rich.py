"""A chat in Rich; Ctrl-C stops. Usage: python examples/chat_rich.py PROVIDER MODEL [BASE_URL]"""

import sys
from contextlib import suppress

from llmevents import Client, Message, StreamError, Tool
from llmevents.audit import AuditLog
from llmevents.ui.rich import RichRenderer

TEXT = {"type": "object", "properties": {"text": {"type": "string"}}}
TOOLS = [Tool("draft_note", "Show the user a draft of a note", TEXT)]


def chat(provider: str, model: str, base_url: str | None = None) -> None:
    llm = Client(provider, model=model, base_url=base_url)
    history: list[Message] = []
    llm.bus.subscribe(RichRenderer())
    llm.bus.subscribe(AuditLog("chat-audit.jsonl"), critical=True)
    llm.bus.on_message_end(lambda event: history.append(event.message))
    with suppress(EOFError, KeyboardInterrupt):
        while prompt := input("\n> ").strip():
            history.append(Message.user(prompt))
            with suppress(KeyboardInterrupt, StreamError):  # The renderer has marked the ending.
                llm.stream(history, tools=TOOLS, thinking=True).run()


if __name__ == "__main__":
    chat(*sys.argv[1:]) if len(sys.argv) in (3, 4) else sys.exit(__doc__)
