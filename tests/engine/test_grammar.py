"""The assembler's rules, on bodies that differ from the quirk files of the same kind."""

import json

import pytest
from helpers import (
    CLAUDE_START,
    DONE,
    block,
    chunk,
    claude_call,
    claude_end,
    claude_text,
    feed,
    fragment,
    named,
    parse,
    reply_of,
    rich_reply,
    sse,
)

from llmevents import Parser, Stream, Usage
from llmevents.formats.registry import FORMATS

END = chunk("tool_calls") + DONE


def calls_of(*fragments):
    message = reply_of(b"".join(fragments) + END)
    return (
        message.error.kind if message.error else [(c.name, c.arguments) for c in message.tool_calls]
    )


@pytest.mark.parametrize("format", FORMATS)
def test_full_reply(format, event_snapshot):
    assert parse(rich_reply().body(format), format) == event_snapshot


def test_raw_frames(event_snapshot):
    body = CLAUDE_START + claude_text(0, "Hi") + claude_end()
    assert list(Stream(body, raw_frames=True, metadata={"user": 7})) == event_snapshot


def test_interleaved_blocks(event_snapshot):
    body = chunk(reasoning="Hm") + fragment('{"a"', "f", "c1") + chunk(content="So")
    body += fragment(":1}") + chunk(content=" far") + fragment("{}", "g", "c2", 1)
    assert parse(body + chunk(reasoning="More") + END) == event_snapshot


def test_citations(event_snapshot):
    def note(url):
        return {"type": "url_citation", "url_citation": {"url": url, "title": "T", "content": "C"}}

    body = chunk(annotations=[note("early")]) + chunk(content="Fact.")
    body += chunk(output_blocks=[{"type": "citation", "url": "block", "title": "B", "text": "X"}])
    body += chunk(content_blocks=[{"type": "citation", "citation": {"url": "alias"}}])
    body += sse({"choices": [], "citations": ["whole"]}) * 2
    events = parse(body + fragment("{}", "f", "c") + chunk(annotations=[note("late")]) + END)
    message = events[-1].message
    assert [c.url for c in message.parts[0].citations] == ["early", "block", "alias", "late"]
    assert [c.url for c in message.sources] == ["whole"]
    assert events == event_snapshot


def test_a_citation_whose_text_never_comes_is_kept():
    message = reply_of(chunk(annotations=[{"url": "u"}]) + chunk("stop") + DONE)
    assert [citation.url for citation in message.sources] == ["u"]


def test_withdrawn_call(event_snapshot):
    fallback = block(0, {"type": "fallback", "to": {"model": "other"}})
    body = CLAUDE_START + claude_call(0, '{"a"', incomplete=True) + fallback
    events = parse(body + claude_text(1, "Instead") + claude_end(), "anthropic")
    assert (events[-1].message.stop_reason, events[-1].message.model) == ("stop", "other")
    assert events == event_snapshot


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        (["{}", '{"a":', "1}"], {"a": 1}),
        (["{ }", '{"a":', "{}", "}"], {"a": {}}),
        (['{"a":1}', "{}"], {"a": 1}),
        (["{}", "{}"], {}),
        (['{"a":', "1}", '{"a": 1}'], {"a": 1}),
        (['{"a":', '{"b":1}}', '{"a":', '{"b":1}}'], {"a": {"b": 1}}),
        (["{", '{"a":', '{"a":"x', '{"a":"xy"}'], {"a": "xy"}),
        (["{}", '{"a', '{"a":1}', '{"a":1}'], {"a": 1}),
        ([" ", "\n"], {}),
        (['{"a":"\\ud83c"}'], {"a": "\ufffd"}),
        (['{"a":"\ud83c', '\udf89"}'], {"a": "🎉"}),
    ],
)
def test_resent_arguments_are_resolved(pieces, expected):
    assert calls_of(fragment("", "f", "c"), *map(fragment, pieces)) == [("f", expected)]


