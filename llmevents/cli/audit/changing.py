"""What `erase` and `prune` share: going through several logs, of which some may refuse."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from llmevents.cli.audit.progress import ProgressBar
from llmevents.cli.common import key_from_environment
from llmevents.subscribers.wording import one_line


def add_logs_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logs", type=Path, nargs="+", metavar="FILE", help="a log, or a folder")


def change_each(paths: list[Path], change: Callable[[Path, str | None, ProgressBar], str]) -> int:
    """`change` is given a log and the key, and says what it did. Returns the exit status."""
    from llmevents.audit import AuditError
    from llmevents.cli.audit.finding import find_logs

    key, status = key_from_environment(), 0
    for path in find_logs(paths):
        try:
            with ProgressBar() as bar:
                done = change(path, key, bar)
        except (AuditError, OSError) as error:
            reason = f"{path}: {error.strerror}" if isinstance(error, OSError) else str(error)
            print(one_line(f"llmevents: {reason}"), file=sys.stderr)
            status = 1
        else:
            print(one_line(f"{path}: {done}"))
    return status
