"""`llmevents demo`: plays a recording through the real client to three subscribers."""

import argparse
import logging
import sys
import time
from collections import Counter
from typing import TYPE_CHECKING

from llmevents import Bus, Message, MessageEnd, Run, StreamError, Thinking, Tool, ToolCall, Usage
from llmevents.cli.common import Commands
from llmevents.subscribers import ConsoleRenderer

if TYPE_CHECKING:
    from llmevents.testing import Reply

# The seconds between the frames of the recording.
PACE = 0.06
QUESTION = "Should I cycle or take the tram to the harbour this evening?"
TOOLS = [Tool("get_weather", "The forecast."), Tool("next_tram", "The next departure.")]
RESULTS = {"get_weather": "rain from 18:30, 9 C", "next_tram": "line 4 at 18:12"}
OUTPUT = {"get_weather": ["17:00 dry", "18:00 cloudy", "19:00 rain"], "next_tram": []}


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "demo",
        help="play a recording: needs no key, model or network",
        description="Play a recording through the real client, over loopback HTTP.",
    )
    parser.add_argument("--fast", action="store_true", help="do not pause between frames")
    parser.set_defaults(run=run)


def recording(pace: float = PACE) -> "tuple[Reply, Reply]":
    """Return the demo's two scripted replies.

    The first answers `QUESTION` with two tool calls. The second answers their results, and drops
    the connection in mid-sentence.
    """
    from llmevents.testing import Fault, Reply

    first = Reply(
        Thinking("It depends on the weather and on the timetable. I can look up both at once."),
        "Let me check the forecast and the trams.",
        ToolCall("call_1", "get_weather", {"place": "harbour", "time": "18:00"}),
        ToolCall("call_2", "next_tram", {"to": "harbour", "after": "18:00"}),
        usage=Usage(input_tokens=112, output_tokens=64),
        delta_size=4,
        pace=pace,
    )
    second = Reply(
        "Take the tram. Rain starts at 18:30, and line 4 leaves at 18:12, so you would get there "
        "dry. If you do cycle, avoid the old bridge.",
        usage=Usage(input_tokens=205),
        delta_size=4,
        pace=pace,
        fault=Fault.drop(at="avoid the"),
    )
    return first, second


def run(args: argparse.Namespace) -> int:
    from llmevents.testing import FakeServer

    bus, counts = Bus(), Counter[str]()
    bus.subscribe(ConsoleRenderer())
    bus.on_message_end(_log_ending)
    bus.on_any(lambda event: counts.update([event.type]))
    logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="logger: %(message)s")

    print("This is a recording, not a live model. It is served over loopback HTTP to the real")
    print("Client, and a renderer, a logger and a counter each subscribe on their own.\n")
    pace = 0 if args.fast else PACE
    with FakeServer(*recording(pace)) as server:
        client = server.client("anthropic", bus=bus)
        print(f"You: {QUESTION}\n")
        history = [Message.user(QUESTION)]
        try:
            with Run("directions", bus=bus) as turn:
                reply = client.stream(history, tools=TOOLS).run()
                history += [reply, *(_run_tool(turn, call, pace) for call in reply.tool_calls)]
                print("\nThe results go back. This time the connection drops in mid-sentence.\n")
                client.stream(history, tools=TOOLS).run()
        except StreamError as error:
            print(f"\nrun() raised StreamError, and partial.complete is {error.partial.complete}.")
    print("counter: every start got its end")
    for kind in ("run", "message", "thinking", "text", "tool_call", "tool_run"):
        started, ended = counts[f"{kind}_start"], counts[f"{kind}_end"]
        print(f"  {kind:<10} {started} started, {ended} ended")
    return 0


def _run_tool(turn: Run, call: ToolCall, pace: float) -> Message:
    with turn.tool(call) as tool:
        for line in OUTPUT[call.name]:
            time.sleep(5 * pace)
            tool.progress(f"{line}\n")
        tool.result(RESULTS[call.name])
    return tool.message


def _log_ending(event: MessageEnd) -> None:
    logging.getLogger("llmevents.demo").info(
        "stop_reason=%s outcome=%s frames=%d",
        event.message.stop_reason,
        event.observation.outcome,
        event.observation.frames,
    )
