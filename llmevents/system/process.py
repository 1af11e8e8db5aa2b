"""What llmevents does when its process forks, and when it exits.

A fork copies memory and sockets, but only the thread that forked. The child would find locks that
nobody will release, queues that nobody will empty, and connections that the parent is still using.
So everything that owns one of those registers here, and is reset in the child:

    locks               are released
    connection pools    are emptied, without telling the server
    running streams     publish nothing more, and leave their connections to the parent
    open runs           publish nothing more, and are nobody's parent
    subscribers' queues are emptied, since the parent delivers those events
    worker threads      are started again when they are needed
    audit logs          open their files again, as writers of their own
    relay publishers    get a buffer and a connection of their own

At exit, Python ends daemon threads wherever they are. The steps of `ExitStep` run before that.
"""

import atexit
import contextlib
import enum
import functools
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

_T = TypeVar("_T")
_log = logging.getLogger("llmevents")

_pid = os.getpid()
_resetting: dict[int, threading.RLock] = {}  # By process id, so that no child inherits a held one.
_resets: dict[int, tuple["weakref.ref[Any]", Callable[[Any], object]]] = {}  # By the owner's id.


def on_fork(owner: _T, reset: Callable[[_T], object]) -> None:
    """Call `reset(owner)` in each forked child, for as long as `owner` lives."""
    check_for_fork()  # What is made in a child must not be reset by a late check.
    key = id(owner)
    _resets[key] = weakref.ref(owner, functools.partial(_resets.pop, key)), reset


def new_lock() -> threading.RLock:
    """A lock that a forked child finds free.

    It is re-entrant because a signal handler may call us while its own thread holds it.
    """
    lock = threading.RLock()
    on_fork(lock, _free)
    return lock


def _free(lock: Any) -> None:
    if lock.acquire(blocking=False):  # It is free, or the thread that forked will release it.
        lock.release()
    else:
        # This method is private to CPython, whose `logging` module uses it for the same purpose.
        lock._at_fork_reinit()  # noqa: SLF001


@contextlib.contextmanager
def _logging_errors() -> Iterator[None]:
    """One step that fails must not keep the others from running."""
    try:
        yield
    except Exception:
        _log.exception("cleaning up after a fork, or at exit, failed")


def check_for_fork() -> None:
    """Run the resets, if this is a child in which they have not run.

    Python calls this after `os.fork`. Servers that fork from C, such as uWSGI, may not tell Python,
    so it is also called before each call begins.
    """
    global _pid
    pid = os.getpid()
    if pid == _pid:
        return
    # The first thread to come does the work, and the others wait for its lock.
    lock = threading.RLock()
    with lock, (first := _resetting.setdefault(pid, lock)):
        if first is lock and pid != _pid:
            for held, reset in list(_resets.values()):
                if (owner := held()) is not None:
                    with _logging_errors():
                        reset(owner)
            _pid = pid
            _resetting.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=check_for_fork)


class ExitStep(enum.Enum):
    """The steps at exit, in the order in which they run. Each may make events for later ones."""

    END_SCOPES = enum.auto()
    CLOSE_LOOPS = enum.auto()
    RELEASE_PACED = enum.auto()
    EMPTY_QUEUES = enum.auto()
    CLOSE_PUBLISHERS = enum.auto()


_at_exit: dict[ExitStep, Callable[[], object]] = {}


def at_exit(step: ExitStep, function: Callable[[], object]) -> None:
    _at_exit[step] = function


@atexit.register
def _exit() -> None:
    check_for_fork()
    for step in ExitStep:
        if step in _at_exit:
            with _logging_errors():
                _at_exit[step]()
