"""What a block holds while it is being assembled."""

from collections.abc import Hashable
from typing import Any, Literal

import attrs

from llmevents.jsonvalue import character_width, fix_surrogates
from llmevents.message import Citation, Text, Thinking, ToolCall

ProseKind = Literal["text", "refusal", "thinking"]

# A token as a string of its own takes ten times its length, so pieces are joined in batches.
BATCH = 256


@attrs.define(eq=False)
class Block:
    """Growing text. Appending is O(1), and memory stays near the size of the text."""

    key: Hashable
    index: int = -1  # Until it starts.
    ended: bool = False
    provider_data: dict[str, Any] = attrs.Factory(dict)
    pieces: list[str] = attrs.Factory(list)
    half: str = ""  # A high surrogate that waits for the next delta.
    width: int = 1  # The bytes that each character will take, once the pieces are joined.
    _batches: list[str] = attrs.field(factory=list, init=False)

    def whole_characters(self, delta: str) -> str:
        """`delta` as valid Unicode, less a last half character that the next one may finish."""
        delta, self.half = self.half + delta, ""
        if "\ud800" <= delta[-1:] <= "\udbff":
            delta, self.half = delta[:-1], delta[-1]
        return fix_surrogates(delta)

    def widen_for(self, delta: str) -> int:
        """The bytes that appending `delta` adds. One emoji widens all the text before it too."""
        before, self.width = self.width, max(self.width, character_width(delta))
        size = max(len(delta.encode()), len(delta) * self.width)
        if self.width > before:
            size += (self.width - before) * sum(map(len, self._batches + self.pieces))
        return size

    def compact(self) -> None:
        self._batches.append("".join(self.pieces))
        self.pieces.clear()

    def text(self) -> str:
        if self.pieces or len(self._batches) != 1:
            self._batches[:] = ["".join(self._batches + self.pieces)]
            self.pieces.clear()
        return self._batches[0]


@attrs.define(eq=False)
class Prose(Block):
    """A text or thinking block."""

    kind: ProseKind = "text"
    citations: list[Citation] = attrs.Factory(list)

    def to_part(self) -> Text | Thinking:
        data = dict(self.provider_data)
        if self.kind == "thinking":
            return Thinking(self.text(), provider_data=data)
        return Text(self.text(), self.kind == "refusal", self.citations, provider_data=data)


@attrs.define(eq=False)
class Call(Block):
    """A tool call. Its text is its arguments."""

    id: str = ""
    wire_id: str = ""
    name: str = ""
    kind: Literal["function", "custom"] = "function"
    size: int = 0
    last_fragment: str = ""
    restarts: list[int] = attrs.Factory(list)  # Offsets of the fragments that open an object.
    snapshot: str = ""  # The arguments, should no fragment bring any.
    named_again: bool = False
    checks_left: int = 16
    wire_closed: bool = False
    followed: bool = False  # Something began after it, so the token limit did not cut it.
    withdrawn: bool = False
    abandoned: bool = False  # More of it was promised, and never came.
    arguments: dict[str, Any] | None = None  # Set once it has ended whole.

    def to_part(self) -> ToolCall:
        return ToolCall(
            self.id,
            self.name,
            self.arguments or {},
            kind=self.kind,
            raw_arguments=self.text(),
            complete=self.arguments is not None,
            provider_data=dict(self.provider_data),
        )
