"""A chat in Rich, where Ctrl-C stops.

Usage: python examples/chat_rich.py PROVIDER MODEL [BASE_URL]
"""

import sys
import time
from contextlib import suppress

from llmevents import Chat, Client, current_tool
from llmevents.audit import AuditLog
from llmevents.ui.rich import RichRenderer


def count(to: int) -> str:
    """Count up to a number, slowly."""
    tool = current_tool()
    for number in range(1, to + 1):
        if tool is None or tool.cancelled:
            break
        tool.progress(f"{number}\n")
        time.sleep(0.2)
    return "Counted."


def follow(chat: Chat, prompt: str, view: RichRenderer) -> None:
    """Send a message, and ask on this thread whenever a tool needs approval."""
    with chat.bus.events() as events:
        turn = chat.send(prompt)
        calls = {}
        try:
            for event in events:
                if event.type == "tool_run_start":
                    calls[event.index] = event.call
                elif event.type == "approval_start":
                    call = calls[event.index]
                    with view.paused():
                        answer = input(f"\nAllow {call.name!r} with {call.arguments}? y/n ")
                    chat.bus.decide(event.stream_id, event.index, answer.lower() == "y")
                elif event.type == "run_end":
                    break
        except KeyboardInterrupt:
            chat.stop()
    turn.result()


def main(provider: str, model: str, base_url: str | None = None) -> None:
    client = Client(provider, model=model, base_url=base_url)
    client.bus.subscribe(AuditLog("chat-audit.jsonl"))
    with Chat(client, tools=[count], approve={"count"}, path="chat.jsonl") as chat:
        view = RichRenderer()
        chat.subscribe(view)
        with suppress(EOFError, KeyboardInterrupt):
            while prompt := input("\n> ").strip():
                follow(chat, prompt, view)


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])
