"""The one way onto a bus: a producer opens a channel for one id, sends on it, and closes it.

`send` calls the inline handlers on the producer's thread, and queues the event for the others. It
never waits for a queue, and does not raise what a handler raises. Once everyone has had the event,
its return value tells the producer what it must do: wait for a queue that is full, or end the
stream because of a fatal error. Waiting is left to the producer, since only it knows whether it may
block. A producer that has used nothing but `send` has nothing to close.

A signal handler can raise, as Ctrl-C does, between any two instructions. So the channel remembers
the event that it is sending and the receivers that have yet to get it. A producer that was
interrupted sends the same event again, for those. The handler that the interrupt lands in may miss
the event, unless it `ignores_repeats`, as queues and the audit log do. Then it is called again.

A channel may have a parent, which is a run's. The parent's subscribers receive its events too, even
if it is on another bus. They are copied down whenever they change, so that `send` looks in one
place.

One thread at a time may send on a channel. Any thread may subscribe to it.
"""

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator

import attrs

from llmevents.bus.pipeline import Stage
from llmevents.bus.queues import Backlog, EventQueue, Handler, backlog_of
from llmevents.bus.router import Producer, Receivers, Registrations, Router
from llmevents.bus.subscription import Receiver, Registration, Subscription
from llmevents.bus.where import Where
from llmevents.delivery import Delivery
from llmevents.engine.ending import with_cancellation
from llmevents.system.process import new_lock
from llmevents.values.errors import subscriber_error
from llmevents.values.events import (
    End,
    Event,
    MessageEnd,
    MessageStart,
    RequestEnd,
    RequestStart,
    RunEnd,
    RunStart,
)
from llmevents.values.masking import Masker
from llmevents.values.outcome import ErrorInfo
from llmevents.values.request_events import as_message_end

_NOBODY = Receivers([], [])
_STARTS = (MessageStart, RunStart, RequestStart)
_this_thread = threading.local()
# This guards every channel's registrations and children, since a tree may span several buses. A
# router's lock may be held while it is taken, but not the other way round.
_tree_lock = new_lock()


@attrs.define
class SendResult:
    """What the producer must do about an event that it has sent.

    Attributes:
        fatal: The stream must end. This is the error of a critical subscriber, any handler's error
            under `on_error="raise"`, or an interrupt such as Ctrl-C.
        full: The producer should wait for room in these queues.
    """

    fatal: BaseException | None
    full: tuple[EventQueue, ...]


