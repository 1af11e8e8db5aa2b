"""Turns what a source gives into published events. It does no I/O: the drivers do.

A driver asks the pump for steps, which are generators, and advances them through `Pump.advance`.
Between two advances the driver may be away for any length of time: in the body of a user's loop, or
waiting on an event loop. Another caller, such as `Client.close`, may then publish the ending for
it. The `_turn` lock keeps the two apart.

An exception can come between any two instructions, since signal handlers raise them. Nothing here
tries to prevent that. `abort` gives the interrupted event to the subscribers that have not had it,
and then has the reader close the stream.
"""

import threading
from collections import deque
from collections.abc import Iterator
from time import monotonic

from llmevents import events as ev
from llmevents.bus.bus import Bus, Plan, Trouble, amend, in_order, subscriber_error
from llmevents.bus.queues import Mailbox, Stop
from llmevents.bus.subscription import Receiver, Subscription
from llmevents.errors import Failure, StreamError
from llmevents.formats.framing.frames import Frame
from llmevents.message import Message
from llmevents.outcome import ErrorInfo, ErrorKind
from llmevents.parser.engine import Reader
from llmevents.stream.foreign import chunk_to_frame, failure_of
from llmevents.stream.snapshot import without
from llmevents.stream.source import Source

# Closing is tried again if a second Ctrl-C or a lack of memory interrupts it.
_CLOSING_ATTEMPTS = 3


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
        self.unyielded: list[ev.Event] = []  # Published by `abort`, and owed to the user's loop.
        self.advancing_on: int | None = None  # The thread that is inside `advance` or `abort`.
        self.async_backlog: dict[Mailbox, int] = {}  # What `async def` handlers owe it.
        self.subscriptions: list[Subscription] = []  # For this stream alone.
        self._plans: dict[type, tuple[Plan, Plan]] = {}
        self._parsing = threading.RLock()
        self._turn = threading.RLock()
        self._sending: tuple[ev.Event, Iterator[Receiver]] | None = None
        self._is_parents = False
        self._unexpected: Exception | None = None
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

    def abort_if_idle(self) -> bool:
        """Publish the ending from this thread, and return True, unless the driver is at work."""
        if not self._turn.acquire(blocking=False):
            return False
        try:
            if idle := self.advancing_on is None:
                self.abort(None)
        finally:
            self._turn.release()
        return idle

    def disown(self) -> None:
        """In a forked child. The source, and telling the subscribers, remain the parent's."""
        self._is_parents = self.end is None
        self.source, self.bus, self.subscriptions, self.full = Source(), Bus(), [], []
        self._parsing, self._turn = threading.RLock(), threading.RLock()
        if self._sending:  # A handler may have forked. The parent tells the subscribers after it.
            deque(self._sending[1], maxlen=0)
        self._sending, self.async_backlog = None, {}
        self.stop.requested, self.stop.wake = True, None

    def add(self, subscription: Subscription) -> None:
        with self.bus._lock:
            if self.end is None:
                self.subscriptions = [*self.subscriptions, subscription]
                self._plans = {}

    def remove(self, subscription: Subscription) -> None:
        with self.bus._lock:
            self.subscriptions = [s for s in self.subscriptions if s is not subscription]
            self._plans = {}

    def all_subscriptions(self) -> list[Subscription]:
        return [*self.bus._subscriptions, *self.subscriptions]

    def message(self) -> Message:
        with self._parsing:
            if self.end:
                return self.end.message
            return without(self.reader.message(), list(self.reader.out))

    # Steps

    def advance(self, step: Iterator[ev.Event]) -> ev.Event | None:
        """Run a step up to its next event. `None` if it has no more."""
        with self._turn:
            self.advancing_on = threading.get_ident()
            event = next(step, None)
            self.advancing_on = None
        return event

    def abort(self, error: BaseException | None) -> None:
        """Publish the rest of the stream's ending, whatever `error` has interrupted.

        An `Exception` makes the stream fail. Anything else cancels it.
        """
        with self._turn:
            self.advancing_on = threading.get_ident()
            for _ in range(_CLOSING_ATTEMPTS):
                try:
                    self._note(error)
                    self._resume_sending()
                    self.unyielded += self.finish()
                    break
                except BaseException as another:
                    error = another
            self.advancing_on = None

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
        self.reader.start()
        self.reader.retry_delay = 0.0
        try:
            self.source.start_clock()
        except Failure as failure:
            self.reader.fail(failure.error, failure.outcome)
        yield from self._publish_pending()

    def absorb(self, chunk: object) -> Iterator[ev.Event]:
        """Only the driver uses the framer, so this much needs no lock."""
        reader = self.reader
        reader.request_id = self.source.request_id
        if type(chunk) is bytes:
            frames = reader.framer.feed(chunk)
        elif isinstance(chunk, bytes | bytearray | memoryview):
            frames = reader.framer.feed(bytes(chunk))
        else:
            reader.decoded_chunks = True
            try:
                frames = [frame] if (frame := chunk_to_frame(chunk)) else []
            except Exception as error:  # The source gave something that is no chunk.
                return self.break_off(error)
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
        failure = failure_of(error)
        self.reader.request_id = self.source.request_id
        yield from self._read(self.reader.frames_before_failure())
        if self.wants_input:
            self._note_cause(error)
            with self._parsing:
                self.reader.fail(failure.error, failure.outcome)
            yield from self._publish_pending()

    def finish(self) -> Iterator[ev.Event]:
        """Close the grammar, unless it is closed, and publish what is left."""
        with self._parsing:
            self.reader.abort(self._unexpected)
        yield from self._publish_pending()

    def release(self) -> None:
        self.bus._stoppers.pop(self.reader.assembler.stream_id, None)
        self.subscriptions, self._plans = [], {}

    def time_left(self) -> float | None:
        """Until `total_timeout`, which a full mailbox must not hold up."""
        deadline = self.source.deadline
        return None if deadline is None else max(0.0, deadline - monotonic())

    @property
    def is_stopping(self) -> bool:
        """Whether it was cancelled or has run out of time, so that nothing should hold it back."""
        return self.stop.requested or self.time_left() == 0

    def raise_interrupt(self) -> None:
        """Ctrl-C and its kin wait for the grammar's sake, but for nothing else."""
        if self._fatal and not isinstance(self._fatal, Exception):
            raise self._fatal

    def result(self) -> Message:
        self.raise_interrupt()
        if self._is_parents:
            raise RuntimeError("this stream began before a fork, and only the parent can finish it")
        if self.end is None or (self._unexpected and not self.end.message.error):
            raise self._unexpected or RuntimeError("the stream could not be closed")
        message, fatal = self.end.message, self._fatal
        if fatal and self.bus._on_error == "raise":
            raise fatal
        if message.error:
            by_subscriber = message.error.kind is ErrorKind.SUBSCRIBER
            raise StreamError(message.error, message) from fatal if by_subscriber else self._cause
        return message

    # Inner workings

    def _note(self, error: BaseException | None) -> None:
        if isinstance(error, Exception):
            self._unexpected = self._unexpected or error
            self._note_cause(error)
            self.source.interrupt()
        else:
            self.request_stop(None if isinstance(error, GeneratorExit) else error)

    def _note_cause(self, error: Exception) -> None:
        cause = error.__cause__ if isinstance(error, Failure) else error
        self._cause = None if self.reader.masker.leaks(cause) else cause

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
        reader, bus = self.reader, self.bus
        event = reader.out[0]
        if type(event) is ev.MessageEnd:
            event = reader.out[0] = self._settle_end(event)
        plan = None if self.subscriptions else bus._plans.get(type(event))
        receivers = iter(self._plan(event) if plan is None else plan)
        reader.published.add(event)
        self._sending = event, receivers  # From here on, `_resume_sending` can finish the job.
        reader.out.popleft()
        if trouble := bus._send(event, receivers):
            event = self._deal_with(trouble)
        if self.end is not None:
            self._after_end(self.end)
        return event

    def _resume_sending(self) -> None:
        if self._sending:
            (event, receivers), out = self._sending, self.reader.out
            if out and out[0] is event:
                out.popleft()
            if trouble := self.bus._send(event, receivers):
                self._deal_with(trouble)
            if self.end and not out:
                self._after_end(self.end)

    def _settle_end(self, end: ev.MessageEnd) -> ev.MessageEnd:
        """A stop that comes before `message_end` is published still changes it."""
        with self._parsing:
            if self.stop.requested:
                failed = isinstance(self._fatal, Exception) and subscriber_error(self._fatal)
                end = amend(end, self.reader.masker.error(failed) if failed else None)
            self.end = end
        return end

    def _after_end(self, end: ev.MessageEnd) -> None:
        self.bus._forget(end.stream_id)
        self.async_backlog = self.bus._async_backlog(self.subscriptions)
        self._sending = None

    def _plan(self, event: ev.Event) -> Plan:
        cls, shared = type(event), self.bus._plan(event)
        if not self.subscriptions:
            return shared
        plans = self._plans
        cached = plans.get(cls)
        if cached is None or cached[0] is not shared:
            own = [r for s in self.subscriptions for r in s._receivers if r.name == cls.type]
            cached = plans[cls] = shared, in_order([*shared, *self.bus._audible(cls, own)])
        return cached[1]

    def _deal_with(self, trouble: Trouble) -> ev.Event:
        if isinstance(trouble.event, ev.MessageEnd):
            self.end = trouble.event
        self.full += trouble.full
        if trouble.fatal:
            self.request_stop(trouble.fatal)
        return trouble.event
