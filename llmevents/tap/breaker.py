"""Breaks a tapped call off, from whichever thread cancels it.

Shutting the socket down wakes a blocked read, and shows the server that we have gone. A task's wait
is cancelled too, which also works if the connection is shared or not yet open.
"""

import contextlib
import os
import socket
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from llmevents.bus.channel import Channel
from llmevents.runtime.blocks import BlockScope
from llmevents.runtime.pushed import PushedScope
from llmevents.runtime.source import Source
from llmevents.runtime.stream_scope import EventMaker
from llmevents.system.threads import Latch, running_loop
from llmevents.values.errors import RunCancelled, Stopped

_T = TypeVar("_T")


class Breaker:
    """One exchange's way to be broken off. It holds no response, so a dropped one is collected.

    Args:
        parent: The block that the call is made in. Until `finish`, its run's Stop trips this.
    """

    def __init__(self, parent: BlockScope | None) -> None:
        self.parent = parent
        self.tripped = Latch()
        self._error: Callable[[], BaseException] = partial(Stopped, None)
        self._close: Callable[[], object] | None = None
        self._lock = threading.RLock()  # Once `hold` has returned, the old `_close` is not running.
        self._pid = os.getpid()
        self._watching = contextlib.ExitStack()
        if parent:
            self._watching.enter_context(parent.cancelled.calling(partial(self._on_cancel, parent)))

    def _on_cancel(self, parent: BlockScope) -> None:
        if parent.is_in_cancelled_run:
            self.trip(parent.stop_signal)

    def finish(self) -> None:
        """The exchange is over, which may be later than the end of its events."""
        self.hold(None)
        self._watching.close()

    def trip(self, error: Callable[[], BaseException]) -> None:
        """`error` makes what the application's next or blocked read raises."""
        if not self.tripped.is_set and os.getpid() == self._pid:
            self._error = error
            self.tripped.set()
            self._close_connection()

    def check(self) -> None:
        if self.tripped.is_set:
            raise self._error() from None

    def hold(self, close: Callable[[], object] | None) -> None:
        """`close` ends the exchange's connection, from any thread. Pass `None` before its reuse."""
        with self._lock:
            self._close = close
        if self.tripped.is_set:
            self._close_connection()

    def hold_socket(self, sock: Any) -> None:
        """Hold a connection that carries no other exchange."""
        # An `SSLSocket`'s own method would change its state under the thread that reads it.
        kind = socket.socket if isinstance(sock, socket.socket) else type(sock)
        self.hold(lambda: kind.shutdown(sock, socket.SHUT_RDWR))

    def _close_connection(self) -> None:
        # The socket may be closed already, or be uvloop's stand-in, which cannot be shut down.
        with self._lock, contextlib.suppress(OSError, TypeError, AttributeError):
            close, self._close = self._close, None
            if close:
                close()

    async def wait_for(self, work: Awaitable[_T]) -> _T:
        """Await `work`, unless this is tripped first."""
        if not running_loop():  # It is Trio's.
            return await work
        from llmevents.runtime.on_loop import Interrupter

        interrupter = Interrupter(lambda: True)
        try:
            with self.tripped.calling(interrupter.request):
                result = await work
        except BaseException as error:
            if interrupter.finish(error):
                self.check()
            raise
        interrupter.finish(None)
        return result


class TappedScope(PushedScope):
    """A tapped call, which is broken off if it is named in `Bus.cancel`, or its parent ends it.

    Any other cancel, as when the tap is removed, ends it only on the bus.
    """

    def __init__(
        self, source: Source, engine: EventMaker, channel: Channel, breaker: Breaker
    ) -> None:
        super().__init__(source, engine, channel)
        self.thread, self._breaker = threading.current_thread(), breaker

    def stop(self) -> None:
        """Another library's loop cannot go on without its call, so its run is stopped too."""
        if parent := self._breaker.parent:
            parent.run.cancel()
        else:
            self.cancelled.set()
            self._breaker.trip(partial(Stopped, None))

    def cancel(self, fatal: BaseException | None = None) -> None:
        parent = self.parent
        if fatal or not parent or not (parent.cancelled.is_set or parent.state != "open"):
            super().cancel(fatal)
            return
        # The thread that reads publishes the ending, since `Run.cancel` runs no handlers.
        self.cancelled.set()
        if parent.is_in_cancelled_run:
            self._breaker.trip(parent.stop_signal)
        elif self.channel.end is None:
            reason = "the run or tool run was left, so its call to the model was broken off"
            self._breaker.trip(partial(RunCancelled, reason, parent.channel.stream_id))
