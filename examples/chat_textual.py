"""A Textual chat; Esc stops. Usage: python examples/chat_textual.py PROVIDER MODEL [BASE_URL]"""

import asyncio
import sys

from textual.app import App, ComposeResult
from textual.widgets import Input

from llmevents import Client, Message, Run, Tool, ToolCall
from llmevents.audit import AuditLog
from llmevents.ui.textual import StreamView

TOOLS = [Tool("count", "Count up", {"type": "object", "properties": {"to": {"type": "integer"}}})]


class Chat(App[None]):
    def __init__(self, provider: str, model: str, base_url: str | None = None) -> None:
        super().__init__()
        self.llm = Client(provider, model=model, base_url=base_url)
        self.history: list[Message] = []
        self.entry, self.approvals = Input(placeholder="Esc stops"), asyncio.Queue[bool]()

    def compose(self) -> ComposeResult:
        yield from (view := StreamView(), self.entry.focus())
        self.llm.bus.subscribe(view)
        self.llm.bus.subscribe(AuditLog("chat-audit.jsonl"))
        self.llm.bus.on_message_end(lambda event: self.history.append(event.message))

    def on_input_submitted(self, event: Input.Submitted) -> None:
        if self.entry.border_title:
            self.approvals.put_nowait(event.value == "y")
        elif event.value.strip() and not self.workers:
            self.history.append(Message.user(event.value))
            self.run_worker(self.answer(), exit_on_error=False)  # The view shows a failure.
        self.entry.clear()

    def key_escape(self) -> None:
        self.workers.cancel_all()  # Leaving the run's block stops all that is under it.
        self.entry.border_title = None

    async def answer(self) -> None:
        async with Run(bus=self.llm.bus) as run:
            while calls := (await self.llm.stream(self.history, tools=TOOLS)).tool_calls:
                for call in calls:
                    self.history.append(await self.count(run, call))

    async def count(self, run: Run, call: ToolCall) -> Message:
        self.entry.border_title = "Allow the first waiting call? y/n"
        allowed, self.entry.border_title = await self.approvals.get(), None
        async with run.tool(call, catch=Exception) as tool:
            for number in range(call.arguments["to"] if allowed else 0):
                tool.progress(f"{number + 1}\n")
                await asyncio.sleep(0.2)
            tool.result("Counted.") if allowed else tool.deny("The user said no.")
        return tool.message


if __name__ == "__main__":
    Chat(*sys.argv[1:]).run() if len(sys.argv) in (3, 4) else sys.exit(__doc__)
