"""Appends records to a log, which other processes may be appending to as well.

`_mutex` lets one thread write at a time, and the write lock one process. Records are written on the
threads that publish the events. The `fsync` at the end of a call or a run is outside both, and is
`Syncer`'s job.

A signal handler or a finalizer can publish an event on the very thread that is in mid-write. So
every event goes into `_queue`, and is written by the outermost call, which holds `_busy`.

After a write has failed, the next begins with an `open` record that says what was lost. A forked
child closes its copies of the files, and opens them again as a writer of its own.
"""

import contextlib
import errno
import math
import os
import shutil
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import attrs

from llmevents.audit import files, lock, records
from llmevents.audit.chain_end import ChainEnd, read_tail
from llmevents.audit.event_lines import Entry, EventLines
from llmevents.audit.fsync import Syncer, sync_and_close, sync_directory, sync_file
from llmevents.audit.open_calls import IsWanted
from llmevents.audit.parts import DAY
from llmevents.audit.records import AuditError, Sealer
from llmevents.system.process import check_for_fork, new_lock, on_fork


@attrs.frozen
class Position:
    """A log as it was at one moment. `size` is that of its current file."""

    log_id: str
    length: int
    head: str
    size: int


def last_version(path: Path) -> int:
    """The version of a log's latest record. Raises `OSError` if there is no such log."""
    if tail := read_tail(path, None)[0]:
        return tail.last.v
    if path.exists():
        raise AuditError(f"{path} holds no audit records")
    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))


@contextlib.contextmanager
def open_for_maintenance(path: Path, key: bytes | None) -> Iterator["Writer"]:
    """Open a log that exists already."""
    log = path.with_name(path.stem)
    if path in files.rotated_files(log) and (log.exists() or lock.lock_name(log).exists()):
        # A record that was appended to it would break the chain to the next file.
        raise AuditError(f"{path} is a rotated file, and only a whole log can change: name {log}")
    if not (path.is_file() and path.stat().st_size):
        last_version(path)  # This raises if there is no log, which a writer would create.
    with contextlib.closing(Writer(path, key, {"level": "events", "redacted": False})) as writer:
        yield writer


