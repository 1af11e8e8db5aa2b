"""Reads what `useChat` of the Vercel AI SDK posts, in its versions 5 to 7.

One assistant message holds a whole turn. Each `step-start` in it begins a reply, and each tool part
is a call together with its result. Parts that are only for display, such as sources and `data-`
parts, are kept in the message's provider data.
"""

import attrs

from llmevents.formats import parts
from llmevents.formats.browser import untrusted
from llmevents.formats.decoder import string
from llmevents.formats.encoding import given
from llmevents.formats.fields import Fields
from llmevents.formats.turns import Turns
from llmevents.values.jsonvalue import Json, dumps
from llmevents.values.message import Content, Part, Text, Thinking, ToolCall, ToolResult
from llmevents.values.outcome import StopReason

_DENIED = "The call was denied."
_STOP_REASONS = {reason.value: reason for reason in StopReason}


@attrs.define
class _Step:
    """One reply and its results.

    Attributes:
        shown: The parts that are only for display.
        has_run: Whether a tool has run or was denied, which shows that the reply was whole.
        steering: What the user said during the turn, directly after this step.
    """

    parts: list[Part] = attrs.Factory(list)
    results: list[ToolResult] = attrs.Factory(list)
    shown: list[Json] = attrs.Factory(list)
    cut_off: StopReason | None = None
    has_run: bool = False
    steering: Fields | None = None


def read(body: Fields, turns: Turns) -> Json:
    body.expect("messages")
    for message in body.each("messages"):
        role = untrusted.role_of(message, "user", "assistant")
        (_read_user if role == "user" else _read_assistant)(message, turns)
    return {}


def _read_user(message: Fields, turns: Turns) -> None:
    message.expect("parts")
    said: list[Content] = []
    shown = []
    for part in message.each("parts"):
        kind = part.need("type", str)
        if kind == "text":
            said.append(Text(part.need("text", str), provider_data=part.data()))
        elif kind == "file":
            media_type, name = part.get("mediaType", str), part.get("filename", str)
            said.append(untrusted.attachment(part, media_type, name, url=part.need("url", str)))
        elif kind.startswith("data-"):
            shown.append(part.whole)
        else:
            raise part.fault(f"expected text, file or data-, not {kind!r:.60}", "type")
    id = message.take("id", str)
    turns.add("user", said, given(extra=message.rest() | given(parts=shown)), id=id)


def _read_assistant(message: Fields, turns: Turns) -> None:
    message.expect("parts")
    all_parts = message.each("parts")
    reasons = _reasons_for_denials(all_parts)
    steps = [_Step()]
    for part in all_parts:
        kind = part.need("type", str)
        if kind == "steering-message":
            steps[-1].steering = part
        if kind in ("step-start", "steering-message"):
            steps.append(_Step())
        else:
            _read_part(part, kind, steps[-1], turns, reasons)
    if not steps[-1].has_run:
        steps[-1].cut_off = _ending(message.peek("metadata")) or steps[-1].cut_off
    id, rest = message.take("id", str), message.rest()
    for step in steps:
        # The message's own fields, such as its metadata, are kept with its last reply.
        kept = given(parts=step.shown) | (rest if step is steps[-1] else {})
        if step.parts or kept:
            said = [*step.parts, *step.results]
            turns.add("assistant", said, given(extra=kept), id=id, cut_off=step.cut_off)
        if step.steering:
            _read_user(step.steering, turns)


def _reasons_for_denials(all_parts: list[Fields]) -> dict[str, str]:
    """`web/ai_sdk.py` sends the reason for a denial as a part of its own."""
    sent = (part.peek("data") for part in all_parts if part.peek("type") == "data-tool_run_denied")
    denials = (data for data in sent if isinstance(data, dict))
    return {string(data.get("toolCallId")): string(data.get("reason")) for data in denials}


def _ending(metadata: object) -> StopReason | None:
    """Why the last reply is not whole, if the metadata from `web/ai_sdk.py` says that it is not."""
    if not isinstance(metadata, dict) or metadata.get("complete") is not False:
        return None
    # There is no stop reason if the browser stopped reading before the end.
    reason = _STOP_REASONS.get(string(metadata.get("stopReason")), StopReason.CANCELLED)
    return None if reason in (StopReason.STOP, StopReason.TOOL_CALLS) else reason


def _read_part(part: Fields, kind: str, step: _Step, turns: Turns, reasons: dict[str, str]) -> None:
    if part.peek("state") in ("streaming", "input-streaming"):
        step.cut_off = StopReason.CANCELLED
    if kind in ("text", "reasoning"):
        part.take("state", str)
        text = part.need("text", str)
        data = part.data()
        step.parts.append((Text if kind == "text" else Thinking)(text, provider_data=data))
    elif kind == "dynamic-tool" or kind.startswith("tool-"):
        name = part.need("toolName", str) if kind == "dynamic-tool" else kind.removeprefix("tool-")
        _read_tool(part, name, step, turns, reasons)
    else:
        if kind == "data-step_incomplete":
            data = part.peek("data")
            code = string(data.get("code")) if isinstance(data, dict) else ""
            step.cut_off = _ending({"complete": False, "stopReason": code})
        step.shown.append(part.whole)


def _read_tool(part: Fields, name: str, step: _Step, turns: Turns, reasons: dict[str, str]) -> None:
    id, state = turns.call_id(part.need("toolCallId", str), name), part.need("state", str)
    approval = part.peek("approval") if isinstance(part.peek("approval"), dict) else {}
    text, is_error = None, True
    if state == "output-available" and not part.peek("preliminary"):
        output = part.pop("output")
        text = output if isinstance(output, str) else "" if output is None else dumps(output)
        step.has_run, is_error = True, False
    elif state == "output-error":
        text = part.get("errorText", str) or ""
    elif state == "output-denied" or approval.get("approved") is False:
        text = string(approval.get("reason")) or reasons.get(id) or _DENIED
        step.has_run = True
    if text is not None:
        step.results.append(turns.result(id, name, [Text(text)], is_error=is_error))
    input = part.pop("input")
    if state == "input-streaming" or (input is None and state == "output-error"):
        raw = "" if input is None else dumps(input)
        call = ToolCall(id, name, raw_arguments=raw, complete=False, provider_data=part.data())
    elif isinstance(input, str):
        call = ToolCall(id, name, kind="custom", raw_arguments=input, provider_data=part.data())
    else:
        call = parts.function_call(id, name, input, part.data())
    step.parts.append(call)
