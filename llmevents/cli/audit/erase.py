"""`llmevents audit erase`: remove some calls' content and tags from logs that are not open."""

import argparse
from pathlib import Path

from llmevents.cli.audit.changing import add_logs_argument, change_each
from llmevents.cli.audit.progress import ProgressBar
from llmevents.cli.audit.tags import has_tags, wanted_tags
from llmevents.cli.common import KEY_VARIABLE, Commands


def register(actions: Commands) -> None:
    parser = actions.add_parser(
        "erase",
        help="remove the content and tags of some calls and runs",
        description="Remove the content and tags of some calls and runs, for good. `audit list` "
        f"with the same --where shows which. A key is read from ${KEY_VARIABLE}.",
    )
    add_logs_argument(parser)
    parser.add_argument(
        "--where", action="append", required=True, metavar="KEY=VALUE", help="with this tag"
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from llmevents.audit.erasing import erase

    wanted = wanted_tags(args.where)

    def change(path: Path, key: str | None, bar: ProgressBar) -> str:
        ids = erase(path, key, where=lambda tags: has_tags(tags, wanted), progress=bar)
        return f"calls and runs erased: {len(ids):,}"

    return change_each(args.logs, change)
