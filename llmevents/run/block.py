"""The life of a run's or a tool run's `with` block: its start, its children, and its one end.

Leaving a block cancels the children that are unfinished, and waits for their ends. Then the block's
own end is published. A child on another thread or task ends itself. One that cannot, such as a
generator that is suspended on this very thread, has its ending published for it. So has one that
takes longer than `CHILD_TIMEOUT`, because an application that hangs is worse than a tool whose
outcome is reported as unknown.

`step` does one round of that, and returns what to wait for. The caller blocks or awaits, and calls
it again. Every part of it may be repeated, so whatever an exception such as Ctrl-C interrupts,
`abort` can begin again from the top.
"""

import contextlib
import logging
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from llmevents import events as ev
from llmevents.bus.queues import Backlog
from llmevents.delivery import WorkerThread, current_task
from llmevents.errors import RunCancelled, describe, describe_exception, subscriber_error
from llmevents.grammar.runs import STOPPED, UNKNOWN, error_result
from llmevents.jsonvalue import fix_surrogates
from llmevents.keys import KeyFilter, without_keys
from llmevents.message import ToolCall, ToolResult
from llmevents.outcome import Usage
from llmevents.process import ExitStep, at_exit, check_for_fork, on_fork
from llmevents.run.sender import MakeEvent, Sender
from llmevents.stream.parents import Parent, choosing_parent
from llmevents.threads import Latch

CHILD_TIMEOUT = 5.0
POLL_INTERVAL = 0.01
_ABORT_TIMEOUT = 1.0
_ABORT_ATTEMPTS = 3

_log = logging.getLogger("llmevents")
_open_blocks: dict["Block", None] = {}


def open_runs(run_id: str) -> list["RunBlock"]:
    runs = (block for block in list(_open_blocks) if isinstance(block, RunBlock))
    return [run for run in runs if run.sender.channel.stream_id == run_id]


