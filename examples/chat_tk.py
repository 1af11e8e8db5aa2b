"""A chat window in Tk. Usage: python examples/chat_tk.py PROVIDER MODEL [BASE_URL]"""

import sys
from contextlib import suppress
from queue import Queue
from threading import Event, Thread
from tkinter import Tk, messagebox, ttk

from llmevents import Client, Message, Run, StreamError, Tool, ToolCall
from llmevents.audit import AuditLog
from llmevents.ui.tk import StreamView

TOOLS = [Tool("count", "Count up", {"type": "object", "properties": {"to": {"type": "integer"}}})]


class Chat(Tk):
    def __init__(self, provider: str, model: str, base_url: str | None = None) -> None:
        super().__init__(className="Chat")
        self.llm, self.history = Client(provider, model=model, base_url=base_url), list[Message]()
        self.view, self.entry, self.turn = StreamView(self), ttk.Entry(self), Thread()
        self.stop, self.answers = ttk.Button(self, text="Stop"), Queue[bool]()
        self.view.pack(fill="both", expand=True)
        self.stop.pack(side="right", padx=6, pady=6)
        self.entry.pack(fill="both", padx=(6, 0), pady=6, ipady=4)
        self.entry.focus()
        self.entry.bind("<Return>", self.ask)
        self.llm.bus.subscribe(self.view)
        self.llm.bus.subscribe(AuditLog("chat-audit.jsonl"))
        self.llm.bus.on_message_end(lambda event: self.history.append(event.message))

    def ask(self, event: object) -> None:
        if self.entry.get().strip() and not self.turn.is_alive():
            self.history.append(Message.user(self.entry.get()))
            self.entry.delete(0, "end")
            self.stop.configure(command=(run := Run(bus=self.llm.bus)).cancel)
            self.turn = Thread(target=self.answer, args=[run], daemon=True)
            self.turn.start()

    def answer(self, run: Run) -> None:
        with suppress(StreamError), run:  # The view shows a failure.
            while calls := self.llm.stream(self.history, tools=TOOLS).run().tool_calls:
                self.history.extend(self.count(run, call) for call in calls)

    def count(self, run: Run, call: ToolCall) -> Message:
        on_tk, question = self.view.default_via.schedule, f"Allow {call.name} {call.arguments}?"
        on_tk(lambda: self.answers.put(not run.cancelled and messagebox.askyesno("Tool", question)))
        allowed = self.answers.get()
        with run.tool(call, catch=Exception) as tool:
            tool.on_cancel((stopped := Event()).set)
            for number in range(call.arguments["to"] if allowed else 0):
                if stopped.wait(0.2):
                    break
                tool.progress(f"{number + 1}\n")
            else:
                tool.result("Counted.") if allowed else tool.deny("The user said no.")
        return tool.message


if __name__ == "__main__":
    Chat(*sys.argv[1:]).mainloop() if len(sys.argv) in (3, 4) else sys.exit(__doc__)
