"""`llmevents parse`: a saved or piped response body."""

import argparse
import contextlib
import sys

from llmevents import ConfigError, Stream
from llmevents.cli.capture import read_capture
from llmevents.cli.common import Commands, add_json_option, show
from llmevents.formats.registry import FORMATS


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "parse",
        help="read a saved or piped response",
        description="Read a response body, live if it is piped: curl -N ... | llmevents parse",
    )
    parser.add_argument("file", nargs="?", metavar="FILE", help="by default, or with -, stdin")
    parser.add_argument("--format", choices=FORMATS, help="by default, told from the first frames")
    add_json_option(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if args.file is None and sys.stdin.isatty():
        raise ConfigError("give a FILE, or pipe a response in: curl -N ... | llmevents parse")
    with contextlib.ExitStack() as stack:
        piped = args.file in (None, "-")
        file = sys.stdin.buffer if piped else stack.enter_context(open(args.file, "rb"))
        return show(Stream(read_capture(file), args.format), as_json=args.json)
