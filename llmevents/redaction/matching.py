"""What to redact, as the user gave it."""

import re
from collections.abc import Callable, Iterable

import attrs

from llmevents.redaction.function import FunctionScanner
from llmevents.redaction.patterns import compile_pattern
from llmevents.redaction.scanner import PatternScanner, Scanner

MARK = "[REDACTED]"
Patterns = Iterable[str | re.Pattern[str]]
Redact = Patterns | Callable[[str], str]


@attrs.frozen
class Matcher:
    """Makes a scanner for each text. It holds no state, so threads may share it.

    Attributes:
        scanner: It takes any earlier text in which a match may begin.
    """

    scanner: Callable[[str], Scanner]
    mark: str

    def redact(self, text: str) -> str:
        """Redact a text that is whole."""
        scanner = self.scanner("")
        scanner.finish(text)
        return scanner.take()


def pattern_matcher(patterns: Patterns, mark: str = MARK) -> Matcher:
    is_one = isinstance(patterns, str | bytes) or not isinstance(patterns, Iterable)
    compiled = list(map(compile_pattern, [patterns] if is_one else patterns))
    return Matcher(lambda context: PatternScanner(compiled, mark, context), mark)


def matcher_for(redact: Redact | None) -> Matcher | None:
    """Return a matcher for the log's `redact=`, or `None` if there is nothing to redact."""
    if callable(redact):
        return Matcher(lambda context: FunctionScanner(redact, MARK), MARK)
    return None if redact is None or redact in ([], ()) else pattern_matcher(redact)
