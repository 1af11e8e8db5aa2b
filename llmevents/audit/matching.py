"""Finds what to redact in one text, as it is written and as it reads once its escapes are undone.

A text may be JSON, such as a tool's result, in which `\\u0041` hides a letter of a secret. Or it
may not be, and `\\t` is two characters of a password. Nothing says which, so both readings are
searched, and whatever matches in either is replaced.
"""

import json
import re
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Container, Iterable
from itertools import takewhile

from llmevents.errors import ConfigError
from llmevents.jsonvalue import dumps, fix_surrogates

MARK = "[REDACTED]"
Redact = Iterable[str | re.Pattern[str]] | Callable[[str], str]

_Span = tuple[int, int]
_MAX_DEPTH = 10  # Of JSON inside JSON. A text that is escaped more often is replaced whole.
_ESCAPE = re.compile(
    r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"  # A surrogate pair.
    r'|\\u[0-9a-fA-F]{4}|\\["\\/bfnrt]'
)
# A string, which may be cut off, or a number.
_JSON_TOKEN = re.compile(r'"((?:[^"\\]++|\\.)*+)("?)|-?[0-9][0-9.eE+-]*', re.DOTALL)
_COLON = re.compile(r"\s*:")


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda escape: fix_surrogates(json.loads(f'"{escape[0]}"')), text)


class Matcher(ABC):
    @abstractmethod
    def redact(self, text: str) -> str:
        """`text` without what matches in any reading of it."""

    def redact_json(self, text: str) -> str:
        """As `redact`, but value by value, so that it stays JSON unless a match spans values."""
        return self.redact(_JSON_TOKEN.sub(self._redact_token, text))

    @abstractmethod
    def _redact_and_unescape(self, text: str) -> str: ...

    def _redact_token(self, token: re.Match[str]) -> str:
        written = token[0] if token[1] is None else token[1]
        redacted = self._redact_and_unescape(written) if written else ""
        if redacted == _unescape(written):
            return token[0]
        quoted = dumps(redacted or MARK)
        return quoted[:-1] if token[2] == "" else quoted


class _Patterns(Matcher):
    """All patterns see the original, so that one's match cannot break up another's."""

    def __init__(self, patterns: list[re.Pattern[str]]) -> None:
        self._patterns = patterns

    def redact(self, text: str) -> str:
        return _replace(text, _find(self._patterns, text))

    def redact_json(self, text: str) -> str:
        """What only the whole text shows is replaced first, while those matches are intact."""
        tokens = list(_JSON_TOKEN.finditer(text))
        inside: list[_Span] = []
        beyond: list[_Span] = []
        for pattern in self._patterns:
            own = [_find_in_token(pattern, token) for token in tokens]
            inside += [span for spans in own for span in spans]
            for match in _find([pattern], text):
                beyond += _beyond_tokens(match, tokens, own)
        if beyond:
            numbers = {token.span() for token in tokens if token[1] is None}
            text = _replace(text, inside + beyond, quoted=numbers)
        return super().redact_json(text)

    def _redact_and_unescape(self, text: str) -> str:
        return _unescape(self.redact(text))


def _content(token: re.Match[str]) -> _Span:
    return token.span(0 if token[1] is None else 1)


def _find_in_token(pattern: re.Pattern[str], token: re.Match[str]) -> list[_Span]:
    start, end = _content(token)
    spans = [(start + a, start + b) for a, b in _find([pattern], token.string[start:end])]
    return [token.span()] if spans and token[1] is None else spans


def _beyond_tokens(
    match: _Span, tokens: list[re.Match[str]], own: list[list[_Span]]
) -> list[_Span]:
    """What to replace of a match in the whole JSON text, besides the matches in single tokens.

    If none of its tokens matches by itself, the pattern is about the JSON around them, and all of
    the match goes. If a key does, as with `password.*`, so does what the match covers after that
    key. If only values do, a pattern such as `\\S+@\\S+` has merely run past their quotes.
    """
    start, end = match
    first = bisect_right(tokens, start, key=re.Match.end)
    covered = range(first, bisect_left(tokens, end, key=re.Match.start))
    matching = [place for place in covered if own[place]]
    if not matching:
        return [match]
    keys = [place for place in matching if _COLON.match(tokens[place].string, tokens[place].end())]
    after_key = [tokens[place] for place in covered if keys and place > keys[0]]
    return [
        token.span() if token[1] is None else (token.start(1), min(end, token.end(1)))
        for token in after_key
        if token[1] != "" and _content(token)[0] < end
    ]


