"""Sends a request so that another thread can interrupt it, up to the response's headers.

`requests` offers no handle on a request in flight. So the classes in `connections.py` find the
`Opening` through a context variable, tell it their socket and phase, and ask it how long they may
wait. `interrupt` shuts that socket down, so the send ends, and the server sees us go.

Some waits cannot be ended in that way: a name lookup, a user's own session or auth, and any wait on
Windows. Those happen on a helper thread, which the caller can stop waiting for. The main thread
also uses one if the program handles signals, since a handler's exception could be taken for the
socket's own. Ctrl-C's cannot, as it is no `Exception`.

The lock guards the socket and the outcome, which the sending thread and `interrupt` both touch.
"""

import contextlib
import contextvars
import math
import os
import signal
import socket
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any, TypeVar

import requests

from llmevents.client.http.failures import NoFinalReplyError, Phase, Progress
from llmevents.client.http.response import innermost_socket
from llmevents.system.threads import WAKE_INTERVAL, Latch, start_thread
from llmevents.values.masking import Masker, header_secrets

_C = TypeVar("_C", requests.Response, socket.socket)
_current: contextvars.ContextVar["Opening | None"] = contextvars.ContextVar("opening", default=None)


def current_opening() -> "Opening | None":
    return _current.get()


class Opening:
    """One attempt, until its response has headers.

    Args:
        masker: Learns the credentials that the session adds.
        deadline: The end of the call's `total_timeout`.
    """

    def __init__(self, progress: Progress, masker: Masker, deadline: float | None) -> None:
        self.responses: list[requests.Response] = []  # They are noted before a hook can raise.
        self.progress = progress
        self.interrupted = Latch()
        self.is_inline = False  # The request is sent on the thread that called `run`.
        self.is_over = False  # The sending has returned or raised, on whichever thread.
        self._masker = masker
        self._deadline = deadline or math.inf
        self._header_deadline = math.inf
        self._pid = os.getpid()
        self._lock = threading.RLock()
        # This is the socket, with its file descriptor and its inode. See `_shut_down`.
        self._socket: tuple[socket.socket, int, int] | None = None

    def run(
        self, send: Callable[[], requests.Response], is_plain: bool
    ) -> requests.Response | None:
        """Call `send`, and return its response, or `None` if this was interrupted.

        `is_plain` says that `send` runs none of the user's code, so it may need no helper thread.
        """
        is_main = threading.current_thread() is threading.main_thread()
        self.is_inline = is_plain and os.name == "posix" and not (is_main and handles_signals())
        if self.is_inline:
            return contextvars.copy_context().run(self._send, send)
        return self.on_a_thread(lambda: self._send(send))

    def on_a_thread(self, make: Callable[[], _C]) -> _C | None:
        """Wait for `make()`. If the wait is given up, what it makes is closed when it comes."""
        outcome: list[Any] = []
        settled = Latch()

        def work() -> None:
            try:
                made: Any = make()
            except BaseException as error:
                made = error
            with self._lock:
                if not self.interrupted.is_set:
                    outcome.append(made)
                elif not isinstance(made, BaseException):
                    made.close()
            settled.set()

        try:
            start_thread("llmevents-open", work)
            self.wait(settled)
        except BaseException:
            self.interrupt()
            raise
        with self._lock:
            if outcome and isinstance(outcome[0], BaseException):
                raise outcome.pop()
            return outcome.pop() if outcome else None

    def wait(self, done: Latch) -> None:
        """Wait for `done` or an interrupt. Raises if time runs out."""
        woken = Latch()
        with done.calling(woken.set), self.interrupted.calling(woken.set):
            while not woken.wait(self.time_left(WAKE_INTERVAL)):
                pass

    def time_left(self, timeout: float | None) -> float | None:
        """The timeout for one wait, cut short to end at any deadline. After that, it raises."""
        now = monotonic()
        if now >= self._header_deadline:
            raise NoFinalReplyError
        if now >= self._deadline:
            raise TimeoutError("timed out")
        left = min(timeout or math.inf, self._deadline - now, self._header_deadline - now)
        return None if left == math.inf else left

    def timeouts(self) -> tuple[float | None, float | None]:
        """The timeouts to connect and to read, as `requests` takes them."""
        progress = self.progress
        return self.time_left(progress.connect_timeout), self.time_left(progress.idle_timeout)

    def note_response(self, response: requests.Response, **settings: Any) -> None:
        """A hook of `requests`, which sees the request after all of a session's changes to it."""
        self._masker.add(header_secrets(response.request.headers.items()))
        # Even when told not to follow one, `requests` reads a redirect's body with no limit.
        if response.is_redirect:
            response.headers["x-refused-location"] = response.headers.pop("location")
        if response.status_code < 200:  # The reply that follows must reach no later call.
            response.close()
        self.responses.append(response)

    def enter(self, phase: Phase) -> None:
        self.progress.phase = phase
        timeout = self.progress.header_timeout if phase is Phase.WAITING else None
        self._header_deadline = monotonic() + (timeout or math.inf)

    def interrupt(self) -> None:
        self.interrupted.set()
        if os.getpid() == self._pid:  # A forked child must not end its parent's connection.
            with self._lock, contextlib.suppress(OSError):
                if self._socket:
                    _shut_down(*self._socket)

    def watch(self, sock: Any) -> None:
        """Remember the socket for `interrupt`."""
        with self._lock:
            if self.interrupted.is_set:
                sock.close()
                raise ConnectionAbortedError("the call was stopped")
            if isinstance(inner := innermost_socket(sock), socket.socket):
                self._socket = inner, inner.fileno(), _inode(inner.fileno())

    def unwatch(self) -> None:
        with self._lock:
            self._socket = None

    def _send(self, send: Callable[[], requests.Response]) -> requests.Response:
        _current.set(self)
        try:
            return send()
        finally:
            self.is_over = True
            self.unwatch()


def handles_signals() -> bool:
    """Whether the program has a signal handler of its own."""
    handlers = map(signal.getsignal, range(1, signal.NSIG))
    return any(callable(each) and each is not signal.default_int_handler for each in handlers)


def _inode(descriptor: int) -> int:
    with contextlib.suppress(OSError):  # On Windows a socket has none.
        return os.fstat(descriptor).st_ino
    return 0


def _shut_down(sock: socket.socket, descriptor: int, inode: int) -> None:
    """Shut a socket down, even during a TLS handshake.

    `ssl` then has the descriptor in an object that we cannot reach, so only its number can be used.
    That number may since have been given to another connection, which a different inode shows. The
    check is repeated on a duplicate, since no other thread can close that.
    """
    if sock.fileno() != -1:
        socket.socket.shutdown(sock, socket.SHUT_RDWR)
    elif inode and _inode(descriptor) == inode:
        with socket.socket(fileno=socket.dup(descriptor)) as duplicate:
            if _inode(duplicate.fileno()) == inode:
                duplicate.shutdown(socket.SHUT_RDWR)
