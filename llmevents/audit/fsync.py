"""Gets a log's records onto the disk, with one sync for all the calls that end at about one time.

Each caller takes a number. A sync covers all the numbers that were taken before it began, so the
threads that queue up behind one sync need only one more between them.

An event loop cannot queue up, since it ends its calls one after another. When it ends a call just
after a sync, the next sync is left to a thread, and is added to that stream's or run's backlog.
Its task awaits the backlog before it goes on, as it does for `async def` handlers.
"""

import contextlib
import errno
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from time import monotonic

from llmevents.helpers import Failure
from llmevents.system.process import new_lock
from llmevents.system.threads import running_loop, start_thread

_QUIET = 0.1  # An event loop does the sync itself if there has been none for this many seconds.

if sys.platform == "win32":

    def sync_directory(path: Path) -> None:
        """Windows cannot open a directory, and journals its entries itself."""

    def sync_file(descriptor: int) -> None:
        os.fsync(descriptor)

else:

    def sync_directory(path: Path) -> None:
        with contextlib.suppress(OSError):  # Not every file system can sync a directory.
            sync_and_close(os.open(path, os.O_RDONLY))

    def sync_file(descriptor: int) -> None:
        import fcntl  # Readers import this module too, and never need it.

        if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, `fsync` leaves the data in the disk's cache.
            try:
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
                return
            except OSError as error:
                if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):
                    raise
        os.fsync(descriptor)


def sync_and_close(descriptor: int) -> None:
    try:
        sync_file(descriptor)
    finally:
        os.close(descriptor)


class Syncer:
    """Lets callers share syncs. It is thread-safe.

    Args:
        sync_now: Syncs all that has been written, or raises `OSError`.
    """

    def __init__(self, sync_now: Callable[[], None]) -> None:
        self._sync_now = sync_now
        self._sync_lock = new_lock()  # This lock is held during a sync.
        self._lock = new_lock()  # This lock guards the rest, and is never held for long.
        self._asked = self._done = 0
        self._busy_until = 0.0
        self._has_thread = False
        self._late_failure: OSError | None = None
        self._waiters: list[tuple[int, Callable[[], object]]] = []

    def sync(self) -> None:
        earlier_failure, self._late_failure = self._late_failure, None
        with self._lock:
            position = self._asked = self._asked + 1
        is_busy = self._done < position - 1 or monotonic() < self._busy_until
        if not (is_busy and running_loop() and self._start_thread()):
            self._reach(position)
        if earlier_failure:
            raise earlier_failure

    def raise_late_failure(self) -> None:
        """Raise the error of a sync that the thread did, once."""
        failure, self._late_failure = self._late_failure, None
        if failure:
            raise failure

    def pending(self) -> "Future[None] | None":
        """A future that is done when all that has been asked for is synced, unless it is now."""
        with self._lock:
            if self._done >= self._asked or not self._has_thread:
                return None
            future: Future[None] = Future()
            self._waiters.append((self._asked, lambda: future.set_result(None)))
            return future

    def _reach(self, position: int) -> None:
        with self._sync_lock:
            if self._done < position:
                covered = self._asked
                self._sync_now()
                self._note_done(covered)

    def _note_done(self, position: int) -> None:
        with self._lock:
            self._done, self._busy_until = max(self._done, position), monotonic() + _QUIET
            waiters = self._waiters
            self._waiters = [each for each in waiters if each[0] > position]
        for awaited, callback in waiters:
            if awaited <= position:
                callback()

    def _start_thread(self) -> bool:
        with self._lock:
            if not self._has_thread:
                with contextlib.suppress(Failure):
                    start_thread("llmevents-audit-sync", self._work)
                    self._has_thread = True
            return self._has_thread

    def _work(self) -> None:
        while True:
            with self._lock:
                if self._done >= (position := self._asked):
                    self._has_thread = False
                    return
            try:
                self._reach(position)
            except OSError as error:
                self._late_failure = error
                self._note_done(position)
