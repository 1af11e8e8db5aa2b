"""What the request encoders share."""

import base64
import re
from collections.abc import Iterable
from typing import Any, Literal

import attrs

from llmevents.errors import ConfigError
from llmevents.message import Image, Message, ToolCall, ToolResult

Json = dict[str, Any]


@attrs.frozen(kw_only=True)
class Dialect:
    """Where servers that share a format disagree about requests."""

    max_tokens_field: str = "max_tokens"
    include_usage: bool = True
    # The field in which thinking goes back, and how thinking is switched on.
    thinking_history: Literal["", "reasoning", "reasoning_content", "details", "chunk"] = ""
    thinking_switch: Literal["effort", "type", "reasoning", "enable", "template"] = "effort"
    thinking_always: bool = False  # Every assistant turn must carry the field.
    call_id: re.Pattern[str] | None = None  # Stricter than the format's own rule.
    user_after_tool: bool = True


def given(**fields: Any) -> Json:
    """Only what the caller gave is sent."""
    return {name: value for name, value in fields.items() if value not in (None, "", [], {})}


def base64_of(image: Image) -> str:
    return base64.b64encode(image.data or b"").decode()


def url_of(image: Image) -> str:
    return image.url or f"data:{image.media_type};base64,{base64_of(image)}"


def require_data(image: Image, provider: str) -> Image:
    if image.data is None:
        raise ConfigError(f"{provider} takes no image URLs: pass Image(data=...) instead")
    return image


def arguments_of(call: ToolCall) -> Json:
    """Free text is wrapped for formats that know only JSON arguments."""
    return {"input": call.raw_arguments} if call.kind == "custom" else call.arguments


def result_text(result: ToolResult) -> str:
    """For formats that have no error flag."""
    return f"Error: {result.text}" if result.is_error else result.text


def system_texts(messages: Iterable[Message]) -> list[str]:
    return [message.text for message in messages if message.role == "system"]


def merge_turns(turns: Iterable[tuple[str, list[Json]]], field: str = "content") -> list[Json]:
    """Drops empty turns and joins neighbours of one role, for formats whose roles alternate."""
    merged: list[Json] = []
    for role, blocks in turns:
        if merged and merged[-1]["role"] == role:
            merged[-1][field] += blocks
        elif blocks:
            merged.append({"role": role, field: blocks})
    return merged


def effort_of(thinking: bool | int | str, provider: str) -> str:
    if isinstance(thinking, bool):
        return "medium" if thinking else "none"
    if isinstance(thinking, int):
        raise ConfigError(f'{provider} takes no thinking budget: pass thinking="high" or the like')
    return thinking
