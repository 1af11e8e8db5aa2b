"""Appends records to a log's file, each chained to the one before by its hash.

The lock file keeps other processes out, and `_mutex` lets one thread write at a time. Records are
written on the threads that publish the events. The `fsync` at the end of a call or a run is outside
the mutex, and is `Syncer`'s job. An erasure holds the mutex only to write its records, and to swap
in the new copy of the file.

A signal handler or a finalizer can publish an event on the very thread that is in mid-write. So
every event goes into `_queue`, and is written by the outermost call, which holds `_busy`.

Before it writes anything but a delta, whose text a later event repeats, the writer checks that the
path still leads to its file. If the file is gone, a new one carries on the chain, so `verify`
misses the old one. If other records have taken its place, nothing is written.

A writer is in one of these states:

    ready       `_file` is open, and `head` and `_next` are those of its last record.
    failed      `_file` is `None`, because a write has failed. The next write opens the file again,
                finds its last whole record, and adds an `open` record that says what was lost.
    inherited   This is a forked child. It has closed its copies of the files, and writes nothing.
    closed      The lock has been released.
"""

import codecs
import contextlib
import hashlib
import io
import logging
import math
import mmap
import os
import shutil
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import attrs

from llmevents.audit import lock, records
from llmevents.audit.dedup import Sharer
from llmevents.audit.fsync import Syncer, sync_and_close, sync_directory, sync_file
from llmevents.audit.lock import open_private
from llmevents.audit.open_calls import IsWanted, OpenCalls
from llmevents.audit.records import AuditError, Sealer
from llmevents.system.process import check_for_fork, new_lock, on_fork

_DAY = 86400


def _lines_backwards(path: Path) -> Iterator[bytes]:
    """A file's lines, last first. A file that ends with a line ending has an empty last line."""
    if not path.stat().st_size:
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        end = len(data)
        while end >= 0:
            start = data.rfind(b"\n", 0, end) + 1
            line = data[start:end].removesuffix(b"\r")
            yield line if start else line.removeprefix(codecs.BOM_UTF8)
            end = start - 1


def _time_begun(path: Path) -> float:
    """The time of a file's first record, or now if it has none."""
    with path.open("rb") as file:
        for line in file:
            if record := records.parse(line.removeprefix(codecs.BOM_UTF8)):
                begun = (record.open or {}).get("time")
                return begun if isinstance(begun, int | float) else time.time()
    return time.time()


def last_version(path: Path) -> int:
    """The version of a log's latest record. Raises `OSError` if there is no such log."""
    rotated = records.rotated_files(path)[-1:]
    for each in [path, *rotated] if path.exists() or not rotated else rotated:
        for line in _lines_backwards(each):
            if record := records.parse(line):
                return record.v
    raise AuditError(f"{path} holds no audit records")


@contextlib.contextmanager
def open_for_maintenance(path: Path, key: bytes | None) -> Iterator["Writer"]:
    """Open a log that exists already."""
    log = path.with_name(path.stem)
    if path in records.rotated_files(log) and (log.exists() or lock.lock_name(log).exists()):
        # A record that was appended to it would break the chain to the next file.
        raise AuditError(f"{path} is a rotated file, and only a whole log can change: name {log}")
    settings = {"level": "events", "redacted": False}
    last_version(path)  # This raises if there is no log, which a writer would create.
    advice = "Stop that process, or have it call that AuditLog's own erase or prune"
    writer = Writer(path, key, settings, if_in_use=advice)
    with contextlib.closing(writer):
        yield writer


@attrs.define
class Entry:
    """An event to append. It is written once, however often it is given to `append`.

    Attributes:
        blank: What erasure is to leave of the members that hold content.
        sync: Wait until it is on the disk.
    """

    event: dict[str, Any]
    blank: dict[str, Any]
    sync: bool = False
    is_erased: bool = False
    is_done: bool = False
    was_interrupted: bool = False


