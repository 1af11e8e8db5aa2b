"""The two kinds of `on_<type>` method, and the checks that catch mistakes in a subscriber.

On a `Subscriber`, `on_text_delta(event)` is a handler. On a `Registrar`, which is what a bus and a
stream are, `on_text_delta(function)` subscribes a handler.
"""

import inspect
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import takewhile
from typing import Any, TypeVar

from llmevents.bus.queues import Handler
from llmevents.values import events as ev
from llmevents.values.errors import ConfigTypeError, nearest

ANY = "any"
_METHODS = [f"on_{name}" for name in (*ev.EVENT_CLASSES, ANY)]
# Names that other libraries' callbacks have, and ours for them.
_GUESSES = dict.fromkeys(("on_text", "on_token", "on_delta", "on_chunk"), "on_text_delta")
_GUESSES |= dict.fromkeys(("on_end", "on_finish", "on_done", "on_tool_call"), "on_message_end")
_GUESSES |= {"on_error": "on_message_end, which has message.error"}
# These English words look like a misspelling of a word of ours, as "send" does of "end".
_OTHER_WORDS = frozenset({"send", "star", "stat", "test", "next", "many", "port"})
_R = TypeVar("_R")


class Subscriber:
    """An optional base class that gives completion and types. Override what you need.

    Any handler may be `async def`. `on_any` runs as well as the handler for the event's type.

    Whether or not a subscriber has this base, these members are used if it has them:

    - `default_via` and `default_critical` are the defaults for the arguments of `subscribe`.
    - `confirm_event(event)` is called after each handler of a critical subscriber. One that hands
      events to a thread of its own can wait there until they are safe.
    - `pending_work()` returns a `concurrent.futures.Future`, or `None`. `await stream` waits for
      it.
    - `ignores_repeats = True` has a handler called again with an event that Ctrl-C interrupted.
    - `note_loss(count)` is told of events that a relay has lost.
    - `enter_block(run_id, index)` is called on entering the `with` block of a run or a tool run,
      and what it returns is called on leaving.
    """

    def on_message_start(self, event: ev.MessageStart) -> object: ...
    def on_text_start(self, event: ev.TextStart) -> object: ...
    def on_text_delta(self, event: ev.TextDelta) -> object: ...
    def on_text_end(self, event: ev.TextEnd) -> object: ...
    def on_thinking_start(self, event: ev.ThinkingStart) -> object: ...
    def on_thinking_delta(self, event: ev.ThinkingDelta) -> object: ...
    def on_thinking_end(self, event: ev.ThinkingEnd) -> object: ...
    def on_tool_call_start(self, event: ev.ToolCallStart) -> object: ...
    def on_tool_call_delta(self, event: ev.ToolCallDelta) -> object: ...
    def on_tool_call_end(self, event: ev.ToolCallEnd) -> object: ...
    def on_citation_added(self, event: ev.CitationAdded) -> object: ...
    def on_part_added(self, event: ev.PartAdded) -> object: ...
    def on_retry(self, event: ev.Retry) -> object: ...
    def on_raw_frame(self, event: ev.RawFrame) -> object: ...
    def on_message_end(self, event: ev.MessageEnd) -> object: ...
    def on_request_start(self, event: ev.RequestStart) -> object: ...
    def on_request_end(self, event: ev.RequestEnd) -> object: ...
    def on_run_start(self, event: ev.RunStart) -> object: ...
    def on_tool_run_start(self, event: ev.ToolRunStart) -> object: ...
    def on_approval_start(self, event: ev.ApprovalStart) -> object: ...
    def on_approval_end(self, event: ev.ApprovalEnd) -> object: ...
    def on_tool_run_progress(self, event: ev.ToolRunProgress) -> object: ...
    def on_tool_run_end(self, event: ev.ToolRunEnd) -> object: ...
    def on_custom(self, event: ev.Custom) -> object: ...
    def on_run_end(self, event: ev.RunEnd) -> object: ...
    def on_any(self, event: ev.Event) -> object: ...


