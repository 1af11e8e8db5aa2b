"""How a call turned out: its stop reason, its cost and, if it failed, why."""

from decimal import Context, Decimal
from enum import StrEnum
from typing import Any, Literal

import attrs

# Costs are added in this context, because the application may have lowered its own precision.
DOLLARS = Context(prec=60, traps=[])


class StopReason(StrEnum):
    """Why a reply ended, in the same words for every provider.

    A normal ending is `tool_calls` if the reply has calls, and otherwise `stop`, whatever word the
    provider used. A gateway's later `stop` does not replace an earlier `length`. If a gateway
    passes the model's own word beside its `stop`, as in `native_finish_reason`, a failure, a limit
    or a filter in that word decides.
    """

    STOP = "stop"
    TOOL_CALLS = "tool_calls"
    LENGTH = "length"
    CONTENT_FILTER = "content_filter"
    REFUSAL = "refusal"
    PAUSE = "pause"
    OTHER = "other"
    ERROR = "error"
    CANCELLED = "cancelled"


class ErrorKind(StrEnum):
    """The category of a failure. Later releases may add kinds.

    It depends on the error's code, its HTTP status and its wording. Spent credit is `quota` even
    with a status of 429 or 500, and a request that is larger than a minute's allowance of tokens is
    `context_overflow`, so neither is retried. `formats/failures.py` has the phrases.
    """

    AUTH = "auth"
    QUOTA = "quota"
    RATE_LIMIT = "rate_limit"
    OVERLOADED = "overloaded"
    CONTEXT_OVERFLOW = "context_overflow"
    BAD_REQUEST = "bad_request"
    PROVIDER = "provider"
    CONNECTION = "connection"
    TIMEOUT = "timeout"
    TRUNCATED = "truncated"
    MALFORMED = "malformed"
    INVALID_TOOL_CALL = "invalid_tool_call"
    LIMIT = "limit"
    SUBSCRIBER = "subscriber"
    RUN = "run"


@attrs.frozen(kw_only=True)
class AdvisorUsage:
    """The tokens of another model that a call consulted, which are billed at that model's rate."""

    model: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cache_write_1h_tokens: int = 0


@attrs.frozen(kw_only=True)
class Usage:
    """Token counts. A count that the provider did not report is `None`, never 0.

    `input_tokens` includes both cache counts, and `output_tokens` includes reasoning.

    Attributes:
        cache_write_1h_tokens: The part of `cache_write_tokens` that is kept for an hour, which
            costs more.
        cost: Dollars, if the provider itself stated them.
        tier: The provider's word for a class of service that is not its standard one, such as
            `flex`, `priority` or `fast`. Several are joined with `+`.
        advisors: Tokens that are billed too, and are not in the counts above.
    """

    input_tokens: int | None = None
    output_tokens: int | None = None
    total_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    cache_write_1h_tokens: int | None = None
    cost: Decimal | None = None
    tier: str | None = None
    advisors: tuple[AdvisorUsage, ...] = ()


def add_usage(total: Usage | None, more: Usage) -> Usage:
    """`total` is `None` before the first call. The sum has a cost only if every call had one."""
    if total is None:
        return more
    advisors: dict[str | None, AdvisorUsage] = {}
    for each in (*total.advisors, *more.advisors):
        counts = _add_counts(advisors.get(each.model, AdvisorUsage()), each)
        advisors[each.model] = AdvisorUsage(model=each.model, **counts)
    return Usage(
        **_add_counts(total, more),
        cost=None
        if total.cost is None or more.cost is None
        else DOLLARS.add(total.cost, more.cost),
        tier=total.tier if total.tier == more.tier else None,
        advisors=tuple(advisors.values()),
    )


def _add_counts(*records: Usage | AdvisorUsage) -> dict[str, Any]:
    counts: dict[str, int] = {}
    for record in records:
        for name, count in attrs.asdict(record, recurse=False).items():
            if name.endswith("_tokens") and count is not None:
                counts[name] = counts.get(name, 0) + count
    return counts


def _to_kind(kind: ErrorKind | str) -> ErrorKind:
    return ErrorKind(kind)


@attrs.frozen
class ErrorInfo:
    """Why a call failed. `detail` may quote content, so treat it as content."""

    kind: ErrorKind = attrs.field(converter=_to_kind)
    detail: str = ""
    retryable: bool = attrs.field(default=False, kw_only=True)
    status: int | None = attrs.field(default=None, kw_only=True)
    code: str | None = attrs.field(default=None, kw_only=True)
    retry_after: float | None = attrs.field(default=None, kw_only=True)
    request_id: str | None = attrs.field(default=None, kw_only=True)


LastFrame = Literal["json", "end_marker", "comment", "empty", "partial", "not_json"]


@attrs.frozen(kw_only=True)
class Observation:
    """How a stream ended, in counts and categories. It holds no content, so it is safe to log.

    Every field but `attempts` describes the last attempt.
    """

    outcome: str
    frames: int = 0
    bytes: int = 0
    comments: int = 0
    saw_end_marker: bool = False
    saw_usage: bool = False
    finish: StopReason | None = None
    finish_frames: int = 0
    last_frame: LastFrame | None = None
    multiple_choices: bool = False
    tool_fragments: int = 0
    tool_argument_bytes: int = 0
    tool_arguments_valid: bool = True
    fragment_after_finish: bool = False
    content_closed: bool = False
    attempts: int = 1
