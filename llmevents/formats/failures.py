"""Turns any provider's error body, over HTTP or inside a stream, into an `ErrorInfo`.

`error_from_body` finds the object that describes the error, and takes from it a message, the error
codes and perhaps an HTTP status. The first of these rules that applies gives the kind:

1. A code means that a quota is used up, or the error has a phrase of that kind or of `_TOO_LARGE`.
2. A code is listed in `_CODES`, other than under `BAD_REQUEST`: that code's kind.
3. The status is listed in `_KIND_OF_STATUS`: that status's kind.
4. The error has a phrase of `CONTEXT_OVERFLOW` or `AUTH`: that kind.
5. The status is below 500, or there is no status and a code means a bad request: `BAD_REQUEST`.
6. There is no status and no code that we know, but a phrase of a temporary kind: that kind.
7. Otherwise: `PROVIDER`.

The first rule is for errors that look like a rate limit, although a retry would not help. Phrases
are listed in `_PHRASES`. Nothing here masks credentials: `Masker.error` does that before the error
is published.
"""

import functools
import re
from typing import Any

from llmevents.values.jsonvalue import dumps, loads
from llmevents.values.outcome import ErrorInfo, ErrorKind

# The providers' error codes for each kind, in lower case and separated by whitespace.
_CODES = {
    ErrorKind.QUOTA: """insufficient_quota credit_balance_exhausted billing_not_active billing_error
        organization_spend_limit_exceeded project_spend_limit_exceeded api_key_spend_limit_exceeded
        organization_usage_limit_exceeded enforced_spend_limit_reached contract_spend_limit_reached
        servicequotaexceededexception usage_limit_reached exceeded_current_quota_error arrearage""",
    ErrorKind.CONTEXT_OVERFLOW: "context_length_exceeded exceed_context_size_error",
    ErrorKind.AUTH: """authentication_error permission_error invalid_api_key api_key_invalid
        unauthenticated permission_denied accessdeniedexception unrecognizedclientexception""",
    ErrorKind.OVERLOADED: """overloaded_error server_is_overloaded unavailable unavailable_error
        serviceunavailableexception modelnotreadyexception""",
    ErrorKind.RATE_LIMIT: """rate_limit_error rate_limit_exceeded slow_down ramp_limit_exceeded
        resource_exhausted throttlingexception""",
    ErrorKind.TIMEOUT: "timeout_error deadline_exceeded modeltimeoutexception",
    ErrorKind.INVALID_TOOL_CALL: "tool_use_failed",
    ErrorKind.BAD_REQUEST: """invalid_request_error not_found_error request_too_large invalid_prompt
        invalid_argument failed_precondition validationexception resourcenotfoundexception""",
}
_KIND_OF_CODE = {code: kind for kind, codes in _CODES.items() for code in codes.split()}
_KIND_OF_STATUS = {
    401: ErrorKind.AUTH,
    402: ErrorKind.QUOTA,
    403: ErrorKind.AUTH,
    408: ErrorKind.TIMEOUT,
    409: ErrorKind.PROVIDER,
    424: ErrorKind.PROVIDER,
    429: ErrorKind.RATE_LIMIT,
    503: ErrorKind.OVERLOADED,
    504: ErrorKind.TIMEOUT,
    529: ErrorKind.OVERLOADED,
}
# These kinds of error are temporary, so a retry may succeed.
_RETRYABLE_KINDS = (ErrorKind.RATE_LIMIT, ErrorKind.OVERLOADED, ErrorKind.TIMEOUT)
# These codes make a `PROVIDER` error retryable when it has no status to judge by.
_RETRYABLE_CODES = re.compile("server_error|api_error|internal|modelstreamerror")
# One request is over a whole minute's allowance of tokens, so only a shorter one can succeed.
_TOO_LARGE = "too_large"
# Claude refuses earlier thinking, so the same request may succeed without it.
_STALE_THINKING = "stale_thinking"
# The wording of errors that no code or status identifies, and the hosts that use it. Each phrase is
# a regular expression in lower case, and is looked for in the message, the codes and the details.
_PHRASES: dict[str, dict[str, str]] = {
    ErrorKind.QUOTA: {
        "credit balance is too low": "Anthropic",
        "reached your specified .{0,20}usage limits": "Anthropic",
        "perday": "Gemini, in the id of a daily quota",
        "insufficient[ _]balance": "DeepSeek, MiniMax, Moonshot, Z.ai",
        "余额不足": "Z.ai in China",
        "insufficient credits": "OpenRouter",
        "key limit exceeded": "OpenRouter",
        "used all available credits": "xAI",
        "reached its monthly spending limit": "xAI",
    },
    _TOO_LARGE: {
        "request too large for .{0,300}tokens per": "Groq, OpenAI",
    },
    ErrorKind.CONTEXT_OVERFLOW: {
        "maximum context length": "OpenAI, Mistral, OpenRouter, vLLM",
        "exceeds the context window": "OpenAI",
        "input tokens exceed the configured limit": "OpenAI",
        "prompt is too long": "Anthropic",
        "exceed context limit": "Anthropic",
        "exceeds the maximum number of tokens allowed": "Gemini",
        "input is too long": "Bedrock",
        "too many input tokens": "Bedrock",
        "input tokens exceeded": "Nova on Bedrock",
        "maximum prompt length": "xAI",
        "reduce the length of the messages": "Cerebras, Groq",
        "too_many_prompt_tokens": "Perplexity",
        "exceeds the available context size": "llama.cpp",
        "context size has been exceeded": "llama.cpp",
        "longer than the context length": "Ollama",
        "prompt too long": "Ollama Cloud",
        "exceeded max context length": "Ollama Cloud",
        "longer than the model's context length": "SGLang, Together",
        "context length of only": "LM Studio",
        "greater than the context length": "LM Studio",
        "`inputs` tokens . `max_new_tokens` must be": "Text Generation Inference",
        "range of input length should be": "DashScope",
        "prompt exceeds max length": "Z.ai",
        "context window exceeds limit": "MiniMax",
        "exceeded model token limit": "Moonshot",
        r"prompt token count of \d+ exceeds the limit": "GitHub Copilot",
    },
    ErrorKind.AUTH: {
        "incorrect api key provided": "xAI, with the status 400",
        "api key not valid": "Gemini, with the status 400",
    },
    ErrorKind.RATE_LIMIT: {
        "rate[ -]limit": "MiniMax, gateways",
        "too many requests": "gateways",
    },
    ErrorKind.OVERLOADED: {
        "overloaded": "OpenAI, gateways",
        "over[ _]capacity": "Groq",
        "service (temporarily )?unavailable": "gateways",
    },
    ErrorKind.TIMEOUT: {
        "request time(d )?out": "MiniMax, gateways",
    },
    _STALE_THINKING: {
        "bound to a different conversation": "Anthropic",
        "invalid `signature` in `thinking` block": "Anthropic",
    },
}
_STATUS = re.compile("[45][0-9][0-9]")
_SECONDS = re.compile(r"(\d{1,9}(?:\.\d+)?)s")


