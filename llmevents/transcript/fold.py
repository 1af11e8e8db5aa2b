"""The one fold from events to turns.

Each open stream or run has an `_Open`, which is found by its id. A start says where it belongs:

- With a `parent_id` that is open, it is a step of that run, or of that run's tool.
- Otherwise a run begins a turn, and so does a call, unless it answers the tool calls of an earlier
  call outside a run, or is another client's retry of one. Then it continues that call's turn.

A tool step is made when a reply has written a whole call. A tool run takes it over. Without one, a
later request may show its result, and that is all that is known of it.

Any event may be the first that is seen of its stream or run, and an end may never come. So every
table here is bounded. The fold does no I/O, and has no lock of its own.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Callable

import attrs

from llmevents.engine.fold import Fold
from llmevents.transcript.hosted import read_hosted
from llmevents.transcript.requests import Asked, calls_in
from llmevents.transcript.steps import (
    Approval,
    CustomStep,
    ModelStep,
    Step,
    ToolStep,
    Turn,
    Update,
    ancestors,
)
from llmevents.values import events as ev
from llmevents.values.errors import describe
from llmevents.values.message import Message, ProviderPart, Text, ToolCall, ToolResult
from llmevents.values.outcome import Usage, add_usage
from llmevents.values.request_events import as_message_end

_MAX_ASKING = 500  # This many of the latest replies can still be matched with their results.
_MAX_ATTEMPTS = 20  # Further failures of one request begin a new step.
_MAX_LOOSE = 64  # This many of the latest turns that lack an answer are remembered.
_MAX_STEPS = 64  # A fold that keeps nothing cuts a list of steps back to this many.
_RETRY_SECONDS = 120  # No SDK waits longer than this before it tries again.
_BLOCK_STARTS = (ev.TextStart, ev.ThinkingStart, ev.ToolCallStart, ev.PartAdded)


@attrs.define(eq=False)
class _Call:
    """A model step, with what is needed to tell whether a later request follows it."""

    step: ModelStep
    top: Turn
    asked: Asked


@attrs.define(eq=False)
class _Open:
    """A stream or a run that has not ended.

    Attributes:
        top: The outermost turn.
        last: Its latest event.
        fold: A stream's reply so far.
        asked: What a stream's request added.
        tools: A run's open tool runs, by index.
        latest: A run's latest call, by the index of the tool run that it is in, or `None`.
        requested: The tools that await a tool run. Calls and runs share that of what holds them.
        requested_in: The same for each of a run's open tool runs.
        usage: The sum over a run's calls.
        under: The ids of the streams and runs that are open directly under a run.
        above: The run that it is under.
        first: The request that gave a run its prompt.
        was_told_prompt: A run's start had its prompt, so no request gives it one.
    """

    step: ModelStep | Turn
    top: Turn
    last: ev.Event
    fold: Fold = attrs.Factory(Fold)
    asked: Asked = Asked()
    tools: dict[int, ToolStep] = attrs.Factory(dict)
    latest: dict[int | None, _Call] = attrs.Factory(dict)
    requested: list[ToolStep] = attrs.Factory(list)
    requested_in: dict[int, list[ToolStep]] = attrs.Factory(dict)
    usage: Usage | None = None
    under: dict[str, None] = attrs.Factory(dict)
    above: "_Open | None" = None
    first: Asked | None = None
    was_told_prompt: bool = False


class TurnFold:
    """Turns events into turns.

    Args:
        keep: Without it, steps get no requests or output, and a run forgets its older steps.
        max_open: Beyond this many open streams and runs, the longest idle one is abandoned.
        lock: It is held while a reply so far is read.
        abandon: It is called with the id of a stream or run that has to make way for another, and
            must `add` the events that end it, and return their updates.
    """

    def __init__(
        self,
        *,
        keep: bool,
        max_open: int,
        lock: contextlib.AbstractContextManager[object],
        abandon: Callable[[str], list[Update]],
    ) -> None:
        self.open: OrderedDict[str, _Open] = OrderedDict()
        self.may_continue = True  # While this is false, a call outside a run begins a turn.
        self._keep, self._max_open, self._lock, self._abandon = keep, max_open, lock, abandon
        self._asking: list[_Call] = []  # These replies have calls that no request has answered.
        self._loose: list[_Call] = []  # These are the last calls of turns that lack an answer.
        self._ended: list[ModelStep | Turn] = []  # Without `keep`, these lose their prompts next.
        self._answered: OrderedDict[str, None] = OrderedDict()  # These are ids of calls.

    def add(self, event: ev.Event) -> Update:
        while self._ended:
            self._ended.pop().prompt = ()
        id, is_run = event.stream_id, isinstance(event, ev.RunEvent)
        state, abandoned = self.open.get(id), []
        if state and (isinstance(event, ev.Start) or is_run != isinstance(state.step, Turn)):
            abandoned += self._abandon(id)  # The id is being used again.
            state = None
        if state is None:
            if len(self.open) >= self._max_open:
                abandoned += self._abandon(next(iter(self.open)))
            update = self._begin_run(event) if is_run else self._begin_call(event)
            state, update.abandoned = self.open[id], tuple(abandoned)
        else:
            self.open.move_to_end(id)
            state.last, update = event, Update(event, state.top, state.step)
        if isinstance(state.step, Turn):
            self._add_to_run(state, state.step, update)
        else:
            self._add_to_call(state, state.step, update)
        if isinstance(event, ev.End):
            if state.above:
                state.above.under.pop(id, None)
            if not self._keep:
                self._ended += [state.step, *[state.top] * bool(state.top.outcome)]
        return update

    def could_continue(self, turn: Turn) -> bool:
        """Whether a later call may yet join a turn that has ended."""
        if turn.is_run:
            return False
        calls = [call.step for call in (*self._asking, *self._loose) if call.top is turn]
        return any(step.message.tool_calls or (step.tapped and _is_void(step)) for step in calls)

    def forget(self, turn: Turn) -> None:
        """Let no later call be linked to a turn."""
        self._asking = [call for call in self._asking if call.top is not turn]
        self._loose = [call for call in self._loose if call.top is not turn]

    def _run_above(self, event: ev.Event) -> tuple[_Open, int | None] | None:
        """The open run that a start names, and the index of the open tool run."""
        if not isinstance(event, ev.Start):
            return None
        run = self.open.get(event.parent_id or "")
        if run is None or not isinstance(run.step, Turn):
            return None
        return run, event.parent_tool if event.parent_tool in run.tools else None

    def _append(self, holder: Turn | ToolStep, step: Step) -> None:
        step.parent = holder
        holder.steps.append(step)
        if not self._keep and len(holder.steps) > 2 * _MAX_STEPS:
            calls = [each for each in holder.steps[:-_MAX_STEPS] if isinstance(each, ModelStep)]
            holder.steps[:-_MAX_STEPS] = calls[-1:]  # That one may be the turn's `reply`.

    def _begin_run(self, event: ev.Event) -> Update:
        turn = Turn(id=event.stream_id, time=event.time)
        state = _Open(turn, turn, event)
        if isinstance(event, ev.RunStart):
            turn.name, turn.metadata, turn.started = event.name, event.metadata, event.time
        if above := self._run_above(event):
            run, tool = above
            state.top, state.above, run.under[turn.id] = run.top, run, None
            self._append(_holder(run, tool), turn)
            state.requested = _requested_of(run, tool)
        self.open[turn.id] = state
        update = Update(event, state.top, turn)
        if isinstance(event, ev.RunStart) and event.prompt:
            turn.prompt, state.was_told_prompt = event.prompt, True
            update.prompt = event.prompt if turn.parent is None else ()
        return update

    def _begin_call(self, event: ev.Event) -> Update:
        fold, asked = Fold(), Asked()
        step = ModelStep(id=event.stream_id, time=event.time, fold=fold, lock=self._lock)
        if isinstance(event, ev.MessageStart):
            step.provider, step.model, step.server = event.provider, event.model, event.server
            step.metadata, step.tapped, step.started = event.metadata, event.tapped, event.time
            step.request, asked = event.request if self._keep else None, Asked.of(event.request)
        above = self._run_above(event)
        if isinstance(event, ev.RequestEvent):
            return self._begin_request(event, _Open(step, Turn(id=step.id), event, fold), above)
        answered = self._answered_by(asked, step, above[0].top if above else None)
        earlier = above[0].latest.get(above[1]) if above else None
        earlier = earlier or self._resent_by(asked, step)
        retried = earlier if earlier and _is_retry(step, asked, earlier) else None
        if above:
            holder, top = _holder(*above), above[0].top
            above[0].latest[above[1]] = _Call(step, top, asked.without_content())
        else:
            holder = top = self._lone_turn(
                step, (retried if step.tapped or asked.results else None) or answered
            )
        state = self.open[step.id] = _Open(step, top, event, fold, asked)
        if above:
            state.above, above[0].under[step.id] = above[0], None
            state.requested = _requested_of(*above)
        step.prompt = asked.prompt(earlier.asked if earlier else None)
        update = Update(event, top, step)
        prompt = step.prompt or asked.prompt()
        if above and above[1] is None:
            update.prompt = prompt if _give_prompt(above[0], asked, prompt) else ()
        elif not above and top.id == step.id:
            update.prompt = top.prompt = prompt
        if retried and retried.step.parent is holder:
            _take_over(step, retried.step, holder)
        else:
            update.tools = self._note_results(asked, answered, holder, event.time)
        if not above and top.id == step.id:
            update.tools += self._give_up_on_tools(step)
        self._append(holder, step)
        return update

    def _begin_request(
        self, event: ev.RequestEvent, state: _Open, above: tuple[_Open, int | None] | None
    ) -> Update:
        """A request is a step of its run, but no part of the conversation."""
        step = state.step
        assert isinstance(step, ModelStep)
        step.operation, step.model, step.server = event.operation, event.model, event.server
        step.metadata, step.tapped = event.metadata, True
        if isinstance(event, ev.RequestStart):
            step.provider, step.started = event.provider, event.time
        state.top = above[0].top if above else self._lone_turn(step, None)
        if above:
            state.above, above[0].under[step.id] = above[0], None
        self.open[step.id] = state
        self._append(_holder(*above) if above else state.top, step)
        return Update(event, state.top, step)

    def _lone_turn(self, step: ModelStep, follows: _Call | None) -> Turn:
        if follows and not follows.top.is_run and follows.top.outcome and self.may_continue:
            turn = follows.top
            turn.outcome, turn.detail, turn.ended = None, "", None
            self._loose = [call for call in self._loose if call.top is not turn]
            return turn
        return Turn(
            id=step.id, is_run=False, metadata=step.metadata, time=step.time, started=step.started
        )

    def _answered_by(self, asked: Asked, step: ModelStep, top: Turn | None) -> _Call | None:
        """Find the call whose tool calls a request answers."""
        for call in reversed(self._asking) if asked.results else ():
            may_be = call.top is top or call.step.metadata == step.metadata
            if may_be and asked.answers(call.asked, call.step.message, in_one_run=call.top is top):
                return call
        return None

    def _resent_by(self, asked: Asked, step: ModelStep) -> _Call | None:
        """Find the last call of an earlier turn, if it got no answer and is being sent again."""
        for call in reversed(self._loose):
            is_unanswered = call.step.outcome != "ok" and call.asked.marks
            if is_unanswered and call.step.metadata == step.metadata and asked.extends(call.asked):
                self._loose.remove(call)
                return call
        return None

    def _note_results(
        self, asked: Asked, answered: _Call | None, holder: Turn | ToolStep, time: float
    ) -> tuple[ToolStep, ...]:
        ours: list[ToolStep] = []
        if answered:
            self._asking.remove(answered)
            ours = [tool for tool in answered.step.tools.values() if not tool.by_provider]
        # A request's own ids are used, since a format that has none gets new ones each time.
        unmatched = list(zip(asked.calls or [tool.call for tool in ours], ours, strict=False))
        changed = []
        for result in asked.results:
            pair = next((pair for pair in unmatched if pair[0].id == result.call_id), None)
            if pair:
                unmatched = [other for other in unmatched if other is not pair]
                tool = pair[1]
            elif result.call_id in self._answered:
                continue
            else:
                calls = (call for call in asked.calls if call.id == result.call_id)
                tool = ToolStep(call=next(calls, ToolCall(result.call_id, result.name)), time=time)
                self._append(holder, tool)
            self._note_answered(result.call_id)
            if tool.result is None and tool.state in ("requested", "unknown"):
                tool.state = "error" if result.is_error else "returned"
                tool.result = attrs.evolve(result, call_id=tool.call.id, name=tool.call.name)
                changed.append(tool)
        return tuple(changed)

    def _note_answered(self, call_id: str) -> None:
        self._answered[call_id] = None
        self._answered.move_to_end(call_id)
        if len(self._answered) > _MAX_ASKING:
            self._answered.popitem(last=False)

    def _give_up_on_tools(self, step: ModelStep) -> tuple[ToolStep, ...]:
        """Outside a run, only the next turn shows that a turn is over. A result may still come."""
        over = [
            c.step for c in self._loose if not c.top.is_run and c.step.metadata == step.metadata
        ]
        return _leave_unknown([tool for earlier in over for tool in earlier.tools.values()])

    def _add_to_call(self, state: _Open, step: ModelStep, update: Update) -> None:
        event = update.event
        if isinstance(event, ev.MessageStart) and not self._keep:
            event = attrs.evolve(event, request=None)
        if self._keep or not isinstance(event, ev.Delta):
            state.fold.add(event)
        if step.first_output is None and isinstance(event, _BLOCK_STARTS):
            step.first_output = event.time
        match event:
            case ev.ToolCallEnd() if event.complete:
                update.tools += self._add_part(state, step, event.block, event.call, event.time)
            case ev.PartAdded():
                update.tools += self._add_part(state, step, event.block, event.part, event.time)
            case ev.Retry():
                step.retries.append(event)
            case ev.MessageEnd():
                update.tools += self._end_call(state, step, event)
            case ev.RequestEnd():
                self._end_call(state, step, as_message_end(event))

    def _add_part(
        self, state: _Open, step: ModelStep, block: int, part: ToolCall | ProviderPart, time: float
    ) -> tuple[ToolStep, ...]:
        assert step.parent is not None
        if isinstance(part, ToolCall):
            tool = step.tools[block] = ToolStep(call=part, time=time, asked_by=step)
            state.requested[:] = [t for t in state.requested if t.state == "requested"] + [tool]
            self._append(step.parent, tool)
            return (tool,)
        if (hosted := read_hosted(part)) is None:
            return ()
        if hosted.call:
            tool = ToolStep(call=hosted.call, by_provider=True, time=time, asked_by=step)
            self._append(step.parent, tool)
        else:  # After a pause, the result comes in a later reply than the call.
            tools = (s for s in reversed(step.parent.steps) if isinstance(s, ToolStep))
            awaited = (t for t in tools if t.by_provider and t.result is None)
            if not (found := next((t for t in awaited if t.call.id == hosted.id), None)):
                return ()
            tool = found
        step.tools[block], tool.state = tool, hosted.state
        if hosted.text is not None:
            is_error = hosted.state == "error"
            tool.result = ToolResult(tool.call.id, tool.call.name, (Text(hosted.text),), is_error)
        return (tool,)

    def _end_call(self, state: _Open, step: ModelStep, end: ev.MessageEnd) -> tuple[ToolStep, ...]:
        reply, holder = end.message, step.parent
        assert holder is not None
        del self.open[step.id]
        step.observation, step.ended = end.observation, end.time
        step.metadata = step.metadata or end.metadata
        changed: tuple[ToolStep, ...] = ()
        for block, part in enumerate(reply.parts):  # Their own events may not have been seen.
            is_call = isinstance(part, ToolCall) and part.complete and step.outcome == "ok"
            if (is_call or isinstance(part, ProviderPart)) and block not in step.tools:
                assert isinstance(part, ToolCall | ProviderPart)
                changed += self._add_part(state, step, block, part, end.time)
        step.tools = dict(sorted(step.tools.items()))
        call = _Call(step, state.top, state.asked.without_content())
        if step.outcome != "ok":  # The calls of a reply that is not whole are not to be run.
            for block, tool in list(step.tools.items()):
                if tool.state == "requested":
                    tool.state = "cancelled"
                    _remove(holder, step.tools.pop(block))
        elif calls_in(reply):
            self._asking = [*self._asking[1 - _MAX_ASKING :], call]
        if step.was_sent:
            self._count(step, reply.usage)
        elif step.outcome == "cancelled":
            _remove(holder, step)
            for failed in step.failed_calls:
                self._append(holder, failed)
        if isinstance(holder, Turn) and not holder.is_run:
            holder.outcome, holder.ended, holder.metadata = step.outcome, end.time, step.metadata
            holder.detail = _why_not_whole(reply) if step.outcome != "ok" else ""
            changed += _leave_unknown([tool for tool in step.tools.values() if tool.by_provider])
            if not step.operation:
                self._note_if_loose(call)
        elif state.top.outcome or (isinstance(holder, ToolStep) and holder.ended is not None):
            changed += _leave_unknown(list(step.tools.values()))  # It has outlived its parent.
        return changed

    def _count(self, step: ModelStep, usage: Usage) -> None:
        for turn in ancestors(step):
            if isinstance(turn, Turn):
                if (run := self.open.get(turn.id)) and run.step is turn:
                    turn.usage = run.usage = add_usage(run.usage, usage)
                else:
                    is_first = turn.usage == Usage() and turn.id == step.id
                    turn.usage = usage if is_first else add_usage(turn.usage, usage)

    def _note_if_loose(self, call: _Call) -> None:
        if call.step.outcome != "ok" or calls_in(call.step.message):
            self._loose = [*self._loose[1 - _MAX_LOOSE :], call]

    def _add_to_run(self, run: _Open, turn: Turn, update: Update) -> None:
        match event := update.event:
            case ev.ToolRunStart():
                tool = update.step = self._tool(run, turn, event, event.call)
                tool.call, tool.started = event.call, event.time
            case ev.ApprovalStart():
                tool = update.step = self._tool(run, turn, event, ToolCall("", ""))
                tool.approval = Approval(question=event.reason, started=event.time)
                tool.state, tool.started = "asking", None
            case ev.ApprovalEnd():
                tool = update.step = self._tool(run, turn, event, ToolCall("", ""))
                approval = tool.approval = tool.approval or Approval()
                approval.decision, approval.ended = event.decision, event.time
                approval.by, approval.reason = event.by, event.reason
                if event.decision == "allowed":
                    tool.state, tool.started = "running", event.time
                else:
                    tool.state = "denied" if event.decision == "denied" else "cancelled"
            case ev.ToolRunProgress():
                tool = update.step = self._tool(run, turn, event, ToolCall("", ""))
                if self._keep:
                    tool.chunks.append(event.delta)
            case ev.ToolRunEnd():
                call = ToolCall(event.result.call_id, event.result.name)
                tool = update.step = self._tool(run, turn, event, call)
                tool.call = tool.call if tool.call.name else call
                tool.state, tool.result, tool.ended = event.outcome, event.result, event.time
                del run.tools[event.index]
                run.latest.pop(event.index, None)
                run.requested_in.pop(event.index, None)
                self._note_answered(call.id)
                update.tools = _leave_unknown(tool.steps)
            case ev.Custom():
                during = tuple(run.tools)
                step = CustomStep(name=event.name, data=event.data, time=event.time, during=during)
                self._append(turn, step)
                update.step = step
            case ev.RunEnd():
                del self.open[turn.id]
                turn.outcome, turn.detail, turn.ended = event.outcome, event.detail, event.time
                turn.usage, turn.metadata = event.usage, turn.metadata or event.metadata
                left: list[Step] = [*run.tools.values()]
                # The run around this one may yet run what is requested.
                if not isinstance(turn.parent, Turn):
                    left += [t for t in run.requested if any(a is turn for a in ancestors(t))]
                    left += [step for _, step in turn.walk()]
                update.tools = _leave_unknown(left)
                if turn.parent is None and None in run.latest:
                    self._note_if_loose(run.latest[None])

    def _tool(
        self,
        run: _Open,
        turn: Turn,
        event: ev.ToolRunStart
        | ev.ApprovalStart
        | ev.ApprovalEnd
        | ev.ToolRunProgress
        | ev.ToolRunEnd,
        call: ToolCall,
    ) -> ToolStep:
        """The step of a tool run. The first time, that is the one that awaits it, or a new one."""
        if tool := run.tools.get(event.index):
            return tool
        requested = [tool for tool in run.requested if tool.state == "requested"]
        awaiting = [tool for tool in requested if tool.call.id == call.id]
        # If a format has no ids, the tap and the framework each make up their own.
        awaiting = awaiting or [
            t for t in requested if t.asked_by and t.asked_by.tapped and _is_like(t, call)
        ]
        # An id may repeat from one reply to the next, and even within one.
        latest = [tool for tool in awaiting if tool.asked_by is awaiting[-1].asked_by]
        tool = next(iter([t for t in latest if _is_like(t, call)] or latest), None)
        tool = tool or self._requested_outside(call, turn)
        if tool is None:
            self._append(turn, tool := ToolStep(call=call, time=event.time))
        elif tool.parent:  # It takes its place by when it began, in the run that runs it.
            _remove(tool.parent, tool)
            self._append(turn, tool)
        tool.state, tool.index, run.tools[event.index] = "running", event.index, tool
        return tool

    def _requested_outside(self, call: ToolCall, turn: Turn) -> ToolStep | None:
        """Find a call that a reply made before the run began, or before its start was seen."""
        for earlier in reversed(self._loose):
            step = earlier.step
            if turn.started is None or step.metadata == turn.metadata:
                for tool in step.tools.values():
                    is_awaited = tool.state in ("requested", "unknown") and tool.index is None
                    if is_awaited and tool.call.id == call.id and _is_like(tool, call):
                        return tool
        return None


def _give_prompt(run: _Open | None, asked: Asked, prompt: tuple[Message, ...]) -> bool:
    """Offer a request's prompt to its run and those around it. Return whether all of them took it.

    The first request has the prompt, unless it proves to have been a guard's or a router's.
    """
    while run and isinstance(turn := run.step, Turn):
        if run.was_told_prompt:
            return False
        if run.first and not (prompt and _was_a_preliminary(run, turn, asked, prompt)):
            return False
        turn.prompt, run.first = prompt, asked.without_content()
        if isinstance(turn.parent, ToolStep):
            return False
        run = run.above
    return True


def _was_a_preliminary(run: _Open, turn: Turn, asked: Asked, prompt: tuple[Message, ...]) -> bool:
    """Whether the first request only quoted this one's question, or lacked its conversation."""
    assert run.first is not None
    if run.first.place or asked.results or any(isinstance(s, ToolStep) for s in turn.steps):
        return False
    quoted, question = "".join(m.text for m in turn.prompt), "".join(m.text for m in prompt)
    has_other_history = asked.place > 0 and asked.question != run.first.latest
    return question != quoted and (has_other_history or (bool(question) and question in quoted))


