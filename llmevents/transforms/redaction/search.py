"""Finds matches in text as it arrives, both as it is written and with its JSON escapes decoded.

A text may be JSON, in which `\\u0041` hides a letter of a secret. Or it may be plain text, in which
`\\t` is two characters of a password. Nothing says which, so a match in either form counts. JSON
can hold JSON in a string, so the search of the decoded text may have an inner search of its own.
"""

import sys
from typing import NamedTuple

from llmevents.helpers import OffsetMap
from llmevents.transforms.redaction.escapes import ESCAPE, MAX_LEVELS, split_unfinished, unescape
from llmevents.transforms.redaction.patterns import Pattern

CONTEXT = 256  # This much earlier text is kept, for patterns that look behind.


class Match(NamedTuple):
    """Offsets in the whole text, which are never inside an escape, and the pattern's number."""

    start: int
    end: int
    pattern: int


class Search:
    """Finds the same matches however the text is split. Those of different patterns may overlap.

    Attributes:
        safe: Every match that begins before this offset has been returned.
    """

    def __init__(self, patterns: list[Pattern], depth: int = MAX_LEVELS) -> None:
        self.safe = 0
        self._patterns = patterns
        self._depth = depth
        self._text = ""
        self._base = 0  # This is the offset of `_text` in the whole text.
        self._next = [0] * len(patterns)  # Each pattern's next match begins here or later.
        self._unfinished = ""
        self._offsets = OffsetMap()
        self._inner: Search | None = None

    def feed(self, text: str, *, is_last: bool) -> list[Match]:
        """Return the matches that this text has made certain."""
        text = self._unfinished + text
        has_backslash = "\\" in text
        if has_backslash:
            text, self._unfinished = (text, "") if is_last else split_unfinished(text)
        offsets, at = self._offsets, self._base + len(self._text)
        found: list[Match] = []
        for escape in ESCAPE.finditer(text) if has_backslash else ():
            if self._depth:
                offsets.add(at + escape.start(), at + escape.end())
                self._inner = self._inner or self._copy()
            elif not found:
                found.append(Match(at + escape.start(), sys.maxsize, -1))
        self._text += text
        for number in range(len(self._patterns)):
            found += self._find(number, is_last)
        safe = min(self._next, default=at + len(text))
        if (drop := safe - self._base - CONTEXT) > 0:
            self._text, self._base = self._text[drop:], self._base + drop
        self.safe = safe
        if self._inner:
            for start, end, number in self._inner.feed(unescape(text), is_last=is_last):
                found.append(Match(offsets.written(start), offsets.written(end), number))
            self.safe = min(offsets.before(safe), offsets.written(self._inner.safe))
            offsets.forget_before(self.safe)
        return found

    def _copy(self) -> "Search":
        """The search of the decoded text, which up to the first escape is the same as this one."""
        inner = Search(self._patterns, self._depth - 1)
        inner._text, inner._base, inner._next = self._text, self._base, list(self._next)
        return inner

    def _find(self, number: int, is_last: bool) -> list[Match]:
        """Return one pattern's certain matches, and note where an uncertain one may begin."""
        pattern, text, base = self._patterns[number], self._text, self._base
        found, start = [], self._next[number] - base
        undecided = len(text) if is_last else _first_undecided(pattern, text, start)
        for match in pattern.whole.finditer(text, start) if undecided > start else ():
            if match.start() >= undecided:
                break
            if match[0]:
                first, last = base + match.start(), base + match.end()
                found.append(Match(self._offsets.before(first), self._offsets.after(last), number))
            if match.end() > undecided:
                undecided = _first_undecided(pattern, text, match.end())
        self._next[number] = base + undecided
        return found


def _first_undecided(pattern: Pattern, text: str, start: int) -> int:
    partial = pattern.undecided.search(text, start, partial=True)
    return partial.start() if partial else len(text)
