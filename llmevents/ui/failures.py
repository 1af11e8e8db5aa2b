"""What a view says of a failure, for someone who does not know the kinds of error."""

from llmevents import ErrorInfo, ErrorKind, Retry
from llmevents.subscribers.wording import one_line

_AGAIN = "Try again"
_FAILURES = {
    ErrorKind.AUTH: ("the provider did not accept the key", "Check the key and its permissions"),
    ErrorKind.BAD_REQUEST: ("the provider refused the request", "Check the model and its settings"),
    ErrorKind.CONNECTION: ("the connection failed", "Check the network, and try again"),
    ErrorKind.CONTEXT_OVERFLOW: (
        "this is too long for the model",
        "Shorten it, or begin a new chat",
    ),
    ErrorKind.INVALID_TOOL_CALL: ("the model wrote a tool call that cannot be read", _AGAIN),
    ErrorKind.LIMIT: ("the answer is larger than this program allows", "Ask for less"),
    ErrorKind.MALFORMED: ("the server's answer cannot be read", "Check the server's address"),
    ErrorKind.OVERLOADED: ("the provider is overloaded", "Try again in a moment"),
    ErrorKind.PROVIDER: ("the provider had a fault", _AGAIN),
    ErrorKind.QUOTA: ("the account has run out of credit", "Check its billing"),
    ErrorKind.RATE_LIMIT: ("too many requests were sent", "Wait a moment, and try again"),
    ErrorKind.RUN: ("this program had a fault", "See its log"),
    ErrorKind.SUBSCRIBER: ("the answer could not be recorded", "See this program's log"),
    ErrorKind.TIMEOUT: ("the model took too long", _AGAIN),
    ErrorKind.TRUNCATED: ("the answer broke off before its end", _AGAIN),
}


def plain_failure(error: ErrorInfo) -> str:
    """Return what happened and what to do."""
    what, advice = _FAILURES.get(error.kind, _FAILURES[ErrorKind.PROVIDER])
    status = f"HTTP {error.status}" if error.status else ""
    details = ": ".join(filter(None, [status, one_line(error.detail)[:500]]))
    return f"Failed: {what}. {advice}." + (f" ({details})" if details else "")


def plain_retry(retry: Retry) -> str:
    """Return a line with the delay and the cause of a retry."""
    what = _FAILURES.get(retry.error.kind, _FAILURES[ErrorKind.PROVIDER])[0]
    return f"Retrying in {retry.delay:.1f} s: {what}"
