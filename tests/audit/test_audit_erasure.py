"""Erasure: what goes, what stays, a live log, kills and tampering."""

import base64
import json
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import attrs
import pytest
import requests
from audit_helpers import (
    after_each_kill,
    call_events,
    cited_events,
    events_of,
    files_of,
    play_turn,
    replayed,
    turn_events,
    without_seals,
    write,
    write_version_1,
)
from helpers import WAIT

from llmevents import ConfigError, Image, Message, Run, Tool, ToolCall, to_dict
from llmevents.audit import AuditError, AuditLog, read, records, verify
from llmevents.audit.conversion import convert
from llmevents.audit.erasure import erase
from llmevents.audit.reader import scan_records
from llmevents.cli import main
from llmevents.tap import Tap
from llmevents.testing import Fault, Reply

SECRET, ANN = "QZXWVJKY", {"user": "u1"}
PICTURE = Image(data=b"GIF89a her face")
HELLO, HERS = Message.user("Hello"), Message.user(SECRET, PICTURE)
COMMON = {"system": "Be kind", "tools": [Tool("f", "Finds")]}
OF_ANN = [
    *call_events("a1", [HELLO], SECRET, **COMMON, **ANN),
    *call_events("a2", [HELLO, HERS], SECRET, **COMMON, **ANN)[:-2],
]
OF_BOB = call_events("b", [HELLO, Message.user("Mine")], **COMMON, user="u2")


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    return tmp_path / "audit.jsonl"


def assert_no_trace(path):
    everything = b"".join(files_of(path).values())
    assert not re.search('[QZXWVJKY]{2}|"u1"', without_seals(everything.decode()))
    assert base64.b64encode(PICTURE.data) not in everything


def of_bob(path):
    return list(read(path, where={"user": "u2"}))


@pytest.mark.parametrize("key", [None, "key"])
@pytest.mark.parametrize("options", [{}, {"max_bytes": 3000}, {"level": "blocks"}], ids=str)
def test_content_and_tags_go_and_the_rest_stays(path, key, options):
    failed = events_of(Reply(SECRET, fault=Fault.error(SECRET)).stream(stream_id="f", metadata=ANN))
    first, *rest = cited_events(SECRET)
    cited = [attrs.evolve(first, metadata=ANN), *rest]
    events = [*OF_ANN, *OF_BOB, *turn_events(SECRET), *failed, *cited]
    head = write(path, events, key=key, **options).head
    before, bob = list(read(path)), of_bob(path)
    ids = erase(path, key, where=ANN)
    assert set(ids) == {"a1", "a2", "turn", "first", "helper", "inner", "f", "cited"}
    assert_no_trace(path)
    report = verify(path, key, expect_head=head)
    assert (report.ok, report.erased, report.erasure_unfinished) == (True, 8, False)
    assert of_bob(path) == bob and replayed(path) == OF_BOB

    def outline(event):
        message = getattr(event, "message", None)
        reply = message and (message.model, message.usage, message.stop_reason)
        return event.stream_id, event.time, getattr(event, "outcome", None), reply

    ends = ("message_end", "tool_run_end", "run_end")
    assert [outline(e) for e in read(path) if e.type in ends] == [
        outline(e) for e in before if e.type in ends
    ]
    start, end = [event for event in read(path) if event.stream_id == "a1"]
    assert (start.request, start.metadata, end.message.parts) == (None, {"erased": True}, ())
    assert erase(path, key, where=ANN) == () and verify(path, key).erased == 8


def test_what_is_shared_goes_with_its_last_user(path):
    write(path, [*OF_ANN, *OF_BOB, *call_events("fork", [HELLO, HERS], user="u3")])
    erase(path, where=ANN)
    assert next(read(path, where={"user": "u3"})).request.messages == (HELLO, HERS)
    erase(path, where=lambda tags: tags["user"] == "u3")
    assert_no_trace(path)
    erase(path, where={"user": "u2"})
    assert verify(path) and not re.search("Hello|Be kind|Finds", path.read_text())


