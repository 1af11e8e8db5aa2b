"""Works out which logs the paths on a command line mean."""

import codecs
from collections.abc import Iterable
from pathlib import Path

from llmevents.audit import AuditError
from llmevents.audit.files import log_of, rotated_files

_EXPORT = b'{"type":"turn"'  # An export may have been saved beside its log.


def find_logs(paths: Iterable[Path]) -> list[Path]:
    """Return each log once, even if a pattern such as `audit*` also named its other files."""
    named = [log for path in paths for log in (_logs_in(path) if path.is_dir() else [path])]
    logs = {path.resolve(): path for path in named}
    return [
        path for path in logs.values() if (o := log_of(path)) == path or o.resolve() not in logs
    ]


def names_logs(word: str) -> bool:
    """Whether the last word of `show` or `replay` is one more log, and not a stream's id."""
    path = Path(word)
    try:
        if not word or path.is_dir():
            return bool(word and _find_in(path))
        return path.is_fifo() or is_log(log_of(path))
    except OSError:  # An id may be longer than a file's name can be.
        return False


def _logs_in(folder: Path) -> list[Path]:
    if logs := _find_in(folder):
        return logs
    raise AuditError(f"{folder} holds no audit logs, such as audit.jsonl")


def _find_in(folder: Path) -> list[Path]:
    return [path for path in sorted(set(map(log_of, folder.iterdir()))) if _is_named_as_log(path)]


def is_log(path: Path) -> bool:
    return _is_named_as_log(path) or holds_records(path)


def holds_records(path: Path) -> bool:
    if Path(f"{path}.lock").exists():
        return True
    return path.is_file() and _beginning(path).removeprefix(codecs.BOM_UTF8).startswith(b'{"v":')


def _beginning(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(len(_EXPORT))


def _is_named_as_log(path: Path) -> bool:
    """A folder is searched by names, so that a log with a damaged beginning is not passed over."""
    if path.is_file() and Path(f"{path}.lock").exists():
        return True
    if path.is_file() and path.suffix == ".jsonl":
        return _beginning(path) != _EXPORT
    return bool(rotated_files(path))
