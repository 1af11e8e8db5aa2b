"""The publisher's bounded buffer. It does no I/O, and the sender's lock guards it.

Each stream's entries are held until Redis has confirmed them, and after that in case Redis loses
them: until a few heartbeats after the stream's end, or until their room is needed. If no confirmed
entries are left to evict, the stream that needs the room is cut off. Unless the buffer is far over
its limit, it gets a last entry that says why. That is text, and an event is a JSON object.
"""

import uuid

import attrs

from llmevents.events import Event, MessageEnd, MessageStart
from llmevents.jsonvalue import fix_surrogates

# About what Python needs besides the data itself, in bytes.
_PER_ENTRY = 48
_PER_RUN = 600
_ROOM_FOR_CUTS = 1 << 20  # The entries that say why a stream was cut may exceed the limit by this.
# A crash or a failover loses what Redis took last, so an ended run is checked this many more times.
_CHECKS_AFTER_END = 3
_BATCH_BYTES = 1 << 20
_BATCH_ENTRIES = 500  # This limits one script call, during which Redis does nothing else.


@attrs.define(eq=False)
class Run:
    """One use of a stream id, and its entries. `token` is the run's name in Redis."""

    stream_id: str
    token: str = attrs.Factory(lambda: uuid.uuid4().hex)
    held: list[bytes] = attrs.Factory(list)
    oldest: int = 0  # The seq of held[0].
    stored: int = 0  # The seq that Redis wants next.
    ended: bool = False
    checks: int = 0

    @property
    def total(self) -> int:
        return self.oldest + len(self.held)

    @property
    def is_delivered(self) -> bool:
        return self.ended and self.stored == self.total


@attrs.frozen
class Write:
    run: Run
    oldest: int
    first: int
    entries: list[bytes]


def _size(entries: list[bytes]) -> int:
    return sum(map(len, entries)) + _PER_ENTRY * len(entries)


class Outbox:
    def __init__(self, max_bytes: int) -> None:
        self.runs: set[Run] = set()
        self.due: dict[Run, None] = {}  # This is an ordered set of the runs to be written.
        self._publishing: dict[str, Run] = {}  # A run is here until its end, even if it was cut.
        self._evictable: set[Run] = set()
        self._max_bytes = max_bytes
        self._bytes = 0
        self._refusal: str | None = None

    def add(self, event: Event, data: bytes) -> str | None:
        """Queue an event, or cut its stream off and say why. The rest of that is then ignored."""
        run = self._publishing.get(event.stream_id)
        if run is None or isinstance(event, MessageStart):
            if run:
                self._cut(run, "its id was used again before it ended")
            run = self._publishing[event.stream_id] = Run(fix_surrogates(event.stream_id))
        if isinstance(event, MessageEnd):
            del self._publishing[event.stream_id]
        if run.ended:
            return None
        if problem := self._problem(run, event, data):
            self._cut(run, problem)
            return problem
        self._append(run, data)
        run.ended = isinstance(event, MessageEnd)
        return None

    def close(self) -> None:
        self._refusal = "the publisher was closed"
        for run in list(self._publishing.values()):
            self._cut(run, self._refusal)

    def undelivered(self) -> set[Run]:
        return {run for run in list(self.runs) if not run.is_delivered}

    def make_all_due(self) -> None:
        """A write with no entries is a heartbeat."""
        self.due.update(dict.fromkeys(self.runs))

    def take(self) -> list[Write]:
        writes, size = [], 0
        for run in list(self.due):
            if size >= _BATCH_BYTES:
                break
            del self.due[run]
            start = run.stored - run.oldest
            entries = run.held[start : start + _BATCH_ENTRIES]
            writes.append(Write(run, run.oldest, run.stored, entries))
            size += _size(entries)
        return writes

    def put_back(self, writes: list[Write]) -> None:
        self.due = dict.fromkeys(w.run for w in writes if w.run in self.runs) | self.due

    def confirm(self, run: Run, wanted: int) -> None:
        """Redis has all of this run up to the seq `wanted`."""
        if run not in self.runs:  # It was evicted while it was being checked.
            return
        run.stored = max(wanted, run.oldest)
        self._evictable.add(run)
        if run.stored < run.total:
            self.due[run] = None
        elif run.ended:
            run.checks += 1
            if run.checks > _CHECKS_AFTER_END:
                self._evict(run)

    def _problem(self, run: Run, event: Event, data: bytes) -> str | None:
        if self._refusal:
            return self._refusal
        if event.seq != run.total:
            return f"the publisher was not given event {run.total}"
        needed = len(data) + _PER_ENTRY + (0 if run in self.runs else _PER_RUN)
        while self._bytes + needed > self._max_bytes:
            if not self._evictable:
                return f"the publisher's buffer is full (max_buffer={self._max_bytes})"
            self._evict(self._evictable.pop())
        return None

    def _evict(self, run: Run) -> None:
        count = run.stored - run.oldest
        self._bytes -= _size(run.held[:count])
        del run.held[:count]
        run.oldest = run.stored
        self._evictable.discard(run)
        if run.is_delivered:
            self._bytes -= _PER_RUN
            self.runs.remove(run)
            self.due.pop(run, None)

    def _cut(self, run: Run, reason: str) -> None:
        has_room = self._bytes < self._max_bytes + _ROOM_FOR_CUTS
        if not run.ended and (run in self.runs or (has_room and not self._refusal)):
            self._append(run, reason.encode())
        run.ended = True

    def _append(self, run: Run, data: bytes) -> None:
        if run not in self.runs:
            self.runs.add(run)
            self._bytes += _PER_RUN
        run.held.append(data)
        self._bytes += len(data) + _PER_ENTRY
        self.due[run] = None
