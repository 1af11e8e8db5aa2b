"""Follows every stream and run, durably.

The index in Redis has one entry for each stream, and a Redis consumer group hands each entry to one
consumer. For that consumer a stream is then in one of three states:

    claimed     Its events are being read and published. The entry is kept from going idle, which
                tells the rest of the group that this consumer is alive.
    handled     Its `message_end` has been published, but queued subscribers may not have it yet.
    finished    All subscribers have had it, and the entry is acknowledged.

An entry that has been idle for `timeout` belongs to a dead consumer. Another takes it over, and
publishes that stream from its start.

A run that has no parent is claimed as one stream is, with all that is under it, since its log has
those events too. Their own entries are acknowledged unread.

Everything runs on the thread that calls `run`, in rounds: take new entries, read all claimed
streams with one command, publish, acknowledge. There is no lock. `stop` only sets a deadline.
"""

import contextlib
import math
import threading
import time
from collections import OrderedDict, defaultdict, deque
from time import monotonic, sleep

import attrs

from llmevents import Bus, Event, MessageStart, PushFeed, StreamError
from llmevents import events as ev
from llmevents.helpers import check_seconds, check_type
from llmevents.relay import entries
from llmevents.relay.connection import (
    RETRY_DELAY,
    CommandError,
    Connection,
    Outage,
    RelayError,
    Server,
    Timer,
    blocking,
    logger,
    succeeded,
)
from llmevents.relay.entries import BEGINNING, Announcement, Entry, Keys, check_name
from llmevents.relay.group import TAKE, Group
from llmevents.relay.reader import PRODUCER_GONE, EntryReader
from llmevents.system.process import on_fork
from llmevents.system.threads import Latch

_PAUSE = 0.01  # Each read names every open stream, so reads are kept this far apart.
_WAIT = 0.1  # A read waits this long for events. Then new streams, and `stop`, get their turn.
_ROUND = 5000  # A read asks for this many entries, shared out among the open streams.
# A Redis that restarts from a snapshot offers finished logs again, so this many are remembered.
_REMEMBERED = 100_000
_STOPPED = "the consumer stopped. The stream will be published again from its start"


@attrs.define(eq=False)
class _Claim:
    """A stream or a run that this consumer has taken."""

    announcement: Announcement
    group: Group
    reader: EntryReader
    feed: PushFeed
    silence: Timer
    expiry: int  # Its events cannot expire before this time, in milliseconds by Redis's clock.
    cursor: bytes = BEGINNING
    ids: set[bytes] = attrs.Factory(set)  # These are its entries in the index.
    # These wait, because another claim has the first one's id open on the bus.
    waiting: deque[Event] = attrs.Factory(deque)
    failure: StreamError | None = None  # The stream is to end with this, after those.
    is_given_up: bool = False

    @property
    def has_begun(self) -> bool:
        return self.feed.has_begun

    @property
    def held_back(self) -> Event | None:
        return self.waiting[0] if self.waiting else None


