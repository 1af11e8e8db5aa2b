"""The lines that `llmevents audit show` prints for a call, or for a run and all under it."""

import time
from collections.abc import Iterator

from llmevents import Citation, File, Image, Message, Text, Thinking, ToolCall, ToolResult
from llmevents.cli.audit.calls import Call, Emitted, Entry, LoggedRun, LoggedTool, Turn
from llmevents.cli.audit.history import History
from llmevents.jsonvalue import dumps
from llmevents.message import Part
from llmevents.subscribers import wording
from llmevents.subscribers.wording import one_line

# Nesting has a mark of its own, because content can imitate an indent that is only spaces.
NESTING = "| "
ABSENT = {"not logged": "(logged without content)", "erased": "(erased)"}


def transcript(root: Turn, history: History) -> Iterator[str]:
    return _call(root, history) if isinstance(root, Call) else _run(root, history)


def earlier_note(count: int) -> str:
    return f"{count:,} earlier message{'s' * (count != 1)}, shown above"


def part_label(part: Part) -> str:
    """A label for a part that has no text, with a file's name or address if it has one."""
    names = [part.name] if isinstance(part, File) else []
    if isinstance(part, Image | File) and not (part.url or "").startswith("data:"):
        names.append(part.url)
    return f"[{' '.join(filter(None, (getattr(part, 'kind', part.type), *names)))}]"


def _children(children: list[Entry], has_content: bool, history: History) -> Iterator[str]:
    for child in children:
        match child:
            case Call() | LoggedRun():
                texts = transcript(child, history)
            case LoggedTool():
                texts = _tool(child, has_content, history)
            case Emitted():
                texts = _emitted(child)
        yield from (NESTING + line for text in texts for line in text.split("\n"))


def _run(run: LoggedRun, history: History) -> Iterator[str]:
    yield from _heading([f"run {run.id}", time_text(run.time), run.name], run)
    yield from _children(run.children, run.content == "kept", history)
    ending = (wording.run_mark(run.end) or "Run ok") if run.end else "Run unfinished"
    seconds = None if run.duration is None else f"{run.duration:.1f} s"
    yield f"[{' | '.join(filter(None, (ending, wording.token_counts(run.usage()), seconds)))}]"


def _tool(tool: LoggedTool, has_content: bool, history: History) -> Iterator[str]:
    yield one_line(f"== tool {tool.index} | {time_text(tool.time)} | {tool.name}")
    if tool.call and has_content:
        yield _labelled("arguments", tool.call.raw_arguments or dumps(tool.call.arguments))
    yield from _children(tool.children, has_content, history)
    if tool.output:
        yield _labelled("output", "".join(tool.output).removesuffix("\n"))
    if tool.end and (text := wording.result_text(tool.end.result)):
        history.note_result(tool.end.result)
        yield _labelled("error result" if tool.end.result.is_error else "result", text)
    seconds = "" if tool.duration is None else f" | {tool.duration:.1f} s"
    yield one_line(f"[Tool {tool.end.outcome if tool.end else 'unfinished'}{seconds}]")


def _emitted(emitted: Emitted) -> Iterator[str]:
    event = emitted.event
    during = [f"during tool {', '.join(map(str, emitted.during))}"] if emitted.during else []
    yield one_line(" | ".join(["== event", time_text(event.time), event.name, *during]))
    if event.data is not None:
        yield _labelled("data", dumps(event.data))


def _call(call: Call, history: History) -> Iterator[str]:
    record, added = call.record(), history.added_by(call)
    to = [record.provider, record.model, call.server]
    yield from _heading([call.id, time_text(call.time), *to], call)
    if added.system:
        yield _labelled("system", added.system)
    elif added.system_as_in:
        yield one_line(f"(the system prompt of {added.system_as_in})")
    if added.earlier:
        yield f"({earlier_note(added.earlier)})"
    for message in added.messages:
        yield from _message(message)
    if call.content != "erased":
        yield from _message(call.fold.message())
    yield f"[{wording.closing_line(call.fold.message(), record.duration)}]"


def _heading(title: list[str | None], entry: Turn) -> Iterator[str]:
    yield one_line("== " + " | ".join(filter(None, title)))
    if entry.tags and entry.content != "erased":
        yield one_line(f"metadata: {dumps(entry.tags)}")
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
