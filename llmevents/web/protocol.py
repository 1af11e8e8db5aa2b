"""The base classes and helpers of the three web protocols, and the library's own protocol."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import attrs

from llmevents import events as ev
from llmevents.formats.registry import BROWSER_FORMATS
from llmevents.jsonvalue import Json
from llmevents.message import Message, ProviderPart, Text, Thinking, ToolCall
from llmevents.request import Request
from llmevents.serialize import to_dict


def frame(value: Json) -> str:
    """Encode `value` as one server-sent event."""
    # The JSON is kept to ASCII, because some clients also split lines at U+2028 and U+0085.
    return f"data: {json.dumps(value, separators=(',', ':'))}\n\n"


def present(**members: Any) -> Json:
    """Return the members that are not `None`.

    The AG-UI and AI SDK clients both reject a null in an optional member.
    """
    return {name: value for name, value in members.items() if value is not None}


def unused_id(wanted: str, used: set[str]) -> str:
    """Return `wanted`, with a number after it if it is in `used`, and add the result to `used`.

    Some servers use one call id in every reply, and a client would merge those calls.
    """
    id, uses = wanted, 1
    while id in used:
        uses += 1
        id = f"{wanted}-{uses}"
    used.add(id)
    return id


def posted_ids(request: Request) -> set[str]:
    """The ids of the calls in a history that came from the browser, which still holds them."""
    posted = (message for message in request.messages if message.format in BROWSER_FORMATS)
    return {part.id for message in posted for part in message.parts if isinstance(part, ToolCall)}


def with_call_ids(event: ev.Event, new_id: Callable[[str], str]) -> ev.Event:
    """The event of a stream, with the id of each tool call replaced."""

    def renamed(part: Any) -> Any:
        return attrs.evolve(part, id=new_id(part.id)) if isinstance(part, ToolCall) else part

    changes: Json = {}
    if isinstance(event, ev.ToolCallStart | ev.ToolCallDelta):
        changes["id"] = new_id(event.id)
    elif isinstance(event, ev.ToolCallEnd):
        changes["call"] = renamed(event.call)
    elif isinstance(event, ev.MessageEnd):
        changes["message"] = attrs.evolve(event.message, parts=map(renamed, event.message.parts))
    return attrs.evolve(event, **changes) if changes else event


class Protocol:
    """Encodes the events of one stream or run as server-sent events. Use it only once.

    Attributes:
        headers: The extra HTTP response headers that the protocol needs.
        resumes: Whether a client can reconnect and continue from the middle of a stream.
    """

    headers: ClassVar[Mapping[str, str]] = {}
    resumes = False

    def encode(self, event: ev.Event) -> str:
        """Return the frames to send for `event`, which may be the empty string."""
        raise NotImplementedError

    def note_request(self, request: Request) -> None:
        """Look at a model call's request, which `encode` is not shown unless it is revealed."""

    def for_run(self) -> "Protocol":
        """Return what to use instead, if the events turn out to be those of a run's tree."""
        return self


class OwnProtocol(Protocol):
    """The library's own protocol, which sends each event in its JSON form."""

    resumes = True

    def encode(self, event: ev.Event) -> str:
        return frame(to_dict(event))


class Translation(Protocol):
    """Another project's protocol, whose client cannot resume and needs the whole answer.

    If the first event is not `message_start`, the beginning was missed. The protocol's opening is
    still sent at once, but the answer is sent only at `message_end`, rebuilt from the final
    message.
    """

    def __init__(self) -> None:
        self._from_start: bool | None = None
        self._used_ids: set[str] = set()
        self._call_ids: dict[str, str] = {}  # The client's id for each call, by the model's id.

    def note_request(self, request: Request) -> None:
        self._used_ids |= posted_ids(request)

    def _client_id(self, model_id: str) -> str:
        if model_id not in self._call_ids:
            self._call_ids[model_id] = unused_id(model_id, self._used_ids)
        return self._call_ids[model_id]

    def encode(self, event: ev.Event) -> str:
        if self._used_ids:
            event = with_call_ids(event, self._client_id)
        events: list[ev.Event] = []
        if self._from_start is None:
            self._from_start = isinstance(event, ev.MessageStart)
            events.append(ev.MessageStart(event.stream_id, 0, event.time))
        if isinstance(event, ev.MessageEnd):
            events += [event] if self._from_start else [*_events_from_message(event), event]
        elif self._from_start and not _should_skip(event):
            events.append(event)
        return "".join(frame(chunk) for each in events for chunk in self.translate(each))

    def translate(self, event: ev.Event) -> Iterator[Json]:
        """Yield the protocol's JSON chunks for `event`."""
        raise NotImplementedError


def block_id(stream_id: str, block: int) -> str:
    return f"{stream_id}-{block}"


def ending_code(message: Message) -> str:
    """Return the kind of the message's error, or its stop reason if it did not fail."""
    return str(message.error.kind if message.error else message.stop_reason)


def is_emptied_raw_frame(event: ev.Event) -> bool:
    return isinstance(event, ev.RawFrame) and not (event.name or event.data)


def _should_skip(event: ev.Event) -> bool:
    """Return whether `event` should be skipped.

    That is so for a raw frame that the privacy filter emptied, and for `message_start`, because
    `Translation.encode` supplies one of its own.
    """
    return is_emptied_raw_frame(event) or isinstance(event, ev.MessageStart)


def _events_from_message(end: ev.MessageEnd) -> Iterator[ev.Event]:
    """Rebuild the block and citation events of a finished message, with one delta a block."""
    at = end.stream_id, end.seq, end.time
    for block, part in enumerate(end.message.parts):
        match part:
            case Text():
                yield ev.TextStart(*at, block, part.refusal, commentary=part.commentary)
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
