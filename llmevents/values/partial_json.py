"""Parses JSON as it arrives. The work for a fragment does not grow with the text before it.

`PartialJson` is a state machine with a stack of the open objects and arrays. Each state is a method
that takes the text and a position in it, and returns the position to continue from.

- `_before_value` expects a value, or the `]` of an empty array.
- `_before_key` expects a key, or the `}` of an empty object.
- `_after_key` expects a colon.
- `_in_string` reads a key or a string value.
- `_in_bare_value` reads a number, `true`, `false` or `null`.
- `_after_value` expects a comma or a closing bracket, or only whitespace at the top level.

The value is built in place. Containers, strings and numbers appear in it as soon as they begin, and
each change is also returned as a `JsonChange`. Only an unfinished escape sequence or bare value is
kept and read again with the next fragment, and both have a bounded length.

`JsonFinder` and `json_text` hold the rule for which part of an answer is its JSON.
"""

import json
import math
import re
from collections.abc import Callable
from typing import Any, Literal

import attrs

from llmevents.values.jsonvalue import fix_surrogates

JsonPath = tuple[str | int, ...]

_MAX_DEPTH = 200
# This is the longest number, in characters. By default, Python converts no longer text to an int.
_MAX_NUMBER = 4300
_WORDS = {"true": True, "false": False, "null": None}

_NOT_SPACE = re.compile(r"[^ \t\n\r]")
# This matches string content up to a quote, a control character, or a bad or unfinished escape.
_CHARACTERS = re.compile(r'(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+')
# This matches the start of an escape sequence that the next fragment may complete.
_HALF_ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{0,3})?")
_BARE = re.compile(r"[-+.0-9a-zE]*")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")

# These match what `JsonFinder` looks for, inside and outside of a quoted string. A match may be
# read again with the next fragment, so its length is bounded.
_MARK_IN_STRING = re.compile(r'["\n]|\\.?')
_MARK_OUTSIDE_STRING = re.compile(r'"|`{1,9} ?(?P<language>[\w+-]{0,20})')


@attrs.frozen
class JsonChange:
    """One change to a `PartialJson`'s value.

    Attributes:
        op: `"set"` puts `value` at `path`, and `"append"` adds it to the string there. An object
            or array is set empty, and its members follow. A number is set again as it grows.
        path: Keys and indexes, from the top. It is `()` for the whole value.
        value: What is set or appended.
    """

    op: Literal["set", "append"]
    path: JsonPath
    value: Any


