"""The content table: for every field of every event, whether it holds content.

Content is whatever a user, a model or a tool has said, and whatever may quote that. Redaction, the
audit log's `metadata` level and erasure, `EventLogger` and `SSEBody`'s `reveal=` all read this
table. A field that is not listed counts as content that no browser may see, and a test fails until
it is listed.
"""

import enum
import functools
import typing
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import attrs

from llmevents.values import events as ev
from llmevents.values import message as msg
from llmevents.values.outcome import AdvisorUsage, ErrorInfo, Observation, Usage
from llmevents.values.request import Request, Tool

_T = TypeVar("_T")
Private = Literal["request", "metadata", "provider_data", "raw_frames", "errors"]


class Kind(enum.Enum):
    """What sort of thing a field holds.

    Attributes:
        STRUCTURE: An id, a name, a count or a category. It is never content.
        RECORD: A record that has fields of several kinds.
        TAGS: The application's own `metadata`. It is there to be logged.
        PERSON: Who acted. It is logged and erased as tags are, and no browser gets it.
        CODE: It should be one word, but some servers put a sentence there.
        CONTENT: What a user, a model or a tool has said, or whatever may quote that.
        OPAQUE: Content that is in pieces or encrypted, so it cannot be searched.
    """

    STRUCTURE = enum.auto()
    RECORD = enum.auto()
    TAGS = enum.auto()
    PERSON = enum.auto()
    CODE = enum.auto()
    CONTENT = enum.auto()
    OPAQUE = enum.auto()


@attrs.frozen
class Rule:
    """What one field holds.

    Attributes:
        private: If it is set, a browser sees the field only if `reveal=` has this name.
    """

    kind: Kind
    private: Private | None = None

    @property
    def is_content(self) -> bool:
        return self.kind in (Kind.CONTENT, Kind.OPAQUE)


_PLAIN, _RECORD, _CONTENT = Rule(Kind.STRUCTURE), Rule(Kind.RECORD), Rule(Kind.CONTENT)
_TAGS = Rule(Kind.TAGS, "metadata")
_SIGNATURES = Rule(Kind.OPAQUE, "provider_data")
_PROVIDERS_RECORD = Rule(Kind.CONTENT, "provider_data")
UNLISTED = Rule(Kind.CONTENT, "provider_data")


def _row(structure: str, content: str = "", **others: Rule) -> dict[str, Rule]:
    return (
        dict.fromkeys(structure.split(), _PLAIN) | dict.fromkeys(content.split(), _CONTENT) | others
    )


def _event(structure: str, content: str = "", **others: Rule) -> dict[str, Rule]:
    return _row(f"stream_id seq time {structure}", content, **others)


