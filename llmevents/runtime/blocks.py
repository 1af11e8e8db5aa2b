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
import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any, Literal, TypeVar

from llmevents.bus.bus import Bus
from llmevents.bus.queues import Backlog, enclosing_handlers
from llmevents.delivery import current_task
from llmevents.runtime.scope import POLL_INTERVAL, Scope, stop_round
from llmevents.runtime.sender import Sender
from llmevents.system.process import check_for_fork, new_lock
from llmevents.system.threads import Latch
from llmevents.values.errors import (
    RunCancelled,
    Stopped,
)
from llmevents.values.message import Message

CHILD_TIMEOUT = 5.0
_ABORT_TIMEOUT = 1.0
_ABORT_ATTEMPTS = 3

_log = logging.getLogger("llmevents")
family_lock = new_lock()  # See `current.py`. `cancel` never takes it, as signal handlers call that.
# The value is the block, and the queued handlers that it was entered in.
_T = TypeVar("_T")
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


def in_this_block(function: Callable[..., _T]) -> Callable[..., _T]:
    """Wrap work for another thread, which then has this block and nothing else of the context."""
    if (block := block_in_context()) is None:
        return function

    def work(*args: Any, **options: Any) -> _T:
        token = _current.set((block, enclosing_handlers()))
        try:
            return function(*args, **options)
        finally:
            _current.reset(token)

    return work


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
        unwinding_to: The id of the run for which `Stopped` has been raised inside this block.
        handle: It weakly holds the `Run` or `ToolRun` that the application has.
        is_abandoned: Its own task has gone on without leaving it, as happens to a generator's.
    """

    def __init__(self, bus: Bus, sender: Sender, metadata: dict[str, Any]) -> None:
        super().__init__(sender.channel)
        self.bus, self.sender, self.metadata = bus, sender, metadata
        self.tool: int | None = None
        self.above: BlockScope | None = None
        self._on_leave: list[Callable[[], object]] = []
        self._on_cancel: list[Callable[[], object]] = []
        self.outer: BlockScope | None = None
        self.state: Literal["new", "open", "closing", "closed"] = "new"
        self.last_reply: Message | None = None
        self.was_given_bus = True
        self.buses_of_calls: set[Bus] = set()
        self.error: BaseException | None = None
        self.to_raise: BaseException | None = None
        self.backlog: Backlog = {}
        self.is_abandoned = False
        self.unwinding_to: str | None = None
        self.handle: Callable[[], Any] = lambda: None
        self._task: Callable[[], Any] = lambda: None  # It weakly holds the task that entered.
        self._left_at = 0.0

    @property
    @abstractmethod
    def run(self) -> "BlockScope":
        """The run's own block, which may be this one."""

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

    @property
    def is_in_cancelled_run(self) -> bool:
        return any(block.run.cancelled.is_set for block in self._outwards())

    def stop_signal(self) -> Stopped:
        """What to raise in another library's code, once `is_in_cancelled_run` is true.

        It names the outermost cancelled run around that code. If an inner run swallowed it, the
        code after that run would go on as if it had a result.
        """
        runs = [block.run for block in self._outwards() if block.run.cancelled.is_set]
        run = next((run for run in reversed(runs) if run.state != "closed"), runs[0])
        for block in self._outwards():
            block.unwinding_to = run.channel.stream_id
        run.unwinding_to = run.channel.stream_id
        return Stopped(run.unwinding_to)

    def is_stop(self, error: BaseException, run_id: str | None = None) -> bool:
        """Whether `error` comes only of the cancelling of that run, or of any."""
        if isinstance(error, BaseExceptionGroup):
            return all(self.is_stop(member, run_id) for member in error.exceptions)
        if isinstance(error, RunCancelled | Stopped):
            return run_id in (None, error.run_id)
        # Libraries turn `Stopped` into errors of their own, and some keep no trace of it.
        is_unwinding = self.unwinding_to is not None and run_id in (None, self.unwinding_to)
        return is_unwinding and isinstance(error, Exception)

    def _outwards(self) -> Iterator["BlockScope"]:
        block: BlockScope | None = self
        while block:
            yield block
            block = block.outer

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

    def count(self, reply: Message, *, is_chat: bool = True) -> None:
        """Note the reply of a stream that has ended in this block."""
        self.last_reply = reply if is_chat else self.last_reply
        block: BlockScope | None = self
        with family_lock:
            while block:
                if block.tool is None:
                    block.sender.fold.count(reply)
                block = block.above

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
        self._on_cancel.clear()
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
        self._on_cancel.clear()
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
        was_stopped = self.cancelled.is_set and self.is_stop(error)
        return None if was_stopped else error
