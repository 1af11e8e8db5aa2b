"""All that the features share with the core, other than public names and `system/`.

These are argument checks, JSON and text plumbing, and the like, which a user's code would write
for itself. They are not public. Before you add one, ask whether users need it too.
"""

import importlib.util

from llmevents.bus.subscriber import is_async
from llmevents.bus.subscription import take_queued
from llmevents.bus.where import Filter, Where, matcher_of, tag_text
from llmevents.client.providers import provider_named
from llmevents.delivery import runs_on_this_thread
from llmevents.engine.assembler import generated_id
from llmevents.engine.fold import Fold
from llmevents.formats.encoding import given
from llmevents.formats.registry import check_format
from llmevents.runtime.source import SyncSource
from llmevents.transcript.repair import TreeRepairer
from llmevents.transcript.runs import OpenTree
from llmevents.values import media
from llmevents.values.errors import (
    ConfigTypeError,
    Failure,
    check_count,
    check_decision,
    check_seconds,
    check_type,
    describe,
    needs,
    subscriber_error,
    unknown_name,
)
from llmevents.values.events import ToolCallEnd
from llmevents.values.jsonvalue import (
    MAX_DEPTH,
    Json,
    dumps,
    encode,
    encoding_of,
    fix_surrogates,
    is_whole,
    loads,
    plain_copy,
)
from llmevents.values.masking import Masker
from llmevents.values.offsets import OffsetMap
from llmevents.values.outcome import DOLLARS, add_usage
from llmevents.values.partial_json import JsonFinder, PartialJson, json_text
from llmevents.values.serialize import to_plain

__all__ = [
    "DOLLARS",
    "MAX_DEPTH",
    "ConfigTypeError",
    "Failure",
    "Filter",
    "Fold",
    "Json",
    "JsonFinder",
    "Masker",
    "OffsetMap",
    "OpenTree",
    "SyncSource",
    "TreeRepairer",
    "Where",
    "add_usage",
    "check_count",
    "check_decision",
    "check_format",
    "check_seconds",
    "check_type",
    "describe",
    "dumps",
    "encodable",
    "encode",
    "encoding_of",
    "fix_surrogates",
    "generated_id",
    "given",
    "has_list_prices",
    "is_async",
    "is_whole",
    "json_text",
    "loads",
    "matcher_of",
    "media",
    "needs",
    "plain_copy",
    "provider_named",
    "runs_on_this_thread",
    "settled_arguments",
    "subscriber_error",
    "tag_text",
    "take_queued",
    "to_plain",
    "unknown_name",
]


def settled_arguments(end: ToolCallEnd, parser: PartialJson) -> str | None:
    """Return a complete call's final arguments as JSON, if they differ from `parser.value`.

    Some servers send argument text again, so the joined deltas do not always parse to the final
    arguments. The result is `None` if they agree, or if the call is incomplete or takes free text.
    """
    if end.complete and end.call.kind == "function" and (parser.value or {}) != end.call.arguments:
        return dumps(end.call.arguments)
    return None


def encodable(text: str, encoding: str) -> str:
    """Return `text` with a question mark for each character that `encoding` lacks."""
    return text.encode(encoding, "replace").decode(encoding)


def has_list_prices() -> bool:
    return importlib.util.find_spec("genai_prices") is not None
