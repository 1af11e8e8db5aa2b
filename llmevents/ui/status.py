"""The line under a chat: its model, and the tokens and the cost of its turns."""

from decimal import Decimal
from typing import TYPE_CHECKING

from llmevents import ModelStep, ToolCall, ToolStep, Turn, Usage
from llmevents.helpers import add_usage, has_list_prices
from llmevents.subscribers import CallRecorder, wording

if TYPE_CHECKING:
    from llmevents import Chat


class Status:
    def __init__(self, chat: "Chat") -> None:
        self._chat = chat
        self._recorder = CallRecorder(prices=has_list_prices())
        self._costs: dict[str, Decimal | None] = {}  # Each call is priced once, by its id.

    def text(self) -> str:
        turns, usage = self._chat.transcript.turns, Usage()
        for turn in turns:
            usage = add_usage(usage, turn.usage)
        costs = [cost for turn in turns for cost in self._costs_of(turn)]
        known = [cost for cost in costs if cost is not None]
        cost = known and wording.dollars_text(sum(known, Decimal(0))) + " or more" * (
            len(known) < len(costs)
        )
        # A function or a framework's agent has no model of its own, so its last reply's is shown.
        answered = (turn.reply.model for turn in reversed(turns) if turn.reply)
        model = wording.one_line(
            getattr(self._chat.client, "model", None) or next(answered, "") or ""
        )
        return " · ".join(filter(None, (model, wording.token_counts(usage), cost or "")))

    def _costs_of(self, turn: Turn) -> list[Decimal | None]:
        calls = [s for _, s in turn.walk() if isinstance(s, ModelStep) and s.outcome and s.was_sent]
        for call in calls:
            if call.id not in self._costs:
                self._costs[call.id] = self._recorder.priced(call).cost
        return [self._costs[call.id] for call in calls]


def waiting_calls(chat: "Chat") -> dict[tuple[str, int], ToolCall]:
    """The calls that await approval, from the top down, by their run's id and their index."""
    return {
        (step.parent.id, step.index): step.call
        for turn in chat.transcript.turns[-1:]
        for _, step in turn.walk()
        if isinstance(step, ToolStep) and step.state == "asking"
        if isinstance(step.parent, Turn) and step.index is not None
    }
