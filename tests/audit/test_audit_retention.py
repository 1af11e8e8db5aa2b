"""Rotation by day, and pruning."""

import os
import time
from datetime import UTC, date, datetime

import pytest
from audit_helpers import after_each_kill, call_events, files_of, replayed, write

from llmevents import ConfigError, Message
from llmevents.audit import AuditError, AuditLog, read, verify
from llmevents.audit.erasure import erase
from llmevents.audit.retention import prune

DAY = 86400
NOON = datetime(2026, 3, 1, 12, tzinfo=UTC).timestamp()
CALLS = [call_events(f"s{n}", [Message.user("Hi")], at=NOON + n * DAY, day=n) for n in range(4)]


@pytest.fixture
def path(tmp_path, monkeypatch):
    """A keyed log of four days from 1 March, which was reopened after the second."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    path, now = tmp_path / "audit.jsonl", [NOON]
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: now[0])
        for calls in (CALLS[:2], CALLS[2:]):
            now[0] = calls[0][0].time
            with AuditLog(path, daily=True, key="k") as log:
                for event in (event for call in calls for event in call):
                    now[0] = event.time
                    log.on_any(event)
    return path


def days_in(path):
    return [event.metadata["day"] for event in read(path) if event.type == "message_start"]


def test_each_day_has_a_file_and_pruning_needs_no_after(path):
    files, head = sorted(path.parent.glob("*.0*")), verify(path, "k").head
    assert list(map(days_in, files)) == [[0], [1], [2]]
    assert prune(path, "k", before=date(2026, 3, 1)) == ()
    assert prune(path, "k", before=date(2026, 3, 3)) == tuple(files[:2])
    report = verify(path, "k", expect_head=head)
    assert (report.ok, report.pruned) == (True, int(files[1].suffix[1:]) + 1)
    assert days_in(path) == [2, 3]
    files[2].unlink()
    report = verify(path, "k")
    assert (report.bad_line, report.records) == (1, 0) and "missing" in report.problem


def test_a_live_log_and_one_that_is_all_old(path):
    with AuditLog(path, key="k") as log:
        assert len(log.prune(before=datetime(2026, 3, 4, 12))) == 3
        assert days_in(path) == [3]
        assert log.prune(before=date(2026, 3, 5)) == () and days_in(path) == []
        log.on_any(CALLS[0][0])
    assert verify(path, "k").head == log.head and days_in(path) == [0]


def test_a_kill_at_any_moment(path):
    head, seen = verify(path, "k").head, set()
    for _ in after_each_kill(path, lambda: prune(path, "k", before=date(2026, 3, 4))):
        assert verify(path, "k", expect_head=head)
        seen.add(tuple(days_in(path)))
        prune(path, "k", before=date(2026, 3, 4))
        assert verify(path, "k", expect_head=head) and days_in(path) == [3]
    assert seen == {(0, 1, 2, 3), (1, 2, 3), (2, 3), (3,)}


def test_a_kill_at_any_moment_of_pruning_everything(path):
    for _ in after_each_kill(path, lambda: prune(path, "k", before=date(2026, 12, 1))):
        assert verify(path, "k")
        prune(path, "k", before=date(2026, 12, 1))
        assert verify(path, "k") and days_in(path) == []


def test_pruning_and_erasure_together(path):
    erase(path, "k", where=lambda tags: tags["day"] in (0, 2))
    prune(path, "k", before=date(2026, 3, 2))
    assert erase(path, "k", where={"day": 1}) == ("s1",) and verify(path, "k")


def test_a_call_whose_start_was_pruned_is_still_erased(tmp_path):
    start, *middle, end = call_events("s", [], "QZXW", user="u1")
    write(path := tmp_path / "log", [])
    with AuditLog(path) as log:
        log.on_any(start)
        log.prune(before=datetime.now(UTC))
        for event in middle:
            log.on_any(event)
        assert log.erase(where={"user": "u1"}) == ("s",)
        log.on_any(end)
    assert verify(path) and "QZXW" not in path.read_text()


def test_pruning_does_not_hide_tampering(path):
    first = min(path.parent.glob("*.0*"))
    first.write_text(first.read_text().replace("Noted", "Other"))
    names = list(files_of(path))
    with pytest.raises(AuditError, match="does not verify"):
        prune(path, "k", before=date(2026, 3, 3))
    with pytest.raises(ConfigError, match="is a date"):
        prune(path, "k", before="2026-03-03")
    assert list(files_of(path)) == names


def test_a_rotated_file_is_not_taken_for_a_log_of_its_own(path):
    rotated = min(path.parent.glob("audit.jsonl.0*"))
    with pytest.raises(AuditError, match=r"rotated file.*audit\.jsonl$"):
        erase(rotated, "k", where={"day": 0})
    with pytest.raises(AuditError, match="rotated file"):
        prune(rotated, "k", before=date(2026, 12, 1))
    assert verify(path, key="k").ok


@pytest.mark.parametrize("system", [None, "A prompt that later calls share"])
def test_no_older_content_remains_in_a_log_that_never_rotates(tmp_path, system):
    path, limit = tmp_path / "log", datetime.fromtimestamp(NOON + 50, UTC)
    old, late, new = (
        call_events(word, [Message.user(word)], word, system=system, at=NOON + offset)
        for word, offset in (("Expired", 0), ("Delayed", 10), ("Recent", 100))
    )
    write(path, [*old, *new, *late])
    for _ in after_each_kill(path, lambda: prune(path, before=limit)):
        assert verify(path)
        prune(path, before=limit)
        report = verify(path)
        assert (report.ok, report.erased, report.erasure_unfinished) == (True, 0, False)
        assert replayed(path) == new and ':"Delayed"}' not in path.read_text()
        assert '"text":"Expired"' not in path.read_text()
        assert bool(report.pruned) == (system is None)


def test_recent_losses_and_erasures_outlast_a_prune_and_old_torn_lines_do_not(tmp_path):
    write(path := tmp_path / "log", call_events("old", [], at=NOON, user="u"))
    with AuditLog(path) as log:
        log.erase(where={"user": "u"}, by="dpo")
        log.note_loss(5)
    with path.open("ab") as file:
        file.write(b'{"d":[1,2,3,"Left over')
    prune(path, before=date(2026, 3, 2))
    report = verify(path)
    assert (report.intact, report.lost, report.erasures[0].by) == (True, 5, "dpo")
    assert not list(read(path)) and "Left over" not in path.read_text()


def test_a_prune_does_not_hide_an_erasure_from_a_quiet_writer(tmp_path):
    start, *rest = call_events("s", [], "QZXW", user="u")
    with AuditLog(path := tmp_path / "log") as log:
        log.on_any(start)
        erase(path, where={"user": "u"})
        prune(path, before=datetime.now(UTC))
        for event in rest:
            log.on_any(event)
    assert verify(path) and "QZXW" not in path.read_text()
