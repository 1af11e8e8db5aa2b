"""The scope of a run's or a tool run's `with` block: its start, its children, and its one end.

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
import contextvars
import logging
import sys
import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, Literal

from llmevents.bus.bus import Bus
from llmevents.bus.queues import Backlog, enclosing_handlers
from llmevents.delivery import current_task
from llmevents.runtime.scope import POLL_INTERVAL, Scope, stop_round
from llmevents.runtime.sender import MakeEvent, Sender
from llmevents.system.process import check_for_fork, new_lock
from llmevents.system.threads import Latch
from llmevents.transcript.runs import STOPPED, UNKNOWN, error_result
from llmevents.values import events as ev
from llmevents.values.errors import RunCancelled, describe, describe_exception, subscriber_error
from llmevents.values.jsonvalue import fix_surrogates
from llmevents.values.keys import KeyFilter, without_keys
from llmevents.values.message import Message, ToolCall, ToolResult
from llmevents.values.outcome import Usage

CHILD_TIMEOUT = 5.0
_ABORT_TIMEOUT = 1.0
_ABORT_ATTEMPTS = 3

_log = logging.getLogger("llmevents")
family_lock = new_lock()  # See `current.py`. `cancel` never takes it, as signal handlers call that.
# The value is the block, and the queued handlers that it was entered in.
_current: contextvars.ContextVar["tuple[BlockScope, object] | None"] = contextvars.ContextVar(
    "block", default=None
)
# A block that is never left must still end at exit, so these are kept from being collected.
_entered: set["BlockScope"] = set()


def block_in_context() -> "BlockScope | None":
    """The block that was last entered in this context. It may have ended since.

    A queued handler has the context of whichever event first scheduled its queue, and that may be
    another conversation's. So a block counts only inside the handlers that it was entered in.
    """
    held = _current.get()
    return held[0] if held and held[1] == enclosing_handlers() else None


class BlockScope(Scope):
    """What runs and tool runs share. A tool run has the `bus` and the `sender` of its run.

    Attributes:
        tool: The tool run's index, or `None` for the run's own block.
        above: The parent of this block, whose id is on its start event.
        outer: The block that was current in the context when this one was entered. It is `above`,
            unless `parent=` named another, or the block was entered elsewhere than it was made.
        state: A block that is "closing" has been left, and cancels each new child.
        last_reply: The reply of the last stream to end directly in this block.
        was_given_bus: False if neither this run nor any above it had a `bus=`.
        error: The exception with which it was left.
        to_raise: A handler's fatal error, which leaving the block must raise.
        backlog: What `async def` handlers had yet to handle when it ended.
        is_abandoned: Its own task has gone on without leaving it, as happens to a generator's.
    """

    def __init__(self, bus: Bus, sender: Sender, metadata: dict[str, Any]) -> None:
        super().__init__(sender.channel)
        self.bus, self.sender, self.metadata = bus, sender, metadata
        self.tool: int | None = None
        self.above: BlockScope | None = None
        self._on_leave: list[Callable[[], object]] = []
        self.outer: BlockScope | None = None
        self.state: Literal["new", "open", "closing", "closed"] = "new"
        self.last_reply: Message | None = None
        self.was_given_bus = True
        self.buses_of_calls: set[Bus] = set()
        self.error: BaseException | None = None
        self.to_raise: BaseException | None = None
        self.backlog: Backlog = {}
        self.is_abandoned = False
        self._task: Callable[[], Any] = lambda: None  # It weakly holds the task that entered.
        self._left_at = 0.0

    @abstractmethod
    def _begin(self) -> BaseException | None:
        """Join the parent and publish the start. Returns a handler's fatal error."""

    @abstractmethod
    def _publish_end(self) -> None:
        """Publish the end event. Calling this again publishes nothing more."""

    @abstractmethod
    def swallows(self, error: BaseException) -> bool:
        """Whether leaving the `with` block suppresses this exception."""

    def raise_lost_cancel(self, error: BaseException) -> None:
        """`error` is being swallowed. If it has taken the place of a task's cancel, raise that."""

    def open_ancestor(self) -> "BlockScope | None":
        """This block, or the nearest of its ancestors that is open."""
        block: BlockScope | None = self
        while block and block.state == "closed":
            block = block.above
        return block

    def open_outer(self) -> "BlockScope | None":
        """This block, or the nearest open one that was around it in its context."""
        block: BlockScope | None = self
        while block and block.state == "closed":
            block = block.outer or block.above
        return block

    def adopt(self, child: Scope) -> None:
        """Hold a new child until it ends. Call this with `family_lock`."""
        if child.channel is not self.channel:
            child.channel.set_parent(self.channel)
        child.join(self)
        if self.state == "closing":
            child.cancel()

    def note_bus(self, bus: Bus) -> None:
        """A call under this block is published on `bus`."""
        block: BlockScope | None = self
        while block:
            block.buses_of_calls.add(bus)
            block = block.above

    def count(self, reply: Message) -> None:
        """Note the reply of a stream that has ended in this block."""
        self.last_reply = reply
        block: BlockScope | None = self
        with family_lock:
            while block:
                if block.tool is None:
                    block.sender.fold.count(reply)
                block = block.above

    def enter(self) -> None:
        check_for_fork()
        self.thread = threading.current_thread()
        if task := current_task():
            self._task = weakref.ref(task)
        _entered.add(self)
        self.go_live()
        if fatal := self._begin():
            raise fatal
        around = block_in_context()
        self.outer = around and around.open_outer()
        if self.state == "new":
            self.state = "open"
        _current.set((self, enclosing_handlers()))
        self._on_leave = list(self.channel.announce_block(self.tool))
        self.sender.wait_for_room(self.cancelled)

    def leave(self, error: BaseException | None) -> None:
        self.error, self._left_at = self.error or error, monotonic()
        if error and not isinstance(error, Exception):
            self.cancel()
        if self.state != "closed":
            self.state = "closing"
        while self._on_leave:
            self._on_leave.pop()()
        # `ContextVar.reset` cannot be used, since a generator may leave in another context.
        self.outer = self.outer and self.outer.open_outer()
        if (held := _current.get()) and held[0] is self:
            _current.set((self.outer, held[1]) if self.outer else None)

    def step(self, *, awaiting: bool = False, force: bool = False) -> Latch | None:
        """Return the `ended` of a child to wait for. If there is none, publish the block's end."""
        while not self._close_if_childless():
            children = list(self.children)
            left = stop_round(children, monotonic() - self._left_at, awaiting=awaiting, force=force)
            # We may be inside a child's handler, and then that child must end later.
            for child in set(children).difference(left):
                self.children.pop(child, None)
            if left:
                return left[0].ended
        self._end()
        return None

    def _close_if_childless(self) -> bool:
        with family_lock:
            if not self.children:
                self.state = "closed"
            return not self.children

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
        if self.state != "closed":
            self.state = "closing"
        if self.sender.lock.acquire(blocking=False):
            try:
                self.step(force=True)
            finally:
                self.sender.lock.release()

    def leave_to_parent_process(self) -> None:
        self.channel.disconnect()
        _entered.discard(self)
        self.children.clear()
        self.state = "closed"

    def _end(self) -> None:
        self.state = "closed"
        self._publish_end()
        _entered.discard(self)
        self.finish()

    def _failure(self) -> Exception | None:
        """The exception that the block failed with, as opposed to one that only stopped it."""
        error = self.error
        if not isinstance(error, Exception):
            return None
        is_stop = self.cancelled.is_set and _is_run_cancelled(error, lambda stop: True)
        return None if is_stop else error