class Registrar(ABC):
    """Each `on_<type>` subscribes a function and returns it, so it works as a decorator."""

    @abstractmethod
    def _on(self, name: str, handler: Callable[[Any], _R]) -> Callable[[Any], _R]: ...

    def on_message_start(
        self, handler: Callable[[ev.MessageStart], _R]
    ) -> Callable[[ev.MessageStart], _R]:
        return self._on("message_start", handler)

    def on_text_start(self, handler: Callable[[ev.TextStart], _R]) -> Callable[[ev.TextStart], _R]:
        return self._on("text_start", handler)

    def on_text_delta(self, handler: Callable[[ev.TextDelta], _R]) -> Callable[[ev.TextDelta], _R]:
        return self._on("text_delta", handler)

    def on_text_end(self, handler: Callable[[ev.TextEnd], _R]) -> Callable[[ev.TextEnd], _R]:
        return self._on("text_end", handler)

    def on_thinking_start(
        self, handler: Callable[[ev.ThinkingStart], _R]
    ) -> Callable[[ev.ThinkingStart], _R]:
        return self._on("thinking_start", handler)

    def on_thinking_delta(
        self, handler: Callable[[ev.ThinkingDelta], _R]
    ) -> Callable[[ev.ThinkingDelta], _R]:
        return self._on("thinking_delta", handler)

    def on_thinking_end(
        self, handler: Callable[[ev.ThinkingEnd], _R]
    ) -> Callable[[ev.ThinkingEnd], _R]:
        return self._on("thinking_end", handler)

    def on_tool_call_start(
        self, handler: Callable[[ev.ToolCallStart], _R]
    ) -> Callable[[ev.ToolCallStart], _R]:
        return self._on("tool_call_start", handler)

    def on_tool_call_delta(
        self, handler: Callable[[ev.ToolCallDelta], _R]
    ) -> Callable[[ev.ToolCallDelta], _R]:
        return self._on("tool_call_delta", handler)

    def on_tool_call_end(
        self, handler: Callable[[ev.ToolCallEnd], _R]
    ) -> Callable[[ev.ToolCallEnd], _R]:
        return self._on("tool_call_end", handler)

    def on_citation_added(
        self, handler: Callable[[ev.CitationAdded], _R]
    ) -> Callable[[ev.CitationAdded], _R]:
        return self._on("citation_added", handler)

    def on_part_added(self, handler: Callable[[ev.PartAdded], _R]) -> Callable[[ev.PartAdded], _R]:
        return self._on("part_added", handler)

    def on_retry(self, handler: Callable[[ev.Retry], _R]) -> Callable[[ev.Retry], _R]:
        return self._on("retry", handler)

    def on_raw_frame(self, handler: Callable[[ev.RawFrame], _R]) -> Callable[[ev.RawFrame], _R]:
        return self._on("raw_frame", handler)

    def on_message_end(
        self, handler: Callable[[ev.MessageEnd], _R]
    ) -> Callable[[ev.MessageEnd], _R]:
        return self._on("message_end", handler)

    def on_request_start(
        self, handler: Callable[[ev.RequestStart], _R]
    ) -> Callable[[ev.RequestStart], _R]:
        return self._on("request_start", handler)

    def on_request_end(
        self, handler: Callable[[ev.RequestEnd], _R]
    ) -> Callable[[ev.RequestEnd], _R]:
        return self._on("request_end", handler)

    def on_run_start(self, handler: Callable[[ev.RunStart], _R]) -> Callable[[ev.RunStart], _R]:
        return self._on("run_start", handler)

    def on_tool_run_start(
        self, handler: Callable[[ev.ToolRunStart], _R]
    ) -> Callable[[ev.ToolRunStart], _R]:
        return self._on("tool_run_start", handler)

    def on_approval_start(
        self, handler: Callable[[ev.ApprovalStart], _R]
    ) -> Callable[[ev.ApprovalStart], _R]:
        return self._on("approval_start", handler)

    def on_approval_end(
        self, handler: Callable[[ev.ApprovalEnd], _R]
    ) -> Callable[[ev.ApprovalEnd], _R]:
        return self._on("approval_end", handler)

    def on_tool_run_progress(
        self, handler: Callable[[ev.ToolRunProgress], _R]
    ) -> Callable[[ev.ToolRunProgress], _R]:
        return self._on("tool_run_progress", handler)

    def on_tool_run_end(
        self, handler: Callable[[ev.ToolRunEnd], _R]
    ) -> Callable[[ev.ToolRunEnd], _R]:
        return self._on("tool_run_end", handler)

    def on_custom(self, handler: Callable[[ev.Custom], _R]) -> Callable[[ev.Custom], _R]:
        return self._on("custom", handler)

    def on_run_end(self, handler: Callable[[ev.RunEnd], _R]) -> Callable[[ev.RunEnd], _R]:
        return self._on("run_end", handler)

    def on_any(self, handler: Callable[[ev.Event], _R]) -> Callable[[ev.Event], _R]:
        return self._on("any", handler)


