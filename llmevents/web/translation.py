"""Sorts the events of one turn for the protocols that show one agent's answer.

The turn is a run, or a lone stream, which is a turn of one step. The answer is made of the model
calls that are directly in it. All else is nested: sub-agents, and the calls that tools make.

A tool that is still requested when the turn ends is left for the browser to run, but only if it is
from the last reply and the turn is `ok`. These clients cannot resume, so if a lone stream's start
was missed, its answer is sent only at its end.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from llmevents import (
    Message,
    ModelStep,
    Request,
    ToolCall,
    ToolStep,
    Transcript,
    Turn,
    Update,
    Usage,
    to_dict,
)
from llmevents import events as ev
from llmevents.helpers import Json
from llmevents.subscribers import wording
from llmevents.web.privacy import WITHHELD, PrivacyFilter
from llmevents.web.protocol import Protocol, frame

_BROWSER_FORMATS = ("ag-ui", "ai-sdk")
_NO_RESULT = "The run ended without a result for this call."


@attrs.define
class Answering:
    """One model call of the answer.

    Attributes:
        number: It counts from 1.
        call_ids: The id that the client knows each call by, under the model's own id.
    """

    stream_id: str
    number: int
    call_ids: dict[str, str] = attrs.Factory(dict)


@attrs.frozen
class Ending:
    """How the turn ended. If it is not `ok`, `code` and `notice` say why."""

    outcome: str
    usage: Usage
    reply: Message | None
    code: str
    notice: str


class Translation(Protocol, ABC):
    """Another project's protocol. Subclasses get calls with the client's ids, and nothing private.

    Attributes:
        id: The id of the turn.
        is_run: Whether the turn is a run.
        open_steps: The calls of the answer that have not ended, by id.
    """

    def __init__(self, privacy: PrivacyFilter) -> None:
        super().__init__(privacy)
        self.id, self.is_run = "", False
        self.open_steps: dict[str, Answering] = {}
        self._transcript = Transcript(keep=False)
        self._has_start = True
        self._step_count = 0
        self._last: tuple[Answering, Message] | None = None
        self._failed: tuple[str, Json] | None = None  # This call may yet be tried again.
        # These tools have no result yet. Each has its client's id, and is under its own `id()`.
        self._tools: dict[int, tuple[ToolStep, str, Answering | None]] = {}
        self._used_ids: set[str] = set()

    @abstractmethod
    def _turn_start(self) -> Iterator[Json]: ...

    @abstractmethod
    def _step_start(self, step: Answering) -> Iterator[Json]: ...

    @abstractmethod
    def _in_step(self, event: ev.Event) -> Iterator[Json]: ...

    @abstractmethod
    def _step_end(self, step: Answering, reply: Message, cut_off: Json | None) -> Iterator[Json]:
        """`cut_off` says why a reply in a run is not whole. The run may yet go on, and succeed."""

    @abstractmethod
    def _cut_off(self, why: Json) -> Json: ...

    @abstractmethod
    def _tool_start(
        self, call: ToolCall, step: Answering | None, *, is_seen: bool
    ) -> Iterator[Json]:
        """`step` is `None` if no reply asked for it. It `is_seen` if it has a tool run."""

    @abstractmethod
    def _tool_end(self, call_id: str, outcome: str, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _for_browser(self, call: ToolCall, step: Answering) -> Iterator[Json]: ...

    @abstractmethod
    def _not_run(self, call_id: str, text: str, *, has_turn_failed: bool) -> Iterator[Json]: ...

    @abstractmethod
    def _turn_end(self, ending: Ending) -> Iterator[Json]: ...

    @abstractmethod
    def _data(self, name: str, value: object) -> Json:
        """The chunk for something that is no part of the message."""

    def _approval(self, approval: Json) -> Json:
        """Each protocol's own approval ends the response, but here the run waits for the answer."""
        return self._data("approval", approval)

    def encode(self, event: ev.Event) -> str:
        return "".join(map(frame, self._translate(event)))

    def unused_id(self, wanted: str) -> str:
        """Some servers use one call id in every reply, and a client would merge those calls."""
        id, uses = wanted, 1
        while id in self._used_ids:
            uses += 1
            id = f"{wanted}-{uses}"
        self._used_ids.add(id)
        return id

    def _translate(self, event: ev.Event) -> Iterator[Json]:
        if isinstance(event, ev.RequestEvent):  # Neither protocol has a place for one.
            return
        if not self.id:
            self.id, self.is_run = event.stream_id, isinstance(event, ev.RunEvent)
            self._has_start = isinstance(event, ev.Start)
            yield from self._turn_start()
            if not self.is_run:
                yield from self._begin_step(self.id)
        if self._has_start:
            yield from self._sort(event)
        elif isinstance(event, ev.MessageEnd):
            (whole := Transcript()).add(event)
            for each in whole.events():
                yield from self._sort(each)

    def _sort(self, event: ev.Event) -> Iterator[Json]:
        shown, id = self._privacy.event(event), event.stream_id
        if isinstance(shown, ev.RawFrame) and not (shown.name or shown.data):
            return
        if isinstance(event, ev.Delta) and (step := self.open_steps.get(id)):
            yield from self._in_step(self._with_client_ids(shown, step))
            return
        update = self._transcript.add(event)
        if isinstance(event, ev.MessageStart):
            self._used_ids |= _posted_ids(event.request)
        yield from self._results(update)
        if isinstance(shown, ev.Custom) and shown is not event and shown.name == WITHHELD:
            return
        if isinstance(shown, ev.ApprovalStart | ev.ApprovalEnd) and isinstance(
            update.step, ToolStep
        ):
            yield self._approval(self._approval_of(update.step, shown))
        if isinstance(event, ev.RunEvent) and id == self.id:
            yield from self._of_run(update, shown)
        elif isinstance(update.step, ModelStep) and self._is_answering(update.step):
            yield from self._of_step(update, update.step, shown)
        else:
            yield from self._nested(shown, self._call_above(update))

    def _approval_of(self, tool: ToolStep, event: ev.ApprovalStart | ev.ApprovalEnd) -> Json:
        """All that a page needs to ask the user and to post the answer, even for a sub-agent."""
        known, is_end = self._tools.get(id(tool)), isinstance(event, ev.ApprovalEnd)
        return {
            "runId": event.stream_id,
            "index": event.index,
            "toolCallId": known[1] if known else None,
            "toolName": tool.call.name,
            "input": tool.call.raw_arguments if tool.call.kind == "custom" else tool.call.arguments,
            "decision": tool.approval.decision if tool.approval and is_end else None,
            "reason": event.reason,
        }

    def _is_answering(self, step: ModelStep) -> bool:
        return isinstance(step.parent, Turn) and step.parent.id == self.id

    def _call_above(self, update: Update) -> str | None:
        """The client's id for the tool of the answer that a nested event is under."""
        found, above = None, update.step.parent
        while above is not None:
            found, above = self._tools.get(id(above), found), above.parent
        return found[1] if found else None

    def _nested(self, event: ev.Event, call_id: str | None) -> Iterator[Json]:
        yield self._data("nested", {"toolCallId": call_id, "event": to_dict(event)})

    def _begin_step(self, stream_id: str) -> Iterator[Json]:
        self._step_count += 1
        self.open_steps[stream_id] = Answering(stream_id, self._step_count)
        return self._step_start(self.open_steps[stream_id])

    def _of_step(self, update: Update, call: ModelStep, event: ev.Event) -> Iterator[Json]:
        if isinstance(event, ev.MessageStart):
            if self.is_run:
                yield from self._settle_failure(call.failed_calls)
                yield from self._begin_step(call.id)
            return
        if (step := self.open_steps.get(call.id)) is None:
            return
        for tool in update.tools:
            if tool.state == "requested" and tool.asked_by is call:
                self._tools[id(tool)] = tool, self._client_id(step, tool.call.id), step
        if not isinstance(event, ev.MessageEnd):
            yield from self._in_step(self._with_client_ids(event, step))
            return
        del self.open_steps[call.id]
        reply, cut_off = event.message, None
        if call.was_sent or call.outcome != "cancelled" or not self._last:
            self._last = step, reply
        if self.is_run and not reply.complete and call.was_sent:
            cut_off = {
                "step": step.number,
                "code": _code(reply),
                "message": wording.ending_mark(reply),
            }
        if cut_off and call.outcome == "error" and not reply.parts:
            yield from self._settle_failure([])
            self._failed, cut_off = (call.id, cut_off), None
        renamed = self._with_client_ids(event, step)
        assert isinstance(renamed, ev.MessageEnd)
        yield from self._step_end(step, renamed.message, cut_off)
        if not self.is_run:
            why = _code(reply), wording.ending_mark(reply) or ""
            yield from self._end(Ending(call.outcome or "", reply.usage, reply, *why))

    def _settle_failure(self, retried: list[ModelStep]) -> Iterator[Json]:
        failed, self._failed = self._failed, None
        if failed and failed[0] not in [call.id for call in retried]:
            yield self._cut_off(failed[1])

    def _of_run(self, update: Update, event: ev.Event) -> Iterator[Json]:
        tool = update.step if isinstance(update.step, ToolStep) else None
        known = self._tools.get(id(tool))
        match event:
            case ev.ToolRunStart() if tool:
                known = known or (tool, self.unused_id(tool.call.id), None)
                self._tools[id(tool)] = known
                call = attrs.evolve(event.call, id=known[1])
                yield from self._tool_start(call, known[2], is_seen=True)
            case ev.ToolRunProgress() if known:
                yield self._data(event.type, {"toolCallId": known[1], "delta": event.delta})
            case ev.ToolRunEnd() if tool and known:
                yield from self._finish_tool(tool)
            case ev.Custom():
                yield self._data(event.name, event.data)
            case ev.RunEnd():
                yield from self._settle_failure([])
                reply = self._last[1] if self._last else None
                yield from self._end(Ending(event.outcome, event.usage, reply, *_why(event, reply)))

    def _results(self, update: Update) -> Iterator[Json]:
        """Send the results of tools that had no tool run of this turn's own."""
        is_nested_end = (
            isinstance(update.event, ev.ToolRunEnd) and update.event.stream_id != self.id
        )
        for tool in (update.step,) if is_nested_end else update.tools:
            if isinstance(tool, ToolStep) and tool.result and (known := self._tools.get(id(tool))):
                call = attrs.evolve(tool.call, id=known[1])
                yield from self._tool_start(call, known[2], is_seen=False)
                yield from self._finish_tool(tool)

    def _finish_tool(self, tool: ToolStep) -> Iterator[Json]:
        assert tool.result is not None
        text = wording.result_text(self._privacy.result(tool.result, tool.state))
        if tool.state == "error":
            text = text or "The tool failed."
        return self._tool_end(self._tools.pop(id(tool))[1], tool.state, text)

    def _end(self, ending: Ending) -> Iterator[Json]:
        is_ok = ending.outcome == "ok"
        for tool, client_id, step in self._tools.values():
            if tool.state == "cancelled" or step is None:  # Its reply was not whole.
                continue
            # Another client's tool may well have run, and nothing says that it failed.
            is_theirs = tool.asked_by is not None and tool.asked_by.tapped
            if is_ok and self._last and step is self._last[0]:
                yield from self._for_browser(attrs.evolve(tool.call, id=client_id), step)
            else:
                yield from self._not_run(
                    client_id, _NO_RESULT, has_turn_failed=not (is_ok or is_theirs)
                )
        yield from self._turn_end(ending)

    def _client_id(self, step: Answering, model_id: str) -> str:
        if model_id not in step.call_ids:
            step.call_ids[model_id] = self.unused_id(model_id)
        return step.call_ids[model_id]

    def _with_client_ids(self, event: ev.Event, step: Answering) -> ev.Event:
        return _with_call_ids(event, lambda id: self._client_id(step, id))


