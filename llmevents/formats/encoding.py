"""Helpers that the request encoders share."""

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
    """The ways in which servers that use the Chat Completions format differ about requests.

    Attributes:
        max_tokens_field: The name of the field that holds the token limit.
        include_usage: Whether a streaming request asks for usage, with `stream_options`.
        thinking_history: How earlier thinking is sent back. "reasoning" and "reasoning_content"
            name a field of the message, "details" uses `reasoning_details`, "chunk" puts the
            thinking in the content list, and "" leaves it out.
        thinking_switch: Which field turns thinking on or off: `reasoning_effort` ("effort"),
            `thinking.type` ("type"), `reasoning` ("reasoning"), `enable_thinking` ("enable") or
            `chat_template_kwargs` ("template").
        thinking_always: Whether every assistant message must have the field that `thinking_history`
            names, even if it is empty.
        call_id: The pattern for tool call ids, if the server's is stricter than the format's.
        user_after_tool: Whether a user message may directly follow a tool message. If not, a short
            assistant message is inserted between them.
    """

    max_tokens_field: str = "max_tokens"
    include_usage: bool = True
    thinking_history: Literal["", "reasoning", "reasoning_content", "details", "chunk"] = ""
    thinking_switch: Literal["effort", "type", "reasoning", "enable", "template"] = "effort"
    thinking_always: bool = False
    call_id: re.Pattern[str] | None = None
    user_after_tool: bool = True


def given(**fields: Any) -> Json:
    """Return the fields that are not `None` or empty, so that unset options are not sent.

    `False` and 0 are kept.
    """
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
    """Return a call's arguments as a JSON object.

    A custom tool's input is free text, so it is wrapped for formats that accept only JSON.
    """
    return {"input": call.raw_arguments} if call.kind == "custom" else call.arguments


def result_text(result: ToolResult) -> str:
    """Return a result's text, prefixed if it is an error, for formats that have no error flag."""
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
    """Convert the `thinking` option to an effort level, for an API that takes no token budget."""
    if isinstance(thinking, bool):
        return "medium" if thinking else "none"
    if isinstance(thinking, int):
        raise ConfigError(f'{provider} takes no thinking budget: pass thinking="high" or the like')
    return thinking
