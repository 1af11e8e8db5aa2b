"""`--where`, `--since`, `--until`, `--tool` and `--failed`: what a command takes of a log."""

import argparse
import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, date, datetime
from typing import Self

import attrs

from llmevents import ConfigError, ToolCall
from llmevents import events as ev
from llmevents.audit.logged import Logged, only
from llmevents.cli.audit.calls import (
    Call,
    Emitted,
    Entry,
    LoggedRun,
    LoggedTool,
    Turn,
    has_failed,
    trees_in,
    walk,
)
from llmevents.cli.audit.logs import Logs
from llmevents.cli.audit.scratch import scratch
from llmevents.cli.audit.tags import has_tags, wanted_tags


@attrs.frozen
class Selection:
    """Tags and times choose each call and run. `tools` and `failed` then choose whole turns.

    Attributes:
        tags: The values that each tag may have.
        options: The options as they were given, for a report to quote.
    """

    tags: dict[str, set[str]]
    since: float
    until: float
    tools: frozenset[str]
    failed: bool
    options: tuple[str, ...]

    @classmethod
    def from_options(cls, args: argparse.Namespace) -> Self:
        tags = wanted_tags(args.where)
        since = -math.inf if args.since is None else parse_time("--since", args.since).timestamp()
        until = math.inf if args.until is None else _parse_until(args.until)
        if since >= until:
            raise ConfigError(f"--since {args.since} is not before --until {args.until}")
        words = [f"--where {pair}" for pair in args.where]
        words += [f"--{name} {day}" for name in ("since", "until") if (day := getattr(args, name))]
        words += [f"--tool {name}" for name in args.tool] + ["--failed"] * args.failed
        return cls(tags, since, until, frozenset(args.tool), args.failed, tuple(words))

    def choose(self, turns: Iterable[Turn]) -> Iterator[Turn]:
        for turn in turns:
            for root in self._filtered([turn]):
                assert isinstance(root, Turn)
                entries = [entry for _, entry in walk(root)]
                has_tool = not self.tools or any(self.tools & _tools_of(e) for e in entries)
                if has_tool and (not self.failed or any(map(has_failed, entries))):
                    yield root

    @contextlib.contextmanager
    def events_of(self, logs: Logs) -> Iterator[Callable[[], Iterator[Logged]]]:
        """Read the logs once to choose, and yield a function that reads the chosen events."""
        if not self.options:
            yield logs.events
            return
        with scratch("chosen (id, time, PRIMARY KEY (id, time))") as database:
            for root in self.choose(trees_in(logs.events(), brief=True)):
                rows = [
                    (entry.id, entry.time) for _, entry in walk(root) if isinstance(entry, Turn)
                ]
                database.executemany("INSERT OR IGNORE INTO chosen VALUES (?, ?)", rows)

            def events() -> Iterator[Logged]:
                open_ids: set[str] = set()

                def is_chosen(event: ev.Event) -> bool:
                    id = event.stream_id
                    if isinstance(event, ev.Start):
                        open_ids.discard(id)
                    query = "SELECT 1 FROM chosen WHERE id = ? AND time = ?"
                    if (
                        id not in open_ids
                        and not database.execute(query, (id, event.time)).fetchone()
                    ):
                        return False
                    (open_ids.discard if isinstance(event, ev.End) else open_ids.add)(id)
                    return True

                return only(is_chosen, logs.events())

            yield events

    def _filtered(self, entries: list[Entry]) -> list[Entry]:
        """Keep the entries that match. A run that does not is replaced by its children that do."""
        kept: list[Entry] = []
        for entry in entries:
            if isinstance(entry, LoggedRun | LoggedTool):
                entry.children = self._filtered(entry.children)
            if isinstance(entry, LoggedTool | Emitted) or self._fits(entry):
                kept.append(entry)
            elif isinstance(entry, LoggedRun):
                kept += _turns_among(entry.children)
        return kept

    def _fits(self, entry: Turn) -> bool:
        return self.since <= entry.time < self.until and has_tags(entry.tags, self.tags)


def _turns_among(entries: list[Entry]) -> Iterator[Turn]:
    for entry in entries:
        if isinstance(entry, LoggedTool):
            yield from _turns_among(entry.children)
        elif isinstance(entry, Turn):
            yield entry


def _tools_of(entry: Entry) -> set[str]:
    """A reply's own calls count, since an application that has no `Run` logs nothing else."""
    if isinstance(entry, Call):
        return {part.name for part in entry.fold.message().parts if isinstance(part, ToolCall)}
    return {entry.name} if isinstance(entry, LoggedTool) else set()


def parse_time(option: str, text: str) -> datetime:
    """Parse an ISO time, which is in UTC unless it has a zone. A date means its beginning."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ConfigError(
            f"{option} takes an ISO date, such as 2026-03-14 or 2026-03-14T09:30+01:00, "
            f"not {text!r}"
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC)


def _parse_until(text: str) -> float:
    """Return `--until` in seconds since the epoch. A date means the end of that day."""
    seconds = parse_time("--until", text).timestamp()
    try:
        date.fromisoformat(text)
    except ValueError:
        return seconds
    return seconds + 86400
