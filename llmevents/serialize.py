"""The JSON form of events and messages. What one release writes, every later one reads."""

import base64
import functools
import types
import typing
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

import attrs

from llmevents.events import EVENT_CLASSES, Event
from llmevents.message import Message
from llmevents.request import Tool

_SCALARS = frozenset({str, int, float, bool, type(None)})
_Loader = Callable[[Any], Any]


def to_dict(value: Event | Message) -> dict[str, Any]:
    """An event or a message as plain JSON values. The result shares nothing with it."""
    if not isinstance(value, Event | Message):
        raise TypeError(f"expected an event or a Message, not {type(value).__name__}")
    return _dump_record(value)


def event_from_dict(data: Mapping[str, Any]) -> Event:
    """The inverse of `to_dict`. Unknown keys are ignored; other faults raise `ValueError`."""
    name = data.get("type") if isinstance(data, Mapping) else None
    if not isinstance(name, str) or name not in EVENT_CLASSES:
        raise ValueError(f"not an event: its type is {name!r:.60}")
    cls: type = EVENT_CLASSES[name]
    event: Event = _loader(cls)(data)
    return event


def message_from_dict(data: Mapping[str, Any]) -> Message:
    """The inverse of `to_dict`. Unknown keys are ignored; other faults raise `ValueError`."""
    message: Message = _loader(Message)(data)
    return message


@functools.cache
def _field_names(cls: type) -> tuple[str, ...]:
    tag = ("type",) if hasattr(cls, "type") else ()
    return (*tag, *(field.name for field in attrs.fields(cls)))


def _dump_record(record: object) -> dict[str, Any]:
    cls: type = type(record)
    return {name: _dump(getattr(record, name)) for name in _field_names(cls)}


def _dump(value: Any) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, dict):
        return dict(zip(value, map(_dump, value.values()), strict=True))
    if isinstance(value, list | tuple):
        return list(map(_dump, value))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return _dump_record(value)


@functools.cache
def _loader(hint: Any) -> _Loader:
    """A function that checks a JSON value against a type hint, and builds it."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return _union_loader(arguments)
    if origin is tuple:
        return lambda value: tuple(map(_loader(arguments[0]), _expect(value, list)))
    if origin is dict:
        return lambda value: _dump(_expect(value, dict))
    if origin is typing.Literal:
        return _loader(str)
    if attrs.has(hint):
        return _record_loader(hint)
    if hint is bytes:
        return lambda value: base64.b64decode(_expect(value, str), validate=True)
    if issubclass(hint, Enum):
        return hint  # type: ignore[no-any-return]
    accepted = (int, float) if hint is float else (hint,)
    return lambda value: _expect(value, *accepted)


def _expect(value: Any, *kinds: type) -> Any:
    if not isinstance(value, kinds):
        raise ValueError(f"expected {kinds[-1].__name__}, got {type(value).__name__}")
    return value


def _union_loader(members: tuple[Any, ...]) -> _Loader:
    if type(None) in members:
        rest = _union_loader(tuple(member for member in members if member is not type(None)))
        return lambda value: None if value is None else rest(value)
    if len(members) == 1:
        return _loader(members[0])
    if Tool in members:
        return lambda value: _loader(Tool if _is_tool(value) else members[1])(value)
    if not attrs.has(members[0]):
        return lambda value: _expect(value, *members)
    by_tag = {member.type: member for member in members}

    def load(value: Any) -> Any:
        tag = _expect(_expect(value, dict).get("type"), str)
        if tag not in by_tag:
            raise ValueError(f"unknown part type {tag!r:.60}")
        return _loader(by_tag[tag])(value)

    return load


def _is_tool(value: Any) -> bool:
    """Tells a `Tool` from a provider's own tool, which is kept as a dict."""
    return "type" not in _expect(value, dict) and {"name", "parameters"} <= value.keys()


def _record_loader(cls: type) -> _Loader:
    fields = [(field.name, _loader(field.type)) for field in attrs.fields(cls)]

    def load(data: Any) -> Any:
        _expect(data, Mapping)
        values = {}
        for name, load_field in fields:
            if name in data:
                try:
                    values[name] = load_field(data[name])
                except ValueError as error:
                    raise ValueError(f"{cls.__name__}.{name}: {error}") from None
        try:
            return cls(**values)
        except TypeError as error:
            raise ValueError(str(error).replace(".__init__()", " is")) from None

    return load
