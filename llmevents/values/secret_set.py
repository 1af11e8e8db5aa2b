"""Finds any of a set of secrets in a text, in time that does not grow with their number.

A secret is also found when it is escaped for a URL, JSON or HTML, even repeatedly, as when one JSON
error is quoted in another. The text is searched as it is, and again with those escapes decoded.
"""

import functools
import html
import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from urllib.parse import unquote

from llmevents.values.offsets import OffsetMap

MASK = "***"
HEAD = 4  # Secrets are indexed by this many of their first characters.
Span = tuple[int, int]

# With up to this many heads, each is looked for by itself. With more, each place is looked up.
_FEW_HEADS = 32
# A shorter secret, such as the placeholder "x", matches only as a whole word.
_SHORTEST_IN_A_WORD = 8
_PERCENT, _BACKSLASH = "%(?:25)?", r"\\{1,8}"
_FOLLOWING = f"{_PERCENT}[89ab][0-9a-f]"
_ESCAPES = (
    f"{_PERCENT}(?:[cd][0-9a-f]{_FOLLOWING}|e[0-9a-f](?:{_FOLLOWING}){{2}}"
    f"|f[0-4](?:{_FOLLOWING}){{3}}|[0-9a-f]{{2}})"
    f"|{_BACKSLASH}(?:ud[89ab][0-9a-f]{{2}}{_BACKSLASH}ud[c-f][0-9a-f]{{2}}|u[0-9a-f]{{4}}|/)"
    "|&(?:#[0-9]{1,7}|#x[0-9a-f]{1,6}|amp|lt|gt|quot);"
)
_USUAL_ESCAPE = re.compile(_ESCAPES, re.I)
# These others are frequent in JSON, so they are decoded only for a secret that needs it.
_ANY_ESCAPE = re.compile(rf'{_ESCAPES}|{_BACKSLASH}["bfnrt]|\\{{2,8}}', re.I)
_NEEDS_ANY_ESCAPE = re.compile(r'["\\\x00-\x1f]')
_UNFINISHED_ESCAPE = re.compile(
    r"(?:\\{1,8}(?:u[0-9a-f]{0,3})?|%(?:25)?[0-9a-f]?|&#?\w{0,7})\Z", re.I
)
_WORD_CHARACTER = re.compile(r"\w")


