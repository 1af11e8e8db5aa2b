"""Tells a model call from any other request, and reads what it asks for."""

import contextlib
import functools
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

import attrs
import msgspec

from llmevents.client.providers import PROVIDERS
from llmevents.formats.wire_request import from_wire
from llmevents.tap.inflate import inflater
from llmevents.tap.operations import may_be_operation, operation_of
from llmevents.values.jsonvalue import MAX_DEPTH, fix_surrogates, is_deeper, loads_frame
from llmevents.values.masking import Masker, header_secrets, server_of, url_secrets
from llmevents.values.request import Request

# Each row has the end of a path, its format, and the sets of fields of which the body has one.
_ROUTES = [
    ("/chat/completions", "openai-chat", ["messages"]),
    ("/messages", "anthropic", ["messages model"]),
    (":rawPredict", "anthropic", ["messages anthropic_version"]),
    (":streamRawPredict", "anthropic", ["messages anthropic_version"]),
    ("/v1/responses", "openai-responses", ["model", "input", "prompt.id"]),
    (
        "/responses",
        "openai-responses",
        ["model input", "model previous_response_id", "model conversation", "prompt.id"],
    ),
    (":generateContent", "gemini", ["contents"]),
    (":streamGenerateContent", "gemini", ["contents"]),
    ("/api/chat", "ollama", ["messages model"]),
    ("/api/generate", "ollama", ["prompt model", "images model"]),
    ("/converse", "bedrock", ["messages", "promptVariables"]),
    ("/converse-stream", "bedrock", ["messages", "promptVariables"]),
    ("/v1/completions", "openai-chat", ["prompt"]),
    ("/completions", "openai-chat", ["prompt model", "prompt max_tokens"]),
    (
        "/interactions",
        "gemini-interactions",
        ["model input", "agent input", "model previous_interaction_id"],
    ),
    ("/invoke", "bedrock-invoke", ["messages anthropic_version"]),
    ("/invoke-with-response-stream", "bedrock-invoke", ["messages anthropic_version"]),
]
_ENDINGS = tuple(row[0] for row in _ROUTES)
# The body of each row has one of these keys.
_KEY = r'"(?:messages|model|contents|prompt|promptVariables|agent|input)"'
_KEY_IN_TEXT, _KEY_IN_BYTES = re.compile(_KEY), re.compile(_KEY.encode())
_MODEL_IN_PATH = re.compile(
    r"/(?:models?|deployments|tunedModels|endpoints)/(.+?)(?:/chat/|/converse|/invoke|/count-tokens$|/(?:completions|embeddings)$|/images/|/audio/|:\w+$)"
)
# The provider table has the other hosts. These have the customer or the region in their names.
_HOSTS = [
    (r"\.(openai|cognitiveservices|services\.ai)\.azure\.com$", "azure"),
    (r"^bedrock-(runtime|mantle)[.-].*\.(amazonaws\.com|api\.aws)$", "bedrock"),
    (r"^[a-z]{2}\.api\.openai\.com$", "openai"),
    (r"^[\w-]+\.api\.x\.ai$", "xai"),
    (r"^[a-z]{2}\.openrouter\.ai$", "openrouter"),
    (r"^(api\.[a-z]{2}|codestral)\.mistral\.ai$", "mistral"),
    (r"aiplatform(\.\w+\.rep)?\.googleapis\.com$", "vertex"),
    (r"^dashscope[\w-]*\.aliyuncs\.com$", "dashscope"),
    (r"^ollama\.com$|:11434$", "ollama"),
]
_ROW_FOR_FORMAT = {
    ("openai", "openai-chat"): "openai-chat",
    ("vertex", "anthropic"): "vertex-anthropic",
}
# Other APIs have these paths too, so a call to one is told by its body, its host or its headers.
_COMMON_PATHS = {"/messages", "/responses", "/api/chat", "/api/generate", "/converse"}
_COMMON_PATHS |= {"/completions", "/interactions", "/v1/responses"}
_FETCH = re.compile(r"/(responses|interactions)/((?:resp_|v1_)[\w-]+)$")
_MODEL_IN_FORM = re.compile(rb'; name="model"\r\n\r\n([^\r]{1,200})\r')
_MODELS_FIELDS = {"input_file_id", "n_predict", "input_prefix", "assistant_id"}
_USER_FIELDS = ("user", "safety_identifier", "user_id")
_TAG_FIELDS = ("labels", "requestMetadata", "metadata")
_MOST_INFLATED = 128 << 20


