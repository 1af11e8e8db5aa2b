"""The queue between the streams and one subscriber that runs elsewhere."""

import contextvars
import inspect
import math
import operator
import threading
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from itertools import compress
from time import monotonic, sleep
from typing import Any

import attrs

from llmevents.delivery import Delivery, ThreadDelivery, forget_finished_sync_thread, running_loop
from llmevents.events import Delta, Event, MessageEnd
from llmevents.process import ExitStep, at_exit, on_fork
from llmevents.threads import Latch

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


@attrs.define(eq=False)
class Letter:
    handler: Handler
    event: Event
    deltas: list[str] | None = None
    # A flag, as an iterator of one item, so that the very call which queues the letter clears it.
    unqueued: Iterator[bool] = attrs.Factory((True,).__iter__)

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
        self._handled = 0
        self._empty()
        on_fork(self, Mailbox._after_fork)
        if isinstance(delivery, ThreadDelivery):
            _on_workers.add(weakref.ref(self, _on_workers.discard))

    def _empty(self) -> None:
        self._lock = threading.RLock()
        self._letters: deque[Letter] = deque()
        self._growing: dict[tuple[str, int, int], Letter] = {}
        self._scheduled = False
        self._current: Letter | None = None  # The one whose handler is running.
        self._waiters: list[tuple[int, Callable[[], object]]] = []

    def _after_fork(self) -> None:
        self._handled += 1  # So that no handler of the parent's counts as still running.
        self.inherited = {}
        self._empty()

    def put(self, letter: Letter, *, again: bool = False) -> bool:
        """Queue an event. True if the mailbox is now full.

        If a signal handler's exception interrupts this, call it `again`. Nothing is queued twice.
        """
        coalesce, event = self.delivery.coalesce, letter.event
        if coalesce and event.seq % _BREATHE_EVERY == _BREATHE_EVERY - 1 and self._scheduled:
            sleep(0)
        with self._lock:
            if operator.length_hint(letter.unqueued):
                self._store(letter, coalesce)
            wake, self._scheduled = not self._scheduled, True
        if wake or again:
            self._schedule()
        full = not coalesce and len(self._letters) >= self.delivery.max_pending
        return full and not running_handlers()  # See `backlog_to_await`.

    def _store(self, letter: Letter, coalesce: bool) -> None:
        """`extend` stores a value and uses up `unqueued` in one step, which no signal can split."""
        event = letter.event
        if coalesce and isinstance(event, Delta):
            key = _key(letter.handler, event)
            if (first := self._growing.get(key)) and isinstance(first.event, Delta):
                first.deltas = first.deltas or [first.event.delta]
                first.deltas.extend(compress([event.delta], letter.unqueued))
            else:
                self._letters.extend(compress([letter], letter.unqueued))
                self._growing[key] = letter
            return
        if self._growing and isinstance(event, MessageEnd):  # Its id may be used again.
            self._growing = {k: v for k, v in self._growing.items() if k[0] != event.stream_id}
        self._letters.extend(compress([letter], letter.unqueued))

    def mark(self, *, for_room: bool = False) -> int:
        """What to wait for: all that is queued, or enough of it to make room."""
        with self._lock:
            posted = self._handled + len(self._letters) + (self._current is not None)
        return posted - (self.delivery.max_pending // 2 if for_room else 0)

    def reached(self, mark: int) -> bool:
        return self._handled >= mark or self.delivery.closed

    def call_at(self, mark: int, wake: Callable[[], object]) -> None:
        with self._lock:
            if self._handled < mark:
                self._waiters.append((mark, wake))
                return
        wake()

    def wait(
        self,
        mark: int,
        timeout: float | None = None,
        stop: "Stop | None" = None,
        on_progress: Callable[[], object] = lambda: None,
    ) -> bool:
        """Block until `mark`. On the delivery's own thread, do the work instead.

        `on_progress` is called now and then, for as long as events are being handled.
        """
        deadline = math.inf if timeout is None else monotonic() + timeout
        if self.delivery._is_current():
            self._handle_letters(deadline, mark, stop, on_progress)
            return self._handled >= mark
        if self.delivery._waits_for_caller():
            return self._handled >= mark
        woken = Latch()
        self.call_at(mark, woken.set)
        if stop:
            stop.wake = woken.set
        while not (self.reached(mark) or (stop and stop.requested) or monotonic() >= deadline):
            handled = self._handled
            woken.wait(min(RECHECK, deadline - monotonic()))
            if self._handled > handled:
                on_progress()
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
        self,
        deadline: float,
        mark: float = math.inf,
        stop: "Stop | None" = None,
        on_progress: Callable[[], object] = lambda: None,
    ) -> None:
        running = self._current
        try:
            while letter := self._take():
                if self._handle(letter):
                    return
                on_progress()
                enough = self._handled >= mark or (stop and stop.requested)
                if self._letters and (enough or monotonic() > deadline):
                    self._schedule()
                    return
        except BaseException:  # Such as Ctrl-C. The later events must still be handled.
            if self._current is not running:
                self._finish_letter(self._current)
            self._schedule()
            raise

    def _handle(self, letter: Letter) -> bool:
        """True if the handler is async, and its task will carry on from here."""
        event = letter.open()
        token = _inside.set((*running_handlers(), (self, self._handled)))
        try:
            result = letter.handler(event)
            if inspect.iscoroutine(result):
                self._await(result, letter)
                return True
        except Exception as error:
            self._report(error, event)
        finally:
            _inside.reset(token)
        self._finish_letter(letter)
        return False

    def _take(self) -> Letter | None:
        with self._lock:
            if self._current:
                return None
            if not self._letters or self.delivery.closed:
                self._letters.clear()
                self._growing.clear()
                self._scheduled = False
                return None
            letter = self._letters[0]
            if self._growing and isinstance(letter.event, Delta):
                key = _key(letter.handler, letter.event)
                if self._growing.get(key) is letter:
                    del self._growing[key]
            self._current = self._letters.popleft()
            return letter

    def _finish_letter(self, letter: Letter | None) -> None:
        with self._lock:
            if self._current is not letter:  # Its handler has forked, and this is the child.
                return
            self._current, self._handled = None, self._handled + 1
            due = [waiter for waiter in self._waiters if waiter[0] <= self._handled]
            for waiter in due:
                self._waiters.remove(waiter)
        for _, wake in due:
            wake()

    def _await(self, coroutine: Any, letter: Letter) -> None:
        """The next letter waits until this handler's task is done."""
        loop = running_loop()
        if loop is None:
            coroutine.close()
            raise RuntimeError("an async handler needs a delivery that runs on an event loop")
        outside = contextvars.copy_context()
        outside.run(_inside.set, _inside.get()[:-1])
        task = loop.create_task(self._guard(coroutine, letter.open()))
        _tasks.add(task)

        def resume(task: Any) -> None:
            _tasks.discard(task)
            coroutine.close()  # In case the task was cancelled before it began.
            self._finish_letter(letter)
            if task.cancelling():  # Most likely the loop is closing, and would drop the next task.
                loop.call_later(RECHECK, self._drain)
            else:
                self._drain()

        task.add_done_callback(resume, context=outside)

    async def _guard(self, coroutine: Awaitable[object], event: Event) -> None:
        try:
            forget_finished_sync_thread()
            await coroutine
        except Exception as error:
            self._report(error, event)


@attrs.define
class Stop:
    """Lets another thread end a wait: set `requested`, then call `wake`."""

    requested: bool = False
    wake: Callable[[], object] | None = None


def wait_for_other_threads(mailboxes: Iterable[Mailbox], deadline: float) -> None:
    """Wait for what is queued, but never run a handler here."""
    for mailbox in mailboxes:
        if not mailbox.delivery._is_current():
            mailbox.wait(mailbox.mark(), max(0.0, deadline - monotonic()))


def _empty_workers_queues() -> None:
    """A handler may make a call of its own, which refills queues that were already empty."""
    for _ in range(len(_on_workers)):
        mailboxes = filter(None, [held() for held in list(_on_workers)])
        busy = [mailbox for mailbox in mailboxes if not mailbox.reached(mailbox.mark())]
        if not busy:
            return
        wait_for_other_threads(busy, math.inf)


at_exit(ExitStep.EMPTY_QUEUES, _empty_workers_queues)


def _key(handler: Handler, event: Delta) -> tuple[str, int, int]:
    return event.stream_id, event.block, id(handler)
