"""Tells what a call added to its conversation, although each one sends the whole history again.

A message counts as shown if it was shown after the same message as now. So a history whose oldest
turns were dropped is still recognised, and a message that was edited or put in is shown. Only
digests are kept.
"""

import contextlib
import hashlib
import math
import sqlite3
from collections.abc import Iterator

import attrs

from llmevents import (
    File,
    Image,
    Message,
    ModelStep,
    Part,
    Request,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    Turn,
)
from llmevents.audit.report.entries import calls_of
from llmevents.audit.scratch import scratch


@attrs.frozen
class Added:
    """What is new in a request.

    Attributes:
        earlier: The number of messages that are left out, because they have been shown.
        older: The number that are left out, because they are from before the chosen period.
        system: The system prompt, unless it has been shown.
        system_as_in: The id of the call with which it was shown.
    """

    messages: tuple[Message, ...] = ()
    earlier: int = 0
    older: int = 0
    system: str | None = None
    system_as_in: str | None = None


@contextlib.contextmanager
def open_history(since: float) -> Iterator["History"]:
    with scratch("seen (key PRIMARY KEY, value) WITHOUT ROWID") as database:
        yield History(database, hides_older=since > -math.inf)


class History:
    """Remembers what was shown. Pass it calls and tool results in the order of their showing."""

    def __init__(self, database: sqlite3.Connection, *, hides_older: bool) -> None:
        self._database = database
        self._conversations = 0
        self._scope = 0
        self._hides_older = hides_older
        # Most of a request is the one before it, which need not be digested and looked up again.
        self._digests: dict[int, tuple[Message, bytes]] = {}  # These are by `id()`.
        self._links: set[tuple[int, bytes | None, bytes]] = set()

    def enter_conversation(self, turn: Turn) -> int:
        """Return the number of the turn's conversation, and from now on compare only within it."""
        requests = [(call, asked_in(call)) for call in calls_of(turn)]
        if "conversation" in turn.metadata:
            named = _digest(
                "conversation", turn.metadata["conversation"], turn.metadata.get("user")
            )
            self._scope = int(self._get(named) or self._begin_conversation())
            self._put(named, self._scope)
            return self._scope
        earlier = self._continued(turn, requests[0][1]) if requests else None
        self._scope = earlier or self._begin_conversation()
        for call, asked in requests:
            for key in _exchange_keys(turn, [*asked[-1:], call.message]):
                self._put(key, self._scope)
        return self._scope

    def added_by(self, call: ModelStep) -> Added:
        if (request := request_of(call)) is None:
            return Added()
        messages = [*request.messages, call.message]
        known = self._digests
        pairs = [known.get(id(each)) or (each, _message_digest(each)) for each in messages]
        self._digests = {id(pair[0]): pair for pair in pairs}
        digests = [digest for _, digest in pairs]
        links = [(self._scope, *pair) for pair in zip([None, *digests], digests, strict=False)]
        # The question is shown even if it was asked before, so only what was answered is left out.
        answered = len(request.messages) - len(since_last_answer(request.messages))
        new: list[Message] = []
        older = 0
        for place, message in enumerate(messages):
            is_shown = links[place] in self._links or self._get(_digest(*links[place]))
            if not is_shown:
                self._put(_digest(*links[place]), 1)
                self._put(_digest(self._scope, None, digests[place]), 1)
            is_old = (is_shown and place < answered) or self._holds_shown_results(message)
            if self._hides_older and not is_old and older == place < answered:
                older += 1
            elif place < len(request.messages) and not is_old:
                new.append(message)
        self._links = set(links)
        added = Added(tuple(new), len(request.messages) - len(new) - older, older)
        if not request.system:
            return added
        if first := self._get(key := _digest("system", request.system)):
            return attrs.evolve(added, system_as_in=str(first))
        self._put(key, call.id)
        return attrs.evolve(added, system=request.system)

    def note_result(self, result: ToolResult) -> None:
        self._put(_digest(self._scope, _identity(result)), 1)

    def _holds_shown_results(self, message: Message) -> bool:
        return message.role == "tool" and all(
            self._get(_digest(self._scope, _identity(part))) for part in message.parts
        )

    def _continued(self, turn: Turn, asked: tuple[Message, ...]) -> int | None:
        answered = len(asked) - len(since_last_answer(asked))
        keys = _exchange_keys(turn, list(asked[max(answered - 2, 0) : answered]))
        return next((int(found) for key in keys if (found := self._get(key))), None)

    def _begin_conversation(self) -> int:
        self._conversations += 1
        return self._conversations

    def _get(self, key: bytes) -> int | str | None:
        row = self._database.execute("SELECT value FROM seen WHERE key = ?", (key,)).fetchone()
        return row[0] if row else None

    def _put(self, key: bytes, value: int | str) -> None:
        self._database.execute("INSERT OR REPLACE INTO seen VALUES (?, ?)", (key, value))


def since_last_answer(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """Return the messages after the last answer. A prefill at the end is not an answer."""
    for place in reversed(range(len(messages) - 1)):
        if messages[place].role == "assistant":
            return messages[place + 1 :]
    return messages


def asked_in(call: ModelStep) -> tuple[Message, ...]:
    request = request_of(call)
    return request.messages if request else ()


def request_of(call: ModelStep) -> Request | None:
    return call.request if call.content == "kept" else None


def _exchange_keys(turn: Turn, exchange: list[Message]) -> list[bytes]:
    """Two people may have had the same exchange, so the tags take part, or at least `user`."""
    if len(exchange) < 2:
        return []
    digests = list(map(_message_digest, exchange))
    tags = sorted(turn.metadata.items()), turn.metadata.get("user")
    return [_digest("exchange", each, digests) for each in tags]


def _message_digest(message: Message) -> bytes:
    """Digest a message without its thinking and ids, which a browser or database may drop."""
    parts = [_identity(part) for part in message.parts if not isinstance(part, Thinking)]
    return _digest(message.role, parts)


def _identity(part: Part) -> object:
    match part:
        case Text():
            return part.text
        case ToolCall():
            return part.id, part.name, part.arguments or part.raw_arguments
        case ToolResult():
            return part.call_id, part.is_error, list(map(_identity, part.content))
        case Image() | File() if part.data is not None:
            return part.type, hashlib.sha256(part.data).digest()
    return part


def _digest(*values: object) -> bytes:
    return hashlib.sha256(repr(values).encode()).digest()[:16]
