"""Makes checkpoints: of a log on the disk, and on a timer for one that is being written."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable
from pathlib import Path

from llmevents.audit.checkpoints import Signer
from llmevents.audit.erasure import until
from llmevents.audit.fsync import sync_and_close
from llmevents.audit.lines import Progress
from llmevents.audit.reader import BadLine, scan_after
from llmevents.audit.records import AuditError, Key, Sealer, StrPath
from llmevents.audit.verification import verify_intact
from llmevents.audit.writer import Position, Writer
from llmevents.system.process import new_lock
from llmevents.system.threads import start_thread


def checkpoint(
    path: StrPath,
    signing_key: StrPath,
    key: Key = None,
    *,
    after: str | None = None,
    progress: Progress | None = None,
) -> str:
    """Verify a log, and return a signed note of its id, its length, its head and the time.

    Args:
        path: The log, which may be in use.
        signing_key: The path or the text of a key from `llmevents audit keygen`.
        key: The key that the log was written with, if any.
        after: As for `verify`.
        progress: As for `verify`.

    Raises:
        AuditError: The chain is broken, or the log has no id yet.
        OSError: The log or the key cannot be read.
    """
    signer = Signer(signing_key)
    report = verify_intact(Path(path), key, after=after, progress=progress)
    if not (report.log_id and report.head):
        raise AuditError(
            f"{path} is of an earlier version: open it as an AuditLog once, or convert it"
        )
    # A power cut must not leave the log shorter than its checkpoint. Rotation syncs a file itself.
    with contextlib.suppress(OSError):
        sync_and_close(os.open(path, os.O_RDONLY))
    return signer.note(report.log_id, report.length, report.head)


class CheckpointTimer:
    """Gives `deliver` a checkpoint at each interval in which the log has grown, and at the end."""

    def __init__(
        self, writer: Writer, signer: Signer, deliver: Callable[[str], object], seconds: float
    ) -> None:
        self._writer, self._signer, self._deliver = writer, signer, deliver
        self._lock, self._is_closing = new_lock(), threading.Event()
        self._delivered, self._is_first = writer.position, True
        self._process = os.getpid()
        start_thread("llmevents-audit-checkpoints", lambda: self._work(seconds))

    def close(self) -> None:
        """Call this once the writer has closed."""
        if os.getpid() == self._process:  # A forked child has no timer.
            self._is_closing.set()
        self._hand_out(self._writer.position)

    def _work(self, seconds: float) -> None:
        while not self._is_closing.wait(seconds):
            try:
                self._hand_out(self._writer.synced_position())
            except Exception:
                if not self._writer.is_closed:
                    logging.getLogger("llmevents").exception("a checkpoint was not handed out")

    def _hand_out(self, position: Position) -> None:
        with self._lock:
            if position.head != self._delivered.head or self._is_first:
                self._check_up_to(position)
                self._deliver(self._signer.note(position.log_id, position.length, position.head))
                self._delivered, self._is_first = position, False

    def _check_up_to(self, position: Position) -> None:
        """Writers do not check each other's records, so one may have been added without the key."""
        path, sealer = self._writer.path, Sealer(self._writer.key)
        for line in until(position.length - 1, scan_after(path, self._delivered.length - 1)):
            if line.record and not sealer.is_sealed(line.data, line.record):
                raise BadLine(line, "the record was changed or forged, so no checkpoint is signed")
