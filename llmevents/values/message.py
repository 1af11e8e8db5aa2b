"""Messages and their parts. One class serves requests, replies and history."""

import base64
import json
from collections.abc import Iterable
from typing import Any, ClassVar, Literal, Self, TypeVar, get_args, overload

import attrs

from llmevents.values import keys, mcp_forms, media, output
from llmevents.values.converters import as_flag, as_object, as_optional_text, as_text
from llmevents.values.errors import ConfigError, ConfigTypeError, OutputError, describe
from llmevents.values.jsonvalue import (
    MAX_DEPTH,
    check_depth,
    encoding_of,
    fix_surrogates,
    to_builtins,
    too_deep,
)
from llmevents.values.outcome import ErrorInfo, StopReason, Usage
from llmevents.values.partial_json import json_text

_T = TypeVar("_T")


@attrs.frozen(kw_only=True)
class Citation:
    """A source for some text. `data` is the provider's own record of it."""

    url: str | None = attrs.field(default=None, converter=as_optional_text)
    title: str | None = attrs.field(default=None, converter=as_optional_text)
    text: str | None = attrs.field(default=None, converter=as_optional_text)
    data: dict[str, Any] = attrs.field(factory=dict, converter=as_object)


def _to_citations(citations: Iterable[Citation] | None) -> tuple[Citation, ...]:
    """A provider's own record of a citation becomes the `data` of one."""
    if not citations:
        return ()
    return tuple(c if isinstance(c, Citation) else Citation(data=c) for c in citations)


@attrs.frozen
class Text:
    """Text for the reader.

    `refusal` flags text in which the model declines. `commentary` flags what the model says on the
    way, such as a plan or a draft, and is not the answer.
    """

    type: ClassVar[Literal["text"]] = "text"
    text: str = attrs.field(converter=as_text)
    refusal: bool = attrs.field(default=False, converter=as_flag)
    citations: tuple[Citation, ...] = attrs.field(default=(), converter=_to_citations)
    commentary: bool = attrs.field(default=False, converter=as_flag, kw_only=True)
    provider_data: dict[str, Any] = attrs.field(factory=dict, converter=as_object, kw_only=True)


@attrs.frozen
class Thinking:
    """The model's reasoning. `text` is empty where the provider sent only a signature."""

    type: ClassVar[Literal["thinking"]] = "thinking"
    text: str = attrs.field(converter=as_text)
    provider_data: dict[str, Any] = attrs.field(factory=dict, converter=as_object, kw_only=True)


@attrs.frozen
class ToolCall:
    """A call that the application must run. Run only those in `Message.tool_calls`.

    `raw_arguments` is the text as it arrived. `arguments` is empty for a call that is not
    `complete`, and for a `"custom"` one, whose input is free text.
    """

    type: ClassVar[Literal["tool_call"]] = "tool_call"
    id: str = attrs.field(converter=as_text)
    name: str = attrs.field(converter=as_text)
    kind: Literal["function", "custom"] = attrs.field(default="function", kw_only=True)
    arguments: dict[str, Any] = attrs.field(factory=dict, converter=as_object)
    raw_arguments: str = attrs.field(default="", converter=as_text, kw_only=True)
    complete: bool = attrs.field(default=True, converter=as_flag, kw_only=True)
    provider_data: dict[str, Any] = attrs.field(factory=dict, converter=as_object, kw_only=True)

    @property
    def toolset(self) -> str | None:
        """The toolset of Claude's that it calls, such as `"browser"`. Your own tools have none."""
        block = self.provider_data.get("block")
        return block.get("toolset_name") if isinstance(block, dict) else None


@attrs.frozen
class ProviderPart:
    """Anything else in a reply, as the provider sent it: its own tool runs, images and so on."""

    type: ClassVar[Literal["provider_part"]] = "provider_part"
    kind: str = attrs.field(converter=as_text)
    data: dict[str, Any] = attrs.field(converter=as_object)
    provider_data: dict[str, Any] = attrs.field(factory=dict, converter=as_object, kw_only=True)


@attrs.frozen(kw_only=True)
class Image:
    """An image to send: `Image(data=path.read_bytes())` or `Image(url=...)`.

    `provider_data` may hold a `detail` and a `cache_control`.
    """

    type: ClassVar[Literal["image"]] = "image"
    data: bytes | None = attrs.field(default=None, repr=False)
    url: str | None = attrs.field(default=None, converter=as_optional_text)
    media_type: str | None = attrs.field(default=None, converter=as_optional_text)
    provider_data: dict[str, Any] = attrs.field(factory=dict, converter=as_object)

    def __attrs_post_init__(self) -> None:
        if (self.data is None) == (self.url is None):
            raise ConfigError("an Image takes either data= or url=")
        if not isinstance(self.data, bytes | None):
            raise ConfigTypeError("Image data is the bytes of the file, such as path.read_bytes()")
        if self.data is not None and self.media_type is None:
            if not (found := media.type_of_data(self.data)):
                raise ConfigError("the image is not PNG, JPEG, GIF or WebP: pass media_type=")
            object.__setattr__(self, "media_type", found)


