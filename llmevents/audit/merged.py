"""The logs that a command reads, as one sequence of events, and the warnings about them."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

import attrs

from llmevents import ConfigError
from llmevents.audit.hidden_tags import KnownTags
from llmevents.audit.lines import IsWantedPart, Progress
from llmevents.audit.logged import Logged, logged_events
from llmevents.audit.parts import (
    are_consecutive,
    begins_before,
    choose_parts,
    erasures_after,
    parts_of_log,
)
from llmevents.audit.reader import BadLine, ignore_damage, refuse_pipe, scan_records
from llmevents.audit.records import AuditError, key_bytes
from llmevents.audit.repeats import without_repeats
from llmevents.audit.turn_reader import ALL_TIME
from llmevents.audit.verification import NO_KEY, PastErasure, count_if_intact, past_erasure, verify

_MOST_NAMED = 10  # Further damaged lines are only counted, since a file may be all damage.


@attrs.frozen
class Chain:
    """What is known of one log's chain. `detail` gives its head, or says what is wrong."""

    path: Path
    state: Literal["verified", "broken", "not checked"]
    detail: str
    lost: int = 0
    erasures: tuple[PastErasure, ...] = ()


class Logs:
    """Several logs, merged by time. A second reading gives the same events, even if they grew.

    Args:
        period: Only the parts that hold the calls which began then are read, and checked.
        tags: The tags that are looked for, which are then found even if they were redacted.

    Attributes:
        chains: The result of `check_chains`.
        damaged: The number of damaged lines that have been passed over.
    """

    def __init__(
        self,
        paths: list[Path],
        progress: Progress,
        warn: Callable[[str], object],
        period: tuple[float, float],
        tags: list[tuple[str, str]],
    ) -> None:
        self.paths = paths
        self._progress, self._warn = progress, warn
        self.chains: list[Chain] = []
        self.damaged = 0
        self._stream_id: str | None = None
        self._lengths: dict[Path, int] = {}
        self._known = KnownTags(None, tags)
        self._wanted: dict[Path, IsWantedPart] = {}
        self._without_gaps: set[Path] = set()
        for path in () if period == ALL_TIME else (p for p in paths if not p.is_fifo()):
            parts = parts_of_log(path.resolve())
            self._wanted[path] = choose_parts(parts, *period)
            if are_consecutive(parts) and begins_before(parts, period[0]):
                self._without_gaps.add(path)

    @property
    def do_verify(self) -> bool:
        """Whether each log that can be checked has been, and is whole."""
        return all(c.path.is_fifo() or (c.state == "verified" and not c.lost) for c in self.chains)

    def check_chains(self, get_key: Callable[[], str | None], key_name: str) -> None:
        """`key_name` says where `get_key` looks."""
        self.chains = [self._check(path, get_key, key_name) for path in self.paths]
        for chain in self.chains:
            if chain.state != "verified":
                self._warn(f"the chain of {chain.path} is {chain.state}: {chain.detail}")
            elif chain.lost:
                self._warn(f"{chain.path} is not whole, since events were lost: {chain.lost:,}")

    def narrow_to(self, beginning: str) -> None:
        """Keep to the stream or run whose id is, or alone begins with, what the user typed."""
        found: dict[str, None] = {}
        for id in self._ids():
            if id == beginning:
                found = {id: None}
                break
            if id.startswith(beginning) and len(found) < 3:
                found[id] = None
        if not found:
            place = self.paths[0] if len(self.paths) == 1 else "the set of logs"
            raise AuditError(f"{place} has no stream {beginning!r}: see `llmevents audit list`")
        if len(found) > 1:
            raise ConfigError(
                f"several streams begin with {beginning!r}, such as {', '.join(found)}"
            )
        (self._stream_id,) = found

    def refuse_pipes(self) -> None:
        for path in self.paths:
            refuse_pipe(path)

    def events(self) -> Iterator[Logged]:
        merged = heapq.merge(*map(self._timed, self.paths), key=lambda pair: pair[0])
        return without_repeats(logged for _, logged in merged if logged)

    def follow(self, on_idle: Callable[[], object]) -> Iterator[Logged]:
        """The events of the only log, for ever."""
        (path,) = self.paths
        wanted, known = self._wanted.get(path), self._known
        return without_repeats(
            logged_events(
                path, None, None, self._note_damage, wanted=wanted, known=known, on_idle=on_idle
            )
        )

    def _ids(self) -> Iterator[str]:
        self.refuse_pipes()
        for path in self.paths:
            for line in scan_records(path, self._progress, ignore_damage, self._wanted.get(path)):
                if line.record and line.record.event:
                    yield str(line.record.event.get("stream_id"))

    def _timed(self, path: Path) -> Iterator[tuple[float, Logged | None]]:
        """Yield each event of one log with its time.

        The first pair has only a time, so that the log stays closed until the merge reaches it. A
        server that replaces its workers can leave more logs than a process may have open.
        """
        wanted = self._wanted.get(path)
        if len(self.paths) > 1 and not path.is_fifo():
            first = next(logged_events(path, on_damage=ignore_damage, wanted=wanted), None)
            yield first.event.time if first else -math.inf, None
        length, count = self._lengths.get(path), 0
        on_damage = self._note_damage if length is None else ignore_damage
        events = logged_events(
            path, self._stream_id, self._progress, on_damage, wanted=wanted, known=self._known
        )
        for logged in itertools.islice(events, length):
            count += 1
            yield logged.event.time, logged
        self._lengths[path] = count

    def _note_damage(self, error: BadLine) -> None:
        self.damaged += 1
        if self.damaged <= _MOST_NAMED:
            self._warn(f"skipped {error}")

    def _check(self, path: Path, get_key: Callable[[], str | None], key_name: str) -> Chain:
        if path.is_fifo():
            return Chain(path, "not checked", "a pipe can be read only once")
        try:
            key = get_key()
        except ConfigError as error:  # The log can still be read, but not called verified.
            return Chain(path, "not checked", str(error))
        self._known = attrs.evolve(self._known, key=key_bytes(key))
        if path in self._without_gaps and (chain := self._check_period(path, key)):
            return chain
        report = verify(path, key, progress=self._progress)
        if report.intact:
            lost = f", {report.lost:,} events were lost" if report.lost else ""
            detail = f"{report.records:,} records{lost}, head {report.head}"
            return Chain(path, "verified", detail, report.lost, report.erasures)
        if report.problem == NO_KEY:
            return Chain(path, "not checked", f"it has a key, and {key_name} is not set")
        place = f"{report.bad_file}, line {report.bad_line}: " if report.bad_line else ""
        return Chain(path, "broken", f"{place}{report.problem}")

    def _check_period(self, path: Path, key: str | None) -> Chain | None:
        """If anything is in doubt, a check of the whole log can tell what is wrong."""
        erasures = erasures_after(path.resolve(), -1)
        count = count_if_intact(path, key, self._wanted[path], erasures, self._progress)
        if count is None:
            return None
        detail = f"only the {count:,} records around this period were checked"
        past = tuple(map(past_erasure, (e for e in erasures if e.before is None)))
        return Chain(path, "verified", detail, erasures=past)
