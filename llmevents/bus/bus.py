"""The bus as users see it. Its state is in a `Router`, and events reach it through a `Channel`."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

import blinker

from llmevents.bus.channel import Channel, TreeChannel
from llmevents.bus.pipeline import Step
from llmevents.bus.queues import EventQueue
from llmevents.bus.router import Router
from llmevents.bus.subscriber import Registrar, find_handlers
from llmevents.bus.subscription import Subscription, unsubscribe
from llmevents.bus.where import Where
from llmevents.delivery import Delivery
from llmevents.errors import ConfigTypeError, unknown_name
from llmevents.events import Event
from llmevents.masking import Masker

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
        through: Iterable[Step] = (),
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

    def publish(self, event: Event) -> None:
        """Send an event. If a critical subscriber raises, so does this, after all have had it."""
        if not isinstance(event, Event):
            raise TypeError(f"publish() takes an event, not {type(event).__name__}")
        if result := Channel(self._router, event.stream_id).send(event):
            if result.fatal:
                raise result.fatal
            for queue in result.full:
                queue.wait(queue.room_position())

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


def report_loss(bus: Bus, count: int) -> None:
    """Tell the subscribers that have a `note_loss` method of events which they will never get."""
    for each in open_channel(bus, "").audience():
        if note_loss := getattr(each.owner, "note_loss", None):
            note_loss(count)
