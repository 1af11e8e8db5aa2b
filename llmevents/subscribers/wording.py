"""The labels and notices that all renderers and views show, and helpers to make text safe."""

from decimal import Decimal

from llmevents.errors import describe
from llmevents.events import Retry, RunEnd
from llmevents.message import Citation, File, Image, Message, ProviderPart, Text, ToolResult
from llmevents.outcome import StopReason, Usage

# The translation table of `printable`. ASCII control characters other than newline and tab become
# their Unicode pictures, except that a carriage return is removed. Other controls, direction
# overrides and surrogates become U+FFFD. Each character is replaced on its own, so an escape
# sequence is made harmless even if it is split over deltas.
_VISIBLE = {
    **{code: 0x2400 + code for code in range(0x20) if chr(code) not in "\n\t"},
    **dict.fromkeys([*range(0x7F, 0xA0), 0x202D, 0x202E, *range(0xD800, 0xE000)], 0xFFFD),
    ord("\r"): None,
}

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


def result_text(result: ToolResult) -> str:
    """Return a result's text, with a label in place of each part that is not text."""
    return "".join(p.text if isinstance(p, Text) else _content_label(p) for p in result.content)


def _content_label(part: Image | File | ProviderPart) -> str:
    return part_label(part) if isinstance(part, ProviderPart) else f"[{part.type}]"


def run_mark(end: RunEnd) -> str | None:
    """Return a notice that says why a run is not `ok`, or `None` if it is."""
    words = {"ok": None, "cancelled": "Run stopped", "error": "Run failed"}
    mark = words.get(end.outcome, f"Run {one_line(end.outcome)}")
    return f"{mark}: {one_line(end.detail)}" if mark and end.detail else mark


def retry_notice(retry: Retry) -> str:
    return f"Retrying in {retry.delay:.1f} s after {describe(retry.error)}"


def citation_label(citation: Citation) -> str:
    return one_line(" - ".join(filter(None, (citation.title, citation.url))) or "unnamed source")


def part_label(part: ProviderPart) -> str:
    name = part.data.get("name")
    return one_line(f"[{part.kind}: {name[:100]}]" if isinstance(name, str) else f"[{part.kind}]")


def token_counts(usage: Usage) -> str | None:
    counts = (("in", usage.input_tokens), ("out", usage.output_tokens))
    known = [f"{count:,} {direction}" for direction, count in counts if count is not None]
    return f"tokens: {', '.join(known)}" if known else None


def dollars_text(cost: Decimal | None) -> str:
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


def encodable(text: str, encoding: str) -> str:
    """Return `text` with a question mark for each character that `encoding` lacks."""
    return text.encode(encoding, "replace").decode(encoding)
