"""Signed checkpoints, as an outsider checks them."""

import base64
import hashlib
import queue
import re
from datetime import UTC, datetime
from pathlib import Path

import pytest
from audit_helpers import call_events, write
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from helpers import WAIT

from llmevents import ConfigError
from llmevents.audit import AuditError, AuditLog, checkpoint, verify
from llmevents.audit.erasure import erase
from llmevents.audit.records import Sealer
from llmevents.audit.retention import prune
from llmevents.cli import main

FIRST, SECOND = (call_events(id, [], "word " * 5, user=id) for id in "ab")


@pytest.fixture(autouse=True)
def audit(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(words, status=0):
        assert main(["audit", *words.split()]) == status
        return capsys.readouterr().out

    run("keygen old")
    return run


def check(*notes, keys="old.pub"):
    return verify("log", checkpoints=notes, public_keys=keys)


def test_a_note_is_a_c2sp_signed_note():
    log = write("log", FIRST)
    text, signature = checkpoint("log", "old.key").split("\n\n")
    report = verify("log")
    assert text.split("\n")[:3] == [
        f"llmevents audit log {report.log_id}",
        str(report.records),
        log.head,
    ]
    name, id, key = Path("old.pub").read_text().strip().split("+", 2)
    key, signed = base64.b64decode(key), base64.b64decode(signature.removeprefix("— old "))
    assert bytes.fromhex(id) == signed[:4] == hashlib.sha256(b"old\n" + key).digest()[:4]
    assert (name, key[0]) == ("old", 1)
    Ed25519PublicKey.from_public_bytes(key[1:]).verify(signed[4:], f"{text}\n".encode())


@pytest.mark.parametrize("key", [None, "k"])
def test_an_outsider_finds_every_cut_edit_and_rewrite(key):
    write(path := Path("log"), FIRST[:-2], key=key)
    note, whole = checkpoint(path, "old.key", key), path.read_bytes()
    assert check(note) and check(note).unvouched == 0
    lines = whole.splitlines(keepends=True)
    for count in range(1, len(lines)):
        path.write_bytes(b"".join(lines[:count]))
        assert "shorter" in check(note).problem
    for at in range(0, len(whole), 7):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        assert not check(note)
    path.write_bytes(lines[0])
    write(path, SECOND, key=key)
    assert verify(path, key) and "rewritten" in check(note).problem
    path.unlink()
    write(path, FIRST, key=key)
    assert "another log" in check(note).problem


def test_a_note_cannot_be_changed_or_signed_by_a_stranger(audit):
    write("log", FIRST)
    note = checkpoint("log", "old.key")
    audit("keygen stranger")
    for forged in (
        note.replace("Z\n", "z\n", 1),
        checkpoint("log", "stranger.key"),
        note[:-9] + "\n",
    ):
        assert "not signed" in check(forged).problem
    assert "no whole checkpoint" in check(note + "more\n").problem
    assert "no whole checkpoint" in check("\n").problem


def test_erasure_pruning_and_a_new_key(audit):
    write("log", FIRST)
    early = audit("checkpoint log --signing-key old.key")
    limit = datetime.now(UTC)
    write("log", call_events("c", [], user="c"))
    erase("log", where={"user": "a"})
    assert check(early) and check(early).unvouched
    prune("log", before=limit)
    audit("keygen new")
    Path("notes").write_text(early, "utf-16", newline="\r\n")
    words = "verify log --checkpoint notes --public-key old.pub"
    assert "pruned since: 1" in (out := audit(words)) and "end: not vouched for" in out
    Path("notes").write_text(early + audit("checkpoint log --signing-key new.key"), "utf-8")
    assert "not signed" in audit(words, 1)
    assert re.search("end: vouched for by .* by new", audit(f"{words} --public-key new.pub"))
    assert "end: not vouched for" in audit("verify log")


def test_signing_a_keyed_log_names_the_variable_for_its_key(capsys):
    write("log", FIRST, key="secret")
    assert main(["audit", "checkpoint", "log", "--signing-key", "old.key"]) == 1
    assert "log has a key: set LLMEVENTS_AUDIT_KEY" in capsys.readouterr().err


def test_totals_by_a_tag_count_erased_calls_as_such(audit):
    write("log", FIRST + SECOND)
    erase("log", where={"user": "a"})
    rows = [row.split()[:2] for row in audit("stats log --by user").splitlines()]
    assert ["(erased)", "1"] in rows and ["b", "1"] in rows


def test_a_log_that_is_missing_from_a_folder(audit):
    Path("logs").mkdir()
    for name in "abc":
        write(f"logs/{name}.jsonl", FIRST)
    Path("notes").write_text(audit("checkpoint logs --signing-key old.key"), "utf-8")
    audit(words := "verify logs --checkpoint notes --public-key old.pub")
    for name in "ab":
        Path(f"logs/{name}.jsonl").unlink()
        assert "FAILED" in audit(words, 1)


def test_a_running_log_hands_them_out():
    notes = queue.Queue()
    options = {"signing_key": "old.key", "on_checkpoint": notes.put}
    with AuditLog("log", checkpoint_every=0.01, **options):
        assert check(notes.get(timeout=WAIT)).unvouched == 0
        write("log", FIRST)
        while check(notes.get(timeout=WAIT)).unvouched:
            pass
    write("log", SECOND, **options)
    assert check(notes.get_nowait()).unvouched == 0 and notes.empty()


def test_mistakes(audit):
    write("log", FIRST)
    secret = Path("old.key").read_text()
    audit("keygen old", 2)
    audit("verify log --public-key old.pub", 2)
    for wrong in (lambda: checkpoint("log", "old.pub"), lambda: check("note\n", keys=secret)):
        with pytest.raises(ConfigError, match="is not a") as raised:
            wrong()
        assert secret[-20:] not in str(raised.value)
    with pytest.raises(ConfigError, match="go together"):
        AuditLog("log", signing_key="old.key")
    Path("changed").write_text(Path("log").read_text().replace("word", "ward"))
    with pytest.raises(AuditError, match="does not verify"):
        checkpoint("changed", secret)


def test_a_record_that_was_added_without_the_key_is_not_signed():
    notes = []
    log = AuditLog("log", key="k", signing_key="old.key", on_checkpoint=notes.append)
    start = b'{"v":3,"n":1,"prev":"%s","part":[0]' % log.head.encode()
    with open("log", "ab") as file:
        file.write(Sealer(None).seal(start, {"erasure_end": {"time": 0}})[0])
    with pytest.raises(AuditError, match="forged"):
        log.close()
    assert not notes
