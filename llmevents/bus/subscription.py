"""What one call of `subscribe` sets up: a receiver for each handler, and the queues behind them."""

import contextlib
import functools
import inspect
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import attrs

from llmevents.bus.pipeline import Pacer, Pipeline, Stage
from llmevents.bus.queues import EventQueue, Handler, QueueItem, flush
from llmevents.bus.subscriber import ANY, check_handler, is_async
from llmevents.bus.where import Filter, Where
from llmevents.delivery import AsyncioDelivery, Delivery, ThreadDelivery
from llmevents.system.process import on_fork
from llmevents.system.threads import running_loop
from llmevents.values.errors import ConfigError, ConfigTypeError
from llmevents.values.events import EVENT_CLASSES, Event

_order = itertools.count()
_logs: "weakref.WeakValueDictionary[int, Registration]" = weakref.WeakValueDictionary()
_queued: "weakref.WeakValueDictionary[int, Registration]" = weakref.WeakValueDictionary()


class Subscription:
    """What `subscribe` returns. Close it, or leave its `with` block, to unsubscribe."""

    def __init__(self, registration: "Registration") -> None:
        self._registration = registration

    def flush(self, timeout: float | None = None) -> bool:
        """Wait until what is queued has been handled. False if that did not happen in time."""
        if self._registration.pacer:
            self._registration.pacer.release_all()
        return flush(self._registration.queues(), timeout)

    def close(self) -> None:
        """Unsubscribe, and wait for what is already queued. Safe from inside a handler."""
        if self._registration.pacer:
            self._registration.pacer.release_all()
        self._registration.remove()
        self.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


@attrs.define(eq=False)
class Receiver:
    """One handler for one type of event. It is what gets connected to a blinker signal."""

    event_type: str
    call: Handler  # This is the handler itself, or a function that queues the event for it.
    registration: "Registration"
    is_queued: bool = False
    order: int = attrs.Factory(_order.__next__)
    plain: object = None  # This is the function, if it was connected with blinker's own API.
    is_filter: bool = False  # It keeps track for `where=`, so it is called even when muted.
    ignores_repeats: bool = False  # After an interrupt, it is safe to give it the event again.

    def __call__(self, sender: object, event: Event) -> None:
        """Only the signal's own `send` comes here. A channel uses `call` directly."""
        self.call(event)
        if self.is_queued and (queue := self.registration.full_queue()):
            queue.wait(queue.room_position())


