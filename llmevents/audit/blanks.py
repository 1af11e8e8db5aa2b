"""What is left of an event without its content: at the `metadata` level, and after erasure.

An event's blank is a dict of the values that erasure puts in place of its content and its tags. It
is written on the event's own line, so that any release can erase that line.
"""

import re
from typing import Any, get_args

from llmevents import events as ev
from llmevents import to_dict
from llmevents.content import EMPTY, Kind, Rule, rewrite, rules_of

# These are the types of event that are still worth reading when their content is gone.
OUTLINE_TYPES = frozenset(
    cls.type
    for cls in get_args(ev.MessageStart | ev.Retry | ev.MessageEnd | ev.RunEvent | ev.RequestEvent)
    if cls is not ev.ToolRunProgress
)
ERASED_TAGS = {"erased": True}

_ERASED = {Kind.TAGS: ERASED_TAGS, Kind.PERSON: None}
_WORD = re.compile(r"[\w.:-]{1,64}", re.ASCII)
_WITH_A_PART = ev.ToolCallEnd | ev.CitationAdded | ev.PartAdded
# The blanks of the most frequent events are the same every time, so they are cached here.
_CONSTANT: dict[type, dict[str, Any] | None] = dict.fromkeys(
    get_args(ev.Delta | ev.RawFrame | ev.ToolRunProgress)
)


def without_content(event: ev.Event) -> ev.Event:
    """Return a copy of `event` with its content emptied. Its tags are kept."""
    return rewrite(event, _empty_part if isinstance(event, _WITH_A_PART) else _empty)


def blank_of(event: ev.Event) -> dict[str, Any]:
    """Return the members of an event's JSON form that erasure replaces, with their new values."""
    cls: type = type(event)
    if blank := _CONSTANT.get(cls):
        return blank
    left = to_dict(without_content(event))
    blank = {
        name: _ERASED.get(rule.kind, left.get(name))
        for name, rule in rules_of(cls).items()
        if rule.kind is not Kind.STRUCTURE
    }
    if cls in _CONSTANT:
        _CONSTANT[cls] = blank
    return blank


def _empty(rule: Rule, value: Any) -> Any:
    if rule.kind is Kind.RECORD:
        return rewrite(value, _empty)
    may_quote = rule.kind is Kind.CODE and not _WORD.fullmatch(value)
    return EMPTY if rule.is_content or may_quote else value


def _empty_part(rule: Rule, part: Any) -> Any:
    """The event cannot be without its part, so the part is emptied instead."""
    return rewrite(part, _empty)
