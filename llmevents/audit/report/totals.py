"""Adds up calls and their cost, by a tag, the day or the model."""

import contextlib

import attrs

from llmevents import ModelStep
from llmevents.audit.report.text import time_text
from llmevents.helpers import tag_text
from llmevents.subscribers import CallRecord, CallRecorder, Totals
from llmevents.subscribers.wording import dollars_text

COLUMNS = ("Calls", "Failed", "Cancelled", "Tokens in", "Tokens out", "Seconds", "Cost", "Unpriced")
NO_PRICES = "For list prices, run: pip install genai-prices"


class Pricer:
    """Adds the list price to a call whose provider stated no cost, if the list is installed."""

    def __init__(self) -> None:
        self.has_prices, self._recorder = False, CallRecorder()
        with contextlib.suppress(ImportError):
            self.has_prices, self._recorder = True, CallRecorder(prices=True)

    def record(self, call: ModelStep) -> CallRecord:
        try:
            return self._recorder.priced(call)
        except (OverflowError, OSError):  # The call's time is out of range, so it has no price.
            return CallRecord.of(call)


@attrs.define
class Grouping:
    """Totals by `"model"`, `"day"` or a tag. `tag:day` is the tag of that name."""

    by: str
    groups: dict[str, Totals] = attrs.Factory(dict)
    overall: Totals = Totals()

    def add(self, call: ModelStep, record: CallRecord) -> None:
        if self.by == "model":
            name = record.model or "-"
        elif self.by == "day":
            name = time_text(call.time).partition("T")[0]
        elif call.content == "erased":
            name = "(erased)"
        else:
            name = tag_text(call.metadata.get(self.by.removeprefix("tag:"), "-"))
        self.groups[name] = self.groups.get(name, Totals()).plus(record)
        self.overall = self.overall.plus(record)


def count_text(count: int | None) -> str:
    return "-" if count is None else f"{count:,}"


def cells(totals: Totals) -> list[str]:
    """A text for each of `COLUMNS`."""
    tokens = totals.usage.input_tokens, totals.usage.output_tokens
    counts = map(count_text, (totals.calls, totals.failed, totals.cancelled, *tokens))
    cost = dollars_text(totals.known_cost), count_text(totals.unpriced)
    return [*counts, f"{totals.duration:,.1f}", *cost]
