"""`AuditLog`, which decides what is kept of each event, and gives that to the writer."""

import contextlib
import datetime
import re
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Literal, Self, get_args

import attrs

from llmevents import ConfigError, Message, to_dict
from llmevents import events as ev
from llmevents.audit import hidden_tags
from llmevents.audit.blanks import OUTLINE_TYPES, blank_of, without_content
from llmevents.audit.checkpoints import Signer
from llmevents.audit.erasure import Selector, erase_with
from llmevents.audit.event_lines import Entry
from llmevents.audit.records import AuditError, Key, StrPath, key_bytes
from llmevents.audit.redaction import LogRedactor
from llmevents.audit.retention import moment_of, prune_with
from llmevents.audit.signing import CheckpointTimer
from llmevents.audit.writer import Writer
from llmevents.helpers import Where, check_count, check_seconds, is_async, unknown_name
from llmevents.system.process import check_for_fork
from llmevents.transforms import Redact

Level = Literal["events", "blocks", "metadata"]

_SYNCED = get_args(ev.End)


def _json_of(event: ev.Event) -> dict[str, Any]:
    """A history is left as `Message` objects, since the log has most of them already."""
    request = event.request if isinstance(event, ev.MessageStart) else None
    if not (request and request.messages and all(type(m) is Message for m in request.messages)):
        return to_dict(event)
    assert isinstance(event, ev.MessageStart)
    data = to_dict(attrs.evolve(event, request=attrs.evolve(request, messages=())))
    data["request"]["messages"] = list(request.messages)
    return data


class AuditLog:
    """A subscriber that appends events to a hash-chained JSON Lines file.

    Threads and forked processes may share it, and other processes may open the same path.

    It is a critical subscriber unless you pass `critical=False`, so a call or a tool that cannot be
    logged is stopped.

    With `redact`, deltas that were held back are written as one, so `seq` may differ from the
    original. A text block that lay wholly inside a match is left out. If the log is subscribed in
    the middle of a reply, it keeps only that reply's `message_end`, since a delta might be the rest
    of a secret.

    Args:
        path: The file. It is created with mode 0600, or continued.
        level: `"events"` keeps everything. `"blocks"` leaves out a reply's deltas and raw frames.
            `"metadata"` keeps no content.
        redact: Regular expressions to replace with `[REDACTED]`, as `Redact` does. Or a function
            from text to text, for which a reply's text and a tool's output wait until they end.
        key: Add an HMAC to each record, so that only a holder of the key can rewrite the log.
        max_bytes: Begin a new file once this one has reached this size. Only `prune` deletes any.
        daily: Begin a new file on each day, in UTC.
        signing_key: The path or the text of a key from `llmevents audit keygen`.
        on_checkpoint: Is given signed checkpoints, on a thread of its own and at `close`.
        checkpoint_every: The seconds between them. There is none while the log does not grow.

    Raises:
        AuditError: The file cannot be written, is not a log, or has another key.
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
        signing_key: StrPath | None = None,
        on_checkpoint: Callable[[str], object] | None = None,
        checkpoint_every: float = 60,
    ) -> None:
        if level not in get_args(Level):
            raise unknown_name("audit level", level, get_args(Level))
        if max_bytes is not None:
            check_count("max_bytes", max_bytes)
        check_seconds("checkpoint_every", checkpoint_every)
        if (signing_key is None) != (on_checkpoint is None):
            raise ConfigError("signing_key= and on_checkpoint= go together: give both")
        if on_checkpoint is not None and (not callable(on_checkpoint) or is_async(on_checkpoint)):
            raise ConfigError("on_checkpoint= is a plain function, which is given each note")
        signer = None if signing_key is None else Signer(signing_key)
        self._level = level
        self._interrupted: ev.Event | None = None
        self._redactor = None
        if redact is not None and redact not in ([], ()):
            self._redactor = LogRedactor(Redact(redact, cut_mark="[REDACTED]"))
        settings = {"level": level, "redacted": self._redactor is not None}
        self._writer = Writer(
            Path(path).resolve(),
            key_bytes(key),
            settings,
            max_bytes=max_bytes,
            daily=daily,
        )
        self._timer = None
        if signer and on_checkpoint:
            self._timer = CheckpointTimer(self._writer, signer, on_checkpoint, checkpoint_every)

    @property
    def head(self) -> str:
        """The hash of the latest record that this process has seen, for `verify(expect_head=)`."""
        return self._writer.position.head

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
        except BaseException as error:
            # What a signal handler raises must not cost the log an event.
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

    def erase(
        self, *, where: Where, by: str | None = None, reason: str | None = None
    ) -> tuple[str, ...]:
        """Remove the content and tags of the streams and runs that `where` chooses, in every file.

        All writers go on logging meanwhile. What is under way is logged without its content from
        now on. If this is stopped part of the way, the next erasure finishes it.

        It blocks, since it reads the log twice and copies each file that it changes. The log does
        not rotate meanwhile. It also removes content that belongs to no call, such as a torn
        line's. A call whose start is not in the log is matched by the tags on its end.

        A redacted tag keeps a salted fingerprint. In a log that has no key, any reader can test a
        guess against that. In one that has a key, only this method and the commands can match it.
        Reports cannot tell redacted users apart.

        Afterwards `read` yields an erased call's start, retries and end, and a run's events other
        than tool output. They have no content, and their `metadata` is `{"erased": True}`. A new
        turn with the same tags is logged as usual.

        Args:
            where: Tags that must all match, or a function of the tags, as on `Bus.subscribe`.
                Here a value also matches a tag with the same text, so `"17"` matches `17`.
                A dict also finds a tag that was redacted, which a function cannot.
            by: Who asked, for the log's record. By default, the system's user.
            reason: Why, such as a ticket's number. Neither can be erased later.

        Returns:
            The ids of the streams and runs that were erased. If there are none, it also warns.

        Raises:
            AuditError: A line is damaged, and then nothing has been erased. Or a file cannot be
                written. Or some of the chosen calls are in records of version 1, and then all the
                others have been erased.
        """
        selector = Selector(where)
        if not (ids := erase_with(self._writer, selector, by, reason)):
            warnings.warn(f"{self._writer.path}: {selector.explain_no_match()}", stacklevel=2)
        return ids

    def prune(self, *, before: datetime.date) -> tuple[Path, ...]:
        """Remove the events from before a time, and the files that hold nothing else.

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
            try:
                self._writer.close()
            finally:
                if self._timer and self._writer.is_closed:
                    self._timer.close()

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
        entries = self._entries(self._redactor.feed(event) if self._redactor else [event])
        if self._redactor and isinstance(event, ev.Start | ev.End):
            for entry in (each for each in entries if each.event["type"] == event.type):
                logged = entry.event.get("metadata") or {}
                if found := hidden_tags.fingerprints(self._writer.key, event.metadata, logged):
                    entry.event[hidden_tags.MEMBER], entry.tags = found, dict(event.metadata)
                    entry.blank = entry.blank | {hidden_tags.MEMBER: None}
        return entries

    def _entries(self, events: Iterable[ev.Event]) -> list[Entry]:
        if self._level == "blocks":  # A tool's output stays, because no later event repeats it.
            events = [event for event in events if not isinstance(event, ev.Delta | ev.RawFrame)]
        level = self._level if self._level == "metadata" else None
        return [Entry(_json_of(e), blank_of(e), type(e) in _SYNCED, level) for e in events]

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
