"""Translates events to the Vercel AI SDK's UI message stream.

The SDK's client runs a tool call when it receives `tool-input-available`, so that chunk is sent
only once the message is complete. The client also ignores `abort`, and reports "ready" after any
`finish`. So an incomplete message also ends with an `error` chunk, or it would look successful.

In a run, calls are marked `providerExecuted`. That keeps the client from running them too, and from
sending the conversation again when their results arrive.
"""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from llmevents import events as ev
from llmevents.jsonvalue import Json
from llmevents.message import Citation, Message, ToolCall
from llmevents.outcome import StopReason, Usage
from llmevents.serialize import to_dict, to_plain
from llmevents.subscribers.wording import ending_mark
from llmevents.web.protocol import Protocol, Translation, block_id, present
from llmevents.web.steps import RunTranslation, Step

_FINISH_REASONS: dict[StopReason | None, str] = {
    StopReason.STOP: "stop",
    StopReason.TOOL_CALLS: "tool-calls",
    StopReason.LENGTH: "length",
    StopReason.CONTENT_FILTER: "content-filter",
    StopReason.REFUSAL: "content-filter",
    StopReason.ERROR: "error",
}
_NOT_RUN = "This call was not run: the answer that it belongs to is incomplete."
_NO_RESULT = "The run ended without a result for this call."
_DONE = "data: [DONE]\n\n"


class AiSdk(Translation):
    """Encodes one stream as one step of a UI message."""

    headers: ClassVar[Mapping[str, str]] = {"x-vercel-ai-ui-message-stream": "v1"}

    def __init__(self) -> None:
        super().__init__()
        self._urls: set[str] = set()

    def encode(self, event: ev.Event) -> str:
        return super().encode(event) + _DONE * isinstance(event, ev.MessageEnd)

    def for_run(self) -> Protocol:
        return AiSdkRun(self)

    def translate(self, event: ev.Event) -> Iterator[Json]:
        id = block_id(event.stream_id, getattr(event, "block", 0))
        match event:
            case ev.MessageStart():
                # No `messageId` is sent, because the client continues the same message after a
                # tool's result.
                yield {"type": "start", "messageMetadata": {"complete": False, "stopReason": None}}
                yield {"type": "start-step"}
            case ev.TextStart():
                yield {"type": "text-start", "id": id}
            case ev.TextDelta():
                yield {"type": "text-delta", "id": id, "delta": event.delta}
            case ev.TextEnd():
                yield {"type": "text-end", "id": id}
            case ev.ThinkingStart():
                yield {"type": "reasoning-start", "id": id}
            case ev.ThinkingDelta():
                yield {"type": "reasoning-delta", "id": id, "delta": event.delta}
            case ev.ThinkingEnd():
                yield {"type": "reasoning-end", "id": id}
            case ev.ToolCallStart():
                yield {"type": "tool-input-start", "toolCallId": event.id, "toolName": event.name}
            case ev.ToolCallDelta():
                yield {
                    "type": "tool-input-delta",
                    "toolCallId": event.id,
                    "inputTextDelta": event.delta,
                }
            case ev.ToolCallEnd():
                pass
            case ev.CitationAdded() if _is_link(event.citation):
                yield from self._source(event.citation)
            case ev.MessageEnd():
                yield from _calls(event.message)
                yield from _ending(event.message)
            case _:
                yield {"type": f"data-{event.type}", "data": to_dict(event), "transient": True}

    def _source(self, citation: Citation) -> Iterator[Json]:
        """Yield a `source-url` chunk, unless this URL has been sent already."""
        url = citation.url
        if url and url not in self._urls:
            self._urls.add(url)
            yield present(type="source-url", sourceId=url, url=url, title=citation.title)


