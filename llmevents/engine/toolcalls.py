"""Which tool call a fragment belongs to, and what a call's fragments add up to.

By OpenAI's protocol, fragments with one index belong to one call, and their texts join up to its
arguments. Compatible servers break both rules. Some give every call the same index, or none.
Some send all the arguments so far in each fragment, or send `{}` first. This module undoes those
faults where the fragments prove what was meant. It never completes arguments by guessing.
"""

import re
from collections.abc import Hashable
from itertools import pairwise
from typing import Any

from llmevents.engine.blocks import ToolCallBlock
from llmevents.engine.ending import NORMAL
from llmevents.values.jsonvalue import clean, loads
from llmevents.values.outcome import StopReason
from llmevents.values.policy import Policy

_NOT_JSON = object()  # `None` cannot stand for this, since `null` is JSON.
_PLACEHOLDER = "{}"
_MAX_RESENDS_TRIED = 32  # Each try parses, so a bound keeps the work linear.
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+(?P<closed>")?|[][{}]', re.DOTALL)
_CLOSERS = {"{": "}", "[": "]", '"': '"'}


def _parse(text: str) -> Any:
    try:
        return loads(text)
    except ValueError:
        return _NOT_JSON


class CallTable:
    """The calls of one reply, in wire order. A wire index is only a key."""

    def __init__(self) -> None:
        self.calls: list[ToolCallBlock] = []
        self.by_key: dict[Hashable, ToolCallBlock] = {}
        self._by_id: dict[str, ToolCallBlock] = {}

    def find(self, key: Hashable, id: str, name: str, arguments: str) -> ToolCallBlock | None:
        """The call that a fragment continues, or `None` if it begins a new one.

        `key` is `None` for a fragment that has no index.
        """
        call = self.by_key.get(key)
        known = self._by_id.get(id)
        if key is None and self.calls:
            call = call or self.calls[-1]
        if known and (key is None or known.key == key or (call is None and not name)):
            call = known if call is None or call.wire_id != id else call
        if call is None or call.ended or call.wire_closed:
            return None
        if _begins_another(call, id, name, arguments):
            return None
        self.by_key[key] = call
        return call

    def add(self, call: ToolCallBlock) -> None:
        self.calls.append(call)
        self.by_key[call.key] = call

    def identify(self, call: ToolCallBlock, id: str, name: str) -> None:
        """The first id wins. Name fragments append, but a repeated name is not doubled."""
        if id and not call.wire_id:
            call.wire_id = id
            self._by_id.setdefault(id, call)
        if name and call.index < 0:
            call.name = name if name.startswith(call.name) else call.name + name


def _begins_another(call: ToolCallBlock, id: str, name: str, arguments: str) -> bool:
    """Whether a fragment begins a new call, although it has the index of `call`."""
    if not call.name:
        return False
    opens_object = arguments.lstrip()[:1] == "{"
    if name and id and call.wire_id and id != call.wire_id:
        # Others change the id on every fragment of one call, and repeat its name.
        return name != call.name or not arguments or (opens_object and _is_finished(call))
    if name and name != call.name:
        return (opens_object or not arguments) and _is_finished(call)
    announced, call.named_again = call.named_again or bool(name), bool(name) and not arguments
    if not (announced and opens_object) or (id and id == call.wire_id) or not _is_finished(call):
        return False
    earlier = _parse(call.text())
    return earlier not in ({}, _parse(arguments))


def _is_finished(call: ToolCallBlock) -> bool:
    """Whether the arguments so far are whole JSON. The checks are limited, to stay linear."""
    if not call.checks_left or not call.last_fragment.rstrip().endswith("}"):
        return False
    finished = _parse(call.text()) is not _NOT_JSON
    call.checks_left -= 1
    return finished


def judge_arguments(
    call: ToolCallBlock, policy: Policy, finish: StopReason | None, *, uncut: bool
) -> tuple[dict[str, Any], None] | tuple[None, str]:
    """The arguments of a call that has ended, or what is wrong with them."""
    free_text = call.kind == "custom"
    value = {} if free_text else resolve_arguments(call)
    if value is None and not policy.strict_tool_calls:
        value = {}
    # JSON shows by itself whether it is whole. Free text and empty arguments do not.
    unproven = not call.text().strip() or (free_text and not call.wire_closed)
    if value is _NOT_JSON or (unproven and not uncut) or call.abandoned:
        cut = finish not in (None, *NORMAL) or value is not _NOT_JSON
        fault = "were cut off" if cut else "are cut off or not JSON"
    elif not isinstance(value, dict):
        fault = "are not a JSON object"
    else:
        return clean(value, policy.max_json_depth)[0], None
    return None, f"the arguments for {call.name!r:.80} {fault}"


def resolve_arguments(call: ToolCallBlock) -> Any:
    """The value of a call's arguments, or `_NOT_JSON` if they are broken. Nothing is guessed."""
    raw = call.text()
    if not raw or raw.isspace():
        return {}
    value = _parse(raw)
    if value is not _NOT_JSON or not call.restarts:
        return value
    runs = [raw[start:end] for start, end in pairwise([0, *call.restarts, len(raw)])]
    if _may_be_cut_nesting(raw):
        return _NOT_JSON
    runs = _without_placeholders([run for run in runs if run.strip()])
    value = _parse("".join(runs))
    return value if isinstance(value, dict) else _last_resend(runs)


def _may_be_cut_nesting(raw: str) -> bool:
    """`{"a":` and `{"a":1}` look like a resend, but so does `{"a":{"a":1}}` cut short."""
    closers: list[str] = []
    for token in _STRING_OR_BRACKET.finditer(raw):
        if token[0] in ("}", "]"):
            del closers[-1:]
        elif not token["closed"]:
            closers.append(_CLOSERS[token[0][0]])
    return _parse(raw + "".join(reversed(closers))) is not _NOT_JSON


def _without_placeholders(runs: list[str]) -> list[str]:
    """Some servers send `{}` before the real arguments, or after them."""
    real = [i for i, run in enumerate(runs) if "".join(run.split()) != _PLACEHOLDER]
    return runs[real[0] : real[-1] + 1] if real else runs[:1]


def _last_resend(runs: list[str]) -> Any:
    """Some servers resend all arguments so far in each fragment, or all of them at the end."""
    for start in range(len(runs) - 1, max(0, len(runs) - _MAX_RESENDS_TRIED), -1):
        final = "".join(runs[start:])
        value = _parse(final)
        if isinstance(value, dict):
            earlier = runs[:start]
            if _all_repeat(earlier, final) or _parse("".join(earlier)) == value:
                return value
    return _NOT_JSON


def _all_repeat(runs: list[str], final: str) -> bool:
    """Whether `runs` hold nothing but `final`, or its beginning, sent once or several times."""
    matched = 0
    for run in runs:
        if final.startswith(run, matched):
            matched += len(run)
        elif final.startswith(run):
            matched = len(run)
        else:
            return False
    return True


def all_parse(calls: list[ToolCallBlock]) -> bool:
    """Whether every call's arguments are a JSON object, however the stream ended."""
    unproven = [call for call in calls if call.arguments is None and call.kind == "function"]
    try:
        return all(isinstance(resolve_arguments(call), dict | None) for call in unproven)
    except RecursionError:
        return False
