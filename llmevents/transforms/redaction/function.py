"""Redacts with a user's function from text to text.

The function says neither where it found a secret, nor what could become one. So the whole text is
held until it ends. The function is then called on the written and the unescaped text, and the
results are compared.
"""

import re
from collections.abc import Callable
from itertools import takewhile

from llmevents.helpers import dumps, fix_surrogates
from llmevents.transforms.redaction.escapes import ESCAPE, MAX_LEVELS, unescape
from llmevents.transforms.redaction.scanner import Scanner

# Matches a JSON string or number. For a string, group 1 is its content, and group 2 is its closing
# quote, or "" if the string was cut off. For a number, both groups are `None`.
_JSON_TOKEN = re.compile(r'"((?:[^"\\]++|\\.)*+)("?)|-?[0-9][0-9.eE+-]*', re.DOTALL)
_JSON_START = re.compile(r'\s*(?:\{\s*"|\[\s*["{\[]|\[[-\d.,\s]+\]\s*\Z)')

# Chinese, Japanese and compact JSON have no spaces, so a word ends at their characters too.
_LAST_WORD = re.compile(r'[^\s"\[\]{},\u2e80-\U0010ffff]*\Z')
_LONGEST_WORD = 256


class FunctionScanner(Scanner):
    def __init__(self, function: Callable[[str], str], mark: str) -> None:
        super().__init__()
        self._function, self._mark = function, mark
        self._cut_mark: str | None = None

    def cut(self, mark: str) -> int:
        """A function cannot say what might have become a secret, so the last word is replaced."""
        self._cut_mark = mark
        self.finish()
        return self.size - len(_last_word(self._text))

    def _scan(self, text: str, is_last: bool) -> None:
        if not (is_last and (old := self._text)):
            return
        # JSON is redacted value by value, so that it stays JSON, and then for matches across them.
        new = self._redact(_JSON_TOKEN.sub(self._token, old) if _JSON_START.match(old) else old)
        if self._cut_mark is not None and _last_word(old) and (word := _last_word(new.rstrip())):
            new = new.rstrip().removesuffix(word) + self._cut_mark
        if new != old:
            head = _common_start(old[:-1], new)  # An edit has to begin within the text.
            tail = _common_start(old[head:][::-1], new[head:][::-1])
            self._edit(head, len(old) - tail, new[head : len(new) - tail])

    def _token(self, token: re.Match[str]) -> str:
        """Return a token unchanged if nothing in it matches, and otherwise as a redacted string.

        A string that was cut off stays without its closing quote.
        """
        text = token[0] if token[1] is None else token[1]
        redacted = self._call(text) if text else ""
        if ESCAPE.search(text):
            redacted = self._combine(text, redacted, MAX_LEVELS)
        if redacted == unescape(text):
            return token[0]
        quoted = dumps(redacted or self._mark)
        return quoted[:-1] if token[2] == "" else quoted

    def _redact(self, text: str, depth: int = MAX_LEVELS) -> str:
        written = self._call(text)
        if not ESCAPE.search(text):
            return written
        combined = self._combine(text, written, depth)
        return written if combined == unescape(written) else combined

    def _call(self, text: str) -> str:
        redacted = self._function(text)
        if not isinstance(redacted, str):
            kind = type(redacted).__name__
            raise TypeError(f"the redact function must return a string, not {kind}")
        return fix_surrogates(redacted)

    def _combine(self, text: str, written: str, depth: int) -> str:
        """Merge the redactions of the written and the unescaped text, and return it unescaped.

        `written` is the function's result for `text`. If only one of the two forms was changed, or
        the results agree, that result is used. Otherwise, everything from their first difference to
        their last is replaced.
        """
        plain, first = unescape(text), unescape(written)
        second = self._redact(plain, depth - 1) if depth else self._mark
        if second in (plain, first):
            return first
        if written == text:
            return second
        head = _common_start(first, second)
        tail = _common_start(first[head:][::-1], second[head:][::-1])
        return first[:head] + self._mark + first[len(first) - tail :]


def _last_word(text: str) -> str:
    return next(_LAST_WORD.finditer(text[-_LONGEST_WORD:]))[0]


def _common_start(first: str, second: str) -> int:
    return sum(takewhile(bool, map(str.__eq__, first, second)))
