"""The loop of model calls and tools behind `llmevents tui` and the coding demo."""

from collections.abc import Callable
from typing import Any

from llmevents import Client, Message, StreamError


def take_turn(
    client: Client,
    history: list[Message],
    run_tools: Callable[[Message], list[Message]],
    **options: Any,
) -> None:
    """Extend `history` until `run_tools` has no results for a reply. `options` go to each call."""
    while True:
        try:
            reply = client.stream(history, **options).run()
        except StreamError as error:
            reply = error.partial
        history.append(reply)
        if not (results := run_tools(reply)):
            return
        history += results
