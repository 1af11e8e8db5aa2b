"""A chat window in Tk. Usage: python examples/chat_tk.py PROVIDER MODEL [BASE_URL]"""

import sys
import tkinter as tk
from tkinter import ttk

from llmevents import Client, Message, Tool
from llmevents.audit import AuditLog
from llmevents.ui.tk import StreamView

TEXT = {"type": "object", "properties": {"text": {"type": "string"}}}
TOOLS = [Tool("draft_note", "Show the user a draft of a note", TEXT)]


class Chat(tk.Tk):
    def __init__(self, provider: str, model: str, base_url: str | None = None) -> None:
        super().__init__(className="Chat")
        self.llm = Client(provider, model=model, base_url=base_url)
        self.history: list[Message] = []
        self.view, bar = StreamView(self), ttk.Frame(self, padding=6)
        self.entry, self.stop = ttk.Entry(bar), ttk.Button(bar, text="Stop")
        bar.pack(side="bottom", fill="x")
        self.view.pack(fill="both", expand=True)
        self.stop.pack(side="right", padx=(6, 0))
        self.entry.pack(fill="both", expand=True)
        self.entry.focus()
        self.entry.bind("<Return>", self.ask)
        self.llm.bus.subscribe(self.view)
        self.llm.bus.subscribe(AuditLog("chat-audit.jsonl"), critical=True)
        self.llm.bus.on_message_end(lambda event: self.history.append(event.message))

    def ask(self, event: object) -> None:
        answering = self.history and self.history[-1].role == "user"
        if self.entry.get().strip() and not answering:
            self.history.append(Message.user(self.entry.get()))
            self.entry.delete(0, "end")
            stream = self.llm.stream(self.history, tools=TOOLS, thinking=True).start()
            self.stop.configure(command=stream.cancel)


if __name__ == "__main__":
    Chat(*sys.argv[1:]).mainloop() if len(sys.argv) in (3, 4) else sys.exit(__doc__)
