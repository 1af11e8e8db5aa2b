"""Every release must read data/relay-v1.json, model-written Redis keys. Never write it again."""

import json

from audit_helpers import cited_events
from helpers import ROOT
from relay_helpers import drained

from llmevents.relay import RedisFollower
from llmevents.testing import check_grammar

from relay_helpers import relay_fixture, unstarted_fixture  # noqa: F401  # isort: skip

KEYS = json.loads((ROOT / "tests/data/relay-v1.json").read_text("utf-8"))
ENDINGS = {
    "cited": ("About tides.\r\n", "tool_calls", None),
    "cut": ("Café ☕, ", "error", "the publisher was closed"),
    "dead": ("Café ☕, ", "error", "its producer is gone, or Redis has lost the rest"),
}


def load(relay, edit=lambda fields: fields):
    for key, entries in KEYS.items():
        for entry_id, fields in entries.items():
            relay.admin.xadd(key, edit(fields), entry_id)


def ending(events):
    check_grammar(events)
    message = events[-1].message
    return message.text, message.stop_reason, message.error and message.error.detail


def test_a_follower_and_a_consumer_read_it(relay):
    load(relay)
    consumer = relay.consume(timeout=0.1)
    consumer.ended(len(ENDINGS))
    for stream_id, expected in ENDINGS.items():
        events = drained(RedisFollower(relay.url, stream_id, timeout=0.1))
        assert ending(events) == expected
        assert consumer.of(stream_id) == events


def test_fields_and_types_of_event_that_a_later_release_adds_are_skipped(relay):
    def later(fields):
        event = {"event": fields["event"].replace("raw_frame", "new")} if "event" in fields else {}
        return fields | event | {"colour": "red"}

    load(relay, later)
    events = list(RedisFollower(relay.url, "cited"))
    check_grammar(events, coalesced=True)
    assert events[-1].message.complete and "raw_frame" not in [event.type for event in events]


def test_what_is_written_today_has_its_fields(relay):
    def shapes(keys):
        return {(key.split(":")[1], *fields) for key, entries in keys for fields in entries}

    relay.publish(cited_events())
    relay.publish(cited_events()[:5])
    written = [
        (key.decode(), [map(bytes.decode, fields) for _, fields in relay.admin.xrange(key)])
        for key in relay.admin.scan_iter(_type="stream")
    ]
    assert shapes(written) == shapes((key, entries.values()) for key, entries in KEYS.items())
