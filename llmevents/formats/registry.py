"""The wire formats, by name. A format's code is imported when it is first used."""

import functools
import importlib
import re
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Protocol, cast

from llmevents.formats.decoder import Decoder
from llmevents.formats.target import Target
from llmevents.values.errors import ConfigError, unknown_name
from llmevents.values.jsonvalue import Json
from llmevents.values.message import Message, ProviderPart
from llmevents.values.request import Request

# The name of the decoder class in each format's `decode` module. `sniff` tries them in this order.
_DECODERS = {
    "openai-chat": "ChatDecoder",
    "anthropic": "AnthropicDecoder",
    "openai-responses": "ResponsesDecoder",
    "gemini": "GeminiDecoder",
    "ollama": "OllamaDecoder",
    "bedrock": "BedrockDecoder",
    "gemini-interactions": "InteractionsDecoder",
    "bedrock-invoke": "InvokeDecoder",
}
FORMATS = tuple(_DECODERS)
SENT_FORMATS = tuple(format for format in FORMATS if format != "bedrock-invoke")
# These are what chat pages post. They can only be read, by `from_wire`.
BROWSER_FORMATS = ("ai-sdk", "ag-ui")


class Encoder(Protocol):
    """The interface of a format's `encode` module.

    Attributes:
        CALL_ID: The pattern that a tool call's id must match. `history.prepare` replaces other ids.
    """

    CALL_ID: re.Pattern[str]

    # This is the path to append to the provider's base URL.
    def path(self, request: Request, target: Target) -> str: ...

    # These body fields carry `messages`, which come from `history.prepare` and `hints.place`.
    def history(self, messages: Sequence[Message], target: Target) -> Json: ...

    # These are the other body fields, such as the model, the tools and the token limit.
    def options(self, request: Request, target: Target) -> Json: ...

    # These are the hints that the format has a place for. See `hints.place`.
    def hints(self, target: Target) -> set[str]: ...

    # This says whether a provider part in a user's message is a block of this format.
    def takes(self, part: ProviderPart) -> bool: ...

    # This says whether a history that opens with the assistant would be refused.
    def needs_user_first(self, target: Target) -> bool: ...


def check_format(format: str) -> str:
    if format not in FORMATS:
        raise unknown_name("format", format, FORMATS)
    return format


def check_sent_format(format: str) -> str:
    if check_format(format) not in SENT_FORMATS:
        raise ConfigError(f'{format} can only be read: send "bedrock" or "anthropic" instead')
    return format


def _module(format: str, name: str) -> Any:
    return importlib.import_module(f"{__package__}.{format.replace('-', '_')}.{name}")


@functools.cache
def decoder_for(format: str) -> type[Decoder[Any]]:
    return cast(type[Decoder[Any]], getattr(_module(format, "decode"), _DECODERS[format]))


@functools.cache
def encoder_for(format: str) -> Encoder:
    return cast(Encoder, _module(format, "encode"))


def reader_for(format: str) -> ModuleType:
    """The module that reads the format's requests. See `wire_request.py`."""
    if format in BROWSER_FORMATS:
        return cast(ModuleType, _module("browser", format.replace("-", "_")))
    if format not in FORMATS:
        raise unknown_name("format", format, FORMATS + BROWSER_FORMATS)
    return cast(ModuleType, _module(format, "request"))


def sniff(name: str, frame: Json) -> str | None:
    """Return the name of the first format that recognises this frame, or `None`."""
    return next((f for f in FORMATS if decoder_for(f).recognises(name, frame)), None)
