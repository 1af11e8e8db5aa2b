"""The saved form of a transcript, which docs/reference/transcript-format.md describes.

A turn is stored as its events, without deltas. Every request holds the whole history, so each is
stored as what it shares with an earlier one, and the rest. The file then grows with the
conversation, and not with its square.

Each event is a line, so a conversation can be saved by appending. The first line counts the lines
that are known to be on the disk. A file with fewer is damaged, and only a later one may be torn.
"""

import codecs
import json
import os
import tempfile
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

from llmevents.transcript.requests import shared_start
from llmevents.values import events as ev
from llmevents.values.errors import TranscriptError
from llmevents.values.jsonvalue import Json, encode, encoding_of
from llmevents.values.message import Message
from llmevents.values.request import Request
from llmevents.values.serialize import event_from_dict, message_from_dict, to_dict

FORMAT, VERSION = "llmevents-transcript", 1
_HEAD = f'{{"format":"{FORMAT}","version":{VERSION},"lines":'.encode()
_COUNT_WIDTH = 12  # The count is padded with spaces, so that it can be overwritten.
_REPEATED = ("system", "tools")  # These fields of a request are often long, and seldom change.


class RecentRequests:
    """The latest requests, among which a new one finds the one that it continues."""

    def __init__(self, earlier: Sequence[Request] = ()) -> None:
        self._count = len(earlier)
        self._recent = deque(enumerate(earlier), maxlen=16)

    def add(self, request: Request) -> tuple[int, Request, int] | None:
        """Return that request's number, the request, and how many messages the two begin with."""
        found = None
        for number, earlier in reversed(self._recent):
            if found and len(earlier.messages) <= found[2]:
                continue
            shared = shared_start(request.messages, earlier.messages)
            if not found or shared > found[2]:
                found = number, earlier, shared
        if found:
            request = sharing(request, found[1], found[2])
        self._recent.append((self._count, request))
        self._count += 1
        return found

    @property
    def latest(self) -> Request:
        """The request that was added last, made of the earlier one's objects where they agree."""
        return self._recent[-1][1]


def sharing(request: Request, earlier: Request, shared: int) -> Request:
    same = {n: getattr(earlier, n) for n in _REPEATED if getattr(earlier, n) == getattr(request, n)}
    messages = (*earlier.messages[:shared], *request.messages[shared:])
    return attrs.evolve(request, messages=messages, **same)


