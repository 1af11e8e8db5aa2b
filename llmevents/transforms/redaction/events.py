"""`Redact`, which serves subscribers and the audit log alike.

Text, thinking, tool arguments and a tool's output come in pieces, and each goes through a scanner,
which holds back only what could still become a match. All other content comes whole.

Neighbouring text blocks share a scanner, since a match may span them. A block's end therefore
waits while the scanner holds some of its text, and the later events of the reply wait behind it.
A block of another kind ends the wait. The text after it gets a new scanner, which still sees the
end of the earlier text.
"""

import copy
from collections import deque

import attrs

from llmevents import Stage
from llmevents import events as ev
from llmevents.helpers import check_type
from llmevents.transforms.redaction.matching import MARK, Matcher, Patterns, matcher_for
from llmevents.transforms.redaction.scanner import Scanner
from llmevents.transforms.redaction.values import ValueRedactor
from llmevents.transforms.reply_copy import BlockStart, ProseEnd, ReplyCopy, is_cut_off, passage_of

_ProseStart = ev.TextStart | ev.ThinkingStart
_ProseDelta = ev.TextDelta | ev.ThinkingDelta
_BEGINS = BlockStart | ev.MessageEnd


class Redact(Stage):
    """Replaces what matches in every content field, of requests, replies and tools alike.

    No character of a match is delivered, however the text is split. Text is held back only while it
    could still become a match. An event that this adds has the `seq` of the one that caused it.

    - The bytes of a `File` and the data of a `raw_frame` are replaced whole. `provider_data` keeps
      only its flags, so redacted thinking cannot be sent back to the provider.
    - An answer's text blocks are searched as one text, since Claude begins a block at each
      citation. If a tool call or thinking comes in the middle of a match, the text before it has
      been delivered by then, and the rest is replaced.
    - Each text is searched as written, and again with its JSON escapes decoded, up to ten levels
      deep. From a deeper escape on, the rest of the text is replaced.
    - A JSON object or array stays JSON. A match is replaced in each key and value that it covers, a
      number becomes a string, and keys that become equal get a suffix in `arguments`. Each key and
      value is also searched by itself. If a pattern matches one value of an object by itself, the
      other members that it runs on into are kept. If it matches a key or an item of an array, all
      that it reaches is replaced.
    - A function is given each key and value of a JSON text, the whole text, and the text with its
      escapes decoded. If it changes two forms differently, all from the first difference to the
      last is replaced.

    Args:
        patterns: Regular expressions, as strings or compiled. Or a function from text to text,
            which is given each text only when that has ended. It cannot find a secret that another
            block interrupts. Of a text that is cut off, only the last word counts as a match.
        replacement: What stands in place of a pattern's match.
        cut_mark: What stands for text that was cut off where it could have become a match.
    """

    def __init__(self, patterns: Patterns, replacement: str = MARK, *, cut_mark: str = "") -> None:
        check_type("replacement", replacement, str, "a string")
        check_type("cut_mark", cut_mark, str, "a string")
        self._matcher, self._cut_mark = matcher_for(patterns, replacement), cut_mark
        self._replies: dict[str, _Reply] = {}
        self._outputs: dict[tuple[str, int], _Pieces] = {}  # Each open tool run has one.

    def for_subscriber(self) -> "Redact":
        fresh = copy.copy(self)
        fresh._replies, fresh._outputs = {}, {}  # noqa: SLF001
        return fresh

    def text(self, text: str) -> str:
        """Redact one whole text."""
        return self._matcher.redact(text)

    def push(self, event: ev.Event) -> list[ev.Event]:
        """Return the events that can now be delivered."""
        if isinstance(event, ev.MessageStart):
            self._replies[event.stream_id] = _Reply(self._matcher, self._cut_mark)
        if isinstance(event, ev.ToolRunProgress):
            key = event.stream_id, event.index
            if key not in self._outputs:
                self._outputs[key] = _Pieces(self._matcher.scanner(""))
            return self._outputs[key].feed(event)
        made: list[ev.Event] = []
        if isinstance(event, ev.ToolRunEnd):
            if output := self._outputs.pop((event.stream_id, event.index), None):
                is_cut = event.outcome in ("cancelled", "unknown")
                made = output.end(self._cut_mark if is_cut else None)
        elif not isinstance(event, ev.RunEvent | ev.RequestEvent):
            if reply := self._replies.get(event.stream_id):
                if isinstance(event, ev.MessageEnd):
                    del self._replies[event.stream_id]
                return reply.push(event)
            # Without the start, this may be the middle of a match. The end has the whole text.
            if not isinstance(event, ev.MessageEnd | ev.Retry):
                return []
        return [*made, ValueRedactor(self._matcher).redact(event)]

    def cut_off(self) -> list[ev.Event]:
        """No more events will come. Return those that are waiting."""
        made = [event for reply in self._replies.values() for event in reply.cut_off()]
        return made + [e for output in self._outputs.values() for e in output.end(self._cut_mark)]


