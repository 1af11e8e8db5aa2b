"""One turn as HTML. Whatever comes from the log goes through `escaped`."""

import base64
import hashlib
import html
from collections.abc import Iterator
from typing import Any

from llmevents import File, Image, Message, Text, Thinking, ToolCall, ToolResult, media
from llmevents.cli.audit.calls import Call, Emitted, Entry, LoggedRun, LoggedTool, ending_of
from llmevents.cli.audit.history import History
from llmevents.cli.audit.tags import tag_pairs
from llmevents.cli.audit.transcript import ABSENT, earlier_note, part_label, time_text
from llmevents.jsonvalue import dumps
from llmevents.message import Part
from llmevents.subscribers import wording


def escaped(text: object) -> str:
    return html.escape(wording.printable(str(text)))


def chips(pairs: list[str]) -> str:
    return "".join(f'<bdi class="tag">{escaped(pair)}</bdi> ' for pair in pairs)


def when(seconds: float) -> str:
    return time_text(seconds).replace("T", " ").removesuffix("Z")


def entry_html(entry: Entry, history: History, inherited: dict[str, Any]) -> Iterator[str]:
    match entry:
        case Call():
            yield from _call(entry, history, inherited)
        case LoggedRun():
            yield from _run(entry, history, inherited)
        case LoggedTool():
            yield from _tool(entry, history, inherited)
        case Emitted():
            yield '<div class="event">'
            during = f"during tool {', '.join(map(str, entry.during))}" if entry.during else None
            yield _heading(f"Event {entry.event.name}", when(entry.event.time), during)
            if entry.event.data is not None:
                yield _row("data", dumps(entry.event.data), "code")
            yield "</div>"


def _run(run: LoggedRun, history: History, inherited: dict[str, Any]) -> Iterator[str]:
    yield '<div class="run">'
    tags = tag_pairs(run.tags, inherited)
    yield _heading(f"Run {run.name or ''}", when(run.time), run.id, tags=tags)
    for child in run.children:
        yield from entry_html(child, history, run.tags)
    if mark := wording.run_mark(run.end) if run.end else "Run unfinished":
        yield _note(mark, is_bad=True)
    yield "</div>"


def _tool(tool: LoggedTool, history: History, inherited: dict[str, Any]) -> Iterator[str]:
    yield '<div class="tool">'
    yield _heading(f"Tool {tool.index}: {tool.name}", when(tool.time))
    if tool.call and (tool.call.raw_arguments or tool.call.arguments):
        yield _row("arguments", tool.call.raw_arguments or dumps(tool.call.arguments), "code")
    for child in tool.children:
        yield from entry_html(child, history, inherited)
    if output := "".join(tool.output):
        yield _row("output", output, "code")
    if tool.end:
        history.note_result(tool.end.result)
        yield from _part("tool", tool.end.result)
    seconds = "" if tool.duration is None else f" | {tool.duration:.1f} s"
    yield _note(f"Tool {ending_of(tool)}{seconds}", is_bad=ending_of(tool) != "ok")
    yield "</div>"


def _call(call: Call, history: History, inherited: dict[str, Any]) -> Iterator[str]:
    record, reply, added = call.record(), call.fold.message(), history.added_by(call)
    yield '<div class="call">'
    tags = tag_pairs(call.tags, inherited)
    yield _heading(record.model or "Call", when(call.time), call.server, call.id, tags=tags)
    if added.system:
        yield '<details class="aside"><summary>System prompt</summary>'
        yield f'<div id="{_anchor(call.id)}">'
        yield _row("system", added.system) + "</div></details>"
    notes = [escaped(earlier_note(added.earlier))] if added.earlier else []
    if added.system_as_in:
        notes.append(f'<a href="#{_anchor(added.system_as_in)}">system prompt</a>')
    if notes:
        yield f'<p class="note">{" | ".join(notes)}</p>'
    if call.content == "kept":
        for message in (*added.messages, reply):
            yield from _message(message)
    else:
        yield _note(ABSENT[call.content])
    seconds = record.duration if call.finished else None
    yield _note(wording.closing_line(reply, seconds), is_bad=not reply.complete)
    yield "</div>"


def _message(message: Message) -> Iterator[str]:
    for part in message.parts:
        yield from _part(message.role, part)
    cited = [each for part in message.parts if isinstance(part, Text) for each in part.citations]
    for citation in (*cited, *message.sources):
        yield _row("source", wording.citation_label(citation))


def _part(label: str, part: Part) -> Iterator[str]:
    match part:
        case Text():
            yield _row(label, part.text, {"user": "user", "assistant": ""}.get(label, "code"))
        case Thinking():
            yield _row("thinking", part.text, "thinking")
        case ToolCall():
            text = f"{part.name} {part.raw_arguments or dumps(part.arguments)}"
            yield _row("call" if part.complete else "incomplete call", text, "code")
        case ToolResult():
            for content in part.content:
                yield from _part("error result" if part.is_error else "result", content)
        case Image() | File() if source := _picture(part):
            picture = f'<img alt="A picture" src="{source}">'
            yield f'<div class="row"><b>{label}</b><div>{picture}</div></div>'
        case _:
            yield _row(label, part_label(part))


def _picture(part: Image | File) -> str | None:
    """The bytes decide the type. An address is never loaded, and SVG is not taken for a picture."""
    data = part.data
    if data is None:
        try:
            data, _ = media.read_data_url(part.url or "") or (b"", "")
        except ValueError:
            return None
    media_type = media.type_of_data(data)
    if media.kind_of(media_type) != "image":
        return None
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def _heading(title: str, *facts: str | None, tags: list[str] | None = None) -> str:
    rest = "".join(f"<span>{escaped(fact)}</span> " for fact in facts if fact)
    return f'<p class="head"><b>{escaped(title)}</b> {rest}{chips(tags or [])}</p>'


def _row(label: str, text: str, style: str = "") -> str:
    return f'<div class="row {style}"><b>{label}</b><div dir="auto">{escaped(text)}</div></div>'


def _note(text: str, *, is_bad: bool = False) -> str:
    return f'<p class="note{" bad" * is_bad}">{escaped(text)}</p>'


def _anchor(id: str) -> str:
    return f"system-{hashlib.sha256(id.encode()).hexdigest()[:16]}"