@attrs.frozen(repr=False)
class ModelCall:
    """A recognised model call. Its credentials are not in `request`, and `masker` knows them.

    Attributes:
        tags: What the request says of whom it is for.
        operation: If it is no chat that we can read, what it is. `request` then has only a model.
        fetches: The id of the stored reply that it asks for, if it does.
    """

    format: str
    provider: str | None
    server: str
    request: Request
    masker: Masker
    tags: dict[str, Any] = attrs.Factory(dict)
    operation: str | None = None
    fetches: str | None = None

    @property
    def missing(self) -> str | None:
        """Why `request` has nothing of the prompt, if it has not."""
        extra = self.request.extra_body
        return extra.get("unread") if len(extra) == 1 and not self.request.messages else None


def may_be_model_call(method: str, url: str) -> bool:
    """A quick check of the URL, which rules out most other requests. `url` may be only a path."""
    path = url.partition("?")[0].rstrip("/")
    if method == "POST":
        return path.endswith(_ENDINGS) or may_be_operation(unquote(path))
    return method == "GET" and bool(_FETCH.search(path))


def _may_be_prompt(body: bytes | str) -> bool:
    """A quick check of the body, so that other APIs with a similar path are seldom parsed."""
    return bool(_KEY_IN_TEXT.search(body) if isinstance(body, str) else _KEY_IN_BYTES.search(body))


def recognise(
    method: str,
    url: str,
    headers: Mapping[str, object],
    body: object,
    *,
    is_known_host: bool = False,
) -> ModelCall | None:
    """Read a request. A body that is no bytes or text is a stream.

    A call whose body cannot be read is still a call. Its `extra_body` says what is known of it.

    Args:
        is_known_host: The server is known to be a model's, even if it is no provider's.
    """
    parts = urlsplit(url)
    path = unquote(parts.path).rstrip("/")
    in_path = _MODEL_IN_PATH.search(path)
    request = Request(model=in_path[1] if in_path else "", messages=())
    server = server_of(url)
    bare = ModelCall("", _provider(server, ""), server, request, Masker())
    if method == "POST":
        call = _posted(
            bare, path, headers, body, is_known_host=is_known_host or bool(bare.provider)
        )
    elif method == "GET" and (found := _FETCH.search(path)):
        format = "openai-responses" if found[1] == "responses" else "gemini-interactions"
        request = attrs.evolve(request, buffered="stream=true" not in parts.query.lower())
        call = attrs.evolve(bare, format=format, request=request, fetches=found[2])
    else:
        return None
    if call is None:
        return None
    in_headers = header_secrets((name, _as_text(value)) for name, value in headers.items())
    masker = Masker([*in_headers, *url_secrets(url)])
    provider = _provider(server, call.format)
    return attrs.evolve(
        call, provider=provider, request=masker.request(call.request), masker=masker
    )


def _posted(
    call: ModelCall, path: str, headers: Mapping[str, object], body: object, *, is_known_host: bool
) -> ModelCall | None:
    model = call.request.model or None
    ending, format, field_sets = next((r for r in _ROUTES if path.endswith(r[0])), ("", "", []))
    # On Vertex, "count-tokens" looks like a model's name.
    is_chat = bool(format) and "/count-tokens:" not in path
    is_chat &= bool(model) or not format.startswith("bedrock")
    if not (is_chat or is_known_host or operation_of(path, is_known_host=False, names_model=True)):
        return None
    try:
        text = _whole(body, str(_as_text(headers.get("content-encoding", ""))))
    except Exception as error:
        is_told = is_known_host or model or "anthropic-version" in headers
        if is_chat and (is_told or ending not in _COMMON_PATHS):
            return attrs.evolve(call, format=format, request=_unread(model, str(error)))
        text = b""
    if is_chat and _may_be_prompt(text):
        if (data := _parse(text)) is None:
            request = _unread(model, "it is not JSON, or is nested too deeply", text)
            return attrs.evolve(call, format=format, request=request)
        if any(all(_has(data, field) for field in fields.split()) for fields in field_sets):
            request = _read(data, format, model, text)
            # In these formats, only the URL says whether the call is streamed.
            if format in ("gemini", "bedrock", "bedrock-invoke"):
                request = attrs.evolve(request, buffered="stream" not in ending)
            return attrs.evolve(call, format=format, request=request, tags=tags_in(data))
    raw = text.encode(errors="replace") if isinstance(text, str) else text
    fields = _parse(raw) if raw.lstrip()[:1] == b"{" else None
    fields = fields if isinstance(fields, dict) else {}
    if isinstance(fields.get("model"), str):
        model = fix_surrogates(fields["model"])
    elif named := _MODEL_IN_FORM.search(raw):
        model = named[1].decode(errors="replace")
    names_model = bool(model or fields.keys() & _MODELS_FIELDS)
    operation = operation_of(path, is_known_host=is_known_host, names_model=names_model)
    if (
        is_chat
        and (is_known_host or ending not in _COMMON_PATHS)
        and headers.get("content-encoding")
    ):
        operation = operation or "chat"  # Nothing here can undo its compression.
    if operation is None:
        return None
    request = Request(model=model or "", messages=())
    return attrs.evolve(call, request=request, operation=operation, tags=tags_in(fields))


