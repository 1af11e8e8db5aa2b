"""Reads the error in an HTTP response that is no success, and the id of its request."""

import contextlib
import email.utils
import math
import re
import time
from collections.abc import Mapping

import attrs

from llmevents.formats.failures import error_from_body
from llmevents.values.jsonvalue import loads_frame
from llmevents.values.outcome import ErrorInfo, ErrorKind

MAX_ERROR_BODY = 65536
ERROR_BODY_SECONDS = 5.0
_REQUEST_ID_HEADERS = ("x-request-id", "request-id", "x-amzn-requestid", "x-generation-id")


def request_id_of(headers: Mapping[str, str]) -> str | None:
    return next(filter(None, map(headers.get, _REQUEST_ID_HEADERS)), None)


def error_without_body(status: int, headers: Mapping[str, str]) -> ErrorInfo:
    """For a status below 400, whose body says nothing of use."""
    if status < 200:
        detail = "the server sent an interim reply where a final one was expected"
        return ErrorInfo(ErrorKind.MALFORMED, detail, status=status)
    target = headers.get("x-refused-location") or headers.get("location", "elsewhere")
    detail = f"the server redirects to {target}. Keys do not follow redirects: set base_url"
    return ErrorInfo(ErrorKind.BAD_REQUEST, detail, status=status)


def http_error(status: int, reason: str, headers: Mapping[str, str], body: bytes) -> ErrorInfo:
    """`headers` is looked up by lower-case names. What they say of retrying wins over the body."""
    code = headers.get("x-amzn-errortype", "").partition(":")[0]
    error = error_from_body(_read_body(body, reason), status, code)
    should_retry = headers.get("x-should-retry")
    if should_retry in ("true", "false") and error.kind is not ErrorKind.QUOTA:
        error = attrs.evolve(error, retryable=should_retry == "true")
    retry_after = _retry_after(headers)
    return error if retry_after is None else attrs.evolve(error, retry_after=retry_after)


def _read_body(body: bytes, reason: str) -> object:
    """An error body as JSON if it is that, else as words."""
    body = body.strip().removeprefix(b"data:")
    try:
        return loads_frame(body)
    except (ValueError, RecursionError):
        text = body.decode("utf-8", "replace").strip()
    if text.startswith("<"):
        title = re.search(r"<title>([^<]*)", text, re.IGNORECASE)
        return f"the server sent a web page: {title[1] if title else reason}"
    return text or reason


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 1000), ("x-amz-retry-after", 1000), ("retry-after", 1)):
        with contextlib.suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(headers[name]) / unit):
                return max(0.0, seconds)
    with contextlib.suppress(ValueError, OverflowError):
        if date := email.utils.parsedate_tz(headers.get("retry-after", "")):
            return max(0.0, email.utils.mktime_tz(date) - time.time())
    return None
