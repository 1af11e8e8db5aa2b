"""`llmevents audit prune`: delete the oldest files of logs that are not open."""

import argparse
from datetime import UTC, datetime, timedelta
from pathlib import Path

from llmevents.cli.audit.changing import add_logs_argument, change_each
from llmevents.cli.audit.progress import ProgressBar
from llmevents.cli.common import KEY_VARIABLE, Commands


def register(actions: Commands) -> None:
    parser = actions.add_parser(
        "prune",
        help="delete the files that are older than a date",
        description="Delete the oldest files, as far as all their events are from before a date. "
        f"A key is read from ${KEY_VARIABLE}.",
    )
    add_logs_argument(parser)
    parser.add_argument(
        "--before", required=True, metavar="DATE", help="an ISO date or time, UTC by default"
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from llmevents.audit.pruning import prune
    from llmevents.cli.audit.selection import parse_moment

    before = datetime.fromtimestamp(0, UTC) + timedelta(
        seconds=parse_moment("--before", args.before, 0)
    )

    def change(path: Path, key: str | None, bar: ProgressBar) -> str:
        return f"files deleted: {len(prune(path, key, before=before, progress=bar)):,}"

    return change_each(args.logs, change)
