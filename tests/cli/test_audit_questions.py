"""The commands of `llmevents audit` over several logs: filters, repeats, damage and reports."""

import csv
import io
import json
import os
import re
import runpy
import shlex
import sys
from decimal import Decimal
from html.parser import HTMLParser

import attrs
import pytest
from audit_helpers import events_of, replayed, rich_events, turn_events, write
from helpers import ROOT, run_python

from llmevents import Image, Message, Request, Run, ToolCall, event_from_dict
from llmevents.audit import AuditError, read, replay
from llmevents.cli import main
from llmevents.testing import Reply, check_grammar

SHOP = runpy.run_path(str(ROOT / "benchmarks/audit_commands.py"))
READERS = ["list", "show", "stats", "replay --speed inf", "export", "export --format csv"]


@pytest.fixture
def audit(capsys, monkeypatch, tmp_path):
    """Runs a command in `tmp_path`, and returns its output. `audit.err` is its standard error."""
    monkeypatch.delenv("LLMEVENTS_AUDIT_KEY", raising=False)
    monkeypatch.chdir(tmp_path)

    def run(words, status=0):
        assert main(["audit", *shlex.split(words)]) == status
        out, run.err = capsys.readouterr()
        return out

    return run


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop") / "logs"
    SHOP["write_log"](folder, 100, max_bytes=20_000)
    assert len(list(folder.iterdir())) > 4
    return folder.as_posix()


def call(id, time=0.0, asked=("Hi",), answer="Hello", system=None, **tags):
    """`asked` has the user's and the model's messages in turn."""
    roles = [Message.user, Message.assistant] * len(asked)
    messages = [role(content) for role, content in zip(roles, asked, strict=False)]
    start, *rest = events_of(Reply(answer).stream(stream_id=id, metadata=tags))
    start = attrs.evolve(start, request=Request(model="m", messages=messages, system=system))
    return [attrs.evolve(event, time=time + event.seq / 100) for event in (start, *rest)]


def ids(listing):
    return [row.split()[0] for row in listing.splitlines()[1:] if not row.startswith("-")]


