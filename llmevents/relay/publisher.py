"""The subscriber that writes events to Redis."""

from typing import Self

from llmevents import Event, ToolRunStart
from llmevents import events as ev
from llmevents.helpers import check_count, check_seconds
from llmevents.relay.connection import RelayError, Server, logger
from llmevents.relay.entries import Keys
from llmevents.relay.sender import CLOSE_TIMEOUT, Sender, Settings
from llmevents.system.process import check_for_fork, on_fork


class RedisPublisher:
    """A subscriber that writes events to Redis from a thread of its own.

    It never waits for Redis, unless it is subscribed with `critical=True`. Then a call, run or tool
    that Redis has not taken within two seconds is stopped.

    Threads may share it, and a forked child gets a buffer and a connection of its own. Whoever can
    read that Redis can read every request and reply.

    When its buffer is full, it first drops its copies of what Redis has. If an event still does not
    fit, that stream is cut off, and the handler raises `RelayError` once. A further 1 MiB is
    allowed for telling readers of cuts, beyond which a new stream leaves no trace. The calls of a
    run that was cut reach consumers by themselves.

    Args:
        url: As for redis-py: `redis://`, `rediss://` or `unix://`.
        prefix: The beginning of every key. Followers and consumers need the same one.
        retention: Seconds for which a stream is kept after it ends.
        max_buffer: Bytes of events to hold while Redis is slow or away.
        heartbeat: Seconds between the writes that show that a silent stream's producer is alive.
    """

    def __init__(
        self,
        url: str,
        *,
        prefix: str = "llmevents",
        retention: float = 3600,
        max_buffer: int = 64 << 20,
        heartbeat: float = 1,
    ) -> None:
        check_count("max_buffer", max_buffer)
        check_seconds("heartbeat", heartbeat)
        check_seconds("retention", retention, least=2 * heartbeat)
        self._settings = Settings(Server(url), Keys(prefix), retention, heartbeat, max_buffer)
        self._new_sender()
        on_fork(self, RedisPublisher._new_sender)

    def __repr__(self) -> str:
        return f"<RedisPublisher to {self._settings.server.name}>"

    def on_any(self, event: Event) -> None:
        """Queue an event.

        Raises:
            RelayError: Once for a stream or run that cannot be relayed whole, as when the buffer
                is full. Its followers get closing events and an error.
        """
        self._sender.add(event)

    def confirm_event(self, event: Event) -> None:
        """Wait until Redis has a start or an end. The bus calls this if the publisher is critical.

        Raises:
            RelayError: Redis has not taken the event in time.
        """
        if isinstance(event, ev.Start | ToolRunStart | ev.ApprovalEnd | ev.End):
            self._sender.confirm(event.stream_id)

    def close(self, timeout: float = CLOSE_TIMEOUT) -> None:
        """Send what is queued, and end unfinished streams for their followers. Also runs at exit.

        Raises:
            RelayError: Redis refuses what is queued, or had not taken it after `timeout` seconds.
        """
        check_for_fork()
        self._sender.close(check_seconds("timeout", timeout, least=0))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exc_type: type[BaseException] | None, *exc_info: object) -> None:
        try:
            self.close()
        except RelayError as error:
            if exc_type is None:
                raise
            logger.error("%s", error)  # It must not hide the exception that is on its way.

    def _new_sender(self) -> None:
        """Threads do not survive a fork, and the parent's events are the parent's to send."""
        self._sender = Sender(self._settings)
