"""Empties what a browser should not see. No event is dropped, so the grammar and `seq` hold."""

from collections.abc import Iterable
from typing import Any, get_args

import attrs

from llmevents import Custom, Event, ToolResult, ToolRunEnd
from llmevents.content import EMPTY, Kind, Private, Rule, rewrite
from llmevents.helpers import ConfigTypeError, unknown_name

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
        if isinstance(event, ToolRunEnd):
            event = attrs.evolve(event, result=self.result(event.result, event.outcome))
        return rewrite(event, self._filter)

    def result(self, result: ToolResult, outcome: str) -> ToolResult:
        """A failed tool's result is error text. That depends on the outcome, and not the field."""
        is_hidden = outcome == "error" and "errors" not in self._revealed
        return attrs.evolve(result, content=()) if is_hidden else result

    def _filter(self, rule: Rule, value: Any) -> Any:
        if rule.kind is Kind.PERSON:
            return EMPTY
        if rule.private:
            return value if rule.private in self._revealed else EMPTY
        if isinstance(value, tuple):
            return tuple(self._filter(rule, item) for item in value)
        return rewrite(value, self._filter) if attrs.has(type(value)) else value