class PartialJson:
    """An incremental JSON parser, for display. Never run a tool from its value.

    Attributes:
        error: `None`, or why the text is not JSON. Once it is set, further text is ignored.
    """

    def __init__(self) -> None:
        self.error: str | None = None
        self._state: Callable[[str, int], int] = self._before_value
        # This is the stack of open containers. The first is a dummy that holds the root value under
        # the key 0, so that the root is set like any other member.
        self._containers: list[Any] = [{0: None}]
        # This is the key or index of the member being read in each container.
        self._keys: list[str | int] = [0]
        # This is true just after an opening bracket, so that `[]` is accepted but `[1,]` is not.
        self._may_close = False
        self._changes: list[JsonChange] = []
        # This counts the characters consumed by earlier fragments, for error messages.
        self._offset = 0
        # This is an unfinished escape or bare value, to be read again with the next fragment.
        self._held = ""
        # These pieces of the open string have not been added to the value yet.
        self._pieces: list[str] = []
        self._half = ""  # A high surrogate that waits for its partner.
        self._in_key = False
        self._placed = False  # Whether the open string or number is in the value yet.

    @property
    def value(self) -> Any:
        """The best value so far, or `None`. Later fragments change it in place."""
        if not self._in_key:
            self._store_pieces()
        return self._containers[0][0]

    def feed(self, text: str) -> list[JsonChange]:
        """Read the next fragment, and return what it changed. Bad JSON sets `error`."""
        if not isinstance(text, str):
            raise TypeError(f"feed() takes a str, not {type(text).__name__}")
        self._changes = []
        text, self._held, position = self._held + text, "", 0
        while position < len(text) and not self.error:
            position = self._state(text, position)
        self._offset += len(text) - len(self._held)
        return self._changes

    def _before_value(self, text: str, position: int) -> int:
        if not (found := _NOT_SPACE.search(text, position)):
            return len(text)
        character, self._placed = found[0], False
        if character == "]" and self._may_close:
            self._close()
        elif character in "{[":
            if len(self._containers) > _MAX_DEPTH:
                return self._fail(f"at most {_MAX_DEPTH} levels", found.start())
            self._open(dict if character == "{" else list)
        elif character == '"':
            self._state = self._in_string
            return self._in_string(text, found.end())
        else:
            self._state = self._in_bare_value
            return found.start()
        return found.end()

    def _before_key(self, text: str, position: int) -> int:
        if not (found := _NOT_SPACE.search(text, position)):
            return len(text)
        if found[0] == "}" and self._may_close:
            self._close()
        elif found[0] == '"':
            self._state, self._in_key = self._in_string, True
        else:
            return self._fail("a key", found.start())
        return found.end()

    def _after_key(self, text: str, position: int) -> int:
        if not (found := _NOT_SPACE.search(text, position)):
            return len(text)
        self._state, self._may_close = self._before_value, False
        return found.end() if found[0] == ":" else self._fail("':'", found.start())

    def _after_value(self, text: str, position: int) -> int:
        if not (found := _NOT_SPACE.search(text, position)):
            return len(text)
        if len(self._containers) == 1:
            return self._fail("the end", found.start())
        container, self._may_close = self._containers[-1], False
        closer = "]" if isinstance(container, list) else "}"
        if found[0] == closer:
            self._close()
        elif found[0] != ",":
            return self._fail(f"',' or '{closer}'", found.start())
        elif closer == "]":
            self._state, self._keys[-1] = self._before_value, len(container)
        else:
            self._state = self._before_key
        return found.end()

    def _in_string(self, text: str, position: int) -> int:
        run = _CHARACTERS.match(text, position)
        assert run
        end = run.end()
        closed = text.startswith('"', end)
        piece = self._half + (json.loads(f'"{run[0]}"') if "\\" in run[0] else run[0])
        self._half = piece[-1] if not closed and "\ud800" <= piece[-1:] <= "\udbff" else ""
        self._extend_string(fix_surrogates(piece.removesuffix(self._half)))
        if closed:
            self._end_string()
            return end + 1
        if end < len(text) and not _HALF_ESCAPE.fullmatch(text, end):
            return self._fail("a valid character or escape", end)
        self._held = text[end:]
        return len(text)

    def _in_bare_value(self, text: str, position: int) -> int:
        """Read a number or one of `_WORDS`. An unfinished one is read again from its start."""
        run = _BARE.match(text, position)
        assert run
        token, unfinished = run[0], run.end() == len(text)
        if len(token) > _MAX_NUMBER:
            return self._fail("a shorter number", position)
        if token in _WORDS:
            self._set(_WORDS[token])
            unfinished = False
        elif not (_could_grow(token) if unfinished else _NUMBER.fullmatch(token)):
            return self._fail("a value", position)
        elif number := _NUMBER.match(token):
            value = float(number[0]) if number.lastindex else int(number[0])
            if value in (math.inf, -math.inf):
                return self._fail("a smaller number", position)
            if not self._placed or repr(value) != repr(self._containers[-1][self._keys[-1]]):
                self._set(value)
        if unfinished:
            self._held = token
        else:
            self._state = self._after_value
        return run.end()

    def _extend_string(self, piece: str) -> None:
        if self._in_key:
            self._pieces.append(piece)
        elif not self._placed:
            self._set(piece)
        elif piece:
            self._pieces.append(piece)
            self._changes.append(JsonChange("append", tuple(self._keys[1:]), piece))

    def _end_string(self) -> None:
        if self._in_key:
            self._keys[-1] = "".join(self._pieces)
            self._pieces.clear()
            self._state, self._in_key = self._after_key, False
        else:
            self._store_pieces()
            self._state = self._after_value

    def _store_pieces(self) -> None:
        """Append the collected pieces to the open string in the value."""
        if self._pieces:
            container, key = self._containers[-1], self._keys[-1]
            # The container's reference is dropped first, because CPython can extend a string
            # without copying it only if nothing else refers to it.
            string, container[key] = container[key], ""
            string += "".join(self._pieces)
            container[key] = string
            self._pieces.clear()

    def _set(self, value: Any) -> None:
        container, key = self._containers[-1], self._keys[-1]
        if isinstance(container, list) and key == len(container):
            container.append(value)
        else:
            container[key] = value
        self._placed = True
        # A container is copied, so that the change stays empty when members are added later.
        reported = value.copy() if isinstance(value, dict | list) else value
        self._changes.append(JsonChange("set", tuple(self._keys[1:]), reported))

    def _open(self, kind: type) -> None:
        self._set(container := kind())
        self._containers.append(container)
        self._keys.append(0)
        self._state = self._before_key if kind is dict else self._before_value
        self._may_close = True

    def _close(self) -> None:
        self._containers.pop()
        self._keys.pop()
        self._state = self._after_value

    def _fail(self, expected: str, position: int) -> int:
        self.error = f"expected {expected} at character {self._offset + position}"
        return position


