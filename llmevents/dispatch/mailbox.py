"""The queue between the streams and one subscriber that runs elsewhere."""

import atexit
import contextvars
import inspect
import math
import threading
import weakref
from collections import deque
from collections.abc import Awaitable, Callable
from time import monotonic, sleep
from typing import Any

import attrs

from llmevents.delivery import Delivery, ThreadDelivery, running_loop
from llmevents.events import Delta, Event, MessageEnd

Handler = Callable[[Any], object]

# A toolkit can vanish without a word, so waiters look at `Delivery.closed` this often.
RECHECK = 0.1
_TIME_SLICE = 0.01  # Then the toolkit, and other subscribers on that thread, get a turn.

# A toolkit gives up the GIL at each call, and in a burst would wait 5 ms each time to get it back.
_BREATHE_EVERY = 16  # Events.

# The handlers that this code was called or started from: each one's mailbox, and its place in it.
_inside: contextvars.ContextVar[tuple[tuple["Mailbox", int], ...]] = contextvars.ContextVar(
    "inside", default=()
)
_tasks: set[object] = set()  # An event loop holds its tasks weakly.
_on_workers: set["weakref.ref[Mailbox]"] = set()


def running_handlers() -> list[tuple["Mailbox", int]]:
    return [(mailbox, place) for mailbox, place in _inside.get() if mailbox._handled == place]


def backlog_to_await(mailboxes: list["Mailbox"]) -> dict["Mailbox", int]:
    """The marks that a stream which has just ended should wait for.

    One that a queued handler is waiting for must wait for no mailbox, or they could deadlock. It
    leaves its marks to whoever waits for that handler.
    """
    marks, running = {mailbox: mailbox.mark() for mailbox in mailboxes}, running_handlers()
    for mailbox, _ in running:
        mailbox.inherited.update(marks)
    return {} if running else marks


@attrs.define
class _Letter:
    handler: Handler
    event: Event
    deltas: list[str] | None = None

    def open(self) -> Event:
        if self.deltas and isinstance(self.event, Delta):
            return attrs.evolve(self.event, delta="".join(self.deltas))
        return self.event