@pytest.mark.parametrize(
    "pieces",
    [
        ['{"a":', '{"a":1}'],  # Might be {"a":{"a":1}}, cut short.
        ['{"or":[', '{"or":[{"id":1},{"id":"]}"}]}'],
        ['{"a":{"a":[', '{"a":{"a":[]}}'],
        ['{"files":[', '{"name":"x"}'],
        ['{"a":1}', '{"b":2}'],
        ['{"a":1}', '{"a":1,"b"'],
        ["{}", '{"a":'],
        ['{"a":NaN}'],
        ['{"a":1e999}'],
        ['{"a":1},'],
    ],
)
def test_broken_arguments_are_not_guessed(pieces):
    assert calls_of(fragment("", "f", "c"), *map(fragment, pieces)) == "invalid_tool_call"


A, B = '{"a":1}', '{"b":2}'
ONE, TWO = [("f", {"a": 1})], [("f", {"a": 1}), ("f", {"b": 2})]
ROUTES = {
    "cumulative name": ([("", "ge", "c"), ("", "get"), ("{}", "get")], [("get", {})]),
    "late id": ([("", "f"), (A, None, "c")], ONE),
    "new id and same name on each fragment": ([('{"a"', "f", "1"), (":1}", "f", "2")], ONE),
    "resend with name and id": ([(A, "f", "c"), (A, "f", "c")], ONE),
    "resend with name only": ([(A, "f"), (A, "f")], ONE),
    "name again at the end": ([(A, "f"), ("", "f")], ONE),
    "same arguments, new id": ([(A, "f", "1"), (A, "f", "2")], ONE * 2),
    "one index, headers first": ([("", "f", "1"), (A,), ("", "f", "2"), (B,)], TWO),
    "one index, no ids, headers first": ([("", "f"), (A,), ("", "f"), ('{"b"',), (":2}",)], TWO),
    "one index, no arguments": ([("", "f", "1"), ("", "g", "2")], [("f", {}), ("g", {})]),
    "one index, other name": ([(A, "f"), (B, "g")], [("f", {"a": 1}), ("g", {"b": 2})]),
    "no index, interleaved by id": (
        [
            ('{"a"', "f", "1", None),
            ("", "f", "2", None),
            (":1}", None, "1", None),
            (B, None, "2", None),
        ],
        TWO,
    ),
    "new index on each fragment": ([('{"a"', "f", "c", 0), (":1}", None, "c", 1)], ONE),
    "late name keeps wire order": ([(A, None, "1", 0), (B, "f", "2", 1), ("", "f", None, 0)], TWO),
    "empty slot": ([("", "", "x", 0), (A, "f", "c", 1)], ONE),
    "duplicate ids": ([(A, "f", "c", 0), (B, "f", "c", 1)], TWO),
    "huge index": ([(A, "f", "c", 10**12)], ONE),
}


@pytest.mark.parametrize("case", ROUTES)
def test_fragments_find_their_call(case):
    fragments, expected = ROUTES[case]
    assert calls_of(*(fragment(*fields) for fields in fragments)) == expected


def test_generated_ids_differ_between_streams_only():
    def id_in(stream_id):
        return Stream(fragment("{}", "f") + END, stream_id=stream_id).run().tool_calls[0].id

    assert id_in("a") == id_in("a") != id_in("b")
    assert id_in("a").startswith("call_")


def test_a_whole_sibling_of_a_broken_call_is_complete_but_not_runnable():
    message = reply_of(fragment(A, "f", "1") + fragment('{"b', "f", "2", 1) + END)
    assert [part.complete for part in message.parts] == [True, False]
    assert message.tool_calls == ()


def test_legacy_and_custom_calls():
    legacy = chunk(function_call={"name": "f", "arguments": A})
    assert calls_of(legacy) == ONE
    custom = chunk(tool_calls=[{"index": 0, "id": "c", "custom": {"name": "sql", "input": "SEL"}}])
    (call,) = reply_of(custom + END).tool_calls
    assert (call.kind, call.raw_arguments, call.arguments) == ("custom", "SEL", {})
    assert not reply_of(custom + chunk("length") + DONE).parts[0].complete


