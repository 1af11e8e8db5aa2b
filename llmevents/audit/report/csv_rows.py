"""`export --format csv`: one row for each call."""

import csv
import unicodedata
from collections.abc import Iterable
from typing import TextIO

from llmevents import ModelStep, Part, Text, ToolCall, ToolResult, Turn
from llmevents.audit.report.entries import calls_of, ending_of, seconds_of
from llmevents.audit.report.history import asked_in, since_last_answer
from llmevents.audit.report.text import part_label, time_text
from llmevents.audit.report.totals import Pricer
from llmevents.helpers import dumps
from llmevents.subscribers.wording import printable, result_text

_COLUMNS = (
    "stream_id,run_id,started,seconds,provider,model,ending,complete,input_tokens,output_tokens,"
    "cost,tags,tools,content,asked,answer,server"
)


def write_csv(turns: Iterable[Turn], output: TextIO) -> None:
    # Every cell is quoted, since some spreadsheets split at semicolons and tabs too.
    writer = csv.writer(output, quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writerow(_COLUMNS.split(","))
    pricer = Pricer()
    for turn in turns:
        run_id = turn.id if turn.is_run else None
        writer.writerows(map(_cell, _row(call, run_id, pricer)) for call in calls_of(turn))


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
