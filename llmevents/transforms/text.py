"""`Transform`, which sees only text, and the stage that keeps the grammar around it.

The stage feeds each block's deltas to a transform of its own, and makes deltas of what comes back.
The block's end and the final message are then made from those deltas, so all three agree.

A text block may not be empty, so its start waits for the first output. If none comes, the block is
left out, later blocks move down, and its citations become the reply's `sources`.
"""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import attrs

from llmevents import events as ev
from llmevents.bus.pipeline import Report, Stage, Step
from llmevents.grammar.ending import with_cancellation
from llmevents.grammar.fold import Fold
from llmevents.jsonvalue import fix_surrogates
from llmevents.message import Part, Text, Thinking
from llmevents.outcome import ErrorInfo, ErrorKind

Output = str | Iterable[str]


class Transform(Step):
    """The base class for your own transform of the answer's text. Override `feed`.

    Each text block gets a `copy.deepcopy` of the instance, so attributes can hold text back. If a
    method raises, the block shows nothing more, and this subscriber is told that the reply failed.
    """

    def feed(self, text: str) -> Output:
        """Take the next piece of text. Return the text to deliver now, or a list of deltas."""
        return text

    def flush(self) -> Output:
        """The block has ended, whole or not. Return whatever is left to deliver."""
        return ""

    def _stages(self) -> list[Stage]:
        return [TextStage(lambda: copy.deepcopy(self))]


class TextStage(Stage):
    """Applies a transform to each block.

    Args:
        new_transform: Makes the transform for one block.
        is_redacting: Also transform thinking and tools' output. Never flush text that was cut off,
            since it may end in the beginning of a secret.
    """

    def __init__(
        self, new_transform: Callable[[], Transform], *, is_redacting: bool = False
    ) -> None:
        self._new_transform = new_transform
        self._is_redacting = is_redacting
        self._replies: dict[str, _Reply] = {}
        self._outputs: dict[tuple[str, int], _Guarded] = {}  # Each open tool run has one.

    def push(self, event: ev.Event, report: Report) -> list[ev.Event]:
        if isinstance(event, ev.RunEvent):
            return self._push_output(event, report) if self._is_redacting else [event]
        if isinstance(event, ev.MessageStart):
            self._replies[event.stream_id] = _Reply(self._new_transform, self._is_redacting)
        reply = self._replies[event.stream_id]
        if isinstance(event, ev.MessageEnd):
            del self._replies[event.stream_id]
        return reply.push(event, report)

    def _push_output(self, event: ev.RunEvent, report: Report) -> list[ev.Event]:
        if not isinstance(event, ev.ToolRunProgress | ev.ToolRunEnd):
            return [event]
        key, at = (event.stream_id, event.index), (event.stream_id, event.seq, event.time)
        output = self._outputs.setdefault(key, _Guarded(self._new_transform))
        if isinstance(event, ev.ToolRunProgress):
            return [attrs.evolve(event, delta=text) for text in output.feed(event.delta, report)]
        del self._outputs[key]
        rest = [] if event.outcome == "cancelled" else output.flush(report)
        return [*(ev.ToolRunProgress(*at, event.index, text) for text in rest), event]


@attrs.define
class _Guarded:
    """One block's transform. After an error it gives nothing more."""

    new_transform: Callable[[], Transform]
    transform: Transform | None = None
    error: str | None = None

    def feed(self, text: str, report: Report) -> list[str]:
        return self._call(lambda transform: transform.feed(text), report)

    def flush(self, report: Report) -> list[str]:
        return self._call(lambda transform: transform.flush(), report)

    def _call(self, method: Callable[[Transform], Output], report: Report) -> list[str]:
        if self.error:
            return []
        try:
            if self.transform is None:
                self.transform = self.new_transform()
            output = method(self.transform)
            pieces: list[Any] = [output]
            if isinstance(output, Iterable) and not isinstance(output, str):
                pieces = list(output)
            if not all(isinstance(piece, str) for piece in pieces):
                raise TypeError("a transform returns a string, or a list of strings")
            return [fix_surrogates(piece) for piece in pieces if piece]
        except Exception as error:
            self.error = type(error).__name__  # Its message may quote what was to be hidden.
            report(error)
            return []


@attrs.define
class _Prose:
    """The open text or thinking block.

    Attributes:
        waiting: Its start and its citations, until it has some output.
        fed: The number of characters that its deltas have had.
        end: Its end, while that waits for the next event to show whether the reply was cut there.
    """

    start: ev.TextStart | ev.ThinkingStart
    transform: _Guarded
    waiting: list[ev.Event]
    fed: int = 0
    end: ev.TextEnd | ev.ThinkingEnd | None = None


