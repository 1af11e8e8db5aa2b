"""The subscriber: what is kept of each event, at each level."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, Self, get_args

import attrs

from llmevents import events as ev
from llmevents.audit.matching import Redact
from llmevents.audit.records import AuditError, Key, StrPath, key_bytes
from llmevents.audit.redaction import Redactor
from llmevents.audit.writer import Writer
from llmevents.errors import ConfigError, unknown_name
from llmevents.outcome import ErrorInfo
from llmevents.process import check_for_fork
from llmevents.serialize import to_dict

Level = Literal["events", "blocks", "metadata"]

_WORD = re.compile(r"[\w.:-]{1,64}", re.ASCII)


class AuditLog:
    """A subscriber that appends events to a hash-chained JSON Lines file. Threads may share it.

    Subscribe it with `critical=True`, so that a call which cannot be logged is stopped.

    Args:
        path: The file. It is created with mode 0600, or continued.
        level: `"events"` keeps everything. `"blocks"` leaves out deltas and raw frames.
            `"metadata"` keeps no content.
        redact: Regular expressions to replace with `[REDACTED]`, or a function from text to
            text. A block's deltas are then held back until it ends.
        key: Chain with HMAC, so that only a holder of the key can rewrite the log.
        max_bytes: Begin a new file once this one has reached this size. None is ever deleted.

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
    ) -> None:
        if level not in get_args(Level):
            raise unknown_name("audit level", level, get_args(Level))
        if max_bytes is not None and (type(max_bytes) is not int or max_bytes < 1):
            raise ConfigError(f"max_bytes must be a whole number above 0, not {max_bytes!r}")
        self._level = level
        self._redactor = Redactor.of(redact)
        settings = {"level": level, "redacted": self._redactor is not None}
        self._writer = Writer(Path(path).resolve(), key_bytes(key), max_bytes, settings)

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
        except BaseException:  # Ctrl-C and its kin must not cost the log an event.
            try:
                self._log(event, again=True)
            except AuditError:
                pass  # It has been counted as lost.
            except BaseException:
                self._writer.note_loss()
            raise

    def close(self) -> None:
        """Sync and release the file. Raises `AuditError` if a loss could not be recorded in it."""
        try:
            check_for_fork()
            if self._redactor:
                self._write(self._redactor.drain())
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
                self._writer.append(to_dict(event), sync=type(event) is ev.MessageEnd, again=again)
            except AuditError as error:  # The rest are tried, so that each loss is counted.
                failure = error
        if failure:
            raise failure


def _at_level(event: ev.Event, level: Level) -> ev.Event | None:
    if level == "events":
        return event
    if level == "blocks":
        return None if isinstance(event, ev.Delta | ev.RawFrame) else event
    match event:
        case ev.MessageStart():
            return attrs.evolve(event, request=None)
        case ev.Retry():
            return attrs.evolve(event, error=_without_detail(event.error))
        case ev.MessageEnd(message=message):
            bare = attrs.evolve(
                message,
                parts=(),
                sources=(),
                raw_stop_reason=_if_word(message.raw_stop_reason),
                error=message.error and _without_detail(message.error),
            )
            return attrs.evolve(event, message=bare)
    return None


def _without_detail(error: ErrorInfo) -> ErrorInfo:
    return attrs.evolve(error, detail="", code=_if_word(error.code))


def _if_word(code: str | None) -> str | None:
    """Some servers put a whole sentence, which may quote content, where a code belongs."""
    return code if code and _WORD.fullmatch(code) else None
