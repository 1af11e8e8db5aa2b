"""A chat with tools in Jupyter. Interrupting the kernel stops a turn, and an empty prompt quits.

Usage, in a cell: %run examples/chat_notebook.py PROVIDER MODEL [BASE_URL]
"""

import sys
import time

from llmevents import Chat, Client, current_tool
from llmevents.ui.notebook import StreamView


def count(to: int) -> str:
    """Count up to a number, slowly."""
    tool = current_tool()
    for number in range(1, to + 1):
        if tool is None or tool.cancelled:
            break
        tool.progress(f"{number}\n")
        time.sleep(0.2)
    return "Counted."


def follow(chat: Chat, prompt: str) -> None:
    """Send a message, and ask on this thread whenever a tool needs approval."""
    with chat.bus.events() as events:
        turn = chat.send(prompt)
        try:
            for event in events:
                if event.type == "approval_start":
                    answer = input("Allow the waiting call? [y/N] ")
                    chat.bus.decide(event.stream_id, event.index, answer.lower() == "y")
                elif event.type == "run_end":
                    break
        except KeyboardInterrupt:
            chat.stop()
    turn.result()


def main(provider: str, model: str, base_url: str | None = None) -> None:
    client = Client(provider, model=model, base_url=base_url)
    with Chat(client, tools=[count], approve={"count"}) as chat:
        chat.subscribe(StreamView())
        while prompt := input("You: ").strip():
            follow(chat, prompt)


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])
