"""Reads typed values from a request's JSON, and keeps track of the fields that were not read.

The readers must lose nothing, so every field that they leave becomes `extra_body` or provider data.
The methods of `Fields` differ in what they do with a value of the wrong type. `get`, `need`,
`child` and `each` raise a `ValueError` that gives the field's path, which suits the history.
`take`, `within`, `count`, `number` and `strings` leave the value unread, which suits the options.
"""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self, TypeVar

import msgspec

from llmevents.formats.encoding import given
from llmevents.values.jsonvalue import Json, clean, is_deeper, to_builtins
from llmevents.values.message import Text
from llmevents.values.policy import Policy

_T = TypeVar("_T")
MAX_DEPTH = Policy.DEFAULT.max_json_depth
_KINDS: dict[type, str] = {
    str: "a string",
    dict: "an object",
    list: "a list",
    bool: "true or false",
    int: "a number",
    float: "a number",
    type(None): "null",
}


def load_body(body: object, check: Callable[[bytes], None] | None = None) -> Any:
    """A private copy of the body, which holds only what the JSON form can store.

    `check` is given the body's text before it is parsed.
    """
    with _as_not_json():
        text = body if isinstance(body, str | bytes | bytearray) else _write(body)
    if check:
        check(text.encode(errors="replace") if isinstance(text, str) else bytes(text))
    with _as_not_json():
        return _parse(text)


@contextlib.contextmanager
def _as_not_json() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, OverflowError, msgspec.MsgspecError) as error:
        raise ValueError(f"the body is not JSON: {error}") from None


def _write(body: object) -> str | bytes:
    body = dict(body) if isinstance(body, Mapping) else body
    try:
        return msgspec.json.encode(body, enc_hook=to_builtins)
    except UnicodeError:  # msgspec refuses half a surrogate pair.
        return json.dumps(body, default=to_builtins)


def _parse(text: str | bytes | bytearray) -> Any:
    try:
        value, is_strict = msgspec.json.decode(text), True
    except (msgspec.DecodeError, UnicodeError):
        # Clients do send `NaN`, a byte-order mark and halves of surrogate pairs.
        value, is_strict = json.loads(text), False
    if is_deeper(value, MAX_DEPTH):
        raise RecursionError
    return value if is_strict else clean(value, MAX_DEPTH)[0]


class Fields:
    """One JSON object. Reading a field removes it, so that `rest` has all that nobody has read.

    A field that is `null` counts as missing.

    Attributes:
        whole: The object as it came.
        place: Its path in the body, such as `messages[2].content[0]`.
    """

    __slots__ = ("_inner", "_left", "place", "whole")

    def __init__(self, value: object, place: str) -> None:
        self.place = place
        if not isinstance(value, dict):
            raise self.fault(f"expected an object, not {_KINDS[type(value)]}")
        self.whole: Json = value
        self._left = value.copy()
        self._inner: dict[str, Self] = {}

    def fault(self, problem: str, name: str = "") -> ValueError:
        """The error for this object, or for its field `name`."""
        return ValueError(f"{self.place_of(name) if name else self.place or 'the body'}: {problem}")

    def place_of(self, name: str) -> str:
        return f"{self.place}.{name}" if self.place else name

    def peek(self, name: str) -> Any:
        """The field's value, which stays unread."""
        return self._left.get(name)

    def pop(self, name: str) -> Any:
        """The field's value, of any type."""
        return self._left.pop(name, None)

    def take(self, name: str, kind: type[_T]) -> _T | None:
        """The field's value if it has this type. Any other value stays unread."""
        return self._left.pop(name) if type(self._left.get(name)) is kind else None

    def get(self, name: str, kind: type[_T]) -> _T | None:
        """The field's value, which must have this type if it is there."""
        value = self._left.pop(name, None)
        if value is None or type(value) is kind:
            return value
        raise self.fault(f"expected {_KINDS[kind]}, not {_KINDS[type(value)]}", name)

    def need(self, name: str, kind: type[_T]) -> _T:
        """The field's value, which must be there and have this type."""
        value = self.get(name, kind)
        if value is None:
            raise self.fault("is missing", name)
        return value

    def expect(self, *names: str) -> None:
        """Raise unless one of these fields is there. The error names the first."""
        if all(self._left.get(name) is None for name in names):
            raise self.fault("is missing", names[0])

    def one_of(self, name: str, choices: Mapping[str, _T]) -> _T:
        """What the field's word stands for."""
        word = self.need(name, str)
        if word not in choices:
            raise self.fault(f"expected one of {', '.join(choices)}, not {word!r:.60}", name)
        return choices[word]

    def child(self, name: str) -> Self:
        """The fields of an object that must be there."""
        self._inner[name] = inner = type(self)(self.need(name, dict), self.place_of(name))
        return inner

    def within(self, name: str) -> Self:
        """The fields of an optional object. There are none if the value is anything else."""
        if name not in self._inner:
            self._inner[name] = type(self)(self.take(name, dict) or {}, self.place_of(name))
        return self._inner[name]

    def each(self, name: str) -> list[Self]:
        """The objects of an optional list. The caller keeps the `rest` of each."""
        place, cls = self.place_of(name), type(self)
        return [cls(item, f"{place}[{n}]") for n, item in enumerate(self.get(name, list) or ())]

    def content(self, name: str, read: Callable[[Self], _T]) -> list[_T | Text]:
        """The parts of a field that is a string, or a list of strings and objects."""
        value, place = self.pop(name), self.place_of(name)
        if isinstance(value, str):
            return [Text(value)]
        if not isinstance(value, list | None):
            raise self.fault(f"expected a string or a list, not {_KINDS[type(value)]}", name)
        return [
            Text(item) if isinstance(item, str) else read(type(self)(item, f"{place}[{n}]"))
            for n, item in enumerate(value or ())
        ]

    def count(self, name: str) -> int | None:
        """The field's value if it is a positive integer."""
        value = self.peek(name)
        return self.take(name, int) if type(value) is int and value > 0 else None

    def number(self, name: str) -> float | None:
        value = self.peek(name)
        fits = type(value) in (int, float) and abs(value) <= sys.float_info.max
        return self.pop(name) if fits else None

    def strings(self, name: str) -> tuple[str, ...]:
        """The field's value if it is a string or a list of strings, and none is empty."""
        value = self.peek(name)
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str) and item for item in items):
            return ()
        self.pop(name)
        return tuple(items)

    def rest(self) -> Json:
        """What has not been read, here and in the objects that `child` and `within` gave."""
        rest = {name: value for name, value in self._left.items() if value is not None}
        for name, inner in self._inner.items():
            if left := inner.rest():
                rest[name] = left
        return rest

    def data(self, **known: Any) -> Json:
        """Provider data: `known`, which encoders read, and the rest as "extra", which none does."""
        data = given(**known) if known else {}
        if (self._left or self._inner) and (rest := self.rest()):
            data["extra"] = rest
        return data
