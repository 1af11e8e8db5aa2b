"""`export --format html`: one page, with no script and nothing to fetch.

The totals come first on the page but are known last, and a conversation's turns are spread over the
log. So each turn is written to a temporary database, and the page is put together from there.
"""

import base64
import hashlib
from collections.abc import Iterable
from typing import Any, TextIO

import jinja2

from llmevents import File, Image, ModelStep, Part, ToolStep, Turn
from llmevents.audit.merged import Logs
from llmevents.audit.report import text, totals
from llmevents.audit.report.chart import Chart
from llmevents.audit.report.entries import (
    calls_of,
    children,
    entries,
    has_failed,
    seconds_of,
    time_of,
)
from llmevents.audit.report.history import asked_in, open_history, since_last_answer
from llmevents.audit.scratch import scratch
from llmevents.helpers import dumps, media
from llmevents.subscribers import wording

_TURNS = (
    "turns (conversation, place, time, calls, tools, failed, title, html, "
    "PRIMARY KEY (conversation, place))"
)
# With `min`, SQLite takes the title from the row that has the earliest time.
_CONVERSATIONS = (
    "SELECT conversation, min(time), title, sum(calls), sum(tools), sum(failed) FROM turns "
    "GROUP BY conversation ORDER BY conversation"
)
_TURNS_OF = "SELECT html FROM turns WHERE conversation = ? ORDER BY place"


def write_html(turns: Iterable[Turn], logs: Logs, options: Iterable[str], output: TextIO) -> None:
    days, models, pricer = totals.Grouping("day"), totals.Grouping("model"), totals.Pricer()
    templates = _templates()
    macros: Any = templates.get_template("turn.html").module
    with scratch(_TURNS) as database, open_history() as history:
        for place, turn in enumerate(turns):
            steps, calls = [step for _, step in entries(turn)], calls_of(turn)
            for call in calls:
                record = pricer.record(call)
                days.add(call, record)
                models.add(call, record)
            conversation = history.enter_conversation(turn)
            tools = sum(isinstance(step, ToolStep) for step in steps)
            counts = len(calls), tools, any(map(has_failed, steps))
            title = macros.title(_title(turn, calls), text.tag_pairs(turn.metadata))
            texts = str(title), str(macros.show_turn(turn, history, {}))
            row = conversation, place, turn.time, *counts, *texts
            database.execute("INSERT INTO turns VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
        pieces = templates.get_template("page.html").generate(
            logs=logs,
            options=options,
            days=days,
            models=models,
            has_prices=pricer.has_prices,
            figures=_figures(days),
            charts=_charts(days),
            conversations=database.execute(_CONVERSATIONS),
            turns_of=lambda number: database.execute(_TURNS_OF, (number,)),
        )
        # Character references keep the text whole, whatever the encoding of standard output is.
        output.writelines(piece.encode("ascii", "xmlcharrefreplace").decode() for piece in pieces)


def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=lambda value: wording.printable(value) if type(value) is str else value,
        extensions=["jinja2.ext.do"],
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    for name, cls in (("model_step", ModelStep), ("tool_step", ToolStep), ("turn", Turn)):
        templates.tests[name] = cls.__instancecheck__
    functions: list[Any] = [children, dumps, seconds_of, time_of, totals.cells, text.during_note]
    functions += [text.earlier_note, text.logged_result, text.part_label, text.run_mark]
    functions += [text.tag_pairs, text.tool_ending, text.approval_text]
    templates.globals |= {function.__name__: function for function in functions}
    templates.globals |= {"wording": wording, "when": _when, "picture": _picture, "anchor": _anchor}
    templates.globals |= {
        "ABSENT": text.ABSENT,
        "COLUMNS": totals.COLUMNS,
        "NO_PRICES": totals.NO_PRICES,
    }
    return templates


def _figures(days: totals.Grouping) -> dict[str, str]:
    figures = dict(zip(totals.COLUMNS, totals.cells(days.overall), strict=True))
    if (cost := days.overall.known_cost) and cost >= 1:
        figures["Cost"] = f"${cost:,.2f}"
    return figures


def _charts(days: totals.Grouping) -> list[Chart]:
    calls = {day: float(each.calls) for day, each in days.groups.items()}
    costs = {day: float(each.known_cost or 0) for day, each in days.groups.items()}
    return [
        Chart("Calls by day", calls, lambda count: totals.count_text(round(count))),
        Chart("Cost by day", costs, lambda x: f"${x:,.2f}" if x >= 0.01 else f"${x:.2g}"),
    ]


def _title(turn: Turn, calls: list[ModelStep]) -> str:
    asked = since_last_answer(asked_in(calls[0])) if calls else ()
    question = next((message.text for message in asked if message.role == "user"), "")
    return text.ABSENT.get(turn.content) or question[:160] or turn.id


def _when(seconds: float) -> str:
    return text.time_text(seconds).replace("T", " ").removesuffix("Z")


def _picture(part: Part) -> str | None:
    """The bytes decide the type. An address is never loaded, and SVG is not taken for a picture."""
    if not isinstance(part, Image | File):
        return None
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


def _anchor(id: str) -> str:
    return f"system-{hashlib.sha256(id.encode()).hexdigest()[:16]}"
