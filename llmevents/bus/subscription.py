"""One subscriber's place on a bus or a stream."""

import contextlib
import functools
import inspect
import itertools
import math
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any, Self

import attrs

from llmevents.bus.queues import Handler, Letter, Mailbox
from llmevents.bus.subscriber import ANY, check_handler, is_async
from llmevents.delivery import AsyncioDelivery, Delivery, running_loop
from llmevents.events import EVENT_CLASSES, Event
from llmevents.process import on_fork

_order = itertools.count()


class Full(Exception):  # noqa: N818
    """The event was queued, but the publisher should now wait for room."""

    def __init__(self, mailbox: Mailbox) -> None:
        self.mailbox = mailbox


def _ignore(event: Event) -> None:
    pass


def _default_via(subscriber: object) -> Delivery | None:
    """A widget says where it must run, so that leaving out `via=` does no harm."""
    owner = subscriber.__self__ if inspect.ismethod(subscriber) else subscriber
    via = getattr(owner, "default_via", None)
    return via if isinstance(via, Delivery) else None


@attrs.define(eq=False)
class Receiver:
    """One handler for one type of event, as a blinker receiver."""

    name: str
    call: Handler
    subscription: "Subscription"
    order: int = attrs.Factory(_order.__next__)
    plain: object = None  # The function, if it was connected with blinker's own API.

    def __call__(self, sender: object, event: Event) -> None:
        """For those who call the signal's own `send`."""
        try:
            self.call(event)
        except Full as full:
            full.mailbox.wait(full.mailbox.mark(for_room=True))


class Subscription:
    """What `subscribe` returns. Close it, or leave its `with` block, to unsubscribe."""

    def __init__(
        self,
        subscriber: object,
        handlers: list[tuple[str, Handler]],
        via: Delivery | None,
        critical: bool,
        report: Callable[[Exception, Event, "Subscription"], None],
        remove: Callable[["Subscription"], None],
    ) -> None:
        if via is not None and not isinstance(via, Delivery):
            raise TypeError(f"via= takes a Delivery, such as ThreadDelivery(), not {via!r}")
        via = via or _default_via(subscriber)
        for _, handler in handlers:
            check_handler(handler)
        awaits = any(is_async(handler) for _, handler in handlers)
        if critical and (via or awaits):
            raise ValueError(
                "a critical subscriber runs inline: it takes no via=, default_via or async def"
            )
        self._subscriber = subscriber
        self._critical = critical
        self._report = report
        self._remove = remove
        self._errors = 0
        self._lock = threading.RLock()
        self._mailbox = via and self._new_mailbox(via)
        self._awaits = awaits
        self._home_loop = running_loop() if awaits else None
        self._loop_mailboxes: dict[Any, Mailbox] = {}
        if awaits:
            on_fork(self, Subscription._after_fork)
        self._receivers = [
            Receiver(name, call, self)
            for wanted, handler in handlers
            for call in [self._route(handler)]
            for name in (EVENT_CLASSES if wanted == ANY else [wanted])
        ]

    def flush(self, timeout: float | None = None) -> bool:
        """Wait until what is queued has been handled. False if that did not happen in time."""
        deadline = math.inf if timeout is None else monotonic() + timeout
        waited = [
            mailbox.wait(mailbox.mark(), max(0.0, deadline - monotonic()))
            for mailbox in self._mailboxes()
        ]
        return all(waited)

    def close(self) -> None:
        """Unsubscribe, and wait for what is already queued. Safe from inside a handler."""
        self._detach()
        self.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _detach(self) -> None:
        for receiver in self._receivers:
            receiver.call = _ignore  # Takes effect even on an event that is being sent.
        self._remove(self)

    def _mailboxes(self) -> list[Mailbox]:
        return [self._mailbox] if self._mailbox else list(self._loop_mailboxes.values())

    def _new_mailbox(self, delivery: Delivery) -> Mailbox:
        return Mailbox(delivery, lambda error, event: self._report(error, event, self))

    def _route(self, handler: Handler) -> Handler:
        if self._mailbox or is_async(handler):
            return functools.partial(self._post, handler)
        return handler

    def _after_fork(self) -> None:
        """The parent's event loops do not run in the child, so the child's own takes over."""
        self._lock, self._home_loop, self._loop_mailboxes = threading.RLock(), None, {}

    def _post(self, handler: Handler, event: Event, letter: Letter | None = None) -> None:
        """Ctrl-C and its kin must not cost the subscriber an event, so this tries again.

        `letter` is a parameter only so that it is bound before any instruction has run.
        """
        try:
            letter = Letter(handler, event)
            mailbox = self._mailbox or self._loop_mailbox()
            if mailbox.delivery.closed:
                self._detach()
            elif mailbox.put(letter):
                raise Full(mailbox)
        except Exception:
            raise
        except BaseException:
            with contextlib.suppress(Exception):
                mailbox = self._mailbox or self._loop_mailbox()
                mailbox.put(letter or Letter(handler, event), again=True)
            raise

    def _loop_mailbox(self) -> Mailbox:
        home = self._home_loop
        loop = home if home and not home.is_closed() else running_loop()
        if loop is None:
            raise RuntimeError(
                "an async handler needs an event loop: subscribe it inside one, "
                "or drive the stream with `await stream`"
            )
        with self._lock:
            if loop not in self._loop_mailboxes:
                live = {k: v for k, v in self._loop_mailboxes.items() if not k.is_closed()}
                self._loop_mailboxes = live | {loop: self._new_mailbox(AsyncioDelivery(loop))}
            return self._loop_mailboxes[loop]
