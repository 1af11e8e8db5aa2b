"""The provider table. A new server that speaks a known format is one more row."""

import re
from collections.abc import Callable
from typing import Any
from urllib.parse import SplitResult

import attrs

from llmevents.client import hosts
from llmevents.formats.target import Dialect
from llmevents.values.errors import unknown_name


@attrs.frozen
class Provider:
    """One provider's row in the table.

    Attributes:
        format: The wire format, unless the client is given another.
        key_variables: The environment variables that may hold the key. The first that is set wins.
        url_variable: The environment variable that may replace `base_url`.
        dialect: How its requests differ from those of others that speak the format.
        complete_url: Fills in what a base URL may leave out.
        path_prefix: From the base URL, format and model, gives what goes before the format's path.
        keyless_auth: From the base URL, gives a `requests` auth for when there is no key.
        anthropic_url: The `base_url` for Anthropic's format, if that is on another host.
    """

    format: str
    base_url: str | None
    key_variables: tuple[str, ...] = ()
    url_variable: str | None = None
    needs_key: bool = True
    key_header: str = "Authorization"
    dialect: Dialect = Dialect()
    complete_url: Callable[[str], str] = lambda url: url
    path_prefix: Callable[[SplitResult, str, str], str] = hosts.usual_prefix
    keyless_auth: Callable[[str], Any] = lambda url: None
    anthropic_url: str | None = None


_CHAT = "openai-chat"
_OPENAI = Dialect(
    max_tokens_field="max_completion_tokens",
    call_id=re.compile(r"[\w-]{1,40}", re.A),
    checks_history=True,
    encrypted_reasoning="thinking",
    files=("document", "audio", "id"),
    audio_formats=("wav", "mp3"),
    schemas="object",
    max_stops=4,
    common_images=True,
)
_LOCAL = Dialect(thinking_switch="template", turns="template", closed_schemas=False)
_ANY_FILE = ("document", "document_url", "audio", "audio_url", "video", "video_url", "id")
_GEMINI = Provider(
    "gemini",
    "https://generativelanguage.googleapis.com",
    ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
    url_variable="GOOGLE_GEMINI_BASE_URL",
    key_header="x-goog-api-key",
)
_VERTEX = Provider(
    "gemini",
    hosts.VERTEX_URL,
    ("CLOUDSDK_AUTH_ACCESS_TOKEN",),
    url_variable="GOOGLE_VERTEX_BASE_URL",
    dialect=Dialect(checks_history=True, model_in_path=True, url_sources=False),
    complete_url=hosts.vertex_url,
    path_prefix=hosts.vertex_prefix,
)

