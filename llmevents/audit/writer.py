"""Appends records to a log's file, each chained to the one before by its hash.

Two locks are involved. A lock on `<name>.lock` keeps other processes out for as long as the log is
open. It is a file of its own, so that it stays held while the log's file is renamed. Within the
process, `_mutex` lets one thread write at a time. Records are written on the threads that publish
the events. The `fsync` at the end of a call or a run is outside the mutex, so others need not wait.

A writer is in one of these states:

    ready       `_file` is open, and `head` and `_next` are those of its last record.
    failed      `_file` is `None`, because a write has failed. The next write opens the file again,
                finds its last whole record, and adds an `open` record that says what was lost.
    inherited   This is a forked child. It has closed its copies of the files, and writes nothing.
    closed      The lock has been released.
"""

import codecs
import contextlib
import errno
import hashlib
import io
import mmap
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from llmevents.audit import records
from llmevents.audit.records import AuditError
from llmevents.process import check_for_fork, new_lock, on_fork

if sys.platform == "win32":

    def _sync_directory(path: Path) -> None:
        """Windows cannot open a directory, and journals its entries itself."""

    def _sync(descriptor: int) -> None:
        os.fsync(descriptor)

else:
    import fcntl

    def _sync_directory(path: Path) -> None:
        with contextlib.suppress(OSError):  # Not every file system can.
            _sync_and_close(os.open(path, os.O_RDONLY))

    def _sync(descriptor: int) -> None:
        if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, `fsync` leaves the data in the disk's cache.
            try:
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
                return
            except OSError as error:
                if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):
                    raise
        os.fsync(descriptor)


def _sync_and_close(descriptor: int) -> None:
    try:
        _sync(descriptor)
    finally:
        os.close(descriptor)


def _open_private(path: Path) -> io.FileIO:
    return io.FileIO(path, "a+", opener=lambda name, flags: os.open(name, flags, 0o600))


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


