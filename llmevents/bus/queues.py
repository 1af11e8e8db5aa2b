"""The queue between the streams and one subscriber that does not run inline.

Any number of streams put events in, each on its own thread. The subscriber's `Delivery` takes them
out on its thread, one at a time and in order. One lock guards the queue's state, and is never held
while a handler runs. A queue is in one of three states:

    idle        It is empty. The next `put` asks the delivery to run `_run_handlers`.
    scheduled   `_run_handlers` is due or running. After a time slice it schedules itself again.
    handling    `_current` is with its handler. An `async def` handler stays in this state until
                its task is done.

`put` never blocks or refuses. Back pressure is up to the producer, which learns from its channel
that a queue is full, and waits between two events. A coalescing queue is never full: it merges the
deltas of a block that are still waiting.

Waiting works with positions. `handled` counts the events that have been dealt with, so "everything
that is queued now" is a number, which later events do not move.

A handler may itself run a stream. If that stream waited for a queue, two handlers could end up
waiting for each other. So code that runs inside a queued handler waits for no queue.
"""

import contextvars
import inspect
import math
import threading
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any, Protocol

import attrs

from llmevents.delivery import (
    Delivery,
    ThreadDelivery,
    is_blocked_by_this_thread,
    runs_on_this_thread,
)
from llmevents.system.process import ExitStep, at_exit, on_fork
from llmevents.system.threads import Latch, forget_finished_sync_thread, running_loop
from llmevents.values.events import Delta, End, Event, ToolRunProgress

if TYPE_CHECKING:
    from concurrent.futures import Future

Handler = Callable[[Any], object]
_Mergeable = Delta | ToolRunProgress
Backlog = dict["Pending", int]  # The position to wait for in each of some queues.

# A toolkit can go away without telling us, so waiters look at `Delivery.closed` this often.
POLL_INTERVAL = 0.1
# After this many seconds of handlers, the toolkit and its other subscribers get a turn.
_TIME_SLICE = 0.01
# A toolkit releases the GIL at each call, and during a burst would wait 5 ms each time to get it
# back. So the producer releases the GIL too, once in this many events.
_YIELD_EVERY = 16

# The handlers that the current code was called or started from: the queue and position of each.
_enclosing_handlers: contextvars.ContextVar[tuple[tuple["EventQueue", int], ...]] = (
    contextvars.ContextVar("enclosing_handlers", default=())
)
_tasks: set[object] = set()  # An event loop holds its tasks only weakly.
_worker_queues: set["weakref.ref[EventQueue]"] = set()


class Pending(Protocol):
    """Work that a backlog can wait for. It is an `EventQueue`, or a subscriber's own."""

    nested_backlog: Backlog

    def has_reached(self, position: int) -> bool: ...
    def call_at(self, position: int, callback: Callable[[], object]) -> None: ...


class _OwnWork:
    """What a subscriber's `pending_work` has returned."""

    def __init__(self, future: "Future[None]") -> None:
        self.nested_backlog: Backlog = {}
        self._future = future

    def has_reached(self, position: int) -> bool:
        return self._future.done()

    def call_at(self, position: int, callback: Callable[[], object]) -> None:
        self._future.add_done_callback(lambda future: callback())


async def await_position(work: Pending, position: int, cancelled: Latch | None = None) -> None:
    from llmevents.system.aio import wait_for_latch

    woken, cancelled = Latch(), cancelled or Latch()
    work.call_at(position, woken.set)
    with cancelled.calling(woken.set):
        while not (work.has_reached(position) or cancelled.is_set):
            await wait_for_latch(woken, POLL_INTERVAL)


def enclosing_handlers() -> object:
    """Return a value to compare with `==`, which tells which queued handlers the caller is in."""
    return _enclosing_handlers.get()


def running_handlers() -> list[tuple["EventQueue", int]]:
    """The queued handlers that the current code was started from, and that have not returned."""
    return [(queue, place) for queue, place in _enclosing_handlers.get() if queue.handled == place]


def backlog_of(queues: Iterable["EventQueue"], futures: Iterable["Future[None]"] = ()) -> Backlog:
    """What a stream that has just ended should wait for, so that these queues have its ending.

    Inside a queued handler that is nothing. The backlog is then attached to the handler's own
    queue, and whoever waits for that queue goes on to wait for the backlog.
    """
    backlog: Backlog = {queue: queue.end_position() for queue in queues}
    backlog.update({_OwnWork(future): 0 for future in futures})
    running = running_handlers()
    for queue, _ in running:
        queue.nested_backlog.update(backlog)
    return {} if running else backlog


