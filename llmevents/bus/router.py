"""The state that a bus and all its channels share: who receives what, and where errors go.

blinker keeps the connections: each event type has a signal, and each handler on the bus is one of
its receivers. So are "plain" receivers, which users connect with blinker's own API.

The bus does not call `Signal.send`, though. That stops at the first receiver that raises, calls
receivers in no fixed order, and costs more than all the other work on a delta. So the router sorts
a signal's receivers into a list, which a channel then calls.

Those lists are cached, and any change to any signal clears the cache. `lock` guards the signals
and every addition to the cache. Channels read the cache without the lock, on their own threads,
which is safe because a cached list never changes. No handler runs under the lock.
"""

import functools
import inspect
import logging
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Literal, Protocol

import attrs

from llmevents.bus.pipeline import Stage
from llmevents.bus.queues import Handler
from llmevents.bus.signals import EventSignal
from llmevents.bus.subscription import Receiver, Registration, Subscription
from llmevents.bus.where import Where
from llmevents.delivery import Delivery
from llmevents.system.process import new_lock
from llmevents.system.threads import Latch
from llmevents.values.events import EVENT_CLASSES, Event

_log = logging.getLogger("llmevents")

OnError = Callable[[Exception, Event, Any], object] | Literal["raise"] | None
Registrations = tuple[Registration, ...]
_AFTER_ALL_OTHERS = 2**63  # This is the `order` of plain blinker receivers.


@attrs.frozen
class Receivers:
    """The receivers of one type of event."""

    in_order: list[Receiver]
    queued: list[Receiver]  # These are the ones whose queues may fill up.


class Producer(Protocol):
    """A stream or a run, as far as a bus knows it."""

    ended: Latch

    def stop(self) -> None: ...
    def decide(self, index: int, allowed: bool, by: str | None, reason: str | None) -> bool: ...


class Router:
    """Has the subscribers of a whole bus. Those of a single stream are with its channel.

    Attributes:
        cache: The receivers, by the registrations of a channel and its parents, and then by the
            event's class. All channels that have none share the entry under `()`.
        producers: By id, the streams and runs that publish on this bus.
        on_late_error: By stream id, the method that cancels a running stream with an error.
    """

    def __init__(self, on_error: OnError = None) -> None:
        self.on_error = on_error
        self.producers: weakref.WeakValueDictionary[str, Producer] = weakref.WeakValueDictionary()
        self.lock = new_lock()
        self.registrations: Registrations = ()
        self.cache: dict[Registrations, dict[type, Receivers]] = {}
        self.signals = {n: EventSignal(n, self.lock, self.cache.clear) for n in EVENT_CLASSES}
        self.on_late_error: dict[str, weakref.WeakMethod[Callable[[BaseException], None]]] = {}
        # Plain receivers have no registration, so this one counts the errors of them all.
        self._plain = Registration(None, [], None, False, None, (), self.report_late, self._remove)

    def subscribe(
        self,
        subscriber: object,
        handlers: list[tuple[str, Handler]],
        via: Delivery | None = None,
        critical: bool | None = None,
        where: Where = None,
        through: Iterable[Stage] = (),
    ) -> Subscription:
        report = self.report_late
        added = Registration(
            subscriber, handlers, via, critical, where, through, report, self._remove
        )
        with self.lock:
            self.registrations += (added,)
            for receiver in added.receivers:
                self.signals[receiver.event_type].connect(receiver, weak=False)
        return Subscription(added)

    def _remove(self, removed: Registration) -> None:
        with self.lock:
            self.registrations = tuple(r for r in self.registrations if r is not removed)
            for receiver in removed.receivers:
                self.signals[receiver.event_type].disconnect(receiver)

    def find_receivers(self, event: Event, own: Registrations) -> Receivers:
        """Find the receivers of an event on a channel with the registrations `own`. Hold `lock`."""
        signal = self.signals[event.type]
        connected = list(signal.receivers.values())
        found = [receiver for receiver in connected if isinstance(receiver, Receiver)]
        # A plain receiver may be held weakly, or be for one stream, so it cannot be cached.
        has_plain = len(found) < len(connected)
        found += [r for each in own for r in each.receivers if r.event_type == event.type]
        for function in signal.in_order_for(event.stream_id) if has_plain else ():
            if not isinstance(function, Receiver):
                is_async = inspect.iscoroutinefunction(function)
                call = _refuse_async if is_async else functools.partial(call_plain, function)
                found.append(
                    Receiver(event.type, call, self._plain, False, _AFTER_ALL_OTHERS, function)
                )
        found = [r for r in found if r.registration.critical or r.is_filter or not signal.is_muted]
        found.sort(key=lambda r: (not r.registration.critical, r.order))
        receivers = Receivers(found, [receiver for receiver in found if receiver.is_queued])
        if not has_plain:
            self.cache.setdefault(own, {})[type(event)] = receivers
        return receivers

    def forget(self, stream_id: str) -> None:
        """Disconnect the plain receivers of a stream that has ended."""
        for signal in self.signals.values():
            if stream_id in signal.by_stream:
                signal.forget(stream_id)

    def report_late(self, error: Exception, event: Event, registration: Registration) -> None:
        """Report the error of a queued handler, which comes after `send` has returned."""
        held = self.on_late_error.get(event.stream_id)
        if self.on_error == "raise" and held and (cancel := held()):
            cancel(error)
        else:
            self.report(error, event, registration)

    def report(
        self, error: Exception, event: Event, registration: Registration, plain: object = None
    ) -> None:
        """Give a handler's error to `on_error`, or else log it."""
        subscriber = plain or registration.subscriber
        if callable(self.on_error):
            try:
                self.on_error(error, event, subscriber)
            except Exception as second:
                error = second
            else:
                return
        registration.errors += 1
        # A handler that fails on every delta would flood the log, so only powers of ten are logged.
        if str(registration.errors).rstrip("0") == "1":
            _log.error(
                "%s raised on %s (error %d; the next to be logged is number %d)",
                getattr(subscriber, "__qualname__", type(subscriber).__qualname__),
                event.type,
                registration.errors,
                registration.errors * 10,
                exc_info=error,
            )


def call_plain(function: Callable[..., object], event: Event) -> None:
    function(event.stream_id, event=event)


def _refuse_async(event: Event) -> None:
    raise RuntimeError(f"subscribe async handlers with bus.on_{event.type}")
