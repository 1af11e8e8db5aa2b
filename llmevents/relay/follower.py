"""Follows one stream, or one run and all under it, from another process.

It first waits for a key that says which log has the id. It then reads that log's
entries, and with them the producer's heartbeat, which tells a silent model from a dead producer.
"""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from typing import Any

from llmevents import Bus, ConfigError, ErrorKind, Event, Feed, StreamError
from llmevents.helpers import check_seconds
from llmevents.relay.connection import (
    MAX_BLOCK,
    RETRY_DELAY,
    AsyncConnection,
    Command,
    CommandError,
    Connection,
    Server,
    Timer,
    blocking,
    succeeded,
)
from llmevents.relay.entries import ALIVE, BEGINNING, Entry, Keys, check_name, latest_announcement
from llmevents.relay.reader import PRODUCER_GONE, EntryReader
from llmevents.system.threads import Latch

_ENTRIES_PER_READ = 500


class RedisFollower(Feed):
    """One relayed stream or run, from its start or a later place. It runs once, when driven.

    Drive it as you would a `Stream`: with `run()`, `for`, `async for` or `await`. Each publishes
    the events, and raises `StreamError` after the `message_end` of a stream that failed, whether
    at the provider or on its way here. It has one connection, and takes no thread.

    A follower of a run publishes everything under it too, and raises after a failed `run_end`.

    If an id is used again, it takes the latest call. If it never finds its id, it publishes an
    empty stream, even for a run. A child that outlives its run ends there with an error, except for
    a follower of its own id.

    Args:
        url: As for `RedisPublisher`.
        stream_id: The stream or the run, which need not have begun.
        after: The last `seq` that the reader has had. A `Last-Event-ID` header will do as it is.
            For a run it is the number of events that the reader has had, of any id, minus one.
        bus: Where to publish.
        prefix: The same as the publisher's.
        timeout: Seconds to wait for a stream to appear, for a producer whose heartbeats have
            stopped, or for Redis to come back. A silent model is waited for without limit.
    """

    def __init__(
        self,
        url: str,
        stream_id: str,
        *,
        after: int | str | None = None,
        bus: Bus | None = None,
        prefix: str = "llmevents",
        timeout: float = 15,
    ) -> None:
        self._server = Server(url)
        stream_id, place = check_name("stream_id", stream_id), _as_seq(after)
        log = _RedisLog(self._server, stream_id, Keys(prefix), check_seconds("timeout", timeout))
        super().__init__(stream_id, log.read, log.aread, bus=bus, after=place)

    def __repr__(self) -> str:
        return f"<RedisFollower of {self.id!r} from {self._server.name}>"


class _RedisLog:
    """Reads one id's latest log. It raises `StreamError` when it gives up."""

    def __init__(self, server: Server, stream_id: str, keys: Keys, timeout: float) -> None:
        self._server = server
        self._reader = EntryReader(stream_id)
        self._stream_id = stream_id
        self._keys = keys
        self._timeout = timeout
        self._token: str | None = None
        self._cursor = BEGINNING
        self._latest_cursors = {False: BEGINNING, True: BEGINNING}  # By the key's `old_runs`.
        self._silence, self._outage = Timer(timeout), Timer(timeout)

    def read(self, stop: Latch) -> Iterator[list[Event]]:
        connection = Connection(self._server)
        try:
            while True:
                try:
                    replies = succeeded(connection.exchange(self._commands(), stop))
                except CommandError as error:
                    yield from self._events(error)
                    stop.wait(RETRY_DELAY)
                else:
                    yield from self._events(replies)
        finally:
            connection.close()

    async def aread(self) -> AsyncGenerator[list[Event], None]:
        connection = AsyncConnection(self._server)
        try:
            while True:
                try:
                    replies: list[Any] | CommandError = succeeded(
                        await connection.exchange(self._commands())
                    )
                except CommandError as error:
                    replies = error
                for events in self._events(replies):
                    yield events
                if isinstance(replies, CommandError):
                    await asyncio.sleep(RETRY_DELAY)
        finally:
            await connection.close()

    def _events(self, replies: list[Any] | CommandError) -> Iterator[list[Event]]:
        """Yield the events that have come, and then raise if the log has broken off."""
        events: list[Event] = []
        try:
            if isinstance(replies, CommandError):
                self._note_outage(replies)
            else:
                for entry in self._read(replies):
                    if event := self._reader.read(entry):
                        events.append(event)
        except StreamError:
            yield events + self._reader.missing_start()
            raise
        yield events

    def _commands(self) -> list[Command]:
        block = blocking(min(MAX_BLOCK, self._timeout / 4))
        read, keys = ("XREAD", "COUNT", _ENTRIES_PER_READ, *block, "STREAMS"), self._keys
        if self._token is None:
            latest = [keys.latest(self._stream_id, old) for old in self._latest_cursors]
            return [(*read, *latest, *self._latest_cursors.values())]
        return [
            (*read, keys.events(self._token), self._cursor),
            ("GET", keys.heartbeat(self._token)),
        ]

    def _read(self, replies: list[Any]) -> list[Entry]:
        self._outage.reset()
        if self._token is None:
            self._find_log(dict(replies[0] or ()))
            return []
        entries: list[Entry] = replies[0][0][1] if replies[0] else []
        if entries:
            self._cursor = entries[-1][0]
        if entries or replies[1] == ALIVE:
            self._silence.reset()
        elif self._silence.has_run_out():
            raise self._reader.unfinished(PRODUCER_GONE)
        return entries

    def _find_log(self, announcements: dict[bytes, list[Entry]]) -> None:
        found = []
        for old in self._latest_cursors:
            for entry in announcements.get(self._keys.latest(self._stream_id, old).encode(), ()):
                self._latest_cursors[old] = entry[0]
                found.append((entry, old))
        if announcement := latest_announcement(self._stream_id, found):
            self._token, self._reader.is_run = announcement.token, announcement.is_run
            self._silence.reset()
        elif self._silence.has_run_out():
            detail = (
                f"Redis had no stream {self._stream_id!r:.100} for {self._timeout} s: "
                "it has not begun, has expired, or has another prefix"
            )
            raise self._reader.unfinished(detail, ErrorKind.TIMEOUT)

    def _note_outage(self, error: CommandError) -> None:
        # The producer needs time to reconnect too, and Redis may come back with other entry ids.
        self._silence.reset()
        self._cursor = BEGINNING
        self._latest_cursors = dict.fromkeys(self._latest_cursors, BEGINNING)
        if error.permanent or self._outage.has_run_out():
            raise self._reader.unfinished(
                str(error), ErrorKind.AUTH if error.denied else ErrorKind.CONNECTION
            )


def _as_seq(after: int | str | None) -> int | None:
    if after is None or after == "":
        return None
    if isinstance(after, str) and after.isdecimal() and len(after) < 19:
        return int(after)
    if type(after) is not int or after < 0:
        raise ConfigError(f"after must be the seq of an event, not {after!r:.40}")
    return after
