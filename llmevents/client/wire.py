"""Builds the JSON body of a request for one provider."""

import warnings
from typing import Any

import attrs

from llmevents.client.providers import provider_named
from llmevents.formats import hints
from llmevents.formats.dicts import Messages, read_messages
from llmevents.formats.failures import is_stale_thinking
from llmevents.formats.history import WITHOUT_EARLIER_THINKING, prepare, without_thinking
from llmevents.formats.registry import check_format, encoder_for
from llmevents.formats.target import Target
from llmevents.values.errors import check_type
from llmevents.values.jsonvalue import Json, dumps, fix_surrogates
from llmevents.values.message import Message
from llmevents.values.outcome import ErrorInfo
from llmevents.values.request import Request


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
    return Target(provider, check_format(format or row.format), row.dialect, model)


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
        return fix_surrogates(dumps(encode(request, self._target))).encode()


def give_warning(target: Target, calls: int) -> None:
    """Give what the encoders noted as one warning, at the line that is this many `calls` above."""
    if target.warnings:
        warnings.warn(" ".join(target.warnings), stacklevel=calls + 2)


def _acceptable(request: Request, target: Target) -> Request:
    """The request with its system prompt in its history, and only what the target takes."""
    system = [Message.system(request.system)] if request.system else []
    request = attrs.evolve(request, system=None, messages=(*system, *request.messages))
    request = attrs.evolve(request, messages=prepare(request, target))
    return hints.place(request, target, encoder_for(target.format).hints(target))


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
