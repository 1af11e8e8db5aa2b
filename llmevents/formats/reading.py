"""Reads the JSON body of a request as a `Request`."""

from collections.abc import Mapping
from typing import Any

from llmevents.formats.registry import check_format
from llmevents.jsonvalue import loads_frame
from llmevents.request import Request


def from_wire(
    body: Mapping[str, Any] | str | bytes, format: str, *, model: str | None = None
) -> Request:
    """Read the JSON body of a request. Bad input raises `ValueError`."""
    check_format(format)
    if isinstance(body, str | bytes):
        body = loads_frame(body.encode() if isinstance(body, str) else body)
    if not isinstance(body, Mapping):
        raise ValueError("the body is not a JSON object")
    return Request(model=model or str(body.get("model", "")), messages=(), extra_body=dict(body))
