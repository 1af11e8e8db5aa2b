"""`through=`: the steps that give one subscriber its own copy of the events.

A `Step` is what users pass, and may be shared. For each subscription it makes stages, which hold
the state. A stage takes an event, and returns the events to pass on. A paced stage also holds
events back until `poll` finds them due. A `Pipeline` chains the stages, and numbers what comes out
afresh.

Neither does any I/O or has a thread. `SSEBody` polls its pipeline itself, and on a bus a `Pacer`
does.
"""

import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

import attrs

from llmevents.errors import ConfigTypeError, Failure
from llmevents.events import End, Event, Start
from llmevents.process import ExitStep, at_exit, new_lock, on_fork
from llmevents.threads import start_thread

TICK = 1 / 60  # A pipeline that holds events back is polled this often, in seconds.
Report = Callable[[Exception], None]


class Stage(ABC):
    """One subscription's state for a step. A paced stage holds events back until they are due."""

    is_paced = False

    @abstractmethod
    def push(self, event: Event, report: Report) -> list[Event]:
        """`report` takes the error of a user's transform, which must not stop the events."""

    def poll(self, *, everything: bool) -> list[Event]:
        return []

    def is_holding(self) -> bool:
        return False


class Step(ABC):
    """The base of everything that `through=` takes."""

    @abstractmethod
    def _stages(self) -> list[Stage]:
        """Make new stages for a `Pipeline`. It is private because stages are not public."""


class Pipeline:
    """The stages of one subscription, in order.

    It drops the events of a stream or run whose start it has not had, since a transform needs the
    whole of a block's text.
    """

    def __init__(self, through: Iterable[Step]) -> None:
        self._steps = list(through) if isinstance(through, Iterable) else [through]
        for step in self._steps:
            if not isinstance(step, Step):
                raise ConfigTypeError(
                    f"through= takes transforms, such as [Smooth()], not {step!r:.80}"
                )
        self.reset()
        self.is_paced = any(stage.is_paced for stage in self._stages)

    def reset(self) -> None:
        self._stages = [stage for step in self._steps for stage in step._stages()]  # noqa: SLF001
        self._open: set[str] = set()
        self._last: dict[str, Event] = {}

    def push(self, event: Event, report: Report) -> list[Event]:
        if isinstance(event, Start):
            self._open.add(event.stream_id)
        elif event.stream_id not in self._open:
            return []
        elif isinstance(event, End):
            self._open.discard(event.stream_id)
        events = [event]
        for stage in self._stages:
            events = [made for each in events for made in stage.push(each, report)]
        return list(map(self._numbered, events))

    def poll(self, report: Report, *, everything: bool = False) -> list[Event]:
        events: list[Event] = []
        for stage in self._stages:
            events = [made for each in events for made in stage.push(each, report)]
            events += stage.poll(everything=everything)
        return list(map(self._numbered, events))

    def is_holding(self) -> bool:
        return any(stage.is_holding() for stage in self._stages)

    def has_open_streams(self) -> bool:
        return bool(self._open)

    def _numbered(self, event: Event) -> Event:
        last = None if isinstance(event, Start) else self._last.get(event.stream_id)
        if last and (event.seq != last.seq + 1 or event.time < last.time):
            event = attrs.evolve(event, seq=last.seq + 1, time=max(event.time, last.time))
        if isinstance(event, End):
            self._last.pop(event.stream_id, None)
        else:
            self._last[event.stream_id] = event
        return event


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
            time.sleep(TICK)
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
