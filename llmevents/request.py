"""What is asked of a model, in no provider's dialect."""

from typing import Any

import attrs

from llmevents.message import Message


@attrs.frozen
class Tool:
    """A function that the model may call. `parameters` is a JSON Schema for its arguments."""

    name: str
    description: str = ""
    parameters: dict[str, Any] = attrs.Factory(lambda: {"type": "object", "properties": {}})
    strict: bool | None = attrs.field(default=None, kw_only=True)


@attrs.frozen(kw_only=True)
class Request:
    """The arguments of `Client.stream`, as `message_start` reports them. No credentials.

    A dict among `tools` is one of the provider's own tools, and is sent as it is.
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
    buffered: bool = False
