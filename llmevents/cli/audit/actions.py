"""What `llmevents audit` does: verify, list, show, replay, stats and export."""

import contextlib
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from llmevents import Bus, ConfigError, CustomStep, ModelStep, Step, ToolStep, Turn, Usage, audit
from llmevents.audit.discover import is_log
from llmevents.audit.merged import Logs
from llmevents.audit.playback import check_speed, play
from llmevents.audit.records import rotated_files
from llmevents.audit.report.csv_rows import write_csv
from llmevents.audit.report.entries import ending_of, entries, seconds_of, time_of
from llmevents.audit.report.history import open_history
from llmevents.audit.report.text import ABSENT, NESTING, lines_of, tag_pairs, time_text
from llmevents.audit.report.totals import COLUMNS, NO_PRICES, Grouping, Pricer, cells, count_text
from llmevents.audit.selection import Selection
from llmevents.cli.audit.progress import ProgressBar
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


def list_calls(logs: Logs, selection: Selection, bar: ProgressBar) -> None:
    header = _LIST_ROW.format(
        "STREAM", "STARTED", "SECONDS", "IN", "OUT", "ENDING", "MODEL", "TAGS"
    )
    for root in selection.turns_of(logs, brief=True):
        rows = "\n".join(
            _row(entry, depth, root.metadata if depth else {}) for depth, entry in entries(root)
        )
        bar.clear()
        print(f"{header}\n{rows}" if header else rows)
        header = ""
    if header:
        _note_empty(selection, bar)


def show(logs: Logs, selection: Selection, bar: ProgressBar) -> None:
    number = None
    with open_history() as history:
        for number, root in enumerate(selection.turns_of(logs)):
            bar.clear()
            print("\n" * bool(number) + "\n".join(lines_of(root, history)))
    if number is None:
        _note_empty(selection, bar)


def replay(
    logs: Logs, selection: Selection, bar: ProgressBar, speed: float, *, as_json: bool
) -> None:
    check_speed(speed)
    logs.refuse_pipes()
    bus = Bus()
    played: set[str] = set()
    bus.subscribe(lambda event: played.add(event.type))
    bus.subscribe(lambda event: bar.clear(), critical=True)
    # The printer is critical, so that a closed pipe ends the replay.
    bus.subscribe(print_json if as_json else ConsoleRenderer(), critical=True)
    with selection.events_of(logs) as events:
        play(events(), events(), bus, speed)
        if played:
            return
        if any(logged.content == "erased" for logged in events()):
            bar.clear()
            print("There is nothing to replay: those calls were erased.", file=sys.stderr)
        else:
            _note_empty(selection, bar)


def stats(logs: Logs, selection: Selection, bar: ProgressBar, by: str) -> None:
    grouping, pricer, unfinished = Grouping(by), Pricer(), 0
    runs: Counter[str] = Counter()
    tools: Counter[str] = Counter()
    for entry in (
        each for root in selection.turns_of(logs, brief=True) for _, each in entries(root)
    ):
        if isinstance(entry, ModelStep):
            grouping.add(entry, pricer.record(entry))
            unfinished += entry.is_unfinished
        elif not isinstance(entry, CustomStep):
            (runs if isinstance(entry, Turn) else tools)[one_line(ending_of(entry))] += 1
    bar.clear()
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


def export(
    logs: Logs, selection: Selection, bar: ProgressBar, format: str, path: Path | None
) -> None:
    with contextlib.nullcontext(sys.stdout) if path is None else _create(path, logs) as output:
        turns = _with_bar_cleared(bar, selection.turns_of(logs))
        if format == "csv":
            write_csv(turns, output)
        else:
            from llmevents.audit.report.page import write_html  # Jinja is slow to import.

            write_html(turns, logs, selection.options, output)


def _create(path: Path, logs: Logs) -> TextIO:
    """Open the output file. It gets the log's mode, since it holds the same content."""
    read = [file for log in logs.paths for file in (log, *rotated_files(log)) if file.exists()]
    if path.is_file() and (is_log(path) or any(map(path.samefile, read))):
        raise ConfigError(f"--output {path} would overwrite a log")
    return open(path, "w", encoding="utf-8", newline="", opener=private_opener)


def _with_bar_cleared(bar: ProgressBar, turns: Iterator[Turn]) -> Iterator[Turn]:
    for turn in turns:
        bar.clear()
        yield turn
    bar.clear()


def _row(entry: Step, depth: int, inherited: dict[str, Any]) -> str:
    """Return one row of `list`. The nesting comes after the figures, so that they line up."""
    id, usage, tags = "-", Usage(), []
    match entry:
        case ModelStep():
            usage, label = entry.message.usage, entry.model or entry.message.model or "-"
        case Turn():
            usage, label = entry.usage, f"run {entry.name or ''}"
        case ToolStep():
            label = f"tool {entry.call.name or '-'}"
        case CustomStep():
            label = f"event {entry.name}"
    if isinstance(entry, ModelStep | Turn):
        is_erased = entry.content == "erased"
        id, tags = (
            entry.id,
            [ABSENT["erased"]] if is_erased else tag_pairs(entry.metadata, inherited),
        )
    seconds = None if isinstance(entry, CustomStep) else seconds_of(entry)
    return _LIST_ROW.format(
        one_line(id),
        time_text(time_of(entry)),
        "-" if seconds is None else f"{seconds:.1f}",
        count_text(usage.input_tokens),
        count_text(usage.output_tokens),
        "-" if isinstance(entry, CustomStep) else one_line(ending_of(entry)),
        NESTING * depth + one_line(label),
        one_line(" ".join(tags)),
    ).rstrip()


def _note_empty(selection: Selection, bar: ProgressBar) -> None:
    bar.clear()
    print("No calls match." if selection.options else "The log holds no calls.", file=sys.stderr)
