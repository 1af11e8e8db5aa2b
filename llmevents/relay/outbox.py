"""The publisher's bounded buffer. It does no I/O, and the sender's lock guards it.

An event is appended to the log of its own stream or run, and to that of each run above it. So a
reader of any id needs one log, and all its readers get the events in the same order.

Each log's entries are held until Redis has confirmed them, and after that in case Redis loses
them: until a few heartbeats after the log's end, or until their room is needed. If no confirmed
entries are left to evict, the log that needs the room is cut off. Unless the buffer is far over
its limit, it gets a last entry that says why. That is text, and an event is a JSON object.
"""

import uuid
import weakref

import attrs

from llmevents import Bus, Event
from llmevents import events as ev

# About what Python needs besides the data itself, in bytes.
_PER_ENTRY = 48
_PER_LOG = 600
_ROOM_FOR_CUTS = 1 << 20  # The entries that say why a stream was cut may exceed the limit by this.
# A crash or a failover loses what Redis took last, so an ended log is checked this many more times.
_CHECKS_AFTER_END = 3
_BATCH_BYTES = 1 << 20
_BATCH_ENTRIES = 500  # This limits one script call, during which Redis does nothing else.


@attrs.define(eq=False)
class Log:
    """One use of an id, and its entries. `token` is the log's name in Redis."""

    stream_id: str
    is_run: bool
    carrier: "Log | None" = None  # This is the run's log from which consumers get these events.
    bus: Bus | None = None  # The stream or run can be cancelled on this.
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


@attrs.define(eq=False)
class _Publishing:
    """A stream or a run that has not ended, even if its log has been cut."""

    own: Log
    logs: list[Log]  # These are the logs of the runs above it, outermost first, and then its own.
    seq: int = 0  # Its next event must have this one.
    is_cancelled: bool = False
    asking: set[int] = attrs.Factory(set)  # These tool runs wait for approval.


@attrs.frozen
class Write:
    log: Log
    oldest: int
    first: int
    entries: list[bytes]


def _size(entries: list[bytes]) -> int:
    return sum(map(len, entries)) + _PER_ENTRY * len(entries)


