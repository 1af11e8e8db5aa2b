"""Which run or tool run a new stream or run belongs to.

The inside of each `with Run()` and `with run.tool()` block is a `Parent`, and a context variable
names the innermost one. What is made there is its child. A parent holds its children until they
end, so that it can cancel them and wait for them. `run/block.py` does the waiting.

One lock is held while a child is being made, and while a parent closes. So a child either has been
adopted before its parent looks for the last time, or finds the parent closed and looks further up.
`cancel` takes no lock, because a signal handler may call it.
"""

import contextlib
import contextvars
import inspect
import threading
from collections.abc import Iterator, Mapping
from types import EllipsisType, FrameType
from typing import Any, Literal, Protocol

from llmevents.bus.bus import Bus
from llmevents.bus.channel import Channel
from llmevents.bus.queues import enclosing_handlers
from llmevents.delivery import current_task
from llmevents.errors import ConfigTypeError
from llmevents.grammar.runs import RunFold
from llmevents.jsonvalue import plain_copy
from llmevents.message import Message
from llmevents.process import new_lock
from llmevents.threads import Latch

_lock = new_lock()
# The value is the parent, and the queued handlers that its block was entered in.
_current: contextvars.ContextVar["tuple[Parent, object] | None"] = contextvars.ContextVar(
    "parent", default=None
)


class Child(Protocol):
    """A stream's driver, or the block of a run or a tool run."""

    ended: Latch

    @property
    def publishing_thread(self) -> int | None:
        """The id of the thread that is in one of its handlers, if any is."""

    def cancel(self) -> None: ...

    def can_end_itself(self, waited: float, awaiting: bool) -> bool:
        """Whether waiting longer is of use. `awaiting` says that this thread's tasks go on."""

    def end_if_idle(self) -> None:
        """Publish its ending on this thread, unless it is publishing at this moment."""


class Parent:
    """The inside of one block. A tool run's has the `bus`, `channel` and `fold` of its run.

    Attributes:
        tool: The tool run's index, or `None` for the run's own block.
        above: The parent of this block, whose id is on its start event.
        outer: The block that was current in the context when this one was entered. It is `above`,
            unless `parent=` named another, or the block was entered elsewhere than it was made.
        state: A block that is "closing" has been left, and cancels each new child.
        last_reply: The reply of the last stream to end directly in this block.
        was_given_bus: False if neither this run nor any above it had a `bus=`.
    """

    def __init__(self, bus: Bus, channel: Channel, fold: RunFold, metadata: dict[str, Any]) -> None:
        self.bus, self.channel, self.fold, self.metadata = bus, channel, fold, metadata
        self.tool: int | None = None
        self.above: Parent | None = None
        self.state: Literal["new", "open", "closing", "closed"] = "new"
        self.cancelled = Latch()
        self.children: dict[Child, None] = {}
        self.last_reply: Message | None = None
        self.buses_of_calls: set[Bus] = set()
        self.was_given_bus = True
        self.outer: Parent | None = None
        # If the block is in a generator, this has its frame, and the thread and task that run it.
        self._generator: tuple[FrameType, object] | None = None

    def open(self) -> None:
        self.outer = _open_outer(_in_context())
        if frame := _generator_with_the_block():
            self._generator = frame, _thread_and_task()
        if self.state == "new":
            self.state = "open"
        _current.set((self, enclosing_handlers()))

    def leave(self) -> None:
        """Make the outer block current again.

        `ContextVar.reset` cannot be used, since a generator may leave its block in another context.
        """
        if self.state != "closed":
            self.state = "closing"
        self.outer, self._generator = _open_outer(self.outer), None
        if (held := _current.get()) and held[0] is self:
            _current.set((self.outer, held[1]) if self.outer else None)

    def is_suspended(self) -> bool:
        """Whether the block is in a generator that has yielded to the code that is asking.

        A generator has no context of its own, so its reader sees what it has set. The tasks and
        threads that it has started run while it is suspended, and are still inside the block.
        """
        frame, runner = self._generator or (None, None)
        return frame is not None and frame.f_back is None and runner == _thread_and_task()

    def close_if_childless(self) -> bool:
        with _lock:
            if not self.children:
                self.state = "closed"
            return not self.children

    def adopt(self, child: Child) -> None:
        """Hold a new child until it ends. Call this inside `choosing_parent`."""
        self.children[child] = None
        if self.cancelled.is_set or self.state == "closing":
            child.cancel()

    def note_bus(self, bus: Bus) -> None:
        """A call under this block is published on `bus`."""
        parent: Parent | None = self
        while parent:
            parent.buses_of_calls.add(bus)
            parent = parent.above

    def release(self, child: Child) -> None:
        self.children.pop(child, None)

    def count(self, reply: Message) -> None:
        """Note the reply of a stream that has ended in this block."""
        self.last_reply = reply
        parent: Parent | None = self
        with _lock:
            while parent:
                if parent.tool is None:
                    parent.fold.count(reply)
                parent = parent.above

    def cancel(self) -> None:
        self.cancelled.set()
        for child in list(self.children):
            child.cancel()


