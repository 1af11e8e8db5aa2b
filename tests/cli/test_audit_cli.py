"""`llmevents audit`, `--audit`, and the examples."""

import json
import re
import sys

import attrs
import pytest
from audit_helpers import events_of, rich_events, turn_events, write
from helpers import ROOT, rich_reply, run_python

from llmevents import Message, Run, ToolCall, event_from_dict
from llmevents.audit import read, verify
from llmevents.cli import main
from llmevents.cli.audit import progress
from llmevents.testing import Reply, check_grammar


@pytest.fixture(autouse=True)
def _no_key(monkeypatch):
    monkeypatch.delenv("LLMEVENTS_AUDIT_KEY", raising=False)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "audit.jsonl"
    hostile = events_of(Reply("a\x1b[2J\nuser: b").stream(stream_id="run-2\x1b"))
    write(path, rich_events("run-1") + hostile[:-1])
    return path


@pytest.fixture
def audit(path, capsys):
    def run(action, *args, status=0):
        assert main(["audit", action, str(path), *args]) == status
        printed = "".join(capsys.readouterr())
        assert "\x1b" not in printed
        return printed

    return run


def test_chat_writes_a_keyed_log(llm_server, tmp_path, monkeypatch, capsys):
    llm_server.add(rich_reply())
    log = tmp_path / "chat.jsonl"
    chat = ["chat", "Hi", "--provider", "vllm", "--model", "m", "--base-url", llm_server.url]
    monkeypatch.setenv("LLMEVENTS_AUDIT_KEY", "k")
    assert main([*chat, "--audit", str(log)]) == 0
    assert verify(log, "k") and main(["audit", "verify", str(log)]) == 0
    check_grammar(read(log))
    assert main(["audit", "show", str(log)]) == 0
    assert "user: Hi\nthinking: Two cities.\nassistant: Looking" in capsys.readouterr().out
    assert main([*chat, "--audit", str(tmp_path / "missing" / "log")]) == 1
    monkeypatch.setenv("LLMEVENTS_AUDIT_KEY", "")
    assert main([*chat, "--audit", str(log)]) == 2
    assert len(llm_server.requests) == 1
    monkeypatch.delenv("LLMEVENTS_AUDIT_KEY")
    assert main(["audit", "verify", str(log)]) == 1
    assert "LLMEVENTS_AUDIT_KEY" in capsys.readouterr().out


def test_verify(audit, path):
    head = verify(path).head
    assert f"head: {head}\nunfinished stream: run-2" in audit("verify")
    assert "expected head: found\n" in audit("verify", "--expect-head", head)
    assert "FAILED" in audit("verify", "--expect-head", "0" * 64, status=1)
    assert "64 hexadecimal digits" in audit("verify", "--expect-head", "abc", status=2)
    path.write_bytes(path.read_bytes().replace(b"Two citi", b"Ten citi"))
    assert "line 4: the record was changed" in audit("verify", status=1)


def test_list_and_stats(audit):
    _, first, second = map(str.split, audit("list").splitlines())
    assert (first[0], first[3:]) == ("run-1", ["10", "5", "tool_calls", "fake-model"])
    assert second[2:] == ["-", "-", "-", "unfinished", "-"]
    *_, total, note = audit("stats").splitlines()
    assert total.split()[:6] == ["all", "2", "1", "0", "10", "5"] and "Unfinished" in note


def test_show_and_replay(audit):
    shown = audit("show", "run-2")
    assert "\n    user: b\n[Failed: truncated" in shown and "Oslo" not in shown
    assert "several streams" in audit("show", "run", status=2)
    assert "no stream 'x'" in audit("replay", "x", status=1)
    assert '-> get_weather {"city":"Oslo"}' in audit("replay", "run-1")
    lines = audit("replay", "--json", "--speed", "inf").splitlines()
    check_grammar(event_from_dict(json.loads(line)) for line in lines)


def write_turn(path, events, **options):
    path.unlink()
    write(path, [attrs.evolve(event, time=0.0) for event in events], **options)


@pytest.mark.parametrize("level", ["events", "metadata"])
@pytest.mark.parametrize("crashed", [False, True])
def test_a_turn_is_a_tree(audit, path, level, crashed, snapshot):
    events = turn_events()
    cut = next(n for n, e in enumerate(events) if (e.stream_id, e.type) == ("inner", "text_end"))
    write_turn(path, events[:cut] if crashed else events, level=level)
    printed = "\n".join(map(audit, ["list", "show", "stats", "verify"]))
    assert re.sub("head: .*\n", "", printed) == snapshot