class Registration:
    """The bus's side of a `Subscription`.

    With `via`, all handlers share one queue. Without it, `def` handlers run inline, and `async def`
    handlers get a queue for each event loop that they turn out to run on.

    Args:
        report: Called with the error of a queued handler.
        on_remove: Takes the registration off its bus or channel.
    """

    def __init__(
        self,
        subscriber: object,
        handlers: list[tuple[str, Handler]],
        via: Delivery | None,
        critical: bool | None,
        where: Where,
        through: Iterable[Stage],
        report: Callable[[Exception, Event, "Registration"], None],
        on_remove: Callable[["Registration"], None],
    ) -> None:
        if via is not None and not isinstance(via, Delivery):
            raise ConfigTypeError(f"via= takes a Delivery, such as ThreadDelivery(), not {via!r}")
        # A method that is subscribed alone has the defaults of its object.
        self.owner = subscriber.__self__ if inspect.ismethod(subscriber) else subscriber
        via = via or _default_via(self.owner)
        advice = ""
        if critical is None and (critical := getattr(self.owner, "default_critical", 0) is True):
            advice = f". {type(self.owner).__name__} is critical unless you pass critical=False"
        for _, handler in handlers:
            check_handler(handler)
        self.is_async = any(is_async(handler) for _, handler in handlers)
        pipeline = Pipeline(through) if through else None
        is_paced = pipeline is not None and pipeline.is_paced
        if critical and is_paced:
            raise ConfigError(
                f"a critical subscriber runs inline, so it cannot be paced by Smooth{advice}"
            )
        if is_paced and not (via or self.is_async):
            via = ThreadDelivery()
        if critical and (via or self.is_async):
            raise ConfigError(
                "a critical subscriber runs inline: it takes no via=, default_via or async def"
                + advice
            )
        if critical and (confirm := getattr(self.owner, "confirm_event", None)):
            handlers = [(name, _in_turn(handler, confirm)) for name, handler in handlers]
        self.subscriber = subscriber
        self.critical = critical
        self.errors = 0
        self.pending_work: Callable[[], Any] | None = getattr(self.owner, "pending_work", None)
        self._interrupted: tuple[Handler, Event] | None = None  # This was queued all the same.
        self._removed = False
        self._report = report
        self._on_remove = on_remove
        self._queue = via and self._new_queue(via)
        if getattr(self.owner, "default_critical", False) is True:
            _logs[id(self)] = self
        if self._queue:
            _queued[id(self)] = self
        self._forget_loops()
        if self.is_async:
            self._home_loop: Any = running_loop()  # Async handlers run here, while it lasts.
            on_fork(self, Registration._forget_loops)
        self.pacer: Pacer | None = None
        self.receivers: list[Receiver] = []
        chosen = None if where is None else Filter(where)
        if chosen:
            self._add_filter(chosen.note_start, "message_start", "run_start", "request_start")
        calls = [
            (wanted, functools.partial(self._enqueue, handler), True)
            if via or is_async(handler)
            else (wanted, handler, False)
            for wanted, handler in handlers
        ]
        if pipeline:
            # A pipeline needs every event, and a paced one never makes its stream wait.
            may_wait = not is_paced and any(is_queued for *_, is_queued in calls)
            calls = [(ANY, self._through(pipeline, [call[:2] for call in calls]), may_wait)]
        for wanted, call, is_queued in calls:
            call = functools.partial(chosen.call, call) if chosen else call
            names = EVENT_CLASSES if wanted == ANY else [wanted]
            repeats = not pipeline and (
                is_queued or getattr(self.owner, "ignores_repeats", 0) is True
            )
            self.receivers += [
                Receiver(n, call, self, is_queued, ignores_repeats=repeats) for n in names
            ]
        if chosen:
            self._add_filter(chosen.note_end, "message_end", "run_end", "request_end")

    def _through(self, pipeline: Pipeline, calls: list[tuple[str, Handler]]) -> Handler:
        """Return the one handler that feeds the pipeline, and gives what comes out to `calls`."""

        def deliver(events: list[Event], errors: list[BaseException]) -> None:
            for event, (wanted, call) in itertools.product(events, calls):
                try:
                    if wanted in (ANY, event.type) and not self._removed:
                        call(event)
                except BaseException as error:  # The later events must still be delivered.
                    errors.append(error)
            if errors:
                raise next((e for e in errors if not isinstance(e, Exception)), errors[0])

        def feed(event: Event) -> None:
            errors: list[BaseException] = []
            deliver(pipeline.push(event, errors.append), errors)

        def feed_paced(event: Event) -> None:
            if self.is_async:  # The pacer's thread has no event loop.
                self._home_loop = self._loop()
            pacer.push(event)

        if not pipeline.is_paced:
            return feed
        pacer = self.pacer = Pacer(
            pipeline,
            lambda event: deliver([event], []),
            lambda error, event: self._report(error, event, self),
        )
        return feed_paced

    def _add_filter(self, call: Handler, *names: str) -> None:
        self.receivers += [
            Receiver(name, call, self, is_filter=True, ignores_repeats=True) for name in names
        ]

    def remove(self) -> None:
        for receiver in self.receivers:
            receiver.call = _ignore  # This takes effect even on an event that is being sent.
        self._removed = True
        _logs.pop(id(self), None)
        self._on_remove(self)

    def queues(self) -> list[EventQueue]:
        return [self._queue] if self._queue else list(self._loop_queues.values())

    def full_queue(self) -> EventQueue | None:
        """The queue that the calling thread's events go to, if it is full."""
        queue = self._queue or self._loop_queues.get(self._loop())
        return queue if queue and queue.is_full() and not self._removed else None

    def _new_queue(self, delivery: Delivery) -> EventQueue:
        return EventQueue(delivery, lambda error, event: self._report(error, event, self))

    def _forget_loops(self) -> None:
        """This also runs in a forked child, where the parent's event loops do not run."""
        self._lock = threading.RLock()
        self._home_loop = None
        self._loop_queues: dict[Any, EventQueue] = {}

    def _enqueue(self, handler: Handler, event: Event, item: QueueItem | None = None) -> None:
        """Queue an event. Ctrl-C must not cost the subscriber an event, so this tries again.

        `item` is a parameter only so that `except` finds it bound, however early the interrupt is.
        """
        try:
            if self._interrupted and self._interrupted == (handler, event):
                self._interrupted = None
                return
            item = QueueItem(handler, event)
            queue = self._queue or self._loop_queue()
            if queue.delivery.closed:
                self.remove()
            else:
                queue.put(item)
        except Exception:
            raise
        except BaseException:
            with contextlib.suppress(Exception):
                queue = self._queue or self._loop_queue()
                queue.put(item or QueueItem(handler, event), again=True)
                self._interrupted = handler, event
            raise

    def _loop(self) -> Any:
        home = self._home_loop
        return home if home and not home.is_closed() else running_loop()

    def _loop_queue(self) -> EventQueue:
        if (loop := self._loop()) is None:
            raise RuntimeError(
                "an async handler needs an event loop: subscribe it inside one, "
                "or drive the stream with `await stream`"
            )
        with self._lock:
            if loop not in self._loop_queues:
                live = {k: v for k, v in self._loop_queues.items() if not k.is_closed()}
                self._loop_queues = live | {loop: self._new_queue(AsyncioDelivery(loop))}
            return self._loop_queues[loop]


def unsubscribe(registrations: Iterable[Registration], subscriber: object) -> None:
    """Close those of `registrations` that were made for this function or object."""
    for registration in registrations:
        known = registration.subscriber
        # A bound method is a new object each time it is looked up, so `is` would miss it.
        if known is subscriber or (inspect.isroutine(subscriber) and known == subscriber):
            Subscription(registration).close()


def open_logs() -> list[Registration]:
    """The subscriptions, to any bus, of audit logs and the like that are still open."""
    found = filter(None, [held() for held in _logs.valuerefs()])
    return [each for each in found if not getattr(each.owner, "closed", False)]


def take_queued(owner: object) -> Iterator[Event]:
    """Yield the events that wait in any queue for this object, which then does not get them."""
    for held in _queued.valuerefs():
        if (registration := held()) and registration.owner is owner:
            for queue in registration.queues():
                yield from queue.take_waiting()


def _ignore(event: Event) -> None:
    pass


def _in_turn(first: Handler, second: Handler) -> Handler:
    def call(event: Event) -> None:
        first(event)
        second(event)

    return call


def _default_via(owner: object) -> Delivery | None:
    """Return the subscriber's `default_via`. A widget has one, so that it needs no `via=`."""
    via = getattr(owner, "default_via", None)
    return via if isinstance(via, Delivery) else None