class Writer:
    """Thread-safe. `settings` go into every `open` record."""

    def __init__(
        self, path: Path, key: bytes | None, max_bytes: int | None, settings: dict[str, Any]
    ) -> None:
        self.path = path
        self.head: str | None = None
        self._key = key
        self._max_bytes = max_bytes
        self._settings = settings
        self._mutex = new_lock()
        # Its `last` is the event that this thread wrote last, which `again` must not repeat.
        self._this_thread = threading.local()
        self._inherited = False
        self._file: io.FileIO | None = None
        self._next = self._size = self._lost = 0
        if path.exists() and not path.is_file():
            raise AuditError(f"cannot keep an audit log in {path}: it is not a regular file")
        with contextlib.ExitStack() as undo:
            try:
                self._lock_file = undo.enter_context(
                    _open_private(path.with_name(f"{path.name}.lock"))
                )
                self._take_lock()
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

    def append(self, event: dict[str, Any], *, sync: bool, again: bool = False) -> None:
        """With `again`, an event that an interrupted call did write is not written twice."""
        check_for_fork()
        if self._inherited:
            raise AuditError(f"{self.path} was opened before a fork: give each process its own log")
        try:
            with self._mutex:
                file = self._append(event, again)
                descriptor = os.dup(file.fileno()) if sync else None
            if descriptor is not None:
                _sync_and_close(descriptor)
        except OSError as error:
            raise self._failure(error) from error

    def note_loss(self) -> None:
        """An event will not be written. The next record says so."""
        with self._mutex:
            self._lost += 1

    def close(self) -> None:
        check_for_fork()
        with self._mutex:
            if self._lock_file.closed:
                return
            try:
                file = self._ready_file() if self._lost else self._file
                if file:
                    _sync(file.fileno())
            except OSError as error:
                raise self._failure(error) from error
            finally:
                self._drop_file()
                with self._lock_file:
                    # Closing is not enough, since a child that C code has forked may have a copy.
                    filelock.unlock_descriptor(self._lock_file.fileno())

    def _take_lock(self) -> None:
        if not filelock.lock_descriptor(self._lock_file.fileno(), blocking=False):
            raise AuditError(
                f"{self.path} is in use by another AuditLog. "
                "Share one between threads, and give each process a file of its own"
            )

    def _failure(self, error: OSError) -> AuditError:
        lost = f" (events lost: {self._lost})" if self._lost else ""
        return AuditError(f"cannot write the audit log {self.path}: {error.strerror}{lost}")

    def _append(self, event: dict[str, Any], again: bool) -> io.FileIO:
        if self._lock_file.closed:
            raise AuditError(f"the audit log {self.path} is closed: unsubscribe it first")
        name, number = (event["stream_id"], event["seq"]), None
        try:
            file = self._ready_file()
            if not (again and getattr(self._this_thread, "last", None) == name):
                number = self._next
                self._write(file, "event", event)
                self._this_thread.last = name
        except Exception:
            self._lost += 1
            self._drop_file()
            raise
        except BaseException:  # After Ctrl-C, only the file can tell how far the write got.
            # `_find_head` brings `_next` up to date, and returns the torn lines after the head.
            if number is None or self._find_head():
                self._drop_file()
            elif self._next > number:
                self._this_thread.last = name
            raise
        return file

    def _ready_file(self) -> io.FileIO:
        if self._file is None or self._lost:
            return self._open("recovery")
        if self._max_bytes and self._size >= self._max_bytes:
            _sync(self._file.fileno())
            self._drop_file()
            try:
                self.path.rename(records.rotated_name(self.path, self._next - 1))
            except PermissionError:  # Windows refuses while a reader has it open. Try again later.
                self._file, self._size = _open_private(self.path), self._max_bytes * 9 // 10
                return self._file
            return self._open("rotation")
        return self._file

    def _drop_file(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    def _open(self, reason: str) -> io.FileIO:
        """Carry on from what the file holds, whatever happened to the last write."""
        self._drop_file()
        file = self._file = _open_private(self.path)
        self._size = file.seek(0, os.SEEK_END)
        if not self._size:
            with contextlib.suppress(PermissionError):  # The file may be another user's.
                self.path.chmod(0o600)
            _sync_directory(self.path.parent)
        torn = self._find_head()
        opening = {
            "time": time.time(),
            "reason": reason,
            **self._settings,
            "chain": records.chain_name(self._key),
            "lost": self._lost,
            "torn": hashlib.sha256(b"".join(torn)).hexdigest() if torn else None,
        }
        file.seek(max(0, self._size - 1))
        self._write(file, "open", opening, b"" if file.read(1) in b"\n" else b"\n")
        self._lost = 0
        return file

    def _find_head(self) -> list[bytes]:
        """Continue from the last record. Returns the torn lines that follow it."""
        torn: list[bytes] = []
        for path in [self.path, *records.rotated_files(self.path)[-1:]]:
            for place, line in enumerate(_lines_backwards(path)):
                if not line.strip():
                    continue
                if record := records.parse(line):
                    if not records.is_sealed(line, self._key):
                        raise AuditError(
                            f"cannot continue {path}: it was written with another key, or one "
                            "side has no key, or its last record was changed"
                        )
                    self._next, self.head = record.n + 1, record.hash
                    return torn
                if not (records.may_be_torn(line) and (torn or place == 0)):
                    raise AuditError(f"{path} does not end as an audit log does: use another file")
                torn.insert(0, line + b"\n")
        return torn

    def _write(self, file: io.FileIO, kind: str, value: dict[str, Any], lead: bytes = b"") -> None:
        line, digest = records.seal(self._next, self.head, kind, value, self._key)
        data, written = lead + line, 0
        try:
            while written < len(data):
                written += os.write(file.fileno(), data[written:])
        except OSError:
            # Take back our own half line. If that fails too, it counts as torn.
            with contextlib.suppress(OSError):
                file.truncate(file.seek(0, os.SEEK_END) - written)
            raise
        self._next, self.head, self._size = self._next + 1, digest, self._size + written
