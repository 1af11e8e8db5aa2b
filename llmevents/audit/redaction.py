"""Holds a block's deltas back until it ends, so that a secret is whole when it is looked for."""

import functools
import re
from collections import deque
from collections.abc import Callable, Iterable
from typing import Self

import attrs

from llmevents import events as ev
from llmevents.audit.scrubbing import MARK, Scrubber
from llmevents.errors import ConfigError
from llmevents.jsonvalue import mend

Redact = Iterable[str | re.Pattern[str]] | Callable[[str], str]


class Redactor:
    """Streams may run on many threads, each stream on one at a time."""

    def __init__(self, redact: Callable[[str], str]) -> None:
        self._redact = redact
        self._streams: dict[str, _Queue] = {}

    @classmethod
    def of(cls, redact: Redact | None) -> Self | None:
        if redact is None:
            return None
        if callable(redact):
            return cls(functools.partial(_call, redact))
        if isinstance(redact, str | bytes) or not isinstance(redact, Iterable):
            redact = [redact]
        patterns = [_compile(pattern) for pattern in redact]
        return cls(functools.partial(_replace, patterns)) if patterns else None

    def feed(self, event: ev.Event) -> list[ev.Event]:
        """The events that can now be written, redacted and in their stream's order."""
        queue = self._streams.get(event.stream_id)
        if queue is None or isinstance(event, ev.MessageStart):
            queue = self._streams[event.stream_id] = _Queue(Scrubber(self._redact))
        if isinstance(event, ev.MessageEnd):
            self._streams.pop(event.stream_id, None)
        queue.add(event)
        return queue.release(everything=isinstance(event, ev.MessageEnd))

    def drain(self) -> list[ev.Event]:
        """What is held, less the deltas of open blocks, which may stop in mid-secret."""
        queues, self._streams = list(self._streams.values()), {}
        return [event for queue in queues for event in queue.release(everything=True)]


@attrs.define
class _Slot:
    event: ev.Event | None  # None for a delta that redaction has left with no text.
    ready: bool


class _Queue:
    def __init__(self, scrubber: Scrubber) -> None:
        self._scrubber = scrubber
        self._slots: deque[_Slot] = deque()
        self._deltas: dict[int, list[_Slot]] = {}

    def add(self, event: ev.Event) -> None:
        if isinstance(event, ev.Delta):
            self._slots.append(_Slot(event, ready=False))
            self._deltas.setdefault(event.block, []).append(self._slots[-1])
            return
        event = self._scrubber.scrub(event)
        if isinstance(event, ev.TextEnd | ev.ThinkingEnd):
            self._share_out(event.block, event.text)
        elif isinstance(event, ev.ToolCallEnd):
            self._share_out(event.block, event.call.raw_arguments)
        self._slots.append(_Slot(event, ready=True))

    def release(self, *, everything: bool) -> list[ev.Event]:
        released = []
        while self._slots and (everything or self._slots[0].ready):
            slot = self._slots.popleft()
            if slot.ready and slot.event:
                released.append(slot.event)
        return released

    def _share_out(self, block: int, text: str) -> None:
        """Cut the redacted text to the deltas' lengths, so that it replays at the same pace."""
        slots, start = self._deltas.pop(block, []), 0
        for slot in slots:
            assert isinstance(slot.event, ev.Delta)
            end = len(text) if slot is slots[-1] else start + len(slot.event.delta)
            piece, start = text[start:end], end
            slot.event = attrs.evolve(slot.event, delta=piece) if piece else None
            slot.ready = True


def _compile(pattern: object) -> re.Pattern[str]:
    if not isinstance(getattr(pattern, "pattern", pattern), str):
        kind = type(pattern).__name__
        raise ConfigError(f"redact takes regular expressions for text, or one function, not {kind}")
    try:
        return re.compile(pattern) if isinstance(pattern, str) else pattern  # type: ignore[return-value]
    except re.error as error:  # Not quoted, since a pattern may be the secret itself.
        raise ConfigError(f"a redact pattern is not a regular expression: {error}") from None


def _replace(patterns: list[re.Pattern[str]], text: str) -> str:
    """All patterns see the original, so that one's match cannot break up another's."""
    spans = sorted(m.span() for pattern in patterns for m in pattern.finditer(text) if m[0])
    pieces, done = [], 0
    for start, end in spans:
        if start >= done:
            pieces += [text[done:start], MARK]
        done = max(done, end)
    return "".join(pieces) + text[done:]


def _call(redact: Callable[[str], str], text: str) -> str:
    redacted = redact(text)
    if not isinstance(redacted, str):
        raise TypeError(f"the redact function must return a string, not {type(redacted).__name__}")
    return mend(redacted)
