"""Every release must read data/events-v1.jsonl, which is model-written. Never write it again."""

import json

from helpers import ROOT

from llmevents import event_from_dict, message_from_dict, to_dict

LINES = (ROOT / "tests/data/events-v1.jsonl").read_bytes().splitlines()
STORED = [json.loads(line) for line in LINES]


def holds(now, stored):
    """Later releases may add fields."""
    if isinstance(stored, dict):
        return all(holds(now[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return all(holds(*pair) for pair in zip(now, stored, strict=True))
    return now == stored


def test_events_open_whole():
    assert len({data["type"] for data in STORED}) == 15
    for data in STORED:
        assert holds(to_dict(event_from_dict(data)), data)


def test_messages_open_whole():
    messages = [data["message"] for data in STORED if data["type"] == "message_end"]
    assert len({message["format"] for message in messages}) == 6
    for data in messages:
        assert holds(to_dict(message_from_dict(data)), data)
