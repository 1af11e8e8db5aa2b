"""`llmevents audit erase`, `prune` and `convert`: the actions that write.

Every command imports this module as it starts, so each action imports `llmevents.audit` itself.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from llmevents.cli.audit.filters import where_of
from llmevents.cli.audit.progress import ProgressBar
from llmevents.cli.common import KEY_VARIABLE, Commands, key_from_environment, pairs_of
from llmevents.subscribers.wording import one_line


def register(actions: Commands) -> None:
    def add(
        name: str, run: Callable[[argparse.Namespace], int], help: str, description: str
    ) -> argparse.ArgumentParser:
        description += f" A key is read from ${KEY_VARIABLE}."
        parser = actions.add_parser(name, help=help, description=description)
        parser.set_defaults(run=run)
        return parser

    erase = add(
        "erase",
        _erase,
        "remove the content and tags of some calls and runs",
        "Remove the content and tags of some calls and runs, for good. `audit list` with the same "
        "--where shows which. The exit status is 3 if nothing matches.",
    )
    prune = add(
        "prune",
        _prune,
        "remove all that is older than a date",
        "Remove the events from before a date, and the files that hold nothing else.",
    )
    convert = add(
        "convert",
        _convert,
        "write a log again in the current version",
        "Verify a log, and write it again in the current version, which can be erased.",
    )
    for parser in (erase, prune):
        parser.add_argument("logs", type=Path, nargs="+", metavar="FILE", help="a log, or a folder")
    erase.add_argument(
        "--where", action="append", required=True, metavar="KEY=VALUE", help="with this tag"
    )
    erase.add_argument("--by", metavar="NAME", help="who asked; by default, the system's user")
    erase.add_argument("--reason", metavar="TEXT", help="why, for the log's record")
    prune.add_argument(
        "--before", required=True, metavar="DATE", help="an ISO date or time, UTC by default"
    )
    convert.add_argument("file", type=Path, metavar="FILE", help="the log, which is left as it is")
    convert.add_argument("target", type=Path, metavar="NEW", help="the log to write")
    convert.add_argument("--after", metavar="HASH", help="the head of the files that were archived")


def _erase(args: argparse.Namespace) -> int:
    from llmevents.audit.erasure import Selector, erase

    pairs = pairs_of("--where", args.where)
    selector = Selector(where_of(pairs), pairs)
    counts = []

    def change(path: Path, key: str | None, bar: ProgressBar) -> str:
        ids = erase(path, key, where=selector, by=args.by, reason=args.reason, progress=bar)
        counts.append(len(ids))
        return f"calls and runs erased: {counts[-1]:,}"

    status = _change_each(args.logs, change)
    if status == 0 and not any(counts):
        print(one_line(f"llmevents: {selector.explain_no_match()}"), file=sys.stderr)
        return 3
    return status


def _prune(args: argparse.Namespace) -> int:
    from llmevents.audit.retention import prune
    from llmevents.audit.turn_reader import parse_time

    before = parse_time("--before", args.before)

    def change(path: Path, key: str | None, bar: ProgressBar) -> str:
        deleted = prune(path, key, before=before, progress=bar)
        return f"files deleted: {len(deleted):,}. No older content remains"

    return _change_each(args.logs, change)


def _convert(args: argparse.Namespace) -> int:
    from llmevents.audit.conversion import convert

    key = key_from_environment()
    with ProgressBar() as bar:
        head = convert(args.file, args.target, key, after=args.after, progress=bar)
    print(f"head: {head}")
    print(one_line(f"{args.file} still has all its content. Delete its files when you are ready."))
    return 0


def _change_each(paths: list[Path], change: Callable[[Path, str | None, ProgressBar], str]) -> int:
    """Call `change` for each log, even after one has failed, and return the exit status.

    `change` is given the log and the key, and returns the line to print about what it did.
    """
    from llmevents.audit import AuditError
    from llmevents.audit.discover import find_logs
    from llmevents.audit.records import BadSealError

    key, status = key_from_environment(), 0
    for path in find_logs(paths):
        try:
            with ProgressBar() as bar:
                done = change(path, key, bar)
        except (AuditError, OSError) as error:
            reason = f"{path}: {error.strerror}" if isinstance(error, OSError) else str(error)
            if isinstance(error, BadSealError):
                reason += f". The key is read from {KEY_VARIABLE}"
            print(one_line(f"llmevents: {reason}"), file=sys.stderr)
            status = 1
        else:
            print(one_line(f"{path}: {done}"))
    return status
