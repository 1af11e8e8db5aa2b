"""The two locks by which processes share a log.

`<name>.lock` is held for each write. It is a file of its own, so that it stays held while the log's
file is renamed. Its length is the number of lost events that the log has no record of yet. Setting
a length takes no space, so that number outlives a process that dies while the disk is full.

`<name>.busy` is held for the whole of an erasure, a prune or a conversion. Writers carry on
meanwhile, but do not rotate. The system releases both locks if their holder is killed.
"""

import contextlib
import io
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from llmevents.audit.files import is_at, open_private
from llmevents.audit.records import AuditError
from llmevents.system.process import on_fork

_PATIENCE = 5  # A log cannot be opened if its lock is never free for this many seconds.
# These are the locks that each thread has or awaits. A signal handler that waited for one of its
# own thread's would wait for ever.
_claims: dict[tuple[str, int], object] = {}

if sys.platform == "win32":
    import filelock

    def _lock(file: io.FileIO, *, wait: bool = True) -> bool:
        return filelock.lock_descriptor(file.fileno(), blocking=wait, poll_interval=0.001)

    def _unlock(file: io.FileIO) -> None:
        with contextlib.suppress(OSError):  # It may not be locked.
            filelock.unlock_descriptor(file.fileno())

else:
    import fcntl

    def _lock(file: io.FileIO, *, wait: bool = True) -> bool:
        """`filelock` waits by polling, which is too slow for a lock that each event takes."""
        try:
            fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _unlock(file: io.FileIO) -> None:
        fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough, since a child may have a copy.


def lock_name(log: Path) -> Path:
    return log.with_name(f"{log.name}.lock")


def _busy_name(log: Path) -> Path:
    return log.with_name(f"{log.name}.busy")


def re_entered(log: Path) -> AuditError:
    return AuditError(f"this thread is in the middle of writing {log}: try later")


class WriteLock:
    """One writer's hold on `<name>.lock`. After an interrupt, either method may be repeated."""

    def __init__(self, log: Path) -> None:
        self.is_held = False
        self._log, self._name = log, str(lock_name(log))
        self._file: io.FileIO | None = None

    def wait_until_free(self) -> None:
        """Refuse a log whose lock is held for good, as by a stopped process or an old release."""
        deadline, file = time.monotonic() + _PATIENCE, self._open()
        while not _lock(file, wait=False):
            if time.monotonic() > deadline:
                raise AuditError(f"{self._log} is in use by a process that does not share it")
            time.sleep(0.001)
        _unlock(file)

    def acquire(self, *, checked: bool = True) -> None:
        """With `checked`, notice a lock file that was deleted, which others cannot open."""
        if self.is_held:
            return
        if _claims.setdefault((self._name, threading.get_ident()), self) is not self:
            raise re_entered(self._log)
        _lock(file := self._file or self._open())
        if checked and not is_at(file, Path(self._name)):
            self.close()
            _lock(self._open())
        self.is_held = True

    def release(self) -> None:
        self.is_held = False
        if self._file:
            _unlock(self._file)
        if _claims.get(claim := (self._name, threading.get_ident())) is self:
            del _claims[claim]

    def close(self) -> None:
        """This does not unlock, so a forked child may call it."""
        file, self._file, self.is_held = self._file, None, False
        if file:
            file.close()

    @property
    def losses(self) -> int:
        assert self._file
        return os.fstat(self._file.fileno()).st_size

    @losses.setter
    def losses(self, count: int) -> None:
        assert self._file
        self._file.truncate(count)

    def _open(self) -> io.FileIO:
        file = self._file = open_private(Path(self._name), owner=self._log)
        return file


def unrecorded_losses(log: Path) -> int:
    try:
        return lock_name(log).stat().st_size
    except OSError:
        return 0


@contextlib.contextmanager
def maintenance_lock(log: Path) -> Iterator[None]:
    """Wait for any other erasure, prune or conversion."""
    name = _busy_name(log)
    if (claim := (str(name), threading.get_ident())) in _claims:
        raise re_entered(log)
    try:
        _claims[claim] = log
        while True:
            with open_private(name, owner=log) as file:
                on_fork(file, io.FileIO.close)  # A child's copy would hold it if we were killed.
                _lock(file)
                if not is_at(file, name):  # The holder before has deleted it.
                    continue
                try:
                    yield
                finally:
                    with contextlib.suppress(OSError):  # Windows cannot delete an open file.
                        name.unlink()
                    _unlock(file)
                return
    finally:
        _claims.pop(claim, None)


def is_under_maintenance(log: Path) -> bool:
    try:
        with io.FileIO(_busy_name(log), "r+") as file:
            return not _lock(file, wait=False)
    except FileNotFoundError:
        return False
