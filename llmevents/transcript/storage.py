"""The saved form of a transcript, which docs/transcript.md describes.

A turn is stored as its events, without deltas. Every request holds the whole history, so each is
stored as what it shares with an earlier one, and the rest. The file then grows with the
conversation, and not with its square.
"""

import json
import os
import tempfile
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import attrs

from llmevents.transcript.requests import shared_start
from llmevents.values import events as ev
from llmevents.values.errors import TranscriptError
from llmevents.values.jsonvalue import Json, encode
from llmevents.values.message import Message
from llmevents.values.request import Request
from llmevents.values.serialize import event_from_dict, message_from_dict, to_dict

FORMAT, VERSION = "llmevents-transcript", 1
_REPEATED = ("system", "tools")  # These fields of a request are often long, and seldom change.


class RecentRequests:
    """The latest requests, among which a new one finds the one that it continues."""

    def __init__(self) -> None:
        self._count = 0
        self._recent: deque[tuple[int, Request]] = deque(maxlen=16)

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


def dump(system: Sequence[Message], turns: Iterable[Sequence[ev.Event]]) -> bytes:
    recent = RecentRequests()

    def stored(event: ev.Event) -> Json:
        if not (isinstance(event, ev.MessageStart) and (request := event.request)):
            return to_dict(event)
        if not (found := recent.add(request)):
            return to_dict(event)
        number, earlier, shared = found
        same = [name for name in _REPEATED if getattr(earlier, name) == getattr(request, name)]
        emptied: dict[str, Any] = {name: None if name == "system" else () for name in same}
        rest = attrs.evolve(request, messages=request.messages[shared:], **emptied)
        shares = {"request": number, "messages": shared, "fields": same}
        return to_dict(attrs.evolve(event, request=rest)) | {"shares": shares}

    saved = [{"count": len(events), "events": list(map(stored, events))} for events in turns]
    head = {"format": FORMAT, "version": VERSION, "system": list(map(to_dict, system))}
    return encode(head | {"turns": saved}, keep_halves=True) + b"\n"


def read(path: Path) -> tuple[list[Message], list[list[ev.Event]]]:
    """Return the system messages, and the events of each turn."""
    try:
        data = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise TranscriptError(f"{path} is damaged, or is no saved transcript: {error}") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise TranscriptError(f"{path} is not a saved transcript")
    if data.get("version") != VERSION:
        version = f"{data.get('version')!r:.20}"
        raise TranscriptError(f"{path} is in version {version}: upgrade llmevents to read it")
    requests: list[Request] = []
    turns: list[list[ev.Event]] = []
    try:
        system = list(map(message_from_dict, data["system"]))
        for turn in data["turns"]:
            if len(turn["events"]) != turn["count"]:
                raise ValueError("events have been added or removed")
            known = (each for each in turn["events"] if each["type"] in ev.EVENT_CLASSES)
            turns.append([_event(stored, requests) for stored in known])
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise TranscriptError(f"{path} is damaged at turn {len(turns) + 1}: {problem}") from None
    return system, turns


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


def replace(path: Path, data: bytes) -> None:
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
