"""Per-stream state that stays bounded, even if some streams' ends never arrive."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from llmevents import Event, MessageEnd, MessageStart, RunEnd, RunStart
from llmevents.helpers import ConfigTypeError, check_count, is_async

MAX_STREAMS = 10_000

_S = TypeVar("_S")


class LiveStreams(Generic[_S]):
    """Holds one state object for each stream or run in progress. It is not thread-safe.

    Args:
        create: Builds a stream's state from the first event that is seen of it.
        limit: Beyond this many streams, the one that has been silent longest is dropped.
        dropped: Called with a state that is discarded before its end event, either because
            of `limit` or because a new stream has started with the same id.
    """

    def __init__(
        self,
        create: Callable[[Event], _S],
        limit: int = MAX_STREAMS,
        dropped: Callable[[_S], object] = lambda state: None,
    ) -> None:
        check_count("max_streams", limit)
        self.states: OrderedDict[str, _S] = OrderedDict()
        self._create = create
        self._limit = limit
        self._dropped = dropped

    def state_for(self, event: Event) -> _S:
        """Return the state of the event's stream, creating it if the stream is new.

        The first event need not be the start. At the end event, the state is returned for the last
        time and removed.
        """
        states, stream_id = self.states, event.stream_id
        if type(event) in (MessageStart, RunStart) and stream_id in states:
            self._dropped(states.pop(stream_id))
        if stream_id not in states:
            states[stream_id] = self._create(event)
        if type(event) in (MessageEnd, RunEnd):
            return states.pop(stream_id)
        states.move_to_end(stream_id)
        if len(states) > self._limit:
            self._dropped(states.popitem(last=False)[1])
        return states[stream_id]


def check_callback(
    callback: Callable[..., Any] | None, *, name: str = "the callback", required: bool = False
) -> None:
    """Raise `ConfigError` unless `callback` is callable and not async, or an allowed `None`."""
    if (required or callback is not None) and (not callable(callback) or is_async(callback)):
        raise ConfigTypeError(f"{name} must be a plain function, not {callback!r:.80}")
