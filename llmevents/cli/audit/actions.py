"""What `llmevents audit` does: verify, list, show, replay and stats."""

import sys
from collections import Counter
from pathlib import Path

from llmevents import Bus, Usage, audit
from llmevents.cli.audit.calls import (
    Call,
    Emitted,
    Entry,
    LoggedRun,
    LoggedTool,
    find_stream,
    trees_in,
    walk,
)
from llmevents.cli.audit.progress import ProgressBar
from llmevents.cli.audit.transcript import NESTING, clock, transcript
from llmevents.cli.common import KEY_VARIABLE, print_json
from llmevents.subscribers import ConsoleRenderer, Totals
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
        for root in trees_in(path, bar, brief=True):
            rows = "\n".join(_row(entry, depth) for depth, entry in walk(root))
            bar.clear()
            print(f"{header}\n{rows}" if header else rows)
            header = ""
    if header:
        _note_empty()


def show(path: Path, stream: str | None) -> None:
    number = None
    with ProgressBar() as bar:
        for number, root in enumerate(trees_in(path, bar, find_stream(path, stream, bar))):
            bar.clear()
            print("\n" * bool(number) + "\n".join(transcript(root)))
    if number is None:
        _note_empty()


def replay(path: Path, stream: str | None, speed: float, *, as_json: bool) -> None:
    bus = Bus()
    played: set[str] = set()
    bus.subscribe(lambda event: played.add(event.type))
    with ProgressBar() as bar:
        bus.subscribe(lambda event: bar.clear(), critical=True)
        # It is critical, so that a closed pipe ends the replay.
        bus.subscribe(print_json if as_json else ConsoleRenderer(), critical=True)
        audit.replay(path, bus, find_stream(path, stream, bar), speed, progress=bar)
    if not played:
        _note_empty()


def stats(path: Path) -> None:
    by_model: dict[str, Totals] = {}
    overall, unfinished = Totals(), 0
    runs: Counter[str] = Counter()
    tools: Counter[str] = Counter()
    with ProgressBar() as bar:
        for entry in (each for root in trees_in(path, bar, brief=True) for _, each in walk(root)):
            if isinstance(entry, Call):
                record = entry.record()
                model = one_line(record.model or "-")
                by_model[model] = add_up(by_model.get(model, Totals()), record)
                overall = add_up(overall, record)
                unfinished += not entry.finished
            elif not isinstance(entry, Emitted):
                (runs if isinstance(entry, LoggedRun) else tools)[_ending(entry)] += 1
    width = max(map(len, ["MODEL", *by_model]))
    row = f"{{:{width}}}  {{:>7}}  {{:>7}}  {{:>9}}  {{:>13}}  {{:>13}}  {{:>9}}"
    print(row.format("MODEL", "CALLS", "FAILED", "CANCELLED", "TOKENS IN", "TOKENS OUT", "SECONDS"))
    for model, totals in [*sorted(by_model.items()), ("all", overall)]:
        tokens = totals.usage.input_tokens, totals.usage.output_tokens
        counts = map(_count, (totals.calls, totals.failed, totals.cancelled, *tokens))
        print(row.format(model, *counts, f"{totals.duration:,.1f}"))
    if unfinished:
        print(f"Unfinished, and counted as failed: {unfinished:,}")
    for label, endings in (("Runs", runs), ("Tool runs", tools)):
        if endings:
            each = ", ".join(f"{count:,} {ending}" for ending, count in sorted(endings.items()))
            print(f"{label}: {endings.total():,} ({each})")


def _row(entry: Entry, depth: int) -> str:
    """The tree is drawn in the last column, so that the others stay aligned."""
    id, seconds, usage = "-", None, Usage()
    match entry:
        case Call():
            record = entry.record()
            id, usage, label = record.stream_id, record.usage, record.model or "-"
            seconds = record.duration if entry.finished else None
        case LoggedRun():
            id, usage, label = entry.id, entry.usage(), f"run {entry.name or ''}"
            seconds = entry.duration
        case LoggedTool():
            seconds, label = entry.duration, f"tool {entry.name}"
        case Emitted():
            label = f"event {entry.event.name}"
    return _LIST_ROW.format(
        one_line(id),
        clock(entry.event.time if isinstance(entry, Emitted) else entry.time),
        "-" if seconds is None else f"{seconds:.1f}",
        _count(usage.input_tokens),
        _count(usage.output_tokens),
        "-" if isinstance(entry, Emitted) else _ending(entry),
        NESTING * depth + one_line(label),
    )


def _ending(entry: Call | LoggedRun | LoggedTool) -> str:
    if not isinstance(entry, Call):
        return one_line(entry.end.outcome) if entry.end else "unfinished"
    message = entry.fold.message()
    if not entry.finished:
        return "unfinished"
    return str(message.error.kind if message.error else message.stop_reason)


def _count(count: int | None) -> str:
    return "-" if count is None else f"{count:,}"


def _note_empty() -> None:
    print("The log holds no calls.", file=sys.stderr)
