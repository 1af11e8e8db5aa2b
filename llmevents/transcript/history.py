"""Turns as the messages to send, and messages as the events that make turns."""

from collections.abc import Iterator, Sequence

from llmevents.engine.engine import new_stream_id
from llmevents.transcript.requests import Asked, calls_in
from llmevents.transcript.runs import UNKNOWN, error_result
from llmevents.transcript.steps import ModelStep, Step, Turn
from llmevents.values import events as ev
from llmevents.values.message import Message, ProviderPart, Text
from llmevents.values.outcome import Observation, StopReason, Usage, add_usage
from llmevents.values.request import Request


def messages_of(turn: Turn) -> list[Message]:
    """A turn's prompt, replies and results. There are none if it got no answer at all."""
    messages: list[Message] = []
    for place, step in enumerate(line := _main_line(turn)):
        if place and _follows(step, line[place - 1]):
            messages += step.prompt
        messages.append(step.message)
        tools = [tool for tool in step.tools.values() if not tool.by_provider]
        results = (tool.result or error_result(tool.call, UNKNOWN) for tool in tools)
        messages += [Message("tool", [result]) for result in results]
    return [*turn.prompt, *messages] if messages else []


def _main_line(turn: Turn) -> list[ModelStep]:
    """The calls that answer the user, without a sub-agent's, a summariser's or a failed attempt."""
    calls = [step for step in _own_calls(turn.steps) if _has_answer(step)]
    before: dict[int, int | None] = {}
    on_line: list[int] = []
    for place, step in enumerate(calls):
        earlier = (n for n in reversed(range(place)) if _follows(step, calls[n]))
        before[place] = next(earlier, None)
        asks_prompt = Asked.of(step.request).prompt()[-1:] == turn.prompt[-1:]
        if before[place] in on_line or (before[place] is None and asks_prompt):
            on_line.append(place)

    def chain(last: int | None) -> list[int]:
        found = []
        while last is not None:
            found.append(last)
            last = before[last]
        return found[::-1]

    line = chain(on_line[-1] if on_line else None)
    # After a history has been replaced by its summary, the answer seems to follow nothing.
    if calls and (not line or calls_in(calls[line[-1]].message)) and turn.outcome == "ok":
        line += [place for place in chain(len(calls) - 1) if place not in line]
    return [calls[place] for place in line]


def _own_calls(steps: list[Step]) -> Iterator[ModelStep]:
    for step in steps:
        if isinstance(step, ModelStep):
            yield step
        elif isinstance(step, Turn):
            yield from _own_calls(step.steps)


def _has_answer(step: ModelStep) -> bool:
    reply = step.message
    has_content = any(isinstance(part, Text | ProviderPart) for part in reply.parts)
    return step.outcome is not None and (has_content or bool(step.tools))


def _follows(step: ModelStep, earlier: ModelStep) -> bool:
    """Whether the last reply in a step's request is that of `earlier`."""
    if step.request is None:
        return True
    asked, reply = Asked.of(step.request), earlier.message
    if calls := calls_in(reply):
        return asked.answers(Asked.of(earlier.request), calls, in_one_run=True)
    replies = (m for m in reversed(step.request.messages) if m.role == "assistant")
    return any(last.text == reply.text for last in [next(replies, None)] if last)


def events_of(messages: Sequence[Message]) -> Iterator[ev.Event]:
    """The starts and ends of the runs and calls that would have made a history. Each time is 0."""
    starts = [n for n in range(1, len(messages)) if _begins_turn(messages[n], messages[n - 1])]
    history = tuple(messages)
    for first, end in zip([0, *starts], [*starts, len(history)], strict=True) if history else ():
        yield ev.RunStart(run := new_stream_id(), 0, 0.0)
        last, usage = None, None
        for place in range(first, end):
            if history[place].role == "assistant":
                last, usage = history[place], add_usage(usage, history[place].usage)
                yield from _call(run, history[:place], history[place], attempts=1)
        if history[end - 1].role != "assistant":
            # A call that was never sent leaves no step, but shows the prompt and the results.
            nothing = Message("assistant", stop_reason=StopReason.CANCELLED)
            yield from _call(run, history[:end], nothing, attempts=0)
        is_whole = last is not None and (last.complete or last.stop_reason is None)
        is_stopped = last is not None and last.stop_reason is StopReason.CANCELLED
        outcome: ev.RunOutcome = "ok" if is_whole else "cancelled" if is_stopped else "incomplete"
        yield ev.RunEnd(run, 1, 0.0, outcome, "", usage or Usage())


def _begins_turn(message: Message, previous: Message) -> bool:
    return previous.role in ("assistant", "tool") and message.role in ("user", "system")


def _call(
    run: str, history: tuple[Message, ...], reply: Message, attempts: int
) -> Iterator[ev.Event]:
    id, request = new_stream_id(), Request(model=reply.model or "", messages=history)
    yield ev.MessageStart(id, 0, 0.0, reply.provider, reply.model, request, parent_id=run)
    yield ev.MessageEnd(id, 1, 0.0, reply, Observation(outcome="given", attempts=attempts))
