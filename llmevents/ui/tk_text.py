"""A piece as runs of tagged text. Tk has no Markdown, so only the commonest marks are read."""

import re
from collections.abc import Iterator

from llmevents.ui.pieces import Piece, closes_fence, opens_fence

Run = tuple[str, tuple[str, ...]]

_HEADING = re.compile(r"#{1,6} +")
_BULLET = re.compile(r"^( *)[-*+] ")
_INLINE = re.compile(
    r"`(?P<code>[^`]+)`"
    r"|(?<![\w*])\*\*(?P<strong>[^*\s](?:[^*]*[^*\s])?)\*\*(?![\w*])"
    r"|(?<![\w*])\*(?P<emphasis>[^*\s](?:[^*]*[^*\s])?)\*(?![\w*])"
)


def runs_of(piece: Piece) -> list[Run]:
    """Whole lines, or nothing."""
    if not piece.text:
        return []
    gap: list[Run] = [("\n", ("gap",))] if piece.gap else []
    if piece.kind != "text":
        return [*gap, (f"{piece.text}\n", (piece.kind,))]
    return [*gap, *((text, ("text", *tags)) for text, tags in _markdown(piece.text))]


def _markdown(text: str) -> Iterator[Run]:
    fence = ""
    for line in text.split("\n"):
        if closes_fence(line, fence):
            fence = ""
        elif fence:
            yield f"{line}\n", ("code_block",)
        elif opening := opens_fence(line):
            fence = opening[1]
            if marker := line[: opening.start(1)].strip():
                yield f"{marker}\n", ()
        elif heading := _HEADING.match(line):
            yield from _inline(line[heading.end() :], ("heading",))
        elif line.startswith("|"):
            yield f"{line}\n", ("code",)
        else:
            yield from _inline(_BULLET.sub(r"\1• ", line), ())


def _inline(line: str, tags: tuple[str, ...]) -> Iterator[Run]:
    done = 0
    for found in _INLINE.finditer(line):
        assert found.lastgroup
        yield line[done : found.start()], tags
        yield found[found.lastgroup], (*tags, found.lastgroup)
        done = found.end()
    yield f"{line[done:]}\n", tags
