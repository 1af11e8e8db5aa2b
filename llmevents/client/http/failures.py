"""Says what went wrong with a connection, and which setting or machine to look at.

Each transport tells the `Cause` from its own library's exceptions. The words are the same for both.
"""

import enum
import os
import re

import attrs

from llmevents.values.errors import safe_str
from llmevents.values.outcome import ErrorInfo, ErrorKind


class Phase(enum.Enum):
    """How far a request has come, which says what a failure is to be called."""

    PREPARING = enum.auto()  # An adapter that is not urllib3's reports no other.
    CONNECTING = enum.auto()
    SENDING = enum.auto()
    WAITING = enum.auto()
    READING = enum.auto()


class Cause(enum.Enum):
    TIMEOUT = enum.auto()
    BROKEN = enum.auto()
    PROXY = enum.auto()
    TLS = enum.auto()
    UNREACHABLE = enum.auto()
    OTHER = enum.auto()


class NoFinalReplyError(Exception):
    """The server kept sending bytes, such as `100 Continue`, but no response."""


@attrs.define(eq=False)
class Progress:
    """One attempt's timeouts, and how far it has come.

    Attributes:
        connect_timeout: Seconds to connect.
        idle_timeout: Seconds for which the server may take nothing, or send nothing.
        header_timeout: Seconds from the end of the request to the end of the response's headers.
        proxy: Its host and port, once a connection is made through one.
        handled: The exception that the caller was handling when the call began, as a fallback
            does. Python chains the attempt's own exceptions to it, although it is not their cause.
        is_buffered: The reply is not streamed. After a timeout the server may be writing it still,
            and another attempt would be billed too.
    """

    connect_timeout: float | None
    idle_timeout: float | None
    header_timeout: float | None
    phase: Phase = Phase.PREPARING
    proxy: str | None = None
    handled: BaseException | None = None
    is_buffered: bool = False

    def causes_of(self, error: BaseException) -> list[BaseException]:
        """Return one of this attempt's exceptions and those that led to it, the earliest last."""
        causes = [error]
        while len(causes) < 10:
            cause = error.__cause__ or error.__context__
            if cause is not None and cause is self.handled:
                # Raising it again on the caller's thread may have replaced its real context.
                # `requests` also keeps that as the exception's argument.
                cause = next((arg for arg in error.args if isinstance(arg, Exception)), None)
            if cause is None:
                break
            causes.append(error := cause)
        return causes


def describe_failure(error: Exception, cause: Cause, server: str, progress: Progress) -> ErrorInfo:
    causes, phase = progress.causes_of(error), progress.phase
    reason = re.sub(r"^\[.*?\] ", "", safe_str(causes[-1])) or type(causes[-1]).__name__
    if isinstance(causes[-1], ConnectionError) and causes[-1].errno:
        reason = os.strerror(causes[-1].errno)  # asyncio says only that its call has failed.
    through = f" through the proxy {progress.proxy}" if progress.proxy else ""
    if isinstance(error, NoFinalReplyError):
        detail = f"{server} sent no final reply for {progress.header_timeout:g} s"
        return ErrorInfo(ErrorKind.TIMEOUT, detail, retryable=not progress.is_buffered)
    if cause is Cause.TIMEOUT:
        idle = f"for {'ten times ' * progress.is_buffered}idle_timeout ({progress.idle_timeout} s)"
        if phase is Phase.CONNECTING:
            detail = f"no connection to {server}{through} within connect_timeout"
            detail += f" ({progress.connect_timeout} s)"
        elif phase is Phase.SENDING:
            detail = f"{server} took no more of the request {idle}"
        else:
            detail = f"{server} was silent {idle}"
            return ErrorInfo(ErrorKind.TIMEOUT, detail, retryable=not progress.is_buffered)
        return ErrorInfo(ErrorKind.TIMEOUT, detail, retryable=True)
    retryable = True
    if cause is Cause.BROKEN:
        detail = f"the connection to {server} broke: {reason}"
    elif cause is Cause.PROXY:
        proxy = " ".join(filter(None, ("the proxy", progress.proxy)))
        detail = f"{proxy} gave no connection to {server}: {reason}. Check the proxy settings"
    elif cause is Cause.TLS:
        retryable = "EOF" in reason or any(isinstance(each, ConnectionError) for each in causes)
        detail = f"TLS with {server} failed: {reason}. Check base_url and REQUESTS_CA_BUNDLE"
    elif cause is Cause.UNREACHABLE:
        detail = f"cannot reach {server}{through}: {reason}. Is the server up, and base_url right?"
    else:
        sent = phase in (Phase.WAITING, Phase.READING)
        what = "the call failed after a request was sent" if sent else "the request was not sent"
        retryable, detail = False, f"{what}: {type(error).__name__}: {safe_str(error)}"
    return ErrorInfo(ErrorKind.CONNECTION, detail, retryable=retryable)
