"""The subscriber. It decides what is kept of each event, and gives that to the writer."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, Self, get_args

from llmevents import events as ev
from llmevents.audit.records import AuditError, Key, StrPath, key_bytes
from llmevents.audit.redaction import Redactor
from llmevents.errors import ConfigError, unknown_name
from llmevents.grammar.content import EMPTY, Kind, Rule, rewrite
from llmevents.process import check_for_fork
from llmevents.redaction.matching import Redact, matcher_for
from llmevents.serialize import to_dict

Level = Literal["events", "blocks", "metadata"]

_WORD = re.compile(r"[\w.:-]{1,64}", re.ASCII)
_SYNCED = get_args(ev.End)
_IN_METADATA = ev.MessageStart | ev.Retry | ev.MessageEnd | ev.RunEvent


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
        from llmevents.audit.writer import Writer  # It imports filelock, which readers never need.

        if level not in get_args(Level):
            raise unknown_name("audit level", level, get_args(Level))
        if max_bytes is not None and (type(max_bytes) is not int or max_bytes < 1):
            raise ConfigError(f"max_bytes must be a whole number above 0, not {max_bytes!r}")
        self._level = level
        matcher = matcher_for(redact)
        self._redactor = matcher and Redactor(matcher)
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
        except BaseException:  # An interrupt, such as Ctrl-C, must not cost the log an event.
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
                self._writer.append(to_dict(event), sync=type(event) in _SYNCED, again=again)
            except AuditError as error:  # The rest are tried, so that each loss is counted.
                failure = error
        if failure:
            raise failure


def _at_level(event: ev.Event, level: Level) -> ev.Event | None:
    if level == "events":
        return event
    if level == "blocks":  # A tool's output stays, because no later event repeats it.
        return None if isinstance(event, ev.Delta | ev.RawFrame) else event
    is_kept = isinstance(event, _IN_METADATA) and not isinstance(event, ev.ToolRunProgress)
    return rewrite(event, _without_content) if is_kept else None


def _without_content(rule: Rule, value: Any) -> Any:
    if rule.kind is Kind.RECORD:
        return rewrite(value, _without_content)
    may_quote = rule.kind is Kind.CODE and not _WORD.fullmatch(value)
    return EMPTY if rule.is_content or may_quote else value
