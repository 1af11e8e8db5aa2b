"""The lines that `llmevents audit show` prints for a call, or for a run and all under it."""

import time
from collections.abc import Iterator
from typing import Any

from llmevents import (
    Approval,
    Citation,
    CustomStep,
    File,
    Image,
    Message,
    ModelStep,
    Part,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    ToolStep,
    Turn,
)
from llmevents.audit.report.entries import children, ending_of, seconds_of, time_of
from llmevents.audit.report.history import History
from llmevents.helpers import dumps, tag_text
from llmevents.subscribers import CallRecord, wording
from llmevents.subscribers.wording import one_line

# Nesting has a mark of its own, because content can imitate an indent that is only spaces.
NESTING = "| "
ABSENT = {"not logged": "(logged without content)", "erased": "(erased)"}


def lines_of(turn: Turn, history: History) -> Iterator[str]:
    if turn.is_run:
        yield from _run(turn, history)
        return
    for place, call in enumerate(c for c in children(turn) if isinstance(c, ModelStep)):
        yield from [""] * bool(place)
        yield from _call(call, history)


def run_mark(run: Turn) -> str | None:
    return "Run unfinished" if run.is_unfinished else wording.run_mark(run)


def tag_pairs(tags: dict[str, Any], inherited: dict[str, Any] | None = None) -> list[str]:
    """`key=value` for each tag that is not inherited. Quotes keep odd text unambiguous."""
    own = [item for item in tags.items() if item not in (inherited or {}).items()]
    return [f"{_word(key)}={_word(tag_text(value))}" for key, value in own]


def _word(text: str) -> str:
    return text if text.split() == [text] and "=" not in text else dumps(text)


def earlier_note(count: int) -> str:
    return f"{count:,} earlier message{'s' * (count != 1)}, shown above"


def older_note(count: int) -> str:
    return f"{count:,} earlier message{'s' * (count != 1)}, not from this period"


def part_label(part: Part) -> str:
    """A label for a part that has no text, with a file's name or address if it has one."""
    names = [part.name] if isinstance(part, File) else []
    if isinstance(part, Image | File) and not (part.url or "").startswith("data:"):
        names.append(part.url)
    return f"[{' '.join(filter(None, (getattr(part, 'kind', part.type), *names)))}]"


def _children(holder: Turn | ToolStep, has_content: bool, history: History) -> Iterator[str]:
    for child in children(holder):
        match child:
            case ModelStep():
                texts = _call(child, history)
            case Turn():
                texts = _run(child, history)
            case ToolStep():
                texts = _tool(child, has_content, history)
            case CustomStep():
                texts = _emitted(child)
        yield from (NESTING + line for text in texts for line in text.split("\n"))


def _run(run: Turn, history: History) -> Iterator[str]:
    yield from _heading([f"run {run.id}", time_text(run.time), run.name], run)
    yield from _children(run, run.content == "kept", history)
    seconds = None if (duration := seconds_of(run)) is None else f"{duration:.1f} s"
    facts = run_mark(run) or "Run ok", wording.token_counts(run.usage), seconds
    yield f"[{' | '.join(filter(None, facts))}]"


def _tool(tool: ToolStep, has_content: bool, history: History) -> Iterator[str]:
    yield one_line(f"== tool {tool.index} | {time_text(time_of(tool))} | {tool.call.name or '-'}")
    if (tool.started is not None or tool.approval) and has_content:
        yield _labelled("arguments", tool.call.raw_arguments or dumps(tool.call.arguments))
    if tool.approval:
        yield _labelled("approval", approval_text(tool.approval))
    yield from _children(tool, has_content, history)
    if output := tool.output:
        yield _labelled("output", output.removesuffix("\n"))
    if (result := logged_result(tool)) and (text := wording.result_text(result)):
        history.note_result(result)
        yield _labelled("error result" if result.is_error else "result", text)
    yield one_line(f"[{tool_ending(tool)}]")


def approval_text(approval: Approval) -> str:
    when = "" if approval.ended is None else f" | {time_text(approval.ended)}"
    why = f" | asked because: {one_line(approval.question)}" if approval.question else ""
    return wording.decision_text(approval) + when + why


def logged_result(tool: ToolStep) -> ToolResult | None:
    return None if ending_of(tool) == "unfinished" else tool.result


def tool_ending(tool: ToolStep) -> str:
    seconds = "" if (duration := seconds_of(tool)) is None else f" | {duration:.1f} s"
    return f"Tool {ending_of(tool)}{seconds}"


def during_note(event: CustomStep) -> str | None:
    return f"during tool {', '.join(map(str, event.during))}" if event.during else None


def _emitted(event: CustomStep) -> Iterator[str]:
    facts = "== event", time_text(event.time), event.name, during_note(event)
    yield one_line(" | ".join(filter(None, facts)))
    if event.data is not None:
        yield _labelled("data", dumps(event.data))


def _call(call: ModelStep, history: History) -> Iterator[str]:
    record, added = CallRecord.of(call), history.added_by(call)
    to = [call.operation, record.provider, record.model, call.server]
    yield from _heading([call.id, time_text(call.time), *to], call)
    if added.system:
        yield _labelled("system", added.system)
    elif added.system_as_in:
        yield one_line(f"(the system prompt of {added.system_as_in})")
    if added.earlier:
        yield f"({earlier_note(added.earlier)})"
    if added.older:
        yield f"({older_note(added.older)})"
    for message in added.messages:
        yield from _message(message)
    if call.content != "erased":
        yield from _message(call.message)
    yield f"[{wording.closing_line(call.message, record.duration)}]"


def _heading(title: list[str | None], entry: ModelStep | Turn) -> Iterator[str]:
    yield one_line("== " + " | ".join(filter(None, title)))
    if entry.metadata and entry.content != "erased":
        yield one_line(f"metadata: {dumps(entry.metadata)}")
    if entry.content in ABSENT:
        yield ABSENT[entry.content]


def _message(message: Message) -> Iterator[str]:
    citations: list[Citation] = []
    for part in message.parts:
        match part:
            case Text():
                citations += part.citations
                yield _labelled(message.role, part.text)
            case Thinking():
                yield _labelled("thinking", part.text)
            case ToolCall():
                text = f"{part.name} {part.raw_arguments or dumps(part.arguments)}"
                yield _labelled("call" if part.complete else "incomplete call", text)
            case ToolResult():
                label = "error result" if part.is_error else "result"
                yield _labelled(label, wording.result_text(part))
            case _:
                yield _labelled(message.role, part_label(part))
    for citation in (*citations, *message.sources):
        yield f"source: {wording.citation_label(citation)}"


def _labelled(label: str, text: str) -> str:
    """Further lines are indented, so that content cannot pass for another turn."""
    return f"{label}: " + wording.printable(text).replace("\n", "\n    ")


def time_text(seconds: float) -> str:
    try:
        return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))
    except (OverflowError, OSError, ValueError):  # The time is out of range for a date.
        return f"{seconds:g}"
