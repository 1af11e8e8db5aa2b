"""The logs that a command reads, as one sequence of events, and the warnings about them."""

import heapq
import itertools
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import attrs

from llmevents import ConfigError, audit
from llmevents.audit.logged import Logged, logged_events
from llmevents.audit.reading import BadLine, refuse_pipe, scan_records
from llmevents.cli.audit.progress import ProgressBar
from llmevents.cli.audit.repeats import without_repeats
from llmevents.cli.common import KEY_VARIABLE, key_from_environment
from llmevents.subscribers.wording import one_line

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

    def __init__(self, paths: list[Path], bar: ProgressBar) -> None:
        self.paths = paths
        self.bar = bar
        self.chains: list[Chain] = []
        self.damaged = 0
        self._stream_id: str | None = None
        self._lengths: dict[Path, int] = {}

    def warn(self, text: str) -> None:
        self.bar.clear()
        print(f"llmevents: warning: {one_line(text)}", file=sys.stderr)

    def check_chains(self) -> None:
        self.chains = [self._check(path) for path in self.paths]
        for chain in self.chains:
            if chain.state != "verified":
                self.warn(f"the chain of {chain.path} is {chain.state}: {chain.detail}")
            elif chain.lost:
                self.warn(f"{chain.path} is not whole, since events were lost: {chain.lost:,}")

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
            raise audit.AuditError(
                f"{place} has no stream {beginning!r}: see `llmevents audit list`"
            )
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
            for line in scan_records(path, self.bar, _ignore):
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
        events = logged_events(path, self._stream_id, self.bar, on_damage)
        for logged in itertools.islice(events, length):
            count += 1
            yield logged.event.time, logged
        self._lengths[path] = count

    def _note_damage(self, error: BadLine) -> None:
        self.damaged += 1
        if self.damaged <= _MOST_NAMED:
            self.warn(f"skipped {error}")

    def _check(self, path: Path) -> Chain:
        if path.is_fifo():
            return Chain(path, "not checked", "a pipe can be read only once")
        try:
            key = key_from_environment()
        except ConfigError as error:  # The log can still be read, but not called verified.
            return Chain(path, "not checked", str(error))
        report = audit.verify(path, key, progress=self.bar)
        if report.intact:
            lost = f", {report.lost:,} events were lost" if report.lost else ""
            detail = f"{report.records:,} records{lost}, head {report.head}"
            return Chain(path, "verified", detail, report.lost)
        if not key and not report.records and "key" in str(report.problem):
            return Chain(path, "not checked", f"it has a key, and {KEY_VARIABLE} is not set")
        place = f"{report.bad_file}, line {report.bad_line}: " if report.bad_line else ""
        return Chain(path, "broken", f"{place}{report.problem}")


def _ignore(error: BadLine) -> None:
    """Only the first full reading of a log reports its damage."""
