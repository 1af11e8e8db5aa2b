"""`export --format csv`: one row for each call."""

import csv
import unicodedata
from collections.abc import Iterable
from typing import TextIO

from llmevents import Text, ToolCall, ToolResult
from llmevents.cli.audit.calls import Call, LoggedRun, Turn, ending_of, walk
from llmevents.cli.audit.history import since_last_answer
from llmevents.cli.audit.totals import Pricer
from llmevents.cli.audit.transcript import part_label, time_text
from llmevents.jsonvalue import dumps
from llmevents.message import Part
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
        run_id = turn.id if isinstance(turn, LoggedRun) else None
        calls = (entry for _, entry in walk(turn) if isinstance(entry, Call))
        writer.writerows(map(_cell, _row(call, run_id, pricer)) for call in calls)


def _row(call: Call, run_id: str | None, pricer: Pricer) -> list[object]:
    record, reply = pricer.record(call), call.fold.message()
    asked = since_last_answer(call.request.messages) if call.request else ()
    return [
        call.id,
        run_id,
        time_text(call.time),
        round(record.duration, 3) if call.finished and record.duration is not None else None,
        record.provider,
        record.model,
        ending_of(call),
        dumps(reply.complete),
        record.usage.input_tokens,
        record.usage.output_tokens,
        None if record.cost is None else f"{record.cost:f}",
        dumps(call.tags),
        " ".join(part.name for part in reply.parts if isinstance(part, ToolCall)),
        call.content,
        "\n".join(_text(part) for message in asked for part in message.parts),
        reply.text,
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
