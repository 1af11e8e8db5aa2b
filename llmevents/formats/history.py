"""Rewrites any conversation into one that a given provider accepts, before it is encoded.

A history may hold replies from other providers, replies that were cut off, and tool results that
are missing or out of order. `prepare` splits it into turns, each an assistant message and
everything up to the next one, and writes each turn in this order:

1. The assistant message, with only the parts that are safe to send to this provider.
2. One "tool" message with a result for each call. A call with no result gets an error result.
3. Each result that matches no call, as a user message.
4. The turn's user and system messages.

A reply is called native if neither its format nor its provider is known to differ from the one
being written for. Only native replies keep their thinking, provider parts and provider data,
because signatures and item ids mean nothing to another provider.
"""

import hashlib
import re
from collections.abc import Sequence

import attrs

from llmevents.message import Image, Message, Part, Text, ToolCall, ToolResult

NO_RESULT = "This call was not run."


def prepare(
    messages: Sequence[Message], *, format: str, provider: str, call_id: re.Pattern[str]
) -> list[Message]:
    """Return a copy of the history that meets these guarantees.

    - Thinking, provider parts and provider data remain only in native replies.
    - No text and no message is empty.
    - Every tool call is safe to run, and has a unique id that matches `call_id`.
    - The message right after the calls has the role "tool", and answers each of them in order.
    """
    prepared: list[Message] = []
    taken: set[str] = set()
    # A history may begin with tool results only in the Responses API, where the server can hold
    # their calls through `previous_response_id`. In other formats, such results match no call.
    turn = _Turn(None if format == "openai-responses" else Message.assistant(), [])
    for message in messages:
        if message.role == "assistant":
            prepared += turn.close(taken, call_id)
            native = message.format in (format, None) and message.provider in (provider, None)
            parts = _sendable(message, native)
            turn = _Turn(message if native else attrs.evolve(message, format=None), parts)
        else:
            turn.add(message)
    return prepared + turn.close(taken, call_id)


def _sendable(message: Message, native: bool) -> list[Part]:
    """Return the parts of an assistant message that can be sent to the provider."""
    # A message that the caller built has no stop reason and no format, and counts as complete.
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
    """An assistant message, and everything that follows it up to the next one.

    Attributes:
        message: The assistant message, or `None` if the server holds it. In that case the results
            are sent as they are, without being matched to calls.
        parts: The parts of `message` that can be sent.
        results: The tool results that have not yet been matched to a call.
        rest: The user and system messages, with only their text and images.
    """

    message: Message | None
    parts: list[Part]
    results: list[ToolResult] = attrs.Factory(list)
    rest: list[Message] = attrs.Factory(list)

    def add(self, message: Message) -> None:
        """Add a user, system or tool message to the turn."""
        for part in message.parts:
            # A result that a later release stored may hold unknown content, which is dropped.
            if isinstance(part, ToolResult):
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
        """Return the turn's messages in sending order, and add its call ids to `taken`."""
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
        # The provider would reject a result whose call is absent, so it is sent as a user message.
        closed += [
            Message.user(f"Result of {r.name or 'a tool'}: ", *r.content) for r in self.results
        ]
        return closed + self.rest

    def _take_result(self, call: ToolCall) -> ToolResult:
        """Remove and return the call's result, or return an error result if it has none."""
        for position, result in enumerate(self.results):
            if result.call_id == call.id:
                return self.results.pop(position)
        return ToolResult(call.id, call.name, (Text(NO_RESULT),), is_error=True)


def _acceptable_id(id: str, taken: set[str], pattern: re.Pattern[str]) -> str:
    """Return `id`, or a replacement if it is taken or does not match, and add that to `taken`.

    A replacement is nine letters or digits, which every provider accepts. It is a hash and not a
    random value, so that the same history always gets the same ids.
    """
    while id in taken or not pattern.fullmatch(id):
        id = hashlib.sha256(id.encode(errors="replace")).hexdigest()[:9]
    taken.add(id)
    return id
