"""The names of a log's files, and how they are created."""

import contextlib
import functools
import io
import os
import re
import sys
import time
from pathlib import Path

_ROTATED = re.compile(r"(.+)\.[0-9]{12}", re.DOTALL)
_COMPANION = re.compile(r"(?<=.)\.([0-9]{12}|lock|busy|erasing)$")


def rotated_name(log: Path, last_record: int) -> Path:
    return log.with_name(f"{log.name}.{last_record:012}")


def last_record_of(rotated: Path) -> int:
    return int(rotated.suffix[1:])


def scratch_name(log: Path) -> Path:
    """Where an erasure or a prune writes the new copy of any of the log's files."""
    return log.with_name(f"{log.name}.erasing")


def log_of(path: Path) -> Path:
    """Return the log that a rotated, lock or scratch file belongs to, or else `path` itself."""
    return path.with_name(_COMPANION.sub("", path.name))


def rotated_files(log: Path) -> list[Path]:
    """The earlier files of a log, oldest first."""
    try:
        folder = os.stat(log.parent)
        # A folder that changes twice within one tick of its file system's clock keeps its time.
        tick = 0.05 if folder.st_mtime_ns % 10**9 else 3
        is_settled = time.time() - folder.st_mtime > tick
        list_folder = _listing if is_settled else _listing.__wrapped__
        names = list_folder(log.parent, (folder.st_dev, folder.st_ino, folder.st_ctime_ns))
    except FileNotFoundError:
        return []
    return [log.with_name(name) for name in sorted(names.get(log.name, ()))]


@functools.lru_cache(maxsize=8)
def _listing(folder: Path, state: object) -> dict[str, list[str]]:
    """The rotated files by log. Listing a folder once for each of its logs would be quadratic."""
    names: dict[str, list[str]] = {}
    for found in filter(None, map(_ROTATED.fullmatch, os.listdir(folder))):
        names.setdefault(found[1], []).append(found[0])
    return names


def open_private(path: Path, *, owner: Path | None = None) -> io.FileIO:
    """Open a file to append to. If root creates it, it goes to the owner of the file `owner`."""
    file = io.FileIO(path, "a+", opener=lambda name, flags: os.open(name, flags, 0o600))
    if owner and sys.platform != "win32" and not os.fstat(file.fileno()).st_uid:
        with contextlib.suppress(OSError):
            model = owner.stat()
            os.fchown(file.fileno(), model.st_uid, model.st_gid)
    return file


def is_at(file: io.IOBase, path: Path) -> bool:
    """Whether a path still leads to an open file."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), os.stat(path))
    except FileNotFoundError:
        return False
