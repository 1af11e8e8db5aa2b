"""Reads a request for the OpenAI Responses API.

The input is a flat list of items. Those that the model made are joined into replies, with the parts
that the decoder makes. A call to a built-in tool that the application runs is a `ToolCall` that is
named after its type. The items of a tool that the server has run are provider parts of the reply.
"""

import attrs

from llmevents.formats import parts
from llmevents.formats.decoder import string, to_citation
from llmevents.formats.encoding import given
from llmevents.formats.fields import Fields
from llmevents.formats.openai_chat.request import tool_of
from llmevents.formats.openai_responses import items
from llmevents.formats.turns import Turns
from llmevents.values.jsonvalue import Json, dumps
from llmevents.values.message import Content, File, ProviderPart, Role, Text, Thinking, ToolCall

_ROLES: dict[str, Role] = {"user": "user", "assistant": "assistant"}
_ROLES |= {"system": "system", "developer": "system"}
_RESULTS = ("function_call_output", "custom_tool_call_output")
_BUILT_IN_RESULTS = {f"{kind}_output" for kind in items.BUILT_IN_CALLS} | {"tool_search_output"}


def read(body: Fields, turns: Turns) -> Json:
    body.expect("input", "instructions", "prompt", "previous_response_id", "conversation")
    if instructions := body.take("instructions", str):
        turns.add("system", [Text(instructions)])
    if isinstance(body.peek("input"), str):
        turns.add("user", [Text(body.pop("input"))])
    is_run_by_client: dict[str, bool] = {}
    for item in body.each("input"):
        _read_item(item, turns, is_run_by_client)
    return {
        "tools": tuple(map(tool_of, body.each("tools"))),
        "tool_choice": _tool_choice(body),
        "max_tokens": body.count("max_output_tokens"),
        "temperature": body.number("temperature"),
        "thinking": parts.effort(body.within("reasoning").take("effort", str)),
        "output": parts.output_schema(body.within("text").within("format")),
        "buffered": not body.take("stream", bool),
    }


def _read_item(item: Fields, turns: Turns, is_run_by_client: dict[str, bool]) -> None:
    """`is_run_by_client` says, by `call_id`, who runs each call that has been read."""
    is_reference = item.peek("role") is None and item.peek("id") is not None
    kind = item.get("type", str) or ("item_reference" if is_reference else "message")
    call_id = string(item.peek("call_id")) or string(item.peek("id"))
    if kind == "message":
        _read_message(item, turns)
    elif kind == "reasoning":
        turns.add("assistant", [_reasoning(item)], join=True)
    elif kind in items.CALLS or items.is_run_by_client(kind, item.whole):
        is_run_by_client[call_id] = True
        turns.add("assistant", [_call(item, kind, turns)], join=True)
    elif kind in _RESULTS or (kind in _BUILT_IN_RESULTS and is_run_by_client.get(call_id)):
        _read_result(item, kind, turns)
    else:
        # The output of a call that the server ran belongs to the same reply as that call.
        is_servers = is_run_by_client.get(call_id) is False or item.peek("execution") == "server"
        in_reply = item.peek("id") and (is_servers or not items.USER_ITEMS.fullmatch(kind))
        if in_reply:
            is_run_by_client[call_id] = False
        turns.add("assistant" if in_reply else "user", [ProviderPart(kind, item.whole)], join=True)


def _read_message(item: Fields, turns: Turns) -> None:
    role, content = item.one_of("role", _ROLES), item.content("content", _content)
    if role != "assistant":
        turns.add(role, content, item.data())
        return
    if item.peek("phase") == "commentary":
        content = [attrs.evolve(p, commentary=True) if isinstance(p, Text) else p for p in content]
    if kept := item.rest():
        first, *others = content = content or [Text("")]
        # The parts have only just been made, so nobody else holds their provider data.
        first.provider_data["item"] = {"type": "message", "role": role, **kept}
        for part in others:  # The id is what joins them to the first again.
            part.provider_data["item"] = given(type="message", id=string(kept.get("id")))
    turns.add(role, content, join=True)


