"""Says what to do about an unknown keyword, since most come from another SDK's habits."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from llmevents.values.errors import ConfigTypeError, nearest

_P = ParamSpec("_P")
_R = TypeVar("_R")
# These are our keywords, each with the names that the providers' SDKs have for the same thing.
_OTHER_NAMES = {
    "headers": "extra_headers default_headers",
    "stop": "stop_sequences",
    "output": "response_format output_format text_format response_schema format",
    "max_tokens": "max_completion_tokens max_output_tokens num_predict",
    "thinking": "reasoning_effort reasoning think",
    "system": "instructions system_instruction",
    "messages": "input contents prompt",
    "idle_timeout": "timeout",
    "total_timeout": "timeout",
    "buffered": "stream",
    "cache": "cache_control",
    "metadata": "tags",
}


def advising(advice: str) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """`advice` is for a keyword that is like none of the function's. `{}` in it is the keyword."""

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        known = list(inspect.signature(function).parameters)

        @functools.wraps(function)
        def checked(*args: _P.args, **keywords: _P.kwargs) -> _R:
            for name in keywords.keys() - known:
                near = [k for k in known if name in _OTHER_NAMES.get(k, "").split()]
                near += filter(None, [nearest(name, known, 0.8)])
                hint = f"Did you mean {near[0]}=?" if near else advice.replace("{}", name)
                raise ConfigTypeError(f"there is no keyword argument {name!r}. {hint}")
            return function(*args, **keywords)

        return checked

    return decorate
