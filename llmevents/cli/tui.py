"""`llmevents tui`: a chat in the terminal."""

import argparse
import contextlib
import sys
from typing import TYPE_CHECKING, Any

from llmevents import Client, ConfigError
from llmevents.cli import demo
from llmevents.cli.audit import add_audit_option, auditing
from llmevents.cli.common import Commands, add_provider_options, client_from

if TYPE_CHECKING:
    from llmevents.testing import RecordedRequest, Reply


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "tui",
        help="chat with a model in the terminal",
        description="A chat of many turns. Esc stops an answer, and Ctrl-Q quits. Needs Textual.",
    )
    add_provider_options(parser, required=False)
    parser.add_argument("--demo", action="store_true", help="play a recording: needs no key")
    add_audit_option(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if args.demo and (args.provider or args.model or args.base_url):
        raise ConfigError("--demo plays a recording: it takes no --provider, --model or --base-url")
    if not args.demo and not (args.provider and args.model):
        raise ConfigError("give --provider and --model, or --demo to play a recording")
    from llmevents.ui.chat_app import ChatApp

    with contextlib.ExitStack() as stack:
        client, options = _demo(stack) if args.demo else _live(stack, args)
        if not (sys.stdin.isatty() and sys.stdout.isatty()):
            raise ConfigError("tui needs a terminal. In a pipe, use: llmevents chat")
        stack.enter_context(auditing(args, client.bus))
        app = ChatApp(client, system=args.system, **options)
        try:
            app.run()
        finally:
            with app.stream or contextlib.nullcontext():
                # Leaving this block cancels a stream that is still running, and waits until every
                # subscriber has received its `message_end`.
                pass
        return app.return_code or 0


def _live(stack: contextlib.ExitStack, args: argparse.Namespace) -> tuple[Client, dict[str, Any]]:
    """Return a client for the chosen provider, and the keyword arguments for `ChatApp`."""
    return stack.enter_context(client_from(args)), {"label": args.model}


def _demo(stack: contextlib.ExitStack) -> tuple[Client, dict[str, Any]]:
    """Return a client for a local server that plays the demo, and the arguments for `ChatApp`."""
    from llmevents.testing import FakeServer

    first, second = demo.recording()

    def answer(request: "RecordedRequest") -> "Reply":
        last_part = request.json["messages"][-1]["content"][-1]
        return second if isinstance(last_part, dict) and "tool_use_id" in last_part else first

    return stack.enter_context(FakeServer(answer)).client("anthropic"), {
        "label": "a recording, not a live model",
        "hint": "The connection drops on purpose. Send anything to play it again",
        "opening": demo.QUESTION,
        "tools": demo.TOOLS,
        "run_tools": demo.tool_results,
    }
