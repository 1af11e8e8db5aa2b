"""A syrupy extension that freezes an event sequence: one file a test, one line an event."""

import dataclasses
import json
from collections.abc import Iterable
from typing import Any, Self

from llmevents import events as ev
from llmevents import to_dict
from llmevents.helpers import generated_id, needs
from llmevents.testing.recorder import EventRecorder

with needs("syrupy", "llmevents.testing.snapshots"):
    from syrupy.assertion import SnapshotAssertion
    from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode

__all__ = ["EventsExtension", "MergedEventsExtension"]

# These change from run to run. A test's server, for one, has a new port each time.
_VARYING = ("stream_id", "time", "delay", "request_id", "retry_after", "server")
_ALWAYS_LEFT_OUT = ("type", "seq", *_VARYING)
_CHUNKING_COUNTS = ("frames", "bytes", "comments", "tool_fragments", "finish_frames")
_USERS_OWN = ("arguments", "data", "metadata", "provider_data", "extra_body", "parameters")
_WORTH_SHOWING_ZERO = ("block", "index", "parent_tool")
_WORTH_SHOWING_FALSE = ("complete", "tool_arguments_valid")


class EventsExtension(SingleFileSnapshotExtension):
    """Takes a list of events, or an `EventRecorder`. Times, servers and new ids are left out."""

    file_extension = "txt"
    _write_mode = WriteMode.TEXT
    _merge_deltas = False

    def serialize(self, data: Any, **_: Any) -> str:
        events = data.events if isinstance(data, EventRecorder) else list(data)
        return describe(events, merge_deltas=self._merge_deltas)


class MergedEventsExtension(EventsExtension):
    """Also merges each block's deltas, so that a snapshot survives re-chunking."""

    _merge_deltas = True


class SharedAssertion(SnapshotAssertion):
    """One of the two fixtures of a test, each of which numbers its snapshots from 0.

    The first to use a number or a name keeps the plain file name. If the other then has a different
    snapshot under it, that gets a suffix. So a test that never collides keeps its file names.
    """

    suffix: str
    taken: dict[object, tuple[str, str]]

    @classmethod
    def beside(
        cls, snapshot: SnapshotAssertion, taken: dict[object, tuple[str, str]], *, merged: bool
    ) -> Self:
        """`taken` is shared by the fixtures of one test."""
        given = snapshot.use_extension(MergedEventsExtension if merged else EventsExtension)
        self = cls(**{f.name: getattr(given, f.name) for f in dataclasses.fields(given) if f.init})
        self.suffix, self.taken = "merged" if merged else "exact", taken
        return self

    def with_defaults(self, **options: Any) -> SnapshotAssertion:
        copy = super().with_defaults(**options)
        assert isinstance(copy, SharedAssertion)
        copy.suffix, copy.taken = self.suffix, self.taken
        return copy

    def __eq__(self, other: Any) -> bool:
        if not isinstance(self.extension, EventsExtension):
            return super().__eq__(other)
        events = other if isinstance(other, EventRecorder) else list(other)
        text = str(self.extension.serialize(events))
        owner, theirs = self.taken.setdefault(self.index, (self.suffix, text))
        if owner != self.suffix and theirs != text:
            self(name=f"{self.index}.{self.suffix}")
        return super().__eq__(events)


def describe(events: list[ev.Event], *, merge_deltas: bool = False) -> str:
    if not all(isinstance(event, ev.Event) for event in events):
        raise TypeError("this snapshot takes a list of events, or an EventRecorder")
    streams = list(dict.fromkeys(event.stream_id for event in events))
    left_out = _ALWAYS_LEFT_OUT + _CHUNKING_COUNTS * merge_deltas
    lines = []
    for stream_id, record in _records(events, merge_deltas):
        prefix = f"[{streams.index(stream_id)}] " if len(streams) > 1 else ""
        if parent := record.get("parent_id"):
            record["parent_id"] = f"[{streams.index(parent)}]" if parent in streams else "[parent]"
        lines.append(f"{prefix}{record['type']} {_fields(record, left_out)}".rstrip() + "\n")
    text = "".join(lines)
    for event in events:
        if isinstance(event, ev.ToolCallStart):
            text = text.replace(generated_id(event.stream_id, event.block), f"<id {event.block}>")
    return text


def _records(events: Iterable[ev.Event], merge_deltas: bool) -> list[tuple[str, dict[str, Any]]]:
    records = []
    growing: dict[tuple[str, int], dict[str, Any]] = {}
    for event in events:
        record = to_dict(event)
        if isinstance(event, ev.End):
            growing = {key: held for key, held in growing.items() if key[0] != event.stream_id}
        if isinstance(event, ev.MessageEnd):
            record = _ending(record)
        if merge_deltas and isinstance(event, ev.Delta | ev.ToolRunProgress):
            place = event.block if isinstance(event, ev.Delta) else event.index
            first = growing.setdefault((event.stream_id, place), record)
            if first is not record:
                first["delta"] += event.delta
                continue
        records.append((event.stream_id, record))
    return records


def _ending(record: dict[str, Any]) -> dict[str, Any]:
    """The parts have been shown already, but for their provider data."""
    message = record.pop("message")
    data = {
        str(n): p["provider_data"] for n, p in enumerate(message["parts"]) if p["provider_data"]
    }
    if message["provider_data"]:
        data["message"] = message["provider_data"]
    shown = {key: message[key] for key in ("stop_reason", "raw_stop_reason", "error", "usage")}
    return shown | {"provider_data": data} | record


def _fields(record: dict[str, Any], left_out: tuple[str, ...]) -> str:
    shown = []
    for name, value in record.items():
        plain = value in (None, "", [], {}) or value is False or (name, value) == ("attempts", 1)
        noise = plain or (
            name not in _WORTH_SHOWING_ZERO and value == 0 and not name.endswith("_tokens")
        )
        if name in _WORTH_SHOWING_FALSE:
            noise = value is True and name != "complete"
        if not (noise or name in left_out) and (text := _value(name, value, left_out)) != "()":
            shown.append(f"{name}={text}")
    return " ".join(shown)


def _value(name: str, value: Any, left_out: tuple[str, ...]) -> str:
    if name not in _USERS_OWN and isinstance(value, dict):
        return f"({_fields(value, left_out)})"
    if isinstance(value, list):
        return f"[{', '.join(_value(name, item, left_out) for item in value)}]"
    text = json.dumps(value, ensure_ascii=False)
    return "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text)