class Mailbox:
    """`put` never blocks. A publisher that finds the mailbox full waits between events."""

    def __init__(self, delivery: Delivery, report: Callable[[Exception, Event], None]) -> None:
        self.delivery = delivery
        self.inherited: dict[Mailbox, int] = {}  # The marks of streams that its handlers ran.
        self._report = report
        self._lock = threading.Lock()
        self._letters: deque[_Letter] = deque()
        self._growing: dict[tuple[str, int, int], _Letter] = {}
        self._scheduled = False
        self._busy = False
        self._posted = 0
        self._handled = 0
        self._waiters: list[tuple[int, Callable[[], object]]] = []
        if isinstance(delivery, ThreadDelivery):
            _on_workers.add(weakref.ref(self, _on_workers.discard))

    def put(self, handler: Handler, event: Event) -> bool:
        """Queue an event. True if the mailbox is now full."""
        coalesce = self.delivery.coalesce
        if coalesce and event.seq % _BREATHE_EVERY == _BREATHE_EVERY - 1 and self._scheduled:
            sleep(0)
        letter = _Letter(handler, event)
        with self._lock:
            if coalesce and isinstance(event, Delta):
                first = self._growing.setdefault(_key(handler, event), letter)
                if first is not letter and isinstance(first.event, Delta):
                    first.deltas = first.deltas or [first.event.delta]
                    first.deltas.append(event.delta)
                    return False
            elif self._growing and isinstance(event, MessageEnd):  # Its id may be used again.
                self._growing = {k: v for k, v in self._growing.items() if k[0] != event.stream_id}
            self._letters.append(letter)
            self._posted += 1
            wake, self._scheduled = not self._scheduled, True
        if wake:
            self._schedule()
        full = not coalesce and len(self._letters) >= self.delivery.max_pending
        return full and not running_handlers()  # See `backlog_to_await`.

    def mark(self, *, for_room: bool = False) -> int:
        """What to wait for: all that is queued, or enough of it to make room."""
        return self._posted - (self.delivery.max_pending // 2 if for_room else 0)

    def reached(self, mark: int) -> bool:
        return self._handled >= mark or self.delivery.closed

    def call_at(self, mark: int, wake: Callable[[], object]) -> None:
        with self._lock:
            if self._handled < mark:
                self._waiters.append((mark, wake))
                return
        wake()

    def wait(self, mark: int, timeout: float | None = None, stop: "Stop | None" = None) -> bool:
        """Block until `mark`. On the delivery's own thread, do the work instead."""
        deadline = math.inf if timeout is None else monotonic() + timeout
        if self.delivery._is_current():
            self._handle_letters(deadline, mark, stop)
            return self._handled >= mark
        if self.delivery._waits_for_caller():
            return self._handled >= mark
        woken = threading.Event()
        self.call_at(mark, woken.set)
        if stop:
            stop.wake = woken.set
        while not (self.reached(mark) or (stop and stop.requested) or monotonic() >= deadline):
            woken.wait(min(RECHECK, deadline - monotonic()))
        with self._lock:
            self._waiters = [waiter for waiter in self._waiters if waiter[1] != woken.set]
        return self._handled >= mark

    def _schedule(self) -> None:
        try:
            self.delivery.schedule(self._drain)
        except RuntimeError:
            self.delivery.close()

    def _drain(self) -> None:
        self._handle_letters(monotonic() + _TIME_SLICE)

    def _handle_letters(
        self, deadline: float, mark: float = math.inf, stop: "Stop | None" = None
    ) -> None:
        while letter := self._take():
            event = letter.open()
            token = _inside.set((*running_handlers(), (self, self._handled)))
            awaited = False
            try:
                result = letter.handler(event)
                awaited = inspect.iscoroutine(result) and self._await(result, event)
            except Exception as error:
                self._report(error, event)
            except BaseException:
                self._schedule()
                raise
            finally:
                _inside.reset(token)
                if not awaited:
                    self._finish_letter()
            if awaited:
                return
            enough = self._handled >= mark or (stop and stop.requested) or monotonic() > deadline
            if self._letters and enough:
                self._schedule()
                return

    def _take(self) -> _Letter | None:
        with self._lock:
            if self._busy:
                return None
            if not self._letters or self.delivery.closed:
                self._letters.clear()
                self._growing.clear()
                self._scheduled = False
                return None
            self._busy = True
            letter = self._letters.popleft()
            if self._growing and isinstance(letter.event, Delta):
                key = _key(letter.handler, letter.event)
                if self._growing.get(key) is letter:
                    del self._growing[key]
            return letter

    def _finish_letter(self) -> None:
        with self._lock:
            self._busy = False
            self._handled += 1
            due = [waiter for waiter in self._waiters if waiter[0] <= self._handled]
            for waiter in due:
                self._waiters.remove(waiter)
        for _, wake in due:
            wake()

    def _await(self, coroutine: Any, event: Event) -> bool:
        """The next letter waits until this handler's task is done."""
        loop = running_loop()
        if loop is None:
            coroutine.close()
            raise RuntimeError("an async handler needs a delivery that runs on an event loop")
        outside = contextvars.copy_context()
        outside.run(_inside.set, _inside.get()[:-1])
        task = loop.create_task(self._guard(coroutine, event))
        _tasks.add(task)

        def resume(task: Any) -> None:
            _tasks.discard(task)
            coroutine.close()  # In case the task was cancelled before it began.
            self._finish_letter()
            if task.cancelling():  # Most likely the loop is closing, and would drop the next task.
                loop.call_later(RECHECK, self._drain)
            else:
                self._drain()

        task.add_done_callback(resume, context=outside)
        return True

    async def _guard(self, coroutine: Awaitable[object], event: Event) -> None:
        try:
            await coroutine
        except Exception as error:
            self._report(error, event)


@attrs.define
class Stop:
    """Lets another thread end a wait: set `requested`, then call `wake`."""

    requested: bool = False
    wake: Callable[[], object] | None = None


@atexit.register
def _drain_workers() -> None:
    """Registered before the hook that closes background streams, so it runs after that."""
    for reference in list(_on_workers):
        if mailbox := reference():
            mailbox.wait(mailbox.mark())


def _key(handler: Handler, event: Delta) -> tuple[str, int, int]:
    return event.stream_id, event.block, id(handler)
