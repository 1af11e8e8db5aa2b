"""One round of a durable consumer: take streams, read them, publish, acknowledge."""

import math
from collections import OrderedDict
from time import monotonic

import attrs

from llmevents.bus.bus import Bus
from llmevents.bus.queues import Stop
from llmevents.relay import entries
from llmevents.relay.entries import Entry, Keys, Notice
from llmevents.relay.group import TAKE, Group
from llmevents.relay.link import Link, blocking, log, succeeded
from llmevents.relay.track import BEGINNING, Patience, Track, truncated

_WAIT = 0.1  # For events. Then new streams, and `stop`, get their turn.
_ROUND = 5000  # Entries, shared out among the open streams.
_REMEMBERED = 100_000  # Finished runs, which a Redis that restarts from a snapshot offers again.


@attrs.define(eq=False)
class Claim:
    notice: Notice
    track: Track
    silence: Patience
    expiry: int  # The earliest at which its events can expire, in milliseconds by Redis's clock.
    ids: set[bytes] = attrs.Factory(set)

    @property
    def has_begun(self) -> bool:
        return self.track.fold.last is not None


class Consuming:
    def __init__(self, link: Link, keys: Keys, group: str, bus: Bus, timeout: float) -> None:
        self.claims: dict[str, Claim] = {}
        self.handled: set[bytes] = set()  # To be acknowledged.
        self.deadline = math.inf  # Once it is set, no more streams are begun.
        self._overdue = Stop()
        self._link = link
        self._keys = keys
        self._group = Group(link, keys.index, group)
        self._bus = bus
        self._timeout = timeout
        self._finished: OrderedDict[str, None] = OrderedDict()
        self._joined = False
        self._behind = False
        self._interval = min(1, timeout / 4)
        self._next_check = self._next_hold = self._adopt_from = 0.0
        self._recovering = False

    def step(self) -> bool:
        """True if there is more to do at once. A `LinkError` leaves it fit to be called again."""
        if not self._joined:
            self._join()
        self._hold()
        taking, checking = self.deadline == math.inf, monotonic() >= self._next_check
        if checking:
            self._next_check = monotonic() + self._interval
            self._group.report_losses()
        taken = self._take(adopting=checking) if taking and not self._behind else 0
        claims = self._in_turn(taking)
        quiet = self._read(claims, wait=0 if taken else _WAIT) if claims else []
        if checking and quiet:
            self._check_producers(quiet)
        self.acknowledge()
        return self._behind or taken >= TAKE

    def break_off(self) -> None:
        self._joined, self._recovering = False, True
        for claim in self.claims.values():
            claim.track.cursor = BEGINNING  # Redis may come back with other entry ids.
            claim.silence.reset()

    def acknowledge(self) -> None:
        if self.handled:
            for subscription in list(self._bus._subscriptions):
                for mailbox in subscription._mailboxes():
                    mailbox.wait(mailbox.mark(), on_progress=self._hold)
            self._group.acknowledge(self.handled)
            self.handled.clear()

    def release(self) -> None:
        self._group.release(self._ids())

    def _hold(self) -> None:
        """Show the group that this consumer is alive, so that no other takes its streams over.

        It is called whenever a subscriber has handled an event, since a round can take any time.
        For the same reason, this is where `deadline` is noticed.
        """
        now = monotonic()
        self._overdue.requested = now >= self.deadline
        if now >= self._next_hold:
            self._next_hold = now + self._interval
            self._group.hold(self._ids() | self.handled)

    def _publish(self, track: Track) -> None:
        while track.ready:
            for mailbox in track.publish_next()[1]:
                room = mailbox.mark(for_room=True)
                mailbox.wait(room, stop=self._overdue, on_progress=self._hold)
            self._hold()

    def _ids(self) -> set[bytes]:
        return {entry_id for claim in self.claims.values() for entry_id in claim.ids}

    def _join(self) -> None:
        self._group.join()
        self._joined, self._next_check, self._next_hold = True, 0.0, 0.0
        if self._recovering:  # In an outage every entry goes idle. Its owner must get there first.
            self._adopt_from = monotonic() + self._timeout

    def _take(self, adopting: bool) -> int:
        if adopting and monotonic() >= self._adopt_from:
            for entry in self._group.take_abandoned(self._timeout):
                self._claim(entry)
        taken = self._group.take_new(wait=0 if self.claims else _WAIT)
        for entry in taken:
            self._claim(entry)
        return len(taken)

    def _claim(self, entry: Entry) -> None:
        entry_id = entry[0]
        try:
            notice = entries.read_notice(entry)
        except ValueError as error:
            log.warning("passed over entry %s of the index: %s", entry_id.decode(), error)
            if not isinstance(error, entries.LaterVersionError):  # That is left for an upgrade.
                self.handled.add(entry_id)
            return
        if notice.run in self._finished:
            self.handled.add(entry_id)
            return
        if notice.run not in self.claims:
            track, silence = Track(notice.stream_id, self._bus), Patience(self._timeout)
            expiry = entries.id_order(entry_id)[0] + notice.keep
            self.claims[notice.run] = Claim(notice, track, silence, expiry)
        self.claims[notice.run].ids.add(entry_id)

    def _in_turn(self, taking: bool) -> list[Claim]:
        """Runs that share a stream id must not mingle on the bus."""
        first: dict[str, Claim] = {}
        for claim in self.claims.values():
            if taking or claim.has_begun:
                first.setdefault(claim.notice.stream_id, claim)
        return list(first.values())

    def _read(self, claims: list[Claim], wait: float) -> list[Claim]:
        """Publish what has come. Returns the claims for which nothing had."""
        by_key = {self._keys.events(claim.notice.run).encode(): claim for claim in claims}
        cursors = [claim.track.cursor for claim in claims]
        read = ("XREAD", "COUNT", max(10, _ROUND // len(claims)))
        reply = self._link.ask(*read, *blocking(wait), "STREAMS", *by_key, *cursors)
        count = 0
        for key, found in reply or ():
            claim = by_key.pop(key)
            claim.silence.reset()
            count += len(found)
            for entry in found:
                if self._overdue.requested or not (claim.has_begun or self.deadline == math.inf):
                    break
                claim.track.add(entry)
                self._publish(claim.track)
            if claim.track.fold.end:
                self._settle(claim)
                self._finished[claim.notice.run] = None
                if len(self._finished) > _REMEMBERED:
                    self._finished.popitem(last=False)
        self._behind = count >= _ROUND // 2 and len(self.claims) >= TAKE
        return list(by_key.values())

    def _check_producers(self, quiet: list[Claim]) -> None:
        keys = [self._keys.pulse(claim.notice.run) for claim in quiet]
        (seconds, _), pulses = succeeded(self._link.exchange([("TIME",), ("MGET", *keys)]))
        for claim, pulse in zip(quiet, pulses, strict=True):
            if pulse == entries.ALIVE:
                claim.silence.reset()
            elif not claim.has_begun and int(seconds) * 1000 > claim.expiry:
                self._give_up(claim, "its events expired before they were read")
            elif claim.silence.is_spent():
                self._give_up(claim, "its producer is gone, or Redis has lost the rest")

    def _give_up(self, claim: Claim, reason: str) -> None:
        """Leave a mark, at which a producer that does come back offers the stream again."""
        pulse, keep = self._keys.pulse(claim.notice.run), max(1, claim.notice.keep)
        mark = ("SET", pulse, entries.GIVEN_UP, "NX", "PX", keep)
        if succeeded(self._link.exchange([mark, ("GET", pulse)]))[1] != entries.ALIVE:
            claim.track.fail(truncated(reason))
            self._publish(claim.track)
            self._settle(claim)

    def _settle(self, claim: Claim) -> None:
        self.handled |= claim.ids
        del self.claims[claim.notice.run]
