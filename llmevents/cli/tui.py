"""`llmevents tui`: a chat in the terminal."""

import argparse
import contextlib
import sys
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING

from llmevents import ConfigError
from llmevents.cli.audit import add_audit_option, auditing
from llmevents.cli.coding_turn import QUESTION, CodingTurn
from llmevents.cli.common import Commands, add_provider_options, client_from

if TYPE_CHECKING:
    from llmevents import Chat

_PACE = 0.04  # The seconds between the frames of the recording.


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "tui",
        help="chat with a model in the terminal",
        description="A chat of many turns. Esc stops an answer, and Ctrl-Q quits. Needs Textual.",
    )
    add_provider_options(parser, required=False)
    parser.add_argument("--demo", action="store_true", help="play a recording: needs no key")
    parser.add_argument(
        "--agent", metavar="COMMAND", help="chat with a coding agent that speaks ACP"
    )
    parser.add_argument(
        "--mcp",
        metavar="COMMAND",
        action="append",
        default=[],
        help="an MCP server's command or URL",
    )
    parser.add_argument(
        "--allow",
        metavar="TOOL",
        action="append",
        default=[],
        help="run this MCP tool without asking. It may be a pattern, such as 'read_*'",
    )
    parser.add_argument(
        "--save", metavar="FILE", help="reopen this conversation, and save it as it goes"
    )
    add_audit_option(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    has_model = args.provider or args.model or args.base_url
    if (args.demo or args.agent) and (
        has_model or args.mcp or (args.agent and (args.demo or args.system))
    ):
        what = "--demo plays a recording" if args.demo else "an --agent has its own model and tools"
        raise ConfigError(f"{what}: it takes no --provider, --model, --base-url, --system or --mcp")
    if not (args.demo or args.agent or (args.provider and args.model)):
        raise ConfigError("give --provider and --model, or --demo to play a recording, or --agent")
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise ConfigError("tui needs a terminal. In a pipe, use: llmevents chat")
    from llmevents.ui.textual.chat_app import ChatApp

    with contextlib.ExitStack() as stack:
        chat = _chat_for(args, stack)
        stack.enter_context(auditing(args, chat.bus))
        stack.callback(chat.close)  # Its turn must end before the log closes.
        app = ChatApp(chat, opening=QUESTION if args.demo else None)
        app.run()
        return app.return_code or 0


def _chat_for(args: argparse.Namespace, stack: contextlib.ExitStack) -> "Chat":
    from llmevents import Chat
    from llmevents.agents import AcpAgent, McpServer
    from llmevents.testing import FakeServer

    if args.agent:
        return Chat(AcpAgent(args.agent), path=args.save)
    if args.demo:
        script = CodingTurn(_PACE)
        client = stack.enter_context(FakeServer(script.reply)).client("anthropic")
        player = partial(script.play, client)
        vars(player)["model"] = "a recording, not a live model"  # The line of status shows this.
        return Chat(player, bus=client.bus, path=args.save)
    return Chat(
        stack.enter_context(client_from(args)),
        tools=list(map(McpServer, args.mcp)),
        approve=lambda call: not any(fnmatchcase(call.name, name) for name in args.allow),
        path=args.save,
        system=args.system,
    )
