"""Runs plain functions for a task. It imports asyncio, so import it late."""

import asyncio
import contextvars
import os
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from llmevents.system.threads import start_thread

_T = TypeVar("_T")
_Inbox = queue.SimpleQueue[Callable[[], object] | None]


class Worker:
    """As `asyncio.to_thread`, but on a daemon thread: a function that hangs must not hold up exit.

    It keeps its thread until it is closed or dropped. That matters to a framework's `run_sync`,
    whose connections belong to the event loop of the thread that it last ran on.
    """

    def __init__(self, name: str) -> None:
        self._name, self._inbox = name, _Inbox()
        self._thread: threading.Thread | None = None
        self._busy = threading.Event()
        self._end_thread: Callable[[], object] = lambda: None

    def run(self, function: Callable[[], _T]) -> asyncio.Future[_T]:
        """Call `function` with this context. If the last has not returned, it gets a new thread."""
        if self._busy.is_set() or not (self._thread and self._thread.is_alive()):
            self.close()
            self._inbox, self._busy = _Inbox(), threading.Event()
            serve = partial(_serve, self._inbox)
            self._thread = contextvars.Context().run(start_thread, self._name, serve)
            self._end_thread = weakref.finalize(self, self._inbox.put, None)
        future: Future[_T] = Future()
        future.set_running_or_notify_cancel()
        self._busy.set()
        self._inbox.put(
            partial(contextvars.copy_context().run, _call, function, future, self._busy)
        )
        return asyncio.wrap_future(future)

    def close(self) -> None:
        """The thread ends once its function has returned."""
        self._thread = None
        self._end_thread()


def _serve(inbox: _Inbox) -> None:
    process = os.getpid()
    # If a function forks, nothing in the child would ever end the wait.
    while os.getpid() == process and (job := inbox.get()):
        job()
        del job  # While this thread waits, it must not keep the worker's owner alive.


def _call(function: Callable[[], object], future: Future[Any], busy: threading.Event) -> None:
    try:
        try:
            result = function()
        finally:
            busy.clear()
        future.set_result(result)
    except (StopIteration, SystemExit, KeyboardInterrupt) as error:  # A loop cannot take these.
        future.set_exception(RuntimeError(repr(error)))
    except BaseException as error:
        future.set_exception(error)