class Writer:
    """Appends to one log. It is thread-safe.

    Args:
        settings: These go into every `open` record.

    Attributes:
        lost: The number of events that this writer has lost.
    """

    def __init__(
        self,
        path: Path,
        key: bytes | None,
        settings: dict[str, Any],
        *,
        max_bytes: int | None = None,
        daily: bool = False,
    ) -> None:
        self.path, self.key = path, key
        self.is_closed = False
        self._settings, self._daily, self._max_bytes = settings, daily, max_bytes or math.inf
        self._mutex, self._maintenance = new_lock(), new_lock()
        self._lock, self._end = lock.WriteLock(path), ChainEnd(path, Sealer(key))
        self._reset()
        if path.exists() and not path.is_file():
            raise AuditError(f"cannot keep an audit log in {path}: it is not a regular file")
        try:
            with self._as_audit_error():
                self._lock.wait_until_free()
                self.append_opening("start")
        except BaseException:
            self._reset()
            raise
        on_fork(self, Writer._reset)

    def _reset(self) -> None:
        """Forget all that a forked child must not share with its parent, such as unused salts."""
        self._end.drop()
        self._lock.close()
        self._end.sealer = Sealer(self.key)
        self._lines = EventLines(self._end)
        self._syncer = Syncer(self._sync_now)
        self._busy = threading.Lock()
        self._queue: deque[Entry] = deque()
        self._is_close_due = self._must_recover = False
        self._rotates_from = 0.0  # A rotation that cannot be done is tried again at this time.
        self.lost = self._unstored = 0  # The lock file does not count the unstored losses yet.

    @property
    def position(self) -> Position:
        """The log as this writer last saw it."""
        with self._mutex:
            end = self._end
            assert end.head
            return Position(end.log_id, end.length, end.head, end.size)

    def append(self, entries: list[Entry]) -> None:
        """Write events. After an interrupt, such as Ctrl-C, give it the same entries again."""
        check_for_fork()
        try:
            with self._mutex:
                self._check_open()
                self._queue += entries
                needs_sync = self._write_queue()
            if needs_sync:
                self._syncer.sync()
        except OSError as error:
            if error.errno is None:  # A signal handler has raised it, as `TimeoutError`.
                raise
            raise self._failure(error) from error
        finally:
            if self._is_close_due:
                self.close()

    def append_record(self, kind: str, body: object, *, begins_part: bool = False) -> Position:
        """Write a record that has no content, and wait until it is on the disk."""
        end = self._end
        with self._alone():
            self._make_ready()
            if begins_part:
                end.begin_part()
            end.write(end.sealer.seal(end.start(), {kind: body}))
            self._sync_now()
            return self.position

    def append_opening(
        self, reason: str, settings: dict[str, Any] | None = None, *, in_new_file: bool = False
    ) -> None:
        """Write an `open` record. Later ones will have its `settings` too."""
        with self._alone():
            self._settings = settings or self._settings
            self._end.catch_up()
            if in_new_file:
                self._end.rotate()
            self._open(reason)

    def synced_position(self) -> Position:
        """The log as it is now, all of which is then on the disk."""
        with self._as_audit_error():
            with self._alone():
                self._make_ready()
                position = self.position
            self._sync_now()
        return position

    def calls_under_way(self, is_wanted: IsWanted) -> set[str]:
        return self._lines.open_calls.matching(is_wanted)

    @contextlib.contextmanager
    def maintenance(self) -> Iterator[None]:
        """Within the block, nobody else erases or prunes, and the files keep their names."""
        check_for_fork()
        with self._mutex:
            self._check_open()
            self._refuse_re_entry()
        with self._maintenance, self._as_audit_error(), lock.maintenance_lock(self.path):
            self.synced_position()  # This waits for a rotation that has begun.
            files.scratch_name(self.path).unlink(missing_ok=True)  # A kill may have left it.
            yield

    def rewrite(self, file: Path, lines: Iterable[bytes], size: int) -> None:
        """Replace one of the log's files. If it is the current one, only its first `size` bytes."""
        copy = files.scratch_name(self.path)
        try:
            files.open_private(copy, owner=file).close()
            shutil.copymode(file, copy)
            with copy.open("wb") as new:
                new.writelines(line + b"\n" for line in lines)
            if file == self.path:
                size = _copy_rest(file, size, copy)  # Less is then left to copy under the lock.
                with self._alone():
                    self._make_ready()  # This ends any torn line.
                    _copy_rest(file, size, copy)
                    self._end.drop()  # Windows cannot replace a file that is open.
                    copy.replace(file)
                    sync_directory(file.parent)
            else:
                sync_and_close(os.open(copy, os.O_RDWR))
                copy.replace(file)
                sync_directory(file.parent)
        finally:
            copy.unlink(missing_ok=True)

    def note_loss(self, count: int = 1) -> None:
        """Some events will not be written. The next record says so."""
        check_for_fork()
        with self._mutex:
            self.lost += count
            self._unstored += count
            self._must_recover = True
            if not (self._busy.locked() or self.is_closed):
                with contextlib.suppress(OSError, AuditError), self._alone():
                    self._store_losses()

    def close(self) -> None:
        check_for_fork()
        with self._mutex:
            self._is_close_due = self._busy.locked()
            if self._is_close_due:
                return
        with self._maintenance, self._mutex:
            if self.is_closed:
                return
            try:
                with self._as_audit_error():
                    self._write_queue()
                    if self._end.file or self._must_recover:
                        self.synced_position()
                    self._syncer.raise_late_failure()
            finally:
                self.is_closed = True
                self._end.drop()
                self._lock.close()

    def pending_sync(self) -> "Future[None] | None":
        return self._syncer.pending()

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """Within the block, nobody else writes. Events that this thread publishes follow it."""
        with self._mutex:
            self._check_open()
            self._refuse_re_entry()
            with self._busy:
                try:
                    self._lock.acquire()
                    yield
                except BaseException:
                    self._give_up_file()
                    raise
                finally:
                    self._release()
            self._write_queue()

    def _write_queue(self) -> bool:
        """Write what is queued, unless an outer call will. Returns whether to sync afterwards."""
        needs_sync, failure = False, None
        while self._queue and not self._busy.locked():
            with self._busy:
                try:
                    while self._queue:
                        entry = self._queue[0]
                        needs_sync |= entry.sync
                        if not entry.is_done:  # After a failure the rest are tried, and counted.
                            failure = self._write_entry(entry) or failure
                        self._queue.popleft()
                finally:
                    self._release()
        if failure:
            raise failure
        return needs_sync

    def _write_entry(self, entry: Entry) -> BaseException | None:
        """Return the error if the file cannot be written. An interrupt leaves the entry queued."""
        try:
            entry.number = None
            self._lock.acquire(checked="delta" not in entry.event)
            self._make_ready()
            self._lines.follow_part()
            if self._is_due() and self._rotate():
                self._lines.follow_part()
            self._lines.write(entry)
            entry.is_done = True
        except BaseException as error:
            self._give_up_file()
            is_failure = isinstance(error, AuditError) or getattr(error, "errno", None)
            if entry.number is not None and not is_failure:
                self._end.catch_up()  # Only the file can tell how far the write got.
                entry.is_done = self._end.length > entry.number
            # An exception that comes twice is the event's own, and must not block the queue.
            if not entry.is_done and (is_failure or entry.was_interrupted):
                entry.is_done = True
                self._lines.open_calls.call_of(entry.event, entry.tags)
                self.note_loss()
            entry.was_interrupted = isinstance(error, Exception)
            if is_failure:
                return error
            raise
        finally:
            if entry.is_done:
                self._lines.open_calls.forget_if_ended(entry.event)
        return None

    def _make_ready(self) -> None:
        is_whole = self._end.catch_up()
        if self._end.has_vanished:
            self._end.has_vanished = False
            self._lines.forget()
            self.note_loss()
        if self._must_recover or not is_whole:
            self._open("recovery")

    def _is_due(self) -> bool:
        end = self._end
        return end.size >= self._max_bytes or (
            self._daily and time.time() // DAY > end.begun // DAY
        )

    def _rotate(self) -> bool:
        if time.monotonic() < self._rotates_from or lock.is_under_maintenance(self.path):
            return False
        if not self._end.rotate():
            self._rotates_from = time.monotonic() + 60
            return False
        self._open("rotation")
        return True

    def _open(self, reason: str) -> None:
        lost = self._lock.losses + self._unstored
        members = {"reason": reason, **self._settings, "chain": records.chain_name(self.key)}
        self._end.write_opening(members | {"lost": lost + self._settings.get("lost", 0)})
        self._must_recover, self._unstored = False, 0
        if lost:
            self._lock.losses = 0

    def _give_up_file(self) -> None:
        self._must_recover = True
        self._end.drop()
        self._lines.forget()

    def _release(self) -> None:
        try:
            if self._unstored and self._lock.is_held:
                self._store_losses()
        finally:
            self._lock.release()

    def _store_losses(self) -> None:
        with contextlib.suppress(OSError):  # The count then stays in memory.
            self._lock.losses += self._unstored
            self._unstored = 0

    def _refuse_re_entry(self) -> None:
        if self._busy.locked():
            raise lock.re_entered(self.path)

    def _check_open(self) -> None:
        if self.is_closed:
            raise AuditError(f"the audit log {self.path} is closed: unsubscribe it first")

    def _sync_now(self) -> None:
        """Sync the file without the mutex, which a signal handler that waits for this may hold."""
        if file := self._end.file:
            try:
                descriptor = os.dup(file.fileno())
            except (ValueError, OSError):
                if not file.closed:
                    raise
            else:
                if not file.closed:  # Otherwise the number may have been another file's.
                    sync_and_close(descriptor)
                    return
                os.close(descriptor)
        with contextlib.suppress(FileNotFoundError):  # Rotation syncs a file before renaming it.
            sync_and_close(os.open(self.path, os.O_RDWR))

    @contextlib.contextmanager
    def _as_audit_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._failure(error) from error

    def _failure(self, error: OSError) -> AuditError:
        count = lock.unrecorded_losses(self.path) + self._unstored
        lost = f" (events lost: {count})" if count else ""
        return AuditError(f"cannot write the audit log {self.path}: {error.strerror}{lost}")


def _copy_rest(file: Path, start: int, copy: Path) -> int:
    """Append a file's whole lines from `start` on to its copy, and return where they end."""
    with file.open("rb") as old, copy.open("ab") as new:
        old.seek(start)
        end = os.fstat(old.fileno()).st_size
        while start < end and (line := old.readline()).endswith(b"\n"):
            start += new.write(line)
        new.flush()
        sync_file(new.fileno())
    return start
