"""A turn with a tool, printed as it streams.

Usage: python examples/tool_loop.py PROVIDER MODEL [BASE_URL]
"""

import sys

from llmevents import Chat, Client
from llmevents.subscribers import ConsoleRenderer


def get_weather(city: str) -> dict[str, object]:
    """The weather in a city"""
    return {"city": city, "celsius": 14}


def main(provider: str, model: str, base_url: str | None = None) -> None:
    client = Client(provider, model=model, base_url=base_url)
    # A small model may go on calling tools for ever.
    with Chat(client, tools=[get_weather], max_steps=4, max_tokens=500) as chat:
        chat.subscribe(ConsoleRenderer())
        turn = chat.send("Weather in Oslo?").result()
    sys.exit(turn.outcome == "error")


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])
