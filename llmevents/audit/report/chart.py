"""The figures of a bar chart by day."""

import math
from collections.abc import Callable
from datetime import date, timedelta

_MOST_DAYS = 400  # Over a longer span, days with no calls are left out, or the bars would vanish.


class Chart:
    """`values` has an ISO date for each key. There are no `bars` if all of them are 0."""

    def __init__(self, title: str, values: dict[str, float], text: Callable[[float], str]) -> None:
        self.title, self.text = title, text
        days = _every_day(sorted(values)) if any(values.values()) else []
        self.bars = {day: values.get(day, 0) for day in days}
        self.top = _round_up(max(values.values())) if days else 0


def _every_day(days: list[str]) -> list[str]:
    try:
        first, last = date.fromisoformat(days[0]), date.fromisoformat(days[-1])
    except ValueError:  # A broken clock gave a time that is no date.
        return days
    if (last - first).days > _MOST_DAYS:
        return days
    return sorted({*days, *(str(first + timedelta(n)) for n in range((last - first).days))})


def _round_up(value: float) -> float:
    """A round number whose half is round too."""
    unit = 10.0 ** math.floor(math.log10(value))
    return next((step * unit for step in (2, 4, 6, 8) if step * unit >= value), 10 * unit)
