"""Kinds of odd reply, each in every format that can have it. The bodies are model-written."""

import base64
import json
from decimal import Decimal

import pytest
from helpers import (
    CLAUDE_START,
    DONE,
    chunk,
    claude_call,
    claude_end,
    claude_text,
    fragment,
    named,
    reply_of,
    sse,
    verdict,
)
from scenarios import ANSWER, STOP, completed, converse, event, gemini, lines

from llmevents import Policy
from llmevents.testing.writers.bedrock import frame

HI = chunk(content="Hi")
END = chunk("stop") + DONE
TAGS = Policy(think_tags=True)
CLAUDE_STOP = claude_end(marker=False)
BEDROCK_STOP = frame("messageStop", {"stopReason": "end_turn"})
CALL = {"name": "f", "args": {"a": 1}}


def choice(**fields):
    return sse({"choices": [{"index": 0, **fields}]})


def whole(**body):
    return json.dumps(body).encode()


def bedrock_text(index):
    return frame("contentBlockDelta", {"contentBlockIndex": index, "delta": {"text": "Hi"}})


# Endings


@pytest.mark.parametrize("policy", [Policy.DEFAULT, TAGS])
@pytest.mark.parametrize(
    ("format", "start", "stop", "more"),
    [
        ("openai-chat", HI, chunk("stop"), HI),
        ("openai-chat", HI, chunk("stop"), chunk(reasoning="Hm")),
        ("openai-chat", HI, chunk("stop"), fragment("{}", "f", "c")),
        ("openai-chat", HI, chunk("stop"), chunk(audio={"data": "AAAA"})),
        ("openai-chat", chunk(role="assistant"), chunk("stop"), chunk(content="<thi")),
        ("openai-chat", choice(text="Hi"), chunk("stop"), choice(text="Hi")),
        ("gemini", gemini({"text": "Hi"}), STOP, gemini({"text": "Hi"})),
        ("gemini", gemini({"text": "Hi"}), STOP, gemini({"functionCall": CALL})),
        ("gemini", gemini({"text": "Hi"}), STOP, gemini({"executableCode": {"code": "1"}})),
        ("anthropic", CLAUDE_START + claude_text(0, "Hi"), CLAUDE_STOP, claude_text(1, "Hi")),
        ("anthropic", CLAUDE_START, CLAUDE_STOP, claude_call(0, "{}", type="server_tool_use")),
        ("bedrock", bedrock_text(0), BEDROCK_STOP, bedrock_text(1)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_reply_that_goes_on_after_its_finish_reason(format, start, stop, more, policy):
    assert reply_of(start + stop, format, policy).complete
    assert verdict(reply_of(start + stop + more, format, policy)) == "truncated"
    assert reply_of(start + stop + more + stop, format, policy).complete
    assert reply_of(start + stop + more, format, Policy.LENIENT).complete


@pytest.mark.parametrize(
    "after", [chunk(content=""), fragment(""), chunk(usage={"prompt_tokens": 1})]
)
def test_a_frame_without_content_leaves_the_finish_reason(after):
    assert reply_of(fragment("{}", "f", "c") + chunk("tool_calls") + after).complete


def test_more_content_does_not_hide_the_token_limit():
    assert verdict(reply_of(HI + chunk("length") + HI + END)) == "length"


@pytest.mark.parametrize("word", ["stop", None])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"native_finish_reason": "upstream_error"}, "provider"),
        ({"native_finish_reason": "MALFORMED_FUNCTION_CALL"}, "invalid_tool_call"),
        ({"native_finish_reason": "max_output_tokens"}, "length"),
        ({"native_finish_reason": "SAFETY"}, "content_filter"),
        ({"native_finish_reason": "a_new_word"}, "stop"),
        ({"provider_specific_fields": {"native_finish_reason": "MAX_TOKENS"}}, "length"),
        ({"finish_details": {"type": "max_tokens"}}, "length"),
        ({"stop_reason": "max_tokens"}, "length"),
        ({"stop_reason": "error"}, "stop"),  # This is the caller's own stop sequence.
    ],
)
def test_the_models_own_finish_reason(word, fields, expected):
    assert verdict(reply_of(HI + choice(finish_reason=word, **fields) + DONE)) == expected
    answer = {"message": {"content": "Hi"}, "finish_reason": word, **fields}
    assert verdict(reply_of(whole(choices=[answer]))) == expected


