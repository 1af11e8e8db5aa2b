"""Replaces the methods of HTTP libraries with our wrappers, and puts them back."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

Method = Callable[..., Any]

# Each patch has a class, a method's name, the original, and our wrapper.
_patches: list[tuple[type, str, Method, Method]] = []
_warned: set[str] = set()


class UnknownVersionError(Exception):
    """The library is not built as the hook expects."""


def require(function: Any, *parameters: str) -> None:
    """Raise unless the function has these parameters. Another tool's wrapper may take anything."""
    found = inspect.signature(function).parameters
    takes_any = any(each.kind is each.VAR_POSITIONAL for each in found.values())
    if missing := [name for name in parameters if name not in found and not takes_any]:
        raise UnknownVersionError(f"{function.__qualname__} has no parameter {missing[0]}")


def patch(cls: type, name: str, wrap: Callable[[Method], Method]) -> None:
    """Replace a method with `wrap(method)`, unless it has that wrapper from an earlier install."""
    original = getattr(cls, name)
    if not any(each[:2] == (cls, name) and _is_in_chain(each[3], original) for each in _patches):
        wrapper = functools.wraps(original)(wrap(original))
        _patches.append((cls, name, original, wrapper))
        setattr(cls, name, wrapper)


def restore_all() -> None:
    """Put the original methods back.

    A wrapper that another tool has since wrapped must stay. It does nothing while no tap listens.
    """
    for each in list(_patches):
        cls, name, original, wrapper = each
        if vars(cls).get(name) is wrapper:
            setattr(cls, name, original)
            _patches.remove(each)


@contextlib.contextmanager
def warning_if_unknown(library: str) -> Iterator[None]:
    """Turn an exception in the block into one warning that this version of `library` is unknown."""
    try:
        yield
    except Exception as error:
        if library not in _warned:
            _warned.add(library)
            advice = f"the tap does not know this version of {library}, and will miss its calls"
            warnings.warn(f"{advice}: {error}", RuntimeWarning, stacklevel=1)


def _is_in_chain(wrapper: Method, method: Method) -> bool:
    return inspect.unwrap(method, stop=lambda each: each is wrapper) is wrapper
