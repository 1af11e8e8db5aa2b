"""Every release must open data/audit-v3.jsonl, a model-written log. Never write it again.

Two writers made it over three days. It was pruned, torn, signed, and erased in mid-answer.
"""

import shutil
from pathlib import Path

from audit_helpers import replayed, rich_events, write
from helpers import ROOT

from llmevents.audit import turns, verify
from llmevents.audit.erasure import erase

LOG, KEY = ROOT / "tests/data/audit-v3.jsonl", "version-3"
PROOF = {"checkpoints": LOG.with_suffix(".checkpoint"), "public_keys": LOG.with_suffix(".pub")}


def test_it_verifies_with_its_key_and_for_an_outsider():
    for report in (verify(LOG, KEY), verify(LOG, **PROOF)):
        assert report.ok and report.pruned and len(report.torn) == 1
        assert [(e.by, e.reason, e.calls) for e in report.erasures] == [("staff-3", "ticket 9", 1)]
    assert verify(LOG, **PROOF).unvouched == 0


def test_it_reads_and_replays():
    found = {turn.id: turn.content for turn in turns(LOG)}
    assert found == {"erased": "erased", "bare": "not logged", "kept": "kept"}
    assert [turn.id for turn in turns(LOG, since="2026-03-03")] == ["kept"]
    deltas = [event.delta for event in replayed(LOG, "kept") if event.type == "text_delta"]
    assert len(deltas) > 2 and "".join(deltas) == "Café ☔, and more rain."


def test_it_can_be_continued_and_erased_by_a_redacted_tag(tmp_path):
    path = Path(shutil.copy(LOG, tmp_path))
    write(path, rich_events(), key=KEY)
    assert erase(path, KEY, where={"user": "bob@example.org"}) == ("kept",)
    assert verify(path, KEY, **PROOF) and "Café" not in path.read_text("utf-8")