def test_nothing_is_left_to_test_a_guess_against(path):
    """All that differs between logs of two secrets is digests, which differ for one secret too."""
    start, *_ = call_events("s", [], **ANN)
    lines = []
    for n, pin in enumerate(["1234", "1234", "56789"]):
        request = attrs.evolve(start.request, messages=(Message.user(pin),))
        write(log := path.with_name(str(n)), [attrs.evolve(start, request=request)])
        salts = re.findall(r'"salt":"(\w{32})"', log.read_text())
        erase(log, where=ANN)
        assert len(set(salts)) == 2 and not any(salt in log.read_text() for salt in salts)
        lines.append("".join(log.read_text().splitlines()[1:3]))
    digests = [re.findall(r'"erased":"(\w{64})"', text) for text in lines]
    assert len({digest for each in digests for digest in each}) == 6
    assert len({re.sub(r"\w{64}", "", text) for text in lines}) == 1


@pytest.mark.parametrize("key", [None, "key"])
def test_content_that_is_missing_without_an_erasure_fails(path, key):
    write(path, [*OF_ANN, *OF_BOB], key=key)
    erase(path, key, where=ANN)
    write(path, call_events("a1", [HERS], **ANN), key=key)  # An erasure does not cover a later use.
    good = path.read_bytes().splitlines()
    for i, (line, found) in enumerate(zip(good, list(scan_records(path)), strict=True)):
        record = found.record
        if record.salt:
            edits = [records.erase_line(line, record)]
        else:
            edits = [re.sub(rb',"erased":"\w+"', to, line) for to in (b"", b',"erased":true')]
        for edited in set(edits) - {line}:
            path.write_bytes(b"\n".join([*good[:i], edited, *good[i + 1 :], b""]))
            report = verify(path, key)
            # Erasing a delta takes the salt of the short lines after it, which then fail.
            assert not report.ok and report.bad_line - i in (1, 1 + (b"_delta" in line))


def test_erasing_does_not_hide_an_edit(path):
    write(path, OF_ANN)
    path.write_text(path.read_text().replace(SECRET, "innocent", 1))
    bad_line = verify(path).bad_line
    erase(path, where=ANN)
    assert bad_line and verify(path).bad_line == bad_line


def test_a_kill_at_any_moment(path):
    head = write(path, [*OF_ANN[:3], *OF_BOB, *OF_ANN[3:]], max_bytes=4000, key="k").head
    unfinished = set()
    for _ in after_each_kill(path, lambda: erase(path, "k", where=ANN)):
        report = verify(path, "k", expect_head=head)
        assert report.ok and of_bob(path) == OF_BOB
        unfinished.add(report.erasure_unfinished)
        write(path, later := call_events("later", [HELLO], **COMMON, user="u2"), key="k")
        erase(path, "k", where={"user": "nobody"} if report.erasure_unfinished else ANN)
        assert_no_trace(path)
        report = verify(path, "k", expect_head=head)
        assert (report.ok, report.erased, report.erasure_unfinished) == (True, 2, False)
        assert of_bob(path) == OF_BOB + later
    assert unfinished == {True, False}


def test_what_a_crash_left_of_a_call_goes_too(path):
    write(path, [*OF_BOB, *call_events("a", [HERS], **ANN)[:1]])
    path.write_bytes(path.read_bytes()[:-100])
    head = write(path, []).head
    assert b'"u1"' in path.read_bytes()
    erase(path, where=ANN)
    assert_no_trace(path)
    assert verify(path, expect_head=head) and list(read(path)) == OF_BOB