PROVIDERS = {
    "openai": Provider(
        "openai-responses",
        "https://api.openai.com/v1",
        ("OPENAI_API_KEY",),
        url_variable="OPENAI_BASE_URL",
        dialect=_OPENAI,
    ),
    "openai-chat": Provider(
        _CHAT,
        "https://api.openai.com/v1",
        ("OPENAI_API_KEY",),
        url_variable="OPENAI_BASE_URL",
        dialect=_OPENAI,
    ),
    "anthropic": Provider(
        "anthropic",
        "https://api.anthropic.com",
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        url_variable="ANTHROPIC_BASE_URL",
        key_header="x-api-key",
        dialect=Dialect(checks_history=True),
        path_prefix=hosts.given_prefix,
    ),
    "gemini": _GEMINI,
    "gemini-interactions": attrs.evolve(_GEMINI, format="gemini-interactions"),
    "vertex": _VERTEX,
    "vertex-anthropic": attrs.evolve(
        _VERTEX, format="anthropic", url_variable="ANTHROPIC_VERTEX_BASE_URL"
    ),
    "ollama": Provider(
        "ollama",
        "http://127.0.0.1:11434",
        ("OLLAMA_API_KEY",),
        url_variable="OLLAMA_HOST",
        needs_key=False,
        dialect=Dialect(thinking_history="reasoning", closed_schemas=False),
        complete_url=hosts.ollama_url,
        path_prefix=hosts.ollama_prefix,
    ),
    "bedrock": Provider(
        "bedrock",
        hosts.BEDROCK_URL,
        ("AWS_BEARER_TOKEN_BEDROCK",),
        url_variable="AWS_ENDPOINT_URL_BEDROCK_RUNTIME",
        needs_key=False,
        dialect=Dialect(checks_history=True, encrypted_reasoning="always", url_sources=False),
        complete_url=hosts.bedrock_url,
        path_prefix=hosts.bedrock_prefix,
        keyless_auth=hosts.aws_signer,
        anthropic_url=hosts.BEDROCK_MANTLE_URL,
    ),
    "azure": Provider(
        _CHAT,
        None,
        ("AZURE_OPENAI_API_KEY",),
        url_variable="AZURE_OPENAI_ENDPOINT",
        key_header="api-key",
        path_prefix=hosts.azure_prefix,
        dialect=attrs.evolve(_OPENAI, encrypted_reasoning="always"),
    ),
    "deepseek": Provider(
        _CHAT,
        "https://api.deepseek.com",
        ("DEEPSEEK_API_KEY",),
        dialect=Dialect(
            thinking_history="reasoning_content",
            thinking_switch="type",
            thinking_always=True,
            forces_while_thinking=False,
            schemas="none",
            max_stops=16,
        ),
    ),
    "openrouter": Provider(
        _CHAT,
        "https://openrouter.ai/api/v1",
        ("OPENROUTER_API_KEY",),
        dialect=Dialect(
            thinking_history="details",
            thinking_switch="reasoning",
            cache_marks="all",
            files=("document", "document_url", "audio", "video", "video_url"),
        ),
    ),
    "groq": Provider(
        _CHAT,
        "https://api.groq.com/openai/v1",
        ("GROQ_API_KEY",),
        dialect=Dialect(
            max_tokens_field="max_completion_tokens", thinking_history="reasoning", max_stops=4
        ),
    ),
    "mistral": Provider(
        _CHAT,
        "https://api.mistral.ai/v1",
        ("MISTRAL_API_KEY",),
        dialect=Dialect(
            include_usage=False,
            thinking_history="chunk",
            call_id=re.compile("[A-Za-z0-9]{9}"),
            checks_history=True,
            user_after_tool=False,
            named_roles=(),
            files=("document", "document_url", "audio", "audio_url", "id"),
            file_parts="mistral",
        ),
    ),
    "xai": Provider(
        _CHAT,
        "https://api.x.ai/v1",
        ("XAI_API_KEY",),
        dialect=Dialect(
            max_tokens_field="max_completion_tokens",
            encrypted_reasoning="always",
            named_roles=("user",),
            max_stops=4,
        ),
    ),
    "dashscope": Provider(
        _CHAT,
        "https://dashscope-intl.aliyuncs.com/compatible-mode/v1",
        ("DASHSCOPE_API_KEY",),
        dialect=Dialect(
            thinking_history="reasoning_content",
            thinking_switch="enable",
            cache_marks="all",
            files=("audio", "video", "video_url"),
        ),
    ),
    "vllm": Provider(
        _CHAT,
        "http://localhost:8000/v1",
        ("VLLM_API_KEY",),
        needs_key=False,
        dialect=attrs.evolve(
            _LOCAL, thinking_history="reasoning", files=("audio", "audio_url", "video", "video_url")
        ),
    ),
    "llama-cpp": Provider(
        _CHAT,
        "http://localhost:8080/v1",
        ("LLAMA_API_KEY",),
        needs_key=False,
        dialect=attrs.evolve(_LOCAL, thinking_history="reasoning_content", files=("audio",)),
    ),
    "openai-compatible": Provider(
        _CHAT,
        None,
        needs_key=False,
        dialect=Dialect(
            thinking_history="same",
            encrypted_reasoning="thinking",
            turns="joined",
            cache_marks="given",
            files=_ANY_FILE,
        ),
    ),
}


def provider_named(name: str) -> Provider:
    if not isinstance(name, str) or name not in PROVIDERS:
        raise unknown_name("provider", name, PROVIDERS)
    return PROVIDERS[name]
