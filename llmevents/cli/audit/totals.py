"""Adds up calls and their cost, by a tag, the day or the model."""

import contextlib

import attrs

from llmevents.bus.where import tag_text
from llmevents.cli.audit.calls import Call
from llmevents.cli.audit.transcript import time_text
from llmevents.subscribers import CallRecord, CallRecorder, Totals
from llmevents.subscribers.calls import add_up
from llmevents.subscribers.wording import dollars_text

COLUMNS = ("Calls", "Failed", "Cancelled", "Tokens in", "Tokens out", "Seconds", "Cost", "Unpriced")
NO_PRICES = "For list prices, run: pip install genai-prices"


class Pricer:
    """Adds the list price to a call whose provider stated no cost, if the list is installed."""

    def __init__(self) -> None:
        self._records: list[CallRecord] = []
        self._recorder = None
        with contextlib.suppress(ImportError):
            self._recorder = CallRecorder(self._records.append, prices=True)

    @property
    def has_prices(self) -> bool:
        return self._recorder is not None

    def record(self, call: Call) -> CallRecord:
        record = call.record()
        if self._recorder is None or record.cost is not None:
            return record
        try:
            if call.fold.start:
                self._recorder.on_any(call.fold.start)
            assert call.fold.end is not None
            self._recorder.on_any(call.fold.end)
        except (OverflowError, OSError):  # The call's time is out of range, so it has no price.
            pass
        return attrs.evolve(record, cost=self._records.pop().cost)


@attrs.define
class Grouping:
    """Totals by `"model"`, `"day"` or a tag. `tag:day` is the tag of that name."""

    by: str
    groups: dict[str, Totals] = attrs.Factory(dict)
    overall: Totals = Totals()

    def add(self, call: Call, record: CallRecord) -> None:
        if self.by == "model":
            name = record.model or "-"
        elif self.by == "day":
            name = time_text(call.time).partition("T")[0]
        else:
            name = tag_text(call.tags.get(self.by.removeprefix("tag:"), "-"))
        self.groups[name] = add_up(self.groups.get(name, Totals()), record)
        self.overall = add_up(self.overall, record)


def count_text(count: int | None) -> str:
    return "-" if count is None else f"{count:,}"


def cells(totals: Totals) -> list[str]:
    """A text for each of `COLUMNS`."""
    tokens = totals.usage.input_tokens, totals.usage.output_tokens
    counts = map(count_text, (totals.calls, totals.failed, totals.cancelled, *tokens))
    cost = dollars_text(totals.known_cost), count_text(totals.unpriced)
    return [*counts, f"{totals.duration:,.1f}", *cost]
