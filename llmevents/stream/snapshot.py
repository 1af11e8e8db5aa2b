"""A reply as its subscribers know it, which may be a few events behind the assembler."""

import attrs

from llmevents import events as ev
from llmevents.message import Message, Text, Thinking, ToolCall


def without(message: Message, unpublished: list[ev.Event]) -> Message:
    """`message` as it was before these events, which are its latest."""
    parts, sources = list(message.parts), message.sources
    for event in reversed(unpublished):
        if isinstance(event, ev.TextStart | ev.ThinkingStart | ev.ToolCallStart | ev.PartAdded):
            parts.pop()
        elif isinstance(event, ev.Delta | ev.ToolCallEnd | ev.CitationAdded):
            if event.block is None:
                sources = sources[:-1]
                continue
            match event, parts[event.block]:
                case ev.ToolCallEnd(), ToolCall() as call:
                    parts[event.block] = attrs.evolve(call, arguments={}, complete=False)
                case ev.ToolCallDelta(delta=delta), ToolCall() as call:
                    raw = call.raw_arguments[: -len(delta)]
                    parts[event.block] = attrs.evolve(call, raw_arguments=raw)
                case ev.CitationAdded(), Text() as text:
                    parts[event.block] = attrs.evolve(text, citations=text.citations[:-1])
                case (ev.TextDelta() | ev.ThinkingDelta()) as grown, (Text() | Thinking()) as prose:
                    parts[event.block] = attrs.evolve(prose, text=prose.text[: -len(grown.delta)])
    return attrs.evolve(message, parts=parts, sources=sources)
