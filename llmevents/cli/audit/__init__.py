"""`llmevents audit`: check and read an audit log. Also the `--audit` option of other commands."""

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path

from llmevents import Bus, ConfigError
from llmevents.cli.audit import maintenance, proofs
from llmevents.cli.common import (
    KEY_VARIABLE,
    Commands,
    add_json_option,
    key_from_environment,
    pairs_of,
)

_FORMATS = ("html", "csv", "jsonl")
_TAKE_A_STREAM = ("show", "replay")


def add_audit_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--audit",
        type=Path,
        metavar="FILE",
        help=f"append every event to this audit log, keyed with ${KEY_VARIABLE} if that is set",
    )


@contextlib.contextmanager
def auditing(args: argparse.Namespace, bus: Bus) -> Iterator[None]:
    """Within the block, `bus` is logged as `--audit` asks."""
    if args.audit is None:
        yield
        return
    from llmevents.audit import AuditLog

    with AuditLog(args.audit, key=key_from_environment()) as log, bus.subscribe(log):
        yield


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "audit",
        help="check, read, replay or export an audit log",
        description="Work with an audit log.",
    )
    actions = parser.add_subparsers(metavar="ACTION", required=True)

    def add(name: str, help: str) -> argparse.ArgumentParser:
        action = actions.add_parser(name, help=help, description=f"{help.capitalize()}.")
        action.add_argument("file", type=Path, metavar="FILE", help="a log, or a folder of logs")
        if name in _TAKE_A_STREAM:
            words = "more logs or folders, and last a STREAM: an id, or its beginning"
            action.add_argument("stream", nargs="*", default=[], metavar="MORE", help=words)
        else:
            action.add_argument("more", nargs="*", default=[], metavar="MORE", help="more of those")
        action.set_defaults(run=run, action=name)
        return action

    proofs.register(actions)
    listing = add("list", "list the calls and runs, with their tags")
    show = add("show", "print what each turn added: requests, replies and tool runs")
    replay = add("replay", "play the replies again")
    replay.add_argument(
        "--speed", type=float, default=1.0, metavar="X", help="times the recorded pace, or inf"
    )
    add_json_option(replay)
    stats = add("stats", "add up calls, tokens and cost")
    stats.add_argument("--by", default="model", metavar="KEY", help="model, day, or a tag's name")
    export = add("export", "write a report as one page, a row a call, or a line a turn")
    export.add_argument(
        "--format", choices=_FORMATS, help="by default html, or the ending of --output"
    )
    export.add_argument("--output", type=Path, metavar="FILE", help="instead of standard output")
    export.add_argument("--follow", action="store_true", help="go on as the log grows, as jsonl")
    for action in (listing, show, replay, stats, export):
        _add_filters(action)
    maintenance.register(actions)


def _add_filters(action: argparse.ArgumentParser) -> None:
    add = action.add_argument_group("filters").add_argument
    add("--where", action="append", default=[], metavar="KEY=VALUE", help="with this tag")
    add("--since", metavar="DATE", help="from this ISO date or time, which is UTC by default")
    add("--until", metavar="DATE", help="to the end of this day, or before this time")
    add("--tool", action="append", default=[], metavar="NAME", help="turns that called this tool")
    add("--failed", action="store_true", help="turns in which a call, a tool or a run failed")


def run(args: argparse.Namespace) -> int:
    # These are imported here, so that other commands start sooner.
    from llmevents.audit.discover import find_logs, names_logs
    from llmevents.audit.merged import Logs
    from llmevents.cli.audit import actions
    from llmevents.cli.audit.filters import selection_of
    from llmevents.cli.audit.progress import ProgressBar

    more, stream = list(args.stream if args.action in _TAKE_A_STREAM else args.more), None
    if args.action in _TAKE_A_STREAM and more and not names_logs(more[-1]):
        stream = more.pop()
    paths = find_logs([args.file, *map(Path, more)])
    selection = selection_of(args)
    with ProgressBar() as bar:
        logs = Logs(paths, bar, bar.warn, selection.period, pairs_of("--where", args.where))
        logs.check_chains(key_from_environment, KEY_VARIABLE)
        if stream is not None:
            logs.narrow_to(stream)
        if args.action == "replay":
            actions.replay(logs, selection, bar, args.speed, as_json=args.json)
        elif args.action == "show":
            actions.show(logs, selection, bar)
        elif args.action == "list":
            actions.list_calls(logs, selection, bar)
        elif args.action == "stats":
            actions.stats(logs, selection, bar, args.by)
        elif not args.follow:
            actions.export(logs, selection, bar, _format_of(args), args.output)
        elif args.format not in (None, "jsonl"):
            raise ConfigError("--follow writes only --format jsonl")
        elif logs.do_verify:
            actions.follow(logs, selection, bar, args.output)
    if logs.damaged:
        bar.warn(f"damaged lines that were skipped: {logs.damaged:,}")
    return int(logs.damaged > 0 or (args.action == "export" and not logs.do_verify))


def _format_of(args: argparse.Namespace) -> str:
    ending = args.output.suffix.lower()[1:] if args.output else ""
    return str(args.format or (ending if ending in _FORMATS else "html"))
