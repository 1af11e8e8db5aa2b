"""Sorts the events of a run's tree for the protocols that show one agent's answer.

A step is a model call that was made directly in the run. Only the steps make up the answer. All
else under the run is nested: sub-agents, and the calls that tools make.

A call in a step's reply waits for its tool run. One that is still waiting when the run ends is left
for the browser to run, but only if it is from the last reply and the run is `ok`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import attrs

from llmevents import events as ev
from llmevents.jsonvalue import Json
from llmevents.message import Message, ToolCall
from llmevents.request import Request
from llmevents.serialize import to_dict
from llmevents.subscribers.wording import ending_mark, result_text, run_mark
from llmevents.web.protocol import (
    Protocol,
    ending_code,
    frame,
    is_emptied_raw_frame,
    posted_ids,
    unused_id,
    with_call_ids,
)


@attrs.define
class Step:
    """One model call of the answer.

    Attributes:
        number: It counts from 1.
        call_ids: The id that the client knows each call by, under the model's own id.
    """

    stream_id: str
    number: int
    call_ids: dict[str, str] = attrs.Factory(dict)


@attrs.frozen
class _Waiting:
    model_id: str
    call: ToolCall
    step: Step


class RunTranslation(Protocol, ABC):
    """Encodes a run's tree from its `run_start`. Subclasses get calls with the client's ids."""

    def __init__(self) -> None:
        self._run_id: str | None = None
        self._open_steps: dict[str, Step] = {}
        self._step_count = 0
        self._last_step: Step | None = None
        self._last_reply: Message | None = None
        self._waiting: list[_Waiting] = []
        self._running: dict[int, str] = {}  # The call id of each open tool run, by index.
        self._nested_in: dict[str, str | None] = {}  # The call that each nested id is under.
        self._used_ids: set[str] = set()

    @abstractmethod
    def _run_start(self, start: ev.RunStart) -> Iterator[Json]: ...

    @abstractmethod
    def _step_start(self, step: Step) -> Iterator[Json]: ...

    @abstractmethod
    def _in_step(self, event: ev.Event) -> Iterator[Json]: ...

    @abstractmethod
    def _step_end(self, step: Step, reply: Message, cut_off: Json | None) -> Iterator[Json]:
        """`cut_off` says why the reply is not whole. The run may yet go on, and succeed."""

    @abstractmethod
    def _tool_start(self, call: ToolCall, step: Step | None) -> Iterator[Json]:
        """`step` is `None` for a call that no reply in this run has asked for."""

    @abstractmethod
    def _tool_end(self, call_id: str, outcome: str, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _not_run(self, call: ToolCall, step: Step, *, for_browser: bool) -> Iterator[Json]: ...

    @abstractmethod
    def _run_end(self, end: ev.RunEnd) -> Iterator[Json]: ...

    @abstractmethod
    def _data(self, name: str, value: object) -> Json:
        """The chunk for something that is no part of the message."""

    def note_request(self, request: Request) -> None:
        self._used_ids |= posted_ids(request)

    def encode(self, event: ev.Event) -> str:
        return "" if is_emptied_raw_frame(event) else "".join(map(frame, self._translate(event)))

    def _translate(self, event: ev.Event) -> Iterator[Json]:
        id = event.stream_id
        if self._run_id in (None, id):
            self._run_id = id
            yield from self._of_run(event)
        elif step := self._open_steps.get(id):
            yield from self._of_step(step, event)
        elif self._begins_step(event):
            self._step_count += 1
            step = self._open_steps[id] = Step(id, self._step_count)
            yield from self._step_start(step)
        else:
            if isinstance(event, ev.Start):
                self._nested_in[id] = self._call_above(event)
            yield from self._nested(event, self._nested_in.get(id))
            if isinstance(event, ev.End):
                self._nested_in.pop(id, None)

    def _begins_step(self, event: ev.Event) -> bool:
        here = self._run_id, None
        return isinstance(event, ev.MessageStart) and (event.parent_id, event.parent_tool) == here

    def _call_above(self, start: ev.Start) -> str | None:
        if start.parent_id != self._run_id:
            return self._nested_in.get(start.parent_id or "")
        return None if start.parent_tool is None else self._running.get(start.parent_tool)

    def _nested(self, event: ev.Event, call_id: str | None) -> Iterator[Json]:
        yield self._data("nested", {"toolCallId": call_id, "event": to_dict(event)})

    def _of_run(self, event: ev.Event) -> Iterator[Json]:
        match event:
            case ev.RunStart():
                yield from self._run_start(event)
            case ev.ToolRunStart():
                asked = self._take_waiting(event.call.id)
                id = asked.call.id if asked else self._unused_id(event.call.id)
                self._running[event.index] = id
                call = attrs.evolve(event.call, id=id)
                yield from self._tool_start(call, asked.step if asked else None)
            case ev.ToolRunProgress() if event.index in self._running:
                id = self._running[event.index]
                yield self._data(event.type, {"toolCallId": id, "delta": event.delta})
            case ev.ToolRunEnd() if event.index in self._running:
                text = result_text(event.result)
                if event.outcome == "error":
                    text = text or "The tool failed."
                yield from self._tool_end(self._running.pop(event.index), event.outcome, text)
            case ev.Custom():
                yield self._data(event.name, event.data)
            case ev.RunEnd():
                for left in self._waiting:
                    for_browser = event.outcome == "ok" and left.step is self._last_step
                    yield from self._not_run(left.call, left.step, for_browser=for_browser)
                yield from self._run_end(event)

    def _of_step(self, step: Step, event: ev.Event) -> Iterator[Json]:
        if isinstance(event, ev.MessageEnd):
            yield from self._end_step(step, event.message)
        else:
            yield from self._in_step(with_call_ids(event, lambda id: self._client_id(step, id)))

    def _end_step(self, step: Step, reply: Message) -> Iterator[Json]:
        del self._open_steps[step.stream_id]
        self._last_step, self._last_reply = step, reply
        self._waiting += [
            _Waiting(c.id, self._client_call(step, c), step) for c in reply.tool_calls
        ]
        parts = [self._client_call(step, p) if isinstance(p, ToolCall) else p for p in reply.parts]
        cut_off = {"step": step.number, "code": ending_code(reply), "message": ending_mark(reply)}
        renamed = attrs.evolve(reply, parts=parts)
        yield from self._step_end(step, renamed, None if reply.complete else cut_off)

    def _take_waiting(self, model_id: str) -> _Waiting | None:
        for place in reversed(range(len(self._waiting))):
            if self._waiting[place].model_id == model_id:
                return self._waiting.pop(place)
        return None

    def _client_call(self, step: Step, call: ToolCall) -> ToolCall:
        return attrs.evolve(call, id=self._client_id(step, call.id))

    def _client_id(self, step: Step, model_id: str) -> str:
        if model_id not in step.call_ids:
            step.call_ids[model_id] = self._unused_id(model_id)
        return step.call_ids[model_id]

    def _unused_id(self, wanted: str) -> str:
        return unused_id(wanted, self._used_ids)

    def _failure(self, end: ev.RunEnd) -> tuple[str, str]:
        """The code and the notice for a run that is not `ok`. Its last reply may say why."""
        reply, notice = self._last_reply, run_mark(end) or ""
        if reply and not reply.complete and end.outcome == "incomplete":
            return ending_code(reply), ending_mark(reply) or notice
        if reply and reply.error and end.outcome == "error":
            return ending_code(reply), notice
        return end.outcome, notice
