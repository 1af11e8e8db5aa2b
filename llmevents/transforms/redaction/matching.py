"""What to redact, as the user gave it."""

import re
from collections.abc import Callable, Iterable

import attrs

from llmevents.helpers import ConfigTypeError, is_async
from llmevents.transforms.redaction.function import FunctionScanner
from llmevents.transforms.redaction.patterns import compile_pattern
from llmevents.transforms.redaction.scanner import PatternScanner, Scanner

MARK = "[REDACTED]"
Patterns = Iterable[str | re.Pattern[str]] | Callable[[str], str]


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


def matcher_for(redact: Patterns, mark: str) -> Matcher:
    if callable(redact) and is_async(redact):
        raise ConfigTypeError("a function that redacts is a plain one, and not async")
    if callable(redact):
        return Matcher(lambda context: FunctionScanner(redact, mark), mark)
    is_one = isinstance(redact, str | bytes) or not isinstance(redact, Iterable)
    compiled = list(map(compile_pattern, [redact] if is_one else redact))
    return Matcher(lambda context: PatternScanner(compiled, mark, context), mark)
