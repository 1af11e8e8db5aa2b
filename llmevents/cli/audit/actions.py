"""What `llmevents audit` does: list, show, replay, stats and export."""

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from llmevents import Bus, ConfigError, CustomStep, ModelStep, Step, ToolStep, Turn, Usage
from llmevents.audit.discover import holds_records
from llmevents.audit.files import rotated_files
from llmevents.audit.merged import Logs
from llmevents.audit.playback import check_speed, play
from llmevents.audit.report.csv_rows import write_csv
from llmevents.audit.report.entries import ending_of, entries, seconds_of, time_of
from llmevents.audit.report.history import open_history
from llmevents.audit.report.json_lines import write_json_lines
from llmevents.audit.report.text import ABSENT, NESTING, lines_of, tag_pairs, time_text
from llmevents.audit.report.totals import COLUMNS, NO_PRICES, Grouping, Pricer, cells, count_text
from llmevents.audit.selection import Selection
from llmevents.audit.turn_reader import TurnCollector
from llmevents.cli.audit.progress import ProgressBar
from llmevents.cli.common import print_json, private_opener
from llmevents.subscribers import ConsoleRenderer
from llmevents.subscribers.wording import one_line

_POLL = 0.2
_PATIENCE = 60  # A call that asked for tools outside a run is held this long for their results.
_LIST_ROW = "{:32}  {:20}  {:>7}  {:>7}  {:>7}  {:17}  {:24}  {}"
_STATS_ROW = "{:>7}  {:>7}  {:>9}  {:>13}  {:>13}  {:>9}  {:>12}  {:>8}"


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
    with open_history(selection.period[0]) as history:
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
        elif format == "jsonl":
            write_json_lines(turns, output, Pricer())
        else:
            from llmevents.audit.report.page import write_html  # Jinja is slow to import.

            write_html(turns, logs, selection, output)


def follow(logs: Logs, selection: Selection, bar: ProgressBar, path: Path | None) -> None:
    """Export each turn of a live log once it has ended, until the process is stopped."""
    if len(logs.paths) > 1:
        raise ConfigError("--follow takes one log")
    logs.refuse_pipes()
    bar.clear()
    collector, pricer = TurnCollector(), Pricer()
    with contextlib.nullcontext(sys.stdout) if path is None else _create(path, logs) as output:

        def wait() -> None:
            overdue = collector.release_ended(before=time.time() - _PATIENCE)
            write_json_lines(selection.among(overdue), output, pricer)
            output.flush()
            time.sleep(_POLL)

        for logged in logs.follow(wait):
            write_json_lines(selection.among(collector.add(logged)), output, pricer)


def _create(path: Path, logs: Logs) -> TextIO:
    """Open the output file. It gets the log's mode, since it holds the same content."""
    read = [file for log in logs.paths for file in (log, *rotated_files(log)) if file.exists()]
    if path.is_file() and (holds_records(path) or any(map(path.samefile, read))):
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
            label += f" ({entry.operation})" if entry.operation else ""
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
