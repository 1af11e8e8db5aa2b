"""How a reply ends: the providers' words for it, what the wire said, and whether that is enough."""

import re
from typing import Any

import attrs

from llmevents.values.events import MessageEnd
from llmevents.values.outcome import ErrorInfo, ErrorKind, LastFrame, Observation, StopReason, Usage
from llmevents.values.policy import Policy

NORMAL = (StopReason.STOP, StopReason.TOOL_CALLS)

_WORDS = {
    StopReason.STOP: "stop end_turn stop_sequence completed complete eos eos_token end",
    StopReason.TOOL_CALLS: "tool_calls tool_call tool_use function_call",
    StopReason.LENGTH: """length max_tokens max_output_tokens model_length
        model_context_window_exceeded max_completion_tokens token_limit error_limit""",
    StopReason.CONTENT_FILTER: """content_filter content_filtered guardrail_intervened sensitive
        safety recitation language blocklist prohibited_content spii image_safety model_armor
        image_prohibited_content image_recitation escalation pup_limited_disabled jailbreak
        error_toxic""",
    StopReason.REFUSAL: "refusal",
    StopReason.PAUSE: "pause_turn continuation compaction queued in_progress",
    StopReason.OTHER: """other image_other incomplete max_messages steered time_limit
        reasoning_deadline_exceeded""",
    StopReason.ERROR: """cancelled canceled abort aborted
        insufficient_system_resource schema_enforcement_failed malformed_function_call
        malformed_response malformed_model_output malformed_tool_use unexpected_tool_call
        too_many_tool_calls missing_thought_signature no_image""",
}
_STOP_REASONS = {word: reason for reason, words in _WORDS.items() for word in words.split()}
# Gateways pass on many more words for a failure than can be listed, such as `upstream_error`.
_FAILURE_WORD = re.compile("(?!no_)(.*_)?(error|failed|failure|timeout)(_.*)?")
_BROKEN_CALL_WORDS = ("malformed_function_call", "malformed_tool_use", "unexpected_tool_call")
_RETRYABLE_WORDS = ("insufficient_system_resource", "server_timeout", "network_error")


def meaning_of(word: str) -> StopReason | None:
    """What a provider's finish reason means, or `None` if we do not know the word."""
    word = word[:200].lower()
    return _STOP_REASONS.get(word, StopReason.ERROR if _FAILURE_WORD.fullmatch(word) else None)


@attrs.define
class Attempt:
    """What the frames of one attempt have said, apart from content. `Observation` is made from it.

    Attributes:
        saw_reply: There was a frame of the expected format, for choice 0.
        whole_reply: The body was one JSON reply, and not a stream.
        finish_is_firm: The finish reason says that the reply is not whole. Neither a later normal
            one nor more content changes that.
        counts: The token counts and the cost so far, by their names in `Usage`.
        provider_data: What becomes `Message.provider_data`.
        has_final_usage: The provider has reported what the reply cost. Another attempt would be
            billed again, so a failure is then not retryable.
    """

    frames: int = 0
    bytes: int = 0
    comments: int = 0
    last_frame: LastFrame | None = None
    saw_reply: bool = False
    multiple_choices: bool = False
    tool_fragments: int = 0
    tool_argument_bytes: int = 0
    id: str | None = None
    model: str | None = None
    finish: StopReason | None = None
    raw_finish: str | None = None
    finish_is_firm: bool = False
    finish_frames: int = 0
    saw_end_marker: bool = False
    whole_reply: bool = False
    counts: dict[str, Any] = attrs.Factory(dict)
    provider_data: dict[str, Any] = attrs.Factory(dict)
    has_final_usage: bool = False

    def record_finish(self, word: str, reason: StopReason | None) -> None:
        """`reason` is what `word` means, or `None` if that is not known."""
        self.finish_frames += 1
        # Some gateways add a `stop` of their own, which must not hide a `length`.
        if not (self.finish_is_firm and reason in NORMAL):
            self.finish, self.raw_finish = reason or StopReason.OTHER, word
        self.finish_is_firm = self.finish_is_firm or reason not in (None, *NORMAL)

    def record_usage(self, counts: dict[str, Any], final: bool) -> None:
        # Some gateways blank the counts with zeros. Only an output count can truly fall to zero.
        blanked = counts.get("input_tokens") == 0
        for name, count in counts.items():
            may_be_zero = name not in self.counts or (name == "output_tokens" and not blanked)
            if count or (count == 0 and may_be_zero):
                self.counts[name] = count
                self.has_final_usage = self.has_final_usage or final or self.finish is not None

    def usage(self) -> Usage:
        counts = dict(self.counts)
        if "input_tokens" in counts and "output_tokens" in counts:
            both = counts["input_tokens"] + counts["output_tokens"]
            counts["total_tokens"] = max(both, counts.get("total_tokens", 0))
        return Usage(**counts)


def error_for_word(word: str, explanation: str | None) -> ErrorInfo:
    """The error that a stop reason such as `abort` reports."""
    broken_call = word.lower() in _BROKEN_CALL_WORDS
    detail = f"the provider ended the reply with {word!r}"
    return ErrorInfo(
        ErrorKind.INVALID_TOOL_CALL if broken_call else ErrorKind.PROVIDER,
        f"{detail}: {explanation}" if explanation else detail,
        retryable=word.lower() in _RETRYABLE_WORDS,
        code=word,
    )


def truncated(detail: str) -> ErrorInfo:
    return ErrorInfo(ErrorKind.TRUNCATED, detail, retryable=True)


def judge_incomplete(
    policy: Policy, seen: Observation, has_content: bool, trusts_marker: bool
) -> ErrorInfo | None:
    """The error for an ending that lacks something, unless the policy lets it pass.

    Without `trusts_marker`, the policy is not told of an end marker that has no finish reason.
    """
    if seen.last_frame == "partial":
        detail = "the stream ended in the middle of a frame"
    elif seen.saw_end_marker:
        detail = "the stream ended without a finish reason"
    elif seen.finish is not None:
        detail = "the stream ended without its end marker"
    else:
        detail = "the stream ended before the reply did"
    if not (has_content or seen.finish or seen.saw_end_marker):
        return truncated(detail)
    if seen.finish is None and not trusts_marker:
        seen = attrs.evolve(seen, saw_end_marker=False)
    try:
        return None if policy.accept_eof(seen) else truncated(detail)
    except Exception as error:
        return truncated(f"{detail}, and Policy.accept_eof raised {error!r}")


def with_cancellation(end: MessageEnd, error: ErrorInfo | None) -> MessageEnd:
    """The same ending, but cancelled: by the application, or by a subscriber's `error`."""
    reason = StopReason.ERROR if error else StopReason.CANCELLED
    outcome = "subscriber_error" if error else "cancelled"
    return attrs.evolve(
        end,
        message=attrs.evolve(end.message, stop_reason=reason, error=error),
        observation=attrs.evolve(end.observation, outcome=outcome),
    )
