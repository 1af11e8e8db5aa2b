"""`Redact`: no character of a match is delivered, however the text is split."""

from llmevents.bus.pipeline import Report, Stage, Step
from llmevents.errors import check_type
from llmevents.events import Event
from llmevents.redaction.events import Redactor
from llmevents.redaction.matching import MARK, Matcher, Patterns, pattern_matcher


class Redact(Step):
    """Replaces what matches in every content field, of requests, replies and tools alike.

    Text is held back only while it could still become a match. If the stream breaks off or reaches
    its token limit, what is held is dropped.

    Args:
        patterns: Regular expressions, as strings or compiled.
        replacement: What stands in place of a match. It is plain text.
    """

    def __init__(self, patterns: Patterns, replacement: str = MARK) -> None:
        check_type("replacement", replacement, str, "a string")
        self._matcher = pattern_matcher(patterns, replacement)

    def _stages(self) -> list[Stage]:
        return [_RedactStage(self._matcher)]


class _RedactStage(Stage):
    def __init__(self, matcher: Matcher) -> None:
        self._redactor = Redactor(matcher, cut_mark="")

    def push(self, event: Event, report: Report) -> list[Event]:
        return self._redactor.push(event)
