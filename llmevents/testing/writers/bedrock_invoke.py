"""Writes a scripted reply as Claude's through Bedrock's InvokeModel."""

import base64
from collections.abc import Iterator

from llmevents.testing.writers import anthropic
from llmevents.testing.writers.anthropic import whole
from llmevents.testing.writers.bedrock import CONTENT_TYPE, error_body, error_frame, frame
from llmevents.testing.writers.script import Script, Written

__all__ = ["CONTENT_TYPE", "KEEP_ALIVE", "error_body", "error_frame", "stream", "whole"]


def _chunk(event: bytes) -> bytes:
    return frame("chunk", {"bytes": base64.b64encode(event).decode()})


KEEP_ALIVE = _chunk(b'{"type":"ping"}')


def stream(script: Script) -> Iterator[Written]:
    for event, text in anthropic.stream(script):
        yield _chunk(event.partition(b"data: ")[2].strip()), text
