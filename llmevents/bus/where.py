"""`where=`: choosing whole streams and runs by their metadata."""

from collections.abc import Callable, Mapping
from typing import Any

from llmevents.bus.queues import Handler
from llmevents.bus.subscriber import is_async
from llmevents.values.errors import ConfigTypeError
from llmevents.values.events import End, Event, Start
from llmevents.values.jsonvalue import dumps, plain_copy

Where = Mapping[str, Any] | Callable[[dict[str, Any]], object] | None


def tag_text(value: Any) -> str:
    """Return a metadata value as it is written on the command line."""
    return value if isinstance(value, str) else dumps(value)


def matcher_of(where: Where) -> Callable[[dict[str, Any]], object]:
    """Return a function that says whether some metadata is chosen by a `where=`.

    A value in a dict also matches a tag that has the same text. An id is often a number in one
    part of an application, and a string in another or on a command line.
    """
    if where is None or isinstance(where, Mapping):
        wanted = plain_copy("where", where).items()
        return lambda tags: all(name in tags and _is_same(tags[name], v) for name, v in wanted)
    if not callable(where) or is_async(where):
        raise ConfigTypeError(
            f"where= is a dict, or a plain function of the metadata, not {where!r:.80}"
        )
    return where


def _is_same(tag: object, wanted: object) -> bool:
    return tag == wanted or tag_text(tag) == tag_text(wanted)


class Filter:
    """Decides at each start whether a subscriber receives that stream or run, and remembers."""

    def __init__(self, where: Where) -> None:
        self._is_wanted = matcher_of(where)
        self._heard: set[str] = set()

    def note_start(self, event: Start) -> None:
        self._heard.discard(event.stream_id)  # The id may have been used before.
        if self._is_wanted(event.metadata):
            self._heard.add(event.stream_id)

    def note_end(self, event: End) -> None:
        self._heard.discard(event.stream_id)

    def admits(self, event: Event) -> bool:
        """Whether an event is wanted, for a reader that passes every event here once, in order."""
        if isinstance(event, Start):
            self.note_start(event)
        is_heard = event.stream_id in self._heard
        if isinstance(event, End):
            self.note_end(event)
        return is_heard

    def call(self, handler: Handler, event: Event) -> None:
        if event.stream_id in self._heard:
            handler(event)
