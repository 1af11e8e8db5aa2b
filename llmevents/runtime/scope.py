"""The one life cycle of everything that publishes: streams, runs, tool runs, tapped calls, feeds.

A scope is made, perhaps as the child of another, becomes live, and ends exactly once:

    join      It takes a parent, which holds it and passes on its cancels and its subscribers.
    go_live   It may have published its start. Exit and fork now reach it.
    cancel    Any thread asks it to end, with all under it. This only sets flags, and never blocks.
    finish    Its end has been published. Its parent lets go of it, and `ended` is set.

A cancelled scope normally publishes its own end, on the thread or task that drives it. Whoever
cannot go on until it has, such as a run that is being left or a client that is closing, calls
`stop_round` until nothing is left. That gives each scope a little time, and then has `end_if_idle`
publish the end on the caller's thread.
"""

import contextlib
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from time import monotonic

from llmevents.bus.channel import Channel
from llmevents.bus.queues import EventQueue, backlog_of, flush, on_other_threads, running_handlers
from llmevents.delivery import WorkerThread
from llmevents.system.process import ExitStep, at_exit, on_fork
from llmevents.system.threads import Latch

POLL_INTERVAL = 0.01
_EXIT_TIMEOUT = 1.0

# It is weak, so that a stream which was dropped can be collected, and then ended.
_live: "weakref.WeakValueDictionary[int, Scope]" = weakref.WeakValueDictionary()
_waiting_threads: set[int] = set()  # These are inside `stop_and_wait`.
_threads_stopped_at_exit: set[threading.Thread | None] = set()


class Scope(ABC):
    """See the module.

    Attributes:
        thread: The thread that drives it, once it has begun.
    """

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.cancelled, self.ended = Latch(), Latch()
        self.children: dict[Scope, None] = {}
        self.thread: threading.Thread | None = None
        self._holder: Scope | None = None

    @property
    @abstractmethod
    def publishing_thread(self) -> int | None:
        """The id of the thread that is in one of its handlers, if any is."""

    @abstractmethod
    def can_end_itself(self, waited: float, awaiting: bool) -> bool:
        """Whether waiting longer is of use. `awaiting` says that this thread's tasks go on."""

    @abstractmethod
    def end_if_idle(self) -> None:
        """Publish its ending on this thread, unless it is publishing at this moment."""

    @abstractmethod
    def leave_to_parent_process(self) -> None:
        """This is a forked child. End without touching any source or subscriber."""

    @property
    def is_live(self) -> bool:
        return id(self) in _live

    def join(self, parent: "Scope") -> None:
        self._holder = parent
        parent.children[self] = None
        if parent.cancelled.is_set:
            self.cancel()

    def go_live(self) -> None:
        _live[id(self)] = self

    def cancel(self) -> None:
        self.cancelled.set()
        for child in list(self.children):
            child.cancel()

    def stop(self) -> None:
        """`Bus.cancel` has named this scope."""
        self.cancel()

    def decide(self, index: int, allowed: bool, by: str | None, reason: str | None) -> bool:
        """`Bus.decide` has named this scope. Only a run has approvals."""
        return False

    def finish(self) -> None:
        _live.pop(id(self), None)
        if self._holder:
            self._holder.children.pop(self, None)
        self.ended.set()


def stop_round(
    scopes: Iterable[Scope], waited: float, *, awaiting: bool = False, force: bool = False
) -> list[Scope]:
    """Cancel scopes, end those that cannot end themselves, and return those to wait for.

    A scope is not waited for if its handler is the caller, or is itself waiting for scopes.
    """
    scopes, left = list(scopes), []
    for scope in scopes:
        scope.cancel()
    for scope in scopes:
        if scope.publishing_thread not in (threading.get_ident(), *_waiting_threads):
            if force or not scope.can_end_itself(waited, awaiting):
                scope.end_if_idle()
            if not scope.ended.is_set:
                left.append(scope)
    return left


def stop_and_wait(
    scopes: Collection[Scope], timeout: float, more_queues: Iterable[EventQueue] = ()
) -> int:
    """Stop scopes, and wait until their subscribers and `more_queues` have had the endings.

    From inside a handler it waits for no queue. It returns how many had not ended by the timeout.
    """
    began, me = monotonic(), threading.get_ident()
    live, queues = _live_with_queues(scopes, more_queues)
    in_handler = running_handlers() or any(each.publishing_thread == me for each in _all_live())
    _waiting_threads.add(me)
    try:
        while (live := stop_round(live, waited := monotonic() - began)) and waited < timeout:
            live[-1].ended.wait(min(POLL_INTERVAL, timeout - waited))
    finally:
        _waiting_threads.discard(me)
    if not in_handler:
        flush(on_other_threads(queues), began + timeout - monotonic())
    return len(live)


async def stop_and_await(
    scopes: Collection[Scope], timeout: float, more_queues: Iterable[EventQueue]
) -> int:
    """As `stop_and_wait`, in a task."""
    import asyncio

    from llmevents.runtime.on_loop import wait_for_backlog
    from llmevents.system.aio import wait_for_latch

    began, (live, queues) = monotonic(), _live_with_queues(scopes, more_queues)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            while live := stop_round(live, monotonic() - began, awaiting=True):
                await wait_for_latch(live[-1].ended, POLL_INTERVAL)
            await wait_for_backlog(backlog_of(queues), briefly=False)
    return len(live)


def _live_with_queues(
    scopes: Collection[Scope], more_queues: Iterable[EventQueue]
) -> tuple[list[Scope], set[EventQueue]]:
    """Those that have not begun are only cancelled, and end if they are ever driven."""
    live = [scope for scope in scopes if scope.is_live]
    queues = {queue for s in live for each in s.channel.audience() for queue in each.queues()}
    for scope in scopes:
        scope.cancel()
    return live, queues | set(more_queues)


def was_stopped_at_exit() -> bool:
    """Whether exit has ended this thread's work, so that it must not begin any more."""
    return bool(_threads_stopped_at_exit) and threading.current_thread() in _threads_stopped_at_exit


def _all_live() -> list[Scope]:
    """Iterating over `_live` itself would fail if another thread started a stream."""
    return [scope for held in _live.valuerefs() if (scope := held())]


def _stop_at_exit() -> None:
    """Stop all but what the handlers on worker threads have begun, which exit waits for."""
    scopes = [scope for scope in _all_live() if not isinstance(scope.thread, WorkerThread)]
    _threads_stopped_at_exit.update({each.thread for each in scopes} - {threading.main_thread()})
    stop_and_wait(scopes[::-1], _EXIT_TIMEOUT / 2)
    stop_round([scope for scope in scopes[::-1] if scope.is_live], _EXIT_TIMEOUT, force=True)


def _after_fork(_: object) -> None:
    _waiting_threads.clear()
    for scope in _all_live():
        scope.leave_to_parent_process()
    _live.clear()


on_fork(Scope, _after_fork)
at_exit(ExitStep.END_SCOPES, _stop_at_exit)
