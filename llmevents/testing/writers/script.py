"""The scripted reply that a writer receives, and the interface that each writer implements."""

from collections.abc import Iterator
from typing import Protocol

import attrs

from llmevents import StopReason, Text, Thinking, ToolCall
from llmevents.helpers import Json, dumps

Scripted = Text | Thinking | ToolCall
# A frame's bytes, and the part of the reply's content that the frame carries. The content is used
# to find the byte offset of a fault that is placed by text.
Written = tuple[bytes, str]

# A stand-in for a provider's thinking signature. It is "scripted" in base64.
SIGNATURE = "c2NyaXB0ZWQ="


@attrs.frozen(kw_only=True)
class Script:
    """The content of a fake reply, in no particular wire format.

    The counts mean what they do in `Usage`. One that is `None` is left out where it may be.
    """

    parts: tuple[Scripted, ...]
    stop_reason: StopReason
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int | None
    cache_write_tokens: int | None
    cache_write_1h_tokens: int | None
    reasoning_tokens: int | None
    model: str
    delta_size: int

    @property
    def uncached_tokens(self) -> int:
        """The input count of a format that counts the cache apart."""
        return rest(self.input_tokens, self.cache_read_tokens, self.cache_write_tokens)

    def deltas(self, part: Scripted) -> list[str]:
        """Split the part's content into strings of at most `delta_size` characters."""
        text = content_of(part)
        return [text[at : at + self.delta_size] for at in range(0, len(text), self.delta_size)]

    def wire_stop_reason(self, stop: str, calls: str, length: str, filtered: str) -> str:
        """Return a wire format's name for the stop reason, chosen from the names given.

        Any other reason keeps its own name, with `pause` as `pause_turn`.
        """
        names = {
            StopReason.STOP: stop,
            StopReason.TOOL_CALLS: calls,
            StopReason.LENGTH: length,
            StopReason.CONTENT_FILTER: filtered,
        }
        return names.get(self.stop_reason) or self.stop_reason.replace("pause", "pause_turn")


class Writer(Protocol):
    """The names that each writer module defines.

    `stream` yields the frames of a streamed response, whose type is `CONTENT_TYPE`. `whole` returns
    the body of a response that is not streamed. `error_body` is the body of an HTTP error, and
    `error_frame` reports an error in mid-stream. `KEEP_ALIVE` is a frame with no content.
    """

    CONTENT_TYPE: str
    KEEP_ALIVE: bytes

    def stream(self, script: Script) -> Iterator[Written]: ...

    def whole(self, script: Script) -> Json: ...

    def error_body(self, message: str, status: int) -> Json: ...

    def error_frame(self, message: str) -> bytes: ...


def content_of(part: Scripted) -> str:
    """Return a part's text, or a tool call's arguments as text."""
    return (
        (part.raw_arguments or dumps(part.arguments)) if isinstance(part, ToolCall) else part.text
    )


def rest(total: int | None, *parts: int | None) -> int:
    """Return what is left of a token count without its `parts`. It is never negative."""
    return max(0, (total or 0) - sum(part or 0 for part in parts))


def sse(data: Json, *, named: bool = False) -> bytes:
    """Encode `data` as a server-sent event. With `named`, its `type` is also the event's name."""
    name = f"event: {data['type']}\n" if named else ""
    return f"{name}data: {dumps(data)}\n\n".encode()


def whole_arguments(call: ToolCall) -> Json | str:
    """Return a call's arguments for a format that sends them as a JSON object.

    A call that has only `raw_arguments` gives that string, so a test can send malformed arguments.
    """
    return call.arguments or call.raw_arguments or {}
