"""Finds the keys and values in a text for as long as it looks like JSON, as the text arrives."""

import re
from collections.abc import Iterator
from typing import Literal

import attrs

_STRING = re.compile(r'(?:[^"\\]++|\\.)*+', re.DOTALL)
_WORD = re.compile(r'[^\s,:\[\]{}"]+')
_SPACE = re.compile(r"\s*")
_LITERAL = re.compile(r"-?(?:\d+(?:\.\d+)?(?:[eE][+-]?\d+)?|Infinity)|true|false|null|NaN")
_FENCES = ("```", "```json")
_LONGEST_WORD = 1000


@attrs.define(eq=False)
class Token:
    """A string without its quotes, a number or the like, or all the rest of a text that is prose.

    A string is an object's "key" or "value", or an array's "item". `end` grows until the token
    `is_closed`.
    """

    kind: Literal["key", "value", "item", "literal", "prose"]
    start: int
    end: int
    is_closed: bool = False


class Lexer:
    """Reads one text.

    Attributes:
        done: Up to this offset, it is known which token each character belongs to, if to any.
    """

    def __init__(self) -> None:
        self.done = 0
        self._held = ""
        self._open: Token | None = None
        self._brackets: list[str] = []
        self._expects_key = self._has_tokens = False

    def feed(self, text: str, *, is_last: bool) -> Iterator[tuple[Token, str]]:
        """Yield each token that the text begins, continues or closes, with its part of the text."""
        text, place = self._held + text, 0
        while place < len(text) or (is_last and self._open):
            if token := self._open:
                end = len(text) if token.kind == "prose" else _end_of(_STRING, text, place)
                has_quote = text.startswith('"', end)
                token.end, token.is_closed = self.done + end, has_quote or is_last
                self._open = None if token.is_closed else token
                yield token, text[place:end]
                place = end + 1 if has_quote else len(text) if is_last else end
                if self._open:
                    break
            elif (place := _end_of(_SPACE, text, place)) < len(text):
                end = _end_of(_WORD, text, place)
                word = text[place:end]
                if end == len(text) and not is_last and self._may_be_json(word):
                    break
                if self._brackets and len(word) <= _LONGEST_WORD and _LITERAL.fullmatch(word):
                    self._has_tokens = True
                    yield Token("literal", self.done + place, self.done + end, True), word
                    place = end
                elif word in _FENCES and not self._brackets:
                    place = end
                else:
                    place += self._step(text[place], self.done + place)
        self.done, self._held = self.done + place, text[place:]

    def _may_be_json(self, word: str) -> bool:
        if self._brackets:
            return word[0] in "-0123456789tfnNI" and len(word) <= _LONGEST_WORD
        return _FENCES[-1].startswith(word)

    def _step(self, character: str, at: int) -> int:
        """Take a character between values, and return 1. If it is not JSON, begin prose instead."""
        if character in "{[":
            self._brackets.append(character)
        elif not self._brackets or character not in '}],:"':
            start = at if self._has_tokens else 0
            self._open = Token("prose", start, at)
            return 0
        elif character in "}]":
            self._brackets.pop()
        elif character == '"':
            kind: Literal["item", "value"] = "item" if self._brackets[-1] == "[" else "value"
            self._open = Token("key" if self._expects_key else kind, at + 1, at + 1)
            self._has_tokens = True
        self._expects_key = character in "{," and self._brackets[-1] == "{"
        return 1


def _end_of(pattern: re.Pattern[str], text: str, place: int) -> int:
    match = pattern.match(text, place)
    return match.end() if match else place
