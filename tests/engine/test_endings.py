"""Every row of the policy table, and every way for a stream to end."""

import attrs
import pytest
from helpers import (
    CLAUDE_START,
    DONE,
    POLICIES,
    block,
    chunk,
    claude_call,
    claude_end,
    claude_text,
    fragment,
    named,
    parse,
    reply_of,
    sse,
    verdict,
)

from llmevents import ErrorInfo, Parser, Policy, Usage
from llmevents.testing import check_grammar

HI, STOP = chunk(content="Hi"), chunk("stop")
CALL, CALLS = fragment('{"a":1}', "f", "c1"), chunk("tool_calls")
USAGE = sse({"choices": [], "usage": {"prompt_tokens": 4, "completion_tokens": 2}})
CLAUDE_HI = CLAUDE_START + claude_text(0, "Hi")
BAD_CALL = "invalid_tool_call"

# The verdicts are those of LENIENT, DEFAULT and STRICT.
ROWS = {
    "whole": (HI + STOP + DONE, "stop stop stop"),
    "finish-without-marker": (HI + STOP, "stop stop truncated"),
    "marker-without-finish": (HI + DONE, "stop stop truncated"),
    "neither": (HI, "stop truncated truncated"),
    "neither-and-no-content": (chunk(role="assistant"), "truncated truncated truncated"),
    "last-frame-cut": (HI + STOP + USAGE[:30], "stop truncated truncated"),
    "marker-cut": (HI + STOP + DONE[:9], "stop truncated truncated"),
    "no-last-blank-line": (HI + STOP + DONE[:-1], "stop stop truncated"),
    "empty-body": (b"", "truncated truncated truncated"),
    "no-choice-0": (
        sse({"choices": [{"index": 1, "delta": {"content": "x"}}]}) + DONE,
        "malformed malformed malformed",
    ),
    "invalid-utf8": (HI.replace(b"Hi", b"H\xff") + STOP + DONE, "stop stop malformed"),
    "not-json": (HI + b"data: oops\n\n" + STOP + DONE, "malformed malformed malformed"),
    "wrong-shape": (HI + chunk(content=True) + STOP + DONE, "malformed malformed malformed"),
    "filler": (
        HI + b"data:\n\ndata: null\n\ndata: : hi\n\nevent: progress\ndata: 40%\n\nx: y\n\n"
        b'event: status\ndata: {"message":"queued"}\n\n' + STOP + DONE,
        "stop stop stop",
    ),
    "call-without-name": (fragment("{}", id="c1") + CALLS + DONE, f"{BAD_CALL} " * 3),
    "arguments-cut": (fragment('{"a', "f", "c1") + chunk("length") + DONE, f"{BAD_CALL} " * 3),
    "arguments-not-object": (fragment("[1]", "f", "c1") + CALLS + DONE, f"{BAD_CALL} " * 3),
    "arguments-null": (
        fragment("null", "f", "c1") + CALLS + DONE,
        f"tool_calls tool_calls {BAD_CALL}",
    ),
    "arguments-empty": (fragment("", "f", "c1") + CALLS + DONE, "tool_calls " * 3),
    "arguments-empty-at-limit": (
        fragment("", "f", "c1") + chunk("length") + DONE,
        f"{BAD_CALL} " * 3,
    ),
    "arguments-empty-at-eof": (fragment("", "f", "c1"), f"{BAD_CALL} truncated truncated"),
    "calls-then-limit": (CALL + chunk("length") + DONE, f"length length {BAD_CALL}"),
    "calls-then-filter": (
        CALL + chunk("content_filter") + DONE,
        f"content_filter content_filter {BAD_CALL}",
    ),
    "tool-finish-without-call": (HI + CALLS + DONE, f"stop stop {BAD_CALL}"),
    "call-without-id": (fragment("{}", "f") + CALLS + DONE, f"tool_calls tool_calls {BAD_CALL}"),
    "claude-no-marker": (CLAUDE_HI + claude_end(marker=False), "stop stop truncated"),
    "claude-cut-after-stop-reason": (CLAUDE_HI + claude_end()[:-9], "stop stop truncated"),
    "claude-cut-in-stop-reason": (CLAUDE_HI + claude_end()[:50], "stop truncated truncated"),
    "claude-unknown-event": (CLAUDE_HI + named("news", delta=3) + claude_end(), "stop stop stop"),
    "claude-known-event-not-json": (
        CLAUDE_HI + b"event: content_block_delta\ndata: oops\n\n" + claude_end(),
        "malformed malformed malformed",
    ),
    "claude-unknown-block": (
        CLAUDE_START + block(0, {"type": "hologram", "size": 3}) + claude_end(),
        "stop stop malformed",
    ),
    "claude-empty-call-at-limit": (
        CLAUDE_START + claude_call(0) + claude_end("max_tokens"),
        f"{BAD_CALL} " * 3,
    ),
}


def format_of(row):
    return "anthropic" if row.startswith("claude") else "openai-chat"


@pytest.mark.parametrize("row", ROWS)
def test_policy_row(row, event_snapshot):
    body, expected = ROWS[row]
    runs = {name: parse(body, format_of(row), policy) for name, policy in POLICIES.items()}
    assert [verdict(events[-1].message) for events in runs.values()] == expected.split()
    assert runs["default"] == event_snapshot
    for name in ("lenient", "strict"):
        if runs[name] != runs["default"]:
            assert runs[name] == event_snapshot(name=name)


