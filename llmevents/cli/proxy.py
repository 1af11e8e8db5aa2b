"""`llmevents proxy`: records the calls that pass through it."""

import argparse
import contextlib
import signal
import threading

from llmevents.cli.common import Commands
from llmevents.cli.recording import add_options, recording, say


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "proxy",
        help="stand in front of a model's server, and record its calls",
        description="Forward requests to a model's server unchanged, and record the calls.",
    )
    add = parser.add_argument
    add("--upstream", action="append", required=True, metavar="URL", help="the server")
    add("--port", type=int, default=8400, metavar="N", help="each further upstream gets the next")
    add("--host", default="127.0.0.1", metavar="ADDRESS", help="where to listen")
    add("--name", action="append", default=[], metavar="HOST", help="a name that clients may use")
    add_options(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    from llmevents.proxy import Proxy

    stopped = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopped.set())
    with recording(args) as state, contextlib.ExitStack() as proxies:
        for place, upstream in enumerate(args.upstream):
            port = args.port and args.port + place
            proxy = Proxy(upstream, state.bus, host=args.host, port=port, names=args.name)
            say(f"{proxies.enter_context(proxy).url} forwards to {upstream}")
        while not stopped.wait(1):  # On Windows, a signal does not end a wait.
            pass
    return int(state.lost > 0)
