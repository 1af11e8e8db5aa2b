"""The base class of the decoders, and the helpers that they share.

A decoder knows one wire format. It reads each frame and reports the contents to the `Assembler`
with calls such as `text`, `call` and `usage`. It emits no events itself: the assembler decides
when a block starts and ends, so those rules are the same for every format.
"""

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from decimal import Decimal
from typing import Any, ClassVar, Generic, TypeVar

import msgspec

from llmevents.engine.assembler import Assembler
from llmevents.formats.failures import error_from_body
from llmevents.values.jsonvalue import Json
from llmevents.values.message import Citation
from llmevents.values.outcome import DOLLARS

W = TypeVar("W", bound=msgspec.Struct)


class Wire(msgspec.Struct, gc=False):
    """The base of the structs that declare which fields of a frame a decoder reads.

    Undeclared fields are skipped. A declared field of the wrong type ends the stream with a
    `malformed` error, so a field that must not cause one is typed `Any`.
    """


class Decoder(ABC, Generic[W]):
    """Reads one attempt at one reply. A retry gets a new decoder.

    A subclass sets `attempt.saw_reply` once it has read a frame that belongs to a reply. A stream
    that ends before then is an error.

    Attributes:
        wire: The struct that each frame is decoded into before it is passed to `read`.
        content_fields: Where a frame or a non-streamed reply may have content, as dotted paths.
            A reply that has text there must not end as a whole answer with no blocks.
        has_finish_reason: Whether a proper ending includes a finish reason.
        has_end_marker: Whether a proper ending includes a frame that marks the end of the stream.
        may_omit_finish: Whether working servers send that marker with no finish reason.
        ends_with_done: Whether that marker is `[DONE]`. If not, a `[DONE]` frame is ignored.
        finish_closes_content: Whether the format sends no content after the finish reason.
        has_call_ids: Whether every tool call should have an id. If so, `Policy.strict_tool_calls`
            rejects a call without one.
    """

    wire: type[W]
    content_fields: ClassVar[tuple[str, ...]]
    has_finish_reason: ClassVar[bool] = True
    has_end_marker: ClassVar[bool] = True
    may_omit_finish: ClassVar[bool] = True
    ends_with_done: ClassVar[bool] = False
    finish_closes_content: ClassVar[bool] = True
    has_call_ids: ClassVar[bool] = True

    def __init__(self, assembler: Assembler) -> None:
        self.assembler = assembler
        self.attempt = assembler.attempt

    @classmethod
    @functools.cache
    def typed_decoder(cls) -> Callable[[bytes], Any]:
        """Return a function that parses bytes into `wire`, several times faster than via a dict."""
        return msgspec.json.Decoder(cls.wire).decode

    @staticmethod
    @abstractmethod
    def recognises(name: str, frame: Json) -> bool:
        """Whether this frame, or non-streamed reply, can only be of this format."""

    @staticmethod
    def owns(name: str) -> bool:
        """Whether this is one of the format's own event names."""
        return False

    @abstractmethod
    def read(self, name: str, frame: W) -> None:
        """Report one frame to the assembler. `name` is its event name, or "" if it has none."""

    def read_reply(self, body: Json) -> bool:
        """If `body` is a non-streamed reply, report it to the assembler and return true.

        If this returns false, `body` is passed to `read` as an ordinary frame.
        """
        return False

    def on_accepted_end(self) -> None:
        """Report whatever still waits for a closing frame.

        This is called only when the stream has reached an ending that the policy accepts.
        """

    def on_any_end(self) -> None:
        """Finish any work that was deferred for speed.

        This is called however the stream ends, and may be called more than once.
        """

    def identify(self, id: object, model: object) -> None:
        """Record the reply's id and model. The first id is kept, and the latest model."""
        if id and isinstance(id, str) and not self.attempt.id:
            self.attempt.id = self.assembler.keep(id)
        if model and isinstance(model, str) and model != self.attempt.model:
            self.attempt.model = self.assembler.keep(model)

    def fail(self, body: object) -> None:
        """Report an error that the provider sent in the stream, which ends after this frame."""
        self.assembler.provider_error(error_from_body(body))


def string(value: object) -> str:
    return value if isinstance(value, str) else ""


def is_blank(value: object) -> bool:
    """Whether `value` holds nothing but empty strings, zeros and nulls, at any depth.

    Some servers send every object that their schema has, with such members in those that are not in
    use. A blank object means the same as a missing one, and must not hide the one beside it.
    """
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.astuple(value)
    elif isinstance(value, dict):
        value = tuple(value.values())
    return all(map(is_blank, value)) if isinstance(value, list | tuple) else not value


_STANDARD = {"default", "standard", "auto", "on_demand", "global", "not_available", "unspecified"}
_STANDARD |= {"traffic_type_unspecified", "service_tier_unspecified"}


