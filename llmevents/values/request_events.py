"""Converts between a request's events and those of a call that has no content.

Whatever folds, ends or adds up calls can then treat a request as one more call.
"""

from llmevents.values import events as ev
from llmevents.values.message import Message
from llmevents.values.outcome import Observation, StopReason

_REASONS = {"ok": StopReason.STOP, "error": StopReason.ERROR, "cancelled": StopReason.CANCELLED}


def as_message_start(start: ev.RequestStart) -> ev.MessageStart:
    return ev.MessageStart(
        start.stream_id,
        start.seq,
        start.time,
        start.provider,
        start.model,
        None,
        start.metadata,
        parent_id=start.parent_id,
        parent_tool=start.parent_tool,
        server=start.server,
        tapped=True,
    )


def as_message_end(end: ev.RequestEnd) -> ev.MessageEnd:
    reason = _REASONS[end.outcome]
    reply = Message(
        "assistant", (), model=end.model, stop_reason=reason, usage=end.usage, error=end.error
    )
    seen = Observation(outcome=end.outcome, finish=reason if end.outcome == "ok" else None)
    return ev.MessageEnd(end.stream_id, end.seq, end.time, reply, seen, end.metadata)


def as_request_end(end: ev.MessageEnd, start: ev.RequestStart) -> ev.RequestEnd:
    """The end that was made up for a request which was cut off."""
    error = end.message.error
    return ev.RequestEnd(
        end.stream_id,
        end.seq,
        end.time,
        start.operation,
        "error" if error else "cancelled",
        error=error,
        model=start.model,
        server=start.server,
        metadata=start.metadata,
    )
