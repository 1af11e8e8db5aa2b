"""Events to subscribers, on blinker."""

import dis
import functools
import inspect
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypeVar

import attrs
import blinker

from llmevents.bus.queues import Handler, Mailbox, backlog_to_await
from llmevents.bus.signals import EventSignal
from llmevents.bus.subscriber import Registrar, find_handlers
from llmevents.bus.subscription import Full, Receiver, Subscription
from llmevents.delivery import Delivery
from llmevents.errors import unknown_name
from llmevents.events import EVENT_CLASSES, Event, MessageEnd
from llmevents.masking import Masker
from llmevents.outcome import ErrorInfo, ErrorKind, StopReason
from llmevents.process import new_lock

log = logging.getLogger("llmevents")

_R = TypeVar("_R")
_LAST = 2**63  # The order of plain blinker receivers.
Plan = list[Receiver]  # Never changed once made.


@attrs.define
class Trouble:
    """What a publisher must deal with, once everyone has had the event."""

    event: Event  # As the last subscriber got it.
    fatal: BaseException | None = None
    full: list[Mailbox] = attrs.Factory(list)


def subscriber_error(error: BaseException) -> ErrorInfo:
    return ErrorInfo(ErrorKind.SUBSCRIBER, f"a subscriber raised {type(error).__name__}: {error}")


def amend(end: MessageEnd, error: ErrorInfo | None) -> MessageEnd:
    """The same ending, but cancelled, or failed with a subscriber's `error`."""
    reason = StopReason.ERROR if error else StopReason.CANCELLED
    outcome = "subscriber_error" if error else "cancelled"
    return attrs.evolve(
        end,
        message=attrs.evolve(end.message, stop_reason=reason, error=error),
        observation=attrs.evolve(end.observation, outcome=outcome),
    )