class AiSdkRun(RunTranslation):
    """Encodes a run's tree as one message. `blocks` translates the inside of each step.

    The SDK's step stays open until the next begins, because it includes the tools' results. Model
    calls that overlap share one, because `finish-step` makes `ai` 6 forget its open text parts.
    """

    def __init__(self, blocks: AiSdk) -> None:
        super().__init__()
        self._blocks = blocks
        self._first_in_step = 0  # The number of the model call that began the SDK's open step.

    def encode(self, event: ev.Event) -> str:
        is_last = isinstance(event, ev.RunEnd) and event.stream_id == self._run_id
        return super().encode(event) + _DONE * is_last

    def _run_start(self, start: ev.RunStart) -> Iterator[Json]:
        metadata = {"complete": False, "outcome": None, "stopReason": None}
        yield {"type": "start", "messageMetadata": metadata}

    def _step_start(self, step: Step) -> Iterator[Json]:
        if len(self._open_steps) == 1:
            if self._first_in_step:
                yield {"type": "finish-step"}
            self._first_in_step = step.number
            yield {"type": "start-step"}

    def _in_step(self, event: ev.Event) -> Iterator[Json]:
        return self._blocks.translate(event)

    def _step_end(self, step: Step, reply: Message, cut_off: Json | None) -> Iterator[Json]:
        yield from (chunk | {"providerExecuted": True} for chunk in _calls(reply))
        if cut_off:  # It is not transient, so that it stays with the text that it is about.
            yield {"type": "data-step_incomplete", "data": cut_off}

    def _tool_start(self, call: ToolCall, step: Step | None) -> Iterator[Json]:
        # The loop may have changed the arguments. The client finds a call only in the open step,
        # and would show one from an earlier step twice.
        if step is None or step.number >= self._first_in_step:
            yield {"type": "tool-input-available", **_input(call), "providerExecuted": True}
        yield self._data("tool_run_start", {"toolCallId": call.id})

    def _tool_end(self, call_id: str, outcome: str, text: str) -> Iterator[Json]:
        if outcome == "ok":
            yield {"type": "tool-output-available", "toolCallId": call_id, "output": text}
        elif outcome == "denied":
            yield {"type": "tool-output-denied", "toolCallId": call_id}
            # The SDK's own place for a reason is `approval`, but `ai` 6 fails on the chunk that
            # fills it. This part is not transient, so that the reason comes back with the history.
            yield {"type": "data-tool_run_denied", "data": {"toolCallId": call_id, "reason": text}}
        else:
            yield {"type": "tool-output-error", "toolCallId": call_id, "errorText": text}

    def _not_run(self, call: ToolCall, step: Step, *, for_browser: bool) -> Iterator[Json]:
        if for_browser:
            yield {"type": "tool-input-available", **_input(call), "providerExecuted": False}
        else:
            yield from self._tool_end(call.id, "error", _NO_RESULT)

    def _run_end(self, end: ev.RunEnd) -> Iterator[Json]:
        stop_reason = self._last_reply.stop_reason if self._last_reply else None
        by_outcome = {
            "ok": "tool-calls" if stop_reason is StopReason.TOOL_CALLS else "stop",
            "incomplete": _FINISH_REASONS.get(stop_reason, "other"),
            "error": "error",
        }
        if self._first_in_step:
            yield {"type": "finish-step"}
        yield {
            "type": "finish",
            "finishReason": by_outcome.get(end.outcome, "other"),
            "messageMetadata": {
                "complete": end.outcome == "ok",
                "outcome": end.outcome,
                "stopReason": stop_reason,
                "usage": _usage(end.usage),
            },
        }
        if end.outcome == "cancelled":
            yield {"type": "abort"}
        if end.outcome != "ok":
            yield {"type": "error", "errorText": self._failure(end)[1]}

    def _data(self, name: str, value: object) -> Json:
        return {"type": f"data-{name}", "data": value, "transient": True}


def _is_link(citation: Citation) -> bool:
    """Return whether the citation has an HTTP or HTTPS URL.

    Web pages put a source's URL in an `href`, where a `javascript:` URL would run as code.
    """
    return (citation.url or "").lower().startswith(("https://", "http://"))


def _calls(message: Message) -> Iterator[Json]:
    """Yield the last chunk of each tool call, which says whether the client may run it."""
    runnable = {call.id for call in message.tool_calls}
    for call in message.parts:
        if not isinstance(call, ToolCall):
            continue
        if call.id in runnable:
            yield {"type": "tool-input-available", **_input(call)}
        else:
            yield {"type": "tool-input-error", **_input(call), "errorText": _NOT_RUN}


def _input(call: ToolCall) -> Json:
    input = call.raw_arguments if call.kind == "custom" else call.arguments
    return {"toolCallId": call.id, "toolName": call.name, "input": input}


def _ending(message: Message) -> Iterator[Json]:
    yield {"type": "finish-step"}
    yield {
        "type": "finish",
        "finishReason": _FINISH_REASONS.get(message.stop_reason, "other"),
        "messageMetadata": {
            "complete": message.complete,
            "stopReason": message.stop_reason,
            "usage": _usage(message.usage),
        },
    }
    if message.stop_reason is StopReason.CANCELLED:
        yield {"type": "abort"}
    if not message.complete:  # `error` comes last, because the client stops reading at it.
        yield {"type": "error", "errorText": ending_mark(message)}


def _usage(usage: Usage) -> Json:
    return {_camel_case(name): count for name, count in to_plain(usage).items()}


def _camel_case(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(map(str.title, rest))
