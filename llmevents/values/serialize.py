"""The JSON form of events and messages. What one release writes, every later one reads."""

import base64
import functools
import math
import sys
import types
import typing
from collections.abc import Callable, Mapping
from decimal import Decimal
from enum import Enum
from typing import Any

import attrs
import msgspec

from llmevents.values.converters import CONVERTERS, as_text
from llmevents.values.events import EVENT_CLASSES, Event
from llmevents.values.message import Content, Message, ProviderPart, ToolResult
from llmevents.values.outcome import ErrorKind, StopReason
from llmevents.values.request import Request, Tool

_SCALARS = frozenset({str, int, bool, type(None)})
# What stands for a value that a later release has added.
_UNKNOWN: dict[type, Enum] = {StopReason: StopReason.OTHER, ErrorKind: ErrorKind.PROVIDER}
_NEVER_DROPPED = ("parts", "tools")  # They have defaults, but taking those would lose content.
_Loader = Callable[[Any], Any]
_EventOrMessage = Event | Message  # It is made once, since that is as slow as dumping a delta.


def to_dict(value: Event | Message) -> dict[str, Any]:
    """An event or a message as plain JSON values. The result shares nothing with it."""
    if not isinstance(value, _EventOrMessage):
        raise TypeError(f"expected an event or a Message, not {type(value).__name__}")
    return _dump_record(value)


def event_from_dict(data: Mapping[str, Any]) -> Event:
    """Rebuild an event from the output of `to_dict`. Fields that later releases add are ignored.

    Raises:
        ValueError: The data is not an event of a type that this release knows.
    """
    name = data.get("type") if isinstance(data, Mapping) else None
    if not isinstance(name, str) or name not in EVENT_CLASSES:
        raise ValueError(f"not an event: its type is {name!r:.60}")
    cls: type = EVENT_CLASSES[name]
    event: Event = _loader(cls)(data)
    return event


def message_from_dict(data: Mapping[str, Any]) -> Message:
    """Rebuild a message from the output of `to_dict`. Fields that later releases add are ignored.

    A part of an unknown type is kept as a `ProviderPart`.

    Raises:
        ValueError: The data is not a message.
    """
    message: Message = _loader(Message)(data)
    return message


@functools.cache
def _field_names(cls: type) -> tuple[str, ...]:
    tag = ("type",) if hasattr(cls, "type") else ()
    return (*tag, *(field.name for field in attrs.fields(cls)))


def _dump_record(record: object) -> dict[str, Any]:
    cls: type = type(record)
    dumped = {}
    for name in _field_names(cls):
        value = getattr(record, name)
        # Most of a long history's fields are scalars or empty, and need no call.
        if (kind := type(value)) in _SCALARS:
            dumped[name] = value
        elif kind is tuple:
            dumped[name] = list(map(to_plain, value)) if value else []
        else:
            dumped[name] = {} if kind is dict and not value else to_plain(value)
    return dumped


def to_plain(value: Any) -> Any:
    """Return a copy of any value as plain JSON. A value with no JSON form becomes its `str`."""
    if type(value) in _SCALARS:
        return value
    if hasattr(type(value), "__attrs_attrs__"):
        return _dump_record(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, Enum):
        return to_plain(value.value)
    if isinstance(value, dict):
        return dict(zip(map(_dump_key, value), map(to_plain, value.values()), strict=True))
    if isinstance(value, list | tuple):
        return list(map(to_plain, value))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    # `join` gives a plain string, where `str` may give back a subclass such as Django's SafeString.
    return to_plain(msgspec.to_builtins(value, enc_hook=lambda other: "".join([*str(other)])))


def _dump_key(key: object) -> str:
    return key if type(key) is str else as_text(to_plain(key))


