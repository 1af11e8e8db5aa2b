"""The loop of model calls and tool runs behind `llmevents tui`."""

from collections.abc import Callable, Sequence

from llmevents import Client, Message, Run, StreamError, Tool, ToolCall
from llmevents.run.run import ToolRun

UseTool = Callable[[Client, ToolCall, ToolRun], None]


def take_turn(
    run: Run,
    client: Client,
    history: list[Message],
    *,
    tools: Sequence[Tool],
    use_tool: UseTool,
    system: str | None = None,
) -> None:
    """Extend `history` until a reply calls no tool. Call this inside the block of `run`."""
    while True:
        try:
            reply = client.stream(history, system=system, tools=tools).run()
        except StreamError as error:
            reply = error.partial
        history.append(reply)
        for call in reply.tool_calls:
            with run.tool(call, catch=Exception) as tool:
                use_tool(client, call, tool)
            history.append(tool.message)
        if run.cancelled or not reply.tool_calls:
            return
