"""`Redact`: no character of a match is delivered, however the text is split.

Text, thinking and tools' output go through a `_Scanner`, which holds back only what could still
become a match. All other content comes whole, and is redacted as the audit log's is. A tool call's
arguments are JSON, in which an escape may hide a match, so they are held until the call's end.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import attrs

from llmevents import events as ev
from llmevents.bus.pipeline import Report, Stage, Step
from llmevents.errors import ConfigError, check_type
from llmevents.message import Part, ToolCall
from llmevents.redaction.matching import MARK, PatternMatcher
from llmevents.redaction.values import ValueRedactor
from llmevents.transforms.text import TextStage, Transform

_P = TypeVar("_P", bound=Part)

# This much delivered text is kept, for patterns that look behind.
_CONTEXT = 256
# Text that is held is scanned again at each delta, until there is this much. Beyond that it is
# scanned only when it has grown by a quarter, which keeps the total cost linear.
_ALWAYS_SCANNED = 256
_FLAGS = ("ASCII", "IGNORECASE", "MULTILINE", "DOTALL", "VERBOSE")
_PATTERN_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]])*\]|\$", re.DOTALL)
# These depend on the characters that follow them, which the `regex` package does not take for a
# partial match. So each is made to look at those first.
_LOOKS_AHEAD = {"\\b": 1, "\\B": 1, "$": 2}
_STREAMED = ev.TextDelta | ev.TextEnd | ev.ThinkingDelta | ev.ThinkingEnd | ev.ToolRunProgress


class Redact(Step):
    """Replaces what matches in every content field, of requests, replies and tools alike.

    Text is held back only while it could still become a match. If the stream breaks off or reaches
    its token limit, what is held is dropped.

    Args:
        patterns: Regular expressions, as strings or compiled.
        replacement: What stands in place of a match. It is plain text.
    """

    def __init__(self, patterns: Iterable[str | re.Pattern[str]], replacement: str = MARK) -> None:
        if isinstance(patterns, str) or not isinstance(patterns, Iterable):
            patterns = [patterns]
        check_type("replacement", replacement, str, "a string")
        self._patterns = list(map(_compile, patterns))
        self._replacement = replacement

    def _stages(self) -> list[Stage]:
        def new_scanner() -> _Scanner:
            return _Scanner(self._patterns, self._replacement)

        matcher = PatternMatcher([each.whole for each in self._patterns], self._replacement)
        return [_FieldStage(matcher, new_scanner), TextStage(new_scanner, is_redacting=True)]


@attrs.frozen
class _Pattern:
    """One pattern, compiled in two forms.

    Attributes:
        whole: The pattern as it was given.
        undecided: It never matches, but is a partial match wherever more text could change what
            `whole` matches.
    """

    whole: Any
    undecided: Any


def _compile(pattern: Any) -> _Pattern:
    import regex  # It is slow to import, and only this transform and `Smooth` need it.

    source, flags = getattr(pattern, "pattern", pattern), getattr(pattern, "flags", 0)
    if not isinstance(source, str):
        raise ConfigError(
            f"patterns must be regular expressions for text, not {type(pattern).__name__}"
        )
    if isinstance(pattern, re.Pattern):
        flags = sum(getattr(regex, name) for name in _FLAGS if flags & getattr(re, name))
    try:
        whole = regex.compile(source, flags)
    except regex.error as error:  # The pattern is not quoted, since it may be the secret itself.
        raise ConfigError(f"a pattern is not a regular expression: {error}") from None
    looking = _PATTERN_TOKEN.sub(_looking_ahead, source) + "\n" * bool(whole.flags & regex.VERBOSE)
    return _Pattern(whole, regex.compile(rf"(?>{looking})[\s\S](?!)", whole.flags))


def _looking_ahead(token: re.Match[str]) -> str:
    count = _LOOKS_AHEAD.get(token[0])
    return rf"(?:(?=[\s\S]{{{count}}}|){token[0]})" if count else token[0]


class _Scanner(Transform):
    """Redacts one text as it arrives, with the same result as if it had come whole.

    Each pattern is searched by itself in the original text, and matches that overlap get one mark.
    All places are offsets in `_text`.
    """

    def __init__(self, patterns: list[_Pattern], replacement: str) -> None:
        self._patterns = patterns
        self._replacement = replacement
        self._text = ""
        self._unscanned: list[str] = []
        self._unscanned_size = 0
        self._done = 0  # The text up to here has been delivered or replaced.
        self._next = [0] * len(patterns)  # Each pattern's next match begins here or later.
        self._spans: list[tuple[int, int]] = []  # These matches are certain, and not yet replaced.

    def feed(self, text: str) -> str:
        self._unscanned.append(text)
        self._unscanned_size += len(text)
        held = len(self._text) - min(self._next, default=len(self._text))
        if held > _ALWAYS_SCANNED and self._unscanned_size < held // 4:
            return ""
        return self._scan(is_last=False)

    def flush(self) -> str:
        return self._scan(is_last=True)

    def _scan(self, *, is_last: bool) -> str:
        text = self._text = self._text + "".join(self._unscanned)
        self._unscanned, self._unscanned_size = [], 0
        self._next = [
            self._find(pattern, start, is_last)
            for pattern, start in zip(self._patterns, self._next, strict=True)
        ]
        safe, pieces = min(self._next, default=len(text)), []
        for start, end in sorted(span for span in self._spans if span[0] < safe):
            if start >= self._done:
                pieces += [text[self._done : start], self._replacement]
            self._done = max(self._done, end)
        pieces.append(text[self._done : safe])
        drop = max(0, safe - _CONTEXT)
        self._text, self._done = text[drop:], max(self._done, safe) - drop
        self._next = [place - drop for place in self._next]
        self._spans = [(start - drop, end - drop) for start, end in self._spans if start >= safe]
        return "".join(pieces)

    def _find(self, pattern: _Pattern, start: int, is_last: bool) -> int:
        """Note the pattern's certain matches, and return where an uncertain one may begin."""
        text = self._text

        def first_undecided(place: int) -> int:
            found = None if is_last else pattern.undecided.search(text, place, partial=True)
            return found.start() if found else len(text)

        undecided = first_undecided(start)
        for match in pattern.whole.finditer(text, start) if undecided > start else ():
            if match.start() >= undecided:
                break
            if match[0]:
                self._spans.append(match.span())
            if match.end() > undecided:
                undecided = first_undecided(match.end())
        return undecided


