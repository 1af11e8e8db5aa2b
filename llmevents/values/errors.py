"""The exceptions that llmevents raises."""

import difflib
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import UnionType
from typing import TYPE_CHECKING

from llmevents.values.outcome import ErrorInfo, ErrorKind

if TYPE_CHECKING:
    from llmevents.values.message import Message


class LLMEventsError(Exception):
    """The base of this library's exceptions."""


class ConfigError(LLMEventsError, ValueError):
    """A bad setting or argument, which was seen before anything was sent."""


class ConfigTypeError(ConfigError, TypeError):
    """A setting of the wrong type. Callers may catch it as a `ConfigError` or as a `TypeError`."""


class Stopped(BaseException):
    """Unwinds another library's loop after a Stop. The run's own `with` block swallows it.

    Like `KeyboardInterrupt`, it is no `Exception`, because SDKs and frameworks catch those and try
    again. Do not catch it inside a run.

    Attributes:
        run_id: The run whose block is to swallow it, if there is one.
    """

    def __init__(self, run_id: str | None) -> None:
        super().__init__(run_id)
        self.run_id = run_id

    def __str__(self) -> str:
        return f"the {'run' if self.run_id else 'call'} was cancelled"


class StreamError(LLMEventsError):
    """A stream failed. Its subscribers have already had their `message_end`.

    Attributes:
        error: Why it failed.
        partial: The reply as far as it came. It can go back into the history.
    """

    def __init__(self, error: ErrorInfo, partial: "Message") -> None:
        super().__init__(error, partial)
        self.error = error
        self.partial = partial

    def __str__(self) -> str:
        return describe(self.error)

    def __repr__(self) -> str:
        return f"StreamError({str(self)!r})"


class OutputError(LLMEventsError, ValueError):
    """`Message.parse` found an answer that is not whole, or does not fit the type.

    Attributes:
        message: The reply that was to be parsed.
    """

    def __init__(self, reason: str, message: "Message") -> None:
        super().__init__(reason, message)
        self.message = message

    def __str__(self) -> str:
        return _printable(self.args[0])

    def __repr__(self) -> str:
        return f"OutputError({str(self)!r})"


class TranscriptError(LLMEventsError, ValueError):
    """A file is damaged, is not a saved transcript, or is of a later version."""


class RunCancelled(LLMEventsError):  # noqa: N818
    """`Run.tool` was called after the run was cancelled. That run's own block swallows this."""

    def __init__(self, reason: str, run_id: str) -> None:
        super().__init__(reason, run_id)
        self.run_id = run_id

    def __str__(self) -> str:
        return str(self.args[0])


class Failure(Exception):  # noqa: N818
    """Carries an error from where it is found to where the stream is ended. Users never see one.

    `outcome` becomes the `Observation.outcome` of the stream's `message_end`.
    """

    def __init__(self, error: ErrorInfo, outcome: str) -> None:
        super().__init__(error, outcome)
        self.error = error
        self.outcome = outcome


def malformed(detail: str) -> Failure:
    return Failure(ErrorInfo(ErrorKind.MALFORMED, detail), "invalid_frame")


def over_limit(what: str, field: str, value: int) -> Failure:
    return Failure(ErrorInfo(ErrorKind.LIMIT, f"{what} is over Policy.{field} ({value})"), "limit")


def out_of_memory() -> Failure:
    detail = "the process ran out of memory. To stop sooner, lower Policy.max_message_bytes"
    return Failure(ErrorInfo(ErrorKind.LIMIT, detail), "limit")


def subscriber_error(error: BaseException) -> ErrorInfo:
    detail = f"a subscriber raised {type(error).__name__}: {safe_str(error)}"
    return ErrorInfo(ErrorKind.SUBSCRIBER, detail)


def safe_str(value: object, convert: Callable[[object], str] = str) -> str:
    """Return `convert(value)`, or an empty string if that raises.

    Use it for the application's exceptions. A broken `__str__` must not cost a stream its end.
    """
    try:
        return convert(value)
    except Exception:
        return ""


def describe_exception(error: BaseException) -> str:
    """Return the exception's class name, followed by its message if it has one."""
    name, text = type(error).__name__, safe_str(error)
    return f"{name}: {text}" if text else name


def describe(error: ErrorInfo) -> str:
    """The error as one printable line, so that a server cannot forge a log line with it."""
    status = f" (HTTP {error.status})" if error.status else ""
    printable = _printable(error.detail)
    return f"{error.kind}{status}: {printable}" if printable else f"{error.kind}{status}"


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else "\ufffd" for c in " ".join(text.split()))


def check_type(name: str, value: object, kind: type | UnionType, wanted: str) -> None:
    """`wanted` describes `kind` in the error's message."""
    if not isinstance(value, kind):
        raise ConfigTypeError(f"{name} must be {wanted}, not {type(value).__name__}")


def check_count(name: str, value: int, least: int = 1) -> None:
    if type(value) is not int:  # A bool is refused too.
        raise ConfigTypeError(f"{name} must be an int, not {value!r}")
    if value < least:
        raise ConfigError(f"{name} must be {least} or more, not {value}")


def check_seconds(name: str, value: float, least: float = 0.01) -> float:
    if not (isinstance(value, int | float) and least <= value < math.inf):
        raise ConfigError(f"{name} must be a number of seconds from {least} up, not {value!r}")
    return value


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known name that `name` may be a typo of."""
    return next(iter(difflib.get_close_matches(name.lower(), list(known), 1, cutoff)), None)


def unknown_name(what: str, name: object, known: Iterable[str]) -> ConfigError:
    names = list(known)
    near = nearest(str(name), names)
    hint = f" Did you mean {near!r}?" if near else ""
    return ConfigError(f"unknown {what} {name!r}.{hint} Choose from: {', '.join(names)}")


@contextmanager
def needs(package: str, feature: str) -> Iterator[None]:
    """Wrap the import of an optional dependency, so that its absence says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ImportError(f"{feature} needs {package}. Run: pip install {package}") from error


def check_decision(index: object, allowed: object, by: object, reason: object) -> None:
    """Only a real boolean decides, since a form's `"false"` would count as true."""
    if type(index) is not int:
        raise ConfigTypeError(f"index is the number on approval_start, not {index!r:.80}")
    check_type("allowed", allowed, bool, "True or False")
    check_type("by", by, str | None, "a string")
    check_type("reason", reason, str | None, "a string")