class Block(ABC):
    """What runs and tool runs share.

    Attributes:
        thread: The thread that entered it.
        error: The exception with which it was left.
        to_raise: A handler's fatal error, which leaving the block must raise.
        backlog: What `async def` handlers had yet to handle when it ended.
        is_abandoned: Its own task has gone on without leaving it, as happens to a generator's.
    """

    def __init__(self, sender: Sender, inside: Parent) -> None:
        self.sender, self.inside = sender, inside
        self.ended = Latch()
        self.thread: threading.Thread | None = None
        self.error: BaseException | None = None
        self.to_raise: BaseException | None = None
        self._task: Callable[[], Any] = lambda: None  # It weakly holds the task that entered.
        self._left_at = 0.0
        self.backlog: Backlog = {}
        self.is_abandoned = False

    @abstractmethod
    def _begin(self) -> BaseException | None:
        """Join the parent and publish the start. Returns a handler's fatal error."""

    @abstractmethod
    def _publish_end(self) -> None:
        """Publish the end event. Calling this again publishes nothing more."""

    @abstractmethod
    def swallows(self, error: BaseException) -> bool:
        """Whether leaving the `with` block suppresses this exception."""

    def raise_lost_cancel(self, error: BaseException) -> None:  # noqa: B027
        """`error` is being swallowed. If it has taken the place of a task's cancel, raise that."""

    def enter(self) -> None:
        check_for_fork()
        self.thread = threading.current_thread()
        if task := current_task():
            self._task = weakref.ref(task)
        _open_blocks[self] = None
        if fatal := self._begin():
            raise fatal
        self.inside.open()
        self.sender.wait_for_room(self.inside.cancelled)

    def cancel(self) -> None:
        self.inside.cancel()

    def leave(self, error: BaseException | None) -> None:
        self.error, self._left_at = self.error or error, monotonic()
        if error and not isinstance(error, Exception):
            self.cancel()
        self.inside.leave()

    def step(self, *, awaiting: bool = False, force: bool = False) -> Latch | None:
        """Return the `ended` of a child to wait for. If there is none, publish the block's end."""
        children = self.inside.children
        while not self.inside.close_if_childless():
            for child in list(children):
                child.cancel()
            for child in list(children):
                if child.publishing_thread == threading.get_ident():
                    self.inside.release(child)  # We are inside its handler, so it must end later.
                elif force or not child.can_end_itself(monotonic() - self._left_at, awaiting):
                    child.end_if_idle()
                if child.ended.is_set:
                    self.inside.release(child)
            for child in list(children):
                return child.ended
        self._end()
        return None

    def abort(self, error: BaseException | None) -> None:
        """End the block now, wherever `error` has interrupted entering or leaving it."""
        for _ in range(_ABORT_ATTEMPTS):
            with contextlib.suppress(BaseException):  # It is a second Ctrl-C.
                self.leave(error)
                deadline = monotonic() + _ABORT_TIMEOUT
                while (child_ended := self.step(force=True)) and monotonic() < deadline:
                    child_ended.wait(POLL_INTERVAL)
                self._end()
                return

    @property
    def publishing_thread(self) -> int | None:
        return self.sender.publishing_thread

    def can_end_itself(self, waited: float, awaiting: bool) -> bool:
        if self.thread is threading.current_thread():
            task = self._task()
            is_running = awaiting and task and task is not current_task() and not task.done()
        else:
            is_running = self.thread and self.thread.is_alive()
        if is_running and waited >= CHILD_TIMEOUT:
            _log.warning(
                "a tool or run was still running %g s after it was cancelled", CHILD_TIMEOUT
            )
        return bool(is_running) and waited < CHILD_TIMEOUT

    def end_if_idle(self) -> None:
        self.is_abandoned = self.is_abandoned or self._task() is current_task()
        self.cancel()
        if self.inside.state != "closed":
            self.inside.state = "closing"
        if self.sender.lock.acquire(blocking=False):
            try:
                self.step(force=True)
            finally:
                self.sender.lock.release()

    def leave_to_parent_process(self) -> None:
        self.sender.channel.disconnect()
        self.inside.children.clear()
        self.inside.state = "closed"

    def _end(self) -> None:
        self.inside.state = "closed"
        self._publish_end()
        _open_blocks.pop(self, None)
        if self.inside.above:
            self.inside.above.release(self)
        self.ended.set()

    def _failure(self) -> Exception | None:
        """The exception that the block failed with, as opposed to one that only stopped it."""
        error = self.error
        if not isinstance(error, Exception):
            return None
        is_stop = self.inside.cancelled.is_set and _is_run_cancelled(error, lambda stop: True)
        return None if is_stop else error