def tags_in(body: object) -> dict[str, Any]:
    """The plain values of a body's own metadata, and `user` from whichever field has that."""
    if not isinstance(body, dict):
        return {}
    tags = {
        fix_surrogates(name): fix_surrogates(value) if isinstance(value, str) else value
        for field in _TAG_FIELDS
        if isinstance(body.get(field), dict)
        for name, value in body[field].items()
        if isinstance(value, str | int)
    }
    users = (fields.get(name) for fields in (body, tags) for name in _USER_FIELDS)
    user = next((each for each in users if each and isinstance(each, str | int)), None)
    return tags | (
        {"user": fix_surrogates(user) if isinstance(user, str) else user} if user else {}
    )


def _whole(body: Any, content_encoding: str) -> bytes | str:
    if getattr(body, "seekable", bool)():
        place = body.tell()
        file, body = body, body.read()
        file.seek(place)
    if not isinstance(body, bytes | bytearray | str | None):
        raise ValueError("it is streamed, and reading it would use it up")
    if isinstance(body, str):
        return body
    data = bytes(body or b"")
    # aiohttp sets the header first, and compresses the body as it sends it.
    inflate = not data.startswith(b"{") and inflater(content_encoding, _MOST_INFLATED)
    return b"".join(inflate(data)) if inflate else data


def _unread(model: str | None, why: str, body: bytes | str | None = None) -> Request:
    text = body.decode(errors="replace") if isinstance(body, bytes) else body
    extra = {
        "unread": f"the tap could not read the body: {why}",
        **({"body": text} if text else {}),
    }
    return Request(model=model or "", messages=(), extra_body=extra)


def _as_text(value: object) -> object:
    return value.decode("latin-1") if isinstance(value, bytes) else value


def _parse(text: bytes | str) -> Any:
    """The body's JSON, or `None`."""
    body = text.encode(errors="replace") if isinstance(text, str) else text
    # msgspec is several times faster, but refuses the NaN and half characters that clients send.
    for parse in (msgspec.json.decode, loads_frame):
        with contextlib.suppress(ValueError, msgspec.DecodeError, RecursionError):
            return parse(body)
    return None


def _has(data: Any, field: str) -> bool:
    for name in field.split("."):
        data = data.get(name) if isinstance(data, dict) else None
    if field == "messages":  # Other APIs have lists of that name, but no roles in them.
        return isinstance(data, list) and any(isinstance(m, dict) and "role" in m for m in data)
    return isinstance(data, str) if field == "model" else data is not None


def _read(data: dict[str, Any], format: str, in_path: str | None, body: bytes | str) -> Request:
    """Decode the request. If that fails, its whole body is kept as `extra_body`."""
    model = data["model"] if isinstance(data.get("model"), str) else in_path
    try:
        return from_wire(body, format, model=model or "")
    except Exception:  # Not even a fault of ours may keep a call out of an audit log.
        if is_deeper(data, MAX_DEPTH):
            return _unread(model, "it is nested too deeply", body)
        streams = data.get("stream", format == "ollama")
        return Request(model=model or "", messages=(), extra_body=data, buffered=not streams)


@functools.lru_cache(maxsize=256)  # Other APIs' requests come here too, and must stay cheap.
def _provider(server: str, format: str) -> str | None:
    host = urlsplit(f"//{server}").hostname or ""
    names = (host, server.lower())
    by_pattern = (name for pattern, name in _HOSTS if any(re.search(pattern, n) for n in names))
    in_table = (
        n for n, row in PROVIDERS.items() if f"{row.base_url}/".startswith(f"https://{host}/")
    )
    name = next(by_pattern, None) or next(in_table, None)
    return name and _ROW_FOR_FORMAT.get((name, format), name)
