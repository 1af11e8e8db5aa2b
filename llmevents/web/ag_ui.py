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

import secrets
from collections.abc import Iterator

from llmevents import Message, Text, ToolCall, Usage, to_dict
from llmevents import events as ev
from llmevents.helpers import Json, add_usage, dumps
from llmevents.subscribers import wording
from llmevents.web.privacy import PrivacyFilter
from llmevents.web.protocol import present
from llmevents.web.translation import Answering, Ending, Translation


class AgUi(Translation):
    """Encodes a turn as one AG-UI run. The thread and run ids default to the turn's id.

    Args:
        is_repeatable: The client may be sent these events again. It would append to the messages
            that it already has, so this body's messages get ids of their own.
    """

    def __init__(
        self,
        privacy: PrivacyFilter,
        thread_id: str | None,
        run_id: str | None,
        *,
        is_repeatable: bool,
    ) -> None:
        super().__init__(privacy)
        self._thread_id, self._run_id = thread_id, run_id
        self._suffix = f"-{secrets.token_hex(4)}" if is_repeatable else ""
        self._holders: dict[int, str] = {}  # The message that holds each step's calls.
        self._subagents: dict[str, str] = {}  # The client's id for each open nested run.
        self._usage: dict[tuple[str | None, str | None], Usage] = {}

    def encode(self, event: ev.Event) -> str:
        if isinstance(event, ev.MessageEnd):
            model = event.message.provider, event.message.model
            self._usage[model] = add_usage(self._usage.get(model), event.message.usage)
        return super().encode(event)

    def _message_id(self, *names: object) -> str:
        return "-".join(map(str, names)) + self._suffix

    def _ids(self) -> Json:
        return {"threadId": self._thread_id or self.id, "runId": self._run_id or self.id}

    def _turn_start(self) -> Iterator[Json]:
        yield {"type": "RUN_STARTED", **self._ids()}

    def _step_start(self, step: Answering) -> Iterator[Json]:
        if self.is_run:
            yield {"type": "STEP_STARTED", "stepName": f"step-{step.number}"}

    def _in_step(self, event: ev.Event) -> Iterator[Json]:
        id = self._message_id(event.stream_id, getattr(event, "block", 0))
        match event:
            case ev.TextDelta():
                yield {"type": "TEXT_MESSAGE_CONTENT", "messageId": id, "delta": event.delta}
            case ev.TextStart():
                flag = {"commentary": True} if event.commentary else None
                yield present(
                    type="TEXT_MESSAGE_START", messageId=id, role="assistant", metadata=flag
                )
            case ev.TextEnd():
                # The client keeps this with the message, which would otherwise look whole.
                flag = None if event.complete else {"complete": False}
                yield present(type="TEXT_MESSAGE_END", messageId=id, metadata=flag)
            case ev.ThinkingStart():
                yield {"type": "REASONING_START", "messageId": id}
                yield {"type": "REASONING_MESSAGE_START", "messageId": id, "role": "reasoning"}
            case ev.ThinkingDelta():
                yield {"type": "REASONING_MESSAGE_CONTENT", "messageId": id, "delta": event.delta}
            case ev.ThinkingEnd():
                yield {"type": "REASONING_MESSAGE_END", "messageId": id}
                yield {"type": "REASONING_END", "messageId": id}
            case _:
                yield self._data(event.type, to_dict(event))

    def _step_end(self, step: Answering, reply: Message, cut_off: Json | None) -> Iterator[Json]:
        texts = [block for block, part in enumerate(reply.parts) if isinstance(part, Text)]
        self._holders[step.number] = self._message_id(
            step.stream_id, texts[-1] if texts else "calls"
        )
        if cut_off:
            yield self._cut_off(cut_off)
        if self.is_run:
            yield {"type": "STEP_FINISHED", "stepName": f"step-{step.number}"}

    def _cut_off(self, why: Json) -> Json:
        return self._data("step_incomplete", why)

    def _tool_start(
        self, call: ToolCall, step: Answering | None, *, is_seen: bool
    ) -> Iterator[Json]:
        holder = self._holders.get(step.number) if step else None
        return _call(call, holder or self._message_id(self.id, call.id, "call"))

    def _tool_end(self, call_id: str, outcome: str, text: str) -> Iterator[Json]:
        yield {
            "type": "TOOL_CALL_RESULT",
            "messageId": self._message_id(self.id, call_id, "result"),
            "toolCallId": call_id,
            "content": text,
            "metadata": {"outcome": outcome},
        }

    def _for_browser(self, call: ToolCall, step: Answering) -> Iterator[Json]:
        return _call(call, self._holders[step.number])

    def _not_run(self, call_id: str, text: str, *, has_turn_failed: bool) -> Iterator[Json]:
        return iter(())  # The client has not been sent the call.

    def _nested(self, event: ev.Event, call_id: str | None) -> Iterator[Json]:
        if isinstance(event, ev.RunStart):
            parent = self._subagents.get(event.parent_id or "")
            self._subagents[event.stream_id] = self.unused_id(event.stream_id)
            yield present(
                type="SUBAGENT_STARTED",
                subagentRunId=self._subagents[event.stream_id],
                name=event.name or "run",
                parentSubagentRunId=parent,
                parentToolCallId=None if parent else call_id,
            )
        yield from super()._nested(event, call_id)
        if isinstance(event, ev.RunEnd) and (id := self._subagents.pop(event.stream_id, None)):
            if mark := wording.run_mark(event):
                why = {"message": mark, "code": event.outcome}
                yield {"type": "SUBAGENT_ERROR", "subagentRunId": id, **why}
            else:
                yield {"type": "SUBAGENT_FINISHED", "subagentRunId": id}

    def _turn_end(self, ending: Ending) -> Iterator[Json]:
        usage = [_usage(*model, total) for model, total in self._usage.items()]
        if ending.outcome in ("ok", "cancelled"):
            outcome = {"type": "success" if ending.outcome == "ok" else "cancelled"}
            yield {"type": "RUN_FINISHED", **self._ids(), "outcome": outcome, "usage": usage}
        else:
            # AG-UI has no outcome for an answer that was cut off, so every other ending is reported
            # as an error, even reaching the token limit.
            yield {
                "type": "RUN_ERROR",
                "message": ending.notice,
                "code": ending.code,
                "usage": usage,
            }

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
