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
import operator
import re
from collections.abc import Iterable, Sequence

import attrs

from llmevents.formats import later_choices
from llmevents.formats.encoding import name_of_tool, plain_text
from llmevents.formats.files import common_image, normalise
from llmevents.formats.hints import SIGNED
from llmevents.formats.models import model_of
from llmevents.formats.registry import encoder_for
from llmevents.formats.target import Target
from llmevents.values.message import (
    Content,
    File,
    Image,
    Message,
    Part,
    ProviderPart,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
)
from llmevents.values.request import Request

NO_RESULT = "This call was not run."
# This is the first user message, for providers that refuse a history that begins with a reply.
OPENING = "(The conversation so far follows.)"
# A reply has this flag in its provider data if it was made without the thinking of earlier ones.
WITHOUT_EARLIER_THINKING = "without_earlier_thinking"

_NO_REPLY = Message.assistant()
_ANY_ID = re.compile(r".+", re.DOTALL)


def prepare(request: Request, target: Target) -> tuple[Message, ...]:
    """Return a copy of the request's history that meets these guarantees.

    - Thinking, provider parts and provider data remain only in native replies.
    - No text and no message is empty, and a system message holds only text.
    - Every tool call is safe to run, and has a unique id and a name that the provider accepts.
    - The message right after the calls has the role "tool", and answers each of them in order.
    - If the provider demands it, the first turn is a user's.
    """
    prepared: list[Message] = []
    names = _Names(target, [name_of_tool(tool) for tool in request.tools])
    # A history may begin with tool results only in the Responses API, where the server can hold
    # their calls through `previous_response_id`. In other formats, such results match no call.
    turn: _Turn | None = _Turn(None if target.format == "openai-responses" else _NO_REPLY, [])
    for message in _without_stale_thinking(request.messages):
        # A plain reply needs no turn, and nor does a plain question after it.
        is_plain = plain_text(message) is not None
        if message.role == "assistant":
            prepared += turn.close(names) if turn else ()
            turn = None if is_plain else _open_turn(message, target)
            prepared += [_as_sent(message, target)] if is_plain else ()
        elif turn is None and is_plain and message.role == "user":
            prepared.append(message)
        else:
            turn = turn or _reopened(prepared)
            turn.add(message, target)
    prepared += turn.close(names) if turn else ()
    # A history of only replies gets no opening, since `to_wire`'s caller adds it to a longer one.
    has_input = any(message.role in ("user", "tool") for message in request.messages)
    first = next((n for n, message in enumerate(prepared) if message.role != "system"), None)
    opens_with_reply = first is not None and prepared[first].role == "assistant"
    if has_input and opens_with_reply and encoder_for(target.format).needs_user_first(target):
        prepared.insert(first or 0, Message.user(OPENING))
    return tuple(prepared)


def without_thinking(messages: Iterable[Message]) -> tuple[Message, ...]:
    return tuple(
        attrs.evolve(
            message,
            parts=[part for part in message.parts if not isinstance(part, Thinking)],
            provider_data={k: v for k, v in message.provider_data.items() if k not in SIGNED},
        )
        for message in messages
    )


def _without_stale_thinking(messages: Sequence[Message]) -> list[Message]:
    """Thinking that the provider has once refused stays out, since later signatures assume that."""
    flagged = [n for n, m in enumerate(messages) if m.provider_data.get(WITHOUT_EARLIER_THINKING)]
    last = max(flagged, default=0)
    return [*without_thinking(messages[:last]), *messages[last:]]


def _is_native(reply: Message, target: Target) -> bool:
    return reply.format in (target.format, None) and reply.provider in (target.provider, None)


def _as_sent(reply: Message, target: Target) -> Message:
    return (
        reply if _is_native(reply, target) else attrs.evolve(reply, format=None, provider_data={})
    )


def _reopened(prepared: list[Message]) -> "_Turn":
    """Take back the questions after the last reply, since results must go before them."""
    turn = _Turn(_NO_REPLY, [])
    while prepared[-1].role == "user":
        turn.rest.append(prepared.pop())
    turn.rest.reverse()
    return turn


def _open_turn(message: Message, target: Target) -> "_Turn":
    """Begin a turn with the parts of an assistant message that can be sent to the provider."""
    native = _is_native(message, target)
    # A message that the caller built has no stop reason and no format, and counts as complete.
    whole = message.complete or (message.stop_reason is None and message.format is None)
    parts: list[Part] = []
    for part in message.parts:
        if isinstance(part, Image | File):
            target.leave_out(f"an assistant's {part.type}")
        if isinstance(part, Image | File | ToolResult) or part.provider_data.get("withdrawn"):
            continue
        if isinstance(part, ToolCall) and not (whole and part.complete):
            continue
        if isinstance(part, Text) and not part.text:
            continue
        if isinstance(part, ProviderPart) and part.kind == later_choices.KIND:
            continue
        if native:
            parts.append(part)
        elif isinstance(part, Text):
            parts.append(Text(part.text + "\n\n" * part.commentary))
        elif isinstance(part, ToolCall):
            parts.append(attrs.evolve(part, provider_data={}))
    return _Turn(_as_sent(message, target), parts)


