"""`llmevents watch`: runs a Python program unchanged, with the tap on."""

import argparse
import atexit
import functools
import importlib.util
import os
import sys

from llmevents import Bus, ConfigError, Event
from llmevents.cli.common import Commands, key_from_environment
from llmevents.cli.watch.display import CallDisplay, summary
from llmevents.cli.watch.key import hide_key
from llmevents.cli.watch.program import run_program
from llmevents.subscribers import CallRecorder
from llmevents.subscribers.wording import one_line


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "watch",
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS]",
        help="run a Python program, and show its model calls",
        description="Run a Python program unchanged, and show its model calls on standard error.",
        allow_abbrev=False,
    )
    parser.add_argument("--audit", metavar="FILE", help="also append the calls to this audit log")
    parser.add_argument(
        "--best-effort", action="store_true", help="let a call go ahead if it cannot be logged"
    )
    output = parser.add_mutually_exclusive_group()
    output.add_argument(
        "--show", action="store_true", help="with --audit, show calls even if not on a terminal"
    )
    output.add_argument("--quiet", action="store_true", help="show only the totals at the end")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    rest = parser.add_argument(
        "command", nargs=argparse.REMAINDER, help="the program, with its ARGS"
    )
    rest.required = False  # Pythons differ on the default, and `prepare` has a clearer message.
    parser.set_defaults(run=prepare, then=_run)


def prepare(args: argparse.Namespace) -> int:
    """Install the tap. It is taken down at exit, after the program's threads and exit handlers."""
    from llmevents.audit import AuditError, AuditLog
    from llmevents.tap import Tap

    if args.command[:1] == ["--"]:
        del args.command[0]
    if not args.command:
        raise ConfigError("give a script to run, or -m and a module")
    if not (args.is_module or os.path.exists(args.command[0])):
        advice = "name a Python file, or -m and a module, with no `python` before it"
        raise ConfigError(f"there is no script {args.command[0]}: {advice}")
    if args.best_effort and not args.audit:
        raise ConfigError("--best-effort goes with --audit")
    stderr, pid, reported = sys.stderr, os.getpid(), set[type]()

    def report(error: Exception, event: Event | None = None, subscriber: object = None) -> None:
        """A full disk or a closed pipe fails at every event, so it is reported only once."""
        if type(error) not in reported:
            reported.add(type(error))
            print(f"llmevents: {one_line(str(error))}", file=stderr)

    bus = Bus(on_error=report)
    log = args.log = AuditLog(args.audit, key=key_from_environment()) if args.audit else None
    hide_key()
    has_prices = importlib.util.find_spec("genai_prices") is not None
    # The list prices import httpx, which the program must be the first to do.
    calls = functools.cache(lambda: CallRecorder(prices=has_prices))
    if log:
        # As a function, it does not count as a log that the program's own runs could be given.
        bus.subscribe(lambda event: log.on_any(event), critical=not args.best_effort)
    bus.subscribe(lambda event: calls().on_any(event))
    # A service's standard error goes to logs that erasure and retention do not reach.
    if not args.quiet and (args.show or not log or stderr.isatty()):
        bus.subscribe(CallDisplay(stderr))
    tap = Tap(bus).install()

    @atexit.register
    def finish() -> None:
        tap.uninstall()
        if os.getpid() != pid:  # A forked child inherits this handler.
            return
        try:
            if log:
                log.close()
        except AuditError as error:
            report(error)
        if not stderr.closed:
            totals = calls().totals.values() if calls.cache_info().currsize else ()
            print(f"llmevents: {summary(totals, has_prices)}", file=stderr)

    return 0


def _run(args: argparse.Namespace) -> None:
    """A program that succeeds, but whose log is not whole, exits with 1."""
    try:
        run_program(args.command, is_module=args.is_module)
    except SystemExit as ending:
        if ending.code not in (None, 0):
            raise
    if args.log and args.log.lost:
        sys.exit(f"llmevents: events are missing from {args.audit}: {args.log.lost:,}")
