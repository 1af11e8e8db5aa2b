"""The bus as users see it. Its state is in a `Router`, and events reach it through a `Channel`."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

import blinker

from llmevents.bus.channel import Channel, TreeChannel, router_of_latest_start
from llmevents.bus.pipeline import Stage
from llmevents.bus.queues import EventQueue, await_position, flush
from llmevents.bus.reader import EventReader
from llmevents.bus.router import Router
from llmevents.bus.subscriber import Registrar, find_handlers
from llmevents.bus.subscription import Subscription, unsubscribe
from llmevents.bus.where import Where
from llmevents.delivery import Delivery
from llmevents.values.errors import ConfigTypeError, check_decision, unknown_name
from llmevents.values.events import Event
from llmevents.values.masking import Masker

_R = TypeVar("_R")


class Bus(Registrar):
    """Carries the events of any number of streams, on any number of threads.

    Handlers are held strongly and called in the order subscribed. They may subscribe,
    unsubscribe or cancel. One that raises affects neither the stream nor the others.

    Args:
        on_error: Called with the exception, the event and the subscriber when a handler raises.
            By default the exception is logged. With `"raise"`, meant for tests, the stream closes
            and then raises it.
    """

    def __init__(
        self,
        *,
        on_error: Callable[[Exception, Event, Any], object] | Literal["raise"] | None = None,
    ) -> None:
        if not (on_error in (None, "raise") or callable(on_error)):
            raise ConfigTypeError(
                'on_error is a function (exception, event, subscriber), or "raise"'
            )
        self._router = Router(on_error)

    def subscribe(
        self,
        subscriber: object,
        *,
        via: Delivery | None = None,
        critical: bool | None = None,
        where: Where = None,
        through: Iterable[Stage] = (),
    ) -> Subscription:
        """Subscribe a callable to all events, or an object to those it has `on_<type>` methods for.

        Args:
            subscriber: The callable or the object.
            via: Where it runs. By default inline, on the thread that drives the stream.
            critical: It runs inline, first, and even when muted. If it raises, the stream stops
                with a `subscriber` error. By default only a subscriber whose `default_critical` is
                true is critical, as an `AuditLog` is.
            where: Receive only the streams and runs whose metadata has these items, or for whose
                metadata this function is true. Those that have already begun are left out.
            through: Transforms, such as `Smooth()`, that are applied to this subscriber's events.
        """
        handlers = find_handlers(subscriber)
        return self._router.subscribe(subscriber, handlers, via, critical, where, through)

    def off(self, subscriber: object) -> None:
        """Undo every `on_<type>` and `subscribe` of this function or object."""
        unsubscribe(self._router.registrations, subscriber)

    def signal(self, name: str) -> blinker.Signal:
        """The signal for an event type. It is sent as `send(event.stream_id, event=event)`."""
        if name not in self._router.signals:
            raise unknown_name("event type", name, self._router.signals)
        return self._router.signals[name]

    def events(self, *, where: Where = None, through: Iterable[Stage] = ()) -> EventReader:
        """Subscribe an iterator of the events from now on. Close it, or use it in `with`."""
        self.subscribe(reader := EventReader(), where=where, through=through)
        return reader

    def publish(self, event: Event) -> None:
        """Send an event. If a critical subscriber raises, so does this, after all have had it."""
        for queue in self._send(event):
            queue.wait(queue.room_position())

    async def apublish(self, event: Event) -> None:
        """As `publish`, but a task awaits any subscriber that has fallen behind."""
        for queue in self._send(event):
            await await_position(queue, queue.room_position())

    def cancel(self, id: str) -> bool:
        """Cancel the stream or run with this id, from any thread. False if none is live here."""
        producer = self._router.producers.get(id)
        if producer is None or producer.ended.is_set:
            return False
        producer.stop()
        return True

    def decide(
        self,
        run_id: str,
        index: int,
        allowed: bool,
        *,
        by: str | None = None,
        reason: str | None = None,
    ) -> bool:
        """Answer an `approval_start`, from any thread or handler. It never blocks.

        Args:
            run_id: The event's `stream_id`.
            index: The event's `index`.
            allowed: Whether the tool may run.
            by: Who decided, for the record.
            reason: Why. After a denial, the model is told this.

        Returns:
            False if no such approval is open here, as after an earlier decision.
        """
        check_decision(index, allowed, by, reason)
        producer = self._router.producers.get(run_id)
        return producer is not None and producer.decide(index, allowed, by, reason)

    def flush(
        self, timeout: float | None = None, *, on_progress: Callable[[], object] = lambda: None
    ) -> bool:
        """Wait until subscribers have handled what is queued. False if that took too long.

        `on_progress` is called now and then, for as long as events are being handled.
        """
        return flush(queues_of(self), timeout, on_progress)

    def note_loss(self, count: int) -> None:
        """Tell each subscriber that has a `note_loss` method of events that it will never get."""
        for registration in self._router.registrations:
            if note_loss := getattr(registration.owner, "note_loss", None):
                note_loss(count)

    @staticmethod
    def publishing() -> "Bus | None":
        """In an inline handler of `message_start` or `run_start`, the bus that the event is on."""
        router = router_of_latest_start()
        if router is None:
            return None
        # The application may have let go of the `Bus` itself, which is only the router's face.
        bus = Bus.__new__(Bus)
        bus._router = router  # noqa: SLF001
        return bus

    def _send(self, event: Event) -> tuple[EventQueue, ...]:
        if not isinstance(event, Event):
            raise TypeError(f"publish() takes an event, not {type(event).__name__}")
        result = Channel(self._router, event.stream_id).send(event)
        if result and result.fatal:
            raise result.fatal
        return result.full if result else ()

    def _on(self, name: str, handler: Callable[[Any], _R]) -> Callable[[Any], _R]:
        self._router.subscribe(handler, [(name, handler)])
        return handler


def open_channel(bus: Bus, stream_id: str, masker: Masker | None = None) -> Channel:
    """Open a channel for one id. It is a function, not a method, as channels are not public."""
    return Channel(bus._router, stream_id, masker)  # noqa: SLF001


def open_tree_channel(bus: Bus, stream_id: str) -> Channel:
    """As `open_channel`, for a producer that also sends the events of a run's children."""
    return TreeChannel(bus._router, stream_id)  # noqa: SLF001


def queues_of(bus: Bus) -> list[EventQueue]:
    """The queues of the subscribers to the whole bus."""
    return [queue for each in open_channel(bus, "").audience() for queue in each.queues()]
