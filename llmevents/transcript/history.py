"""Turns as the messages to send, and messages as the events that make turns."""

import itertools
from collections.abc import Iterator, Sequence

import attrs

from llmevents.engine.engine import new_stream_id
from llmevents.transcript.requests import Asked, calls_in
from llmevents.transcript.runs import UNKNOWN, error_result
from llmevents.transcript.steps import ModelStep, Step, Turn
from llmevents.values import events as ev
from llmevents.values.message import Message, ProviderPart, Text, ToolResult
from llmevents.values.outcome import ErrorKind, Observation, StopReason, Usage, add_usage
from llmevents.values.request import Request

_KEPT_CHARACTERS = 2000


def messages_of(turns: list[Turn]) -> Iterator[Message]:
    """Each turn's prompt, replies and results. A turn that got no answer at all has none."""
    for turn, following in itertools.zip_longest(turns, turns[1:]):
        line = [] if following and _was_asked_again(turn, following) else _main_line(turn)
        for place, step in enumerate(line):
            yield from _instructions(step)
            yield from step.prompt if place and _follows(step, line[place - 1]) else ()
            yield from () if place else turn.prompt
            yield step.message
            for tool in step.tools.values():
                if not tool.by_provider:
                    result = tool.result or error_result(tool.call, UNKNOWN)
                    is_refused = step is line[-1] and _was_refused(turn)
                    yield Message("tool", [_shortened(result) if is_refused else result])


def _instructions(step: ModelStep) -> list[Message]:
    """The system messages that a request put in after the last reply."""
    place = Asked.of(step.request).place
    later = step.request.messages[place:] if step.request and place else ()
    return [message for message in later if message.role == "system"]


def _was_asked_again(turn: Turn, following: Turn) -> bool:
    """Whether the next turn sent the same request, and so did without this one's broken answer."""
    if turn.outcome == "ok" or not turn.prompt or turn.prompt != following.prompt:
        return False
    first, second = (next(_own_calls(each.steps), None) for each in (turn, following))
    return bool(first and second and Asked.of(first.request) == Asked.of(second.request))


def _main_line(turn: Turn) -> list[ModelStep]:
    """The calls that answer the user, without a sub-agent's, a summariser's or a failed attempt."""
    calls = [step for step in _own_calls(turn.steps) if _has_answer(step)]
    # The application may have reworded the prompt that it gave its run.
    asked_texts = [_last_text(Asked.of(step.request).prompt()) for step in _own_calls(turn.steps)]
    question = _last_text(turn.prompt)
    question = question if question in asked_texts else next(iter(asked_texts), question)
    before: dict[int, int | None] = {}
    on_line: dict[int | None, None] = {}
    for place, step in enumerate(calls):
        asked = Asked.of(step.request)
        is_fresh = step.request and not (asked.place or asked.previous or asked.results)
        earlier = (
            n for n in reversed(range(0 if is_fresh else place)) if _follows(step, calls[n], asked)
        )
        before[place] = next(earlier, None)
        asks_prompt = _last_text(asked.prompt()) == question
        if before[place] in on_line or (before[place] is None and asks_prompt):
            on_line[place] = None

    def chain(last: int | None) -> list[int]:
        found = []
        while last is not None:
            found.append(last)
            last = before[last]
        return found[::-1]

    line = chain(next(reversed(on_line), None))
    if calls and turn.outcome == "ok" and (not line or calls_in(calls[line[-1]].message)):
        rest = [place for place in chain(len(calls) - 1) if place not in on_line]
        # After a history has been replaced by its summary, the answer seems to follow nothing.
        if rest and (not line or _quotes_one_of(calls[rest[0]], calls[line[-1] + 1 : rest[0]])):
            line += rest
    return [calls[place] for place in line]


def _last_text(messages: Sequence[Message]) -> str | None:
    return messages[-1].text if messages else None


def _was_refused(turn: Turn) -> bool:
    """Whether the provider refused the turn's last request, as it would all later ones."""
    error = turn.reply.error if turn.reply else None
    return error is not None and error.kind in (ErrorKind.BAD_REQUEST, ErrorKind.CONTEXT_OVERFLOW)


def _shortened(result: ToolResult) -> ToolResult:
    text = result.text
    if len(text) <= _KEPT_CHARACTERS and all(isinstance(part, Text) for part in result.content):
        return result
    note = "\n[The rest is left out, since the provider refused the request that held it.]"
    return attrs.evolve(result, content=(Text(text[:_KEPT_CHARACTERS] + note),))


def _quotes_one_of(step: ModelStep, others: list[ModelStep]) -> bool:
    messages = step.request.messages if step.request else ()
    sent = "".join([(step.request and step.request.system) or "", *(m.text for m in messages)])
    return any((text := other.message.text.strip()) and text in sent for other in others)


def _own_calls(steps: list[Step]) -> Iterator[ModelStep]:
    for step in steps:
        if isinstance(step, ModelStep) and not step.operation:
            yield step
        elif isinstance(step, Turn):
            yield from _own_calls(step.steps)


def _has_answer(step: ModelStep) -> bool:
    reply = step.message
    has_content = any(isinstance(part, Text | ProviderPart) for part in reply.parts)
    return step.outcome is not None and (has_content or bool(step.tools))


def _follows(step: ModelStep, earlier: ModelStep, asked: Asked | None = None) -> bool:
    """Whether the last reply in a step's request is that of `earlier`."""
    if step.request is None:
        return True
    asked, reply = asked or Asked.of(step.request), earlier.message
    if calls_in(reply):
        return asked.answers(Asked.of(earlier.request), reply, in_one_run=True)
    if asked.previous:
        return asked.previous == reply.id
    return (
        bool(asked.place)
        and step.request.messages[asked.place - 1].text.strip() == reply.text.strip()
    )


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
