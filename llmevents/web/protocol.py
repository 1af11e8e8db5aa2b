"""What the three protocols share, and our own, which is the events as they are."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from llmevents import events as ev
from llmevents.message import Message, ProviderPart, Text, Thinking, ToolCall
from llmevents.serialize import to_dict

Json = dict[str, Any]


def frame(value: Json) -> str:
    # ASCII only: some clients also split lines at U+2028 and U+0085.
    return f"data: {json.dumps(value, separators=(',', ':'))}\n\n"


def present(**members: Any) -> Json:
    """Both foreign clients reject a null where a member is optional."""
    return {name: value for name, value in members.items() if value is not None}


class Protocol:
    """Encodes one stream."""

    headers: ClassVar[Mapping[str, str]] = {}
    resumes: ClassVar[bool] = False

    def encode(self, event: ev.Event) -> str:
        raise NotImplementedError


class OwnProtocol(Protocol):
    resumes = True

    def encode(self, event: ev.Event) -> str:
        return frame(to_dict(event))


class Translation(Protocol):
    """A protocol whose client cannot resume, and so must be given the answer from its start.

    If the events begin mid-stream, the answer is sent when it ends, from `message_end`.
    """

    def __init__(self) -> None:
        self._from_start: bool | None = None

    def encode(self, event: ev.Event) -> str:
        events: list[ev.Event] = []
        if self._from_start is None:
            self._from_start = isinstance(event, ev.MessageStart)
            events.append(ev.MessageStart(event.stream_id, 0, event.time))
        if isinstance(event, ev.MessageEnd):
            events += [event] if self._from_start else [*_retell(event), event]
        elif self._from_start and not _says_nothing(event):
            events.append(event)
        return "".join(frame(chunk) for told in events for chunk in self.translate(told))

    def translate(self, event: ev.Event) -> Iterator[Json]:
        raise NotImplementedError


def block_id(stream_id: str, block: int) -> str:
    return f"{stream_id}-{block}"


def ending_code(message: Message) -> str:
    return str(message.error.kind if message.error else message.stop_reason)


def _says_nothing(event: ev.Event) -> bool:
    emptied = isinstance(event, ev.RawFrame) and not (event.name or event.data)
    return emptied or isinstance(event, ev.MessageStart)


def _retell(end: ev.MessageEnd) -> Iterator[ev.Event]:
    """The blocks of a finished message, one delta each."""
    at = end.stream_id, end.seq, end.time
    for block, part in enumerate(end.message.parts):
        match part:
            case Text():
                yield ev.TextStart(*at, block, part.refusal)
                yield ev.TextDelta(*at, block, part.text)
                yield ev.TextEnd(*at, block, part.text, end.message.complete)
                yield from (ev.CitationAdded(*at, block, cited) for cited in part.citations)
            case Thinking():
                yield ev.ThinkingStart(*at, block)
                if part.text:
                    yield ev.ThinkingDelta(*at, block, part.text)
                yield ev.ThinkingEnd(*at, block, part.text, end.message.complete)
            case ToolCall():
                yield ev.ToolCallStart(*at, block, part.id, part.name)
                if part.raw_arguments:
                    yield ev.ToolCallDelta(*at, block, part.id, part.raw_arguments)
                yield ev.ToolCallEnd(*at, block, part, part.complete)
            case ProviderPart():
                yield ev.PartAdded(*at, block, part)
    yield from (ev.CitationAdded(*at, None, source) for source in end.message.sources)