@attrs.define
class _Pieces:
    """A tool call's arguments, or a tool's output."""

    scanner: Scanner
    last: ev.ToolCallDelta | ev.ToolRunProgress | None = None

    def feed(self, event: ev.ToolCallDelta | ev.ToolRunProgress) -> list[ev.Event]:
        self.last = event
        self.scanner.feed(event.delta)
        return self._take()

    def end(self, cut_mark: str | None) -> list[ev.Event]:
        _end(self.scanner, cut_mark)
        return self._take()

    def _take(self) -> list[ev.Event]:
        text = self.scanner.take()
        return [attrs.evolve(self.last, delta=text)] if text and self.last else []


class _Reply:
    def __init__(self, matcher: Matcher, cut_mark: str) -> None:
        self._matcher, self._cut_mark = matcher, cut_mark
        self._values = ValueRedactor(matcher)
        self._copy = ReplyCopy()
        self._calls: dict[int, _Pieces] = {}
        self._prose: Scanner | None = None
        self._context = ""
        self._start: _ProseStart | None = None  # This began the latest text or thinking block.
        self._start_offset = 0  # That block begins here in the scanner's text.
        self._shown: _ProseStart | None = None  # The copy has got as far as this block.
        # Each waiting event has the offset in the scanner's text that it follows.
        self._waiting: deque[tuple[int, ev.Event]] = deque()
        self._latest: ev.Event | None = None

    def push(self, event: ev.Event) -> list[ev.Event]:
        self._latest = event
        if isinstance(event, _BEGINS):
            self._begin(event)
        if isinstance(event, _ProseDelta):
            if self._prose:
                self._prose.feed(event.delta)
        elif isinstance(event, ProseEnd):
            self._end_prose_block(event)
        elif isinstance(event, ev.ToolCallDelta):
            if call := self._calls.get(event.block):
                self._add(call.feed(event))
        elif isinstance(event, ev.ToolCallEnd):
            self._end_call(event)
        else:
            self._wait(self._values.redact(event))
        self._release()
        return self._copy.take()

    def cut_off(self) -> list[ev.Event]:
        # The reply may yet be logged whole. Its end would then contradict a mark here, or the end
        # of a block that lacks some of its text.
        if self._prose:
            kept = self._prose.cut("")
            self._waiting = deque(each for each in self._waiting if each[0] <= kept)
            self._release()
        for call in self._calls.values():
            self._add(call.end(""))
        return self._copy.take()

    def _begin(self, event: BlockStart | ev.MessageEnd) -> None:
        if passage_of(event) is None or passage_of(event) != passage_of(self._start):
            self._end_passage(self._cut_mark if is_cut_off(self._start, event) else None)
        if isinstance(event, _ProseStart):
            context = self._context if isinstance(event, ev.TextStart) else ""
            self._prose = self._prose or self._matcher.scanner(context)
            self._start, self._start_offset = event, self._prose.size
        elif isinstance(event, ev.ToolCallStart):
            self._calls[event.block] = _Pieces(self._matcher.scanner(""))

    def _end_prose_block(self, end: ProseEnd) -> None:
        if self._prose:
            # There is text here if the deltas' signal was muted.
            if missed := end.text[self._prose.size - self._start_offset :]:
                self._prose.feed(missed)
            self._wait(end)
            if not end.complete:
                self._end_passage(self._cut_mark)

    def _end_passage(self, cut_mark: str | None) -> None:
        if self._prose:
            _end(self._prose, cut_mark)
            self._release()
            if isinstance(self._start, ev.TextStart):
                self._context = self._prose.context
            self._prose = self._start = None

    def _end_call(self, end: ev.ToolCallEnd) -> None:
        if (pieces := self._calls.pop(end.block, None)) is None:
            return
        if missed := end.call.raw_arguments[pieces.scanner.size :]:
            at = end.stream_id, end.seq, end.time
            self._add(pieces.feed(ev.ToolCallDelta(*at, end.block, end.call.id, missed)))
        self._add(pieces.end(None if end.complete else self._cut_mark))
        call = self._values.redact(end.call)
        call = attrs.evolve(call, raw_arguments=self._copy.arguments_of(end.block))
        self._copy.add(attrs.evolve(end, call=call))

    def _add(self, events: list[ev.Event]) -> None:
        for event in events:
            self._copy.add(event)

    def _wait(self, event: ev.Event) -> None:
        self._waiting.append((self._prose.size if self._prose else 0, event))

    def _release(self) -> None:
        """Pass on the text that is ready, and the events that waited for it."""
        while self._waiting:
            offset, event = self._waiting[0]
            self._show(offset, event)
            if self._prose and self._prose.safe < offset:
                return
            self._waiting.popleft()
            if isinstance(event, _ProseStart):
                self._shown = event
            self._copy.add(event)
        if self._latest:
            self._show(None, self._latest)

    def _show(self, offset: int | None, cause: ev.Event) -> None:
        if self._prose and self._shown and (text := self._prose.take(offset)):
            kind = ev.TextDelta if isinstance(self._shown, ev.TextStart) else ev.ThinkingDelta
            self._copy.add(kind(cause.stream_id, cause.seq, cause.time, self._shown.block, text))


def _end(scanner: Scanner, cut_mark: str | None) -> None:
    if cut_mark is None:
        scanner.finish()
    else:
        scanner.cut(cut_mark)