def error_from_body(body: object, status: int | None = None, code: str | None = None) -> ErrorInfo:
    """Classify an error that a provider reported.

    Args:
        body: The error body, as parsed JSON or plain text.
        status: The HTTP status, if the request itself failed. Without it, a numeric code in the
            body that looks like a status is used to classify the error.
        code: An error code that came with the HTTP response, outside its body.
    """
    outer, error = _unwrap(body)
    details = _details(error)
    codes = [
        *(entry.get("error_code") or entry.get("reason") for entry in details),
        *(error.get(name) for name in ("code", "status", "type")),
        code,
    ]
    words = [word for word in codes if word and isinstance(word, str) and word != "error"]
    numbers = [int(n) for n in codes if isinstance(n, int | str) and _STATUS.fullmatch(str(n))]
    implied = status or (numbers[0] if numbers else None)
    message = _message(error)
    wording = "\n".join([message, *words, _as_text(details)]).lower()
    kind = _classify([word.lower() for word in words], implied, wording)
    return ErrorInfo(
        kind,
        message,
        retryable=_is_retryable(kind, implied, words),
        status=status,
        code=next(map(str, words + numbers), None),
        retry_after=_retry_delay(details),
        request_id=outer["request_id"] if isinstance(outer.get("request_id"), str) else None,
    )


