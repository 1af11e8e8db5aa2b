"""A typed function's signature as a JSON Schema, and the checking of a model's arguments for it."""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable
from typing import Any

from llmevents.values.errors import ConfigError, ConfigTypeError
from llmevents.values.jsonvalue import Json, dumps
from llmevents.values.output import convert, schema_of

_UNNAMED = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD


class Signature:
    """The parameters become the fields of a dataclass, which is then read as `output=` would be."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function) or isinstance(function, type):
            raise ConfigTypeError(f"a tool is a function, not {function!r:.80}")
        named: Any = function.func if isinstance(function, functools.partial) else function
        self.name: str = getattr(named, "__name__", type(named).__name__)
        self.description = inspect.getdoc(named) or ""
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError(f"the tool {self.name} yields: have it call current_tool().progress")
        try:
            parameters = inspect.signature(function, eval_str=True).parameters.values()
        except NameError as error:
            raise ConfigError(
                f"the types of the tool {self.name} cannot be found: {error}"
            ) from None
        # What a partial has fixed is the application's choice, and is not offered to the model.
        fixed = function.keywords if isinstance(function, functools.partial) else {}
        offered = [p for p in parameters if p.kind not in _UNNAMED and p.name not in fixed]
        if any(p.kind is p.POSITIONAL_ONLY for p in offered):
            raise ConfigError(f"the tool {self.name} must take its arguments by name")
        notes = {p.name: getattr(p.annotation, "__metadata__", ()) for p in offered}
        self._type: Any = dataclasses.make_dataclass(
            "Arguments", map(_field, offered), kw_only=True
        )
        extras = [
            *(note for each in notes.values() for note in each),
            *(p.default for p in offered),
        ]
        if any(
            type(each).__module__.startswith(("pydantic", "annotated_types")) for each in extras
        ):
            import pydantic

            self._type = pydantic.create_model("Arguments", **dict(map(_pydantic_field, offered)))
        schema = schema_of(self._type, f"each type of the tool {self.name}")
        self.schema: Json = {k: v for k, v in schema.items() if k not in ("title", "description")}
        self._names = list(notes)
        for name, each in notes.items():
            if words := [note for note in each if isinstance(note, str)]:
                self.schema["properties"][name]["description"] = " ".join(words)

    def check(self, arguments: Json) -> Json:
        """Return the arguments as the function's types. Raises `ValueError` if they do not fit."""
        if unknown := [name for name in arguments if name not in self._names]:
            raise ValueError(f"there is no argument {unknown[0]!r:.80}. It takes {self._names}")
        value = convert(dumps(arguments), self._type)
        return {name: getattr(value, name) for name in self._names}


def _type_of(parameter: inspect.Parameter) -> Any:
    return typing.Any if parameter.annotation is parameter.empty else parameter.annotation


def _field(parameter: inspect.Parameter) -> Any:
    default = dataclasses.MISSING if parameter.default is parameter.empty else parameter.default
    if default.__hash__ is None:  # A dataclass refuses a default that can be changed.
        return (
            parameter.name,
            _type_of(parameter),
            dataclasses.field(default_factory=lambda: default),
        )
    return parameter.name, _type_of(parameter), dataclasses.field(default=default)


def _pydantic_field(parameter: inspect.Parameter) -> Any:
    default = ... if parameter.default is parameter.empty else parameter.default
    return parameter.name, (_type_of(parameter), default)
