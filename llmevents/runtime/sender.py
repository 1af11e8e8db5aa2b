"""Numbers a run's events and sends them, whichever threads they come from.

A channel takes one event at a time, so a lock is held while one is numbered and its inline handlers
run. A handler may itself send, as when it calls `Run.emit`. That event waits until everyone has had
the current one.

What is given to `send` is not an event but a function that makes one, when its turn comes. It stays
in the queue until it has been sent. So after Ctrl-C the next `send` finishes the interrupted one
first. An event that the grammar does not allow is dropped, which makes it safe to send an end
twice.
"""

import threading
from collections import deque
from collections.abc import Callable
from time import time

from llmevents.bus.channel import Channel
from llmevents.bus.queues import EventQueue, running_handlers
from llmevents.system.process import new_lock
from llmevents.system.threads import Latch, running_loop
from llmevents.transcript.runs import RunFold
from llmevents.values.events import Event
from llmevents.values.keys import without_keys

MakeEvent = Callable[[str, int, float], Event | None]  # It is given the id, `seq` and the time.
_this_thread = threading.local()


class Sender:
    """Sends the events of one run."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.fold = RunFold()
        self.lock = new_lock()
        # This is a lock, and not a flag, because no interrupt can keep `with` from releasing it.
        self._sending = threading.Lock()
        self._thread = 0
        self._waiting: deque[MakeEvent] = deque()
        self._made: tuple[MakeEvent | None, Event | None] = None, None
        self._full: set[EventQueue] = set()

    def send(self, make: MakeEvent) -> BaseException | None:
        """Send an event, and return a handler's fatal error if there was one. See `SendResult`."""
        with self.lock:
            self._waiting.append(make)
            fatal = self._send_waiting()
        return self._send_deferred() or fatal

    def send_or_defer(self, make: MakeEvent) -> BaseException | None:
        """As `send`, but a handler leaves the event to any thread that is sending already.

        That thread may be waiting for this handler's queue, or for the run that it is handling.
        """
        if not (getattr(_this_thread, "is_sending", False) or running_handlers()):
            return self.send(make)
        self._waiting.append(make)
        return self._send_deferred()

    def _send_deferred(self) -> BaseException | None:
        fatal = None
        while self._waiting and not self._sending.locked() and self.lock.acquire(blocking=False):
            try:
                fatal = self._send_waiting() or fatal
            finally:
                self.lock.release()
        return fatal

    @property
    def publishing_thread(self) -> int | None:
        """The id of the thread that is sending, and may be in a handler."""
        return self._thread if self._sending.locked() else None

    def wait_for_room(self, cancelled: Latch) -> None:
        """Wait for the subscribers that have fallen behind, but never block an event loop."""
        if self._full and self.publishing_thread != threading.get_ident():
            full, self._full = self._full, set()
            for queue in () if running_loop() else list(full):
                queue.wait(queue.room_position(), None, cancelled)

    def _send_waiting(self) -> BaseException | None:
        """Send the waiting events, unless called from their own handlers. Hold `lock`."""
        if self._sending.locked():
            return None
        self._thread, fatal = threading.get_ident(), None
        was_sending = getattr(_this_thread, "is_sending", False)
        try:
            _this_thread.is_sending = True
            with self._sending:
                while self._waiting:
                    fatal = self._send_first() or fatal
        finally:
            _this_thread.is_sending = was_sending
        self._made = None, None
        return fatal

    def _send_first(self) -> BaseException | None:
        if self._made[0] is not (make := self._waiting[0]):
            self._made = make, self._make(make)
        result = None
        if event := self._made[1]:
            self.fold.add(event)
            if result := self.channel.send(event):
                self._full.update(result.full)
        self._waiting.popleft()
        return result.fatal if result else None

    def _make(self, make: MakeEvent) -> Event | None:
        last = self.fold.last
        seq, now = (last.seq + 1, max(last.time, time())) if last else (0, time())
        event = make(self.channel.stream_id, seq, now)
        return without_keys(event) if event and self.fold.fits(event) else None