@attrs.frozen(kw_only=True)
class File:
    """A PDF, text, audio or video file to send: `File(data=path.read_bytes(), name=path.name)`.

    Give one of `data`, `url` and `id`, which names a file that was uploaded to the provider.
    Without `media_type`, the first bytes of `data` decide, or the extension of `name` or `url`.
    """

    type: ClassVar[Literal["file"]] = "file"
    data: bytes | None = attrs.field(default=None, repr=False)
    url: str | None = attrs.field(default=None, converter=as_optional_text)
    id: str | None = attrs.field(default=None, converter=as_optional_text)
    media_type: str | None = attrs.field(default=None, converter=as_optional_text)
    name: str | None = attrs.field(default=None, converter=as_optional_text)
    provider_data: dict[str, Any] = attrs.field(factory=dict, converter=as_object)

    def __attrs_post_init__(self) -> None:
        if [self.data, self.url, self.id].count(None) != 2:
            raise ConfigError("a File takes one of data=, url= and id=")
        if not isinstance(self.data, bytes | None):
            raise ConfigTypeError("File data is the bytes of the file, such as path.read_bytes()")
        found = (
            self.media_type
            or media.type_of_data(self.data or b"")
            or media.type_of_name(self.name or "")
            or media.type_of_url(self.url or "")
        )
        if self.data is not None and not found:
            if b"\0" in self.data and encoding_of(self.data[:4]) != "utf-16":
                raise ConfigError("the type of the file is not known: pass media_type=")
            found = "text/plain"
        object.__setattr__(self, "media_type", found)


# This is what a user's message or a tool result may hold. A `ProviderPart` there is a block in the
# provider's own form, or a kind of content that a later release has added.
Content = Text | Image | File | ProviderPart


def _to_content(content: object) -> tuple[Any, ...]:
    items = content if isinstance(content, list | tuple) else [] if content is None else [content]
    return tuple(item if isinstance(item, Content) else Text(item) for item in items)


@attrs.frozen
class ToolResult:
    """The answer to a tool call. Build one with `Message.tool_result`."""

    type: ClassVar[Literal["tool_result"]] = "tool_result"
    call_id: str = attrs.field(converter=as_text)
    name: str = attrs.field(converter=as_text)
    content: tuple[Content, ...] = attrs.field(converter=_to_content)
    is_error: bool = attrs.field(default=False, converter=as_flag)

    @property
    def text(self) -> str:
        """The text of `content`, joined."""
        return "".join(part.text for part in self.content if isinstance(part, Text))


Part = Text | Thinking | ToolCall | ProviderPart | Image | File | ToolResult
Role = Literal["system", "user", "assistant", "tool"]


def _to_parts(content: Iterable[str | Part]) -> tuple[Part, ...]:
    parts: list[Part] = []
    for item in [content] if isinstance(content, str) else content:
        if isinstance(item, Part):
            parts.append(item)
        elif isinstance(item, str):
            parts.append(Text(item))
        else:
            raise TypeError(f"a message holds strings and parts, not {type(item).__name__}")
    return tuple(parts)


def _result_part(item: object) -> Content:
    """Convert one item of a tool's result. Anything but a part or a string becomes JSON text."""
    if isinstance(item, Content):
        return item
    if isinstance(item, bytes):
        raise TypeError("a tool's result cannot be bytes: decode them, or pass an Image or a File")
    if not isinstance(item, str):
        try:
            item = _as_json(item)
        except RecursionError:
            raise too_deep("a tool's result") from None
    return Text(fix_surrogates(item))


def _as_json(item: object) -> str:
    try:
        text = json.dumps(item, ensure_ascii=False, default=to_builtins)
    except TypeError:  # `json` does not call `default` for a key, such as a date or a UUID.
        text = json.dumps(to_builtins(item), ensure_ascii=False)
    if text.count("[") + text.count("{") > MAX_DEPTH:
        check_depth("a tool's result", json.loads(text))
    return text


def _mcp_part(block: object) -> Content:
    kind = mcp_forms.field(block, "type")
    source = mcp_forms.field(block, "resource") if kind == "resource" else block
    if (text := mcp_forms.field(source, "text")) is not None:
        return _result_part(text)
    if (encoded := mcp_forms.field(source, "data") or mcp_forms.field(source, "blob")) is None:
        return _result_part(mcp_forms.field(block, "value") if kind == "json" else block)
    media_type = mcp_forms.field(source, "mimeType") or "application/octet-stream"
    part = Image if media_type.startswith("image/") else File
    return part(data=base64.b64decode(encoded), media_type=media_type)


