"""The lock file, `<name>.lock`, which keeps other processes out for as long as a log is open.

It is a file of its own, so that it stays held while the log's file is renamed. Its length is the
number of lost events that the log has no record of yet. Setting a length takes no space, so that
number outlives a process that dies while the disk is full.
"""

import contextlib
import io
import os
from pathlib import Path

from llmevents.audit.records import AuditError


def open_private(path: Path) -> io.FileIO:
    return io.FileIO(path, "a+", opener=lambda name, flags: os.open(name, flags, 0o600))


def lock_name(log: Path) -> Path:
    return log.with_name(f"{log.name}.lock")


def hold_lock(log: Path, advice: str) -> io.FileIO:
    """Keep other writers out of a log, until the file that this returns is closed."""
    import filelock  # Readers import this module too, and never need it.

    with contextlib.ExitStack() as undo:
        file = undo.enter_context(open_private(lock_name(log)))
        if not filelock.lock_descriptor(file.fileno(), blocking=False):
            raise AuditError(f"{log} is in use by another AuditLog. {advice}")
        undo.pop_all()
    return file


def release_lock(file: io.FileIO) -> None:
    import filelock

    with file:
        # Closing is not enough, since a child that C code has forked may have a copy.
        filelock.unlock_descriptor(file.fileno())


def unrecorded_losses(log: Path) -> int:
    try:
        return lock_name(log).stat().st_size
    except OSError:
        return 0


def keep_unrecorded_losses(file: io.FileIO, count: int) -> None:
    with contextlib.suppress(OSError, ValueError):  # The writer still has the count in memory.
        file.truncate(count)
