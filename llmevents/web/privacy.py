"""Empties what a browser should not see. No event is dropped, so the grammar and `seq` hold."""

from collections.abc import Iterable
from typing import Any, get_args

import attrs

from llmevents.errors import ConfigTypeError, unknown_name
from llmevents.events import Custom, Event, ToolRunEnd
from llmevents.grammar.content import EMPTY, Private, Rule, rewrite

# This is the name of a custom event that stays on the server. Only its place is sent, if that.
WITHHELD = "withheld"


class PrivacyFilter:
    def __init__(self, reveal: Iterable[Private], custom: Iterable[str]) -> None:
        is_one = isinstance(custom, str) or not isinstance(custom, Iterable)
        self._custom: list[object] = [custom] if is_one else list(custom)
        if not all(isinstance(name, str) for name in self._custom):
            raise ConfigTypeError("custom= is a list of the names of custom events")
        self._revealed = [reveal] if isinstance(reveal, str) else list(reveal)
        for name in self._revealed:
            if name not in get_args(Private):
                raise unknown_name("thing to reveal", name, get_args(Private))

    def event(self, event: Event) -> Event:
        if isinstance(event, Custom) and event.name not in self._custom:
            return attrs.evolve(event, name=WITHHELD, data=None)
        # A failed tool's result is error text. The content table cannot express that, because it
        # depends on the event's outcome and not only on the field.
        hides_errors = "errors" not in self._revealed
        if isinstance(event, ToolRunEnd) and event.outcome == "error" and hides_errors:
            event = attrs.evolve(event, result=attrs.evolve(event.result, content=()))
        return rewrite(event, self._filter)

    def _filter(self, rule: Rule, value: Any) -> Any:
        if rule.private:
            return value if rule.private in self._revealed else EMPTY
        if isinstance(value, tuple):
            return tuple(self._filter(rule, item) for item in value)
        return rewrite(value, self._filter) if attrs.has(type(value)) else value
