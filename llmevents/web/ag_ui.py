"""Translates events to the AG-UI 1.0 protocol.

An AG-UI client adds a tool call to the agent's messages at `TOOL_CALL_START`, and keeps it there
however the run ends. Front ends run the calls that they find there, so a call from a broken reply
would be run too. Calls are therefore sent only once the message is complete. Until then, their
progress is sent as `CUSTOM` events.
"""

from collections.abc import Iterator

from llmevents import events as ev
from llmevents.jsonvalue import dumps
from llmevents.message import Message
from llmevents.outcome import StopReason
from llmevents.serialize import to_dict
from llmevents.subscribers.wording import ending_mark
from llmevents.web.protocol import Json, Translation, block_id, ending_code, present


class AgUi(Translation):
    """Encodes one stream as one AG-UI run. The thread and run ids default to the stream's id."""

    def __init__(self, thread_id: str | None, run_id: str | None) -> None:
        super().__init__()
        self._thread_id = thread_id
        self._run_id = run_id
        self._last_text_id: str | None = None

    def translate(self, event: ev.Event) -> Iterator[Json]:
        id = block_id(event.stream_id, getattr(event, "block", 0))
        match event:
            case ev.MessageStart():
                yield {"type": "RUN_STARTED", **self._run(event)}
            case ev.TextStart():
                self._last_text_id = id
                yield {"type": "TEXT_MESSAGE_START", "messageId": id, "role": "assistant"}
            case ev.TextDelta():
                yield {"type": "TEXT_MESSAGE_CONTENT", "messageId": id, "delta": event.delta}
            case ev.TextEnd():
                yield {"type": "TEXT_MESSAGE_END", "messageId": id}
            case ev.ThinkingStart():
                yield {"type": "REASONING_START", "messageId": id}
                yield {"type": "REASONING_MESSAGE_START", "messageId": id, "role": "reasoning"}
            case ev.ThinkingDelta():
                yield {"type": "REASONING_MESSAGE_CONTENT", "messageId": id, "delta": event.delta}
            case ev.ThinkingEnd():
                yield {"type": "REASONING_MESSAGE_END", "messageId": id}
                yield {"type": "REASONING_END", "messageId": id}
            case ev.MessageEnd():
                yield from self._calls(event)
                yield self._ending(event)
            case _:
                yield {"type": "CUSTOM", "name": event.type, "value": to_dict(event)}

    def _run(self, event: ev.Event) -> Json:
        return {
            "threadId": self._thread_id or event.stream_id,
            "runId": self._run_id or event.stream_id,
        }

    def _calls(self, end: ev.MessageEnd) -> Iterator[Json]:
        parent = self._last_text_id or f"{end.stream_id}-calls"
        for call in end.message.tool_calls:
            # JSON arguments are serialized again, because the raw text does not parse if the server
            # sent some fragments twice.
            arguments = call.raw_arguments if call.kind == "custom" else dumps(call.arguments)
            yield {
                "type": "TOOL_CALL_START",
                "toolCallId": call.id,
                "toolCallName": call.name,
                "parentMessageId": parent,
            }
            if arguments:
                yield {"type": "TOOL_CALL_ARGS", "toolCallId": call.id, "delta": arguments}
            yield {"type": "TOOL_CALL_END", "toolCallId": call.id}

    def _ending(self, end: ev.MessageEnd) -> Json:
        message = end.message
        usage = [_usage(message)]
        if message.complete or message.stop_reason is StopReason.CANCELLED:
            outcome = {"type": "success" if message.complete else "cancelled"}
            return {"type": "RUN_FINISHED", **self._run(end), "outcome": outcome, "usage": usage}
        # AG-UI has no outcome for an answer that was cut off, so every other ending is reported as
        # an error, even reaching the token limit.
        return {
            "type": "RUN_ERROR",
            "message": ending_mark(message),
            "code": ending_code(message),
            "usage": usage,
        }


def _usage(message: Message) -> Json:
    usage = message.usage
    return present(
        provider=message.provider,
        model=message.model,
        inputTokens=usage.input_tokens,
        outputTokens=usage.output_tokens,
        totalTokens=usage.total_tokens,
        reasoningTokens=usage.reasoning_tokens,
        cachedInputTokens=usage.cache_read_tokens,
        cacheWriteInputTokens=usage.cache_write_tokens,
    )
