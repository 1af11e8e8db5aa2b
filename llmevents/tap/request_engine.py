"""Makes the two events of a request that is not a chat. It stands in for an `Engine`."""

import re
import time
from collections import deque

import attrs

from llmevents.engine.engine import CallInfo
from llmevents.values import events as ev
from llmevents.values import keys
from llmevents.values.errors import Failure, malformed, subscriber_error
from llmevents.values.message import Message
from llmevents.values.outcome import ErrorInfo, Usage
from llmevents.values.request_events import as_message_end

# The reply may be megabytes of vectors or audio. Its usage is near one of its ends.
_EDGE = 4096
_INPUT = (
    "prompt_tokens|input_tokens|promptTokenCount|prompt_eval_count|inputTextTokenCount|inputTokens"
)
_OUTPUT = "completion_tokens|output_tokens|candidatesTokenCount|outputTokens"


class RequestEngine:
    """Set `status` when the reply's headers have come."""

    def __init__(self, start: ev.RequestStart, info: CallInfo) -> None:
        self.stream_id = start.stream_id
        self.last: ev.Event | None = None
        self.status: int | None = None
        self._start, self._info = keys.without_keys(start), info
        self._events: deque[ev.Event] = deque([self._start])
        self._has_ended = False
        self._head = self._tail = b""

    @property
    def end(self) -> ev.MessageEnd | None:
        return as_message_end(self.last) if isinstance(self.last, ev.RequestEnd) else None

    def receive(self, data: bytes) -> None:
        self._head += data[: _EDGE - len(self._head)]
        self._tail = (self._tail + data[-_EDGE:])[-_EDGE:]

    def receive_end(self, failure: Failure | None = None) -> None:
        self._finish(failure.error if failure else None, is_cancelled=False)

    def receive_close(self) -> None:
        self.cancel()

    def next_event(self) -> ev.Event | None:
        if self._events and self._events[0] is self.last:  # No interrupt can lose an event so.
            self._events.popleft()
        if not self._events:
            return None
        self.last = self._events[0]
        return self.last

    def cancel(self, error: Exception | None = None) -> None:
        self._finish(subscriber_error(error) if error else None, is_cancelled=True)

    def fail(self, error: Exception) -> None:
        self.receive_end(error if isinstance(error, Failure) else malformed(type(error).__name__))

    def with_keys(self, published: Message) -> Message:
        return published

    def _finish(self, error: ErrorInfo | None, *, is_cancelled: bool) -> None:
        if self._has_ended:
            return
        start = self._start
        end = ev.RequestEnd(
            start.stream_id,
            1,
            max(start.time, time.time()),
            start.operation,
            "error" if error else "cancelled" if is_cancelled else "ok",
            self.status,
            error=error and self._info.masker.error(error),
            model=start.model,
            server=start.server,
            metadata=start.metadata,
        )
        if start.operation != "count_tokens":  # Those tokens were not used.
            usage = Usage(input_tokens=self._count(_INPUT), output_tokens=self._count(_OUTPUT))
            end = attrs.evolve(end, usage=usage)
        self._events.append(end)
        self._has_ended = True

    def _count(self, names: str) -> int | None:
        pattern = rf'(?<!\\)"(?:{names})"\s*:\s*(\d{{1,15}})\s*[,}}]'.encode()
        found = re.findall(pattern, self._tail) or re.findall(pattern, self._head)
        return int(found[-1]) if found else None