class RedisConsumer:
    """Publishes every relayed stream and run on a bus, and remembers in Redis which are finished.

    A stream is acknowledged once the bus's subscribers have handled its `message_end`. One that
    was not, as after a crash, is published again from its `message_start`. A run and all that
    is under it count as one stream.

    If a subscriber spends more than three quarters of `timeout` on one event, the group may repeat
    this consumer's streams.

    Args:
        url: As for `RedisPublisher`.
        group: Each group gets every stream. The consumers of one group share them, a whole
            stream at a time. A new group begins at the oldest that Redis has.
        bus: Where to publish. Subscribe with `critical=True` what must not miss a stream.
        prefix: The same as the publisher's.
        timeout: Seconds to wait for a producer whose heartbeats have stopped, and before taking
            over the streams of a consumer that has died.

    Attributes:
        lost: How many streams Redis had lost, in whole or in part, when this consumer came to read
            them. Subscribers that have a `note_loss` method, as `AuditLog` does, are told of each.
    """

    def __init__(
        self, url: str, group: str, *, bus: Bus, prefix: str = "llmevents", timeout: float = 15
    ) -> None:
        check_type("bus", bus, Bus, "a Bus, such as client.bus")
        self._server = Server(url)
        self._name = check_name("group", group)
        self._timeout = check_seconds("timeout", timeout)
        self._bus = bus
        self._keys = Keys(prefix)
        self._redis = Connection(self._server)
        self._streams = Group(self._redis, self._keys, self._name, self._note_loss)
        self._groups = [self._streams]
        self.lost = 0
        self._started = threading.Lock()
        self._claims: dict[str, _Claim] = {}  # By token.
        self._open: dict[str, _Claim] = {}  # By the id of each stream and run open on the bus.
        # These entries of each index are to be acknowledged.
        self._handled: dict[Group, set[bytes]] = defaultdict(set)
        self._published: OrderedDict[str, None] = OrderedDict()
        self._deadline = math.inf  # Once `stop` has set it, no more streams are begun.
        self._overdue = Latch()
        self._joined = False
        self._recovering = False  # There has been an outage.
        self._behind = False  # So much is waiting that no new streams are taken for now.
        self._interval = min(1, timeout / 4)
        self._next_check = self._next_hold = 0.0
        self._adopt_from = 0.0  # Until this time, no dead consumer's streams are taken over.
        on_fork(self, RedisConsumer._after_fork)

    def __repr__(self) -> str:
        return f"<RedisConsumer in group {self._name!r} of {self._server.name}>"

    def run(self) -> None:
        """Consume in this thread until `stop()`, waiting for Redis whenever it is away.

        However it ends, the streams that are open get their closing events first. An exception of
        a critical subscriber is raised from here, and its stream is not acknowledged.

        Raises:
            RelayError: Redis refuses the password or a command.
        """
        if not self._started.acquire(blocking=False):
            raise RuntimeError("a RedisConsumer runs once: make another, with the same group")
        try:
            self._consume()
        finally:
            with contextlib.closing(self._redis):
                self._leave()

    def stop(self, timeout: float = 10) -> None:
        """Take no more streams, and give the open ones `timeout` seconds to end.

        It does not wait, and is safe from any thread, subscriber or signal handler.
        """
        check_seconds("timeout", timeout, least=0)
        self._deadline = min(self._deadline, monotonic() + timeout)

    def _after_fork(self) -> None:
        """A child, which a subscriber may have forked, must not close or release our streams."""
        if self._started.locked():
            self._claims, self._deadline = {}, 0.0
            self._handled.clear()
            self._redis.close()  # In a child, redis-py closes only its own copy of the socket.

    def _consume(self) -> None:
        outage = Outage()
        while self._deadline == math.inf or (self._has_work() and monotonic() < self._deadline):
            try:
                more = self._do_round()
            except CommandError as error:
                if error.permanent:
                    raise RelayError(str(error)) from None
                outage.note(error)
                self._redis.close()  # After a failover, the name may lead to another server.
                self._joined, self._recovering = False, True
                for claim in self._claims.values():
                    claim.cursor = BEGINNING  # Redis may come back with other entry ids.
                    claim.silence.reset()
                sleep(RETRY_DELAY)
            else:
                outage.end()
                sleep(0 if more else _PAUSE)

    def _has_work(self) -> bool:
        begun = (claim.has_begun for claim in self._claims.values())
        return any(self._handled.values()) or any(begun)

    def _do_round(self) -> bool:
        """True if there is more to do at once. It can be repeated after a `CommandError`."""
        if not self._joined:
            self._join()
        self._keep_alive()
        taking, checking = self._deadline == math.inf, monotonic() >= self._next_check
        if checking:
            self._next_check = monotonic() + self._interval
            self._join_old_runs()
            for group in self._groups:
                group.report_losses()
        taken = self._take(adopting=checking) if taking and not self._behind else 0
        for claim in [claim for claim in self._claims.values() if claim.held_back]:
            self._publish(claim)
        claims = self._readable(taking)
        quiet = self._read(claims, wait=0 if taken else _WAIT) if claims else []
        if checking and quiet:
            self._check_producers(quiet)
        self._acknowledge()
        return self._behind or taken >= TAKE

    def _leave(self) -> None:
        for claim in sorted(self._claims.values(), key=lambda claim: bool(claim.held_back)):
            if claim.has_begun:
                with contextlib.suppress(Exception):
                    claim.feed.fail(claim.reader.unfinished(_STOPPED).error)
        with contextlib.suppress(CommandError):  # The next consumer then repeats more, or later.
            self._acknowledge()
            for group in self._groups:
                group.release(self._ids(group))

    def _acknowledge(self) -> None:
        if any(self._handled.values()):
            self._bus.flush(on_progress=self._keep_alive)
            for group, ids in self._handled.items():
                group.acknowledge(ids)
                ids.clear()

    def _keep_alive(self) -> None:
        """Show the group that this consumer is alive, so that no other takes its streams over.

        It is called whenever a subscriber has handled an event, since a round can be very long.
        For the same reason, this is where the deadline is noticed.
        """
        now = monotonic()
        if now >= self._deadline:
            self._overdue.set()
        if now >= self._next_hold:
            self._next_hold = now + self._interval
            for group in self._groups:
                group.hold(self._ids(group) | self._handled[group])

    def _publish(self, claim: _Claim) -> None:
        while event := claim.held_back:
            if isinstance(event, ev.Start):
                if self._must_wait(claim, event.stream_id):
                    return
                self._open[event.stream_id] = claim
            elif isinstance(event, ev.End):
                self._open.pop(event.stream_id, None)
            claim.feed.push(claim.waiting.popleft(), self._overdue, self._keep_alive)
            self._keep_alive()
        if claim.failure:
            claim.feed.fail(claim.failure.error)
            self._open = {id: holder for id, holder in self._open.items() if holder is not claim}
        if claim.feed.has_ended:
            self._mark_handled(claim)

    def _fail(self, claim: _Claim, failure: StreamError) -> None:
        claim.failure = failure
        if not claim.reader.has_events:
            start = MessageStart(claim.announcement.stream_id, 0, time.time())
            claim.waiting += claim.reader.missing_start() or [start]

    def _must_wait(self, claim: _Claim, id: str) -> bool:
        """Whether another claim has `id` open on the bus, and waiting for it cannot deadlock."""
        holder = waited_for = self._open.get(id)
        if holder and holder.feed.has_ended:  # Its run ended before this child did.
            return False
        while waited_for and waited_for is not claim and waited_for.held_back:
            waited_for = self._open.get(waited_for.held_back.stream_id)
        return holder is not None and waited_for is not claim

    def _ids(self, group: Group) -> set[bytes]:
        return {id for claim in self._claims.values() if claim.group is group for id in claim.ids}

    def _join(self) -> None:
        for group in self._groups:
            group.join()
        self._joined, self._next_check, self._next_hold = True, 0.0, 0.0
        # In an outage every entry goes idle, and its owner must get the chance to hold it again.
        if self._recovering:
            self._adopt_from = monotonic() + self._timeout

    def _join_old_runs(self) -> None:
        """Read the index in which version 1 announced runs too, if Redis has one."""
        if len(self._groups) == 1 and self._redis.ask("EXISTS", self._keys.index(old_runs=True)):
            group = Group(self._redis, self._keys, self._name, self._note_loss, old_runs=True)
            group.join()
            self._groups.insert(0, group)

    def _note_loss(self, count: int) -> None:
        self.lost += count
        self._bus.note_loss(count)

    def _take(self, adopting: bool) -> int:
        """Claim new streams and return their number. `adopting` adds those of dead consumers."""
        count = 0
        for group in self._groups:
            if adopting and monotonic() >= self._adopt_from:
                for entry in group.take_abandoned(self._timeout):
                    self._add_claim(group, entry)
            is_idle = group is self._streams and not self._claims
            for entry in group.take_new(wait=_WAIT if is_idle else 0):
                self._add_claim(group, entry)
                count += 1
        return count

    def _add_claim(self, group: Group, entry: Entry) -> None:
        entry_id = entry[0]
        try:
            announcement = entries.read_announcement(entry, group.old_runs)
        except ValueError as error:
            logger.warning("passed over entry %s of the index: %s", entry_id.decode(), error)
            if not isinstance(error, entries.LaterVersionError):  # A later release can read it.
                self._handled[group].add(entry_id)
            return
        if announcement.is_within_run or announcement.token in self._published:
            self._handled[group].add(entry_id)
            return
        if announcement.token not in self._claims:
            self._claims[announcement.token] = _Claim(
                announcement,
                group,
                EntryReader(announcement.stream_id, is_run=announcement.is_run),
                PushFeed(announcement.stream_id, self._bus),
                Timer(self._timeout),
                expiry=entries.id_order(entry_id)[0] + announcement.keep,
            )
        self._claims[announcement.token].ids.add(entry_id)

    def _readable(self, taking: bool) -> list[_Claim]:
        """The claims to read now. Of logs that share an id, only the first may publish."""
        first: dict[str, _Claim] = {}
        for claim in self._claims.values():
            if taking or claim.has_begun:
                first.setdefault(claim.announcement.stream_id, claim)
        return [claim for claim in first.values() if not claim.held_back]

    def _read(self, claims: list[_Claim], wait: float) -> list[_Claim]:
        """Publish what has come. Returns the claims for which nothing had."""
        by_key = {self._keys.events(claim.announcement.token).encode(): claim for claim in claims}
        cursors = [claim.cursor for claim in claims]
        read = ("XREAD", "COUNT", max(10, _ROUND // len(claims)))
        reply = self._redis.ask(*read, *blocking(wait), "STREAMS", *by_key, *cursors)
        count = 0
        for key, found in reply or ():
            claim = by_key.pop(key)
            claim.silence.reset()
            count += len(found)
            for entry in found:
                if self._overdue.is_set or not (claim.has_begun or self._deadline == math.inf):
                    break
                claim.cursor = entry[0]
                try:
                    claim.waiting += filter(None, [claim.reader.read(entry)])
                except StreamError as failure:
                    self._fail(claim, failure)
                self._publish(claim)
                if claim.held_back or claim.feed.has_ended:
                    break
        self._behind = count >= _ROUND // 2 and len(self._claims) >= TAKE
        return list(by_key.values())

    def _check_producers(self, quiet: list[_Claim]) -> None:
        keys = [self._keys.heartbeat(claim.announcement.token) for claim in quiet]
        (seconds, _), heartbeats = succeeded(self._redis.exchange([("TIME",), ("MGET", *keys)]))
        for claim, heartbeat in zip(quiet, heartbeats, strict=True):
            if heartbeat == entries.ALIVE:
                claim.silence.reset()
            elif not claim.has_begun and int(seconds) * 1000 > claim.expiry:
                self._give_up(claim, "its events expired before they were read")
            elif claim.silence.has_run_out():
                self._give_up(claim, PRODUCER_GONE)

    def _give_up(self, claim: _Claim, reason: str) -> None:
        """End a stream, and note that in Redis: a producer that comes back then offers it again."""
        heartbeat, keep = (
            self._keys.heartbeat(claim.announcement.token),
            max(1, claim.announcement.keep),
        )
        mark = ("SET", heartbeat, entries.GIVEN_UP, "NX", "PX", keep)
        exists = ("EXISTS", self._keys.events(claim.announcement.token))
        _, pulse, has_events = succeeded(self._redis.exchange([mark, ("GET", heartbeat), exists]))
        if pulse != entries.ALIVE:
            claim.is_given_up = True
            claim.reader.has_gap |= not has_events
            self._fail(claim, claim.reader.unfinished(reason))
            self._publish(claim)

    def _mark_handled(self, claim: _Claim) -> None:
        if claim.reader.has_gap:
            self._note_loss(1)
        self._handled[claim.group] |= claim.ids
        self._claims.pop(claim.announcement.token, None)
        if not claim.is_given_up:
            self._published[claim.announcement.token] = None
            if len(self._published) > _REMEMBERED:
                self._published.popitem(last=False)
