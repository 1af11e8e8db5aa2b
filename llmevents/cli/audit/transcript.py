"""The lines that `llmevents audit show` prints for a call, or for a run and all under it."""

import time
from collections.abc import Iterator
from typing import Any

from llmevents import Citation, Message, Request, Text, Thinking, ToolCall, ToolResult
from llmevents.cli.audit.calls import Call, Emitted, Entry, LoggedRun, LoggedTool
from llmevents.jsonvalue import dumps
from llmevents.subscribers import wording
from llmevents.subscribers.wording import one_line

# Nesting has a mark of its own, because content can imitate an indent that is only spaces.
NESTING = "| "


def transcript(root: Call | LoggedRun) -> Iterator[str]:
    return _call(root, None) if isinstance(root, Call) else _run(root)


def _children(children: list[Entry], has_content: bool) -> Iterator[str]:
    earlier: Request | None = None
    for child in children:
        match child:
            case Call():
                texts = _call(child, earlier)
                earlier = child.fold.start.request if child.fold.start else None
            case LoggedRun():
                texts = _run(child)
            case LoggedTool():
                texts = _tool(child, has_content)
            case Emitted():
                texts = _emitted(child)
        yield from (NESTING + line for text in texts for line in text.split("\n"))


def _run(run: LoggedRun) -> Iterator[str]:
    tagged = run.start or run.end
    title = [f"run {run.id}", clock(run.time), run.name]
    yield from _heading(title, tagged.metadata if tagged else {}, run.has_content)
    yield from _children(run.children, run.has_content)
    ending = (wording.run_mark(run.end) or "Run ok") if run.end else "Run unfinished"
    seconds = None if run.duration is None else f"{run.duration:.1f} s"
    yield f"[{' | '.join(filter(None, (ending, wording.token_counts(run.usage()), seconds)))}]"


def _tool(tool: LoggedTool, has_content: bool) -> Iterator[str]:
    yield one_line(f"== tool {tool.index} | {clock(tool.time)} | {tool.name}")
    if tool.call and has_content:
        yield _labelled("arguments", tool.call.raw_arguments or dumps(tool.call.arguments))
    yield from _children(tool.children, has_content)
    if tool.output:
        yield _labelled("output", "".join(tool.output).removesuffix("\n"))
    if tool.end and (text := wording.result_text(tool.end.result)):
        yield _labelled("error result" if tool.end.result.is_error else "result", text)
    seconds = "" if tool.duration is None else f" | {tool.duration:.1f} s"
    yield one_line(f"[Tool {tool.end.outcome if tool.end else 'unfinished'}{seconds}]")


def _emitted(emitted: Emitted) -> Iterator[str]:
    event = emitted.event
    during = [f"during tool {', '.join(map(str, emitted.during))}"] if emitted.during else []
    yield one_line(" | ".join(["== event", clock(event.time), event.name, *during]))
    if event.data is not None:
        yield _labelled("data", dumps(event.data))


def _call(call: Call, earlier: Request | None) -> Iterator[str]:
    """Each call of a turn sends the whole history again, so what `earlier` sent is not repeated."""
    record, start = call.record(), call.fold.start
    title = [record.stream_id, clock(call.time), record.provider, record.model]
    yield from _heading(title, record.metadata, call.has_content)
    if start and (request := start.request):
        known = len(earlier.messages) if earlier and _continues(request, earlier) else 0
        if known:
            yield "(the previous call's messages)"
        elif request.system:
            yield _labelled("system", request.system)
        for message in request.messages[known:]:
            yield from _turn(message)
    yield from _turn(call.fold.message())
    yield f"[{wording.closing_line(call.fold.message(), record.duration)}]"


def _continues(request: Request, earlier: Request) -> bool:
    beginning = request.messages[: len(earlier.messages)]
    return (request.system, beginning) == (earlier.system, earlier.messages)


def _heading(title: list[str | None], metadata: dict[str, Any], has_content: bool) -> Iterator[str]:
    yield one_line("== " + " | ".join(filter(None, title)))
    if metadata:
        yield one_line(f"metadata: {dumps(metadata)}")
    if not has_content:
        yield "(logged without content)"


def _turn(message: Message) -> Iterator[str]:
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
                yield _labelled("error result" if part.is_error else "result", part.text)
            case _:
                yield _labelled(message.role, f"[{getattr(part, 'kind', part.type)}]")
    for citation in (*citations, *message.sources):
        yield f"source: {wording.citation_label(citation)}"


def _labelled(label: str, text: str) -> str:
    """Further lines are indented, so that content cannot pass for another turn."""
    return f"{label}: " + wording.printable(text).replace("\n", "\n    ")


def clock(seconds: float) -> str:
    try:
        return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))
    except (OverflowError, OSError, ValueError):  # No calendar goes that far.
        return f"{seconds:g}"
