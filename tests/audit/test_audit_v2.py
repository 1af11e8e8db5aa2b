"""Every release must open data/audit-v2.jsonl, a model-written log. Never write it again.

It was converted from version 1, pruned, torn twice, and erased while a call was under way.
"""

import shutil
from pathlib import Path

from audit_helpers import replayed, rich_events, write
from helpers import ROOT

from llmevents import Image
from llmevents.audit import checkpoint, read, verify
from llmevents.audit.checkpoints import write_key_pair
from llmevents.audit.conversion import convert
from llmevents.audit.erasure import erase

LOG = ROOT / "tests/data/audit-v2.jsonl"
KEY = "version-2"
BEFORE_ERASURE = "1f564c623d6f0fd65521b0e138bcc9d90de5a4a2101b20607af5de528667b932"
HEAD = "aa021c3eb701197e926bf1a2baf99ada57945c991586fd0052b910be88bf4e83"


def test_it_verifies():
    report = verify(LOG, KEY, expect_head=BEFORE_ERASURE)
    assert (report.ok, report.head, report.unfinished) == (True, HEAD, ("crashed",))
    assert (len(report.torn), report.erased, report.pruned) == (1, 2, 9)


def test_it_reads():
    starts = {event.stream_id: event for event in read(LOG) if event.type == "message_start"}
    request = starts["second"].request
    texts = [message.text for message in request.messages]
    assert texts == ["Weather here?", "Rain.", "Go on", "More rain.", "Go on"]
    assert request.messages[0].parts[1] == Image(data=b"GIF89a")
    assert (request.system, request.tools[0].name) == ("Be brief.", "get_weather")
    assert starts["summary"].request.messages[1:] == request.messages[3:]
    for id in ("erased", "under way"):
        assert (starts[id].request, starts[id].metadata) == (None, {"erased": True})


def test_it_replays():
    assert replayed(LOG, "second")[-1].message.text == "Café ☔"
    assert replayed(LOG, "turn")[-1].outcome == "ok"
    assert replayed(LOG, "crashed")[-1].message.error.kind == "truncated"


def test_it_can_be_continued_and_erased(tmp_path):
    path = Path(shutil.copy(LOG, tmp_path))
    write(path, rich_events(), key=KEY)
    assert len(erase(path, KEY, where={"user": "bob"})) == 5
    assert verify(path, KEY, expect_head=HEAD) and b"Weather" not in path.read_bytes()


def test_it_can_be_converted_and_signed(tmp_path):
    path, new = Path(shutil.copy(LOG, tmp_path)), tmp_path / "new"
    convert(path, new, KEY)
    assert list(read(new)) == list(read(path))
    private, public = write_key_pair(tmp_path / "signer")
    assert verify(new, checkpoints=checkpoint(new, private, KEY), public_keys=public)
