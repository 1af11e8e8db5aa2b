"""`export --format csv`: one row for each call."""

import csv
import unicodedata
from collections.abc import Iterable
from typing import TextIO

from llmevents import ModelStep, Part, Text, ToolCall, ToolResult, ToolStep, Turn
from llmevents.audit.report.entries import ending_of, seconds_of
from llmevents.audit.report.history import asked_in, since_last_answer
from llmevents.audit.report.text import approval_text, part_label, time_text
from llmevents.audit.report.totals import Pricer
from llmevents.helpers import dumps
from llmevents.subscribers.wording import one_line, printable, result_text

_COLUMNS = (
    "stream_id,run_id,started,seconds,provider,model,ending,complete,input_tokens,output_tokens,"
    "cost,tags,tools,content,asked,answer,server,operation,outcome,tool_runs,approvals"
)


def write_csv(turns: Iterable[Turn], output: TextIO) -> None:
    # Every cell is quoted, since some spreadsheets split at semicolons and tabs too.
    writer = csv.writer(output, quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writerow(_COLUMNS.split(","))
    pricer = Pricer()
    for turn in turns:
        run_id = turn.id if turn.is_run else None
        for call, tools in _calls_with_tools(turn):
            row = _row(call, run_id, pricer) if call else _row_without_call(turn)
            writer.writerow(map(_cell, [*row, *_tool_cells(tools)]))


def _calls_with_tools(turn: Turn) -> list[tuple[ModelStep | None, list[ToolStep]]]:
    """A tool run that no call asked for goes with the call before it, if there is one."""
    rows: dict[int, tuple[ModelStep | None, list[ToolStep]]] = {}
    latest = None
    for _, step in turn.walk():
        if isinstance(step, ModelStep):
            rows[id(latest := step)] = step, []
        elif isinstance(step, ToolStep):
            call = step.asked_by if id(step.asked_by) in rows and step.asked_by else latest
            rows.setdefault(id(call), (call, []))[1].append(step)
    return list(rows.values())


def _row_without_call(run: Turn) -> list[object]:
    cells = {"run_id": run.id, "started": time_text(run.time), "tags": dumps(run.metadata)}
    cells |= {"content": run.content, "outcome": str(run.outcome)}
    return [cells.get(name) for name in _COLUMNS.split(",")[:-2]]


def _tool_cells(tools: list[ToolStep]) -> list[str]:
    asked = [(tool.call.name, tool.approval) for tool in tools if tool.approval]
    return [
        "\n".join(one_line(f"{tool.call.name}: {ending_of(tool)}") for tool in tools),
        "\n".join(one_line(f"{name}: {approval_text(approval)}") for name, approval in asked),
    ]


def _row(call: ModelStep, run_id: str | None, pricer: Pricer) -> list[object]:
    record, reply = pricer.record(call), call.message
    asked = since_last_answer(asked_in(call))
    hosted = {id(tool): tool.call.name for tool in call.tools.values() if tool.by_provider}.values()
    return [
        call.id,
        run_id,
        time_text(call.time),
        None if (seconds := seconds_of(call)) is None else round(seconds, 3),
        record.provider,
        record.model,
        ending_of(call),
        dumps(reply.complete),
        record.usage.input_tokens,
        record.usage.output_tokens,
        None if record.cost is None else f"{record.cost:f}",
        dumps(call.metadata),
        " ".join([*(part.name for part in reply.parts if isinstance(part, ToolCall)), *hosted]),
        call.content,
        "\n".join(_text(part) for message in asked for part in message.parts),
        "".join(p.text + "\n\n" * p.commentary for p in reply.parts if isinstance(p, Text)),
        call.server,
        call.operation or "chat",
        call.outcome,
    ]


def _text(part: Part) -> str:
    if isinstance(part, ToolResult):
        return result_text(part)
    return part.text if isinstance(part, Text) else part_label(part)


def _cell(value: object) -> object:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    first = unicodedata.normalize("NFKC", text.lstrip()[:1])  # Full-width signs can count too.
    return f"'{text}" if first in ("=", "+", "-", "@") or text[:1] in ("\t", "\n") else text
