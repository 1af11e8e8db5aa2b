"""What a follower returns or raises, for a run as for a stream."""

import attrs

from llmevents import events as ev
from llmevents.message import Message
from llmevents.outcome import ErrorInfo, ErrorKind, Observation, StopReason


class Result:
    """Builds the result from the events of one log. Adding an event twice is harmless.

    Attributes:
        end: A stream's `message_end`, once that has come. After a `run_end` it is one that is never
            published: it holds the run's own last reply, with the stop reason of the whole run.
        error: Why the reader ended the log itself, if it did.
    """

    def __init__(self, id: str) -> None:
        self.end: ev.MessageEnd | None = None
        self.error: ErrorInfo | None = None
        self._id = id
        self._own_streams: set[str] = set()  # These are open in the run, outside its tool runs.
        self._reply = Message("assistant", (), stop_reason=StopReason.STOP)

    def add(self, event: ev.Event) -> None:
        if type(event) is ev.MessageStart:
            if event.parent_id == self._id and event.parent_tool is None:
                self._own_streams.add(event.stream_id)
        elif type(event) is ev.MessageEnd:
            if event.stream_id == self._id:
                self.end = event
            elif event.stream_id in self._own_streams:
                self._reply = event.message
                self._own_streams.discard(event.stream_id)
        elif type(event) is ev.RunEnd and event.stream_id == self._id:
            observation = Observation(outcome=event.outcome)
            self.end = ev.MessageEnd(self._id, 0, event.time, self._message(event), observation)

    def _message(self, end: ev.RunEnd) -> Message:
        reply = self._reply
        if end.outcome == "cancelled":
            return attrs.evolve(reply, stop_reason=StopReason.CANCELLED, error=None)
        if end.outcome == "error":
            cause = reply.error or ErrorInfo(ErrorKind.PROVIDER)
            error = self.error or attrs.evolve(cause, detail=end.detail)
            return attrs.evolve(reply, stop_reason=StopReason.ERROR, error=error)
        if end.outcome != "ok" and reply.complete:  # The reply at fault was not relayed.
            return attrs.evolve(reply, stop_reason=StopReason.OTHER)
        return reply
