"""Redacts secrets in one text, both as it is written and with its JSON escapes decoded.

A text may be JSON, such as a tool's result, in which `\\u0041` hides a letter of a secret. Or it
may be plain text, in which `\\t` is two characters of a password. Nothing says which, so the text
is searched as written and again after unescaping, and a match in either form is replaced. JSON can
hold JSON in a string, so unescaping is repeated up to `_MAX_DEPTH` times.

There are two matchers. `PatternMatcher` takes regular expressions. It maps the position of each
match back to the original text, and replaces only those spans. `_Function` takes a user's function,
which returns a new text but no positions. It calls the function on each form of the text, and
compares the results.

`redact_json` is for text that should still parse afterwards, such as tool arguments. It redacts
each token (a string or a number) separately, and then the whole text, to catch matches that span
tokens.

A matcher does not change after it is built, so it needs no lock.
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

# The start and end offsets of a part of a text, as in a slice.
_Span = tuple[int, int]
# The most levels of escaping, as in JSON inside JSON, that are decoded. A text with more levels is
# replaced whole.
_MAX_DEPTH = 10
_ESCAPE = re.compile(
    r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"  # A surrogate pair.
    r'|\\u[0-9a-fA-F]{4}|\\["\\/bfnrt]'
)
# Matches a JSON string or number. For a string, group 1 is its content, and group 2 is its closing
# quote, or "" if the string was cut off. For a number, both groups are `None`.
_JSON_TOKEN = re.compile(r'"((?:[^"\\]++|\\.)*+)("?)|-?[0-9][0-9.eE+-]*', re.DOTALL)
_COLON = re.compile(r"\s*:")


def _unescape(text: str) -> str:
    """Decode one level of JSON escapes, and leave any other backslash as it is."""
    return _ESCAPE.sub(lambda escape: fix_surrogates(json.loads(f'"{escape[0]}"')), text)


class Matcher(ABC):
    """Replaces the secrets in a text. `matcher_for` builds one."""

    mark = MARK

    @abstractmethod
    def redact(self, text: str) -> str:
        """Return `text` redacted of whatever matches, as written or after unescaping."""

    def redact_json(self, text: str) -> str:
        """Redact each string and number of a JSON text, and then the text as a whole.

        The result is still JSON, unless a match spans several values.
        """
        return self.redact(_JSON_TOKEN.sub(self._redact_token, text))

    @abstractmethod
    def _redact_and_unescape(self, text: str) -> str:
        """Redact the content of one JSON token, and return it with one level of escapes decoded."""

    def _redact_token(self, token: re.Match[str]) -> str:
        """Return a token unchanged if nothing in it matches, and otherwise as a redacted string.

        A string that was cut off stays without its closing quote.
        """
        written = token[0] if token[1] is None else token[1]
        redacted = self._redact_and_unescape(written) if written else ""
        if redacted == _unescape(written):
            return token[0]
        quoted = dumps(redacted or self.mark)
        return quoted[:-1] if token[2] == "" else quoted


class PatternMatcher(Matcher):
    """Redacts the matches of regular expressions.

    Every pattern is searched before anything is replaced, so that replacing one pattern's match
    cannot break up another's.
    """

    def __init__(self, patterns: list[re.Pattern[str]], mark: str = MARK) -> None:
        self._patterns = patterns
        self.mark = mark

    def redact(self, text: str) -> str:
        return _replace(text, _find(self._patterns, text), self.mark)

    def redact_json(self, text: str) -> str:
        """Replace the matches that reach beyond single tokens, and then redact as usual.

        They must go first, because redacting one token could change the text so that they no longer
        match.
        """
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
            text = _replace(text, inside + beyond, self.mark, quoted=numbers)
        return super().redact_json(text)

    def _redact_and_unescape(self, text: str) -> str:
        return _unescape(self.redact(text))


def _content(token: re.Match[str]) -> _Span:
    """Return the span of a number, or of a string without its quotes."""
    return token.span(0 if token[1] is None else 1)


def _find_in_token(pattern: re.Pattern[str], token: re.Match[str]) -> list[_Span]:
    """Return the matches within one token, as spans of the whole text.

    A match in a number covers the whole number, so that it can be replaced by a string.
    """
    start, end = _content(token)
    spans = [(start + a, start + b) for a, b in _find([pattern], token.string[start:end])]
    return [token.span()] if spans and token[1] is None else spans


def _beyond_tokens(
    match: _Span, tokens: list[re.Match[str]], own: list[list[_Span]]
) -> list[_Span]:
    """Return the spans to replace for a match in the whole JSON text, besides those in `own`.

    `own` holds, for each token, the same pattern's matches in that token alone. There are three
    cases for the tokens that `match` overlaps:

    - None of them matches alone. The pattern depends on the surrounding JSON, so the whole match is
      replaced.
    - A key matches alone, as with `password.*`. The tokens that the match covers after that key are
      replaced.
    - Only values match alone. A pattern such as `\\S+@\\S+` has merely run past their quotes, so
      nothing more is replaced.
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
    """Return the spans of `text` that match, as written or at any level of unescaping.

    The spans may overlap. None of them starts or ends inside an escape sequence.
    """
    spans = [match.span() for pattern in patterns for match in pattern.finditer(text) if match[0]]
    if "\\" not in text or not _ESCAPE.search(text):
        return spans
    if not depth:
        return [(0, len(text))]
    unescaped = _find(patterns, _unescape(text), depth - 1)
    if not (spans or unescaped):
        return []
    places = _OffsetMap(text)
    written = [(places.before(start), places.after(end)) for start, end in spans]
    return written + [(places.written(start), places.written(end)) for start, end in unescaped]


