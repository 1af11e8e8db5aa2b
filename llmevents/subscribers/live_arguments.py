"""A subscriber that reports a tool call's parsed arguments while they stream."""

from collections.abc import Callable
from typing import Any

import attrs

from llmevents import JsonChange, PartialJson, ToolCallDelta, ToolCallEnd, ToolCallStart
from llmevents.helpers import settled_arguments
from llmevents.subscribers.live import LiveStreams, check_callback
from llmevents.system.process import new_lock


@attrs.frozen
class ArgumentsUpdate:
    """What `LiveArguments` tells its callback about one call.

    Attributes:
        stream_id: The stream that the call is in.
        id: The call's id.
        name: The tool's name.
        changes: What is new since the last update.
    """

    stream_id: str
    id: str
    name: str
    changes: tuple[JsonChange, ...]
    _parser: PartialJson = attrs.field(repr=False, eq=False)

    @property
    def value(self) -> dict[str, Any]:
        """The arguments so far. Later fragments change this dict in place."""
        value = self._parser.value
        return value if isinstance(value, dict) else {}


class LiveArguments:
    """Calls `callback(update)` whenever a tool call's arguments grow.

    It is for display: the call may yet be cut off, so run tools from `Message.tool_calls`. A call
    whose input is free text gives no updates.

    Args:
        callback: A plain function of one `ArgumentsUpdate`.
    """

    def __init__(self, callback: Callable[[ArgumentsUpdate], object]) -> None:
        check_callback(callback, required=True)
        self._callback = callback
        self._lock = new_lock()
        # Each stream's state is its open calls, by block.
        self._streams = LiveStreams[dict[int, tuple[ToolCallStart, PartialJson]]](lambda event: {})

    def on_tool_call_start(self, event: ToolCallStart) -> None:
        with self._lock:
            self._streams.state_for(event)[event.block] = event, PartialJson()

    def on_tool_call_delta(self, event: ToolCallDelta) -> None:
        with self._lock:
            call = self._streams.state_for(event).get(event.block)
        if call:
            self._feed(*call, event.delta)

    def on_tool_call_end(self, event: ToolCallEnd) -> None:
        with self._lock:
            calls = self._streams.state_for(event)
            call = calls.pop(event.block, None)
            if not calls:
                del self._streams.states[event.stream_id]
        if call and (settled := settled_arguments(event, call[1])):
            self._feed(call[0], PartialJson(), settled)

    def _feed(self, start: ToolCallStart, parser: PartialJson, text: str) -> None:
        changes = tuple(parser.feed(text))
        if changes and _is_in_object(changes[0]):
            self._callback(ArgumentsUpdate(start.stream_id, start.id, start.name, changes, parser))


def _is_in_object(change: JsonChange) -> bool:
    """Return whether `change` belongs to a document whose top level is a JSON object."""
    return isinstance(change.path[0], str) if change.path else change.value == {}
