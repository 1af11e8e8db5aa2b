"""Fits a table to a width. Tk wraps only whole lines, so cells are wrapped here."""

import re
from collections.abc import Callable, Iterator, Sequence

import attrs

from llmevents.ui.pieces import Span, Spans

# This returns a span's width in pixels.
Measure = Callable[[Span], int]

_WORDS = re.compile(r"\n|[^\s]+ *|\s")


def column_widths(
    rows: Sequence[Sequence[Spans]], room: int, least: int, measure: Measure
) -> list[int] | None:
    """Share `room` between the columns, or return `None` if that makes one narrower than `least`.

    Narrow columns get all that they need, and the others get equal shares of the rest. Any room
    that is left is shared by all.
    """
    widths = [max(sum(map(measure, cell)) for cell in column) for column in zip(*rows, strict=True)]
    for done, index in enumerate(sorted(range(len(widths)), key=widths.__getitem__)):
        share = room // (len(widths) - done)
        if share < min(widths[index], least):
            return None
        widths[index] = min(widths[index], share)
        room -= widths[index]
    return [width + room // len(widths) for width in widths]


def wrapped(cell: Spans, width: int, measure: Measure) -> list[list[Span]]:
    """Return the lines of `cell`, which have no tabs or newlines."""
    if sum(map(measure, cell)) <= width and not any({"\t", "\n"} & set(s.text) for s in cell):
        return [list(cell)]
    lines: list[list[Span]] = [[]]
    used = 0
    for word in _words(cell, width, measure):
        bare = attrs.evolve(word, text=word.text.rstrip())
        if word.text == "\n" or (used and used + measure(bare) > width):
            if last := lines[-1]:
                last[-1] = attrs.evolve(last[-1], text=last[-1].text.rstrip())
            lines.append([])
            used = 0
        if used or bare.text:
            lines[-1].append(word)
            used += measure(word)
    return lines


def _words(cell: Spans, width: int, measure: Measure) -> Iterator[Span]:
    """Yield the words of `cell`. One that is wider than `width` is yielded as characters."""
    for span in cell:
        for text in _WORDS.findall(span.text.replace("\t", " ")):
            fits = measure(attrs.evolve(span, text=text.rstrip())) <= width
            yield from (attrs.evolve(span, text=part) for part in ([text] if fits else text))
