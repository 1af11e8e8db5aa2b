"""Would a provider accept this request? Its SDK's own types say, and its known rules."""

import base64
import collections.abc
import functools
import json
import re
import types
import typing

import botocore.session
import botocore.validate
import pytest
import typing_extensions
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from google.genai import types as genai
from ollama._types import ChatRequest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming


@functools.cache
def _fields(cls):
    return typing_extensions.get_type_hints(cls, include_extras=True)


def misfit(value, hint):
    """Why `value` is not of this type, or None. Unlike pydantic, it refuses unknown keys."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Required, typing.NotRequired, typing.Annotated):
        return misfit(value, args[0])
    if origin in (typing.Union, types.UnionType):
        reasons = [misfit(value, member) for member in args]
        return max(reasons, key=lambda reason: reason.count(">")) if all(reasons) else None
    if origin is typing.Literal:
        return None if value in args else f"{value!r} is not in {args}"
    if typing_extensions.is_typeddict(hint):
        if not isinstance(value, dict):
            return f"{value!r:.40} is no object"
        fields = _fields(hint)
        needed = {
            name for name, field in fields.items() if typing.get_origin(field) is typing.Required
        }
        if wrong := (needed - value.keys()) | (value.keys() - fields.keys()):
            return f"{hint.__name__} lacks or refuses {wrong}"
        found = (f"{k} > {why}" for k in value if (why := misfit(value[k], fields[k])))
        return next(found, None)
    if origin in (dict, collections.abc.Mapping):
        return None if isinstance(value, dict) else f"{value!r:.40} is no object"
    if origin:
        items = value if isinstance(value, list) else None
        return (
            "no list"
            if items is None
            else next(filter(None, (misfit(v, args[0]) for v in items)), None)
        )
    kind = {float: int | float, typing.Any: object}.get(hint, hint)
    return None if isinstance(value, kind) else f"{value!r:.40} is no {hint}"


def check_chat(body, provider):
    theirs = {"deepseek": "reasoning_content", "dashscope": "reasoning_content"}
    theirs |= {"llama-cpp": "reasoning_content", "groq": "reasoning", "vllm": "reasoning"}
    field = (theirs | {"openrouter": "reasoning", "openai-compatible": "reasoning_content"}).get(
        provider
    )
    turns = [{k: v for k, v in turn.items() if k != field} for turn in body["messages"]]
    for turn in turns:
        if provider == "mistral" and turn["role"] == "assistant":
            turn["content"] = turn["content"] and "thinking chunks are Mistral's own"
    assert not (why := misfit(body | {"messages": turns}, CompletionCreateParamsStreaming)), why
    waiting, previous = [], None
    for turn in body["messages"]:
        if turn["role"] == "tool":
            assert turn["tool_call_id"] == waiting.pop(0)
        else:
            waiting, unanswered = [call["id"] for call in turn.get("tool_calls", ())], waiting
            assert not unanswered and (turn["content"] or waiting)
        rule = {"mistral": "[A-Za-z0-9]{9}", "openai-chat": ".{1,40}"}.get(provider, ".+")
        assert all(re.fullmatch(rule, id) for id in waiting)
        assert provider != "mistral" or (previous, turn["role"]) != ("tool", "user")
        assert provider != "deepseek" or turn["role"] != "assistant" or field in turn
        previous = turn["role"]
    assert not waiting


def check_alternating(turns, field, call_id, result_id, results_alone=False):
    """Roles alternate, no turn is empty, and each call's result opens the next turn."""
    waiting, role = [], None
    for turn in turns:
        assert turn[field] and turn["role"] != role
        role = turn["role"]
        if results_alone and waiting:
            assert len(turn[field]) == len(waiting)
        if role == "user":
            assert [result_id(block) for block in turn[field][: len(waiting)]] == waiting
            assert not any(map(result_id, turn[field][len(waiting) :]))
        role = "results" if results_alone and waiting else role
        waiting = list(filter(None, map(call_id, turn[field])))
    assert not waiting


