"""A subscriber that keeps the partial message of each stream in progress."""

from collections.abc import Callable

from llmevents import Event, Message, MessageEnd
from llmevents import events as ev
from llmevents.helpers import Fold
from llmevents.subscribers.live import MAX_STREAMS, LiveStreams, check_callback
from llmevents.system.process import new_lock


class Aggregator:
    """Builds each live stream's message from its events, and forgets it when the stream ends.

    If it is subscribed mid-stream, it has only the deltas that it received until an end event
    supplies the whole block or message. Any thread may read it. A run has no message of its own, so
    its events are passed over.

    Args:
        callback: Called with the stream's id and the final message, however the stream ended.
        max_streams: Past this many live streams, the one that has been silent longest is forgotten.
    """

    def __init__(
        self,
        callback: Callable[[str, Message], object] | None = None,
        *,
        max_streams: int = MAX_STREAMS,
    ) -> None:
        check_callback(callback)
        self._callback = callback
        self._lock = new_lock()
        self._live = LiveStreams(lambda event: Fold(), max_streams)

    def on_any(self, event: Event) -> None:
        if isinstance(event, ev.RunEvent | ev.RequestEvent):
            return
        with self._lock:
            self._live.state_for(event).add(event)
        if self._callback and isinstance(event, MessageEnd):
            self._callback(event.stream_id, event.message)

    def message(self, stream_id: str) -> Message | None:
        """Return a snapshot of a stream's reply, or `None` if the stream is not live.

        A snapshot is never `complete`.
        """
        with self._lock:
            fold = self._live.states.get(stream_id)
            return fold.message() if fold else None

    def messages(self) -> dict[str, Message]:
        """A snapshot of every live stream's reply, by stream id."""
        with self._lock:
            return {stream_id: fold.message() for stream_id, fold in self._live.states.items()}
