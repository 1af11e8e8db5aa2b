"""`Redact`: no character of a match is delivered, however the text is split."""

from llmevents import ConfigError, Stage
from llmevents.transforms.redaction.events import Redactor
from llmevents.transforms.redaction.matching import MARK, Patterns


class Redact(Stage):
    """Replaces what matches in every content field, of requests, replies and tools alike.

    Text is held back only while it could still become a match. If the stream breaks off or reaches
    its token limit, what is held is dropped.

    Args:
        patterns: Regular expressions, as strings or compiled.
        replacement: What stands in place of a match. It is plain text.
    """

    def __init__(self, patterns: Patterns, replacement: str = MARK) -> None:
        if callable(patterns):
            raise ConfigError("Redact takes regular expressions. For a function, use Redactor")
        self._redactor = Redactor(patterns, replacement)

    def for_subscriber(self) -> Stage:
        return self._redactor.for_subscriber()
