"""What a block holds while it is being assembled."""

from collections.abc import Hashable
from typing import Any, Literal

import attrs

from llmevents.values.jsonvalue import character_width, fix_surrogates
from llmevents.values.message import Citation, Text, Thinking, ToolCall

ProseKind = Literal["text", "refusal", "thinking"]

# A token as a string of its own takes ten times its length, so pieces are joined in batches.
_BATCH = 256


@attrs.define(eq=False)
class Block:
    """Growing text. Appending is O(1), and memory stays near the size of the text.

    Another thread may join `pieces` at any moment, so each change to it is a single operation.

    Attributes:
        key: The decoder's name for the block.
        index: Its number in the message, or -1 until it has started.
        pieces: The text: first the batches that have been joined, then single deltas.
        compact_at: The length of `pieces` beyond which `compact` is due.
        half: A high surrogate at the end of the last delta, which waits for its other half.
        width: The bytes that each character will take, once the pieces are joined.
    """

    key: Hashable
    index: int = -1
    ended: bool = False
    provider_data: dict[str, Any] = attrs.Factory(dict)
    pieces: list[str] = attrs.Factory(list)
    compact_at: int = _BATCH
    half: str = ""
    width: int = 1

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
            size += (self.width - before) * sum(map(len, self.pieces))
        return size

    def compact(self) -> None:
        batches = self.compact_at - _BATCH
        self.pieces[batches:] = ["".join(self.pieces[batches:])]
        self.compact_at += 1

    def text(self) -> str:
        """The joined text replaces the pieces, so that it is not held twice."""
        self.pieces[:] = ["".join(self.pieces)]
        self.compact_at = _BATCH + 1
        return self.pieces[0]


@attrs.define(eq=False)
class ProseBlock(Block):
    """A text or thinking block."""

    kind: ProseKind = "text"
    citations: list[Citation] = attrs.Factory(list)
    commentary: bool = False

    def to_part(self) -> Text | Thinking:
        data = dict(self.provider_data)
        if self.kind == "thinking":
            return Thinking(self.text(), provider_data=data)
        refusal = self.kind == "refusal"
        return Text(
            self.text(), refusal, self.citations, commentary=self.commentary, provider_data=data
        )


@attrs.define(eq=False)
class ToolCallBlock(Block):
    """A tool call. Its text is its arguments.

    Attributes:
        id: The id in events. It is `wire_id`, unless that is missing or was used before.
        size: The length of the arguments so far.
        restarts: The offsets of later fragments that begin with `{`, and so may be resends.
        snapshot: The whole arguments as some frame gave them. Used only if no fragment brings any.
        named_again: The last fragment repeated the name, and had no arguments.
        checks_left: How often the arguments may still be parsed to see whether they are finished.
        wire_closed: The wire has said that no more of it will come.
        withdrawn: The provider has taken it back, so it must not be run.
        followed: A later tool call has appeared, so the token limit did not cut this one.
        abandoned: More of it was promised, and never came.
        arguments: The parsed arguments. They are set only once the call has ended whole.
    """

    id: str = ""
    wire_id: str = ""
    name: str = ""
    kind: Literal["function", "custom"] = "function"
    size: int = 0
    last_fragment: str = ""
    restarts: list[int] = attrs.Factory(list)
    snapshot: str = ""
    named_again: bool = False
    checks_left: int = 16
    wire_closed: bool = False
    followed: bool = False
    withdrawn: bool = False
    abandoned: bool = False
    arguments: dict[str, Any] | None = None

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
