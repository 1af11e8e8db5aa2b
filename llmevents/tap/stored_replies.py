"""Remembers the replies that a server stores, so that one is published once however often fetched.

A background reply is fetched by its id alone, so the tags of the call that asked for it are kept
until then.
"""

from collections import OrderedDict
from typing import Any

import attrs

from llmevents.system.process import new_lock
from llmevents.tap.recognise import ModelCall
from llmevents.values.message import Message

UNFINISHED = (None, "queued", "in_progress")
_MOST = 10_000


class StoredReplies:
    def __init__(self) -> None:
        self._lock = new_lock()
        # By id, this has the tags of a reply that is awaited, or `None` once it has been published.
        self._tags: OrderedDict[str, dict[str, Any] | None] = OrderedDict()

    def note(self, call: ModelCall, reply: Message, tags: dict[str, Any]) -> None:
        id = call.fetches or reply.id
        if id and call.format in ("openai-responses", "gemini-interactions"):
            with self._lock:
                self._tags[id] = tags if reply.raw_stop_reason in UNFINISHED else None
                self._tags.move_to_end(id)
                if len(self._tags) > _MOST:
                    self._tags.popitem(last=False)

    def unless_published(self, call: ModelCall) -> ModelCall | None:
        """A fetch, with the tags of the call that it belongs to."""
        tags = self._tags.get(call.fetches or "", {})
        return None if tags is None else attrs.evolve(call, tags=call.tags | tags)
