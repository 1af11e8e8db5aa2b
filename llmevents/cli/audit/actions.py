"""What `llmevents audit` does: verify, list, show, replay and stats."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

from llmevents import Bus, Citation, Message, Text, Thinking, ToolCall, ToolResult, audit
from llmevents.cli.audit.calls import Call, calls_in, find_stream
from llmevents.cli.audit.progress import ProgressBar
from llmevents.cli.common import KEY_VARIABLE, print_json
from llmevents.jsonvalue import dumps
from llmevents.subscribers import CallRecorder, ConsoleRenderer, Totals, wording
from llmevents.subscribers.calls import add_up
from llmevents.subscribers.wording import one_line

_LIST_ROW = "{:32}  {:20}  {:>7}  {:>7}  {:>7}  {:17}  {}"


def verify(path: Path, key: str | None, expect_head: str | None, after: str | None) -> int:
    with ProgressBar() as bar:
        report = audit.verify(path, key, expect_head=expect_head, after=after, progress=bar)
    if not report.ok:
        place = f"{report.bad_file}, line {report.bad_line}" if report.bad_line else path
        print(one_line(f"FAILED: {place}: {report.problem}"))
        print(f"good records before that: {report.records:,}")
        if not report.records and "key" in str(report.problem):
            print(f"The key is read from {KEY_VARIABLE}.")
        return 1
    print(f"ok: {report.records:,} records")
    print(f"head: {report.head}")
    if expect_head:
        grown = expect_head.strip().lower() != report.head
        print(f"expected head: found{', and the log has grown since' if grown else ''}")
    for file, number in report.torn:
        print(one_line(f"torn by a crash: {file}, line {number}"))
    for stream_id in report.unfinished:
        print(f"unfinished stream: {one_line(stream_id)}")
    if report.lost:
        print(f"events that could not be written: {report.lost:,}")
    return 0


def list_calls(path: Path) -> None:
    header = _LIST_ROW.format("STREAM", "STARTED", "SECONDS", "IN", "OUT", "ENDING", "MODEL")
    with ProgressBar() as bar:
        for call in calls_in(path, bar):
            record = call.record()
            row = _LIST_ROW.format(
                one_line(record.stream_id),
                _clock(call.time),
                f"{record.duration:.1f}" if call.finished and record.duration is not None else "-",
                _count(record.usage.input_tokens),
                _count(record.usage.output_tokens),
                _ending(call),
                one_line(record.model or "-"),
            )
            bar.clear()
            print(f"{header}\n{row}" if header else row)
            header = ""
    if header:
        _note_empty()


def show(path: Path, stream: str | None) -> None:
    number = None
    with ProgressBar() as bar:
        for number, call in enumerate(calls_in(path, bar, find_stream(path, stream, bar))):
            bar.clear()
            print("\n" * bool(number) + "\n".join(_transcript(call)))
    if number is None:
        _note_empty()


def replay(path: Path, stream: str | None, speed: float, *, as_json: bool) -> None:
    bus = Bus()
    bus.subscribe(played := CallRecorder())
    with ProgressBar() as bar:
        bus.subscribe(lambda event: bar.clear(), critical=True)
        # It is critical, so that a closed pipe ends the replay.
        bus.subscribe(print_json if as_json else ConsoleRenderer(), critical=True)
        audit.replay(path, bus, find_stream(path, stream, bar), speed, progress=bar)
    if not played.totals:
        _note_empty()


def stats(path: Path) -> None:
    by_model: dict[str, Totals] = {}
    overall, unfinished = Totals(), 0
    with ProgressBar() as bar:
        for call in calls_in(path, bar):
            record = call.record()
            model = one_line(record.model or "-")
            by_model[model] = add_up(by_model.get(model, Totals()), record)
            overall = add_up(overall, record)
            unfinished += not call.finished
    width = max(map(len, ["MODEL", *by_model]))
    row = f"{{:{width}}}  {{:>7}}  {{:>7}}  {{:>9}}  {{:>13}}  {{:>13}}  {{:>9}}"
    print(row.format("MODEL", "CALLS", "FAILED", "CANCELLED", "TOKENS IN", "TOKENS OUT", "SECONDS"))
    for model, totals in [*sorted(by_model.items()), ("all", overall)]:
        tokens = totals.usage.input_tokens, totals.usage.output_tokens
        counts = map(_count, (totals.calls, totals.failed, totals.cancelled, *tokens))
        print(row.format(model, *counts, f"{totals.duration:,.1f}"))
    if unfinished:
        print(f"Unfinished, and counted as failed: {unfinished:,}")


def _transcript(call: Call) -> Iterator[str]:
    record, start = call.record(), call.fold.start
    title = [record.stream_id, _clock(call.time), record.provider, record.model]
    yield one_line("== " + " | ".join(filter(None, title)))
    if record.metadata:
        yield one_line(f"metadata: {dumps(record.metadata)}")
    if not call.has_content:
        yield "(logged without content)"
    if start and start.request:
        if start.request.system:
            yield _labelled("system", start.request.system)
        for message in start.request.messages:
            yield from _turn(message)
    yield from _turn(call.fold.message())
    yield f"[{wording.closing_line(call.fold.message(), record.duration)}]"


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


def _ending(call: Call) -> str:
    message = call.fold.message()
    if not call.finished:
        return "unfinished"
    return str(message.error.kind if message.error else message.stop_reason)


def _clock(seconds: float) -> str:
    try:
        return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))
    except (OverflowError, OSError, ValueError):  # No calendar goes that far.
        return f"{seconds:g}"


def _count(count: int | None) -> str:
    return "-" if count is None else f"{count:,}"


def _note_empty() -> None:
    print("The log holds no calls.", file=sys.stderr)
