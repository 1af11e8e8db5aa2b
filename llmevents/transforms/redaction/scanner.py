"""Redacts one text as it arrives, with the same result as if it had come whole.

A scanner turns matches into edits, and hands out the text up to where no further edit can begin.
Matches that overlap get one mark.

A text that begins as JSON stays JSON. A match is replaced in each key and value that it covers, and
the punctuation between them is kept. A number becomes a string. Each key and value is also searched
by itself, so that a pattern such as `^\\d{16}$` finds it.
"""

import heapq
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections import defaultdict
from operator import attrgetter

from llmevents.helpers import dumps
from llmevents.transforms.redaction.patterns import Pattern
from llmevents.transforms.redaction.search import CONTEXT, Match, Search
from llmevents.transforms.redaction.tokens import Lexer, Token

# Text that is held is scanned again at each piece, until there is this much. Beyond that it is
# scanned only when it has grown by a quarter, which keeps the total cost linear.
_ALWAYS_SCANNED = 256


class Scanner(ABC):
    """Give it text with `feed`, and `take` what is ready. All offsets are in the text as fed.

    Attributes:
        size: The length of the text so far.
        safe: The text up to here can be taken.
        context: The end of what has been taken, since the last mark.
    """

    def __init__(self) -> None:
        self.size = self.safe = 0
        self.context = ""
        self._unscanned: list[str] = []
        self._text = ""
        self._base = 0  # This is the offset of `_text`.
        self._done = 0  # The text up to here has been taken or replaced.
        self._edits: list[tuple[int, int, str]] = []  # This is a heap of (start, end, new text).

    def feed(self, text: str) -> None:
        self._unscanned.append(text)
        self.size += len(text)
        scanned = self._base + len(self._text)
        held = scanned - self.safe
        if held <= _ALWAYS_SCANNED or self.size - scanned >= held // 4:
            self._scan_rest(is_last=False)

    def finish(self, text: str = "") -> None:
        """With `text` the text is whole, so all of it can be taken."""
        self._unscanned.append(text)
        self.size += len(text)
        self._scan_rest(is_last=True)
        self.safe = self.size

    def cut(self, mark: str) -> int:
        """The text was cut off. Put `mark` for what could begin a match, and return its offset."""
        self._scan_rest(is_last=False)
        if (start := self.safe) < self.size:
            self._edits = [edit for edit in self._edits if edit[0] < self.safe]
            self._edits = sorted([*self._edits, (self.safe, self.size, mark)])
        self.safe = self.size
        return start

    def take(self, end: int | None = None) -> str:
        """Return the redacted text that is ready, up to `end`. A mark is where its match begins."""
        stop, pieces = self.safe if end is None else min(end, self.safe), []
        while self._edits and self._edits[0][0] < stop:
            start, after, mark = heapq.heappop(self._edits)
            if start >= self._done:
                pieces += [self._text[self._done - self._base : start - self._base], mark]
            self._done, self.context = max(self._done, after), ""
        if self._done < stop:
            pieces.append(self._text[self._done - self._base : stop - self._base])
            self._done, self.context = stop, (self.context + pieces[-1])[-CONTEXT:]
        return "".join(pieces)

    def _scan_rest(self, *, is_last: bool) -> None:
        new, self._unscanned = "".join(self._unscanned), []
        drop = min(self._done - self._base, len(self._text))
        self._text, self._base = self._text[drop:] + new, self._base + drop
        self._scan(new, is_last)

    def _edit(self, start: int, end: int, new: str) -> None:
        heapq.heappush(self._edits, (start, end, new))

    @abstractmethod
    def _scan(self, text: str, is_last: bool) -> None:
        """Read more of the text, call `_edit` for what is certain, and advance `safe`."""