class RunScope(BlockScope):
    """The scope of a `Run`.

    Attributes:
        fatal: The error of a critical subscriber, which has stopped the run.
    """

    def __init__(
        self, bus: Bus, sender: Sender, metadata: dict[str, Any], name: str | None
    ) -> None:
        super().__init__(bus, sender, metadata)
        self.channel.set_producer(self)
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
        id = self.channel.stream_id
        return self.cancelled.is_set and _is_run_cancelled(error, lambda stop: stop.run_id == id)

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
        with family_lock:
            self.above = self.above and self.above.open_ancestor()
            if self.above:
                self.above.adopt(self)
        self.channel.report_late_errors_to(self.fail)
        return self.sender.send(self._start_event)

    def _publish_end(self) -> None:
        if self.sender.fold.start is None:  # An interrupt came before it was sent.
            self.sender.send(self._start_event)
        self.to_raise = self.sender.send(self._end_event) or self.to_raise or self.fatal
        if self.sender.fold.end:  # It has not been sent yet if a handler is leaving the block.
            self.backlog = self.backlog or self.channel.async_backlog()
            self.channel.close()

    def _start_event(self, id: str, seq: int, time: float) -> ev.RunStart:
        above = self.above
        parent = (above.channel.stream_id, above.tool) if above else (None, None)
        return ev.RunStart(id, seq, time, self._name, dict(self.metadata), *parent)

    def _end_event(self, id: str, seq: int, time: float) -> ev.RunEnd:
        usage = self.sender.fold.usage or Usage()
        return ev.RunEnd(id, seq, time, *self._outcome(), usage, dict(self.metadata))

    def _outcome(self) -> tuple[ev.RunOutcome, str]:
        if self.fatal:
            return "error", fix_surrogates(subscriber_error(self.fatal).detail)
        if failure := self._failure():
            return "error", fix_surrogates(describe_exception(failure))
        if self.cancelled.is_set:
            return "cancelled", ""
        if (reply := self.last_reply) and not reply.complete:
            return "incomplete", describe(reply.error) if reply.error else str(reply.stop_reason)
        return "ok", ""


