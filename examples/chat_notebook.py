"""A chat with tools in Jupyter. Interrupting the kernel stops a turn, and an empty prompt quits.

usage, in a cell: %run examples/chat_notebook.py PROVIDER MODEL [BASE_URL]
"""

import sys
import time
from contextlib import suppress

from llmevents import Client, Message, Run, StreamError, Tool, ToolCall
from llmevents.ui.notebook import StreamView

SECONDS = {"type": "object", "properties": {"seconds": {"type": "integer"}}}
TOOLS = [Tool("count_down", "Count down some seconds", SECONDS)]


def use_tool(run: Run, call: ToolCall) -> Message:
    allowed = input("Allow the waiting call? [y/N] ").lower() == "y"
    with run.tool(call, catch=Exception) as tool:
        if allowed:
            for left in range(call.arguments["seconds"], 0, -1):
                tool.progress(f"{left} to go\n")
                time.sleep(1)
            tool.result("Time is up.")
        else:
            tool.deny("The user did not allow it.")
    return tool.message


def chat(provider: str, model: str, base_url: str | None = None) -> None:
    client = Client(provider, model=model, base_url=base_url)
    history: list[Message] = []
    client.bus.subscribe(StreamView())
    client.bus.on_message_end(lambda event: history.append(event.message))
    while prompt := input("You: ").strip():
        history.append(Message.user(prompt))
        # The view marks a turn that was interrupted or that failed.
        with suppress(KeyboardInterrupt, StreamError), Run(bus=client.bus) as run:
            while calls := client.stream(history, tools=TOOLS).run().tool_calls:
                for call in calls:
                    history.append(use_tool(run, call))


if __name__ == "__main__":
    chat(*sys.argv[1:]) if len(sys.argv) in (3, 4) else sys.exit(__doc__)
