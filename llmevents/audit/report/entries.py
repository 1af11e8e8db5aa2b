"""The parts of a turn that get a row or a heading of their own, and how each ended."""

from collections import Counter
from collections.abc import Iterator

from llmevents import CustomStep, ModelStep, Step, ToolStep, Turn


def entries(turn: Turn) -> Iterator[tuple[int, Step]]:
    """A run and all under it, or the calls of a turn that is no run, each with its depth."""
    if turn.is_run:
        yield 0, turn
    yield from ((depth + turn.is_run, step) for depth, step in turn.walk() if _is_entry(step))


def children(holder: Turn | ToolStep) -> Iterator[Step]:
    for step in filter(_is_entry, holder.steps):
        yield from step.failed_calls if isinstance(step, ModelStep) else ()
        yield step


def calls_of(turn: Turn) -> list[ModelStep]:
    return [step for _, step in turn.walk() if isinstance(step, ModelStep)]


def _is_entry(step: Step) -> bool:
    """A tool that had no tool run is shown by the reply and the request that hold it."""
    return not isinstance(step, ToolStep) or step.index is not None


def is_unfinished(entry: ModelStep | ToolStep | Turn) -> bool:
    if not isinstance(entry, ToolStep):
        return entry.is_unfinished
    was_cut = isinstance(entry.parent, Turn) and entry.parent.is_unfinished
    return entry.state == "unknown" and (was_cut or entry.ended is None)


def ending_of(entry: ModelStep | ToolStep | Turn) -> str:
    if is_unfinished(entry):
        return "unfinished"
    if isinstance(entry, ModelStep):
        reply = entry.message
        if entry.operation and reply.complete:
            return "ok"
        return str(reply.error.kind if reply.error else reply.stop_reason)
    return str(entry.outcome if isinstance(entry, Turn) else entry.state)


def has_failed(step: Step) -> bool:
    """Whether it ended with an error, or never ended."""
    if isinstance(step, ToolStep):
        return step.state == "error" or (step.index is not None and is_unfinished(step))
    return not isinstance(step, CustomStep) and step.outcome == "error"


def time_of(entry: Step) -> float:
    """A tool's entry is for its tool run, which begins later than the model's asking for it."""
    return entry.started or entry.time if isinstance(entry, ToolStep) else entry.time


def seconds_of(entry: ModelStep | ToolStep | Turn) -> float | None:
    if entry.started is None or entry.ended is None or is_unfinished(entry):
        return None
    return entry.ended - entry.started


def flags_of(turn: Turn) -> Counter[str]:
    """Count what an auditor looks for, by its name."""
    counts: Counter[str] = Counter()
    for step in (turn, *(step for _, step in turn.walk())):
        if isinstance(step, ModelStep):
            counts["failed call"] += step.outcome == "error"
            counts["cut answer"] += step.outcome == "incomplete"
            counts["cancelled call"] += step.outcome == "cancelled"
            counts["retry"] += len(step.retries) + len(step.failed_calls)
        elif isinstance(step, ToolStep):
            counts["denied tool"] += step.state == "denied"
            counts["failed tool"] += has_failed(step)
        elif isinstance(step, Turn) and step.is_run:
            counts["failed run"] += has_failed(step)
    return +counts
