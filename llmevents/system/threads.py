"""Starting threads and waiting for them, in ways that hold under signals and garbage collection."""

import contextlib
import contextvars
import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from time import monotonic
from typing import TYPE_CHECKING

from llmevents.values.errors import Failure
from llmevents.values.outcome import ErrorInfo, ErrorKind

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

# The longest that a wait blocks in one piece. On Windows, Ctrl-C wakes neither a lock nor a socket,
# and is noticed only when the wait returns.
WAKE_INTERVAL = 0.25
_CLEAN_UP_WAIT = 0.1


class Latch:
    """A flag like `threading.Event`, which cannot be cleared, and which a signal handler may set.

    `Event.set` takes a lock that `Event.wait` holds at times, so it can deadlock with the very
    thread that the signal has interrupted. Setting a latch never blocks.
    """

    def __init__(self) -> None:
        self.is_set = False
        self._callbacks: list[Callable[[], object]] = []
        self._gate = threading.Lock()  # It stays locked until the latch is set.
        self._gate.acquire()

    def set(self) -> None:
        self.is_set = True
        self._open_gate()
        for callback in list(self._callbacks):
            callback()

    def wait(self, timeout: float | None = None) -> bool:
        deadline = math.inf if timeout is None else monotonic() + timeout
        while not self.is_set and (left := deadline - monotonic()) > 0:
            if self._gate.acquire(timeout=min(left, WAKE_INTERVAL)):
                self._open_gate()  # This lets the next waiter through.
        return self.is_set

    @contextlib.contextmanager
    def calling(self, callback: Callable[[], object]) -> Iterator[None]:
        """Within the block, setting the latch calls `callback`. If it is set, that is done now.

        The callback must not block. It may be called more than once, and just after the block.
        """
        self._callbacks.append(callback)
        try:
            if self.is_set:
                callback()
            yield
        finally:
            self._callbacks.remove(callback)

    def _open_gate(self) -> None:
        with contextlib.suppress(RuntimeError):  # It is open already.
            self._gate.release()


def start_thread(name: str, function: Callable[[], object]) -> threading.Thread:
    """Run `function` on a daemon thread, with the caller's context variables.

    Raises:
        Failure: No thread could be started.
    """
    context = contextvars.copy_context()
    thread = threading.Thread(target=context.run, args=(function,), name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        detail = f"no thread could be started ({error}): check the limits on threads and memory"
        raise Failure(ErrorInfo(ErrorKind.LIMIT, detail), "limit") from None
    return thread


class CleanUp:
    """Runs the clean-up of a generator or an object, but never inside the cycle collector.

    The collector closes a dropped generator at any allocation, on any thread, whatever locks that
    thread holds. Clean-up that publishes events or frees a connection may need the same locks, so
    it then runs on a thread of its own.

    Only the generator or the object may hold the instance. The collector clears weak references to
    garbage before it closes anything (PEP 442), so a dead weak reference shows that it is running.
    If others must hold the instance too, give it a `token` that only the generator holds.
    """

    _latest: threading.Thread | None = None

    def __init__(self, token: object = None) -> None:
        # Newer Pythons clear a reference so early only if it has a callback. Any callback will do.
        self._alive = weakref.ref(self if token is None else token, type)

    def run(self, clean_up: Callable[[], object]) -> None:
        if self._alive() or sys.is_finalizing():
            clean_up()
            return
        earlier_is_stuck = self._latest is not None and self._latest.is_alive()
        try:
            thread = CleanUp._latest = start_thread("llmevents-clean-up", clean_up)
        except Failure:
            clean_up()
            return
        # Usually no lock is held, so with a short wait the clean-up ends before the collector does.
        if not earlier_is_stuck:
            thread.join(_CLEAN_UP_WAIT)


def running_loop() -> "AbstractEventLoop | None":
    # asyncio is slow to import, and until it has been imported whole there is no loop.
    try:
        loop: AbstractEventLoop = sys.modules["asyncio"].get_running_loop()
    except (KeyError, AttributeError, RuntimeError):
        return None
    return loop


def forget_finished_sync_thread() -> None:
    """Let code in the current context reach Django's ORM after its view has returned.

    Behind a middleware that is not async, a view's context names that middleware's thread as the
    place where `sync_to_async` runs. That thread takes no work once the view has returned. Without
    it, asgiref uses the request's usual thread. It offers no public way to ask, hence `_broken`.
    """
    if asgiref := sys.modules.get("asgiref.sync"):
        executors = asgiref.AsyncToSync.executors
        if getattr(getattr(executors, "current", None), "_broken", False):
            executors.current = None