class Channel:
    """Sends the events of one stream or run to its subscribers. `open_channel` makes one.

    Attributes:
        end: The `message_end`, from when its sending begins, as the last subscriber got it.
        registrations: The subscribers of this channel alone.
    """

    def __init__(self, router: Router, stream_id: str, masker: Masker | None = None) -> None:
        self.stream_id = stream_id
        self.end: MessageEnd | None = None
        self.registrations: Registrations = ()
        self._inherited: Registrations = ()  # These are the subscribers of its ancestors.
        self._heard_by: Registrations = ()  # These are the two together.
        self._children: weakref.WeakSet[Channel] | None = None
        self._ending: End | None = None  # Unlike `end`, this may also be a `run_end`.
        self._router = router
        self._masker = masker  # A critical subscriber's error may quote the call's key.
        self._event: Event | None = None
        self._receivers = _NOBODY
        self._remaining: Iterator[Receiver] = iter(())

    def send(self, event: Event) -> SendResult | None:
        """Give an event to the subscribers that have not had it. `None` means carry on."""
        if event is not self._event:
            try:
                receivers = self._router.cache[self._heard_by][type(event)]
            except KeyError:
                with self._router.lock:
                    receivers = self._router.find_receivers(event, self._heard_by)
            if type(event) in _STARTS:
                _this_thread.router = weakref.ref(self._router)
            elif type(event) is MessageEnd:
                self.end = self._ending = event
            elif type(event) is RunEnd:
                self._ending = event
            elif type(event) is RequestEnd:
                self.end, self._ending = as_message_end(event), event
            self._receivers, self._remaining = receivers, iter(receivers.in_order)
            self._event = event
        fatal = receiver = repeated = None
        while True:
            event = self._ending or event  # A critical subscriber's error changes the ending.
            try:
                # `call` is the user's handler itself, or for a queued one a function that queues.
                # This is one line so that not even a debugger's quit can fall between its parts.
                for receiver in self._remaining: receiver.call(event)  # fmt: skip # noqa: E701
            except BaseException as error:
                if receiver is None:
                    raise
                is_interrupt = not isinstance(error, Exception)
                if is_interrupt and receiver.ignores_repeats and receiver is not repeated:
                    repeated = receiver
                    self._remaining = itertools.chain([receiver], self._remaining)
                fatal = self._handle_error(error, event, receiver, fatal)
            else:
                break
        if self._ending:
            self._router.forget(self.stream_id)
        full: tuple[EventQueue, ...] = ()
        for receiver in self._receivers.queued:
            if queue := receiver.registration.full_queue():
                full += (queue,)
        return SendResult(fatal, full) if fatal or full else None

    def close(self) -> None:
        """Let go of the channel's own subscribers, and undo `report_late_errors_to`."""
        self._router.on_late_error.pop(self.stream_id, None)
        self._receivers, self._remaining = _NOBODY, iter(())
        with self._router.lock, _tree_lock:
            # A child that outlives this channel keeps the subscribers that it has.
            self._children = None
            self._set_registrations((), ())

    def set_parent(self, parent: "Channel") -> None:
        """Deliver this channel's events to the subscribers of `parent` and its ancestors too."""
        with _tree_lock:
            self._set_registrations(self.registrations, parent.add_child(self))

    def add_child(self, child: "Channel") -> Registrations:
        """Return the subscribers that the child inherits, and tell it of any later change."""
        if self._children is None:
            self._children = weakref.WeakSet()
        self._children.add(child)
        return self._heard_by

    def inherit(self, registrations: Registrations) -> None:
        """Replace the inherited subscribers. The parent calls this when its own have changed."""
        if self._ending is None:
            self._set_registrations(self.registrations, registrations)

    def subscribe(
        self,
        subscriber: object,
        handlers: list[tuple[str, Handler]],
        via: Delivery | None = None,
        critical: bool | None = None,
        where: Where = None,
        through: Iterable[Stage] = (),
    ) -> Subscription:
        """Add a subscriber to this channel alone. Unlike the bus's, it is not known to blinker."""
        report = self._router.report_late
        added = Registration(
            subscriber, handlers, via, critical, where, through, report, self._remove
        )
        with self._router.lock, _tree_lock:
            if self._ending is None:
                self._set_registrations((*self.registrations, added), self._inherited)
        return Subscription(added)

    @property
    def ending(self) -> End | None:
        """If the latest event was an end, that event as the last subscriber got it."""
        return self._ending

    @property
    def raises_errors(self) -> bool:
        """Whether the bus was made with `on_error="raise"`."""
        return self._router.on_error == "raise"

    def set_producer(self, producer: Producer) -> None:
        """Let `Bus.cancel` find what publishes on this channel."""
        self._router.producers[self.stream_id] = producer

    def report_late_errors_to(self, cancel: Callable[[BaseException], None]) -> None:
        """Under `on_error="raise"` a queued handler's error is fatal too, and goes to `cancel`."""
        # It is held weakly, so that a stream which was dropped can be collected, and then ended.
        self._router.on_late_error[self.stream_id] = weakref.WeakMethod(cancel)

    def audience(self) -> Registrations:
        """This channel's receivers: the subscribers of the bus, its parents' and its own."""
        return self._router.registrations + self._heard_by

    def announce_block(self, tool: int | None) -> Iterator[Callable[[], object]]:
        """Call each subscriber's `enter_block`, and yield what is to be called on leaving it."""
        for registration in self.audience():
            enter = getattr(registration.owner, "enter_block", None)
            try:
                if enter and (leave := enter(self.stream_id, tool)):
                    yield leave
            except Exception as error:
                assert self._event is not None
                self._router.report(error, self._event, registration)

    def async_backlog(self) -> Backlog:
        """What to wait for, so that `async def` handlers have had all that was sent so far."""
        audience = self.audience()
        futures = [each.pending_work() for each in audience if each.pending_work]
        queues = [queue for each in audience if each.is_async for queue in each.queues()]
        return backlog_of(queues, filter(None, futures))

    def disconnect(self) -> None:
        """Send to nobody from now on, not even the rest of the event that is being sent."""
        deque(self._remaining, maxlen=0)
        self._router, self._receivers = Router(), _NOBODY
        self.registrations = self._inherited = self._heard_by = ()

    def _remove(self, removed: Registration) -> None:
        with self._router.lock, _tree_lock:
            own = tuple(r for r in self.registrations if r is not removed)
            self._set_registrations(own, self._inherited)

    def _set_registrations(self, own: Registrations, inherited: Registrations) -> None:
        if self._heard_by:  # The entry under `()` is shared with most other channels.
            self._router.cache.pop(self._heard_by, None)
        self.registrations, self._inherited, self._heard_by = own, inherited, inherited + own
        for child in list(self._children or ()):
            child.inherit(self._heard_by)

    def _handle_error(
        self, error: BaseException, event: Event, receiver: Receiver, fatal: BaseException | None
    ) -> BaseException | None:
        """Report a handler's error. Returns the fatal error so far, which may now be this one."""
        if not isinstance(error, Exception):
            return error
        critical = receiver.registration.critical
        if critical and self._ending:
            self._fail_ending((self._masker or Masker()).error(subscriber_error(error)))
        if not self.raises_errors:
            try:
                self._router.report(error, event, receiver.registration, receiver.plain)
            except BaseException as interrupt:
                return interrupt
        return fatal or (error if critical or self.raises_errors else None)

    def _fail_ending(self, error: ErrorInfo) -> None:
        """The later subscribers must not be told of a success that a critical one has refused."""
        if isinstance(self._ending, RequestEnd):
            self._ending = attrs.evolve(self._ending, outcome="error", error=error)
            self.end = as_message_end(self._ending)
        elif self.end and not self.end.message.error:
            self.end = self._ending = with_cancellation(self.end, error)
        elif isinstance(self._ending, RunEnd) and self._ending.outcome != "error":
            self._ending = attrs.evolve(self._ending, outcome="error", detail=error.detail)


