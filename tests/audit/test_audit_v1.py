"""Every release must open data/audit-v1.jsonl, a model-written log. Never write it again."""

import shutil

from audit_helpers import replayed, rich_events, write
from helpers import ROOT

from llmevents import Image
from llmevents.audit import read, verify

LOG = ROOT / "tests/data/audit-v1.jsonl"
KEY = "version-1"
HEAD = "3bd804ed3a772243d8914a5ecfb20b9a98521517feed5b1450b96b5ea86dd10a"


def test_it_verifies():
    report = verify(LOG, KEY)
    assert (report.ok, report.head, report.unfinished) == (True, HEAD, ("crashed",))
    assert len(report.torn) == 1


def test_it_reads():
    events = list(read(LOG))
    assert len({event.type for event in events}) == 15
    assert events[0].request.messages[0].parts[1] == Image(data=b"GIF89a")
    assert (events[-1].stream_id, events[-1].message.usage.total_tokens) == ("bare", 15)


def test_it_replays():
    for stream_id, text, stop_reason in [
        ("retried", "Bring a café umbrella ☔.", "stop"),
        ("cited", "About tides.\r\n", "tool_calls"),
        ("crashed", "Half an ", "error"),
        ("redacted", "The code is [REDACTED].", "error"),
    ]:
        message = replayed(LOG, stream_id)[-1].message
        assert (message.text, message.stop_reason) == (text, stop_reason)


def test_it_can_be_continued(tmp_path):
    path = shutil.copy(LOG, tmp_path)
    head = write(path, rich_events(), key=KEY).head
    report = verify(path, KEY, expect_head=HEAD)
    assert (report.ok, report.head) == (True, head)
