"""Reads a log one record at a time."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import attrs

from llmevents import Event, event_from_dict
from llmevents import events as ev
from llmevents.audit import records
from llmevents.audit.blanks import OUTLINE_TYPES
from llmevents.audit.hidden_tags import known_from
from llmevents.audit.lines import TOO_LONG, IsWantedPart, Progress, Stretch, lines_in, stretches_of
from llmevents.audit.parts import Part
from llmevents.audit.pieces import Pieces
from llmevents.audit.records import END_TYPES, MAX_LINE, START_TYPES, AuditError, Record, StrPath
from llmevents.helpers import Filter, Where

_MOST_TORN = 1000  # Each of some adjacent torn lines takes a crash, so more than this are damage.


@attrs.define
class Line:
    """A line that is not blank. One with no `record` is torn: a crash cut its write short."""

    file: Path
    number: int
    data: bytes
    record: Record | None = None
    pieces: Pieces | None = None  # These are its file's pieces, which its event may refer to.
    offset: int = 0  # If only some parts are being read, `number` counts from this byte.

    @property
    def is_erased(self) -> bool:
        return bool(self.record and self.record.erased)

    def event(self) -> Event | None:
        """The event, with its whole request.

        It is `None` for other records, for a type of event that a later release added, and for
        an erased event that is not in `OUTLINE_TYPES`, such as a delta.
        """
        record = self.record
        if record is None or record.event is None:
            return None
        if str(record.event.get("type")) not in (
            OUTLINE_TYPES if record.erased else ev.EVENT_CLASSES
        ):
            return None
        try:
            if record.shared:
                return (self.pieces or Pieces()).whole_event(record)
            try:
                return event_from_dict(record.event)
            except RecursionError:
                return event_from_dict(records.readable(record.event))
        except ValueError as error:
            raise BadLine(self, str(error)) from None


class BadLine(AuditError):  # noqa: N818
    def __init__(self, line: Line, problem: str) -> None:
        super().__init__(line, problem)
        self.line = line
        self.problem = problem

    def __str__(self) -> str:
        after = f" after byte {self.line.offset}" if self.line.offset else ""
        return f"{self.line.file}, line {self.line.number}{after}: {self.problem}"


def refuse_damage(error: BadLine) -> None:
    raise error from None


def ignore_damage(error: BadLine) -> None:
    """Go on with the next line."""


OnDamage = Callable[[BadLine], None]  # If it returns, reading goes on with the next line.


def read(path: StrPath, *, where: Where = None) -> Iterator[Event]:
    """Yield a log's events as they were written, rotated files first, in bounded memory.

    Torn lines are skipped. The chain is not checked: `verify` does that. `where` chooses whole
    streams and runs by the metadata of their starts, as it does on `Bus.subscribe`.

    Raises:
        AuditError: A line is damaged, or is of a later version of the format.
    """
    wanted = None if where is None else Filter(where)
    known = known_from(where)
    for line in scan(path):
        known.restore((line.record and line.record.event) or {})
        if (event := line.event()) and (wanted is None or wanted.admits(event)):
            yield event


def refuse_pipe(path: StrPath) -> None:
    """Call this before scanning a log twice, since a pipe would be empty the second time."""
    if Path(path).is_fifo():
        raise AuditError(f"{path} is a pipe, and this reads the log twice: save it to a file")


def scan(
    path: StrPath,
    progress: Progress | None = None,
    on_damage: OnDamage = refuse_damage,
    wanted: IsWantedPart | None = None,
) -> Iterator[Line]:
    """Yield each record, and adjacent torn lines as one. Any other line goes to `on_damage`."""
    return _with_pieces(scan_records(path, progress, on_damage, wanted))


def scan_records(
    path: StrPath,
    progress: Progress | None = None,
    on_damage: OnDamage = refuse_damage,
    wanted: IsWantedPart | None = None,
) -> Iterator[Line]:
    """As `scan`, for a caller that needs no `Line.event`. It keeps no pieces."""
    return _records(stretches_of(Path(path), progress, wanted), on_damage)


def scan_after(path: StrPath, number: int, on_damage: OnDamage = refuse_damage) -> Iterator[Line]:
    """The records that come after the one with this number."""
    lines = scan_records(path, None, on_damage, lambda part: part.last > number)
    return (line for line in lines if line.record and line.record.n > number)


def scan_file(path: Path) -> Iterator[Line]:
    """The records of one file, even if it has rotated files."""
    with path.open("rb") as file:
        yield from _records([Stretch(path, 0, lines_in(file))], refuse_damage)


def follow(
    path: Path, on_idle: Callable[[], object], on_damage: OnDamage, wanted: IsWantedPart | None
) -> Iterator[Line]:
    """As `scan`, but it never ends. `on_idle` is called whenever there is nothing more."""
    last = -1

    def is_unread(part: Part) -> bool:
        return part.last >= last

    while True:
        stretches = stretches_of(path, None, wanted if last < 0 else is_unread, on_idle)
        for line in _with_pieces(_records(stretches, on_damage)):
            if line.record and line.record.n > last:
                last = line.record.n
                yield line
        on_idle()


def _with_pieces(lines: Iterable[Line]) -> Iterator[Line]:
    file, pieces = None, Pieces()
    for line in lines:
        if line.file is not file:
            file, pieces = line.file, Pieces()
        if line.record and line.record.piece and not line.record.erased:
            pieces.add(line.record.n, line.data)
        line.pieces = pieces
        yield line


def _records(stretches: Iterable[Stretch], on_damage: OnDamage) -> Iterator[Line]:
    torn: list[Line] = []
    text = b""
    for stretch in stretches:
        expander = records.Expander()
        for number, text in enumerate(stretch.lines, 1):
            if text.isspace():
                continue
            line = Line(stretch.file, number, text.removesuffix(b"\n"), offset=stretch.offset)
            try:
                record = line.record = records.parse(line.data)
            except AuditError as error:
                on_damage(BadLine(line, str(error)))
                continue
            if text is TOO_LONG:
                on_damage(BadLine(line, f"it is longer than the limit of {MAX_LINE >> 20} MiB"))
            elif record is None and len(torn) < _MOST_TORN and records.may_be_torn(line.data):
                torn.append(line)
            elif record is None:
                on_damage(BadLine(line, "it is not an audit record"))
            elif not expander.add(record):
                on_damage(BadLine(line, "it continues a delta that is missing"))
            else:
                if torn:
                    yield _as_one(torn, (record.open or {}).get("torn"), on_damage)
                    torn = []
                yield line
    if torn:
        yield _as_one(torn, None, on_damage if text.endswith(b"\n") else ignore_damage)


def _as_one(torn: list[Line], digest: object, on_damage: OnDamage) -> Line:
    line = attrs.evolve(torn[0], data=b"\n".join(each.data for each in torn))
    if digest != hashlib.sha256(line.data + b"\n").hexdigest():
        on_damage(BadLine(line, "it is not a whole record, and no crash accounts for it"))
    return line


def lines_under(stream_id: str | None, lines: Iterable[Line]) -> Iterator[Line]:
    """Of the events, keep only those of one stream, or of one run and all that is under it."""
    under: set[str] = set()
    for line in lines:
        event = line.record.event if line.record else None
        if event is None or stream_id in (None, event.get("stream_id")):
            yield line
            continue
        id, parent = str(event.get("stream_id")), event.get("parent_id")
        if event.get("type") in START_TYPES:
            under.discard(id)  # The id may have been used before.
            if isinstance(parent, str) and (parent == stream_id or parent in under):
                under.add(id)
        if id in under:
            yield line
        if event.get("type") in END_TYPES:
            under.discard(id)