def rows(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def events(lines):
    if found := [event_from_dict(json.loads(line)) for line in lines.splitlines()]:
        check_grammar(found)
    return found


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_the_auditors_questions(audit, shop):
    table = rows(audit(f"export {shop} --format csv"))
    theirs = [row for row in table if "u-17" in row["tags"]]
    day = theirs[0]["started"][:10]
    shown = audit(f"show {shop} --where user=u-17 --since {day} --until {day}")
    assert re.findall(r"user: .*?(\d+)", shown) == ["1017"] * 4 and audit.err == ""
    shown = audit(f"show {shop} --tool refund")
    assert re.findall(r'"by": ?"staff-(\d)', shown) == list("01201") and "track" not in shown
    by_user = {row.split()[0]: row.split() for row in audit(f"stats {shop} --by user").splitlines()}
    assert by_user["u-17"][-2] == f"${sum(Decimal(row['cost']) for row in theirs):.4f}"
    assert (len(table), by_user["all"][1:3], by_user["all"][-1]) == (100, ["100", "2"], "2")
    assert day in audit(f"stats {shop} --by day")


@pytest.mark.parametrize(
    ("options", "calls"),
    [("--failed", 2), ("--tool refund --where user=u-4", 2), ("--until 2026-02-28", 0)],
)
def test_every_command_takes_the_same_calls(audit, shop, options, calls):
    chosen = [row["stream_id"] for row in rows(audit(f"export {shop} --format csv {options}"))]
    played = events(audit(f"replay {shop} --json --speed inf {options}"))
    assert [e.stream_id for e in played if e.type == "message_end"] == chosen
    assert len(chosen) == calls and (calls or audit.err == "No calls match.\n")
    assert re.search(rf"^all +{calls} ", audit(f"stats {shop} {options}"), re.M)
    for action in ("list", "show", "export"):
        printed = audit(f"{action} {shop} {options}")
        assert all(id in printed for id in chosen) and "000001-0" not in printed


def test_tags_and_dates(audit):
    write(
        "a", call("a", 86399, n=1, who="x y") + call("b", 86400, n="1", day=True) + call("c", 9e4)
    )
    assert 'n=1 who="x y"' in audit("list a")
    for options, wanted in {
        "--where n=1": "ab",
        "--where n=1 --where day=true": "b",
        "--where 'who=x y' --where who=z": "a",
        "--until 1970-01-01": "a",
        "--since 1970-01-02 --until 1970-01-02T01:00": "b",
        "--since 1970-01-02T02:00+01:00": "c",
    }.items():
        assert ids(audit(f"list a {options}")) == list(wanted)
    assert "\ntrue " in audit("stats a --by tag:day")
    for options, advice in {
        "--since yesterday": "such as 2026-03-14",
        "--until 14/03/2026": "such as 2026-03-14",
        "--where u-17": "such as user=u-17",
        "--since 2026-03-15 --until 2026-03-14": "is not before",
    }.items():
        assert audit(f"list a {options}", status=2) == "" and advice in audit.err


def test_a_tag_that_only_a_child_has(audit, bus):
    bus.subscribe((log := []).append)
    with Run("batch", bus=bus, run_id="batch", metadata={"user": "a"}):
        Reply(ToolCall("c", "f")).stream(stream_id="one").run()
        Reply("x").stream(stream_id="two", metadata={"user": "b"}).run()
    write("log", log)
    for user, wanted in (("a", ["batch", "one"]), ("b", ["two"])):
        assert ids(audit(f"list log --where user={user}")) == wanted
        for reader in (read, replayed):
            found = reader("log", where={"user": user})
            assert list(dict.fromkeys(event.stream_id for event in found)) == wanted
    assert ids(audit("list log --where user=a --tool f")) == ["batch", "one"]
    replay("log", bus, "two", where=lambda tags: False)
    assert log == list(read("log"))
    with pytest.raises(AuditError, match="no stream"):
        replayed("log", "three", where={})


def test_several_logs_and_folders(audit, tmp_path):
    (tmp_path / "logs").mkdir()
    assert audit("list logs", status=1) == "" and "no audit logs" in audit.err
    write("logs/1.jsonl", call("a", 1) + call("c", 3), max_bytes=500)
    write("logs/2.log", call("b", 2))
    (tmp_path / "logs/notes.txt").write_text("notes")
    every_file = " ".join(f"logs/{path.name}" for path in tmp_path.glob("logs/[12]*"))
    for paths in ("logs", "logs/2.log logs/1.jsonl logs", every_file):
        assert ids(audit(f"list {paths}")) == list("abc") and audit.err == ""
        assert audit(f"show {paths}").count("== ") == 3
        assert audit(f"show {paths} b").count("== ") == 1
    (tmp_path / "copy").write_bytes((tmp_path / "logs/2.log").read_bytes())
    (tmp_path / "b").write_text("This file only has the name of a stream.")
    assert [audit(f"show logs {last}").count("== ") for last in ("copy", "b")] == [3, 1]
    audit("export logs --output copy", status=2)
    assert audit("verify logs").endswith("ok: 2 logs\n")
    audit(f"verify logs --expect-head {'0' * 64}", status=2)
    (tmp_path / "logs/2.log").write_text("notes\n")
    assert audit("verify logs", status=1).endswith("FAILED: 1 of 2 logs\n")


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on open files")
def test_more_logs_than_may_be_open(tmp_path):
    for number in range(40):
        write(tmp_path / f"{number}.jsonl", call(str(number), number))
    code = "import resource, sys, llmevents.cli as c; resource.setrlimit(resource.RLIMIT_NOFILE, "
    done = run_python("-c", code + "(20, 20)); c.main(sys.argv[1:])", "audit", "list", tmp_path)
    assert ids(done.stdout) == list(map(str, range(40))), done.stderr


@pytest.mark.parametrize("how", ["again", "each event", "cut, then whole", "tail", "two logs"])
def test_a_repeated_stream_counts_once(audit, how):
    turn = turn_events()
    write("once", turn)
    repeated = {
        "again": turn * 2,
        "each event": [event for event in turn for _ in range(2)],
        "cut, then whole": turn[:-9] + turn,
        "tail": turn + turn[-9:],
    }
    write("a", repeated.get(how, turn[:-9]))
    write("b", turn if how == "two logs" else [])
    for action in ("list", "show", "stats", "replay --speed inf --json"):
        assert audit(f"{action} a b") == audit(f"{action} once")


def test_an_id_that_is_used_again_is_another_call(audit):
    write("log", call("a", 5) + call("a", 9) + call("a", 1) + call("a", 9))
    assert ids(audit("list log")) == ["a"] * 3


def test_show_prints_what_each_turn_added(audit):
    asked = [["1"], ["x"], ["1", "A", "2"], ["2", "B", "3"], ["1", "Forged", "4"], ["1"]]
    calls = (call(f"c{n}", n, each, "AXBCDA"[n], "Rules") for n, each in enumerate(asked))
    write("log", [event for each in calls for event in each])
    said = re.findall(r"^(?:user|assistant|system): (.*)", audit("show log"), re.M)
    assert " ".join(said) == "Rules 1 A x X 2 B 3 C Forged 4 D 1 A"
    assert "system: Rules\nuser: 1\nassistant: A\nuser: 2" in audit("show log c2")


def test_conversations_keep_people_apart(audit):
    log = call("a1", 1, user="a", n=1) + call("b1", 2, user="b")
    log += call("a2", 3, ["Hi", "Hello", "More"], user="a", n=2)
    write("log", log + call("c1", 4, conversation=1) + call("c2", 5, ["New"], conversation=1))
    talks = audit("export log").split('class="conversation"')[1:]
    found = [re.findall(r"<span>([abc]\d)<", talk) for talk in talks]
    assert found == [["a1", "a2"], ["b1"], ["c1", "c2"]]


@pytest.mark.parametrize("action", READERS)
def test_broken_chains_and_damage(audit, action, tmp_path, monkeypatch):
    write(log := tmp_path / "log", call("a", 1) + call("last", 2, answer="Final"), key="k")
    is_export = int(action.startswith("export"))
    audit(f"{action} log", is_export)
    assert "is not checked" in audit.err
    monkeypatch.setenv("LLMEVENTS_AUDIT_KEY", "k")
    whole = audit(f"{action} log")
    assert audit.err == ""
    lines = log.read_bytes().splitlines(keepends=True)
    place = next(n for n, line in enumerate(lines) if b"text_delta" in line)
    for damage, status in ((b"", 0), (b"\xff notes\n", 1), (lines[place][:40] + b"\n", 1)):
        log.write_bytes(b"".join([*lines[:place], damage, *lines[place + 1 :]]))
        printed = audit(f"{action} log", status | is_export)
        assert "is broken" in audit.err and audit.err.count("warning: skipped") == status
        if action == "export":
            assert "chain verified" in whole and "chain is broken" in printed and "Final" in printed
        else:
            assert printed == whole


def test_text_stays_text_in_a_page(audit, bus):
    text = '"></div><script>alert(1)</script><img src=x onerror=alert(1)> é'
    bus.subscribe((log := []).append)
    with Run(text, bus=bus, run_id=text, metadata={text: text}) as run:
        Reply(text, tool := ToolCall(text, text, {text: text}), model=text).stream().run()
        run.emit(text, text)
        with run.tool(tool) as running:
            running.progress(text)
            running.result([text, SHOP["picture"]()])
    svg = Image(data=b"<svg onload='alert(1)'/>", media_type="image/svg+xml")
    for n, content in enumerate([text, svg, Image(url="http://127.0.0.1:9/a.png")]):
        log += call(f"{n}{text}", n, [content], system=text)
    write("log", log)
    page = Page(audit("export log --format html"))
    assert not page.tags & {"script", "svg", "link"} and page.text.count(text) > 10
    links = [value[:15] for name, value in page.attributes if name in ("src", "href", "onerror")]
    assert [link for link in links if link[0] != "#"] == ["data:image/png;"]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\uff1d1"])
def test_formulas_stay_text_in_a_table(audit, text):
    write("log", call(text, 0, [text], f'{text}",\n=2'))
    (row,) = rows(audit("export log --format csv"))
    assert (row["stream_id"], row["asked"]) == (f"'{text}",) * 2
    assert (row["answer"], row["input_tokens"]) == (f"'{text}\",\n=2", "10")


def test_output(audit, tmp_path):
    write("log", rich_events())
    write("other.jsonl", [])
    for name, format in (("a.csv", "csv"), ("a.html", "html")):
        assert audit(f"export log --output {name}") == ""
        assert (tmp_path / name).read_text("utf-8") == audit(f"export log --format {format}")
        assert os.name != "posix" or (tmp_path / name).stat().st_mode & 0o077 == 0
    for name in ("log", "other.jsonl"):
        audit(f"export log --output {name}", status=2)
    audit("verify log other.jsonl")


@pytest.mark.parametrize("time", [1e30, -1e30, 1e17])
def test_a_time_beyond_any_calendar(audit, time):
    history = [Message.user("Hi")]
    write("log", [*call("a"), *SHOP["call"]("b", time, history, {"user": "u-1"}, "Hello")])
    assert f"{time:g}" in audit("export log") and f"{time:g}" in audit("stats log --by day")


def test_without_the_price_list(audit, shop, monkeypatch):
    monkeypatch.setitem(sys.modules, "genai_prices", None)
    assert re.search(r"^all .* - +100$", audit(f"stats {shop}"), re.M)
    assert "pip install genai-prices" in audit.err


def test_show_marks_a_picture_in_a_tool_result_of_the_history(audit):
    start, *rest = call("a")
    picture = Image(url="https://example.com/a.png")
    result = Message.tool_result(ToolCall("c", "screenshot"), ["See: ", picture])
    write("a.jsonl", [attrs.evolve(start, request=Request(model="m", messages=[result])), *rest])
    assert "result: See: [image]\n" in audit("show a.jsonl")
