"""`through=`: the steps that give one subscriber its own copy of the events.

Users pass stages, which may be shared. Each subscription gets a copy of its own, which holds its
state. A stage takes an event, and returns the events to pass on. A paced stage also holds events
back until `poll` finds them due. A `Pipeline` chains the stages, and numbers what comes out afresh.

Neither does any I/O or has a thread. `SSEBody` polls its pipeline itself, and on a bus a `Pacer`
does.
"""

import copy
import threading
import time
import weakref
from collections.abc import Callable, Iterable

import attrs

from llmevents.system.process import ExitStep, at_exit, new_lock, on_fork
from llmevents.system.threads import start_thread
from llmevents.transcript.runs import OpenTree
from llmevents.values.errors import ConfigTypeError, Failure
from llmevents.values.events import End, Event, Start
from llmevents.values.outcome import ErrorInfo, ErrorKind

Report = Callable[[Exception], None]


class Stage:
    """The base class for your own transform of events. Override `push`.

    Keep the grammar: a start that you pass on needs its end, and an end holds what its deltas did.
    `seq` is numbered afresh for you. If a method raises, the exception is reported like a
    handler's, and this subscriber's copy of that stream or run ends with a `subscriber` error.

    Attributes:
        is_paced: Set it to true if the stage holds events back until `poll` finds them due.
        errors: Append an exception that you have dealt with, to have it reported.
    """

    is_paced = False
    errors: list[Exception]

    def for_subscriber(self) -> "Stage":
        """Return the stage that one subscription is to use. By default it is a deep copy."""
        return copy.deepcopy(self)

    def push(self, event: Event) -> Iterable[Event]:
        """Take the next event, of any stream or run. Return the events to pass on now."""
        return [event]

    def poll(self, *, everything: bool) -> Iterable[Event]:
        """Return the events that are due, or with `everything` all that are held."""
        return []

    def is_holding(self) -> bool:
        """Whether `poll` is to be called, which it then is 60 times a second."""
        return False


class Pipeline:
    """Applies stages to events that you pass on yourself, as `through=` does on a bus.

    It drops the events of a stream or run whose start it has not had, since a transform needs the
    whole of a block's text. `push` and `poll` return the events to pass on, and give any stage's
    exception to `report`.
    """

    TICK = 1 / 60  # While `is_holding()`, call `poll` this often, in seconds.

    def __init__(self, through: Iterable[Stage]) -> None:
        self._given = list(through) if isinstance(through, Iterable) else [through]
        for stage in self._given:
            if not isinstance(stage, Stage):
                raise ConfigTypeError(
                    f"through= takes transforms, such as [Smooth()], not {stage!r:.80}"
                )
        self.reset()
        self.is_paced = any(stage.is_paced for stage in self._stages)

    def reset(self) -> None:
        self._stages = [stage.for_subscriber() for stage in self._given]
        self._errors: list[Exception] = []
        for stage in self._stages:
            stage.errors = self._errors
        self._open: set[str] = set()
        self._delivered = OpenTree()

    def push(self, event: Event, report: Report) -> list[Event]:
        if isinstance(event, Start):
            self._open.add(event.stream_id)
        elif event.stream_id not in self._open:
            return []
        elif isinstance(event, End):
            self._open.discard(event.stream_id)
        try:
            events = [event]
            for stage in self._stages:
                events = [made for each in events for made in stage.push(each)]
            events = self._numbered(events)
        except Exception as error:
            self._errors.append(error)
            events = self._give_up(event.stream_id, error)
        while self._errors:
            report(self._errors.pop(0))
        return events

    def poll(self, report: Report, *, everything: bool = False) -> list[Event]:
        events: list[Event] = []
        try:
            for stage in self._stages:
                events = [made for each in events for made in stage.push(each)]
                events += stage.poll(everything=everything)
            events = self._numbered(events)
        except Exception as error:  # There is no telling whose events have been lost.
            self._errors.append(error)
            events = [e for id in list(self._delivered.open) for e in self._give_up(id, error)]
        while self._errors:
            report(self._errors.pop(0))
        return events

    def is_holding(self) -> bool:
        return any(stage.is_holding() for stage in self._stages)

    def has_open_streams(self) -> bool:
        return bool(self._open)

    def _give_up(self, id: str, error: Exception) -> list[Event]:
        # The exception's text may quote what the stage was there to hide.
        failure = ErrorInfo(ErrorKind.SUBSCRIBER, f"a transform raised {type(error).__name__}")
        closing = self._delivered.close(failure, "subscriber_error", under=id)
        self._open -= {id, *(event.stream_id for event in closing)}
        return closing

    def _numbered(self, events: list[Event]) -> list[Event]:
        numbered = []
        for event in events:
            if not isinstance(event, Start):
                if (last := self._delivered.last_of(event.stream_id)) is None:
                    continue
                if event.seq != last.seq + 1 or event.time < last.time:
                    event = attrs.evolve(event, seq=last.seq + 1, time=max(event.time, last.time))
            self._delivered.add(event)
            numbered.append(event)
        return numbered


class Pacer:
    """Drives a paced pipeline, on a thread that lasts for as long as events are held back.

    Args:
        deliver: It queues an event for the subscriber, and does not block.
        report: It is given a transform's error, and the event that was being passed on.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        deliver: Callable[[Event], None],
        report: Callable[[Exception, Event], None],
    ) -> None:
        self._pipeline, self._deliver, self._report = pipeline, deliver, report
        self._lock = new_lock()
        self._thread: threading.Thread | None = None
        on_fork(self, Pacer._after_fork)
        _pacers.add(self)

    def push(self, event: Event) -> None:
        with self._lock:
            self._latest = event
            self._pass_on(self._pipeline.push(event, self._report_latest))
            if self._thread is None and self._pipeline.is_holding():
                try:
                    self._thread = start_thread("llmevents-smooth", self._run)
                except Failure:
                    self.release_all()

    def release_all(self) -> None:
        with self._lock:
            self._pass_on(self._pipeline.poll(self._report_latest, everything=True))

    def _run(self) -> None:
        while True:
            time.sleep(Pipeline.TICK)
            with self._lock:
                self._pass_on(self._pipeline.poll(self._report_latest))
                if not self._pipeline.is_holding():
                    self._thread = None
                    return

    def _pass_on(self, events: list[Event]) -> None:
        for event in events:
            try:
                self._deliver(event)
            except Exception as error:
                self._report(error, event)

    def _report_latest(self, error: Exception) -> None:
        self._report(error, self._latest)

    def _after_fork(self) -> None:
        self._thread = None
        self._pipeline.reset()  # The parent delivers what is held.


_pacers: "weakref.WeakSet[Pacer]" = weakref.WeakSet()


def _release_at_exit() -> None:
    for pacer in list(_pacers):
        pacer.release_all()


at_exit(ExitStep.RELEASE_PACED, _release_at_exit)
