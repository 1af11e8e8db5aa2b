"""`export --format html`: one page, with no script and nothing to fetch.

The totals come first on the page but are known last, and a conversation's turns are spread over the
log. So each turn is written to a temporary database, and the page is put together from there.
"""

import sqlite3
from collections.abc import Iterable, Iterator
from typing import TextIO

from llmevents.cli.audit.calls import Call, LoggedTool, Turn, has_failed, walk
from llmevents.cli.audit.history import open_history, since_last_answer
from llmevents.cli.audit.html_chart import chart
from llmevents.cli.audit.html_style import STYLE
from llmevents.cli.audit.html_turns import chips, entry_html, escaped, when
from llmevents.cli.audit.logs import Logs
from llmevents.cli.audit.scratch import scratch
from llmevents.cli.audit.tags import tag_pairs
from llmevents.cli.audit.totals import COLUMNS, NO_PRICES, Grouping, Pricer, cells, count_text
from llmevents.cli.audit.transcript import ABSENT

# The policy is a second defence: even markup that escaped could run nothing and fetch nothing.
_HEAD = f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'; form-action 'none'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Audit report</title><style>{STYLE}</style></head><body><h1>Audit report</h1>"""
_TURNS = (
    "turns (conversation, place, time, calls, tools, failed, title, html, "
    "PRIMARY KEY (conversation, place))"
)


def write_html(turns: Iterable[Turn], logs: Logs, options: Iterable[str], output: TextIO) -> None:
    days, models, pricer = Grouping("day"), Grouping("model"), Pricer()
    with scratch(_TURNS) as database, open_history() as history:
        for place, turn in enumerate(turns):
            entries = [entry for _, entry in walk(turn)]
            calls = [entry for entry in entries if isinstance(entry, Call)]
            for call in calls:
                record = pricer.record(call)
                days.add(call, record)
                models.add(call, record)
            conversation = history.enter_conversation(turn)
            tools = sum(isinstance(entry, LoggedTool) for entry in entries)
            counts = len(calls), tools, any(map(has_failed, entries))
            texts = _title(turn, calls), "".join(entry_html(turn, history, {}))
            row = conversation, place, turn.time, *counts, *texts
            database.execute("INSERT INTO turns VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
        logs.bar.clear()
        sections = (
            [_HEAD, _note(f"Times are UTC. Selection: {' '.join(options) or 'every call'}.")],
            _chains(logs),
            _totals(days, pricer),
            _charts(days),
            ["<details><summary>Figures by day</summary>", *_table(days), "</details>"],
            ["<h2>Models</h2>", *_table(models), "<h2>Conversations</h2>"],
            _conversations(database),
            ["</body></html>"],
        )
        for section in sections:
            output.writelines(f"{_as_ascii(piece)}\n" for piece in section)


def _as_ascii(markup: str) -> str:
    """Character references keep the text whole, whatever the encoding of standard output is."""
    return markup.encode("ascii", "xmlcharrefreplace").decode()


def _chains(logs: Logs) -> Iterator[str]:
    states = {chain.state for chain in logs.chains}
    if "broken" in states or logs.damaged:
        style, verdict = "broken", "The chain is broken. What follows may be changed or incomplete."
    elif "not checked" in states:
        style, verdict = "unsure", "The chain was not checked."
    else:
        style, verdict = "", "The chain verified."
    is_open = style or len(logs.chains) <= 4
    yield f'<details class="chain {style}"{" open" if is_open else ""}><summary>{verdict}</summary>'
    for chain in logs.chains:
        yield _note(f"{chain.path}: {chain.state}: {chain.detail}")
    if logs.damaged:
        yield _note(f"Damaged lines that were skipped: {logs.damaged:,}")
    yield "</details>"


def _totals(days: Grouping, pricer: Pricer) -> Iterator[str]:
    figures = dict(zip(COLUMNS, cells(days.overall), strict=True))
    if (cost := days.overall.known_cost) and cost >= 1:
        figures["Cost"] = f"${cost:,.2f}"
    yield '<dl class="totals">'
    for name in ("Calls", "Failed", "Cancelled", "Tokens in", "Tokens out", "Cost"):
        yield f"<div><dt>{name}</dt><dd>{escaped(figures[name])}</dd></div>"
    yield "</dl>"
    if unpriced := days.overall.unpriced:
        advice = "" if pricer.has_prices else f" {NO_PRICES}"
        yield _note(
            f"The cost leaves out {_counted(unpriced, 'call')} with no known price.{advice}"
        )


def _charts(days: Grouping) -> Iterator[str]:
    calls = {day: float(totals.calls) for day, totals in days.groups.items()}
    costs = {day: float(totals.known_cost or 0) for day, totals in days.groups.items()}
    yield '<div class="charts">'
    yield from chart("Calls by day", calls, lambda count: count_text(round(count)))
    yield from chart("Cost by day", costs, lambda x: f"${x:,.2f}" if x >= 0.01 else f"${x:.2g}")
    yield "</div>"


def _table(grouping: Grouping) -> Iterator[str]:
    names = "".join(f"<th>{name}</th>" for name in (grouping.by.capitalize(), *COLUMNS))
    yield f'<div class="table"><table><tr>{names}</tr>'
    for name, totals in sorted(grouping.groups.items()):
        yield f"<tr>{''.join(f'<td>{escaped(cell)}</td>' for cell in (name, *cells(totals)))}</tr>"
    yield "</table></div>"


def _conversations(database: sqlite3.Connection) -> Iterator[str]:
    # With `min`, SQLite takes the title from the row that has the earliest time.
    summaries = database.execute(
        "SELECT conversation, min(time), title, sum(calls), sum(tools), sum(failed) FROM turns "
        "GROUP BY conversation ORDER BY conversation"
    )
    number = None
    for number, time, title, calls, tools, failed in summaries:
        counts = _counted(calls, "call") + (f", {_counted(tools, 'tool run')}" if tools else "")
        failures = f'<span class="bad">{failed:,} failed</span>, ' if failed else ""
        yield f'<details class="conversation"><summary><span class="note">{when(time)}</span>'
        yield f'{title}<span class="note">{failures}{counts}</span></summary><div>'
        query = "SELECT html FROM turns WHERE conversation = ? ORDER BY place"
        yield from (markup for (markup,) in database.execute(query, (number,)))
        yield "</div></details>"
    if number is None:
        yield _note("There are none.")


def _title(turn: Turn, calls: list[Call]) -> str:
    asked = since_last_answer(calls[0].request.messages) if calls and calls[0].request else ()
    question = next((message.text for message in asked if message.role == "user"), "")
    text = ABSENT.get(turn.content) or question[:160] or turn.id
    tags = f"<span>{chips(tag_pairs(turn.tags))}</span>"
    return f'<span class="first"><bdi>{escaped(text)}</bdi>{tags}</span>'


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _note(text: str) -> str:
    return f'<p class="note">{escaped(text)}</p>'
