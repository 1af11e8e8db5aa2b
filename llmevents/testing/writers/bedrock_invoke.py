"""Writes a scripted reply as Claude's through Bedrock's InvokeModel."""

import base64
from collections.abc import Iterator

from llmevents.testing.writers import anthropic, bedrock
from llmevents.testing.writers.script import Script, Written

CONTENT_TYPE = bedrock.CONTENT_TYPE
whole, error_body, error_frame = anthropic.whole, bedrock.error_body, bedrock.error_frame


def _chunk(event: bytes) -> bytes:
    return bedrock.frame("chunk", {"bytes": base64.b64encode(event).decode()})


KEEP_ALIVE = _chunk(b'{"type":"ping"}')


def stream(script: Script) -> Iterator[Written]:
    for event, text in anthropic.stream(script):
        yield _chunk(event.partition(b"data: ")[2].strip()), text
