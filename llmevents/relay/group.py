"""The commands for a Redis consumer group on an index, whose entries are whole streams or runs."""

from collections.abc import Callable, Collection

from llmevents.relay.connection import CommandError, Connection, blocking, logger
from llmevents.relay.entries import Entry, Keys, id_order, previous_id

TAKE = 100  # One read takes at most this many new entries.
# All members share one name. What shows that an entry has an owner is that it is kept from going
# idle, so a dead member leaves nothing to be cleared away.
_MEMBER = "member"
_LONG_AGO = 10**10  # An entry that has been idle for this many milliseconds is taken over at once.


class Group:
    """One consumer's commands for one index.

    Args:
        on_loss: Called with the number of streams that are gone unread, or 1 if that is not known.
        old_runs: The index is the one in which version 1 announced runs.
    """

    def __init__(
        self,
        connection: Connection,
        keys: Keys,
        name: str,
        on_loss: Callable[[int], None],
        *,
        old_runs: bool = False,
    ) -> None:
        self.old_runs = old_runs
        self._on_loss = on_loss
        self._redis = connection
        self._index = keys.index(old_runs)
        self._name = name
        self._joined = False
        self._scanned = b"0-0"
        self._reported = (0, 0)
        self._furthest = (0, 0)

    def join(self) -> None:
        start = "-".join(map(str, self._last_trimmed()))
        try:
            self._redis.ask("XGROUP", "CREATE", self._index, self._name, start, "MKSTREAM")
        except CommandError as error:
            if "BUSYGROUP" not in str(error):
                raise
        else:
            self._furthest = (0, 0)
            if self._joined:
                logger.error(
                    "Redis has lost group %r. Any streams that it had not read are lost", self._name
                )
                self._on_loss(1)
            else:
                logger.warning(
                    "group %r is new to Redis: it begins at the oldest stream", self._name
                )
        self._joined = True

    def report_losses(self) -> None:
        """Count streams that were lost whole. With no ids, no error can be published for them."""
        trimmed, place = self._last_trimmed(), self._place()
        if place < self._furthest:
            self._furthest = place
            logger.error(
                "Redis has gone back to an earlier state. "
                "Any later streams that group %r had not read are lost",
                self._name,
            )
            self._on_loss(1)
        if (known := max(place, self._reported)) < trimmed:
            self._reported = trimmed
            logger.error(
                "group %r fell so far behind that the streams after entry %d-%d, up to %d-%d, "
                "were trimmed away unread",
                *(self._name, *place, *trimmed),
            )
            # The ids count the entries from 0, except where an earlier release has written them.
            self._on_loss(max(1, trimmed[1] - known[1] + (known == (0, 0))))

    def take_new(self, wait: float) -> list[Entry]:
        read = ("XREADGROUP", "GROUP", self._name, _MEMBER, "COUNT", TAKE)
        reply = self._redis.ask(*read, *blocking(wait), "STREAMS", self._index, ">")
        taken: list[Entry] = reply[0][1] if reply else []
        if taken:
            self._furthest = id_order(taken[-1][0])
        return taken

    def take_abandoned(self, seconds: float) -> list[Entry]:
        self._scanned, entries, *trimmed = self._redis.ask(
            *("XAUTOCLAIM", self._index, self._name, _MEMBER, round(seconds * 1000)),
            *(self._scanned, "COUNT", 10 * TAKE),
        )
        if any(trimmed):
            logger.error(
                "%d stream(s) were trimmed away before group %r had finished them",
                *(len(trimmed[0]), self._name),
            )
            self._on_loss(len(trimmed[0]))
        return [entry for entry in entries if entry]

    def hold(self, ids: Collection[bytes]) -> None:
        """Reset the entries' idle time, so that no other consumer takes them over."""
        self._set_idle(ids, 0)

    def release(self, ids: Collection[bytes]) -> None:
        """Let another consumer take the entries over at once."""
        self._set_idle(ids, _LONG_AGO)

    def acknowledge(self, ids: Collection[bytes]) -> None:
        if ids:
            self._redis.ask("XACK", self._index, self._name, *ids)

    def _last_trimmed(self) -> tuple[int, int]:
        first = self._redis.ask("XRANGE", self._index, "-", "+", "COUNT", 1)
        return previous_id(first[0]) if first else (0, 0)

    def _place(self) -> tuple[int, int]:
        for values in self._redis.ask("XINFO", "GROUPS", self._index):
            group: dict[bytes, bytes] = dict(zip(values[::2], values[1::2], strict=True))
            if group[b"name"] == self._name.encode():
                return id_order(group[b"last-delivered-id"])
        raise CommandError(f"Redis has no group {self._name!r}")

    def _set_idle(self, ids: Collection[bytes], idle: int) -> None:
        if ids:
            claim = ("XCLAIM", self._index, self._name, _MEMBER, 0)
            self._redis.ask(*claim, *ids, "IDLE", idle, "JUSTID")
