"""What a driver needs of the place that its chunks come from.

A chunk is some bytes of the body, or one frame that an SDK has decoded. A source is sync, async or
both. One that is only sync is read on a thread when its stream is awaited.
"""

from collections.abc import AsyncIterator, Iterator

from llmevents.engine.engine import CallInfo
from llmevents.formats.failures import error_from_body
from llmevents.system.threads import Latch
from llmevents.values.errors import Failure, describe_exception, out_of_memory, safe_str
from llmevents.values.outcome import ErrorInfo, ErrorKind

READ_SIZE = 65536
DRAIN_SECONDS = 0.1


class Source:
    """What sync and async sources share.

    Attributes:
        call_info: What the engine should know of the call.
        interrupted: Any thread may set it. A source that can do so then ends a blocked read.
        deadline: When the call times out, by the monotonic clock.
        sends_request: Nothing is sent until it is opened, so dropping it unopened is a mistake.
    """

    sends_request = False

    def __init__(self) -> None:
        self.call_info = CallInfo()
        self.interrupted = Latch()
        self.deadline: float | None = None

    def start(self) -> None:
        """The stream is now being driven, so its time begins to count."""

    def explain(self, error: Exception) -> Failure:
        """Turn an exception from reading into the failure that ends the attempt.

        Other libraries' exceptions are told by their class names and attributes, so that none of
        those libraries has to be imported.
        """
        if isinstance(error, Failure):
            return error
        if isinstance(error, MemoryError):
            return out_of_memory()
        body = getattr(error, "body", None) or getattr(error, "details", None)
        status = getattr(error, "status_code", None)
        failed = status if isinstance(status, int) and status >= 400 else None
        if isinstance(body, dict) or (body and type(error).__name__.startswith("API")):
            return Failure(error_from_body(body, failed), "provider_error")
        if failed and hasattr(error, "body"):  # An SDK's HTTP error may have a text body, or none.
            return Failure(error_from_body(body or safe_str(error), failed), "provider_error")
        names = [cls.__name__ for cls in type(error).__mro__]
        detail = describe_exception(error)
        if "ResponseError" in names:  # Ollama's SDK.
            text = safe_str(getattr(error, "error", error))
            return Failure(error_from_body(text), "provider_error")
        if "JSONDecodeError" in names:
            return Failure(ErrorInfo(ErrorKind.MALFORMED, detail), "invalid_frame")
        timed_out = any("Timeout" in name for name in names) or "timed out" in safe_str(error)
        kind = ErrorKind.TIMEOUT if timed_out else ErrorKind.CONNECTION
        return Failure(ErrorInfo(kind, detail, retryable=True), "read_error")

    def begin_drain(self) -> float:
        """The reply is whole. Return the most seconds to spend on reading the rest of the body."""
        return 0.0

    def close(self) -> None:
        """Let go of everything. It is called at the end, when nothing is reading."""


class SyncSource(Source):
    def open(self) -> Iterator[object]:
        """The chunks of one attempt. It is called again after a `retry` event."""
        raise NotImplementedError


class AsyncSource(Source):
    def aopen(self) -> AsyncIterator[object]:
        """As `SyncSource.open`."""
        raise NotImplementedError

    async def drain(self) -> None:
        """The reply is whole. Read the rest of the body, if that lets its connection be reused."""

    async def aclose(self) -> None:
        self.close()
