"""What an MCP server and a coding agent share as programs that we start."""

import os
import shlex
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from llmevents import ConfigError, LLMEventsError
from llmevents.helpers import Masker

Command = str | Sequence[str | os.PathLike[str]]
_QUOTED_BYTES = 600
_SECRET_WORDS = ("KEY", "TOKEN", "SECRET", "PASSWORD", "AUTH")


class AgentError(LLMEventsError):
    """An MCP server or a coding agent could not start, has died, or has broken its protocol."""


def words_of(command: Command) -> list[str]:
    """A string is split as a shell would split it, but no shell runs it."""
    try:
        words = (
            shlex.split(command) if isinstance(command, str) else [os.fspath(w) for w in command]
        )
    except (TypeError, ValueError) as error:
        raise ConfigError(f"a command is a string or a list of strings: {error}") from None
    if not words:
        raise ConfigError("the command is empty")
    return words


def masker_of(settings: Mapping[str, str]) -> Masker:
    """Hides the keys among a program's environment or headers, which its errors may repeat."""
    found = [
        v for name, v in settings.items() if any(word in name.upper() for word in _SECRET_WORDS)
    ]
    return Masker([value.removeprefix("Bearer ") for value in found])


class ErrorOutput:
    """Takes a program's standard error, which would otherwise be written over a terminal's view."""

    def __init__(self) -> None:
        self.file: Any = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def quote(self, masker: Masker) -> str:
        """Its last words, as a sentence to append to an error."""
        size = os.fstat(self.file.fileno()).st_size
        self.file.seek(max(0, size - 10 * _QUOTED_BYTES))
        text = masker.text(self.file.read().decode(errors="replace")).strip()
        return f". It wrote: {text[-_QUOTED_BYTES:]}" if text else ""
