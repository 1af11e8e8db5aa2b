"""The logs that a command reads, as one sequence of events, and the warnings about them."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

import attrs

from llmevents import ConfigError
from llmevents.audit.logged import Logged, logged_events
from llmevents.audit.reader import BadLine, Progress, refuse_pipe, scan_records
from llmevents.audit.records import AuditError
from llmevents.audit.repeats import without_repeats
from llmevents.audit.verification import verify

_MOST_NAMED = 10  # Further damaged lines are only counted, since a file may be all damage.


@attrs.frozen
class Chain:
    """What is known of one log's chain. `detail` gives its head, or says what is wrong."""

    path: Path
    state: Literal["verified", "broken", "not checked"]
    detail: str
    lost: int = 0


class Logs:
    """Several logs, merged by time. A second reading gives the same events, even if they grew.

    Attributes:
        chains: The result of `check_chains`.
        damaged: The number of damaged lines that have been passed over.
    """

    def __init__(
        self, paths: list[Path], progress: Progress, warn: Callable[[str], object]
    ) -> None:
        self.paths = paths
        self._progress, self._warn = progress, warn
        self.chains: list[Chain] = []
        self.damaged = 0
        self._stream_id: str | None = None
        self._lengths: dict[Path, int] = {}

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

    def _ids(self) -> Iterator[str]:
        self.refuse_pipes()
        for path in self.paths:
            for line in scan_records(path, self._progress, _ignore):
                if line.record and line.record.event:
                    yield str(line.record.event.get("stream_id"))

    def _timed(self, path: Path) -> Iterator[tuple[float, Logged | None]]:
        """Yield each event of one log with its time.

        The first pair has only a time, so that the log stays closed until the merge reaches it. A
        server that replaces its workers can leave more logs than a process may have open.
        """
        if len(self.paths) > 1 and not path.is_fifo():
            first = next(logged_events(path, on_damage=_ignore), None)
            yield first.event.time if first else -math.inf, None
        length, count = self._lengths.get(path), 0
        on_damage = self._note_damage if length is None else _ignore
        events = logged_events(path, self._stream_id, self._progress, on_damage)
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
        report = verify(path, key, progress=self._progress)
        if report.intact:
            lost = f", {report.lost:,} events were lost" if report.lost else ""
            detail = f"{report.records:,} records{lost}, head {report.head}"
            return Chain(path, "verified", detail, report.lost)
        if not key and not report.records and "key" in str(report.problem):
            return Chain(path, "not checked", f"it has a key, and {key_name} is not set")
        place = f"{report.bad_file}, line {report.bad_line}: " if report.bad_line else ""
        return Chain(path, "broken", f"{place}{report.problem}")


def _ignore(error: BadLine) -> None:
    """Only the first full reading of a log reports its damage."""