def _unwrap(body: object) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the body as a dict, and the object that describes the error, which may be the same."""
    if isinstance(body, list) and body:
        body = body[0]
    outer: dict[str, Any] = body if isinstance(body, dict) else {"message": body}
    inner = base_resp_error(outer.get("base_resp")) or outer.get("error")
    if isinstance(inner, dict):
        return outer, inner
    if isinstance(inner, str) and not outer.get("message"):
        return outer, {**outer, "message": inner}
    return outer, outer


def base_resp_error(base_resp: object) -> dict[str, Any] | None:
    """Return the error in MiniMax's `base_resp`, which every reply has, or `None` on success."""
    if not isinstance(base_resp, dict) or base_resp.get("status_code") in (None, "", 0, "0"):
        return None
    return {"code": _as_text(base_resp["status_code"]), "message": base_resp.get("status_msg")}


def _details(error: dict[str, Any]) -> list[dict[str, Any]]:
    details = error.get("details")
    return [d for d in (details if isinstance(details, list) else [details]) if isinstance(d, dict)]


def _as_text(value: object) -> str:
    try:
        return value if isinstance(value, str) else dumps(value)
    except (RecursionError, ValueError):
        return "an error that is too deeply nested to show"


def _message(error: dict[str, Any]) -> str:
    found = error.get("message") or error.get("Message") or error.get("detail")
    text = _as_text(found or {key: value for key, value in error.items() if value} or "")
    if text.startswith("{") and isinstance(found, str):
        # Bedrock's exception frames, and some gateways, put a second JSON error in the message.
        try:
            text = _as_text(loads(text).get("message") or text)
        except (ValueError, RecursionError):
            return text
    # Xiaomi puts the reason in `param`, where others put only the name of a field.
    param = error.get("param")
    if isinstance(param, str) and (" " in param or not param.isascii()) and param not in text:
        text = f"{text}: {param}"
    metadata = error.get("metadata")
    # OpenRouter puts the upstream provider's own error in `metadata.raw`.
    if isinstance(metadata, dict) and metadata.get("raw"):
        text = f"{text}: {_as_text(metadata['raw'])}"
    return text or "the provider gave no reason"


def _has_phrase(wording: str, group: str) -> bool:
    return any(re.search(phrase, wording) for phrase in _PHRASES[group])


def _classify(codes: list[str], status: int | None, wording: str) -> ErrorKind:
    says = functools.partial(_has_phrase, wording)
    named = [_KIND_OF_CODE[code] for code in codes if code in _KIND_OF_CODE]
    if ErrorKind.QUOTA in named or says(ErrorKind.QUOTA):
        return ErrorKind.QUOTA
    if says(_TOO_LARGE):
        return ErrorKind.CONTEXT_OVERFLOW
    # OpenAI labels even a bad API key `invalid_request_error`, so a bad-request code is used only
    # when nothing else identifies the error.
    kind: ErrorKind | None = next((k for k in named if k is not ErrorKind.BAD_REQUEST), None)
    kind = kind or _KIND_OF_STATUS.get(status or 0)
    kind = kind or next(filter(says, (ErrorKind.CONTEXT_OVERFLOW, ErrorKind.AUTH)), None)
    if kind:
        return kind
    refused = status < 500 if status else bool(named)
    if refused:
        return ErrorKind.BAD_REQUEST
    if status or any(map(_RETRYABLE_CODES.search, codes)):
        return ErrorKind.PROVIDER
    return next(filter(says, _RETRYABLE_KINDS), ErrorKind.PROVIDER)


def _is_retryable(kind: ErrorKind, status: int | None, codes: list[str]) -> bool:
    """Whether the error is temporary, so that a retry may succeed."""
    if kind is not ErrorKind.PROVIDER:
        return kind in _RETRYABLE_KINDS
    if status:
        return status == 409 or status >= 500
    return any(_RETRYABLE_CODES.search(code.lower()) for code in codes)


def _retry_delay(details: list[dict[str, Any]]) -> float | None:
    """Return the seconds to wait, from a detail such as `{"retryDelay": "1.5s"}`."""
    for entry in details:
        delay = entry.get("retryDelay")
        if isinstance(delay, str) and (match := _SECONDS.fullmatch(delay)):
            return float(match[1])
    return None


def is_error_body(body: dict[str, Any]) -> bool:
    """Whether an object that no format recognises is a report of failure."""
    if body.get("error") or "error" in (body.get("type"), body.get("object")):
        return True
    if base_resp_error(body.get("base_resp")):
        return True
    return "type" not in body and any(
        body.get(name) for name in ("message", "Message", "detail", "msg")
    )


def is_stale_thinking(error: ErrorInfo) -> bool:
    """Whether Claude refused a request because it cannot verify a thinking block in the history."""
    return _has_phrase(error.detail.lower(), _STALE_THINKING)
