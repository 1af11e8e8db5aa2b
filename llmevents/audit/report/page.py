"""`export --format html`: one page, with no script and nothing to fetch.

The totals come first on the page but are known last, and a conversation's turns are spread over the
log. So each turn is written to a temporary database, and the page is put together from there.
"""

import base64
import hashlib
import json
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable
from decimal import Decimal
from typing import Any, TextIO

import jinja2

from llmevents import File, Image, ModelStep, Part, ToolStep, Turn
from llmevents.audit.merged import Logs
from llmevents.audit.report import text, totals
from llmevents.audit.report.chart import Chart
from llmevents.audit.report.entries import (
    calls_of,
    children,
    ending_of,
    flags_of,
    seconds_of,
    time_of,
)
from llmevents.audit.report.history import asked_in, open_history, since_last_answer
from llmevents.audit.scratch import scratch
from llmevents.audit.selection import Selection
from llmevents.helpers import dumps, media
from llmevents.subscribers import Totals, wording

_TURNS = "turns (row, place, html, PRIMARY KEY (row, place))"
_ROWS = (
    "CREATE TABLE rows (conversation, day, time, title, counts, cost, UNIQUE (conversation, day))"
)
_ROW = "SELECT rowid, counts, cost FROM rows WHERE conversation = ? AND day = ?"
_ALL_ROWS = "SELECT rowid, time, title, counts, cost FROM rows ORDER BY time, rowid"
_TURNS_OF = "SELECT html FROM turns WHERE row = ? ORDER BY place"


class _Summary:
    """The figures at the top of the page."""

    def __init__(self) -> None:
        self.pricer = totals.Pricer()
        self.days, self.models, self.users = map(totals.Grouping, ("day", "model", "user"))
        self.flags: Counter[str] = Counter()
        self.tools: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def add(self, turn: Turn) -> tuple[Counter[str], Decimal | None]:
        """Return the turn's own counts, and its known cost."""
        own = Totals()
        for call in calls_of(turn):
            own = own.plus(record := self.pricer.record(call))
            for grouping in (self.days, self.models, self.users):
                grouping.add(call, record)
        tools = [step for _, step in turn.walk() if isinstance(step, ToolStep)]
        for tool in tools:
            self.tools[tool.call.name or "-"].update([ending_of(tool)])
            self.tools[tool.call.name or "-"]["asked for approval"] += tool.approval is not None
        self.flags += (flags := flags_of(turn))
        runs = sum(tool.index is not None for tool in tools)
        return flags + Counter({"call": own.calls, "tool run": runs}), own.known_cost


def write_html(turns: Iterable[Turn], logs: Logs, selection: Selection, output: TextIO) -> None:
    summary, templates = _Summary(), _templates()
    macros: Any = templates.get_template("turn.html").module
    with scratch(_TURNS) as database, open_history(selection.period[0]) as history:
        database.execute(_ROWS)
        for place, turn in enumerate(turns):
            counts, cost = summary.add(turn)
            key = history.enter_conversation(turn), _when(turn.time)[:10]
            tags = [] if turn.content == "erased" else text.tag_pairs(turn.metadata)
            title = macros.title(_title(turn, calls_of(turn)), tags)
            new = *key, turn.time, str(title), "{}", None
            database.execute("INSERT OR IGNORE INTO rows VALUES (?, ?, ?, ?, ?, ?)", new)
            row = _add_to_row(database, key, counts, cost)
            markup = str(macros.whole_turn(turn, history, counts, cost))
            database.execute("INSERT INTO turns VALUES (?, ?, ?)", (row, place, markup))
        erasures = sorted((e for c in logs.chains for e in c.erasures), key=lambda e: e.time)
        pieces = templates.get_template("page.html").generate(
            logs=logs,
            options=selection.options,
            summary=summary,
            erasures=erasures,
            figures=_figures(summary, len(erasures)),
            charts=_charts(summary.days),
            rows=(
                (number, time, title, json.loads(counts), cost and Decimal(cost))
                for number, time, title, counts, cost in database.execute(_ALL_ROWS)
            ),
            turns_of=lambda number: database.execute(_TURNS_OF, (number,)),
        )
        # Character references keep the text whole, whatever the encoding of standard output is.
        output.writelines(piece.encode("ascii", "xmlcharrefreplace").decode() for piece in pieces)


def _add_to_row(
    database: sqlite3.Connection, key: tuple[int, str], counts: Counter[str], cost: Decimal | None
) -> int:
    """A conversation has a row for each of its days."""
    number, earlier_counts, total = database.execute(_ROW, key).fetchone()
    total = total if cost is None else str(Decimal(total or 0) + cost)
    values = json.dumps(counts + Counter(json.loads(earlier_counts))), total, number
    database.execute("UPDATE rows SET counts = ?, cost = ? WHERE rowid = ?", values)
    return int(number)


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
    functions += [text.tag_pairs, text.tool_ending, text.approval_text, text.older_note]
    templates.globals |= {function.__name__: function for function in functions}
    templates.globals |= {"wording": wording, "when": _when, "picture": _picture, "anchor": _anchor}
    templates.globals |= {
        "ABSENT": text.ABSENT,
        "COLUMNS": totals.COLUMNS,
        "NO_PRICES": totals.NO_PRICES,
    }
    return templates


def _figures(summary: _Summary, erasures: int) -> dict[str, str]:
    overall = summary.days.overall
    figures = dict(zip(totals.COLUMNS, totals.cells(overall), strict=True))
    if (cost := overall.known_cost) and cost >= 1:
        figures["Cost"] = f"${cost:,.2f}"
    names = {"Cut answers": "cut answer", "Retries": "retry", "Denied tools": "denied tool"}
    figures |= {name: f"{summary.flags[flag]:,}" for name, flag in names.items()}
    return figures | {"Erasures": f"{erasures:,}"}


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
    operation = calls[0].operation if calls else None
    return text.ABSENT.get(turn.content) or question[:160] or operation or turn.id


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