def count(usage: object, *path: str) -> int | None:
    """Return the token count at `path` in `usage`, or `None` if it is missing or invalid.

    An invalid count is treated as unreported, because it is no reason to lose the answer.
    """
    for name in path:
        usage = usage.get(name) if isinstance(usage, dict) else None
    if isinstance(usage, float) and usage.is_integer():
        usage = int(usage)
    return usage if type(usage) is int and 0 <= usage < 2**53 else None


def first(*counts: int | None) -> int | None:
    """Return the first non-zero count. Failing that, return 0 if any is 0, or else `None`."""
    return next((n for n in counts if n), 0 if 0 in counts else None)


def total(*counts: int | None) -> int | None:
    """Add up the counts that were reported, or return `None` if none was."""
    known = [n for n in counts if n is not None]
    return sum(known) if known else None


def dollars(amount: object) -> Decimal | None:
    """Return an amount of money, or `None` if it is missing or invalid.

    A float's shortest text has the digits that the server wrote, where its binary value has not.
    """
    if isinstance(amount, bool) or not isinstance(amount, int | float | str):
        return None
    value = DOLLARS.create_decimal(str(amount))
    is_valid = value.is_finite() and value >= 0 and -30 < value.adjusted() < 9
    return value.copy_abs() if is_valid else None


def stated_cost(usage: object) -> Decimal | None:
    """Return the dollars that a `usage` object states. Hosts use the same names in every format."""
    if not isinstance(usage, dict):
        return None
    cost = usage.get("cost")
    if cost is None:
        # This is xAI's unit. Azure bills for xAI's models itself, and leaves the count at zero.
        if ticks := count(usage, "cost_in_usd_ticks"):
            return DOLLARS.divide(ticks, 10**10)
        return dollars(usage.get("estimated_cost"))  # This is DeepInfra's name.
    if isinstance(cost, dict):  # Perplexity itemises the cost.
        in_dollars = string(cost.get("currency")).upper() in ("", "USD")
        return dollars(cost.get("total_cost")) if in_dollars else None
    if usage.get("is_byok") is not True:
        return dollars(cost)
    # With the caller's own key, OpenRouter's `cost` is only its fee, and the model is billed apart.
    fee, details = dollars(cost), usage.get("cost_details")
    model = dollars(details.get("upstream_inference_cost")) if isinstance(details, dict) else None
    return None if fee is None or model is None else DOLLARS.add(fee, model)


def tier_of(*words: object) -> str | None:
    """Join those of a reply's words for its class of service that are not the standard one."""
    names = (string(word).lower().removeprefix("on_demand_") for word in words)
    # A tier is logged even where content is not, so free text is not passed on.
    known = (name if re.fullmatch(r"[\w.-]{0,40}", name) else "unknown" for name in names)
    return "+".join(name for name in known if name and name not in _STANDARD) or None


def to_citation(data: Json, *nested: object) -> Citation:
    """Build a `Citation` from a provider's citation object, `data`.

    Providers have many names for the URL, title and quoted text, and some put them one level down.
    The `nested` objects are searched first, and then `data` itself.
    """
    records = [record for record in (*nested, data) if isinstance(record, dict)]

    def pick(*names: str) -> str | None:
        return next((v for r in records for n in names if (v := string(r.get(n)))), None)

    return Citation(
        url=pick("url", "uri"),
        title=pick("title", "document_title", "filename"),
        text=pick("cited_text", "text", "content", "snippet", "summary"),
        data=data,
    )


class SplitInputUsage:
    """Tracks usage for providers whose input count excludes cached tokens.

    `Usage.input_tokens` includes the cache, so the three input counts are added up. A later frame
    may omit some of them or send zero, so the last non-zero value of each is remembered.
    """

    def __init__(self, assembler: Assembler) -> None:
        self._assembler = assembler
        self._input: list[int | None] = [None, None, None]

    def report(
        self,
        fresh: int | None,
        read: int | None,
        written: int | None,
        **others: object,
    ) -> None:
        """Record the uncached, cache-read and cache-write input counts, and any `others`."""
        latest, cached_before = [fresh, read, written], total(*self._input[1:]) or 0
        self._input = [first(new, old) for new, old in zip(latest, self._input, strict=True)]
        if fresh == 0 and (earlier := self._input[0]):
            # Some gateways count the whole prompt first, and say only later how much of it was
            # cached. Those tokens must not be counted twice.
            newly_cached = (total(*self._input[1:]) or 0) - cached_before
            self._input[0] = max(0, earlier - max(0, newly_cached))
        self._assembler.usage(
            final=False,
            input_tokens=total(*self._input),
            cache_read_tokens=self._input[1],
            cache_write_tokens=self._input[2],
            **others,
        )