@pytest.mark.parametrize("redact", [None, ["nothing"]])
def test_a_turn_that_is_under_way(path, bus, redact):
    with AuditLog(path, redact=redact) as log, bus.subscribe(log, critical=True):
        with (
            Run(bus=bus, run_id="outer", metadata=ANN) as run,
            run.tool(ToolCall("c", "f")) as tool,
        ):
            tool.progress(SECRET)
            stream, erased = Reply(SECRET * 3, delta_size=4).stream(stream_id="s"), []
            stream.on_text_delta(lambda event: erased or erased.extend(log.erase(where=ANN)))
            assert stream.run().text == SECRET * 3
            play_turn(bus, SECRET)
            Reply("For Bob").stream(metadata={"user": "u2"}).run()
        assert set(erased) == {"outer", "s"}
        assert_no_trace(path)
        Reply("A new call").stream(bus=bus, metadata=ANN).run()
        assert not log._writer._lines.open_calls
    report = verify(path)
    assert (report.ok, report.unfinished, report.head) == (True, (), log.head)
    texts = [e.message.text for e in replayed(path) if e.type == "message_end"]
    assert texts == ["For Bob", "A new call"]


def test_a_tapped_call_goes_with_its_run(path, bus, llm_server):
    llm_server.add(SECRET)
    ask = {"model": "m", "messages": [{"role": "user", "content": SECRET}], "user": SECRET}
    with AuditLog(path) as log, bus.subscribe(log, critical=True), Tap(bus):
        with Run(bus=bus, metadata=ANN):
            requests.post(f"{llm_server.url}/chat/completions", json=ask)
        assert len(log.erase(where=ANN)) == 2
    assert_no_trace(path)


def test_others_go_on_logging_during_an_erasure(path):
    """Bob's call shares a message that only Ann had when the erasure began."""
    events = call_events("b", [HELLO, Message.user("Mine")], **COMMON, user="u2")
    main_thread, wrote = threading.get_ident(), []

    with AuditLog(path, max_bytes=2000) as log, ThreadPoolExecutor(1) as pool:

        def is_anns(tags):
            if threading.get_ident() == main_thread and not wrote:
                wrote.append(pool.submit(lambda: list(map(log.on_any, events))).result(WAIT))
            return tags == ANN

        for event in call_events("a", [HELLO, HERS], SECRET, **COMMON, **ANN):
            log.on_any(event)
        assert log.erase(where=is_anns) == ("a",)
    assert_no_trace(path)
    assert verify(path).head == log.head and of_bob(path) == events