@functools.cache
def _loader(hint: Any, forgiving: bool = False) -> _Loader:
    """A function that checks a JSON value against a type hint, and builds it.

    A request is the caller's own, and earlier releases stored it unchecked. Inside one the loader
    is `forgiving`: a detail that holds nonsense takes its default, so that the rest is read.
    """
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return _union_loader(arguments, forgiving)
    if origin is tuple:
        return lambda value: tuple(map(_loader(arguments[0], forgiving), _expect(value, list)))
    if origin is dict:
        return lambda value: to_plain(_expect(value, dict))
    if origin is typing.Literal:
        return _loader(str)
    if hint is Any:
        return to_plain
    if hint is ProviderPart:
        return _part_loader((hint,), forgiving)
    if attrs.has(hint):
        return _record_loader(hint, forgiving or hint is Request)
    if hint is bytes:
        return lambda value: base64.b64decode(_expect(value, str), validate=True)
    if hint in _UNKNOWN:
        known = {member.value: member for member in hint}
        return lambda value: known.get(_expect(value, str), _UNKNOWN[hint])
    if hint is float:
        return _load_number
    if hint is Decimal:
        return lambda value: msgspec.convert(value, Decimal)
    return lambda value: _expect(value, hint)


def _expect(value: Any, *kinds: type) -> Any:
    if not isinstance(value, kinds):
        raise ValueError(f"expected {kinds[-1].__name__}, got {type(value).__name__}")
    return value


def _load_number(value: Any) -> Any:
    """Load a float. `null`, which stands for a non-finite one, and a huge integer load as 0."""
    return 0.0 if value is None or abs(_expect(value, int, float)) > sys.float_info.max else value


def _union_loader(members: tuple[Any, ...], forgiving: bool) -> _Loader:
    if type(None) in members:
        others = tuple(member for member in members if member is not type(None))
        rest = _union_loader(others, forgiving)
        return lambda value: None if value is None else rest(value)
    if len(members) == 1:
        return _loader(members[0], forgiving)
    if Tool in members:
        return lambda value: _loader(Tool if _is_tool(value) else members[1], forgiving)(value)
    if attrs.has(members[0]):
        return _part_loader(members, forgiving)
    return lambda value: _expect(value, *members)


def _part_loader(classes: tuple[Any, ...], forgiving: bool) -> _Loader:
    by_tag = {cls.type: _record_loader(cls, forgiving) for cls in (*classes, ProviderPart)}
    untagged = ProviderPart.type if len(classes) == 1 else None

    def load(value: Any) -> Any:
        tag = _expect(_expect(value, dict).get("type", untagged), str)
        return by_tag[tag](value) if tag in by_tag else ProviderPart(tag, to_plain(value))

    return load


def _load_content(content: Any) -> Any:
    """Loads a tool result's content. `ToolResult` makes text of whatever in it is not a part."""
    load = _loader(Content, True)
    items = content if isinstance(content, list) else [] if content is None else [content]
    is_part = [isinstance(item, dict) and isinstance(item.get("type"), str) for item in items]
    return [load(item) if part else item for item, part in zip(items, is_part, strict=True)]


def _is_tool(value: Any) -> bool:
    """Tells a `Tool` from a provider's own tool, which is kept as a dict."""
    named = "name" in _expect(value, dict) and not {"type", "input_schema"} & value.keys()
    described = not isinstance(value.get("description"), dict)
    return named and described and isinstance(value.get("parameters"), dict)


def _field_loader(cls: type, field: Any, forgiving: bool) -> _Loader:
    if field.converter in CONVERTERS or (cls, field.name) == (Tool, "description"):
        return to_plain
    if (cls, field.name) == (ToolResult, "content"):
        return _load_content
    return _loader(field.type, forgiving)


def _record_loader(cls: type, forgiving: bool) -> _Loader:
    fields = [
        (field.name, _field_loader(cls, field, forgiving), field.default is not attrs.NOTHING)
        for field in attrs.fields(cls)
    ]

    def load(data: Any) -> Any:
        _expect(data, Mapping)
        values = {}
        for name, load_field, has_default in fields:
            if name in data:
                try:
                    values[name] = load_field(data[name])
                except ValueError as error:
                    is_detail = has_default and name not in _NEVER_DROPPED
                    if not (is_detail and (forgiving or data[name] is None)):
                        raise ValueError(f"{cls.__name__}.{name}: {error}") from None
        try:
            return cls(**values)
        except TypeError as error:
            raise ValueError(str(error).replace(".__init__()", " is")) from None

    return load
