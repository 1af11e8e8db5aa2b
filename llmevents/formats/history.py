"""Makes any history acceptable to one provider, before its encoder sees it."""

import hashlib
import re
from collections.abc import Sequence

import attrs

from llmevents.message import Image, Message, Part, Text, ToolCall, ToolResult

NO_RESULT = "This call was not run."


def prepare(
    messages: Sequence[Message], *, format: str, provider: str, call_id: re.Pattern[str]
) -> list[Message]:
    """The history with these guarantees.

    Thinking, provider parts and provider data are present only where this provider made them.
    No text and no message is empty. Every call is safe to run and has a unique id that matches
    `call_id`, and the very next message, of role "tool", answers each in order.
    """
    prepared: list[Message] = []
    taken: set[str] = set()
    # Results may come first only where the server holds their calls, by `previous_response_id`.
    turn = _Turn(None if format == "openai-responses" else Message.assistant(), [])
    for message in messages:
        if message.role == "assistant":
            prepared += turn.close(taken, call_id)
            native = message.format in (format, None) and message.provider in (provider, None)
            parts = _sendable(message, native)
            turn = _Turn(message if native else attrs.evolve(message, format=None), parts)
        else:
            turn.hear(message)
    return prepared + turn.close(taken, call_id)


def _sendable(message: Message, native: bool) -> list[Part]:
    # A turn that was written by hand has no stop reason, and no format either.
    whole = message.complete or (message.stop_reason is None and message.format is None)
    parts: list[Part] = []
    for part in message.parts:
        if isinstance(part, Image | ToolResult) or part.provider_data.get("withdrawn"):
            continue
        if isinstance(part, ToolCall) and not (whole and part.complete):
            continue
        if isinstance(part, Text) and not part.text:
            continue
        if native:
            parts.append(part)
        elif isinstance(part, Text):
            parts.append(Text(part.text))
        elif isinstance(part, ToolCall):
            parts.append(attrs.evolve(part, provider_data={}))
    return parts


@attrs.define
class _Turn:
    """An assistant message, and all that follows it up to the next."""

    message: Message | None
    parts: list[Part]
    results: list[ToolResult] = attrs.Factory(list)
    rest: list[Message] = attrs.Factory(list)

    def hear(self, message: Message) -> None:
        for part in message.parts:
            if isinstance(part, ToolResult):  # It may hold content that a later release stored.
                known = [item for item in part.content if isinstance(item, Text | Image)]
                self.results.append(attrs.evolve(part, content=known))
        said = [
            part
            for part in message.parts
            if isinstance(part, Image) or (isinstance(part, Text) and part.text)
        ]
        if said:
            self.rest.append(Message("system" if message.role == "system" else "user", said))

    def close(self, taken: set[str], call_id: re.Pattern[str]) -> list[Message]:
        answers: list[ToolResult] = []
        for position, part in enumerate(self.parts):
            if isinstance(part, ToolCall):
                result = self._take_result(part)
                id = _acceptable_id(part.id, taken, call_id)
                self.parts[position] = attrs.evolve(part, id=id)
                answers.append(attrs.evolve(result, call_id=id, name=part.name))
        closed = []
        if self.message is None:
            answers, self.results = self.results, []
        elif self.parts:
            closed.append(attrs.evolve(self.message, parts=self.parts))
        if answers:
            closed.append(Message("tool", answers))
        # A result whose call was left out would be refused, so the model is told in words.
        closed += [
            Message.user(f"Result of {r.name or 'a tool'}: ", *r.content) for r in self.results
        ]
        return closed + self.rest

    def _take_result(self, call: ToolCall) -> ToolResult:
        for position, result in enumerate(self.results):
            if result.call_id == call.id:
                return self.results.pop(position)
        return ToolResult(call.id, call.name, (Text(NO_RESULT),), is_error=True)


def _acceptable_id(id: str, taken: set[str], pattern: re.Pattern[str]) -> str:
    """Nine letters or digits suit every provider. The same history always gets the same ids."""
    while id in taken or not pattern.fullmatch(id):
        id = hashlib.sha256(id.encode(errors="replace")).hexdigest()[:9]
    taken.add(id)
    return id
