"""Works out which logs the paths on a command line mean."""

import re
from collections.abc import Iterable
from pathlib import Path

from llmevents.audit import AuditError
from llmevents.audit.records import rotated_files

_ROTATED_OR_LOCK = re.compile(r"(?<=.)\.([0-9]{12}|lock|erasing)$")


def find_logs(paths: Iterable[Path]) -> list[Path]:
    """Return each log once, even if a pattern such as `audit*` also named its other files."""
    named = [log for path in paths for log in (_logs_in(path) if path.is_dir() else [path])]
    logs = {path.resolve(): path for path in named}
    return [
        path for path in logs.values() if (o := _owner(path)) == path or o.resolve() not in logs
    ]


def names_logs(word: str) -> bool:
    """Whether the last word of `show` or `replay` is one more log, and not a stream's id."""
    path = Path(word)
    try:
        if not word or path.is_dir():
            return bool(word and _find_in(path))
        return path.is_fifo() or is_log(_owner(path))
    except OSError:  # An id may be longer than a file's name can be.
        return False


def _logs_in(folder: Path) -> list[Path]:
    if logs := _find_in(folder):
        return logs
    raise AuditError(f"{folder} holds no audit logs, such as audit.jsonl")


def _find_in(folder: Path) -> list[Path]:
    return [path for path in sorted(set(map(_owner, folder.iterdir()))) if _is_named_as_log(path)]


def is_log(path: Path) -> bool:
    if _is_named_as_log(path):
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(5) == b'{"v":'


def _is_named_as_log(path: Path) -> bool:
    """A folder is searched by names, so that a log with a damaged beginning is not passed over."""
    if path.is_file() and (path.suffix == ".jsonl" or Path(f"{path}.lock").exists()):
        return True
    return bool(rotated_files(path))


def _owner(path: Path) -> Path:
    """Return the log that a rotated, lock or scratch file belongs to, or else `path` itself."""
    return path.with_name(_ROTATED_OR_LOCK.sub("", path.name))