def _content(part: Fields) -> Content:
    kind = part.need("type", str)
    if kind in ("input_text", "output_text", "text", "refusal"):
        text = part.need("refusal" if kind == "refusal" else "text", str)
        citations = tuple(to_citation(note.whole) for note in part.each("annotations"))
        return Text(text, kind == "refusal", citations, provider_data=part.data())
    try:
        read = _media(part, kind)
    except ValueError:
        read = None  # Its data is not base64.
    return read or ProviderPart(kind, part.whole)


def _media(part: Fields, kind: str) -> Content | None:
    if kind in ("input_image", "computer_screenshot"):
        detail = part.take("detail", str)
        if url := part.take("image_url", str):
            return parts.read_image(parts.require_base64(url), part.data(detail=detail))
        # The encoder needs to know only that an upload is an image, and not of which type.
        id = part.take("file_id", str)
        return File(id=id, media_type="image/*", provider_data=part.data(detail=detail))
    if kind != "input_file":
        return None
    name = part.take("filename", str)
    if id := part.take("file_id", str):
        return File(id=id, name=name, provider_data=part.data())
    source = part.take("file_data", str) or part.take("file_url", str)
    if not source:
        return None
    return parts.read_file(parts.require_base64(source), name=name, provider_data=part.data())


def _reasoning(item: Fields) -> Thinking:
    texts = {
        name: [string(piece.peek("text")) for piece in item.each(name)]
        for name in ("summary", "content")
        if isinstance(item.peek(name), list)
    }
    shown = next((pieces for pieces in texts.values() if any(pieces)), [])
    return Thinking("\n\n".join(shown), provider_data={"item": item.whole})


def _call(item: Fields, kind: str, turns: Turns) -> ToolCall:
    name = item.need("name", str) if kind in items.CALLS else kind
    id = turns.call_id(item.get("call_id", str), name)
    if kind == "custom_tool_call":
        text = item.get("input", str) or ""
        data = {"item": {"type": kind, **item.rest()}}
        return ToolCall(id, name, kind="custom", raw_arguments=text, provider_data=data)
    if kind == "function_call":
        arguments = item.pop("arguments")
        return parts.function_call(id, name, arguments, {"item": {"type": kind, **item.rest()}})
    arguments = item.peek(items.BUILT_IN_CALLS[kind])
    if arguments is None:
        arguments = {k: v for k, v in item.rest().items() if k not in ("id", "status")}
    return parts.function_call(id, name, arguments, {"item": item.whole})


def _read_result(item: Fields, kind: str, turns: Turns) -> None:
    """The content is what `encode._result` makes the same item from."""
    id, name = item.get("call_id", str), item.take("name", str)
    if kind == "local_shell_call_output":
        id = id or item.get("id", str)
    content: list[Content]
    if kind == "computer_call_output":
        content = [_content(Fields(item.need("output", dict), item.place_of("output")))]
    elif kind in ("shell_call_output", "tool_search_output"):
        content = [Text(dumps(item.get("output" if "shell" in kind else "tools", list) or []))]
    elif isinstance(item.peek("output"), dict):
        content = [Text(dumps(item.pop("output")))]
    else:
        content = item.content("output", _content)
    is_error = item.peek("status") == "failed"
    kept = item.rest() | ({} if kind == "function_call_output" else {"type": kind})
    turns.add("tool", [turns.result(id, name, content, is_error=is_error, data=given(item=kept))])


def _tool_choice(body: Fields) -> str | None:
    if body.peek("tool_choice") in parts.CHOICES:
        return body.need("tool_choice", str)
    choice = body.within("tool_choice")
    chosen = parts.chosen_name(choice) if choice.peek("type") in ("function", "custom") else None
    if chosen:
        choice.pop("type")
    return chosen
