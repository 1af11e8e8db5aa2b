"""`llmevents watch`: runs a program unchanged, and records the model calls of all its processes.

This process alone has the log and its key. Each Python process under it installs the tap as it
starts (`site/sitecustomize.py`, then `agent.py`), and sends its events here (`collector.py`). Other
programs are pointed at proxies in this process (`base_urls.py`).
"""

import argparse
import contextlib
import os
import shutil
import sys

from llmevents import ConfigError
from llmevents.cli.common import Commands
from llmevents.cli.recording import add_options, recording, say


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "watch",
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE | -- COMMAND) [ARGS]",
        help="run any program, and show or log its model calls",
        description="Run a program unchanged, and show its model calls on standard error.",
        allow_abbrev=False,
    )
    add_options(parser)
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a Python module")
    rest = parser.add_argument(
        "command", nargs=argparse.REMAINDER, help="the program, with its ARGS"
    )
    rest.required = False  # Pythons differ on the default, and `_command_of` has a clearer message.
    parser.set_defaults(run=_run)


def _command_of(words: list[str], *, is_module: bool) -> list[str]:
    is_command = words[:1] == ["--"]
    if not (words := words[is_command:]):
        raise ConfigError("give a script to run, -m and a module, or -- and a command")
    if is_module:
        return [sys.executable, "-m", *words]
    is_program = shutil.which(words[0]) and (is_command or not words[0].endswith(".py"))
    if os.path.exists(words[0]) and not is_program:
        return [sys.executable, *words]
    if not is_program:
        raise ConfigError(f"there is no script or command {words[0]}")
    return words


def _run(args: argparse.Namespace) -> int:
    """A program that succeeds, but whose log is not whole, exits with 1."""
    from llmevents.cli.watch import base_urls, child
    from llmevents.cli.watch.collector import Collector
    from llmevents.cli.watch.environment import Following
    from llmevents.cli.watch.key import hide_key

    command = _command_of(args.command, is_module=args.is_module)
    with recording(args) as state, contextlib.ExitStack() as stack:
        hide_key()
        collector = stack.enter_context(contextlib.closing(Collector(state.bus, say)))
        urls = base_urls.start_proxies(state.bus, stack, say)
        is_critical = bool(args.audit) and not args.best_effort
        following = Following(collector.port, collector.token, is_critical, urls)
        status = child.run(command, following.applied_to(os.environ))
    return child.as_own_status(status) or int(state.lost > 0)