def _result_content(content: object) -> tuple[Content, ...]:
    if isinstance(content, list | tuple) and any(isinstance(c, Content) for c in content):
        return tuple(map(_result_part, content))
    return (_result_part(content),)


@attrs.frozen
class Message:
    """One turn of a conversation. The keyword fields are set on a reply.

    `sources` holds the citations that belong to no one text part. `provider_data` holds what a
    provider needs back and no one part has, such as Claude's container.
    """

    role: Role = attrs.field(validator=attrs.validators.in_(get_args(Role)))
    parts: tuple[Part, ...] = attrs.field(default=(), converter=_to_parts)
    id: str | None = attrs.field(default=None, converter=as_optional_text, kw_only=True)
    model: str | None = attrs.field(default=None, converter=as_optional_text, kw_only=True)
    format: str | None = attrs.field(default=None, converter=as_optional_text, kw_only=True)
    provider: str | None = attrs.field(default=None, converter=as_optional_text, kw_only=True)
    stop_reason: StopReason | None = attrs.field(default=None, kw_only=True)
    raw_stop_reason: str | None = attrs.field(
        default=None, converter=as_optional_text, kw_only=True
    )
    usage: Usage = attrs.field(default=Usage(), kw_only=True)
    error: ErrorInfo | None = attrs.field(default=None, kw_only=True)
    sources: tuple[Citation, ...] = attrs.field(default=(), converter=_to_citations, kw_only=True)
    provider_data: dict[str, Any] = attrs.field(factory=dict, converter=as_object, kw_only=True)

    @classmethod
    def system(cls, text: str) -> Self:
        """Instructions for the model."""
        return cls("system", [text])

    @classmethod
    def user(cls, *content: str | Content) -> Self:
        """What the user says: strings, images and files, in order."""
        return cls("user", content)

    @classmethod
    def assistant(cls, *content: str | Part) -> Self:
        """A model turn that you write yourself. It counts as complete."""
        calls = any(isinstance(part, ToolCall) and part.complete for part in content)
        reason = StopReason.TOOL_CALLS if calls else StopReason.STOP
        return cls("assistant", content, stop_reason=reason)

    @classmethod
    def tool_result(cls, call: ToolCall, content: object, is_error: bool = False) -> Self:
        """The result of `call`: a string, an `Image`, a `File`, or a list of those.

        Any other value is sent as JSON. That includes dataclasses, attrs, pydantic and dates.
        An MCP `CallToolResult` keeps its images, its files and its error flag.
        """
        if not isinstance(call, ToolCall):
            raise TypeError("pass the ToolCall itself, from message.tool_calls")
        if not isinstance(content, str) and (from_mcp := mcp_forms.read_result(content)):
            content, is_error = list(map(_mcp_part, from_mcp[0])) or "", is_error or from_mcp[1]
        return cls("tool", [ToolResult(call.id, call.name, _result_content(content), is_error)])

    @property
    def text(self) -> str:
        """The text parts, joined with nothing between."""
        return "".join([part.text for part in self.parts if isinstance(part, Text)])

    @property
    def thinking(self) -> str:
        """The thinking parts, joined with nothing between."""
        return "".join([part.text for part in self.parts if isinstance(part, Thinking)])

    @property
    def complete(self) -> bool:
        """Whether this is a whole answer: not cut off, filtered, failed or cancelled."""
        return self.stop_reason in (StopReason.STOP, StopReason.TOOL_CALLS)

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        """The calls that are safe to run: none unless the message is complete."""
        if not self.complete:
            return ()
        return tuple(part for part in self.parts if isinstance(part, ToolCall) and part.complete)

    @overload
    def parse(self, output_type: type[_T], /) -> _T: ...
    @overload
    def parse(self, output_type: Any = Any, /) -> Any: ...
    def parse(self, output_type: Any = Any, /) -> Any:
        """The answer's JSON, also from inside a code fence, as a value of the given type.

        Text that is `commentary` is not part of the answer.

        Args:
            output_type: A dataclass, attrs, `TypedDict` or pydantic type, or a container of those.
                Without one, the result is plain JSON values.

        Raises:
            OutputError: The answer is not whole, is not JSON, or does not fit the type.
        """
        if not self.complete:
            why = describe(self.error) if self.error else self.stop_reason or "it has not ended"
            raise OutputError(f"the answer is not whole ({why})", self)
        if self.tool_calls:
            raise OutputError("there is no answer yet: the model called a tool", self)
        answer = "".join(p.text for p in self.parts if isinstance(p, Text) and not p.commentary)
        try:
            return output.convert(json_text(answer), output_type)
        except ValueError as error:
            problem = f"the answer does not fit: {error}"
            masked = keys.known.mask(problem)
            raise OutputError(masked, self) from (error if masked is problem else None)
