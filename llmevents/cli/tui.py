"""`llmevents tui`: a chat in the terminal."""

import argparse
import contextlib
import sys
from typing import TYPE_CHECKING

from llmevents import Client, ConfigError
from llmevents.cli.audit import add_audit_option, auditing
from llmevents.cli.common import Commands, add_provider_options, client_from

if TYPE_CHECKING:
    from llmevents.ui.textual.chat_app import ChatApp

_PACE = 0.04  # The seconds between the frames of the recording.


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
    with contextlib.ExitStack() as stack:
        app, client = _demo(stack, args) if args.demo else _live(stack, args)
        if not (sys.stdin.isatty() and sys.stdout.isatty()):
            raise ConfigError("tui needs a terminal. In a pipe, use: llmevents chat")
        stack.enter_context(auditing(args, client.bus))
        stack.callback(app.finish_turn)
        app.run()
        return app.return_code or 0


def _live(stack: contextlib.ExitStack, args: argparse.Namespace) -> "tuple[ChatApp, Client]":
    from llmevents.ui.textual.chat_app import ChatApp

    client = stack.enter_context(client_from(args))
    return ChatApp(client, args.model, system=args.system), client


def _demo(stack: contextlib.ExitStack, args: argparse.Namespace) -> "tuple[ChatApp, Client]":
    """Return an app, and its client for a local server that plays a coding turn."""
    from llmevents.cli.coding_turn import QUESTION, TOOLS, CodingTurn
    from llmevents.testing import FakeServer
    from llmevents.ui.textual.chat_app import ChatApp

    script = CodingTurn(_PACE)
    client = stack.enter_context(FakeServer(script.reply)).client("anthropic")
    app: ChatApp = ChatApp(
        client,
        "a recording, not a live model",
        hint="Send anything to play it again",
        system=args.system,
        opening=QUESTION,
        tools=TOOLS,
        run_tools=lambda reply: script.run_tools(client, app.turn, reply),
    )
    return app, client
