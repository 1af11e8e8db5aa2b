"""Follows one stream, or one run and all under it, from another process.

A follower is driven exactly as a `Stream` is, by the same `Driver`. Three parts differ: its source
reads entries from Redis, an `EntryReader` takes the place of the engine, and its channel takes the
events of a run's children too.

The source first waits for a key that says which log has the id. It then reads that log's
entries, and with them the producer's heartbeat, which tells a silent model from a dead producer.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from typing import Any

from llmevents.bus.bus import Bus, open_tree_channel
from llmevents.errors import ConfigError, check_seconds, check_type
from llmevents.events import Event
from llmevents.message import Message
from llmevents.outcome import ErrorKind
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
from llmevents.relay.reader import PRODUCER_GONE, EntryReader, unfinished
from llmevents.stream.source import AsyncSource, SyncSource
from llmevents.stream.stream import Driven, Driver

_ENTRIES_PER_READ = 500


class RedisFollower(Driven):
    """One relayed stream or run, from its start or a later place. It runs once, when driven.

    Drive it as you would a `Stream`: with `run()`, `for`, `async for` or `await`. Each publishes
    the events, and raises `StreamError` after the `message_end` of a stream that failed, whether
    at the provider or on its way here. It has one connection, and takes no thread.

    A follower of a run publishes everything under it too, and raises after a failed `run_end`.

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
        check_type("bus", bus, Bus | None, "a Bus, such as client.bus")
        self._server = Server(url)
        self._id = check_name("stream_id", stream_id)
        self._after = _as_seq(after)
        reader = EntryReader(self._id, self._after)
        self._driver = Driver(
            _RedisSource(self._server, reader, Keys(prefix), check_seconds("timeout", timeout)),
            reader,
            open_tree_channel(bus or Bus(), self._id),
            used_up="a RedisFollower runs once: make another, with after= to resume",
            raises_fatal=True,
        )

    def __repr__(self) -> str:
        return f"<RedisFollower of {self._id!r} from {self._server.name}>"

    @property
    def id(self) -> str:
        """The id of the stream or run that it follows."""
        return self._id

    @property
    def after(self) -> int | None:
        """The place after which it begins. `SSEBody` numbers a resumed run's events from there."""
        return None if self._after < 0 else self._after

    def run(self) -> Message:
        """Follow in this thread. Returns the whole message, even with `after`.

        For a run, that is its own last reply. It is `complete` only if the run ended as `ok`.
        """
        return self._driver.run()

    def cancel(self) -> None:
        """End this follower as `cancelled`, from any thread. The call or run itself goes on."""
        self._driver.cancel()

    def __iter__(self) -> Generator[Event, None, None]:
        yield from self._driver.iterate(self)

    def __aiter__(self) -> AsyncGenerator[Event, None]:
        return self._driver.aiterate(self)

    def __await__(self) -> Generator[Any, None, Message]:
        return self._arun().__await__()

    async def _arun(self) -> Message:
        async for _ in self:  # Unlike a `Stream`, it cannot be awaited a second time.
            pass
        return self._driver.result()


class _RedisSource(SyncSource, AsyncSource):
    """A source whose chunks are lists of Redis entries. It raises `Failure` when it gives up."""

    def __init__(self, server: Server, reader: EntryReader, keys: Keys, timeout: float) -> None:
        super().__init__()
        self._server = server
        self._reader = reader
        self._stream_id = reader.stream_id
        self._keys = keys
        self._timeout = timeout
        self._token: str | None = None
        self._cursor = BEGINNING
        self._latest_cursors = {False: BEGINNING, True: BEGINNING}  # By the key's `old_runs`.
        self._silence, self._outage = Timer(timeout), Timer(timeout)
        self._async_connection: AsyncConnection | None = None

    def open(self) -> Iterator[list[Entry]]:
        connection = Connection(self._server)
        try:
            while True:
                try:
                    replies = connection.exchange(self._commands(), self.interrupted)
                    yield self._read(succeeded(replies))
                except CommandError as error:
                    self._note_outage(error)
                    self.interrupted.wait(RETRY_DELAY)
                    yield []
        finally:
            connection.close()

    async def aopen(self) -> AsyncIterator[list[Entry]]:
        connection = self._async_connection = AsyncConnection(self._server)
        while True:
            try:
                yield self._read(succeeded(await connection.exchange(self._commands())))
            except CommandError as error:
                self._note_outage(error)
                await asyncio.sleep(RETRY_DELAY)

    async def aclose(self) -> None:
        if self._async_connection:
            await self._async_connection.close()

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
            raise unfinished(PRODUCER_GONE)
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
            raise unfinished(detail, ErrorKind.TIMEOUT)

    def _note_outage(self, error: CommandError) -> None:
        # The producer needs time to reconnect too, and Redis may come back with other entry ids.
        self._silence.reset()
        self._cursor = BEGINNING
        self._latest_cursors = dict.fromkeys(self._latest_cursors, BEGINNING)
        if error.permanent or self._outage.has_run_out():
            raise unfinished(str(error), ErrorKind.AUTH if error.denied else ErrorKind.CONNECTION)


def _as_seq(after: int | str | None) -> int:
    if after is None or after == "":
        return -1
    if isinstance(after, str) and after.isdecimal() and len(after) < 19:
        return int(after)
    if type(after) is not int or after < 0:
        raise ConfigError(f"after must be the seq of an event, not {after!r:.40}")
    return after
