"""Tells an empty answer from one whose text is in a field that the decoder does not read.

Decoders skip unknown fields, since servers add many. If the answer itself is in one, the reply
would pass as whole and empty. So until a reply has content, the engine looks for text in the places
where the format keeps content. If the reply then ends with no block at all, that text was lost.
"""

import re
from collections.abc import Iterable, Iterator

# Fields with these names describe content, and hold none. Case is ignored.
_METADATA = re.compile(
    "role|name|type|object|model|channel|phase|status|format|context|container|annotations"
    "|citations?|logprobs|padding|obfuscation|extra_content|provider_specific_fields|stop_.*"
    "|(.*_)?ids?|.*(reason|metadata|signatures?|opaque|filter_results?)",
    re.IGNORECASE,
)
_MAX_DEPTH = 12


def find_text(frame: object, fields: Iterable[str]) -> str | None:
    """Return the path of the first text at or under any of `fields`, or `None` if there is none.

    Each of `fields` is a dotted path that leaves out list indexes, such as "choices.delta".
    """
    paths = (path for field in fields for path in _texts(frame, field.split("."), (), _MAX_DEPTH))
    return next(map(".".join, paths), None)


def _texts(
    value: object, wanted: list[str], path: tuple[str, ...], depth: int
) -> Iterator[tuple[str, ...]]:
    if isinstance(value, str):
        if value.strip() and not wanted:
            yield path
    elif isinstance(value, list) and depth:
        for member in value:
            yield from _texts(member, wanted, path, depth - 1)
    elif isinstance(value, dict) and depth:
        for name in wanted[:1] or [name for name in value if not _METADATA.fullmatch(name)]:
            yield from _texts(value.get(name), wanted[1:], (*path, name), depth - 1)
