"""One model-written body for each kind of fault that real servers are reported to have."""

import json

import pytest
from helpers import ROOT, feed, parse, stride

from llmevents import Parser, Text, event_from_dict, to_dict
from llmevents.testing import check_grammar

BODIES = sorted(p for p in (ROOT / "tests/quirks").glob("*/*") if p.suffix != ".json")
each_quirk = pytest.mark.parametrize("path", BODIES, ids=lambda p: f"{p.parent.name}-{p.stem}")


@each_quirk
def test_quirk(path, event_snapshot):
    expected = json.loads(path.with_suffix(".expected.json").read_bytes())
    events = parse(path.read_bytes(), path.parent.name)
    message = events[-1].message
    texts = [part for part in message.parts if isinstance(part, Text)]
    wanted_ids = [call["id"] for call in expected["tool_calls"]]
    assert {
        "outcome": "error" if message.error else "ok",
        "text": "".join(part.text for part in texts if not part.refusal),
        "refusal": "".join(part.text for part in texts if part.refusal),
        "thinking": message.thinking,
        "finish_reason": message.raw_stop_reason,
        "input_tokens": message.usage.input_tokens,
        "output_tokens": message.usage.output_tokens,
        "tool_calls": [
            {"id": wanted and call.id, "name": call.name, "arguments": call.arguments}
            for call, wanted in zip(message.tool_calls, wanted_ids, strict=True)
        ],
    } == {key: value for key, value in expected.items() if key not in ("source", "notes")}
    assert events == event_snapshot
    assert [event_from_dict(json.loads(json.dumps(to_dict(e)))) for e in events] == events
    if not message.error:
        assert feed([path.read_bytes()]) == events


@each_quirk
def test_no_cut_passes_as_whole(path):
    body, format = path.read_bytes(), path.parent.name
    whole = feed([body], format)
    for cut in range(0, len(body), 3 * stride(13)):
        events = feed([body[:cut]], format)
        check_grammar(events)
        end = events[-1]
        said_so = end.message.raw_stop_reason or end.observation.saw_end_marker
        assert not end.message.complete or said_so or events[:-1] == whole[:-1], cut
        if end.observation.last_frame == "partial" and end.message.error:
            assert end.message.error.kind != "malformed", cut
        parser = Parser(format)
        check_grammar(parser.feed(body[:cut]) + parser.cancel())