def _find(patterns: list[re.Pattern[str]], text: str, depth: int = _MAX_DEPTH) -> list[_Span]:
    """The places in `text` of the matches in all its readings. None of them splits an escape."""
    spans = [match.span() for pattern in patterns for match in pattern.finditer(text) if match[0]]
    if "\\" not in text or not _ESCAPE.search(text):
        return spans
    if not depth:
        return [(0, len(text))]
    unescaped = _find(patterns, _unescape(text), depth - 1)
    if not (spans or unescaped):
        return []
    places = _EscapePlaces(text)
    written = [(places.before(start), places.after(end)) for start, end in spans]
    return written + [(places.written(start), places.written(end)) for start, end in unescaped]


class _EscapePlaces:
    """Where the escapes of a text are. Each of them is one character of the unescaped text."""

    def __init__(self, text: str) -> None:
        self._starts, self._ends, self._unescaped_ends = [0], [0], [0]
        for escape in _ESCAPE.finditer(text):
            self._unescaped_ends.append(
                self._unescaped_ends[-1] + escape.start() - self._ends[-1] + 1
            )
            self._starts.append(escape.start())
            self._ends.append(escape.end())

    def written(self, unescaped: int) -> int:
        last = bisect_right(self._unescaped_ends, unescaped) - 1
        return self._ends[last] + unescaped - self._unescaped_ends[last]

    def before(self, place: int) -> int:
        last = bisect_right(self._starts, place) - 1
        return self._starts[last] if place < self._ends[last] else place

    def after(self, place: int) -> int:
        last = bisect_right(self._starts, place - 1) - 1
        return max(place, self._ends[last])


def _replace(text: str, spans: Iterable[_Span], quoted: Container[_Span] = ()) -> str:
    pieces, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += [text[done:start], dumps(MARK) if (start, end) in quoted else MARK]
        done = max(done, end)
    return "".join(pieces) + text[done:]


class _Function(Matcher):
    """A user's function does not say where it found something, so its results are compared."""

    def __init__(self, function: Callable[[str], str]) -> None:
        self._function = function

    def redact(self, text: str, depth: int = _MAX_DEPTH) -> str:
        written = self._redact_as_written(text)
        if not _ESCAPE.search(text):
            return written
        combined = self._combine(text, written, depth)
        return written if combined == _unescape(written) else combined

    def _redact_as_written(self, text: str) -> str:
        redacted = self._function(text)
        if not isinstance(redacted, str):
            kind = type(redacted).__name__
            raise TypeError(f"the redact function must return a string, not {kind}")
        return fix_surrogates(redacted)

    def _redact_and_unescape(self, text: str) -> str:
        written = self._redact_as_written(text)
        return self._combine(text, written, _MAX_DEPTH) if _ESCAPE.search(text) else written

    def _combine(self, text: str, written: str, depth: int) -> str:
        """If the two results differ, all from their first difference to their last is replaced."""
        plain, first = _unescape(text), _unescape(written)
        second = self.redact(plain, depth - 1) if depth else MARK
        if second in (plain, first):
            return first
        if written == text:
            return second
        head = _common_start(first, second)
        tail = _common_start(first[len(head) :][::-1], second[len(head) :][::-1])[::-1]
        return head + MARK + tail


def _common_start(first: str, second: str) -> str:
    return first[: sum(takewhile(bool, map(str.__eq__, first, second)))]


def matcher_for(redact: Redact | None) -> Matcher | None:
    if redact is None:
        return None
    if callable(redact):
        return _Function(redact)
    if isinstance(redact, str | bytes) or not isinstance(redact, Iterable):
        redact = [redact]
    patterns = [_compile(pattern) for pattern in redact]
    return _Patterns(patterns) if patterns else None


def _compile(pattern: object) -> re.Pattern[str]:
    if not isinstance(getattr(pattern, "pattern", pattern), str):
        kind = type(pattern).__name__
        raise ConfigError(f"redact takes regular expressions for text, or one function, not {kind}")
    try:
        return re.compile(pattern) if isinstance(pattern, str) else pattern  # type: ignore[return-value]
    except re.error as error:  # Not quoted, since a pattern may be the secret itself.
        raise ConfigError(f"a redact pattern is not a regular expression: {error}") from None
