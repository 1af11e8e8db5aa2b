"""Records the token usage, cost, timing and outcome of each call to a model."""

from collections.abc import Callable
from decimal import Decimal
from typing import Any, Self

import attrs

from llmevents import ErrorInfo, ModelStep, StopReason, Transcript, Usage
from llmevents import events as ev
from llmevents.helpers import DOLLARS, add_usage
from llmevents.subscribers.live import check_callback
from llmevents.subscribers.prices import PricedAs, PriceList
from llmevents.system.process import new_lock


@attrs.frozen(kw_only=True)
class CallRecord:
    """The usage, cost, timing and outcome of one finished call.

    A time is `None` if it is not known, as when the recorder was subscribed mid-stream.

    Attributes:
        stream_id: The `stream_id` of the call's events.
        provider: The provider's name.
        model: The model that was asked for, or failing that the one that answered.
        response_model: The model that the provider says answered.
        metadata: The caller's own tags, such as a purpose.
        usage: The token counts, which a failed call may also have.
        stop_reason: How it ended.
        error: Why it failed. Its `detail` may quote content.
        attempts: The number of attempts: 1, plus the retries. It is 0 if it was never sent.
        started: The time of `message_start`, in seconds since the epoch.
        duration: Seconds from `message_start` to `message_end`, retries included.
        time_to_first_token: Seconds from `message_start` to the first block of any kind.
        tokens_per_second: Output tokens over the time from the first block to the end. For a reply
            that came in one piece, over the whole duration.
        cost: Dollars, or `None` if they are not known.
    """

    stream_id: str
    provider: str | None
    model: str | None
    response_model: str | None
    metadata: dict[str, Any]
    usage: Usage
    stop_reason: StopReason | None
    error: ErrorInfo | None
    attempts: int
    started: float | None
    duration: float | None
    time_to_first_token: float | None
    tokens_per_second: float | None
    cost: Decimal | None = None

    @classmethod
    def of(cls, step: ModelStep) -> Self:
        """The record of a call that has ended. Its cost is only what the provider stated."""
        if step.observation is None or step.ended is None:
            raise ValueError("the call has not ended")
        message, started, first = step.message, step.started, step.first_output
        duration = wait = rate = None
        if started is not None:
            duration = step.ended - started
        if started is not None and first is not None:
            wait = first - started
            seconds = step.ended - first if step.observation.frames > 1 else duration
            if seconds and message.usage.output_tokens:
                rate = message.usage.output_tokens / seconds
        return cls(
            stream_id=step.id,
            provider=message.provider,
            model=step.model or message.model,
            response_model=message.model,
            metadata=step.metadata,
            usage=message.usage,
            stop_reason=message.stop_reason,
            error=message.error,
            attempts=step.observation.attempts,
            started=started,
            duration=duration,
            time_to_first_token=wait,
            tokens_per_second=rate,
            cost=message.usage.cost if step.was_sent else Decimal(0),
        )


@attrs.frozen(kw_only=True)
class Totals:
    """The sums over all calls to one model. A token count that no call reported is `None`.

    Attributes:
        usage: The token counts. Its own `cost` is always `None`.
        cost: Dollars for all the calls, or `None` if the cost of any one is not known.
        known_cost: Dollars for the calls whose cost is known, or `None` if there are none.
        unpriced: The number of calls whose cost is not known.
    """

    calls: int = 0
    failed: int = 0
    cancelled: int = 0
    usage: Usage = Usage()
    duration: float = 0.0
    cost: Decimal | None = None
    known_cost: Decimal | None = None
    unpriced: int = 0

    def plus(self, record: CallRecord) -> "Totals":
        """Return new totals that also include `record`."""
        known_cost, unpriced = self.known_cost, self.unpriced
        if record.cost is None:
            unpriced += 1
        else:
            known_cost = DOLLARS.add(known_cost or 0, record.cost)
        return Totals(
            calls=self.calls + 1,
            failed=self.failed + (record.stop_reason is StopReason.ERROR),
            cancelled=self.cancelled + (record.stop_reason is StopReason.CANCELLED),
            usage=add_usage(self.usage, record.usage),
            duration=self.duration + (record.duration or 0.0),
            cost=None if unpriced else known_cost,
            known_cost=known_cost,
            unpriced=unpriced,
        )