def _holder(run: _Open, tool: int | None) -> Turn | ToolStep:
    assert isinstance(run.step, Turn)
    return run.step if tool is None else run.tools[tool]


def _requested_of(run: _Open, tool: int | None) -> list[ToolStep]:
    return run.requested if tool is None else run.requested_in.setdefault(tool, [])


def _is_like(tool: ToolStep, call: ToolCall) -> bool:
    return (tool.call.name, tool.call.arguments) == (call.name, call.arguments)


def _remove(holder: Turn | ToolStep, step: Step) -> None:
    for place in reversed(range(len(holder.steps))):
        if holder.steps[place] is step:
            del holder.steps[place]
            return


def _is_void(step: ModelStep) -> bool:
    """Whether a call failed before any of its reply came."""
    return step.outcome == "error" and not step.message.parts


def _is_retry(step: ModelStep, asked: Asked, earlier: _Call) -> bool:
    failed = earlier.step
    if not _is_void(failed) or step.time - (failed.ended or 0) > _RETRY_SECONDS:
        return False
    is_same = bool(asked.marks) and asked.without_content() == earlier.asked
    return is_same and len(failed.failed_calls) < _MAX_ATTEMPTS and step.metadata == failed.metadata


def _take_over(step: ModelStep, failed: ModelStep, holder: Turn | ToolStep) -> None:
    """Make a failed call the earlier attempt of `step`, which takes its place."""
    _remove(holder, failed)
    step.prompt = failed.prompt
    step.failed_calls, failed.failed_calls = [*failed.failed_calls, failed], []
    step.retries = [*failed.retries]
    if error := failed.message.error:
        ended, attempt = failed.ended or step.time, len(step.retries) + 1
        step.retries.append(ev.Retry(step.id, 0, ended, attempt, step.time - ended, error))


def _leave_unknown(steps: "list[Step] | list[ToolStep]") -> tuple[ToolStep, ...]:
    changed = []
    for step in steps:
        if isinstance(step, ToolStep) and step.state in ("requested", "asking", "running"):
            step.state = "unknown"
            changed.append(step)
    return tuple(changed)


def _why_not_whole(reply: Message) -> str:
    return describe(reply.error) if reply.error else str(reply.stop_reason)
