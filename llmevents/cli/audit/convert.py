"""`llmevents audit convert`: write a version 1 log again in version 2."""

import argparse
from pathlib import Path

from llmevents.cli.audit.progress import ProgressBar
from llmevents.cli.common import KEY_VARIABLE, Commands, key_from_environment


def register(actions: Commands) -> None:
    parser = actions.add_parser(
        "convert",
        help="write a version 1 log again in version 2",
        description="Verify a log, and write it again in version 2, which can be erased. "
        f"A key is read from ${KEY_VARIABLE}.",
    )
    parser.add_argument("file", type=Path, metavar="FILE", help="the log, which is left as it is")
    parser.add_argument("target", type=Path, metavar="NEW", help="the log to write")
    parser.add_argument("--after", metavar="HASH", help="the head of the files that were archived")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from llmevents.audit.converting import convert
    from llmevents.subscribers.wording import one_line

    with ProgressBar() as bar:
        key = key_from_environment()
        head = convert(args.file, args.target, key, after=args.after, progress=bar)
    print(f"head: {head}")
    print(one_line(f"{args.file} still has all its content. Delete its files when you are ready."))
    return 0
