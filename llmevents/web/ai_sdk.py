"""Translates events to the Vercel AI SDK's UI message stream.

The SDK's client runs a tool call when it receives `tool-input-available`, so that chunk is sent
only once the message is complete. The client also ignores `abort`, and reports "ready" after any
`finish`. So an incomplete message also ends with an `error` chunk, or it would look successful.

In a run, calls are marked `providerExecuted`. That keeps the client from running them too, and from
sending the conversation again when their results arrive.
"""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from llmevents import Citation, Message, StopReason, ToolCall, Usage, to_dict
from llmevents import events as ev
from llmevents.helpers import Json, to_plain
from llmevents.web.privacy import PrivacyFilter
from llmevents.web.protocol import present
from llmevents.web.translation import Answering, Ending, Translation

_FINISH_REASONS: dict[StopReason | None, str] = {
    StopReason.STOP: "stop",
    StopReason.TOOL_CALLS: "tool-calls",
    StopReason.LENGTH: "length",
    StopReason.CONTENT_FILTER: "content-filter",
    StopReason.REFUSAL: "content-filter",
    StopReason.ERROR: "error",
}
_NOT_RUN = "This call was not run: the answer that it belongs to is incomplete."
_DONE = "data: [DONE]\n\n"


class AiSdk(Translation):
    """Encodes a turn as one UI message.

    The SDK's step stays open until the next begins, because it includes the tools' results. Model
    calls that overlap share one, because `finish-step` makes `ai` 6 forget its open text parts.
    """

    headers: ClassVar[Mapping[str, str]] = {"x-vercel-ai-ui-message-stream": "v1"}

    def __init__(self, privacy: PrivacyFilter) -> None:
        super().__init__(privacy)
        self._urls: set[str] = set()
        self._first_in_step = 0  # The number of the model call that began the SDK's open step.

    def encode(self, event: ev.Event) -> str:
        frames = super().encode(event)
        return frames + _DONE * (isinstance(event, ev.End) and event.stream_id == self.id)

    def _turn_start(self) -> Iterator[Json]:
        # No `messageId` is sent, because the client continues one message after a tool's result.
        outcome = {"outcome": None} if self.is_run else {}
        yield {
            "type": "start",
            "messageMetadata": {"complete": False, **outcome, "stopReason": None},
        }

    def _step_start(self, step: Answering) -> Iterator[Json]:
        if len(self.open_steps) == 1:
            if self._first_in_step:
                yield {"type": "finish-step"}
            self._first_in_step = step.number
            yield {"type": "start-step"}

    def _in_step(self, event: ev.Event) -> Iterator[Json]:
        id = f"{event.stream_id}-{getattr(event, 'block', 0)}"
        match event:
            case ev.TextDelta():
                yield {"type": "text-delta", "id": id, "delta": event.delta}
            case ev.TextStart():
                flag = {"llmevents": {"commentary": True}} if event.commentary else None
                yield present(type="text-start", id=id, providerMetadata=flag)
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
                if (url := event.citation.url) and url not in self._urls:
                    self._urls.add(url)
                    yield present(
                        type="source-url", sourceId=url, url=url, title=event.citation.title
                    )
            case _:
                yield self._data(event.type, to_dict(event))

    def _step_end(self, step: Answering, reply: Message, cut_off: Json | None) -> Iterator[Json]:
        for chunk in _calls(reply):
            yield chunk | {"providerExecuted": True} if self.is_run else chunk
        if cut_off:
            yield self._cut_off(cut_off)

    def _cut_off(self, why: Json) -> Json:
        # It is not transient, so that it stays with the text that it is about.
        return {"type": "data-step_incomplete", "data": why}

    def _tool_start(
        self, call: ToolCall, step: Answering | None, *, is_seen: bool
    ) -> Iterator[Json]:
        if not is_seen:
            return
        # The loop may have changed the arguments. The client finds a call only in the open step,
        # and would show one from an earlier step twice.
        if step is None or step.number >= self._first_in_step:
            yield {"type": "tool-input-available", **_input(call), "providerExecuted": True}
        yield self._data("tool_run_start", {"toolCallId": call.id})

    def _tool_end(self, call_id: str, outcome: str, text: str) -> Iterator[Json]:
        if outcome in ("ok", "returned"):
            yield {"type": "tool-output-available", "toolCallId": call_id, "output": text}
            if outcome == "returned":
                yield _unseen(call_id, outcome)
        elif outcome == "denied":
            yield {"type": "tool-output-denied", "toolCallId": call_id}
            # The SDK's own place for a reason is `approval`, but `ai` 6 fails on the chunk that
            # fills it. This part is not transient, so that the reason comes back with the history.
            yield {"type": "data-tool_run_denied", "data": {"toolCallId": call_id, "reason": text}}
        else:
            yield {"type": "tool-output-error", "toolCallId": call_id, "errorText": text}

    def _approval(self, approval: Json) -> Json:
        # With an id, the part stays in the message, and the decision replaces the question.
        id = f"{approval['runId']}-{approval['index']}"
        return {"type": "data-approval", "id": id, "data": approval}

    def _for_browser(self, call: ToolCall, step: Answering) -> Iterator[Json]:
        if self.is_run:
            yield {"type": "tool-input-available", **_input(call), "providerExecuted": False}

    def _not_run(self, call_id: str, text: str, *, has_turn_failed: bool) -> Iterator[Json]:
        if has_turn_failed:
            yield {"type": "tool-output-error", "toolCallId": call_id, "errorText": text}
        else:
            yield {"type": "tool-output-available", "toolCallId": call_id, "output": text}
            yield _unseen(call_id, "unknown")

    def _turn_end(self, ending: Ending) -> Iterator[Json]:
        stop_reason = ending.reply.stop_reason if ending.reply else None
        by_outcome = {
            "ok": "tool-calls" if stop_reason is StopReason.TOOL_CALLS else "stop",
            "incomplete": _FINISH_REASONS.get(stop_reason, "other"),
            "error": "error",
        }
        if self._first_in_step:
            yield {"type": "finish-step"}
        yield {
            "type": "finish",
            "finishReason": by_outcome.get(ending.outcome, "other"),
            "messageMetadata": {
                "complete": ending.outcome == "ok",
                **({"outcome": ending.outcome} if self.is_run else {}),
                "stopReason": stop_reason,
                "usage": _usage(ending.usage),
            },
        }
        if ending.outcome == "cancelled":
            yield {"type": "abort"}
        if ending.outcome != "ok":  # `error` comes last, because the client stops reading at it.
            yield {"type": "error", "errorText": ending.notice}

    def _data(self, name: str, value: object) -> Json:
        return {"type": f"data-{name}", "data": value, "transient": True}


def _unseen(call_id: str, outcome: str) -> Json:
    """The SDK has no state for a tool that was not seen to succeed or to fail."""
    return {"type": "data-tool_outcome", "data": {"toolCallId": call_id, "outcome": outcome}}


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


def _usage(usage: Usage) -> Json:
    counts = to_plain(usage).items()
    return {_camel_case(name): n for name, n in counts if name not in ("tier", "advisors")}


def _camel_case(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(map(str.title, rest))
