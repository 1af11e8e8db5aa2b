"""The wire formats, by name. A format's code is imported when it is first used."""

import functools
import importlib
import re
from typing import Any, Protocol, cast

from llmevents.errors import unknown_name
from llmevents.formats.decoder import Decoder
from llmevents.formats.encoding import Dialect, Json
from llmevents.message import Message
from llmevents.request import Request

_DECODERS = {
    "openai-chat": "ChatDecoder",
    "anthropic": "AnthropicDecoder",
    "openai-responses": "ResponsesDecoder",
    "gemini": "GeminiDecoder",
    "ollama": "OllamaDecoder",
    "bedrock": "BedrockDecoder",
}
FORMATS = tuple(_DECODERS)


class Encoder(Protocol):
    """What a format's `encode` module holds."""

    CALL_ID: re.Pattern[str]

    def path(self, request: Request) -> str: ...

    def history(self, messages: list[Message], dialect: Dialect) -> Json: ...

    def options(self, request: Request, dialect: Dialect) -> Json: ...


def check_format(format: str) -> str:
    if format not in FORMATS:
        raise unknown_name("format", format, FORMATS)
    return format


def _module(format: str, name: str) -> Any:
    return importlib.import_module(f"{__package__}.{format.replace('-', '_')}.{name}")


@functools.cache
def decoder_for(format: str) -> type[Decoder[Any]]:
    return cast(type[Decoder[Any]], getattr(_module(format, "decode"), _DECODERS[format]))


def encoder_for(format: str) -> Encoder:
    return cast(Encoder, _module(format, "encode"))


def sniff(name: str, frame: Json) -> str | None:
    return next((f for f in FORMATS if decoder_for(f).recognises(name, frame)), None)
