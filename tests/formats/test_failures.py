"""The kind of error that each host's wording gives. The bodies are model-written."""

import json

import pytest
from helpers import chunk, failure_of, reply_of, sse

from llmevents.formats.failures import error_from_body, is_stale_thinking
from llmevents.testing import Reply

TOO_LARGE = "Request too large for model m on tokens per minute (TPM): Limit 6000, Requested 9000"


@pytest.fixture
def refused(llm_server):
    def call(status, body):
        llm_server.add(Reply.capture(json.dumps(body).encode(), status=status))
        return failure_of(llm_server.client("openai-compatible", max_retries=0).stream("Hi")).error

    return call


@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [
        (400, "Input Tokens Exceeded: the request is over the limit", "context_overflow"),
        (400, "prompt too long; exceeded max context length by 12 tokens", "context_overflow"),
        (400, {"type": "too_many_prompt_tokens", "message": "No."}, "context_overflow"),
        (400, "Range of input length should be [1, 6000]", "context_overflow"),
        (400, "The input is longer than the model's context length", "context_overflow"),
        (400, "It is loaded with context length of only 2048", "context_overflow"),
        (400, "Prompt exceeds max length", "context_overflow"),
        (400, "prompt token count of 9 exceeds the limit of 8", "context_overflow"),
        (500, {"code": 500, "message": "Context size has been exceeded."}, "context_overflow"),
        (413, {"code": "rate_limit_exceeded", "message": TOO_LARGE}, "context_overflow"),
        (429, {"code": "1113", "message": "Insufficient balance"}, "quota"),
        (429, "Your team has used all available credits", "quota"),
        (429, {"type": "usage_limit_reached", "message": "No."}, "quota"),
        (500, {"type": "api_error", "message": "insufficient balance (1008)"}, "quota"),
        (403, {"code": 403, "message": "Key limit exceeded"}, "quota"),
        (400, "Incorrect API key provided: xa***", "auth"),
        (400, {"type": "invalid_request_error", "code": "tool_use_failed"}, "invalid_tool_call"),
        (400, "The field rate_limit is unknown, and the method is overloaded", "bad_request"),
    ],
)
def test_errors_that_waiting_cannot_cure(status, error, kind, refused):
    found = refused(status, {"error": error})
    assert (found.kind, found.retryable) == (kind, False)


@pytest.mark.parametrize(
    ("error", "kind", "retryable"),
    [
        ({"message": "Rate limit reached"}, "rate_limit", True),
        ({"message": "We are overloaded"}, "overloaded", True),
        ({"message": "Request timed out"}, "timeout", True),
        ({"message": "Slow down", "code": "429"}, "rate_limit", True),
        ({"message": "Something broke"}, "provider", False),
    ],
)
def test_an_error_in_the_stream_has_no_status(error, kind, retryable):
    found = reply_of(sse({"error": error})).error
    assert (found.kind, found.retryable) == (kind, retryable)


@pytest.mark.parametrize(
    ("param", "detail"), [("model", "Bad"), ("No such model", "Bad: No such model")]
)
def test_a_reason_in_param_is_shown(param, detail, refused):
    assert refused(400, {"error": {"message": "Bad", "param": param}}).detail == detail


@pytest.mark.parametrize("before", [b"", chunk(content="Hi")])
def test_a_failure_in_base_resp(before):
    status = {"status_code": 1008, "status_msg": "insufficient balance"}
    found = reply_of(before + sse({"choices": None, "base_resp": status})).error
    assert (found.kind, found.code, found.detail) == ("quota", "1008", "insufficient balance")


def test_success_in_base_resp():
    assert reply_of(chunk("stop", content="Hi") + sse({"base_resp": {"status_code": 0}})).complete


@pytest.mark.parametrize(
    ("words", "stale"),
    [
        ("messages.1.content.0: This block is bound to a different conversation.", True),
        ("messages.1.content.0: Invalid `signature` in `thinking` block", True),
        ("`thinking.budget_tokens` must be less than `max_tokens`", False),
    ],
)
def test_stale_thinking(words, stale):
    error = error_from_body({"error": {"type": "invalid_request_error", "message": words}}, 400)
    assert (error.kind, is_stale_thinking(error)) == ("bad_request", stale)
