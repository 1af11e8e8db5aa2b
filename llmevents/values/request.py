"""What is asked of a model, in no provider's dialect."""

import re
import typing
from collections.abc import Callable
from typing import Any

import attrs

from llmevents.values.converters import as_flag, as_object, as_optional_flag, as_text
from llmevents.values.errors import ConfigError, ConfigTypeError
from llmevents.values.functions import Signature
from llmevents.values.message import Message
from llmevents.values.output import schema_of


def _as_description(value: object) -> str:
    if value and isinstance(value, dict):
        raise ConfigTypeError("a Tool's description is a string. Pass the schema as parameters=")
    return as_text(value or None)


def _as_parameters(value: Any) -> Any:
    is_type = isinstance(value, type) or typing.get_origin(value) is not None
    return schema_of(value, "parameters") if is_type else value


@attrs.frozen
class Tool:
    """A function that the model may call.

    Attributes:
        parameters: A JSON Schema for its arguments. You can give a dataclass, attrs, `TypedDict` or
            pydantic type in its place.
        strict: Have the provider hold the model to that schema.
        provider_data: It may hold a `cache_control`.
    """

    name: str = attrs.field(converter=as_text)
    description: str = attrs.field(default="", converter=_as_description)
    parameters: dict[str, Any] = attrs.field(
        factory=lambda: {"type": "object", "properties": {}}, converter=_as_parameters
    )
    strict: bool | None = attrs.field(default=None, converter=as_optional_flag, kw_only=True)
    provider_data: dict[str, Any] = attrs.field(factory=dict, converter=as_object, kw_only=True)

    @staticmethod
    def from_function(
        function: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        strict: bool | None = None,
    ) -> "FunctionTool":
        """Describe a typed function, sync or async, by its name, docstring and annotations.

        To describe an argument, write its type as `Annotated[str, "The city's name"]`.
        """
        signature = Signature(function)
        if not re.fullmatch(r"[\w-]{1,64}", name := name or signature.name, re.ASCII):
            raise ConfigError(
                f"no model takes a tool named {name!r:.80}: pass name= to Tool.from_function"
            )
        about = signature.description if description is None else description
        return FunctionTool(
            name, about, signature.schema, strict=strict, function=function, check=signature.check
        )


@attrs.frozen
class FunctionTool(Tool):
    """What `Tool.from_function` returns. A request holds only the plain `Tool`.

    Attributes:
        function: The function.
        check: Turns a call's `arguments` into the function's, or raises `ValueError`.
    """

    function: Callable[..., Any] = attrs.field(kw_only=True)
    check: Callable[[dict[str, Any]], dict[str, Any]] = attrs.field(
        eq=False, repr=False, kw_only=True
    )


@attrs.frozen(kw_only=True)
class Request:
    """The arguments of `Client.stream`, as `message_start` reports them. No credentials.

    A dict among `tools` is one of the provider's own tools, and is sent as it is. `output` is a
    JSON Schema, also if the call was given a type. The call's `headers` are not here.
    """

    model: str
    messages: tuple[Message, ...]
    system: str | None = None
    tools: tuple[Tool | dict[str, Any], ...] = ()
    tool_choice: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    thinking: bool | int | str | None = None
    extra_body: dict[str, Any] = attrs.Factory(dict)
    buffered: bool = attrs.field(default=False, converter=as_flag)
    output: dict[str, Any] | None = None
    stop: tuple[str, ...] = ()
    cache: bool = attrs.field(default=False, converter=as_flag)