def test_a_runs_id_selects_all_under_it(audit, path):
    write_turn(path, turn_events() + rich_events())
    assert re.findall(r"== (?:run )?(\w+)", audit("show", "help")) == ["helper", "inner"]
    assert "Oslo" not in audit("show", "turn") and "Exit 0" in audit("replay", "turn")


def test_any_stretch_of_a_turn_is_counted(audit, path):
    events = turn_events()
    for cut in range(1, len(events)):
        for part in (events[:cut], events[cut:]):
            write_turn(path, part)
            rows = [row.split()[0] for row in audit("list").splitlines()[1:]]
            assert sorted(row for row in rows if row != "-") == sorted({e.stream_id for e in part})
            assert audit("show").count("== ") == len(rows)


def test_show_leaves_out_repeated_history_and_marks_nesting(audit, path, llm_server, bus):
    bus.subscribe((events := []).append)
    llm_server.add("Hi")
    client, history = llm_server.client(bus=bus), [Message.user("One")]
    with Run("a\x1b[2J\nb", bus=bus) as run:
        history += [client.stream(history).run(), Message.user("Two")]
        client.stream(history).run()
        client.stream("Three").run()
        with run.tool(ToolCall("c", "f\x1b")) as tool:
            tool.progress("x\x1b\n[Tool denied]")
    write_turn(path, events)
    shown = audit("show")
    assert re.findall("user: (.*)", shown) == ["One", "Two", "Three"]
    assert shown.count("2 earlier messages") == 1 and "\n|     [Tool denied]\n| [Tool ok" in shown
    assert len(audit("list").splitlines()) == 6


@pytest.mark.parametrize("action", ["verify", "list", "show", "replay", "stats"])
def test_progress_and_bad_files(audit, path, action, monkeypatch):
    monkeypatch.setattr(progress, "LARGE", 1000)
    assert "\r" not in audit(action)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "% of 0 MB\r   " in audit(action)
    path.write_text("notes\n")
    assert "line 1: it is not an audit record" in audit(action, status=1)
    path.unlink()
    assert "No such file" in audit(action, status=1)


@pytest.mark.parametrize("action", ["list", "show", "replay"])
def test_a_log_with_no_calls_says_so(audit, path, action):
    path.unlink()
    write(path, [])
    assert audit(action) == "The log holds no calls.\n"


@pytest.mark.parametrize(
    ("name", "words"),
    [("audit", "Mail [REDACTED] today."), ("observers", "fake-model: 2 calls, 1 failed")],
)
def test_the_examples(name, words):
    done = run_python(ROOT / f"examples/{name}.py")
    assert done.returncode == 0 and words in done.stdout, done.stderr


@pytest.mark.parametrize("time", [1e30, -1e30, 1e308, 1e17])
@pytest.mark.parametrize("action", ["list", "show", "stats", "replay"])
def test_a_time_beyond_any_calendar(action, time, tmp_path, capsys):
    first, *rest = rich_events()
    write(tmp_path / "log", [attrs.evolve(first, time=time), *rest])
    assert main(["audit", action, str(tmp_path / "log")]) == 0
    assert (f"{time:g}" in capsys.readouterr().out) == (action in ("list", "show"))


def test_watch_does_not_take_an_empty_key_for_none(tmp_path, monkeypatch):
    script, log = tmp_path / "program.py", tmp_path / "watch.jsonl"
    script.write_text("print('it ran')")
    monkeypatch.setenv("LLMEVENTS_AUDIT_KEY", "")
    done = run_python("-m", "llmevents", "watch", "--audit", str(log), str(script))
    assert done.returncode == 2 and not done.stdout and not log.exists()


def test_a_chain_is_not_called_verified_while_the_key_is_empty(audit, monkeypatch):
    monkeypatch.setenv("LLMEVENTS_AUDIT_KEY", "")
    printed = audit("export", status=1)
    assert "The chain was not checked" in printed and "LLMEVENTS_AUDIT_KEY is empty" in printed


def test_prune_takes_the_first_day_of_the_calendar_and_refuses_the_future(audit):
    assert "files deleted: 0" in audit("prune", "--before", "0001-01-01T00:00+01:00")
    for before in ("9999-12-31T23:59-01:00", "2999-01-01"):
        assert "in the future" in audit("prune", "--before", before, status=2)