class SecretSet:
    """Any thread may search it while one thread at a time changes it.

    Attributes:
        few_heads: The first `HEAD` characters of each secret, or `None` if those are many.
    """

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._by_head: dict[str, list[str]] = {}  # Each list is sorted, and is never changed.
        self.few_heads: tuple[str, ...] | None = ()
        self._head_sizes = frozenset[int]()
        self._escape = _USUAL_ESCAPE
        self._longest = 0
        for secret in sorted(set(secrets)):
            self._by_head.setdefault(secret[:HEAD], []).append(secret)
            self._note(secret)

    def __bool__(self) -> bool:
        return bool(self._by_head)

    def add(self, secret: str) -> None:
        others = self._by_head.get(secret[:HEAD], [])
        place = bisect_left(others, secret)
        self._by_head[secret[:HEAD]] = [*others[:place], secret, *others[place:]]
        self._note(secret)

    def remove(self, secret: str) -> None:
        others = list(self._by_head[secret[:HEAD]])
        del others[bisect_left(others, secret)]
        self._by_head[secret[:HEAD]] = others
        if not others:
            del self._by_head[secret[:HEAD]]
            self._list_heads()

    def mask(self, text: str) -> str:
        return replaced(text, spans) if (spans := self.find(text)) else text

    def find(self, text: str) -> list[Span]:
        """The start and end of each secret in `text`, in order. They may overlap."""
        if not self._by_head:
            return []
        spans = list(self._find_as_written(text))
        decoded = self._decode(text) if may_be_escaped(text) else text
        if decoded != text and (found := list(self._find_as_written(decoded))):
            offsets = self._offsets(text)
            spans += [(offsets.written(start), offsets.written(end)) for start, end in found]
        return sorted(spans)

    def unfinished(self, text: str) -> int:
        """The offset from which `text` is the beginning of a secret, or else its length."""
        start = self._unfinished_as_written(text)
        if may_be_escaped(text):
            whole = _UNFINISHED_ESCAPE.sub("", text)
            if (place := self._unfinished_as_written(decoded := self._decode(whole))) < len(
                decoded
            ):
                start = min(start, self._offsets(whole).written(place))
        return start

    def _unfinished_as_written(self, text: str) -> int:
        base = max(0, len(text) - self._longest)
        for start, head in sorted(self._starts(text[base:])):
            secrets, rest = self._by_head.get(head, ()), text[base + start :]
            place = bisect_right(secrets, rest)
            if place < len(secrets) and secrets[place].startswith(rest):
                return base + start
        return len(text)

    def _offsets(self, text: str) -> OffsetMap:
        offsets = OffsetMap()
        for escape in self._escape.finditer(text):
            offsets.add(*escape.span())
        return offsets

    def _note(self, secret: str) -> None:
        self._longest = max(self._longest, len(secret))
        self._head_sizes |= {min(HEAD, len(secret))}
        self._list_heads()
        if _NEEDS_ANY_ESCAPE.search(secret):
            self._escape = _ANY_ESCAPE

    def _list_heads(self) -> None:
        self.few_heads = tuple(self._by_head) if len(self._by_head) <= _FEW_HEADS else None

    def _decode(self, text: str) -> str:
        return self._escape.sub(lambda escape: _character(escape[0]), text)

    def _starts(self, text: str) -> Iterator[tuple[int, str]]:
        for head in self.few_heads or ():
            start = -1
            while (start := text.find(head, start + 1)) >= 0:
                yield start, head
        if self.few_heads is None:
            for size in self._head_sizes:
                for start in range(len(text) + 1 - size):
                    if (head := text[start : start + size]) in self._by_head:
                        yield start, head

    def _find_as_written(self, text: str) -> Iterator[Span]:
        for start, head in self._starts(text):
            secret = _longest_prefix(
                self._by_head.get(head, []), text[start : start + self._longest]
            )
            end = start + len(secret)
            neighbours = text[max(0, start - 1) : start] + text[end : end + 1]
            if len(secret) >= _SHORTEST_IN_A_WORD or (
                secret and not _WORD_CHARACTER.search(neighbours)
            ):
                yield start, end


def may_be_escaped(text: str) -> bool:
    return "\\" in text or "%" in text or "&" in text


def replaced(text: str, spans: list[Span], start: int = 0) -> str:
    """`text` from `start` on, with one mask for each group of the sorted spans that overlap."""
    pieces, done = list[str](), start
    for first, last in spans:
        if last > done:
            if first >= done or not pieces:
                pieces += [text[done:first], MASK]
            done = last
    return "".join(pieces) + text[done:]


def _longest_prefix(secrets: list[str], text: str) -> str:
    """The longest of the sorted `secrets` that `text` begins with, or "" if there is none."""
    while place := bisect_right(secrets, text):
        if text.startswith(secrets[place - 1]):
            return secrets[place - 1]
        pairs = enumerate(zip(text, secrets[place - 1], strict=False))
        text = text[: next(index for index, (ours, its) in pairs if ours != its)]
    return ""


@functools.lru_cache(maxsize=1024)
def _character(escape: str) -> str:
    if escape[0] == "%":
        decoded = unquote(re.sub("%25(?=..)", "%", escape), errors="surrogateescape")
    elif escape[0] == "&":
        decoded = html.unescape(escape)
    elif escape.strip("\\"):
        decoded = json.loads('"{}"'.format(re.sub(r"\\+", r"\\", escape).lower()))
    else:
        decoded = "\\"
    return decoded[:1] or "\ufffd"
