"""A subscriber that reports the JSON value of an answer while it streams."""

from collections.abc import Callable
from typing import Any

import attrs

from llmevents import JsonChange, Message, PartialJson, Text
from llmevents import events as ev
from llmevents.helpers import JsonFinder, json_text, loads
from llmevents.subscribers.live import LiveStreams, check_callback
from llmevents.system.process import new_lock

# A lone number, `true`, `false` or `null` may be the first word of a sentence. So at the top level
# it is reported only at the end, and only if it is complete.
_SHOWN_LIVE = (dict, list, str)


@attrs.frozen
class JsonUpdate:
    """What `LiveJson` tells its callback about one answer.

    Attributes:
        stream_id: The stream that the answer is in.
        changes: What is new since the last update. Only the final update may have none.
        final: The stream has ended, so this is its last update.
        complete: This is the final update, the answer is whole, and `value` is all of its JSON.
    """

    stream_id: str
    changes: tuple[JsonChange, ...]
    final: bool
    complete: bool
    _parser: PartialJson = attrs.field(repr=False, eq=False)

    @property
    def value(self) -> Any:
        """The value so far, or `None` if there is none. Later fragments change it in place."""
        return self._parser.value


class LiveJson:
    """Calls `callback(update)` whenever the JSON in an answer's text grows, and once at its end.

    The JSON may be the whole text, or be in a Markdown code fence among other words. Values are for
    display: act only on an update that is `complete`.

    Args:
        callback: A plain function of one `JsonUpdate`.
    """

    def __init__(self, callback: Callable[[JsonUpdate], object]) -> None:
        check_callback(callback, required=True)
        self._callback = callback
        self._lock = new_lock()
        self._live = LiveStreams(lambda first: _Answer())

    def on_message_start(self, event: ev.MessageStart) -> None:
        self._answer(event)

    def on_text_start(self, event: ev.TextStart) -> None:
        if not (event.refusal or event.commentary):
            self._answer(event).block = event.block

    def on_text_delta(self, event: ev.TextDelta) -> None:
        answer = self._answer(event)
        # A block whose start was missed is left for the end, as a piece of it could pass for JSON.
        if event.block == answer.block and (changes := answer.feed(event.delta)):
            self._callback(JsonUpdate(event.stream_id, changes, False, False, answer.parser))

    def on_message_end(self, event: ev.MessageEnd) -> None:
        answer = self._answer(event)
        changes, complete = answer.finish(event.message)
        self._callback(JsonUpdate(event.stream_id, changes, True, complete, answer.parser))

    def _answer(self, event: ev.Event) -> "_Answer":
        with self._lock:
            return self._live.state_for(event)


class _Answer:
    """Parses the text of one stream.

    Attributes:
        block: The text block that is being read.
    """

    def __init__(self) -> None:
        self.block: int | None = None
        self.parser = PartialJson()
        self._finder = JsonFinder()
        self._characters = 0
        self._has_reported = False

    def feed(self, text: str, *, last: bool = False) -> tuple[JsonChange, ...]:
        self._characters += len(text)
        was_fenced = self._finder.fenced
        text = self._finder.feed(text, last=last)
        changes = self._restart() if self._finder.fenced and not was_fenced else []
        changes += [c for c in self.parser.feed(text) if c.path or isinstance(c.value, _SHOWN_LIVE)]
        self._has_reported |= bool(changes)
        return tuple(changes)

    def finish(self, message: Message) -> tuple[tuple[JsonChange, ...], bool]:
        """Return the last changes, and whether the value is complete."""
        parts = [part for part in message.parts if isinstance(part, Text)]
        text = "".join(part.text for part in parts if not (part.refusal or part.commentary))
        if self._characters == len(text):
            changes = self.feed("", last=True)
        else:  # Some deltas came before the subscription.
            self._finder = JsonFinder()
            changes = (*self._restart(), *self.feed(text, last=True))
        complete = (
            message.complete
            and not any(part.refusal for part in parts)
            and not self.parser.error
            and _is_json(json_text(text))
        )
        if not isinstance(self.parser.value, _SHOWN_LIVE):
            if complete:
                return (*changes, JsonChange("set", (), self.parser.value)), True
            self.parser = PartialJson()
        return changes, complete

    def _restart(self) -> list[JsonChange]:
        """Discard the value, and return the change that withdraws it if it was reported."""
        had_reported, self._has_reported, self.parser = self._has_reported, False, PartialJson()
        return [JsonChange("set", (), None)] if had_reported else []


def _is_json(text: str) -> bool:
    try:
        loads(text)
    except ValueError:
        return False
    return True
