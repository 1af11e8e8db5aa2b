"""Messages, errors and the JSON form."""

import datetime
import json
import pickle
from decimal import Decimal

import attrs
import pytest
from helpers import DONE, chunk, failure_of, rich_reply

from llmevents import (
    ConfigError,
    Image,
    Message,
    Parser,
    Policy,
    Stream,
    TextDelta,
    Thinking,
    ThinkingDelta,
    Tool,
    ToolCall,
    ToolCallDelta,
    Usage,
    event_from_dict,
    message_from_dict,
    to_dict,
)
from llmevents.testing import Reply

PNG = b"\x89PNG\r\n\x1a\n0000"
CALL = ToolCall("c", "f", {"a": 1})


def stored(value):
    return json.loads(json.dumps(to_dict(value)))


def test_a_request_and_a_retry_survive_the_json_form(llm_server, bus, event_recorder):
    llm_server.add(Reply.http_error(429, headers={"retry-after": "0"}), rich_reply())
    history = [
        Message.user("Look", Image(data=PNG), Image(url="http://127.0.0.1/a.png")),
        Message.assistant(CALL),
        Message.tool_result(CALL, ["seen", Image(data=PNG)], is_error=True),
    ]
    tools = [Tool("f", strict=True), {"type": "web_search", "name": "search"}]
    options = {"thinking": True, "temperature": 1, "metadata": {"tags": ("a",)}, "raw_frames": True}
    llm_server.client(bus=bus).stream(history, tools=tools, **options).run()
    events = event_recorder.events
    assert {"retry", "raw_frame"} < set(event_recorder.types)
    assert [event_from_dict(stored(event)) for event in events] == events
    assert [event_from_dict(stored(event)).time for event in events] == [e.time for e in events]


def test_unknown_keys_are_ignored():
    message = Message.assistant("Hi", CALL)
    data = stored(message) | {"new": 1}
    data["parts"][0]["new"] = data["usage"]["new"] = 1
    assert message_from_dict(data) == message


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ({"type": "text_detla"}, "not an event"),
        ([], "not an event"),
        ({"type": "text_delta", "stream_id": "s"}, "missing .* 'delta'"),
        (stored(TextDelta("s", 0, 0, 0, "x")) | {"delta": 5}, "TextDelta.delta: expected str"),
    ],
)
def test_a_bad_record_names_its_fault(data, words):
    with pytest.raises(ValueError, match=words):
        event_from_dict(data)


def test_the_json_form_shares_nothing():
    message = Message.assistant(ToolCall("c", "f", {"a": [1]}))
    to_dict(message)["parts"][0]["arguments"]["a"].append(2)
    assert message.tool_calls[0].arguments == {"a": [1]}


def test_events_are_frozen_and_equal_without_time():
    event = TextDelta("s", 1, 10.0, 0, "x")
    assert event == attrs.evolve(event, time=11.0) == pickle.loads(pickle.dumps(event))
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        event.delta = "y"


@pytest.mark.parametrize(
    ("content", "text"), [("x", "x"), ({"é": 1}, '{"é": 1}'), (["a"], '["a"]'), (None, "null")]
)
def test_a_tool_result_may_be_any_json_value(content, text):
    assert Message.tool_result(CALL, content).parts[0].text == text


def test_a_tool_result_may_have_dates_as_keys():
    result = Message.tool_result(CALL, {"rain": {datetime.date(2026, 1, 2): 3}}).parts[0]
    assert result.text == '{"rain": {"2026-01-02": 3}}'


def test_a_stream_error_pickles_and_prints_on_one_safe_line():
    error = failure_of(Stream(b'{"error": "a\\nb\\u001b[2J"}'))
    assert str(pickle.loads(pickle.dumps(error))) == "provider: a b\ufffd[2J"


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda: Parser("antropic"), ConfigError, "Did you mean 'anthropic'"),
        (lambda: Parser().feed("text"), TypeError, "takes bytes"),
        (lambda: Parser(policy="strict"), TypeError, "Policy.STRICT"),
        (lambda: Policy(max_blocks=0), ConfigError, "max_blocks must be more than 0"),
        (lambda: Policy(max_blocks=None), ConfigError, "max_blocks must be a number"),
        (lambda: Stream("reply.sse"), TypeError, "pass a Path"),
        (lambda: Stream(chunk() + DONE, metadata={"a": object()}), ConfigError, "JSON values"),
        (lambda: Image(data=b"text"), ValueError, "media_type"),
        (lambda: Message.tool_result("call_1", "x"), TypeError, "ToolCall itself"),
        (lambda: Message.user(5), TypeError, "strings and parts"),
    ],
)
def test_mistakes_are_named(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake()


@pytest.mark.parametrize("cls", [TextDelta, ThinkingDelta, ToolCallDelta])
def test_a_quickly_made_delta_is_the_same_as_any_other(cls):
    reply = Reply(Thinking("x"), "x", ToolCall("call_1", "f", {}, raw_arguments="{}"), delta_size=1)
    *_, quick = (event for event in reply.stream(stream_id="s") if type(event) is cls)
    rest = {ThinkingDelta: (0, "x"), TextDelta: (1, "x"), ToolCallDelta: (2, "call_1", "}")}
    usual = cls("s", quick.seq, quick.time, *rest[cls])
    assert (type(quick), attrs.astuple(quick), hash(quick)) == (
        cls,
        attrs.astuple(usual),
        hash(usual),
    )
    assert pickle.loads(pickle.dumps(quick)) == usual
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        quick.delta = "y"


def test_every_field_of_a_message_is_stored_and_compared():
    plain = Message.assistant("Hi")
    usage = Usage(cost=Decimal("0.0012"), cache_write_1h_tokens=7)
    for change in ({"usage": usage}, {"provider_data": {"container": "c1"}}):
        marked = attrs.evolve(plain, **change)
        assert plain != marked == message_from_dict(json.loads(json.dumps(to_dict(marked))))
