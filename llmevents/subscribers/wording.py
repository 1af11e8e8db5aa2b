"""The labels and notices that all renderers and views show, and helpers to make text safe."""

from decimal import Decimal

from llmevents import (
    Approval,
    Citation,
    File,
    Image,
    Message,
    ModelStep,
    ProviderPart,
    RunEnd,
    Step,
    StopReason,
    Text,
    ToolResult,
    ToolStep,
    Turn,
    Usage,
)
from llmevents.helpers import describe

# The translation table of `printable`. ASCII control characters other than newline and tab become
# their Unicode pictures, except that a carriage return is removed. Other controls, direction
# overrides and surrogates become U+FFFD. Each character is replaced on its own, so an escape
# sequence is made harmless even if it is split over deltas.
_VISIBLE = {
    **{code: 0x2400 + code for code in range(0x20) if chr(code) not in "\n\t"},
    **dict.fromkeys([*range(0x7F, 0xA0), 0x202D, 0x202E, *range(0xD800, 0xE000)], 0xFFFD),
    ord("\r"): None,
}

__all__ = [
    "INCOMPLETE",
    "TOOL_STATES",
    "citation_label",
    "closing_line",
    "decision_text",
    "dollars_text",
    "ending_mark",
    "has_said_stopped",
    "has_said_why",
    "is_silent",
    "may_be_retried",
    "one_line",
    "part_label",
    "printable",
    "printed_ending",
    "result_text",
    "run_mark",
    "token_counts",
    "tool_state",
]

INCOMPLETE = "[incomplete]"

_MARKS = {
    StopReason.LENGTH: "Cut off: the token limit was reached",
    StopReason.CONTENT_FILTER: "Cut off by a content filter",
    StopReason.REFUSAL: "Refused by the model",
    StopReason.PAUSE: "Paused: the answer is unfinished",
    StopReason.CANCELLED: "Stopped",
}


# This is the mark and the word for each state of a tool run.
TOOL_STATES = {
    "waiting": ("○", "waiting"),
    "returned": ("←", "returned"),
    "asking": ("◆", "needs approval"),
    "running": ("▶", "running"),
    "ok": ("✓", "done"),
    "error": ("✗", "failed"),
    "denied": ("⊘", "denied"),
    "cancelled": ("■", "stopped"),
    "unknown": ("?", "outcome unknown"),
}


def printable(text: str) -> str:
    """Return `text` with control characters made visible, so that it cannot control a terminal."""
    return text.translate(_VISIBLE)


def one_line(text: str) -> str:
    """Return `text` made printable, with each run of whitespace reduced to one space."""
    return printable(" ".join(text.split()))


def ending_mark(message: Message) -> str | None:
    """Return a notice that says why an answer is incomplete.

    The result is `None` if the message is complete, or has no stop reason.
    """
    if message.complete or message.stop_reason is None:
        return None
    if message.error:
        return f"Failed: {describe(message.error)}"
    unknown = f"Ended early: {one_line(message.raw_stop_reason or 'no reason was given')}"
    return _MARKS.get(message.stop_reason, unknown)


def tool_state(name: str, state: str, seconds: float | None = None) -> str:
    """Return a line such as "✓ read_file done | 0.2 s". A later release may add states."""
    mark, word = TOOL_STATES.get(state, ("?", one_line(state)))
    return f"{mark} {one_line(name)} {word}" + ("" if seconds is None else f" | {seconds:.1f} s")


def decision_text(approval: Approval) -> str:
    """Return a phrase such as "denied by staff-3: not on a Friday"."""
    text = (approval.decision or "undecided") + (f" by {approval.by}" if approval.by else "")
    return one_line(f"{text}: {approval.reason}" if approval.reason else text)


def result_text(result: ToolResult) -> str:
    """Return a result's text, with a label in place of each part that is not text."""
    return "".join(p.text if isinstance(p, Text) else _content_label(p) for p in result.content)


