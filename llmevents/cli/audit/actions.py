"""What `llmevents audit` does: verify, list, show, replay, stats and export."""

import contextlib
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from llmevents import Bus, ConfigError, Usage, audit
from llmevents.audit.records import rotated_files
from llmevents.audit.replaying import check_speed, play
from llmevents.cli.audit.calls import (
    Call,
    Emitted,
    Entry,
    LoggedRun,
    LoggedTool,
    Turn,
    ending_of,
    trees_in,
    walk,
)
from llmevents.cli.audit.export_csv import write_csv
from llmevents.cli.audit.export_html import write_html
from llmevents.cli.audit.finding import is_log
from llmevents.cli.audit.history import open_history
from llmevents.cli.audit.logs import Logs
from llmevents.cli.audit.progress import ProgressBar
from llmevents.cli.audit.selection import Selection
from llmevents.cli.audit.tags import tag_pairs
from llmevents.cli.audit.totals import COLUMNS, NO_PRICES, Grouping, Pricer, cells, count_text
from llmevents.cli.audit.transcript import ABSENT, NESTING, time_text, transcript
from llmevents.cli.common import KEY_VARIABLE, print_json, private_opener
from llmevents.subscribers import ConsoleRenderer
from llmevents.subscribers.wording import one_line

_LIST_ROW = "{:32}  {:20}  {:>7}  {:>7}  {:>7}  {:17}  {:24}  {}"
_STATS_ROW = "{:>7}  {:>7}  {:>9}  {:>13}  {:>13}  {:>9}  {:>12}  {:>8}"


def verify_all(
    paths: list[Path], key: str | None, expect_head: str | None, after: str | None
) -> int:
    if len(paths) == 1:
        return verify(paths[0], key, expect_head, after)
    if expect_head is not None or after is not None:
        raise ConfigError("each log has its own head: give --expect-head and --after one log")
    failed = 0
    for path in paths:
        print(one_line(f"== {path}"))
        failed += verify(path, key, None, None)
    print(f"FAILED: {failed:,} of {len(paths):,} logs" if failed else f"ok: {len(paths):,} logs")
    return int(failed > 0)


def verify(path: Path, key: str | None, expect_head: str | None, after: str | None) -> int:
    with ProgressBar() as bar:
        report = audit.verify(path, key, expect_head=expect_head, after=after, progress=bar)
    if not report.intact:
        place = f"{report.bad_file}, line {report.bad_line}" if report.bad_line else path
        print(one_line(f"FAILED: {place}: {report.problem}"))
        print(f"good records before that: {report.records:,}")
        if not report.records and "key" in str(report.problem):
            print(f"The key is read from {KEY_VARIABLE}.")
        return 1
    if report.lost:
        print(one_line(f"FAILED: {path}: {report.problem}"))
    print(f"{'intact' if report.lost else 'ok'}: {report.records:,} records")
    print(f"head: {report.head}")
    if expect_head:
        grown = expect_head.strip().lower() != report.head
        print(f"expected head: found{', and the log has grown since' if grown else ''}")
    for file, number in report.torn:
        print(one_line(f"torn by a crash: {file}, line {number}"))
    runs = set(report.unfinished_runs)
    for stream_id in report.unfinished:
        kind = "run" if stream_id in runs else "stream"
        print(f"unfinished {kind}: {one_line(stream_id)}")
    if report.erased:
        print(f"calls and runs erased: {report.erased:,}")
    if report.erasure_unfinished:
        print("an erasure was not finished: run it again")
    if report.pruned:
        print(f"records pruned: {report.pruned:,}")
    return int(not report.ok)


def list_calls(logs: Logs, selection: Selection) -> None:
    header = _LIST_ROW.format(
        "STREAM", "STARTED", "SECONDS", "IN", "OUT", "ENDING", "MODEL", "TAGS"
    )
    for root in _turns(logs, selection, brief=True):
        rows = "\n".join(
            _row(entry, depth, root.tags if depth else {}) for depth, entry in walk(root)
        )
        logs.bar.clear()
        print(f"{header}\n{rows}" if header else rows)
        header = ""
    if header:
        _note_empty(logs, selection)


def show(logs: Logs, selection: Selection) -> None:
    number = None
    with open_history() as history:
        for number, root in enumerate(_turns(logs, selection)):
            logs.bar.clear()
            print("\n" * bool(number) + "\n".join(transcript(root, history)))
    if number is None:
        _note_empty(logs, selection)