class _Reply:
    """The transformed copy of one stream."""

    def __init__(self, new_transform: Callable[[], Transform], is_redacting: bool) -> None:
        self._new_transform = new_transform
        self._is_redacting = is_redacting
        self._fold = Fold()
        self._numbers: dict[int, int] = {}  # This maps a block's number to its new number.
        self._prose: _Prose | None = None
        self._error: str | None = None
        self._made: list[ev.Event] = []

    def push(self, event: ev.Event, report: Report) -> list[ev.Event]:
        self._made, prose = [], self._prose
        if prose and prose.end and not isinstance(event, ev.RawFrame | ev.CitationAdded):
            is_cut = isinstance(event, ev.MessageEnd) and not event.message.complete
            self._end_prose(prose, prose.end, report, is_cut=is_cut)
            prose = None
        is_own = prose and getattr(event, "block", None) == prose.start.block
        if isinstance(event, ev.TextStart) or (
            self._is_redacting and isinstance(event, ev.ThinkingStart)
        ):
            self._prose = _Prose(event, _Guarded(self._new_transform), [event])
            if isinstance(event, ev.ThinkingStart):
                self._release_waiting(self._prose)
        elif prose and is_own:
            self._push_prose(prose, event, report)
        elif isinstance(event, ev.MessageEnd):
            self._end_reply(event)
        else:
            self._emit(event)
        return self._made

    def _push_prose(self, prose: _Prose, event: ev.Event, report: Report) -> None:
        if isinstance(event, ev.TextDelta | ev.ThinkingDelta):
            prose.fed += len(event.delta)
            self._write(prose, event, prose.transform.feed(event.delta, report))
        elif isinstance(event, ev.TextEnd | ev.ThinkingEnd):
            if missed := event.text[prose.fed :]:  # The deltas' signal may have been muted.
                self._write(prose, event, prose.transform.feed(missed, report))
            # A block that the token limit has cut is complete on the wire.
            if self._is_redacting and event.complete:
                prose.end = event
            else:
                self._end_prose(prose, event, report, is_cut=not event.complete)
        elif prose.waiting:
            prose.waiting.append(event)
        else:
            self._emit(event)

    def _write(self, prose: _Prose, cause: ev.Event, pieces: list[str]) -> None:
        kind = ev.TextDelta if isinstance(prose.start, ev.TextStart) else ev.ThinkingDelta
        for piece in pieces:
            self._release_waiting(prose)
            self._emit(kind(cause.stream_id, cause.seq, cause.time, prose.start.block, piece))

    def _release_waiting(self, prose: _Prose) -> None:
        while prose.waiting:
            self._emit(prose.waiting.pop(0))

    def _end_prose(
        self, prose: _Prose, end: ev.TextEnd | ev.ThinkingEnd, report: Report, *, is_cut: bool
    ) -> None:
        if not (is_cut and self._is_redacting):
            self._write(prose, end, prose.transform.flush(report))
        self._prose, self._error = None, self._error or prose.transform.error
        if end.block in self._numbers:
            part = self._fold.part(self._numbers[end.block])
            assert isinstance(part, Text | Thinking)
            complete = end.complete and not prose.transform.error
            self._emit(attrs.evolve(end, text=part.text, complete=complete))
        for citation in prose.waiting[1:]:
            self._emit(citation)

    def _end_reply(self, end: ev.MessageEnd) -> None:
        told, originals = self._fold.message(), end.message.parts
        parts: list[Part] = [
            attrs.evolve(final, text=part.text)
            if isinstance(final, Text | Thinking) and isinstance(part, Text | Thinking)
            else final
            for final, part in zip((originals[n] for n in self._numbers), told.parts, strict=True)
        ]
        end = attrs.evolve(
            end, message=attrs.evolve(end.message, parts=parts, sources=told.sources)
        )
        if self._error and not end.message.error:
            detail = f"a transform raised {self._error}"
            end = with_cancellation(end, ErrorInfo(ErrorKind.SUBSCRIBER, detail))
        self._made.append(end)

    def _emit(self, event: Any) -> None:
        if isinstance(event, ev.TextStart | ev.ThinkingStart | ev.ToolCallStart | ev.PartAdded):
            self._numbers[event.block] = len(self._numbers)
        block = getattr(event, "block", None)
        if block is not None and self._numbers.get(block) != block:
            event = attrs.evolve(event, block=self._numbers.get(block))
        self._fold.add(event)
        self._made.append(event)
