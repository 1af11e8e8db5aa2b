"""JSON's escapes, behind which a secret can hide."""

import json
import re
from bisect import bisect_right

from llmevents.jsonvalue import fix_surrogates

# The most levels of escaping, as in JSON inside JSON, that are decoded. What has more is replaced.
MAX_DEPTH = 10
_HIGH = r"\\u[dD][89abAB][0-9a-fA-F]{2}"
_UNFINISHED = r"\\(?:u[0-9a-fA-F]{0,3})?"
ESCAPE = re.compile(rf'{_HIGH}\\u[dD][c-fC-F][0-9a-fA-F]{{2}}|\\u[0-9a-fA-F]{{4}}|\\["\\/bfnrt]')
_OR_UNFINISHED = re.compile(rf"((?:{_HIGH})?{_UNFINISHED}\Z|{_HIGH}\Z)|{ESCAPE.pattern}")


def unescape(text: str) -> str:
    """Decode one level of escapes, and leave any other backslash as it is."""
    return ESCAPE.sub(lambda escape: fix_surrogates(json.loads(f'"{escape[0]}"')), text)


def split_unfinished(text: str) -> tuple[str, str]:
    """Split off the end of `text`, if more text could make an escape of it, or a longer one."""
    if "\\" in text[-12:]:
        for escape in _OR_UNFINISHED.finditer(text):
            if escape[1]:
                return text[: escape.start()], escape[1]
    return text, ""


class OffsetMap:
    """Converts offsets between a text and its unescaped form, where an escape is one character."""

    def __init__(self) -> None:
        self._starts, self._ends, self._unescaped_ends = [0], [0], [0]

    def add(self, start: int, end: int) -> None:
        """Note the text's next escape."""
        self._unescaped_ends.append(self._unescaped_ends[-1] + start - self._ends[-1] + 1)
        self._starts.append(start)
        self._ends.append(end)

    def forget_before(self, place: int) -> None:
        count = max(0, bisect_right(self._ends, place) - 1)
        del self._starts[:count], self._ends[:count], self._unescaped_ends[:count]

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
        return max(place, self._ends[bisect_right(self._starts, place - 1) - 1])