# Each row names the fields that are structure, then those that are content, then any others.
TABLE: dict[type, dict[str, Rule]] = {
    ev.MessageStart: _event(
        "provider model parent_id parent_tool tapped",
        request=Rule(Kind.CONTENT, "request"),
        server=Rule(Kind.STRUCTURE, "request"),
        metadata=_TAGS,
    ),
    ev.TextStart: _event("block refusal commentary"),
    ev.TextDelta: _event("block", "delta"),
    ev.TextEnd: _event("block complete", "text"),
    ev.ThinkingStart: _event("block"),
    ev.ThinkingDelta: _event("block", "delta"),
    ev.ThinkingEnd: _event("block complete", "text"),
    ev.ToolCallStart: _event("block id name"),
    ev.ToolCallDelta: _event("block id", "delta"),
    ev.ToolCallEnd: _event("block complete", "call"),
    ev.CitationAdded: _event("block", "citation"),
    ev.PartAdded: _event("block", "part"),
    ev.Retry: _event("attempt delay", error=_RECORD),
    ev.RawFrame: _event(
        "", name=Rule(Kind.STRUCTURE, "raw_frames"), data=Rule(Kind.OPAQUE, "raw_frames")
    ),
    ev.MessageEnd: _event("observation", message=_RECORD, metadata=_TAGS),
    ev.RequestStart: _event(
        "operation provider model parent_id parent_tool",
        server=Rule(Kind.STRUCTURE, "request"),
        metadata=_TAGS,
    ),
    ev.RequestEnd: _event(
        "operation outcome status usage model",
        error=_RECORD,
        server=Rule(Kind.STRUCTURE, "request"),
        metadata=_TAGS,
    ),
    ev.RunStart: _event(
        "name parent_id parent_tool", metadata=_TAGS, prompt=Rule(Kind.CONTENT, "request")
    ),
    ev.ToolRunStart: _event("index", call=_RECORD),
    ev.ApprovalStart: _event("index", "reason"),
    ev.ApprovalEnd: _event("index decision", "reason", by=Rule(Kind.PERSON)),
    ev.ToolRunProgress: _event("index", "delta"),
    ev.ToolRunEnd: _event("index outcome", result=_RECORD),
    ev.Custom: _event("name", "data"),
    ev.RunEnd: _event("outcome usage", detail=Rule(Kind.CONTENT, "errors"), metadata=_TAGS),
    msg.Message: _row(
        "role id model format provider stop_reason usage",
        "parts sources",
        raw_stop_reason=Rule(Kind.CODE),
        error=_RECORD,
        provider_data=_SIGNATURES,
    ),
    msg.Text: _row("refusal commentary", "text citations", provider_data=_SIGNATURES),
    msg.Thinking: _row("", "text", provider_data=_SIGNATURES),
    msg.ToolCall: _row(
        "id name kind complete", "arguments raw_arguments", provider_data=_SIGNATURES
    ),
    msg.ProviderPart: _row("kind", data=_PROVIDERS_RECORD, provider_data=_SIGNATURES),
    msg.Citation: _row("", "url title text", data=_PROVIDERS_RECORD),
    msg.Image: _row("media_type", "data url", provider_data=_SIGNATURES),
    msg.File: _row("media_type", "url id name", data=Rule(Kind.OPAQUE), provider_data=_SIGNATURES),
    msg.ToolResult: _row("call_id name is_error", "content"),
    Request: _row(
        "model tool_choice max_tokens temperature thinking buffered cache",
        "messages system tools extra_body output stop",
    ),
    Tool: _row("name strict", "description parameters", provider_data=_SIGNATURES),
    ErrorInfo: _row(
        "kind retryable retry_after",
        detail=Rule(Kind.CONTENT, "errors"),
        code=Rule(Kind.CODE, "errors"),
        status=Rule(Kind.STRUCTURE, "errors"),
        request_id=Rule(Kind.STRUCTURE, "errors"),
    ),
    Usage: _row(
        "input_tokens output_tokens total_tokens cache_read_tokens cache_write_tokens "
        "reasoning_tokens cache_write_1h_tokens cost tier advisors"
    ),
    AdvisorUsage: _row(
        "model input_tokens output_tokens cache_read_tokens cache_write_tokens "
        "cache_write_1h_tokens"
    ),
    Observation: _row(
        "outcome frames bytes comments saw_end_marker saw_usage finish finish_frames last_frame "
        "multiple_choices tool_fragments tool_argument_bytes tool_arguments_valid "
        "fragment_after_finish content_closed attempts"
    ),
}


@functools.cache
def rules_of(cls: type) -> dict[str, Rule]:
    """The rules for a class's fields, leaving out structure that is not private."""
    row = next((TABLE[base] for base in cls.__mro__ if base in TABLE), {})
    rules = {field.name: row.get(field.name, UNLISTED) for field in attrs.fields(cls)}
    return {name: rule for name, rule in rules.items() if rule != _PLAIN}


EMPTY = object()  # See `rewrite`.


def rewrite(record: _T, change: Callable[[Rule, Any], Any]) -> _T:
    """A copy of a record, with `change(rule, value)` in each field that `rules_of` names.

    `change` may return `EMPTY`, which stands for `None` or an empty value of the field's type. It
    is not called for `None`.
    """
    cls: Any = type(record)
    changes = {}
    for name, rule in rules_of(cls).items():
        if (old := getattr(record, name)) is not None and (new := change(rule, old)) is not old:
            if new is EMPTY:
                hint = attrs.fields_dict(cls)[name].type
                is_optional = hint is Any or type(None) in typing.get_args(hint)
                new = None if is_optional else type(old)()
            changes[name] = new
    return attrs.evolve(record, **changes) if changes else record  # type: ignore[misc]