def in_order(receivers: Iterable[Receiver]) -> Plan:
    return sorted(receivers, key=lambda r: (not r.subscription._critical, r.order))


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
            raise TypeError('on_error is a function (exception, event, subscriber), or "raise"')
        self._on_error = on_error
        self._lock = new_lock()
        self._plans: dict[type, Plan] = {}
        self._subscriptions: list[Subscription] = []
        self._signals = {n: EventSignal(n, self._lock, self._plans.clear) for n in EVENT_CLASSES}
        self._stoppers: dict[str, Callable[[BaseException], None]] = {}  # Of the running streams.
        self._plain = Subscription(None, [], None, False, self._report_late, lambda _: None)

    def subscribe(
        self, subscriber: object, *, via: Delivery | None = None, critical: bool = False
    ) -> Subscription:
        """Subscribe a callable to all events, or an object to those it has `on_<type>` methods for.

        Args:
            subscriber: The callable or the object.
            via: Where it runs. By default inline, on the thread that drives the stream.
            critical: It runs inline, first, and even when muted. If it raises, the stream stops
                with a `subscriber` error.
        """
        return self._add(subscriber, find_handlers(subscriber), via, critical)

    def off(self, subscriber: object) -> None:
        """Undo every `on_<type>` and `subscribe` of this function or object."""
        with self._lock:
            found = [s for s in self._subscriptions if is_same(s._subscriber, subscriber)]
        for subscription in found:
            subscription.close()

    def signal(self, name: str) -> blinker.Signal:
        """The signal for an event type. It is sent as `send(event.stream_id, event=event)`."""
        if name not in self._signals:
            raise unknown_name("event type", name, self._signals)
        return self._signals[name]

    def publish(self, event: Event) -> None:
        """Send an event. If a critical subscriber raises, so does this, after all have had it."""
        if not isinstance(event, Event):
            raise TypeError(f"publish() takes an event, not {type(event).__name__}")
        for mailbox in self._publish(event, iter(self._plan(event))):
            mailbox.wait(mailbox.mark(for_room=True))

    def _publish(self, event: Event, receivers: Iterator[Receiver]) -> list[Mailbox]:
        """Returns the mailboxes that are now full, for the caller to wait on in its own way."""
        trouble = self._send(event, receivers)
        if isinstance(event, MessageEnd):
            self._forget(event.stream_id)
        if trouble and trouble.fatal:
            raise trouble.fatal
        return trouble.full if trouble else []

    def _async_backlog(self, others: Iterable[Subscription] = ()) -> dict[Mailbox, int]:
        awaiting = [s for s in (*self._subscriptions, *others) if s._awaits]
        return backlog_to_await([mailbox for s in awaiting for mailbox in s._mailboxes()])

    def _on(self, name: str, handler: Callable[[Any], _R]) -> Callable[[Any], _R]:
        self._add(handler, [(name, handler)], None, False)
        return handler

    def _add(
        self,
        owner: object,
        handlers: list[tuple[str, Handler]],
        via: Delivery | None,
        critical: bool,
    ) -> Subscription:
        subscription = Subscription(owner, handlers, via, critical, self._report_late, self._remove)
        with self._lock:
            self._subscriptions.append(subscription)
            for receiver in subscription._receivers:
                self._signals[receiver.name].connect(receiver, weak=False)
        return subscription

    def _remove(self, subscription: Subscription) -> None:
        with self._lock:
            if subscription in self._subscriptions:
                self._subscriptions.remove(subscription)
                for receiver in subscription._receivers:
                    self._signals[receiver.name].disconnect(receiver)

    def _plan(self, event: Event) -> Plan:
        """Who hears this event, in order. Cached for its type, until that signal changes."""
        cls = type(event)
        plan = self._plans.get(cls)
        if plan is not None:
            return plan
        with self._lock:
            signal = self._signals[cls.type]
            connected = list(signal.receivers.values())
            ours = [receiver for receiver in connected if isinstance(receiver, Receiver)]
            if len(ours) == len(connected):
                plan = self._plans[cls] = in_order(self._audible(cls, ours))
                return plan
            # Receivers that were connected with blinker's own API may be weak, or for one stream.
            for function in signal.in_order_for(event.stream_id):
                if not isinstance(function, Receiver):
                    is_async = inspect.iscoroutinefunction(function)
                    call = _refuse_async if is_async else functools.partial(_call_plain, function)
                    ours.append(Receiver(cls.type, call, self._plain, _LAST, plain=function))
            return in_order(self._audible(cls, ours))

    def _audible(self, cls: type[Event], receivers: Iterable[Receiver]) -> list[Receiver]:
        muted = self._signals[cls.type].is_muted
        return [r for r in receivers if r.subscription._critical or not muted]

    def _send(self, event: Event, receivers: Iterator[Receiver]) -> Trouble | None:
        """If an exception does escape, `receivers` holds those that have not had the event."""
        trouble = receiver = None
        while True:
            try:
                # On one line, so that not even a debugger's quit can fall between the two.
                for receiver in receivers: receiver.call(event)  # fmt: skip # noqa: E701
            except BaseException as error:
                if receiver is None:
                    raise
                if _came_before_the_handler_began(error):
                    receivers = itertools.chain([receiver], receivers)
                trouble = self._note(trouble or Trouble(event), error, receiver)
                event = trouble.event
            else:
                return trouble

    def _note(self, trouble: Trouble, error: BaseException, receiver: Receiver) -> Trouble:
        if isinstance(error, Full):
            trouble.full.append(error.mailbox)
            return trouble
        if not isinstance(error, Exception):  # Ctrl-C waits until the others have this event.
            trouble.fatal = error
            return trouble
        event, subscription = trouble.event, receiver.subscription
        if subscription._critical or self._on_error == "raise":
            trouble.fatal = trouble.fatal or error
            if isinstance(event, MessageEnd) and subscription._critical and not event.message.error:
                trouble.event = amend(event, Masker().error(subscriber_error(error)))
        if self._on_error != "raise":
            try:
                self._report(error, event, subscription, receiver.plain)
            except BaseException as interrupt:
                trouble.fatal = interrupt
        return trouble

    def _forget(self, stream_id: str) -> None:
        for signal in self._signals.values():
            if stream_id in signal.by_stream:
                signal.forget(stream_id)

    def _report_late(self, error: Exception, event: Event, subscription: Subscription) -> None:
        """For a handler that did not run inline."""
        stop = self._stoppers.get(event.stream_id)
        if self._on_error == "raise" and stop:
            stop(error)
        else:
            self._report(error, event, subscription)

    def _report(
        self, error: Exception, event: Event, subscription: Subscription, receiver: object = None
    ) -> None:
        subscriber = receiver or subscription._subscriber
        if callable(self._on_error):
            try:
                self._on_error(error, event, subscriber)
            except Exception as second:
                error = second
            else:
                return
        subscription._errors += 1
        if str(subscription._errors).rstrip("0") == "1":
            log.error(
                "%s raised on %s (error %d; the next to be logged is number %d)",
                getattr(subscriber, "__qualname__", type(subscriber).__qualname__),
                event.type,
                subscription._errors,
                subscription._errors * 10,
                exc_info=error,
            )


def _call_plain(function: Callable[..., object], event: Event) -> None:
    function(event.stream_id, event=event)


def _refuse_async(event: Event) -> None:
    raise RuntimeError(f"subscribe async handlers with bus.on_{event.type}")


def _came_before_the_handler_began(error: BaseException) -> bool:
    """Python runs signal handlers as it enters a function, before the first instruction.

    A handler that is interrupted there has done nothing yet, so it can be called again.
    """
    entry = None if isinstance(error, Exception) else error.__traceback__
    while entry and (entry := entry.tb_next):
        code = entry.tb_frame.f_code
        # RESUME is the instruction that enters a function.
        pairs = itertools.pairwise(dis.get_instructions(code))
        first = next((then.offset for entering, then in pairs if entering.opname == "RESUME"), -1)
        if entry.tb_lasti <= first:
            return True
        if code is not _call_plain.__code__:
            break
    return False


def is_same(subscribed: object, given: object) -> bool:
    # A bound method is a new object each time it is looked up.
    return subscribed is given or (inspect.isroutine(given) and subscribed == given)
