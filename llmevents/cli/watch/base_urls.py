"""Starts a proxy for each variable in which SDKs look for their server."""

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from llmevents import Bus
from llmevents.helpers import encoding_of, provider_named

# Each has the server that its SDK uses if it is not set. Those with none are followed only if set.
_DEFAULTS = {
    "OPENAI_BASE_URL": "https://api.openai.com/v1",
    "ANTHROPIC_BASE_URL": "https://api.anthropic.com",
    "GOOGLE_GEMINI_BASE_URL": "https://generativelanguage.googleapis.com",
    "OLLAMA_HOST": "http://127.0.0.1:11434",
    "OPENAI_API_BASE": None,
    "AZURE_OPENAI_ENDPOINT": None,
    "ANTHROPIC_FOUNDRY_BASE_URL": None,
    "ANTHROPIC_VERTEX_BASE_URL": None,
    "GOOGLE_VERTEX_BASE_URL": None,
}
_ASSIGNMENT = re.compile(r"""^[ \t]*(?:export +)?(\w+) *= *["']?([^\s"'#]+)""", re.MULTILINE)


def start_proxies(
    bus: Bus, stack: contextlib.ExitStack, say: Callable[[str], None]
) -> dict[str, list[str | None]]:
    """Return each variable's own value, and the one that leads through its proxy."""
    from llmevents.proxy import Proxy

    given = _in_env_files() | {name: value for name, value in os.environ.items() if value}
    proxies: dict[str, Proxy] = {}
    urls: dict[str, list[str | None]] = {}
    for name, default in _DEFAULTS.items():
        # With the variable for OpenAI's own server set, its SDKs would not use these.
        is_elsewhere = given.get("AZURE_OPENAI_ENDPOINT") or given.get("OPENAI_API_BASE")
        if not (url := given.get(name) or (None if "OPENAI" in name and is_elsewhere else default)):
            continue
        try:
            parts = urlsplit(
                provider_named("ollama").complete_url(url) if "OLLAMA" in name else url
            )
            if (origin := f"{parts.scheme}://{parts.netloc}") not in proxies:
                proxies[origin] = stack.enter_context(Proxy(origin, bus))
        except ImportError as error:
            say(f"only Python processes that have llmevents are followed: {error}")
            return {}
        except ValueError:
            say(f"{name} is no plain URL, so only Python processes' calls to it are followed")
            continue
        rest = parts._replace(scheme="", netloc="").geturl()
        urls[name] = [os.environ.get(name), proxies[origin].url + rest]
    return urls


def _in_env_files() -> dict[str, str]:
    """A program ignores a `.env` line whose variable is set, so its proxy must lead there."""
    found: dict[str, str] = {}
    for name in (".env", ".env.local"):
        with contextlib.suppress(OSError):
            data = Path(name).read_bytes()
            found |= _ASSIGNMENT.findall(data.decode(encoding_of(data[:4]), "replace"))
    return found