class Outbox:
    def __init__(self, max_bytes: int) -> None:
        self.logs: set[Log] = set()
        self.due: dict[Log, None] = {}  # This is an ordered set of the logs to be written.
        self._publishing: dict[str, _Publishing] = {}
        self._latest: weakref.WeakValueDictionary[str, Log] = weakref.WeakValueDictionary()
        self._evictable: set[Log] = set()
        self._max_bytes = max_bytes
        self._bytes = 0
        self._refusal: str | None = None

    def add(self, event: Event, data: bytes) -> str | None:
        """Queue an event. If a log is cut off, this says why, and the rest of it is ignored."""
        source = self._publishing.get(event.stream_id)
        if source is None or isinstance(event, ev.Start):
            source = self._begin(event)
        if isinstance(event, ev.End):
            del self._publishing[event.stream_id]
        elif isinstance(event, ev.ApprovalStart):
            source.asking.add(event.index)
        elif isinstance(event, ev.ApprovalEnd):
            source.asking.discard(event.index)
        missed = event.seq != source.seq and f"the publisher was not given event {source.seq}"
        report = None
        for log in source.logs:
            if log.ended:
                continue
            if problem := self._refusal or missed or self._make_room(log, data):
                self._cut(log, problem)
                name = f"{'run' if log.is_run else 'stream'} {log.stream_id!r}"
                report = report or f"{name} is not relayed further: {problem}"
            else:
                self._append(log, data)
        if source.seq == 0:  # What begins after a run's log was cut goes to consumers by itself.
            carriers = (log for log in source.logs[:-1] if not (log.ended or log.carrier))
            source.own.carrier = next(carriers, None)
        source.seq += 1
        if isinstance(event, ev.End):
            source.own.ended, source.own.bus = True, None
        return report

    def close(self) -> None:
        self._refusal = "the publisher was closed"
        for source in list(self._publishing.values()):
            self._cut(source.own, self._refusal)

    @property
    def is_publishing(self) -> bool:
        return bool(self._publishing)

    def cancellable(self) -> list[Log]:
        return [each.own for each in list(self._publishing.values()) if not each.is_cancelled]

    def asking(self) -> list[tuple[Log, int]]:
        return [
            (each.own, index) for each in list(self._publishing.values()) for index in each.asking
        ]

    def note_cancel(self, log: Log) -> bool:
        """False if the log's stream or run has ended, since its id may be another's by now."""
        source = self._publishing.get(log.stream_id)
        if source is None or source.own is not log:
            return False
        source.is_cancelled = True
        return True

    def logs_of(self, id: str) -> list[Log]:
        """The logs from which followers and consumers get the latest events of `id`."""
        own = self._latest.get(id)
        return [log for log in (own, own and own.carrier) if log]

    def undelivered(self) -> set[Log]:
        return {log for log in list(self.logs) if not log.is_delivered}

    def make_all_due(self) -> None:
        """Schedule a write of every log. A write with no entries is a heartbeat."""
        self.due.update(dict.fromkeys(self.logs))

    def take(self) -> list[Write]:
        writes, size = [], 0
        for log in list(self.due):
            if size >= _BATCH_BYTES:
                break
            del self.due[log]
            start = log.stored - log.oldest
            entries = log.held[start : start + _BATCH_ENTRIES]
            writes.append(Write(log, log.oldest, log.stored, entries))
            size += _size(entries)
        return writes

    def put_back(self, writes: list[Write]) -> None:
        self.due = dict.fromkeys(w.log for w in writes if w.log in self.logs) | self.due

    def confirm(self, log: Log, wanted: int) -> None:
        """Redis has all of this log up to the seq `wanted`."""
        if log not in self.logs:  # It was evicted while it was being checked.
            return
        log.stored = max(wanted, log.oldest)
        self._evictable.add(log)
        if log.stored < log.total:
            self.due[log] = None
        elif log.ended:
            log.checks += 1
            if log.checks > _CHECKS_AFTER_END:
                self._evict(log)

    def _begin(self, event: Event) -> _Publishing:
        if earlier := self._publishing.get(event.stream_id):
            for log in earlier.logs:
                self._cut(log, f"the id {event.stream_id!r:.80} was used again before it ended")
        parent = (
            self._publishing.get(event.parent_id or "") if isinstance(event, ev.Start) else None
        )
        above = [log for log in parent.logs if log.is_run and not log.ended] if parent else []
        own = self._latest[event.stream_id] = Log(event.stream_id, isinstance(event, ev.RunEvent))
        own.bus = Bus.publishing() if isinstance(event, ev.Start) else None
        source = self._publishing[event.stream_id] = _Publishing(own, [*above, own])
        return source

    def _make_room(self, log: Log, data: bytes) -> str | None:
        """Evict confirmed entries until `data` fits. If it cannot fit, return the reason."""
        needed = len(data) + _PER_ENTRY + (0 if log in self.logs else _PER_LOG)
        while self._bytes + needed > self._max_bytes:
            if not self._evictable:
                return f"the publisher's buffer is full (max_buffer={self._max_bytes})"
            self._evict(self._evictable.pop())
        return None

    def _evict(self, log: Log) -> None:
        count = log.stored - log.oldest
        self._bytes -= _size(log.held[:count])
        del log.held[:count]
        log.oldest = log.stored
        self._evictable.discard(log)
        if log.is_delivered:
            self._bytes -= _PER_LOG
            self.logs.remove(log)
            self.due.pop(log, None)

    def _cut(self, log: Log, reason: str) -> None:
        has_room = self._bytes < self._max_bytes + _ROOM_FOR_CUTS
        if not log.ended and (log in self.logs or (has_room and not self._refusal)):
            self._append(log, reason.encode())
        log.ended = True

    def _append(self, log: Log, data: bytes) -> None:
        if log not in self.logs:
            self.logs.add(log)
            self._bytes += _PER_LOG
        log.held.append(data)
        self._bytes += len(data) + _PER_ENTRY
        self.due[log] = None
