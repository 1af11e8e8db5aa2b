"""`Transform`, which sees only text, and the stage that keeps the grammar around it.

The stage feeds each block's deltas to a transform, and makes deltas of what comes back. A block's
end waits for the next event, which shows whether the text goes on, is whole, or was cut off there.
"""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import attrs

from llmevents import ErrorInfo, ErrorKind, Stage, StopReason
from llmevents import events as ev
from llmevents.helpers import fix_surrogates
from llmevents.transforms.reply_copy import ReplyCopy, is_cut_off, passage_of

Report = Callable[[Exception], None]
Output = str | Iterable[str]


class Transform(Stage):
    """The base class for your own transform of the answer's text. Override `feed`.

    Each text block gets a `copy.deepcopy` of the instance, so attributes can hold text back. Define
    `__deepcopy__` if it holds something that must not be copied. If a
    method raises, the block shows nothing more, and this subscriber is told that the reply failed.

    Attributes:
        spans_blocks: Set it to true to have one copy for neighbouring text blocks, which the reader
            sees as one text. Claude begins a new block at each citation.
    """

    spans_blocks = False

    def feed(self, text: str) -> Output:
        """Take the next piece of text. Return the text to deliver now, or a list of deltas."""
        return text

    def flush(self) -> Output:
        """The text has ended. Return whatever is left to deliver."""
        return ""

    def flush_cut_off(self) -> Output:
        """Called in place of `flush` if the text was cut off. By default it calls `flush`."""
        return self.flush()

    def for_subscriber(self) -> Stage:
        return _TextStage(self)


class _TextStage(Stage):
    def __init__(self, transform: Transform) -> None:
        self._transform = transform
        self._replies: dict[str, _Reply] = {}

    def push(self, event: ev.Event) -> list[ev.Event]:
        if isinstance(event, ev.RunEvent | ev.RequestEvent):
            return [event]
        if isinstance(event, ev.MessageStart):
            self._replies[event.stream_id] = _Reply(self._transform)
        reply = self._replies[event.stream_id]
        if isinstance(event, ev.MessageEnd):
            del self._replies[event.stream_id]
        return reply.push(event, self.errors.append)


@attrs.define
class _Guarded:
    """One text's copy of the transform. After an error it gives nothing more."""

    original: Transform
    transform: Transform | None = None
    error: str | None = None

    def feed(self, text: str, report: Report) -> list[str]:
        return self._call(lambda transform: transform.feed(text), report)

    def flush(self, report: Report, *, is_cut: bool) -> list[str]:
        return self._call(lambda each: each.flush_cut_off() if is_cut else each.flush(), report)

    def _call(self, method: Callable[[Transform], Output], report: Report) -> list[str]:
        if self.error:
            return []
        try:
            if self.transform is None:
                self.transform = copy.deepcopy(self.original)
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
class _Block:
    """The latest text block.

    Attributes:
        fed: The number of characters that its deltas have had.
        end: Its end, while that waits for the next event.
    """

    start: ev.TextStart
    transform: _Guarded
    fed: int = 0
    end: ev.TextEnd | None = None


class _Reply:
    """The transformed copy of one stream."""

    def __init__(self, transform: Transform) -> None:
        self._transform = transform
        self._copy = ReplyCopy()
        self._block: _Block | None = None
        self._error: str | None = None

    def push(self, event: ev.Event, report: Report) -> list[ev.Event]:
        block, carried = self._block, None
        if block and block.end and not isinstance(event, ev.RawFrame | ev.CitationAdded):
            if self._transform.spans_blocks and passage_of(event) == passage_of(block.start):
                carried = block.transform
                self._end(block, block.end, [])
            else:
                is_cut = is_cut_off(block.start, event)
                self._end(block, block.end, block.transform.flush(report, is_cut=is_cut))
        if isinstance(event, ev.TextStart):
            self._block = _Block(event, carried or _Guarded(self._transform))
        if isinstance(event, ev.TextDelta | ev.TextEnd):
            if self._block:
                self._push_text(self._block, event, report)
        elif isinstance(event, ev.MessageEnd) and self._error and not event.message.error:
            error = ErrorInfo(ErrorKind.SUBSCRIBER, f"a transform raised {self._error}")
            message = attrs.evolve(event.message, stop_reason=StopReason.ERROR, error=error)
            seen = attrs.evolve(event.observation, outcome="subscriber_error")
            self._copy.add(attrs.evolve(event, message=message, observation=seen))
        else:
            self._copy.add(event)
        return self._copy.take()

    def _push_text(self, block: _Block, event: ev.TextDelta | ev.TextEnd, report: Report) -> None:
        # An end has text that no delta had, if the deltas' signal was muted.
        if text := event.delta if isinstance(event, ev.TextDelta) else event.text[block.fed :]:
            block.fed += len(text)
            self._write(event, block.transform.feed(text, report))
        if isinstance(event, ev.TextEnd):
            block.end = event
            if not event.complete:
                self._end(block, event, block.transform.flush(report, is_cut=True))

    def _write(self, cause: ev.TextDelta | ev.TextEnd, pieces: list[str]) -> None:
        for piece in pieces:
            self._copy.add(ev.TextDelta(cause.stream_id, cause.seq, cause.time, cause.block, piece))

    def _end(self, block: _Block, end: ev.TextEnd, rest: list[str]) -> None:
        self._write(end, rest)
        self._block, self._error = None, self._error or block.transform.error
        self._copy.add(attrs.evolve(end, complete=end.complete and not block.transform.error))
