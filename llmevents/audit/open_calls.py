"""A writer's streams and runs that are under way, some of which may have been erased."""

from collections.abc import Callable
from typing import Any

import attrs

from llmevents.audit.parts import day_of
from llmevents.audit.records import END_TYPES, START_TYPES, Erasure

IsWanted = Callable[[dict[str, Any]], object]  # The function is given a call's tags.


@attrs.define
class OpenCall:
    """A stream or a run.

    Attributes:
        day: The day on which it began.
        erasure: The erasure that chose it or its run. Its later content is not logged.
    """

    day: int
    tags: dict[str, Any]
    parent: "OpenCall | None"
    erasure: Erasure | None = None

    def follow_parent(self) -> None:
        """The next call of an erased run would repeat the whole conversation."""
        if self.parent and (erasure := self.parent.erasure) and not self.erasure:
            theirs = self.parent.tags
            if all(self.tags.get(name) == theirs.get(name) for name in erasure.tags or theirs):
                self.erasure = erasure


class OpenCalls:
    """Its methods take events in their JSON form, and may be called twice for one event."""

    def __init__(self) -> None:
        self._calls: dict[str, OpenCall] = {}

    def __bool__(self) -> bool:
        return bool(self._calls)

    def matching(self, is_wanted: IsWanted) -> set[str]:
        return {id for id, call in list(self._calls.items()) if call.tags and is_wanted(call.tags)}

    def erase(self, erasure: Erasure) -> None:
        ids = set(erasure.under_way)
        for id, call in self._calls.items():  # Parents come first.
            call.erasure = erasure if id in ids else call.erasure
            call.follow_parent()

    def call_of(self, event: dict[str, Any], tags: dict[str, Any] | None) -> OpenCall:
        id = event["stream_id"]
        call = self._calls.get(id)
        if call is None or event["type"] in START_TYPES:  # The id may have been used before.
            self._calls.pop(id, None)
            parent = self._calls.get(event.get("parent_id", ""))
            call = OpenCall(day_of(event.get("time")), tags or event.get("metadata") or {}, parent)
            call.follow_parent()
            self._calls[id] = call
        return call

    def forget_if_ended(self, event: dict[str, Any]) -> None:
        if event["type"] in END_TYPES:
            self._calls.pop(event["stream_id"], None)
