"""Reads what a request adds to its conversation, although each sends the whole history again."""

import hashlib
from collections.abc import Sequence
from typing import Self

import attrs

from llmevents.values.message import File, Image, Message, Part, Text, ToolCall, ToolResult
from llmevents.values.outcome import StopReason
from llmevents.values.request import Request

_UNIQUE_ID = 16  # An id of this length is taken to be random. Ones such as `call_0` repeat.


@attrs.frozen
class Asked:
    """The end of a request's history.

    Attributes:
        place: The number of messages up to and including the last reply.
        calls: The tool calls of that reply.
        added: The messages after it, other than instructions.
        question: A digest of the last thing that the user said before that reply.
        latest: A digest of the last thing that the user said.
        marks: A hash of each of `added`, which can be kept when the messages are not.
        previous: The id of the reply that it follows, if the provider holds the history.
    """

    place: int = 0
    calls: tuple[ToolCall, ...] = ()
    added: tuple[Message, ...] = ()
    question: bytes = b""
    latest: bytes = b""
    marks: tuple[int, ...] = ()
    previous: object = None

    @classmethod
    def of(cls, request: Request | None) -> Self:
        messages = request.messages if request else ()
        end = len(messages) - bool(messages and _is_prefill(messages[-1]))
        place = next((n for n in range(end, 0, -1) if messages[n - 1].role == "assistant"), 0)
        added = tuple(m for m in messages[place:end] if m.role != "system")
        calls = calls_in(messages[place - 1]) if place else ()
        previous = request.extra_body.get("previous_response_id") if request else None
        digests = _question(messages, place), _question(messages, end)
        return cls(place, calls, added, *digests, tuple(map(_mark, added)), previous)

    def without_content(self) -> Self:
        """All that is needed of an `earlier` request."""
        return attrs.evolve(self, calls=(), added=())

    @property
    def results(self) -> list[ToolResult]:
        return [p for message in self.added for p in message.parts if isinstance(p, ToolResult)]

    def prompt(self, earlier: "Asked | None" = None) -> tuple[Message, ...]:
        """The user's messages, without those that an `earlier` request has already sent."""
        added = (
            self.added[len(earlier.marks) :] if earlier and self.extends(earlier) else self.added
        )
        said = [(m, [p for p in m.parts if not isinstance(p, ToolResult)]) for m in added]
        return tuple(
            message if len(parts) == len(message.parts) else attrs.evolve(message, parts=parts)
            for message, parts in said
            if parts and message.role == "user"
        )

    def extends(self, earlier: "Asked") -> bool:
        """Whether this sends again all that `earlier` added."""
        is_same_place = (self.place, self.question) == (earlier.place, earlier.question)
        return is_same_place and self.marks[: len(earlier.marks)] == earlier.marks

    def answers(self, earlier: "Asked", reply: Message, *, in_one_run: bool) -> bool:
        """Whether the last reply in this history is the one with tool calls that `earlier` got.

        Some formats have no ids, and some frameworks rewrite the arguments or shorten the history.
        So no one sign is needed, and a short id is never enough.
        """
        calls = calls_in(reply)
        if not self.calls:  # The provider holds the history, and only the results are sent.
            ids = {result.call_id for result in self.results if len(result.call_id) >= _UNIQUE_ID}
            is_named = self.previous is not None and self.previous == reply.id
            return is_named or any(call.id in ids for call in calls)
        if [call.name for call in calls] != [call.name for call in self.calls]:
            return False
        pairs = list(zip(calls, self.calls, strict=True))
        same_ids = all(ours.id == theirs.id for ours, theirs in pairs)
        same_arguments = all(ours.arguments == theirs.arguments for ours, theirs in pairs)
        if same_ids and len(calls[0].id) >= _UNIQUE_ID and same_arguments:
            return True
        if self.question == earlier.latest:
            return same_arguments or (same_ids and in_one_run)
        return in_one_run and same_ids and same_arguments


def calls_in(message: Message) -> tuple[ToolCall, ...]:
    """The whole calls of a message, also of one that was written by hand with no stop reason."""
    return tuple(part for part in message.parts if isinstance(part, ToolCall) and part.complete)


def shared_start(messages: Sequence[Message], earlier: Sequence[Message]) -> int:
    """The number of messages that two histories begin with alike."""
    if messages[: len(earlier)] == earlier:  # This usual case is fast for the same objects.
        return len(earlier)
    pairs = enumerate(zip(messages, earlier, strict=False))
    return next((n for n, (a, b) in pairs if a is not b and a != b), len(messages))


def _is_prefill(message: Message) -> bool:
    """Whether a history's last message is the beginning of an answer, written for the model."""
    is_written = not message.model and message.stop_reason in (None, StopReason.STOP)
    is_text = all(isinstance(part, Text) for part in message.parts)
    return message.role == "assistant" and is_written and is_text


def _mark(message: Message) -> int:
    def of(part: Part) -> object:
        if isinstance(part, ToolResult):
            return part.call_id, *map(of, part.content)
        if isinstance(part, Image | File):
            return part.data, part.url
        return part.text if isinstance(part, Text) else part.type

    return hash((message.role, *map(of, message.parts)))


def _question(messages: Sequence[Message], end: int) -> bytes:
    for place in reversed(range(end)):
        if messages[place].role == "user" and (text := messages[place].text):
            return hashlib.sha256(text.encode(errors="replace")).digest()
    return b""