def test_each_event_comes_as_soon_as_its_frame_is_whole():
    parser = Parser("anthropic")
    frames = (CLAUDE_START + claude_call(0, "{}") + claude_call(1) + claude_end()).split(b"\n\n")
    assert [[event.type for event in parser.feed(frame + b"\n\n")] for frame in frames[:-1]] == [
        ["message_start"],
        [],
        ["tool_call_start", "tool_call_delta"],
        ["tool_call_end"],
        [],
        ["tool_call_start"],
        ["tool_call_end"],
        ["message_end"],
    ]


@pytest.mark.parametrize(
    ("deltas", "text"),
    [(["\ud83c"], "\ufffd"), (["a\udf89b"], "a\ufffdb"), (["\ud83c", "x"], "\ufffdx")],
)
def test_a_lone_surrogate_is_replaced(deltas, text):
    assert reply_of(b"".join(chunk(content=d) for d in deltas) + DONE).text == text


@pytest.mark.parametrize("format", ["openai-chat", "anthropic"])
@pytest.mark.parametrize(("old", "new"), [(b"\n\n", b"\n"), (b"\n", b"\r"), (b"\n", b"\r\n")])
def test_line_ends_and_missing_blank_lines_change_nothing(format, old, new):
    body = rich_reply().body(format)
    assert parse(body.replace(old, new), format) == parse(body, format)


def test_a_closing_snapshot_is_used_only_for_what_had_no_deltas():
    call = {"id": "c", "function": {"name": "f", "arguments": A}}
    choice = {"message": {"content": "Hi", "tool_calls": [call]}, "finish_reason": "tool_calls"}
    for before in (b"", chunk(content="Hi"), chunk(content="Hi") + fragment(A, "f", "c")):
        message = reply_of(before + sse({"choices": [choice]}) + DONE)
        assert (message.text, len(message.tool_calls)) == ("Hi", 1)


def test_an_indented_whole_reply_is_read():
    body = {"choices": [{"message": {"content": 'a {b} \\ "c"'}}]}
    assert reply_of(json.dumps(body, indent=2).encode(), None).text == 'a {b} \\ "c"'


def test_server_tool_input_and_compaction_are_assembled():
    compaction = block(1, {"type": "compaction"}, {"type": "compaction_delta", "content": "Sum"})
    body = CLAUDE_START + claude_call(0, '{"q"', ":1}", type="server_tool_use") + compaction
    search, summary = reply_of(body + claude_end(), "anthropic").parts
    assert (search.data["input"], summary.data["content"]) == ({"q": 1}, "Sum")


@pytest.mark.parametrize(
    ("wire", "expected"),
    [
        (
            {"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 17}
            | {"completion_tokens_details": {"reasoning_tokens": 5}},
            Usage(input_tokens=10, output_tokens=7, total_tokens=17, reasoning_tokens=5),
        ),
        (
            {"prompt_tokens": 10, "completion_tokens": 2.0, "prompt_cache_hit_tokens": 8},
            Usage(input_tokens=10, output_tokens=2, total_tokens=12, cache_read_tokens=8),
        ),
        ({"prompt_tokens": -1, "completion_tokens": "many"}, Usage()),
    ],
)
def test_usage(wire, expected):
    assert reply_of(chunk("stop", wire, content="x") + DONE).usage == expected


def test_an_all_zero_report_does_not_replace_a_real_one():
    real = chunk(usage={"prompt_tokens": 5, "completion_tokens": 2}, content="x")
    blank = chunk("stop", {"prompt_tokens": 0, "completion_tokens": 0})
    assert reply_of(real + blank + DONE).usage.total_tokens == 7


def test_infinite_logprobs_do_not_break_a_stream():
    body = sse({"choices": [{"delta": {"content": "x"}, "logprobs": [float("-inf")]}]})
    assert reply_of(chunk(role="assistant") + body + DONE).text == "x"


def test_time_never_decreases(monkeypatch):
    clock = iter([5.0, 9.0, 3.0, 4.0, 10.0])
    monkeypatch.setattr("llmevents.engine.assembler.time", lambda: next(clock))
    assert [event.time for event in feed([chunk(content="x") + DONE])] == [5, 9, 9, 9, 10]


def test_a_ping_before_the_reply_does_not_spoil_sniffing():
    assert reply_of(named("ping") + CLAUDE_START + claude_end(), None).format == "anthropic"
