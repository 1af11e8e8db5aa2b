"""Makes the events of which there is one for every token."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

import attrs

from llmevents.events import Delta, Event, TextDelta, ThinkingDelta, ToolCallDelta


def _thaw(cls: type) -> Any:
    plain = {name: getattr(object, name) for name in ("__init__", "__setattr__", "__delattr__")}
    return type(f"_Thawed{cls.__name__}", (cls,), {"__slots__": (), **plain})


_THAWED = {cls: _thaw(cls) for cls in (TextDelta, ThinkingDelta, ToolCallDelta)}


def new_delta(
    cls: type[Delta], stream_id: str, seq: int, time: float, block: int, id: str, delta: str
) -> Delta:
    """At half the constructor's cost. `id` is a tool call's, and is ignored for the others.

    A frozen class sets each field through a call. This fills in a subclass that is not frozen, by
    plain assignment, and then gives the object its real class.
    """
    event = _THAWED[cls]()
    event.stream_id = stream_id
    event.seq = seq
    event.time = time
    event.block = block
    event.delta = delta
    if cls is ToolCallDelta:
        event.id = id
    event.__class__ = cls
    return event  # type: ignore[no-any-return]


def join_runs(events: Iterable[Event]) -> list[Event]:
    """With one delta for each run of a block's deltas, and no gap in `seq`."""
    joined: list[Event] = []
    for _, run in groupby(events, lambda e: e.block if isinstance(e, Delta) else object()):
        first, *rest = run
        if isinstance(first, Delta):
            more = "".join(event.delta for event in rest if isinstance(event, Delta))
            first = attrs.evolve(first, delta=first.delta + more)
        joined.append(attrs.evolve(first, seq=joined[-1].seq + 1) if joined else first)
    return joined
