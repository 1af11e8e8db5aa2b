"""A tool-calling loop, printed as it streams.

usage: python examples/tool_loop.py PROVIDER MODEL [BASE_URL]
"""

import sys

from llmevents import Client, Message, Tool
from llmevents.subscribers import ConsoleRenderer

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [Tool("get_weather", "The weather in a city", CITY)]


def get_weather(city: str) -> dict[str, object]:
    return {"city": city, "celsius": 14}


def main(provider: str, model: str, base_url: str | None = None) -> None:
    with Client(provider, model=model, base_url=base_url) as client:
        client.bus.subscribe(ConsoleRenderer())
        history = [Message.user("What is the weather in Oslo?")]
        while (reply := client.stream(history, tools=TOOLS).run()).tool_calls:
            history.append(reply)
            for call in reply.tool_calls:
                history.append(Message.tool_result(call, get_weather(**call.arguments)))


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (3, 4) else sys.exit(__doc__)
