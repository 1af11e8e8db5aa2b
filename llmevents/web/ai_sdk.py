"""Translates events to the Vercel AI SDK's UI message stream.

The SDK's client runs a tool call when it receives `tool-input-available`, so that chunk is sent
only once the message is complete. The client also ignores `abort`, and reports "ready" after any
`finish`. So an incomplete message also ends with an `error` chunk, or it would look successful.
"""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from llmevents import events as ev
from llmevents.message import Citation, Message, ToolCall
from llmevents.outcome import StopReason
from llmevents.serialize import to_dict, to_plain
from llmevents.subscribers.wording import ending_mark
from llmevents.web.protocol import Json, Translation, block_id, present

_FINISH_REASONS: dict[StopReason | None, str] = {
    StopReason.STOP: "stop",
    StopReason.TOOL_CALLS: "tool-calls",
    StopReason.LENGTH: "length",
    StopReason.CONTENT_FILTER: "content-filter",
    StopReason.REFUSAL: "content-filter",
    StopReason.ERROR: "error",
}
_NOT_RUN = "This call was not run: the answer that it belongs to is incomplete."


class AiSdk(Translation):
    headers: ClassVar[Mapping[str, str]] = {"x-vercel-ai-ui-message-stream": "v1"}

    def __init__(self) -> None:
        super().__init__()
        self._urls: set[str] = set()

    def encode(self, event: ev.Event) -> str:
        return super().encode(event) + "data: [DONE]\n\n" * isinstance(event, ev.MessageEnd)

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
        which = {"toolCallId": call.id, "toolName": call.name}
        input = call.raw_arguments if call.kind == "custom" else call.arguments
        if call.id in runnable:
            yield {"type": "tool-input-available", **which, "input": input}
        else:
            yield {"type": "tool-input-error", **which, "input": input, "errorText": _NOT_RUN}


def _ending(message: Message) -> Iterator[Json]:
    counts = to_plain(message.usage)
    yield {"type": "finish-step"}
    yield {
        "type": "finish",
        "finishReason": _FINISH_REASONS.get(message.stop_reason, "other"),
        "messageMetadata": {
            "complete": message.complete,
            "stopReason": message.stop_reason,
            "usage": {_camel_case(name): count for name, count in counts.items()},
        },
    }
    if message.stop_reason is StopReason.CANCELLED:
        yield {"type": "abort"}
    if not message.complete:  # `error` comes last, because the client stops reading at it.
        yield {"type": "error", "errorText": ending_mark(message)}


def _camel_case(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(map(str.title, rest))
