"""A log that cannot take an event stops the call, and one that has lost events says so."""

import itertools
import warnings
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from audit_helpers import call_events, events_of, rich_events, write, write_version_1
from helpers import DROPPED_IN_FINALIZERS, failure_of, raising_at, stride
from msgspec import Raw

from llmevents import ConfigError, to_dict
from llmevents.audit import AuditError, AuditLog, read, verify
from llmevents.audit.conversion import convert
from llmevents.audit.erasure import erase
from llmevents.audit.retention import prune
from llmevents.cli import main
from llmevents.delivery import ThreadDelivery
from llmevents.testing import Reply

FIRST, OTHER = (events_of(Reply("Hi").stream(stream_id=id)) for id in ("first", "other"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "audit.jsonl"


@pytest.mark.parametrize("subscribed", [lambda log: log, lambda log: log.on_any])
def test_it_is_critical_unless_told_otherwise(path, llm_server, subscribed):
    llm_server.add("Hi")
    client, log = llm_server.client(), write(path, [])
    with client.bus.subscribe(subscribed(log)):
        assert failure_of(client.stream("Hi")).error.kind == "subscriber"
    assert not llm_server.requests
    with pytest.raises(ConfigError, match="AuditLog is critical unless you pass critical=False"):
        client.bus.subscribe(subscribed(log), via=ThreadDelivery())
    client.bus.subscribe(subscribed(log), critical=False)
    assert client.chat("Hi").complete


@pytest.mark.parametrize("how", ["removed", "moved", "emptied"])
@pytest.mark.parametrize("later", [OTHER, []], ids=["and written", "and closed"])
def test_a_file_that_goes_is_noticed(path, caplog, how, later):
    with AuditLog(path) as log:
        for event in FIRST:
            log.on_any(event)
        head = log.head
        if how == "moved":
            path.rename(path.with_name("archive"))
        else:
            path.unlink() if how == "removed" else path.write_bytes(b"")
        for event in later:
            log.on_any(event)
    assert list(read(path)) == later and "removed or emptied" in caplog.text
    assert "records before it are missing" in verify(path).problem
    assert verify(path, after=head)


@pytest.mark.parametrize("how", ["another log", "an earlier copy"])
def test_nothing_is_written_to_a_file_that_has_taken_its_place(path, tmp_path, how):
    write(other := tmp_path / "other", OTHER)
    with AuditLog(path) as log:
        earlier = path.read_bytes()
        for event in FIRST:
            log.on_any(event)
        path.rename(kept := tmp_path / "kept")
        path.write_bytes(stranger := earlier if how == "an earlier copy" else other.read_bytes())
        with pytest.raises(AuditError, match="replaced"):
            log.on_any(OTHER[0])
        assert path.read_bytes() == stranger
        kept.replace(path)
    assert (verify(path).intact, verify(path).lost) == (True, 1)


def test_a_loss_fails_verification_and_blocks_no_maintenance(path, tmp_path, capsys):
    with AuditLog(path) as log:
        log.note_loss(3)
        assert verify(path).lost == log.lost == 3
        for event in call_events("a", [], user="u"):
            log.on_any(event)
    assert main(["audit", "verify", str(path)]) == 1
    assert "events were lost: at least 3" in capsys.readouterr().out
    convert(path, new := tmp_path / "new")
    assert erase(new, where={"user": "u"}) == ("a",)
    assert (verify(new).ok, verify(new).intact, verify(new).lost) == (False, True, 3)


@pytest.mark.slow
@DROPPED_IN_FINALIZERS
@pytest.mark.parametrize("redact", [None, ["secret"]])
@pytest.mark.parametrize("action", ["publish", "publish and exit", "close", "erase"])
def test_no_re_entry_breaks_the_chain(tmp_path, monkeypatch, action, redact):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)

    def handler():
        if action == "close":
            log.close()
            return
        for event in OTHER:
            log.on_any(event)
        if action == "erase":
            with warnings.catch_warnings(action="ignore"), suppress(AuditError):
                log.erase(where={"user": "nobody"})
        if action == "publish and exit":
            raise SystemExit

    # On entering the handler, it is the channel that calls the handler again.
    for number in itertools.count(1, stride(3)):
        with AuditLog(path := tmp_path / str(number), redact=redact, max_bytes=1200) as log:
            for event in FIRST[:2]:
                log.on_any(event)
            with suppress(SystemExit, AuditError), raising_at(number, handler) as called:
                log.on_any(FIRST[2])
        assert verify(path), number
        if not called:
            break
        if action != "close":
            assert [e for e in read(path) if e.stream_id == "other"] == OTHER, number
            assert [e for e in read(path) if e.stream_id == "first"] == FIRST[:3], number


def test_it_has_the_server_that_a_prompt_went_to(path, llm_server, capsys):
    llm_server.add("Hi")
    client, server = llm_server.client(), llm_server.url.removeprefix("http://")
    with AuditLog(path) as log, client.bus.subscribe(log):
        client.chat("Hi")
    assert next(read(path)).server == server
    assert main(["audit", "show", str(path)]) == 0 and server in capsys.readouterr().out


def test_a_date_in_the_future_prunes_nothing(path):
    write(path, events := rich_events())
    with pytest.raises(ConfigError, match="in the future"):
        prune(path, before=datetime.now(UTC) + timedelta(minutes=1))
    assert list(read(path)) == events


@pytest.mark.parametrize("depth", [600, 990, 50_000])
def test_a_deep_value_of_an_earlier_release_blocks_no_erasure(path, tmp_path, depth):
    start, *rest = call_events("deep", [], user="other")
    deep = to_dict(start) | {
        "request": to_dict(start)["request"]
        | {"extra_body": {"a": Raw(b"[" * depth + b"]" * depth)}}
    }
    write_version_1(path, [deep, *rest, *call_events("hers", [], "QZXW", user="ann")])
    assert verify(path)
    convert(path, new := tmp_path / "new")
    assert erase(new, where={"user": "ann"}) == ("hers",)
    assert verify(new) and "QZXW" not in new.read_text()
    assert erase(new, where={"user": "other"}) == ("deep",)
