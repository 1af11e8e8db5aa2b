"""Builds the JSON body of a request for one provider."""

from typing import Any

from llmevents.client.inputs import Messages, read_messages
from llmevents.client.providers import provider_named
from llmevents.formats.encoding import Json
from llmevents.formats.history import prepare
from llmevents.formats.registry import check_format, encoder_for
from llmevents.message import Message
from llmevents.request import Request


def to_wire(messages: Messages, provider: str, *, format: str | None = None) -> dict[str, Any]:
    """Return the request fields that carry a history, for use with your own client.

    The history may hold any reply, complete or not. Signatures are sent only to the provider that
    made them. Tool calls that were not safe to run are left out, and a call without a result gets
    an error result.

    Args:
        messages: As for `Client.stream`.
        provider: A name from the provider table.
        format: The wire format, if not the provider's usual one.
    """
    row = provider_named(provider)
    format = check_format(format or row.format)
    encoder = encoder_for(format)
    call_id = row.dialect.call_id if format == "openai-chat" else None
    history = prepare(
        read_messages(messages),
        format=format,
        provider=provider,
        call_id=call_id or encoder.CALL_ID,
    )
    return encoder.history(history, row.dialect)


def encode(request: Request, provider: str, format: str) -> Json:
    """Return the whole request body: the options and the history, with `extra_body` on top."""
    system = [Message.system(request.system)] if request.system else []
    body = encoder_for(format).options(request, provider_named(provider).dialect)
    body |= to_wire([*system, *request.messages], provider, format=format)
    return _overlay(body, request.extra_body)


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
