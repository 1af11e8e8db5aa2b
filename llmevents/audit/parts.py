"""Finds a file's parts without reading them.

A *part* is a stretch of a file whose records need nothing from before it. One begins with each
file, erasure and prune, and with the first call of each later day. Every full record names its
part's first record, and the days on which the calls that the part has seen so far began. So the
last record describes the last part, and a binary search finds where the part before it ends.
"""

import bisect
import codecs
import contextlib
import io
import itertools
import math
import mmap
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import attrs

from llmevents.audit import records
from llmevents.audit.files import last_record_of, rotated_files
from llmevents.audit.records import MAX_LINE, AuditError, Erasure, Record, Sealer, ShortRecord

DAY = 86400
_NUMBER = re.compile(rb'\n\{"v":\d+,"n":(\d+),')
_ANY_KEY = Sealer(None, ignores_macs=True)


@attrs.frozen
class Part:
    """The bytes from `start` to `end`. Nothing is known of one whose `first` is `None`.

    Attributes:
        first: The number of its first record.
        last: The number of its last record.
        days: The first and last days on which its calls began, counted from the epoch.
    """

    start: int
    end: int
    first: int | None = None
    last: float = math.inf
    days: tuple[int, ...] = ()

    def has_days(self, first: float, last: float) -> bool:
        if self.first is None:
            return True
        return bool(self.days) and self.days[0] <= last and first <= self.days[-1]


def day_of(time: object) -> int:
    return int(time // DAY) if isinstance(time, int | float) and abs(time) < 2**53 else 0


@contextlib.contextmanager
def mapped(file: io.IOBase) -> Iterator["mmap.mmap | bytes"]:
    if not os.fstat(file.fileno()).st_size:
        yield b""
        return
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        yield data


def lines_backwards(data: "mmap.mmap | bytes", end: int) -> Iterator[bytes]:
    """The lines before `end`, last first. After a final line ending comes an empty one."""
    while end >= 0:
        start = data.rfind(b"\n", max(0, end - MAX_LINE - 1), end) + 1
        if end - start > MAX_LINE:
            yield b"too long"
            return
        line = data[start:end].removesuffix(b"\r")
        yield line if start else line.removeprefix(codecs.BOM_UTF8)
        end = start - 1


def parts_of(file: io.IOBase) -> list[Part]:
    with mapped(file) as data:
        return list(_backwards(data))[::-1]


def last_part(data: "mmap.mmap | bytes") -> Part:
    return next(_backwards(data), Part(0, 0))


def _backwards(data: "mmap.mmap | bytes") -> Iterator[Part]:
    def number_from(offset: int) -> int:
        found = _NUMBER.search(data, offset, end)
        return int(found[1]) if found else sys.maxsize

    end = len(data)
    while end:
        record, last = _last_full_record(data, end)
        if not (record and record.part):
            yield Part(0, end)
            return
        first, *days = record.part
        start = 0
        if first > (opening.n if (opening := first_record(data)) else 0):
            found = _NUMBER.search(data, bisect.bisect_left(range(end), first, key=number_from))
            start = found.start() + 1 if found and found.start() + 1 < end else 0
        yield Part(start, end, first, last, tuple(days))
        end = start


def _last_full_record(data: "mmap.mmap | bytes", end: int) -> tuple[Record | None, int]:
    """Also return the number of the last record, which may be a short one."""
    short = 0
    for place, line in enumerate(lines_backwards(data, end)):
        if line.startswith(records.SHORT):
            short += line.endswith(b'"]}')
        elif record := _parsed(line):
            return record if _ANY_KEY.is_sealed(line, record) else None, record.n + short
        elif place:
            break
    return None, 0


def first_record(data: "mmap.mmap | bytes", start: int = 0) -> Record | None:
    """The first full record from `start` on, which a few torn lines may precede."""
    for _ in range(8):
        end = data.find(b"\n", start, start + MAX_LINE)
        end = len(data) if end < 0 else end
        if end - start > MAX_LINE:
            break
        record = _parsed(data[start:end].removeprefix(codecs.BOM_UTF8))
        if record and not isinstance(record, ShortRecord):
            return record
        start = end + 1
    return None


def _parsed(line: bytes) -> Record | None:
    try:
        return records.parse(line)
    except AuditError:  # Reading the line will report it.
        return None


def erasures_after(log: Path, number: int) -> list[Erasure]:
    """The erasures after a record, each of which begins a part."""
    found: list[Erasure] = []
    for path in [log, *(f for f in rotated_files(log)[::-1] if last_record_of(f) > number)]:
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file, mapped(file) as data:
            for part in _backwards(data):
                if part.first is None or part.first <= number:
                    break
                if (record := first_record(data, part.start)) and record.erasure:
                    found.append(record.erasure)
    return found[::-1]


def parts_of_log(log: Path) -> list[Part]:
    found: list[Part] = []
    for path in [*rotated_files(log), log]:
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            found += parts_of(file)
    return found


def choose_parts(parts: list[Part], since: float, until: float) -> Callable[[Part], bool]:
    """Return a test for the parts that hold any of the calls that began in a period.

    Those may also hold the ends of earlier calls, which would pass for calls of the period if
    their starts were not read too.
    """
    first, last = (time if math.isinf(time) else time // DAY for time in (since, until - 0.001))
    first = min([first, *(p.days[0] for p in parts if p.days and p.has_days(first, last))])
    return lambda part: part.has_days(first, last)


def are_consecutive(parts: list[Part]) -> bool:
    """Whether all are known and none is missing, other than what a prune takes from the start."""
    pairs = itertools.pairwise(parts[1:] if parts and parts[0].first == parts[0].last else parts)
    return all(part.first is not None for part in parts) and all(
        part.first == before.last + 1 for before, part in pairs
    )


def begins_before(parts: list[Part], moment: float) -> bool:
    """Whether nothing that is missing from the start of a log can be from this time on."""
    is_whole = bool(parts) and parts[0].first == 0 and parts[0].last > 0
    first_day = next((part.days[-1] for part in parts if part.days), math.inf)
    return is_whole or (first_day + 1) * DAY <= moment