@pytest.mark.parametrize(
    ("format", "body"),
    [
        ("anthropic", whole(type="message", content=[], error={"message": "Broke"})),
        ("openai-responses", completed(ANSWER, error={"message": "Broke"})),
        ("openai-chat", choice(finish_reason="stop", error={"message": "Broke"}) + DONE),
    ],
)
def test_an_error_beside_a_normal_ending(format, body):
    assert reply_of(body, format).error.detail == "Broke"


# Where the content is


BLANK = {"message": "", "code": 0}


@pytest.mark.parametrize(
    ("format", "body"),
    [
        ("openai-chat", choice(delta={"content": "Hi"}, message={}, error=BLANK) + END),
        ("openai-chat", chunk(content="Hi", audio={"id": ""}, images=[{"url": ""}]) + END),
        ("gemini", gemini({"text": "Hi", "functionCall": {"name": "", "args": {}}}) + STOP),
        ("gemini", gemini({"text": "Hi", "inlineData": {"data": ""}}) + STOP),
        ("bedrock", converse([None, {"text": "Hi", "toolUse": {"input": ""}}])),
        ("ollama", lines({"message": {"content": ""}, "response": "Hi", "done": True})),
        ("openai-responses", completed(ANSWER, error=BLANK)),
        ("openai-responses", event("output_text.delta", delta="") + completed(ANSWER)),
    ],
)
def test_a_blank_object_hides_nothing(format, body):
    message = reply_of(body, format)
    assert (verdict(message), message.text, len(message.parts)) == ("stop", "Hi", 1)


def test_a_blank_function_does_not_hide_a_custom_call():
    call = {"id": "c", "function": {"name": ""}, "custom": {"name": "sql", "input": "SELECT"}}
    [found] = reply_of(chunk(tool_calls=[call]) + END).tool_calls
    assert (found.kind, found.name, found.raw_arguments) == ("custom", "sql", "SELECT")


@pytest.mark.parametrize(
    "body",
    [
        whole(object="text_completion", choices=[{"text": "Hi", "finish_reason": "stop"}]),
        choice(delta={"content": "Hi"}, text="Hi") + END,
        choice(delta={}, text="H") + choice(delta={}, text="i") + END,
    ],
)
def test_an_older_completions_text_is_read_once(body):
    message = reply_of(body, None)
    assert (verdict(message), message.text) == ("stop", "Hi")


@pytest.mark.parametrize(
    ("format", "body"),
    [
        ("openai-chat", chunk(role="assistant") + chunk(answer="Hi") + END),
        ("anthropic", CLAUDE_START + sse({"completion": "Hi"}) + claude_end()),
        ("gemini", gemini(output="Hi", finishReason="STOP")),
        ("ollama", lines({"message": {"text": "Hi"}, "done": True})),
        ("openai-responses", completed(output_text="Hi")),
        ("bedrock", whole(output={"message": {"text": "Hi"}}, stopReason="end_turn")),
    ],
)
def test_unread_text_is_not_an_empty_answer(format, body):
    error = reply_of(body, format).error
    assert error.kind == "malformed" and "which we do not read" in error.detail
    assert reply_of(body.replace(b'"Hi"', b'""'), format).complete


def test_audio_chunks_that_are_each_padded():
    pieces = [base64.b64encode(data).decode() for data in (b"a", b"bc", b"def")]
    [audio] = reply_of(b"".join(chunk(audio={"data": piece}) for piece in pieces) + END).parts
    assert base64.b64decode(audio.data["data"]) == b"abcdef"


# Thinking


@pytest.mark.parametrize(("tagged", "thinking"), [("\nAdd.", "Add."), ("Adapt.", "Add.Adapt.")])
def test_tagged_thinking_is_dropped_only_if_it_is_a_copy(tagged, thinking):
    text = b"".join(chunk(content=letter) for letter in f"<think>{tagged}</think>Four")
    message = reply_of(chunk(reasoning_content="Add.") + text + END, policy=TAGS)
    assert (message.thinking, message.text) == (thinking, "Four")


def test_thinking_in_its_own_field_shows_that_the_text_is_the_answer():
    policy = Policy(think_tags=("", "</think>"))
    assert reply_of(chunk(reasoning="Hm") + HI + END, policy=policy).text == "Hi"


@pytest.mark.parametrize(
    ("before", "signed", "covered"),
    [
        ("<think>Hm</think>Café ", "noir", "noir"),
        ("<think>Hm", "</think>Café", "Café"),
        ("<thi", "s is it", "s is it"),
    ],
)
def test_gemini_signatures_fit_the_text_that_think_tags_leave(before, signed, covered):
    parts = {"text": before}, {"text": signed, "thoughtSignature": "sig"}, {"text": "!"}
    text = reply_of(gemini(*parts) + STOP, "gemini", TAGS).parts[-1]
    [entry] = text.provider_data["signatures"]
    assert (text.text[entry["start"] : entry["end"]], entry["signature"]) == (covered, "sig")


