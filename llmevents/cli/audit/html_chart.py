"""A bar chart by day, made of plain elements so that its labels stay legible at any width."""

import math
from collections.abc import Callable, Iterator
from datetime import date, timedelta

_MOST_DAYS = 400  # Over a longer span, days with no calls are left out, or the bars would vanish.


def chart(title: str, values: dict[str, float], text: Callable[[float], str]) -> Iterator[str]:
    """`values` has an ISO date for each key. Neither they nor the title come from a log's text."""
    yield f"<figure><figcaption>{title}</figcaption>"
    if not any(values.values()):
        yield '<p class="note">Nothing is known.</p></figure>'
        return
    days, top = _every_day(sorted(values)), _round_up(max(values.values()))
    yield f'<div class="chart" role="img" aria-label="{title}. The table by day has the figures.">'
    yield f'<div class="scale"><span>{text(top)}</span><span>{text(top / 2)}</span><span>0</span>'
    yield '</div><div class="bars">'
    for day in days:
        value = values.get(day, 0)
        yield f'<div title="{day}: {text(value)}"><i style="height:{value / top:.1%}"></i></div>'
    ends = "".join(f"<span>{day}</span>" for day in dict.fromkeys([days[0], days[-1]]))
    yield f'</div><div class="days">{ends}</div></div></figure>'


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
