"""Collects the history of a request that is being read, and pairs results with their calls."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from itertools import groupby

import attrs

from llmevents.values.jsonvalue import Json
from llmevents.values.message import Content, Message, Part, Role, Text, ToolCall, ToolResult
from llmevents.values.outcome import StopReason


@attrs.define
class _Turn:
    role: Role
    parts: list[Part]
    data: Json
    id: str | None
    cut_off: StopReason | None


class Turns:
    """The messages so far.

    Gemini, Ollama and the legacy `function_call` have calls without ids. Each gets an id here, and
    a result without one answers the first call of its name that is still waiting.
    """

    def __init__(self, format: str) -> None:
        self._format = format
        self._turns: list[_Turn] = []
        self._names: dict[str, str] = {}  # This is the name of each call, by its id.
        self._made_ids: set[str] = set()
        self._waiting: set[str] = set()
        # These are the ids of the latest calls by name. All of them are also under "".
        self._queues: defaultdict[str, deque[str]] = defaultdict(deque)
        self._reply_is_over = False

    def call_id(self, id: str | None, name: str) -> str:
        """Note a call, and return its id."""
        if self._reply_is_over:
            # The calls of an earlier reply that were left unanswered must not take later results.
            self._queues.clear()
            self._reply_is_over = False
        if not id:
            id = f"call_{len(self._made_ids) + 1:04}"
            self._made_ids.add(id)
        self._names[id] = name
        self._waiting.add(id)
        for key in {name, ""}:
            self._queues[key].append(id)
        return id

    def result(
        self,
        id: str | None,
        name: str | None,
        content: Sequence[Content],
        *,
        is_error: bool = False,
        data: Json | None = None,
    ) -> ToolResult:
        """Make a result. It has no provider data of its own, so its first part gets `data`."""
        self._reply_is_over = True
        if not id or id not in self._names:
            queue = self._queues[name or ""]
            while queue and queue[0] not in self._waiting:
                queue.popleft()
            if queue and (not id or queue[0] in self._made_ids):
                id = queue[0]
        id = id or ""
        self._waiting.discard(id)
        if data:
            first, *others = content or [Text("")]
            content = [attrs.evolve(first, provider_data=first.provider_data | data), *others]
        return ToolResult(id, name or self._names.get(id, ""), tuple(content), is_error)

    def add(
        self,
        role: Role,
        parts: Iterable[Part],
        data: Json | None = None,
        *,
        id: str | None = None,
        cut_off: StopReason | None = None,
        join: bool = False,
    ) -> None:
        """Add a turn. Any results among its parts become messages with the role "tool".

        Args:
            data: The message's provider data.
            cut_off: The stop reason of a reply that is known not to be whole.
            join: Whether the parts continue a reply that comes directly before them.
        """
        runs = [(key, list(run)) for key, run in groupby(parts, _is_result)] or [(False, [])]
        for are_results, run in runs:
            last = self._turns[-1] if join and self._turns and not (are_results or data) else None
            if last and last.role == role == "assistant":
                last.parts += run
            else:
                if role == "user" and not are_results:
                    self._reply_is_over = True
                kind: Role = "tool" if are_results else role
                self._turns.append(_Turn(kind, run, data or {}, id, cut_off))
            data = None

    def add_text(self, role: Role, text: str) -> None:
        """As `add`, for a turn that is one text."""
        self._reply_is_over |= role == "user"
        self._turns.append(_Turn(role, [Text(text)], {}, None, None))

    def messages(self) -> tuple[Message, ...]:
        return tuple(map(self._message, self._turns))

    def _message(self, turn: _Turn) -> Message:
        if turn.role != "assistant":
            return Message(turn.role, turn.parts, id=turn.id, provider_data=turn.data)
        calls = any(isinstance(part, ToolCall) and part.complete for part in turn.parts)
        reason = turn.cut_off or (StopReason.TOOL_CALLS if calls else StopReason.STOP)
        # Its `format` is what keeps a reply's signatures from being sent in any other format.
        return Message(
            "assistant",
            turn.parts,
            id=turn.id,
            format=self._format,
            stop_reason=reason,
            provider_data=turn.data,
        )


def _is_result(part: Part) -> bool:
    return isinstance(part, ToolResult)
