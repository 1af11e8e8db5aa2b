"""What a stream needs of its source."""

from collections.abc import AsyncIterator, Iterator
from typing import BinaryIO

from llmevents.masking import Masker
from llmevents.outcome import ErrorInfo
from llmevents.request import Request

READ_SIZE = 65536


class Source:
    """Gives bytes, or chunks that an SDK has decoded. Raises `Failure` when it knows the cause."""

    blocks = True  # Reading may block, so an event loop must leave it to a thread.
    is_async = False
    request: Request | None = None
    request_id: str | None = None
    masker = Masker()
    record: BinaryIO | None = None  # Where a client copies the response body.
    deadline: float | None = None  # By the monotonic clock.
    patience: float | None = None  # How long bytes may keep coming without causing an event.

    def start_clock(self) -> None:
        """The stream is being driven, so time counts towards `deadline`."""

    def read(self, delay: float) -> Iterator[object]:
        """One attempt, after `delay` seconds. Closing the iterator abandons the attempt."""
        raise NotImplementedError

    def aread(self) -> AsyncIterator[object]:
        raise NotImplementedError

    def retry_delay(self, error: ErrorInfo, attempt: int) -> float | None:
        """How long to wait before another attempt, or `None` if there is to be none."""
        return None

    def interrupt(self) -> None:
        """From any thread, without blocking: wake the reader for good, if that can be done."""

    def abandon(self) -> None:
        """From any thread, without blocking: wake the reader of the current attempt only."""

    def linger(self) -> float:
        """The reply is whole. How long to read on, so that the connection can be used again."""
        return 0.0

    def close(self) -> None:
        """Let go of everything. Called once, when nothing is reading."""

    async def aclose(self) -> None:
        self.close()
