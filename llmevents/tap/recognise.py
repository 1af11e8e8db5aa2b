"""Tells a model call from any other request, and reads what it asks for."""

import contextlib
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

import attrs
import msgspec

from llmevents.client.providers import PROVIDERS
from llmevents.formats.reading import from_wire
from llmevents.jsonvalue import loads_frame
from llmevents.masking import Masker, body_secrets, header_secrets, server_of, url_secrets
from llmevents.request import Request

# Each row has the end of a path, its format, and the sets of fields of which the body has one.
_ROUTES = [
    ("/chat/completions", "openai-chat", ["messages"]),
    ("/messages", "anthropic", ["messages model"]),
    (":rawPredict", "anthropic", ["messages anthropic_version"]),
    (":streamRawPredict", "anthropic", ["messages anthropic_version"]),
    (
        "/responses",
        "openai-responses",
        ["model input", "model previous_response_id", "model conversation", "prompt.id"],
    ),
    (":generateContent", "gemini", ["contents"]),
    (":streamGenerateContent", "gemini", ["contents"]),
    ("/api/chat", "ollama", ["messages model"]),
    ("/api/generate", "ollama", ["prompt model"]),
    ("/converse", "bedrock", ["messages", "promptVariables"]),
    ("/converse-stream", "bedrock", ["messages", "promptVariables"]),
]
_ENDINGS = tuple(row[0] for row in _ROUTES)
# The body of each row has one of these keys.
_KEY = r'"(?:messages|model|contents|prompt|promptVariables)"'
_KEY_IN_TEXT, _KEY_IN_BYTES = re.compile(_KEY), re.compile(_KEY.encode())
_MODEL_IN_PATH = re.compile(
    r"/(?:models?|deployments|tunedModels|endpoints)/(.+?)(?:/chat/|/converse|:\w+$)"
)
# The provider table has the other hosts. These have the customer or the region in their names.
_HOSTS = [
    (r"\.(openai|cognitiveservices|services\.ai)\.azure\.com$", "azure"),
    (r"^bedrock-runtime[.-].*\.amazonaws\.com$", "bedrock"),
    (r"aiplatform(\.\w+\.rep)?\.googleapis\.com$", "vertex"),
    (r"^dashscope[\w-]*\.aliyuncs\.com$", "dashscope"),
    (r"^ollama\.com$|:11434$", "ollama"),
]
_ROW_FOR_FORMAT = {
    ("openai", "openai-chat"): "openai-chat",
    ("vertex", "anthropic"): "vertex-anthropic",
}
# A shorter secret, such as a placeholder key, may be an ordinary word of the prompt.
_LEAST_SECRET = 12


@attrs.frozen(repr=False)
class ModelCall:
    """A recognised model call. Its credentials are not in `request`, and `masker` knows them."""

    format: str
    provider: str | None
    server: str
    request: Request
    masker: Masker


def may_be_model_call(url: str) -> bool:
    """A quick check of the URL, which rules out most other requests. `url` may be only a path."""
    return url.partition("?")[0].rstrip("/").endswith(_ENDINGS)


def may_be_prompt(body: object) -> bool:
    """A quick check of the body, so that other APIs with a similar path are seldom parsed."""
    if isinstance(body, str):
        return bool(_KEY_IN_TEXT.search(body))
    return isinstance(body, bytes | bytearray) and bool(_KEY_IN_BYTES.search(body))


def recognise(url: str, headers: Iterable[tuple[str, object]], body: object) -> ModelCall | None:
    """Read a POST whose URL `may_be_model_call`. A body that is no bytes or text is a stream."""
    parts = urlsplit(url)
    path = unquote(parts.path).rstrip("/")
    route = next((row for row in _ROUTES if path.endswith(row[0])), None)
    if route is None or not isinstance(body, bytes | bytearray | str):
        return None
    _, format, field_sets = route
    secrets = [
        *header_secrets((name, _as_text(value)) for name, value in headers),
        *url_secrets(url),
    ]
    data = _parse(body.encode(errors="replace") if isinstance(body, str) else bytes(body), secrets)
    if not any(all(_has(data, field) for field in fields.split()) for fields in field_sets):
        return None
    in_path = _MODEL_IN_PATH.search(path)
    if format == "bedrock" and not in_path:
        return None
    request = _read(data, format, in_path[1] if in_path else None)
    if format in ("gemini", "bedrock"):  # Only their URLs say whether the reply is streamed.
        request = attrs.evolve(request, buffered="stream" not in route[0])
    own_tools = [tool for tool in request.tools if isinstance(tool, dict)]
    in_body = [s for s in body_secrets([request.extra_body, own_tools]) if len(s) >= _LEAST_SECRET]
    masker, server = Masker([*secrets, *in_body]), server_of(url)
    return ModelCall(format, _provider(parts, format), server, masker.request(request), masker)


def _as_text(value: object) -> object:
    return value.decode("latin-1") if isinstance(value, bytes) else value


def _parse(body: bytes, secrets: list[str]) -> Any:
    """The body's JSON, or `None`. A key that the prompt repeats is masked there too."""
    if found := [
        s for s in secrets if len(s) >= _LEAST_SECRET and s.encode(errors="replace") in body
    ]:
        body = Masker(found).text(body.decode(errors="replace")).encode()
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


def _read(data: dict[str, Any], format: str, in_path: str | None) -> Request:
    """Decode the request. If that fails, its whole body is kept as `extra_body`."""
    model = data["model"] if isinstance(data.get("model"), str) else in_path
    try:
        return from_wire(data, format, model=model or "")
    except Exception:  # Not even a fault of ours may keep a call out of an audit log.
        streams = data.get("stream", format == "ollama")
        return Request(model=model or "", messages=(), extra_body=data, buffered=not streams)


def _provider(url: SplitResult, format: str) -> str | None:
    host = url.hostname or ""
    names = (host, url.netloc.lower())
    by_pattern = (name for pattern, name in _HOSTS if any(re.search(pattern, n) for n in names))
    in_table = (
        n for n, row in PROVIDERS.items() if f"{row.base_url}/".startswith(f"https://{host}/")
    )
    name = next(by_pattern, None) or next(in_table, None)
    return name and _ROW_FOR_FORMAT.get((name, format), name)
