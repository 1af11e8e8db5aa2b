"""Says what went wrong with a connection, and which setting or machine to look at."""

import re
from collections.abc import Iterator

import requests
import urllib3

from llmevents.client.opening import NoFinalReplyError, Opening, Phase
from llmevents.outcome import ErrorInfo, ErrorKind

_NETWORK_ERRORS = (OSError, urllib3.exceptions.HTTPError)
_PROXY_WORDS = re.compile("Tunnel connection failed|^SOCKS")  # These come with no ProxyError.


def describe_failure(
    error: Exception, server: str, opening: Opening, *, reading: bool
) -> ErrorInfo:
    """`reading` says that the response's headers had come."""
    causes = list(_causes(error))
    reason = re.sub(r"^\[.*?\] ", "", str(causes[-1])) or type(causes[-1]).__name__
    connecting = opening.phase is Phase.CONNECTING or isinstance(error, requests.ConnectTimeout)
    through = f" through the proxy {opening.proxy}" if opening.proxy else ""
    if isinstance(error, NoFinalReplyError):
        detail = f"{server} sent no final reply for {opening.header_timeout:g} s"
        return ErrorInfo(ErrorKind.TIMEOUT, detail, retryable=True)
    if any(_is_network_timeout(cause, is_wrapped=cause is not error) for cause in causes):
        idle = f"for idle_timeout ({opening.idle_timeout} s)"
        if connecting:
            detail = f"no connection to {server}{through} within connect_timeout"
            detail += f" ({opening.connect_timeout} s)"
        elif opening.phase is Phase.SENDING:
            detail = f"{server} took no more of the request {idle}"
        else:
            detail = f"{server} was silent {idle}"
        return ErrorInfo(ErrorKind.TIMEOUT, detail, retryable=True)
    retryable = True
    if reading and isinstance(error, _NETWORK_ERRORS) and not isinstance(causes[-1], TimeoutError):
        detail = f"the connection to {server} broke: {reason}"
    elif isinstance(error, requests.exceptions.ProxyError) or _PROXY_WORDS.search(str(error)):
        proxy = " ".join(filter(None, ("the proxy", opening.proxy)))
        detail = f"{proxy} gave no connection to {server}: {reason}. Check the proxy settings"
    elif isinstance(error, requests.exceptions.SSLError):
        retryable = "EOF" in reason or any(isinstance(cause, ConnectionError) for cause in causes)
        detail = f"TLS with {server} failed: {reason}. Check base_url and REQUESTS_CA_BUNDLE"
    elif isinstance(error, requests.ConnectionError):
        detail = f"cannot reach {server}{through}: {reason}. Is the server up, and base_url right?"
    else:
        sent = reading or opening.phase is Phase.WAITING
        what = "the call failed after a request was sent" if sent else "the request was not sent"
        retryable, detail = False, f"{what}: {type(error).__name__}: {error}"
    return ErrorInfo(ErrorKind.CONNECTION, detail, retryable=retryable)


def _is_network_timeout(error: BaseException, *, is_wrapped: bool) -> bool:
    """A signal handler may raise `TimeoutError` too, and that must not be tried again."""
    if isinstance(error, TimeoutError):
        return "timed out" in str(error) or (is_wrapped and not error.args)
    return isinstance(error, requests.Timeout)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(10):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__