@pytest.mark.parametrize(
    ("word", "reason"),
    [
        ("eos", "stop"),
        ("model_length", "length"),
        ("SAFETY", "content_filter"),
        ("refusal", "refusal"),
        ("pause_turn", "pause"),
        ("novel", "other"),
        ("abort", "error"),
        ("insufficient_system_resource", "error"),
        ("schema_enforcement_failed", "error"),
    ],
)
def test_stop_word(word, reason, event_snapshot):
    events = parse(CALL + chunk(word) + DONE)
    message = events[-1].message
    assert message.stop_reason == ("tool_calls" if reason == "stop" else reason)
    assert message.raw_stop_reason == word
    assert len(message.tool_calls) == message.complete == (reason == "stop")
    assert events == event_snapshot


@pytest.mark.parametrize("how", ["cancel", "fail"])
def test_broken_off(how, event_snapshot):
    parser = Parser("openai-chat")
    body = CALL + fragment('{"b', "g", "c2", 1) + fragment("", "h", "c3", 2) + HI
    events = parser.feed(body + chunk(usage={"prompt_tokens": 9}))
    events += parser.cancel() if how == "cancel" else parser.fail(ErrorInfo("connection", "reset"))
    check_grammar(events)
    assert events == event_snapshot
    assert events[-1].message.usage == Usage(input_tokens=9)
    assert parser.feed(HI) == parser.close() == parser.cancel() == []


def test_a_gateways_extra_stop_does_not_hide_the_token_limit():
    assert reply_of(HI + chunk("length") + STOP + DONE).stop_reason == "length"


@pytest.mark.parametrize("policy", POLICIES.values(), ids=POLICIES)
def test_a_read_error_fails_even_after_the_finish_reason(policy):
    parser = Parser("openai-chat", policy=policy)
    parser.feed(HI + STOP)
    assert parser.fail(ErrorInfo("connection"))[-1].message.error.kind == "connection"


def test_a_read_error_after_the_end_marker_is_no_failure():
    parser = Parser("openai-chat")
    parser.feed(HI + STOP + DONE[:-1])
    assert parser.fail(ErrorInfo("connection"))[-1].message.complete


@pytest.mark.parametrize(("body", "retryable"), [(HI, True), (HI + STOP + USAGE, False)])
def test_a_call_that_was_paid_for_is_not_retryable(body, retryable):
    parser = Parser("openai-chat")
    parser.feed(body)
    end = parser.fail(ErrorInfo("connection", retryable=True))[-1]
    assert end.message.error.retryable is retryable


def test_usage_and_finish_in_the_error_frame_count():
    choice = {"delta": {}, "finish_reason": "length"}
    frame = {"error": {"message": "no"}, "choices": [choice], "usage": {"prompt_tokens": 3}}
    message = reply_of(HI + sse(frame) + chunk(content="late"))
    assert (message.text, message.raw_stop_reason, message.error.detail) == ("Hi", "length", "no")
    assert message.usage.input_tokens == 3


def test_accept_eof_is_asked_only_about_incomplete_endings():
    asked = []
    policy = attrs.evolve(Policy.STRICT, accept_eof=lambda seen: not asked.append(seen))
    assert reply_of(HI + STOP + DONE, policy=policy).complete
    assert not asked
    assert reply_of(HI + STOP, policy=policy).complete
    assert (asked[0].finish, asked[0].saw_end_marker) == ("stop", False)


def test_an_accept_eof_that_raises_still_ends_the_stream():
    error = reply_of(HI, policy=Policy(accept_eof=lambda seen: 1 / 0)).error
    assert error.kind == "truncated"
    assert "ZeroDivisionError" in error.detail


def test_observation_counts_but_holds_no_content():
    body = b": hi\n\n" + chunk(content="secret") + CALLS + fragment('{"secret":1}', "secret", "c")
    seen = parse(body + chunk("secret"))[-1].observation
    assert "secret" not in repr(seen)
    assert (seen.outcome, seen.frames, seen.comments, seen.finish_frames) == ("clean_eof", 4, 1, 2)
    assert (seen.tool_fragments, seen.tool_argument_bytes) == (1, 12)
    assert seen.fragment_after_finish and seen.tool_arguments_valid and not seen.content_closed


@pytest.mark.parametrize(
    ("body", "format", "words"),
    [
        (b"Bad Gateway\n", "openai-chat", "not a stream of events: Bad Gateway"),
        (b"\n<html><body>Log in</body></html>", None, "web page"),
        (CLAUDE_HI + claude_end(), "openai-chat", "looks like format='anthropic'"),
        (HI + STOP + DONE, "anthropic", "looks like format='openai-chat'"),
        (b'{"hello": 1}', None, "not any known format"),
        (b'{\n "detail": "Not Found"\n}', None, "Not Found"),
        (b'[{"error": {"message": "wrapped"}}]', "openai-chat", "wrapped"),
        (HI + b"event: error\ndata: out of memory\n\n", "openai-chat", "out of memory"),
        (HI + sse({"object": "error", "message": "bare"}), "openai-chat", "bare"),
        (HI + sse({"choices": [], "x_groq": {"error": "over capacity"}}), None, "over capacity"),
        (CLAUDE_HI + named("message_start", message={"id": "n"}), "anthropic", "second message"),
        (CLAUDE_HI + CLAUDE_HI, "anthropic", "second message"),
    ],
)
def test_the_error_names_the_cause(body, format, words):
    assert words in reply_of(body, format).error.detail