def _could_grow(token: str) -> bool:
    """Whether `token` is a number or one of `_WORDS`, or could become one with more text."""
    is_number = _NUMBER.fullmatch(token) or _NUMBER.fullmatch(token + "0")
    return bool(is_number) or any(word.startswith(token) for word in _WORDS)


class JsonFinder:
    """Picks the JSON out of an answer as it arrives. How the answer is split makes no difference.

    The JSON is the content of the first Markdown code fence that is marked `json`, or that is
    unmarked and begins with `{` or `[`. If there is no such fence, it is the text before any fence.

    Models also put fences in the middle of a line, so three backticks count anywhere but between
    double quotes. A line break ends a quotation, since no JSON string has one.

    Attributes:
        fenced: That fence has been found, so what `feed` returned before it was not the JSON.
    """

    def __init__(self) -> None:
        self.fenced = False
        # The text is "before" any fence, "between" two, or "after" the one with the JSON. Or it is
        # in a fence: the "json" one, an "other" one, or an "unmarked" one that is blank so far.
        self._place: Literal["before", "between", "after", "json", "other", "unmarked"] = "before"
        self._in_string = False
        self._held = ""
        self._found: list[str] = []

    def feed(self, text: str, *, last: bool = False) -> str:
        """Read the next fragment, and return the JSON text that it adds. `last` ends the answer."""
        text, self._held, self._found = self._held + text, "", []
        start = position = 0
        while self._place != "after":
            pattern = _MARK_IN_STRING if self._in_string else _MARK_OUTSIDE_STRING
            if not (mark := pattern.search(text, position)):
                break
            position = mark.end()
            if mark[0] in ('"', "\n"):
                self._in_string = not self._in_string
            elif position == len(text) and not last and (mark[0] == "\\" or not self._in_string):
                text, self._held = text[: mark.start()], mark[0]  # The next fragment may extend it.
                break
            elif mark[0].startswith("```"):
                self._take(text[start : mark.start()])
                self._pass_fence(mark["language"].lower())
                start = position
        self._take(text[start:])
        return "".join(self._found)

    def _take(self, text: str) -> None:
        if self._place == "unmarked" and (text := text.lstrip()):
            self._open_fence(is_json=text[0] in "{[")
        if self._place in ("before", "json"):
            self._found.append(text)

    def _pass_fence(self, language: str) -> None:
        if self._place == "json":
            self._place = "after"
        elif self._place in ("other", "unmarked"):
            self._place = "between"
        elif language:
            self._open_fence(is_json=language.startswith("json"))
        else:
            self._place = "unmarked"

    def _open_fence(self, *, is_json: bool) -> None:
        self._place, self.fenced = "json" if is_json else "other", is_json
        if is_json:
            self._found.clear()


def json_text(answer: str) -> str:
    """Return the part of a whole answer that `JsonFinder` takes for its JSON. It may be invalid."""
    return JsonFinder().feed(answer, last=True).strip(" \t\n\r")