class _OffsetMap:
    """Converts offsets between a text and its unescaped form, where an escape is one character."""

    def __init__(self, text: str) -> None:
        self._starts, self._ends, self._unescaped_ends = [0], [0], [0]
        for escape in _ESCAPE.finditer(text):
            self._unescaped_ends.append(
                self._unescaped_ends[-1] + escape.start() - self._ends[-1] + 1
            )
            self._starts.append(escape.start())
            self._ends.append(escape.end())

    def written(self, unescaped: int) -> int:
        """Convert an offset in the unescaped text to the offset in the original."""
        last = bisect_right(self._unescaped_ends, unescaped) - 1
        return self._ends[last] + unescaped - self._unescaped_ends[last]

    def before(self, place: int) -> int:
        """Move an offset that is inside an escape back to the escape's start."""
        last = bisect_right(self._starts, place) - 1
        return self._starts[last] if place < self._ends[last] else place

    def after(self, place: int) -> int:
        """Move an offset that is inside an escape forward to the escape's end."""
        last = bisect_right(self._starts, place - 1) - 1
        return max(place, self._ends[last])


def _replace(text: str, spans: Iterable[_Span], mark: str, quoted: Container[_Span] = ()) -> str:
    """Replace each span with `mark`, using one mark for spans that overlap.

    A span in `quoted` is a JSON number. Its mark is put in quotes, so that the text stays JSON.
    """
    pieces, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += [text[done:start], dumps(mark) if (start, end) in quoted else mark]
        done = max(done, end)
    return "".join(pieces) + text[done:]


class _Function(Matcher):
    """Redacts with a user's function from text to text.

    The function does not say where it found a secret. So it is called on the written and the
    unescaped text, and the results are compared.
    """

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
        """Merge the redactions of the written and the unescaped text, and return it unescaped.

        `written` is the function's result for `text`. If only one of the two forms was changed, or
        the results agree, that result is used. Otherwise, everything from their first difference to
        their last is replaced.
        """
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
    """Return a matcher for the `redact=` option, or `None` if there is nothing to redact."""
    if redact is None:
        return None
    if callable(redact):
        return _Function(redact)
    if isinstance(redact, str | bytes) or not isinstance(redact, Iterable):
        redact = [redact]
    patterns = [_compile(pattern) for pattern in redact]
    return PatternMatcher(patterns) if patterns else None


def _compile(pattern: object) -> re.Pattern[str]:
    if not isinstance(getattr(pattern, "pattern", pattern), str):
        kind = type(pattern).__name__
        raise ConfigError(f"redact takes regular expressions for text, or one function, not {kind}")
    try:
        return re.compile(pattern) if isinstance(pattern, str) else pattern  # type: ignore[return-value]
    except re.error as error:
        # The message does not quote the pattern, because a pattern may be the secret itself.
        raise ConfigError(f"a redact pattern is not a regular expression: {error}") from None