def _with_call_ids(event: ev.Event, new_id: Callable[[str], str]) -> ev.Event:
    def renamed(part: Any) -> Any:
        return attrs.evolve(part, id=new_id(part.id)) if isinstance(part, ToolCall) else part

    changes: Json = {}
    if isinstance(event, ev.ToolCallStart | ev.ToolCallDelta):
        changes["id"] = new_id(event.id)
    elif isinstance(event, ev.ToolCallEnd):
        changes["call"] = renamed(event.call)
    elif isinstance(event, ev.MessageEnd):
        changes["message"] = attrs.evolve(event.message, parts=map(renamed, event.message.parts))
    return attrs.evolve(event, **changes) if changes else event


def _posted_ids(request: Request | None) -> set[str]:
    """The ids of the calls in a history that came from the browser, which still holds them."""
    posted = (m for m in (request.messages if request else ()) if m.format in _BROWSER_FORMATS)
    return {part.id for message in posted for part in message.parts if isinstance(part, ToolCall)}


def _code(reply: Message) -> str:
    """Return the kind of the reply's error, or its stop reason if it did not fail."""
    return str(reply.error.kind if reply.error else reply.stop_reason)


def _why(end: ev.RunEnd, reply: Message | None) -> tuple[str, str]:
    """The code and the notice for a run that is not `ok`. Its last reply may say why."""
    notice = wording.run_mark(end) or ""
    if reply and not reply.complete and end.outcome == "incomplete":
        return _code(reply), wording.ending_mark(reply) or notice
    if reply and reply.error and end.outcome == "error":
        return _code(reply), notice
    return end.outcome, notice