class ToolScope(BlockScope):
    """The scope of a `ToolRun`. Its index is `tool`.

    Attributes:
        settled: The outcome and result that the application has set.
        final: The outcome and result that the tool run has ended with.
        goes_on: The block has been left, but its work continues on a thread.
    """

    def __init__(self, run: RunScope, call: ToolCall, catch: tuple[type, ...]) -> None:
        super().__init__(run.bus, run.sender, run.metadata)
        self.was_given_bus = run.was_given_bus
        self.run, self.call = run, call
        self.settled: tuple[ev.ToolOutcome, ToolResult] | None = None
        self.final: tuple[ev.ToolOutcome, ToolResult] | None = None
        self.goes_on = False
        self._catch = catch
        self._output = KeyFilter()
        self._on_cancel: list[Callable[[], object]] = []

    def check_run_is_open(self) -> None:
        run = self.run
        if run.state == "new":
            raise RuntimeError("the run has not begun: enter its `with` block first")
        if run.cancelled.is_set or run.state != "open":
            why = "was cancelled" if run.cancelled.is_set else "has ended"
            reason = f"the run {why}, so {self.call.name!r:.80} was not run"
            self.run.note_refusal()
            raise RunCancelled(reason, run.channel.stream_id)

    def publish_output(self, text: str) -> None:
        make = partial(self._output_event, partial(self._output.feed, text))
        self.run.publish(make, self.cancelled)

    def _output_event(
        self, take: Callable[[], str], id: str, seq: int, time: float
    ) -> ev.ToolRunProgress | None:
        """The text is taken only in its turn, since several threads may give output."""
        index, text = self.tool, take()
        return (
            ev.ToolRunProgress(id, seq, time, index, text) if text and index is not None else None
        )

    def on_cancel(self, function: Callable[[], object]) -> None:
        if self.state in ("new", "open") or self.cancelled.is_set:
            self._on_cancel.append(function)
        if self.cancelled.is_set:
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
        with family_lock:
            try:
                self.check_run_is_open()
            except RunCancelled:
                self.cancel()
                raise
            self.above = self.run
            self.run.adopt(self)
        fatal = self.sender.send(self._start_event)
        if self.tool is None:  # The run has ended this block in the meantime.
            self.check_run_is_open()
        return fatal

    def _publish_end(self) -> None:
        with self.sender.lock if self.above else contextlib.nullcontext():
            self.final = self.final or self._outcome()
            for make in (partial(self._output_event, self._output.flush), self._end_event):
                if self.above and (fatal := self.sender.send(make)):
                    self.run.fail(fatal)
                    self.to_raise = fatal

    def _start_event(self, id: str, seq: int, time: float) -> ev.ToolRunStart | None:
        if self.final:
            return None
        self.tool = self.sender.fold.tools
        return ev.ToolRunStart(id, seq, time, self.tool, self.call)

    def _end_event(self, id: str, seq: int, time: float) -> ev.ToolRunEnd | None:
        assert self.final is not None
        index = self.tool
        return None if index is None else ev.ToolRunEnd(id, seq, time, index, *self.final)

    def _outcome(self) -> tuple[ev.ToolOutcome, ToolResult]:
        if failure := self._failure():
            detail = without_keys(fix_surrogates(describe_exception(failure)))
            return "error", error_result(self.call, detail)
        if self.settled:
            return self.settled
        if self.goes_on or not self._left_at:
            return "unknown", error_result(self.call, UNKNOWN)
        if self.cancelled.is_set:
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