def test_a_disk_that_is_full_during_an_erasure(path, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    with AuditLog(path) as log:
        for event in OF_ANN:
            log.on_any(event)
        with monkeypatch.context() as patch, pytest.raises(AuditError, match="No space"):
            patch.setattr("shutil.copymode", full)
            log.erase(where=ANN)
        assert verify(path).erasure_unfinished and len(files_of(path)) == 2
        for event in OF_BOB:
            log.on_any(event)
        log.erase(where=ANN)
    assert_no_trace(path)
    assert verify(path) and of_bob(path) == OF_BOB


def test_version_1_records_are_named_and_converting_lets_them_go(path, tmp_path_factory):
    write_version_1(path, OF_ANN, OF_BOB, key="k")
    before = files_of(path)
    with pytest.raises(AuditError, match="version 1"):
        erase(path, "k", where=ANN)
    assert files_of(path) == before
    write(path, call_events("new", [HERS], **ANN), key="k")
    with pytest.raises(AuditError, match="1 calls and runs were erased, but 2 have"):
        erase(path, "k", where=ANN)
    head = convert(path, new := tmp_path_factory.mktemp("new") / "log", "k")
    assert list(read(new)) == list(read(path)) and len(files_of(new)) == len(files_of(path)) - 1
    assert json.loads(new.read_text().splitlines()[-1])["convert"]["head"] == verify(path, "k").head
    assert set(erase(new, "k", where=ANN)) == {"a1", "a2"}
    assert_no_trace(new)
    assert verify(new, "k", expect_head=head) and of_bob(new) == OF_BOB


@pytest.mark.parametrize("given", [17, "17"])
def test_an_id_is_erased_whether_it_is_a_number_or_a_string(path, given):
    users = {"a": 17, "b": "17", "c": 170}
    write(path, [e for id, user in users.items() for e in call_events(id, [HERS], user=user)])
    with AuditLog(path) as log:
        assert log.erase(where={"user": given}) == ("a", "b")


def test_erasing_nothing_names_the_tags_but_not_their_values(path, capsys):
    write(path, call_events("a", [HERS], user="u-17"))
    advice = "nothing was erased, because no call matches. The tags in use include: 'user'"
    with AuditLog(path) as log, pytest.warns(UserWarning, match=f"{advice}$"):
        assert log.erase(where={"usr": "u-17"}) == ()
    assert main(["audit", "erase", str(path), "--where", "usr=u-17"]) == 3
    assert capsys.readouterr().err == f"llmevents: {advice}\n"
    assert main(["audit", "erase", str(path), "--where", "user=u-17"]) == 0
    assert capsys.readouterr().err == ""


def test_the_command_says_where_a_missing_key_belongs(path, capsys):
    write(path, OF_ANN, key="k")
    assert main(["audit", "erase", str(path), "--where", "user=u-17"]) == 1
    assert "The key is read from LLMEVENTS_AUDIT_KEY" in capsys.readouterr().err


def test_converting_into_a_missing_folder_names_it(path, tmp_path):
    write_version_1(path, OF_ANN)
    with pytest.raises(FileNotFoundError) as raised:
        convert(path, tmp_path / "missing" / "log")
    assert raised.value.filename == str(tmp_path / "missing")


def test_converting_counts_what_it_does_not_know_as_content(path, tmp_path_factory):
    later = {"type": "later", "stream_id": "a1", "seq": 1, "time": 1.0, "said": SECRET}
    write_version_1(path, [to_dict(OF_ANN[0]) | {"more": SECRET}, later])
    convert(path, new := tmp_path_factory.mktemp("new") / "log")
    assert new.read_text().count(SECRET) == 2
    erase(new, where=ANN)
    assert_no_trace(new)


def test_mistakes_change_nothing(path):
    write(path, OF_ANN, key="k")
    before, new = files_of(path), path.with_name("new")
    for where in ({}, None):
        with pytest.raises(ConfigError, match="every call"):
            erase(path, "k", where=where)
    with pytest.raises(AuditError, match="none was given"):
        erase(path, where=ANN)
    with pytest.raises(FileNotFoundError):
        erase(new, where=ANN)
    with pytest.raises(AuditError, match="does not verify"):
        convert(path, new)
    with pytest.raises(AuditError, match="exists"):
        convert(path, path, "k")
    assert files_of(path) == before


def test_the_commands(path, capsys, tmp_path_factory):
    write_version_1(old := tmp_path_factory.mktemp("old") / "log", [*OF_ANN, *OF_BOB])
    assert main(["audit", "convert", str(old), str(path)]) == 0
    command = ["audit", "erase", str(path.parent), "--where", "user=u1"]
    with AuditLog(path.with_name("a-worker.jsonl")) as log:
        for event in turn_events(SECRET)[:-1]:
            log.on_any(event)
        assert main([*command, "--by", "staff-3", "--reason", "ticket 9"]) == 0
    assert "audit.jsonl: calls and runs erased: 2" in capsys.readouterr().out
    assert main(command) == 3 and capsys.readouterr().err
    assert_no_trace(path)
    for action in ("verify", "list", "show", "stats", "export", "replay"):
        assert main(["audit", action, str(path.parent)]) == 0
    out, err = capsys.readouterr()
    assert "unfinished run: turn" in out and "unfinished stream: a2" in out
    assert (
        "by staff-3, reason ticket 9" in out
        and "erased: 4" in out
        and "Mine" in out
        and "warning" not in err
    )
    assert (
        main(["audit", "prune", str(path.parent), "--before", datetime.now(UTC).isoformat()]) == 0
    )
    assert main(["audit", "verify", str(path)]) == 0 and not list(read(path))
    assert "records pruned" in capsys.readouterr().out
    assert main(["audit", "prune", str(path), "--before", "yesterday"]) == 2
