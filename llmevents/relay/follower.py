"""Follows one stream from another process."""

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Generator, Iterator
from typing import Any

from llmevents.bus.bus import Bus, subscriber_error
from llmevents.bus.queues import Mailbox, Stop
from llmevents.errors import ConfigError, StreamError, check_seconds
from llmevents.events import Event
from llmevents.masking import Masker
from llmevents.message import Message
from llmevents.process import on_fork
from llmevents.relay.entries import Keys, check_name
from llmevents.relay.following import Following
from llmevents.relay.link import (
    RETRY_DELAY,
    AsyncLink,
    Link,
    LinkError,
    Server,
    succeeded,
)
from llmevents.relay.track import Track
from llmevents.stream.on_loop import reach, threadsafe, work_off
from llmevents.stream.stream import is_stopping
from llmevents.threads import CleanUp


class RedisFollower:
    """One relayed stream, from its start or after a `seq`. It runs once, and only when driven.

    Drive it as you would a `Stream`: with `run()`, `for`, `async for` or `await`. Each publishes
    the events, and raises `StreamError` after the `message_end` of a stream that failed, whether
    at the provider or on its way here. It has one connection, and takes no thread.

    Args:
        url: As for `RedisPublisher`.
        stream_id: The stream, which need not have begun.
        after: The last `seq` that the reader has had. A `Last-Event-ID` header will do as it is.
        bus: Where to publish.
        prefix: The publisher's.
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
        self._bus = bus or Bus()
        self._track = Track(check_name("stream_id", stream_id), self._bus, _as_seq(after))
        self._following = Following(self._track, Keys(prefix), check_seconds("timeout", timeout))
        self._claim = threading.Lock()
        self._stop = Stop()
        on_fork(self, RedisFollower._after_fork)

    def __repr__(self) -> str:
        return f"<RedisFollower of {self._track.stream_id!r} from {self._server.name}>"

    def run(self) -> Message:
        """Follow in this thread. Returns the whole message, even with `after`."""
        deque(self, maxlen=0)
        return self._result()

    def cancel(self) -> None:
        """End this follower as `cancelled`, from any thread. The model call itself goes on."""
        self._stop.requested = True
        if wake := self._stop.wake:
            wake()

    def __iter__(self) -> Generator[Event, None, None]:
        with self._driving(), contextlib.closing(Link(self._server)) as link:
            while True:
                for event, full in self._publish_unread():
                    yield event
                    for mailbox in full:
                        mailbox.wait(mailbox.mark(for_room=True), stop=self._stop)
                if self._track.fold.end:
                    break
                self._fetch(link)
        self._result()

    async def __aiter__(self) -> AsyncGenerator[Event, None]:
        link = AsyncLink(self._server)
        try:
            with self._driving():
                while True:
                    for event, full in self._publish_unread():
                        yield event
                        for mailbox in full:
                            await reach(mailbox, mailbox.mark(for_room=True), self._stop)
                    if self._track.fold.end:
                        break
                    await self._afetch_unless_cancelled(link)
        except asyncio.CancelledError:
            await work_off(self._bus._async_backlog(), hurried=True)
            raise
        finally:
            await link.close()
        await work_off(self._bus._async_backlog(), hurried=False)
        self._result()

    def __await__(self) -> Generator[Any, None, Message]:
        return self._arun().__await__()

    async def _arun(self) -> Message:
        async for _ in self:
            pass
        return self._result()

    def _after_fork(self) -> None:
        if self._claim.locked():  # The parent goes on with it, and tells the subscribers.
            self._track.disown()
            self._stop = Stop(requested=True)

    def _result(self) -> Message:
        message = self._track.fold.message()
        if message.error:
            raise StreamError(message.error, message)
        return message

    @contextlib.contextmanager
    def _driving(self) -> Iterator[None]:
        if not self._claim.acquire(blocking=False):
            raise RuntimeError("a RedisFollower runs once: make another, with after= to resume")
        clean_up = CleanUp()
        try:
            yield
        except Exception as error:
            self._track.abandon(Masker().error(subscriber_error(error)), "subscriber_error")
            raise
        except BaseException:  # Ctrl-C, a cancelled task, or a loop that was left early.
            clean_up.run(lambda: self._track.abandon(None, "cancelled"))
            raise

    def _publish_unread(self) -> Iterator[tuple[Event, list[Mailbox]]]:
        track, unread = self._track, self._following.unread
        while True:
            if track.ready:
                yield track.publish_next()
            elif self._stop.requested and not track.fold.end:
                track.close(None, "cancelled")
            elif unread:
                track.add(unread.popleft())
            else:
                return

    def _fetch(self, link: Link) -> None:
        following = self._following
        try:
            replies = link.exchange(following.commands(), unless=lambda: self._stop.requested)
            following.absorb(succeeded(replies))
        except LinkError as error:
            if not self._stop.requested:
                following.break_off(error)
                time.sleep(RETRY_DELAY)

    async def _afetch(self, link: AsyncLink) -> None:
        following = self._following
        try:
            following.absorb(succeeded(await link.exchange(following.commands())))
        except LinkError as error:
            following.break_off(error)
            await asyncio.sleep(RETRY_DELAY)

    async def _afetch_unless_cancelled(self, link: AsyncLink) -> None:
        fetching = asyncio.create_task(self._afetch(link))
        self._stop.wake = threadsafe(asyncio.get_running_loop(), fetching.cancel)
        try:
            if not self._stop.requested:
                await asyncio.wait([fetching])
        finally:
            fetching.cancel()
        if not self._stop.requested:
            fetching.result()


@is_stopping.register
def _(follower: RedisFollower) -> bool:
    return follower._stop.requested


def _as_seq(after: int | str | None) -> int:
    if after is None or after == "":
        return -1
    if isinstance(after, str) and after.isdecimal() and len(after) < 19:
        return int(after)
    if type(after) is not int or after < 0:
        raise ConfigError(f"after must be the seq of an event, not {after!r:.40}")
    return after
