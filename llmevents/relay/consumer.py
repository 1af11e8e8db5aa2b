"""Follows every stream, durably."""

import contextlib
import math
import threading
from time import monotonic, sleep

from llmevents.bus.bus import Bus
from llmevents.errors import ConfigError, check_seconds
from llmevents.process import on_fork
from llmevents.relay.consuming import Consuming
from llmevents.relay.entries import Keys, check_name
from llmevents.relay.link import (
    RETRY_DELAY,
    Link,
    LinkError,
    Outage,
    RelayError,
    Server,
)
from llmevents.relay.track import truncated

_LINGER = 0.01  # Between reads, each of which names every open stream.
_STOPPED = truncated("the consumer stopped. The stream will be published again from its start")


class RedisConsumer:
    """Publishes every relayed stream on a bus, and remembers in Redis which ones it has finished.

    A stream is acknowledged once the bus's subscribers have handled its `message_end`. One that
    was not, as after a crash, is published again from its `message_start`.

    Args:
        url: As for `RedisPublisher`.
        group: Each group gets every stream. The consumers of one group share them, a whole
            stream at a time. A new group begins at the oldest that Redis has.
        bus: Where to publish. Subscribe with `critical=True` what must not miss a stream.
        prefix: The publisher's.
        timeout: Seconds to wait for a producer whose heartbeats have stopped, and before taking
            over the streams of a consumer that has died.
    """

    def __init__(
        self, url: str, group: str, *, bus: Bus, prefix: str = "llmevents", timeout: float = 15
    ) -> None:
        if not isinstance(bus, Bus):
            raise ConfigError(f"bus must be a Bus, not {type(bus).__name__}")
        self._server = Server(url)
        self._group = check_name("group", group)
        self._link = Link(self._server)
        check_seconds("timeout", timeout)
        self._work = Consuming(self._link, Keys(prefix), self._group, bus, timeout)
        self._claim = threading.Lock()
        on_fork(self, RedisConsumer._after_fork)

    def __repr__(self) -> str:
        return f"<RedisConsumer in group {self._group!r} of {self._server.name}>"

    def run(self) -> None:
        """Consume in this thread until `stop()`, waiting for Redis whenever it is away.

        However it ends, the streams that are open get their closing events first. An exception of
        a critical subscriber is raised from here, and its stream is not acknowledged.

        Raises:
            RelayError: Redis refuses the password or a command.
        """
        if not self._claim.acquire(blocking=False):
            raise RuntimeError("a RedisConsumer runs once: make another, with the same group")
        try:
            self._consume()
        finally:
            with contextlib.closing(self._link):
                self._leave()

    def stop(self, timeout: float = 10) -> None:
        """Take no more streams, and give the open ones `timeout` seconds to end.

        It does not wait, and is safe from any thread, subscriber or signal handler.
        """
        check_seconds("timeout", timeout, least=0)
        self._work.deadline = min(self._work.deadline, monotonic() + timeout)

    def _after_fork(self) -> None:
        """A child, which a subscriber may have forked, must not close or release those streams."""
        if self._claim.locked():
            work = self._work
            work.claims, work.handled, work.deadline = {}, set(), 0.0
            self._link.close()  # In a child, redis-py closes only its own copy of the socket.

    def _consume(self) -> None:
        outage = Outage()
        while self._goes_on():
            try:
                more = self._work.step()
            except LinkError as error:
                if error.lasting:
                    raise RelayError(str(error)) from None
                outage.note(error)
                self._link.close()  # After a failover, the name may lead to another server.
                self._work.break_off()
                sleep(RETRY_DELAY)
            else:
                outage.end()
                sleep(0 if more else _LINGER)

    def _goes_on(self) -> bool:
        work = self._work
        if work.deadline == math.inf:
            return True
        has_work = work.handled or any(claim.has_begun for claim in work.claims.values())
        return bool(has_work) and monotonic() < work.deadline

    def _leave(self) -> None:
        for claim in self._work.claims.values():
            if claim.has_begun:
                claim.track.abandon(_STOPPED, "unfinished")
        with contextlib.suppress(LinkError):  # The next consumer then repeats more, or later.
            self._work.acknowledge()
            self._work.release()
