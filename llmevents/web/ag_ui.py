"""Translates events to the AG-UI 1.0 protocol.

An AG-UI client adds a tool call to the agent's messages at `TOOL_CALL_START`, and keeps it there
however the run ends. Front ends run the calls that they find there, so a call from a broken reply
would be run too. Calls are therefore sent only once the message is complete. Until then, their
progress is sent as `CUSTOM` events. In a run, a call is sent when its tool run starts, or when the
run leaves it to the browser.

AG-UI can tag a message as a sub-agent's, but the client still adds it to the agent's messages,
where a front end that ignores the tag shows it as the answer. So only a sub-agent's start and end
use AG-UI's own events.
"""

from collections.abc import Iterator

from llmevents import events as ev
from llmevents.jsonvalue import Json, dumps
from llmevents.message import Message, Text, ToolCall
from llmevents.outcome import StopReason, Usage, add_usage
from llmevents.serialize import to_dict
from llmevents.subscribers.wording import ending_mark, run_mark
from llmevents.web.protocol import Protocol, Translation, block_id, ending_code, present
from llmevents.web.steps import RunTranslation, Step


class AgUi(Translation):
    """Encodes one stream as one AG-UI run. The thread and run ids default to the stream's id."""

    def __init__(self, thread_id: str | None, run_id: str | None) -> None:
        super().__init__()
        self._thread_id = thread_id
        self._run_id = run_id
        self._last_text_id: str | None = None

    def for_run(self) -> Protocol:
        return AgUiRun(self)

    def translate(self, event: ev.Event) -> Iterator[Json]:
        id = block_id(event.stream_id, getattr(event, "block", 0))
        match event:
            case ev.MessageStart():
                yield {"type": "RUN_STARTED", **self.run_ids(event)}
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

    def run_ids(self, event: ev.Event) -> Json:
        return {
            "threadId": self._thread_id or event.stream_id,
            "runId": self._run_id or event.stream_id,
        }

    def _calls(self, end: ev.MessageEnd) -> Iterator[Json]:
        parent = self._last_text_id or f"{end.stream_id}-calls"
        for call in end.message.tool_calls:
            yield from _call(call, parent)

    def _ending(self, end: ev.MessageEnd) -> Json:
        message = end.message
        usage = [_usage(message.provider, message.model, message.usage)]
        if message.complete or message.stop_reason is StopReason.CANCELLED:
            outcome = {"type": "success" if message.complete else "cancelled"}
            return {"type": "RUN_FINISHED", **self.run_ids(end), "outcome": outcome, "usage": usage}
        # AG-UI has no outcome for an answer that was cut off, so every other ending is reported as
        # an error, even reaching the token limit.
        return {
            "type": "RUN_ERROR",
            "message": ending_mark(message),
            "code": ending_code(message),
            "usage": usage,
        }


class AgUiRun(RunTranslation):
    """Encodes a run's tree as one AG-UI run. `blocks` translates the inside of each step."""

    def __init__(self, blocks: AgUi) -> None:
        super().__init__()
        self._blocks = blocks
        self._holders: dict[int, str] = {}  # The message that holds each step's calls.
        self._subagents: dict[str, str] = {}  # The client's id for each open nested run.
        self._usage: dict[tuple[str | None, str | None], Usage] = {}

    def encode(self, event: ev.Event) -> str:
        if isinstance(event, ev.MessageEnd):
            model = event.message.provider, event.message.model
            self._usage[model] = add_usage(self._usage.get(model), event.message.usage)
        return super().encode(event)

    def _run_start(self, start: ev.RunStart) -> Iterator[Json]:
        yield {"type": "RUN_STARTED", **self._blocks.run_ids(start)}

    def _step_start(self, step: Step) -> Iterator[Json]:
        yield {"type": "STEP_STARTED", "stepName": f"step-{step.number}"}

    def _in_step(self, event: ev.Event) -> Iterator[Json]:
        for chunk in self._blocks.translate(event):
            # The client keeps this with the message, which would look whole in a run that succeeds.
            is_cut_off = isinstance(event, ev.TextEnd) and not event.complete
            yield chunk | {"metadata": {"complete": False}} if is_cut_off else chunk

    def _step_end(self, step: Step, reply: Message, cut_off: Json | None) -> Iterator[Json]:
        texts = [block for block, part in enumerate(reply.parts) if isinstance(part, Text)]
        id = step.stream_id
        self._holders[step.number] = block_id(id, texts[-1]) if texts else f"{id}-calls"
        if cut_off:
            yield self._data("step_incomplete", cut_off)
        yield {"type": "STEP_FINISHED", "stepName": f"step-{step.number}"}

    def _tool_start(self, call: ToolCall, step: Step | None) -> Iterator[Json]:
        return _call(call, self._holders[step.number] if step else f"{self._run_id}-{call.id}-call")

    def _tool_end(self, call_id: str, outcome: str, text: str) -> Iterator[Json]:
        yield {
            "type": "TOOL_CALL_RESULT",
            "messageId": f"{self._run_id}-{call_id}-result",
            "toolCallId": call_id,
            "content": text,
            "metadata": {"outcome": outcome},
        }

    def _not_run(self, call: ToolCall, step: Step, *, for_browser: bool) -> Iterator[Json]:
        if for_browser:
            yield from _call(call, self._holders[step.number])

    def _nested(self, event: ev.Event, call_id: str | None) -> Iterator[Json]:
        if isinstance(event, ev.RunStart):
            parent = self._subagents.get(event.parent_id or "")
            self._subagents[event.stream_id] = self._unused_id(event.stream_id)
            yield present(
                type="SUBAGENT_STARTED",
                subagentRunId=self._subagents[event.stream_id],
                name=event.name or "run",
                parentSubagentRunId=parent,
                parentToolCallId=None if parent else call_id,
            )
        yield from super()._nested(event, call_id)
        if isinstance(event, ev.RunEnd) and (id := self._subagents.pop(event.stream_id, None)):
            if mark := run_mark(event):
                why = {"message": mark, "code": event.outcome}
                yield {"type": "SUBAGENT_ERROR", "subagentRunId": id, **why}
            else:
                yield {"type": "SUBAGENT_FINISHED", "subagentRunId": id}

    def _run_end(self, end: ev.RunEnd) -> Iterator[Json]:
        usage = [_usage(*model, total) for model, total in self._usage.items()]
        if end.outcome in ("ok", "cancelled"):
            outcome = {"type": "success" if end.outcome == "ok" else "cancelled"}
            ids = self._blocks.run_ids(end)
            yield {"type": "RUN_FINISHED", **ids, "outcome": outcome, "usage": usage}
        else:
            code, notice = self._failure(end)
            yield {"type": "RUN_ERROR", "message": notice, "code": code, "usage": usage}

    def _data(self, name: str, value: object) -> Json:
        return {"type": "CUSTOM", "name": name, "value": value}


def _call(call: ToolCall, parent: str) -> Iterator[Json]:
    # JSON arguments are serialized again, because the raw text does not parse if the server sent
    # some fragments twice.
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


def _usage(provider: str | None, model: str | None, usage: Usage) -> Json:
    return present(
        provider=provider,
        model=model,
        inputTokens=usage.input_tokens,
        outputTokens=usage.output_tokens,
        totalTokens=usage.total_tokens,
        reasoningTokens=usage.reasoning_tokens,
        cachedInputTokens=usage.cache_read_tokens,
        cacheWriteInputTokens=usage.cache_write_tokens,
    )
