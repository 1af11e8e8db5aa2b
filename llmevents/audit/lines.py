"""The lines of a log's files, as they were at one moment, whatever its writers do meanwhile."""

import codecs
import contextlib
import io
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import attrs

from llmevents.audit.files import is_at, last_record_of, rotated_files
from llmevents.audit.parts import Part, first_record, mapped, parts_of
from llmevents.audit.records import MAX_LINE
from llmevents.helpers import encoding_of

Progress = Callable[[int, int], None]  # The arguments are the bytes read and the total.
IsWantedPart = Callable[[Part], object]
TOO_LONG = b"too long\n"  # This stands for a line that is past the limit, and ends its file.
_CHUNK = 2**20


@attrs.define
class Stretch:
    """Consecutive lines of a file, with their endings, from the byte `offset` on."""

    file: Path
    offset: int
    lines: Iterator[bytes]


def stretches_of(
    path: Path,
    progress: Progress | None = None,
    wanted: IsWantedPart | None = None,
    on_idle: Callable[[], object] | None = None,
) -> Iterator[Stretch]:
    """Read all of a log, or only some parts. A file that is pruned meanwhile is left out.

    With `on_idle`, which is called whenever there is nothing more, go on reading the current file
    until it is rotated or replaced.
    """
    with contextlib.ExitStack() as stack:
        path = path.resolve() if path.is_symlink() and path.is_file() else path
        rotated, current = _open_current(path, stack)
        size = os.fstat(current.fileno()).st_size if current and current.seekable() else math.inf
        sizes = list(map(_size_of, rotated)) if progress else [0] * len(rotated)
        total, done = sum(sizes) + (int(size) if size < math.inf else 0), 0

        def report(position: int) -> None:
            if progress:
                progress(min(done + position, total), total)

        for each, its_size in zip(rotated, sizes, strict=True):
            try:
                file = each.open("rb")
            except FileNotFoundError:
                continue
            with file:
                for start, end in _ranges(file, math.inf, wanted):
                    yield Stretch(each, start, lines_in(file, start, end, report))
            done += its_size
        if current and on_idle:
            start = min((start for start, _ in _ranges(current, size, wanted)), default=0)
            yield Stretch(path, start, _tail(current, start, path, on_idle))
        elif current:
            for start, end in _ranges(current, size, wanted):
                yield Stretch(path, start, lines_in(current, start, end, report))


def _open_current(
    path: Path, stack: contextlib.ExitStack
) -> tuple[list[Path], io.BufferedReader | None]:
    """Also return the files that come before it."""
    earlier = rotated_files(path) if path.name else []
    try:
        current = stack.enter_context(path.open("rb"))
    except FileNotFoundError:  # There is none in mid-rotation.
        if rotated := rotated_files(path):
            return rotated, None
        raise
    if later := set(rotated_files(path)).difference(earlier):
        with mapped(current) as data:
            first = first_record(data)
        earlier += [each for each in later if not first or last_record_of(each) < first.n]
        if not first:  # It has only just been created, and may be among those by now.
            return sorted(earlier), None
    return sorted(earlier), current


def _size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def _ranges(
    file: io.BufferedReader, size: float, wanted: IsWantedPart | None
) -> list[tuple[int, float]]:
    if wanted is None or not file.seekable():
        return [(0, size)]
    ranges: list[tuple[int, float]] = []
    for part in filter(wanted, parts_of(file)):
        start = ranges.pop()[0] if ranges and ranges[-1][1] == part.start else part.start
        ranges.append((start, min(part.end, size)))
    return ranges


def lines_in(
    file: io.BufferedReader,
    start: int = 0,
    end: float = math.inf,
    report: Callable[[int], object] | None = None,
) -> Iterator[bytes]:
    """Each line in UTF-8, whatever an editor did on saving: a BOM, other line endings, UTF-16."""
    if file.seekable():
        file.seek(start)
    encoding = "utf-8" if start else encoding_of(file.peek(4))
    is_utf_8 = encoding.startswith("utf-8")
    position, count = start + 3 * (encoding == "utf-8-sig"), 0
    text = io.TextIOWrapper(file, encoding, "surrogateescape" if is_utf_8 else "replace", "")
    try:
        while (position < end or not is_utf_8) and (line := _read_line(text)):
            position += len(line)
            if report and not count % 256:
                report(position)
            count += 1
            is_ended = line.endswith((b"\n", b"\r"))
            yield line.rstrip(b"\r\n") + b"\n" if b"\r" in line[-2:] else line
            if line is TOO_LONG or not is_ended:  # What a writer adds to it is not a new line.
                return
    finally:
        if not file.closed:
            text.detach()


def _read_line(text: io.TextIOWrapper) -> bytes:
    chunk = text.readline(_CHUNK)
    if len(chunk) < _CHUNK:
        return chunk.encode(errors="surrogateescape")
    chunks, size = [], 0
    while chunk:
        chunks.append(chunk.encode(errors="surrogateescape"))
        if (size := size + len(chunks[-1])) > MAX_LINE:
            return TOO_LONG
        chunk = "" if chunk.endswith(("\n", "\r")) else text.readline(_CHUNK)
    return b"".join(chunks)


def _tail(
    file: io.BufferedReader, start: int, path: Path, on_idle: Callable[[], object]
) -> Iterator[bytes]:
    while True:
        has_moved = not is_at(file, path) or os.fstat(file.fileno()).st_size < start
        file.seek(0, os.SEEK_END)  # This drops a buffered line that a writer may have taken back.
        file.seek(start)
        while (line := file.readline(MAX_LINE)).endswith(b"\n"):
            start += len(line)
            yield line.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n") + b"\n"
        if has_moved:
            return
        on_idle()