class HasChildren:
    """The base of `Run` and `ToolRun`, which users pass as `parent=`.

    `_inside` is private because users must not depend on it. Only this module reads it for others.
    """

    _inside: Parent


GivenParent = HasChildren | EllipsisType | None


def has_begun(block: HasChildren) -> bool:
    """Whether a run or a tool run has been entered."""
    return block._inside.state != "new"  # noqa: SLF001


def current_parent() -> Parent | None:
    """The innermost block that is open here."""
    parent = _in_context()
    while parent and (parent.state == "closed" or parent.is_suspended()):
        parent = parent.outer or parent.above
    return parent


def _in_context() -> Parent | None:
    """The block that was last entered in this context. It may have ended since.

    A queued handler has the context of whichever event first scheduled its queue, and that may be
    another conversation's. So a block counts only inside the handlers that it was entered in.
    """
    held = _current.get()
    return held[0] if held and held[1] == enclosing_handlers() else None


def parent_for(given: GivenParent) -> Parent | None:
    """Return the block that a `parent=` argument names. The default, `...`, is the current one."""
    if given is ...:
        return current_parent()
    if given is None:
        return None
    if not isinstance(given, HasChildren):
        raise ConfigTypeError(f"parent= is a Run, a tool run or None, not {type(given).__name__}")
    if not has_begun(given):
        raise RuntimeError("the parent has not begun: enter its `with` block first")
    return _open_ancestor(given._inside)  # noqa: SLF001


@contextlib.contextmanager
def choosing_parent(wanted: Parent | None) -> Iterator[Parent | None]:
    """Yield `wanted` or its nearest open ancestor, which cannot close until the block is left."""
    with _lock if wanted else contextlib.nullcontext():
        yield _open_ancestor(wanted)


def inherited_metadata(parent: Parent | None, own: Mapping[str, Any] | None) -> dict[str, Any]:
    return plain_copy("metadata", (parent.metadata if parent else {}) | plain_copy("metadata", own))


def _open_ancestor(parent: Parent | None) -> Parent | None:
    """Return `parent`, or the nearest of its ancestors that is open. It ignores the context."""
    while parent and parent.state == "closed":
        parent = parent.above
    return parent


def _open_outer(parent: Parent | None) -> Parent | None:
    """Return `parent`, or the nearest open block that was around it in its context.

    That differs from its ancestor if the block was given a `parent=`.
    """
    while parent and parent.state == "closed":
        parent = parent.outer or parent.above
    return parent


def _generator_with_the_block() -> FrameType | None:
    """The frame of the code that is entering a block, if that is a generator.

    A context manager's generator, or a fixture's, yields so that other code runs inside the block.
    So those do not count.
    """
    frame = inspect.currentframe()
    while frame and _module_of(frame).startswith(("llmevents.run", __name__, "contextlib")):
        frame = frame.f_back
    if not (frame and frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR)):
        return None
    wraps = frame.f_back and _module_of(frame.f_back).startswith(("contextlib", "_pytest"))
    return None if wraps else frame


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _thread_and_task() -> tuple[int, int]:
    return threading.get_ident(), id(current_task())