def replay(logs: Logs, selection: Selection, speed: float, *, as_json: bool) -> None:
    check_speed(speed)
    logs.refuse_pipes()
    bus = Bus()
    played: set[str] = set()
    bus.subscribe(lambda event: played.add(event.type))
    bus.subscribe(lambda event: logs.bar.clear(), critical=True)
    # The printer is critical, so that a closed pipe ends the replay.
    bus.subscribe(print_json if as_json else ConsoleRenderer(), critical=True)
    with selection.events_of(logs) as events:
        play(events(), events(), bus, speed)
        if played:
            return
        if any(logged.content == "erased" for logged in events()):
            logs.bar.clear()
            print("There is nothing to replay: those calls were erased.", file=sys.stderr)
        else:
            _note_empty(logs, selection)


def stats(logs: Logs, selection: Selection, by: str) -> None:
    grouping, pricer, unfinished = Grouping(by), Pricer(), 0
    runs: Counter[str] = Counter()
    tools: Counter[str] = Counter()
    for entry in (each for root in _turns(logs, selection, brief=True) for _, each in walk(root)):
        if isinstance(entry, Call):
            grouping.add(entry, pricer.record(entry))
            unfinished += not entry.finished
        elif not isinstance(entry, Emitted):
            (runs if isinstance(entry, LoggedRun) else tools)[one_line(ending_of(entry))] += 1
    logs.bar.clear()
    groups = [*sorted(grouping.groups.items()), ("all", grouping.overall)]
    rows = [(one_line(by.removeprefix("tag:").upper()), [name.upper() for name in COLUMNS])]
    rows += [(one_line(name), cells(totals)) for name, totals in groups]
    width = max(len(name) for name, _ in rows)
    for name, row in rows:
        print(f"{name:{width}}  {_STATS_ROW.format(*row)}")
    if unfinished:
        print(f"Unfinished, and counted as failed: {unfinished:,}")
    for label, endings in (("Runs", runs), ("Tool runs", tools)):
        if endings:
            each = ", ".join(f"{count:,} {ending}" for ending, count in sorted(endings.items()))
            print(f"{label}: {endings.total():,} ({each})")
    if grouping.overall.unpriced and not pricer.has_prices:
        print(NO_PRICES, file=sys.stderr)


def export(logs: Logs, selection: Selection, format: str, path: Path | None) -> None:
    with contextlib.nullcontext(sys.stdout) if path is None else _create(path, logs) as output:
        if format == "csv":
            write_csv(_with_bar_cleared(logs, _turns(logs, selection)), output)
        else:
            write_html(_turns(logs, selection), logs, selection.options, output)


def _create(path: Path, logs: Logs) -> TextIO:
    """Open the output file. It gets the log's mode, since it holds the same content."""
    read = [file for log in logs.paths for file in (log, *rotated_files(log)) if file.exists()]
    if path.is_file() and (is_log(path) or any(map(path.samefile, read))):
        raise ConfigError(f"--output {path} would overwrite a log")
    return open(path, "w", encoding="utf-8", newline="", opener=private_opener)


def _with_bar_cleared(logs: Logs, turns: Iterator[Turn]) -> Iterator[Turn]:
    for turn in turns:
        logs.bar.clear()
        yield turn


def _turns(logs: Logs, selection: Selection, *, brief: bool = False) -> Iterator[Turn]:
    return selection.choose(trees_in(logs.events(), brief=brief))


def _row(entry: Entry, depth: int, inherited: dict[str, Any]) -> str:
    """Return one row of `list`. The nesting comes after the figures, so that they line up."""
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
    tags = tag_pairs(entry.tags, inherited) if isinstance(entry, Turn) else []
    if isinstance(entry, Turn) and entry.content == "erased":
        tags = [ABSENT["erased"]]
    return _LIST_ROW.format(
        one_line(id),
        time_text(entry.event.time if isinstance(entry, Emitted) else entry.time),
        "-" if seconds is None else f"{seconds:.1f}",
        count_text(usage.input_tokens),
        count_text(usage.output_tokens),
        "-" if isinstance(entry, Emitted) else one_line(ending_of(entry)),
        NESTING * depth + one_line(label),
        one_line(" ".join(tags)),
    ).rstrip()


def _note_empty(logs: Logs, selection: Selection) -> None:
    logs.bar.clear()
    print("No calls match." if selection.options else "The log holds no calls.", file=sys.stderr)
