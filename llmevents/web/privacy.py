"""Empties what a browser should not see. No event is dropped, so the grammar and `seq` hold."""

from collections.abc import Iterable
from typing import Literal, TypeVar, get_args

import attrs

from llmevents import events as ev
from llmevents.errors import unknown_name
from llmevents.message import Citation, Message, Part, ProviderPart, Text, Thinking, ToolCall
from llmevents.outcome import ErrorInfo

Private = Literal["request", "metadata", "provider_data", "raw_frames", "errors"]
_P = TypeVar("_P", bound=Part)


class PrivacyFilter:
    def __init__(self, reveal: Iterable[Private]) -> None:
        names = [reveal] if isinstance(reveal, str) else list(reveal)
        for name in names:
            if name not in get_args(Private):
                raise unknown_name("thing to reveal", name, get_args(Private))
        self._hidden = set(get_args(Private)).difference(names)

    def event(self, event: ev.Event) -> ev.Event:
        if isinstance(event, ev.MessageStart | ev.MessageEnd) and "metadata" in self._hidden:
            event = attrs.evolve(event, metadata={})
        match event:
            case ev.MessageStart() if "request" in self._hidden:
                return attrs.evolve(event, request=None)
            case ev.RawFrame() if "raw_frames" in self._hidden:
                return attrs.evolve(event, name=None, data="")
            case ev.ToolCallEnd():
                return attrs.evolve(event, call=self._part(event.call))
            case ev.PartAdded():
                return attrs.evolve(event, part=self._part(event.part))
            case ev.CitationAdded():
                return attrs.evolve(event, citation=self._citation(event.citation))
            case ev.Retry():
                return attrs.evolve(event, error=self._error(event.error))
            case ev.MessageEnd():
                return attrs.evolve(event, message=self._message(event.message))
        return event

    def _message(self, message: Message) -> Message:
        return attrs.evolve(
            message,
            parts=map(self._part, message.parts),
            sources=tuple(map(self._citation, message.sources)),
            error=message.error and self._error(message.error),
        )

    def _part(self, part: _P) -> _P:
        if "provider_data" not in self._hidden:
            return part
        emptied: Part = part
        match emptied:
            case Text():
                emptied = Text(
                    emptied.text, emptied.refusal, map(self._citation, emptied.citations)
                )
            case Thinking() | ToolCall():
                emptied = attrs.evolve(emptied, provider_data={})
            case ProviderPart():  # Its data holds encrypted results and continuation tokens.
                emptied = ProviderPart(emptied.kind, {})
        return emptied  # type: ignore[return-value]

    def _citation(self, citation: Citation) -> Citation:
        return attrs.evolve(citation, data={}) if "provider_data" in self._hidden else citation

    def _error(self, error: ErrorInfo) -> ErrorInfo:
        if "errors" not in self._hidden:
            return error
        return ErrorInfo(error.kind, retryable=error.retryable, retry_after=error.retry_after)
