"""`Policy`: how strictly a server's stream is read, and the limits on its size."""

from collections.abc import Callable
from numbers import Real
from typing import ClassVar

import attrs

from llmevents.values.errors import ConfigError, check_type
from llmevents.values.jsonvalue import MAX_DEPTH
from llmevents.values.outcome import Observation


def _accept_always(observation: Observation) -> bool:
    return True


def _accept_finish_or_marker(observation: Observation) -> bool:
    """Accept an ending that has a finish reason or an end marker. This is the default.

    Working servers may omit either one, but never both. If the last frame was cut short, the ending
    is accepted only if that frame could not have held content.
    """
    if observation.last_frame == "partial":
        return observation.content_closed
    return observation.saw_end_marker or observation.finish is not None


def _accept_never(observation: Observation) -> bool:
    return False


def _check_tags(policy: object, field: object, tags: object) -> None:
    match tags:
        case bool():
            return
        case tuple((str(), str(closing))) if closing:
            return
    raise ConfigError('think_tags is True, False or a pair such as ("<think>", "</think>")')


def _check_limit(policy: object, field: "attrs.Attribute[int]", limit: int) -> None:
    check_type(field.name, limit, Real, "a number")
    if not limit > 0:
        raise ConfigError(f"{field.name} must be more than 0, not {limit!r}")


def _check_depth(policy: object, field: object, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ConfigError(f"max_json_depth is at most {MAX_DEPTH}, not {depth!r}")


@attrs.frozen(kw_only=True)
class Policy:
    """How strictly a stream is read. Start from a preset, and change it with `attrs.evolve`.

    The presets differ on a stream that lacks part of its ending. `LENIENT` accepts it, `DEFAULT`
    needs a finish reason or an end marker, and `STRICT` rejects it. `STRICT` also turns on the
    three `strict_` options.

    Attributes:
        accept_eof: Called with the `Observation` when a stream's ending is incomplete. If it
            returns false or raises, the stream ends with a `truncated` error.
        strict_framing: Reject invalid UTF-8, and a last frame without its blank line.
        strict_blocks: Reject a block of an unknown kind.
        strict_tool_calls: Reject `null` arguments, a call without an id, a finish reason that
            promises a call when there is none, and calls in a reply that was stopped by the token
            limit or a content filter.
        think_tags: If true, a leading `<think>...</think>` in the text becomes a thinking block.
            Pass a pair of strings to use other tags. An empty opening tag means that it was in the
            prompt, so that the reply starts inside its thinking.
        max_frame_bytes: The size of the largest wire frame to accept.
        max_message_bytes: The most content that one reply may hold.
        max_blocks: The most blocks in one reply.
        max_json_depth: The deepest nesting in a value that is handed to you. It can only be
            lowered.
    """

    LENIENT: ClassVar["Policy"]
    DEFAULT: ClassVar["Policy"]
    STRICT: ClassVar["Policy"]

    accept_eof: Callable[[Observation], bool] = _accept_finish_or_marker
    strict_framing: bool = False
    strict_blocks: bool = False
    strict_tool_calls: bool = False
    think_tags: bool | tuple[str, str] = attrs.field(default=False, validator=_check_tags)
    max_frame_bytes: int = attrs.field(default=32 * 2**20, validator=_check_limit)
    max_message_bytes: int = attrs.field(default=128 * 2**20, validator=_check_limit)
    max_blocks: int = attrs.field(default=10_000, validator=_check_limit)
    max_json_depth: int = attrs.field(default=MAX_DEPTH, validator=[_check_limit, _check_depth])


Policy.LENIENT = Policy(accept_eof=_accept_always)
Policy.DEFAULT = Policy()
Policy.STRICT = Policy(
    accept_eof=_accept_never, strict_framing=True, strict_blocks=True, strict_tool_calls=True
)