class PatternScanner(Scanner):
    """Replaces the matches of regular expressions with `mark`.

    Args:
        context: Earlier text that has been delivered. A match may begin in it.
    """

    def __init__(self, patterns: list[Pattern], mark: str, context: str) -> None:
        super().__init__()
        self._patterns, self._mark = patterns, mark
        self._searches = {0: Search(patterns)}  # By the length of the text that came before ours.
        if context:
            self._searches[len(context)] = Search(patterns)
            self._searches[len(context)].feed(context, is_last=False)
        self._lexer = Lexer()
        self._is_prose = False  # Nothing that is left is JSON, and there is no earlier text.
        self._tokens: list[Token] = []
        self._in_token: Search | None = None  # This searches the open string by itself.
        self._own: dict[Token, list[Match]] = defaultdict(list)  # These are what that has found.
        self._waiting: list[Match] = []  # These reach into text whose tokens are not yet known.

    def _scan(self, text: str, is_last: bool) -> None:
        if self._is_prose:  # This is the usual case, and does what the rest would do for it.
            search = self._searches[0]
            for start, end, _ in search.feed(text, is_last=is_last):
                self._edit(start, end, self._mark)
            self.safe = search.safe
            return
        for token, piece in self._lexer.feed(text, is_last=is_last):
            self._read_token(token, piece)
        known = self._lexer.done
        if self._in_token:
            known = self._tokens[-1].start + self._in_token.safe
        matches, self._waiting, safe = self._waiting, [], known
        for shift, search in self._searches.items():
            for start, end, pattern in search.feed(text, is_last=is_last):
                if end > shift:
                    matches.append(Match(max(0, start - shift), end - shift, pattern))
            safe = min(safe, max(0, search.safe - shift))
        for match in matches:
            if match.end <= known or is_last:
                self._replace(match)
            else:
                self._waiting.append(match)
        self.safe = min([safe, *(match.start for match in self._waiting)])
        passed = bisect_left(self._tokens, self.safe, key=attrgetter("end"))
        for token in self._tokens[passed : passed + 1]:
            if token.kind == "literal" and token.start < self.safe < token.end:
                self.safe = token.start  # It can be replaced only as a whole.
        for token in self._tokens[:passed]:
            self._own.pop(token, None)
        del self._tokens[:passed]
        first = self._tokens[0] if self._tokens else None
        if first and first.kind == "prose" and first.start <= self.safe and not self._waiting:
            self._is_prose = len(self._searches) == 1

    def _read_token(self, token: Token, piece: str) -> None:
        if not self._tokens or self._tokens[-1] is not token:
            self._tokens.append(token)
        if token.kind != "prose":
            search = self._in_token or Search(self._patterns)
            self._in_token = None if token.is_closed else search
            for start, end, pattern in search.feed(piece, is_last=token.is_closed):
                match = Match(token.start + start, token.start + end, pattern)
                self._own[token].append(match)
                if match.end <= token.end:
                    self._replace_in(token, match)

    def _replace(self, match: Match) -> None:
        r"""Replace a match of the whole text, in the tokens that it covers.

        If it covers one in which the pattern matches by itself, it may have merely run past a
        value's quotes, as `\S+@\S+` does, and then nothing more is replaced. But what follows a
        key or an array's item belongs with it, as in `["--password", "x"]`, and is replaced.
        """
        first = bisect_right(self._tokens, match.start, key=attrgetter("end"))
        covered = self._tokens[
            first : bisect_left(self._tokens, match.end, key=attrgetter("start"))
        ]
        is_inside = covered and covered[0].start <= match.start and match.end <= covered[0].end
        if not is_inside and (alone := [t for t in covered if self._matches_alone(t, match)]):
            key = next((token for token in alone if token.kind != "value"), None)
            covered = [t for t in covered if t.kind == "prose" or (key and t.start > key.start)]
        for token in covered:
            self._replace_in(token, match)

    def _matches_alone(self, token: Token, match: Match) -> bool:
        return any(
            own.pattern == match.pattern >= 0 and own.start < match.end and match.start < own.end
            for own in self._own.get(token, ())
        )

    def _replace_in(self, token: Token, match: Match) -> None:
        start, end = max(token.start, match.start), min(token.end, match.end)
        if token.kind == "literal":
            self._edit(token.start, token.end, dumps(self._mark))
        elif start < end:
            self._edit(start, end, self._mark if token.kind == "prose" else dumps(self._mark)[1:-1])
