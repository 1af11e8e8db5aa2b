"""A chat in Rich; Ctrl-C stops. Usage: python examples/chat_rich.py PROVIDER MODEL [BASE_URL]"""

import sys
import time
from contextlib import suppress

from llmevents import Client, Message, Run, StreamError, Tool, ToolCall
from llmevents.audit import AuditLog
from llmevents.ui.rich import RichRenderer

TOOLS = [Tool("count", "Count up", {"type": "object", "properties": {"to": {"type": "integer"}}})]


def count(run: Run, call: ToolCall, view: RichRenderer) -> Message:
    with view.paused():
        allowed = input(f"\nAllow {call.name!r} with {call.arguments}? y/n ") == "y"
    with run.tool(call, catch=Exception) as tool:
        if allowed:
            for number in range(call.arguments["to"]):
                tool.progress(f"{number + 1}\n")
                time.sleep(0.2)
            tool.result("Counted.")
        else:
            tool.deny("The user said no.")
    return tool.message


def chat(provider: str, model: str, base_url: str | None = None) -> None:
    llm, view = Client(provider, model=model, base_url=base_url), RichRenderer()
    history: list[Message] = []
    llm.bus.subscribe(view)
    llm.bus.subscribe(AuditLog("chat-audit.jsonl"))
    llm.bus.on_message_end(lambda event: history.append(event.message))
    with suppress(EOFError, KeyboardInterrupt):
        while prompt := input("\n> ").strip():
            history.append(Message.user(prompt))
            # The view has marked the ending by the time that either exception arrives.
            with suppress(KeyboardInterrupt, StreamError), Run(bus=llm.bus) as run:
                while calls := llm.stream(history, tools=TOOLS).run().tool_calls:
                    for call in calls:
                        history.append(count(run, call, view))


if __name__ == "__main__":
    chat(*sys.argv[1:]) if len(sys.argv) in (3, 4) else sys.exit(__doc__)