class RunBlock(Block):
    """The block of a `Run`.

    Attributes:
        fatal: The error of a critical subscriber, which has stopped the run.
    """

    def __init__(self, sender: Sender, inside: Parent, name: str | None) -> None:
        super().__init__(sender, inside)
        self.fatal: Exception | None = None
        self._name = name
        # These count the requests to cancel its task, at its start and at its first `RunCancelled`.
        self._cancels_at_start = 0
        self._cancels_at_refusal: int | None = None

    def publish(self, make: MakeEvent, cancelled: Latch) -> None:
        """Send an event from inside the run. A handler's fatal error stops it, and is raised."""
        if fatal := self.sender.send_or_defer(make):
            self.fail(fatal)
            raise fatal
        self.sender.wait_for_room(cancelled)

    def fail(self, error: BaseException) -> None:
        if isinstance(error, Exception):
            self.fatal = self.fatal or error
            self.cancel()

    def swallows(self, error: BaseException) -> bool:
        id = self.sender.channel.stream_id
        return self.inside.cancelled.is_set and _is_run_cancelled(
            error, lambda stop: stop.run_id == id
        )

    def note_refusal(self) -> None:
        if self._cancels_at_refusal is None:
            self._cancels_at_refusal = self._cancels()

    def raise_lost_cancel(self, error: BaseException) -> None:
        """A `TaskGroup` that has both a cancel and a `RunCancelled` raises only the latter."""
        if (more := self._cancels() - self._cancels_at_start) <= 0:
            return
        came_first = (self._cancels_at_refusal or 0) > self._cancels_at_start
        if came_first or more > _cancels_left_by_groups(error):
            raise sys.modules["asyncio"].CancelledError

    def _cancels(self) -> int:
        task = self._task()
        return task.cancelling() if task else 0

    def _begin(self) -> BaseException | None:
        self._cancels_at_start = self._cancels()
        with choosing_parent(self.inside.above) as above:
            self.inside.above = above
            if above:
                self.sender.channel.set_parent(above.channel)
                above.adopt(self)
        self.sender.channel.report_late_errors_to(self.fail)
        return self.sender.send(self._start_event)

    def _publish_end(self) -> None:
        if self.sender.fold.start is None:  # An interrupt came before it was sent.
            self.sender.send(self._start_event)
        self.to_raise = self.sender.send(self._end_event) or self.to_raise or self.fatal
        if self.sender.fold.end:  # It has not been sent yet if a handler is leaving the block.
            self.backlog = self.backlog or self.sender.channel.async_backlog()
            self.sender.channel.close()

    def _start_event(self, id: str, seq: int, time: float) -> ev.RunStart:
        above = self.inside.above
        parent = (above.channel.stream_id, above.tool) if above else (None, None)
        return ev.RunStart(id, seq, time, self._name, dict(self.inside.metadata), *parent)

    def _end_event(self, id: str, seq: int, time: float) -> ev.RunEnd:
        usage = self.sender.fold.usage or Usage()
        return ev.RunEnd(id, seq, time, *self._outcome(), usage, dict(self.inside.metadata))

    def _outcome(self) -> tuple[ev.RunOutcome, str]:
        if self.fatal:
            return "error", fix_surrogates(subscriber_error(self.fatal).detail)
        if failure := self._failure():
            return "error", fix_surrogates(describe_exception(failure))
        if self.inside.cancelled.is_set:
            return "cancelled", ""
        if (reply := self.inside.last_reply) and not reply.complete:
            return "incomplete", describe(reply.error) if reply.error else str(reply.stop_reason)
        return "ok", ""