class Writer:
    """Appends to one log. It is thread-safe.

    Args:
        settings: These go into every `open` record.
        if_in_use: The advice in the error that is raised if another writer has the log.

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
        if_in_use: str = "Share one between threads, and give each process a file of its own",
    ) -> None:
        self.path = path
        self.key = key
        self.head: str | None = None
        self._sealer = Sealer(key)
        self._daily = daily
        self._day_ends = self._rotate_at = math.inf
        self._syncer = Syncer(self._sync_now)
        self._open_calls = OpenCalls()
        self._sharer: Sharer | None = None  # The sharer is made when the file first needs it.
        self._share_from = 0  # An erasure may remove any piece before this record.
        self._maintenance = new_lock()
        self._may_rotate = True
        self._max_bytes = max_bytes
        self._settings = settings
        self._mutex = new_lock()
        self._busy = threading.Lock()
        self._queue: deque[Entry] = deque()
        self._is_close_due = False
        self._inherited = False
        self._file: io.FileIO | None = None
        self._identity = (0, 0)  # These are the device and the inode of `_file`.
        self._next = self._size = self.lost = 0
        self._unrecorded = 0  # The next `open` record will have this many lost events.
        if path.exists() and not path.is_file():
            raise AuditError(f"cannot keep an audit log in {path}: it is not a regular file")
        with contextlib.ExitStack() as undo:
            try:
                self._lock_file = undo.enter_context(lock.hold_lock(path, if_in_use))
                self._unrecorded = lock.unrecorded_losses(path)
                undo.callback(self._drop_file)
                self._open("start")
            except OSError as error:
                raise self._failure(error) from error
            undo.pop_all()
        on_fork(self, Writer._after_fork)

    def _after_fork(self) -> None:
        """A child's copy of the lock file would keep the log locked after the parent has died."""
        self._inherited = True
        self._drop_file()
        self._lock_file.close()

    def append(self, entries: list[Entry]) -> None:
        """Write events. After an interrupt, such as Ctrl-C, give it the same entries again."""
        self._check_process()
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

    def append_record(self, kind: str, body: object) -> None:
        """Write a record that has no content, and wait until it is on the disk."""
        with self._alone():
            try:
                file = self._ready_file(may_rotate=False)
                self._write(file, self._seal(kind, body))
                sync_file(file.fileno())
            except BaseException:
                self._drop_file()
                raise

    def append_opening(self, settings: dict[str, Any], *, in_new_file: bool) -> None:
        """Write an `open` record, with settings that later ones will have too."""
        with self._alone():
            self._settings = settings
            if in_new_file:
                self._rotate(self._ready_file(may_rotate=False))
            else:
                self._open("start")

    def rotate(self) -> None:
        with self._alone():
            self._rotate(self._ready_file(may_rotate=False))

    @contextlib.contextmanager
    def maintenance(self) -> Iterator[None]:
        """Within the block, no other thread erases or prunes, and the files keep their names."""
        self._check_process()
        with self._mutex:
            self._refuse_re_entry(self._busy.locked())
        with self._maintenance:
            self._refuse_re_entry(not self._may_rotate)
            try:
                with self._alone():
                    self._may_rotate = False
                records.scratch_name(self.path).unlink(missing_ok=True)  # A kill may have left it.
                yield
            except OSError as error:
                raise self._failure(error) from error
            finally:
                self._may_rotate = True

    def begin_erasure(self, is_wanted: IsWanted) -> tuple[int, int, set[str]]:
        """Keep what is to be erased out of all later records, so that erasing needs no mutex.

        Returns the number of the last record so far, the size of the current file, and the ids of
        the erased streams and runs that are under way.
        """
        with self._alone():
            self._ready_file()
            under_way = self._open_calls.erase(is_wanted)
            self._sharer, self._share_from = None, self._next
            return self._next - 1, self._size, under_way

    def replace_file(self, copy: Path, size: int) -> None:
        """Put `copy` in place of the first `size` bytes of the current file."""
        with self._alone():
            with self.path.open("rb") as old, copy.open("ab") as new:
                old.seek(size)
                shutil.copyfileobj(old, new)
                new.flush()
                sync_file(new.fileno())
            was_ready = self._file is not None
            self._drop_file()  # Windows cannot replace a file that is open.
            copy.replace(self.path)
            sync_directory(self.path.parent)
            if was_ready:
                self._open_file()

    def note_loss(self, count: int = 1) -> None:
        """Some events will not be written. The next record says so."""
        with self._mutex:
            self.lost += count
            self._unrecorded += count
            lock.keep_unrecorded_losses(self._lock_file, self._unrecorded)

    def close(self) -> None:
        check_for_fork()
        with self._mutex:
            self._is_close_due = self._busy.locked()
            if self._is_close_due:
                return
        with self._maintenance, self._mutex:
            if self._lock_file.closed:
                return
            try:
                self._write_queue()
                with self._busy:
                    is_ready = not (self._unrecorded or (self._file and self._has_moved()))
                    if file := self._file if is_ready else self._open("recovery"):
                        sync_file(file.fileno())
                self._write_queue()
                self._syncer.raise_late_failure()
            except OSError as error:
                raise self._failure(error) from error
            finally:
                self._drop_file()
                lock.release_lock(self._lock_file)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """Within the block, no event is written. Any that this thread publishes follow it."""
        with self._mutex:
            self._check_open()
            self._refuse_re_entry(self._busy.locked())
            with self._busy:
                yield
            self._write_queue()

    def _refuse_re_entry(self, is_re_entered: bool) -> None:
        if is_re_entered:
            raise AuditError(f"this thread is in the middle of writing {self.path}: try later")

    def _write_queue(self) -> bool:
        """Write what is queued, unless an outer call will. Returns whether to sync afterwards."""
        needs_sync, failure = False, None
        while self._queue and not self._busy.locked():
            with self._busy:
                while self._queue:
                    entry = self._queue[0]
                    needs_sync |= entry.sync
                    if not entry.is_done:  # After a failure the rest are tried, and counted.
                        failure = self._write_entry(entry) or failure
                    self._queue.popleft()
        if failure:
            raise failure
        return needs_sync

    def pending_sync(self) -> "Future[None] | None":
        return self._syncer.pending()

    @property
    def is_closed(self) -> bool:
        return self._lock_file.closed

    def _check_process(self) -> None:
        check_for_fork()
        if self._inherited:
            raise AuditError(f"{self.path} was opened before a fork: give each process its own log")

    def _check_open(self) -> None:
        if self._lock_file.closed:
            raise AuditError(f"the audit log {self.path} is closed: unsubscribe it first")

    def _sync_now(self) -> None:
        """Sync the file without the mutex, which a signal handler that waits for this may hold."""
        if file := self._file:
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

    def _failure(self, error: OSError) -> AuditError:
        lost = f" (events lost: {self._unrecorded})" if self._unrecorded else ""
        return AuditError(f"cannot write the audit log {self.path}: {error.strerror}{lost}")

    def _write_entry(self, entry: Entry) -> BaseException | None:
        """Return the error if the file cannot be written. An interrupt leaves the entry queued."""
        number = None
        try:
            entry.is_erased = self._open_calls.is_erased(entry.event) or entry.is_erased
            file = self._ready_file(checked=not entry.event["type"].endswith("_delta"))
            sealed = self._seal_event(entry.event, entry.blank, entry.is_erased)
            number = self._next
            self._write(file, sealed)
            entry.is_done = True
        except BaseException as error:
            self._drop_file()
            is_failure = isinstance(error, AuditError) or getattr(error, "errno", None)
            if number is not None and not is_failure:
                # Only the file can tell how far the write got. This brings `_next` up to date.
                self._find_head()
                entry.is_done = self._next > number
            # An exception that comes twice is the event's own, and must not block the queue.
            if not entry.is_done and (is_failure or entry.was_interrupted):
                entry.is_done = True
                self.note_loss()
            entry.was_interrupted = isinstance(error, Exception)
            if is_failure:
                return error
            raise
        finally:
            if entry.is_done:
                self._open_calls.forget_if_ended(entry.event)
        return None

    def _seal(self, kind: str, body: object, **more: object) -> tuple[bytes, str]:
        start = {"v": records.VERSION, "n": self._next, "prev": self.head}
        return self._sealer.seal({**start, kind: body, **more})

    def _seal_event(
        self, event: dict[str, Any], blank: dict[str, Any], is_erased: bool
    ) -> tuple[bytes, str]:
        """Write the pieces that the event needs and the file lacks, and return its sealed line."""
        if is_erased:
            return self._seal("event", event | blank, erased=True)
        shared: records.Shared = {}
        assert self.head  # A file begins with an `open` record.
        if event["type"] in Sharer.TYPES:
            self._sharer = self._sharer or Sharer(self.path, self._share_from, self._write_piece)
            event, shared = self._sharer.share(event)
        return self._sealer.seal_erasable(self._next, self.head, b"event", event, blank, shared)

    def _write_piece(
        self, piece: dict[str, Any], blank: dict[str, Any], shared: records.Shared
    ) -> int:
        assert self._file and self.head
        n = self._next
        self._write(
            self._file, self._sealer.seal_erasable(n, self.head, b"piece", piece, blank, shared)
        )
        return n

    def _ready_file(self, *, may_rotate: bool = True, checked: bool = True) -> io.FileIO:
        if self._file is None or self._unrecorded or (checked and self._has_moved()):
            return self._open("recovery")
        is_due = self._size >= self._rotate_at or (self._daily and time.time() >= self._day_ends)
        if is_due and may_rotate and self._may_rotate:
            return self._rotate(self._file)
        return self._file

    def _has_moved(self) -> bool:
        """Whether the path no longer leads to the file as this writer left it."""
        try:
            found = os.stat(self.path)
        except FileNotFoundError:
            return True
        return (found.st_dev, found.st_ino) != self._identity or found.st_size != self._size

    def _rotate(self, file: io.FileIO) -> io.FileIO:
        sync_file(file.fileno())
        self._drop_file()
        try:
            self.path.rename(records.rotated_name(self.path, self._next - 1))
        except PermissionError:  # Windows refuses while a reader has it open. Try again later.
            file = self._open_file()
            self._day_ends = max(self._day_ends, time.time() + 60)
            self._rotate_at = self._size + (self._max_bytes or math.inf) / 10
            return file
        return self._open("rotation")

    def _drop_file(self) -> None:
        file, self._file, self._sharer = self._file, None, None
        if file:
            file.close()

    def _open_file(self) -> io.FileIO:
        file = self._file = open_private(self.path)
        found = os.fstat(file.fileno())
        self._identity, self._size = (found.st_dev, found.st_ino), found.st_size
        return file

    def _open(self, reason: str) -> io.FileIO:
        """Open the file and append an `open` record, whatever happened to the last write."""
        self._drop_file()
        had_records, file = self._size > 0, self._open_file()
        if not self._size:
            if had_records and reason == "recovery" and not self._was_rotated():
                logging.getLogger("llmevents").error(
                    "the audit log %s was removed or emptied. It goes on in a new file", self.path
                )
            with contextlib.suppress(PermissionError):  # The file may be another user's.
                self.path.chmod(0o600)
            sync_directory(self.path.parent)
        self._rotate_at = self._max_bytes or math.inf
        if self._daily:
            self._day_ends = (_time_begun(self.path) // _DAY + 1) * _DAY
        torn = self._find_head() if self._size or not self.head else []
        opening = {
            "time": time.time(),
            "reason": reason,
            **self._settings,
            "chain": records.chain_name(self.key),
            "lost": self._unrecorded + self._settings.get("lost", 0),
            "torn": hashlib.sha256(b"".join(torn)).hexdigest() if torn else None,
        }
        file.seek(max(0, self._size - 1))
        self._write(file, self._seal("open", opening), b"" if file.read(1) in b"\n" else b"\n")
        if self._unrecorded:
            self._unrecorded = 0
            lock.keep_unrecorded_losses(self._lock_file, 0)
        return file

    def _was_rotated(self) -> bool:
        return records.rotated_name(self.path, self._next - 1).exists()

    def _find_head(self) -> list[bytes]:
        """Continue from the last record. Returns the torn lines that follow it."""
        torn: list[bytes] = []
        for path in [self.path, *records.rotated_files(self.path)[-1:]]:
            for place, line in enumerate(_lines_backwards(path)):
                if not line.strip():
                    continue
                if record := records.parse(line):
                    if not self._sealer.is_sealed(line, record):
                        raise records.BadSealError(
                            f"cannot continue {path}: it was written with another key, or one "
                            "side has no key, or its last record was changed"
                        )
                    # An interrupt may have come between a write and the update of `head`.
                    if self.head not in (None, record.hash, record.prev):
                        raise self._replaced()
                    self._next, self.head = record.n + 1, record.hash
                    return torn
                if not (records.may_be_torn(line) and (torn or place == 0)):
                    raise AuditError(f"{path} does not end as an audit log does: use another file")
                torn.insert(0, line + b"\n")
        return torn

    def _replaced(self) -> AuditError:
        return AuditError(
            f"the audit log {self.path} was replaced or changed while it was open: put it back, "
            "or move that file away"
        )

    def _write(self, file: io.FileIO, sealed: tuple[bytes, str], lead: bytes = b"") -> None:
        line, digest = sealed
        data, written = lead + line, 0
        try:
            while written < len(data):
                written += os.write(file.fileno(), data[written:])
        except OSError:
            # Truncate the partly written line. If that fails too, the line counts as torn.
            with contextlib.suppress(OSError):
                file.truncate(file.seek(0, os.SEEK_END) - written)
            raise
        self._next, self.head, self._size = self._next + 1, digest, self._size + written
