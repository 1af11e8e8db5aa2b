"""Redacts the fields of an event or a message. The content table says which."""

import contextlib
import functools
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import attrs

from llmevents import Text, ToolCall
from llmevents.content import Kind, Rule, rewrite
from llmevents.helpers import dumps, to_plain
from llmevents.transforms.redaction.matching import Matcher
from llmevents.transforms.reply_copy import passage_of


class ValueRedactor:
    """Redacts the fields of one stream's events. It caches, so that repeated text reads alike."""

    def __init__(self, matcher: Matcher) -> None:
        self._matcher, self._mark = matcher, matcher.mark
        self._redact = functools.cache(matcher.redact)

    def redact(self, value: Any) -> Any:
        """The same kind of value, redacted."""
        match value:
            case str():
                return self._text(value)
            case tuple() if sum(isinstance(item, Text) for item in value) > 1:
                return tuple(self._parts(value))
            case tuple():
                return tuple(map(self.redact, value))
            case ToolCall():  # Its two forms of the arguments must go on agreeing.
                bare = attrs.evolve(value, arguments={}, raw_arguments="")
                return attrs.evolve(rewrite(bare, self._field), **self._arguments(value))
            case _ if attrs.has(type(value)):
                return rewrite(value, self._field)
        return self._json(to_plain(value))  # A caller's own value is redacted in its JSON form.

    def _parts(self, parts: tuple[Any, ...]) -> Iterator[Any]:
        """Redact parts whose texts the reader sees as one, so that a match may span them."""
        context = ""
        for passage, group in groupby(parts, passage_of):
            if passage is None:
                yield from map(self.redact, group)
                continue
            texts, scanner, end = list(group), self._matcher.scanner(context), 0
            scanner.finish("".join(part.text for part in texts))
            for part in texts:
                end += len(part.text)
                yield attrs.evolve(self.redact(attrs.evolve(part, text="")), text=scanner.take(end))
            context = scanner.context

    def _field(self, rule: Rule, value: Any) -> Any:
        if rule.kind is Kind.STRUCTURE:
            return value
        if isinstance(value, bytes):  # No pattern reads an image, but a file may hold any text.
            return self._mark.encode() if rule.kind is Kind.OPAQUE else value
        if rule.kind is not Kind.OPAQUE:
            return self.redact(value)
        # An opaque value cannot be searched, and a signature would no longer fit its text. So only
        # boolean flags are kept.
        is_dict = isinstance(value, dict)
        return {k: v for k, v in value.items() if isinstance(v, bool)} if is_dict else self._mark

    def _json(self, value: Any) -> Any:
        """Redact a JSON value as its text, which alone shows a match that spans key and value."""
        if isinstance(value, str | bool | None):
            return self._text(value) if isinstance(value, str) else value
        given = dumps([value])
        if (text := self._redact(given)) == given:
            return value
        with contextlib.suppress(ValueError):  # A user's function may have broken the JSON.
            (redacted,) = json.loads(text, object_pairs_hook=_distinct, strict=False)
            if isinstance(redacted, dict) or not isinstance(value, dict):
                return redacted
        return {self._mark: text} if isinstance(value, dict) else text

    def _text(self, text: str) -> str:
        return (self._redact(text) or self._mark) if text else text

    def _arguments(self, call: ToolCall) -> dict[str, Any]:
        if call.kind == "custom":
            return {
                "raw_arguments": self._text(call.raw_arguments),
                "arguments": self.redact(call.arguments),
            }
        given = call.raw_arguments or dumps(to_plain(call.arguments))
        raw = self._redact(given) or self._mark
        if raw == given or not call.arguments:
            arguments = self.redact(call.arguments)
        else:  # Only the text shows a match that spans values, or that holds a backslash.
            arguments = {self._mark: raw}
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
