"""Applies a redacting function to all the content of one event, but for its deltas."""

import contextlib
import functools
import json
import re
from collections.abc import Callable
from typing import Any

import attrs

from llmevents import events as ev
from llmevents.jsonvalue import dumps, loads, mend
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

MARK = "[REDACTED]"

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
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')
_JSON_TOKEN = re.compile(r'"((?:[^"\\]++|\\.)*+)("?)|-?[0-9][0-9.eE+-]*', re.DOTALL)


def _unescape(text: str) -> str:
    return mend(_ESCAPES.sub(lambda run: json.loads(f'"{run[0]}"'), text))


class Scrubber:
    """For one stream. It remembers, so that a block reads the same wherever it is repeated."""

    def __init__(self, redact: Callable[[str], str]) -> None:
        self._redact = functools.cache(redact)

    def scrub(self, value: Any) -> Any:
        """The same kind of value, redacted. A number that matches becomes a string."""
        match value:
            case str():
                return self.text(value)
            case None | bool():
                return value
            case int() | float():
                redacted = self._redact(str(value))
                return value if redacted == str(value) else redacted
            case list() | tuple():
                return type(value)(map(self.scrub, value))
            case dict():
                return self._mapping(value)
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

    def text(self, text: str) -> str:
        if not text:
            return text
        redacted = self._redact(text)
        if "\\" in text:  # It may be JSON, such as a tool result, whose escapes hide a secret.
            plain = _unescape(text)
            if self._redact(plain) not in (plain, _unescape(redacted)):
                redacted = self._redact(plain)
        return redacted or MARK

    def _mapping(self, mapping: dict[Any, Any]) -> dict[str, Any]:
        scrubbed: dict[str, Any] = {}
        for key, value in mapping.items():
            name = self.text(str(key))
            while name in scrubbed:
                name += "'"
            scrubbed[name] = self.scrub(value)
        return scrubbed

    def _arguments(self, call: ToolCall) -> dict[str, Any]:
        if call.kind == "custom":
            return {
                "raw_arguments": self.text(call.raw_arguments),
                "arguments": self.scrub(call.arguments),
            }
        by_value = _JSON_TOKEN.sub(self._token, call.raw_arguments or dumps(call.arguments))
        raw = self._redact(by_value) or MARK
        arguments = self.scrub(call.arguments)
        if arguments and raw != by_value:  # A match spans values, as `"pin": "\d+"` would.
            arguments = {MARK: raw}
            with contextlib.suppress(ValueError):
                arguments = parsed if isinstance(parsed := loads(raw), dict) else arguments
        return {"raw_arguments": raw if call.raw_arguments else "", "arguments": arguments}

    def _token(self, token: re.Match[str]) -> str:
        """A JSON string or number, judged by what it means. The string may be cut off."""
        plain = token[0] if token[1] is None else _unescape(token[1])
        redacted = self.text(plain)
        if redacted == plain:
            return token[0]
        return dumps(redacted)[:-1] if token[2] == "" else dumps(redacted)
