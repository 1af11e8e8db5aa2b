"""Makes the events of which there is one for every token, at half their constructors' cost.

A frozen class sets each field through a call. `new_delta` fills in a subclass that is not frozen,
by plain assignment, and then gives the object its real class.
"""

from typing import Any

from llmevents.events import Delta, TextDelta, ThinkingDelta, ToolCallDelta


def _thaw(cls: type) -> Any:
    plain = {name: getattr(object, name) for name in ("__init__", "__setattr__", "__delattr__")}
    return type(f"_Thawed{cls.__name__}", (cls,), {"__slots__": (), **plain})


_THAWED = {cls: _thaw(cls) for cls in (TextDelta, ThinkingDelta, ToolCallDelta)}


def new_delta(
    cls: type[Delta], stream_id: str, seq: int, time: float, block: int, id: str, delta: str
) -> Delta:
    """`id` is a tool call's, and is ignored for the others."""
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
