"""Reads the JSON body of a request as a `Request`. This is the inverse of the encoders.

Each format has a reader, `read(body, turns)`. It adds the history to `turns`, and returns the other
fields of the `Request`. Whatever it has not taken from the body becomes `extra_body`. A reader
whose format has several spellings also has `Body`, a subclass of `Fields`.

A history that has the wrong shape is an error. An option that has the wrong shape is not: it stays
in `extra_body`, because the hosts of one format differ in what they accept.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from llmevents.formats.browser import untrusted
from llmevents.formats.fields import Fields, load_body
from llmevents.formats.registry import BROWSER_FORMATS, reader_for
from llmevents.formats.turns import Turns
from llmevents.values.hosts import Hosts
from llmevents.values.jsonvalue import too_deep
from llmevents.values.request import Request


def from_wire(
    body: Mapping[str, Any] | str | bytes,
    format: str,
    *,
    model: str | None = None,
    file_hosts: str | Iterable[str] = (),
) -> Request:
    """Read the body of a request to a model, or the history that a browser has posted.

    The result's `messages` begin with the system prompt, and can be sent to any provider. What has
    no field of its own is kept in `extra_body`, in `provider_data` or in a `ProviderPart`.

    - An option that `Client.stream` has goes to the field of that name, and any other to
      `extra_body`. `system` stays `None`.
    - Signatures, thinking, and tools that the provider ran are parts of a reply, which are sent on
      only in the same format. A tool that Bedrock ran is an ordinary call and result.
    - A block that has no class here, or data that is not base64, is a `ProviderPart`. Any other
      field of a message, a part or a tool is in its `provider_data`, mostly under `"extra"`, which
      is not sent on.
    - A tool call with no id gets one, which its result has too. One whose arguments are not a JSON
      object is not `complete`.
    - A file's `id` is sent on unchanged, although it means nothing to another provider.
    - Gemini and Bedrock say in the URL whether to stream, so their `buffered` is false.

    Args:
        body: A dict, or JSON text. The result shares nothing with it.
        format: A wire format, or `"ai-sdk"` or `"ag-ui"`. Those two are untrusted: they may hold no
            system turn and no file id, and their size is limited.
        model: The model's name, which overrides the body's. Gemini and Bedrock have it in the URL.
        file_hosts: The servers on which a browser's history may name files, such as
            `"cdn.example.com"`. By default it may hold only files in `data:` URLs.

    Raises:
        ValueError: The body is not a request in this format. The message names the place.
    """
    reader, turns = reader_for(format), Turns(format)
    hosts, is_posted = Hosts("file_hosts", file_hosts), format in BROWSER_FORMATS
    try:
        data = load_body(body, untrusted.check_size if is_posted else None)
        fields = getattr(reader, "Body", Fields)(data, "")
        if is_posted:
            untrusted.check_length(fields.peek("messages"))
        options = reader.read(fields, turns)
    except RecursionError:
        raise too_deep("a value in the body") from None
    messages = turns.messages()
    if is_posted:
        untrusted.check_files(messages, hosts)
        # An application may pass `extra_body` on, so a browser's fields are kept one level down,
        # where they cannot replace the model or the system prompt.
        extra = {format: rest} if (rest := fields.rest()) else {}
    else:
        if not model or fields.peek("model") == model:
            model = fields.take("model", str)
        extra = fields.rest()
    return Request(model=model or "", messages=messages, extra_body=extra, **options)