def check_anthropic(body, provider):
    if provider == "vertex-anthropic":  # Its SDK moves the model to the path, and adds the version.
        body = body | {"model": "m"}
        assert body.pop("anthropic_version") == "vertex-2023-10-16"
    assert not (why := misfit(body, MessageCreateParamsStreaming)), why
    blocks = [block for turn in body["messages"] for block in turn["content"]]
    ids = [block["id"] for block in blocks if block["type"] == "tool_use"]
    assert len(set(ids)) == len(ids) and all(re.fullmatch(r"[\w-]+", id, re.A) for id in ids)
    assert all(block["text"].strip() for block in blocks if block["type"] == "text")
    assert all(turn["content"][-1]["type"] != "thinking" for turn in body["messages"])
    check_alternating(
        body["messages"],
        "content",
        lambda block: block["type"] == "tool_use" and block["id"],
        lambda block: block.get("tool_use_id"),
    )


def check_responses(body, provider):
    assert not (why := misfit(body, ResponseCreateParamsStreaming)), why
    items = body["input"]
    ran_here = [item for item in items if "call_id" in item and "environment" not in item]
    calls = [item["call_id"] for item in ran_here if item["type"].endswith("_call")]
    assert calls == [item["call_id"] for item in ran_here if item["type"].endswith("_output")]
    assert len(set(calls)) == len(calls)
    for item, following in zip(items, [*items[1:], {}], strict=True):
        assert item.get("content") != ""
        if item.get("type") == "reasoning":
            assert item["encrypted_content"] and "id" in following


def check_gemini(body, provider):
    def without_signatures(value):
        return json.loads(
            re.sub(r'"thoughtSignature": "[^"]*"', '"thought": false', json.dumps(value))
        )

    models = {"systemInstruction": genai.Content, "generationConfig": genai.GenerationConfig}
    models |= {"contents": genai.Content, "tools": genai.Tool, "toolConfig": genai.ToolConfig}
    for name, value in without_signatures(body).items():
        for member in value if isinstance(value, list) else [value]:
            models[name].model_validate_json(json.dumps(member))
    check_alternating(
        body["contents"],
        "parts",
        lambda part: part.get("functionCall", {}).get("name"),
        lambda part: part.get("functionResponse", {}).get("name"),
        results_alone=True,
    )
    assert {"text": ""} not in [part for turn in body["contents"] for part in turn["parts"]]


def check_ollama(body, provider):
    assert body.keys() <= ChatRequest.model_fields.keys()
    ChatRequest.model_validate(body)
    calls = [call["id"] for turn in body["messages"] for call in turn.get("tool_calls", ())]
    assert calls == [turn["tool_call_id"] for turn in body["messages"] if turn["role"] == "tool"]
    assert all(isinstance(turn["content"], str) for turn in body["messages"])


@functools.cache
def _converse():
    pytest.importorskip("botocore", minversion="1.45", reason="its schema lacks newer fields")
    service = botocore.session.get_session().get_service_model("bedrock-runtime")
    return service.operation_model("ConverseStream").input_shape


def check_bedrock(body, provider):
    botocore.validate.validate_parameters(body | {"modelId": "m"}, _converse())
    blocks = [block for turn in body["messages"] for block in turn["content"]]
    ids = [block["toolUse"]["toolUseId"] for block in blocks if "toolUse" in block]
    assert len(set(ids)) == len(ids) and all(re.fullmatch(r"[\w.:-]{1,64}", id, re.A) for id in ids)
    assert all(block["text"].strip() for block in blocks if "text" in block)
    assert all(base64.b64decode(b["image"]["source"]["bytes"]) for b in blocks if "image" in b)
    check_alternating(
        body["messages"],
        "content",
        lambda b: "toolUse" in b and "type" not in b["toolUse"] and b["toolUse"]["toolUseId"],
        lambda block: block.get("toolResult", {}).get("toolUseId"),
    )


def check_interactions(body, provider):
    """The SDK's own types take each step, and each call is answered before the next input."""
    from google.genai import interactions

    awaited = []
    for step in body["input"]:
        name = "".join(map(str.title, step["type"].split("_"))) + "Step"
        getattr(interactions, name).model_validate(step)
        if step["type"] == "function_call":
            awaited.append(step["id"])
        elif step["type"] == "function_result":
            awaited.remove(step["call_id"])
        assert not (awaited and step["type"] == "user_input")
    assert not awaited and body["input"][0]["type"] == "user_input"


CHECKS = {
    "gemini-interactions": check_interactions,
    "openai-chat": check_chat,
    "anthropic": check_anthropic,
    "openai-responses": check_responses,
    "gemini": check_gemini,
    "ollama": check_ollama,
    "bedrock": check_bedrock,
}
