"""Events as records of the standard `logging` module."""

import json
import logging
from typing import Any

from llmevents import ErrorInfo, Message, to_dict
from llmevents import events as ev
from llmevents.content import rules_of
from llmevents.helpers import to_plain


class EventLogger:
    """Logs each event as one line, with its fields in `extra` as `llm_<name>`.

    The starts and ends of calls, runs and tool runs are `INFO`, and so are approvals and
    `custom` events. A retry and a failed tool run are `WARNING`, a failed call or run is `ERROR`,
    and the rest are `DEBUG`.

    Args:
        logger: A logger or its name.
        content: Also log the request, text, tool arguments and output, citations and error details.
    """

    def __init__(
        self,
        logger: "logging.Logger | logging.LoggerAdapter[Any] | str" = "llmevents.events",
        *,
        content: bool = False,
    ) -> None:
        self._logger = logging.getLogger(logger) if isinstance(logger, str) else logger
        self._content = content

    def on_any(self, event: ev.Event) -> None:
        level = _level(event)
        if not self._logger.isEnabledFor(level):
            return
        fields = {"stream_id": event.stream_id, "seq": event.seq, **self._fields(event)}
        known = {name: value for name, value in fields.items() if value not in (None, {})}
        words = " ".join(f"{name}={_one_line(value)}" for name, value in known.items())
        extra = {f"llm_{name}": value for name, value in {"event": event.type, **fields}.items()}
        self._logger.log(level, "%s %s", event.type, words, extra=extra)

    def _fields(self, event: ev.Event) -> dict[str, Any]:
        """A summary that has no content. With `content`, the fields that it left out follow."""
        fields: dict[str, Any] = {
            name: getattr(event, name)
            for name in (
                "operation",
                "status",
                "provider",
                "model",
                "block",
                "id",
                "name",
                "refusal",
                "commentary",
                "complete",
                "index",
                "outcome",
                "decision",
                "by",
            )
            if hasattr(event, name)
        }
        match event:
            case ev.MessageStart() | ev.RunStart() | ev.RequestStart():
                fields["metadata"] = event.metadata
                if event.parent_id:
                    fields |= {"parent_id": event.parent_id, "parent_tool": event.parent_tool}
            case ev.RunEnd() | ev.RequestEnd():
                fields |= to_plain(event.usage) | {"metadata": event.metadata}
            case ev.ToolRunEnd():
                fields |= {"id": event.result.call_id, "name": event.result.name}
            case ev.TextDelta() | ev.ThinkingDelta() | ev.ToolCallDelta() | ev.ToolRunProgress():
                fields["characters"] = len(event.delta)
            case ev.TextEnd() | ev.ThinkingEnd():
                fields["characters"] = len(event.text)
            case ev.ToolCallEnd() | ev.ToolRunStart():
                fields |= {"id": event.call.id, "name": event.call.name}
            case ev.PartAdded():
                fields["kind"] = event.part.kind
            case ev.Retry():
                fields |= {"attempt": event.attempt, "delay": event.delay}
                fields |= self._error_fields(event.error)
            case ev.MessageEnd(observation=seen):
                fields |= _reply_fields(event.message) | self._error_fields(event.message.error)
                fields |= {"outcome": seen.outcome, "attempts": seen.attempts}
                fields["metadata"] = event.metadata
        if self._content:
            cls: type = type(event)
            whole = to_dict(event)
            fields |= {name: whole[name] for name in rules_of(cls) if name in whole.keys() - fields}
        return fields

    def _error_fields(self, error: ErrorInfo | None) -> dict[str, Any]:
        if error is None:
            return {}
        fields = {"error": error.kind.value, "status": error.status, "request_id": error.request_id}
        return fields | {"detail": error.detail} if self._content else fields


def _reply_fields(message: Message) -> dict[str, Any]:
    return {
        "provider": message.provider,
        "model": message.model,
        "stop_reason": message.stop_reason and message.stop_reason.value,
        **to_plain(message.usage),
    }


def _level(event: ev.Event) -> int:
    if isinstance(event, ev.MessageEnd) and event.message.error:
        return logging.ERROR
    if isinstance(event, ev.RunEnd | ev.RequestEnd | ev.ToolRunEnd) and event.outcome == "error":
        return logging.ERROR if isinstance(event, ev.End) else logging.WARNING
    if isinstance(
        event,
        ev.Start
        | ev.End
        | ev.ToolRunStart
        | ev.ToolRunEnd
        | ev.ApprovalStart
        | ev.ApprovalEnd
        | ev.Custom,
    ):
        return logging.INFO
    return logging.WARNING if isinstance(event, ev.Retry) else logging.DEBUG


def _one_line(value: Any) -> str:
    """As JSON, with whatever could break a line or drive a terminal escaped."""
    text = json.dumps(value, ensure_ascii=False)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text)
