"""Knows which of the streams and runs that are under way have been erased."""

from collections.abc import Callable
from typing import Any

from llmevents.audit.records import END_TYPES, START_TYPES

IsWanted = Callable[[dict[str, Any]], object]  # It is given the tags.


class OpenCalls:
    """It is given events in their JSON form, under the writer's mutex. One may be given twice."""

    def __init__(self) -> None:
        self._tags: dict[str, dict[str, Any]] = {}
        self._erased: dict[str, IsWanted] = {}

    def erase(self, is_wanted: IsWanted) -> set[str]:
        """Returns the ids of all that have been erased and have not ended."""
        for id in [id for id, tags in self._tags.items() if is_wanted(tags)]:
            self._erased[id] = is_wanted
            del self._tags[id]
        return set(self._erased)

    def is_erased(self, event: dict[str, Any]) -> bool:
        id = event["stream_id"]
        if event["type"] in START_TYPES:
            self._erased.pop(id, None)  # The id may have been used before.
            tags = event.get("metadata") or {}
            # The next call of an erased run would repeat the whole conversation.
            is_wanted = self._erased.get(event.get("parent_id", ""))
            if is_wanted and is_wanted(tags):
                self._erased[id] = is_wanted
            else:
                self._tags[id] = tags
        return id in self._erased

    def forget_if_ended(self, event: dict[str, Any]) -> None:
        if event["type"] in END_TYPES:
            self._tags.pop(event["stream_id"], None)
            self._erased.pop(event["stream_id"], None)
