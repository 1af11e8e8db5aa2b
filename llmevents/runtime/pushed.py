"""A stream with no loop of its own: someone else reads, and pushes each chunk in."""

import threading
from collections.abc import Callable

from llmevents.bus.channel import Channel
from llmevents.bus.queues import EventQueue
from llmevents.runtime.source import Source
from llmevents.runtime.stream_scope import EventMaker, StreamScope


class PushedScope(StreamScope):
    def __init__(
        self, source: Source, engine: EventMaker, channel: Channel, *, raises_fatal: bool = False
    ) -> None:
        super().__init__(source, engine, channel, raises_fatal=raises_fatal)
        self.go_live()
        channel.report_late_errors_to(self.cancel)

    def push(self, step: Callable[[], object] | None = None) -> list[EventQueue]:
        """Call `step`, which gives the engine input, and publish the events that follow.

        It never waits, and returns the queues that are full.
        """
        if self.publishing_thread == threading.get_ident():  # A handler has closed the response.
            self.cancel()
        elif not self._end_published:
            try:
                with self._lock:
                    if step:
                        step()
                    while self._publish(one_by_one=False):
                        pass
            except BaseException as error:
                self._publish_ending(error)
            if self._end_published:
                self.finish()
            elif self.cancelled.is_set:  # Another thread has cancelled it, and found the lock held.
                self.end_if_idle()
        full, self._full = self._full, []
        return full

    def raise_fatal(self) -> None:
        """Raise what a critical subscriber or an interrupt has stopped it with, if anything."""
        if self._fatal:
            self.result()

    def cancel(self, fatal: BaseException | None = None) -> None:
        """No loop would notice the cancel, so this publishes the ending itself."""
        super().cancel(fatal)
        self.end_if_idle()
