"""Keeps the process's keys out of a reply's events, while the reply itself stays as it came.

The application needs the real text: a tool call may rightly hold a key, and a provider refuses
thinking that has been changed. So the assembler keeps the real text, and its events get this one.
"""

from typing import Any

import attrs

from llmevents.engine.blocks import Block, ProseBlock
from llmevents.values import events as ev
from llmevents.values.keys import KeyFilter, without_keys
from llmevents.values.message import Message, Part, Text, Thinking, ToolCall


class KeyHider:
    """Hides the keys in one attempt's blocks.

    Attributes:
        real: The final message, if the published one differs from it.
    """

    def __init__(self) -> None:
        self.real: Message | None = None
        self.filters: dict[int, KeyFilter] = {}  # By block.
        self.shown: dict[int, list[str]] = {}  # These are the deltas of the blocks that differ.
        self._answer = KeyFilter()  # A key may span text blocks, so they share this.

    def open(self, index: int, block: Block) -> None:
        is_text = isinstance(block, ProseBlock) and block.kind != "thinking"
        self.filters[index] = self._answer if is_text else KeyFilter()

    def note(self, index: int, block: Block, delta: str, shown: str) -> None:
        """`shown` is published in place of `delta`, which `block` has been given already."""
        if index not in self.shown:
            text = block.text()
            self.shown[index] = [text[: len(text) - len(delta)]]
        self.shown[index].append(shown)

    def event(self, event: ev.Event) -> ev.Event:
        """Return an event that is no delta, as it is to be published."""
        masked = without_keys(event)
        match masked, event:
            case ev.TextEnd() | ev.ThinkingEnd(), ev.TextEnd() | ev.ThinkingEnd():
                text = self._text(event.block, event.text)
                return masked if text is masked.text else attrs.evolve(masked, text=text)
            case ev.ToolCallEnd(), ev.ToolCallEnd():
                return attrs.evolve(masked, call=self._part(event.block, masked.call, event.call))
            case ev.MessageEnd(), ev.MessageEnd() if self.shown or masked is not event:
                self.real = real = event.message
                parts = map(self._part, range(len(real.parts)), masked.message.parts, real.parts)
                return attrs.evolve(masked, message=attrs.evolve(masked.message, parts=parts))
        return masked

    def _text(self, index: int, real: str) -> str:
        return "".join(self.shown[index]) if index in self.shown else real

    def _part(self, index: int, masked: Part, real: Part) -> Any:
        """Give a part the text that its deltas had."""
        if isinstance(masked, ToolCall) and isinstance(real, ToolCall):
            return attrs.evolve(masked, raw_arguments=self._text(index, real.raw_arguments))
        if isinstance(masked, Text | Thinking) and isinstance(real, Text | Thinking):
            return attrs.evolve(masked, text=self._text(index, real.text))
        return masked
