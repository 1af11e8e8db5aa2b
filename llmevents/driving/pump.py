"""Turns what a source gives into published events. It does no I/O: the drivers do."""

import threading
from collections.abc import Iterator
from time import monotonic
from typing import Any

from llmevents import events as ev
from llmevents.bus import Bus, Plan, Trouble, amend, in_order, subscriber_error
from llmevents.dispatch.mailbox import Mailbox, Stop
from llmevents.dispatch.subscription import Subscription
from llmevents.driving.snapshot import without
from llmevents.errors import Failure, StreamError
from llmevents.framing.frames import Frame
from llmevents.message import Message
from llmevents.outcome import ErrorInfo, ErrorKind
from llmevents.reader import Reader
from llmevents.sources.base import Source
from llmevents.sources.foreign import chunk_to_frame, failure_of


class Pump:
    """Each step is a generator that publishes an event, then yields it.

    Events that are not yet published wait in the reader, so a step may be dropped half-way:
    `finish` carries on from there.
    """

    def __init__(self, source: Source, reader: Reader, bus: Bus) -> None:
        self.source = source
        self.reader = reader
        self.bus = bus
        self.stop = Stop()
        self.full: list[Mailbox] = []  # The driver waits for room in these.
        self.events_wanted = True  # If not, a step may skip yields while no mailbox is full.
        self.end: ev.MessageEnd | None = None
        self.async_backlog: dict[Mailbox, int] = {}  # What `async def` handlers owe it.
        self.subscriptions: list[Subscription] = []  # For this stream alone.
        self._plans: dict[type, tuple[Plan, Plan]] = {}
        self._parsing = threading.RLock()
        self._fatal: BaseException | None = None
        self._cause: BaseException | None = None
        self._quiet_since: float | None = None

    # From any thread

    def request_stop(self, fatal: BaseException | None = None) -> None:
        if fatal and not (self._fatal and isinstance(fatal, Exception)):
            self._fatal = fatal
        self.stop.requested = True
        if self.end is None:
            self.source.interrupt()
        if wake := self.stop.wake:
            wake()

    @property
    def interrupted(self) -> bool:
        return isinstance(self._fatal, KeyboardInterrupt)

    def interrupt(self) -> None:
        """From a signal handler, which may be inside `request_stop` and hold the source's locks."""
        if self.stop.requested:
            self._fatal = KeyboardInterrupt()
        else:
            self.request_stop(KeyboardInterrupt())

    def add(self, subscription: Subscription) -> None:
        with self.bus._lock:
            if self.end is None:
                self.subscriptions = [*self.subscriptions, subscription]
                self._plans = {}

    def remove(self, subscription: Subscription) -> None:
        with self.bus._lock:
            self.subscriptions = [s for s in self.subscriptions if s is not subscription]
            self._plans = {}

    def message(self) -> Message:
        with self._parsing:
            if self.end:
                return self.end.message
            return without(self.reader.message(), list(self.reader.out))

    # Steps

    @property
    def wants_input(self) -> bool:
        reader = self.reader
        return not (self.stop.requested or reader.done or reader.retry_delay is not None)

    def next_attempt(self) -> float | None:
        """The delay before the next attempt, or `None` if none is due."""
        delay, self.reader.retry_delay = self.reader.retry_delay, None
        self._quiet_since = None
        if delay is None or self.stop.requested:
            return None
        self._cause = None
        return delay

    def attach(self) -> None:
        """Until `release`, the bus can stop this stream for a handler that failed elsewhere."""
        self.bus._stoppers[self.reader.assembler.stream_id] = self.request_stop

    def begin(self) -> Iterator[ev.Event]:
        self.attach()
        self.source.start_clock()
        self.reader.start(self.source.request)
        self.reader.retry_delay = 0.0
        return self._publish_pending()

    def absorb(self, chunk: object) -> Iterator[ev.Event]:
        reader = self.reader
        reader.request_id = self.source.request_id
        if type(chunk) is bytes:
            frames = reader.framer.feed(chunk)
        elif isinstance(chunk, bytes | bytearray | memoryview):
            frames = reader.framer.feed(bytes(chunk))
        else:
            reader.decoded_chunks = True
            frames = [frame] if (frame := chunk_to_frame(chunk)) else []
        return self._read(frames, self.source.patience)

    def reach_eof(self) -> Iterator[ev.Event]:
        self.reader.request_id = self.source.request_id
        yield from self._read(self.reader.framer.close())
        if self.wants_input:
            with self._parsing:
                self.reader.close()
            yield from self._publish_pending()

    def break_off(self, error: Exception) -> Iterator[ev.Event]:
        """The source raised."""
        failure, masker = failure_of(error), self.reader.masker
        self.reader.request_id = self.source.request_id
        yield from self._read(self.reader.frames_before_failure())
        if self.wants_input:
            cause = error.__cause__ if isinstance(error, Failure) else error
            self._cause = None if masker.leaks(cause) else cause
            with self._parsing:
                self.reader.fail(failure.error, failure.outcome)
            yield from self._publish_pending()

    def finish(self) -> Iterator[ev.Event]:
        """Close the grammar, unless it is closed. `amend` makes it a subscriber's error."""
        if not self.reader.done:
            with self._parsing:
                self.reader.start(self.source.request)
                self.reader.cancel()
        return self._publish_pending()

    def release(self) -> None:
        self.bus._stoppers.pop(self.reader.assembler.stream_id, None)
        self.subscriptions, self._plans = [], {}

    def time_left(self) -> float | None:
        """Until `total_timeout`, which a full mailbox must not hold up."""
        deadline = self.source.deadline
        return None if deadline is None else max(0.0, deadline - monotonic())

    def raise_interrupt(self) -> None:
        """Ctrl-C and its kin wait for the grammar's sake, but for nothing else."""
        if self._fatal and not isinstance(self._fatal, Exception):
            raise self._fatal

    def result(self) -> Message:
        assert self.end is not None
        message, fatal = self.end.message, self._fatal
        self.raise_interrupt()
        if fatal and self.bus._on_error == "raise":
            raise fatal
        if message.error:
            by_subscriber = message.error.kind is ErrorKind.SUBSCRIBER
            raise StreamError(message.error, message) from fatal if by_subscriber else self._cause
        return message

    # Inner workings

    def _read(self, frames: list[Frame], patience: float | None = None) -> Iterator[ev.Event]:
        reader, stop = self.reader, self.stop
        out, quiet = reader.out, True
        for frame in frames:
            if stop.requested or reader.done or reader.retry_delay is not None:
                return
            with self._parsing:
                reader.read(frame)
            while out:
                event = self._publish()
                quiet = quiet and type(event) is ev.RawFrame
                if self.events_wanted or self.full:
                    yield event
        if not quiet:
            self._quiet_since = None
        elif patience and self.wants_input:
            yield from self._check_patience(patience)

    def _check_patience(self, patience: float) -> Iterator[ev.Event]:
        self._quiet_since = self._quiet_since or monotonic()
        if monotonic() - self._quiet_since > patience:
            detail = f"the server sent nothing but keep-alives for {patience:g} s"
            error = ErrorInfo(ErrorKind.TIMEOUT, detail, retryable=True)
            yield from self.break_off(Failure(error, "read_error"))

    def _publish_pending(self) -> Iterator[ev.Event]:
        while self.reader.out:
            yield self._publish()

    def _publish(self) -> ev.Event:
        out, bus = self.reader.out, self.bus
        cls = type(out[0])
        if cls is ev.MessageEnd:
            return self._publish_end()
        plan = None if self.subscriptions else bus._plans.get(cls)
        event = out.popleft()
        if trouble := bus._send(event, self._plan(cls) if plan is None else plan):
            self._deal_with(trouble)
        return event

    def _publish_end(self) -> ev.Event:
        with self._parsing:
            end: Any = self.reader.out.popleft()
            if self.stop.requested:
                failed = isinstance(self._fatal, Exception) and subscriber_error(self._fatal)
                end = amend(end, self.reader.masker.error(failed) if failed else None)
            self.end = end
        if trouble := self.bus._send(end, self._plan(ev.MessageEnd)):
            self.end = end = trouble.event  # type: ignore[assignment]
            self._deal_with(trouble)
        self.bus._forget(end.stream_id)
        self.async_backlog = self.bus._async_backlog(self.subscriptions)
        assert isinstance(end, ev.MessageEnd)
        return end

    def _plan(self, cls: type[ev.Event]) -> Plan:
        shared = self.bus._plan(cls)
        if not self.subscriptions:
            return shared
        plans = self._plans
        cached = plans.get(cls)
        if cached is None or cached[0] is not shared:
            own = [r for s in self.subscriptions for r in s._receivers if r.name == cls.type]
            cached = plans[cls] = shared, in_order([*shared, *self.bus._audible(cls, own)])
        return cached[1]

    def _deal_with(self, trouble: Trouble) -> None:
        self.full += trouble.full
        if trouble.fatal:
            self.request_stop(trouble.fatal)
