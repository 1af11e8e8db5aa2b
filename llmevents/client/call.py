"""One call over HTTP, as a source, apart from the I/O: when to retry, and what a failure means.

Whether and when to retry is decided in `_prepare_retry`. The engine calls it when an attempt fails
before any content, and marks the error as not retryable if the reply has already been billed. After
the `retry` event, the driver opens the source again, which makes the next attempt.

`transport.py` makes the attempts with requests, and `async_transport.py` with aiohttp.
"""

import random
import sys
from time import monotonic
from urllib.parse import urlsplit

import attrs

from llmevents.client.http.failures import Cause, Progress, describe_failure
from llmevents.client.wire import Body
from llmevents.engine.engine import CallInfo
from llmevents.runtime.source import Source
from llmevents.values.errors import Failure
from llmevents.values.masking import Masker, server_of
from llmevents.values.outcome import ErrorInfo, ErrorKind
from llmevents.values.request import Request

MAX_RETRY_AFTER = 120.0  # If a server asks for a longer wait, the call fails instead.
KEEP_ALIVE_FACTOR = 10  # Keep-alives alone may hold a call for this many times `idle_timeout`.


@attrs.frozen
class Limits:
    """A client's retries and timeouts."""

    max_retries: int
    connect_timeout: float | None
    idle_timeout: float | None
    total_timeout: float | None


@attrs.frozen(repr=False)
class Prepared:
    """A call that is ready to be sent. `request` has no credentials, and is for `message_start`."""

    request: Request
    url: str
    headers: dict[str, str]
    body: Body
    limits: Limits
    masker: Masker


class Call(Source):
    """The base of the two clients' sources."""

    sends_request = True

    def __init__(self, prepared: Prepared) -> None:
        super().__init__()
        idle = prepared.limits.idle_timeout
        self.call_info = CallInfo(
            was_sent=False,
            request=prepared.request,
            masker=prepared.masker,
            keep_alive_timeout=idle and idle * KEEP_ALIVE_FACTOR,
            server=server_of(prepared.url),
            reply_data=prepared.body.reply_data,
        )
        self._url, self._headers, self._limits = prepared.url, prepared.headers, prepared.limits
        self._is_buffered = prepared.request.buffered
        self._body: Body | None = prepared.body
        self._retries_left = self._limits.max_retries
        self._delay = 0.0  # The next attempt waits for this many seconds.
        self._progress: Progress | None = None
        self._handled: BaseException | None = None

    def start(self) -> None:
        self.call_info.prepare_retry = self._prepare_retry
        self._handled = sys.exception()
        if self._limits.total_timeout:
            self.deadline = monotonic() + self._limits.total_timeout

    def explain(self, error: Exception) -> Failure:
        if self._is_overdue():
            detail = f"the call took longer than total_timeout ({self._limits.total_timeout:g} s)"
            return Failure(ErrorInfo(ErrorKind.TIMEOUT, detail), "read_error")
        if isinstance(error, Failure | MemoryError) or self._progress is None:
            return self._with_hint(super().explain(error))
        cause, server = self._cause_of(error, self._progress), self.call_info.server or ""
        return Failure(describe_failure(error, cause, server, self._progress), "read_error")

    def close(self) -> None:
        self._body = self._progress = self._handled = None
        self.call_info.prepare_retry = None  # It is a bound method, which makes a reference cycle.

    def _cause_of(self, error: Exception, progress: Progress) -> Cause:
        raise NotImplementedError

    def _abandon_attempt(self) -> None:
        """Let go of the failed attempt's response, which is open if the error came in mid-body."""

    def _new_progress(self) -> Progress:
        limits, self.call_info.request_id = self._limits, None
        header_timeout = self.call_info.keep_alive_timeout
        # A server says nothing at all while it writes a reply that is not streamed.
        idle_timeout = header_timeout if self._is_buffered else limits.idle_timeout
        self._progress = Progress(limits.connect_timeout, idle_timeout, header_timeout)
        self._progress.handled, self._progress.is_buffered = self._handled, self._is_buffered
        return self._progress

    def _is_overdue(self) -> bool:
        return self.deadline is not None and monotonic() >= self.deadline

    def _prepare_retry(self, error: ErrorInfo, attempt: int) -> float | None:
        """Give up this attempt, and return the seconds until the next. `None` if there is none."""
        if self.interrupted.is_set:
            return None
        if self._body and self._body.amend_for(error):
            delay = 0.0  # It is another request, so it neither waits nor counts as a retry.
        elif error.retryable and self._retries_left:
            self._retries_left -= 1
            backoff = round(min(0.5 * 2 ** min(attempt - 1, 4), 8) * random.uniform(0.75, 1), 3)
            delay = backoff if error.retry_after is None else error.retry_after
        else:
            return None
        if delay > MAX_RETRY_AFTER or (self.deadline and monotonic() + delay > self.deadline):
            return None
        self._abandon_attempt()
        self._delay = delay
        return delay

    def _with_hint(self, failure: Failure) -> Failure:
        error = failure.error
        hint = {
            401: "check the key",
            404: f"check the model and base_url; this was POST {urlsplit(self._url).path}",
        }.get(error.status or 0)
        if hint:
            failure.error = attrs.evolve(error, detail=f"{error.detail} ({hint})")
        return failure