def _sendable(parts: Iterable[Part], target: Target) -> list[Content]:
    """Return the content of a user's message or a tool result that can be sent to the provider."""
    content: list[Content] = []
    for part in parts:
        if isinstance(part, Image | File):
            part = normalise(part)
            is_limited = target.dialect.common_images and target.format.startswith("openai")
            content.append(
                common_image(part, target) if is_limited and isinstance(part, Image) else part
            )
        elif isinstance(part, ProviderPart) and not encoder_for(target.format).takes(part):
            target.leave_out(f"a ProviderPart of the kind {part.kind!r:.60}")
        elif isinstance(part, Text | ProviderPart):
            content.append(part)
    return content


@attrs.define
class _Names:
    """Gives each call an id and a name that the provider accepts.

    Attributes:
        declared: The names of the request's tools. The caller chose them, so they never change.
        taken: The ids that earlier calls have.
        replaced: The last id that was made from each id, so that many repeats take linear time.
    """

    target: Target
    declared: list[str]
    taken: set[str] = attrs.Factory(set)
    replaced: dict[str, str] = attrs.Factory(dict)

    def acceptable(self, call: ToolCall, reply: Message) -> ToolCall:
        """A new id is nine letters or digits, which every provider accepts.

        It is a hash and not a random value, so that the same history always gets the same ids.
        """
        id, name, pattern = call.id, call.name, self._id_pattern(reply)
        while id in self.taken or not pattern.fullmatch(id):
            seed = self.replaced.get(call.id, call.id).encode(errors="replace")
            id = self.replaced[call.id] = hashlib.sha256(seed).hexdigest()[:9]
        self.taken.add(id)
        # A model may make up a name such as "files.read", which would spoil every later request.
        if self.target.dialect.checks_history and name not in self.declared:
            name = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64] or "_"
        return call if (id, name) == (call.id, call.name) else attrs.evolve(call, id=id, name=name)

    def _id_pattern(self, reply: Message) -> re.Pattern[str]:
        target = self.target
        # Some chat templates read the tool's name from an id that the server itself has made.
        is_own = (reply.provider, reply.format) == (target.provider, target.format)
        if is_own and not target.dialect.checks_history:
            return _ANY_ID
        if pattern := model_of(target).call_id:
            return re.compile(pattern)
        stricter = target.dialect.call_id if target.format == "openai-chat" else None
        return stricter or encoder_for(target.format).CALL_ID


@attrs.define
class _Turn:
    """An assistant message, and everything that follows it up to the next one.

    Attributes:
        message: The assistant message, or `None` if the server holds it. In that case the results
            are sent as they are, without being matched to calls.
        parts: The parts of `message` that can be sent.
        results: The tool results that have not yet been matched to a call.
        rest: The user and system messages, with only the content that can be sent.
    """

    message: Message | None
    parts: list[Part]
    results: list[ToolResult] = attrs.Factory(list)
    rest: list[Message] = attrs.Factory(list)

    def add(self, message: Message, target: Target) -> None:
        """Add a user, system or tool message to the turn."""
        for part in message.parts:
            if isinstance(part, ToolResult):
                self.results.append(attrs.evolve(part, content=_sendable(part.content, target)))
        said = [p for p in _sendable(message.parts, target) if not isinstance(p, Text) or p.text]
        data = message.provider_data
        if message.role == "system":
            # A system prompt can hold only text, so the rest follows it as a user's message.
            if texts := [part for part in said if isinstance(part, Text)]:
                self.rest.append(Message("system", texts, provider_data=data))
            said, data = [part for part in said if not isinstance(part, Text)], {}
        if said:
            self.rest.append(Message("user", said, provider_data=data))

    def close(self, names: _Names) -> list[Message]:
        """Return the turn's messages in sending order."""
        answers: list[ToolResult] = []
        closed = []
        if self.message is None:
            answers, self.results = self.results, []
        elif self.parts:
            positions: dict[str, list[int]] = {}
            for position, result in reversed(list(enumerate(self.results))):
                positions.setdefault(result.call_id, []).append(position)
            unmatched = dict(enumerate(self.results))
            for position, part in enumerate(self.parts):
                if isinstance(part, ToolCall):
                    call = self.parts[position] = names.acceptable(part, self.message)
                    found = positions.get(part.id)
                    result = unmatched.pop(found.pop()) if found else _not_run(part)
                    answers.append(attrs.evolve(result, call_id=call.id, name=call.name))
            self.results = list(unmatched.values())
            is_same = len(self.parts) == len(self.message.parts) and all(
                map(operator.is_, self.parts, self.message.parts)
            )
            closed.append(self.message if is_same else attrs.evolve(self.message, parts=self.parts))
        if answers:
            closed.append(Message("tool", answers))
        # The provider would reject a result whose call is absent, so it is sent as a user message.
        for result in self.results:
            said = [part for part in result.content if not isinstance(part, Text) or part.text]
            closed.append(Message.user(f"Result of {result.name or 'a tool'}: ", *said))
        return closed + self.rest


def _not_run(call: ToolCall) -> ToolResult:
    return ToolResult(call.id, call.name, (Text(NO_RESULT),), is_error=True)
