"""Applies a redacting function to all the content of one event, but for its deltas."""

import contextlib
import functools
import json
from collections import Counter
from collections.abc import Iterable
from typing import Any

import attrs

from llmevents import events as ev
from llmevents.audit.matching import MARK, Matcher
from llmevents.jsonvalue import dumps
from llmevents.message import (
    Citation,
    Image,
    Message,
    ProviderPart,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
)
from llmevents.outcome import ErrorInfo
from llmevents.request import Request, Tool
from llmevents.serialize import to_plain

# Whatever is not named here is structure: ids, names, counts and categories.
_CONTENT: dict[type, tuple[str, ...]] = {
    ev.MessageStart: ("request", "metadata"),
    ev.TextEnd: ("text",),
    ev.ThinkingEnd: ("text",),
    ev.ToolCallEnd: ("call",),
    ev.CitationAdded: ("citation",),
    ev.PartAdded: ("part",),
    ev.Retry: ("error",),
    ev.MessageEnd: ("message", "metadata"),
    Request: ("messages", "system", "tools", "extra_body"),
    Tool: ("description", "parameters"),
    Message: ("parts", "sources", "error", "raw_stop_reason"),
    Text: ("text", "citations"),
    Thinking: ("text",),
    ProviderPart: ("data",),
    Image: ("url",),
    ToolResult: ("content",),
    Citation: ("url", "title", "text", "data"),
    ErrorInfo: ("detail", "code"),
}


class Scrubber:
    """For one stream. It remembers, so that a block reads the same wherever it is repeated."""

    def __init__(self, matcher: Matcher) -> None:
        self._redact = functools.cache(matcher.redact)
        self._redact_json = functools.cache(matcher.redact_json)

    def scrub(self, value: Any) -> Any:
        """The same kind of value, redacted."""
        match value:
            case str():
                return self.text(value)
            case list() | tuple():
                return type(value)(map(self.scrub, value))
            case _ if not attrs.has(type(value)):  # A caller's own value, as it would be written.
                return self._json(to_plain(value))
            case ev.RawFrame():  # A frame holds a piece of a secret, which no pattern can know.
                return attrs.evolve(value, data=MARK)
        changes = {name: self.scrub(getattr(value, name)) for name in _CONTENT.get(type(value), ())}
        if isinstance(value, ToolCall):
            changes = self._arguments(value)
        if hasattr(value, "provider_data"):
            # It repeats content in pieces or encrypted, and signs text that is now changed.
            flags = {k: v for k, v in value.provider_data.items() if isinstance(v, bool)}
            changes["provider_data"] = flags
        return attrs.evolve(value, **changes)

    def _json(self, value: Any) -> Any:
        """A number that matches becomes a string."""
        match value:
            case None | bool():
                return value
            case int() | float():
                redacted = self._redact(str(value))
                return value if redacted == str(value) else redacted
            case list():
                return list(map(self._json, value))
            case dict():
                return _distinct((self.text(key), self._json(item)) for key, item in value.items())
        return self.text(value)

    def text(self, text: str) -> str:
        return (self._redact(text) or MARK) if text else text

    def _arguments(self, call: ToolCall) -> dict[str, Any]:
        if call.kind == "custom":
            return {
                "raw_arguments": self.text(call.raw_arguments),
                "arguments": self.scrub(call.arguments),
            }
        given = call.raw_arguments or dumps(to_plain(call.arguments))
        raw = self._redact_json(given) or MARK
        if raw == given or not call.arguments:
            arguments = self.scrub(call.arguments)
        else:  # Only the text shows a match that spans values, or that holds a backslash.
            arguments = {MARK: raw}
            with contextlib.suppress(ValueError):
                parsed = json.loads(raw, object_pairs_hook=_distinct, strict=False)
                arguments = parsed if isinstance(parsed, dict) else arguments
        return {"raw_arguments": raw if call.raw_arguments else "", "arguments": arguments}


def _distinct(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Keys that redaction has made equal become `key`, `key'`, `key''`, `key'3`, `key'4`, ..."""
    mapping: dict[str, Any] = {}
    repeats: Counter[str] = Counter()
    for key, value in items:
        name = key
        while name in mapping:
            repeats[key] += 1
            name = key + "'" * repeats[key] if repeats[key] < 3 else f"{key}'{repeats[key]}"
        mapping[name] = value
    return mapping
