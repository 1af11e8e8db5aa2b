"""Where a request goes: the host, the format and the model, and how that host differs."""

import re
from typing import Literal

import attrs


@attrs.frozen(kw_only=True)
class Dialect:
    """The ways in which hosts of one format differ about requests. Most are for Chat Completions.

    Attributes:
        max_tokens_field: The name of the field that holds the token limit.
        include_usage: Whether a streaming request asks for usage, with `stream_options`.
        thinking_history: How earlier thinking is sent back. "reasoning" and "reasoning_content"
            name a field of the message, "details" uses `reasoning_details`, "chunk" puts the
            thinking in the content list, "same" uses the fields that it came in, and "" leaves it
            out.
        thinking_switch: Which field turns thinking on or off: `reasoning_effort` ("effort"),
            `thinking.type` ("type"), `reasoning` ("reasoning"), `enable_thinking` ("enable") or
            `chat_template_kwargs` ("template").
        thinking_always: Whether every assistant message must have the field that `thinking_history`
            names, even if it is empty.
        forces_while_thinking: Whether a tool call can be forced while the model thinks.
        encrypted_reasoning: When a Responses request asks for encrypted reasoning. Some hosts send
            none unless they are asked, and others refuse the field.
        call_id: The pattern for tool call ids, if the host's is stricter than the format's.
        checks_history: Whether the host refuses some characters in a call's id or name.
        user_after_tool: Whether a user message may directly follow a tool message. If not, a short
            assistant message is inserted between them.
        turns: "joined" makes one message of neighbours that have the same role. "template" also
            puts every system message first and a user's turn next, as chat templates demand.
        named_roles: The roles whose messages may have a `name`.
        cache_marks: Whether the host takes `cache_control`. With "given", `cache=True` adds marks
            only for a model that is named as Claude, since the host may refuse them.
        files: The files that it takes, besides text: "document", "audio" and "video" as bytes, each
            of those with "_url", and "id".
        file_parts: Whose shape the content parts for files have.
        audio_formats: The formats of audio that it takes, if they are few.
        schemas: The output schemas that it takes: "any", those for an "object", or "none".
        closed_schemas: Whether it enforces a schema only in OpenAI's strict form.
        max_stops: The most stop sequences that it takes.
        url_sources: Whether an Anthropic request may give an image or a file by its URL.
        common_images: Whether OpenAI's formats take only JPEG, PNG, GIF and WebP there.
        model_in_path: Whether an Anthropic request names its model in the path, as on Vertex.
    """

    max_tokens_field: str = "max_tokens"
    include_usage: bool = True
    thinking_history: Literal["", "reasoning", "reasoning_content", "details", "chunk", "same"] = ""
    thinking_switch: Literal["effort", "type", "reasoning", "enable", "template"] = "effort"
    thinking_always: bool = False
    forces_while_thinking: bool = True
    encrypted_reasoning: Literal["never", "thinking", "always"] = "never"
    call_id: re.Pattern[str] | None = None
    checks_history: bool = False
    user_after_tool: bool = True
    turns: Literal["any", "joined", "template"] = "any"
    named_roles: tuple[str, ...] = ("system", "user", "assistant")
    cache_marks: Literal["none", "given", "all"] = "none"
    files: tuple[str, ...] = ()
    file_parts: Literal["openai", "mistral"] = "openai"
    audio_formats: tuple[str, ...] | None = None
    schemas: Literal["any", "object", "none"] = "any"
    closed_schemas: bool = True
    max_stops: int | None = None
    url_sources: bool = True
    common_images: bool = False
    model_in_path: bool = False


@attrs.frozen
class Target:
    """The destination of one request.

    Attributes:
        model: Empty if it is not known, as in `to_wire`.
        warnings: What the encoders had to leave out or change. The caller is told in one warning.
    """

    provider: str
    format: str
    dialect: Dialect
    model: str
    warnings: list[str] = attrs.Factory(list)

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)

    def leave_out(self, what: str) -> None:
        self.warn(f"{self.provider} has no place for {what}, so it is left out.")
