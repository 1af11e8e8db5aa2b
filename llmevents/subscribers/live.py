"""Per-stream state that stays bounded, even if some streams' ends never arrive."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from llmevents.bus.subscriber import is_async
from llmevents.errors import ConfigError
from llmevents.events import Event, MessageEnd, MessageStart

MAX_STREAMS = 10_000

_S = TypeVar("_S")


class LiveStreams(Generic[_S]):
    """Past `limit` streams, the one that has been silent longest is dropped. Not thread-safe."""

    def __init__(
        self,
        create: Callable[[Event], _S],
        limit: int = MAX_STREAMS,
        dropped: Callable[[_S], object] = lambda state: None,
    ) -> None:
        if type(limit) is not int or limit < 1:
            raise ConfigError(f"max_streams must be 1 or more, not {limit!r}")
        self.states: OrderedDict[str, _S] = OrderedDict()
        self._create = create
        self._limit = limit
        self._dropped = dropped

    def state_for(self, event: Event) -> _S:
        """Made at a stream's first event, whichever that is, and let go at its `message_end`."""
        states, stream_id = self.states, event.stream_id
        if type(event) is MessageStart and stream_id in states:
            self._dropped(states.pop(stream_id))
        if stream_id not in states:
            states[stream_id] = self._create(event)
        if type(event) is MessageEnd:
            return states.pop(stream_id)
        states.move_to_end(stream_id)
        if len(states) > self._limit:
            self._dropped(states.popitem(last=False)[1])
        return states[stream_id]


def check_callback(callback: Callable[..., Any] | None) -> None:
    if callback is not None and (not callable(callback) or is_async(callback)):
        raise TypeError(f"the callback must be a plain function, not {callback!r:.80}")
