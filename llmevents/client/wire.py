"""Builds the JSON body of a request for one provider."""

import warnings
from typing import Any

import attrs

from llmevents.client.providers import provider_named
from llmevents.formats import hints, schemas
from llmevents.formats.dicts import Messages, read_messages
from llmevents.formats.failures import is_stale_thinking
from llmevents.formats.history import WITHOUT_EARLIER_THINKING, prepare, without_thinking
from llmevents.formats.models import family_of, model_of
from llmevents.formats.registry import check_sent_format, encoder_for
from llmevents.formats.target import Target
from llmevents.formats.thinking import will_think
from llmevents.values import jsonvalue
from llmevents.values.errors import ConfigError, check_type
from llmevents.values.jsonvalue import Json
from llmevents.values.message import Message
from llmevents.values.outcome import ErrorInfo
from llmevents.values.request import Request, Tool

# These fields of `extra_body` mean the same in both of OpenAI's formats.
_IN_BOTH = {"metadata", "parallel_tool_calls", "safety_identifier", "service_tier", "store", "user"}
_IN_BOTH |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}


def to_wire(
    messages: Messages, provider: str, *, format: str | None = None, model: str | None = None
) -> dict[str, Any]:
    """Return the request fields that carry a history, for use with your own client.

    The history may hold any reply, complete or not. Signatures are sent only to the provider that
    made them. Tool calls that were not safe to run are left out, and a call without a result gets
    an error result.

    Args:
        messages: As for `Client.stream`.
        provider: A name from the provider table.
        format: The wire format, if not the provider's usual one.
        model: The model, since Bedrock's differ in the histories that they take.
    """
    check_type("model", model, str | None, "a string")
    target = target_for(provider, format, model or "")
    request = _acceptable(Request(model=target.model, messages=read_messages(messages)), target)
    fields = encoder_for(target.format).history(request.messages, target)
    give_warning(target, 1)
    return fields


def target_for(provider: str, format: str | None, model: str) -> Target:
    row = provider_named(provider)
    return Target(provider, check_sent_format(format or row.format), row.dialect, model)


def format_for(request: Request, target: Target, *, may_change: bool) -> str:
    """The format to send in. Some of OpenAI's models take some calls only in the Responses API."""
    takes = model_of(target).chat if target.format == "openai-chat" else "anything"
    has_tools = any(isinstance(tool, Tool) for tool in request.tools)
    if takes == "anything" or (
        takes != "nothing" and not (has_tools and will_think(request, target))
    ):
        return target.format
    # What the caller has written in the form of Chat Completions cannot be moved.
    fixed = [f"extra_body[{name!r}]" for name in request.extra_body if name not in _IN_BOTH]
    fixed += ["stop="] * bool(request.stop)
    fixed += ["the tools that are dicts"] * any(isinstance(tool, dict) for tool in request.tools)
    if may_change and not fixed:
        return "openai-responses"
    cures = [f"leave out {' and '.join(fixed)}"] if fixed else []
    cures += [] if may_change else ['pass format="openai-responses" to Client']
    family = family_of(target)
    other = (
        ", or pass thinking=False" if takes != "nothing" and family and family.off is False else ""
    )
    what = "no calls" if takes == "nothing" else "no tools while it thinks"
    raise ConfigError(
        f"{target.model} takes {what} over Chat Completions. To send this to the Responses API, "
        f"{' and '.join(cures)}{other}"
    )


def encode(request: Request, target: Target) -> Json:
    """Return the whole request body: the options and the history, with `extra_body` on top."""
    encoder, request = encoder_for(target.format), _acceptable(request, target)
    body = encoder.options(request, target) | encoder.history(request.messages, target)
    return _overlay(body, request.extra_body)


class Body:
    """The bytes that a call sends. Making one raises `ConfigError` if the provider would refuse.

    Claude's newer models bind each thinking block to all that came before it. Once the system
    prompt, the tools or an earlier turn has changed, they refuse every request that has the block.
    The body is then made again without thinking, and the reply is flagged so that later requests
    leave the same blocks out.

    Attributes:
        reply_data: What to add to the provider data of the reply.
    """

    def __init__(self, request: Request, target: Target) -> None:
        self._request = request
        self._target = target
        self.reply_data: dict[str, Any] = {}
        self.data = self._encode(request)

    def amend_for(self, error: ErrorInfo) -> bool:
        """Change the body if that may cure the error, and return whether it has changed."""
        if not is_stale_thinking(error):
            return False
        before, messages = self.data, without_thinking(self._request.messages)
        self.data = self._encode(attrs.evolve(self._request, messages=messages))
        if self.data != before:
            self.reply_data[WITHOUT_EARLIER_THINKING] = True
        return self.data != before

    def _encode(self, request: Request) -> bytes:
        body = encode(request, self._target)
        try:
            return jsonvalue.encode(body)
        except TypeError:  # msgspec refuses a subclass of `str`, such as Django's `SafeString`.
            return jsonvalue.fix_surrogates(jsonvalue.dumps(body)).encode()


def give_warning(target: Target, calls: int) -> None:
    """Give what the encoders noted as one warning, at the line that is this many `calls` above."""
    if target.warnings:
        warnings.warn(" ".join(target.warnings), stacklevel=calls + 2)


def _acceptable(request: Request, target: Target) -> Request:
    """The request with its system prompt in its history, and only what the target takes."""
    system = [Message.system(request.system)] if request.system else []
    request = attrs.evolve(request, system=None, messages=(*system, *request.messages))
    tools = (schemas.for_tool(t, target) if isinstance(t, Tool) else t for t in request.tools)
    request = attrs.evolve(request, messages=prepare(request, target), tools=tuple(tools))
    schemas.check_together(request, target)
    taken = encoder_for(target.format).hints(target)
    # OpenAI caches by itself, unless it is told to cache only what is marked.
    options = request.extra_body.get("prompt_cache_options")
    if "cache_control" in taken and isinstance(options, dict) and options.get("mode") == "explicit":
        taken = {*taken, "cache"}
    return hints.place(request, target, taken)


def _overlay(body: Json, extra: Json) -> Json:
    """Return `body` with `extra` merged into it.

    Objects are merged recursively, `None` removes a field, and any other value replaces it. An
    object with a `type` key also replaces the field, because it is a complete setting and the old
    object's fields may not apply to its type.
    """
    merged = dict(body)
    for name, value in extra.items():
        held = merged.get(name)
        if value is None:
            merged.pop(name, None)
        elif isinstance(value, dict) and isinstance(held, dict) and "type" not in value:
            merged[name] = _overlay(held, value)
        else:
            merged[name] = value
    return merged
