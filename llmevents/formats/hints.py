"""Hints: what a message or a tool carries in its provider data that only some providers take.

They are a message's `name`, an image's `detail`, a `cache_control` mark, and the signed thinking of
an OpenAI-style dict. `place` removes those that the provider has no place for, with a warning, and
adds the marks for `cache=True`. The encoders then send every hint that they find.
"""

import operator
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import attrs

from llmevents.formats.encoding import cache_mark
from llmevents.formats.models import model_of
from llmevents.formats.target import Target
from llmevents.values.jsonvalue import Json
from llmevents.values.message import File, Image, Message, Part, Text, ToolCall, ToolResult
from llmevents.values.request import Request, Tool

_T = TypeVar("_T", bound=Part | Message | Tool)

_LABELS = {
    "name": "a message's name",
    "detail": "an image's detail",
    "cache_control": "cache_control",
    "reasoning_details": "reasoning_details",
    "thinking_blocks": "thinking_blocks",
}
SIGNED = ("thinking_blocks", "reasoning_details")
# Claude refuses a request with more marks than this, on any host.
_MAX_MARKS = 4
_MARK = {"type": "ephemeral"}
BREAKPOINT = {"prompt_cache_breakpoint": {"mode": "explicit"}}  # It is OpenAI's form of a mark.


def place(request: Request, target: Target, taken: Collection[str]) -> Request:
    """Return the request with only the hints in `taken`. Its history has been prepared.

    Besides the names of hints, `taken` holds "tool_cache_control" if a tool may have a mark, and
    "cache" if `cache=True` needs marks.
    """

    def keep(item: _T, names: Collection[str] = taken) -> _T:
        lost = [name for name in _LABELS if name in _data(item) and name not in names]
        for name in lost:
            if _data(item)[name] != "auto":
                target.leave_out(_LABELS[name])
        return _without(item, lost)

    def keep_in(message: Message) -> Message:
        # A reply's signed thinking is the provider's own record, and not a hint from the caller.
        names = {*taken, *SIGNED} if message.format else taken
        return _map_parts(keep(message, names), lambda part: keep(part, names))

    for_tools = ["cache_control"] if "tool_cache_control" in taken else []
    tools = tuple(keep(t, for_tools) if isinstance(t, Tool) else t for t in request.tools)
    if not (request.cache or any(map(_has_data, request.messages))):
        return _limit_marks(attrs.evolve(request, tools=tools), target, in_messages=0)
    messages = [keep_in(each) if _has_data(each) else each for each in request.messages]
    if request.cache and "cache" in taken:
        messages = _add_marks(messages, tools, in_replies=not model_of(target).cache_breakpoints)
    messages = list(map(_with_one_mark_per_result, messages))
    marks = sum(_is_marked(part) for message in messages for part in message.parts)
    request = attrs.evolve(request, tools=tools, messages=tuple(messages))
    return _limit_marks(request, target, in_messages=marks)


def _has_data(message: Message) -> bool:
    for part in message.parts:
        if any(map(_data, part.content)) if isinstance(part, ToolResult) else part.provider_data:
            return True
    return bool(message.provider_data)


def _add_marks(
    messages: list[Message], tools: tuple[Tool | Json, ...], *, in_replies: bool
) -> list[Message]:
    """Mark the end of the history, and the end of the system prompt, which other chats share.

    No mark may come before a longer-lived one. So if one of the caller's has a `ttl`, only the end
    of the history is marked.
    """
    roles = ("user", "tool", "assistant") if in_replies else ("user", "tool")
    conversation = [n for n, message in enumerate(messages) if message.role in roles]
    system = [n for n, message in enumerate(messages) if message.role == "system"]
    given = [mark for m in messages for part in m.parts if (mark := cache_mark(part))]
    wanted = conversation[-1:] + ([] if any("ttl" in mark for mark in given) else system[-1:])
    ends = wanted[: max(0, _MAX_MARKS - len(given) - sum(map(_is_marked, tools)))]
    return [
        attrs.evolve(message, parts=with_mark(message.parts, _MARK)) if n in ends else message
        for n, message in enumerate(messages)
    ]


def with_mark(parts: tuple[Part, ...], mark: Any) -> tuple[Part, ...]:
    """The parts, with a cache mark on the last one that can have it, unless that has one."""
    for n, part in reversed(list(enumerate(parts))):
        if isinstance(part, ToolResult):
            part = attrs.evolve(part, content=with_mark((*part.content,) or (Text(""),), mark))
        elif isinstance(part, Image | File | ToolCall) or (
            isinstance(part, Text) and (part.text.strip() or len(parts) == 1)
        ):
            part = attrs.evolve(part, provider_data={"cache_control": mark} | part.provider_data)
        else:
            continue
        return (*parts[:n], part, *parts[n + 1 :])
    return parts


def _with_one_mark_per_result(message: Message) -> Message:
    """Keep only the last mark in each tool result, since most formats mark a result as a whole."""

    def last_only(result: ToolResult) -> ToolResult:
        earlier = [n for n, item in enumerate(result.content) if cache_mark(item)][:-1]
        content = [
            _unmarked(item) if n in earlier else item for n, item in enumerate(result.content)
        ]
        return attrs.evolve(result, content=content)

    if message.role != "tool":
        return message
    parts = [last_only(part) if isinstance(part, ToolResult) else part for part in message.parts]
    return attrs.evolve(message, parts=parts)


def _limit_marks(request: Request, target: Target, *, in_messages: int) -> Request:
    """Remove the earliest marks that are over the limit. A later mark covers their text too.

    The tools keep their marks in preference to the messages.
    """
    on_tools = [n for n, tool in enumerate(request.tools) if _is_marked(tool)]
    excess = len(on_tools) + in_messages - _MAX_MARKS
    if excess <= 0:
        return request
    target.warn(f"Only the last {_MAX_MARKS} cache marks are sent.")

    def trim(part: Part) -> Part:
        nonlocal excess
        if excess <= 0 or not _is_marked(part):
            return part
        excess -= 1
        return _without(part, ["cache_control"])

    dropped = on_tools[:-_MAX_MARKS]
    return attrs.evolve(
        request,
        tools=tuple(_unmarked(t) if n in dropped else t for n, t in enumerate(request.tools)),
        messages=tuple(_map_parts(message, trim) for message in request.messages),
    )


def _is_marked(item: Part | Tool | Json) -> bool:
    return bool(item.get("cache_control") if isinstance(item, dict) else cache_mark(item))


def _unmarked(item: Any) -> Any:
    """Return a part, a tool or the dict of a provider's own tool, without its cache mark."""
    if isinstance(item, dict):
        return {name: value for name, value in item.items() if name != "cache_control"}
    return _without(item, ["cache_control"])


def _map_parts(message: Message, change: Callable[[Any], Any]) -> Message:
    parts = [
        attrs.evolve(part, content=list(map(change, part.content)))
        if isinstance(part, ToolResult)
        else change(part)
        for part in message.parts
    ]
    is_same = all(map(operator.is_, parts, message.parts))
    return message if is_same else attrs.evolve(message, parts=parts)


def _data(item: Any) -> dict[str, Any]:
    data: dict[str, Any] = item.provider_data
    return data


def _without(item: _T, names: list[str]) -> _T:
    kept = {name: value for name, value in _data(item).items() if name not in names}
    return attrs.evolve(item, provider_data=kept) if names else item  # type: ignore[arg-type]