def find_handlers(subscriber: object) -> list[tuple[str, Handler]]:
    """A subscriber's handlers, by event name. Raises `ConfigError` for the usual mistakes."""
    if isinstance(subscriber, type):
        raise ConfigTypeError(f"subscribe an instance, not the class: {subscriber.__name__}()")
    if isinstance(subscriber, Registrar):
        raise ConfigTypeError("to forward events to another bus, subscribe its publish method")
    _refuse_typos(subscriber)
    found: dict[str, Handler] = {}
    for method in _METHODS:
        handler = getattr(subscriber, method, None)
        if callable(handler) and getattr(handler, "__func__", None) is not vars(Subscriber)[method]:
            found[method] = handler
    if found:
        _warn_of_guesses(subscriber)
        return [(method.removeprefix("on_"), handler) for method, handler in found.items()]
    if callable(subscriber):
        return [(ANY, subscriber)]
    hint = " Did you mean on_any, not on_event?" if hasattr(subscriber, "on_event") else ""
    raise ConfigTypeError(
        f"{type(subscriber).__name__} is not callable and has no handler, such as on_text_delta "
        f"or on_any.{hint}"
    )


def _refuse_typos(subscriber: object) -> None:
    # Base classes are not looked at, since a toolkit's have many `on_` methods of their own.
    cls = type(subscriber)
    for name in vars(cls):
        if not name.startswith("on") or name in _METHODS:
            continue
        if near := nearest(name, _METHODS, 0.87):
            if near in vars(cls) or not _may_be_handler(getattr(subscriber, name, None)):
                continue
            words = name.lower().split("_")
            if not _OTHER_WORDS.isdisjoint(words):
                continue
            advice = f"{cls.__name__}.{name} would never be called. Did you mean {near}?"
            if _is_typo(words, near.split("_")):
                raise ConfigTypeError(advice)
            # It may be a guess at our name, such as on_think_delta, or a name of their own.
            if near.endswith(f"_{words[-1].removesuffix('ed')}"):
                warnings.warn(advice, RuntimeWarning, stacklevel=4)


def _may_be_handler(member: object) -> bool:
    return callable(member) and _takes_one_argument(member)


def _is_typo(words: list[str], ours: list[str]) -> bool:
    """Compares word by word, or as whole names if the underscores are in other places."""
    if len(words) != len(ours):
        return _is_misspelling("".join(words), "".join(ours))
    return all(map(_is_misspelling, words, ours))


def _is_misspelling(word: str, ours: str) -> bool:
    """Whether `word` is `ours` with its letters reordered, or one added, dropped or changed."""
    same = sum(takewhile(bool, map(str.__eq__, word, ours)))
    rests = {word[same:], word[same + 1 :]} & {ours[same:], ours[same + 1 :]}
    return bool(rests) or sorted(word) == sorted(ours)


def _warn_of_guesses(subscriber: object) -> None:
    """Warn of another library's callback name. A subclass of a toolkit's class may need it."""
    cls = type(subscriber)
    if cls.__bases__ in ((object,), (Subscriber,)):
        for name in _GUESSES.keys() & vars(cls).keys():
            if _takes_one_argument(getattr(subscriber, name)):
                advice = f"llmevents never calls {cls.__name__}.{name}. Use {_GUESSES[name]}"
                warnings.warn(advice, RuntimeWarning, stacklevel=4)


def _takes_one_argument(function: Handler) -> bool:
    try:
        inspect.signature(function, follow_wrapped=False).bind(None)
    except ValueError:
        return True  # Some built-ins have no signature.
    except TypeError:
        return False
    return True


def check_handler(handler: Handler) -> None:
    if not callable(handler):
        raise ConfigTypeError(f"a handler is a function of one event, not {type(handler).__name__}")
    name = getattr(handler, "__qualname__", type(handler).__name__)
    if inspect.isgeneratorfunction(handler) or inspect.isasyncgenfunction(handler):
        raise ConfigTypeError(f"{name} has a yield, so its body would never run")
    if not _takes_one_argument(handler):
        signature = inspect.signature(handler, follow_wrapped=False)
        raise ConfigTypeError(f"{name}{signature} must take one argument, the event")


def is_async(handler: Handler) -> bool:
    return any(map(inspect.iscoroutinefunction, (handler, type(handler).__call__)))