@attrs.define(eq=False)
class QueueItem:
    """An event that waits for its handler."""

    handler: Handler
    event: Event
    merged: list[Event] | None = None  # These later deltas are to be handled with this one.
    held_in: list[Event] | None = None  # This is the `merged` of the item that it is to join.
    was_taken: bool = False

    def merged_event(self) -> Event:
        if self.merged and isinstance(self.event, _Mergeable):
            events = (self.event, *self.merged)
            text = "".join([event.delta for event in events if isinstance(event, _Mergeable)])
            return attrs.evolve(self.event, delta=text)
        return self.event

    def merge_key(self) -> tuple[str, int, int] | None:
        """Deltas with the same key may be merged. Other events have none."""
        event = self.event
        if isinstance(event, Delta):
            return event.stream_id, event.block, id(self.handler)
        if isinstance(event, ToolRunProgress):
            return event.stream_id, event.index, id(self.handler)
        return None


class EventQueue:
    """Runs one subscriber's handlers through `delivery`, and gives their errors to `report`."""

    def __init__(self, delivery: Delivery, report: Callable[[Exception, Event], None]) -> None:
        self.delivery = delivery
        self.handled = -1  # `_reset` makes it 0.
        self._report = report
        self._reset()
        on_fork(self, EventQueue._reset)
        if isinstance(delivery, ThreadDelivery):
            _worker_queues.add(weakref.ref(self, _worker_queues.discard))

    def _reset(self) -> None:
        self.handled += 1  # After a fork, no handler of the parent's may count as still running.
        self.nested_backlog: Backlog = {}  # It belongs to streams that this queue's handlers ran.
        self._lock = threading.RLock()
        self._items: deque[QueueItem] = deque()
        self._mergeable: dict[Any, QueueItem] = {}  # The waiting deltas, by `merge_key`.
        self._scheduled = False
        self._current: QueueItem | None = None
        self._waiters: list[tuple[int, Callable[[], object]]] = []

    # The producer's side

    def put(self, item: QueueItem, *, again: bool = False) -> None:
        """Queue an event. If an exception interrupts this, call it `again` with the same item."""
        coalesce = self.delivery.coalesce
        if coalesce and item.event.seq % _YIELD_EVERY == _YIELD_EVERY - 1 and self._scheduled:
            sleep(0)
        with self._lock:
            if not (again and self._has(item)):
                self._store(item, item.merge_key() if coalesce else None)
            was_idle, self._scheduled = not self._scheduled, True
        if was_idle or again:
            self._schedule()

    def _store(self, item: QueueItem, key: object) -> None:
        event = item.event
        if key and (first := self._mergeable.get(key)):
            item.held_in = first.merged = first.merged or []
            first.merged.append(item.event)
            return
        if self._mergeable and isinstance(event, End):  # The stream's id may be used again.
            self._mergeable = {k: v for k, v in self._mergeable.items() if k[0] != event.stream_id}
        self._items.append(item)
        if key:
            self._mergeable[key] = item

    def _has(self, item: QueueItem) -> bool:
        """Whether an interrupted `put` got as far as to store the item."""
        is_merged = any(event is item.event for event in item.held_in or ())
        return is_merged or item.was_taken or item in self._items

    def take_waiting(self) -> list[Event]:
        """Return the events that wait, and do not give them to their handlers."""
        with self._lock:
            events, self._mergeable = [item.merged_event() for item in self._items], {}
            for item in self._items:  # They stay in the queue, so that no position changes.
                item.handler = lambda event: None
        return events

    def is_full(self) -> bool:
        """Whether the calling producer should wait before it sends more."""
        over = len(self._items) >= self.delivery.max_pending and not self.delivery.coalesce
        return over and not running_handlers()

    # Waiting

    def end_position(self) -> int:
        """The position at which everything that is queued now has been handled."""
        with self._lock:
            return self.handled + len(self._items) + (self._current is not None)

    def room_position(self) -> int:
        """The position at which the queue is only half full."""
        return self.end_position() - self.delivery.max_pending // 2

    def has_reached(self, position: int) -> bool:
        """A queue whose delivery has closed will get no further, so that counts too."""
        return self.handled >= position or self.delivery.closed

    def call_at(self, position: int, callback: Callable[[], object]) -> None:
        with self._lock:
            if self.handled < position:
                self._waiters.append((position, callback))
                return
        callback()

    def wait(
        self,
        position: int,
        timeout: float | None = None,
        cancelled: Latch | None = None,
        on_progress: Callable[[], object] = lambda: None,
    ) -> bool:
        """Block until `position`, the timeout or `cancelled`. True if `position` was reached.

        On the delivery's own thread, blocking would never end, so this runs the handlers instead.
        `on_progress` is called now and then, for as long as events are being handled.
        """
        deadline = math.inf if timeout is None else monotonic() + timeout
        cancelled = cancelled or Latch()

        def is_over() -> bool:
            return self.has_reached(position) or cancelled.is_set or monotonic() >= deadline

        if runs_on_this_thread(self.delivery):
            self._handle_items(is_over, on_progress)
        elif not is_blocked_by_this_thread(self.delivery):
            woken = Latch()
            self.call_at(position, woken.set)
            with cancelled.calling(woken.set):
                while not is_over():
                    handled = self.handled
                    woken.wait(min(POLL_INTERVAL, deadline - monotonic()))
                    if self.handled > handled:
                        on_progress()
            with self._lock:
                self._waiters = [waiter for waiter in self._waiters if waiter[1] != woken.set]
        return self.handled >= position

    # The subscriber's side

    def _schedule(self) -> None:
        try:
            self.delivery.schedule(self._run_handlers)
        except RuntimeError:  # This is how a delivery says that its toolkit has gone.
            self.delivery.close()

    def _run_handlers(self) -> None:
        deadline = monotonic() + _TIME_SLICE
        self._handle_items(lambda: monotonic() > deadline)

    def _handle_items(
        self, is_over: Callable[[], bool], on_progress: Callable[[], object] = lambda: None
    ) -> None:
        """Run handlers until the queue is empty, or until `is_over`, and schedule what is left."""
        running = self._current
        try:
            while item := self._take():
                if self._handle(item):
                    return
                on_progress()
                if self._items and is_over():
                    self._schedule()
                    return
        except BaseException:  # After Ctrl-C, say, the later events must still be handled.
            if self._current is not running:
                self._finish(self._current)
            self._schedule()
            raise

    def _take(self) -> QueueItem | None:
        with self._lock:
            if self._current:
                return None
            if not self._items or self.delivery.closed:
                self._items.clear()
                self._mergeable.clear()
                self._scheduled = False
                return None
            item = self._items[0]
            if self._mergeable and self._mergeable.get(key := item.merge_key()) is item:
                del self._mergeable[key]
            item.was_taken = True
            self._current = self._items.popleft()
            return item

    def _handle(self, item: QueueItem) -> bool:
        """Call the handler. True if it is async, in which case its task carries on from here."""
        event = item.merged_event()
        outer = running_handlers() if _enclosing_handlers.get() else ()
        token = _enclosing_handlers.set((*outer, (self, self.handled)))
        try:
            result = item.handler(event)
            if result is not None and inspect.iscoroutine(result):
                self._start_task(result, item, event)
                return True
        except Exception as error:
            self._report(error, event)
        finally:
            _enclosing_handlers.reset(token)
        self._finish(item)
        return False

    def _finish(self, item: QueueItem | None) -> None:
        with self._lock:
            if self._current is not item:  # The handler has forked, and this is the child.
                return
            self._current, self.handled = None, self.handled + 1
            if not self._waiters:
                return
            due = [waiter for waiter in self._waiters if waiter[0] <= self.handled]
            for waiter in due:
                self._waiters.remove(waiter)
        for _, callback in due:
            callback()

    def _start_task(self, coroutine: Any, item: QueueItem, event: Event) -> None:
        loop = running_loop()
        if loop is None:
            coroutine.close()
            raise RuntimeError("an async handler needs a delivery that runs on an event loop")
        # The next handler must not count as having been started from this one.
        outside = contextvars.copy_context()
        outside.run(_enclosing_handlers.set, _enclosing_handlers.get()[:-1])
        task = loop.create_task(self._await_handler(coroutine, event))
        _tasks.add(task)

        def resume(task: Any) -> None:
            _tasks.discard(task)
            coroutine.close()  # The task may have been cancelled before it began.
            self._finish(item)
            if task.cancelling():  # Most likely the loop is closing, and would drop the next task.
                loop.call_later(POLL_INTERVAL, self._run_handlers)
            else:
                self._run_handlers()

        task.add_done_callback(resume, context=outside)

    async def _await_handler(self, coroutine: Awaitable[object], event: Event) -> None:
        try:
            forget_finished_sync_thread()
            await coroutine
        except Exception as error:
            self._report(error, event)


def flush(
    queues: Iterable[EventQueue],
    timeout: float | None,
    on_progress: Callable[[], object] = lambda: None,
) -> bool:
    """Wait until what is queued now has been handled. False if that did not happen in time."""
    deadline = math.inf if timeout is None else monotonic() + timeout
    waited = [
        queue.wait(queue.end_position(), deadline - monotonic(), None, on_progress)
        for queue in queues
    ]
    return all(waited)


def on_other_threads(queues: Iterable[EventQueue]) -> list[EventQueue]:
    """The queues that can be waited for without running their handlers on this thread."""
    return [queue for queue in queues if not runs_on_this_thread(queue.delivery)]


def _empty_worker_queues() -> None:
    """A handler may make a call of its own, which refills queues that were already empty."""
    for _ in range(len(_worker_queues)):
        queues = filter(None, [held() for held in list(_worker_queues)])
        busy = [queue for queue in queues if not queue.has_reached(queue.end_position())]
        if not busy:
            return
        flush(on_other_threads(busy), None)


at_exit(ExitStep.EMPTY_QUEUES, _empty_worker_queues)
