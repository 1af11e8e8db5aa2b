"""A turn with tools, as a run, printed as it streams.

usage: python examples/tool_loop.py PROVIDER MODEL [BASE_URL]
"""

import sys

from llmevents import Client, Message, Run, Tool
from llmevents.subscribers import ConsoleRenderer

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [Tool("get_weather", "The weather in a city", CITY)]
MAX_STEPS = 4  # A small model may go on calling tools for ever.


def get_weather(city: str) -> dict[str, object]:
    return {"city": city, "celsius": 14}


def main(provider: str, model: str, base_url: str | None = None) -> None:
    history = [Message.user("Weather in Oslo?")]
    with Client(provider, model=model, base_url=base_url) as client:
        client.bus.subscribe(ConsoleRenderer())
        with Run("weather", bus=client.bus) as run:
            for _ in range(MAX_STEPS):
                reply = client.stream(history, tools=TOOLS, max_tokens=500).run()
                history.append(reply)
                if not reply.tool_calls:
                    break
                for call in reply.tool_calls:
                    with run.tool(call, catch=Exception) as tool:
                        tool.result(get_weather(**call.arguments))
                    history.append(tool.message)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (3, 4) else sys.exit(__doc__)
