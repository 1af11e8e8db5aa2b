"""Decodes Claude's replies through Bedrock's InvokeModel.

A non-streamed reply is Anthropic's own. In a stream, each `chunk` frame holds one of Anthropic's
events in base64.
"""

from typing import Any

import msgspec

from llmevents.formats.anthropic.decode import AnthropicDecoder
from llmevents.formats.decoder import Wire
from llmevents.values.errors import malformed
from llmevents.values.jsonvalue import Json, loads_frame


class _Chunk(Wire):
    data: bytes | None = msgspec.field(default=None, name="bytes")
    message: Any = None


class InvokeDecoder(AnthropicDecoder):
    wire = _Chunk  # type: ignore[assignment]

    @staticmethod
    def recognises(name: str, frame: Json) -> bool:
        return name == "chunk" and "bytes" in frame

    @staticmethod
    def owns(name: str) -> bool:
        return name == "chunk"

    def read(self, name: str, frame: Any) -> None:
        if frame.data is None:
            if frame.message:
                self.fail({"message": frame.message})
            return
        try:
            event = loads_frame(frame.data)
        except ValueError:
            raise malformed("a chunk does not hold JSON") from None
        super().read("", msgspec.convert(event, AnthropicDecoder.wire))
