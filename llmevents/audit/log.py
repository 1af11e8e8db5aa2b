"""`AuditLog`, which decides what is kept of each event, and gives that to the writer."""

import contextlib
import datetime
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Literal, Self, get_args

from llmevents import ConfigError, to_dict
from llmevents import events as ev
from llmevents.audit.blanks import OUTLINE_TYPES, blank_of, without_content
from llmevents.audit.erasure import Selector, erase_with
from llmevents.audit.records import AuditError, Key, StrPath, key_bytes
from llmevents.audit.redaction import LogRedactor
from llmevents.audit.retention import moment_of, prune_with
from llmevents.audit.writer import Entry, Writer
from llmevents.helpers import Where, check_count, tag_text, unknown_name
from llmevents.system.process import check_for_fork
from llmevents.transforms import Redactor

Level = Literal["events", "blocks", "metadata"]

_SYNCED = get_args(ev.End)


class AuditLog:
    """A subscriber that appends events to a hash-chained JSON Lines file. Threads may share it.

    It is a critical subscriber unless you pass `critical=False`, so a call or a tool that cannot be
    logged is stopped.

    Args:
        path: The file. It is created with mode 0600, or continued.
        level: `"events"` keeps everything. `"blocks"` leaves out a reply's deltas and raw frames.
            `"metadata"` keeps no content.
        redact: Regular expressions to replace with `[REDACTED]`, as `Redact` does. Or a function
            from text to text, for which a reply's text and a tool's output wait until they end.
        key: Chain with HMAC, so that only a holder of the key can rewrite the log.
        max_bytes: Begin a new file once this one has reached this size. Only `prune` deletes any.
        daily: Begin a new file on each day, in UTC.

    Raises:
        AuditError: The file cannot be written, is in use, is not a log, or has another key.
    """

    default_critical = True
    ignores_repeats = True

    def __init__(
        self,
        path: StrPath,
        *,
        level: Level = "events",
        redact: Iterable[str | re.Pattern[str]] | Callable[[str], str] | None = None,
        key: Key = None,
        max_bytes: int | None = None,
        daily: bool = False,
    ) -> None:
        if level not in get_args(Level):
            raise unknown_name("audit level", level, get_args(Level))
        if max_bytes is not None:
            check_count("max_bytes", max_bytes)
        self._level = level
        self._interrupted: ev.Event | None = None
        self._matcher = (
            None
            if redact is None or redact in ([], ())
            else Redactor(redact, cut_mark="[REDACTED]")
        )
        self._redactor = self._matcher and LogRedactor(self._matcher)
        settings = {"level": level, "redacted": self._redactor is not None}
        self._writer = Writer(
            Path(path).resolve(),
            key_bytes(key),
            settings,
            max_bytes=max_bytes,
            daily=daily,
        )

    @property
    def head(self) -> str:
        """The hash of the latest record. Keep it elsewhere, for `verify(expect_head=...)`."""
        assert self._writer.head is not None
        return self._writer.head

    @property
    def lost(self) -> int:
        """The number of events that have been lost since the log was opened."""
        return self._writer.lost

    @property
    def closed(self) -> bool:
        """Whether the log has been closed."""
        return self._writer.is_closed

    def on_any(self, event: ev.Event) -> None:
        """Write an event. Raises `AuditError` if it cannot be written."""
        entries = None
        try:
            if event is self._interrupted:  # The bus gives it again after an interrupt.
                return
            entries = self._prepare(event)
            self._append(event, entries)
        except AuditError:
            raise
        except (
            BaseException
        ) as error:  # What a signal handler raises must not cost the log an event.
            self._try_again(event, entries)
            if not isinstance(error, Exception):
                self._interrupted = event
            raise

    def pending_work(self) -> "Future[None] | None":
        """A future for the syncs that are left to a thread, if any. `await stream` waits for it."""
        return self._writer.pending_sync()

    def note_loss(self, count: int) -> None:
        """Record that events never reached the log, so that `verify` fails. A relay calls this."""
        check_count("count", count)
        self._writer.note_loss(count)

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
        for name, value in where.items() if self._matcher and isinstance(where, Mapping) else ():
            if self._matcher and self._matcher.text(text := tag_text(value)) != text:
                raise ConfigError(
                    f"this value of the tag {name!r} is redacted, so its calls cannot be "
                    "told from others. Tag calls with an id that no pattern matches"
                )
        if not (ids := erase_with(self._writer, selector)):
            warnings.warn(f"{self._writer.path}: {selector.explain_no_match()}", stacklevel=2)
        return ids

    def prune(self, *, before: datetime.date) -> tuple[Path, ...]:
        """Delete the oldest files, up to the first that has an event from `before` or later.

        Args:
            before: A `datetime`, or a `date` for its beginning. It is in UTC unless it has a zone,
                and may not be in the future.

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
            if self._redactor and (held := self._redactor.cut_off()):
                self._writer.append(self._entries(held))
        finally:
            self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exc_type: type[BaseException] | None, *exc_info: object) -> None:
        # A full disk must not hide the error that it has already caused.
        with contextlib.suppress(AuditError) if exc_type else contextlib.nullcontext():
            self.close()

    def _prepare(self, event: ev.Event) -> list[Entry]:
        if self._level == "metadata":
            if event.type not in OUTLINE_TYPES:
                return []
            event = without_content(event)
        return self._entries(self._redactor.feed(event) if self._redactor else [event])

    def _entries(self, events: Iterable[ev.Event]) -> list[Entry]:
        if self._level == "blocks":  # A tool's output stays, because no later event repeats it.
            events = [event for event in events if not isinstance(event, ev.Delta | ev.RawFrame)]
        return [Entry(to_dict(event), blank_of(event), type(event) in _SYNCED) for event in events]

    def _append(self, event: ev.Event, entries: list[Entry]) -> None:
        if self._redactor:
            self._redactor.settle(event, entries[-1].event["seq"] if entries else None)
        self._writer.append(entries)

    def _try_again(self, event: ev.Event, entries: list[Entry] | None) -> None:
        try:
            entries = self._prepare(event) if entries is None else entries
        except BaseException:
            self._writer.note_loss()
            if self._redactor:
                self._redactor.forget(event)
        else:
            with contextlib.suppress(Exception):  # The writer has counted the event as lost.
                self._append(event, entries)