@pytest.mark.parametrize("signed", ["<think>Hm</think>", "<think>Hm", "<"])
def test_a_gemini_signature_on_tagged_thinking_is_kept(signed):
    rest = "<think>Hm</think>Hi".removeprefix(signed)
    body = gemini({"text": signed, "thoughtSignature": "sig"}) + gemini({"text": rest}) + STOP
    message = reply_of(body, "gemini", TAGS)
    assert (message.thinking, message.text) == ("Hm", "Hi")
    assert "'sig'" in repr(message.parts)


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "reasoning_text", "thinking"])
def test_the_thinking_field_is_recorded(field):
    message = reply_of(chunk(**{field: "Hm"}) * 2 + HI + END)
    assert (message.thinking, message.provider_data) == ("HmHm", {"thinking_field": field})


@pytest.mark.parametrize("mirrored", [True, False])
@pytest.mark.parametrize("last_text", ["", "Add them."])
def test_litellms_thinking_blocks_are_kept_whole(mirrored, last_text):
    def thought(text):
        blocks = [{"type": "thinking", "thinking": text}]
        return chunk(thinking_blocks=blocks, reasoning_content=text if mirrored else None)

    signed = {"type": "thinking", "thinking": "Add them.", "signature": "sig"}
    redacted = {"type": "redacted_thinking", "data": "abc"}
    last = chunk(thinking_blocks=[signed | {"thinking": last_text}, redacted])
    message = reply_of(thought("Add ") + thought("them.") + last + HI + END)
    assert message.thinking == "Add them."
    assert message.provider_data["thinking_blocks"] == [signed, redacted]


# The container and usage


@pytest.mark.parametrize(
    "body",
    [
        named("message_start", message={"container": {"id": "box"}}) + claude_end(),
        CLAUDE_START + named("message_delta", delta={"container": {"id": "box"}}) + claude_end(),
        whole(type="message", content=[], stop_reason="end_turn", container={"id": "box"}),
    ],
)
def test_the_container_is_recorded(body):
    assert reply_of(body, "anthropic").provider_data == {"container": "box"}


@pytest.mark.parametrize(
    ("usage", "cost"),
    [
        ({"cost": 0.00012}, "0.00012"),
        ({"cost": 0}, "0"),
        ({"cost": 0.1, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.2}}, "0.3"),
        ({"cost": {"total_cost": 0.006}}, "0.006"),
        ({"cost_in_usd_ticks": 15_000_000}, "0.0015"),
        ({"estimated_cost": 1e-06}, "0.000001"),
        *(({"cost": bad}, None) for bad in (None, -1, True, "free", "NaN", 1e300, [])),
    ],
)
def test_the_providers_own_cost(usage, cost):
    bodies = {
        "openai-chat": chunk("stop", usage),
        "openai-responses": completed(ANSWER, usage=usage),
        "anthropic": named("message_start", message={"usage": usage}) + claude_end(),
    }
    for format, body in bodies.items():
        message = reply_of(body, format)
        assert (message.complete, message.usage.cost) == (True, cost and Decimal(cost))


WRITTEN = {"cache_creation_input_tokens": 9, "cache_creation": {"ephemeral_1h_input_tokens": 6}}
DETAILS = [{"ttl": "1h", "inputTokens": 6}, {"ttl": "5m", "inputTokens": 3}]


@pytest.mark.parametrize(
    ("format", "body"),
    [
        ("anthropic", named("message_start", message={"usage": WRITTEN}) + claude_end()),
        ("openai-chat", chunk("stop", WRITTEN)),
        (
            "bedrock",
            BEDROCK_STOP
            + frame("metadata", {"usage": {"cacheWriteInputTokens": 9, "cacheDetails": DETAILS}}),
        ),
    ],
)
def test_cache_writes_for_an_hour(format, body):
    usage = reply_of(body, format).usage
    assert (usage.cache_write_tokens, usage.cache_write_1h_tokens) == (9, 6)


def test_cached_tokens_at_the_top_of_usage():
    usage = reply_of(chunk("stop", {"prompt_tokens": 50, "cached_tokens": 32})).usage
    assert (usage.input_tokens, usage.cache_read_tokens) == (50, 32)