def _content_label(part: Image | File | ProviderPart) -> str:
    return part_label(part) if isinstance(part, ProviderPart) else f"[{part.type}]"


def run_mark(end: RunEnd | Turn) -> str | None:
    """Return a notice that says why a run is not `ok`, or `None` if it is."""
    words = {None: None, "ok": None, "cancelled": "Run stopped", "error": "Run failed"}
    mark = words.get(end.outcome, f"Run {one_line(str(end.outcome))}")
    return f"{mark}: {one_line(end.detail)}" if mark and end.detail else mark


def has_said_stopped(turn: Turn) -> bool:
    """Whether a cancelled turn's last call or run has been labelled, since one Stop gets one."""
    steps = turn.steps
    while last := next((s for s in reversed(steps) if _was_shown_ending(s)), None):
        if not isinstance(last, ToolStep):
            return isinstance(last, ModelStep | Turn) and last.outcome == "cancelled"
        steps = last.steps
    return False


def has_said_why(turn: Turn) -> bool:
    """Whether the label of a turn's last reply already says why the turn is not `ok`."""
    if turn.outcome == "cancelled":
        return has_said_stopped(turn)
    reply = turn.reply
    if reply is None or reply.complete:
        return turn.outcome == "incomplete" and not turn.detail  # It is a history that goes on.
    return turn.outcome == "incomplete" or bool(
        reply.error and describe(reply.error) in turn.detail
    )


def _was_shown_ending(step: Step) -> bool:
    return isinstance(step, ModelStep | Turn) or (
        isinstance(step, ToolStep) and step.index is not None
    )


def is_silent(step: ModelStep) -> bool:
    """Whether a call was stopped in a run before it was sent, which leaves nothing to show."""
    is_lone = isinstance(step.parent, Turn) and not step.parent.is_run
    return step.outcome == "cancelled" and not step.was_sent and not is_lone


def may_be_retried(step: ModelStep) -> bool:
    """Whether another client's call failed in a way that the client may well try again."""
    reply = step.message
    return bool(step.tapped and reply.error and reply.error.retryable and not reply.parts)


def printed_ending(step: ModelStep, reply: Message) -> str:
    """Return `closing_line`, for a place where a failure could not be taken back after a retry."""
    if reply.error and may_be_retried(step):
        return f"No answer: {describe(reply.error)}"
    is_timed = step.started is not None and step.ended is not None
    return closing_line(reply, (step.ended or 0) - (step.started or 0) if is_timed else None)


def citation_label(citation: Citation) -> str:
    """Return a source's title and address."""
    return one_line(" - ".join(filter(None, (citation.title, citation.url))) or "unnamed source")


def part_label(part: ProviderPart) -> str:
    """Return a label for a part that has no text, such as a hosted tool's record."""
    name = part.data.get("name")
    return one_line(f"[{part.kind}: {name[:100]}]" if isinstance(name, str) else f"[{part.kind}]")


def token_counts(usage: Usage) -> str | None:
    """Return the input and output counts, or `None` if neither is known."""
    counts = (("in", usage.input_tokens), ("out", usage.output_tokens))
    known = [f"{count:,} {direction}" for direction, count in counts if count is not None]
    return f"tokens: {', '.join(known)}" if known else None


def dollars_text(cost: Decimal | None) -> str:
    """Return a cost as text, or a dash if it is not known."""
    if cost is None:
        return "-"
    return "<$0.0001" if 0 < cost < Decimal("0.00005") else f"${cost:,.4f}"


def closing_line(message: Message, seconds: float | None) -> str:
    """Return a reply's last line: how it ended, then its token counts and duration if known."""
    mark = ending_mark(message)
    reason = str(message.stop_reason)
    if mark:
        reason = mark if message.error else f"{mark} ({reason})"
    duration = None if seconds is None else f"{seconds:.1f} s"
    return " | ".join(filter(None, (reason, token_counts(message.usage), duration)))