class _FieldStage(Stage):
    """Redacts every field but the streamed text, which the next stage does."""

    def __init__(self, matcher: PatternMatcher, new_scanner: Callable[[], _Scanner]) -> None:
        self._matcher = matcher
        self._new_scanner = new_scanner

    def push(self, event: ev.Event, report: Report) -> list[ev.Event]:
        if isinstance(event, _STREAMED):
            return [event]
        if isinstance(event, ev.ToolCallDelta):
            return []
        if isinstance(event, ev.ToolCallEnd):
            event = attrs.evolve(event, call=self._without_cut_match(event.call))
        elif isinstance(event, ev.MessageEnd):
            parts = map(self._without_cut_match, event.message.parts)
            event = attrs.evolve(event, message=attrs.evolve(event.message, parts=parts))
        event = ValueRedactor(self._matcher).redact(event)
        if isinstance(event, ev.ToolCallEnd) and (call := event.call).raw_arguments:
            at = event.stream_id, event.seq, event.time
            return [ev.ToolCallDelta(*at, event.block, call.id, call.raw_arguments), event]
        return [event]

    def _without_cut_match(self, part: _P) -> _P:
        """Drop the end of arguments that were cut off, if it may be the beginning of a match."""
        if not isinstance(part, ToolCall) or part.complete:
            return part
        return attrs.evolve(part, raw_arguments=self._new_scanner().feed(part.raw_arguments))
