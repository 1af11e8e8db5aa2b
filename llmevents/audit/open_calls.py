"""Tracks which open streams and runs were erased, so that their later content is not logged."""

from collections.abc import Callable
from typing import Any

from llmevents.audit.records import END_TYPES, START_TYPES

IsWanted = Callable[[dict[str, Any]], object]  # The function is given a call's tags.


class OpenCalls:
    """The streams and runs that have started and not ended. The writer's mutex guards it.

    Its methods take events in their JSON form, and may be called twice for one event.
    """

    def __init__(self) -> None:
        self._tags: dict[str, dict[str, Any]] = {}
        self._erased: dict[str, IsWanted] = {}

    def erase(self, is_wanted: IsWanted) -> set[str]:
        """Mark the matching calls as erased, and return the ids of all open calls that are."""
        for id in [id for id, tags in self._tags.items() if is_wanted(tags)]:
            self._erased[id] = is_wanted
            del self._tags[id]
        return set(self._erased)

    def is_erased(self, event: dict[str, Any]) -> bool:
        """Return whether the event's call was erased. A start event also begins tracking it."""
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
