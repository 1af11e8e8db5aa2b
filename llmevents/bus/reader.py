"""The pull side of a subscriber's queue: events for code that asks for them."""

from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from time import monotonic
from typing import Self

from llmevents.delivery import Delivery
from llmevents.system.threads import WAKE_INTERVAL, Latch
from llmevents.values.events import Event


class EventReader(Delivery):
    """A subscriber that you iterate over, with `for` or `async for`. `Bus.events` makes one.

    You can also subscribe one to a stream or a run. Its events wait in an ordinary queue, so a
    reader that falls behind slows the streams as any other subscriber does.

    Args:
        coalesce: As for `Delivery`.
        max_pending: As for `Delivery`.
    """

    def __init__(self, *, coalesce: bool = False, max_pending: int = 1000) -> None:
        super().__init__(coalesce=coalesce, max_pending=max_pending)
        self._callbacks: deque[Callable[[], None]] = deque()
        self._events: deque[Event] = deque()
        self._woken = Latch()
        self._is_finished = False

    @property
    def default_via(self) -> Self:
        """It is its own delivery."""
        return self

    @property
    def closed(self) -> bool:
        """Whether `close` has been called. Any thread may read it, so no thread's end closes it."""
        return self._closed

    @property
    def is_exhausted(self) -> bool:
        """Whether it is closed, or is finished and has had all its events taken."""
        return self._closed or (self._is_finished and not (self._events or self._callbacks))

    def on_any(self, event: Event) -> None:
        self._events.append(event)

    def schedule(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)
        self._woken.set()

    def finish(self) -> None:
        """Have iteration end after the events that have been published so far."""
        self._is_finished = True
        self._woken.set()

    def close(self) -> None:
        """Unsubscribe, drop what is waiting, and end iteration. Any thread may call it."""
        super().close()
        self._woken.set()

    def take(self, timeout: float | None = None) -> list[Event]:
        """Return the events that are waiting. If there are none, wait for up to `timeout`."""
        deadline = None if timeout is None else monotonic() + timeout
        while woken := self._must_wait():
            left = WAKE_INTERVAL if deadline is None else deadline - monotonic()
            if left <= 0:
                break
            woken.wait(min(left, WAKE_INTERVAL))
        return self._take_waiting()

    async def atake(self, timeout: float | None = None) -> list[Event]:
        """As `take`, in a task."""
        from llmevents.system.aio import wait_for_latch

        if woken := self._must_wait():
            await wait_for_latch(woken, timeout)
        return self._take_waiting()

    def __iter__(self) -> Iterator[Event]:
        while not self.is_exhausted:
            self._events.extend(self.take())
            while self._events and not self._closed:  # A loop that is left loses none.
                yield self._events.popleft()

    async def __aiter__(self) -> AsyncIterator[Event]:
        while not self.is_exhausted:
            self._events.extend(await self.atake())
            while self._events and not self._closed:
                yield self._events.popleft()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _must_wait(self) -> Latch | None:
        """The latch to wait on, if nothing is ready. It is made first, so no wake-up is missed."""
        woken = self._woken = Latch()
        return None if self._events or self._callbacks or self.is_exhausted else woken

    def _take_waiting(self) -> list[Event]:
        if self._callbacks:
            self._callbacks.popleft()()
        events = [self._events.popleft() for _ in range(len(self._events))]
        return [] if self._closed else events
