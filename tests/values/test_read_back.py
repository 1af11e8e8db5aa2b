"""What we accept we can read back, and a reader takes what a later release may write."""

import datetime
import enum
import json
import uuid

import attrs
import pytest
from audit_helpers import events_of, replayed, rich_events, write
from helpers import ROOT
from odd_requests import ODD_REQUESTS

from llmevents import (
    ConfigError,
    Message,
    ProviderPart,
    Text,
    Tool,
    ToolCall,
    event_from_dict,
    message_from_dict,
    to_dict,
    to_wire,
)
from llmevents.audit import read, verify
from llmevents.cli import main
from llmevents.client.providers import PROVIDERS

# The first release wrote this, from the model-written calls in odd_requests.py.
ODD_LOG = ROOT / "tests/data/audit-v1-odd-values.jsonl"


def stored(value):
    return json.loads(json.dumps(to_dict(value), allow_nan=False))


@pytest.mark.parametrize("name", ODD_REQUESTS)
def test_an_odd_request_is_sent_logged_and_read_back(name, llm_server, tmp_path):
    llm_server.add("Hello")
    events = events_of(llm_server.client().stream(**ODD_REQUESTS[name]()))
    assert events[-1].message.complete
    write(tmp_path / "log", events)
    start, *rest = read(tmp_path / "log")
    assert rest == events[1:]
    assert start.request.tools == events[0].request.tools
    for message, sent in zip(start.request.messages, events[0].request.messages, strict=True):
        assert message.parts == sent.parts
    in_old_log = next(event for event in read(ODD_LOG) if event.stream_id == name)
    # Messages had no `provider_data` when that log was written.
    messages = tuple(attrs.evolve(each, provider_data={}) for each in start.request.messages)
    assert in_old_log.request == attrs.evolve(start.request, messages=messages)


def test_none_is_empty():
    assert (Tool("f", None), Text(None)) == (Tool("f", ""), Text(""))


def test_an_id_or_a_name_may_be_an_object():
    id, model = uuid.uuid4(), enum.Enum("Model", {"SMALL": "small-1"}).SMALL
    message = message_from_dict(stored(Message("user", "Hi", id=id, model=model)))
    assert (message.id, message.model) == (str(id), "small-1")


@pytest.mark.parametrize("time", [float("inf"), float("nan"), 10**400])
def test_a_time_that_json_cannot_hold(time, tmp_path):
    write(tmp_path / "log", [attrs.evolve(event, time=time) for event in rich_events()])
    assert replayed(tmp_path / "log") == rich_events()


def test_a_log_that_the_first_release_could_not_read_opens_whole(capsys):
    assert verify(ODD_LOG).ok
    ends = [event for event in replayed(ODD_LOG) if event.type == "message_end"]
    assert [(e.stream_id, e.message.text) for e in ends] == [(n, "Hello") for n in ODD_REQUESTS]
    for action in ("list", "show", "stats"):
        assert main(["audit", action, str(ODD_LOG)]) == 0
    assert capsys.readouterr().out.count("assistant: Hello") == len(ODD_REQUESTS)


def test_any_value_in_a_callers_dict_is_stored_as_json():
    arguments = {"day": datetime.date(2026, 1, 2), "n": float("nan"), 5: {1}, None: b"a"}
    message = message_from_dict(stored(Message.assistant(ToolCall("c", "f", arguments))))
    assert message.parts[0].arguments == {"day": "2026-01-02", "n": None, "5": [1], "": "YQ=="}


@pytest.mark.parametrize(
    ("tool", "error", "words"),
    [
        (lambda: Tool(None), ConfigError, "needs a name"),
        (lambda: Tool("f", {"type": "object"}), TypeError, "Pass the schema as parameters="),
        (lambda: {"name": "f", "parameters": ["city"]}, ConfigError, "must be a dict"),
    ],
)
def test_what_no_provider_takes_is_refused_before_sending(tool, error, words, llm_server):
    with pytest.raises(error, match=words):
        llm_server.client().stream("Hi", tools=[tool()])


def test_a_providers_own_tool_stays_a_dict(llm_server):
    llm_server.add("Hello")
    tool = {"name": "f", "parameters": {}, "input_schema": {"type": "object"}}
    start = events_of(llm_server.client("anthropic").stream("Hi", tools=[tool]))[0]
    assert event_from_dict(stored(start)) == start


def test_unknown_stop_reasons_and_error_kinds():
    data = stored(rich_events()[-1])
    data["message"] |= {"stop_reason": "later", "error": {"kind": "later", "detail": "why"}}
    data["observation"]["finish"] = "later"
    end = event_from_dict(data)
    assert (end.message.stop_reason, end.observation.finish) == ("other", "other")
    assert (end.message.error.kind, end.message.error.detail) == ("provider", "why")
    assert not end.message.complete and not end.message.tool_calls


def test_unknown_parts():
    later = {"type": "hologram", "frames": [1]}
    part = ProviderPart("hologram", later)
    call = ToolCall("c", "f")
    data = stored(Message.tool_result(call, "Sunny"))
    data["parts"][0]["content"].append(later)
    data["parts"].append(later)
    message = message_from_dict(data)
    assert (message.parts[0].content, message.parts[1]) == ((Text("Sunny"), part), part)
    assert message_from_dict(stored(message)) == message
    added = {"type": "part_added", "stream_id": "s", "seq": 1, "time": 0, "block": 0, "part": later}
    assert event_from_dict(added).part == part
    for provider in PROVIDERS:
        with pytest.warns(UserWarning, match="hologram"):
            sent = str(to_wire([Message.user("Hi"), Message.assistant(call), message], provider))
        assert "Sunny" in sent and "hologram" not in sent
