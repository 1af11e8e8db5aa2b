"""Reads a log's files one line at a time."""

import contextlib
import hashlib
import io
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import attrs

from llmevents import Event, event_from_dict
from llmevents import events as ev
from llmevents.audit import records
from llmevents.audit.blanks import OUTLINE_TYPES
from llmevents.audit.pieces import Pieces
from llmevents.audit.records import END_TYPES, START_TYPES, AuditError, Record, StrPath
from llmevents.helpers import Filter, Where, encoding_of

Progress = Callable[[int, int], None]  # The arguments are the bytes read and the total.


@attrs.define
class Line:
    """A line that is not blank. One with no `record` is torn: a crash cut its write short."""

    file: Path
    number: int
    data: bytes
    record: Record | None = None
    pieces: Pieces | None = None  # These are its file's pieces, which its event may refer to.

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
            return event_from_dict(record.event)
        except ValueError as error:
            raise BadLine(self, str(error)) from None


class BadLine(AuditError):  # noqa: N818
    def __init__(self, line: Line, problem: str) -> None:
        super().__init__(line, problem)
        self.line = line
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.line.file}, line {self.line.number}: {self.problem}"


def refuse_damage(error: BadLine) -> None:
    raise error from None


OnDamage = Callable[[BadLine], None]  # If it returns, reading goes on with the next line.


def read(path: StrPath, *, where: Where = None) -> Iterator[Event]:
    """Yield a log's events as they were written, rotated files first, in bounded memory.

    Torn lines are skipped. The chain is not checked: `verify` does that. `where` chooses whole
    streams and runs by the metadata of their starts, as it does on `Bus.subscribe`.

    Raises:
        AuditError: A line is damaged, or is of a later version of the format.
    """
    wanted = None if where is None else Filter(where)
    for line in scan(path):
        if (event := line.event()) and (wanted is None or wanted.admits(event)):
            yield event


def refuse_pipe(path: StrPath) -> None:
    """Call this before scanning a log twice, since a pipe would be empty the second time."""
    if Path(path).is_fifo():
        raise AuditError(f"{path} is a pipe, and this reads the log twice: save it to a file")


def scan(
    path: StrPath, progress: Progress | None = None, on_damage: OnDamage = refuse_damage
) -> Iterator[Line]:
    """Yield each record, and adjacent torn lines as one. Any other line goes to `on_damage`."""
    file, pieces = None, Pieces()
    for line in scan_records(path, progress, on_damage):
        if line.file is not file:
            file, pieces = line.file, Pieces()
        if line.record and line.record.piece and not line.record.erased:
            pieces.add(line.record.n, line.data)
        line.pieces = pieces
        yield line


def scan_records(
    path: StrPath, progress: Progress | None = None, on_damage: OnDamage = refuse_damage
) -> Iterator[Line]:
    """As `scan`, for a caller that needs no `Line.event`. It keeps nothing that it has read."""
    torn: Line | None = None
    ended = True
    for line, ended in _lines(Path(path), progress):  # noqa: B007
        try:
            line.record = records.parse(line.data)
        except AuditError as error:
            on_damage(BadLine(line, str(error)))
            continue
        if line.record is None:
            if not records.may_be_torn(line.data):
                on_damage(BadLine(line, "it is not an audit record"))
                continue
            if torn:
                torn.data += b"\n" + line.data
            torn = torn or line
            continue
        if torn:
            digest = hashlib.sha256(torn.data + b"\n").hexdigest()
            if (line.record.open or {}).get("torn") != digest:
                on_damage(BadLine(torn, "it is not a whole record, and no crash accounts for it"))
            yield torn
            torn = None
        yield line
    if torn:
        if ended:
            on_damage(BadLine(torn, "it is not a whole record, and no crash accounts for it"))
        yield torn


def scan_under(
    path: StrPath,
    stream_id: str | None,
    progress: Progress | None = None,
    on_damage: OnDamage = refuse_damage,
) -> Iterator[Line]:
    """As `scan`, with only the events of one stream, or of one run and all that is under it."""
    under: set[str] = set()
    for line in scan(path, progress, on_damage):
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


def _lines(path: Path, progress: Progress | None) -> Iterator[tuple[Line, bool]]:
    """Each line, and whether it has a line ending."""
    with contextlib.ExitStack() as stack:
        path = path.resolve() if path.is_symlink() and path.is_file() else path
        rotated = records.rotated_files(path) if path.name else []
        # A crash in mid-rotation leaves no current file.
        current = None if rotated and not path.exists() else stack.enter_context(path.open("rb"))
        if current:
            rotated = _older_than(os.fstat(current.fileno()), records.rotated_files(path))
        paths = [*rotated, path] if current else rotated
        total, done = sum(each.stat().st_size for each in paths), 0
        for each in paths:
            with current if current and each is path else each.open("rb") as file:
                for number, text in enumerate(lines_in(file), 1):
                    data = text.removesuffix(b"\n")
                    done += len(data) + 1
                    if progress and number % 256 == 1:
                        progress(min(done, total), total)
                    if data.strip():
                        yield Line(each, number, data), text.endswith(b"\n")


def _older_than(current: os.stat_result, rotated: list[Path]) -> list[Path]:
    """A live log may have rotated since its current file was opened."""
    for index, path in enumerate(rotated):
        if os.path.samestat(current, path.stat()):
            return rotated[:index]
    return rotated


def lines_in(file: io.BufferedReader) -> Iterator[bytes]:
    """Each line in UTF-8, whatever an editor did on saving: a BOM, other line endings, UTF-16."""
    encoding = encoding_of(file.peek(4))
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    with io.TextIOWrapper(file, encoding, errors) as text:
        for line in text:
            yield line.encode(errors="surrogateescape")
            if not line.endswith("\n"):  # If a writer adds the rest, that is not a new line.
                return