class ToolBlock(Block):
    """The block of a `ToolRun`. Its index is `inside.tool`.

    Attributes:
        settled: The outcome and result that the application has set.
        final: The outcome and result that the tool run has ended with.
        goes_on: The block has been left, but its work continues on a thread.
    """

    def __init__(self, run: RunBlock, call: ToolCall, catch: tuple[type, ...]) -> None:
        above = run.inside
        super().__init__(run.sender, Parent(above.bus, above.channel, above.fold, above.metadata))
        self.inside.was_given_bus = above.was_given_bus
        self.run, self.call = run, call
        self.settled: tuple[ev.ToolOutcome, ToolResult] | None = None
        self.final: tuple[ev.ToolOutcome, ToolResult] | None = None
        self.goes_on = False
        self._catch = catch
        self._output = KeyFilter()
        self._on_cancel: list[Callable[[], object]] = []

    def check_run_is_open(self) -> None:
        run = self.run.inside
        if run.state == "new":
            raise RuntimeError("the run has not begun: enter its `with` block first")
        if run.cancelled.is_set or run.state != "open":
            why = "was cancelled" if run.cancelled.is_set else "has ended"
            reason = f"the run {why}, so {self.call.name!r:.80} was not run"
            self.run.note_refusal()
            raise RunCancelled(reason, run.channel.stream_id)

    def publish_output(self, text: str) -> None:
        make = partial(self._output_event, partial(self._output.feed, text))
        self.run.publish(make, self.inside.cancelled)

    def _output_event(
        self, take: Callable[[], str], id: str, seq: int, time: float
    ) -> ev.ToolRunProgress | None:
        """The text is taken only in its turn, since several threads may give output."""
        index, text = self.inside.tool, take()
        return (
            ev.ToolRunProgress(id, seq, time, index, text) if text and index is not None else None
        )

    def on_cancel(self, function: Callable[[], object]) -> None:
        if self.inside.state in ("new", "open") or self.inside.cancelled.is_set:
            self._on_cancel.append(function)
        if self.inside.cancelled.is_set:
            self.cancel()

    def cancel(self) -> None:
        super().cancel()
        # Each function is popped before it is called, so that two threads cannot both call it.
        with contextlib.suppress(IndexError):
            while True:
                function = self._on_cancel.pop(0)
                try:
                    function()
                except Exception:
                    _log.exception("a function given to on_cancel raised")

    def leave(self, error: BaseException | None) -> None:
        super().leave(error)
        self._on_cancel.clear()

    def leave_to_parent_process(self) -> None:
        super().leave_to_parent_process()
        self._on_cancel.clear()

    def swallows(self, error: BaseException) -> bool:
        is_own = error is self._failure() and error is not self.run.fatal
        return is_own and isinstance(error, self._catch)

    def _begin(self) -> BaseException | None:
        if self.publishing_thread == threading.get_ident():
            raise RuntimeError("a tool run cannot begin inside a handler of its own run's events")
        with choosing_parent(self.run.inside):
            try:
                self.check_run_is_open()
            except RunCancelled:
                self.cancel()
                raise
            self.inside.above = self.run.inside
            self.run.inside.adopt(self)
        fatal = self.sender.send(self._start_event)
        if self.inside.tool is None:  # The run has ended this block in the meantime.
            self.check_run_is_open()
        return fatal

    def _publish_end(self) -> None:
        with self.sender.lock if self.inside.above else contextlib.nullcontext():
            self.final = self.final or self._outcome()
            for make in (partial(self._output_event, self._output.flush), self._end_event):
                if self.inside.above and (fatal := self.sender.send(make)):
                    self.run.fail(fatal)
                    self.to_raise = fatal

    def _start_event(self, id: str, seq: int, time: float) -> ev.ToolRunStart | None:
        if self.final:
            return None
        self.inside.tool = self.sender.fold.tools
        return ev.ToolRunStart(id, seq, time, self.inside.tool, self.call)

    def _end_event(self, id: str, seq: int, time: float) -> ev.ToolRunEnd | None:
        assert self.final is not None
        index = self.inside.tool
        return None if index is None else ev.ToolRunEnd(id, seq, time, index, *self.final)

    def _outcome(self) -> tuple[ev.ToolOutcome, ToolResult]:
        if failure := self._failure():
            detail = without_keys(fix_surrogates(describe_exception(failure)))
            return "error", error_result(self.call, detail)
        if self.settled:
            return self.settled
        if self.goes_on or not self._left_at:
            return "unknown", error_result(self.call, UNKNOWN)
        if self.inside.cancelled.is_set:
            return "cancelled", error_result(self.call, STOPPED)
        return "ok", ToolResult(self.call.id, self.call.name, "")


def _is_run_cancelled(error: BaseException, is_wanted: Callable[[RunCancelled], bool]) -> bool:
    """Whether `error` is a wanted `RunCancelled`, or a `TaskGroup`'s group of only those."""
    if isinstance(error, BaseExceptionGroup):
        return all(_is_run_cancelled(member, is_wanted) for member in error.exceptions)
    return isinstance(error, RunCancelled) and is_wanted(error)


def _cancels_left_by_groups(error: BaseException) -> int:
    """How often the `TaskGroup`s that raised `error` cancelled their task, and did not undo that.

    Before Python 3.13 a group does so if a task of its own fails after its block has been left. An
    exception that came out of the block would be the group's context.
    """
    if sys.version_info >= (3, 13) or not isinstance(error, BaseExceptionGroup):
        return 0
    context = error.__context__
    if (
        context and context in error.exceptions
    ):  # This may be a group that is nested in the same task.
        return _cancels_left_by_groups(context)
    return int(not isinstance(context, sys.modules["asyncio"].CancelledError))


def _end_at_exit() -> None:
    """End all open runs but those in handlers on worker threads, which exit waits for."""
    deadline = monotonic() + _ABORT_TIMEOUT
    for block in list(_open_blocks):
        if isinstance(block, RunBlock) and not isinstance(block.thread, WorkerThread):
            block.end_if_idle()
            while not block.ended.wait(POLL_INTERVAL) and monotonic() < deadline:
                block.end_if_idle()


def _after_fork(_: object) -> None:
    for block in _open_blocks:
        block.leave_to_parent_process()
    _open_blocks.clear()


on_fork(Block, _after_fork)
at_exit(ExitStep.END_RUNS, _end_at_exit)