class CallRecorder:
    """Makes a `CallRecord` of every call, streamed or not, however it ended, and keeps totals.

    A list price is looked up by the names of the provider and the model that answered. On Bedrock
    the requested id is tried first, since it tells a global price from a regional one. So use
    `openai-compatible` for a server of your own, and a function if an Azure reply names only your
    deployment. It leaves out discounts, regional surcharges, the rates for audio and images, and
    fees for a provider's own tools. A call has no list price if:

    - The provider is unknown, `ollama`, `vllm`, `llama-cpp`, `openai-compatible` or `dashscope`,
      and `priced_as` names no other.
    - The model, its service tier, its `inference_geo` or an advisor has no listed price.
    - The call lacks its input or output count, has more tokens in all than those two, or broke off
      before its finish reason.

    Args:
        callback: Called with each record, on the thread that delivers its `message_end`.
        prices: Where a cost comes from if the provider states none. `True` means the list prices in
            `genai-prices`. A function is given the record, and returns dollars or `None`. If it
            raises, the call is recorded with no cost, and the error is reported as a handler's is.
        priced_as: Whose list prices apply behind a gateway: a provider's name, or a dict that has
            one for each host or provider, such as `{"llm.example.com": "anthropic"}`.
    """

    def __init__(
        self,
        callback: Callable[[CallRecord], object] | None = None,
        *,
        prices: bool | Callable[[CallRecord], Decimal | float | None] | None = None,
        priced_as: PricedAs = None,
    ) -> None:
        check_callback(callback)
        self._callback = callback
        self._price_list = (
            PriceList(priced_as) if prices is True or (priced_as and prices is not False) else None
        )
        self._price_of = None if isinstance(prices, bool) else prices
        check_callback(self._price_of, name="prices")
        self._lock = new_lock()
        self._transcript = Transcript(keep=False)
        self._totals: dict[str | None, Totals] = {}

    @property
    def totals(self) -> dict[str | None, Totals]:
        """A snapshot of the running totals, by `CallRecord.model`."""
        with self._lock:
            return dict(self._totals)

    def on_any(self, event: ev.Event) -> None:
        if isinstance(event, ev.RunEvent | ev.Delta):
            return
        step = self._transcript.add(event).step
        if not (isinstance(event, ev.End) and isinstance(step, ModelStep)):
            return
        record = CallRecord.of(step)
        try:
            record = self.priced(step)
        finally:
            self._report(record)

    def priced(self, step: ModelStep) -> CallRecord:
        """The record of a call that has ended, with a cost from `prices` if it needs one."""
        record, reply = CallRecord.of(step), step.message
        if record.cost is not None:
            return record
        if self._price_of is not None:
            return attrs.evolve(record, cost=_as_dollars(self._price_of(record)))
        # A reply that broke off before its finish reason has early counts, which are too low.
        if self._price_list and (reply.complete or (step.observation and step.observation.finish)):
            return attrs.evolve(record, cost=self._price_list.cost(step))
        return record

    def _report(self, record: CallRecord) -> None:
        with self._lock:
            self._totals[record.model] = self._totals.get(record.model, Totals()).plus(record)
        if self._callback:
            self._callback(record)


def _as_dollars(price: object) -> Decimal | None:
    if price is None:
        return None
    if isinstance(price, Decimal | float | int) and not isinstance(price, bool):
        dollars = Decimal(str(price))  # By way of `str`, the float 0.1 becomes exactly 0.1.
        if dollars.is_finite() and dollars >= 0:
            return dollars
    raise ValueError(f"prices must return dollars from 0 up, or None, not {price!r:.80}")