class TreeChannel(Channel):
    """For a producer that repeats a run's events: it takes those of the run's children too.

    Each of those ids has a channel of its own while it is open.
    """

    def __init__(self, router: Router, stream_id: str) -> None:
        super().__init__(router, stream_id)
        self._others: dict[str, Channel] = {}
        self._other: Channel | None = None  # The latest event went to this one, if to any of them.
        self._sent: Event | None = None

    def send(self, event: Event) -> SendResult | None:
        if event is not self._sent:
            # A channel is kept until the next event, since its end may have to be sent again.
            if self._other and self._other.ending:
                self._others.pop(self._other.stream_id, None)
                self._other.close()
            self._other, self._sent = self._other_for(event.stream_id), event
        return self._other.send(event) if self._other else super().send(event)

    @property
    def ending(self) -> End | None:
        return self._other.ending if self._other else self._ending

    def disconnect(self) -> None:
        super().disconnect()
        for other in self._others.values():
            other.disconnect()

    def _other_for(self, id: str) -> Channel | None:
        if id != self.stream_id and id not in self._others:
            self._others[id] = Channel(self._router, id)
            if cancel := self._router.on_late_error.get(self.stream_id):
                self._router.on_late_error[id] = cancel
        return self._others.get(id)


def router_of_latest_start() -> Router | None:
    held = getattr(_this_thread, "router", None)
    return held() if held else None
