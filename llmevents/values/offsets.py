"""Converts offsets between a text and its unescaped form, in which each escape is one character."""

from bisect import bisect_right


class OffsetMap:
    """Give it each escape with `add`, in order."""

    def __init__(self) -> None:
        self._starts, self._ends, self._unescaped_ends = [0], [0], [0]

    def add(self, start: int, end: int) -> None:
        """Note the offsets of an escape in the text as it is written."""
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