class TranscriptFile:
    """One file, and what is needed to append to it.

    Attributes:
        identity: The file as it was last read or written.
        turns: The number of turns in it.
        is_appendable: It is just as this class writes it, and holds all that it was given.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.identity: tuple[int, ...] | None = None
        self.turns = self._lines = 0
        self.is_appendable = False
        self._recent = RecentRequests()
        self._unwritten: list[bytes] = []

    def has_changed(self) -> bool:
        """Whether there is content that this has neither read nor written."""
        return (
            self.path.exists() and bool((now := _identity(self.path))[2]) and now != self.identity
        )

    def read(self) -> tuple[list[Message], list[list[ev.Event]]]:
        """Return the system messages, and the events of each turn."""
        path, self.identity = self.path, _identity(self.path)
        data = path.read_bytes()
        try:  # A torn last line may end in mid-character.
            lines = codecs.getincrementaldecoder(encoding_of(data))().decode(data).split("\n")
            head = json.loads(lines[0])
        except (ValueError, RecursionError) as error:
            raise TranscriptError(
                f"{path} is damaged, or is no saved transcript: {error}"
            ) from None
        if not isinstance(head, dict) or head.get("format") != FORMAT:
            raise TranscriptError(f"{path} is not a saved transcript")
        if head.get("version") != VERSION:
            version = f"{head.get('version')!r:.20}"
            raise TranscriptError(f"{path} is in version {version}: upgrade llmevents to read it")
        requests: list[Request] = []
        turns: dict[int, list[ev.Event]] = {}
        number = self._lines = 1
        try:
            system = list(map(message_from_dict, head["system"]))
            for number, line in enumerate(lines[1:], 2):
                if line.strip() and (number < len(lines) or self._lines < head["lines"]):
                    self._lines += 1
                    if (stored := json.loads(line))["type"] in ev.EVENT_CLASSES:
                        turns.setdefault(stored["turn"], []).append(_event(stored, requests))
            if self._lines < head["lines"]:
                raise ValueError(f"it has {self._lines} of its {head['lines']} lines")
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise TranscriptError(f"{path} is damaged at line {number}: {problem}") from None
        self._recent, self.turns = RecentRequests(requests), len(turns)
        is_as_written = data.startswith(_head(head["lines"])) and data.endswith(b"\n")
        self.is_appendable = is_as_written and list(turns) == list(range(len(turns)))
        return system, list(turns.values())

    def write(self, system: Sequence[Message], turns: Sequence[Sequence[ev.Event]]) -> None:
        self.is_appendable, self._recent, self._unwritten = False, RecentRequests(), []
        lines = [self._line(n, event) for n, events in enumerate(turns) for event in events]
        self.turns, self._lines = len(turns), len(lines) + 1
        rest_of_head = b',"system":' + encode(list(map(to_dict, system)), keep_halves=True) + b"}\n"
        _replace(self.path, b"".join([_head(self._lines), rest_of_head, *lines]))
        self.identity, self.is_appendable = _identity(self.path), True

    def append(self, turn: int, event: ev.Event, *, sync: bool) -> None:
        """The line outlives the process at once. With `sync`, it also outlives the machine."""
        self._unwritten.append(self._line(turn, event))
        self.turns = max(self.turns, turn + 1)
        if isinstance(event, ev.TextStart | ev.ThinkingStart):
            return  # Without its end, it would load as a block that has lost its text.
        lines, self._unwritten, self.is_appendable = self._unwritten, [], False
        try:
            with open(self.path, "r+b") as file:
                file.seek(0, os.SEEK_END)
                file.write(b"".join(lines))
                self._lines += len(lines)
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
                    file.seek(0)
                    file.write(_head(self._lines))
        finally:
            self.identity = _identity(self.path)
        self.is_appendable = True

    def _line(self, turn: int, event: ev.Event) -> bytes:
        more: Json = {"turn": turn}
        request = event.request if isinstance(event, ev.MessageStart) else None
        if request and (found := self._recent.add(request)):
            number, earlier, shared = found
            same = [name for name in _REPEATED if getattr(earlier, name) == getattr(request, name)]
            emptied: dict[str, Any] = {name: None if name == "system" else () for name in same}
            rest = attrs.evolve(request, messages=request.messages[shared:], **emptied)
            assert isinstance(event, ev.MessageStart)
            event = attrs.evolve(event, request=rest)
            more["shares"] = {"request": number, "messages": shared, "fields": same}
        return encode(to_dict(event) | more, keep_halves=True) + b"\n"


def _head(lines: int) -> bytes:
    return _HEAD + f"{lines:<{_COUNT_WIDTH}}".encode()


def _identity(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _event(stored: Json, requests: list[Request]) -> ev.Event:
    event = event_from_dict(stored)
    if not (isinstance(event, ev.MessageStart) and (request := event.request)):
        return event
    if shares := stored.get("shares"):
        number, count = shares["request"], shares["messages"]
        if not (0 <= number < len(requests) and 0 <= count <= len(requests[number].messages)):
            raise ValueError("a request shares messages that the file does not hold")
        earlier = requests[number]
        same = {name: getattr(earlier, name) for name in _REPEATED if name in shares["fields"]}
        request = attrs.evolve(
            request, messages=earlier.messages[:count] + request.messages, **same
        )
    requests.append(request)
    return attrs.evolve(event, request=request)


def _replace(path: Path, data: bytes) -> None:
    """Write a file so that a crash leaves either the old one or the new one, with mode 0600."""
    handle, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(handle, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(handle)
        os.replace(name, path)
    finally:
        Path(name).unlink(missing_ok=True)
