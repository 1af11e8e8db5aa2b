"""Every release must read data/relay-v2.json, a model-written turn. Never write it again."""

import json

from helpers import ROOT

from llmevents.relay import RedisFollower
from llmevents.testing import check_grammar

from relay_helpers import relay_fixture, unstarted_fixture  # noqa: F401  # isort: skip


def test_a_follower_and_a_consumer_read_it(relay):
    for key, entries in json.loads((ROOT / "tests/data/relay-v2.json").read_text("utf-8")).items():
        for entry_id, fields in entries.items():
            relay.admin.xadd(key, fields, entry_id)
    check_grammar(events := list(RedisFollower(relay.url, "r")))
    answers = [event.message.text for event in events if event.type == "message_end"]
    assert (answers, events[-1].outcome) == (["Looking.", "Found it.", "Done."], "ok")
    (consumer := relay.consume()).reach(len(events))
    assert consumer.events == events
