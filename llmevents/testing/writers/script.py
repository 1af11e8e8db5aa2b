"""What the writers are given, and what they must offer."""

from collections.abc import Iterator
from typing import Any, Protocol

import attrs

from llmevents.jsonvalue import dumps
from llmevents.message import Text, Thinking, ToolCall
from llmevents.outcome import StopReason

Json = dict[str, Any]
Scripted = Text | Thinking | ToolCall
# A frame, and the content that it carries.
Written = tuple[bytes, str]

SIGNATURE = "c2NyaXB0ZWQ="


@attrs.frozen(kw_only=True)
class Script:
    parts: tuple[Scripted, ...]
    stop_reason: StopReason
    input_tokens: int
    output_tokens: int
    model: str
    delta_size: int

    def deltas(self, part: Scripted) -> list[str]:
        text = content_of(part)
        return [text[at : at + self.delta_size] for at in range(0, len(text), self.delta_size)]

    def word(self, stop: str, calls: str, length: str, filtered: str, other: str = "") -> str:
        """The format's own word for the stop reason."""
        words = {
            StopReason.STOP: stop,
            StopReason.TOOL_CALLS: calls,
            StopReason.LENGTH: length,
            StopReason.CONTENT_FILTER: filtered,
        }
        return (
            words.get(self.stop_reason) or other or self.stop_reason.replace("pause", "pause_turn")
        )


class Writer(Protocol):
    CONTENT_TYPE: str
    KEEP_ALIVE: bytes

    def stream(self, script: Script) -> Iterator[Written]: ...

    def whole(self, script: Script) -> Json: ...

    def error_body(self, message: str, status: int) -> Json: ...

    def error_frame(self, message: str) -> bytes: ...


def content_of(part: Scripted) -> str:
    return (
        (part.raw_arguments or dumps(part.arguments)) if isinstance(part, ToolCall) else part.text
    )


def sse(data: Json, *, named: bool = False) -> bytes:
    name = f"event: {data['type']}\n" if named else ""
    return f"{name}data: {dumps(data)}\n\n".encode()


def whole_arguments(call: ToolCall) -> Json | str:
    """For formats that send an object. Text that is meant to be broken is sent as text."""
    return call.arguments or call.raw_arguments or {}
