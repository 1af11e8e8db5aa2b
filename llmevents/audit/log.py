"""`AuditLog`, which decides what is kept of each event, and gives that to the writer."""

import contextlib
import datetime
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, Self, get_args

from llmevents import events as ev
from llmevents.audit.blanks import OUTLINE_TYPES, blank_of, without_content
from llmevents.audit.erasing import Selector, erase_with
from llmevents.audit.pruning import moment_of, prune_with
from llmevents.audit.records import VERSIONS, AuditError, Key, StrPath, key_bytes
from llmevents.audit.redaction import Redactor
from llmevents.audit.writer import Writer
from llmevents.bus.where import Where
from llmevents.errors import ConfigError, check_count, unknown_name
from llmevents.process import check_for_fork
from llmevents.redaction.matching import Redact, matcher_for
from llmevents.serialize import to_dict

Level = Literal["events", "blocks", "metadata"]

_SYNCED = get_args(ev.End)


class AuditLog:
    """A subscriber that appends events to a hash-chained JSON Lines file. Threads may share it.

    Subscribe it with `critical=True`, so that a call or a tool that cannot be logged is stopped.

    Args:
        path: The file. It is created with mode 0600, or continued.
        level: `"events"` keeps everything. `"blocks"` leaves out a reply's deltas and raw frames.
            `"metadata"` keeps no content.
        redact: Regular expressions to replace with `[REDACTED]`, or a function from text to
            text. A block's deltas and a tool's output are then held back until they end.
        key: Chain with HMAC, so that only a holder of the key can rewrite the log.
        max_bytes: Begin a new file once this one has reached this size. Only `prune` deletes any.
        daily: Begin a new file on each day, in UTC.
        version: The format to write. Version 1 repeats each request whole, and cannot be erased.

    Raises:
        AuditError: The file cannot be written, is in use, is not a log, or has another key.
    """

    def __init__(
        self,
        path: StrPath,
        *,
        level: Level = "events",
        redact: Redact | None = None,
        key: Key = None,
        max_bytes: int | None = None,
        daily: bool = False,
        version: int = 2,
    ) -> None:
        if level not in get_args(Level):
            raise unknown_name("audit level", level, get_args(Level))
        if max_bytes is not None:
            check_count("max_bytes", max_bytes)
        if type(version) is not int or version not in VERSIONS:
            raise ConfigError(f"the audit log's version must be 1 or 2, not {version!r}")
        self._level = level
        matcher = matcher_for(redact)
        self._redactor = matcher and Redactor(matcher)
        settings = {"level": level, "redacted": self._redactor is not None}
        self._writer = Writer(
            Path(path).resolve(),
            key_bytes(key),
            settings,
            version=version,
            max_bytes=max_bytes,
            daily=daily,
        )

    @property
    def head(self) -> str:
        """The hash of the latest record. Keep it elsewhere, for `verify(expect_head=...)`."""
        assert self._writer.head is not None
        return self._writer.head

    def on_any(self, event: ev.Event) -> None:
        """Write an event. Raises `AuditError` if it cannot be written."""
        try:
            self._log(event)
        except Exception:
            raise
        except BaseException:  # An interrupt, such as Ctrl-C, must not cost the log an event.
            try:
                self._log(event, again=True)
            except AuditError:
                pass  # The writer has counted the event as lost.
            except BaseException:
                self._writer.note_loss()
            raise

    def erase(self, *, where: Where) -> tuple[str, ...]:
        """Remove the content and tags of the streams and runs that `where` chooses, in every file.

        Other threads go on logging meanwhile. What is under way is logged without its content from
        now on. If this is stopped part of the way, the next erasure finishes it.

        Args:
            where: Tags that must all match, or a function of the tags, as on `Bus.subscribe`.
                Here a value also matches a tag with the same text, so `"17"` matches `17`.

        Returns:
            The ids of the streams and runs that were erased. If there are none, it also warns.

        Raises:
            AuditError: A line is damaged, or a file cannot be written. Or some of the chosen calls
                are in records of version 1, and then all the others have been erased.
        """
        selector = Selector(where)
        if not (ids := erase_with(self._writer, selector)):
            warnings.warn(f"{self._writer.path}: {selector.explain_no_match()}", stacklevel=2)
        return ids

    def prune(self, *, before: datetime.date) -> tuple[Path, ...]:
        """Delete the oldest files, up to the first that has an event from `before` or later.

        Args:
            before: A `datetime`, or a `date` for its beginning. It is in UTC unless it has a zone.

        Returns:
            The files that were deleted.

        Raises:
            AuditError: The log does not verify, or cannot be written.
        """
        return prune_with(self._writer, moment_of(before))

    def close(self) -> None:
        """Sync and release the file. Raises `AuditError` if a loss could not be recorded in it."""
        try:
            check_for_fork()
            if self._redactor:
                self._write(self._redactor.release_all())
        finally:
            self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exc_type: type[BaseException] | None, *exc_info: object) -> None:
        # A full disk must not hide the error that it has already caused.
        with contextlib.suppress(AuditError) if exc_type else contextlib.nullcontext():
            self.close()

    def _log(self, event: ev.Event, *, again: bool = False) -> None:
        kept = _at_level(event, self._level)
        if kept is None:
            return
        try:
            ready = self._redactor.feed(kept) if self._redactor else [kept]
        except Exception:
            if not again:
                self._writer.note_loss()
            raise
        self._write(ready, again=again)

    def _write(self, events: Iterable[ev.Event], *, again: bool = False) -> None:
        failure = None
        for event in events:
            try:
                blank = blank_of(event) if self._writer.version > 1 else {}
                self._writer.append(to_dict(event), blank, sync=type(event) in _SYNCED, again=again)
            except AuditError as error:  # The rest are tried, so that each loss is counted.
                failure = error
        if failure:
            raise failure


def _at_level(event: ev.Event, level: Level) -> ev.Event | None:
    if level == "events":
        return event
    if level == "blocks":  # A tool's output stays, because no later event repeats it.
        return None if isinstance(event, ev.Delta | ev.RawFrame) else event
    return without_content(event) if event.type in OUTLINE_TYPES else None
